"""`jaxloop serve`: OpenAI's API over one engine for all the schedules."""

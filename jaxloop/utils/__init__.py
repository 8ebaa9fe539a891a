"""Files, option checks and terminal output. Nothing here knows about models."""

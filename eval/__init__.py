"""Experiments: tasks, one runner, and the run folder that it fills."""

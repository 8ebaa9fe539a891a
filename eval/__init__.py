"""Experiments: tasks, one runner, and the run folder that it fills."""

from eval.tasks.matching import read_answer

__all__ = ["read_answer"]

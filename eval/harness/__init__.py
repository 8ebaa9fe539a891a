"""lm-evaluation-harness on a looped model. Importing this registers the back end `jaxloop`."""

from eval.harness.back_end import LoopedLM

__all__ = ["LoopedLM"]

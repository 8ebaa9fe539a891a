"""The engine's clients. These names are what experiments use."""

from jaxloop.generation.generating import generate_each
from jaxloop.generation.overflow import refuse_if_plain
from jaxloop.generation.scoring import as_texts, checked_pairs, score_each

__all__ = ["as_texts", "checked_pairs", "generate_each", "refuse_if_plain", "score_each"]

"""What a loaded model remembers of its checkpoint: enough to find its tokenizer."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from jaxloop.checkpoint.source import Source
from jaxloop.checkpoint.tokenizer import load_tokenizer
from jaxloop.errors import InputError

if TYPE_CHECKING:
    from jaxloop.model.decoder import Model


@dataclass(frozen=True)
class Origin:
    """All origins compare equal, so that two checkpoints of one shape have one pytree structure.

    They then share compiled programs, and `jax.tree.map` can combine their weights.
    """

    source: Source = field(compare=False)

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.source)


def tokenizer_of(model: Model, given: Any = None) -> Any:
    """The given tokenizer, or else that of the checkpoint which the model came from."""
    if given is not None:
        return checked_tokenizer(given)
    if model.origin is None:
        raise InputError(
            "This model did not come from jaxloop.load, so it has no tokenizer. Give tokenizer=."
        )
    return model.origin.tokenizer


def checked_tokenizer(given: Any) -> Any:
    if not hasattr(given, "apply_chat_template"):
        raise InputError(
            f"tokenizer must be a transformers tokenizer, not a {type(given).__name__}. "
            "jaxloop.load_tokenizer gives one."
        )
    return given

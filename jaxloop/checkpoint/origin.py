"""What a loaded model remembers of its checkpoint: enough to find its tokenizer."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from jaxloop.checkpoint.source import Source
from jaxloop.checkpoint.tokenizer import load_tokenizer
from jaxloop.errors import InputError

if TYPE_CHECKING:
    from jaxloop.model.decoder import Model

logger = logging.getLogger(__name__)

# The very objects that `load` returned. Their own `origin` is not to be trusted, because a jitted
# function that has seen two models of one shape gives both the `origin` of the first.
_sources: WeakKeyDictionary[Model, Source] = WeakKeyDictionary()
_tokenizers: WeakKeyDictionary[Model, Any] = WeakKeyDictionary()


def remember(model: Model, source: Source) -> None:
    _sources[model] = source


def source_of(model: Model) -> Source | None:
    """The checkpoint of a loaded model, or of one made from it, as by `jax.tree.map`."""
    if model in _sources:
        return _sources[model]
    source = model.origin.source
    if source and any(m.config == model.config and s != source for m, s in _sources.items()):
        logger.warning(
            "Several checkpoints of this shape are loaded, and this model is taken to come from "
            "%s. If it needs another's tokenizer, give tokenizer=.",
            source.name,
        )
    return source


def tokenizer_of(model: Model, given: Any = None) -> Any:
    """The given tokenizer, or else that of the checkpoint which the model came from."""
    if given is not None:
        return checked_tokenizer(given)
    if model not in _tokenizers:
        if (source := source_of(model)) is None:
            raise InputError(
                "A model that jaxloop.load did not read has no tokenizer. Give tokenizer=."
            )
        _tokenizers[model] = load_tokenizer(source)
    return _tokenizers[model]


def checked_tokenizer(given: Any) -> Any:
    if not hasattr(given, "apply_chat_template"):
        raise InputError(
            f"tokenizer must be a transformers tokenizer, not a {type(given).__name__}. "
            "jaxloop.load_tokenizer gives one."
        )
    return given

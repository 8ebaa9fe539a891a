"""Test-time layer recurrence for pretrained language models, in JAX and Flax."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxloop.engine.stopwatch import Stopwatch
from jaxloop.errors import InputError
from jaxloop.model.config import Config
from jaxloop.schedule import Schedule

if TYPE_CHECKING:
    from jaxloop.checkpoint.loading import load
    from jaxloop.checkpoint.saving import save
    from jaxloop.checkpoint.tokenizer import load_tokenizer
    from jaxloop.generation.generating import generate, stream
    from jaxloop.generation.scoring import score
    from jaxloop.model.block import Block
    from jaxloop.model.decoder import Model
    from jaxloop.training.span_slopes import slopes
    from jaxloop.training.train import train

__version__ = "0.1.0"
__all__ = [
    "Block",
    "Config",
    "InputError",
    "Model",
    "Schedule",
    "Stopwatch",
    "generate",
    "load",
    "load_tokenizer",
    "save",
    "score",
    "slopes",
    "stream",
    "train",
]

# JAX and transformers take seconds to import, which a help page should not wait for.
_LAZY = {
    "Block": "jaxloop.model.block",
    "Model": "jaxloop.model.decoder",
    "generate": "jaxloop.generation.generating",
    "load": "jaxloop.checkpoint.loading",
    "load_tokenizer": "jaxloop.checkpoint.tokenizer",
    "save": "jaxloop.checkpoint.saving",
    "score": "jaxloop.generation.scoring",
    "slopes": "jaxloop.training.span_slopes",
    "stream": "jaxloop.generation.generating",
    "train": "jaxloop.training.train",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'jaxloop' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__

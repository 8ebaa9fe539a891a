"""What the two stored formats have in common: named tensors, checked against the model's."""

from dataclasses import replace
from typing import Protocol

import jax
import numpy as np

from jaxloop.config import Config
from jaxloop.errors import InputError
from jaxloop.model.parameters import Parameter, parameters

Shapes = dict[str, jax.ShapeDtypeStruct]

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Store(Protocol):
    """Tensors under their Hugging Face names."""

    tensors: Shapes

    def read(self, wanted: Shapes) -> dict[str, jax.Array]:
        """These tensors, each in the dtype and sharding asked for."""

    def read_whole(self, names: list[str]) -> dict[str, np.ndarray]:
        """These tensors on the host, as they are stored."""


class Contents:
    """Which of a store's tensors fills which parameter. Refuses a store that does not fit."""

    def __init__(self, store: Store, config: Config, source_name: str) -> None:
        self._embedding = _EMBEDDING
        if config.tied_head and _HEAD in store.tensors:
            # As transformers does: tie to whichever is there, and untie two that differ.
            if _EMBEDDING not in store.tensors:
                self._embedding = _HEAD
            elif not _equal(store, _EMBEDDING, _HEAD):
                config = replace(config, tied_head=False)
        self.config = config
        self._check(store.tensors, source_name)

    def part(self, layer: int | None) -> dict[str, Parameter]:
        """The tensors of one layer or, for None, of all that is outside the layers."""
        return {
            self._tensor_name(parameter.name, layer): parameter
            for parameter in parameters(self.config)
            if parameter.stacked == (layer is not None)
        }

    @property
    def parts(self) -> list[int | None]:
        return [None, *range(self.config.num_layers)]

    def _tensor_name(self, parameter: str, layer: int | None) -> str:
        special = {"embed_tokens.weight": self._embedding, _HEAD: _HEAD}
        return special.get(parameter, "model." + parameter.replace("layers.", f"layers.{layer}."))

    def _check(self, tensors: Shapes, source_name: str) -> None:
        expected = {
            name: parameter.tensor_shape
            for layer in self.parts
            for name, parameter in self.part(layer).items()
        }
        unknown = [
            name
            for name in tensors
            if name not in expected and name != _HEAD and not name.endswith("rotary_emb.inv_freq")
        ]
        missing = [name for name in expected if name not in tensors]
        for names, problem in ((missing, "is missing"), (unknown, "is unknown")):
            if names:
                more = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
                raise InputError(
                    f"In {source_name}, the tensor {names[0]}{more} {problem}. "
                    "The weights do not match config.json."
                )
        for name, shape in expected.items():
            if tensors[name].shape != shape:
                raise InputError(
                    f"In {source_name}, the tensor {name} has shape {tensors[name].shape}, "
                    f"and config.json implies {shape}."
                )


def _equal(store: Store, first: str, second: str) -> bool:
    tensors = store.read_whole([first, second])
    return np.array_equal(tensors[first], tensors[second])

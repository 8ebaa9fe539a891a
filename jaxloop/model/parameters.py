"""The table of a model's parameters, read from the modules' own declarations."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxloop.model.block import Block
from jaxloop.model.config import Config
from jaxloop.model.decoder import Model
from jaxloop.model.layers import Linear
from jaxloop.runtime.sharding import Axes

M = TypeVar("M", bound=nnx.Module)
Arrays = Mapping[str, jax.Array]


class Parameter(NamedTuple):
    """As the stacked layout holds it."""

    name: str  # its attribute path in the Model, as in `layers.mlp.up_proj.weight`
    shape: tuple[int, ...]  # with a leading axis of layers, if it is stacked
    axes: Axes
    dtype: np.dtype

    @property
    def stacked(self) -> bool:
        return self.name.startswith("layers.")

    @property
    def tensor_shape(self) -> tuple[int, ...]:
        """Its shape in one layer."""
        return self.shape[1:] if self.stacked else self.shape


@cache
def parameters(
    config: Config, dtype: str = "float32", quantize: str | None = None
) -> tuple[Parameter, ...]:
    return tuple(
        Parameter(name, variable.shape, variable.axes, variable.dtype)
        for name, variable in _variables(_abstract_model(config, dtype, quantize)).items()
    )


def parameter_count(config: Config) -> int:
    return sum(math.prod(parameter.shape) for parameter in parameters(config))


def assemble(
    config: Config,
    mesh: Mesh,
    quantize: str | None,
    outer: Arrays,
    layers: Arrays | Sequence[Arrays],
) -> Model:
    """A Model around arrays named as its parameters: stacked, or a mapping for each layer."""
    model = _abstract_model(config, "float32", quantize)
    model.mesh = mesh

    def block(arrays: Arrays) -> Block:
        assert isinstance(model.layers, Block)
        return _filled(nnx.clone(model.layers), arrays, "layers.")

    model.layers = block(layers) if isinstance(layers, Mapping) else nnx.List(map(block, layers))
    return _filled(model, outer)


def _filled(module: M, arrays: Arrays, prefix: str = "") -> M:
    variables = _variables(module)
    for name, array in arrays.items():
        variables[name.removeprefix(prefix)].set_value(array)
    return module


def _abstract_model(config: Config, dtype: str, quantize: str | None) -> Model:
    def build() -> Model:
        model = Model(config, rngs=nnx.Rngs(0), dtype=dtype)
        for _, node in list(nnx.iter_graph(model)):
            if quantize and isinstance(node, Linear):
                node.quantize()
        return model

    model: Model = jax.eval_shape(build)
    return model


def _variables(module: nnx.Module) -> dict[str, nnx.Param[jax.Array]]:
    return {
        ".".join(map(str, path)): node
        for path, node in nnx.iter_graph(module)
        if isinstance(node, nnx.Param)
    }

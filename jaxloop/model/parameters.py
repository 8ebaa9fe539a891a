"""The table of a model's parameters, read from the modules' own declarations."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxloop.devices.sharding import Axes
from jaxloop.model.block import Block
from jaxloop.model.config import Config, Quantization
from jaxloop.model.decoder import Model
from jaxloop.model.layers import is_variable
from jaxloop.model.quantized import quantized

M = TypeVar("M", bound=nnx.Module)
Arrays = Mapping[str, jax.Array]


class Parameter(NamedTuple):
    """One array of a model, as the stacked layout holds it."""

    name: str  # its attribute path in the Model, as in `layers.mlp.up_proj.weight`
    shape: tuple[int, ...]  # with a leading axis of layers, if it is stacked
    axes: Axes
    dtype: np.dtype
    layers: tuple[int, ...] = ()  # the layers that have it, which in a hybrid may not be all

    @property
    def stacked(self) -> bool:
        return self.name.startswith("layers.")

    @property
    def is_matrix(self) -> bool:
        return self.name.endswith(".weight") and len(self.tensor_shape) == 2

    @property
    def tensor_shape(self) -> tuple[int, ...]:
        """Its shape in one layer."""
        return self.shape[1:] if self.stacked else self.shape


def parameters(
    config: Config,
    dtype: str = "float32",
    quantization: Quantization | None = None,
    block: type[Block] = Block,
    shards: int = 1,
) -> tuple[Parameter, ...]:
    """All of a model's parameters. Any that declares no `axes` is replicated on every device."""
    return _parameters(config, dtype, quantization, block, shards)


@cache  # apart from `parameters`, where each way of spelling the defaults would trace a model again
def _parameters(*description: Any) -> tuple[Parameter, ...]:
    model = abstract_model(*description)
    by_name: dict[str, Parameter] = {}
    every_layer = tuple(range(model.config.num_layers))
    for name, variable in variables(model).items():
        parameter = Parameter(name, variable.shape, getattr(variable, "axes", ()), variable.dtype)
        if separate := re.fullmatch(r"layers\.(\d+)\.(.+)", name):
            # A hybrid's layers are separate, so each adds itself to the stacked parameter.
            name = f"layers.{separate[2]}"
            earlier = by_name[name].layers if name in by_name else ()
            layers = (*earlier, int(separate[1]))
            shape = (len(layers), *parameter.shape)
            parameter = parameter._replace(name=name, shape=shape, layers=layers)
        elif parameter.stacked:
            parameter = parameter._replace(layers=every_layer)
        by_name[name] = parameter
    return tuple(by_name.values())


def parameter_count(config: Config) -> int:
    return sum(math.prod(parameter.shape) for parameter in parameters(config))


def abstract_model(
    config: Config,
    dtype: str = "float32",
    quantization: Quantization | None = None,
    block: type[Block] = Block,
    shards: int = 1,
) -> Model:
    """A Model with a shape and a dtype in the place of each array. `shards` is for `quantized`."""
    trace = _traced if block is Block else _traced.__wrapped__  # a subclass may have been edited
    model = trace(config, dtype, quantization, block, shards if quantization else 1)
    copy: Model = jax.tree.map(lambda leaf: leaf, model)
    return copy


@cache
def _traced(
    config: Config, dtype: str, quantization: Quantization | None, block: type[Block], shards: int
) -> Model:
    def build() -> Model:
        model = Model(config, rngs=nnx.Rngs(0), dtype=dtype, block=block)
        model.quantize = quantization.kind if quantization else None
        return quantized(model, quantization, shards)

    model: Model = jax.eval_shape(build)
    return model


def beside(weight: str, name: str) -> str:
    """The name of another array of the module that has this weight, such as its `scale`."""
    return weight.removesuffix("weight") + name


def assemble(
    abstract: Model, mesh: Mesh, outer: Arrays, layers: Arrays | Sequence[Arrays]
) -> Model:
    """Fill an abstract model with arrays named as its parameters: stacked, or for each layer."""

    def block(index: int, arrays: Arrays) -> Block:
        empty = abstract.layers if isinstance(abstract.layers, Block) else abstract.layers[index]
        return _filled(empty, arrays, "layers.")

    model = _filled(abstract, outer)
    model.mesh = mesh
    if isinstance(layers, Mapping):
        model.layers = block(0, layers)
    else:
        model.layers = nnx.List(block(index, arrays) for index, arrays in enumerate(layers))
    return model


def variables(module: nnx.Module) -> dict[str, Any]:
    """Each `nnx.Variable` or bare array in a module, by its attribute path."""
    leaves = jax.tree.leaves_with_path(module, is_leaf=is_variable)
    return {_name(path): leaf for path, leaf in leaves}


def arrays_of(module: nnx.Module) -> dict[str, jax.Array]:
    leaves = variables(module).items()
    return {name: leaf.get_value() if is_variable(leaf) else leaf for name, leaf in leaves}


def _filled(module: M, arrays: Arrays, prefix: str = "") -> M:
    def fill(path: Any, leaf: Any) -> Any:
        return jax.tree.map(lambda old: arrays.get(prefix + _name(path), old), leaf)

    filled: M = jax.tree.map_with_path(fill, module, is_leaf=is_variable)
    return filled


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")

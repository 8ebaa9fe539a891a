"""The table of a model's parameters, read from the modules' own declarations."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxloop.config import Config
from jaxloop.errors import InputError, quote
from jaxloop.model.decoder import Model
from jaxloop.sharding import Axes


class Parameter(NamedTuple):
    name: str  # its attribute path in the Model, as in `layers.mlp.up_proj.weight`
    shape: tuple[int, ...]  # with a leading axis of layers, if it is stacked
    axes: Axes

    @property
    def stacked(self) -> bool:
        return self.name.startswith("layers.")

    @property
    def tensor_shape(self) -> tuple[int, ...]:
        """Its shape in one layer."""
        return self.shape[1:] if self.stacked else self.shape


@cache
def parameters(config: Config) -> tuple[Parameter, ...]:
    return tuple(
        Parameter(name, variable.shape, variable.axes)
        for name, variable in _variables(_abstract_model(config)).items()
    )


def assemble(config: Config, mesh: Mesh, arrays: Mapping[str, jax.Array]) -> Model:
    """A Model around `arrays`, one for each parameter's name."""
    model = _abstract_model(config)
    model.mesh = mesh
    for name, variable in _variables(model).items():
        variable.set_value(arrays[name])
    return model


def compute_dtype(dtype: DTypeLike | None) -> np.dtype:
    """The dtype that a model runs in: by default float32 on a CPU, and bfloat16 elsewhere."""
    if dtype is None:
        dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    with suppress(TypeError, ValueError, SyntaxError):  # what NumPy makes of an unknown name
        if np.dtype(dtype) in (jnp.float32, jnp.bfloat16):
            return np.dtype(dtype)
    raise InputError(f"The dtype must be float32 or bfloat16, not {quote(dtype)}.")


def _abstract_model(config: Config) -> Model:
    model: Model = jax.eval_shape(lambda: Model(config, rngs=nnx.Rngs(0)))
    return model


def _variables(model: Model) -> dict[str, nnx.Param[jax.Array]]:
    return {
        ".".join(map(str, path)): node
        for path, node in nnx.iter_graph(model)
        if isinstance(node, nnx.Param)
    }

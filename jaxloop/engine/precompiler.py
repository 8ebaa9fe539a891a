"""Compiles an engine's programs before there are any weights. JAX keeps them for the real run."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxloop.engine.device import signature
from jaxloop.engine.stopwatch import Stopwatch
from jaxloop.model.decoder import Model
from jaxloop.model.parameters import assemble
from jaxloop.placement import Placement

_TOKEN = 100  # what every row seems to choose. It is seldom a stop token


def without_weights(placement: Placement) -> Model:
    """The model that `load` would give, with a shape and a sharding in the place of each array."""
    assert isinstance(placement.mesh, Mesh)
    stacked = placement.layout == "stacked"
    outer: Any = {}
    layer = {}
    for parameter in placement.parameters:
        if parameter.stacked:
            layer[parameter.name] = placement.target(parameter, stacked=stacked)
        else:
            outer[parameter.name] = placement.target(parameter)
    layers: Any = layer if stacked else [layer] * placement.config.num_layers
    return assemble(placement.abstract_model(), placement.mesh, outer, layers)


class Precompiler(Stopwatch):
    """For an engine on a model `without_weights`: it compiles each program, and runs none."""

    def __init__(self) -> None:
        super().__init__()
        self._results: dict[Any, Any] = {}  # their shapes, by the program's signature

    def run(self, function: Any, *arguments: Any, **static: Any) -> Any:
        program = signature(function, arguments, static)
        if program not in self._results:
            self._results[program] = function.lower(*arguments, **static).compile().out_info
        return self._results[program]

    def fetch(self, arrays: Any) -> Any:
        return jax.tree.map(lambda shape: np.full(shape.shape, _TOKEN, shape.dtype), arrays)

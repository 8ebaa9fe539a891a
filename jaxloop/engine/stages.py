"""Cuts a schedule into stages: runs of a few steps, which are each one call of a program.

The program takes the steps' weights and slots as arguments. So it serves every like stage of every
schedule, and the time to compile grows with neither the model's depth nor the schedule's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import groupby, starmap
from typing import Any, NamedTuple

import jax
from flax import nnx

from jaxloop.devices import backend
from jaxloop.model.adaptation import Row, with_whole_weights
from jaxloop.model.block import Block
from jaxloop.model.decoder import Model
from jaxloop.model.layers import is_variable
from jaxloop.model.layouts import attention_specs, without_slicing
from jaxloop.model.positions import AttentionSpec
from jaxloop.model.step_table import StepTable
from jaxloop.model.tokenwise import require_tokenwise
from jaxloop.schedule import Schedule
from jaxloop.schedule.learned import LAYERS
from jaxloop.schedule.steps import Step

_with_whole_weights = jax.jit(with_whole_weights, static_argnums=2)
_BRANCHES = "reuses_kv", "starts_pass", "ends_pass"  # the fields on which a step branches


@dataclass(frozen=True, eq=False)
class _Structure:
    """All of `Weights` that is static. Equal ones are one object, which a call compares at once."""

    tree: Any
    specs: tuple[AttentionSpec, ...]


_structure = cache(_Structure)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Weights:
    """Modules, flattened once. Flax would take longer to flatten a layer than a GPU to run it."""

    arrays: list[jax.Array]
    structure: _Structure = field(metadata={"static": True})

    @classmethod
    def of(cls, modules: Any, specs: tuple[AttentionSpec, ...] = ()) -> Weights:
        arrays, tree = jax.tree.flatten(modules)
        return cls(arrays, _structure(tree, specs))

    @classmethod
    def around_layers(cls, model: Model) -> Weights:
        """The model with no layers, but with each layer's `AttentionSpec`."""
        copy: Model = jax.tree.map(lambda leaf: leaf, model, is_leaf=is_variable)
        copy.layers = nnx.List()
        return cls.of(copy, tuple(attention_specs(model.layers, model.config.num_layers)))

    @property
    def specs(self) -> tuple[AttentionSpec, ...]:
        return self.structure.specs

    def modules(self) -> Any:
        return jax.tree.unflatten(self.structure.tree, self.arrays)


LayersOf = Callable[[Sequence[Step]], Weights]


class Stage(NamedTuple):
    steps: tuple[Step, ...]
    layers: Weights  # a Block for each step, or else the stack of all layers
    table: StepTable  # the steps' rows, on the devices


class Route(NamedTuple):
    """The stages of one pass through a schedule."""

    options: StepTable  # it has no rows, and only says what the schedule uses
    stages: list[Stage]

    def part(self, start: int, stop: int | None = None) -> Route:
        return Route(self.options, self.stages[start:stop])


class StagePlanner:
    """Makes the routes of one model. `pool_of` has each slot's pool."""

    def __init__(self, model: Model, pool_of: dict[int, int]) -> None:
        self._layers = without_slicing(model.layers, model.config.num_layers)
        self._model, self._pool_of = model, pool_of

    def routes(
        self,
        paths: Sequence[Sequence[Step]],
        like: Schedule,
        size: int,
        placed: Callable[[Any], Any],
    ) -> list[Route]:
        """A route for each path, with the rule and weights of `like`, and stages of `size` or 1.

        All have the same options, so that one can take over another's state. `placed` puts a tree
        of arrays on the devices.
        """
        require_tokenwise(self._model, like)
        tables = StepTable.alike(paths, like)
        learned = dict(tables[0].weights)
        layers_of = self._layers_of(learned.pop(LAYERS, {}))
        learned = learned and placed(learned)
        routes = []
        for steps, table in zip(paths, tables, strict=True):
            stages = []
            for start, stop in self._cuts(steps, size, layers_of):
                rows = replace(table.rows(start, stop, {}), constants=_constants(steps[start]))
                rows = placed(rows)
                if any(steps[start].learned):
                    rows = replace(rows, weights=learned)
                own = tuple(steps[start:stop])
                stages.append(Stage(own, layers_of(own), rows))
            routes.append(Route(table.rows(0, 0, {}), stages))
        return routes

    def _layers_of(self, whole: dict[str, Any]) -> LayersOf:
        """A function that gives a stage's layers. Those learned `whole` replace the model's."""
        layers = self._layers

        @cache
        def block(layer: int, row: int) -> Block:
            if not row:
                return _sliced(layers, layer) if isinstance(layers, Block) else layers[layer]
            arrays = {name: array[row - 1] for name, array in whole.items()}
            own: Block = _with_whole_weights(block(layer, 0), Row(arrays, True), self._model.dtype)
            return own

        @cache
        def of_rows(*rows: tuple[int, int]) -> Weights:
            if isinstance(layers, Block) and not any(row for _, row in rows):
                return Weights.of(layers)
            return Weights.of(list(starmap(block, rows)))

        return lambda steps: of_rows(*((step.layer, step.row(LAYERS)) for step in steps))

    def _cuts(
        self, steps: Sequence[Step], size: int, layers_of: LayersOf
    ) -> Iterator[tuple[int, int]]:
        """The start and stop of each stage: `size` steps of one kind, or else a single step."""

        def kind(index: int) -> Any:
            step = steps[index]
            pool = None if step.is_recurrent else self._pool_of[step.slot]
            return _constants(step), any(step.learned), pool, layers_of([step]).structure

        for _, of_a_kind in groupby(range(len(steps)), kind):
            start, *rest = of_a_kind
            end = start + 1 + len(rest)
            while start < end:
                slots = {step.slot for step in steps[start : min(start + size, end)]}
                stop = start + (size if len(slots) == size else 1)  # no slot can be donated twice
                yield start, stop
                start = stop


def _sliced(stack: Block, layer: int) -> Block:
    block: Block = jax.tree.map(lambda stacked: stacked[layer], stack)
    return block


def _constants(step: Step) -> tuple[tuple[str, Any], ...]:
    """The fields that a step's program is compiled for. A GPU waits for the host at a branch."""
    names = ("is_recurrent", *(() if backend.hardware().has_free_branches else _BRANCHES))
    return tuple((name, getattr(step, name)) for name in names)

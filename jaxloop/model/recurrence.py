"""A schedule as compiled recurrence: a table of steps, one step function, and its driver."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxloop.model.block import Block
from jaxloop.model.cache import Cache
from jaxloop.model.positions import Positions
from jaxloop.schedule import Schedule
from jaxloop.sharding import constrain


class Steps(NamedTuple):
    """A row for each step. It is data, so schedules of one length share a compiled program."""

    layer: jax.Array | np.ndarray  # int32 [steps]
    slot: jax.Array | np.ndarray  # int32 [steps]: never shared, as if the layers were copied out

    @classmethod
    def of(cls, schedule: Schedule) -> Steps:
        layer = np.asarray(schedule.path, np.int32)
        return cls(layer, np.arange(len(layer), dtype=np.int32))


class Stream(NamedTuple):
    """What one step hands to the next."""

    hidden: jax.Array  # float32 [batch, time, hidden]
    cache: Cache | None


def layer_at(layers: Block, index: ArrayLike) -> Block:
    """One layer out of a Block whose parameters are stacked on a leading axis."""
    layer: Block = jax.tree.map(lambda stacked: stacked[index], layers)
    return layer


def step(
    layers: Block, row: Steps, stream: Stream, positions: Positions, mesh: Mesh | None
) -> Stream:
    layer = layer_at(layers, row.layer)
    hidden, cache = layer.run(stream.hidden, positions, stream.cache, jnp.asarray(row.slot))
    return Stream(constrain(hidden, mesh, ("batch", None, None)), cache and cache.sharded(mesh))


def scan_steps(
    layers: Block,
    steps: Steps,
    stream: Stream,
    positions: Positions,
    mesh: Mesh | None,
    *,
    keep_states: bool = False,
) -> tuple[Stream, jax.Array | None]:
    """Visit every row in order. With `keep_states`, also return each step's hidden state."""

    def visit(stream: Stream, row: Steps) -> tuple[Stream, jax.Array | None]:
        stream = step(layers, row, stream, positions, mesh)
        return stream, stream.hidden if keep_states else None

    return jax.lax.scan(visit, stream, steps)

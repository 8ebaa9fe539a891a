"""A schedule as compiled recurrence: a table of steps, one step function, and its drivers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxloop import backend
from jaxloop.model.block import Block
from jaxloop.model.cache import Cache
from jaxloop.model.mixing import Kernel, Read, attend, attend_fused
from jaxloop.model.positions import Positions
from jaxloop.schedule import Schedule
from jaxloop.sharding import constrain

T = TypeVar("T")

# The two layouts: one Block whose parameters have a leading axis of layers, or a Block for each.
Layers = Block | nnx.List[Block]


class Steps(NamedTuple):
    """A row for each step. It is data, so schedules of one length share a compiled program."""

    layer: ArrayLike  # int32 [steps]
    slot: ArrayLike  # int32 [steps]: never shared, as if the layers were copied out

    @classmethod
    def of(cls, schedule: Schedule) -> Steps:
        layer = np.asarray(schedule.path, np.int32)
        return cls(layer, np.arange(len(layer), dtype=np.int32))

    @property
    def size(self) -> int:
        return np.size(self.slot)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Unrolled:
    """The same rows as constants, so that the program names each step's weights and slot."""

    rows: tuple[Steps, ...]

    @classmethod
    def of(cls, steps: Steps) -> Unrolled:
        return cls(tuple(map(Steps, *(np.asarray(column).tolist() for column in steps))))


class Setting(NamedTuple):
    """What all the steps of a pass share."""

    layers: Layers
    positions: Positions
    mesh: Mesh | None
    prefix: Cache | None = None  # of one row: the tokens before every row's own
    kernel: Kernel | None = None  # for fused attention


class Stream(NamedTuple):
    """What one step hands to the next."""

    hidden: jax.Array  # float32 [batch, time, hidden]
    cache: Cache | None


def with_layer(layers: Layers, index: ArrayLike, method: Callable[..., T], *inputs: Any) -> T:
    """Call a method of layer `index`. This alone knows how each layout finds a layer."""
    if isinstance(layers, Block):
        layers, inputs = _tied(layers, inputs)
        return method(jax.tree.map(lambda stacked: stacked[index], layers), *inputs)
    method = cast(Callable[..., T], jax.jit(method))  # traced once, and not once for each layer
    if isinstance(index, int):
        layer, inputs = _tied(layers[index], inputs)
        return method(layer, *inputs)
    result: T = jax.lax.switch(index, [partial(method, layer) for layer in layers], *inputs)
    return result


def _tied(weights: Block, inputs: T) -> tuple[Block, T]:
    """Keeps XLA from converting weights ahead of their step, and holding that wider copy."""
    if any(backend.converts(array.dtype) for array in jax.tree.leaves(weights)):
        weights, inputs = jax.lax.optimization_barrier((weights, inputs))
    return weights, inputs


def step(setting: Setting, row: Steps, stream: Stream) -> Stream:
    """The cache stays outside `with_layer`, because XLA copies whatever a switch updates."""
    (layers, positions, mesh, prefix, kernel), (hidden, cache) = setting, stream
    heads = with_layer(layers, row.layer, Block.before_mixing, hidden, positions)
    if prefix is not None:
        heads = prefix.before(row.slot, heads)
    if cache is not None:
        cache = cache.write(row.slot, heads)
    # A prefill never reads back what it wrote, for which XLA would copy the whole cache.
    read: Read = heads.read
    if cache is not None and heads.keys.shape[-1] < cache.capacity:
        read = partial(cache.read, row.slot)
    if kernel is None:
        mixed = attend(heads, read, positions)
    else:
        mixed = attend_fused(heads, read, positions, kernel, mesh)
    hidden = with_layer(layers, row.layer, Block.after_mixing, hidden, mixed)
    return Stream(constrain(hidden, mesh, ("batch", None, None)), cache and cache.sharded(mesh))


def run_steps(setting: Setting, steps: Steps | Unrolled, stream: Stream) -> Stream:
    """Visit every row in order."""
    if isinstance(steps, Steps):
        return jax.lax.scan(lambda stream, row: (step(setting, row, stream), None), stream, steps)[
            0
        ]
    for row in steps.rows:
        stream = step(setting, row, stream)
    return stream


def each_hidden(setting: Setting, steps: Steps, stream: Stream) -> jax.Array:
    """The hidden state after each step."""

    def visit(stream: Stream, row: Steps) -> tuple[Stream, jax.Array]:
        stream = step(setting, row, stream)
        return stream, stream.hidden

    return jax.lax.scan(visit, stream, steps)[1]

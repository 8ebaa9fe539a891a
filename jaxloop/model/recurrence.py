"""A schedule as compiled recurrence: a table of steps, one step function, and its drivers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxloop.model.attention_kernels import Heads, Kernel, Read, attend, attend_fused
from jaxloop.model.block import Block
from jaxloop.model.kv_cache import Cache
from jaxloop.model.positions import Positions
from jaxloop.runtime import backend
from jaxloop.runtime.sharding import constrain
from jaxloop.schedule import Schedule
from jaxloop.schedule.notation import Step

T = TypeVar("T")

# The two layouts: one Block whose parameters have a leading axis of layers, or a Block for each.
Layers = Block | nnx.List[Block]

_COLUMN_TYPES = np.int32, np.float32, bool, np.float32, bool, np.float32  # of a Step's fields


class Blend(NamedTuple):
    """The columns for `@step` and `@anchor`, named as in a `Step`."""

    opens: ArrayLike  # bool [steps]
    size: ArrayLike  # float32 [steps]
    keeps: ArrayLike  # bool [steps]
    anchor: ArrayLike  # float32 [steps]


class Steps(NamedTuple):
    """A row for each step. It is data, so schedules of one length share a compiled program.

    Columns that would change nothing are left out, and then cost nothing.
    """

    layer: ArrayLike  # int32 [steps]
    slot: ArrayLike  # int32 [steps]: never shared, as if the layers were copied out
    scales: ArrayLike | None = None  # float32 [steps, 2]
    blend: Blend | None = None

    @classmethod
    def of(cls, schedule: Schedule) -> Steps:
        return next(cls.alike([schedule]))

    @classmethod
    def alike(cls, schedules: Sequence[Schedule]) -> Iterator[Steps]:
        """Tables of one shape, for one program. The shorter ones end in rows that must not run."""
        longest = max(len(schedule.steps) for schedule in schedules)
        scaled, blended = any(s.scaled for s in schedules), any(s.blended for s in schedules)
        for schedule in schedules:
            rows = [*schedule.steps, *[Step(0)] * (longest - len(schedule.steps))]
            layer, scales, *blend = map(np.array, zip(*rows, strict=True), _COLUMN_TYPES)
            slot = np.arange(longest, dtype=np.int32)
            yield cls(layer, slot, scales if scaled else None, Blend(*blend) if blended else None)

    @property
    def size(self) -> int:
        return np.size(self.slot)

    def row(self, index: ArrayLike) -> Steps:
        row: Steps = jax.tree.map(lambda column: column[index], self)
        return row


@jax.tree_util.register_static
@dataclass(frozen=True)
class Unrolled:
    """The same rows as constants, so that the program names each step's weights and slot."""

    rows: tuple[Steps, ...]

    @classmethod
    def of(cls, steps: Steps) -> Unrolled:
        def constant(cell: np.ndarray) -> Any:
            return tuple(cell.tolist()) if cell.ndim else cell.item()

        return cls(tuple(jax.tree.map(constant, steps.row(at)) for at in range(steps.size)))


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
    kept: tuple[jax.Array, jax.Array] | None  # for a blend: the pass's input, and the anchor

    @classmethod
    def start(
        cls, hidden: jax.Array, steps: Steps | Unrolled, cache: Cache | None = None
    ) -> Stream:
        blend = (steps if isinstance(steps, Steps) else steps.rows[0]).blend
        return cls(hidden, cache, None if blend is None else (hidden, hidden))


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


def step(
    setting: Setting, row: Steps, stream: Stream, shared: Heads | None = None
) -> tuple[Stream, Heads]:
    """The one step function. It also returns its heads, which as `shared` are another's prefix.

    The cache stays outside `with_layer`, because XLA copies whatever a switch updates.
    """
    (layers, positions, mesh, prefix, kernel), (hidden, cache, kept) = setting, stream
    heads = with_layer(layers, row.layer, Block.before_mixing, hidden, positions)
    if shared is not None:
        heads = heads.after(shared.keys, shared.values)
    if prefix is not None:
        heads = heads.after(*prefix.read(row.slot, 0, prefix.capacity))
    if cache is not None:
        cache = cache.write(row.slot, heads)
    # A prefill never reads back what it wrote, for which XLA would copy the whole cache.
    read: Read = heads.read
    if cache is not None and heads.keys.shape[-1] < cache.capacity:
        read = partial(cache.read, row.slot)
    if kernel is None or positions.windows is not None:
        mixed = attend(heads, read, positions, row.layer)
    else:
        mixed = attend_fused(heads, read, positions, kernel, mesh)
    output = with_layer(layers, row.layer, Block.after_mixing, hidden, mixed, row.scales)
    if row.blend is not None and kept is not None:
        opens, size, keeps, anchor = row.blend
        kept = jnp.where(opens, hidden, kept[0]), jnp.where(keeps, output, kept[1])
        output = _toward(_toward(kept[0], output, size), kept[1], anchor)
    output, kept = jax.tree.map(lambda x: constrain(x, mesh, ("batch", None, None)), (output, kept))
    return Stream(output, cache and cache.sharded(mesh), kept), heads


def _toward(start: jax.Array, end: jax.Array, share: ArrayLike) -> jax.Array:
    """Exact at both ends, even if the other end has overflowed."""
    return jnp.where(share == 1, end, jnp.where(share == 0, start, start + share * (end - start)))


def run_steps(setting: Setting, steps: Steps | Unrolled, stream: Stream) -> Stream:
    """Visit every row in order."""

    def visit(stream: Stream, row: Steps) -> tuple[Stream, None]:
        return step(setting, row, stream)[0], None

    if isinstance(steps, Steps):
        return jax.lax.scan(visit, stream, steps)[0]
    for row in steps.rows:
        stream, _ = visit(stream, row)
    return stream


def each_hidden(setting: Setting, steps: Steps, stream: Stream) -> jax.Array:
    """The hidden state after each step."""

    def visit(stream: Stream, row: Steps) -> tuple[Stream, jax.Array]:
        stream, _ = step(setting, row, stream)
        return stream, stream.hidden

    return jax.lax.scan(visit, stream, steps)[1]

"""A schedule as compiled recurrence: `run_step` runs one layer, and `run_steps` is the one loop."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxloop.model.attention_kernels import QKV, Kernel, ReadKV, attend, attend_fused
from jaxloop.model.between_passes import LoopState, end_pass, start_unit
from jaxloop.model.block import Block, Scales, as_layer
from jaxloop.model.kv_cache import KVCache
from jaxloop.model.layouts import Layers, with_layer
from jaxloop.model.positions import Positions
from jaxloop.model.step_table import StepTable
from jaxloop.runtime.sharding import constrain
from jaxloop.schedule.steps import Step

T = TypeVar("T")
KV = tuple[jax.Array, jax.Array]

_REUSED_KV = "reused_kv"


class Context(NamedTuple):
    """What is the same at every step."""

    layers: Layers
    positions: Positions
    mesh: Mesh | None
    # A prefix that all rows share: its filled KV cache when generating or, when scoring, its own
    # context, with which it is computed step by step along with the rows.
    prefix: KVCache | Context | None = None
    kernel: Kernel | None = None  # for fused attention
    is_reply: ArrayLike = False  # bool [batch, time]: the tokens that @on=prompt does not loop

    @property
    def mask(self) -> jax.Array:
        return self.positions.mask


class Carry(NamedTuple):
    """What one step hands to the next."""

    hidden: jax.Array  # float32 [batch, time, hidden]: the residual stream
    cache: KVCache | None
    loop: LoopState | None  # None if nothing happens between the schedule's passes
    prefix: Carry | None = None  # the shared prefix's own carry, when scoring

    @classmethod
    def start(cls, hidden: jax.Array, table: StepTable, cache: KVCache | None) -> Carry:
        return cls(hidden, cache, start_unit(table, hidden) if table.uses("ends_pass") else None)

    def extra_passes(self, mask: ArrayLike) -> jax.Array:
        """Int32 [batch]: the passes after the first that each row's tokens used under `@halt`."""
        if self.loop is None or self.loop.extra_passes is None:
            return jnp.zeros(len(self.hidden), jnp.int32)
        return self.loop.extra_passes.sum(axis=1, where=mask)

    def sharded(self, mesh: Mesh | None) -> Carry:
        by_row = partial(constrain, mesh=mesh, axes=("batch", None, None))
        loop = self.loop
        if loop is not None:
            x, first_output = jax.tree.map(by_row, (loop.x, loop.first_output))
            loop = loop._replace(x=x, first_output=first_output)
        return Carry(by_row(self.hidden), self.cache and self.cache.sharded(mesh), loop)


def run_steps(
    context: Context,
    table: StepTable,
    carry: Carry,
    *,
    bounds: tuple[ArrayLike, ArrayLike] | None = None,
    collect: bool = False,
    remat: bool = False,
) -> tuple[Carry, jax.Array | None]:
    """Run a table's steps in order. Every forward pass, prefill, decoding step and score does.

    Args:
        context: The layers and the tokens' positions.
        table: The schedule.
        carry: The state before the first step.
        bounds: Run only the rows from one index to another. They may be traced, so that one
            program serves every schedule of a sweep, but then there is no gradient.
        collect: Also return the hidden state after each step, [steps, batch, time, hidden].
        remat: For a gradient, keep only each step's input, and compute the rest again.

    Returns:
        The state after the last step, and what was collected or None.
    """

    def visit(carry: Carry, row: dict[str, Any]) -> tuple[Carry, jax.Array | None]:
        carry = _step_after_prefix(context, table, Step(**row), carry)
        return carry, carry.hidden if collect else None

    def visit_row(index: jax.Array, carry: Carry) -> Carry:
        return visit(carry, {name: column[index] for name, column in table.columns.items()})[0]

    assert (bounds is None and table.unrolled is None) or not (collect or remat)
    if bounds is not None:
        return jax.lax.fori_loop(*bounds, visit_row, carry), None
    if table.unrolled is not None:
        for step in table.unrolled:
            carry = _step_after_prefix(context, table, step, carry)
        return carry, None
    # Without this policy, a step that reads one slot would keep the whole cache for the gradient.
    policy = jax.checkpoint_policies.save_only_these_names(_REUSED_KV)
    body = jax.checkpoint(visit, prevent_cse=False, policy=policy) if remat else visit
    return jax.lax.scan(body, carry, table.columns)


def _step_after_prefix(context: Context, table: StepTable, step: Step, carry: Carry) -> Carry:
    """Get a shared prefix's keys and values for this step, and run the rows with them.

    Scoring runs its prefix here, so that the two share one read of the layer's weights.
    """
    prefix, prefix_kv = carry.prefix, None
    if isinstance(context.prefix, KVCache):
        prefix_kv = context.prefix.read(step.slot, 0, context.prefix.capacity)
    elif context.prefix is not None and prefix is not None:
        prefix, prefix_kv = run_step(context.prefix, table, step, prefix)
    return run_step(context, table, step, carry, prefix_kv)[0]._replace(prefix=prefix)


def run_step(
    context: Context, table: StepTable, step: Step, carry: Carry, prefix_kv: KV | None = None
) -> tuple[Carry, KV]:
    """Run one layer, and the update rule if a pass ends there. `step`'s fields may be traced.

    Returns the next carry, and the layer's keys and values for the rows' tokens.
    """
    x, cache, loop, _ = carry
    if loop is not None:
        loop = _cond(step.starts_unit, partial(start_unit, table, x), lambda same: same, loop)

    positions = context.positions._replace(layer=step.layer)
    qkv = _queries_keys_values(context.layers, step, x, positions, cache)
    if prefix_kv is not None:
        qkv = qkv.after(*prefix_kv)

    # The KV cache is written here, and not in `with_layer`, whose `lax.switch` would copy it.
    # It has no slots for @on=prompt's later passes, which no reply reads: those are dropped.
    if cache is not None:
        has_every_slot = cache.slots >= table.total_slots
        cache = (cache.write if has_every_slot else cache.write_or_drop)(step.slot, qkv)

    # A prefill has all its keys at hand. Reading them back would make XLA copy the whole cache.
    read: ReadKV = qkv.read
    if cache is not None and qkv.keys.shape[-1] < cache.capacity:
        read = partial(cache.read, step.slot)
    if context.kernel is None or positions.windows is not None:
        attn_output = attend(qkv, read, positions)
    else:
        attn_output = attend_fused(qkv, read, positions, context.kernel, context.mesh)
    x = with_layer(context.layers, step.layer, _finish, step.layer, x, attn_output, step.scales)

    if loop is not None:
        update = partial(end_pass, table, step, context.is_reply)
        x, loop = _cond(step.ends_pass, update, lambda *same: same, x, loop)
    return Carry(x, cache, loop).sharded(context.mesh), (qkv.keys, qkv.values)


def _queries_keys_values(
    layers: Layers, step: Step, x: jax.Array, positions: Positions, cache: KVCache | None
) -> QKV:
    """Under `@cache=first`, a later pass computes only queries, and takes the rest from `cache`."""

    def computed(*_: jax.Array) -> QKV:
        return with_layer(layers, step.layer, _project_qkv, x, positions)

    def reused(*keys_and_values: jax.Array) -> QKV:
        queries = with_layer(layers, step.layer, _project_queries, x, positions)
        return QKV(queries, *(each.astype(queries.dtype) for each in keys_and_values))

    if step.reuses_kv is False:
        return computed()
    assert cache is not None
    stored = cache.read(step.slot, positions.cache_positions[0], x.shape[1])
    return _cond(step.reuses_kv, reused, computed, *checkpoint_name(stored, _REUSED_KV))


def _cond(flag: Any, if_true: Callable[..., T], if_false: Callable[..., T], *operands: Any) -> T:
    """`lax.cond`, or a plain `if` where the flag is a constant."""
    if isinstance(flag, bool):
        return if_true(*operands) if flag else if_false(*operands)
    result: T = jax.lax.cond(flag, if_true, if_false, *operands)
    return result


# These look their methods up on the instance, so that a subclass's overrides run.


def _project_qkv(block: Block, x: jax.Array, positions: Positions) -> QKV:
    return QKV(*as_layer(block, positions.layer).project_qkv(x, positions))


def _project_queries(block: Block, x: jax.Array, positions: Positions) -> jax.Array:
    return _project_qkv(block, x, positions).queries  # XLA drops the unused projections


def _finish(
    block: Block, layer: ArrayLike, x: jax.Array, attn_output: jax.Array, scales: Scales
) -> jax.Array:
    return as_layer(block, layer).finish(x, attn_output, scales).astype(x.dtype)

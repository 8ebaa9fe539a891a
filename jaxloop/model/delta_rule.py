"""Linear attention by the gated delta rule (arXiv 2412.06464), after a short convolution.

Each value head keeps a matrix S [key_dim, value_dim]. A token first decays it, then corrects what
it gives for the token's key, and then reads it:

    S <- decay * S;    S <- S + k (strength * (v - k S));    output = q S

Decoding does just that. A prefill does the same for a *segment* of consecutive tokens at once,
with matmuls alone. All of it is in float32.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxloop.devices import backend
from jaxloop.devices.sharding import BY_HEAD, BY_ROW, on_each_device
from jaxloop.model.layers import contract, unit_length
from jaxloop.model.segments import NONE, SEGMENT_TOKENS, Segment
from jaxloop.model.state_pool import STATE_SPEC, RecurrentState, StatePool
from jaxloop.model.variants import Hybrid
from jaxloop.utils.sizes import geometric, padded


class DeltaInputs(NamedTuple):
    """What a layer makes of its tokens. Within this module, the axis of the batch may be absent."""

    qkv: jax.Array  # [batch, key_heads, time, channels], before the convolution
    log_decay: jax.Array  # [batch, key_heads, time, group]
    strength: jax.Array  # [batch, key_heads, time, group]
    taps: jax.Array  # [batch, key_heads, conv_size, channels]: the convolution's weights

    def map_tokens(self, function: Any) -> DeltaInputs:
        """With `function` applied to each array that has an axis of time."""
        qkv, log_decay, strength = map(function, self[:3])
        return DeltaInputs(qkv, log_decay, strength, self.taps)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Segments:
    """A chunk's tree of tokens, as `segments.plan` cuts it."""

    table: Any  # int32 [batch, segments, the fields of `Segment`]
    registers: int = field(metadata={"static": True})  # the states that are held at once

    @classmethod
    def of(cls, rows: Sequence[Sequence[Segment]], size: int) -> Segments:
        """In a table with room for `size` of each row's."""
        registers = 1 + max((segment.target for row in rows for segment in row), default=0)
        return cls(padded(rows, size, Segment()), geometric(registers, 4, 4))


def over_tree(inputs: DeltaInputs, segments: Segments, shape: Hybrid) -> jax.Array:
    """The outputs [batch, key_heads, time, group * value_dim], with no pool. It has a gradient."""

    def one_row(inputs: DeltaInputs, table: jax.Array) -> jax.Array:
        return _run_segments(inputs, table, len(table), segments.registers, shape)[0]

    return jax.vmap(one_row)(inputs, segments.table)


def over_whole_sequences(inputs: DeltaInputs, mask: jax.Array, shape: Hybrid) -> jax.Array:
    """`over_tree` for padded sequences. The real tokens are moved to the front, and then back."""
    order = jnp.argsort(~mask, axis=1, stable=True)[:, None, :, None]
    firsts = jnp.arange(0, mask.shape[1], SEGMENT_TOKENS)
    lengths = jnp.clip(mask.sum(axis=1, keepdims=True) - firsts, 0, SEGMENT_TOKENS)
    table = jnp.stack(jnp.broadcast_arrays(*Segment(firsts, lengths, source=0)), axis=-1)
    packed = inputs.map_tokens(lambda x: jnp.take_along_axis(x, order, axis=2))
    outputs = over_tree(packed, Segments(table, registers=1), shape)
    return jnp.take_along_axis(outputs, jnp.argsort(order, axis=2), axis=2)


def prefill(
    inputs: DeltaInputs,
    segments: Segments,
    pool: StatePool,
    shape: Hybrid,
    mesh: Mesh | None,
) -> tuple[jax.Array, StatePool]:
    """`over_tree`, where segments may start from the pool's states and leave theirs in it."""

    def on_device(inputs: DeltaInputs, tables: jax.Array, pool: StatePool) -> Any:
        inputs, table = jax.tree.map(lambda x: x[0], (inputs, tables))
        is_used = Segment(*table.T).first != NONE
        count = jnp.count_nonzero(is_used) if backend.hardware().skips_padding else len(table)
        outputs, after = _run_segments(inputs, table, count, segments.registers, shape, pool)
        return outputs[None], after

    local = on_each_device(on_device, mesh, (BY_HEAD, BY_ROW, STATE_SPEC), (BY_HEAD, STATE_SPEC))
    return local(inputs, segments.table, pool)  # type: ignore[no-any-return]


def decode(
    inputs: DeltaInputs,
    entries: jax.Array,
    pool: StatePool,
    shape: Hybrid,
    mesh: Mesh | None,
) -> tuple[jax.Array, StatePool]:
    """One token for each row. `entries` [replicas, rows] says where their states are, or -1."""

    def on_device(inputs: DeltaInputs, entries: jax.Array, pool: StatePool) -> Any:
        inputs, entries = jax.tree.map(lambda x: x[0], (inputs, entries))
        if not backend.hardware().has_free_branches:
            outputs, states = _one_token(inputs, pool.take(entries), shape)
            return outputs[None], pool.put(entries, states)

        # On a CPU, one row's state stays in a core's cache from its reading to its writing.
        def one_row(row: jax.Array, carry: tuple[jax.Array, StatePool]) -> Any:
            outputs, pool = carry
            own = inputs.map_tokens(lambda x: jax.lax.dynamic_slice_in_dim(x, row, 1, axis=1))
            state = jax.tree.map(lambda x: x[:, None], pool.read(entries[row]))
            output, state = _one_token(own, state, shape)
            pool = pool.write(entries[row], jax.tree.map(lambda x: x[:, 0], state))
            return jax.lax.dynamic_update_slice_in_dim(outputs, output, row, axis=1), pool

        rows = jnp.max(jnp.where(entries != NONE, jnp.arange(len(entries)) + 1, 0))
        outputs, pool = jax.lax.fori_loop(0, rows, one_row, (_no_outputs(inputs, shape), pool))
        return outputs[None], pool

    local = on_each_device(on_device, mesh, (BY_HEAD, BY_ROW, STATE_SPEC), (BY_HEAD, STATE_SPEC))
    return local(inputs, entries, pool)  # type: ignore[no-any-return]


class _Progress(NamedTuple):
    """What one segment hands to the next.

    Its state is written to the pool only then. If one turn of a loop read the pool and then wrote
    it, XLA would copy all of it.
    """

    outputs: jax.Array
    registers: RecurrentState  # with a leading axis of them
    pool: StatePool | None
    last_state: RecurrentState
    last_entry: jax.Array  # where `last_state` is to be written

    def written_pool(self) -> StatePool | None:
        return None if self.pool is None else self.pool.write(self.last_entry, self.last_state)


def _run_segments(
    inputs: DeltaInputs,
    table: jax.Array,
    count: ArrayLike,
    registers: int,
    shape: Hybrid,
    pool: StatePool | None = None,
) -> tuple[jax.Array, StatePool | None]:
    """One row of the batch, a segment at a time. Registers hold the states at its branches."""
    heads, time, _ = inputs.qkv.shape
    inputs = inputs.map_tokens(lambda x: jnp.pad(x, [(0, 0), (0, SEGMENT_TOKENS), (0, 0)]))
    empty = RecurrentState.empty(shape, heads)

    def visit(index: jax.Array, progress: _Progress) -> _Progress:
        segment, pool, state = Segment(*table[index]), progress.written_pool(), empty
        if pool is not None:
            state = _where(segment.read != NONE, pool.read(segment.read), state)
        state = _where(segment.source != NONE, _at(progress.registers, segment.source), state)

        first = jnp.where(segment.first == NONE, time, segment.first)
        cut = partial(jax.lax.dynamic_slice_in_dim, start_index=first, slice_size=SEGMENT_TOKENS)
        tokens = inputs.map_tokens(partial(cut, axis=1))
        output, state = _one_segment(tokens, segment.length, state, shape)

        # What this writes past the segment's end belongs to later segments, or to padding.
        outputs = jax.lax.dynamic_update_slice_in_dim(progress.outputs, output, first, axis=1)
        held = jax.tree.map(lambda x, new: x.at[segment.target].set(new), progress.registers, state)
        return _Progress(outputs, held, pool, state, segment.write)

    held = jax.tree.map(lambda x: jnp.zeros((registers, *x.shape)), empty)
    start = _Progress(_no_outputs(inputs, shape), held, pool, empty, jnp.int32(NONE))
    end: _Progress = jax.lax.fori_loop(0, count, visit, start)
    return end.outputs[:, :time], end.written_pool()


def _one_segment(
    tokens: DeltaInputs, length: ArrayLike, state: RecurrentState, shape: Hybrid
) -> tuple[jax.Array, RecurrentState]:
    """The first `length` tokens, in the chunked form. Indices: h key head, g group, i j tokens."""
    is_real = (jnp.arange(SEGMENT_TOKENS) < length)[:, None]
    # A later token's overflow would reach earlier ones through a product with 0, so it is set
    # aside here, and put back at the end.
    is_finite = jnp.isfinite(jnp.concatenate(tokens[:3], axis=-1)).all(axis=-1, keepdims=True)
    has_overflowed = jnp.cumsum(is_real & ~is_finite, axis=1) > 0
    tokens = tokens.map_tokens(lambda x: jnp.where(is_real & is_finite, x, 0))

    seen = jnp.concatenate([state.recent, tokens.qkv], axis=1)
    shifted = (seen[:, tap : tap + SEGMENT_TOKENS] for tap in range(shape.conv_size))
    convolved = sum(x * tokens.taps[:, tap, None] for tap, x in enumerate(shifted))
    queries, keys, values = _split(jnp.asarray(convolved), shape)
    strength = tokens.strength.swapaxes(1, 2)[..., None]  # [h, g, i, 1]

    # Summed from token j on, and not as a difference of two sums, which would lose precision.
    log_decay, is_later = tokens.log_decay.swapaxes(1, 2), jnp.tri(SEGMENT_TOKENS, k=-1, dtype=bool)
    terms = jnp.where(is_later, log_decay[..., None], 0)
    between = contract("im,hgmj->hgij", jnp.tri(SEGMENT_TOKENS), terms)
    decay = jnp.tril(jnp.exp(between))  # [h, g, i, j]: from token j to token i
    from_start = jnp.exp(jnp.cumsum(log_decay, axis=-1))[..., None]

    # Each token's correction depends on those before it, which makes a triangular system.
    stored = from_start * contract("hik,hgkv->hgiv", keys, state.matrix)
    overlap = strength * decay * contract("hik,hjk->hij", keys, keys)[:, None]
    errors = strength * (values.swapaxes(1, 2) - stored)
    corrections = contract("hgij,hgjv->hgiv", _unit_lower_inverse(overlap), errors)

    weights = decay * contract("hik,hjk->hij", queries, keys)[:, None]
    outputs = from_start * contract("hik,hgkv->hgiv", queries, state.matrix)
    outputs += contract("hgij,hgjv->hgiv", weights, corrections)
    outputs = outputs.swapaxes(1, 2).reshape(*tokens.qkv.shape[:2], -1)
    matrix = from_start[:, :, -1:] * state.matrix
    matrix += contract("hjk,hgjv->hgkv", keys, decay[:, :, -1, :, None] * corrections)

    recent = jax.lax.dynamic_slice_in_dim(seen, length, shape.conv_size - 1, axis=1)
    matrix = jnp.where(has_overflowed[:, -1, :, None, None], jnp.nan, matrix)
    outputs = jnp.where(is_real, jnp.where(has_overflowed, jnp.nan, outputs), 0)
    return outputs, RecurrentState(matrix, recent)


def _unit_lower_inverse(matrix: jax.Array) -> jax.Array:
    """The inverse of the identity plus the part of `matrix` [h, g, i, j] below its diagonal.

    It joins the inverses of neighbouring diagonal blocks, which double in size each time. That is
    as stable as substitution, and far faster than a triangular solver on such small matrices.
    """
    product = partial(contract, "hgij,hgjk->hgik")
    inverse, size = jnp.broadcast_to(jnp.eye(SEGMENT_TOKENS), matrix.shape), 1
    while size < SEGMENT_TOKENS:
        block = np.arange(SEGMENT_TOKENS) // size
        joins_a_pair = (block[:, None] % 2 == 1) & (block[:, None] == block + 1)
        inverse -= product(product(inverse, jnp.where(joins_a_pair, matrix, 0)), inverse)
        size *= 2
    return inverse


def _one_token(
    tokens: DeltaInputs, states: RecurrentState, shape: Hybrid
) -> tuple[jax.Array, RecurrentState]:
    """The rule itself. The axis of time is one of rows, which the states have after their heads."""
    seen = jnp.concatenate([states.recent, tokens.qkv[:, :, None]], axis=2)
    queries, keys, values = _split((seen * tokens.taps[:, None]).sum(axis=2), shape)
    decay = jnp.exp(tokens.log_decay)[..., None]
    # The query and the key read the old matrix together, so that it is read only once.
    both = jnp.stack([queries, keys], axis=2)
    for_query, for_key = decay * contract("hrnk,hrgkv->nhrgv", both, states.matrix)
    correction = tokens.strength[..., None] * (values - for_key)
    outputs = for_query + (queries * keys).sum(axis=-1)[..., None, None] * correction
    written = keys[:, :, None, :, None] * correction[..., None, :]
    matrix = decay[..., None] * states.matrix + written
    return outputs.reshape(*outputs.shape[:2], -1), RecurrentState(matrix, seen[:, :, 1:])


def _split(convolved: jax.Array, shape: Hybrid) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Queries and keys [key_heads, time, key_dim], and values [key_heads, time, group, dim]."""
    ends = [shape.key_dim, 2 * shape.key_dim]
    queries, keys, values = jnp.split(jax.nn.silu(convolved), ends, axis=-1)
    values = values.reshape(*values.shape[:2], shape.group, shape.value_dim)
    return unit_length(queries) * shape.key_dim**-0.5, unit_length(keys), values


def _no_outputs(inputs: DeltaInputs, shape: Hybrid) -> jax.Array:
    return jnp.zeros((*inputs.qkv.shape[:2], shape.group * shape.value_dim))


def _at(registers: RecurrentState, index: ArrayLike) -> RecurrentState:
    return RecurrentState(registers.matrix[index], registers.recent[index])


def _where(
    condition: ArrayLike, if_true: RecurrentState, if_false: RecurrentState
) -> RecurrentState:
    chosen: RecurrentState = jax.tree.map(partial(jnp.where, condition), if_true, if_false)
    return chosen

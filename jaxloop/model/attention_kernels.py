"""Attention over a tree of tokens, blockwise or fused. A padded sequence is the simplest tree."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxloop.devices import backend
from jaxloop.devices.sharding import BY_HEAD, BY_ROW, on_each_device
from jaxloop.kernels import cpu
from jaxloop.model.kv_cache import KV
from jaxloop.model.layers import contract, softcapped
from jaxloop.utils.sizes import padded

Kernel = Literal["c", "cudnn", "splash", "xla"]

FLOOR = float(jnp.finfo(jnp.float32).min)  # finite, so a token that sees nothing gives no NaN
_FUSED_QUERIES = 512  # in one call of a fused kernel, which leaves out the keys that follow them
RUN = 256  # the tokens that `attend_by_runs` takes at once


class QKV(NamedTuple):
    queries: jax.Array  # [batch, heads, time, head_dim]
    keys: jax.Array  # [batch, kv_heads, head_dim, time]
    values: jax.Array  # [batch, kv_heads, time, head_dim]

    @property
    def kv(self) -> KV:
        return self.keys.mT, self.values

    def with_finite_values(self) -> QKV:
        """A copy with any overflow moved from a token's values to its key, where a mask hides it.

        A masked value is multiplied by 0, so a NaN there would reach other requests' tokens.
        """
        finite = jnp.isfinite(self.values).all(axis=-1, keepdims=True)
        keys = jnp.where(finite.mT, self.keys, jnp.nan)
        values = jnp.where(finite, self.values, 0)
        return QKV(self.queries, keys, values)


class TreeMask(NamedTuple):
    """Which keys each query sees, where the queries are a tree's tokens in depth-first order.

    The first keys are the queries' own, and any others are from the KV cache. A key is seen by the
    queries from its `starts` to before its `ends`: itself and its descendants.
    """

    starts: jax.Array  # int32 [batch, keys]
    ends: jax.Array  # 0 for padding
    position_ids: jax.Array
    blocks: jax.Array  # bool [query blocks, key blocks]: where any query sees any key
    # int32 [batch, runs, depth], for `attend_by_runs`: the keys before each run that it may see.
    ancestors: ArrayLike | None = None

    @classmethod
    def of(
        cls,
        ends: ArrayLike,
        position_ids: ArrayLike,
        cached: jax.Array | None = None,
        starts: ArrayLike | None = None,
    ) -> TreeMask:
        """The mask over the queries' own keys, and then over any `cached` keys.

        `cached` is [batch, keys, 3], with each key's position id, start and end. A query's own key
        starts at itself, unless `starts` lets earlier queries see it.
        """
        ends, position_ids = jnp.asarray(ends), jnp.asarray(position_ids)
        time = ends.shape[1]
        starts = jnp.arange(time) if starts is None else starts
        new_keys = jnp.stack(jnp.broadcast_arrays(position_ids, starts, ends), axis=-1)
        all_keys = new_keys if cached is None else jnp.concatenate([new_keys, cached], axis=1)
        position_ids, starts, ends = jnp.moveaxis(all_keys, -1, 0)
        width = all_keys.shape[1]
        q_size, k_size = backend.hardware().attention_blocks(time, width)
        firsts = jnp.arange(0, time, q_size)[:, None, None]  # the first query of each block
        seen = ((starts < firsts + q_size) & (ends > jnp.maximum(firsts, starts))).any(axis=1)
        blocks = jnp.pad(seen, [(0, 0), (0, -width % k_size)]).reshape(len(seen), -1, k_size)
        return cls(starts, ends, position_ids, blocks.any(axis=-1))

    @classmethod
    def causal(cls, mask: jax.Array, both_ways: jax.Array | None = None) -> TreeMask:
        """The causal mask of whole sequences. `mask` is False for padding, which positions skip.

        The tokens of a row that are True in `both_ways`, which are adjacent, all see each other.
        """
        starts = None
        if both_ways is not None:
            first = jnp.argmax(both_ways, axis=1, keepdims=True)
            starts = jnp.where(both_ways, first, jnp.arange(mask.shape[1]))
        return cls.of(mask * mask.shape[1], jnp.cumsum(mask, axis=1) - 1, starts=starts)

    def seen(self, queries: jax.Array, keys: jax.Array, window: jax.Array | None) -> jax.Array:
        """Bool [batch, queries, keys]: whether each query sees each key, given their indices."""
        seen = self.starts[:, None, keys] <= queries[:, None]
        seen &= queries[:, None] < self.ends[:, None, keys]
        if window is not None:
            seen &= self.position_ids[:, queries, None] - self.position_ids[:, None, keys] < window
        return seen


class SoftmaxSums(NamedTuple):
    """The running sums of an online softmax, over the keys so far."""

    peak: jax.Array  # the highest score, which is subtracted from every score
    weight: jax.Array  # the softmax's denominator
    output: jax.Array  # its numerator: the weighted sum of the values

    @classmethod
    def of_no_keys(cls, queries: jax.Array) -> SoftmaxSums:
        zeros = jnp.zeros(queries.shape, jnp.float32)
        return cls(zeros[..., :1] + FLOOR, zeros[..., :1], zeros)

    @property
    def mean(self) -> jax.Array:
        return self.output / jnp.where(self.weight == 0, 1, self.weight)

    def merged(self, other: SoftmaxSums) -> SoftmaxSums:
        peak = jnp.maximum(self.peak, other.peak)
        a, b = jnp.exp(self.peak - peak), jnp.exp(other.peak - peak)
        return SoftmaxSums(
            peak, a * self.weight + b * other.weight, a * self.output + b * other.output
        )


def attend(
    queries: jax.Array,
    kv: KV,
    mask: TreeMask,
    window: jax.Array | None = None,
    softcap: jax.Array | None = None,
) -> jax.Array:
    """Attention's output, in the queries' shape, with scores in float32.

    It takes the queries and the keys a block at a time, so it makes no time x time array. The
    queries are grouped by their key/value head, so keys and values are never repeated.
    """
    batch, heads, time, head_dim = queries.shape
    width = mask.starts.shape[1]
    q_size, k_size = backend.hardware().attention_blocks(time, width)

    def block(queries: jax.Array, first: ArrayLike, index: ArrayLike) -> SoftmaxSums:
        start = jnp.minimum(index * k_size, width - k_size)  # the last block may overlap another
        keys, values = (jax.lax.dynamic_slice_in_dim(x, start, k_size, axis=2) for x in kv)
        key_indices = start + jnp.arange(k_size)
        seen = mask.seen(jnp.arange(q_size) + first, key_indices, window)
        seen &= index * k_size <= key_indices
        scores = contract("bhgtd,bhsd->bhgts", queries, keys) * head_dim**-0.5
        scores = jnp.where(seen[:, None, None], softcapped(scores, softcap), FLOOR)
        peak = jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True))
        weights = jnp.exp(scores - peak)
        output = contract("bhgts,bhsd->bhgtd", weights.astype(values.dtype), values)
        return SoftmaxSums(peak, weights.sum(axis=-1, keepdims=True), output)

    @jax.checkpoint
    def over_keys(queries: jax.Array, first: ArrayLike, needed: jax.Array) -> jax.Array:
        if k_size == width:
            return block(queries, first, 0).mean

        @jax.checkpoint
        def add(index: jax.Array, sums: SoftmaxSums) -> SoftmaxSums:
            def added() -> SoftmaxSums:
                return sums.merged(block(queries, first, index))

            skips = backend.hardware().skips_padding
            return jax.lax.cond(needed[index], added, lambda: sums) if skips else added()

        sums: SoftmaxSums = jax.lax.fori_loop(0, len(needed), add, SoftmaxSums.of_no_keys(queries))
        return sums.mean

    padded = jnp.pad(queries, [(0, 0), (0, 0), (0, -time % q_size), (0, 0)])
    grouped = padded.reshape(batch, kv[0].shape[1], -1, len(mask.blocks), q_size, head_dim)
    by_block = jnp.moveaxis(grouped, 3, 0), jnp.arange(0, time, q_size), mask.blocks
    output = jnp.moveaxis(jax.lax.map(lambda inputs: over_keys(*inputs), by_block), 0, 3)
    return output.reshape(batch, heads, -1, head_dim)[:, :, :time].astype(queries.dtype)


def attend_in_c(
    qkv: QKV, cached: KV | None, mask: TreeMask, window: jax.Array | None, softcap: jax.Array | None
) -> jax.Array:
    """`attend` by the CPU's kernel, which needs no copy of the `cached` keys beside the new."""
    by_key = mask.starts, mask.ends, mask.position_ids
    return cpu.tree_attention(qkv.queries, qkv.kv, cached, by_key, window, softcap)


def attention_weights(
    qkv: QKV, mask: TreeMask, window: jax.Array | None, softcap: jax.Array | None
) -> jax.Array:
    """The softmax that `attend` never holds whole: float32 [batch, heads, time, time]."""
    batch, heads, time, head_dim = qkv.queries.shape
    grouped = qkv.queries.reshape(batch, qkv.keys.shape[1], -1, time, head_dim)
    scores = contract("bhgtd,bhds->bhgts", grouped, qkv.keys) * head_dim**-0.5
    scores = softcapped(scores, softcap).reshape(batch, heads, time, time)
    seen = mask.seen(jnp.arange(time), jnp.arange(time), window) & (mask.ends > 0)[..., None]
    return jax.nn.softmax(scores, where=seen[:, None])


def attend_fused(
    queries: jax.Array,
    kv: KV,
    mask: TreeMask,
    window: jax.Array | None,
    kernel: Literal["cudnn", "splash", "xla"],
    mesh: Mesh | None,
) -> jax.Array:
    """`attend` by a fused kernel, which each device runs on its own rows and heads."""

    def fused(queries: jax.Array, keys: jax.Array, values: jax.Array, seen: jax.Array) -> jax.Array:
        # The kernel adds its mask to the scores, which would not hide a key that has overflowed.
        finite = jnp.isfinite(keys).all(axis=(1, 3), keepdims=True)
        qkv = queries, jnp.where(finite, keys, 0), values
        if kernel == "splash":
            from jaxloop.kernels import tpu  # Pallas is slow to import

            output = tpu.fused_attention(*qkv, seen)
        else:
            q, k, v = (x.swapaxes(1, 2) for x in qkv)
            output = jax.nn.dot_product_attention(q, k, v, mask=seen, implementation=kernel)
            output = output.swapaxes(1, 2)
        return jnp.where((seen & ~finite.mT).any(-1, keepdims=True), jnp.nan, output)

    time, width = queries.shape[2], mask.starts.shape[1]
    local = on_each_device(fused, mesh, (BY_HEAD, BY_HEAD, BY_HEAD, BY_ROW), BY_HEAD)
    outputs = []
    for start in range(0, time, _FUSED_QUERIES):
        stop = min(start + _FUSED_QUERIES, time)
        keys, values, indices = (
            jnp.concatenate([x[..., :stop, :], x[..., time:, :]], axis=-2)
            for x in (*kv, jnp.arange(width)[:, None])
        )
        query_indices = jnp.arange(start, stop)
        is_itself = query_indices[:, None] == indices[:, 0]  # even padding sees itself
        seen = mask.seen(query_indices, indices[:, 0], window) | is_itself
        outputs.append(local(queries[:, :, start:stop], keys, values, seen[:, None]))
    return jnp.concatenate(outputs, axis=2)


def ancestors_of_runs(ends: np.ndarray, depth: int) -> np.ndarray:
    """The ancestors of each run's first token: int32 [batch, runs, depth], padded with -1.

    `ends` is as in `TreeMask`.
    """
    firsts = range(0, ends.shape[1], RUN)
    by_row = ([np.flatnonzero(row[:first] > first).tolist() for first in firsts] for row in ends)
    return np.stack([padded(runs, depth, -1) for runs in by_row])


def attend_by_runs(
    attend: Callable[[jax.Array, KV, TreeMask], jax.Array],
    queries: jax.Array,
    kv: KV,
    mask: TreeMask,
) -> jax.Array:
    """`attend` on one run at a time, in time and memory that are linear in the tree's tokens.

    A run sees only itself and its first token's ancestors, which take the place of cached keys.
    Those are no more than the longest text has, however many texts the tree holds.
    """
    batch, heads, time, head_dim = queries.shape

    def tokens_at(indices: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.take_along_axis(x, indices[:, None, :, None], axis=2, mode="clip")

    @jax.checkpoint
    def one_run(run: tuple[jax.Array, jax.Array]) -> jax.Array:
        first, ancestors = run
        in_run = jnp.broadcast_to(first + jnp.arange(RUN), (batch, RUN))
        indices = jnp.concatenate([in_run, ancestors], axis=1)
        ends, ids = (
            jnp.take_along_axis(x, indices, axis=1, mode="clip")
            for x in (mask.ends, mask.position_ids)
        )
        ends = jnp.where((indices >= 0) & (indices < time), ends - first, 0)
        earlier = jnp.stack([ids, jnp.zeros_like(ids), ends], axis=-1)[:, RUN:]
        run_mask = TreeMask.of(ends[:, :RUN], ids[:, :RUN], earlier)
        keys, values = (tokens_at(indices, x) for x in kv)
        return attend(tokens_at(in_run, queries), (keys, values), run_mask)

    assert mask.ancestors is not None
    runs = jnp.arange(0, time, RUN), jnp.swapaxes(mask.ancestors, 0, 1)
    outputs = jnp.moveaxis(jax.lax.map(one_run, runs), 0, 2)
    return outputs.reshape(batch, heads, -1, head_dim)[:, :, :time]

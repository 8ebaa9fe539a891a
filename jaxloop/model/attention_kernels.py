"""Causal dot-product attention, blockwise or fused. Neither makes a time x time array."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxloop.model.layers import contract
from jaxloop.model.positions import Positions
from jaxloop.runtime import backend
from jaxloop.runtime.sharding import sharding_for

Kernel = Literal["cudnn", "xla"]
# (start, size) -> the keys and the values at `size` cache positions from `start`.
ReadKV = Callable[[ArrayLike, int], tuple[jax.Array, jax.Array]]

_FLOOR = float(jnp.finfo(jnp.float32).min)  # finite, so a token that sees nothing gives no NaN


class QKV(NamedTuple):
    queries: jax.Array  # [batch, heads, time, head_dim]
    keys: jax.Array  # [batch, kv_heads, head_dim, time]: a CPU multiplies by this order far faster
    values: jax.Array  # [batch, kv_heads, time, head_dim]

    def read(self, start: ArrayLike, size: int) -> tuple[jax.Array, jax.Array]:
        keys = jax.lax.dynamic_slice_in_dim(self.keys, start, size, axis=3)
        return keys, jax.lax.dynamic_slice_in_dim(self.values, start, size, axis=2)

    def after(self, keys: jax.Array, values: jax.Array) -> "QKV":
        """With a shared prefix's keys and values, which have one row, before each row's own."""
        keys, values = (jnp.repeat(x, len(self.keys), axis=0) for x in (keys, values))
        keys, values = jnp.append(keys, self.keys, -1), jnp.append(values, self.values, -2)
        return QKV(self.queries, keys, values)


class _SoftmaxSums(NamedTuple):
    """The running sums of an online softmax, over the keys so far."""

    peak: jax.Array  # the highest score, which is subtracted from every score
    weight: jax.Array  # the softmax's denominator
    output: jax.Array  # its numerator: the weighted sum of the values

    def merged(self, other: "_SoftmaxSums") -> "_SoftmaxSums":
        peak = jnp.maximum(self.peak, other.peak)
        a, b = jnp.exp(self.peak - peak), jnp.exp(other.peak - peak)
        return _SoftmaxSums(
            peak, a * self.weight + b * other.weight, a * self.output + b * other.output
        )


def attend(qkv: QKV, read: ReadKV, positions: Positions) -> jax.Array:
    """Attention's output, in the queries' shape, with scores in float32.

    It takes the keys a block at a time, and stops after the last block that a query can see. The
    queries are grouped by their key/value head, so keys and values are never repeated.
    """
    batch, _, time, head_dim = qkv.queries.shape
    grouped = qkv.queries.reshape(batch, qkv.keys.shape[1], -1, time, head_dim)
    width = positions.mask.shape[1]
    size, first = backend.keys_at_once(time, width), positions.window_starts()

    def block(index: ArrayLike) -> _SoftmaxSums:
        start = jnp.minimum(index * size, width - size)  # the last block may overlap another
        keys, values = read(start, size)
        key_positions = start + jnp.arange(size)
        in_range = (index * size <= key_positions) & (
            key_positions <= positions.cache_positions[:, None]
        )
        real = jax.lax.dynamic_slice_in_dim(positions.mask, start, size, axis=1)
        seen = in_range & real[:, None]
        if first is not None:
            seen &= first[..., None] <= key_positions
        scores = contract("bhgtd,bhds->bhgts", grouped, keys) * head_dim**-0.5
        scores = jnp.where(seen[:, None, None], scores, _FLOOR)
        peak = jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True))
        weights = jnp.exp(scores - peak)
        output = contract("bhgts,bhsd->bhgtd", weights.astype(values.dtype), values)
        return _SoftmaxSums(peak, weights.sum(axis=-1, keepdims=True), output)

    if size == width:
        sums = block(0)
    else:
        # With several queries it visits every block, as a gradient needs a static trip count.
        last = width - 1 if time > 1 else positions.cache_positions[-1]
        zeros = jnp.zeros(grouped.shape, jnp.float32)
        nothing = _SoftmaxSums(zeros[..., :1] + _FLOOR, zeros[..., :1], zeros)
        add = jax.checkpoint(lambda index, sums: sums.merged(block(index)))
        sums = jax.lax.fori_loop(0, last // size + 1, add, nothing)
    return (sums.output / sums.weight).astype(grouped.dtype).reshape(qkv.queries.shape)


def attend_fused(
    qkv: QKV, read: ReadKV, positions: Positions, kernel: Kernel, mesh: Mesh | None
) -> jax.Array:
    """`attend` by a fused kernel, which each device runs on its own rows and heads.

    Such a kernel takes padding only as a time x time bias. So each row's real tokens are moved to
    its front, where the causal rule alone hides the padding from them.
    """

    def fused(
        qkv: QKV, key_order: jax.Array, query_order: jax.Array, position_ids: jax.Array
    ) -> jax.Array:
        queries = _pick(qkv.queries.swapaxes(1, 2), query_order)
        keys, values = (_pick(x.swapaxes(1, 2), key_order) for x in (qkv.keys.mT, qkv.values))
        output = jax.nn.dot_product_attention(
            queries, keys, values, is_causal=True, implementation=kernel
        )
        return _pick(output, position_ids).swapaxes(1, 2)

    qkv = QKV(qkv.queries, *read(0, positions.mask.shape[1]))
    if mesh is not None:
        by_head = sharding_for(mesh, qkv.keys.shape, ("batch", "heads", None, None)).spec
        by_row = sharding_for(mesh, positions.mask.shape, ("batch", None)).spec
        specs = by_head, by_row, by_row, by_row
        fused = jax.shard_map(fused, mesh=mesh, in_specs=specs, out_specs=by_head, check_vma=False)
    order = jnp.argsort(~positions.mask, axis=1, stable=True)  # where each moved token came from
    return fused(qkv, order, order - positions.cache_positions[0], positions.position_ids)


def _pick(x: jax.Array, at: jax.Array) -> jax.Array:
    """`x[row, at[row]]` for each row. Indices out of range are clipped; their results go unused."""
    picked: jax.Array = jax.vmap(lambda row, at: jnp.take(row, at, axis=0, mode="clip"))(x, at)
    return picked

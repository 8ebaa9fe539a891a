"""Causal softmax attention, in two forms. Neither makes a time x time array for a long prompt."""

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
# The keys and the values of so many columns, from a given one.
Read = Callable[[ArrayLike, int], tuple[jax.Array, jax.Array]]

_FLOOR = float(jnp.finfo(jnp.float32).min)  # finite, so a token that sees nothing gives no NaN


class Heads(NamedTuple):
    queries: jax.Array  # [batch, heads, time, head_dim]
    keys: jax.Array  # [batch, kv_heads, head_dim, time]: a CPU multiplies by this order far faster
    values: jax.Array  # [batch, kv_heads, time, head_dim]

    def read(self, start: ArrayLike, size: int) -> tuple[jax.Array, jax.Array]:
        keys = jax.lax.dynamic_slice_in_dim(self.keys, start, size, axis=3)
        return keys, jax.lax.dynamic_slice_in_dim(self.values, start, size, axis=2)

    def after(self, keys: jax.Array, values: jax.Array) -> "Heads":
        """With the keys and values of one row in front of each row's own."""
        keys, values = (jnp.repeat(x, len(self.keys), axis=0) for x in (keys, values))
        keys, values = jnp.append(keys, self.keys, -1), jnp.append(values, self.values, -2)
        return Heads(self.queries, keys, values)


class _Sums(NamedTuple):
    """A softmax over some of the keys, before its division, with `peak` taken off the scores."""

    peak: jax.Array
    weight: jax.Array
    mixed: jax.Array

    def merged(self, other: "_Sums") -> "_Sums":
        peak = jnp.maximum(self.peak, other.peak)
        a, b = jnp.exp(self.peak - peak), jnp.exp(other.peak - peak)
        return _Sums(peak, a * self.weight + b * other.weight, a * self.mixed + b * other.mixed)


def attend(heads: Heads, read: Read, positions: Positions, layer: ArrayLike = 0) -> jax.Array:
    """The mixed values, in the queries' shape, with scores in float32.

    It takes the keys a block at a time, and stops after the last block that a query can see. The
    queries are grouped by their key/value head, so keys and values are never repeated.
    """
    batch, _, time, head_dim = heads.queries.shape
    grouped = heads.queries.reshape(batch, heads.keys.shape[1], -1, time, head_dim)
    width = positions.mask.shape[1]
    size, first = backend.keys_at_once(time, width), positions.first_seen(layer)

    def block(index: ArrayLike) -> _Sums:
        start = jnp.minimum(index * size, width - size)  # the last block may overlap another
        keys, values = read(start, size)
        columns = start + jnp.arange(size)
        in_range = (index * size <= columns) & (columns <= positions.columns[:, None])
        real = jax.lax.dynamic_slice_in_dim(positions.mask, start, size, axis=1)
        seen = in_range & real[:, None]
        if first is not None:
            seen &= first[..., None] <= columns
        scores = contract("bhgtd,bhds->bhgts", grouped, keys) * head_dim**-0.5
        scores = jnp.where(seen[:, None, None], scores, _FLOOR)
        peak = jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True))
        weights = jnp.exp(scores - peak)
        mixed = contract("bhgts,bhsd->bhgtd", weights.astype(values.dtype), values)
        return _Sums(peak, weights.sum(axis=-1, keepdims=True), mixed)

    if size == width:
        sums = block(0)
    else:
        # A pass over several tokens has a constant count, and so a gradient.
        last = width - 1 if time > 1 else positions.columns[-1]
        zeros = jnp.zeros(grouped.shape, jnp.float32)
        nothing = _Sums(zeros[..., :1] + _FLOOR, zeros[..., :1], zeros)
        add = jax.checkpoint(lambda index, sums: sums.merged(block(index)))
        sums = jax.lax.fori_loop(0, last // size + 1, add, nothing)
    return (sums.mixed / sums.weight).astype(grouped.dtype).reshape(heads.queries.shape)


def attend_fused(
    heads: Heads, read: Read, positions: Positions, kernel: Kernel, mesh: Mesh | None
) -> jax.Array:
    """`attend` by a fused kernel, which each device runs on its own rows and heads.

    Such a kernel takes padding only as a time x time bias. So each row's real tokens are moved to
    its front, where the causal rule alone hides the padding from them.
    """

    def mix(heads: Heads, source: jax.Array, own: jax.Array, ranks: jax.Array) -> jax.Array:
        queries = _pick(heads.queries.swapaxes(1, 2), own)
        keys, values = (_pick(x.swapaxes(1, 2), source) for x in (heads.keys.mT, heads.values))
        mixed = jax.nn.dot_product_attention(
            queries, keys, values, is_causal=True, implementation=kernel
        )
        return _pick(mixed, ranks).swapaxes(1, 2)

    heads = Heads(heads.queries, *read(0, positions.mask.shape[1]))
    if mesh is not None:
        by_head = sharding_for(mesh, heads.keys.shape, ("batch", "heads", None, None)).spec
        by_row = sharding_for(mesh, positions.mask.shape, ("batch", None)).spec
        specs = by_head, by_row, by_row, by_row
        mix = jax.shard_map(mix, mesh=mesh, in_specs=specs, out_specs=by_head, check_vma=False)
    source = jnp.argsort(~positions.mask, axis=1, stable=True)  # the column that moves to each
    return mix(heads, source, source - positions.columns[0], positions.ranks)


def _pick(x: jax.Array, at: jax.Array) -> jax.Array:
    """Each row's own choice of times. A time that is out of range is never used."""
    picked: jax.Array = jax.vmap(lambda row, at: jnp.take(row, at, axis=0, mode="clip"))(x, at)
    return picked

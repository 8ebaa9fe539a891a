"""The KV cache: a slot for each step of the schedule that makes keys and values."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxloop.model.config import Config
from jaxloop.runtime.sharding import BY_HEAD, constrain

CACHE_AXES = ("batch", "heads", None, None)

KV = tuple[jax.Array, jax.Array]  # keys and values, each [batch, kv_heads, tokens, head_dim]
# One array with a leading axis of slots or, for unrolled steps, an array for each slot.
Slots = jax.Array | tuple[jax.Array, ...]


def cache_shape(config: Config, slots: int, batch: int, capacity: int) -> tuple[int, ...]:
    return slots, batch, config.num_kv_heads, capacity, config.head_dim


class KVCache(NamedTuple):
    """Storage alone: a `TreeMask` or a `PageTable` says which token is where.

    `take` and `put` run on one device, whose share of the cache has one row.
    """

    keys: Slots  # a slot is [batch, kv_heads, capacity, head_dim]
    values: Slots

    @classmethod
    def empty(cls, shape: tuple[int, ...], dtype: DTypeLike, *, unrolled: bool = False) -> KVCache:
        """`dtype` is how it is stored, as `backend.cache_dtype` chooses."""
        # Zeros, because a masked NaN would still poison the product with the values.
        zeros: Slots = jnp.zeros(shape, dtype)
        if unrolled:
            zeros = tuple(jnp.zeros(shape[1:], dtype) for _ in range(shape[0]))
        return cls(zeros, zeros)

    @property
    def slots(self) -> int:
        return len(self.keys)

    @property
    def capacity(self) -> int:
        return int(jax.tree.leaves(self)[0].shape[-2])

    @property
    def spec(self) -> PartitionSpec:
        """How it is split, for `on_each_device`."""
        return BY_HEAD if isinstance(self.keys, tuple) else PartitionSpec(None, *BY_HEAD)

    def sharded(self, mesh: Mesh | None) -> KVCache:
        return KVCache(*jax.tree.map(lambda x: constrain(x, mesh, CACHE_AXES), self))

    def resized(self, capacity: int) -> KVCache:
        """Cut short, or padded with zeros."""

        def resize(x: jax.Array) -> jax.Array:
            widths = [*[(0, 0, 0)] * (x.ndim - 2), (0, capacity - self.capacity, 0), (0, 0, 0)]
            return jax.lax.pad(x, jnp.zeros((), x.dtype), widths)

        return KVCache(*jax.tree.map(resize, self))

    def read(self, slot: ArrayLike, start: ArrayLike, size: int) -> KV:
        """`size` consecutive cache positions of a slot."""

        def cut(slots: Slots) -> jax.Array:
            array, index = _holding(slots, slot)
            # One slice, or XLA would copy out the whole slot first.
            sizes = 1, *array.shape[1:3], size, array.shape[4]
            return _as_float(jax.lax.dynamic_slice(array, (index, 0, 0, start, 0), sizes)[0])

        return cut(self.keys), cut(self.values)

    def write(self, slot: ArrayLike, new: KV) -> KVCache:
        """At the start of a slot. XLA does it in place."""

        def written(slots: Slots, x: jax.Array) -> jax.Array:
            assert not isinstance(slots, tuple)
            return jax.lax.dynamic_update_slice(slots, _like(slots, x)[None], (slot, 0, 0, 0, 0))

        return KVCache(*map(written, self, new))

    def take(self, slot: ArrayLike, positions: jax.Array, run: int = 1) -> KV:
        """The `run` tokens from each of `positions * run`: [1, kv_heads, positions * run, dim]."""

        def taken(slots: Slots) -> jax.Array:
            array, index = _holding(slots, slot)
            size, _, heads, _, dim = array.shape
            runs = array.reshape(size, heads, -1, run, dim)
            found = runs.at[index, jnp.arange(heads)[:, None], positions].get(mode="clip")
            return _as_float(found.reshape(1, heads, -1, dim))

        return taken(self.keys), taken(self.values)

    def put(self, slot: ArrayLike, positions: jax.Array, new: KV) -> KVCache:
        """Write tokens at these cache positions, in place. One past the capacity is dropped."""

        def written(slots: Slots, x: jax.Array) -> Slots:
            array, index = _holding(slots, slot)
            # Every leading axis has an index, or XLA would transpose the cache to scatter into it.
            at = array.at[index, 0, jnp.arange(array.shape[2])[:, None], positions]
            array = at.set(_like(array, x)[0], mode="drop")
            if not isinstance(slots, tuple):
                return array
            return tuple(array[0] if at == slot else each for at, each in enumerate(slots))

        return KVCache(*map(written, self, new))


def _holding(slots: Slots, slot: ArrayLike) -> tuple[jax.Array, ArrayLike]:
    """The array with a leading axis of slots that holds this one, and its index there."""
    if isinstance(slots, tuple):
        assert isinstance(slot, int)
        return slots[slot][None], 0
    return slots, slot


def _as_float(stored: jax.Array) -> jax.Array:
    return stored.view(jnp.bfloat16) if stored.dtype == jnp.uint16 else stored


def _like(stored: jax.Array, x: jax.Array) -> jax.Array:
    return x.view(stored.dtype) if stored.dtype == jnp.uint16 else x.astype(stored.dtype)

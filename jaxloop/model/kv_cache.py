"""The KV cache: a slot for each step of the schedule that makes keys and values."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from jaxloop.model.attention_kernels import QKV
from jaxloop.model.config import Config
from jaxloop.runtime.sharding import constrain

CACHE_AXES = ("batch", "heads", None, None)

# One array with a leading axis of slots or, for unrolled steps, an array for each slot.
Slots = jax.Array | tuple[jax.Array, ...]


def cache_shape(config: Config, slots: int, batch: int, capacity: int) -> tuple[int, ...]:
    return slots, batch, config.num_kv_heads, capacity, config.head_dim


class KVCache(NamedTuple):
    """The keys and values so far. Prompts are padded on the left, so all rows write in step."""

    keys: Slots  # a slot is [batch, kv_heads, head_dim, capacity]
    values: Slots  # a slot is [batch, kv_heads, capacity, head_dim]
    mask: jax.Array  # bool [batch, capacity]: the cache positions that hold a real token
    filled: jax.Array  # int32 []: the next cache position to write

    @classmethod
    def empty(
        cls, config: Config, slots: int, batch: int, capacity: int, dtype: DTypeLike
    ) -> KVCache:
        """`dtype` is how it is stored, as `backend.cache_dtype` chooses."""
        # Zeros, because a masked NaN would still poison the product with the values.
        zeros = jnp.zeros(cache_shape(config, slots, batch, capacity), dtype)
        return cls(zeros.mT, zeros, jnp.zeros((batch, capacity), bool), jnp.int32(0))

    @property
    def slots(self) -> int:
        return len(self.keys)

    @property
    def capacity(self) -> int:
        return self.mask.shape[1]

    def sharded(self, mesh: Mesh | None) -> KVCache:
        keys, values = jax.tree.map(lambda x: constrain(x, mesh, CACHE_AXES), self[:2])
        return KVCache(keys, values, constrain(self.mask, mesh, ("batch", None)), self.filled)

    def grown(self, capacity: int) -> KVCache:
        def pad(x: jax.Array, axis: int) -> jax.Array:
            widths = [(0, 0)] * x.ndim
            widths[axis] = 0, capacity - self.capacity
            return jnp.pad(x, widths)

        keys = jax.tree.map(lambda x: pad(x, -1), self.keys)
        values = jax.tree.map(lambda x: pad(x, -2), self.values)
        return KVCache(keys, values, pad(self.mask, -1), self.filled)

    def unstacked(self) -> KVCache:
        return self._replace(keys=tuple(self.keys), values=tuple(self.values))

    def with_mask(self, mask: jax.Array) -> KVCache:
        """Record which of the tokens about to be written are real. `mask` is [batch, time]."""
        marks = jax.lax.dynamic_update_slice_in_dim(self.mask, mask, self.filled, axis=1)
        return self._replace(mask=marks)

    def write(self, slot: ArrayLike, qkv: QKV) -> KVCache:
        """Write new keys and values into a slot, at `filled`. XLA does it in place."""
        keys = _written(self.keys, slot, self._as_stored(qkv.keys), (0, 0, 0, self.filled))
        values = _written(self.values, slot, self._as_stored(qkv.values), (0, 0, self.filled, 0))
        return self._replace(keys=keys, values=values)

    def write_or_drop(self, slot: ArrayLike, qkv: QKV) -> KVCache:
        """`write` for a whole slot at once. It does nothing if the cache has no such slot."""
        keys, values = jax.tree.map(
            lambda slots, new: slots.at[slot].set(self._as_stored(new), mode="drop"),
            (self.keys, self.values),
            (qkv.keys, qkv.values),
        )
        return self._replace(keys=keys, values=values)

    def read(self, slot: ArrayLike, start: ArrayLike, size: int) -> tuple[jax.Array, jax.Array]:
        """The keys and values at `size` cache positions of a slot."""
        keys = _cut(self.keys, slot, start, size, -1)
        values = _cut(self.values, slot, start, size, -2)
        dtype = jnp.bfloat16 if keys.dtype == jnp.uint16 else keys.dtype
        return keys.view(dtype), values.view(dtype)

    def _as_stored(self, x: jax.Array) -> jax.Array:
        stored = self.keys[0].dtype if isinstance(self.keys, tuple) else self.keys.dtype
        return x.view(stored) if stored == jnp.uint16 else x.astype(stored)


def _cut(slots: Slots, slot: ArrayLike, start: ArrayLike, size: int, axis: int) -> jax.Array:
    if isinstance(slots, tuple):
        assert isinstance(slot, int)
        return jax.lax.dynamic_slice_in_dim(slots[slot], start, size, axis)
    # One slice, or XLA would copy out the whole slot first.
    corner, sizes = [slot, 0, 0, 0, 0], [1, *slots.shape[1:]]
    corner[axis], sizes[axis] = start, size
    return jax.lax.dynamic_slice(slots, corner, sizes)[0]


def _written(slots: Slots, slot: ArrayLike, new: jax.Array, corner: tuple[ArrayLike, ...]) -> Slots:
    if isinstance(slots, tuple):
        assert isinstance(slot, int)
        written = jax.lax.dynamic_update_slice(slots[slot], new, corner)
        return (*slots[:slot], written, *slots[slot + 1 :])
    return jax.lax.dynamic_update_slice(slots, new[None], (slot, *corner))

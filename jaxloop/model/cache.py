"""The key/value cache: one slot for each step of the schedule."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxloop.config import Config
from jaxloop.sharding import constrain

CACHE_AXES = ("batch", "heads", None, None)


def cache_shape(config: Config, slots: int, batch: int, capacity: int) -> tuple[int, ...]:
    return slots, batch, config.num_kv_heads, capacity, config.head_dim


class Cache(NamedTuple):
    """Rows are padded on the left, so all of them write at the same column."""

    keys: jax.Array  # [slots, batch, kv_heads, capacity, head_dim]
    values: jax.Array
    mask: jax.Array  # bool [batch, capacity]: the columns that hold a real token
    filled: jax.Array  # int32 []: the next column to write

    @classmethod
    def empty(
        cls, config: Config, slots: int, batch: int, capacity: int, dtype: DTypeLike
    ) -> Cache:
        # Zeros, because a masked NaN would still poison the product with the values.
        zeros = jnp.zeros(cache_shape(config, slots, batch, capacity), dtype)
        return cls(zeros, zeros, jnp.zeros((batch, capacity), bool), jnp.int32(0))

    def sharded(self, mesh: Mesh | None) -> Cache:
        return self._replace(
            keys=constrain(self.keys, mesh, CACHE_AXES),
            values=constrain(self.values, mesh, CACHE_AXES),
            mask=constrain(self.mask, mesh, ("batch", None)),
        )

    def grown(self, capacity: int) -> Cache:
        more = (0, capacity - self.mask.shape[1])
        pad = [(0, 0), (0, 0), (0, 0), more, (0, 0)]
        return self._replace(
            keys=jnp.pad(self.keys, pad),
            values=jnp.pad(self.values, pad),
            mask=jnp.pad(self.mask, [(0, 0), more]),
        )

    def marked(self, mask: jax.Array) -> Cache:
        """With `mask` [batch, time] saying which of the tokens about to be written are real."""
        marks = jax.lax.dynamic_update_slice_in_dim(self.mask, mask, self.filled, axis=1)
        return self._replace(mask=marks)

    def write(self, slot: jax.Array, keys: jax.Array, values: jax.Array) -> Cache:
        """With `keys` and `values` [batch, kv_heads, time, head_dim] added to a slot."""
        zero = jnp.int32(0)
        corner = (slot, zero, zero, self.filled, zero)
        return self._replace(
            keys=jax.lax.dynamic_update_slice(self.keys, keys[None], corner),
            values=jax.lax.dynamic_update_slice(self.values, values[None], corner),
        )

    def read(self, slot: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.keys[slot], self.values[slot]

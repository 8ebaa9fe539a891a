"""The recurrent states of an engine's sequences, for each step of a linear-attention layer."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jax.typing import ArrayLike

from jaxloop.devices.sharding import constrain
from jaxloop.model.variants import Hybrid

STATE_SPEC = PartitionSpec("data", None, "model_heads")  # of a pool, for `on_each_device`


class RecurrentState(NamedTuple):
    """All that one step keeps of one sequence, in float32."""

    matrix: jax.Array  # [key_heads, group, key_dim, value_dim]
    recent: jax.Array  # [key_heads, conv_size - 1, channels]: the convolution's last inputs

    @classmethod
    def empty(cls, shape: Hybrid, key_heads: int) -> RecurrentState:
        matrix = jnp.zeros((key_heads, shape.group, shape.key_dim, shape.value_dim))
        return cls(matrix, jnp.zeros((key_heads, shape.conv_size - 1, shape.channels)))


class StatePool(NamedTuple):
    """One slot's states: a `RecurrentState`'s arrays, with the leading axes [replicas, entries].

    Its methods run on one device, whose share has one replica. A write to entry -1 goes to a spare
    entry at the end, which is never read for a result.
    """

    matrix: jax.Array
    recent: jax.Array

    @classmethod
    def empty(cls, shape: Hybrid, replicas: int, entries: int) -> StatePool:
        one = RecurrentState.empty(shape, shape.key_heads)
        return cls(*(jnp.zeros((replicas, entries + 1, *x.shape)) for x in one))

    def sharded(self, mesh: Mesh | None) -> StatePool:
        axes = "batch", None, "heads"
        return StatePool(*(constrain(x, mesh, axes + (None,) * (x.ndim - 3)) for x in self))

    def read(self, entry: ArrayLike) -> RecurrentState:
        return RecurrentState(self.matrix[0, entry], self.recent[0, entry])

    def write(self, entry: ArrayLike, state: RecurrentState) -> StatePool:
        def written(pool: jax.Array, x: jax.Array) -> jax.Array:
            start = 0, entry, *[0] * x.ndim
            return jax.lax.dynamic_update_slice(pool, x[None, None], start)

        return StatePool(*map(written, self, state))

    def take(self, entries: jax.Array) -> RecurrentState:
        """Several states, with an axis of them after the heads."""
        return RecurrentState(*(x[0, entries].swapaxes(0, 1) for x in self))

    def put(self, entries: jax.Array, states: RecurrentState) -> StatePool:
        pairs = zip(self, states, strict=True)
        return StatePool(*(pool.at[0, entries].set(x.swapaxes(0, 1)) for pool, x in pairs))

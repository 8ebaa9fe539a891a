"""Where the tokens stand: their rotary angles, and which keys each may see."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxloop.config import Config


class Positions(NamedTuple):
    """Computed once for a pass: positions do not advance between steps.

    A token sees the real tokens up to its own column.
    """

    mask: jax.Array  # bool [batch, keys]: the columns that hold a real token
    columns: jax.Array  # int32 [time]: those of this pass's tokens, which are consecutive
    ranks: jax.Array  # int32 [batch, time]: the number of real tokens before each
    cos: jax.Array  # float32 [batch, time, head_dim / 2]
    sin: jax.Array

    @classmethod
    def of(cls, config: Config, mask: jax.Array, start: jax.Array | int, time: int) -> Positions:
        """For the `time` columns from `start`. Padding changes no token's angles."""
        ranks = jax.lax.dynamic_slice_in_dim(jnp.cumsum(mask, axis=1) - 1, start, time, axis=1)
        exponents = np.arange(0, config.head_dim, 2) / config.head_dim
        frequencies = 1 / (config.rope_theta**exponents).astype(np.float32)
        angles = ranks[..., None].astype(jnp.float32) * frequencies
        return cls(mask, start + jnp.arange(time), ranks, jnp.cos(angles), jnp.sin(angles))

    def rotate(self, x: jax.Array) -> jax.Array:
        """RoPE on `x` [batch, heads, time, head_dim], computed in float32."""
        cos, sin = self.cos[:, None], self.sin[:, None]
        low, high = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)

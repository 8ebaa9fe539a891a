"""Where the tokens stand: their rotary angles, and which keys each may see."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxloop.model import rope
from jaxloop.model.config import Config


class Positions(NamedTuple):
    """Computed once for a pass: positions do not advance between steps.

    A token sees the real tokens up to its own column, or in a sliding layer the last of them.
    """

    mask: jax.Array  # bool [batch, keys]: the columns that hold a real token
    columns: jax.Array  # int32 [time]: those of this pass's tokens, which are consecutive
    ranks: jax.Array  # int32 [batch, time]: the number of real tokens before each
    cos: jax.Array  # float32 [batch, time, head_dim / 2]
    sin: jax.Array
    windows: jax.Array | None  # int32 [layers]: the real tokens that each sees, if any misses some

    @classmethod
    def of(cls, config: Config, mask: jax.Array, start: jax.Array | int, time: int) -> Positions:
        """For the `time` columns from `start`. Padding changes no token's angles."""
        ranks = jax.lax.dynamic_slice_in_dim(jnp.cumsum(mask, axis=1) - 1, start, time, axis=1)
        speeds, size = rope.frequencies(config.head_dim, config.rope_theta, config.rope_scaling)
        angles = ranks[..., None].astype(jnp.float32) * np.asarray(speeds, np.float32)
        width, windows = mask.shape[1], None
        if config.sliding_layers and (window := config.sliding_window or width) < width:
            sliding = np.isin(range(config.num_layers), config.sliding_layers)
            windows = jnp.where(sliding, window, width)
        cos, sin = size * jnp.cos(angles), size * jnp.sin(angles)
        return cls(mask, start + jnp.arange(time), ranks, cos, sin, windows)

    def first_seen(self, layer: ArrayLike) -> jax.Array | None:
        """Int32 [batch, time]: the first column in each token's window. Padding takes no room."""
        if self.windows is None:
            return None
        counts, passed = jnp.cumsum(self.mask, axis=1), self.ranks + 1 - self.windows[layer]
        first: jax.Array = jax.vmap(jnp.searchsorted)(counts, passed + 1)
        return first

    def rotate(self, x: jax.Array) -> jax.Array:
        """RoPE on `x` [batch, heads, time, head_dim], computed in float32."""
        cos, sin = self.cos[:, None], self.sin[:, None]
        low, high = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)

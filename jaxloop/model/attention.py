"""Grouped-query self-attention."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxloop.config import Config
from jaxloop.model.cache import Cache
from jaxloop.model.layers import Linear, contract
from jaxloop.model.positions import Positions


class Attention(nnx.Module):
    def __init__(self, config: Config, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        linear = partial(Linear, dtype=dtype, rngs=rngs)
        hidden = config.hidden_size
        q_size, kv_size = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        self.q_proj = linear((q_size, hidden), ("heads", None), bias=config.qkv_bias)
        self.k_proj = linear((kv_size, hidden), ("heads", None), bias=config.qkv_bias)
        self.v_proj = linear((kv_size, hidden), ("heads", None), bias=config.qkv_bias)
        self.o_proj = linear((hidden, q_size), (None, "heads"), bias=config.output_bias)
        self.head_dim = config.head_dim

    def __call__(
        self,
        x: jax.Array,
        positions: Positions,
        cache: Cache | None = None,
        slot: jax.Array | None = None,
    ) -> tuple[jax.Array, Cache | None]:
        """Attend from `x` [batch, time, hidden] to itself, and to what the cache's slot holds."""
        batch, time, _ = x.shape

        def heads(projection: Linear) -> jax.Array:
            # Still in float32: Qwen's large q and k biases should be rounded once, after RoPE.
            return projection(x, jnp.float32).reshape(batch, time, -1, self.head_dim).swapaxes(1, 2)

        queries = positions.rotate(heads(self.q_proj)).astype(x.dtype)
        keys = positions.rotate(heads(self.k_proj)).astype(x.dtype)
        values = heads(self.v_proj).astype(x.dtype)
        if cache is not None and slot is not None:
            cache = cache.write(slot, keys, values)
            keys, values = cache.read(slot)
        mixed = attend(queries, keys, values, positions.visible)
        return self.o_proj(mixed.swapaxes(1, 2).reshape(batch, time, -1), jnp.float32), cache


def attend(queries: jax.Array, keys: jax.Array, values: jax.Array, visible: jax.Array) -> jax.Array:
    """Softmax attention on [batch, heads, time, head_dim], with scores in float32.

    The queries are grouped by their key/value head, so keys and values are never repeated.
    """
    batch, _, time, head_dim = queries.shape
    grouped = queries.reshape(batch, keys.shape[1], -1, time, head_dim)
    scores = contract("bhgtd,bhsd->bhgts", grouped, keys) * head_dim**-0.5
    # A finite floor, so that a padding token, which may see nothing, gives no NaN.
    scores = jnp.where(visible[:, None, None], scores, jnp.finfo(jnp.float32).min)
    weights = jax.nn.softmax(scores).astype(values.dtype)
    return (
        contract("bhgts,bhsd->bhgtd", weights, values).astype(values.dtype).reshape(queries.shape)
    )

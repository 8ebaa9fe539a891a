"""One decoder layer."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxloop.model.attention import Attention
from jaxloop.model.attention_kernels import Heads, attend
from jaxloop.model.config import Config
from jaxloop.model.inputs import as_mask
from jaxloop.model.layers import Linear, RMSNorm
from jaxloop.model.positions import Positions


class MLP(nnx.Module):
    def __init__(self, config: Config, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        linear = partial(Linear, bias=config.mlp_bias, dtype=dtype, rngs=rngs)
        hidden, wide = config.hidden_size, config.intermediate_size
        self.gate_proj = linear((wide, hidden), ("mlp", None))
        self.up_proj = linear((wide, hidden), ("mlp", None))
        self.down_proj = linear((hidden, wide), (None, "mlp"))

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x), jnp.float32)


class Block(nnx.Module):
    """One decoder layer. Its attributes have the names that checkpoints give their tensors."""

    def __init__(self, config: Config, *, rngs: nnx.Rngs, dtype: DTypeLike = jnp.float32) -> None:
        self.config = config
        self.input_layernorm = RMSNorm(config.hidden_size, config.norm_eps, dtype=dtype)
        self.self_attn = Attention(config, dtype=dtype, rngs=rngs)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.norm_eps, dtype=dtype)
        self.mlp = MLP(config, dtype=dtype, rngs=rngs)

    def __call__(
        self, x: ArrayLike, attention_mask: ArrayLike | None = None, *, layer: int = 0
    ) -> jax.Array:
        """Run causally on `x` [batch, time, hidden], with the window of that `layer`, if any."""
        x = jnp.asarray(x)
        mask = as_mask(attention_mask, x.shape[:2])
        positions = Positions.of(self.config, mask, 0, x.shape[1])
        heads = self.before_mixing(x, positions)
        return self.after_mixing(x, attend(heads, heads.read, positions, layer)).astype(x.dtype)

    def before_mixing(self, x: jax.Array, positions: Positions) -> Heads:
        return self.self_attn.split(self.input_layernorm(x), positions)

    def after_mixing(self, x: jax.Array, mixed: jax.Array, scales: Any = None) -> jax.Array:
        """The layer's output, from its input `x`, attention's mixed values and two scales.

        The residual stream is float32 in any model. Rounding it at each step would lose the most
        where a loop is deepest.
        """
        attention, mlp = (1, 1) if scales is None else scales
        x += attention * self.self_attn.join(mixed)
        return x + mlp * self.mlp(self.post_attention_layernorm(x))

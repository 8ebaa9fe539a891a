"""The two kinds of layer of Qwen3.5 and Qwen3-Next: gated attention, and linear attention.

`delta_rule` has the recurrence of linear attention.
"""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxloop.model import delta_rule
from jaxloop.model.block import Block, Scales
from jaxloop.model.config import Config
from jaxloop.model.delta_rule import DeltaInputs
from jaxloop.model.layers import Linear, RMSNorm


def _by_head(y: jax.Array, heads: int) -> jax.Array:
    """[batch, time, heads * channels] -> [batch, heads, time, channels]."""
    return y.reshape(*y.shape[:2], heads, -1).swapaxes(1, 2)


class GatedAttentionBlock(Block):
    """Ordinary attention, whose output is multiplied by a sigmoid of the layer's input."""

    lacks = ("linear_attn",)

    def __init__(self, config: Config, *, rngs: nnx.Rngs, dtype: DTypeLike = jnp.float32) -> None:
        super().__init__(config, rngs=rngs, dtype=dtype)
        shape = config.num_heads * config.head_dim, config.hidden_size
        gate = Linear(shape, ("heads", None), bias=config.qkv_bias, dtype=dtype, rngs=rngs)
        self.self_attn.g_proj = gate  # type: ignore[attr-defined]

    def finish(self, x: jax.Array, attn_output: jax.Array, scales: Scales = (1, 1)) -> jax.Array:
        logits = self.self_attn.g_proj(self.input_layernorm(x))  # type: ignore[attr-defined]
        gate = _by_head(jax.nn.sigmoid(logits), self.config.num_heads)
        return super().finish(x, attn_output * gate, scales)


class GatedDeltaNet(nnx.Module):
    """The weights of linear attention. They are split over the mesh by key head."""

    def __init__(self, config: Config, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        assert config.hybrid is not None
        self.shape = shape = config.hybrid
        linear = partial(Linear, float32_output=True, dtype=dtype, rngs=rngs)
        hidden, heads = config.hidden_size, shape.value_heads
        key_size = shape.key_heads * shape.key_dim
        value_size = heads * shape.value_dim
        self.in_proj_q = linear((key_size, hidden), ("heads", None))
        self.in_proj_k = linear((key_size, hidden), ("heads", None))
        self.in_proj_v = linear((value_size, hidden), ("heads", None))
        self.in_proj_z = linear((value_size, hidden), ("heads", None))  # the output's gate
        self.in_proj_b = linear((heads, hidden), ("heads", None))  # how strongly a token writes
        self.in_proj_a = linear((heads, hidden), ("heads", None))  # how much it forgets
        self.out_proj = linear((hidden, value_size), (None, "heads"))
        channels = 2 * key_size + value_size
        taps = jax.random.normal(rngs.params(), (channels, 1, shape.conv_size), dtype)
        self.conv1d = nnx.Dict(weight=nnx.Param(taps * shape.conv_size**-0.5))
        self.A_log = nnx.Param(jnp.zeros(heads, jnp.float32), axes=("heads",))
        self.dt_bias = nnx.Param(jnp.ones(heads, jnp.float32), axes=("heads",))
        self.norm = RMSNorm(shape.value_dim, config.norm_eps, dtype=dtype)

    def project(self, x: jax.Array) -> DeltaInputs:
        """The delta rule's inputs for `x` [batch, time, hidden], grouped by key head."""
        key_heads = self.shape.key_heads
        key_size = key_heads * self.shape.key_dim

        def side_by_side(*parts: jax.Array) -> jax.Array:
            return jnp.concatenate([_by_head(part, key_heads) for part in parts], axis=-1)

        taps = self.conv1d["weight"][...].astype(jnp.float32).transpose(1, 2, 0)
        taps = side_by_side(*jnp.split(taps, [key_size, 2 * key_size], axis=-1))
        forgetting = jax.nn.softplus(self.in_proj_a(x) + self.dt_bias[...])
        return DeltaInputs(
            qkv=side_by_side(self.in_proj_q(x), self.in_proj_k(x), self.in_proj_v(x)),
            log_decay=_by_head(-jnp.exp(self.A_log[...]) * forgetting, key_heads),
            strength=_by_head(jax.nn.sigmoid(self.in_proj_b(x)), key_heads),
            taps=taps.repeat(len(x), axis=0),
        )

    def gated(self, x: jax.Array, mixed: jax.Array) -> jax.Array:
        """Norm the delta rule's output `mixed`, and gate it by the layer's input `x`.

        `mixed` is [batch, key_heads, time, channels], and the result is [batch, time, values].
        """
        by_value_head = mixed.swapaxes(1, 2).reshape(*x.shape[:2], -1, self.shape.value_dim)
        normed = self.norm(by_value_head).reshape(*x.shape[:2], -1)
        return (normed * jax.nn.silu(self.in_proj_z(x))).astype(x.dtype)


class LinearAttentionBlock(Block):
    """A layer with linear attention.

    In place of keys and values, each of its steps keeps a `RecurrentState` for each sequence.
    """

    is_recurrent = True
    lacks = ("self_attn",)

    def __init__(self, config: Config, *, rngs: nnx.Rngs, dtype: DTypeLike = jnp.float32) -> None:
        super().__init__(config, rngs=rngs, dtype=dtype)
        del self.self_attn
        self.linear_attn = GatedDeltaNet(config, dtype=dtype, rngs=rngs)

    def project(self, x: jax.Array) -> DeltaInputs:
        """The layer's first half, in place of `project_qkv`: the delta rule's inputs."""
        return self.linear_attn.project(self.input_layernorm(x))

    def finish(self, x: jax.Array, attn_output: jax.Array, scales: Scales = (1, 1)) -> jax.Array:
        gated = self.linear_attn.gated(self.input_layernorm(x), attn_output)
        return super().finish(x, gated, scales)

    def attention_branch(self, attn_output: jax.Array) -> jax.Array:
        return self.config.residual_scale * self.linear_attn.out_proj(attn_output)

    def attend_alone(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        return delta_rule.over_whole_sequences(self.project(x), mask, self.linear_attn.shape)

    def flops_per_token(self) -> int:
        """The weights' FLOPs, plus three products with the state: key read, write, query read."""
        shape = self.linear_attn.shape
        return super().flops_per_token() + 6 * shape.value_heads * shape.key_dim * shape.value_dim

    def kv_flops_per_token(self) -> int:
        return 0

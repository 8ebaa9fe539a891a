"""Huginn (arXiv 2502.05171): a prelude, a core that loops from a random state, and a coda."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxloop.model import variants
from jaxloop.model.attention_kernels import QKV
from jaxloop.model.block import Attention, Block, Scales
from jaxloop.model.config import Config
from jaxloop.model.layers import MLP, Linear, RMSNorm
from jaxloop.model.loop import At, ModelLoop, branch
from jaxloop.model.positions import Positions
from jaxloop.model.step_table import StepTable
from jaxloop.schedule.steps import FIRST_PASS


class HuginnAttention(Attention):
    """A bias on the queries and keys, and RoPE on neighbouring channels."""

    def __init__(self, config: Config, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        super().__init__(config, dtype=dtype, rngs=rngs)
        assert isinstance(config.variant, variants.HuginnConfig)
        zeros = jnp.zeros((2, 1, config.num_heads, config.head_dim), dtype)
        self.qk_bias = nnx.Param(zeros, axes=("heads", None)) if config.variant.qk_bias else None

    def project_qkv(self, x: jax.Array, positions: Positions) -> QKV:
        def heads(projection: Linear) -> jax.Array:
            return projection(x).reshape(*x.shape[:2], -1, self.head_dim)

        def rotated(y: jax.Array, bias: int) -> jax.Array:
            y = y if self.qk_bias is None else y + self.qk_bias[bias]
            # `rotate` pairs the two halves. The same order for both sides changes no score.
            halves = jnp.concatenate([y[..., ::2], y[..., 1::2]], axis=-1)
            return positions.rotate(halves.swapaxes(1, 2)).astype(x.dtype)

        values = heads(self.v_proj).swapaxes(1, 2).astype(x.dtype)
        return QKV(rotated(heads(self.q_proj), 0), rotated(heads(self.k_proj), 1).mT, values)


class HuginnBlock(Block):
    """A layer with a norm before each branch, and one on the residual stream after each."""

    def __init__(self, config: Config, *, rngs: nnx.Rngs, dtype: DTypeLike = jnp.float32) -> None:
        self.config = config
        self.self_attn = HuginnAttention(config, dtype=dtype, rngs=rngs)
        self.mlp = MLP(config, dtype=dtype, rngs=rngs)
        norm = partial(RMSNorm.of, config, dtype)
        self.input_layernorm, self.norm_2 = norm(), norm()
        self.post_attention_layernorm, self.norm_4 = norm(), norm()

    def finish(self, x: jax.Array, attn_output: jax.Array, scales: Scales = (1, 1)) -> jax.Array:
        x = self.norm_2(x + scales[0] * self.attention_branch(attn_output)).astype(x.dtype)
        return self.norm_4(x + scales[1] * self.mlp_branch(x))


class HuginnLoop(ModelLoop):
    """Each pass starts from a linear map of the state beside the prelude's output, its own state.

    The final norm also stands between the last pass and the coda.
    """

    def __init__(self, config: Config, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.config = config
        shape = config.hidden_size, 2 * config.hidden_size
        self.adapter = Linear(shape, (None, None), float32_output=True, dtype=dtype, rngs=rngs)
        self.flops_per_pass = 2 * shape[0] * shape[1]

    def start(self, x: jax.Array, table: StepTable) -> jax.Array:
        return x

    def before(self, x: jax.Array, state: jax.Array, at: At) -> tuple[jax.Array, jax.Array]:
        def entered(latent: jax.Array, prelude: jax.Array) -> tuple[jax.Array, jax.Array]:
            both = jnp.concatenate([latent, prelude], axis=-1)
            return self.adapter(both.astype(at.final_norm.dtype)), prelude

        def first_pass() -> tuple[jax.Array, jax.Array]:
            return entered(first_state(at.position_ids, x.shape[-1]), x)

        def later_step() -> tuple[jax.Array, jax.Array]:
            return branch(at.step.starts_pass > 0, entered, lambda *same: same, x, state)

        assert self.config.own_loop is not None
        y, state = branch(at.step.starts_pass == FIRST_PASS, first_pass, later_step)
        opens_coda = at.step.layer == self.config.own_loop.stop
        return jnp.where(opens_coda, at.final_norm(y).astype(y.dtype), y), state


def first_state(position_ids: jax.Array, width: int) -> jax.Array:
    """A draw for each position: normal with a deviation of the root of 2/5, cut off at three."""

    def at_position(position: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.key(0, impl="threefry2x32"), position)
        return jax.random.truncated_normal(key, -3, 3, (width,), jnp.float32)

    draws: jax.Array = jax.vmap(jax.vmap(at_position))(jnp.maximum(position_ids, 0))
    return draws * math.sqrt(2 / 5)

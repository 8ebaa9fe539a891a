"""Dory: layers on the unit sphere, and a loop that adds its input again at every pass."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxloop.model import variants
from jaxloop.model.attention_kernels import QKV
from jaxloop.model.block import Attention, Block, Scales
from jaxloop.model.config import Config
from jaxloop.model.layers import MLP, Linear, unit_length
from jaxloop.model.loop import At, ModelLoop
from jaxloop.model.positions import Positions
from jaxloop.model.step_table import StepTable
from jaxloop.schedule.steps import FIRST_PASS


def _settings(config: Config) -> variants.DoryConfig:
    assert isinstance(config.variant, variants.DoryConfig)
    return config.variant


def _learned_scale(config: Config, size: int, axis: str | None) -> nnx.Param[jax.Array]:
    """A scale for each channel. It is float32, as it is squared or has a large factor."""
    return nnx.Param(jnp.full(size, _settings(config).initializer_range, jnp.float32), axes=(axis,))


class DoryAttention(Attention):
    """Unit queries and keys, a learned scale for each channel of the queries, and a gate."""

    def __init__(self, config: Config, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        super().__init__(config, dtype=dtype, rngs=rngs)
        size = config.num_heads * config.head_dim
        unit = _settings(config).initializer_range  # learned scales are stored as multiples of it
        shape = size, config.hidden_size
        self.gate_proj = Linear(shape, ("heads", None), float32_output=True, dtype=dtype, rngs=rngs)
        self.sqk = _learned_scale(config, size, "heads")
        self.s_gate = _learned_scale(config, size, "heads")
        self.sqk_factor = config.head_dim**0.5 / unit
        self.s_gate_factor = config.hidden_size**0.25 / unit

    def project_qkv(self, x: jax.Array, positions: Positions) -> QKV:
        queries, keys, values = (
            projection(x).reshape(*x.shape[:2], -1, self.head_dim).swapaxes(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        scale = jnp.square(self.sqk[...] * self.sqk_factor).reshape(-1, 1, self.head_dim)
        queries = scale * positions.rotate(unit_length(queries))
        keys = positions.rotate(unit_length(keys))
        return QKV(queries.astype(x.dtype), keys.astype(x.dtype).mT, values.astype(x.dtype))

    def gated_output(self, x: jax.Array, attn_output: jax.Array) -> jax.Array:
        joined = attn_output.swapaxes(1, 2).reshape(*x.shape[:2], -1)
        gate = jax.nn.sigmoid(self.gate_proj(x) * jnp.square(self.s_gate[...] * self.s_gate_factor))
        return self.o_proj(unit_length(joined * gate).astype(x.dtype))


class DoryMLP(MLP):
    """An MLP with a learned scale for each hidden channel, and unit length before `down_proj`."""

    def __init__(self, config: Config, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        super().__init__(config, dtype=dtype, rngs=rngs)
        ones = partial(jnp.ones, config.intermediate_size, dtype)
        self.suv_gate = nnx.Param(ones(), axes=("mlp",))
        self.suv_up = nnx.Param(ones(), axes=("mlp",))

    def __call__(self, x: jax.Array) -> jax.Array:
        factor = jnp.float32(x.shape[-1] ** 0.5)
        gate = self.gate_proj(x) * (factor * self.suv_gate[...])
        up = self.up_proj(x) * (factor * self.suv_up[...])
        return self.down_proj(unit_length(self.activate(gate) * up).astype(x.dtype))


class DoryBlock(Block):
    """A layer in which each branch moves the state toward that branch's unit output.

    It moves at a learned rate for each channel, and a step's scales multiply those rates.
    """

    self_attn: DoryAttention

    def __init__(self, config: Config, *, rngs: nnx.Rngs, dtype: DTypeLike = jnp.float32) -> None:
        self.config = config
        self.self_attn = DoryAttention(config, dtype=dtype, rngs=rngs)
        self.mlp = DoryMLP(config, dtype=dtype, rngs=rngs)
        self.lambda_1 = _learned_scale(config, config.hidden_size, None)
        self.lambda_2 = _learned_scale(config, config.hidden_size, None)

    def project_qkv(self, x: jax.Array, positions: Positions) -> QKV:
        return self.self_attn.project_qkv(self._as_weights(unit_length(x)), positions)

    def finish(self, x: jax.Array, attn_output: jax.Array, scales: Scales = (1, 1)) -> jax.Array:
        x = unit_length(x)
        target = unit_length(self.self_attn.gated_output(self._as_weights(x), attn_output))
        x = unit_length(x + scales[0] * self._rate(self.lambda_1) * (target - x))
        return x + scales[1] * self.mlp_branch(x)

    def mlp_branch(self, x: jax.Array) -> jax.Array:
        return self._rate(self.lambda_2) * (unit_length(self.mlp(self._as_weights(x))) - x)

    def _rate(self, stored: nnx.Param[jax.Array]) -> jax.Array:
        settings = _settings(self.config)
        return jnp.abs(stored[...] * (settings.initial_rate / settings.initializer_range))

    def _as_weights(self, x: jax.Array) -> jax.Array:
        assert isinstance(self.mlp, DoryMLP)
        return x.astype(self.mlp.suv_up.dtype)


class UnitNorm(nnx.Module):
    """A norm with no weights."""

    def __init__(self, dtype: DTypeLike) -> None:
        self.dtype = jnp.dtype(dtype)

    def __call__(self, x: jax.Array) -> jax.Array:
        return unit_length(x).astype(self.dtype)


class DoryLoop(ModelLoop):
    """Each pass starts from the stream plus the loop's input, which is this loop's state."""

    def __init__(self, config: Config, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.logit_scale = _learned_scale(config, config.vocab_size, "vocab")
        self.logit_factor = 1 / _settings(config).initializer_range

    @staticmethod
    def final_norm(config: Config, dtype: DTypeLike) -> UnitNorm:
        return UnitNorm(dtype)

    def start(self, x: jax.Array, table: StepTable) -> jax.Array:
        return x

    def before(self, x: jax.Array, state: jax.Array, at: At) -> tuple[jax.Array, jax.Array]:
        state = jnp.where(at.step.starts_pass == FIRST_PASS, x, state)
        return jnp.where(at.step.starts_pass > 0, unit_length(x) + unit_length(state), x), state

    def scaled_logits(self, logits: jax.Array) -> jax.Array:
        return logits * (self.logit_scale[...] * self.logit_factor)

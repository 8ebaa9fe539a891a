"""The loops of Ouro (arXiv 2510.25741) and Nanbeige, which repeat a stack of ordinary layers."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxloop.model.config import Config
from jaxloop.model.loop import At, ModelLoop
from jaxloop.model.variants import NanbeigeConfig
from jaxloop.schedule.steps import LATER_PASS


class NormedLoop(ModelLoop):
    """The model's final norm follows every pass.

    Here the norm runs at the start of the next pass, and the head applies it after the last.
    """

    def before(self, x: jax.Array, state: None, at: At) -> tuple[jax.Array, None]:
        normed = at.final_norm(x).astype(x.dtype)
        return jnp.where(at.step.starts_pass == LATER_PASS, normed, x), state


class OuroLoop(NormedLoop):
    def __init__(self, config: Config, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        super().__init__(config, dtype=dtype, rngs=rngs)
        # Never run, since an exit threshold of 1 turns it off. It is kept for `save` and `export`.
        self.early_exit_gate = nnx.Dict(
            weight=nnx.Param(jnp.zeros((1, config.hidden_size), dtype)),
            bias=nnx.Param(jnp.zeros(1, dtype)),
        )


class NanbeigeLoop(NormedLoop):
    def before(self, x: jax.Array, state: None, at: At) -> tuple[jax.Array, None]:
        assert isinstance(self.config.variant, NanbeigeConfig)
        return (x, state) if self.config.variant.skips_norm else super().before(x, state, at)

"""What happens around a step's layer: the one form of every rule between passes."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxloop.model.config import Config
from jaxloop.model.layers import RMSNorm
from jaxloop.model.step_table import StepTable
from jaxloop.schedule.steps import Step

T = TypeVar("T")


class At(NamedTuple):
    """Where a pass stands."""

    step: Step  # its fields may be traced
    table: StepTable
    position_ids: jax.Array  # int32 [batch, time]
    is_reply: ArrayLike  # bool [batch, time]: the tokens that @on=prompt does not loop
    final_norm: Any  # the model's

    @property
    def runs_once(self) -> jax.Array:
        """The tokens that do not loop in this step's unit. A span's option must not change them."""
        return jnp.logical_and(self.step.on_prompt, self.is_reply)


class Loop(nnx.Module):
    """A rule that changes the residual stream `x` between layers, and may keep a state.

    `x` is float32 [batch, time, hidden], and the state is any pytree of arrays. A loop must treat
    each token on its own. `between_passes` has those of a schedule, and `kinds` those of models.
    """

    def start(self, x: jax.Array, table: StepTable) -> Any:
        """The state before the first step, from the embeddings."""
        return None

    def before(self, x: jax.Array, state: Any, at: At) -> tuple[jax.Array, Any]:
        """The input of a step's layer, and the new state."""
        return x, state

    def after(self, x: jax.Array, state: Any, at: At) -> tuple[jax.Array, Any]:
        """The result of a step, from its layer's output, and the new state."""
        return x, state


class ModelLoop(Loop):
    """The loop that a model was trained with. It may own parameters."""

    flops_per_pass = 0  # of its own matmuls, for one token

    def __init__(self, config: Config, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.config = config

    @staticmethod
    def final_norm(config: Config, dtype: DTypeLike) -> Any:
        """The module between the last step and the head."""
        return RMSNorm.of(config, dtype)

    def scaled_logits(self, logits: jax.Array) -> jax.Array:
        return logits


def branch(flag: Any, if_true: Callable[..., T], if_false: Callable[..., T], *operands: Any) -> T:
    """`lax.cond`, or a plain `if` where the flag is a constant."""
    if isinstance(flag, bool):
        return if_true(*operands) if flag else if_false(*operands)
    result: T = jax.lax.cond(flag, if_true, if_false, *operands)
    return result


def swapped(flag: ArrayLike, a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.where(flag, b, a), jnp.where(flag, a, b)

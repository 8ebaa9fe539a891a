"""Checks on token ids and masks. They run on the host, because XLA clamps a bad index silently."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxloop.errors import InputError
from jaxloop.model.config import Config


def as_mask(attention_mask: Any, shape: tuple[int, ...]) -> jax.Array:
    if attention_mask is None:
        return jnp.ones(shape, bool)
    mask = jnp.asarray(_as_array(attention_mask, "attention_mask"), bool)
    if mask.shape != shape:
        raise InputError(f"attention_mask has shape {mask.shape}, and its input has {shape}.")
    return mask


def as_ids_and_mask(
    input_ids: Any, attention_mask: Any, config: Config
) -> tuple[jax.Array, jax.Array]:
    """Checked [batch, time] arrays. Of some, only the shapes and types can be checked."""
    ids = _as_array(input_ids, "input_ids")
    if ids.ndim != 2 or ids.size == 0 or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise InputError(
            f"input_ids must be integers of shape [batch, time], not {ids.dtype} of {ids.shape}."
        )
    with jax.ensure_compile_time_eval():
        mask = as_mask(attention_mask, ids.shape)
        if all(map(_is_visible, (ids, mask))):
            real = np.asarray(mask)
            check_vocabulary(np.asarray(ids)[real], config)
            config.check_context(int(real.sum(axis=1).max()))
    return jnp.asarray(ids, jnp.int32), mask


def check_vocabulary(ids: np.ndarray, config: Config) -> None:
    outside = ids[(ids < 0) | (ids >= config.vocab_size)]
    if outside.size:
        raise InputError(
            f"The token id {outside[0]} is outside the model's vocabulary of {config.vocab_size:,}."
        )


def _is_visible(array: jax.Array | np.ndarray) -> bool:
    """A trace hides an array's values, and so do other hosts."""
    if isinstance(array, jax.core.Tracer):
        return False
    return isinstance(array, np.ndarray) or array.is_fully_addressable


def _as_array(value: Any, name: str) -> jax.Array | np.ndarray:
    try:
        return value if isinstance(value, jax.Array) else np.asarray(value)
    except ValueError as error:
        raise InputError(f"The rows of {name} differ in length. Pad them to one.") from error

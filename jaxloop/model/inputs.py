"""Checks on a model's inputs. They run on the host, because XLA clamps a bad index silently."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxloop.errors import InputError, quote, require_list
from jaxloop.model.config import Config


def as_mask(attention_mask: Any, shape: tuple[int, ...]) -> jax.Array:
    if attention_mask is None:
        return jnp.ones(shape, bool)
    mask = jnp.asarray(_as_array(attention_mask, "attention_mask"), bool)
    if mask.shape != shape:
        raise InputError(f"attention_mask has shape {mask.shape}, and its input has {shape}.")
    return mask


def as_inputs_and_mask(
    input_ids: Any, inputs_embeds: Any, attention_mask: Any, config: Config
) -> tuple[jax.Array, jax.Array]:
    """Int32 ids or float32 embeddings, and their mask. Traced values cannot be checked."""
    if (input_ids is None) == (inputs_embeds is None):
        raise InputError("Give exactly one of input_ids and inputs_embeds.")
    inputs = _as_ids(input_ids) if inputs_embeds is None else _as_embeddings(inputs_embeds, config)
    with jax.ensure_compile_time_eval():
        mask = as_mask(attention_mask, inputs.shape[:2])
        if _is_visible(mask):
            real = np.asarray(mask)
            if inputs_embeds is None and _is_visible(inputs):
                _check_vocabulary(np.asarray(inputs)[real], config)
            config.check_context(int(real.sum(axis=1).max()))
    return jnp.asarray(inputs, jnp.int32 if inputs_embeds is None else jnp.float32), mask


def as_scales(scales: Any, steps: int) -> jax.Array:
    array = jnp.asarray(scales, jnp.float32)
    if array.shape != (steps, 2):
        raise InputError(f"scales must have shape [{steps} steps, 2], not {array.shape}.")
    return array


def _as_ids(input_ids: Any) -> jax.Array | np.ndarray:
    ids = _as_array(input_ids, "input_ids")
    if ids.ndim != 2 or ids.size == 0 or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise InputError(
            f"input_ids must be integers of shape [batch, time], not {ids.dtype} of {ids.shape}."
        )
    return ids


def _as_embeddings(inputs_embeds: Any, config: Config) -> jax.Array | np.ndarray:
    x = _as_array(inputs_embeds, "inputs_embeds")
    if (
        x.shape[2:] != (config.hidden_size,)
        or not x.size
        or not jnp.issubdtype(x.dtype, jnp.floating)
    ):
        raise InputError(
            f"inputs_embeds must be floats of shape [batch, time, {config.hidden_size}], not "
            f"{x.dtype} of {x.shape}."
        )
    return x


def _check_vocabulary(ids: np.ndarray, config: Config) -> None:
    outside = ids[(ids < 0) | (ids >= config.vocab_size)]
    if outside.size:
        raise InputError(
            f"The token id {outside[0]} is outside the model's vocabulary of {config.vocab_size:,}."
        )


def _is_visible(array: jax.Array | np.ndarray) -> bool:
    """Whether this host can read its values: it is not traced, and no other host holds a part."""
    if isinstance(array, jax.core.Tracer):
        return False
    return isinstance(array, np.ndarray) or array.is_fully_addressable


def _as_array(value: Any, name: str) -> jax.Array | np.ndarray:
    try:
        return value if isinstance(value, jax.Array) else np.asarray(value)
    except ValueError as error:
        raise InputError(f"The rows of {name} differ in length. Pad them to one.") from error


def as_both_ways(token_type_ids: Any, mask: jax.Array, config: Config) -> jax.Array | None:
    """Bool [batch, time]: the tokens of type 1, which attend both ways."""
    if token_type_ids is None:
        return None
    if not config.is_prefix_lm:
        raise InputError("token_type_ids are for a model whose prompts attend both ways.")
    types = _as_array(token_type_ids, "token_type_ids")
    if types.shape != mask.shape:
        raise InputError(f"token_type_ids has shape {types.shape}, and its input {mask.shape}.")
    if _is_visible(types):
        runs = np.diff(np.asarray(types) == 1, prepend=False, append=False).sum(axis=1) // 2
        if runs.max() > 1:
            raise InputError("The tokens of type 1 in a row must be adjacent, as in one prompt.")
    return jnp.asarray(types == 1)


def as_token_lists(
    rows: Iterable[Any], name: str, config: Config, *, may_be_empty: bool = False
) -> list[np.ndarray]:
    """Checked arrays of ids, one for each of the user's rows."""
    lists = []
    for index, row in enumerate(require_list(name, rows)):
        try:
            ids = np.asarray(row)
        except ValueError:  # ragged
            ids = np.asarray(None)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise InputError(f"{name}[{index}] must be a list of token ids, not {quote(row)}.")
        if not ids.size and not may_be_empty:
            raise InputError(f"{name}[{index}] is empty; it needs at least one token.")
        _check_vocabulary(ids, config)
        lists.append(ids.astype(np.int32))
    return lists

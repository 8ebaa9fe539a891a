"""The programs that choose tokens: the first after a prefill, and the rest by decoding.

A token is decoded by `prefill.start`, `decode` for each stage, and `advance`. All that passes from
one to the next stays on the devices.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxloop.devices.sharding import replicated
from jaxloop.engine.logprobs import Logprobs, with_top_ids
from jaxloop.engine.requests import MAX_TOP_LOGPROBS, OVERFLOW
from jaxloop.engine.sampling import SamplingBatch
from jaxloop.engine.stages import Weights
from jaxloop.model.forward import context_for, logits_of
from jaxloop.model.kv_cache import KV
from jaxloop.model.layouts import only_layer
from jaxloop.model.recurrence import Carry, Final, run_step
from jaxloop.model.step_table import StepTable


class Cursor(NamedTuple):
    """How far a decoding batch has come. Each array but `step` is int32 [replicas, rows]."""

    tokens: Any  # the last ones chosen
    position_ids: Any
    tokens_left: Any  # until each token limit; 0 for padding, and for a row that has stopped
    step: Any  # the tokens that each row has gained since the host made the batch


class Decoded(NamedTuple):
    """One token for each row. It is meaningless for a row that had stopped."""

    cursor: Cursor
    extra_passes: Any  # that @halt used, if the schedule has it
    scores: Logprobs | None  # if any row wants them


def _chosen(
    logits: jax.Array, sampling: SamplingBatch, step: Any = 0
) -> tuple[jax.Array, Logprobs | None]:
    """The next tokens, with `OVERFLOW` where a logit is not finite, and any scores of them."""
    tokens = jnp.where(jnp.isfinite(logits).all(axis=-1), sampling.choose(logits, step), OVERFLOW)
    if not sampling.is_scored:
        return tokens, None
    return tokens, Logprobs.of(logits, with_top_ids(logits, tokens, MAX_TOP_LOGPROBS))


@jax.jit
def choose(
    weights: Weights, final: Final, indices: jax.Array, sampling: SamplingBatch
) -> tuple[jax.Array, Logprobs | None]:
    """The tokens [replicas, indices] that follow a chunk's tokens at `indices`, and any scores."""
    return _chosen(logits_of(weights.modules(), final, indices), sampling)


def decode(
    weights: Weights,
    layers: Weights,
    table: StepTable,
    cursor: Cursor,
    places: Any,
    carry: Carry,
    latest_kv: KV | None,
    caches: list[Any],
) -> tuple[Carry, list[Any]]:
    """Run each row's last token through one stage, whose steps each have one of `caches`.

    `places` says where each row lies in those: a `BlockTable` for attention, and an entry for a
    recurrent step. `latest_kv` is apart from `carry`, so as to be donated.
    """
    model = weights.modules()
    config = model.config
    stopped = cursor.tokens_left == 0
    is_long = cursor.position_ids >= (config.long_after or 0)
    context = context_for(
        model, weights.specs, None, cursor.position_ids, config.context_length, is_long
    )
    if table.step(0).is_recurrent:
        context = context._replace(state_entries=jnp.where(stopped, -1, places))
    else:
        context = context._replace(pages=places.without(stopped))

    carry = carry._replace(latest_kv=latest_kv)
    updated = []
    for index, cache in enumerate(caches):
        context = context._replace(layers=only_layer(layers.modules(), index))
        carry, cache = run_step(context, table, table.step(index), carry, cache)
        updated.append(cache)
    return carry, updated


@jax.jit
def advance(
    weights: Weights,
    final: Final,
    extra_passes: jax.Array | None,
    cursor: Cursor,
    sampling: SamplingBatch,
    stop_ids: jax.Array,
) -> Decoded:
    """Choose each row's next token from its last state. `stop_ids` is [replicas, rows, stops].

    The result is replicated, so that every host learns of a stop at the same token.
    """
    model = weights.modules()
    tokens, scores = _chosen(logits_of(model, final), sampling, cursor.step)
    stops = (tokens[..., None] == stop_ids).any(axis=-1) | (tokens == OVERFLOW)
    tokens_left = jnp.where(stops, 0, jnp.maximum(cursor.tokens_left - 1, 0))
    cursor = Cursor(tokens, cursor.position_ids + 1, tokens_left, cursor.step + 1)
    return replicated(Decoded(cursor, extra_passes, scores), model.mesh)

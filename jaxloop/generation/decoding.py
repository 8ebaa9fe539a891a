"""The compiled programs that follow a prefill: the first token, its pages, and decoding."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from jaxloop.generation.sampling import Sampler
from jaxloop.generation.scheduler import OVERFLOW
from jaxloop.generation.weights import Weights
from jaxloop.model.forward import context_for, embed, head, head_at
from jaxloop.model.kv_cache import KVCache
from jaxloop.model.paged_attention import PageTable
from jaxloop.model.recurrence import Carry, run_steps
from jaxloop.model.step_table import StepTable
from jaxloop.runtime.sharding import BY_ROW, constrain, on_each_device


class DecodeParams(NamedTuple):
    """What is the same for every request. Other stop ids or another length compile nothing."""

    table: StepTable
    length: np.int32  # the table's rows that are not padding
    stop_ids: np.ndarray  # int32 [stops]
    sampler: Sampler


class Rows(NamedTuple):
    """A decoding batch. Each array is int32 [replicas, rows], unless it says otherwise."""

    tokens: Any  # the last ones chosen
    position_ids: Any
    numbers: Any  # of the next tokens in their replies
    seeds: Any  # uint32 [replicas, rows, 2]: key data, for sampling
    stopped: Any  # bool: true for padding
    pages: list[PageTable]  # of each pool, whose `writes` has a last axis of steps


class Decoded(NamedTuple):
    cache: list[KVCache]  # of each pool
    tokens: jax.Array  # int32 [replicas, rows, steps]; meaningless after a row's stop token
    extra_passes: jax.Array  # the same shape: those that @halt used to get each token


def _chosen(sampler: Sampler, logits: jax.Array, seeds: Any, numbers: Any) -> jax.Array:
    tokens = sampler.choose(logits, seeds, numbers)
    return jnp.where(jnp.isfinite(logits).all(axis=-1), tokens, OVERFLOW)


@jax.jit
def choose(
    weights: Weights, hidden: jax.Array, at: jax.Array, seeds: Any, numbers: Any, sampler: Sampler
) -> jax.Array:
    """The tokens that follow some positions of a chunk, [replicas, positions]."""
    return _chosen(sampler, head_at(weights.model(), hidden, at), seeds, numbers)


@jax.jit(static_argnames="mesh", donate_argnames="pages")
def insert(
    prefilled: KVCache, pages: KVCache, slots: jax.Array, copies: jax.Array, *, mesh: Mesh | None
) -> KVCache:
    """Copy tokens from the prefill's `slots`. `copies` is [replicas, tokens, from and to]."""

    def on_device(
        prefilled: KVCache, pages: KVCache, slots: jax.Array, copies: jax.Array
    ) -> KVCache:
        def copy(slot: Any, pages: KVCache) -> KVCache:
            return pages.put(slot, copies[0, :, 1], prefilled.take(slots[slot], copies[0, :, 0]))

        if isinstance(pages.keys, tuple):
            for slot in range(pages.slots):
                pages = copy(slot, pages)
            return pages
        copied: KVCache = jax.lax.fori_loop(0, pages.slots, copy, pages)
        return copied

    inputs = prefilled.spec, pages.spec, PartitionSpec(), BY_ROW
    return on_each_device(on_device, mesh, inputs, pages.spec)(prefilled, pages, slots, copies)


@jax.jit(donate_argnames="cache")
def decode(
    weights: Weights, params: DecodeParams, rows: Rows, cache: list[KVCache], steps: Any
) -> Decoded:
    """Choose `steps` tokens for each row, or fewer if all rows stop."""
    model, bounds = weights.model(), None if params.table.unrolled else (0, params.length)
    State = tuple[jax.Array, jax.Array, jax.Array, Decoded]  # the step, last tokens and `stopped`

    def goes_on(state: State) -> Any:
        step, _, stopped, _ = state
        return (step < steps) & ~stopped.all()

    def next_token(state: State) -> State:
        step, last, stopped, (cache, tokens, extra_passes) = state
        pages = [each._replace(writes=each.writes[..., step]) for each in rows.pages]
        at, config = rows.position_ids + step, model.config
        context = context_for(
            model, pages, at, config.context_length, at >= (config.long_after or 0)
        )
        first = Carry.start(config, embed(model, last), params.table, cache)
        carry, _ = run_steps(context, params.table, first, bounds=bounds)
        new = _chosen(params.sampler, head(model, carry.hidden), rows.seeds, rows.numbers + step)
        if carry.extra_passes is not None:
            extra_passes = extra_passes.at[..., step].set(carry.extra_passes)
        decoded = Decoded(carry.cache, tokens.at[..., step].set(new), extra_passes)
        return step + 1, new, stopped | jnp.isin(new, params.stop_ids) | (new == OVERFLOW), decoded

    zeros = constrain(jnp.zeros_like(rows.pages[0].writes), model.mesh, ("batch", None, None))
    state = jnp.int32(0), rows.tokens, rows.stopped, Decoded(cache, zeros, zeros)
    return jax.lax.while_loop(goes_on, next_token, state)[-1]

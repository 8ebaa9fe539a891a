"""The compiled programs of generation: the prefill, and the loop that decodes on the device."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxloop.generation.sampling import Sampler
from jaxloop.model.cache import Cache
from jaxloop.model.decoder import Model, extend
from jaxloop.model.recurrence import Steps
from jaxloop.sharding import constrain


class Job(NamedTuple):
    """What stays fixed while a batch decodes. All but the sampler is traced."""

    steps: Steps
    budget: np.int32  # the most new tokens
    stop_ids: np.ndarray  # int32 [stops]
    sampler: Sampler
    keys: np.ndarray  # uint32 [batch, 2]


class State(NamedTuple):
    cache: Cache
    tokens: jax.Array  # int32 [batch, capacity]: the new tokens; meaningless after a row's stop
    chosen: jax.Array  # int32 []: how many each row has
    stopped: jax.Array  # bool [batch]


@partial(jax.jit, static_argnames="capacity")
def prefill(model: Model, job: Job, ids: jax.Array, mask: jax.Array, *, capacity: int) -> State:
    """Read the prompts into a cache of `capacity` columns, and choose each first token."""
    batch = len(ids)
    cache = Cache.empty(model.config, len(job.steps.slot), batch, capacity, model.dtype)
    only_padding = ~mask.any(axis=1)
    state = State(cache, jnp.zeros((batch, capacity), jnp.int32), jnp.int32(0), only_padding)
    return _advance(model, job, state, ids, mask)


@partial(jax.jit, donate_argnames="state")
def decode(model: Model, job: Job, state: State) -> State:
    """Choose tokens until every row has stopped, the budget is spent or the cache is full."""

    def goes_on(state: State) -> jax.Array:
        has_room = state.cache.filled < state.tokens.shape[1]
        return has_room & (state.chosen < job.budget) & ~state.stopped.all()

    def next_token(state: State) -> State:
        last = state.tokens[:, state.chosen - 1, None]
        return _advance(model, job, state, last, jnp.ones_like(last, bool))

    return jax.lax.while_loop(goes_on, next_token, state)


@partial(jax.jit, static_argnames="capacity")
def grow(state: State, *, capacity: int) -> State:
    tokens = jnp.pad(state.tokens, [(0, 0), (0, capacity - state.tokens.shape[1])])
    return state._replace(cache=state.cache.grown(capacity), tokens=tokens)


def _advance(model: Model, job: Job, state: State, ids: jax.Array, mask: jax.Array) -> State:
    logits, cache = extend(model, state.cache, ids, mask, job.steps)
    token = job.sampler.choose(logits, job.keys, state.chosen)
    tokens = state.tokens.at[:, state.chosen].set(token)
    stopped = state.stopped | jnp.isin(token, job.stop_ids)
    return State(
        cache,
        constrain(tokens, model.mesh, ("batch", None)),
        state.chosen + 1,
        constrain(stopped, model.mesh, ("batch",)),
    )

"""The compiled programs of generation: the prefill, and the loop that decodes on the device."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxloop.generation.sampling import Sampler
from jaxloop.model import forward
from jaxloop.model.attention_kernels import Kernel
from jaxloop.model.decoder import Model
from jaxloop.model.kv_cache import KVCache
from jaxloop.model.step_table import StepTable
from jaxloop.runtime.sharding import constrain, data_size


class DecodeParams(NamedTuple):
    """What is the same for every prompt. A new budget or new stop ids compile nothing."""

    table: StepTable
    budget: np.int32  # the most new tokens
    stop_ids: np.ndarray  # int32 [stops]
    sampler: Sampler


class State(NamedTuple):
    """A batch of replies in progress."""

    cache: KVCache
    tokens: jax.Array  # int32 [batch, capacity]: the new tokens; meaningless after a row's stop
    extra_passes: jax.Array  # int32 [batch, capacity]: those that @halt used to get each token
    num_generated: jax.Array  # int32 []: how many new tokens each row has
    stopped: jax.Array  # bool [batch]
    seeds: jax.Array  # uint32 [batch, 2]: each row's key data, for sampling

    def sharded(self, mesh: Mesh | None) -> "State":
        return State(
            self.cache.sharded(mesh),
            constrain(self.tokens, mesh, ("batch", None)),
            constrain(self.extra_passes, mesh, ("batch", None)),
            self.num_generated,
            constrain(self.stopped, mesh, ("batch",)),
            constrain(self.seeds, mesh, ("batch", None)),
        )


@partial(jax.jit, static_argnames="kernel")
def prefill(
    model: Model,
    params: DecodeParams,
    prefix: KVCache | None,
    ids: jax.Array,
    mask: jax.Array,
    seeds: jax.Array,
    *,
    kernel: Kernel | None,
) -> State:
    """Read `prefix` and `ids` into a cache that just holds them, and choose each first token."""
    output = forward.prefill(model, prefix, ids, mask, params.table, kernel)
    zeros = jnp.zeros(output.cache.mask.shape, jnp.int32)
    state = State(output.cache, zeros, zeros, jnp.int32(0), jnp.zeros(len(ids), bool), seeds)
    return _choose(params, state, output).sharded(model.mesh)


@partial(jax.jit, donate_argnames="state")
def decode(model: Model, params: DecodeParams, state: State, shrink_at: np.int32) -> State:
    """Choose tokens until the budget is spent, the cache is full or the batch can shrink.

    The batch can shrink once no data shard has more than `shrink_at` rows that have not stopped.
    """

    def goes_on(state: State) -> jax.Array:
        has_room = state.cache.filled < state.cache.capacity
        live = jnp.sum(~state.stopped.reshape(data_size(model.mesh), -1), axis=1)
        return has_room & (state.num_generated < params.budget) & (live.max() > shrink_at)

    def next_token(state: State) -> State:
        last = state.tokens[:, state.num_generated - 1, None]
        output = forward.decode_step(model, state.cache, last, params.table)
        return _choose(params, state, output).sharded(model.mesh)

    return jax.lax.while_loop(goes_on, next_token, state)


@partial(jax.jit, static_argnames=("capacity", "unstack", "mesh"))
def regroup(
    states: Sequence[State], rows: jax.Array, *, capacity: int, unstack: bool, mesh: Mesh | None
) -> State:
    """Join some rows of `states`, which are equally far on, with room for `capacity` tokens.

    `rows` is int32 [data, kept]. `rows[d]` indexes the rows of data shard d, concatenated across
    `states`, so that no row moves between devices. -1 makes a row of padding.
    """

    def gather_rows(axis: int, *arrays: jax.Array) -> jax.Array:
        axis %= arrays[0].ndim
        before, after = arrays[0].shape[:axis], arrays[0].shape[axis + 1 :]
        shares = jnp.concatenate(
            [x.reshape(*before, len(rows), -1, *after) for x in arrays], axis + 1
        )
        take = jax.vmap(partial(jnp.take, axis=axis, mode="clip"), (axis, 0), axis)
        return take(shares, rows).reshape(*before, -1, *after)

    caches = [state.cache.unstacked() if unstack else state.cache for state in states]
    keys, values = jax.tree.map(partial(gather_rows, -4), *(cache[:2] for cache in caches))
    by_row = ((s.cache.mask, s.tokens, s.extra_passes, s.stopped, s.seeds) for s in states)
    mask, tokens, extra_passes, stopped, seeds = jax.tree.map(partial(gather_rows, 0), *by_row)
    more_room = [(0, 0), (0, capacity - tokens.shape[1])]
    return State(
        KVCache(keys, values, mask, caches[0].filled).grown(capacity),
        jnp.pad(tokens, more_room),
        jnp.pad(extra_passes, more_room),
        states[0].num_generated,
        stopped | (rows.ravel() < 0),
        seeds,
    ).sharded(mesh)


def _choose(params: DecodeParams, state: State, output: forward.Output) -> State:
    token = params.sampler.choose(output.logits, state.seeds, state.num_generated)
    return state._replace(
        cache=output.cache,
        tokens=state.tokens.at[:, state.num_generated].set(token),
        extra_passes=state.extra_passes.at[:, state.num_generated].set(output.extra_passes),
        num_generated=state.num_generated + 1,
        stopped=state.stopped | jnp.isin(token, params.stop_ids),
    )

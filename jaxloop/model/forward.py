"""The passes through a whole model: over all of a text, a prefill, and a decoding step."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxloop.model.attention_kernels import Kernel
from jaxloop.model.kv_cache import KVCache
from jaxloop.model.layouts import abstract_layers
from jaxloop.model.positions import Positions
from jaxloop.model.recurrence import Carry, Context, run_steps
from jaxloop.model.step_table import StepTable
from jaxloop.runtime.backend import cache_dtype
from jaxloop.runtime.sharding import constrain

if TYPE_CHECKING:
    from jaxloop.model.decoder import Model


class Output(NamedTuple):
    """The result of a prefill or a decoding step."""

    logits: jax.Array  # float32 [batch, vocab], for the next token
    cache: KVCache
    extra_passes: jax.Array  # int32 [batch]: see `Carry.extra_passes`


def embed(model: Model, ids: ArrayLike, mask: ArrayLike) -> jax.Array:
    hidden = model.embed_tokens.rows(jnp.where(mask, ids, 0))  # padding may hold any id
    return constrain(hidden, model.mesh, ("batch", None, None))


def head(model: Model, hidden: jax.Array) -> jax.Array:
    """Float32 logits from hidden states [batch, time, hidden]."""
    table = model.embed_tokens if model.lm_head is None else model.lm_head
    return constrain(table(model.norm(hidden)), model.mesh, ("batch", None, "vocab"))


def positions_in(model: Model, mask: jax.Array, start: jax.Array | int, time: int) -> Positions:
    blocks = abstract_layers(model.layers, model.config.num_layers)
    specs = [block.attention_spec(index) for index, block in enumerate(blocks)]
    return Positions.of(specs, mask, start, time)


def context_for(model: Model, mask: ArrayLike, prefix: KVCache | Context | None = None) -> Context:
    """For rows of tokens with this mask, which all follow the one row in `prefix`, if given."""
    whole = jnp.asarray(mask)
    batch, time = whole.shape
    if prefix is not None:
        whole = jnp.hstack([jnp.repeat(prefix.mask, batch, axis=0), whole])
    positions = positions_in(model, whole, whole.shape[1] - time, time)
    return Context(model.layers, positions, model.mesh, prefix)


def empty_cache(model: Model, slots: int, mask: jax.Array, *, differentiable: bool) -> KVCache:
    """With room for exactly the tokens of `mask` [batch, time]."""
    dtype = cache_dtype(model.dtype, differentiable=differentiable)
    cache = KVCache.empty(model.config, slots, len(mask), mask.shape[1], dtype)
    return cache.with_mask(mask).sharded(model.mesh)


def first_carry(model: Model, context: Context, table: StepTable, hidden: jax.Array) -> Carry:
    """For a pass that no decoding follows, which needs a KV cache only for `@cache=first`."""
    cache = None
    if table.uses("reuses_kv"):
        cache = empty_cache(model, table.slots, context.mask, differentiable=True)
    return Carry.start(hidden, table, cache)


@jax.jit(static_argnames="collect")
def forward(
    model: Model, inputs: jax.Array, mask: jax.Array, table: StepTable, *, collect: bool
) -> jax.Array:
    """The logits or, with `collect`, every hidden state. `inputs` are ids or embeddings."""
    if inputs.ndim == 2:
        hidden = embed(model, inputs, mask)
    else:
        hidden = jnp.where(mask[..., None], inputs, embed(model, 0, mask))
    context = context_for(model, mask)
    first = first_carry(model, context, table, hidden)
    last, states = run_steps(context, table, first, collect=collect)
    return head(model, last.hidden) if states is None else jnp.concatenate([hidden[None], states])


def prefill(
    model: Model,
    prefix: KVCache | None,
    ids: jax.Array,
    mask: jax.Array,
    table: StepTable,
    kernel: Kernel | None = None,
) -> Output:
    """Read prompts into a KV cache that just holds them.

    `prefix` is such a cache of one row: the tokens that come before `ids` in every prompt.
    """
    context = context_for(model, mask, prefix)._replace(kernel=kernel)
    cache = empty_cache(model, table.slots, context.mask, differentiable=False)
    return _cached_pass(model, context, table, ids, mask, cache)


def decode_step(model: Model, cache: KVCache, ids: jax.Array, table: StepTable) -> Output:
    """Append tokens [batch, time] to the KV cache. The caller makes sure that they fit."""
    mask = jnp.ones(ids.shape, bool)
    cache = cache.with_mask(mask).sharded(model.mesh)
    positions = positions_in(model, cache.mask, cache.filled, ids.shape[1])
    context = Context(model.layers, positions, model.mesh)
    return _cached_pass(model, context, table, ids, mask, cache)


def _cached_pass(
    model: Model,
    context: Context,
    table: StepTable,
    ids: jax.Array,
    mask: jax.Array,
    cache: KVCache,
) -> Output:
    last, _ = run_steps(context, table, Carry.start(embed(model, ids, mask), table, cache))
    assert last.cache is not None
    filled = (context.positions.cache_positions[-1] + 1).astype(jnp.int32)
    logits = head(model, last.hidden[:, -1:])[:, 0]
    return Output(logits, last.cache._replace(filled=filled), last.extra_passes(mask))

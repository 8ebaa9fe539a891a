"""Decoding from Flax: a cache that is a pytree, and the pure function that appends to it.

It has the engine's slots and runs the engine's decoding step, with pages that never move. Each new
token is a row of that step, with its sequence's pages and its own position.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxloop.devices import backend
from jaxloop.devices.sharding import data_size, replicated
from jaxloop.errors import InputError
from jaxloop.model.forward import context_for, embed, logits_of
from jaxloop.model.kv_cache import KVCache, cache_shape
from jaxloop.model.layouts import attention_specs, only_layer
from jaxloop.model.paged_attention import BlockTable, PageReads, pages_at_once
from jaxloop.model.recurrence import Carry, ModelParts, run_step
from jaxloop.model.state_pool import StatePool
from jaxloop.model.step_table import StepTable
from jaxloop.schedule import Schedule
from jaxloop.schedule.steps import count_slots
from jaxloop.utils.sizes import round_up

_PIECE = 32  # the most tokens of a sequence in one step


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cache:
    """What a model has read of some sequences, under one schedule. From `Model.new_cache`."""

    lengths: jax.Array  # int32 [batch]: the tokens of each sequence so far
    pages: list[KVCache]  # by slot
    states: list[StatePool]
    schedule: Schedule = field(metadata={"static": True})
    length: int = field(metadata={"static": True})  # the most tokens of a sequence


@jax.jit(static_argnames=("batch", "length", "schedule"))
def new_cache(model: ModelParts, batch: int, length: int, schedule: Schedule) -> Cache:
    config, mesh, page = model.config, model.mesh, backend.hardware().page_size
    if any(step.on_prompt for step in schedule.steps):
        raise InputError(
            "A cache cannot tell a prompt from its reply, as @on=prompt must. Use jaxloop.generate."
        )
    if config.is_prefix_lm:
        raise InputError(
            "This model's prompts attend both ways, so a cache cannot grow a token at a time. "
            "Use jaxloop.generate."
        )
    if length > (config.long_after or config.context_length):
        limit = "its RoPE changes for all tokens" if config.long_after else "its context ends"
        raise InputError(
            f"A cache for this model holds at most {config.long_after or config.context_length:,} "
            f"tokens a row, where {limit}."
        )
    replicas = data_size(mesh)
    rows = -(-batch // replicas)
    shape = cache_shape(config, replicas, rows * -(-length // page), page)
    slot = KVCache.empty(shape, backend.cache_dtype(model.dtype)).sharded(mesh)
    states = [
        StatePool.empty(config.hybrid, replicas, rows).sharded(mesh)
        for step in schedule.steps
        if step.is_recurrent and config.hybrid
    ]
    lengths = replicated(jnp.zeros(batch, jnp.int32), mesh)
    return Cache(lengths, [slot] * count_slots(schedule.steps), states, schedule, length)


@jax.jit
def extend(
    model: ModelParts, ids: jax.Array, mask: jax.Array, cache: Cache
) -> tuple[jax.Array, Cache]:
    """The logits of `ids` [batch, time], and the cache with their real tokens appended."""
    batch, time = ids.shape
    size = 1 if cache.states else min(time, _PIECE)  # a recurrent state takes one token at a time

    def in_pieces(x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, 0), (0, -time % size)]).reshape(batch, -1, size).swapaxes(0, 1)

    def append(cache: Cache, piece: tuple[jax.Array, jax.Array]) -> tuple[Cache, jax.Array]:
        return _append(model, cache, *piece)

    cache, logits = jax.lax.scan(append, cache, (in_pieces(ids), in_pieces(mask)))
    return logits.swapaxes(0, 1).reshape(batch, -1, logits.shape[-1])[:, :time], cache


def _append(
    model: ModelParts, cache: Cache, ids: jax.Array, mask: jax.Array
) -> tuple[Cache, jax.Array]:
    """One decoding step, with a row for each token of a piece."""
    config, (batch, time) = model.config, ids.shape
    replicas = data_size(model.mesh)
    sequences = -(-batch // replicas)  # of a replica

    def as_rows(x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, replicas * sequences - batch), (0, 0)]).reshape(replicas, -1)

    position_ids = jnp.maximum(cache.lengths[:, None] + jnp.cumsum(mask, axis=1) - 1, 0)
    is_past = position_ids >= cache.length
    is_idle = ~as_rows(mask & ~is_past)
    specs = attention_specs(model.layers, config.num_layers)
    is_plain = all(spec.window is None and spec.softcap is None for spec in specs)
    has_kernel = bool(backend.decoding_kernel(model.dtype, config.head_dim, is_plain=is_plain))
    pages = _block_table(cache.pages[0], sequences, time, has_kernel=has_kernel).without(is_idle)
    context = context_for(model, specs, None, as_rows(position_ids), cache.length)._replace(
        pages=pages, state_entries=jnp.where(is_idle, -1, jnp.arange(sequences * time))
    )

    table = StepTable.of(cache.schedule)
    carry = Carry.start(model, embed(model, as_rows(ids), ~is_idle), table)
    slots: dict[bool, list[Any]] = {False: list(cache.pages), True: list(cache.states)}
    for step in cache.schedule.steps:
        of_kind = slots[step.is_recurrent]
        context = context._replace(layers=only_layer(model.layers, step.layer))
        carry, of_kind[step.slot] = run_step(context, table, step, carry, of_kind[step.slot])

    logits = logits_of(model, carry.final).reshape(-1, time, config.vocab_size)[:batch]
    lengths = replicated(cache.lengths + mask.sum(axis=1, dtype=jnp.int32), model.mesh)
    cache = replace(cache, lengths=lengths, pages=slots[False], states=slots[True])
    return cache, jnp.where(is_past[..., None], jnp.nan, logits)


def _block_table(slot: KVCache, sequences: int, time: int, *, has_kernel: bool) -> BlockTable:
    """The table in which each sequence owns a run of pages, and has `time` rows that read them."""
    pages = np.arange(slot.pages, dtype=np.int32)
    owners, numbers = np.divmod(pages, slot.pages // sequences)
    table = BlockTable(pages.reshape(sequences, -1).repeat(time, axis=0))
    if not has_kernel:
        readers = owners[:, None] * time + np.arange(time, dtype=np.int32)
        reads = PageReads(None, numbers * slot.page, readers)
        if backend.hardware().skips_padding:  # which takes the reads in whole blocks
            spare = 0, round_up(slot.pages, pages_at_once(sequences * time)) - slot.pages
            readers = np.pad(readers, [spare, (0, 0)], constant_values=-1)
            reads = PageReads(np.pad(pages, spare), np.pad(reads.starts, spare), readers)
        table = table._replace(private=reads)
    by_replica: BlockTable = jax.tree.map(lambda x: jnp.stack([x] * len(slot.keys)), table)
    return by_replica

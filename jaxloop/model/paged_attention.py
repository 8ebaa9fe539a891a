"""Attention for decoding, over a KV cache of pages.

Gathering each row's pages would copy the cache at every step. So the queries go to the pages: each
page meets its readers' queries in one batched matmul, and each row sums its pages' results.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxloop.model.attention_kernels import FLOOR, QKV, SoftmaxSums
from jaxloop.model.kv_cache import KV, KVCache
from jaxloop.model.layers import contract, softcapped
from jaxloop.model.positions import Positions
from jaxloop.runtime import backend
from jaxloop.runtime.limits import NOWHERE, PAGE
from jaxloop.runtime.sharding import BY_HEAD, BY_ROW, on_each_device
from jaxloop.schedule.steps import Step

T = TypeVar("T")


class PageReads(NamedTuple):
    """Pages and their readers, for each replica. Those in use come first, if `pages` is given."""

    pages: Any  # int32 [replicas, reads], or None for all the cache's pages in order, in place
    starts: Any  # int32 [replicas, reads]: the position id of the page's first token
    stops: Any  # where its segment ends, or 0 for a read that is not in use
    rows: Any  # int32 [replicas, reads, readers], with -1 for none


class PageTable(NamedTuple):
    """Where the tokens of a decoding step are in one pool. The step's batch is [replicas, rows]."""

    private: PageReads
    shared: PageReads | None
    writes: Any  # int32 [replicas, rows]: the cache positions of the new tokens

    def only_if(self, used: ArrayLike) -> PageTable:
        """This table if `used` is true, and otherwise one that reads and writes nothing."""

        def masked(reads: PageReads) -> PageReads:
            return reads._replace(stops=jnp.where(used, reads.stops, 0))

        writes = jnp.where(used, self.writes, NOWHERE)
        return PageTable(masked(self.private), self.shared and masked(self.shared), writes)


def _pools(tables: Sequence[PageTable], pool: ArrayLike) -> dict[int, PageTable]:
    """Those that a step must visit. `lax.switch` over the pools would copy them."""
    if isinstance(pool, int):
        return {pool: tables[pool]}
    return {at: table.only_if(pool == at) for at, table in enumerate(tables)}


def _chosen(pool: ArrayLike, results: list[T]) -> T:
    first, *others = results
    return jax.tree.map(partial(jax.lax.select_n, pool), *results) if others else first


def stored_in_pages(
    caches: Sequence[KVCache], step: Step, tables: Sequence[PageTable], mesh: Mesh | None
) -> KV:
    """The keys and values that an earlier step made for the new tokens."""

    def take(cache: KVCache, writes: jax.Array) -> KV:
        return cache.take(step.slot, writes[0])

    local = on_each_device(take, mesh, (caches[0].spec, BY_ROW), BY_HEAD)
    pools = _pools(tables, step.pool).items()
    return _chosen(step.pool, [local(caches[at], table.writes) for at, table in pools])


def attend_to_pages(
    qkv: QKV,
    caches: Sequence[KVCache],
    step: Step,
    tables: Sequence[PageTable],
    positions: Positions,
    mesh: Mesh | None,
) -> tuple[jax.Array, list[KVCache]]:
    """Write the new keys and values, and return attention's output with each pool's cache."""
    caches, outputs, spec = list(caches), [], caches[0].spec
    attend = partial(_attend_on_device, step.slot, positions.window, positions.softcap)
    local = on_each_device(attend, mesh, (BY_HEAD, spec, BY_ROW, BY_ROW), (BY_HEAD, spec))
    for at, table in _pools(tables, step.pool).items():
        output, caches[at] = local(qkv, caches[at], table, positions.position_ids)
        outputs.append(output)
    return _chosen(step.pool, outputs), caches


def _attend_on_device(
    slot: ArrayLike,
    window: jax.Array | None,
    softcap: jax.Array | None,
    qkv: QKV,
    cache: KVCache,
    table: PageTable,
    position_ids: jax.Array,
) -> tuple[jax.Array, KVCache]:
    private, shared, writes = jax.tree.map(lambda of_replicas: of_replicas[0], table)
    cache = cache.put(slot, writes, qkv.kv)
    _, _, rows, head_dim = qkv.queries.shape
    queries = qkv.queries.reshape(qkv.keys.shape[1], -1, rows, head_dim).swapaxes(1, 2)

    def add(reads: PageReads, sums: SoftmaxSums) -> SoftmaxSums:
        if reads.pages is None:
            kv = cache.read(slot, 0, cache.capacity)
        else:
            kv = cache.take(slot, reads.pages, PAGE)
        return sums.merged(_sums_over(reads, kv, queries, position_ids[0], window, softcap))

    def add_block(reads: PageReads, size: int, index: jax.Array, sums: SoftmaxSums) -> SoftmaxSums:
        cut = partial(jax.lax.dynamic_slice_in_dim, start_index=index * size, slice_size=size)
        return add(jax.tree.map(cut, reads), sums)

    sums = SoftmaxSums.of_no_keys(queries)
    for reads in filter(None, (private, shared)):
        if backend.skips():
            size = backend.pages_at_once(rows)
            blocks = -(-jnp.count_nonzero(reads.stops) // size)
            sums = jax.lax.fori_loop(0, blocks, partial(add_block, reads, size), sums)
        else:
            sums = add(reads, sums)
    return sums.mean.swapaxes(1, 2).reshape(qkv.queries.shape).astype(queries.dtype), cache


def _sums_over(
    reads: PageReads,
    kv: KV,
    queries: jax.Array,
    position_ids: jax.Array,
    window: jax.Array | None,
    softcap: jax.Array | None,
) -> SoftmaxSums:
    """Each row's softmax over these pages. `queries` is [kv_heads, rows, group, head_dim]."""
    kv_heads, rows, _, head_dim = queries.shape
    keys, values = (x.reshape(kv_heads, -1, PAGE, head_dim) for x in kv)
    key_ids = reads.starts[:, None, None] + jnp.arange(PAGE)
    behind = position_ids[reads.rows][..., None] - key_ids  # [reads, readers, PAGE]
    seen = (key_ids < reads.stops[:, None, None]) & (behind >= 0)
    if window is not None:
        seen &= behind < window
    scores = contract("hnrgd,hnpd->hnrgp", queries[:, reads.rows], keys) * head_dim**-0.5
    scores = jnp.where(seen[:, :, None], softcapped(scores, softcap), FLOOR)

    is_reader = reads.rows == jnp.arange(rows)[:, None, None]  # [rows, reads, readers]
    own = is_reader[..., None]
    peak = jnp.where(own, scores.max(axis=-1)[:, None], FLOOR).max(axis=(2, 3))
    weights = jnp.exp(scores - peak[:, reads.rows, :, None])
    weight = jnp.where(own, weights.sum(axis=-1)[:, None], 0).sum(axis=(2, 3))
    # A row that has overflowed keeps its NaN in `weight`. Here it would spread to every row.
    weights = jnp.where(weights <= 1, weights, 0).astype(values.dtype)
    outputs = contract("hnrgp,hnpd->hnrgd", weights, values, backend.product_dtype(values.dtype))
    output = contract("bnr,hnrgd->hbgd", is_reader.astype(outputs.dtype), outputs)
    return SoftmaxSums(peak[..., None], weight[..., None], output)

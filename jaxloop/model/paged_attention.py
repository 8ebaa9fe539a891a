"""A decoding step's attention to the KV cache.

Gathering each row's pages would copy the cache at every step. So in XLA's form the queries go to
the pages: each page meets its readers' queries in one batched matmul, and each row sums its pages'
results. On a CPU or a TPU, a kernel reads the pages in place instead.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxloop.devices import backend
from jaxloop.devices.sharding import BY_HEAD, BY_ROW, on_each_device
from jaxloop.kernels import cpu
from jaxloop.model.attention_kernels import FLOOR, QKV, SoftmaxSums
from jaxloop.model.kv_cache import KV, KVCache
from jaxloop.model.layers import contract, softcapped
from jaxloop.model.positions import Positions


class PageReads(NamedTuple):
    """Pages and their readers, for each replica. Those in use come first, if `pages` is given."""

    pages: Any  # int32 [replicas, reads], or None for all the pool's pages in order, in place
    starts: Any  # int32 [replicas, reads]: the position id of the page's first token
    rows: Any  # int32 [replicas, reads, readers], with -1 for none


class BlockTable(NamedTuple):
    """The pages of a decoding batch in one pool. That batch is [replicas, rows]."""

    pages: Any  # int32 [replicas, rows, pages]: each row's in order, with -1 for one that it lacks
    private: PageReads | None = None  # for XLA's form: the pages that have one reader
    shared: PageReads | None = None  # for XLA's form: the pages that have several

    def without(self, stopped: jax.Array) -> BlockTable:
        """A table in which the `stopped` rows write nothing. Their output is meaningless."""
        return self._replace(pages=jnp.where(stopped[..., None], -1, self.pages))


def pages_at_once(rows: int) -> int:
    """The pages in each block of a CPU's attention: few enough to stay in a core's cache."""
    return 32 if rows > 8 else 16


def attend_to_pages(
    qkv: QKV, cache: KVCache, table: BlockTable, positions: Positions, mesh: Mesh | None
) -> tuple[jax.Array, KVCache]:
    """Store a decoding step's keys and values, and return attention's output."""
    attend = partial(_attend_on_device, positions.window, positions.softcap)
    local = on_each_device(attend, mesh, (BY_HEAD, BY_ROW, BY_HEAD, BY_ROW), BY_HEAD)
    output, cache = local(cache, table, qkv, positions.position_ids)
    return output, cache.sharded(mesh)


def _attend_on_device(
    window: jax.Array | None,
    softcap: jax.Array | None,
    cache: KVCache,
    table: BlockTable,
    qkv: QKV,
    position_ids: jax.Array,
) -> tuple[jax.Array, KVCache]:
    table, (keys, values), ids = jax.tree.map(lambda x: x[0], (table, qkv.kv, position_ids))
    numbers, offsets = jnp.divmod(ids, cache.page)
    last_pages = table.pages.at[jnp.arange(len(ids)), numbers].get(mode="fill", fill_value=-1)
    cache = _with_token(cache, last_pages, offsets, (keys, values))
    queries = qkv.queries.reshape(len(keys), -1, *keys.shape[1:]).swapaxes(1, 2)

    def add(reads: PageReads, sums: SoftmaxSums) -> SoftmaxSums:
        kv = cache.take(reads.pages, keys.shape[-1])
        return sums.merged(_sums_over(reads, kv, queries, ids, window, softcap))

    def add_block(reads: PageReads, size: int, index: jax.Array, sums: SoftmaxSums) -> SoftmaxSums:
        cut = partial(jax.lax.dynamic_slice_in_dim, start_index=index * size, slice_size=size)
        return add(jax.tree.map(cut, reads), sums)

    if table.private is None and backend.hardware().has_pallas:
        from jaxloop.kernels import tpu  # Pallas is slow to import

        output = tpu.paged_attention(queries, *cache.as_one_list(), table.pages, ids)
    elif table.private is None:
        output = cpu.paged_attention(queries, *cache, table.pages, ids, window, softcap)
    else:
        sums = SoftmaxSums.of_no_keys(queries)
        for reads in filter(None, (table.private, table.shared)):
            if backend.hardware().skips_padding:
                size = pages_at_once(len(ids))
                blocks = -(-jnp.count_nonzero(reads.rows[:, 0] >= 0) // size)
                sums = jax.lax.fori_loop(0, blocks, partial(add_block, reads, size), sums)
            else:
                sums = add(reads, sums)
        output = sums.mean
    return output.swapaxes(1, 2).reshape(qkv.queries.shape).astype(queries.dtype), cache


def _with_token(cache: KVCache, pages: jax.Array, offsets: jax.Array, new: KV) -> KVCache:
    """The cache with each row's new key and value written in.

    A TPU writes a whole page faster than one of its rows. That also clears the rest of the page.
    """
    if not backend.hardware().writes_whole_pages:
        return cache.put(pages, new, offsets)
    # Rows that write to one page, as a request's guesses do, must each write all of their tokens.
    places = jnp.arange(cache.page)
    is_alike = pages[:, None] == pages  # [rows, rows]
    is_source = is_alike[:, None] & (offsets == places[:, None])  # [rows, places, rows]
    is_old = (places < jnp.where(is_alike, offsets, cache.page).min(axis=1)[:, None])[..., None]

    def whole_page(old: jax.Array, tokens: jax.Array) -> jax.Array:
        written = jnp.where(is_source.any(-1)[..., None], tokens[:, is_source.argmax(-1)], 0)
        return jnp.where(is_old, old, written)

    keys, values = map(whole_page, cache.take(pages, new[0].shape[-1]), new)
    return cache.put(pages, (keys, values))


def _sums_over(
    reads: PageReads,
    kv: KV,
    queries: jax.Array,
    position_ids: jax.Array,
    window: jax.Array | None,
    softcap: jax.Array | None,
) -> SoftmaxSums:
    """Each row's softmax over these pages. `queries` is [kv_heads, rows, group, head_dim]."""
    _, rows, _, head_dim = queries.shape
    keys, values = kv
    key_ids = reads.starts[:, None, None] + jnp.arange(keys.shape[2])
    behind = position_ids[reads.rows][..., None] - key_ids  # [reads, readers, page]
    seen = behind >= 0
    if window is not None:
        seen &= behind < window
    scores = contract("hnrgd,hnpd->hnrgp", queries[:, reads.rows], keys) * head_dim**-0.5
    scores = jnp.where(seen[:, :, None], softcapped(scores, softcap), FLOOR)

    is_reader = reads.rows == jnp.arange(rows)[:, None, None]  # [rows, reads, readers]
    of_row = is_reader[..., None]
    peak = jnp.where(of_row, scores.max(axis=-1)[:, None], FLOOR).max(axis=(2, 3))
    weights = jnp.exp(scores - peak[:, reads.rows, :, None])
    weight = jnp.where(of_row, weights.sum(axis=-1)[:, None], 0).sum(axis=(2, 3))
    # A row that has overflowed keeps its NaN in `weight`. Here it would spread to every row.
    weights = jnp.where(weights <= 1, weights, 0).astype(values.dtype)
    dtype = jnp.float32 if backend.hardware().repacks_matmul else values.dtype
    outputs = contract("hnrgp,hnpd->hnrgd", weights, values, dtype)
    output = contract("bnr,hnrgd->hbgd", is_reader.astype(outputs.dtype), outputs)
    return SoftmaxSums(peak[..., None], weight[..., None], output)

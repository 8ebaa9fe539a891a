"""JAX's Pallas kernels for a TPU. They are experimental, so each is behind one function here."""

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import megablox, splash_attention
from jax.experimental.pallas.ops.tpu import paged_attention as pallas_pages

from jaxloop.errors import InputError
from jaxloop.utils.sizes import round_up

LANES = 128  # a TPU's arrays and tiles are multiples of this wide
_PAGES_AT_ONCE = 4
_TABLE_ENTRIES = 2**17  # in one call, which holds them in half of a core's 1 MiB of scalar memory


def paged_attention(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    first_pages: jax.Array,
    tables: jax.Array,
    position_ids: jax.Array,
) -> jax.Array:
    """Decoding's attention, float32 [kv_heads, rows, group, head_dim] as the queries are.

    The kernel adds its mask to the scores, so the rest of each row's last page must be finite.
    It takes the rows in groups whose tables fit its scalar memory.

    Args:
        keys: The whole pool as [pages, page, head_dim], since a slice of it would be copied.
        first_pages: Where each key/value head's pages start in it.
        tables: [rows, pages]: each row's pages in order, with -1 for a row that has stopped.
    """
    page, head_dim = keys.shape[1], queries.shape[-1]
    width = round_up(tables.shape[1], _PAGES_AT_ONCE)
    if width > _TABLE_ENTRIES:
        raise InputError(
            f"A TPU's kernel takes sequences of up to {_TABLE_ENTRIES * page:,} tokens. Give a "
            "smaller --context or token limit, or set JAXLOOP_KERNELS=off."
        )
    numbers = jnp.minimum(jnp.arange(width), position_ids[:, None] // page)
    pages = jnp.take_along_axis(tables, numbers, axis=1)
    lengths = jnp.where(pages[:, 0] < 0, 1, position_ids + 1)
    rows = len(tables)
    groups = -(-rows // (_TABLE_ENTRIES // width))

    def in_groups(x: jax.Array) -> jax.Array:
        """[rows, ...] -> [groups, rows a group, ...]. The last row fills any places left over."""
        widths = [(0, -rows % groups)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, widths, mode="edge").reshape(groups, -1, *x.shape[1:])

    def one_group(group: list[jax.Array]) -> jax.Array:
        group_queries, group_lengths, group_pages = group
        output: jax.Array = pallas_pages.paged_attention(
            group_queries,
            keys[None],
            values[None],
            group_lengths,
            group_pages,
            pages_per_compute_block=_PAGES_AT_ONCE,
        )
        return output

    def one_head(head: tuple[jax.Array, jax.Array]) -> jax.Array:
        head_queries, first_page = head
        by_row = head_queries, lengths, first_page + jnp.maximum(pages, 0)
        output: jax.Array = jax.lax.map(one_group, [in_groups(x) for x in by_row])
        return output.reshape(-1, *head_queries.shape[1:])[:rows]

    scaled = _in_lanes(queries.astype(jnp.float32) * head_dim**-0.5, -1)
    output: jax.Array = jax.lax.map(one_head, (scaled, first_pages))
    return output[..., :head_dim]


def fused_attention(
    queries: jax.Array, keys: jax.Array, values: jax.Array, seen: jax.Array
) -> jax.Array:
    """Splash attention on [batch, heads, time, head_dim], which skips the blocks of hidden keys.

    `seen` is bool [batch, 1, queries, keys]. Every query must see some key.
    """
    *_, time, head_dim = queries.shape
    scaled = (queries.astype(jnp.float32) * head_dim**-0.5).astype(queries.dtype)
    qkv = [_in_lanes(x, -2, -1) for x in (scaled, keys, values)]
    seen = _in_lanes(seen, -2, -1).at[..., time:, 0].set(True)

    def one_row(row: list[jax.Array]) -> jax.Array:
        *row_qkv, row_seen = row
        kernel = splash_attention.make_splash_mha_single_device(row_seen)
        # JAX has made this flag a traced array, and is about to branch on it.
        kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=True)
        output: jax.Array = kernel(*row_qkv)
        return output

    output: jax.Array = jax.lax.map(one_row, [*qkv, seen])
    return output[..., :time, :head_dim]


def grouped_matmul(x: jax.Array, weights: jax.Array, group_sizes: jax.Array) -> jax.Array:
    """Float32 [rows, out]: each run of the rows of `x`, times its own matrix [groups, out, in]."""
    _, outputs, inputs = weights.shape
    tiling = LANES, *(min(4 * LANES, round_up(size, LANES)) for size in (inputs, outputs))
    product: jax.Array = megablox.gmm(
        _in_lanes(x, 0), weights, group_sizes, jnp.float32, tiling, transpose_rhs=True
    )
    return product[: len(x)]


def _in_lanes(x: jax.Array, *axes: int) -> jax.Array:
    """`x` padded with zeros to a multiple of `LANES` along these axes."""
    widths = [(0, 0)] * x.ndim
    for axis in axes:
        widths[axis] = 0, -x.shape[axis] % LANES
    return jnp.pad(x, widths)

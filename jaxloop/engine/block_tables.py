"""The rows' block tables as arrays, with what XLA's form of attention needs beside them."""

from collections import defaultdict

import numpy as np

from jaxloop.engine.limits import EngineLimits
from jaxloop.engine.pages import ABSENT
from jaxloop.engine.scheduler import Decode
from jaxloop.model.paged_attention import BlockTable, PageReads
from jaxloop.utils.sizes import geometric, padded

_READERS = 8  # the rows that attend to a shared page in one matmul
_SPARSE = 4  # a pool with so many times more pages than are read is gathered, and not read whole

# For each replica, its reads: a page, its first token's position id, and the rows that read it.
Reads = list[list[tuple[int, ...]]]
Tables = list[tuple[list[int], int]]  # for each sequence, its block table and its number of rows


def block_tables(work: Decode, limits: EngineLimits, *, has_kernel: bool) -> list[BlockTable]:
    """A block table for each pool that decoding uses."""
    width = geometric(limits.pages_for(limits.longest), limits.pages_for(8192), 4)
    by_pool = []
    for index, pool in enumerate(limits.pools):
        if pool.prompt_only:
            continue
        by_replica = [
            [(row.tables[index], len(work.fed(row))) for row in rows] for rows in work.rows
        ]
        pages = np.stack([_padded_tables(tables, work.size, width) for tables in by_replica])
        if has_kernel:
            by_pool.append(BlockTable(pages))
            continue
        readers = 1 + limits.draft if work.drafts else 1
        reads = (_reads(tables, limits.page, readers) for tables in by_replica)
        private, shared = map(list, zip(*reads, strict=True))
        private_reads = _private(private, work.capacities[index], readers, limits)
        by_pool.append(BlockTable(pages, private_reads, _shared(shared, limits)))
    return by_pool


def _padded_tables(tables: Tables, rows: int, width: int) -> np.ndarray:
    """One replica's block tables as an array [rows, width]."""
    by_row = [table for table, count in tables for _ in range(count)]
    return padded([*by_row, *[()] * (rows - len(by_row))], width, ABSENT)


def _reads(
    tables: Tables, page_size: int, most_private: int
) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]]]:
    """One replica's reads of the pages that have at most `most_private` rows, and of the others."""
    readers: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
    first_row = 0
    for table, count in tables:
        for number, page in enumerate(table):
            if page != ABSENT:
                readers[page, number * page_size] += range(first_row, first_row + count)
        first_row += count
    private, shared = [], []
    for place, rows in readers.items():
        if len(rows) <= most_private:
            private.append((*place, *rows, *[-1] * (most_private - len(rows))))
        else:
            groups = (rows[first : first + _READERS] for first in range(0, len(rows), _READERS))
            shared += [(*place, *group, *[-1] * (_READERS - len(group))) for group in groups]
    return private, shared


def _private(reads: Reads, capacity: int, readers: int, limits: EngineLimits) -> PageReads:
    """The reads of the pages that one request holds, with its guesses, as arrays.

    A gather copies the pages, so an accelerator reads the whole pool in place unless it is sparse.
    """
    if limits.hardware.skips_padding:
        return _as_arrays(reads, geometric(capacity, 64, 2), readers)
    size = capacity
    while not limits.is_brief and size // _SPARSE >= max(8, *map(len, reads)):
        size //= _SPARSE
    if size < capacity:
        return _as_arrays(reads, size, readers)
    in_place, unread = [], (0, 0, *[-1] * readers)
    for of_replica in reads:
        by_page = {read[0]: read for read in of_replica}
        in_place.append([by_page.get(page, unread) for page in range(capacity)])
    return _as_arrays(in_place, capacity, readers)._replace(pages=None)


def _shared(reads: Reads, limits: EngineLimits) -> PageReads | None:
    """The reads of the pages that have several readers, as arrays.

    Where attention skips padding, spare room costs nothing, and saves compiling for more.
    """
    needed = max(map(len, reads))
    if limits.hardware.skips_padding:
        return _as_arrays(reads, geometric(needed, 4096, 4), _READERS)
    return _as_arrays(reads, geometric(needed, 16, 4), _READERS) if needed else None


def _as_arrays(reads: Reads, size: int, readers: int) -> PageReads:
    table = padded(reads, size, (0, 0, *[-1] * readers))
    return PageReads(pages=table[..., 0], starts=table[..., 1], rows=table[..., 2:])

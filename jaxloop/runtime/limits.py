"""What one call may use, and the few sizes that its arrays come in, so that few programs compile.

It has no JAX in it. A *replica* is one index of the mesh's data axis, with a KV cache of its own.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

PAGE = 64  # the tokens in a page of the KV cache
NOWHERE = 2**30  # a cache position past any capacity, so that a write to it is dropped
PAGE_READERS = 8  # the rows that attend to a shared page in one matmul
LOOKAHEAD = 128  # the new tokens that there must be room for, before another request is admitted
_REPAYS_COMPILING = 1500  # the rows times steps that a smaller batch must be able to save


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def bucket(size: int) -> int:
    """`size` rounded up to a multiple of 8, or by at most an eighth if that is more."""
    return round_up(size, max(8, 1 << size.bit_length() >> 4))


def bucket_rows(rows: int) -> int:
    """1, 2, 4, 6, 8, 12, 16, 20 and so on. They are close, as padding costs as a real row does."""
    return rows if rows < 2 else round_up(rows, 2 if rows < 8 else 4)


def geometric(size: int, first: int, ratio: int) -> int:
    """The least of `first`, `first * ratio` and so on that holds `size`."""
    while first < size:
        first *= ratio
    return first


class Sliding(NamedTuple):
    """The slots whose window is shorter than a sequence, so that decoding can drop old pages."""

    slots: tuple[int, ...]
    window: int
    row_pages: int  # the most that one request holds
    share: float  # the pages of their pool, for each page of the other slots' pool


class Pool(NamedTuple):
    """A KV cache of pages for decoding."""

    slots: tuple[int, ...]  # the slot of the prefill's cache that each of its own continues
    pages: int  # the most
    window: int | None = None


@dataclass(frozen=True)
class Limits:
    """From `Footprint.limits`. Every size is that of one replica."""

    replicas: int
    chunk: int  # the tokens that one prefill reads
    longest: int  # the most tokens that a prefill may have to follow
    prefill_slots: int  # of the prefill's KV cache
    rows: int = 0  # the most requests at once
    pages: int = 0  # the most pages of the KV cache for decoding
    slots: int = 0  # of that cache
    # Whether attention skips the empty part of a cache. A CPU's does, so there sizes can be coarse.
    skips: bool = False
    unrolled: bool = False  # whether the decoding program has code for every step
    sliding: Sliding | None = None

    @property
    def pools(self) -> list[Pool]:
        """One for the slots that keep every token, and one for those that keep a window."""
        if self.sliding is None:
            return [Pool(tuple(range(self.slots)), self.pages)]
        slots, window, row_pages, share = self.sliding
        pages = max(row_pages, math.ceil(share * self.pages))
        pages = min(pages, self.pages, self.rows * row_pages)
        others = tuple(slot for slot in range(self.slots) if slot not in slots)
        return [Pool(others, self.pages)] * bool(others) + [Pool(slots, pages, window)]

    @property
    def steps(self) -> int:
        """The most decoding steps between two visits to the host, which a CPU makes cheaply."""
        return 4 if self.skips else 32

    @property
    def reads(self) -> int:
        """The positions of a chunk that the head reads at once."""
        most = min(self.chunk, 64 if self.skips else 256)
        return min(most // 4, geometric(self.rows, 4, 4)) if self.rows else most

    def path_capacity(self, tokens: int) -> int:
        """The room for so many tokens before a chunk."""
        assert tokens <= self.longest  # or its prefill would never end
        first, ratio = (2 * self.chunk, 4) if self.skips else (self.chunk // 4, 2)
        return min(geometric(tokens, first, ratio), round_up(self.longest, first))

    def coarse(self, pages: int) -> int:
        """A power of two, with at least four pages a row, which short and long prompts share."""
        return geometric(max(pages, 4 * self.rows), 16, 2)

    def pool_size(self, needed: int, current: int, most: int) -> int:
        """The pages of a cache that has `current`, and must hold `needed`.

        It is at most half of `most` until it takes all of that, which bounds the cost of the copy.
        """
        if needed <= current:
            return current
        size = self.coarse(needed) if self.skips else bucket(max(needed, 2 * current))
        return size if 2 * size <= most else most

    def batch_rows(self, live: int, current: int, tokens_left: int) -> int:
        """The rows of the next decoding program: the limit, halved as often as `live` allows.

        A batch shrinks only if that can repay compiling it, which unrolled code never does.
        """
        rows = self.rows
        while live <= (half := bucket_rows(rows // 2)):
            rows = half
        repays = (current - rows) * tokens_left >= _REPAYS_COMPILING and not self.unrolled
        return rows if live > current or repays else current

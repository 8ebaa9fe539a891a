"""Which pages of one replica's KV cache hold which segments, and which rows read them."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxloop.generation.prefix_tree import Segment
from jaxloop.runtime.limits import PAGE, PAGE_READERS, pages_for


class PageRead(NamedTuple):
    """A page, and some of the rows that attend to it."""

    page: int
    start: int  # the position id of its first token
    stop: int  # where its segment ends
    rows: Sequence[int]


@dataclass
class _Stored:
    users: int = 0
    pages: list[int] = field(default_factory=list)
    is_filled: bool = False  # with its tokens of the prompt


def pages_of(segment: Segment, length: int) -> int:
    """The pages that it takes once its sequence has `length` tokens."""
    return pages_for(max(0, min(segment.stop, length) - segment.start))


class PagePool:
    """A segment is stored once, for as long as any request uses it."""

    def __init__(self) -> None:
        self.size = 0  # the most pages that have been in use
        self._free: list[int] = []
        self._stored: defaultdict[Segment, _Stored] = defaultdict(_Stored)

    def __contains__(self, segment: Segment) -> bool:
        return segment in self._stored

    @property
    def used(self) -> int:
        return self.size - len(self._free)

    def acquire(self, segments: Sequence[Segment], length: int) -> None:
        for segment in segments:
            self._stored[segment].users += 1
            self.extend(segment, length)

    def release(self, segments: Sequence[Segment]) -> None:
        for segment in segments:
            self._stored[segment].users -= 1
            if not self._stored[segment].users:
                for page in self._stored.pop(segment).pages:
                    heapq.heappush(self._free, page)

    def lacking(self, segment: Segment, length: int) -> int:
        return max(0, pages_of(segment, length) - len(self._stored[segment].pages))

    def extend(self, segment: Segment, length: int) -> None:
        for _ in range(self.lacking(segment, length)):
            page = heapq.heappop(self._free) if self._free else self.size
            self.size = max(self.size, page + 1)
            self._stored[segment].pages.append(page)

    def cache_positions(self, segment: Segment, position_ids: np.ndarray) -> np.ndarray:
        page, offset = np.divmod(position_ids - segment.start, PAGE)
        pages = np.array(self._stored[segment].pages, np.int32)
        return np.asarray(pages[page] * PAGE + offset)

    def fill(self, segments: Sequence[Segment], sources: np.ndarray) -> list[np.ndarray]:
        """The copies, each [2, tokens], that store what is new of a sequence now at `sources`."""
        copies = []
        for segment in segments:
            if not self._stored[segment].is_filled:
                self._stored[segment].is_filled = True
                ids = np.arange(segment.start, min(segment.stop, len(sources)))
                copies.append(np.stack([sources[ids], self.cache_positions(segment, ids)]))
        return copies

    def reads(self, rows: Sequence[Sequence[Segment]]) -> tuple[list[PageRead], list[PageRead]]:
        """For rows with these segments: the reads of pages with one reader, and of shared ones."""
        readers = defaultdict(list)
        for row, segments in enumerate(rows):
            for segment in segments:
                readers[segment].append(row)
        private: list[PageRead] = []
        shared: list[PageRead] = []
        for segment, own in readers.items():
            (private if len(own) == 1 else shared).extend(
                PageRead(page, segment.start + at * PAGE, segment.stop, own[i : i + PAGE_READERS])
                for at, page in enumerate(self._stored[segment].pages)
                for i in range(0, len(own), PAGE_READERS)
            )
        return private, shared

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
    """A segment is stored once, for as long as any request holds it.

    With a `window`, each page is a segment of its own, and a request holds those that it can see.
    """

    def __init__(self, limit: int, window: int | None) -> None:
        self.limit, self._window = limit, window
        self.size = 0  # the most pages that have been in use
        self._free: list[int] = []
        self._stored: defaultdict[Segment, _Stored] = defaultdict(_Stored)
        self._held: dict[int, Sequence[Segment]] = {}  # by request

    def __contains__(self, segment: Segment) -> bool:
        return segment in self._stored

    @property
    def used(self) -> int:
        return self.size - len(self._free)

    def needs(self, segments: Sequence[Segment], position: int, length: int) -> dict[Segment, int]:
        """The pages of each segment, for the tokens from `position` to `length` to attend to."""
        if self._window is None:
            return {each: pages_of(each, length) for each in segments}
        first, pages = position - self._window + 1, {}
        for sequence, start, stop in segments:
            behind = max(0, first - start) // PAGE * PAGE
            for at in range(start + behind, min(stop, length), PAGE) if first < stop else ():
                pages[Segment(sequence, at, min(at + PAGE, stop))] = 1
        return pages

    def lacking(self, needs: dict[Segment, int]) -> int:
        stored = (len(self._stored[each].pages) if each in self else 0 for each in needs)
        return sum(max(0, pages - have) for pages, have in zip(needs.values(), stored, strict=True))

    def hold(self, request: int, needs: dict[Segment, int]) -> None:
        """In place of whatever it held before."""
        for segment in needs:
            self._stored[segment].users += 1
        self.release(request)
        self._held[request] = list(needs)
        for segment, wanted in needs.items():
            for _ in range(wanted - len(self._stored[segment].pages)):
                page = heapq.heappop(self._free) if self._free else self.size
                self.size = max(self.size, page + 1)
                self._stored[segment].pages.append(page)

    def release(self, request: int) -> None:
        for segment in self._held.pop(request, ()):
            self._stored[segment].users -= 1
            if not self._stored[segment].users:
                for page in self._stored.pop(segment).pages:
                    heapq.heappush(self._free, page)

    def writes(self, request: int, position: int, steps: int) -> np.ndarray:
        """The cache positions of so many new tokens."""
        segments = (each for each in self._held[request] if position < each.stop)
        return np.hstack([self._places(each, position, position + steps)[1] for each in segments])

    def fill(self, request: int, sources: np.ndarray) -> list[np.ndarray]:
        """The copies, each [2, tokens], that store what is new of a sequence now at `sources`."""
        copies = []
        for segment in self._held[request]:
            if not self._stored[segment].is_filled:
                self._stored[segment].is_filled = True
                position_ids, targets = self._places(segment, 0, len(sources))
                copies.append(np.stack([sources[position_ids], targets]))
        return copies

    def reads(self, requests: Sequence[int]) -> tuple[list[PageRead], list[PageRead]]:
        """For a row of each request: the reads of pages with one reader, and of shared ones."""
        readers = defaultdict(list)
        for row, request in enumerate(requests):
            for segment in self._held[request]:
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

    def _places(self, segment: Segment, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The position ids and the cache positions of its tokens between these bounds."""
        position_ids = np.arange(max(start, segment.start), min(stop, segment.stop))
        page, offset = np.divmod(position_ids - segment.start, PAGE)
        return position_ids, np.array(self._stored[segment].pages, np.int32)[page] * PAGE + offset

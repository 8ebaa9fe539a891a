"""One replica's pages: who holds each, and what it contains. It has no JAX in it."""

import hashlib
import heapq
from collections import Counter

import numpy as np

from jaxloop.engine.limits import Pool

ABSENT = -1  # in a block table, for a page that its sequence does not hold


def page_keys(tokens: np.ndarray, page: int) -> list[bytes]:
    """For each full page, a hash of all the tokens up to its end.

    That identifies the page's contents, because a `TOKEN` has all else that its keys and values
    depend on.
    """
    digest, keys = hashlib.blake2b(digest_size=16), []
    for row in tokens[: len(tokens) // page * page].reshape(-1, page):
        digest.update(row.tobytes())
        keys.append(digest.digest())
    return keys


class PagePool:
    """Counts each page's holders. A full page that has none stays findable until it is needed."""

    def __init__(self, pool: Pool, page: int) -> None:
        self.limit, self.window, self.prompt_only = pool.pages, pool.window, pool.prompt_only
        self.holders: Counter[int] = Counter()
        self._page = page
        self._used = 0  # how many pages have ever been given out
        self._free: list[int] = []  # a heap
        self._idle: dict[int, None] = {}  # findable and not held; the longest idle first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def spare(self) -> int:
        """How many more pages can be held, counting idle ones and those it may yet grow by."""
        return self.limit - len(self.holders)

    def first_visible(self, position: int) -> int:
        """The number of the first page that a sequence needs, to go on from this position."""
        return 0 if self.window is None else max(0, position - self.window) // self._page

    def find(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def share(self, page: int) -> int:
        """Count one more holder of a page, and return the page."""
        self._idle.pop(page, None)
        self.holders[page] += 1
        return page

    def take(self, capacity: int, key: bytes | None = None) -> int:
        """Hold a page to write: the lowest free one within `capacity`, or else the longest idle.

        Given a `key`, `find` returns the page from now on.
        """
        if self._free:
            page = heapq.heappop(self._free)
        elif self._used < capacity:
            page = self._used
            self._used += 1
        else:
            page = next(iter(self._idle))
            del self._page_of[self._key_of.pop(page)]
        if key is not None:
            self._page_of[key], self._key_of[page] = page, key
        return self.share(page)

    def release(self, table: list[int], stop: int | None = None) -> None:
        """Give up a block table's pages before `stop`, or all of them.

        The last goes first, so that a prefix stays cached for longer than what follows it.
        """
        for number in reversed(range(len(table))[:stop]):
            page = table[number]
            if page == ABSENT:  # so are all before it
                break
            table[number] = ABSENT
            self.holders[page] -= 1
            if self.holders[page]:
                continue
            del self.holders[page]
            if page in self._key_of:
                self._idle[page] = None
            else:
                heapq.heappush(self._free, page)

"""A request in progress, and the replica whose pages it holds. It has no JAX in it."""

from dataclasses import dataclass, field

import numpy as np

from jaxloop.engine.limits import LOOKAHEAD, Limits
from jaxloop.engine.pages import ABSENT, PagePool
from jaxloop.engine.requests import Request, Text


@dataclass(eq=False)
class Sequence:
    """A request in progress: its tokens, the pages that it holds, and its reply so far."""

    id: int
    request: Request | Text
    tokens: np.ndarray  # the `TOKEN`s to be prefilled
    first_read: int  # outputs are wanted from this token on, so the cache cannot stand in for it
    keys: list[bytes] = field(default_factory=list)  # of its full pages, once it is next in line
    tables: list[list[int]] = field(default_factory=list)  # its block table in each pool
    state: list[int] = field(default_factory=list)  # its entry of the pool of states, if it has one
    branch: bytes | None = None  # the key of the last page shared with the request queued before it
    prefilled: int = 0  # how many of `tokens` its pages hold
    reply: list[int] = field(default_factory=list)
    extra_passes: list[int] = field(default_factory=list)  # as in `Completion`
    may_draft: bool = True

    @property
    def asked(self) -> Request:
        """The request, for a sequence that is known to generate a reply."""
        assert isinstance(self.request, Request)
        return self.request

    @property
    def schedule(self) -> int:
        return self.request.schedule if isinstance(self.request, Request) else 0

    @property
    def client(self) -> int | None:
        return self.request.client if isinstance(self.request, Request) else None

    @property
    def position(self) -> int:
        """The position of its last token, which is the next to be fed in."""
        return len(self.asked.prompt) + len(self.reply) - 1

    @property
    def tokens_left(self) -> int:
        """How many tokens of its budget remain. A text to be scored has none."""
        return self.request.budget - len(self.reply) if isinstance(self.request, Request) else 0

    @property
    def will_decode(self) -> bool:
        """Whether it needs more than the one token that its prefill gives. Ask before that."""
        return self.tokens_left > 1


class Replica:
    """One replica's pools, and the sequences that hold pages in them."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.pools = [PagePool(pool, limits.page) for pool in limits.pools]
        self.states = PagePool(limits.states, limits.page) if limits.state_slots else None
        self.reading: Sequence | None = None  # the sequence that the last chunk left unfinished
        self.decoding: list[Sequence] = []  # the oldest first

    def cached_tokens(self, sequence: Sequence, unwritten: set[bytes]) -> int:
        """How many of a sequence's first tokens need no prefill.

        Every pool must have the pages before that point that its window reaches, and any recurrent
        state there must have been kept. Pages whose keys are in `unwritten` count as missing.
        """
        page = self._limits.page
        cached = 0
        last_missing = [-1] * len(self.pools)  # the number of the last page that each pool lacks
        for number, key in enumerate(sequence.keys[: sequence.first_read // page]):
            for index, pool in enumerate(self.pools):
                if key in unwritten or pool.find(key) is None:
                    if pool.window is None:
                        return cached
                    last_missing[index] = number
            if self.states is not None and self.states.find(key) is None:
                continue
            end = (number + 1) * page
            pairs = zip(last_missing, self.pools, strict=True)
            if all(missing < pool.first_visible(end) for missing, pool in pairs):
                cached = end
        return cached

    def pages_to_admit(self, sequence: Sequence, start: int) -> np.ndarray:
        """For each pool, the further pages to prefill a sequence from `start` and begin a reply."""
        limits = self._limits
        needs = []
        for pool in self.pools:
            ahead = 0 if pool.prompt_only else min(LOOKAHEAD, max(0, sequence.tokens_left - 1))
            first = pool.first_visible(start)
            stop = limits.pages_for(len(sequence.tokens) + ahead)
            held = sum(pool.find(key) in pool.holders for key in sequence.keys[first:])
            if pool.window is None:
                needs.append(stop - first - held)
            else:  # it gives up its first pages as it takes its last
                needs.append(min(stop - first, limits.pages_for(pool.window + limits.chunk) + 1))
        return np.array(needs)

    def spare_pages(self) -> np.ndarray:
        """For each pool, the pages up to its limit that no sequence holds."""
        return np.array([pool.spare for pool in self.pools])

    def unclaimed_pages(self) -> np.ndarray:
        """For each pool, the spare pages that the rows will not soon need."""
        claims = (self.pages_to_decode(row, LOOKAHEAD) for row in self.decoding)
        return np.asarray(self.spare_pages() - sum(claims))

    def pages_to_decode(self, row: Sequence, steps: int) -> np.ndarray:
        """For each pool, the further pages that a row holds at once over `steps` more tokens."""
        stop = self._limits.pages_for(row.position + min(steps, row.tokens_left))
        at_once = self._limits.pages_for(self._limits.steps) + 1
        needs = []
        for pool, table in zip(self.pools, row.tables, strict=True):
            need = 0 if pool.prompt_only else max(0, stop - len(table))
            if pool.window is not None:  # it gives up old pages between two visits to the host
                need = min(need, at_once)
            needs.append(need)
        return np.array(needs)

    def hold_prefix(self, sequence: Sequence, start: int) -> None:
        """Give a sequence the cached pages before `start`, and any recurrent state there."""
        sequence.prefilled = start
        sequence.tables = []
        stop = start // self._limits.page
        if self.states is not None and start:
            snapshot = self.states.find(sequence.keys[stop - 1])
            assert snapshot is not None
            sequence.state = [self.states.share(snapshot)]
        for pool in self.pools:
            first = pool.first_visible(start)
            cached = map(pool.find, sequence.keys[first:stop])
            held = [pool.share(page) for page in cached if page is not None]
            sequence.tables.append([ABSENT] * first + held)

    def trim(self, sequence: Sequence, position: int) -> None:
        """Release the pages that a sequence does not need to go on from this position."""
        for pool, table in zip(self.pools, sequence.tables, strict=True):
            is_done = pool.prompt_only and position >= len(sequence.tokens)
            pool.release(table, None if is_done else pool.first_visible(position))

    def release(self, sequence: Sequence) -> None:
        for pool, table in zip(self.pools, sequence.tables, strict=False):
            pool.release(table)
        if self.states is not None:
            self.states.release(sequence.state)
        sequence.tables, sequence.state = [], []

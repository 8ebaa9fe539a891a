"""Requests in progress, the replicas that hold their pages, and their queue. It has no JAX."""

from collections import Counter, deque
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from jaxloop.engine.limits import LOOKAHEAD, EngineLimits
from jaxloop.engine.pages import ABSENT, PagePool, page_keys
from jaxloop.engine.requests import ReplyRequest, Text


@dataclass(eq=False)
class Sequence:
    """A request in progress: its tokens, the pages that it holds, and its reply so far."""

    id: int
    request: ReplyRequest | Text
    tokens: np.ndarray  # the `TOKEN`s to be prefilled
    first_read: int  # outputs are wanted from this token on, so the cache cannot stand in for it
    page: int  # the tokens in a page
    tables: list[list[int]] = field(default_factory=list)  # its block table in each pool
    state: list[int] = field(default_factory=list)  # its entry of the pool of states, if it has one
    branch: bytes | None = None  # the key of the last page shared with the request queued before it
    prefilled: int = 0  # how many of `tokens` its pages hold
    reply: list[int] = field(default_factory=list)
    extra_passes: list[int] = field(default_factory=list)  # as in `Completion`
    may_draft: bool = True

    @cached_property
    def keys(self) -> list[bytes]:
        """The keys of its full pages."""
        return page_keys(self.tokens, self.page)

    @property
    def text_to_score(self) -> Text | None:
        """Its text, or a prompt that asks for scores. One with a reply has had them already."""
        if isinstance(self.request, Text):
            return self.request
        if self.request.scores_prompt and not self.reply:
            return Text(self.tokens, self.request.prompt[1:], first_read=0)
        return None

    @property
    def asked(self) -> ReplyRequest:
        """The request, for a sequence that is known to generate a reply."""
        assert isinstance(self.request, ReplyRequest)
        return self.request

    @property
    def schedule(self) -> int:
        return self.request.schedule if isinstance(self.request, ReplyRequest) else 0

    @property
    def client(self) -> int | None:
        return self.request.client if isinstance(self.request, ReplyRequest) else None

    @property
    def position(self) -> int:
        """The position of its last token, which is the next to be fed in."""
        return len(self.asked.prompt) + len(self.reply) - 1

    @property
    def tokens_left(self) -> int:
        """How many more tokens it may have. A text to be scored has none."""
        if not isinstance(self.request, ReplyRequest):
            return 0
        return self.request.token_limit - len(self.reply)

    @property
    def will_decode(self) -> bool:
        """Whether it needs more than the one token that its prefill gives. Ask before that."""
        return self.tokens_left > 1


class Replica:
    """One replica's pools, and the sequences that hold pages in them.

    `capacities` has the present size of each pool, which all the replicas share.
    """

    def __init__(self, limits: EngineLimits, capacities: list[int]) -> None:
        self._limits, self._capacities = limits, capacities
        self.pools = [PagePool(pool, limits.page) for pool in limits.pools]
        self.states = PagePool(limits.states, limits.page) if limits.state_slots else None
        self.reading: Sequence | None = None  # the sequence that the last chunk left unfinished
        self.decoding: list[Sequence] = []  # the oldest first

    def cached_tokens(self, sequence: Sequence, unwritten: Container[bytes] = ()) -> int:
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

    def has_room(self, sequence: Sequence) -> bool:
        """Whether a waiting sequence could be admitted beside the rows."""
        if not self.decoding:
            return True
        if sequence.will_decode and len(self.decoding) >= self._limits.rows:
            return False
        needs = self.pages_to_admit(sequence, self.cached_tokens(sequence))
        return bool((needs <= self.unclaimed_pages()).all())

    def take_page(self, index: int, key: bytes | None = None) -> int:
        """Take a page from the pool at `index`, which first grows if it is full."""
        pool, needed = self.pools[index], len(self.pools[index].holders) + 1
        capacity = self._limits.pool_size(needed, self._capacities[index], pool.limit)
        self._capacities[index] = capacity
        return pool.take(capacity, key)

    def extend_tables(self, needs: list[np.ndarray]) -> None:
        """Give each row the further pages that `needs` has for it in each pool."""
        for row, pages in zip(self.decoding, needs, strict=True):
            for index, table in enumerate(row.tables):
                table += [self.take_page(index) for _ in range(pages[index])]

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


class Waiting:
    """First come, first served, unless the requests have clients, which then take turns."""

    def __init__(self) -> None:
        self.queue: deque[Sequence] = deque()
        self._paused: dict[int | None, deque[Sequence]] = {}  # by their client
        self.has_clients = False
        self._admitted = 0
        self._latest: dict[int | None, int] = {}  # by client, the number of its last admission

    def add(self, sequence: Sequence, *, first: bool = False) -> None:
        self.has_clients |= sequence.client is not None
        queue = self._paused.get(sequence.client, self.queue)
        queue.insert(0 if first else len(queue), sequence)

    def drop(self, id: int) -> None:
        for queue in (self.queue, *self._paused.values()):
            for sequence in [sequence for sequence in queue if sequence.id == id]:
                queue.remove(sequence)

    def admit(self, sequence: Sequence) -> None:
        self.queue.remove(sequence)
        self._admitted += 1
        self._latest[sequence.client] = self._admitted

    def next_of(self, schedule: int) -> Sequence | None:
        return next((sequence for sequence in self.queue if sequence.schedule == schedule), None)

    def is_paused(self, sequence: Sequence) -> bool:
        return sequence.client in self._paused

    def pause(self, client: int) -> None:
        own = self._paused.setdefault(client, deque())
        own.extend(sequence for sequence in self.queue if sequence.client == client)
        self.queue = deque(sequence for sequence in self.queue if sequence.client != client)

    def resume(self, client: int) -> None:
        self.queue.extend(self._paused.pop(client, ()))

    def take_turns(self, running: Iterable[Sequence]) -> None:
        """Put first the requests whose clients would have fewest running, and waited longest."""
        if self.has_clients:
            counts = Counter(sequence.client for sequence in running)
            turns = {}
            for sequence in self.queue:
                turns[sequence] = counts[sequence.client], self._latest.get(sequence.client, 0)
                counts[sequence.client] += 1
            self.queue = deque(sorted(self.queue, key=turns.__getitem__))
            self._latest = {client: self._latest.get(client, 0) for client in counts}

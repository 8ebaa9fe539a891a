"""Continuous batching: which requests are admitted, prefilled, decoded or preempted next.

It has no JAX in it and reads no clock, so tests can drive it, and every host chooses alike.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from jaxloop.generation import prefix_tree
from jaxloop.generation.pages import PagePool, PageRead, pages_of
from jaxloop.generation.prefix_tree import Chunk, Packer, Segment, common_length, with_reply
from jaxloop.runtime.limits import LOOKAHEAD, PAGE, Limits

SHORTEST_SHARED = PAGE // 2  # fewer tokens would waste more of their own page than they save
_UNTIL_STEPS = 8  # the most decoding steps between two visits to the host, if there is an `until`


class Completion(NamedTuple):
    """One reply, without its stop token."""

    ids: list[int]
    # For each token chosen, the passes after the first that @halt used on the tokens just read:
    # all the prompt's for the first token, and then one token's.
    extra_passes: Sequence[int] = ()


class Stopping(NamedTuple):
    budget: int
    stop_ids: Collection[int] = ()
    until: Callable[[list[int]], bool] | None = None

    def ends(self, reply: list[int]) -> bool:
        """`until` is asked at fixed lengths, so that a reply does not depend on its batch."""
        if reply[-1] in self.stop_ids or len(reply) == self.budget:
            return True
        interval = 4 if len(reply) < 256 else 16  # a call costs more as the reply grows
        return self.until is not None and len(reply) % interval == 1 and self.until(reply.copy())


class Draw(NamedTuple):
    """A token to choose from a prefill's output."""

    cache_position: int
    request: int
    number: int  # of the token in its reply


class Row(NamedTuple):
    """A request in a decoding batch."""

    request: int
    number: int  # of the next token in its reply
    token: int  # the last one chosen
    position_id: int
    writes: np.ndarray  # the cache position of each step's keys and values


class DecodeBatch(NamedTuple):
    """One replica's rows, and the pages that they read."""

    rows: list[Row]
    private: list[PageRead]
    shared: list[PageRead]


class Device(Protocol):
    """What runs the model. Each list has an entry for each replica."""

    def prefill(self, chunk: Chunk, draws: list[list[Draw]]) -> tuple[np.ndarray, np.ndarray]:
        """The tokens drawn [replicas, draws], and the extra passes at each cache position."""

    def insert(self, copies: list[np.ndarray], pages: int) -> None:
        """Copy tokens from the prefill's KV cache into one of `pages` pages: [from and to, n]."""

    def decode(
        self, batches: list[DecodeBatch], rows: int, pages: int, steps: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The tokens chosen and their extra passes, each [replicas, rows, steps or more]."""


@dataclass(eq=False)
class _Request:
    index: int
    prompt: np.ndarray
    segments: tuple[Segment, ...]  # the shared ones, and then its own, as far as it may grow
    reply: list[int] = field(default_factory=list)
    extra_passes: list[int] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.reply)

    @property
    def tokens(self) -> np.ndarray:
        return with_reply(self.prompt, self.reply) if self.reply else self.prompt

    @property
    def claims(self) -> dict[Segment, int]:
        """The pages that each segment will soon need."""
        return {each: pages_of(each, self.length + LOOKAHEAD) for each in self.segments}


@dataclass
class _Replica:
    packer: Packer
    pool: PagePool = field(default_factory=PagePool)
    unread: dict[int, _Request] = field(default_factory=dict)  # admitted, and not yet prefilled
    decoding: list[_Request] = field(default_factory=list)  # the oldest first

    @property
    def size(self) -> int:
        return len(self.unread) + len(self.decoding)

    def claimed_pages(self) -> int:
        requests = (*self.unread.values(), *self.decoding)
        return sum({s: n for each in requests for s, n in each.claims.items()}.values())


class Scheduler:
    """Answers prompts, given with their shared segments in `order`, within `limits`.

    The limits must hold the longest prompt with its whole budget.
    """

    def __init__(
        self,
        prompts: Sequence[np.ndarray],
        order: dict[int, tuple[Segment, ...]],
        stopping: Stopping,
        limits: Limits,
        device: Device,
    ) -> None:
        self._stopping, self._limits, self._device = stopping, limits, device
        self._replicas = [_Replica(Packer(index)) for index in range(limits.replicas)]
        self._waiting = deque(self._request(at, prompts[at], order[at]) for at in order)
        self._rows = self._pages = 0  # the sizes of the decoding program

    def run(self) -> Iterator[dict[int, Completion]]:
        """The replies as they end, by the index of their prompts."""
        while self._waiting or any(each.size for each in self._replicas):
            self._admit()
            ended = self._prefill() if self._prefill_is_due() else self._decode()
            if ended:
                yield {each.index: self._completion(each) for each in ended}

    def _request(self, index: int, prompt: np.ndarray, shared: tuple[Segment, ...]) -> _Request:
        if self._stopping.budget == 1:  # that token comes from the prefill, and needs no page
            return _Request(index, prompt, ())
        end = len(prompt) + self._stopping.budget - 1  # the last token is never fed back
        segments = (*shared, Segment(index, shared[-1].stop if shared else 0, end))
        fits = sum(pages_of(each, end) for each in segments) <= self._limits.pages
        return _Request(index, prompt, segments if fits else (Segment(index, 0, end),))

    def _admit(self) -> None:
        """Take requests in order, each to the replica with room that would read it soonest."""
        replicas, limits = self._replicas, self._limits
        if not self._waiting or all(each.size == limits.rows for each in replicas):
            return
        claimed = [each.claimed_pages() for each in replicas]
        backlog = [each.packer.unread_tokens for each in replicas]
        last = [each.packer.last for each in replicas]
        admitted: list[list[_Request]] = [[] for _ in replicas]
        while self._waiting:
            request, offers = self._waiting[0], []
            tokens, claims = request.tokens, request.claims
            for at, each in enumerate(replicas):
                pages = claimed[at] + sum(n for s, n in claims.items() if s not in each.pool)
                if each.size < limits.rows and (pages <= limits.pages or not each.size):
                    new = len(tokens) - common_length(last[at], tokens)
                    offers.append((backlog[at] + new, new, each.size, at, pages))
            if not offers:
                break
            total, _, _, at, pages = min(offers)
            backlog[at], claimed[at], last[at] = total, pages, tokens
            replicas[at].unread[request.index] = self._waiting.popleft()
            replicas[at].pool.acquire(request.segments, request.length)
            admitted[at].append(request)

        for replica, requests in zip(replicas, admitted, strict=True):
            # Sorted, they share even the prefixes that are too short for a segment.
            for request in sorted(requests, key=lambda each: each.tokens.tobytes()):
                replica.packer.add(request.index, request.tokens, request.length - 1)
        if any(admitted):
            self._pages = limits.pool_size(min(max(claimed), limits.pages), self._pages)

    def _prefill_is_due(self) -> bool:
        """A chunk costs the same however empty it is, so wait for a full one, within reason."""
        unread = sum(len(each.unread) for each in self._replicas)
        decoding = sum(len(each.decoding) for each in self._replicas)
        tokens = sum(each.packer.unread_tokens for each in self._replicas)
        is_full = tokens >= self._limits.chunk * self._limits.replicas
        return unread > 0 and (is_full or not self._waiting or 4 * unread >= decoding)

    def _prefill(self) -> list[_Request]:
        replicas = self._replicas
        chunk, pieces = prefix_tree.next_chunk([each.packer for each in replicas], self._limits)
        read: list[list[tuple[_Request, np.ndarray]]] = [[] for _ in replicas]
        for index, at, cache_positions, _, is_last in pieces:
            if is_last:
                read[at].append((replicas[at].unread.pop(index), cache_positions))
        draws = [[Draw(where[-1], r.index, len(r.reply)) for r, where in own] for own in read]
        tokens, passes = self._device.prefill(chunk, draws)

        ended, copies = [], [[np.empty((2, 0), np.int32)] for _ in replicas]
        for at, replica in enumerate(replicas):
            for (request, where), token in zip(read[at], tokens[at].tolist(), strict=False):
                used = passes[at, where[-1:] if request.reply else where].sum()
                if self._extend(request, [token], [int(used)]):
                    replica.pool.release(request.segments)
                    ended.append(request)
                else:
                    copies[at] += replica.pool.fill(request.segments, where)
                    replica.decoding.append(request)
        if any(len(own) > 1 for own in copies):
            self._device.insert(list(map(np.hstack, copies)), self._pages)
        return ended

    def _decode(self) -> list[_Request]:
        replicas, limits = self._replicas, self._limits
        left = [self._stopping.budget - len(r.reply) for each in replicas for r in each.decoding]
        steps = min(limits.steps, *left, _UNTIL_STEPS if self._stopping.until else limits.steps)
        batches = [self._batch(each, steps) for each in replicas]
        if not (live := max(len(each.rows) for each in batches)):
            return []
        self._rows = limits.batch_rows(live, self._rows, 0 if self._waiting else max(left))
        self._pages = limits.pool_size(max(each.pool.size for each in replicas), self._pages)
        chosen, passes = self._device.decode(batches, self._rows, self._pages, steps)

        ended = []
        for at, replica in enumerate(replicas):
            results = chosen[at, :, :steps].tolist(), passes[at, :, :steps].tolist()
            for request, *new in zip(replica.decoding.copy(), *results, strict=False):
                if self._extend(request, *new):
                    replica.decoding.remove(request)
                    replica.pool.release(request.segments)
                    ended.append(request)
        return ended

    def _batch(self, replica: _Replica, steps: int) -> DecodeBatch:
        """Give its rows pages for so many steps. Without enough, the youngest are preempted.

        Such a request gives up its pages, and is later prefilled with its reply so far.
        """
        pool, rows = replica.pool, []

        def lacking() -> int:
            return sum(pool.lacking(r.segments[-1], r.length - 1 + steps) for r in replica.decoding)

        while pool.used + lacking() > self._limits.pages:
            self._waiting.appendleft(replica.decoding.pop())
            pool.release(self._waiting[0].segments)
        for each in replica.decoding:
            own, position_id = each.segments[-1], each.length - 1
            pool.extend(own, position_id + steps)
            writes = pool.cache_positions(own, position_id + np.arange(steps))
            rows.append(Row(each.index, len(each.reply), each.reply[-1], position_id, writes))
        return DecodeBatch(rows, *pool.reads([each.segments for each in replica.decoding]))

    def _extend(self, request: _Request, tokens: list[int], extra_passes: list[int]) -> bool:
        """Add tokens to a reply until it ends, and say whether it did."""
        for token, passes in zip(tokens, extra_passes, strict=True):
            request.reply.append(token)
            request.extra_passes.append(passes)
            if self._stopping.ends(request.reply):
                return True
        return False

    def _completion(self, request: _Request) -> Completion:
        stopped = request.reply[-1] in self._stopping.stop_ids
        return Completion(request.reply[:-1] if stopped else request.reply, request.extra_passes)

"""Continuous batching: which requests are admitted, prefilled, decoded or preempted next.

It has no JAX in it and reads no clock, so tests can drive it, and every host chooses alike.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jaxloop.generation import prefix_tree
from jaxloop.generation.pages import PagePool, PageRead, pages_of
from jaxloop.generation.prefix_tree import Chunk, Packer, Segment, common_length, marked, with_reply
from jaxloop.generation.requests import CLAIMED, Replica, Request
from jaxloop.runtime.limits import PAGE, Limits

OVERFLOW = -1  # what the device gives in place of a token, if its logits are not all finite
SHORTEST_SHARED = PAGE // 2  # fewer tokens would waste more of their own page than they save
_UNTIL_STEPS = 8  # the most decoding steps between two visits to the host, if there is an `until`


class Completion(NamedTuple):
    """One reply, without its stop token."""

    ids: list[int]
    # For each token chosen, the passes after the first that @halt used on the tokens just read:
    # all the prompt's for the first token, and then one token's.
    extra_passes: Sequence[int] = ()
    overflowed: bool = False  # whether that is what ended it

    def cut(self, tokens: int) -> "Completion":
        """Without what followed a stop string, where an overflow does no harm."""
        return self if tokens == len(self.ids) else Completion(self.ids[:tokens], self.extra_passes)


class Stopping(NamedTuple):
    budget: int
    stop_ids: Collection[int] = ()
    until: Callable[[list[int]], bool] | None = None

    def ends(self, reply: list[int]) -> bool:
        """`until` is asked at fixed lengths, so that a reply does not depend on its batch."""
        if reply[-1] == OVERFLOW or reply[-1] in self.stop_ids or len(reply) == self.budget:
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


class PageUse(NamedTuple):
    """What a decoding batch does with one pool."""

    writes: list[np.ndarray]  # for each row, the cache position of each step's keys and values
    private: list[PageRead]
    shared: list[PageRead]


class DecodeBatch(NamedTuple):
    """One replica's rows, and their pages in each of the limits' pools."""

    rows: list[Row]
    pools: list[PageUse]


class Device(Protocol):
    """What runs the model. Each list has an entry for each replica."""

    def prefill(self, chunk: Chunk, draws: list[list[Draw]]) -> tuple[np.ndarray, np.ndarray]:
        """The tokens drawn [replicas, draws], and the extra passes at each cache position."""

    def insert(self, pool: int, copies: list[np.ndarray], pages: int) -> None:
        """Copy tokens from the prefill's cache into a pool of `pages` pages: [from and to, n]."""

    def decode(
        self, batches: list[DecodeBatch], rows: int, pages: list[int], steps: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The tokens chosen and their extra passes, each [replicas, rows, steps or more]."""


class Scheduler:
    """Answers prompts, given with their shared segments in `order`, within `limits`.

    The limits must hold the longest prompt with its whole budget. Under LongRoPE, the prompts are
    `marked` for `long_after`, and a request is prefilled again as it grows past that length.
    """

    def __init__(
        self,
        prompts: Sequence[np.ndarray],
        order: dict[int, tuple[Segment, ...]],
        stopping: Stopping,
        limits: Limits,
        device: Device,
        long_after: int | None = None,
    ) -> None:
        self._stopping, self._limits, self._device = stopping, limits, device
        self._long_after = long_after
        self._replicas = [
            Replica(Packer(index), [PagePool(each.pages, each.window) for each in limits.pools])
            for index in range(limits.replicas)
        ]
        self._waiting = deque(self._request(at, prompts[at], order[at]) for at in order)
        # The sizes of the decoding program.
        self._rows, self._pages = 0, [0] * len(limits.pools)

    def run(self) -> Iterator[dict[int, Completion]]:
        """The replies as they end, by the index of their prompts."""
        while self._waiting or any(each.size for each in self._replicas):
            self._admit()
            ended = self._prefill() if self._prefill_is_due() else self._decode()
            if ended:
                yield {each.index: self._completion(each) for each in ended}

    def _request(self, index: int, prompt: np.ndarray, shared: tuple[Segment, ...]) -> Request:
        if self._stopping.budget == 1:  # that token comes from the prefill, and needs no page
            return Request(index, prompt, ())
        end = len(prompt) + self._stopping.budget - 1  # the last token is never fed back
        segments = (*shared, Segment(index, shared[-1].stop if shared else 0, end))
        fits = sum(pages_of(each, end) for each in segments) <= self._limits.pages
        return Request(index, prompt, segments if fits else (Segment(index, 0, end),))

    def _admit(self) -> None:
        """Take requests in order, each to the replica with room that would read it soonest."""
        replicas, limits = self._replicas, self._limits
        if not self._waiting or all(each.size == limits.rows for each in replicas):
            return
        claims = [[each.claims(pool) for pool in each.pools] for each in replicas]
        claimed = np.array([[sum(each.values()) for each in own] for own in claims])
        backlog = [each.packer.unread_tokens for each in replicas]
        last, most = [each.packer.last for each in replicas], [each.pages for each in limits.pools]
        admitted: list[list[Request]] = [[] for _ in replicas]
        while self._waiting:
            request, offers = self._waiting[0], []
            tokens = self._tokens(request)
            needs = [request.needs(pool, CLAIMED) for pool in replicas[0].pools]
            for at, each in enumerate(replicas):
                pairs = zip(needs, claims[at], strict=True)
                pages = claimed[at] + [sum(a[s] for s in a.keys() - b.keys()) for a, b in pairs]
                if each.size < limits.rows and ((pages <= most).all() or not each.size):
                    new = len(tokens) - common_length(last[at], tokens)
                    offers.append((backlog[at] + new, new, each.size, at, pages))
            if not offers:
                break
            total, _, _, at, pages = min(offers)
            backlog[at], claimed[at], last[at] = total, pages, tokens
            for own, more in zip(claims[at], needs, strict=True):
                own |= more
            replicas[at].unread[request.index] = self._waiting.popleft()
            replicas[at].hold(request, 1)
            admitted[at].append(request)

        for replica, requests in zip(replicas, admitted, strict=True):
            # Sorted, they share even the prefixes that are too short for a segment.
            for request in sorted(requests, key=lambda each: self._tokens(each).tobytes()):
                replica.packer.add(request.index, self._tokens(request), request.length - 1)
        if any(admitted):
            self._grow(claimed.max(axis=0).tolist())

    def _tokens(self, request: Request) -> np.ndarray:
        return marked(with_reply(request.prompt, request.reply), self._long_after)

    def _grow(self, needed: list[int]) -> None:
        sizes = zip(needed, self._pages, self._limits.pools, strict=True)
        self._pages = [self._limits.pool_size(min(n, p.pages), now, p.pages) for n, now, p in sizes]

    def _prefill_is_due(self) -> bool:
        """A chunk costs the same however empty it is, so wait for a full one, within reason."""
        unread = sum(len(each.unread) for each in self._replicas)
        decoding = sum(len(each.decoding) for each in self._replicas)
        tokens = sum(each.packer.unread_tokens for each in self._replicas)
        is_full = tokens >= self._limits.chunk * self._limits.replicas
        return unread > 0 and (is_full or not self._waiting or 4 * unread >= decoding)

    def _prefill(self) -> list[Request]:
        replicas = self._replicas
        chunk, pieces = prefix_tree.next_chunk([each.packer for each in replicas], self._limits)
        read: list[list[tuple[Request, np.ndarray]]] = [[] for _ in replicas]
        for index, at, cache_positions, _, is_last in pieces:
            if is_last:
                read[at].append((replicas[at].unread.pop(index), cache_positions))
        draws = [[Draw(where[-1], r.index, len(r.reply)) for r, where in own] for own in read]
        tokens, passes = self._device.prefill(chunk, draws)

        ended, copies = [], [[[np.empty((2, 0), np.int32)] for _ in replicas] for _ in self._pages]
        for at, replica in enumerate(replicas):
            for (request, where), token in zip(read[at], tokens[at].tolist(), strict=False):
                used = passes[at, where[-1:] if request.reply else where].sum()
                if self._extend(request, [token], [int(used)]):
                    replica.release(request)
                    ended.append(request)
                elif self._trim_or_preempt(replica, request):
                    for own, pool in zip(copies, replica.pools, strict=True):
                        own[at] += pool.fill(request.index, where)
                    replica.decoding.append(request)
        for index, own in enumerate(copies):
            if any(len(each) > 1 for each in own):
                self._device.insert(index, list(map(np.hstack, own)), self._pages[index])
        return ended

    def _decode(self) -> list[Request]:
        replicas, limits, turn = self._replicas, self._limits, self._long_after or 0
        requests = [request for each in replicas for request in each.decoding]
        left = [self._stopping.budget - len(each.reply) for each in requests]
        steps = min(limits.steps, *left, _UNTIL_STEPS if self._stopping.until else limits.steps)
        steps = min([steps, *(turn + 1 - each.length for each in requests if each.length <= turn)])
        batches = [self._batch(each, steps) for each in replicas]
        if not (live := max(len(each.rows) for each in batches)):
            return []
        self._rows = limits.batch_rows(live, self._rows, 0 if self._waiting else max(left))
        self._grow(np.max([[pool.size for pool in each.pools] for each in replicas], 0).tolist())
        chosen, passes = self._device.decode(batches, self._rows, self._pages, steps)

        ended = []
        for at, replica in enumerate(replicas):
            results = chosen[at, :, :steps].tolist(), passes[at, :, :steps].tolist()
            requests, replica.decoding = replica.decoding, []
            for request, *new in zip(requests, *results, strict=False):
                if self._extend(request, *new):
                    replica.release(request)
                    ended.append(request)
                elif self._trim_or_preempt(replica, request):
                    replica.decoding.append(request)
        return ended

    def _trim_or_preempt(self, replica: Replica, request: Request) -> bool:
        """Free its pages outside a window. False if it is preempted, as its RoPE changes."""
        if request.length - 1 == self._long_after:
            # Under a number of its own, because others may share its segments of the short RoPE.
            request.segments = (Segment(~request.index, 0, request.segments[-1].stop),)
            self._preempt(replica, request)
            return False
        replica.hold(request, 0)
        return True

    def _preempt(self, replica: Replica, request: Request) -> None:
        """It gives up its pages, and is later prefilled with its reply so far."""
        replica.release(request)
        self._waiting.appendleft(request)

    def _batch(self, replica: Replica, steps: int) -> DecodeBatch:
        """Give its rows pages for so many steps. Without enough, the youngest are preempted."""
        while not replica.has_pages_for(steps):
            self._preempt(replica, replica.decoding.pop())
        for each in replica.decoding:
            replica.hold(each, steps)
        rows = [Row(r.index, len(r.reply), r.reply[-1], r.length - 1) for r in replica.decoding]

        def use(pool: PagePool) -> PageUse:
            writes = [pool.writes(row.request, row.position_id, steps) for row in rows]
            return PageUse(writes, *pool.reads([row.request for row in rows]))

        return DecodeBatch(rows, list(map(use, replica.pools)))

    def _extend(self, request: Request, tokens: list[int], extra_passes: list[int]) -> bool:
        """Add tokens to a reply until it ends, and say whether it did."""
        for token, passes in zip(tokens, extra_passes, strict=True):
            request.reply.append(token)
            request.extra_passes.append(passes)
            if self._stopping.ends(request.reply):
                return True
        return False

    def _completion(self, request: Request) -> Completion:
        *ids, last = request.reply
        stopped = last == OVERFLOW or last in self._stopping.stop_ids
        return Completion(ids if stopped else request.reply, request.extra_passes, last == OVERFLOW)

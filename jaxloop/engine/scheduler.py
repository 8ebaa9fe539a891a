"""Continuous batching: which requests are admitted, prefilled, decoded or preempted next.

A request waits in a queue, is prefilled over one or more chunks, and then decodes until it ends.
If it is preempted, it goes back to the front of the queue.

This module has no JAX in it and reads no clock, so tests can drive it, and all hosts choose alike.
"""

from collections import Counter
from collections.abc import Mapping
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from jaxloop.engine.chunks import Prefill, ReplicaChunk
from jaxloop.engine.drafts import Drafter
from jaxloop.engine.limits import EngineLimits
from jaxloop.engine.pages import page_keys
from jaxloop.engine.prefix_tree import TOKEN, as_tokens, common_length
from jaxloop.engine.requests import OVERFLOW, Completion, Output, ReplyRequest, Text
from jaxloop.engine.sequences import Replica, Sequence, Waiting

_UNTIL_STEPS = 8  # the most decoding steps between two visits to the host, if there is an `until`
# A chunk keeps recurrent states at the pages where so many of the waiting requests branch off.
_FORESEEN = 1024
_MOST_PREFILLS = 4  # in a row, while clients' replies wait


class Decode(NamedTuple):
    """The plan for a few steps of decoding, each of which gives every row one token."""

    rows: list[list[Sequence]]  # for each replica, the sequences that decode
    size: int  # the rows of the program, with its padding
    steps: int
    capacities: list[int]  # the number of pages that each pool must have
    drafts: Mapping[int, list[int]] = {}  # by a request's id, the guesses that a single step checks

    @property
    def schedule(self) -> int:
        return next(row.schedule for rows in self.rows for row in rows)

    def fed(self, row: Sequence) -> list[int]:
        """The tokens that a sequence feeds in, each as a row of the program."""
        return [row.reply[-1], *self.drafts.get(row.id, ())]


class Scheduler:
    """Plans work for requests in the order that they were added. Each must fit the limits alone.

    A step has the requests of one schedule. The schedules take turns, and share the pages.
    Under LongRoPE, a request is prefilled again as it grows past `long_after` tokens.
    """

    def __init__(self, limits: EngineLimits, long_after: int | None = None) -> None:
        self._limits = limits
        self._long_after = long_after
        self._ids = count()
        self._drafter = Drafter(limits)
        self._waiting = Waiting()
        self._prefills_in_a_row = 0
        self._decoded_last = 0  # the schedule of the latest decoding
        self._last_added = np.empty(0, TOKEN)  # the tokens of the latest request
        first_pages = max(1, limits.first_pages)
        self._capacities = [limits.pool_size(first_pages, 0, pool.pages) for pool in limits.pools]
        self.replicas = [Replica(limits, self._capacities) for _ in range(limits.replicas)]
        # The sizes that have been compiled, or that other jobs are likely to share.
        self._batch_sizes = {limits.rows} if limits.is_brief else set(limits.batch_sizes)
        # For each size that has not been compiled, the rows times steps that it would have saved.
        self._missed_savings: Counter[int] = Counter()

    @property
    def has_work(self) -> bool:
        if self._waiting.queue:
            return True
        return any(replica.reading or replica.decoding for replica in self.replicas)

    def add(self, request: ReplyRequest | Text) -> int:
        """Queue a request, and return its id."""
        if isinstance(request, Text):
            tokens, first_read = request.tokens, request.first_read
        else:
            tokens = self._tokens(request, [])
            first_read = 0 if request.scores_prompt else len(tokens) - 1
        sequence = Sequence(next(self._ids), request, tokens, first_read, self._limits.page)
        if self._limits.state_slots:
            # A shared prefix can be skipped only if the recurrent state at its end has been kept.
            shared = common_length(self._last_added, tokens[:first_read])
            self._last_added = tokens
            if shared >= self._limits.page:
                sequence.branch = page_keys(tokens[:shared], self._limits.page)[-1]
        self._waiting.add(sequence)
        return sequence.id

    def abort(self, id: int) -> None:
        """Drop a request and free its pages. Nothing happens if it has already ended."""
        self._waiting.drop(id)
        for replica in self.replicas:
            for sequence in (replica.reading, *replica.decoding):
                if sequence is not None and sequence.id == id:
                    self._remove(replica, sequence)

    def pause(self, client: int) -> None:
        """Free the rows of a client's requests, and admit none of them until `resume`."""
        self._waiting.pause(client)
        for replica in self.replicas:
            for row in [row for row in reversed(replica.decoding) if row.client == client]:
                self._preempt(replica, row)

    def resume(self, client: int) -> None:
        self._waiting.resume(client)

    def plan(self) -> Prefill | Decode:
        """Plan the next step. The caller runs it, and passes every new token to `extend`."""
        is_owed = self._share_rows()
        prefills = not self._decoding_is_owed() and (is_owed or self._prefill_is_due())
        self._prefills_in_a_row = self._prefills_in_a_row + 1 if prefills else 0
        return self._plan_prefill() if prefills else self._plan_decode()

    def extend(
        self, replica: int, sequence: Sequence, tokens: list[int], extra_passes: list[int]
    ) -> Output:
        """Add new tokens to a sequence's reply. If one ends the reply, the rest are dropped."""
        request = sequence.asked
        holder = self.replicas[replica]
        old_length = len(sequence.reply)
        for token, passes in zip(tokens, extra_passes, strict=True):
            sequence.reply.append(token)
            sequence.extra_passes.append(passes)
            if request.ends(sequence.reply):
                self._remove(holder, sequence)
                ids = sequence.reply[:-1] if request.stops_at(token) else sequence.reply
                completion = Completion(ids, sequence.extra_passes, overflowed=token == OVERFLOW)
                return Output(sequence.id, ids[old_length:], completion)
        # Past `long_after`, all its keys need LongRoPE's long factors.
        is_paused = self._waiting.is_paused(sequence)  # while its prompt was being read
        if sequence.position == self._long_after or is_paused:
            self._preempt(holder, sequence)
        else:
            holder.trim(sequence, sequence.position)
        return Output(sequence.id, tokens, None)

    def _share_rows(self) -> bool:
        """Order the queue fairly, and return whether a client with no row can now be admitted.

        Until there is room for that one, the client with most rows gives up its newest.
        """
        while True:
            rows = [(replica, row) for replica in self.replicas for row in replica.decoding]
            self._waiting.take_turns(row for _, row in rows)
            first = next(iter(self._waiting.queue), None)
            counts = Counter(row.client for _, row in rows)
            if first is None or first.client is None or first.client in counts:
                return False
            if any(replica.has_room(first) for replica in self.replicas):
                return True
            most = max(counts.values())
            if most == 1:
                return False
            self._preempt(*next(pair for pair in reversed(rows) if counts[pair[1].client] == most))

    def _decoding_is_owed(self) -> bool:
        """Whether clients' replies have waited long for prompts, and can go on beside those."""
        if not self._waiting.has_clients or self._prefills_in_a_row < _MOST_PREFILLS:
            return False
        for replica in self.replicas:
            if (own := replica.reading) and (
                replica.pages_to_admit(own, own.prefilled) > replica.unclaimed_pages()
            ).any():
                return False
        return any(replica.decoding for replica in self.replicas)

    def _prefill_is_due(self) -> bool:
        """Whether the next step should prefill, and not decode.

        A chunk costs the same however empty it is. So decoding goes on until the requests that can
        be admitted fill a chunk, or are a quarter as many as the rows, or are all that wait.
        """
        limits = self._limits
        decoding = sum(len(replica.decoding) for replica in self.replicas)
        if not decoding or any(replica.reading for replica in self.replicas):
            return True
        free_rows = [limits.rows - len(replica.decoding) for replica in self.replicas]
        waiting = self._waiting.queue
        if not waiting or (waiting[0].will_decode and not any(free_rows)):
            return False

        # Pretend to admit the first waiting requests, each to the first replica that has room.
        unclaimed = [replica.unclaimed_pages() for replica in self.replicas]
        tokens = 0
        for sequence in islice(waiting, -(-decoding // 4)):
            rows_needed = 1 if sequence.will_decode else 0
            for index, replica in enumerate(self.replicas):
                start = replica.cached_tokens(sequence)
                needs = replica.pages_to_admit(sequence, start)
                if free_rows[index] >= rows_needed and (needs <= unclaimed[index]).all():
                    free_rows[index] -= rows_needed
                    unclaimed[index] = unclaimed[index] - needs
                    tokens += len(sequence.tokens) - start
                    break
            else:  # no replica has room for this one
                return tokens >= limits.chunk * limits.replicas
        return True

    def _plan_prefill(self) -> Prefill:
        """Fill a chunk, and move the sequences that it finishes on to decoding."""
        replica_chunks = self._fill_chunk()
        foreseen = islice(self._waiting.queue, _FORESEEN)
        branches = {sequence.branch for sequence in foreseen if sequence.branch}
        prefill = ReplicaChunk.joined(replica_chunks, self._limits, self._capacities, branches)

        # Pages are released only now, or one piece could have taken a page that another reads.
        for piece in prefill.pieces:
            replica, sequence = self.replicas[piece.replica], piece.sequence
            replica.reading = None if piece.is_last else sequence
            replica.trim(sequence, sequence.prefilled)
            if piece.is_last and sequence.will_decode:
                replica.decoding.append(sequence)
            elif piece.is_last:
                replica.release(sequence)
        return prefill

    def _fill_chunk(self) -> list[ReplicaChunk]:
        """Each replica's part of the next chunk.

        A sequence that the last chunk left unfinished comes first. Then waiting requests are
        admitted in order, each to the replica with room that would read the fewest of its tokens.
        """
        parts = [ReplicaChunk(*numbered, self._limits) for numbered in enumerate(self.replicas)]
        for part in parts:
            part.add_unfinished()
        reading = [replica.reading for replica in self.replicas if replica.reading]
        schedule = (reading or self._waiting.queue)[0].schedule
        is_its_turn = all(first.schedule == schedule for first in islice(self._waiting.queue, 1))
        while is_its_turn and (sequence := self._waiting.next_of(schedule)):
            offers = [offer for part in parts if (offer := part.offer(sequence))]
            if not offers:
                break
            best = min(offers)
            self._waiting.admit(sequence)
            parts[best.replica].admit(sequence, best)
        return parts

    def _plan_decode(self) -> Decode:
        """Choose how many steps to decode, and give every row the pages for them."""
        rows = [row for replica in self.replicas for row in replica.decoding]
        most_left = max(row.tokens_left for row in rows)
        steps = min(self._limits.steps, most_left)
        if any(row.asked.until for row in rows):
            steps = min(steps, _UNTIL_STEPS)
        if self._long_after is not None:  # a row must stop there, to be prefilled again
            for row in rows:
                if row.position < self._long_after:
                    steps = min(steps, self._long_after - row.position)

        if self._limits.draft:
            batches = self._next_batches()
            size = self._batch_size(max(map(len, batches)), 0, most_left)
            drafts = self._drafter.plan(batches, size, {row.id: self._room(row) for row in rows})
            if drafts.tokens and self._take_pages_for(drafts.tokens):
                return self._decode(batches, drafts.size, 1, drafts.tokens)
            if drafts.are_near:  # so look again soon
                steps = -(-steps // 8)

        for replica in self.replicas:
            self._make_room(replica, steps)
        batches = self._next_batches()
        return self._decode(
            batches, self._batch_size(max(map(len, batches)), steps, most_left), steps, {}
        )

    def _next_batches(self) -> list[list[Sequence]]:
        """Each replica's rows of the schedule whose turn it is."""
        schedules = {row.schedule for replica in self.replicas for row in replica.decoding}
        turn = min(schedules, key=lambda schedule: (schedule <= self._decoded_last, schedule))
        return [
            [row for row in replica.decoding if row.schedule == turn] for replica in self.replicas
        ]

    def _decode(
        self, batches: list[list[Sequence]], size: int, steps: int, drafts: Mapping[int, list[int]]
    ) -> Decode:
        work = Decode(batches, size, steps, list(self._capacities), drafts)
        self._decoded_last = work.schedule
        return work

    def _make_room(self, replica: Replica, steps: int) -> None:
        """Give a replica's rows the pages for `steps` tokens, preempting the newest if need be."""
        needs = [replica.pages_to_decode(row, steps) for row in replica.decoding]
        while needs and (sum(needs) > replica.spare_pages()).any():
            needs.pop()
            self._preempt(replica, replica.decoding[-1])
        replica.extend_tables(needs)

    def _room(self, row: Sequence) -> int:
        """The most tokens that a row may guess in this step."""
        most = min(self._limits.draft if row.may_draft else 0, row.tokens_left - 1)
        if self._long_after is not None and row.position < self._long_after:
            most = min(most, self._long_after - row.position - 1)
        return most

    def _take_pages_for(self, drafts: Mapping[int, list[int]]) -> bool:
        """Give the rows the pages for a step with these guesses, unless that would preempt one."""
        needs = [
            [
                replica.pages_to_decode(row, 1 + len(drafts.get(row.id, ())))
                for row in replica.decoding
            ]
            for replica in self.replicas
        ]
        by_replica = list(zip(self.replicas, needs, strict=True))
        if any((sum(pages) > replica.spare_pages()).any() for replica, pages in by_replica):
            return False
        for replica, pages in by_replica:
            replica.extend_tables(pages)
        return True

    def _batch_size(self, live: int, steps: int, steps_left: int) -> int:
        """The number of rows, with padding, of the program that is to decode `live` rows.

        It is the smallest compiled size that holds them, unless a smaller one can repay its
        compilation. The savings are those missed so far and, if no request waits and a program is
        cheap to compile, all that may follow.
        """
        limits = self._limits
        least = limits.batch_rows(live)
        compiled = [size for size in self._batch_sizes if size >= least]
        if compiled:
            idle_rows = min(compiled) - least
            self._missed_savings[least] += idle_rows * steps
            foresees = limits.hardware.compiles_quickly and not self._waiting.queue
            to_come = idle_rows * steps_left if foresees else 0
            if self._missed_savings[least] + to_come < limits.hardware.rows_to_compile:
                return min(compiled)
        self._batch_sizes.add(least)
        return least

    def _tokens(self, request: ReplyRequest, reply: list[int]) -> np.ndarray:
        """A request's tokens so far. A prompt that is being scored never sees ahead."""
        length = len(request.prompt)
        both_ways = length if self._limits.is_prefix_lm and not request.scores_prompt else 0
        ids = np.append(request.prompt, np.array(reply, np.int32))
        tokens = as_tokens(ids, length, self._long_after, both_ways)
        tokens["schedule"] = request.schedule
        return tokens

    def _preempt(self, replica: Replica, row: Sequence) -> None:
        """Free a row's pages, and queue it first, to be prefilled again with its reply so far."""
        self._remove(replica, row)
        tokens = self._tokens(row.asked, row.reply)
        again = Sequence(row.id, row.request, tokens, len(tokens) - 1, row.page)
        again.reply, again.extra_passes = row.reply, row.extra_passes
        self._waiting.add(again, first=True)

    def _remove(self, replica: Replica, sequence: Sequence) -> None:
        self._drafter.forget(sequence)
        replica.release(sequence)
        replica.decoding = [row for row in replica.decoding if row is not sequence]
        if replica.reading is sequence:
            replica.reading = None

"""The plan of one prefill: its tokens, the cached pages that they see, and the pages they fill.

The scheduler adds sequences to a `ReplicaChunk` for each replica. `ReplicaChunk.joined` then pads
those into the arrays of a `Prefill`.

A page's *number* is its place in a sequence, its *key* is a hash of the tokens up to its end, and
a bare *page* is its index in a pool.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxloop.engine.limits import EngineLimits
from jaxloop.engine.pages import ABSENT
from jaxloop.engine.prefix_tree import Chunk, Packer
from jaxloop.engine.sequences import Replica, Sequence
from jaxloop.engine.states import ChunkStates
from jaxloop.model.segments import Segment
from jaxloop.utils.sizes import padded


class Piece(NamedTuple):
    """The part of one sequence that a chunk has."""

    sequence: Sequence
    replica: int
    start: int  # the position in the sequence of the piece's first token
    indices: np.ndarray  # the index in the chunk of each of its tokens
    # In the first pool: the page before `start`, or `ABSENT`, and then the full pages it keeps.
    pages: list[int]

    @property
    def is_last(self) -> bool:
        """Whether the piece reaches the end of its sequence's tokens."""
        return self.start + len(self.indices) == len(self.sequence.tokens)


class Prefill(NamedTuple):
    """The plan for reading one chunk. Its arrays are int32, and padded to one of a few sizes."""

    chunk: Chunk
    # For each cached page that is attended to: its first token's position id, and the start and
    # end of the range of the chunk's tokens that see it.
    context: np.ndarray  # [replicas, pages, 3]
    read_pages: np.ndarray  # [pools, replicas, pages]: where each pool has those cached pages
    written_pages: np.ndarray  # [pools, replicas, writes]: the pages that the chunk fills
    sources: np.ndarray  # [replicas, writes, page]: the chunk's tokens that fill each of those
    pieces: list[Piece]
    capacities: list[int]  # the number of pages that each pool must have
    segments: list[list[Segment]]  # for each replica, if the schedule has recurrent steps


class Offer(NamedTuple):
    """How one replica would take a request into a chunk. The least offer, field by field, wins."""

    new_tokens: int  # the request's tokens that are neither cached nor in the chunk already
    rows_taken: int
    chunk_filled: int
    replica: int  # this settles any tie, so the fields below are never compared
    start: int  # the chunk would read the request from this position to `stop`
    stop: int
    needs: np.ndarray  # the pages that it would claim in each pool


@dataclass
class _PageRead:
    """A cached page that a range of the chunk's tokens attends to."""

    position_id: int  # of the page's first token
    first_query: int
    end_query: int  # it moves on as further pieces see the same page
    pages: tuple[int, ...]  # in each pool, or `ABSENT`


class _PageWrite(NamedTuple):
    """A page that the chunk fills."""

    sources: list[int]  # the index in the chunk of each of the page's tokens, padded with 0
    pages: tuple[int, ...]  # in each pool, or `ABSENT` where it is not written


class ReplicaChunk:
    """One replica's part of a chunk, as it is filled.

    A piece starts where a page does, so that all its pages are written from this chunk alone.
    """

    def __init__(self, index: int, replica: Replica, limits: EngineLimits) -> None:
        self.index = index  # of the replica
        self.replica = replica
        self.packer = Packer(limits.chunk)
        self.pieces: list[Piece] = []
        self._unwritten: set[bytes] = set()  # the keys of the pages that this chunk fills
        self._limits = limits
        self._unclaimed = replica.unclaimed_pages()
        self._rows_taken = len(replica.decoding)
        self._reads: list[_PageRead] = []
        self._last_reads: dict[tuple[int, ...], _PageRead] = {}  # the last piece's, by their pages
        self._writes: list[_PageWrite] = []
        self._states = None if replica.states is None else ChunkStates(replica.states, limits.page)

    def add_unfinished(self) -> None:
        """Begin with the sequence that the last chunk left unfinished, if there is one."""
        if sequence := self.replica.reading:
            stop = self._stop_for(sequence, sequence.prefilled)
            assert stop is not None  # the chunk is still empty
            self._add(sequence, stop, self.replica.pages_to_admit(sequence, sequence.prefilled))

    def offer(self, sequence: Sequence) -> Offer | None:
        """How it would take a waiting sequence, or None if it has no room for it."""
        limits, replica = self._limits, self.replica
        start = replica.cached_tokens(sequence, self._unwritten)
        needs = replica.pages_to_admit(sequence, start)
        stop = self._stop_for(sequence, start)
        if stop is None or len(self.pieces) == limits.batch:
            return None
        if sequence.will_decode and self._rows_taken >= limits.rows:
            return None
        # An idle replica always has the pages, because the limits hold any one request.
        is_idle = not self.pieces and not replica.decoding
        if not is_idle and (needs > self._unclaimed).any():
            return None
        new = len(sequence.tokens) - start - self.packer.shared(sequence.tokens, start)
        return Offer(new, self._rows_taken, self.packer.filled, self.index, start, stop, needs)

    def admit(self, sequence: Sequence, offer: Offer) -> None:
        self.replica.hold_prefix(sequence, offer.start)
        self._add(sequence, offer.stop, offer.needs)

    def _stop_for(self, sequence: Sequence, start: int) -> int | None:
        """The position up to which this chunk can read a sequence, or None if it has no room."""
        limits, length = self._limits, len(sequence.tokens)
        if self.pieces and not self.pieces[-1].is_last:  # only the last piece may be unfinished
            return None
        if self._states is not None and not self._states.has_room:
            return None

        # Its tokens must fit. Any that it shares with the last piece take no room.
        shared = self.packer.shared(sequence.tokens, start)
        free_tokens = limits.chunk - self.packer.filled
        stop = min(length, start + shared + free_tokens)

        # So must the pages that it writes, apart from those that an earlier piece writes.
        shared_writes = sum(key in self._unwritten for key in sequence.keys[start // limits.page :])
        free_writes = limits.written_pages - len(self._writes)
        stop = min(stop, start + (shared_writes + free_writes) * limits.page)
        if stop < length:  # the next piece must start where a page does
            stop -= stop % limits.page

        # So must the cached pages that it reads, apart from those that the last piece reads.
        seen = (self._cached_pages(sequence, number, start) for number in self._visible(start))
        reads = len(self._reads) + sum(pages not in self._last_reads for pages in seen)
        if reads > limits.context_pages(limits.longest):
            return None
        if stop < length and sequence.tokens["prompt"][stop]:  # its tokens must see its end
            return None
        makes_progress = stop == length or stop > start + shared
        return stop if makes_progress else None

    def _add(self, sequence: Sequence, stop: int, needs: np.ndarray) -> None:
        """Add a sequence's tokens from `prefilled` to `stop`. It must hold its earlier pages."""
        start, page = sequence.prefilled, self._limits.page
        first_query = self.packer.filled
        indices = self.packer.add(sequence.tokens[:stop], start)
        self._read_cached_pages(sequence, start, first_query)

        if stop < len(sequence.tokens) or sequence.will_decode:
            kept_pages = self._limits.pages_for(stop)
        else:  # it ends here, and only its prompt's full pages may be of use to another
            kept_pages = sequence.first_read // page
        for number in range(start // page, kept_pages):
            offset = number * page - start
            self._store(sequence, number, indices[offset : offset + page])

        first_pool = [ABSENT, *sequence.tables[0]][start // page : stop // page + 1]
        self.pieces.append(Piece(sequence, self.index, start, indices, first_pool))
        if self._states is not None:
            self._states.add(sequence, start, indices)
        sequence.prefilled = stop
        self._unclaimed = self._unclaimed - needs
        self._rows_taken += sequence.will_decode

    def _read_cached_pages(self, sequence: Sequence, start: int, first_query: int) -> None:
        """Let the tokens just packed attend to their sequence's pages before `start`."""
        end_query = self.packer.filled
        reads = {}
        for number in self._visible(start):
            pages = self._cached_pages(sequence, number, start)
            read = self._last_reads.get(pages)
            if read is None:
                read = _PageRead(number * self._limits.page, first_query, end_query, pages)
                self._reads.append(read)
            else:  # the last piece reads it too, and their tokens are adjacent
                read.end_query = end_query
            reads[pages] = read
        self._last_reads = reads

    def _visible(self, start: int) -> range:
        """The numbers of the pages before `start` that some pool's window reaches."""
        first = min(pool.first_visible(start) for pool in self.replica.pools)
        return range(first, start // self._limits.page)

    def _cached_pages(self, sequence: Sequence, number: int, start: int) -> tuple[int, ...]:
        """Where each pool has one page of a sequence, or `ABSENT` if it is outside the window."""
        key = sequence.keys[number]
        pages = []
        for pool in self.replica.pools:
            page = pool.find(key) if number >= pool.first_visible(start) else None
            pages.append(ABSENT if page is None else page)
        return tuple(pages)

    def _store(self, sequence: Sequence, number: int, indices: np.ndarray) -> None:
        """Give a sequence its next page in each pool, for the chunk's tokens at `indices`.

        A page that a pool already has is shared, and not written again.
        """
        page, pools = self._limits.page, self.replica.pools
        key = sequence.keys[number] if len(indices) == page else None  # only a full page has one
        written = [ABSENT] * len(pools)
        for pool_index, (pool, table) in enumerate(zip(pools, sequence.tables, strict=True)):
            cached = None if key is None else pool.find(key)
            if cached is not None:
                table.append(pool.share(cached))
            elif key is not None or not pool.prompt_only:  # only decoding reads a partial page
                written[pool_index] = self.replica.take_page(pool_index, key)
                table.append(written[pool_index])
        if max(written) != ABSENT:
            sources = indices.tolist() + [0] * (page - len(indices))
            self._writes.append(_PageWrite(sources, tuple(written)))
            if key is not None:
                self._unwritten.add(key)

    @staticmethod
    def joined(
        rows: list["ReplicaChunk"],
        limits: EngineLimits,
        capacities: list[int],
        branches: Collection[bytes],
    ) -> Prefill:
        """The prefill that all the replicas' parts make together.

        `branches` has the keys of the pages at which waiting requests branch off.
        """
        filled = max(row.packer.filled for row in rows)
        size = min(size for size in (*limits.smaller_chunks, limits.chunk) if size >= filled)
        whole_chunk = Chunk.of([row.packer for row in rows])
        chunk = Chunk(*(array[:, :size] for array in whole_chunk))

        segments = []
        for row, ends in zip(rows, chunk.ends, strict=True):
            if row._states is not None:
                segments.append(row._states.finish(ends, branches))

        context = [
            [(read.position_id, read.first_query, read.end_query) for read in row._reads]
            for row in rows
        ]
        read_pages = [[read.pages for read in row._reads] for row in rows]
        written_pages = [[write.pages for write in row._writes] for row in rows]
        sources = [[write.sources for write in row._writes] for row in rows]
        read_room = limits.context_pages(max(map(len, context)))
        return Prefill(
            chunk=chunk,
            context=padded(context, read_room, (0, 0, 0)),
            read_pages=_by_pool(read_pages, read_room, len(limits.pools)),
            written_pages=_by_pool(written_pages, limits.written_pages, len(limits.pools)),
            sources=padded(sources, limits.written_pages, [0] * limits.page),
            pieces=[piece for row in rows for piece in row.pieces],
            capacities=list(capacities),
            segments=segments,
        )


def _by_pool(pages: list[list[tuple[int, ...]]], size: int, pools: int) -> np.ndarray:
    """An array [pools, replicas, size], from each replica's list of pages in every pool."""
    return np.moveaxis(padded(pages, size, [ABSENT] * pools), -1, 0)

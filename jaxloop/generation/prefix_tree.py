"""The prefix tree of some sequences, and its distinct tokens packed into chunks for the prefill.

The tree is walked depth first, so all that a chunk needs of earlier ones is the *path* from the
root to the last token that was read. The prefill's KV cache holds the chunk, and then that path.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from jaxloop.runtime.limits import NOWHERE, Limits

_LONG = np.int32(2**30)  # a bit that no token id has


class Segment(NamedTuple):
    """An edge of the tree: some consecutive tokens of one sequence, which others may share."""

    sequence: int
    start: int
    stop: int


def with_reply(prompt: np.ndarray, reply: Sequence[int] | np.ndarray) -> np.ndarray:
    """One sequence, with the reply's ids complemented so that they never match a prompt's."""
    return np.append(prompt, ~np.asarray(reply, np.int32))


def marked(tokens: np.ndarray, long_after: int | None) -> np.ndarray:
    """Under LongRoPE a long sequence has other angles, so its ids must not match a short one's."""
    if long_after is None or len(tokens) <= long_after:
        return tokens
    return np.asarray(np.where(tokens < 0, ~(~tokens | _LONG), tokens | _LONG))


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.flatnonzero(first[:length] != second[:length]).min(initial=length))


def new_tokens(sequences: Sequence[np.ndarray]) -> list[int]:
    """How many tokens each sequence adds to the path that the one before it leaves."""
    pairs = pairwise([np.empty(0, np.int32), *sequences])
    return [len(after) - common_length(before, after) for before, after in pairs]


def depth_first(sequences: Sequence[np.ndarray], shortest: int) -> dict[int, tuple[Segment, ...]]:
    """The index of each sequence, with the segments that it shares with others.

    No segment has fewer than `shortest` tokens. Sequences that share one come together, and
    otherwise they keep their order, so that an interrupted run holds its first items.
    """
    ranked = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    common = np.array([common_length(sequences[a], sequences[b]) for a, b in pairwise(ranked)])
    found: dict[int, tuple[Segment, ...]] = {}

    def branches(low: int, high: int, depth: int) -> list[tuple[int, int]]:
        """The runs of `ranked[low:high]` that share a further segment, last in order first."""
        cuts = low + 1 + np.flatnonzero(common[low : high - 1] < depth + shortest)
        runs = pairwise([low, *cuts.tolist(), high])
        return sorted(runs, key=lambda run: -min(ranked[slice(*run)]))

    stack: list[tuple[int, int, tuple[Segment, ...]]] = []
    stack += [(*run, ()) for run in branches(0, len(ranked), 0)] if ranked else []
    while stack:
        low, high, above = stack.pop()
        if high - low == 1:
            found[ranked[low]] = above
        else:
            start, stop = above[-1].stop if above else 0, int(common[low : high - 1].min())
            shared = (*above, Segment(ranked[low], start, stop))
            stack += [(*run, shared) for run in branches(low, high, stop)]
    return found


class Chunk(NamedTuple):
    """The tokens of one prefill, with a row for each replica."""

    ids: np.ndarray  # int32 [replicas, chunk]
    position_ids: np.ndarray
    is_reply: np.ndarray  # bool: the tokens that @on=prompt does not loop
    ends: np.ndarray  # [replicas, chunk + path]: as `TreeMask` has them
    moves: np.ndarray  # [replicas, chunk]: where on the path each token of the last chunk goes
    is_long: np.ndarray  # bool: the tokens that take LongRoPE's long factors


class Piece(NamedTuple):
    """What a chunk gives of one sequence."""

    sequence: int
    replica: int
    cache_positions: np.ndarray  # of all its tokens so far
    first_read: int  # from this token on, their outputs are wanted, and they are in this chunk
    is_last: bool


@dataclass
class _Unread:
    sequence: int
    tokens: np.ndarray
    first_read: int
    new_tokens: int


class Packer:
    """Cuts one replica's sequences into chunks, without the tokens that are on its path."""

    def __init__(self, replica: int) -> None:
        self.unread: deque[_Unread] = deque()
        self._replica = replica
        self._path = np.empty(0, np.int32)
        self._cache_positions = np.empty(0, np.int32)  # of the path's tokens

    @property
    def unread_tokens(self) -> int:
        return sum(each.new_tokens for each in self.unread)

    @property
    def last(self) -> np.ndarray:
        """What the next sequence to be added will follow."""
        return self.unread[-1].tokens if self.unread else self._path

    @property
    def path_needed(self) -> int:
        return common_length(self._path, self.unread[0].tokens) if self.unread else 0

    def add(self, sequence: int, tokens: np.ndarray, first_read: int) -> None:
        new = len(tokens) - common_length(self.last, tokens)
        self.unread.append(_Unread(sequence, tokens, first_read, new))

    def pack(self, size: int, path_capacity: int) -> tuple[Chunk, list[Piece]]:
        """The next `size` tokens, as one row of a chunk."""
        path, where = self._path[:path_capacity], self._cache_positions[:path_capacity]
        kept, moves = size + np.arange(len(path), dtype=np.int32), np.full(size, NOWHERE, np.int32)
        moves[where[where < size]] = kept[where < size]
        tokens, position_ids = np.zeros((2, size), np.int32)
        where, ends, filled, pieces = kept, np.zeros(size + path_capacity, np.int32), 0, []

        while self.unread:
            next_up = self.unread[0]
            start, first_read = common_length(path, next_up.tokens), next_up.first_read
            if first_read < start and where[first_read] >= size:
                start = first_read  # an earlier chunk's outputs are gone, so it is read again
            stop = min(len(next_up.tokens), start + size - filled)
            if start == stop < len(next_up.tokens):
                break
            ends[where[start:]] = filled
            new = np.arange(filled, filled + stop - start, dtype=np.int32)
            tokens[new], position_ids[new] = next_up.tokens[start:stop], range(start, stop)
            path, where = next_up.tokens[:stop], np.append(where[:start], new)
            filled, is_last = filled + len(new), stop == len(next_up.tokens)
            pieces.append(Piece(next_up.sequence, self._replica, where, first_read, is_last))
            if not is_last:
                next_up.first_read = max(first_read, stop)
                next_up.new_tokens = len(next_up.tokens) - stop
                break
            self.unread.popleft()

        ends[where] = filled
        self._path, self._cache_positions = path, where
        ids = np.maximum(tokens, ~tokens)
        return Chunk(ids & ~_LONG, position_ids, tokens < 0, ends, moves, ids >= _LONG), pieces


def pack(packers: Sequence[Packer], size: int, path_capacity: int) -> tuple[Chunk, list[Piece]]:
    rows, pieces = zip(*(each.pack(size, path_capacity) for each in packers), strict=True)
    return Chunk(*map(np.stack, zip(*rows, strict=True))), [p for own in pieces for p in own]


def next_chunk(packers: Sequence[Packer], limits: Limits) -> tuple[Chunk, list[Piece]]:
    """With no more room for the path than this chunk needs."""
    needed = max(each.path_needed for each in packers)
    return pack(packers, limits.chunk, limits.path_capacity(needed))

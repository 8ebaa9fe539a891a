"""The prefix tree of some sequences, and its distinct tokens packed into a chunk, depth first."""

import hashlib
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

# A token, with all else that its keys depend on. Two are shared only if every field is equal.
TOKEN = np.dtype(
    [
        ("id", np.int32),
        ("is_reply", bool),  # so @on=prompt does not loop it
        ("is_long", bool),  # so it takes LongRoPE's long factors
        ("prompt", np.uint64),  # in a prompt that attends both ways, a hash of all of that; or 0
        ("schedule", np.int32),  # which of an engine's it runs under, with their learned weights
    ]
)


def as_tokens(
    ids: ArrayLike, prompt_length: int | None, long_after: int | None, both_ways: int = 0
) -> np.ndarray:
    """A sequence as an array of `TOKEN`, whose first `both_ways` all see each other.

    With no `prompt_length`, none of it is a reply.
    """
    tokens = np.zeros(np.shape(ids), TOKEN)
    tokens["id"] = ids
    if prompt_length is not None:
        tokens["is_reply"][prompt_length:] = True
    tokens["is_long"] = long_after is not None and len(tokens) > long_after
    if both_ways:
        digest = hashlib.sha256(tokens["id"][:both_ways].tobytes()).digest()
        tokens["prompt"][:both_ways] = int.from_bytes(digest[:8]) | 1
    return tokens


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.flatnonzero(first[:length] != second[:length]).min(initial=length))


def new_tokens(sequences: Sequence[np.ndarray]) -> list[int]:
    """How many tokens each sequence adds to the path that the one before it leaves."""
    shared = [0, *(common_length(before, after) for before, after in pairwise(sequences))]
    return [len(tokens) - count for tokens, count in zip(sequences, shared, strict=False)]


def depth_first(sequences: Sequence[np.ndarray], shortest: int) -> list[int]:
    """The sequences' indices, in an order that walks their prefix tree depth first.

    Sequences are brought together only if they share at least `shortest` tokens more than their
    neighbours do. Otherwise they keep their order, so an interrupted run holds its first items.
    """
    ranked = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    common = np.array([common_length(sequences[a], sequences[b]) for a, b in pairwise(ranked)])

    def branches(low: int, high: int, depth: int) -> list[tuple[int, int]]:
        """The runs of `ranked[low:high]` that share further tokens, last in order first."""
        cuts = low + 1 + np.flatnonzero(common[low : high - 1] < depth + shortest)
        runs = pairwise([low, *cuts.tolist(), high])
        return sorted(runs, key=lambda run: -min(ranked[slice(*run)]))

    order = []
    stack = branches(0, len(ranked), 0) if ranked else []
    while stack:
        low, high = stack.pop()
        if high - low == 1:
            order.append(ranked[low])
        else:
            stack += branches(low, high, int(common[low : high - 1].min()))
    return order


class Chunk(NamedTuple):
    """The tokens of one prefill. Each array is [replicas, tokens]."""

    ids: np.ndarray
    position_ids: np.ndarray
    starts: np.ndarray  # the first query that sees each token: itself, unless it is seen both ways
    ends: np.ndarray  # the index after each token's last descendant; 0 for padding
    is_reply: np.ndarray  # the tokens that @on=prompt does not loop
    is_long: np.ndarray  # the tokens that take LongRoPE's long factors

    @classmethod
    def of(cls, packers: Sequence["Packer"]) -> "Chunk":
        tokens = np.stack([packer.tokens for packer in packers])
        return cls(
            ids=tokens["id"].copy(),
            position_ids=np.stack([packer.position_ids for packer in packers]),
            starts=np.stack([packer.starts for packer in packers]),
            ends=np.stack([packer.ends for packer in packers]),
            is_reply=tokens["is_reply"].copy(),
            is_long=tokens["is_long"].copy(),
        )


class Packer:
    """Fills one replica's row of a chunk. A sequence shares what it can with the one before it."""

    def __init__(self, size: int) -> None:
        self.tokens = np.zeros(size, TOKEN)
        self.position_ids = np.zeros(size, np.int32)
        self.starts = np.arange(size, dtype=np.int32)
        self.ends = np.zeros(size, np.int32)
        self.filled = 0
        # The sequence added last, the position that it was added from, and its tokens' indices.
        self._last = np.empty(0, TOKEN)
        self._last_start = 0
        self._last_indices = np.empty(0, np.int32)

    def shared(self, tokens: np.ndarray, start: int) -> int:
        """How many of the tokens from `start` on are in the chunk already."""
        is_sibling = start == self._last_start
        return max(0, common_length(self._last, tokens) - start) if is_sibling else 0

    def add(self, tokens: np.ndarray, start: int = 0) -> np.ndarray:
        """Pack a sequence's tokens from `start` on, and return their indices in the chunk."""
        first_new = start + self.shared(tokens, start)
        new = np.arange(self.filled, self.filled + len(tokens) - first_new, dtype=np.int32)
        indices = np.append(self._last_indices[: first_new - start], new)
        self.filled += len(new)
        self.tokens[new] = tokens[first_new:]
        self.position_ids[new] = np.arange(first_new, len(tokens))
        self.starts[new[tokens["prompt"][first_new:] > 0]] = indices[:1]
        self.ends[indices] = self.filled
        self._last, self._last_start, self._last_indices = tokens, start, indices
        return indices

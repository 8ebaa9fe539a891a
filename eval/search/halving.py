"""Successive halving: many candidates see a few items, and the best of them see more."""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
Rounds = list[tuple[int, int]]  # each one's candidates, and the items that they have seen after it

_FIRST_ITEMS = 4
_SURVIVORS = 8


def rounds(candidates: int, items: int) -> Rounds:
    """Each round keeps a third, on twice the items."""
    plan, seen = [], _FIRST_ITEMS
    while candidates > _SURVIVORS and seen < items:
        plan.append((candidates, seen))
        candidates, seen = max(_SURVIVORS, -(-candidates // 3)), 2 * seen
    return [*plan, (candidates, items)]


def halve(
    candidates: Sequence[T], plan: Rounds, means: Callable[[Sequence[T], int], Sequence[float]]
) -> list[tuple[T, float]]:
    """The last round's candidates with their `means` on its items, the best first."""
    for kept, items in plan:
        scored = zip(candidates[:kept], means(candidates[:kept], items), strict=True)
        ranked = sorted(scored, key=lambda each: -each[1])
        candidates = [each for each, _ in ranked]
    return ranked

"""The limits of a search, and what its measurements cost in layer evaluations on one item."""

from collections.abc import Sequence
from typing import NamedTuple

from eval.search.moves import Kind, Move
from jaxloop.errors import InputError, require_integer
from jaxloop.schedule import Schedule, fork_step

DEFAULT_PASSES = 12_000  # the default budget, in passes of the plain model over one item
FINALISTS_SHARE = 0.2  # of the budget. The loop and the control each get half of the rest
GRADIENT = 3  # times the cost of a forward pass

_LEAST_PASSES = 100  # for each span
_FIRST_ITEMS = 4  # of a successive halving
_SURVIVORS = 8

Rounds = list[tuple[int, int]]  # each round's number of candidates, and of items seen by its end


class Limits(NamedTuple):
    spans: int
    max_extra: int
    budget: int

    @classmethod
    def of(cls, depth: int, spans: int, max_extra: int | None, budget: int | None) -> "Limits":
        """The checked limits, with the defaults for a model of this depth filled in."""
        spans = min(require_integer("spans", spans), depth)
        extra = depth if max_extra is None else require_integer("max_extra", max_extra)
        least = spans * depth * (_LEAST_PASSES + 10 * depth)  # a slope's cost is quadratic
        if budget is None:
            budget = max(least, DEFAULT_PASSES * depth)
        if require_integer("budget", budget) < least:
            raise InputError(
                f"A budget of {budget:,} layer evaluations is too small: {spans} spans in {depth} "
                f"layers need {least:,}. Raise --budget, or lower --spans."
            )
        return cls(spans, extra, int(budget))


def rounds(candidates: int, items: int) -> Rounds:
    """The plan of a successive halving: each round keeps a third, on twice the items."""
    plan = []
    seen = _FIRST_ITEMS
    while candidates > _SURVIVORS and seen < items:
        plan.append((candidates, seen))
        candidates = max(_SURVIVORS, -(-candidates // 3))
        seen *= 2
    return [*plan, (candidates, items)]


def scoring_cost(schedules: Sequence[Schedule]) -> int:
    """The layer evaluations that it takes to score one item under all of these schedules.

    Each runs from its fork, where it leaves the plain model, which runs as far as the last fork.
    """
    plain = Schedule.parse(None, schedules[0]).steps
    forks = [fork_step(plain, schedule.steps) for schedule in schedules]
    return max(forks) + sum(len(schedule.steps) for schedule in schedules) - sum(forks)


def slopes_cost(schedule: Schedule, moves: Sequence[Move]) -> int:
    """The layer evaluations that it takes to measure the slopes of these moves on one item.

    Beside one gradient, each scaled repeat costs one: spans with the same end share the layers of
    the longest.
    """
    repeats = [move for move in moves if move.kind is Kind.SCALED]
    return GRADIENT * len(schedule.steps) + len(repeats)

"""Builds a schedule one move at a time, within an allowance of layer evaluations.

A *fixed* move has no scales to learn, so it can only be tried. A *learned* one is proposed by its
slope. The loop and its free control differ only in the kinds of these that they may use.
"""

import logging
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle, islice, zip_longest
from typing import NamedTuple

import numpy as np

from eval.search.budget import GRADIENT, rounds, scoring_cost, slopes_cost
from eval.search.measurements import Measurements
from eval.search.moves import Kind, Move, Variant
from eval.search.scores import Id
from jaxloop.training.recipe import Recipe
from jaxloop.training.trainer import TrainingOverflow

logger = logging.getLogger(__name__)


class Arm(NamedTuple):
    """One side of a search, and the kinds of move that it may use."""

    name: str
    learned: Kind
    fixed: tuple[Kind, ...]


LOOP = Arm("The loop", Kind.SCALED, (Kind.REPEAT, Kind.DAMPED))
CONTROL = Arm("The control", Kind.RESCALE, (Kind.SKIP,))

_FIXED_SHARE = 0.2  # of an arm's allowance. The rest goes to its rounds, one for each span
# The shares of a round. Training gets the rest.
_SLOPES = 0.35
_PROBES = 0.15
_COMPARISON = 0.1

_FIXED_ITEMS = 32
_PROBE_ITEMS = 8
_MOST_SLOPE_ITEMS = 96
_FEWEST_TO_COMPARE = 4
_RETRIED = 3  # the fixed moves that later rounds try again, if they helped alone
_MOST_PROPOSALS = 24
_MOST_EPOCHS = 20  # of one training


class Greedy:
    """One arm of a search. It sees only the items `ids`."""

    def __init__(self, arm: Arm, measure: Measurements, plain: Variant, ids: Sequence[Id]) -> None:
        self._arm = arm
        self._measure = measure
        self._plain = plain
        self._ids = ids
        self._stream = cycle(ids)

    def finalists(self, spans: int, allowance: float) -> list[Variant]:
        """The schedule after each round, and the best fixed move alone.

        The fixed move may be the better one, because a learned move is ranked on items that it was
        fitted to.
        """
        end = self._measure.spent + allowance
        current = self._plain
        fixed = self._fixed_moves(_FIXED_SHARE * allowance)
        finalists = []
        for done in range(spans):
            share = (end - self._measure.spent) / (spans - done)
            options = self._with_learned_move(current, share)
            # The halving may not have reached the learned move's span.
            learned = [option.moves[-1] for option in options]
            full_strength = [Move(self._arm.fixed[0], move.start, move.stop) for move in learned]
            for move in dict.fromkeys(fixed + full_strength):
                if current.allows(move):
                    options.append(current.plus(move))
            ranked = self._ranked(options, _COMPARISON * share)
            if not ranked:
                break
            current = ranked[0]
            moves = (f"{move.kind} {move.start}:{move.stop}" for move in current.moves)
            logger.info("%s, after round %d: %s", self._arm.name, done + 1, ", ".join(moves))
            finalists.append(current)
            if done == 0:
                only_fixed = [variant for variant in ranked if not variant.schedule.learned]
                finalists += only_fixed[:1]
        return list(dict.fromkeys(finalists))

    def _next_items(self, allowance: float, cost: int) -> list[Id]:
        """As many items as the allowance pays for, starting with those unused the longest."""
        return list(islice(self._stream, min(len(self._ids), int(allowance // cost))))

    def _fixed_moves(self, allowance: float) -> list[Move]:
        """The few fixed moves that help most, by successive halving of as many as can be paid for.

        The moves that add or remove the fewest steps are the first to be included.
        """
        plain = self._plain
        items = min(len(self._ids), _FIXED_ITEMS)
        moves = [move for kind in self._arm.fixed for move in plain.next_moves(kind)]
        moves.sort(key=lambda move: (abs(move.extra_steps), -move.start))
        # The most steps that each move runs after its fork from the plain model.
        costs = [plain.stack.num_layers + move.extra_steps - move.start for move in moves]

        def cost(count: int) -> int:
            """The most that a halving of the first `count` moves can cost."""
            dearest = sorted(costs[:count], reverse=True)
            total = items * plain.stack.num_layers
            seen_before = 0
            for kept, seen in rounds(count, items):
                total += sum(dearest[:kept]) * (seen - seen_before)
                seen_before = seen
            return total

        count = bisect_right(range(1, len(moves) + 1), allowance, key=cost)
        if not count:
            return []
        logger.info("%s: trying %d of %d moves at full strength", self._arm.name, count, len(moves))
        ids = list(islice(self._stream, items))
        tried = {plain.plus(move).schedule: move for move in moves[:count]}
        ranked = self._measure.halved(list(tried), ids, rounds(count, items))
        return [tried[schedule] for schedule, gain in ranked[:_RETRIED] if gain > 0]

    def _with_learned_move(self, current: Variant, share: float) -> list[Variant]:
        """`current` with the most promising move, if one is allowed, and all its scales trained."""
        end = self._measure.spent + (1 - _COMPARISON) * share
        variant = current
        if moves := current.next_moves(self._arm.learned):
            name = self._arm.name
            cost = slopes_cost(current.schedule, moves)
            if ids := self._next_items(min(_SLOPES * share, _MOST_SLOPE_ITEMS * cost), cost):
                logger.info("%s: the slopes of %d spans on %d items", name, len(moves), len(ids))
                slopes = self._measure.slopes(current, moves, ids)
                variant = current.plus(self._most_promising(current, slopes, _PROBES * share))
        if not variant.schedule.learned:
            return []

        size = min(Recipe().items, len(self._ids))
        affordable = (end - self._measure.spent) / (GRADIENT * len(variant.schedule.steps))
        updates = int(min(affordable, _MOST_EPOCHS * len(self._ids)) // size)
        if updates:
            ids = list(islice(self._stream, min(len(self._ids), updates * size)))
            with suppress(TrainingOverflow):  # it then competes as it was proposed
                variant = self._measure.trained(variant, ids, Recipe(updates, size, 1.0))
        return [variant]

    def _most_promising(
        self, current: Variant, slopes: dict[Move, float], allowance: float
    ) -> Move:
        """The proposed move with the largest predicted gain, at the size that gives that gain.

        A steep slope may soon turn over, so each proposal takes one step of Newton's method. Its
        curvature comes from two probes: the scores at a small size on either side of 0.
        """
        proposals = _proposals(slopes)
        steps = len(current.schedule.steps)
        dearest = 2 * (steps + max(move.extra_steps for move in proposals))
        count = min(len(proposals), max(1, int(allowance / (_PROBE_ITEMS * dearest))))
        proposals = proposals[:count]
        ids = self._next_items(allowance, steps + count * dearest)
        if not ids:
            return proposals[0].of_size(0, 0.01)
        score = float(self._measure.scores([current.schedule], ids).mean())
        # By its slope alone, a probe would remove a fifth of the loss.
        sizes = [
            min(max(-0.2 * score / (abs(slopes[move]) or 1), 0.01), 0.25) for move in proposals
        ]
        probes = []
        for move, size in zip(proposals, sizes, strict=True):
            probes += [current.plus(move.of_size(size)), current.plus(move.of_size(-size))]
        gains = self._measure.gains(current.schedule, [probe.schedule for probe in probes], ids)

        def newton(index: int) -> tuple[float, Move]:
            """A proposal's predicted gain, and its move at the size that Newton's step gives."""
            move, probed = proposals[index], sizes[index]
            slope = slopes[move]
            both_sides = sum(gains[2 * index : 2 * index + 2])
            curvature = max(-both_sides / probed**2, 1e-9)
            least = -min(4 * probed, 0.5) if move.kind is Kind.RESCALE else 0
            size = min(max(slope / curvature, least), 4 * probed)
            gain = slope * size - curvature * size**2 / 2
            return gain, move.of_size(size, max(abs(size), probed) / 5)

        _, best = max(map(newton, range(count)), key=lambda pair: pair[0])
        return best

    def _ranked(self, options: list[Variant], allowance: float) -> list[Variant]:
        """The options, with the best first.

        The first keeps its place unless another beats it by two standard errors, because there are
        few items.
        """
        if len(options) < 2:
            return options
        schedules = [option.schedule for option in options]
        cost = scoring_cost(schedules) + 2 * self._plain.stack.num_layers
        ids = self._next_items(allowance, cost)
        if len(ids) < _FEWEST_TO_COMPARE:
            return options
        scores = self._measure.scores([self._plain.schedule, *schedules], ids)[1:]
        leads = scores - scores[0]
        lower_bounds = leads.mean(axis=1) - 2 * leads.std(axis=1) / np.sqrt(len(ids))
        return [options[index] for index in np.argsort(-lower_bounds, kind="stable")]


def _proposals(slopes: dict[Move, float]) -> list[Move]:
    """The steepest moves, taken in turns from spans of 1 layer, 2, 3 to 4, 5 to 8 and so on.

    A slope is a sum over a span's layers, so long spans would otherwise crowd out the rest.
    """

    def steepness(move: Move) -> float:
        return abs(slopes[move]) if move.kind is Kind.RESCALE else slopes[move]

    by_length = defaultdict(list)
    for move in sorted(slopes, key=lambda move: -steepness(move)):
        by_length[(len(move.layers) - 1).bit_length()].append(move)
    turns = zip_longest(*(by_length[length] for length in sorted(by_length)))
    moves = [move for turn in turns for move in turn if move]
    rising = [move for move in moves if steepness(move) > 0]
    return rising[:_MOST_PROPOSALS] or [max(moves, key=steepness)]

"""What a search measures on its search items, and what that has cost.

Every result is kept in the run folder. So a search that starts again makes the same requests, gets
the same answers without the work, and counts the same cost.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from eval.search.budget import GRADIENT, Rounds, scoring_cost, slopes_cost
from eval.search.moves import Kind, Move, Variant
from eval.search.scorer import Scorer
from eval.search.scores import Id
from eval.search.training import trained_scales
from eval.store.entries import Finalist, Slopes
from jaxloop.errors import InputError
from jaxloop.schedule import Schedule
from jaxloop.training.batches import training_batches
from jaxloop.training.gradients import gradient_of_scales
from jaxloop.training.recipe import Recipe
from jaxloop.training.span_slopes import repeat_slopes
from jaxloop.utils.terminal import progress_bar

logger = logging.getLogger(__name__)

_OVERFLOW = -1e12  # in place of minus infinity, so that differences of scores stay defined


class Measurements:
    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self._run = scorer.run
        self._scored: defaultdict[Schedule, set[Id]] = defaultdict(set)
        self.spent = 0  # layer evaluations, summed over the items

    def scores(self, schedules: Sequence[Schedule], ids: Sequence[Id]) -> np.ndarray:
        """The score of each of these items under each schedule, as [schedules, items]."""
        by_new_ids = defaultdict(list)  # only a score that is asked for the first time costs
        for schedule in dict.fromkeys(schedules):
            scored = self._scored[schedule]
            by_new_ids[tuple(id for id in ids if id not in scored)].append(schedule)
            scored.update(ids)
        self.spent += sum(len(new) * scoring_cost(group) for new, group in by_new_ids.items())
        self._scorer.fill(schedules, ids)
        stored = [self._scorer.table.scores[str(schedule)] for schedule in schedules]
        return np.maximum([[by_id[id] for id in ids] for by_id in stored], _OVERFLOW)

    def gains(
        self, base: Schedule, schedules: Sequence[Schedule], ids: Sequence[Id]
    ) -> list[float]:
        before, *after = self.scores([base, *schedules], ids).mean(axis=1).tolist()
        return [score - before for score in after]

    def halved(
        self, candidates: Sequence[Schedule], ids: Sequence[Id], plan: Rounds
    ) -> list[tuple[Schedule, float]]:
        """Successive halving: many candidates see a few items, and the best of them see more.

        It gives the last round's candidates with their gains over the plain model, the best first.
        """
        plain = self._scorer.trial.plain
        bounds = pairwise([0, *(seen for _, seen in plan)])
        new_ids = [ids[start:stop] for start, stop in bounds]  # of each round
        total = sum((kept + 1) * len(new) for (kept, _), new in zip(plan, new_ids, strict=True))
        with progress_bar("Scores", total) as advance:
            for (kept, seen), new in zip(plan, new_ids, strict=True):
                alive = candidates[:kept]
                logger.info("Scoring %d candidates on %d of %d items", kept, seen, len(ids))
                self._scorer.fill([plain, *alive], new, advance)
                gains = self.gains(plain, alive, ids[:seen])
                ranked = sorted(zip(alive, gains, strict=True), key=lambda pair: -pair[1])
                candidates = [candidate for candidate, _ in ranked]
        return ranked

    def slopes(
        self, variant: Variant, moves: Sequence[Move], ids: Sequence[Id]
    ) -> dict[Move, float]:
        """The mean score's slope in each of these moves, which are of one kind."""
        schedule = variant.schedule
        kind = moves[0].kind
        self.spent += len(ids) * slopes_cost(schedule, moves)

        def computed() -> Iterator[Slopes]:
            measure = self._of_repeats if kind is Kind.SCALED else self._of_rescalings
            slopes = measure(schedule, moves, ids)
            if not np.isfinite(slopes).all():
                self._scorer.fill([self._scorer.trial.plain], ids)  # which says if that overflows
                raise InputError(f"The gradient of {schedule} overflowed. Try --dtype float32.")
            by_span = [
                (move.start, move.stop, float(slope))
                for move, slope in zip(moves, slopes, strict=True)
            ]
            yield Slopes(str(schedule), kind, len(ids), by_span)

        entry = self._run.entry(Slopes, (str(schedule), kind), computed)
        return {Move(kind, start, stop): slope for start, stop, slope in entry.slopes}

    def trained(self, variant: Variant, ids: Sequence[Id], recipe: Recipe) -> Variant:
        """The variant with trained scales. Each move's learning rate multiplies the recipe's."""
        start = variant.schedule
        self.spent += GRADIENT * len(start.steps) * recipe.updates * min(recipe.items, len(ids))
        learned = trained_scales(self._scorer, start, ids, recipe, variant.learning_rates)
        return variant.with_scales_of(learned)

    def finalist(self, variant: Variant, ids: Sequence[Id]) -> Finalist:
        """The variant's entry as a finalist, with the number of these items that it gets right.

        It answers them as it would the held-out items, but no record is kept.
        """
        schedule = variant.schedule
        name = str(schedule)
        self.spent += len(ids) * len(schedule.steps)

        def computed() -> Iterator[Finalist]:
            groups = self._scorer.answered(schedule, ids)
            right = sum(record.correct for _, *records in groups for record in records)
            in_order = sorted(variant.moves, key=lambda move: move.start)
            moves = [(str(move.kind), move.start, move.stop) for move in in_order]
            scales = [step.scales for step in schedule.steps]
            yield Finalist(name, moves, list(schedule.path), scales, len(ids), right)

        return self._run.entry(Finalist, (name,), computed)

    def _of_repeats(
        self, schedule: Schedule, moves: Sequence[Move], ids: Sequence[Id]
    ) -> list[float]:
        runner = self._run.runner
        spans = [(move.start, move.stop) for move in moves]
        items = self._scorer.choices(ids)
        slopes = repeat_slopes(runner.model, schedule, spans, items, runner.batch_size)
        return [slopes[span] for span in spans]

    def _of_rescalings(
        self, schedule: Schedule, moves: Sequence[Move], ids: Sequence[Id]
    ) -> list[float]:
        runner = self._run.runner
        items = self._scorer.choices(ids)
        size = Recipe().items  # so that the batches have a training's shape
        groups = [items[start : start + size] for start in range(0, len(items), size)]
        by_group = training_batches(runner.model, schedule, groups, runner.batch_size)
        batches = [batch for group in by_group for batch in group]
        gradient = gradient_of_scales(runner.model, schedule, batches)
        by_layer = dict(zip(schedule.path, -gradient.sum(axis=1) / len(ids), strict=True))
        return [sum(by_layer[layer] for layer in move.layers) for move in moves]

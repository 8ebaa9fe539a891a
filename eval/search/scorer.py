"""Scores and answers a trial's items, and keeps the results in its run folder."""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from scipy.special import logsumexp

from eval.execution.run import OpenRun, Out, Runner
from eval.methods import BASELINE, Method
from eval.models import Placing
from eval.naming import Naming
from eval.report import Report
from eval.runner import finish
from eval.search.scores import Id, ScoreTable
from eval.search.trial import Trial
from eval.store.entries import TEMPERED, Key, Record, Scores, Spacing, Training
from eval.store.folder import SCHEDULE_FILES
from jaxloop.devices import hosts
from jaxloop.generation import as_texts, checked_pairs, refuse_if_plain, score_each
from jaxloop.schedule import FittedOn, Schedule
from jaxloop.training.batches import Choices

logger = logging.getLogger(__name__)

TEMPERATURES = 2 ** (np.arange(-24, 49) / 8)  # from 1/8 to 64
_SCORES_A_WRITE = 32
_SPACING_ITEMS = 8
_TEMPERATURE_ITEMS = 1000

ItemScores = tuple[Schedule, dict[int, np.ndarray]]  # by item, its score at each temperature


@contextmanager
def opened(
    trial: Trial, kind: str, out: Out, batch_size: int | None, placing: Placing, **settings: Any
) -> Iterator[Scorer]:
    """Open the run folder of a search, a sweep or a tuning, and yield its scorer.

    No setting may change on resuming, or the held-out items would be looked at twice.
    """
    experiment = trial.experiment
    runner = Runner(experiment, batch_size, placing, trains=True)
    with runner.opened(experiment, out, kind, **settings | trial.settings) as run:
        run.begin(experiment.cells)
        yield Scorer(trial, run, ScoreTable(run.read(Scores))).spaced()


@dataclass(frozen=True)
class Scorer:
    """Computes the scores that a run folder lacks."""

    trial: Trial
    run: OpenRun
    table: ScoreTable
    adds_spaces: bool = False

    def spaced(self) -> Scorer:
        """A scorer that puts a space before each answer, if the plain model would write one.

        Plain text does not say: a space follows "2 + 2 =", and none follows "f(". A folder that
        already has results keeps their spelling.
        """
        trial = self.trial
        ids = [id for id in trial.search if id in trial.spaced][:_SPACING_ITEMS]
        if not ids:
            return self
        spaced_trial = replace(trial, texts={**trial.texts, **trial.spaced})
        with_spaces = replace(self, trial=spaced_trial, adds_spaces=True)

        def total(scorer: Scorer) -> float:
            results = scorer._score([trial.plain], ids)
            return float(sum(np.sum([*by_item.values()]) for _, by_item in results))

        def decided() -> list[Spacing]:
            is_new = not (self.table.scores or self.run.read(Training))
            return [Spacing(is_new and bool(total(with_spaces) > total(self)))]

        if not self.run.entry(Spacing, (), decided).added:
            return self
        logger.info("Answers are scored after a space, as the plain model writes them")
        return with_spaces

    def fill(
        self,
        schedules: Sequence[Schedule],
        ids: Sequence[Id],
        advance: Callable[[int], None] = lambda _: None,
    ) -> None:
        """Score these items under these schedules."""

        def computed(lacking: list[tuple[Schedule, Id]]) -> Iterator[list[Scores]]:
            ids_of = defaultdict(list)
            for schedule, id in lacking:
                ids_of[schedule].append(id)
            by_lacking_ids = defaultdict(list)
            for schedule, lacking_ids in ids_of.items():
                by_lacking_ids[tuple(lacking_ids)].append(schedule)
            for wanted, group in by_lacking_ids.items():
                results = self._score(group, wanted)
                while chunk := list(islice(results, _SCORES_A_WRITE)):
                    yield self._entries(chunk, wanted)

        named = {str(schedule): schedule for schedule in schedules}
        wanted: dict[Key, tuple[Schedule, Id]] = {
            (name, id): (schedule, id) for name, schedule in named.items() for id in ids
        }
        self.run.compute_missing(Scores, wanted, computed, advance)

    def answered(self, schedule: Schedule, ids: Sequence[Id]) -> Iterator[list[Any]]:
        """Answer these items, and yield groups of a timing and then records. None is stored."""
        experiment = replace(self.trial.experiment, among=frozenset(ids))
        experiment = experiment.of([Method(str(schedule), schedule)])
        for cell in experiment.cells:
            yield from self.run.answered(experiment, cell, [*experiment.items(cell.length)], None)

    def choices(self, ids: Sequence[Id]) -> list[Choices]:
        """Each of these items as the texts of its choices, for a pass with a gradient."""
        model = self.run.runner.model
        texts = as_texts(model, *checked_pairs(model, *self.trial.pairs(ids)), as_reply=False)
        return [[texts[row] for row in rows] for rows in self.trial.rows(ids)]

    def has_tested(self, name: str) -> bool:
        """Whether the schedule of this name has scored and answered every held-out item."""
        wanted: dict[Key, Id] = {(name, id): id for group in self.trial.heldout for id in group}
        kinds = (Scores, Record) if self.trial.experiment.cells else (Scores,)
        return not any(self.run.lacking(kind, wanted) for kind in kinds)

    def confirm(self, schedules: Sequence[Schedule], others: Sequence[Schedule] = ()) -> None:
        """Score and answer the held-out items under `schedules` and the plain model.

        The plain model is also scored at its fitted temperature. The `others` only answer.
        """
        trial = self.trial
        ids = [id for group in trial.heldout for id in group]
        logger.info("Comparing on the %d held-out items", len(ids))
        self.fill([trial.plain, *schedules], ids)
        self.run.compute_missing(Scores, {(TEMPERED, id): id for id in ids}, self._tempered)
        if not trial.experiment.cells:  # plain text, which has no answers
            self.run.score_prose(trial.experiment, schedules)
            return
        methods = [
            Method(BASELINE, trial.plain),
            *(Method(str(schedule), schedule) for schedule in (*schedules, *others)),
        ]
        self.run.fill(trial.experiment.of(list(dict.fromkeys(methods))))

    def label(
        self,
        schedules: Sequence[Schedule],
        curve: Sequence[Schedule] = (),
        labels: Mapping[str, str] = {},
    ) -> None:
        """Name a learned winner and control after their files, before they are tested.

        `curve` is the winner at other numbers of passes. `labels` name schedules with no file.
        """
        folder = self.run.folder.path.absolute().name
        winner_file, _ = SCHEDULE_FILES
        stored = [*zip(schedules, SCHEDULE_FILES, strict=False)]
        stored += [(schedule, winner_file) for schedule in curve]
        files = dict(labels)
        for schedule, name in stored:
            if schedule.learned or schedule.weights:
                files[str(schedule)] = f"{folder}/{name}"
        self.run.begin((), Naming(files))

    def finish(self, schedules: Sequence[Schedule]) -> Report:
        """Write the report, and then the files of the winner and any control."""
        report = finish(self.run)
        fitted_on = FittedOn(self.run.settings["model"], self.trial.hashes(self.trial.search))
        marked = [
            replace(schedule, fitted_on=fitted_on.joined(schedule.fitted_on))
            for schedule in schedules
        ]
        hosts.from_first(partial(self.run.folder.write_schedules, marked))
        return report

    def _tempered(self, ids: list[Id]) -> Iterator[list[Scores]]:
        """The plain model's scores at the temperature that is best on the search items."""
        plain = [self.trial.plain]
        fits = self._score(plain, self.trial.search[:_TEMPERATURE_ITEMS], TEMPERATURES.tolist())
        totals = np.sum([scores for _, by_item in fits for scores in by_item.values()], axis=0)
        best = float(TEMPERATURES[totals.argmax()])
        yield self._entries(self._score(plain, ids, [best]), ids, best)

    def _score(
        self, schedules: Sequence[Schedule], ids: Sequence[Id], temperatures: Sequence[float] = (1,)
    ) -> Iterator[ItemScores]:
        """Yield each item once all its choices are scored. Items go by their indices in `ids`."""
        runner = self.run.runner
        prompts, answers = self.trial.pairs(ids)
        rows_of = self.trial.rows(ids)
        owners = [index for index, rows in enumerate(rows_of) for _ in rows]  # each row's item
        waiting: defaultdict[Schedule, dict[int, np.ndarray]] = defaultdict(dict)
        results = score_each(
            runner.model, prompts, answers, schedules, runner.batch_size, temperatures
        )
        for schedule, ended in results:
            for row, likelihood in ended.items():
                if math.isnan(likelihood.log_probability):
                    tokens = prompts[row] + answers[row][:-1]
                    refuse_if_plain(runner.model, schedule, tokens, f"item {ids[owners[row]]}")
                waiting[schedule][row] = likelihood.log_probabilities
            by_row, done = waiting[schedule], {}
            for index in dict.fromkeys(owners[row] for row in ended):
                if all(row in by_row for row in rows_of[index]):
                    done[index] = _item_score([by_row.pop(row) for row in rows_of[index]])
            if done:
                yield schedule, done

    def _entries(
        self, results: Iterable[ItemScores], ids: Sequence[Id], temperature: float | None = None
    ) -> list[Scores]:
        """The results as the entries that the folder stores. They are added to the table too."""
        entries = [_stored(*result, ids, temperature) for result in results]
        self.table.add(entries)
        return entries


def _item_score(choices: list[np.ndarray]) -> np.ndarray:
    """The log-probability of the right answer or, among choices, the log of its share.

    With a share, a loop gains nothing by making all the choices likelier.
    """
    right, *wrong = choices
    return right - logsumexp(choices, axis=0) if wrong else right


def _stored(
    schedule: Schedule, by_item: dict[int, np.ndarray], ids: Sequence[Id], temperature: float | None
) -> Scores:
    values = [float(at_temperatures[0]) for at_temperatures in by_item.values()]
    scores = [value if math.isfinite(value) else None for value in values]
    return Scores(str(schedule), [ids[index] for index in by_item], scores, temperature)

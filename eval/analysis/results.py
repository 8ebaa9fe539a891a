"""All that a report is made from."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from eval.analysis.comparisons import Comparison, compare, planned
from eval.analysis.outcomes import Items, Outcomes, pooled, tally
from eval.analysis.summary import Row, summarise, summary_row
from eval.analysis.verdicts import Verdict, judge
from eval.methods import BASELINE, CONSTANT
from eval.runs.folder import RunFolder
from eval.runs.rows import Loss, Timing
from eval.runs.settings import Settings
from eval.tasks.matching import BY_HARNESS, READER
from jaxloop.errors import InputError


@dataclass(frozen=True)
class Analysis:
    """What some records show."""

    outcomes: Outcomes
    comparisons: list[Comparison]
    timings: list[Timing]
    losses: Mapping[str, float]  # on prose, by schedule
    flag: str  # the one to change if replies give no answer

    @cached_property
    def rows(self) -> list[Row]:
        return summarise(self.outcomes, self.timings, self.losses)

    @cached_property
    def together(self) -> dict[str, Items]:
        return pooled(self.outcomes)

    @property
    def methods(self) -> list[str]:
        return list(self.together)

    @cached_property
    def verdicts(self) -> list[Verdict]:
        """The verdict on each method against the baseline."""
        found = (self.verdict(method) for method in self.methods if method != CONSTANT)
        return [each for each in found if each]

    def against(self, method: str, reference: str) -> list[Comparison]:
        return [each for each in self.comparisons if each.subject[:2] == (method, reference)]

    def verdict(self, method: str, reference: str = BASELINE) -> Verdict | None:
        if not (found := self.against(method, reference)):
            return None
        return judge(found, self.together[method], self.together[reference], self.flag)

    def with_planned(self, method: str, reference: str, family: int = 1) -> Self:
        """With a test that a search fixes in advance, in place of those at each length."""
        test = planned(self.outcomes, method, reference, family)
        others = [
            each
            for each in self.comparisons
            if each.subject._replace(scope=test.subject.scope) != test.subject
        ]
        return replace(self, comparisons=[test, *others])

    def overall(self, methods: list[str]) -> list[Row]:
        """A row for each method, over the items that all of them have answered."""
        shared = set.intersection(*(set(self.together[method]) for method in methods))
        rows = []
        for method in methods if shared else []:
            items = {name: each for name, each in self.together[method].items() if name in shared}
            lengths = {n for n, held in self.outcomes.items() if shared & {*held.get(method, ())}}
            batches = [t for t in self.timings if t.method == method and t.length in lengths]
            rows.append(summary_row(method, None, items, batches, self.losses))
        return rows


@dataclass(frozen=True)
class Results(Analysis):
    """The analysis of a run folder, with the folder and its run.json."""

    folder: RunFolder
    run: dict[str, Any]

    @classmethod
    def read(cls, *folders: RunFolder) -> list[Results]:
        """Read the folders of one report, whose tests are corrected together."""
        runs = [folder.run() for folder in folders]
        tallies = [
            tally(f.records(), run["settings"]) for f, run in zip(folders, runs, strict=True)
        ]
        if len(_readers(tallies)) > 1:
            raise InputError(
                f"Two releases read the replies in {folders[0].path}, by different rules. Read "
                f"them all by today's: jaxloop report --reread {folders[0].path}"
            )
        return [
            cls(
                outcomes,
                comparisons,
                list(folder.read(Timing)),
                {loss.schedule: loss.value for loss in folder.read(Loss)},
                _flag(run["settings"]),
                folder,
                run,
            )
            for folder, run, outcomes, comparisons in zip(
                folders, runs, tallies, compare(*tallies), strict=True
            )
        ]

    @property
    def settings(self) -> Settings:
        settings: Settings = self.run["settings"]
        return settings

    @property
    def is_outdated(self) -> bool:
        """Whether an earlier release read its replies."""
        return min(_readers([self.outcomes]), default=READER) < READER

    @property
    def progress(self) -> tuple[int, int]:
        """How many of the records that were asked for are there, and how many were asked for."""
        plan, held = self.folder.plan(), {(row.method, row.length): row.n for row in self.rows}
        return sum(min(held.get(cell, 0), n) for cell, n in plan.items()), sum(plan.values())


def _readers(runs: Iterable[Outcomes]) -> set[int]:
    methods = (items for run in runs for name, items in pooled(run).items() if name != CONSTANT)
    return {each.reader for items in methods for each in items.values()}


def _flag(settings: Settings) -> str:
    if settings["match"] == BY_HARNESS:
        return "--shots"
    return "--match or --shots" if "data" in settings else "--prompt or --shots"

"""All that a report is made from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from eval.analysis.comparisons import Comparison, compare, planned
from eval.analysis.outcomes import Items, Outcomes, has_one_scale, outcomes_of, pooled, unseen
from eval.analysis.summary import SummaryRow, summarise, summary_row
from eval.analysis.verdicts import MANY_CUT_OFF, Verdict, beside_controls, cut_off_share, judge
from eval.grading import BY_HARNESS
from eval.methods import BASELINE, CONSTANT
from eval.naming import Naming
from eval.store.entries import Loss, Record, Timing
from eval.store.folder import RunFolder
from eval.store.settings import Settings


@dataclass(frozen=True)
class Analysis:
    """The outcomes and comparisons of some records, and the summary and verdicts from them."""

    outcomes: Outcomes
    comparisons: list[Comparison]
    timings: list[Timing]
    losses: Mapping[str, float]  # on prose, by schedule
    flag: str  # the command-line flag to change if replies give no answer
    left_out: Mapping[str, int]  # by method, how many items a search had fitted or chosen on
    naming: Naming = field(default_factory=Naming, kw_only=True)
    limit_flag: str = field(default="--max-new-tokens", kw_only=True)  # sets a reply's token limit

    @cached_property
    def rows(self) -> list[SummaryRow]:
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
        verdicts = (self.verdict(method) for method in self.methods if method != CONSTANT)
        return [verdict for verdict in verdicts if verdict]

    def shown(self, rows: Iterable[SummaryRow]) -> list[SummaryRow]:
        """The rows as a reader sees them: by their labels, and with no error that says nothing."""
        errors = ("mae", "mae_low", "mae_high", "bias", "correlation")
        hidden: dict[str, Any] = {} if has_one_scale(self.outcomes) else dict.fromkeys(errors)
        return [replace(row, method=self.naming.label(row.method), **hidden) for row in rows]

    def against(self, method: str, reference: str) -> list[Comparison]:
        return [
            comparison
            for comparison in self.comparisons
            if (comparison.subject.method, comparison.subject.reference) == (method, reference)
        ]

    def verdict(self, method: str, reference: str = BASELINE) -> Verdict | None:
        if not (comparisons := self.against(method, reference)):
            return None
        left_out = max(self.left_out.get(name, 0) for name in (method, reference))
        ours, theirs = self.together[method], self.together[reference]
        label = self.naming.label
        verdict = judge(comparisons, ours, theirs, self.flag, self.limit_flag, left_out, label)
        if reference != BASELINE:
            return verdict
        controls = {name: self.verdict(method, name) for name in self.naming.controls(method)}
        return beside_controls(verdict, controls)

    def tested(self, method: str, reference: str = BASELINE) -> Verdict:
        """The verdict on two methods that are known to share items."""
        verdict = self.verdict(method, reference)
        assert verdict is not None
        return verdict

    @cached_property
    def cut_off(self) -> dict[str, float]:
        """The share of replies cut off with no answer, for each method that has many."""
        shares = {method: cut_off_share(items.values()) for method, items in self.together.items()}
        return {method: share for method, share in shares.items() if share > MANY_CUT_OFF}

    def with_planned(self, method: str, reference: str, family: int = 1) -> Self:
        """A copy in which one test of accuracy, fixed in advance, replaces those by length."""
        test = planned(self.outcomes, method, reference, family)
        others = [
            comparison
            for comparison in self.comparisons
            if comparison.subject._replace(scope=test.subject.scope) != test.subject
        ]
        return replace(self, comparisons=[test, *others])

    def at(self, lengths: Collection[int]) -> Self:
        """A copy with only the items and the comparisons of these lengths."""
        outcomes = {length: found for length, found in self.outcomes.items() if length in lengths}
        comparisons = [test for test in self.comparisons if test.subject.scope in lengths]
        return replace(self, outcomes=outcomes, comparisons=comparisons)

    def overall(self, methods: list[str]) -> list[SummaryRow]:
        """A row for each method, over the items that all of them have answered."""
        shared = set.intersection(*(set(self.together[method]) for method in methods))
        if not shared:
            return []
        rows = []
        for method in methods:
            items = {id: outcome for id, outcome in self.together[method].items() if id in shared}
            lengths = {
                length
                for length, by_method in self.outcomes.items()
                if not shared.isdisjoint(by_method.get(method, ()))
            }
            batches = [
                batch
                for batch in self.timings
                if batch.method == method and batch.length in lengths
            ]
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
        namings = list(map(Naming.read, runs))
        outcomes, left_out = [], []
        for folder, run in zip(folders, runs, strict=True):
            records, counts = unseen(folder.records(), run["settings"])
            outcomes.append(outcomes_of(records, run["settings"]))
            left_out.append(counts)
        comparisons = compare(*outcomes, namings=namings)
        return [
            cls(
                outcomes=outcomes[index],
                comparisons=comparisons[index],
                timings=list(folder.read(Timing)),
                losses={loss.schedule: loss.value for loss in folder.read(Loss)},
                flag=_flag(runs[index]["settings"]),
                left_out=left_out[index],
                folder=folder,
                run=runs[index],
                naming=namings[index],
            )
            for index, folder in enumerate(folders)
        ]

    @property
    def settings(self) -> Settings:
        settings: Settings = self.run["settings"]
        return settings

    @property
    def is_outdated(self) -> bool:
        """Whether an earlier release read its replies, by rules that have been corrected."""
        has_replies = any(row.chains for row in self.rows)
        return has_replies and self.settings["match"] != BY_HARNESS and self.folder.has_old_grades

    @property
    def progress(self) -> tuple[int, int]:
        """How many of the records that were asked for are there, and how many were asked for."""
        plan = self.folder.plan()
        held = Counter((record.method, record.length) for record in self.folder.read(Record))
        done = sum(min(held.get(cell, 0), asked) for cell, asked in plan.items())
        return done, sum(plan.values())


def _flag(settings: Settings) -> str:
    if settings["match"] == BY_HARNESS:
        return "--shots"
    return "--match or --shots" if "data" in settings else "--prompt or --shots"

"""All that a report is made from, read from a run folder."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from eval.comparisons import Comparison, compare
from eval.outcomes import Outcomes, pooled, tally
from eval.run_folder import RunFolder, Timing
from eval.settings import Settings
from eval.summary import Row, summarise, summary_row


@dataclass(frozen=True)
class Results:
    folder: RunFolder
    run: dict[str, Any]
    outcomes: Outcomes
    timings: list[Timing]
    rows: list[Row]
    comparisons: list[Comparison]

    @classmethod
    def read(cls, *folders: RunFolder) -> list[Results]:
        """Of the folders that one report shows."""
        runs = [folder.run() for folder in folders]
        tallies = [
            tally(f.records(), run["settings"]) for f, run in zip(folders, runs, strict=True)
        ]
        timings = [list(folder.read(Timing)) for folder in folders]
        rows = map(summarise, tallies, timings)
        return list(map(cls, folders, runs, tallies, timings, rows, compare(*tallies)))

    @property
    def settings(self) -> Settings:
        settings: Settings = self.run["settings"]
        return settings

    @property
    def methods(self) -> list[str]:
        return list(pooled(self.outcomes))

    @property
    def progress(self) -> tuple[int, int]:
        """How many of the records that were asked for are there, and how many were asked for."""
        plan, held = self.folder.plan(), {(row.method, row.length): row.n for row in self.rows}
        return sum(min(held.get(cell, 0), n) for cell, n in plan.items()), sum(plan.values())

    def overall(self, methods: list[str]) -> list[Row]:
        """A row for each method, over the items that all of them have answered."""
        together = pooled(self.outcomes)
        shared = set.intersection(*(set(together[method]) for method in methods))
        rows = []
        for method in methods if shared else []:
            items = {name: each for name, each in together[method].items() if name in shared}
            lengths = {n for n, held in self.outcomes.items() if shared & {*held.get(method, ())}}
            batches = [t for t in self.timings if t.method == method and t.length in lengths]
            rows.append(summary_row(method, None, items, batches))
        return rows

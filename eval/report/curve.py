"""The curves: accuracy against passes, and against FLOPs beside chain of thought and votes."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from eval.analysis import stats
from eval.analysis.outcomes import Items, distinct
from eval.analysis.stats import Estimate
from eval.analysis.summary import SummaryRow
from eval.methods import CONSTANT
from eval.naming import Naming
from eval.report import plots
from eval.report.page import Figure
from eval.report.plots import Axis
from eval.report.tables import accuracy_of

_ACCURACY = Axis("Accuracy", "share")
_INTERVALS = "Bands and bars are 95% intervals, each for its own point."


class Curves(NamedTuple):
    """The curves of one model on one task."""

    rows: Sequence[SummaryRow]  # one for each method
    items: Mapping[str, Items]  # by method
    naming: Naming

    @property
    def lines(self) -> dict[str, list[SummaryRow]]:
        """The rows of each loop that was run at several numbers of passes, by the loop's name."""
        rows = {row.method: row for row in self.rows}
        return {
            name: [rows[method] for method in methods]
            for name, methods in self.naming.lines(rows).items()
            if len(methods) > 1
        }

    @property
    def has_votes(self) -> bool:
        return any(row.pass_at_k is not None for row in self.rows)

    def figures(self, prefix: str = "", title: str = "") -> list[Figure]:
        """The figures of accuracy against passes, if they vary, and against FLOPs."""
        figures = [self._against_passes()] if self.lines else []
        if any(row.flops for row in self.rows):
            figures.append(self._against_flops())
        return [figure._replace(name=prefix + figure.name, title=title) for figure in figures]

    def _against_passes(self) -> Figure:
        lines = {
            name: [(self.naming.passes(row.method) or 1, accuracy_of(row)) for row in rows]
            for name, rows in self.lines.items()
        }
        levels, points = {}, {}
        for row in self._alone:
            passes = self.naming.passes(row.method)
            if passes not in (None, self.naming.plain_passes):
                points[self.naming.label(row.method)] = [(passes or 1, accuracy_of(row))]
            else:
                levels[self.naming.label(row.method)] = row.accuracy
        draw = partial(plots.trend, lines | points, levels, Axis("Passes"), _ACCURACY)
        caption = "Accuracy against the number of passes. Methods without passes are level lines."
        return Figure("accuracy-by-passes", f"{caption} {_INTERVALS}", draw)

    def _against_flops(self) -> Figure:
        lines = {
            name: [(row.flops / 1e9, accuracy_of(row)) for row in rows]
            for name, rows in self.lines.items()
        }
        levels = {row.method: row.accuracy for row in self.rows if row.method == CONSTANT}
        for row in self._alone:
            if row.flops:
                lines[self.naming.label(row.method)] = [(row.flops / 1e9, accuracy_of(row))]
        for row in self.rows:
            if row.pass_at_k is not None:
                accuracies = accuracy_by_chains(self.items[row.method])
                chain_cost = row.flops / 1e9 / len(accuracies)
                lines[self.naming.label(row.method)] = [
                    (chains * chain_cost, accuracy) for chains, accuracy in enumerate(accuracies, 1)
                ]
        draw = partial(plots.trend, lines, levels, Axis("GFLOPs an item", "log"), _ACCURACY)
        caption = "Accuracy against cost: higher and further left is better."
        if self.has_votes:
            caption += " A vote has a point for each number of chains, at their share of its cost."
        return Figure("cost-flops", f"{caption} {_INTERVALS}", draw)

    @property
    def _alone(self) -> list[SummaryRow]:
        """The rows that are on none of the `lines`."""
        joined = {row.method for rows in self.lines.values() for row in rows}
        return [row for row in self.rows if row.method not in joined]


def accuracy_by_chains(items: Items) -> list[Estimate]:
    """The accuracy of a vote of one chain, of two, and so on."""
    votes = [outcome.votes.by_chains for outcome in distinct(items).values() if outcome.votes]
    return [stats.share(sum(right), len(right)) for right in zip(*votes, strict=True)]

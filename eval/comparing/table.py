"""The rows of a comparison's table, with its paired differences corrected as one family."""

from collections.abc import Sequence
from dataclasses import dataclass

from eval.analysis import stats
from eval.analysis.comparisons import paired_items
from eval.analysis.summary import summary_row
from eval.analysis.verdicts import is_mostly_cut_off
from eval.comparing.runs import Group
from eval.methods import BASELINE, CONSTANT


@dataclass(frozen=True)
class TableRow:
    """A line of table.csv. Proportions are fractions, and a figure that is not defined is None."""

    model: str
    task: str
    method: str
    passes: int | None
    n: int
    accuracy: float
    accuracy_low: float | None
    accuracy_high: float | None
    difference: float | None  # from the baseline of the same run, on the same items
    difference_low: float | None
    difference_high: float | None
    flops: float

    @property
    def sign(self) -> int:
        """1 or -1 if the difference is shown to be of that sign, and else 0."""
        if (self.difference_low or 0) > 0:
            return 1
        return -1 if (self.difference_high or 0) < 0 else 0


def table_rows(groups: Sequence[Group]) -> list[TableRow]:
    compared = []
    for group in groups:
        baseline_first = sorted(group.methods, key=lambda method: method != BASELINE)
        for method in baseline_first:
            if method != CONSTANT:
                compared.append((group, method, _differences(group, method)))
    family = sum(1 for _, _, differences in compared if differences)
    rows = []
    for group, method, differences in compared:
        summary = summary_row(method, None, group.methods[method], [], {})
        change = stats.paired(differences, family, binary=True).difference if differences else None
        rows.append(
            TableRow(
                model=group.model,
                task=group.task,
                method=group.naming.label(method),
                passes=group.naming.passes(method),
                n=summary.n,
                accuracy=summary.accuracy,
                accuracy_low=summary.accuracy_low,
                accuracy_high=summary.accuracy_high,
                difference=None if change is None else change.value,
                difference_low=None if change is None else change.low,
                difference_high=None if change is None else change.high,
                flops=summary.flops,
            )
        )
    return rows


def _differences(group: Group, method: str) -> list[int]:
    """For each paired item: 1 if only the method is right, -1 if only its baseline is, else 0.

    There are none if most replies of either were cut off.
    """
    if method == BASELINE or (baseline := group.baselines[method]) is None:
        return []
    pairs = paired_items(group.methods[method], baseline).values()
    if any(map(is_mostly_cut_off, zip(*pairs, strict=True))):
        return []
    return [ours.correct - theirs.correct for ours, theirs in pairs]

"""The summary and the comparisons as tables of text, for the page and for the terminal."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

from eval.analysis.comparisons import ERROR, Comparison
from eval.analysis.stats import Estimate
from eval.analysis.summary import SummaryRow
from eval.methods import CONSTANT
from eval.report.page import Table
from jaxloop.utils.units import with_prefix

UNDEFINED = "-"
TERMINAL_WIDTH = 100


def percent(share: float) -> str:
    """A share as a percentage, with enough digits that only 0 or 1 shows as 0% or 100%."""
    texts = (f"{share:.{digits}%}" for digits in range(8))
    return next(text for text in texts if share in (0, 1) or float(text[:-1]) not in (0, 100))


def number(value: float | None, sign: str = "") -> str:
    if value is None:
        return UNDEFINED
    if not math.isfinite(value):
        return "overflow"
    if value and not 0.01 <= abs(value) < 1e6:
        return f"{value:{sign}.2g}"
    return f"{value:{sign},.{2 if abs(value) < 100 else 0}f}"


def points(share: float) -> str:
    """A difference of shares, in percentage points."""
    return f"{100 * share:+.1f}"


def between(estimate: Estimate, show: Callable[[float], str]) -> str:
    """An estimate's interval, as "low to high"."""
    _, low, high = estimate
    return UNDEFINED if low is None or high is None else f"{show(low)} to {show(high)}"


def accuracy_of(row: SummaryRow) -> Estimate:
    return Estimate(row.accuracy, row.accuracy_low, row.accuracy_high)


def in_points(difference: Estimate) -> str:
    return f"{points(difference.value)} points (interval {between(difference, points)})"


def error_of(row: SummaryRow) -> Estimate | None:
    return None if row.mae is None else Estimate(row.mae, row.mae_low, row.mae_high)


def _percent_of(share: float | None) -> str:
    return UNDEFINED if share is None else percent(share)


class _Column(NamedTuple):
    show: Callable[[SummaryRow], str]
    note: str = ""
    usual: str = UNDEFINED  # a column that holds nothing else is left out


_COLUMNS = {
    "method": _Column(lambda row: row.method),
    "length": _Column(lambda row: str(row.length or UNDEFINED)),
    "n": _Column(lambda row: str(row.n)),
    "accuracy": _Column(lambda row: percent(row.accuracy)),
    "accuracy interval": _Column(lambda row: between(accuracy_of(row), percent)),
    "acc_norm": _Column(
        lambda row: _percent_of(row.acc_norm), "acc_norm divides each choice's score by its length."
    ),
    "pass@k": _Column(
        lambda row: _percent_of(row.pass_at_k),
        "pass@k is the share of items for which any of a vote's chains is right.",
    ),
    "valid": _Column(
        lambda row: percent(row.valid), "A reply is valid if it gives an answer.", usual="100%"
    ),
    "overflowed": _Column(
        lambda row: str(row.overflowed or UNDEFINED),
        "Overflowed counts the items on which the model's numbers were not finite.",
    ),
    "MAE": _Column(lambda row: number(row.mae), "MAE is the valid replies' mean absolute error."),
    "MAE interval": _Column(lambda row: between(error_of(row) or Estimate(0), number)),
    "bias": _Column(lambda row: number(row.bias, "+"), "Bias is their mean signed error."),
    "corr": _Column(
        lambda row: UNDEFINED if row.correlation is None else f"{row.correlation:+.2f}",
        "corr is of their answers with the truth, and is undefined if either never varies.",
    ),
    "cut off": _Column(
        lambda row: f"{row.cut_off}/{row.chains}" if row.cut_off else UNDEFINED,
        "Cut off counts the replies that reached their token limit.",
    ),
    "prose loss": _Column(
        lambda row: number(row.prose_loss), "Prose loss is in nats a token, on a page of English."
    ),
    "steps": _Column(
        lambda row: str(row.steps or UNDEFINED), "Steps are the layers run for a prompt's token."
    ),
    "passes": _Column(
        lambda row: number(row.mean_passes),
        "Passes is the mean that a token used under @halt, whose later passes are still computed.",
    ),
    "tokens": _Column(lambda row: f"{row.new_tokens:.1f}" if row.chains else UNDEFINED),
    "FLOPs": _Column(
        lambda row: with_prefix(row.flops, "").strip() if row.flops else UNDEFINED,
        "FLOPs are the mean for one item, with its prompt and every chain.",
    ),
    "cache": _Column(
        lambda row: with_prefix(row.cache_bytes, "B") if row.cache_bytes else UNDEFINED,
        "Cache is an item's keys and values.",
    ),
    "seconds": _Column(
        lambda row: number(row.seconds or None),
        "Seconds are for one item in a batch, with drafting and without compilation.",
    ),
}
_NAMES = list(_COLUMNS)
QUALITY = _NAMES[: _NAMES.index("steps")]
COST = ["method", "n", "accuracy", "valid", "MAE", *_NAMES[_NAMES.index("steps") :]]
# A terminal's columns. Where they do not all fit, the last are left out.
_BRIEF = (
    *("method", "length", "accuracy", "overflowed", "valid", "prose loss", "FLOPs", "acc_norm"),
    *("pass@k", "MAE", "accuracy interval", "seconds", "passes", "n"),
)


def summary_table(rows: Sequence[SummaryRow], columns: Sequence[str] = QUALITY) -> Table:
    """The rows as a table, with a note on each column. One that says nothing is left out."""
    shown = {
        name: column
        for name, column in _COLUMNS.items()
        if name in columns and any(column.show(row) != column.usual for row in rows)
    }
    groups = [
        [[column.show(row) for column in shown.values()] for row in group]
        for _, group in groupby(rows, lambda row: row.length)
    ]
    notes = [column.note for column in shown.values() if column.note]
    if any(row.method == CONSTANT for row in rows):
        notes.insert(
            0,
            f"The row {CONSTANT} guesses a common answer of the items, and never reads the input.",
        )
    header = ["95% interval" if "interval" in name else name for name in shown]
    return Table(header, groups, " ".join(notes))


def brief(rows: Sequence[SummaryRow]) -> list[Table]:
    """The rows for a terminal, in as many columns as fit."""
    if not rows:
        return []
    for count in range(len(_BRIEF), 2, -1):
        table = summary_table(rows, _BRIEF[:count])
        lines = [table.header, *(line for group in table.groups for line in group)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        if sum(widths) + 2 * (len(widths) - 1) <= TERMINAL_WIDTH:
            break
    return [table]


def shown_as(comparison: Comparison) -> tuple[Callable[[float], str], Callable[[float], str]]:
    """Two formatters: one for a comparison's values, and one for their difference."""
    if comparison.subject.measure == ERROR:
        return number, lambda difference: number(difference, "+")
    return percent, points


def comparison_table(
    comparisons: Sequence[Comparison], caption: str, label: Callable[[str], str]
) -> Table:
    """A table of comparisons that all have the same reference."""
    has_lengths = any(comparison.subject.scope is not None for comparison in comparisons)

    def cells(comparison: Comparison) -> list[str]:
        subject, test = comparison.subject, comparison.test
        show_value, show_change = shown_as(comparison)
        length = [str(subject.scope)] if has_lengths else []
        return [
            label(subject.method),
            *length,
            subject.measure,
            {1: "better", 0: "no evidence", -1: "worse"}[comparison.gain],
            str(test.n),
            show_value(comparison.ours),
            show_value(comparison.theirs),
            show_change(test.difference.value),
            between(test.difference, show_change),
            f"{test.p:.2g}",
        ]

    words = ["method", "measure", "result"]
    if has_lengths:
        words.insert(1, "length")
    reference = label(comparisons[0].subject.reference)
    header = [*words, "pairs", "its value", reference, "difference", "interval", "p"]
    groups = groupby(comparisons, lambda comparison: comparison.subject.method)
    return Table(header, [list(map(cells, group)) for _, group in groups], caption, len(words))

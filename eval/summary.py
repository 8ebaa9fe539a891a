"""Records and timings -> a row for each method and length, and the table that shows them."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from eval.run_folder import Record, Timing
from jaxloop.terminal import print_figures

CONSTANT = "constant"


@dataclass(frozen=True)
class Row:
    """A figure that is not defined is None."""

    method: str
    length: int
    n: int
    accuracy: float  # an invalid reply is wrong
    valid: float
    mae: float | None  # this and the next two are over the valid replies
    bias: float | None  # the mean of the answer minus the truth
    correlation: float | None
    cut_off: float  # the share of replies that reached their budget
    new_tokens: float  # the mean
    seconds: float | None  # a sequence, without compilation


class _Outcome(NamedTuple):
    prediction: int | None
    target: int
    cut_off: bool = False
    new_tokens: int = 0


def summarise(
    records: Iterable[Record], timings: Iterable[Timing], constant: Callable[[int], int]
) -> list[Row]:
    """By length, with the methods in the order they ran and then the constant guess."""
    cells: defaultdict[int, dict[str, list[_Outcome]]] = defaultdict(dict)
    targets: defaultdict[int, dict[str, int]] = defaultdict(dict)
    for r in records:
        outcome = _Outcome(r.prediction, r.target, r.finish == "length", r.new_tokens)
        cells[r.length].setdefault(r.method, []).append(outcome)
        targets[r.length][r.id] = r.target
    batches: defaultdict[tuple[str, int], list[Timing]] = defaultdict(list)
    for timing in timings:
        batches[timing.method, timing.length].append(timing)

    rows = []
    for length in sorted(cells):
        guesses = [_Outcome(constant(length), target) for target in targets[length].values()]
        for method, outcomes in (cells[length] | {CONSTANT: guesses}).items():
            rows.append(_row(method, length, outcomes, batches[method, length]))
    return rows


def _row(method: str, length: int, outcomes: list[_Outcome], batches: list[Timing]) -> Row:
    pairs = [(o.prediction, o.target) for o in outcomes if o.prediction is not None]
    answers, truths = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    errors = [answer - truth for answer, truth in pairs]
    varied = len(set(answers)) > 1 and len(set(truths)) > 1
    timed = len(outcomes) if method == CONSTANT else sum(batch.size for batch in batches)
    return Row(
        method=method,
        length=length,
        n=len(outcomes),
        accuracy=errors.count(0) / len(outcomes),
        valid=len(errors) / len(outcomes),
        mae=statistics.fmean(map(abs, errors)) if errors else None,
        bias=statistics.fmean(errors) if errors else None,
        correlation=statistics.correlation(answers, truths) if varied else None,
        cut_off=statistics.fmean(o.cut_off for o in outcomes),
        new_tokens=statistics.fmean(o.new_tokens for o in outcomes),
        seconds=sum(batch.run_seconds for batch in batches) / timed if timed else None,
    )


_COLUMNS = {  # a field of Row -> its heading and format
    "method": ("method", ""),
    "length": ("length", ""),
    "n": ("n", ""),
    "accuracy": ("accuracy", ".0%"),
    "valid": ("valid", ".0%"),
    "mae": ("MAE", ".2f"),
    "bias": ("bias", "+.2f"),
    "correlation": ("corr", "+.2f"),
    "cut_off": ("cut", ".0%"),
    "new_tokens": ("tokens", ".1f"),
    "seconds": ("seconds", ".3g"),
}
_LEGEND = """
An invalid reply counts as wrong. MAE, bias and corr (of answer with truth) are over the valid
replies; - means undefined. cut is the share of replies that reached their token budget. tokens and
seconds are means for one reply, batched and without compilation. constant never reads the input."""


def print_summary(rows: Sequence[Row]) -> None:
    def cells(row: Row) -> list[str]:
        values = ((getattr(row, field), spec) for field, (_, spec) in _COLUMNS.items())
        return ["-" if value is None else format(value, spec) for value, spec in values]

    print_figures(
        [heading for heading, _ in _COLUMNS.values()],
        [[cells(row) for row in group] for _, group in groupby(rows, lambda row: row.length)],
    )
    print(_LEGEND)

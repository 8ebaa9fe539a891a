"""Outcomes and timings -> a row for each method and length."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from eval.analysis import stats
from eval.analysis.outcomes import Items, Outcomes, distinct
from eval.methods import CONSTANT, schedule_of
from eval.store.entries import Timing


@dataclass(frozen=True)
class SummaryRow:
    """A line of summary.csv: one method at one length.

    A figure that is not defined is None. `low` and `high` bound a 95% interval.
    """

    method: str
    length: int | None
    n: int
    accuracy: float  # an invalid reply is wrong
    accuracy_low: float | None
    accuracy_high: float | None
    valid: float
    mae: float | None  # from here to `correlation`, over the valid replies that are numbers
    mae_low: float | None
    mae_high: float | None
    bias: float | None  # the mean of the answer minus the truth
    correlation: float | None
    chains: int  # the replies generated, of which a vote has several for each item
    cut_off: int  # the replies that reached their token limit
    steps: int  # of one pass
    new_tokens: float  # from here on, means for one item
    flops: float
    cache_bytes: float
    seconds: float | None  # without compilation
    acc_norm: float | None = None  # the accuracy when each choice's score is divided by its length
    prose_loss: float | None = None  # in nats a token
    mean_passes: float | None = None  # under @halt
    overflowed: int = 0  # the items that have no answer because the model overflowed
    pass_at_k: float | None = None  # for a vote, the share of items with a right chain


def summarise(
    outcomes: Outcomes, timings: Iterable[Timing], losses: Mapping[str, float] = {}
) -> list[SummaryRow]:
    batches = defaultdict(list)
    for batch in timings:
        batches[batch.method, batch.length].append(batch)
    return [
        summary_row(method, length, items, batches[method, length], losses)
        for length, methods in outcomes.items()
        for method, items in methods.items()
    ]


def summary_row(
    method: str,
    length: int | None,
    items: Items,
    batches: Sequence[Timing],
    losses: Mapping[str, float],
) -> SummaryRow:
    """One method's row. A figure is a mean over all items; its interval counts a repeat once."""
    outcomes = list(items.values())
    unrepeated = distinct(items).values()
    misses = [outcome.miss for outcome in outcomes if outcome.miss is not None]
    truths = [float(outcome.truth) for outcome in outcomes if outcome.miss is not None]
    accuracy = stats.share(sum(outcome.correct for outcome in unrepeated), len(unrepeated))
    accuracy = accuracy.around(fmean(outcome.correct for outcome in outcomes))
    mae = low = high = None
    if misses:
        errors = {
            outcome.question: abs(outcome.miss) for outcome in outcomes if outcome.miss is not None
        }
        mae, low, high = stats.mean([*errors.values()]).around(fmean(map(abs, misses)))
    normalised = [
        bool(outcome.correct_norm)
        for outcome in outcomes
        if outcome.correct_norm is not None or outcome.overflowed
    ]
    has_normalised = len(normalised) == len(outcomes) and any(
        outcome.correct_norm is not None for outcome in outcomes
    )
    passes = [outcome.mean_passes for outcome in outcomes if outcome.mean_passes is not None]
    answers = [outcome.answer for outcome in outcomes if isinstance(outcome.answer, float)]
    votes = [outcome.votes for outcome in outcomes if outcome.votes]
    timed_items = len(outcomes) if method == CONSTANT else sum(batch.size for batch in batches)
    return SummaryRow(
        method=method,
        length=length,
        n=len(outcomes),
        accuracy=accuracy.value,
        accuracy_low=accuracy.low,
        accuracy_high=accuracy.high,
        valid=fmean(outcome.valid for outcome in outcomes),
        mae=mae,
        mae_low=None if low is None else max(low, 0),
        mae_high=high,
        bias=fmean(misses) if misses else None,
        correlation=None if method == CONSTANT else stats.correlation(answers, truths),
        chains=sum(outcome.chains for outcome in outcomes),
        cut_off=sum(outcome.cut_off for outcome in outcomes),
        steps=outcomes[0].steps,
        new_tokens=fmean(outcome.new_tokens for outcome in outcomes),
        flops=fmean(outcome.flops for outcome in outcomes),
        cache_bytes=fmean(outcome.cache_bytes for outcome in outcomes),
        seconds=sum(batch.run_seconds for batch in batches) / timed_items if timed_items else None,
        acc_norm=fmean(normalised) if has_normalised else None,
        prose_loss=None if method == CONSTANT else losses.get(schedule_of(method)),
        mean_passes=fmean(passes) if passes else None,
        overflowed=sum(outcome.overflowed for outcome in outcomes),
        pass_at_k=fmean(vote.any_right for vote in votes) if votes else None,
    )

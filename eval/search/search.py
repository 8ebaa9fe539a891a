"""Find a loop and a free control on the search items, and look at the held-out items once."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from eval.execution.run import Out
from eval.report import Report
from eval.search.budget import FINALISTS_SHARE, Limits
from eval.search.greedy import CONTROL, LOOP, Greedy
from eval.search.measurements import Measurements
from eval.search.moves import Kind, Move, Variant
from eval.search.scorer import Scorer, opened
from eval.search.scores import Id
from eval.search.trial import Trial
from eval.store.entries import Finalist, Selection
from jaxloop import Stopwatch
from jaxloop.errors import InputError
from jaxloop.generation import score_each
from jaxloop.schedule import Schedule, Stack

logger = logging.getLogger(__name__)

_TIMED_ITEMS = 16


def search(
    trial: Trial,
    out: Out = None,
    *,
    spans: int = 3,
    max_extra: int | None = None,
    budget: int | None = None,
    batch_size: int | None = None,
    **placing: Any,
) -> Report:
    """Find a loop, and a control with no extra steps, and test both on the held-out items.

    Args:
        trial: From `Trial.prepare`.
        out: This, `batch_size` and `placing` are as in `eval.runner.run`.
        spans: The most spans that a schedule may change.
        max_extra: The most steps beyond the plain model's; by default as many as it has.
        budget: The most layer evaluations, summed over the search items, with a gradient counted
            as three. By default 12,000 for each of the model's layers.

    Returns:
        The report. Beside its page are search.json, schedule.json and control.json.

    Example:
        >>> from eval.tasks.addition import Addition
        >>> trial = Trial.prepare(Addition([1], samples=12), model, max_new_tokens=2)
        >>> search(trial, "searched", spans=1, budget=12_000).verdict[0].startswith("Use ")
        True
    """
    stack = trial.plain.stack
    stack.require_free_spans("A search")
    limits = Limits.of(stack.num_layers, spans, max_extra, budget)
    to_fit, to_choose = _halves(trial)
    placing = trial.for_gradients(placing)
    settings = limits._asdict() | {
        "reply_tokens": [cell.token_limit for cell in trial.experiment.cells]
    }
    with opened(trial, "search", out, batch_size, placing, **settings) as scorer:

        def selected() -> Iterator[Selection]:
            _estimate(scorer, limits.budget)
            measure = Measurements(scorer)
            best, control = select(measure, stack, limits, to_fit, to_choose)
            yield Selection(str(best), str(control), measure.spent)

        chosen = scorer.run.entry(Selection, (), selected)
        finalists = {entry.schedule: entry for entry in scorer.run.read(Finalist)}
        winners = [_schedule(finalists[name], stack) for name in (chosen.best, chosen.control)]
        scorer.label(winners)
        scorer.confirm(winners)
        return scorer.finish(winners)


def select(
    measure: Measurements, stack: Stack, limits: Limits, to_fit: list[Id], to_choose: list[Id]
) -> tuple[Schedule, Schedule]:
    """The loop and the control. Of equally accurate finalists, the shortest and simplest wins."""
    plain = Variant(stack, limits.max_extra)
    allowance = (1 - FINALISTS_SHARE) * limits.budget / 2
    loops = Greedy(LOOP, measure, plain, to_fit).finalists(limits.spans, allowance)
    controls = Greedy(CONTROL, measure, plain, to_fit).finalists(limits.spans, allowance)
    variants = [plain, *loops, *controls]
    cost = sum(len(variant.schedule.steps) for variant in variants)
    ids = to_choose[: (limits.budget - measure.spent) // cost]
    logger.info(
        "The plain model and %d finalists answer %d search items", len(variants) - 1, len(ids)
    )
    right = {variant: measure.finalist(variant, ids).right for variant in variants}

    def rank(variant: Variant) -> tuple[int, int, bool]:
        return -right[variant], len(variant.schedule.steps), bool(variant.schedule.learned)

    return min(loops, key=rank).schedule, min(controls, key=rank).schedule


def _schedule(finalist: Finalist, stack: Stack) -> Schedule:
    moves = tuple(Move(Kind(kind), start, stop) for kind, start, stop in finalist.moves)
    unscaled = Variant(stack, len(finalist.path), moves).schedule
    return unscaled if str(unscaled) == finalist.schedule else unscaled.with_scales(finalist.scales)


def _halves(trial: Trial) -> tuple[list[Id], list[Id]]:
    """The search items to fit scales to, and those to choose by. A prompt stays in one half."""
    by_prompt = defaultdict(list)
    for id in trial.search:
        prompts, answers = trial.pairs([id])
        shown = prompts + answers if id in trial.wrong else prompts  # as the split tells them apart
        by_prompt[frozenset(map(tuple, shown))].append(id)
    groups = list(by_prompt.values())
    if len(groups) < 2:
        raise InputError(
            "A search needs two distinct prompts that are not held out: one to fit scales to, and "
            "one to choose by. Add items, or lower --heldout."
        )
    odd = {id for group in groups[1::2] for id in group}
    to_fit = [id for id in trial.search if id not in odd]
    to_choose = [id for id in trial.search if id in odd]
    return to_fit, to_choose


def _estimate(scorer: Scorer, budget: int) -> None:
    """Say how long it may take, from the plain model's time to score and to answer a few items."""
    trial, runner = scorer.trial, scorer.run.runner
    watch = Stopwatch()
    passes = budget // trial.plain.num_layers
    ids = trial.search[:_TIMED_ITEMS]
    pairs = trial.pairs(ids)
    list(score_each(runner.model, *pairs, [trial.plain], runner.batch_size, stopwatch=watch))
    answering = sum(timing.run_seconds for timing, *_ in scorer.answered(trial.plain, ids))
    heldout = sum(map(len, trial.heldout))
    # Three schedules score and answer each held-out item, and a temperature is fitted and scored.
    scores = (1 - FINALISTS_SHARE) * passes + 5 * heldout
    replies = FINALISTS_SHARE * passes + 3 * heldout
    minutes = (watch.run_seconds * scores + answering * replies) / len(ids) / 60
    logger.info(
        f"The budget is {budget:,} layer evaluations, or {passes:,} passes over an item. With the "
        f"{heldout:,} held-out items that may take {max(1, round(minutes)):,} min, and compilation."
    )

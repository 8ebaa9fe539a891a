"""Choose one schedule on the search items, and compare it with the plain model once."""

from dataclasses import replace
from typing import Any

from eval.execution.run import Out
from eval.report import Report
from eval.search.budget import rounds
from eval.search.candidates import Space
from eval.search.measurements import Measurements
from eval.search.scorer import Scorer, opened
from eval.search.trial import Trial, require_no_contrast
from jaxloop.schedule import Schedule


def sweep(
    trial: Trial,
    space: Space = Space(),  # noqa: B008 (frozen)
    out: Out = None,
    *,
    exact: bool = False,
    batch_size: int | None = None,
    **placing: Any,
) -> Report:
    """Find the best of a grid of schedules by successive halving, and test it on held-out items.

    Args:
        trial: From `Trial.prepare`.
        space: The schedules to try; by default `block:i:jx2` for every span.
        out: This, `batch_size` and `placing` are as in `eval.runner.run`.
        exact: Score every candidate on every search item, and drop none early.

    Returns:
        The report. Beside its page are sweep.json and the winner's schedule.json.

    Example:
        >>> from eval.tasks.addition import Addition
        >>> trial = Trial.prepare(Addition([1], samples=12), model, max_new_tokens=2)
        >>> (sweep(trial, Space(within="0:2"), "swept").page.parent / "schedule.json").exists()
        True
    """
    space = replace(space)  # a new one, so that its update rule is hashed as it is now
    trial.plain.stack.require_free_spans("A sweep")
    parsed = space.candidates(trial.plain.num_layers)
    candidates = [Schedule.parse(candidate.schedule, trial.plain) for candidate in parsed]
    require_no_contrast(*candidates)
    settings: dict[str, Any] = {"space": space.settings, "exact": exact}
    with opened(trial, "sweep", out, batch_size, placing, **settings) as scorer:
        winner = best_of(scorer, candidates, exact=exact)
        scorer.confirm([winner])
        return scorer.finish([winner])


def best_of(scorer: Scorer, candidates: list[Schedule], *, exact: bool) -> Schedule:
    """The candidate with the best mean score on the search items. No held-out item is seen."""
    ids = scorer.trial.search
    plan = [(len(candidates), len(ids))] if exact else rounds(len(candidates), len(ids))
    (winner, _), *_ = Measurements(scorer).halved(candidates, ids, plan)
    return winner

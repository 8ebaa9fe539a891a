"""The page of `jaxloop sweep`, and its findings."""

from functools import partial
from typing import NamedTuple

import numpy as np

from eval.analysis.conclusion import conclude
from eval.analysis.results import Results
from eval.report import plots, sections, verdict
from eval.report.page import Block, Figure, Page, Section, Table
from eval.report.plots import Axis
from eval.search import heldout_report
from eval.search.candidates import Candidate, Space
from eval.search.heldout_report import is_complete, signed
from eval.search.scores import SplitScores
from jaxloop.schedule import Schedule, fork_step

_SHOWN = 10
_TUNE = "give schedule.json to jaxloop tune, to see whether a free rescaling does as well"
_PLANNED = (
    "The one test that may confirm, of accuracy over all held-out items, was fixed before they "
    "were seen. It has its own 95% interval, with no correction."
)


class _Ranked(NamedTuple):
    candidate: Candidate
    items: int  # of the search items, on which it was scored
    gain: float

    @property
    def name(self) -> str:
        return str(self.candidate.schedule)

    @property
    def extra(self) -> int:
        return len(self.candidate.schedule.path) - self.candidate.schedule.num_layers


def page(results: Results) -> Page:
    title, scores = sections.title(results, "A sweep of"), SplitScores.read(results)
    ranked = _ranked(scores)
    winner = next((one for one in ranked if is_complete(results, scores, [one.name])), None)
    figures = _figures(ranked, winner, len(results.settings["search_ids"])) if ranked else []
    leaders: list[Block] = [_leaders(results, ranked)] if ranked else []
    if winner is None:
        return heldout_report.unfinished(title, [Section("The search", [*figures, *leaders])])

    loop = winner.name
    results, conclusion = conclude(results, loop)
    step = _TUNE if conclusion.is_confirmed else None
    name = results.naming.label(loop)
    opening = verdict.on_accuracy(results, conclusion, results.tested(loop), name, step=step)
    findings = heldout_report.findings(results, scores, conclusion, loop) | {
        "candidates": [
            {"schedule": one.name, "items": one.items, "gain": one.gain} for one in ranked
        ],
        "evaluated_steps": _evaluated_steps(ranked),
    }
    parts = [
        Section("The search", [*figures[1:], *leaders], folded=True),
        heldout_report.probabilities(results, scores, loop),
    ]
    return heldout_report.page(title, results, opening, figures[:1], parts, findings, _PLANNED)


def _ranked(scores: SplitScores) -> list[_Ranked]:
    settings = scores.settings
    candidates = Space.recorded(settings["space"]).candidates(settings["config"]["num_layers"])
    named = {str(candidate.schedule): candidate for candidate in candidates}
    return [
        _Ranked(named[name], items, gain) for name, items, gain in scores.on_search_items(named)
    ]


def _evaluated_steps(ranked: list[_Ranked]) -> int:
    """The layer evaluations of the whole sweep.

    Each candidate runs from its fork, and the plain model runs on all the items.
    """
    plain = Schedule.parse(None, ranked[0].candidate.schedule.num_layers).steps
    total = ranked[0].items * len(plain)
    for result in ranked:
        steps = result.candidate.schedule.steps
        total += result.items * (len(steps) - fork_step(plain, steps))
    return total


def _figures(ranked: list[_Ranked], winner: _Ranked | None, all_items: int) -> list[Figure]:
    """A heatmap for each family of candidates, and then all their gains against their cost."""
    gains = np.array([result.gain for result in ranked])
    finite = gains[np.isfinite(gains)] if np.isfinite(gains).any() else np.ones(1)
    reach = max(float(finite.max()), float(np.percentile(np.abs(finite), 50)), 1e-6)
    figures = []
    families = sorted({result.candidate.family for result in ranked})
    for index, family in enumerate(families, 1):
        members = [result for result in ranked if result.candidate.family == family]
        cells = {result.candidate.span: result for result in members}
        draw = partial(
            plots.heatmap,
            {span: max(result.gain, -3 * reach) for span, result in cells.items()},
            [span for span, result in cells.items() if result.items < all_items],
            [span for span, result in cells.items() if result is winner],
            reach,
            "Gain, nats an item",
        )
        caption = (
            f"{family}: the gain over the plain model on the search items. A dotted cell was "
            "dropped early, so its gain is from fewer of them."
        )
        figures.append(Figure("heatmap" if index == 1 else f"heatmap-{index}", caption, draw))
    dropped = [result for result in ranked if result.items < all_items]
    kept = [result for result in ranked if result.items == all_items]
    groups = {
        "dropped early": [(result.extra, result.gain) for result in dropped],
        "on all search items": [(result.extra, result.gain) for result in kept],
        "the winner": [(winner.extra, winner.gain)] if winner else [],
    }
    draw = partial(plots.cloud, groups, Axis("Extra steps"), Axis("Gain, nats an item"), 3 * reach)
    caption = f"Gain against cost. A gain below {signed(-3 * reach)} is drawn there."
    if overflowed := np.count_nonzero(~np.isfinite(gains)):
        caption += f" So are the {overflowed:,} candidates that overflowed."
    return [*figures, Figure("gain-against-cost", caption, draw)]


def _leaders(results: Results, ranked: list[_Ranked]) -> Table:
    lines = [
        [results.naming.label(one.name), str(one.extra), str(one.items), signed(one.gain)]
        for one in ranked[:_SHOWN]
    ]
    note = (
        f"The best of {len(ranked):,} candidates on the search items, where being chosen flatters "
        "a gain. Only the first was compared on the held-out items."
    )
    return Table(["schedule", "extra steps", "items", "gain"], [lines], note)

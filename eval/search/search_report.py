"""The page of `jaxloop search`, and its findings."""

from functools import partial

import numpy as np

from eval.analysis import stats
from eval.analysis.conclusion import conclude
from eval.analysis.results import Results
from eval.methods import BASELINE
from eval.report import plots, sections, verdict
from eval.report.page import Block, Figure, Page, Section, Table
from eval.report.plots import Axis
from eval.report.tables import in_points, number, percent
from eval.search import heldout_report
from eval.search.moves import Kind
from eval.search.scores import PLAIN, SplitScores
from eval.store.entries import Finalist, Selection, Slopes

_PLANNED = (
    "Three tests of accuracy over all held-out items were fixed before they were seen: the loop "
    "and the control against the plain model, and the loop against the control. Their intervals "
    "are corrected for these three alone."
)


def page(results: Results) -> Page:
    title, scores = sections.title(results, "A search of"), SplitScores.read(results)
    finalists = {entry.schedule: entry for entry in results.folder.read(Finalist)}
    chosen = next(results.folder.read(Selection), None)
    arms = {chosen.best: "loop", chosen.control: "control"} if chosen else {}
    winners = {arms[name]: finalists[name] for name in arms if name in finalists}
    paths = [_path(arm, winner, results) for arm, winner in winners.items()]
    search = _slopes(results, winners.get("loop")) + _finalists(results, finalists, arms, chosen)
    parts = [Section("The schedules", paths), Section("The search", search)]
    if not (chosen and heldout_report.is_complete(results, scores, list(arms))):
        return heldout_report.unfinished(title, parts)

    loop, control = arms
    results, conclusion = conclude(results, loop, control, is_rival=True)
    beyond = results.tested(loop, control).accuracy
    on_control = (
        f"Free control: {percent(beyond.theirs)} with {results.naming.label(control)}, "
        f"{'confirmed' if conclusion.control_over_plain == 1 else 'not confirmed'}. The loop "
        f"differs from it by {in_points(beyond.test.difference)}."
    )
    opening = verdict.on_accuracy(
        results, conclusion, results.tested(loop), "the loop", [on_control], rival=control
    )
    tried = scores.on_search_items(name for name in scores.table.scores if name != PLAIN)
    findings = heldout_report.findings(results, scores, conclusion, loop) | {
        "control": control,
        "control_gain": scores.gain(control).mean,
        "evaluated_steps": chosen.evaluated_steps,
        "finalists": [
            {"schedule": name, "steps": len(entry.path), "items": entry.items, "right": entry.right}
            for name, entry in finalists.items()
        ],
        "candidates": [candidate._asdict() for candidate in tried],
    }
    parts.append(heldout_report.probabilities(results, scores, loop, control))
    return heldout_report.page(title, results, opening, [], parts, findings, _PLANNED)


def _moves(finalist: Finalist) -> str:
    return ", ".join(f"{kind} {start}:{stop}" for kind, start, stop in finalist.moves) or "plain"


def _path(arm: str, finalist: Finalist, results: Results) -> Figure:
    label = results.naming.label(finalist.schedule)
    caption = f"The {arm}, {label}, in {len(finalist.path)} steps: {_moves(finalist)}."
    loss = results.losses.get(finalist.schedule)
    plain_loss = results.losses.get(PLAIN)
    if loss is not None and plain_loss is not None:
        caption += (
            f" Its loss on prose is {number(loss)} nats a token, against {number(plain_loss)}."
        )
    return Figure(
        f"path-{arm}", caption, partial(plots.path, label, finalist.path, finalist.scales)
    )


def _slopes(results: Results, winner: Finalist | None) -> list[Block]:
    """The heatmap of the slopes of repeats in the plain model, if they were measured."""
    for entry in results.folder.read(Slopes):
        if entry.keys == [(PLAIN, Kind.SCALED)]:
            slopes = {(start, stop): slope for start, stop, slope in entry.slopes}
            reach = max(float(np.percentile(np.abs([*slopes.values()]), 90)), 1e-6)
            starred = [(start, stop) for _, start, stop in winner.moves] if winner else []
            label = "Slope, nats an item for a scale of 1"
            caption = (
                "How fast the score rises with a very weak repeat of each span, on "
                f"{entry.items:,} search items. It says little about a repeat at full strength."
            )
            return [
                Figure("slopes", caption, partial(plots.heatmap, slopes, [], starred, reach, label))
            ]
    return []


def _finalists(
    results: Results, finalists: dict[str, Finalist], arms: dict[str, str], chosen: Selection | None
) -> list[Block]:
    if PLAIN not in finalists:
        return []
    depth = len(finalists[PLAIN].path)
    lines = []
    series: dict[str, list[tuple[float, stats.Estimate]]] = {}
    for name, finalist in finalists.items():
        steps = len(finalist.path)
        if name == PLAIN:
            label = BASELINE
        elif name in arms:
            label = results.naming.label(name)
        else:
            label = "other loops" if steps > depth else "other controls"
        series.setdefault(label, []).append((steps, stats.share(finalist.right, finalist.items)))
        role = arms.get(name, "-")
        lines.append([_moves(finalist), role, str(steps), percent(finalist.right / finalist.items)])
    draw = partial(plots.curves, series, Axis("Steps"), sections.ACCURACY, joined=False)
    where = f"on {finalists[PLAIN].items:,} search items that no scales were fitted to"
    note = f"The finalists, {where}. Being chosen flatters a finalist's accuracy here."
    if chosen:
        note += f" The search took {chosen.evaluated_steps:,} layer evaluations."
    return [
        Figure("finalists", f"Accuracy against cost, {where}. {sections.BARS}", draw),
        Table(["moves", "chosen as", "steps", "accuracy"], [lines], note, words=2, wraps=True),
    ]

"""The page of `jaxloop tune`, and its findings."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from eval.analysis import stats
from eval.analysis.comparisons import paired_items
from eval.analysis.conclusion import Conclusion, conclude
from eval.analysis.results import Results
from eval.methods import BASELINE, CONSTANT
from eval.report import plots, sections, verdict
from eval.report.page import Block, Figure, Page, Section, Table
from eval.report.plots import Axis
from eval.report.tables import accuracy_of, between, in_points, number
from eval.search import heldout_report
from eval.search.scores import PLAIN, SplitScores
from eval.store.entries import Training
from jaxloop.schedule import SCALES
from jaxloop.utils.units import with_prefix

_PLANNED = (
    "Two tests of accuracy over all held-out items were fixed before they were seen: the loop "
    "against its control, and against the plain model. It must pass both, so neither is corrected."
)
_MORE_SEEDS = "repeat it with --seeds 3 in a new folder, since one training may be lucky"
_COMPARE = "give schedule.json and control.json to --loop, on the tasks that matter to you"
_TITLES = {"scales": "Learned scales for", "lora": "A looped LoRA for", "map": "Learned maps for"}

Pairs = Sequence[tuple[str, str]]  # for each seed, the names of two schedules to compare


class Learned(NamedTuple):
    """What a tuning's settings say that it learned."""

    kind: str = SCALES  # or several, with commas between
    rank: int | None = None
    passes: Sequence[int] | None = None
    seeds: int = 1

    @property
    def doubt(self) -> str:
        return "but from one seed" if self.seeds == 1 and self.kind != SCALES else ""


def page(results: Results) -> Page:
    scores, learned = SplitScores.read(results), Learned(**results.settings.get("learning", {}))
    title = sections.title(results, _TITLES.get(learned.kind, "A trained loop for"))
    entries = sorted(results.folder.read(Training), key=lambda entry: entry.seed)
    first = {_side(entry): entry for entry in entries if entry.seed == 0}
    training = Section("The training", _training(results, first) if first else [], folded=True)
    loops, controls = (
        [str(entry.result) for entry in entries if _side(entry) == side]
        for side in ("looped", "control")
    )
    is_by_loss = "passage_tokens" in results.settings
    if len(entries) < 2 * learned.seeds:
        is_tested = False
    elif is_by_loss:
        is_tested = scores.covers([*loops, *controls, results.settings["loop"]])
    else:
        is_tested = heldout_report.is_complete(results, scores, [*loops, *controls])
    if not is_tested:
        return heldout_report.unfinished(title, [training])
    pairs = list(zip(loops, controls, strict=True))
    tested = _by_loss if is_by_loss else _by_accuracy
    return tested(title, results, scores, learned, pairs, first, training)


def _by_accuracy(
    title: str,
    results: Results,
    scores: SplitScores,
    learned: Learned,
    pairs: Pairs,
    first: dict[str, Training],
    training: Section,
) -> Page:
    loop, control = pairs[0]
    results, conclusion = conclude(results, loop, control)
    conclusion = replace(conclusion, doubt=learned.doubt)
    findings: dict[str, Any] = {"control": control, "control_gain": scores.gain(control).mean}
    lines = [
        f"Against the plain model: {in_points(results.tested(loop).accuracy.test.difference)}."
    ]
    if len(pairs) == 1:
        lines[0] += " The intervals leave out the variation between trainings."
    else:
        over_control = _over_seeds(results, pairs)
        over_plain = _over_seeds(results, [(loop, BASELINE) for loop, _ in pairs])
        change = over_control.difference
        findings["over_seeds"] = {"difference": change.value, "interval": change[1:]}
        lines.append(
            f"Over {len(pairs)} trainings a side: {in_points(change)} against the control, "
            f"and {in_points(over_plain.difference)} against the plain model."
        )
        if min(over_control.sign, over_plain.sign) < 1:
            conclusion = replace(conclusion, doubt="but is not shown to stay so over seeds")
    if spent := _spent(first):
        findings["training_flops"] = first["looped"].flops
        findings["control_training_flops"] = first["control"].flops
    step = _MORE_SEEDS if conclusion.is_ahead and len(pairs) == 1 else None
    tested = results.tested(loop, control)
    return heldout_report.page(
        title,
        results,
        verdict.on_accuracy(results, conclusion, tested, "the tuned loop", lines + spent, step),
        _curves(results, control) if learned.passes else [],
        [training, heldout_report.probabilities(results, scores, loop, control)],
        heldout_report.findings(results, scores, conclusion, loop, control) | findings,
        _PLANNED,
    )


def _by_loss(
    title: str,
    results: Results,
    scores: SplitScores,
    learned: Learned,
    pairs: Pairs,
    first: dict[str, Training],
    training: Section,
) -> Page:
    """The page of a tuning on plain text or conversations, which has no grades."""
    groups = results.settings["heldout_ids"]
    tokens = results.settings["passage_tokens"]  # that are scored in a group, on average

    def losses(name: str) -> np.ndarray:
        by_id = scores.table.scores[name]
        return np.array([-sum(by_id[id] for id in group) / tokens for group in groups])

    def change(sides: Pairs) -> stats.Paired:
        differences = np.array([losses(ours) - losses(theirs) for ours, theirs in sides])
        if not np.isfinite(differences).all():
            return stats.Paired(len(groups), stats.Estimate(np.inf), 1.0)
        return stats.over_seeds(differences) if len(sides) > 1 else stats.paired(differences[0])

    def in_nats(test: stats.Paired) -> str:
        return (
            f"{test.difference.value:+.3f} (interval {between(test.difference, '{:+.3f}'.format)})"
        )

    loop, control = pairs[0]
    over_control = change(pairs)
    over_plain = change([(name, PLAIN) for name, _ in pairs])
    control_over_plain = change([(name, PLAIN) for _, name in pairs])
    gains = -over_plain.sign, -over_control.sign, -control_over_plain.sign
    conclusion = Conclusion(*gains, doubt=learned.doubt)
    over = "from one training a side, so without their variation"
    if len(pairs) > 1:
        over = f"over {len(pairs)} trainings a side"
    difference = (
        f"Difference, in nats a token: {in_nats(over_control)} from its control and "
        f"{in_nats(over_plain)} from the plain model, {over}."
    )
    step = _MORE_SEEDS if conclusion.is_ahead and conclusion.doubt else _COMPARE

    names = {"the plain model": PLAIN, "the untrained loop": results.settings["loop"]}
    names |= {"the control": control, "the trained loop": loop}
    means = {name: float(losses(name).mean()) for name in names.values()}
    on_loss = "; ".join(f"{means[name]:.3f} for {label}" for label, name in names.items())
    lines = [f"Loss: {on_loss}.", difference, *_spent(first)]
    rows = [
        [label, f"{means[name]:.3f}", number(results.losses.get(name))]
        for label, name in names.items()
    ]
    caption = f"In nats a token, on {len(groups):,} held-out texts and on a page of English."
    table = Table(["model", "held-out loss", "prose loss"], [rows], caption)
    findings = {"best": loop, "control": control, **conclusion.as_json(), "loss": means}
    findings |= {
        "difference": over_control.difference.value,
        "interval": over_control.difference[1:],
    }
    return Page(
        title,
        verdict.heldout_opening(conclusion, "the trained loop", lines, step, by_loss=True),
        [],
        [Section("On the held-out texts", [table]), training._replace(folded=False)],
        [table],
        findings=findings,
    )


def _side(entry: Training) -> str:
    return "control" if entry.schedule == PLAIN else "looped"


def _spent(first: dict[str, Training]) -> list[str]:
    """A line on what each side's training cost. The first release did not count that."""
    loop, control = first["looped"], first["control"]
    if not (loop.flops and control.flops):
        return []
    ours, theirs = (with_prefix(flops, "FLOP") for flops in (loop.flops, control.flops))
    if control.layers:
        theirs += f", in {len(control.losses):,} updates of {len(control.layers)} layers"
    return [f"Training the loop took {ours}, and the control {theirs}."]


def _over_seeds(results: Results, pairs: Pairs) -> stats.Paired:
    differences = []
    for loop, other in pairs:
        both = paired_items(results.together[loop], results.together[other])
        in_order = [both[id] for id in sorted(both, key=str)]
        differences.append([ours.correct - theirs.correct for ours, theirs in in_order])
    test = stats.over_seeds(np.array(differences, float))
    possible = (None if bound is None else min(max(bound, -1), 1) for bound in test.difference[1:])
    return test._replace(difference=stats.Estimate(test.difference.value, *possible))


def _curves(results: Results, control: str) -> list[Figure]:
    """The first training's accuracy by passes: overall and, if the task has lengths, at each."""
    lines = results.naming.lines(results.methods).values()
    loops = [method for line in lines if len(line) > 1 for method in line]
    shown = [BASELINE, control, *loops, CONSTANT]
    figures = sections.curves(results, shown).figures()
    if len(results.outcomes) > 1:
        rows = [row for method in shown for row in results.rows if row.method == method]
        by_passes = sections.series(results.shown(rows), accuracy_of)
        caption = "Accuracy by length, at each number of passes."
        figures[1:1] = sections.by_length("passes-by-length", by_passes, sections.ACCURACY, caption)
    return figures


def _training(results: Results, first: dict[str, Training]) -> list[Block]:
    """The losses, the speed and any scales of each side's first training."""
    by_label = {results.naming.label(str(entry.result)): entry for entry in first.values()}
    unit = "a token" if any(entry.loss_unit == "token" for entry in first.values()) else "an item"
    axes = Axis("Update"), Axis(f"Loss, nats {unit}", "log")
    losses = {label: list(enumerate(entry.losses, 1)) for label, entry in by_label.items()}
    blocks: list[Block] = [
        Figure("training", "The loss on each update's items.", partial(plots.lines, losses, *axes))
    ]
    if marks := {label: entry.validation for label, entry in by_label.items() if entry.validation}:
        caption = "The loss on the validation items. Each side kept its weights at the lowest."
        blocks.append(Figure("validation", caption, partial(plots.lines, marks, *axes)))
    rows = []
    for label, entry in by_label.items():
        if speed := entry.tokens_a_second:
            updates = len(entry.losses)
            rows.append(
                [label, f"{updates:,}", f"{entry.best_update or updates:,}", f"{speed:,.0f}"]
            )
    if rows:
        header = ["method", "updates", "kept after", "tokens a second"]
        blocks.append(Table(header, [rows], "The first training of each side."))
    for label, entry in by_label.items():
        if entry.scales:
            attention, mlp = (list(enumerate(branch)) for branch in zip(*entry.scales, strict=True))
            branches = {"attention": attention, "MLP": mlp}
            draw = partial(plots.lines, branches, Axis("Step"), Axis("Scale"))
            blocks.append(Figure(f"scales-{_side(entry)}", f"The scales of {label}.", draw))
    return blocks

"""The page of `jaxloop tune`, and its findings."""

from collections.abc import Sequence

import numpy as np

from eval.analysis import stats
from eval.analysis.comparisons import paired_items
from eval.analysis.results import Results
from eval.methods import BASELINE, CONSTANT
from eval.report import plots, sections
from eval.report.page import Block, Figure, Page, Section, Table
from eval.report.plots import Axis
from eval.report.tables import accuracy_of, between, points
from eval.search import confirmation
from eval.search.confirmation import MORE_SEEDS, Claim, Conclusion, Learned, described, signed
from eval.search.evidence import PLAIN, Evidence, ScoreTable
from eval.search.text_report import healing
from eval.store.entries import Scores, Training
from jaxloop.schedule import Stack, recorded_schedule
from jaxloop.utils.units import with_prefix

_TWO_TESTS = (
    "Two tests of accuracy over all held-out items were fixed before they were seen: the loop "
    "against its control, and against the plain model. It must pass both, so neither is corrected."
)
_USE_LOOP = "give schedule.json to --loop, and check it on the other tasks that matter to you"
_USE_CONTROL = "use control.json, which repeats no layer and beats the plain model"
_KEEP_PLAIN = "keep the plain model, which tuning with no repeats is not shown to beat either"
_TITLES = {"scales": "Learned scales for", "lora": "A looped LoRA for", "map": "Learned maps for"}


def page(results: Results) -> Page:
    evidence = Evidence(results.settings, ScoreTable(results.folder.read(Scores)))
    learning = Learned(**results.settings.get("learning", {}))
    entries = sorted(results.folder.read(Training), key=lambda entry: entry.seed)
    controls = [entry for entry in entries if entry.schedule == PLAIN]
    loops = [entry for entry in entries if entry.schedule != PLAIN]
    names = [_name(entry, results) for entry in entries]
    first = {
        "control" if entry.schedule == PLAIN else "looped": entry
        for entry in entries
        if entry.seed == 0
    }
    parts = [Section("The training", _training(first) if first else [], folded=True)]
    is_trained = len(entries) == 2 * learning.seeds
    pairs = [
        (_name(loop, results), _name(control, results))
        for loop, control in zip(loops, controls, strict=False)
    ]
    conclusion = None
    if "passage_tokens" in results.settings:
        if is_trained and evidence.covers([*names, results.settings["loop"]]):
            opening, table, findings = healing(results, evidence, pairs, learning)
            opening.insert(-1, _spent(loops[0], controls[0]).strip())
            opening = list(filter(None, opening))
            parts.insert(0, Section("On the held-out texts", [table]))
            title = sections.title(results, _TITLES.get(learning.kind, "A trained loop for"))
            return Page(title, opening, parts, (), findings)
    elif is_trained and confirmation.is_complete(results, evidence, names):
        conclusion = _conclusion(results, evidence, pairs, learning, loops[0], controls[0])
    if conclusion and learning.passes:
        _, first_control = pairs[0]
        parts.insert(0, Section("The curve", _curve(results, first_control)))
    return confirmation.page(
        results, evidence, _TITLES.get(learning.kind, "A trained loop for"), conclusion, parts
    )


def _name(entry: Training, results: Results) -> str:
    """The name of the trained schedule. A folder from the first release has only its scales."""
    stack = Stack.recorded(results.settings["config"])
    return entry.result or str(recorded_schedule(entry.schedule, stack).with_scales(entry.scales))


def _conclusion(
    results: Results,
    evidence: Evidence,
    pairs: Sequence[tuple[str, str]],
    learning: Learned,
    first_loop: Training,
    first_control: Training,
) -> Conclusion:
    """What the held-out items say of the trained loop against its control and the plain model.

    `pairs` has the names of those two for each seed.
    """
    looped, control = pairs[0]
    results, verdict = confirmation.confirm(results, looped, control)
    results, beside_plain = confirmation.confirm(results, looped)
    # Ending a reply is part of what is trained, so a plain model that runs on is fairly beaten.
    gains = {"its control": confirmation.gain_of(verdict)}
    gains["the plain model"] = beside_plain.accuracy.gain
    claim = Claim("the tuned loop", gains, doubt=confirmation.doubt_of_one_training(learning))
    helps = results.verdict(control)
    findings = confirmation.findings(results, evidence, verdict) | {"control": control}
    findings["control_gain"] = evidence.gain(control).mean
    findings["control_confirmed"] = helps is not None and helps.accuracy.gain > 0
    said = f"Against the plain model: {_in_points(beside_plain.accuracy.test)}."
    if len(pairs) == 1:
        said += " The intervals leave out the variation between trainings."
    else:
        over_seeds = _over_seeds(results, pairs)
        over_plain = _over_seeds(results, [(loop, BASELINE) for loop, _ in pairs])
        change = over_seeds.difference
        findings["over_seeds"] = {"difference": change.value, "interval": change[1:]}
        said += (
            f" Over {len(pairs)} trainings a side: {_in_points(over_seeds)} against the control, "
            f"and {_in_points(over_plain)} against the plain model."
        )
        if min(over_seeds.sign, over_plain.sign) < 1:
            claim = claim._replace(doubt="but is not shown to stay so over seeds")
    findings["confirmed"] = claim.is_confirmed
    step = _USE_CONTROL if findings["control_confirmed"] else _KEEP_PLAIN
    if claim.is_ahead and len(pairs) == 1:
        step = MORE_SEEDS
    elif claim.is_ahead:
        step = _USE_LOOP if claim.is_confirmed else f"{step}, or try more --seeds on new items"
    *lines, last = confirmation.opening(results, verdict, claim, step)
    if spent := _spent(first_loop, first_control):
        findings["training_flops"] = first_loop.flops
        findings["control_training_flops"] = first_control.flops
        said += spent
    return Conclusion(
        results,
        [*lines, said, last],
        findings,
        {control: f"control, {control}", looped: f"looped, {looped}"},
        [_gains(evidence, control, looped), confirmation.temperature_control(evidence, looped)],
        _TWO_TESTS,
    )


def _spent(loop: Training, control: Training) -> str:
    """A sentence on what each side's training cost, after a space. The first release has none."""
    if not (loop.flops and control.flops):
        return ""
    ours, theirs = (with_prefix(flops, "FLOP") for flops in (loop.flops, control.flops))
    if control.layers:
        theirs += f", in {len(control.losses):,} updates of {len(control.layers)} layers"
    return f" Training the loop took {ours}, and the control {theirs}."


def _in_points(test: stats.Paired) -> str:
    return f"{points(test.difference.value)} points (interval {between(test.difference, points)})"


def _over_seeds(results: Results, pairs: Sequence[tuple[str, str]]) -> stats.Paired:
    differences = []
    for looped, control in pairs:
        both = paired_items(results.together[looped], results.together[control])
        in_order = [both[id] for id in sorted(both, key=str)]
        differences.append([ours.correct - theirs.correct for ours, theirs in in_order])
    return stats.over_seeds(np.array(differences, float))


def _curve(results: Results, control: str) -> list[Block]:
    """The first training's accuracy by passes: overall and, if the task has lengths, at each."""
    lines = results.naming.lines(results.methods).values()
    loops = [method for line in lines if len(line) > 1 for method in line]
    shown = [BASELINE, control, *loops, CONSTANT]
    blocks: list[Block] = [*sections.curves(results, shown).figures()]
    if len(results.outcomes) > 1:
        rows = [row for row in results.rows if row.method in shown]
        named = sections.series(rows, accuracy_of)
        by_passes = {}
        for method in shown:
            by_passes[results.naming.label(method)] = named[method]
        caption = "Accuracy by length, at each number of passes."
        blocks += sections.by_length("passes-by-length", by_passes, sections.ACCURACY, caption)
    return blocks


def _gains(evidence: Evidence, control: str, looped: str) -> str:
    return (
        "The control is trained with no repeats. In the log-probability of the right "
        f"answer it gains {signed(evidence.gain(control).mean)} over the plain model, and the "
        f"tuned loop {signed(evidence.gain(looped).mean)}. Only the difference is credited to "
        f"looping: {described(evidence.gain(looped, control))}, on {len(evidence.heldout):,} "
        "items. That interval covers the choice of items, and not the luck of one training."
    )


def _training(trained: dict[str, Training]) -> list[Block]:
    unit = "a token" if any(entry.loss_unit == "token" for entry in trained.values()) else "an item"
    axes = Axis("Update"), Axis(f"Loss, nats {unit}", "log")
    losses = {arm: [None, *entry.losses] for arm, entry in trained.items()}
    blocks: list[Block] = [
        Figure("training", "The loss on each update's items.", plots.lines(losses, *axes))
    ]
    if validated := {arm: entry.validation for arm, entry in trained.items() if entry.validation}:
        curves = {arm: [None] * marks[0][0] + _joined(marks) for arm, marks in validated.items()}
        caption = "The loss on the validation items. Each side kept its weights at the lowest."
        blocks.append(Figure("validation", caption, plots.lines(curves, *axes)))
    rows = [
        [
            arm,
            f"{len(entry.losses):,}",
            f"{entry.best_update or len(entry.losses):,}",
            f"{speed:,.0f}",
        ]
        for arm, entry in trained.items()
        if (speed := entry.tokens_a_second)
    ]
    if rows:
        header = ["side", "updates", "kept after", "tokens a second"]
        blocks.append(Table(header, [rows], "The first training of each side."))
    for arm, entry in trained.items():
        if not entry.scales:
            continue
        attention, mlp = zip(*entry.scales, strict=True)
        canvas = plots.lines({"attention": attention, "MLP": mlp}, Axis("Step"), Axis("Scale"))
        blocks.append(Figure(f"scales-{arm}", f"The learned scales: {arm}.", canvas))
    return blocks


def _joined(marks: Sequence[tuple[int, float]]) -> list[float | None]:
    """The line through these updates' values, at each update from the first to the last."""
    updates, values = zip(*marks, strict=True)
    return list(np.interp(range(updates[0], updates[-1] + 1), updates, values))

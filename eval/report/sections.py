"""The parts that the pages of several kinds of run share."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from eval.analysis.comparisons import ERROR as MEAN_ERROR
from eval.analysis.results import Results
from eval.analysis.stats import ALPHA, Estimate
from eval.analysis.summary import SummaryRow
from eval.analysis.verdicts import Verdict
from eval.grading.rule import accepted
from eval.methods import BASELINE, CONSTANT, is_variant
from eval.report import plots, tables
from eval.report.curve import Curves
from eval.report.page import Block, Figure, Folded, Quotes, Section, Table
from eval.report.plots import Axis
from eval.store.entries import Record
from eval.store.settings import model_name, task_name
from eval.tasks import by_letter

ACCURACY, ERROR = Axis("Accuracy", "share"), Axis("Mean absolute error", "error")
BARS = "Bars are 95% intervals, each for its own point."

_MOST_CHARACTERS = 3_000  # of a quoted text
_CHANGES = 10  # the most items shown that a loop fixed, and the most that it broke


def title(results: Results, what: str) -> str:
    return f"{what} {model_name(results.settings)}, on {task_name(results.settings)}"


def series(
    rows: Iterable[SummaryRow], estimate: Callable[[SummaryRow], Estimate | None]
) -> dict[str, list[tuple[float, Estimate | None]]]:
    """The estimates by length of each method that has any, with the constant guess last."""
    by_method: dict[str, list[tuple[float, Estimate | None]]] = {}
    for row in sorted(rows, key=lambda row: row.method == CONSTANT):
        by_method.setdefault(row.method, []).append((row.length or 0, estimate(row)))
    return {method: points for method, points in by_method.items() if any(dict(points).values())}


def by_length(
    name: str, estimates: plots.Series, axis: Axis, caption: str, like: Mapping[str, str] = {}
) -> list[Figure]:
    """A figure of the series against length, or of their intervals if there is one length."""
    if not estimates:
        return []
    if len({length for points in estimates.values() for length, _ in points}) > 1:
        draw = partial(plots.curves, estimates, Axis("Length"), axis, like=like)
    else:
        by_label = {label: value for label, [(_, value)] in estimates.items() if value}
        draw = partial(plots.intervals, by_label, axis)
    return [Figure(name, f"{caption} {BARS}", draw)]


def summary(results: Results, rows: Sequence[SummaryRow]) -> list[Block]:
    return [tables.summary_table(results.shown(rows))] if rows else []


def accuracy(results: Results, rows: Sequence[SummaryRow]) -> list[Figure]:
    estimates = series(results.shown(rows), tables.accuracy_of)
    return by_length("accuracy", estimates, ACCURACY, "The share of right answers.")


def errors(results: Results, rows: Sequence[SummaryRow]) -> list[Figure]:
    """The mean error, and each answer against its truth, if the task's errors compare."""
    if not (estimates := series(results.shown(rows), tables.error_of)):
        return []
    caption = "The error of the valid replies, which may be to different items for each method."
    figures = by_length("error", estimates, ERROR, caption)
    pairs: dict[str, list[tuple[float, float]]] = {}
    for row in rows:
        for outcome in results.outcomes[row.length][row.method].values():
            if isinstance(outcome.answer, float) and row.method != CONSTANT:
                label = results.naming.label(row.method)
                pairs.setdefault(label, []).append((float(outcome.truth), outcome.answer))
    if pairs:
        caption = (
            "Valid answers against the truth. A method that solves the task follows the dotted "
            "line; one that guesses lies flat."
        )
        figures.append(Figure("answers", caption, partial(plots.against_truth, pairs)))
    return figures


def comparisons(results: Results, planned: str = "") -> list[Block]:
    """A table for each method that others were tested against, after a note on `planned` tests."""
    if not results.comparisons:
        return []
    family = max(comparison.family for comparison in results.comparisons)
    blocks: list[Block] = [
        f"Intervals and p are corrected for this report's {family:,} comparisons, so the chance "
        f"that any claim is false is at most {ALPHA:.0%}. No evidence is not evidence of no "
        f"effect: an interval shows what is ruled out. {planned}"
    ]
    references = dict.fromkeys(comparison.subject.reference for comparison in results.comparisons)
    for reference in sorted(references, key=lambda method: method != BASELINE):
        against = [test for test in results.comparisons if test.subject.reference == reference]
        caption = "Pairs are the distinct items that both answered. Shares differ in points."
        if any(test.subject.measure == MEAN_ERROR for test in against):
            caption += " The error is over the pairs of valid replies."
            if reference == CONSTANT:
                caption += (
                    " For the commonest answer it is the median's, the least of any constant."
                )
        table = tables.comparison_table(against, caption, results.naming.label)
        blocks.append(Folded(f"Against {results.naming.label(reference)}", [table]))
    return blocks


def curves(results: Results, methods: list[str]) -> Curves:
    rows = results.overall(methods) if methods else []
    return Curves(rows, results.together, results.naming)


def cost(results: Results, methods: list[str], *, with_curves: bool = True) -> list[Block]:
    drawn = curves(results, methods)
    rows = results.shown(drawn.rows)
    if not rows:
        return []
    blocks: list[Block] = [
        "These are over the items that all the methods answered.",
        tables.summary_table(rows, tables.COST),
    ]
    if with_curves:
        blocks += drawn.figures()
    timed = {row.method: [(row.seconds, tables.accuracy_of(row))] for row in rows if row.seconds}
    if timed:
        draw = partial(plots.trend, timed, {}, Axis("Seconds an item", "log"), ACCURACY)
        caption = f"Accuracy against time: higher and further left is better. {BARS}"
        blocks.append(Figure("cost-seconds", caption, draw))
    return blocks


def samples(results: Results, rows: Sequence[SummaryRow], count: int) -> list[Block]:
    """The replies to the first `count` items of each length, whether right or wrong."""
    cells = {(row.method, row.length) for row in rows}
    by_item: dict[str | int, list[Record]] = {}
    for row in rows:
        for id in list(results.outcomes[row.length][CONSTANT])[:count]:
            by_item[id] = []
    for record in results.folder.records():
        is_shown = record.id in by_item and (record.method, record.length) in cells
        if is_shown and record.id in results.outcomes[record.length][record.method]:
            by_item[record.id].append(record)
    return [_sample(results, records) for records in by_item.values() if records]


def changes(results: Results, verdicts: Iterable[Verdict]) -> Section:
    """The first of the items that each schedule made right, and of those that it made wrong."""
    groups = []
    for verdict in verdicts:
        for what, ids in (("fixed", verdict.fixed), ("broke", verdict.broken)):
            if ids and is_variant(verdict.method):
                groups.append((verdict.accuracy.subject, what, ids))
    shown = {id for _, _, ids in groups for id in ids[:_CHANGES]}
    records = {
        (record.method, record.id): record
        for record in results.folder.records()
        if record.id in shown
    }
    blocks: list[Block] = []
    for subject, what, ids in groups:
        quoted: list[Block] = []
        for id in ids[:_CHANGES]:
            pair = [records[subject.reference, id], records[subject.method, id]]
            quoted.append(_sample(results, pair, whole=False))
        if len(ids) > _CHANGES:
            quoted.append(f"These are the first {_CHANGES}. verdict.json has all their ids.")
        title = f"{results.naming.label(subject.method)} {what} {len(ids):,}"
        blocks.append(Folded(title, quoted))
    return Section("The items that each schedule fixed and broke", blocks, folded=True)


def _sample(results: Results, records: Sequence[Record], *, whole: bool = True) -> Quotes:
    """One item, its answer and each record's reply.

    It quotes the `whole` prompt, or else only the item's own part of it.
    """
    first = records[0]
    label = results.naming.label
    texts = [("Input", first.input)]
    if whole:
        texts = [(f"The prompt of {label(first.method)}", first.prompt)]
    if choices := by_letter(first.choices or ()):
        texts.append(("Choices", "\n".join(f"{name}. {text}" for name, text in choices.items())))
    texts.append(("The answer", " | ".join(map(str, accepted(first.target)))))
    for record in records:
        outcome = results.outcomes[record.length][record.method][record.id]
        notes = ["right" if outcome.correct else "wrong" if outcome.valid else "invalid"]
        if outcome.valid:
            how = "the likeliest is" if record.scores else "read as"
            notes.append(f"{how} {_cut(repr(record.prediction), 60)}")
        if record.finish == "length":
            notes.append("cut off")
        if outcome.chains > 1:
            notes.append(f"one of {outcome.chains} chains")
        texts.append((f"{label(record.method)}: {', '.join(notes)}", record.reply))
    shortened = [(heading, _cut(text, _MOST_CHARACTERS)) for heading, text in texts]
    return Quotes(f"Item {first.id}", shortened)


def provenance(results: Results) -> Section:
    run, settings = results.run, results.settings
    facts = {
        "model": " at ".join(filter(None, (settings["model"], settings["revision"]))),
        "weights": ", ".join(filter(None, (settings["dtype"], settings["quantize"]))),
        "devices": f"{run['devices']} x {run['device_kind']}, {run['mesh']}",
        "started": run["started"],
        "versions": ", ".join(f"{name} {version}" for name, version in run["versions"].items()),
    }
    commands = [("The command", command) for command in run["commands"]]
    brief = {name: value for name, value in settings.items() if name != "fitted_on"}
    everything = Quotes("", [("run.json", json.dumps(brief, indent=2, ensure_ascii=False))])
    return Section(
        "How this was run",
        [
            Quotes("", commands) if commands else "It was run from Python.",
            Table(["", "at the first start"], [list(facts.items())], words=2, wraps=True),
            Folded("Every setting, with the prompts", [everything]),
        ],
        folded=True,
    )


def _cut(text: str, most: int) -> str:
    """The text, with its middle left out if it has over `most` characters."""
    half = most // 2
    more = len(text) - most
    return text if more <= 0 else f"{text[:half]} [{more:,} characters left out] {text[-half:]}"

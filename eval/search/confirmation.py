"""The part of the page that a sweep and a tuning share: what the held-out items say."""

from collections.abc import Mapping
from typing import Any

from eval.comparisons import ACCURACY
from eval.methods import BASELINE
from eval.report import sections, verdict
from eval.report.page import Block, Section, Table
from eval.report.tables import between, number, percent
from eval.results import Results
from eval.search.evidence import PLAIN, Evidence, Gain, ScoreTable

UNFINISHED = [
    "Unfinished: nothing is confirmed yet.",
    "Run the same command to carry on. A score on the search items is never evidence of a gain.",
]


def signed(nats: float) -> str:
    return number(nats, "+")


def described(gain: Gain) -> str:
    if gain.test.difference.low is None:
        return f"{signed(gain.mean)} nats an item, from too few items for an interval"
    interval = between(gain.test.difference, signed)
    return f"{signed(gain.mean)} nats an item (95% interval {interval}, p = {gain.test.p:.2g})"


def flattening(evidence: Evidence, name: str) -> str:
    """Whether a temperature explains the gain."""
    beyond = evidence.gain(name, ScoreTable.TEMPERED)
    text = (
        f"With only a temperature of {evidence.table.temperature:.3g}, fitted on the search items, "
        f"the plain model gains {signed(evidence.gain(ScoreTable.TEMPERED).mean)}. "
    )
    if beyond.test.sign > 0:
        return f"{text}{name} beats that by {described(beyond)}."
    doubt = ", so it may only have made the model more or less sure of itself"
    return f"{text}{name} is not shown to beat that{doubt * (evidence.gain(name).mean > 0)}."


def accuracies(results: Results) -> dict[str, float]:
    return (
        {row.method: row.accuracy for row in results.overall(results.methods)}
        if results.rows
        else {}
    )


def generated(results: Results, name: str) -> list[str]:
    if name not in results.methods:
        return verdict.unfinished(results)
    return [f"Generated answers of {verdict.account(results, name)}", *verdict.unfinished(results)]


def answers_improve(results: Results, name: str) -> bool:
    found = verdict.against(results, name, BASELINE)
    return any(each.gain > 0 and each.subject.measure == ACCURACY for each in found)


def findings(results: Results, evidence: Evidence, name: str, over: str = PLAIN) -> dict[str, Any]:
    return evidence.findings(name, over) | {"accuracy": accuracies(results)}


def heldout_sections(
    results: Results, evidence: Evidence, arms: Mapping[str, str]
) -> list[Section]:
    """`arms` gives a label for each schedule that was compared."""
    right, lines = accuracies(results), []
    tempered = {ScoreTable.TEMPERED: f"plain, at temperature {evidence.table.temperature:.3g}"}
    for name, label in ({PLAIN: "plain"} | tempered | dict(arms)).items():
        gain, share = evidence.gain(name), right.get(name if name in arms else BASELINE)
        change = [signed(gain.mean), between(gain.test.difference, signed)]
        lines.append(
            [
                label,
                number(evidence.table.mean(name, evidence.heldout)),
                *(["-", "-"] if name == PLAIN else change),
                "-" if share is None else percent(share),
            ]
        )
    header = ["model", "log-probability", "gain", "95% interval", "generated accuracy"]
    caption = (
        f"Means over the {len(evidence.heldout):,} held-out items, in nats for the right answer. "
        "A temperature changes no greedy reply."
    )
    answers: list[Block] = [
        *sections.quality(results, results.rows),
        *sections.comparisons(results, folded=True),
        *verdict.caveat(results),
    ]
    return [
        Section("On the held-out items", [Table(header, [lines], caption)]),
        Section("Generated answers", answers),
        Section("The first replies", sections.samples(results, results.rows, 2)),
    ]

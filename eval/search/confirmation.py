"""The page of a search, a sweep or a tuning, which leads with what the held-out items say."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from eval.analysis.results import Analysis, Results
from eval.analysis.verdicts import Standing, Verdict
from eval.methods import BASELINE
from eval.report import accounts, sections, verdict
from eval.report.page import Block, Page, Section, Table
from eval.report.tables import between, number, percent
from eval.search.evidence import PLAIN, Evidence, Gain
from eval.store.entries import TEMPERED
from jaxloop.schedule import SCALES

A = TypeVar("A", bound=Analysis)

MORE_SEEDS = "repeat it with --seeds 3 in a new folder, since one training may be lucky"
_UNFINISHED = [
    "Unfinished: nothing is confirmed yet.",
    "Next: run the same command to carry on. A score on the search items is no evidence of a gain.",
]
_ONE_TEST = (
    "The one test that may confirm, of accuracy over all held-out items, was fixed before they "
    "were seen. It has its own 95% interval, with no correction."
)


class Learned(NamedTuple):
    """What a tuning's settings say that it learned."""

    kind: str = SCALES  # or several, with commas between
    rank: int | None = None
    passes: Sequence[int] | None = None
    seeds: int = 1


class Conclusion(NamedTuple):
    """What the held-out items say of a finished search, sweep or tuning."""

    results: Results  # with the tests that were fixed in advance
    opening: list[str]
    findings: dict[str, Any]
    arms: Mapping[str, str]  # a label for each schedule that was compared
    gains: Sequence[str]  # sentences on the log-probability of the right answers
    planned: str = _ONE_TEST


def is_complete(results: Results, evidence: Evidence, names: Sequence[str]) -> bool:
    """Whether these schedules and the plain model have scored and answered all held-out items."""
    answered = (results.together.get(method, {}).keys() for method in (BASELINE, *names))
    return evidence.covers(names) and all(ids >= set(evidence.heldout) for ids in answered)


def confirm(results: A, name: str, reference: str = BASELINE, family: int = 1) -> tuple[A, Verdict]:
    """Plan the test of `name` against `reference`, and return the new results and its verdict.

    `family` is the number of tests that may confirm the search, of which this is one.
    """
    results = results.with_planned(name, reference, family)
    tested = results.verdict(name, reference)
    assert tested is not None
    return results, tested


def is_confirmed(tested: Verdict) -> bool:
    return gain_of(tested) > 0


class Claim(NamedTuple):
    """Whether a schedule beat all that it had to, on the held-out items."""

    name: str
    gains: Mapping[str, int]  # by what it had to beat: 1 if shown better, -1 if worse, and else 0
    wording: tuple[str, str] = ("more right answers", "fewer right answers")
    doubt: str = ""  # why it is not confirmed even if it is ahead

    @property
    def is_ahead(self) -> bool:
        return all(gain > 0 for gain in self.gains.values())

    @property
    def is_confirmed(self) -> bool:
        return self.is_ahead and not self.doubt

    @property
    def headline(self) -> str:
        better, worse = self.wording
        ahead = f"gives {better} than {' and '.join(self.gains)} on held-out items"
        if self.is_confirmed:
            return f"Confirmed: {self.name} {ahead}."
        if self.is_ahead:
            return f"Not confirmed: {self.name} is ahead, {self.doubt}. It {ahead}."
        other = min(self.gains, key=self.gains.__getitem__)
        gives = f"gives {worse}" if self.gains[other] else f"is not shown to give {better}"
        return f"Not confirmed: {self.name} {gives} than {other} on held-out items."


def opening(results: Results, tested: Verdict, claim: Claim, step: str) -> list[str]:
    """The page's first lines: the claim's headline, the figures of `tested` and the next step."""
    headline = claim.headline
    if tested.outcome is Standing.NOT_MEASURED:
        headline = f"{verdict.not_measured(tested)} Not confirmed: {claim.name}."
    elif claim.is_ahead:
        headline += verdict.note_on_guessing(results, [tested.method])
    sides = "plain"
    if tested.accuracy.subject.reference != BASELINE:
        sides = f"with its control; {percent(accuracies(results)[BASELINE])} plain"
    step = verdict.first_step(results) or tested.remedy or step
    return [headline, *verdict.figures(results, tested, claim.name, sides), f"Next: {step}."]


def gain_of(tested: Verdict) -> int:
    return 0 if tested.outcome is Standing.NOT_MEASURED else tested.accuracy.gain


def doubt_of_one_training(learning: Learned) -> str:
    return "but from one seed" if learning.seeds == 1 and learning.kind != SCALES else ""


def signed(nats: float) -> str:
    return number(nats, "+")


def described(gain: Gain) -> str:
    if not math.isfinite(gain.mean):
        return "undefined, because of an overflow"
    if gain.test.difference.low is None:
        return f"{signed(gain.mean)} nats an item, from too few items for an interval"
    interval = between(gain.test.difference, signed)
    return f"{signed(gain.mean)} nats an item (95% interval {interval}, p = {gain.test.p:.2g})"


def temperature_control(evidence: Evidence, name: str) -> str:
    """Two sentences on whether a fitted temperature alone explains the gain of the loop `name`."""
    beyond = evidence.gain(name, TEMPERED)
    text = (
        f"With only a temperature of {evidence.table.temperature:.3g}, fitted on the search items, "
        f"the plain model gains {signed(evidence.gain(TEMPERED).mean)}. "
    )
    if beyond.test.sign > 0:
        return f"{text}The loop beats that by {described(beyond)}."
    doubt = ""
    if evidence.gain(name).mean > 0:
        doubt = ", so it may only have made the model more or less sure of itself"
    return f"{text}The loop is not shown to beat that{doubt}."


def accuracies(results: Results) -> dict[str, float]:
    if not results.rows:
        return {}
    return {row.method: row.accuracy for row in results.overall(results.methods)}


def findings(results: Results, evidence: Evidence, tested: Verdict) -> dict[str, Any]:
    subject = tested.accuracy.subject
    reference = PLAIN if subject.reference == BASELINE else subject.reference
    scores = evidence.findings(subject.method, reference)
    return scores | {"confirmed": is_confirmed(tested), "accuracy": accuracies(results)}


def page(
    results: Results,
    evidence: Evidence,
    what: str,
    conclusion: Conclusion | None,
    search_sections: Sequence[Section],
) -> Page:
    """The whole page. `what` opens its title. `search_sections` say how schedules were found."""
    title = sections.title(results, what)
    if conclusion is None:
        return Page(title, _UNFINISHED, search_sections)
    results = conclusion.results
    summary, *details = _heldout_sections(results, evidence, conclusion)
    parts = [summary, *search_sections, *details]
    return Page(title, conclusion.opening, parts, results.verdicts, conclusion.findings)


def _heldout_sections(
    results: Results, evidence: Evidence, conclusion: Conclusion
) -> list[Section]:
    arms = conclusion.arms
    accuracy = accuracies(results)
    labels = {PLAIN: "plain", TEMPERED: f"plain, at temperature {evidence.table.temperature:.3g}"}
    labels.update(arms)
    lines = []
    for name, label in labels.items():
        gain = evidence.gain(name)
        share = accuracy.get(name if name in arms else BASELINE)
        change = [signed(gain.mean), between(gain.test.difference, signed)]
        lines.append(
            [
                label,
                number(evidence.table.mean(name, evidence.heldout)),
                *(["-", "-"] if name == PLAIN else change),
                "-" if share is None else percent(share),
            ]
        )
    header = ["model", "log-probability", "gain", "95% interval", "accuracy"]
    caption = (
        f"Means over the {len(evidence.heldout):,} held-out items, in nats for the right answer "
        "or, among choices that are scored, for its share. This guides the search, and confirms "
        "nothing. The row with a temperature has the plain model's accuracy."
    )
    probability: list[Block] = [*conclusion.gains, Table(header, [lines], caption)]
    paired: list[Block] = [
        *(accounts.account(results, name) for name in arms),
        *accounts.caveat(results),
        conclusion.planned,
        *sections.comparisons(results, folded=True),
    ]
    return [
        Section("On the held-out items", sections.summary(results.labelled(results.rows))),
        Section("The right answer's probability", probability, folded=True),
        Section("Figures", sections.figures(results, results.rows), folded=True),
        Section("Paired comparisons", paired, folded=True),
        sections.changes(results, results.verdicts),
        Section("The first replies", sections.samples(results, results.rows, 2), folded=True),
    ]

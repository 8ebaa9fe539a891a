"""Comparisons -> what they show of each method. Every claim here rests on a paired test."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from statistics import fmean
from typing import Any

from eval.analysis import stats
from eval.analysis.comparisons import ACCURACY, ERROR, VALID, Comparison, paired_items
from eval.analysis.outcomes import Items, Outcome
from eval.methods import is_reasoning


class Finding(StrEnum):
    """What comparisons may find, from the best to the worst."""

    BETTER = "better"
    CLOSER = "closer"
    MIXED = "mixed"
    NO_EVIDENCE = "no evidence"
    NOT_MEASURED = "not measured"
    WORSE = "worse"


MANY_CUT_OFF = 0.25  # a share of a method's items
WORTH_DETECTING = 0.05  # a difference in accuracy
_CHANGES = {  # a measure and the sign of its gain -> what a method then gives
    (ACCURACY, 1): "more right answers",
    (ACCURACY, -1): "fewer right answers",
    (ERROR, 1): "a lower error",
    (ERROR, -1): "a higher error",
    (VALID, -1): "fewer readable replies",
}


@dataclass(frozen=True)
class Verdict:
    """One method against another, on the distinct items that both answered."""

    outcome: Finding
    accuracy: Comparison  # over all lengths
    fixed: list[str | int]
    broken: list[str | int]
    detectable: float | None
    where: str  # as in " at length 60", if only some lengths show more right answers
    reason: str
    remedy: str = ""  # what to do about replies that give no answer
    overflowed: int = 0  # the items on which either side overflowed
    left_out: int = 0  # the items that either side was fitted or chosen on
    on_controls: str = ""  # a sentence on the controls that it had to beat, if it has any

    @property
    def method(self) -> str:
        return self.accuracy.subject.method

    @property
    def items_needed(self) -> int | None:
        """How many items would detect WORTH_DETECTING, if the sides disagree as often as here.

        It is None if they never disagreed.
        """
        if not (disagreeing := len(self.fixed) + len(self.broken)):
            return None
        share = disagreeing / self.accuracy.test.n
        return stats.pairs_needed(WORTH_DETECTING, share, self.accuracy.family)

    def as_json(self) -> dict[str, Any]:
        test = self.accuracy.test
        return {
            "method": self.method,
            "outcome": self.outcome.value,
            "n": test.n,
            "fixed": len(self.fixed),
            "broken": len(self.broken),
            "difference": test.difference.value,
            "interval": [test.difference.low, test.difference.high],
            "detectable": self.detectable,
            "items_needed": self.items_needed,
            "reason": f"{self.reason}; {self.remedy}." if self.remedy else f"{self.reason}.",
            "accuracy": self.accuracy.ours,
            "baseline_accuracy": self.accuracy.theirs,
            "overflowed": self.overflowed,
            "left_out": self.left_out,
            "fixed_ids": self.fixed,
            "broken_ids": self.broken,
        }


def widest(comparisons: Iterable[Comparison]) -> dict[str, Comparison]:
    """For each measure, the comparison over all lengths, which is the last of its kind."""
    return {comparison.subject.measure: comparison for comparison in comparisons}


def finding_of(comparisons: Sequence[Comparison]) -> Finding:
    """What a method's comparisons with one reference show, taken together.

    Fewer valid replies count against a method, but more of them alone do not count for it.
    """
    gains = {comparison.subject.measure for comparison in comparisons if comparison.gain > 0}
    gains.discard(VALID)
    if any(comparison.gain < 0 for comparison in comparisons):
        return Finding.MIXED if gains else Finding.WORSE
    if ACCURACY in gains:  # perhaps at one length, and undone at the others
        overall = widest(comparisons)[ACCURACY]
        return Finding.BETTER if overall.ours > overall.theirs else Finding.MIXED
    return Finding.CLOSER if gains else Finding.NO_EVIDENCE


def judge(
    comparisons: Sequence[Comparison],
    ours: Items,
    theirs: Items,
    flag: str,
    limit_flag: str,
    left_out: int,
    label: Callable[[str], str],
) -> Verdict:
    """The verdict from all comparisons of two methods.

    `flag` is the command-line flag to suggest if their replies cannot be read, and `limit_flag` if
    direct replies are cut off. `label` gives the name by which a reader knows a method.
    """
    pairs = paired_items(ours, theirs)
    overall = widest(comparisons)
    fixed = [id for id, (our, their) in pairs.items() if our.correct and not their.correct]
    broken = [id for id, (our, their) in pairs.items() if their.correct and not our.correct]
    accuracy = overall[ACCURACY]
    outcome = finding_of(comparisons)
    detectable = stats.detectable(len(pairs), len(fixed) + len(broken), accuracy.family)
    gaining = [
        comparison.subject.scope
        for comparison in comparisons
        if (comparison.subject.measure, comparison.gain) == (ACCURACY, 1)
    ]
    where = f" at length {', '.join(map(str, gaining))}" if gaining and accuracy.gain < 1 else ""
    reason = _reason(comparisons, outcome)
    if outcome is Finding.BETTER:
        reason += where

    # Replies that give no answer call for a remedy, and may leave nothing measured.
    sides = {
        accuracy.subject.method: [our for our, _ in pairs.values()],
        accuracy.subject.reference: [their for _, their in pairs.values()],
    }
    remedy = ""
    if token_limits := _short_limits(sides, limit_flag):
        remedy = f"raise {token_limits}, which cut off many replies before their answer"
    if overflowed := sum(our.overflowed or their.overflowed for our, their in pairs.values()):
        remedy = (
            "weaken the schedule so that it does not overflow; jaxloop trace shows where it does"
        )
    if mostly_cut := [label(name) for name, side in sides.items() if is_mostly_cut_off(side)]:
        outcome, where = Finding.NOT_MEASURED, ""
        reason = f"Most replies of {' and '.join(mostly_cut)} were cut off with no answer"
    if outcome is Finding.NO_EVIDENCE and 2 * overflowed > len(pairs):
        outcome, reason = Finding.NOT_MEASURED, "The model overflowed on most items"
    if outcome is Finding.NO_EVIDENCE:
        if all(fmean(item.valid for item in side) < 0.5 for side in sides.values()):
            outcome, reason = Finding.NOT_MEASURED, "Most replies of both sides give no answer"
        elif not (accuracy.ours or accuracy.theirs or ERROR in overall):
            outcome, reason = Finding.NOT_MEASURED, "Neither side is ever right"
        if outcome is Finding.NOT_MEASURED:
            if remedy:
                remedy += f", or change {flag}"
            else:
                remedy = f"read the replies, and change {flag}"
    return Verdict(
        outcome, accuracy, fixed, broken, detectable, where, reason, remedy, overflowed, left_out
    )


def beside_controls(verdict: Verdict, controls: Mapping[str, Verdict | None]) -> Verdict:
    """The verdict against the baseline, in which a gain stands only if it beats every control."""
    if not controls or verdict.outcome not in (Finding.BETTER, Finding.CLOSER):
        return verdict
    tested = {name: found for name, found in controls.items() if found}
    beaten = [name for name, found in tested.items() if found.outcome is Finding.BETTER]
    unbeaten = [name for name in controls if name not in beaten]
    if missing := [name for name in controls if name not in tested]:
        sentence = f"Its control, {missing[0]}, has not been run."
    else:
        accuracy = {name: tested[name].accuracy.theirs for name in unbeaten or controls}
        best = max(accuracy, key=accuracy.__getitem__)
        result = "is not shown to beat" if unbeaten else "also beats"
        sentence = f"It {result} contrast with no loop: {accuracy[best]:.0%} with {best}."
    if not unbeaten:
        return replace(verdict, on_controls=sentence)
    sentence = f"It does better than the baseline, but its contrast may be the cause. {sentence}"
    reason = sentence.removesuffix(".")
    return replace(
        verdict, outcome=Finding.NO_EVIDENCE, where="", reason=reason, on_controls=sentence
    )


def cut_off_share(outcomes: Iterable[Outcome]) -> float:
    """The share of items that have no answer because their token limit was reached."""
    return fmean(
        outcome.cut_off > 0 and not (outcome.valid or outcome.overflowed) for outcome in outcomes
    )


def is_mostly_cut_off(outcomes: Iterable[Outcome]) -> bool:
    """Whether a comparison with these would measure their token limit, and not their method."""
    return cut_off_share(outcomes) > 0.5


def changes(comparisons: Sequence[Comparison]) -> dict[str, Comparison]:
    """What a method is shown to give, as in "a lower error", and the widest test that shows it."""
    shown = {
        (comparison.subject.measure, comparison.gain): comparison for comparison in comparisons
    }
    return {text: shown[change] for change, text in _CHANGES.items() if change in shown}


def _reason(comparisons: Sequence[Comparison], outcome: Finding) -> str:
    if outcome is Finding.NO_EVIDENCE:
        return "The items that it fixed and broke are within what chance would give"
    caveats = {
        Finding.CLOSER: ", but is not shown to be right more often",
        Finding.MIXED: ", and is not better throughout",
    }
    return f"It gives {' and '.join(changes(comparisons))}{caveats.get(outcome, '')}"


def _short_limits(sides: Mapping[str, Sequence[Outcome]], limit_flag: str) -> str:
    """The flags of the token limits that left a good share of a method's replies with no answer."""
    flags = {
        "--cot-tokens" if is_reasoning(method) else limit_flag
        for method, side in sides.items()
        if cut_off_share(side) > MANY_CUT_OFF
    }
    return " and ".join(sorted(flags))

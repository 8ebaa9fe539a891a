"""Outcomes -> every paired comparison of a report, corrected as one family."""

from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import Literal, NamedTuple

import numpy as np

from eval.analysis import stats
from eval.analysis.outcomes import Items, Outcome, Outcomes, distinct, has_one_scale, pooled
from eval.methods import BASELINE, CONSTANT, COT
from eval.naming import Naming

ALL: Literal["all"] = "all"  # the lengths together
Scope = int | None | Literal["all"]

ACCURACY, ERROR, VALID = "accuracy", "error", "valid share"
_MEASURES: dict[str, Callable[[Outcome], float | None]] = {
    ACCURACY: lambda outcome: outcome.correct,
    ERROR: lambda outcome: outcome.error,
    VALID: lambda outcome: outcome.valid,
}
# A reference -> the measures on which methods are compared with it.
_AGAINST = {BASELINE: (ACCURACY, ERROR, VALID), COT: (ACCURACY, ERROR), CONSTANT: (ACCURACY, ERROR)}


class Subject(NamedTuple):
    method: str
    reference: str
    scope: Scope
    measure: str


class Comparison(NamedTuple):
    subject: Subject
    ours: float  # this and `theirs` are means over the paired items
    theirs: float
    test: stats.Paired
    family: int  # the number of tests that it is corrected for

    @property
    def gain(self) -> int:
        """1 if the method is shown to be better, -1 if worse, and else 0."""
        return -self.test.sign if self.subject.measure == ERROR else self.test.sign


def compare(*runs: Outcomes, namings: Sequence[Naming] = ()) -> list[list[Comparison]]:
    """The comparisons of each run, all under one Bonferroni correction."""
    named = zip_longest(runs, namings)
    by_run = [list(_pairings(outcomes, naming or Naming())) for outcomes, naming in named]
    family = sum(map(len, by_run))
    return [[_tested(*pairing, family) for pairing in pairings] for pairings in by_run]


def planned(outcomes: Outcomes, method: str, reference: str, family: int) -> Comparison:
    """The comparison of accuracy over all lengths, as one of `family` tests fixed in advance."""
    together = pooled(outcomes)
    first_length, *other_lengths = outcomes
    scope: Scope = ALL if other_lengths else first_length
    pairs = paired_items(together[method], together[reference]).values()
    values = np.array([[ours.correct, theirs.correct] for ours, theirs in pairs], float)
    return _tested(Subject(method, reference, scope, ACCURACY), values, family)


def paired_items(ours: Items, theirs: Items) -> dict[str | int, tuple[Outcome, Outcome]]:
    """The items that both methods answered. A question that is asked twice counts once."""
    both = distinct({id: outcome for id, outcome in ours.items() if id in theirs})
    return {id: (outcome, theirs[id]) for id, outcome in both.items()}


def _tested(subject: Subject, pairs: np.ndarray, family: int) -> Comparison:
    ours, theirs = pairs[:, 0], pairs[:, 1]
    test = stats.paired(ours - theirs, family, binary=subject.measure != ERROR)
    return Comparison(subject, float(ours.mean()), float(theirs.mean()), test, family)


def _pairings(outcomes: Outcomes, naming: Naming) -> Iterator[tuple[Subject, np.ndarray]]:
    """Each comparison to make, with its values as [items, 2]: the method's and the reference's."""
    together = pooled(outcomes)
    tested = {ACCURACY, VALID, ERROR} if has_one_scale(outcomes) else {ACCURACY, VALID}
    for method, items in together.items():
        controls = dict.fromkeys(naming.controls(method), (ACCURACY,))
        for reference, measures in (_AGAINST | controls).items():
            if method in (reference, CONSTANT) or (method, reference) == (BASELINE, COT):
                continue
            scopes: list[tuple[Scope, Items, Items]] = [
                (length, methods[method], methods[reference])
                for length, methods in outcomes.items()
                if method in methods and reference in methods
            ]
            if len(scopes) > 1:
                scopes.append((ALL, items, together[reference]))
            for scope, ours, theirs in scopes:
                both = paired_items(ours, theirs)
                for measure in filter(tested.__contains__, measures):
                    values = (list(map(_MEASURES[measure], pair)) for pair in both.values())
                    if pairs := [pair for pair in values if None not in pair]:
                        yield Subject(method, reference, scope, measure), np.array(pairs, float)

"""Comparisons -> plain words. Every claim here rests on a corrected test."""

from collections.abc import Iterable, Sequence
from enum import Enum

from eval.comparisons import ACCURACY, ALL, ERROR, VALID, Comparison
from eval.methods import BASELINE, CONSTANT, COT, is_loop
from eval.report.tables import between, shown_as
from eval.results import Results
from eval.stats import ALPHA


class Standing(Enum):
    BETTER = "better than"
    WORSE = "worse than"
    MIXED = "in part better and in part worse than"
    NO_EVIDENCE = "no evidence of a difference from"


def against(results: Results, method: str, reference: str) -> list[Comparison]:
    return [each for each in results.comparisons if each.subject[:2] == (method, reference)]


def standing(comparisons: Iterable[Comparison]) -> Standing:
    """Fewer valid replies count against a method, but more of them alone do not count for it."""
    gains = {each.gain for each in comparisons if (each.subject.measure, each.gain) != (VALID, 1)}
    if 1 in gains:
        return Standing.MIXED if -1 in gains else Standing.BETTER
    return Standing.WORSE if -1 in gains else Standing.NO_EVIDENCE


def beats_constant(results: Results, method: str) -> bool:
    return standing(against(results, method, CONSTANT)) is Standing.BETTER


def headline(results: Results) -> str:
    loops = [m for m in results.methods if is_loop(m) and against(results, m, BASELINE)]
    if not loops:
        held = "both the baseline and a loop" if results.rows else "any method"
        return f"No verdict on looping: no item has a record under {held}."
    found = {loop: standing(against(results, loop, BASELINE)) for loop in loops}
    better, worse, mixed = (
        [loop for loop in loops if found[loop] is each]
        for each in (Standing.BETTER, Standing.WORSE, Standing.MIXED)
    )
    guess = "" if any(beats_constant(results, m) for m in better or loops) else "a constant guess"

    def some(which: list[str]) -> str:
        return "looping" if which == loops else f"{len(which)} of the {len(loops)} loops"

    if better:
        text = f"Better: {some(better)} beat the baseline"
        return f"{text}, but {guess} does as well." if guess else f"{text} and a constant guess."
    if mixed:
        text = (
            f"Mixed: {some(mixed)} did better than the baseline in some ways, and worse in others."
        )
    elif worse == loops:
        text = "Worse: looping did worse than the baseline."
    else:
        text = "No evidence that looping helps" + (f"; {some(worse)} did worse." if worse else ".")
    return f"{text} {guess.capitalize()} does as well." if guess else text


def account(results: Results, method: str) -> str:
    """A paragraph on one method."""
    sentences = []
    if comparisons := against(results, method, BASELINE):
        sentences += [contrast(comparisons, "the baseline"), *figures(comparisons)]
        sentences += _invalid(comparisons)
    if comparisons := against(results, method, COT):
        sentences.append(contrast(comparisons, "chain of thought"))
    sentences.append(_beside_constant(against(results, method, CONSTANT)))
    rows = [row for row in results.rows if row.method == method]
    if cut := sum(row.cut_off for row in rows):
        total = sum(row.chains for row in rows)
        sentences.append(f"The token budget cut off {cut:,} of its {total:,} replies.")
    text = " ".join(sentences)
    return f"{method}: {text[0].lower()}{text[1:]}"


def contrast(comparisons: Sequence[Comparison], reference: str) -> str:
    found = standing(comparisons)
    where = "" if found is Standing.NO_EVIDENCE else f" ({_where(comparisons)})"
    return f"{found.value.capitalize()} {reference}{where}."


def figures(comparisons: Sequence[Comparison]) -> list[str]:
    """Accuracy and error, at the widest scope."""
    sentences = []
    for measure, each in _widest(comparisons).items():
        (value, change), (n, difference, _) = shown_as(each), each.test
        items = f"the {n:,} that both answered validly" if measure == ERROR else f"{n:,} items"
        name, unit = ("Mean error", "") if measure == ERROR else ("Accuracy", " points")
        size = f"; the interval of the difference is {between(difference, change)}{unit}"
        size = ", which are too few to compare" if difference.low is None else size
        sentences.append(
            f"{name} is {value(each.ours)} against {value(each.theirs)} on {items}{size}."
        )
    return sentences


def caveat(*results: Results) -> list[str]:
    family = sum(len(each.comparisons) for each in results)
    text = (
        f"Claims and their intervals are corrected for this report's {family:,} comparisons, so "
        f"the chance that any claim is false is at most {ALPHA:.0%}. No evidence is not evidence "
        "of no effect: an interval shows what is ruled out."
    )
    return [text] if family else []


def unfinished(*results: Results) -> list[str]:
    done, asked = map(sum, zip(*(each.progress for each in results), strict=True))
    text = (
        f"This run is unfinished: it holds {done:,} of the {asked:,} records that were asked for. "
        "Do not stop it because of what it shows now, which would make false claims likelier."
    )
    return [text] if done < asked else []


def _invalid(comparisons: Sequence[Comparison]) -> list[str]:
    """Without this, a right answer in the wrong form would pass for a wrong one."""
    valid = [each for each in comparisons if each.subject.measure == VALID]
    return [
        f"No answer could be read from {1 - each.ours:.0%} of its replies and "
        f"{1 - each.theirs:.0%} of the baseline's, which count as wrong."
        for each in valid[-1:]
        if min(each.ours, each.theirs) < 0.995
    ]


def _beside_constant(comparisons: Sequence[Comparison]) -> str:
    found = standing(comparisons)
    if found in (Standing.BETTER, Standing.MIXED):
        return contrast(comparisons, "a constant guess")
    scores = " and ".join(
        f"{measure} {shown_as(each)[0](each.theirs)} against {shown_as(each)[0](each.ours)}"
        for measure, each in _widest(comparisons).items()
    )
    return f"It is not shown to beat a constant guess, which has {scores}."


def _widest(comparisons: Sequence[Comparison]) -> dict[str, Comparison]:
    """The lengths together come last, where there are several."""
    return {c.subject.measure: c for c in comparisons if c.subject.measure in (ACCURACY, ERROR)}


def _where(comparisons: Sequence[Comparison]) -> str:
    claims: dict[str, list[object]] = {}
    for each in (each for each in comparisons if each.test.sign):
        direction = "higher" if each.test.sign > 0 else "lower"
        claims.setdefault(f"{direction} {each.subject.measure}", []).append(each.subject.scope)
    parts = []
    for claim, scopes in claims.items():
        lengths = ", ".join(str(scope) for scope in scopes if isinstance(scope, int))
        places = ["overall"] * (ALL in scopes) + [f"at length {lengths}"] * bool(lengths)
        parts.append(f"{claim} {' and '.join(places)}".strip())
    return "; ".join(parts)

"""The lines that every report opens with: a headline, the figures behind it, and the next step."""

from collections.abc import Iterable, Sequence

from eval.analysis.comparisons import ACCURACY
from eval.analysis.conclusion import Conclusion
from eval.analysis.results import Analysis, Results
from eval.analysis.verdicts import (
    MANY_CUT_OFF,
    WORTH_DETECTING,
    Finding,
    Verdict,
    changes,
    finding_of,
    widest,
)
from eval.methods import BASELINE, CONSTANT, COT, is_variant
from eval.naming import CONTROL, LOOP
from eval.report.tables import in_points, number, percent, shown_as

_MOST_NAMED = 3
_NEXT = {
    Finding.BETTER: "check it on new items, and beside a free rescaling with jaxloop tune",
    Finding.CLOSER: "run new items, to see whether it is also right more often",
    Finding.MIXED: "see in the paired comparisons where it gains and where it loses",
    Finding.NO_EVIDENCE: "run new items, or try other layers with jaxloop search",
    Finding.WORSE: "keep the plain model, or look for a gentler loop with jaxloop search",
}
_AFTER_A_CONTROL = "give --loop a schedule that repeats layers too, to see whether looping helps"
_NEXT_TO_USE = {
    "loop": "give schedule.json to --loop, and check it on the other tasks that matter to you",
    "control": "use control.json, which repeats no layer and beats the plain model",
    "neither": "keep the plain model, or try again on new items",
}
UNFINISHED = [
    "Unfinished: nothing is confirmed yet.",
    "Next: run the same command to carry on. A score on the search items is no evidence of a gain.",
]


def opening(analysis: Analysis, first: str | None = None) -> list[str]:
    """The verdict on the best loop. `first` replaces its advice on what to do next."""
    loops = _loops(analysis)
    leader = min(loops or analysis.verdicts, key=_rank, default=None)
    lines = [headline(analysis)]
    step = "add baseline and loop to --methods"
    if leader:
        label = analysis.naming.label
        name = label(leader.method)
        if len(loops) > 1:
            name += f", the best of {len(loops)} {analysis.naming.role(leader.method)}s"
        lines += _figures(analysis, leader, name)
        if others := [loop.method for loop in loops if loop.overflowed and loop is not leader]:
            lines[1] += f" {len(others)} of the others overflowed, such as {label(others[0])}."
        if loops:
            is_loop = analysis.naming.role(leader.method) == LOOP
            step = leader.remedy or (_NEXT[leader.outcome] if is_loop else _AFTER_A_CONTROL)
    return [*lines, f"Next: {first or step}."]


def in_brief(analysis: Analysis, verdict: Verdict) -> str:
    """The verdict on one method against the baseline, with the figures that it rests on."""
    _, ours, theirs, test, _ = verdict.accuracy
    return (
        f"{verdict.outcome.capitalize()}: {percent(ours)} right against {percent(theirs)}, "
        f"a difference of {in_points(test.difference)}.{_grounds(analysis, verdict)}"
    )


def heldout_opening(
    conclusion: Conclusion,
    name: str,
    lines: Sequence[str],
    step: str | None = None,
    *,
    by_loss: bool = False,
) -> list[str]:
    """The conclusion on the loop `name`, the `lines` of figures, and `step` or the usual advice."""
    if conclusion.is_rival:
        first = _which_to_use(conclusion)
    elif by_loss:
        first = _confirmation(conclusion, name, "a lower loss", "a higher loss")
    else:
        first = _confirmation(conclusion, name, "more right answers", "fewer right answers")
    return [first, *lines, f"Next: {step or _NEXT_TO_USE[conclusion.use]}."]


def on_accuracy(
    results: Results,
    conclusion: Conclusion,
    tested: Verdict,
    name: str,
    more: Sequence[str] = (),
    step: str | None = None,
    rival: str | None = None,
) -> list[str]:
    """`heldout_opening`, with the figures of the loop's test and then any `more` lines.

    `rival` is a search's control, which the headline may recommend in place of the loop.
    """
    other = "plain"
    if tested.accuracy.subject.reference != BASELINE:
        (plain,) = results.overall([BASELINE])
        other = f"with its control; {percent(plain.accuracy)} plain"
    lines = [*_figures(results, tested, name, other), *more]
    step = first_step(results) or tested.remedy or step
    first, *rest = heldout_opening(conclusion, name, lines, step)
    if rival and conclusion.use == "control":
        first += _note_on_guessing(results, [rival])
    elif conclusion.is_ahead:
        first += _note_on_guessing(results, [tested.method])
    if tested.outcome is Finding.NOT_MEASURED:
        first += f" {_not_measured(tested)}"
    return [first, *rest]


def _confirmation(conclusion: Conclusion, name: str, better: str, worse: str) -> str:
    gains = conclusion.required
    ahead = f"gives {better} than {' and '.join(gains)} on held-out items"
    if conclusion.is_confirmed:
        return f"Confirmed: {name} {ahead}."
    if conclusion.is_ahead:
        return f"Not confirmed: {name} is ahead, {conclusion.doubt}. It {ahead}."
    other = min(gains, key=gains.__getitem__)
    gives = f"gives {worse}" if gains[other] else f"is not shown to give {better}"
    return f"Not confirmed: {name} {gives} than {other} on held-out items."


def _which_to_use(conclusion: Conclusion) -> str:
    more = "it gives more right answers than the plain model"
    if conclusion.use == "neither":
        return "Use neither the loop nor the free control: neither is confirmed."
    if conclusion.use == "control":
        return f"Use the free control: {more}, and the loop is not shown to do better."
    if conclusion.over_control == 1:
        return f"Use the loop: {more} and the free control."
    return f"Use the loop: {more}, though it is not shown to beat the free control."


def headline(analysis: Analysis) -> str:
    if not (loops := _loops(analysis)):
        if analysis.left_out:
            return "No verdict on looping: the loop was fitted or chosen on all of these items."
        held = "both the baseline and a loop" if analysis.rows else "any method"
        return f"No verdict on looping: no item has a record under {held}."
    leader = min(loops, key=_rank)
    alike = [loop.method for loop in loops if loop.outcome is leader.outcome]
    worse = [loop.method for loop in loops if loop.outcome is Finding.WORSE]
    role = analysis.naming.role(leader.method)
    subject = "looping" if role == LOOP else "the control" if len(loops) == 1 else "any control"

    def how_many(which: list[str]) -> str:
        if len(which) < len(loops):
            return f"{len(which)} of the {len(loops)} {role}s"
        return subject.replace("any", "every")

    grounds = _grounds(analysis, leader) + f" {leader.on_controls}".rstrip()
    match leader.outcome:
        case Finding.NOT_MEASURED:
            return _not_measured(leader)
        case Finding.BETTER:
            text = f"Better: {how_many(alike)} beat the baseline{leader.where}"
            return f"{text}{_beside_a_guess(analysis, alike)}.{grounds}"
        case Finding.CLOSER:
            text = (
                f"Closer: {how_many(alike)} lowered the error, "
                "but is not shown to be right more often"
            )
        case Finding.MIXED:
            text = f"Mixed: {how_many(alike)} did better in some ways, and worse in others"
        case Finding.NO_EVIDENCE:
            text = f"No evidence that {subject} helps"
            if worse:
                text += f"; {how_many(worse)} did worse"
        case Finding.WORSE:
            text = f"Worse: {how_many(alike)} did worse than the baseline"
    return f"{text}.{grounds}{_note_on_guessing(analysis, [loop.method for loop in loops])}"


def _grounds(analysis: Analysis, verdict: Verdict) -> str:
    """A sentence with each figure that the outcome rests on, unless that is the accuracy."""
    if verdict.accuracy.gain and verdict.outcome is not Finding.MIXED:
        return ""
    parts = []
    for change, comparison in changes(analysis.against(verdict.method, BASELINE)).items():
        show, _ = shown_as(comparison)
        scope = comparison.subject.scope
        where = "" if scope == verdict.accuracy.subject.scope else f" at length {scope}"
        parts.append(f"{change}{where} ({show(comparison.ours)} against {show(comparison.theirs)})")
    return f" It gives {' and '.join(parts)}." if parts else ""


def _beside_a_guess(analysis: Analysis, methods: list[str]) -> str:
    """How a sentence ends that says these methods beat the baseline."""
    if CONSTANT not in analysis.methods:
        return ""
    if Finding.BETTER in (finding_of(analysis.against(method, CONSTANT)) for method in methods):
        return " and a constant guess"
    if _guess_does_as_well(analysis, methods):
        return ", but a constant guess does as well"
    return ", but is not shown to beat a constant guess"


def _not_measured(verdict: Verdict) -> str:
    return f"Not measured: {verdict.reason[0].lower()}{verdict.reason[1:]}."


def with_note_on_cut_offs(lines: list[str], analysis: Analysis) -> list[str]:
    """The verdict's lines, with a note in the first on methods with many cut-off replies."""
    worst = sorted(analysis.cut_off.items(), key=lambda pair: -pair[1])
    label = analysis.naming.label
    shares = [f"{share:.0%} of {label(method)}" for method, share in worst[:_MOST_NAMED]]
    if len(worst) > _MOST_NAMED:
        shares.append(f"many of {len(worst) - _MOST_NAMED} more methods")
    note = f" Replies cut off with no answer: {', '.join(shares)}." if shares else ""
    return [lines[0] + note, *lines[1:]]


def _note_on_guessing(analysis: Analysis, methods: Iterable[str]) -> str:
    return " A constant guess does as well." if _guess_does_as_well(analysis, methods) else ""


def _guess_does_as_well(analysis: Analysis, methods: Iterable[str]) -> bool:
    """Whether no method is right more often than a constant guess, or closer to the truth."""
    if CONSTANT not in analysis.methods:
        return False
    by_method = [analysis.against(method, CONSTANT) for method in methods]
    if any(finding_of(comparisons) is Finding.CLOSER for comparisons in by_method):
        return False
    accuracies = (widest(comparisons)[ACCURACY] for comparisons in by_method)
    return all(accuracy.theirs >= accuracy.ours for accuracy in accuracies)


def _figures(analysis: Analysis, verdict: Verdict, name: str, other: str = "plain") -> list[str]:
    """The lines on accuracy, the difference and the cost, with these names for the two sides."""
    comparison = verdict.accuracy
    n, difference = comparison.test.n, comparison.test.difference
    accuracy = (
        f"Accuracy: {percent(comparison.ours)} with {name}; {percent(comparison.theirs)} {other}. "
        f"Of {n:,} items it fixed {len(verdict.fixed):,} and broke {len(verdict.broken):,}."
    )
    if verdict.overflowed:
        accuracy += f" On {verdict.overflowed:,} the model overflowed, which counts as wrong."
    sides = (analysis.together[method] for method in (verdict.method, comparison.subject.reference))
    if undecided := sum(outcome.undecided for items in sides for outcome in items.values()):
        accuracy += f" Comparing {undecided:,} of the answers timed out or crashed."
    if verdict.left_out:
        role = analysis.naming.role(verdict.method) or LOOP
        accuracy += f" It leaves out {verdict.left_out:,} that the {role} was fitted or chosen on."
    size = f"Difference: {in_points(difference)}."
    if verdict.detectable is not None and verdict.detectable <= WORTH_DETECTING:
        size += f" This run can detect {100 * verdict.detectable:.1f} points or more."
    elif (needed := verdict.items_needed) and needed > n and not comparison.gain:
        size += f" To detect {100 * WORTH_DETECTING:.0f} points, run about {needed:,} new items."
    cost = _cost(analysis, verdict.method, comparison.subject.reference)
    return [accuracy, cost] if verdict.outcome is Finding.NOT_MEASURED else [accuracy, size, cost]


def first_step(*results: Results) -> str | None:
    """What must be done before these results can be trusted, if anything."""
    progress = [run.progress for run in results]
    done = sum(stored for stored, _ in progress)
    asked = sum(planned for _, planned in progress)
    if done < asked:
        held = f"it holds {done:,} of the {asked:,} records"
        return f"carry on this unfinished run, whatever it shows: {held}"
    if any(run.is_outdated for run in results):
        return "an earlier release read these replies, some wrongly. Run jaxloop report --reread"
    return None


def _loops(analysis: Analysis) -> list[Verdict]:
    """The verdicts on the loops that the latest command named, or on all if it named none.

    Controls count only if there is no loop among those.
    """
    naming = analysis.naming
    variants = [verdict for verdict in analysis.verdicts if is_variant(verdict.method)]
    asked = [verdict for verdict in variants if verdict.method in naming.asked] or variants
    return [verdict for verdict in asked if naming.role(verdict.method) != CONTROL] or asked


def _rank(verdict: Verdict) -> tuple[int, float]:
    """A sort key that puts the best outcome first, and then the largest gain in accuracy.

    A loop whose replies give no answer is no better than one that is shown to be worse.
    """
    outcome = Finding.WORSE if verdict.outcome is Finding.NOT_MEASURED else verdict.outcome
    return list(Finding).index(outcome), -verdict.accuracy.test.difference.value


def _cost(analysis: Analysis, method: str, reference: str) -> str:
    """What a method costs beside the one that it is tested against."""
    theirs, ours = analysis.overall([reference, method])
    whose = "the" if reference == BASELINE else "the control's"
    layers = f"{_times(ours.steps, theirs.steps)} {whose} layers"
    cost = f"{_times(ours.flops, theirs.flops)} {whose} FLOPs" if theirs.flops else layers
    at_limit = [row for row in (theirs, ours) if row.cut_off > MANY_CUT_OFF * row.chains]
    if theirs.flops and at_limit and ours.new_tokens != theirs.new_tokens:
        # The FLOPs of replies that never ended measure their token limit, and not the method.
        names = " and ".join(analysis.naming.label(row.method) for row in at_limit)
        if is_variant(method):
            cost = f"{layers} a token, with no total since replies of {names} ran to their limit"
        else:
            cost += f", where replies of {names} ran to their limit"
    if is_variant(method) and None not in (ours.prose_loss, theirs.prose_loss):
        cost += f"; loss on prose {number(ours.prose_loss)} against {number(theirs.prose_loss)}"
    if method != COT and COT in analysis.methods and (rows := analysis.overall([BASELINE, COT])):
        baseline, cot = rows
        cost += (
            f". Chain of thought: {percent(cot.accuracy)} at {_times(cot.flops, baseline.flops)}"
        )
        cost += " the FLOPs" if at_limit else ""
    return f"Cost: {cost}."


def _times(ours: float, theirs: float) -> str:
    ratio = ours / theirs
    digits = 2 if ratio < 2 else 1 if ratio < 20 else 0
    return f"{ratio:.{digits}f} times"

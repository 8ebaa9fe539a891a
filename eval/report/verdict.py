"""The five lines that a report opens with: outcome, accuracies, difference, cost and next step."""

from eval.methods import BASELINE, CONSTANT, COT, is_loop
from eval.report.tables import between, number, percent, points
from eval.results import Analysis, Results
from eval.verdicts import Standing, Verdict, changes, standing

_NEXT = {
    Standing.BETTER: "check it on other items, and beside a free rescaling with jaxloop tune",
    Standing.CLOSER: "add items, to see whether it is also right more often",
    Standing.MIXED: "see in the paired comparisons where it gains and where it loses",
    Standing.NO_EVIDENCE: "add items, or try other layers with jaxloop sweep",
    Standing.WORSE: "keep the plain model, or look for a gentler loop with jaxloop sweep",
}


def opening(analysis: Analysis, first: str | None = None) -> list[str]:
    """Of the leading loop. `first` is a step that must come before any other."""
    loops = _loops(analysis)
    leader = min(loops or analysis.verdicts, key=_rank, default=None)
    lines, step = [headline(analysis)], "add baseline and loop to --methods"
    if leader:
        name = leader.method + f", the best of {len(loops)} loops" * (len(loops) > 1)
        lines += figures(analysis, leader, name)
        step = leader.remedy or _NEXT[leader.outcome] if loops else step
    return [*lines, f"Next: {first or step}."]


def headline(analysis: Analysis) -> str:
    if not (loops := _loops(analysis)):
        held = "both the baseline and a loop" if analysis.rows else "any method"
        return f"No verdict on looping: no item has a record under {held}."
    leader = min(loops, key=_rank)
    alike, worse = (
        [each.method for each in loops if each.outcome is outcome]
        for outcome in (leader.outcome, Standing.WORSE)
    )

    def some(which: list[str]) -> str:
        return "looping" if len(which) == len(loops) else f"{len(which)} of the {len(loops)} loops"

    if leader.outcome is Standing.NOT_MEASURED:
        return not_measured(leader)
    if leader.outcome is Standing.BETTER:
        text = f"Better: {some(alike)} beat the baseline"
        if any(beats_constant(analysis, method) for method in alike):
            return f"{text} and a constant guess."
        return f"{text}, but a constant guess does as well."
    # Accuracy is in the lines below, and the other measures are not.
    why = (
        ""
        if leader.accuracy.gain
        else f", with {changes(analysis.against(leader.method, BASELINE))}"
    )
    text = {
        Standing.CLOSER: f"Closer: {some(alike)} lowered the error, but is not shown to be right "
        "more often.",
        Standing.MIXED: f"Mixed: {some(alike)} did better in some ways, and worse in others.",
        Standing.NO_EVIDENCE: "No evidence that looping helps"
        + (f"; {some(worse)} did worse." if worse else "."),
        Standing.WORSE: f"Worse: looping did worse than the baseline{why}.",
    }[leader.outcome]
    found = {standing(analysis.against(each.method, CONSTANT)) for each in loops}
    return text + " A constant guess does as well." * found.isdisjoint(
        {Standing.BETTER, Standing.CLOSER}
    )


def not_measured(verdict: Verdict) -> str:
    return f"Not measured: {verdict.finding.lower()}."


def beats_constant(analysis: Analysis, method: str) -> bool:
    return standing(analysis.against(method, CONSTANT)) is Standing.BETTER


def figures(analysis: Analysis, verdict: Verdict, name: str, other: str = "plain") -> list[str]:
    """The lines on accuracy, the difference and the cost, with these names for the two sides."""
    each, (n, difference, _) = verdict.accuracy, verdict.accuracy.test
    accuracy = (
        f"Accuracy: {percent(each.ours)} with {name}; {percent(each.theirs)} {other}. "
        f"Of {n:,} items it fixed {len(verdict.fixed):,} and broke {len(verdict.broken):,}."
    )
    size = f"Difference: {points(difference.value)} points ({between(difference, points)})."
    if verdict.detectable is not None:
        size += f" The least that this run could show is {100 * verdict.detectable:.1f}."
    elif verdict.fixed or verdict.broken:
        size += " So few items can show none."
    measured = verdict.outcome is not Standing.NOT_MEASURED
    return [accuracy, *[size] * measured, _cost(analysis, verdict.method)]


def first_step(*results: Results) -> str | None:
    """What must be done before these results can be trusted, if anything."""
    done, asked = map(sum, zip(*(each.progress for each in results), strict=True))
    if done < asked:
        return f"finish this run, whatever it shows now: it holds {done:,} of the {asked:,} records"
    if any(each.is_outdated for each in results):
        return "an earlier release read these replies, some wrongly. Run jaxloop report --reread"
    return None


def _loops(analysis: Analysis) -> list[Verdict]:
    return [each for each in analysis.verdicts if is_loop(each.method)]


def _rank(verdict: Verdict) -> tuple[int, float]:
    return list(Standing).index(verdict.outcome), -verdict.accuracy.test.difference.value


def _cost(analysis: Analysis, method: str) -> str:
    plain, ours = analysis.overall([BASELINE, method])
    if plain.flops:
        parts = [f"Cost: {_times(ours.flops, plain.flops)} the FLOPs"]
    else:
        parts = [f"Cost: {_times(ours.steps, plain.steps)} the layers"]
    if is_loop(method) and None not in (ours.prose_loss, plain.prose_loss):
        parts[0] += f"; loss on prose {number(ours.prose_loss)} against {number(plain.prose_loss)}"
    if method != COT and COT in analysis.methods and (both := analysis.overall([BASELINE, COT])):
        spent = _times(both[1].flops, both[0].flops)
        parts.append(f"Chain of thought: {percent(both[1].accuracy)} at {spent}")
    return ". ".join(parts) + "."


def _times(ours: float, theirs: float) -> str:
    ratio = ours / theirs
    return f"{ratio:.{2 if ratio < 2 else 1 if ratio < 20 else 0}f} times"

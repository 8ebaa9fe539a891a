"""What the pages of a search, a sweep and a tuning share: the held-out items come first."""

import math
from collections.abc import Sequence
from typing import Any

from eval.analysis.conclusion import Conclusion
from eval.analysis.results import Results
from eval.methods import BASELINE
from eval.report import sections, tables, verdict
from eval.report.page import Block, Figure, Page, Section, Table
from eval.report.tables import UNDEFINED, between, number
from eval.search.scores import PLAIN, Gain, SplitScores
from eval.store.entries import TEMPERED


def is_complete(results: Results, scores: SplitScores, names: Sequence[str]) -> bool:
    """Whether these schedules and the plain model have scored and answered all held-out items."""
    answered = (results.together.get(method, {}).keys() for method in (BASELINE, *names))
    return scores.covers(names) and all(ids >= set(scores.heldout) for ids in answered)


def unfinished(title: str, so_far: Sequence[Section]) -> Page:
    return Page(title, verdict.UNFINISHED, [], so_far, [])


def page(
    title: str,
    results: Results,
    opening: list[str],
    figures: Sequence[Figure],
    own_sections: Sequence[Section],
    findings: dict[str, Any],
    planned: str,
) -> Page:
    """A finished run's page. `planned` says which tests were fixed in advance."""
    methods = sorted(results.methods, key=lambda method: results.naming.passes(method) or math.inf)
    rows = sorted(results.rows, key=lambda row: (row.length or 0, methods.index(row.method)))
    figures = [*figures, *sections.accuracy(results, rows), *sections.errors(results, rows)]
    return Page(
        title,
        opening,
        figures[:2],
        [
            Section("On the held-out items", sections.summary(results, rows)),
            *own_sections,
            Section("More figures", figures[2:], folded=True),
            Section("Paired comparisons", sections.comparisons(results, planned), folded=True),
            sections.changes(results, results.verdicts),
            Section("The first replies", sections.samples(results, rows, 2), folded=True),
        ],
        tables.brief(results.shown(results.overall(methods))),
        results.verdicts,
        findings,
    )


def findings(
    results: Results, scores: SplitScores, conclusion: Conclusion, loop: str, over: str = PLAIN
) -> dict[str, Any]:
    """What search.json, sweep.json and tune.json all have. Its gain is `loop`'s over `over`."""
    gain = scores.gain(loop, over)
    return {
        "best": loop,
        **gain.as_json(),
        "likelier": gain.test.sign > 0,
        "temperature": scores.table.temperature,
        "temperature_gain": scores.gain(TEMPERED).mean,
        "beyond_temperature": scores.gain(loop, TEMPERED).as_json(),
        "search_ids": sorted(scores.settings["search_ids"], key=_in_order),
        "heldout_ids": sorted(scores.heldout, key=_in_order),
        **conclusion.as_json(),
        "accuracy": {row.method: row.accuracy for row in results.overall(results.methods)},
    }


def probabilities(
    results: Results, scores: SplitScores, loop: str, control: str | None = None
) -> Section:
    """The right answer's log-probability, and whether a temperature alone explains a gain in it."""
    label = results.naming.label
    labels = {
        PLAIN: BASELINE,
        TEMPERED: f"{BASELINE}, at temperature {scores.table.temperature:.3g}",
    }
    labels |= {name: label(name) for name in (control, loop) if name}
    lines = []
    for name, shown in labels.items():
        mean = number(scores.table.mean(name, scores.heldout))
        over_plain = UNDEFINED if name == PLAIN else _with_interval(scores.gain(name))
        of_loop = UNDEFINED if name == loop else _with_interval(scores.gain(loop, name))
        lines.append([shown, mean, over_plain, of_loop])
    header = ["method", "log-probability", "gain over the baseline", "the loop's gain over it"]
    caption = (
        f"Means over the {len(scores.heldout):,} held-out items with their 95% intervals, in nats "
        "for the right answer or, among choices that are scored, for its share. This guides the "
        "search, and confirms nothing. The temperature was fitted on the search items."
    )
    blocks: list[Block] = [Table(header, [lines], caption, wraps=True)]
    if scores.gain(loop).mean > 0 and scores.gain(loop, TEMPERED).test.sign < 1:
        blocks.append(
            "The loop is not shown to beat that temperature, so it may only have made the model "
            "more or less sure of itself."
        )
    return Section("The right answer's probability", blocks, folded=True)


def signed(nats: float) -> str:
    return number(nats, "+")


def _with_interval(gain: Gain) -> str:
    if not math.isfinite(gain.mean):
        return "undefined, because of an overflow"
    return f"{signed(gain.mean)} ({between(gain.test.difference, signed)})"


def _in_order(id: str | int) -> tuple[int, str]:
    return len(str(id)), str(id)

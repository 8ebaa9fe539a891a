"""The page of `jaxloop paper`: a section for each part, and the paper's claims beside ours."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from eval.analysis.results import Results
from eval.analysis.stats import Estimate
from eval.analysis.summary import SummaryRow
from eval.analysis.verdicts import Finding
from eval.methods import BASELINE, CONSTANT, COT
from eval.paper import published
from eval.paper.grid import PARTS, Grid
from eval.report import plots, sections, tables, verdict
from eval.report.page import Block, Figure, Folded, Page, Section, Table
from eval.report.plots import Axis
from eval.report.tables import UNDEFINED, number, percent
from eval.store.entries import Loss
from eval.store.folder import LATENCY, RunFolder
from jaxloop.schedule import Schedule

_THEIRS = f"{published.MODEL}, as published"
_PUBLISHED = [f"{published.MODEL}: {name}" for name in (BASELINE, "loop", COT)]
_UNFINISHED = "Not run yet."


def page(results: Results, *recall: Results) -> Page:
    timed = RunFolder(results.folder.path / LATENCY)
    latency = Results.read(timed) if timed.holds_a_run else []  # only its times are shown
    grid = Grid(results.settings["config"]["num_layers"])
    parts = _Parts(results, grid, next(iter(recall), None), next(iter(latency), None))
    findings: dict[str, str] = {}
    part_sections = []
    for part in PARTS:
        if part in results.settings["parts"]:
            findings[part], section = getattr(parts, part)()
            part_sections.append(section)

    judged = recall[0] if recall and not results.rows else results
    opening = verdict.opening(judged, verdict.first_step(results, *recall, *latency))
    if judged is not results:
        opening[0] = f"On recall alone. {opening[0]}"
    rows = parts.rows("main") if "main" in findings else judged.rows
    figures = [*sections.accuracy(judged, rows), *sections.errors(judged, rows)]
    model = Path(results.settings["model"]).name
    claims = [[text, findings[part]] for part, text in published.CLAIMS.items() if part in findings]
    caption = f"No model but {published.MODEL} can confirm or refute what the paper found on it."
    table = Table([f"The paper, on {published.MODEL}", model], [claims], caption, 2, wraps=True)
    return Page(
        f"The paper's experiments, on {model}",
        opening,
        figures[:2],
        [
            Section("The paper's claims", [table] if claims else []),
            *part_sections,
            Section("More figures", figures[2:], folded=True),
            Section("Paired comparisons", sections.comparisons(results), folded=True),
        ],
        tables.brief(judged.shown(rows)),
        judged.verdicts,
    )


@dataclass(frozen=True)
class _Parts:
    """A method for each part, which returns its finding in a sentence, and its section."""

    results: Results
    grid: Grid
    facts: Results | None
    latency: Results | None

    def main(self) -> tuple[str, Section]:
        rows = self.rows("main")
        methods = self.grid.methods("main")
        ours = {(row.method, row.length): (row.accuracy, row.mae, row.valid) for row in rows}
        lines = []
        for length in sorted({*self._lengths("main"), *published.MAIN_TABLE}):
            here = [ours.get((method, length)) for method in (*methods, CONSTANT)]
            theirs = published.MAIN_TABLE.get(length, [None] * 3)
            lines.append([str(length), *map(_both, here), *map(_both, theirs)])
        caption = (
            "Accuracy / mean absolute error, with the valid share where it is not 100%. The last "
            f"three columns are {_THEIRS}, with layers 20 to 40 looped, and not measured here."
        )
        table = Table(["length", *methods, CONSTANT, *_PUBLISHED], [lines], caption, wraps=True)
        blocks = [table, *sections.summary(self.results, rows)]
        blocks.append(Folded("The first replies", sections.samples(self.results, rows, 1)))
        return self._against_baseline(self.results), Section("The main table", blocks)

    def lengths(self) -> tuple[str, Section]:
        rows = self.rows("lengths")
        series = sections.series(rows, tables.error_of)
        shown = [length for length in self._lengths("lengths") if length in published.MAIN_TABLE]
        like = {}  # each published curve -> our method that it is drawn like
        caption = "The error of the valid replies."
        if len(shown) > 1:
            for column, method in enumerate(self.grid.methods("main")):
                like[_PUBLISHED[column]] = method
                series[_PUBLISHED[column]] = [
                    (length, Estimate(published.MAIN_TABLE[length][column].mae)) for length in shown
                ]
            caption += f" Dashed lines are {_THEIRS}."
        blocks: list[Block] = [
            *sections.by_length("error-by-length", series, sections.ERROR, caption, like)
        ]
        if rows:
            blocks.append(Folded("The figures", [tables.summary_table(rows)]))
        long = [length for length in self.results.outcomes if length and length >= published.LONG]
        finding = "No such length was run."
        if tested := self.results.at(long).verdict(str(self.grid.main), COT):
            finding = f"Against chain of thought: {tested.outcome}. {tested.reason}."
        return finding, Section("Error by length", blocks)

    def time(self) -> tuple[str, Section]:
        runs = {
            "batched": self.rows("time"),
            "at batch 1": self.latency.rows if self.latency else [],
        }
        blocks: list[Block] = []
        ratios = []
        for how, rows in runs.items():
            series = sections.series(
                rows, lambda row: Estimate(row.seconds) if row.seconds else None
            )
            if not series:
                continue
            draw = partial(
                plots.curves, series, Axis("Length"), Axis(f"Seconds a string, {how}", "log")
            )
            caption = (
                f"Run time {how}, over {rows[0].n} strings of each length, with drafting and "
                "without compilation."
            )
            blocks.append(Figure(f"time-{how.split(' ', 1)[-1].replace(' ', '-')}", caption, draw))
            looped, reasoned = (
                {
                    row.length or 0: row.seconds
                    for row in rows
                    if row.method == method and row.seconds
                }
                for method in (str(self.grid.main), COT)
            )
            if both := looped.keys() & reasoned.keys():
                longest = max(both)
                slow, fast = reasoned[longest], looped[longest]
                ratios.append(
                    f"At {longest} letters, {how}, chain of thought takes {slow / fast:.1f} "
                    f"times as long ({number(slow)} s against {number(fast)} s)."
                )
        note = f"Its limit was at most {self.results.settings['cot_tokens']:,} tokens."
        finding = " ".join([*ratios, note]) if ratios else _UNFINISHED
        return finding, Section("Time", [finding, *blocks])

    def depth(self) -> tuple[str, Section]:
        curves = {
            name: {len(loop.path): loop for loop in loops}
            for name, loops in self.grid.depth.items()
        }
        axis = Axis("Effective depth, in steps")
        return self._curves("depth", "Error by effective depth", curves, self.grid.layers, axis)

    def schemes(self) -> tuple[str, Section]:
        return self._curves("schemes", "The three schemes", self.grid.schemes, 1, Axis("Passes, r"))

    def failures(self) -> tuple[str, Section]:
        losses = {loss.schedule: loss for loss in self.results.folder.read(Loss)}
        rows = {row.method: row for row in self.rows("failures") if row.method != CONSTANT}
        cases = {"nothing": Schedule.parse(None, self.grid.layers)} | self.grid.failures
        lines = []
        nats = {}
        for name, schedule in cases.items():
            text = str(schedule)
            row = rows.get(BASELINE if name == "nothing" else text)
            if text in losses:
                nats[name] = losses[text].value
            answers = [percent(row.valid), number(row.mae)] if row else [UNDEFINED] * 2
            lines.append([name, text, str(len(schedule.path)), number(nats.get(name)), *answers])
        blocks: list[Block] = []
        if len(nats) < len(cases):
            finding = _UNFINISHED
        else:
            plain, first, last, whole, *_, deepest = map(number, nats.values())
            finding = (
                f"The loss on a page of prose is {plain} for the plain model; {first}, {last} and "
                f"{whole} with the first eighth, the last eighth and all layers run twice; and "
                f"{deepest} at about 8 times the depth."
            )
            finite = {name: Estimate(loss) for name, loss in nats.items() if loss < math.inf}
            draw = partial(plots.intervals, finite, Axis("Nats a token"))
            caption = f"The loss on {losses['none'].tokens} tokens of prose, by what is repeated."
            blocks = [Figure("failures", caption, draw)]
        caption = (
            f"The valid share and the error are for counting at length {self._longest('failures')}."
        )
        header = ["what is repeated", "schedule", "steps", "loss", "valid", "MAE"]
        replies = sections.samples(self.results, list(rows.values()), 1)
        return finding, Section(
            "Failure modes", [Table(header, [lines], caption, 2), *blocks, *replies]
        )

    def cost(self) -> tuple[str, Section]:
        wanted = (*self.grid.methods("cost"), CONSTANT)
        methods = [method for method in wanted if method in self.results.methods]
        text = (
            "The paper's table of costs has formulas: the depth is L for the plain model, L times "
            "the tokens for chain of thought, and the sum of the repeats for a loop. It calls a "
            "loop's memory constant, but the KV cache grows with the steps, unless a span has "
            "@cache=first."
        )
        return "", Section("Cost", [text, *sections.cost(self.results, methods)])

    def recall(self) -> tuple[str, Section]:
        facts = self.facts
        loop = str(self.grid.main)
        if facts is None or loop not in facts.methods:
            return _UNFINISHED, Section("Recall", [])
        replies = Folded("The first replies", sections.samples(facts, facts.rows, 3))
        blocks = [*sections.summary(facts, facts.rows), *sections.comparisons(facts)]
        return self._against_baseline(facts), Section("Recall", [*blocks, replies])

    def _curves(
        self,
        part: str,
        title: str,
        curves: Mapping[str, Mapping[int, Schedule]],
        plain: int,
        axis: Axis,
    ) -> tuple[str, Section]:
        """The finding and the section of a part that plots its loops along `axis`.

        Each curve starts from the baseline, which stands at `plain` on that axis.
        """
        length = self._longest(part)
        rows = {row.method: row for row in self.rows(part) if row.length == length}
        named = {}  # each curve's method at each place on the axis
        for name, loops in curves.items():
            named[name] = {plain: BASELINE} | {x: str(loop) for x, loop in loops.items()}
        farthest = max(max(curve) for curve in named.values())
        named[CONSTANT] = {plain: CONSTANT, farthest: CONSTANT}
        finding = self._counts(map(str, self.grid.loops(part)), length)
        blocks: list[Block] = [finding]
        for measure, y, estimate, caption in (
            (
                "error",
                sections.ERROR,
                tables.error_of,
                f"A loop with no valid reply has no point. {sections.BARS}",
            ),
            (
                "valid",
                Axis("Valid replies", "share"),
                lambda row: Estimate(row.valid),
                "The share of replies that the error covers.",
            ),
        ):
            series = {}
            for name, curve in named.items():
                if measure == "error" or name != CONSTANT:
                    series[name] = [
                        (x, estimate(rows[method]) if method in rows else None)
                        for x, method in curve.items()
                    ]
            if any(value for points in series.values() for _, value in points):
                draw = partial(plots.curves, series, axis, y)
                blocks.append(Figure(f"{part}-{measure}", f"At length {length}. {caption}", draw))
        if rows:
            table = tables.summary_table(list(rows.values()), (*tables.QUALITY, "steps"))
            blocks.append(Folded("The figures", [table]))
        return finding, Section(title, blocks)

    def _counts(self, loops: Iterable[str], length: int) -> str:
        """A sentence on how many of these loops did better or worse than the baseline."""
        verdicts = map(self.results.at([length]).verdict, loops)
        counts = Counter(tested.outcome for tested in verdicts if tested)
        if not counts:
            return _UNFINISHED
        text = (
            f"Of {counts.total()} loops at length {length}, {counts[Finding.BETTER]} did better "
            "than the baseline"
        )
        if counts[Finding.CLOSER]:
            text += f", {counts[Finding.CLOSER]} only came closer"
        if counts[Finding.MIXED]:
            text += f", {counts[Finding.MIXED]} had mixed results"
        text += f" and {counts[Finding.WORSE]} did worse; "
        text += f"for {counts[Finding.NO_EVIDENCE]} there is no evidence."
        if unmeasured := counts[Finding.NOT_MEASURED]:
            text += f" For {unmeasured}, too many replies have no answer to tell."
        return text

    def _against_baseline(self, results: Results) -> str:
        loop = str(self.grid.main)
        tested = results.verdict(loop)
        return verdict.in_brief(results, tested) if tested else _UNFINISHED

    def _lengths(self, part: str) -> list[int]:
        return list(self.results.settings["parts"][part])

    def _longest(self, part: str) -> int:
        return max(self._lengths(part))

    def rows(self, part: str) -> list[SummaryRow]:
        methods = [*self.grid.methods(part), CONSTANT]
        lengths = self._lengths(part)
        rows = (row for row in self.results.rows if row.method in methods and row.length in lengths)
        return sorted(rows, key=lambda row: (row.length, methods.index(row.method)))


def _both(cell: Sequence[float | None] | None) -> str:
    """A cell of the main table: accuracy / error, and the valid share if it is below 100%."""
    if cell is None:
        return UNDEFINED
    accuracy, mae, valid = cell
    assert accuracy is not None
    assert valid is not None
    return f"{percent(accuracy)} / {number(mae)}" + (f" ({percent(valid)})" if valid < 1 else "")

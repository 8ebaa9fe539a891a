"""The page of `jaxloop count` and `jaxloop eval`."""

from eval.analysis.results import Results
from eval.report import sections, tables, verdict
from eval.report.page import Page, Section


def page(results: Results) -> Page:
    rows, methods = results.rows, results.methods
    lengths = list(results.outcomes)
    shortest_and_longest = [row for row in rows if row.length in (lengths[0], lengths[-1])]
    replies = sections.samples(results, shortest_and_longest, 5 if len(lengths) == 1 else 2)
    curves = sections.curves(results, methods)
    leads_with_curves = bool(curves.lines) or curves.has_votes
    figures = [*sections.accuracy(results, rows), *sections.errors(results, rows)]
    if leads_with_curves:
        figures = [*curves.figures(), *figures]
    cost = sections.cost(results, methods, with_curves=not leads_with_curves)
    return Page(
        sections.title(results, "Looping"),
        verdict.opening(results, verdict.first_step(results)),
        figures[:2],
        [
            Section("Results", sections.summary(results, rows)),
            Section("More figures", figures[2:], folded=True),
            Section("Paired comparisons", sections.comparisons(results), folded=True),
            sections.changes(results, results.verdicts),
            Section("Cost against quality", cost, folded=True),
            Section("The first replies", replies, folded=True),
        ],
        tables.brief(results.shown(rows)),
        results.verdicts,
    )

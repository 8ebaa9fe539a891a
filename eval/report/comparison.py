"""The page of `jaxloop count` and `jaxloop eval`."""

from eval.report import sections, verdict
from eval.report.page import Page, Section
from eval.results import Results
from eval.run_folder import RunFolder
from eval.summary import Row


def report(folder: RunFolder) -> tuple[list[Row], Page]:
    (results,) = Results.read(folder)
    rows, methods, lengths = results.rows, results.methods, list(results.outcomes)
    opening = [verdict.headline(results), *verdict.unfinished(results)]
    opening += [verdict.account(results, method) for method in methods[:-1]]
    ends = [row for row in rows if row.length in (lengths[0], lengths[-1])]
    replies = sections.samples(results, ends, 5 if len(lengths) == 1 else 2)
    return rows, Page(
        sections.title(results, "Looping"),
        opening + verdict.caveat(results),
        [
            Section("Results", sections.quality(results, rows)),
            Section("Paired comparisons", sections.comparisons(results)),
            Section("Cost against quality", sections.cost(results, methods)),
            Section("The first replies", replies),
            sections.provenance(results),
        ],
    )

"""A finished run, on the terminal."""

import textwrap

from eval.report import Report, tables
from jaxloop.utils.terminal import print_figures


def print_report(report: Report) -> None:
    print(report.title)
    if report.rows:
        print()
        shown = tables.summary_table(report.rows, tables.BRIEF)
        print_figures(shown.header, shown.groups)
        costs = "Costs are means for one item, batched and without compilation."
        if any(row.mean_passes for row in report.rows):
            costs += f" {tables.PASSES}"
        print()
        print(textwrap.fill(f"{tables.legend(report.rows)} {costs}", 100, break_on_hyphens=False))
    print("", *report.verdict, "", sep="\n")
    print(f"The report is {report.page}, with the records beside it.")

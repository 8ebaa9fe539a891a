"""A finished run, on the terminal."""

import textwrap
from collections.abc import Sequence

from eval.report import Report, tables
from jaxloop.terminal import print_figures


def print_report(report: Report) -> None:
    print(report.title)
    if report.rows:
        print()
        shown = tables.summary_table(report.rows, tables.BRIEF)
        print_figures(shown.header, shown.groups)
        costs = "Tokens, FLOPs and seconds are means for one item, batched and without compilation."
        _print_paragraphs(["", f"{tables.legend(report.rows)} {costs}"], "")
    _print_paragraphs(["", *report.verdict], "\n")
    print(f"The report is {report.page}, with the records beside it.")


def _print_paragraphs(paragraphs: Sequence[str], between: str) -> None:
    for paragraph in paragraphs:
        print(textwrap.fill(paragraph, 100, break_on_hyphens=False) + between * bool(paragraph))

"""A finished run or comparison, on the terminal."""

import textwrap
from typing import TYPE_CHECKING

from jaxloop.utils.terminal import print_figures

if TYPE_CHECKING:
    from eval.report import Report


def print_once(report: "Report") -> None:
    """Print the report on the first host of a job, and on no other."""
    from jaxloop.devices.hosts import is_first

    if is_first():
        print_report(report)


def print_report(report: "Report") -> None:
    from eval.report.tables import TERMINAL_WIDTH

    print(report.title, end="\n\n")
    for table in report.tables:
        print_figures(table.header, table.groups, table.words)
        print()
    for caption in dict.fromkeys(table.caption for table in report.tables if table.caption):
        print(textwrap.fill(caption, TERMINAL_WIDTH, break_on_hyphens=False), end="\n\n")
    print(*report.verdict, "", f"The report is {report.page}", sep="\n")

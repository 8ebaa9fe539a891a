"""A run folder -> its summary, page and figures. A report needs no model, and imports no JAX."""

import html
import os
from collections.abc import Sequence
from dataclasses import astuple, fields
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from eval.analysis.results import Results
from eval.analysis.summary import SummaryRow
from eval.grades import regrade_without_task
from eval.report.page import Table, render
from eval.report.sections import provenance
from eval.report.verdict import with_note_on_cut_offs
from eval.store.folder import RECALL, RunFolder
from eval.store.settings import model_name, task_name
from jaxloop.errors import InputError, quote
from jaxloop.utils.files import claimed, local_path

# A kind of run -> the function that gives its page's verdict and sections, from its `Results`.
_KINDS = {
    "eval": "eval.report.evaluation:page",
    "paper": "eval.paper.report:page",
    "search": "eval.search.search_report:page",
    "sweep": "eval.search.sweep_report:page",
    "tune": "eval.search.tune_report:page",
    "trace": "eval.report.traces:page",
}


class Report(NamedTuple):
    """What a run found. A notebook displays it as its page.

    Attributes:
        page: The path of report.html, in the run folder.
        title: The model and the task.
        verdict: A headline, and then a few short lines.
        rows: The summary of all the records in the folder, as in summary.csv. For a comparison,
            the rows of table.csv.
        labels: How the report shows any method that it does not call by its name.
        tables: The tables that a command prints.
    """

    page: Path
    title: str
    verdict: list[str]
    rows: list[Any]
    labels: dict[str, str] = {}  # noqa: RUF012
    tables: Sequence[Table] = ()

    def _repr_html_(self) -> str:
        """The page in an iframe, so that its styles do not reach the notebook."""
        page = html.escape(self.page.read_text("utf-8"))
        return f'<iframe srcdoc="{page}" width="100%" height="600" style="border: 0"></iframe>'


def write_report(run_folder: str | os.PathLike[str], *, reread: bool = False) -> Report:
    """Write a run's summary, verdicts, page and figures again, from its stored records.

    Args:
        run_folder: The folder of any kind of run, which may be unfinished.
        reread: First grade the stored replies again, by today's rules. A search's schedule files
            are then marked as confirmed or not by those grades.

    Returns:
        The report.
    """
    folder = RunFolder(local_path(run_folder))
    kind = folder.run()["settings"].get("kind")
    if kind not in _KINDS:
        raise InputError(f"{folder.path} holds a run of the unknown kind {quote(kind)}.")
    if reread:
        with claimed(folder.path):
            regrade_without_task(folder)
    # The paper's recall is tested with its counting, and so shares the correction for many tests.
    recall = [nested for nested in folder.nested() if nested.path.name == RECALL]
    results, *recall_results = Results.read(folder, *recall)
    page = resolve_name(_KINDS[kind])(results, *recall_results)
    rows = results.rows
    page = page._replace(verdict=with_note_on_cut_offs(page.verdict, results))
    if rows:
        names = model_name(results.settings), task_name(results.settings)
        columns = [*(field.name for field in fields(SummaryRow)), "model", "task"]
        folder.write_summary(columns, [(*astuple(row), *names) for row in rows])
    if page.verdicts:
        folder.write_verdicts([verdict.as_json() for verdict in page.verdicts])
    if page.findings:
        folder.write_findings(page.findings)
        if reread:
            folder.relabel_schedules()
    folder.write_report(*render(page._replace(sections=[*page.sections, provenance(results)])))
    labels = {row.method: results.naming.label(row.method) for row in rows}
    return Report(folder.page, page.title, page.verdict, rows, labels, page.tables)

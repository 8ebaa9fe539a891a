"""A run folder -> its summary, page and figures. A report needs no model, and imports no JAX."""

import os
from dataclasses import astuple, fields
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

from eval.analysis.summary import Row
from eval.report.page import render
from eval.runs.folder import RunFolder
from eval.runs.reading import reread_stored
from jaxloop.errors import InputError, quote
from jaxloop.utils.files import claimed, local_path

# A kind of run -> its function from the folder to the summary's rows and the page.
_KINDS = {
    "eval": "eval.report.comparison:report",
    "paper": "eval.paper.report:report",
    "sweep": "eval.search.sweep_report:report",
    "tune": "eval.search.tune_report:report",
    "trace": "eval.report.traces:report",
}


class Report(NamedTuple):
    page: Path  # in the run folder
    title: str
    verdict: list[str]  # a headline, and then a few short lines
    rows: list[Row]  # the summary of all the records in the folder


def write_report(run_folder: str | os.PathLike[str], *, reread: bool = False) -> Report:
    """With `reread`, replies that an earlier release read are first read by today's rules."""
    folder = RunFolder(local_path(run_folder))
    kind = folder.run()["settings"].get("kind")
    if kind not in _KINDS:
        raise InputError(f"{folder.path} holds a run of the unknown kind {quote(kind)}.")
    if reread:
        with claimed(folder.path):
            reread_stored(folder)
    rows, page = resolve_name(_KINDS[kind])(folder)
    if rows:
        folder.write_summary([field.name for field in fields(Row)], list(map(astuple, rows)))
    if page.verdicts:
        folder.write_verdicts([each.as_json() for each in page.verdicts])
    folder.write_report(*render(page))
    return Report(folder.page, page.title, page.verdict, rows)

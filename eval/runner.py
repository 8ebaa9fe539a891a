"""`run`: an experiment in, a run folder and its report out."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from eval.analysis.summary import SummaryRow
from eval.execution.run import OpenRun, Out, Runner
from eval.experiment import Experiment
from eval.report import Report, write_report
from eval.report.page import Table
from jaxloop.devices import hosts


def run(
    experiment: Experiment,
    out: Out = None,
    *,
    batch_size: int | None = None,
    draft: int | None = None,
    **placing: Any,
) -> Report:
    """Compute the records that a run folder lacks, and write its report.

    Args:
        experiment: From `Experiment.prepare`.
        out: The run folder; by default one under `runs/`, named from the settings. A run that is
            already there is carried on, and a different one is refused.
        batch_size: The most sequences at once; by default chosen from the free memory.
        draft: As in `jaxloop.generate`.
        **placing: `dtype`, `mesh`, `quantize` and `layout`, as in `jaxloop.load`.

    Returns:
        The report of all the records in the folder.

    Example:
        >>> from eval.tasks.addition import Addition
        >>> experiment = Experiment.prepare(Addition([1], samples=2), model, methods=["baseline"])
        >>> run(experiment, "sums").rows[0].n
        2
    """
    with Runner(experiment, batch_size, placing, draft).opened(experiment, out) as opened:
        opened.fill(experiment)
        return finish(opened)


def finish(opened: OpenRun) -> Report:
    """Write the folder's report."""
    return from_first(partial(write_report, opened.folder.path), SummaryRow)


def from_first(write: Callable[[], Report], row_type: type) -> Report:
    """The report that process 0 writes, on every process. `row_type` is that of its rows."""

    def as_json() -> Any:
        report: Any = write()
        return report._replace(page=str(report.page), rows=list(map(asdict, report.rows)))

    page, title, verdict, rows, labels, tables = hosts.from_first(as_json)
    rows = [row_type(**row) for row in rows]
    return Report(Path(page), title, verdict, rows, labels, [Table(*table) for table in tables])

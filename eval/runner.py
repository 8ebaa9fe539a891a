"""`run`: an experiment in, a run folder and its report out."""

from typing import Any

from eval.experiment import Experiment
from eval.report import Report
from eval.runs.runner import Out, Runner


def run(
    experiment: Experiment, out: Out = None, *, batch_size: int | None = None, **placing: Any
) -> Report:
    """Compute the records that a run folder lacks, and write its report.

    Args:
        experiment: From `Experiment.prepare`.
        out: The run folder; by default one under `runs/`, named from the settings. A run that is
            already there is carried on, and a different one is refused.
        batch_size: In sequences; by default chosen from the free memory.
        **placing: `dtype`, `mesh`, `quantize` and `layout`, as in `jaxloop.load`.

    Returns:
        The report of all the records in the folder.

    Example:
        >>> from eval.tasks.addition import Addition
        >>> experiment = Experiment.prepare(Addition([1], samples=2), model, methods=["baseline"])
        >>> run(experiment, "sums").rows[0].n
        2
    """
    with Runner(experiment, batch_size, placing).opened(experiment, out) as opened:
        opened.fill(experiment)
        return opened.finish()

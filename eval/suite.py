"""Several experiments on one model: one load, a run folder for each, and their comparison."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from eval.comparing import compare, require_no_run
from eval.comparing.table import TableRow
from eval.execution.run import Out, Runner
from eval.experiment import Experiment
from eval.report import Report
from eval.runner import finish, from_first
from eval.store.settings import task_name
from jaxloop.devices import hosts
from jaxloop.errors import InputError
from jaxloop.utils.files import local_path


def run_suite(
    experiments: Sequence[Experiment],
    out: Out,
    *,
    batch_size: int | None = None,
    draft: int | None = None,
    **placing: Any,
) -> Report:
    """Run each experiment in a folder of its own inside `out`, and return their comparison.

    Every folder is checked before any weights are read. Without `out`, each run takes its default
    folder.
    """
    runner = Runner(experiments[0], batch_size, placing, draft)
    for experiment in experiments[1:]:
        runner.admit(experiment)
    folders: Sequence[Path | None] = [None] * len(experiments)
    if out is not None:
        hosts.from_first(partial(require_no_run, local_path(out)))
        folders = [local_path(out) / name for name in _folder_names(experiments)]
    with ExitStack() as claims:
        runs = [
            claims.enter_context(runner.opened(experiment, folder))
            for experiment, folder in zip(experiments, folders, strict=True)
        ]
        for run, experiment in zip(runs, experiments, strict=True):
            run.fill(experiment)
            finish(run)
    paths = [str(run.folder.path) for run in runs]
    digest = hashlib.sha256(repr(sorted(paths)).encode()).hexdigest()[:8]
    folder = Path("runs", f"comparison-{digest}") if out is None else out
    return from_first(partial(compare, paths, folder), TableRow)


def _folder_names(experiments: Sequence[Experiment]) -> list[str]:
    """The name of each experiment's folder: its task's name, or its file's stem.

    Files that share a stem are told apart by their parent folders and their suffixes.
    """

    def name_of(experiment: Experiment, is_shared: bool) -> str:
        name = task_name(experiment.settings)
        if "data" in experiment.settings:
            path = Path(experiment.settings["data"])
            name = f"{path.parent.name}-{path.name}" if is_shared else path.stem
        return re.sub(r"[^\w-]", "-", name).lower()[:100]

    stems = [name_of(experiment, is_shared=False) for experiment in experiments]
    names = [
        name_of(experiment, is_shared=stems.count(stem) > 1)
        for experiment, stem in zip(experiments, stems, strict=True)
    ]
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(
                f"Two tasks would have the folder {name}. Rename one, or give it once."
            )
    return names

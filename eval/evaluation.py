"""`evaluate`: `jaxloop eval` in one call."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from inspect import signature
from typing import TYPE_CHECKING, Any

from eval.experiment import Experiment
from eval.methods import Voting
from eval.report import Report
from eval.runner import run
from eval.tasks import Task
from eval.tasks.catalogue import TASKS, task_named
from eval.tasks.data import Data, Rows
from eval.tasks.harness import PREFIX
from jaxloop import InputError, Schedule
from jaxloop.errors import quote
from jaxloop.utils.files import local_path

if TYPE_CHECKING:
    from eval.runs.models import AnyModel

_RUNNING = ("batch_size", "dtype", "mesh", "quantize", "layout")


def evaluate(
    model: AnyModel,
    task: Task | Rows,
    *,
    loops: str | Schedule | Sequence[str | Schedule] = (),
    methods: str | Sequence[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    seed: int | None = None,
    votes: int = Voting().chains,
    temperature: float = Voting().temperature,
    **options: Any,
) -> Report:
    """Compare plain, looped and chain-of-thought answers on a task, and give the verdict.

    Args:
        model: A hub id, a folder or a `jaxloop.Model`. A run on a model in memory is tied to all
            its weights and its traced code, so a changed model never carries on an old run.
        task: A name such as `addition` or `lm-eval:hellaswag`, a file, a list of dicts with
            `prompt` and `answer`, or a `Task`.
        loops: One schedule or several; by default `layer:25%:50%x2`.
        methods: As in `Experiment.prepare`; by default baseline, loop and cot.
        out: The run folder; by default one under `runs/`, named from the model and settings.
        seed: For all that is drawn; by default 0.
        votes: The chains that cot-vote samples.
        temperature: What it samples them at.
        **options: The other flags of `jaxloop eval`, with underscores and Python values: the
            task's, such as `samples`, `shots` and `match`; those of `Experiment.prepare`, such as
            `raw` and `tokenizer`; and those of `eval.runner.run`, such as `batch_size` and `mesh`.

    Returns:
        The report, with its `verdict`, summary `rows` and `page`. A notebook displays the page.

    Example:
        >>> rows = [{"prompt": f"{n} + 1 =", "answer": n + 1} for n in range(2)]
        >>> report = evaluate(model, rows, match="numeric", methods=["baseline"], max_new_tokens=2)
        >>> [(row.method, row.n) for row in report.rows]
        [('baseline', 2), ('constant', 2)]
    """
    make_task = _maker(task)
    for_task = _taken(options, signature(make_task).parameters)
    if seed is not None and "seed" in signature(make_task).parameters:
        for_task["seed"] = seed
    running = _taken(options, _RUNNING)
    preparing = {"voting": Voting(votes, temperature, seed or 0)}
    preparing |= _taken(options, signature(Experiment.prepare).parameters)
    if options:
        raise InputError(f"{quote(min(options))} is not an option of evaluate, or of this task.")
    experiment = Experiment.prepare(
        make_task(**for_task),
        model,
        methods=methods.replace(",", " ").split() if isinstance(methods, str) else methods,
        loops=[loops] if isinstance(loops, str | os.PathLike | Schedule) else loops,
        **preparing,  # type: ignore[arg-type]
    )
    return run(experiment, out, **running)


def _maker(task: Task | Rows) -> Callable[..., Task]:
    """A function from the task's own options to the task."""
    if isinstance(task, Task):
        return lambda: task
    if isinstance(task, type):
        raise InputError(f"Give an instance of the task, as in {task.__name__}().")
    if isinstance(task, str) and (task.lower() in TASKS or task.lower().startswith(PREFIX)):
        return task_named(task)
    if isinstance(task, str) and not local_path(task).exists():
        raise InputError(
            f"{quote(task)} is no file, and no task. The tasks are {', '.join(TASKS)} and "
            f"{PREFIX}NAME."
        )
    return partial(Data, task)


def _taken(options: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Those of `options` that have one of these names, which are removed from it."""
    return {name: options.pop(name) for name in names if name in options}

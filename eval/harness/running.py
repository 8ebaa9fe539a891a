"""Runs the harness's own command, in which an item that overflowed is then never right."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

from lm_eval.__main__ import cli_evaluate
from lm_eval.config.evaluate_config import EvaluatorConfig

from eval.harness.back_end import NAME, OVERFLOWED
from eval.tasks.documents import is_right_or_wrong
from eval.tasks.harness import task_manager
from jaxloop.errors import InputError

_process_tasks = EvaluatorConfig.process_tasks


def run_harness(arguments: Sequence[str], model_args: Mapping[str, Any]) -> dict[str, Any]:
    """Run `lm-eval run` with these arguments, and return its tasks with their responses.

    The command takes no task manager and returns nothing, so ours goes in where it makes its own.
    """
    tasks: dict[str, Any] = {}

    def process_tasks(config: Any, metadata: Any = None) -> Any:
        config.model_args["overflows_are_zeroed"] = True
        manager = _manager_for(config)
        load = manager.load

        def load_and_keep(names: Any) -> Any:
            loaded = load(names)
            tasks.update(loaded["tasks"])
            for task in tasks.values():
                _zero_overflows(task)
            return loaded

        manager.load = load_and_keep
        return manager

    os.environ.setdefault("DISABLE_MULTIPROC", "1")  # its bootstrap forks, which can hang JAX
    model = ["--model", NAME, "--model_args", json.dumps(model_args)]
    command = ["lm-eval", "run", *arguments, *model]
    with patch("sys.argv", command), patch.object(EvaluatorConfig, "process_tasks", process_tasks):
        try:
            cli_evaluate()
        except InputError:
            raise
        except (ValueError, FileNotFoundError) as error:  # how it refuses a task or a flag
            raise InputError(f"The harness says: {error}") from error
    return tasks


def has_overflowed(responses: Any) -> bool:
    if isinstance(responses, list | tuple):
        return any(map(has_overflowed, responses))
    return responses in (OVERFLOWED, -math.inf)


def _manager_for(config: Any) -> Any:
    """A task manager for the config's tasks.

    Plain names are looked up directly. Any pattern, file or folder among them is left to the
    harness, which resolves it with its whole index.
    """
    listed = [config.tasks] if isinstance(config.tasks, str) else config.tasks
    names = list(dict.fromkeys(name for text in listed for name in str(text).split(",")))
    if all(re.fullmatch(r"[\w-]+", name) and not Path(name).is_dir() for name in names):
        manager = task_manager(names, config.include_path, metadata=config.metadata or {})
        if set(names) <= set(manager.all_tasks):
            config.tasks = names
            return manager
    return _process_tasks(config, config.metadata)


def _zero_overflows(task: Any) -> None:
    """Make the task count an item that overflowed as wrong.

    Otherwise, among choices that all score minus infinity, the harness would take the first.
    """
    process_results = task.process_results

    @cache
    def overflowed() -> set[str]:
        return {repr(request.doc) for request in task.instances if has_overflowed(request.resps)}

    def process(doc: Any, results: Any) -> dict[str, Any]:
        metrics: dict[str, Any] = process_results(doc, results)
        if overflowed() and repr(doc) in overflowed():
            return {
                name: 0.0 if is_right_or_wrong(value) else value for name, value in metrics.items()
            }
        return metrics

    task.process_results = process

"""What the commands search, sweep and tune do with their flags."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from eval.commands.flags import ItemOptions, SplitOptions, TaskOptions, given
from eval.commands.printing import print_once
from eval.options import make_task
from jaxloop.commands import flags


def task_trial(
    checkpoint: flags.ModelOptions,
    task_options: TaskOptions,
    item_options: ItemOptions,
    split_options: SplitOptions,
) -> Any:
    task = make_task(task_options.chosen(), given(task_options, item_options, split_options))
    source = checkpoint.find()

    from eval.search.trial import Trial

    return Trial.prepare(task, source, seed=item_options.seed, **given(split_options))


def run_trial(
    name: str,
    prepare: Callable[[], Any],
    device_options: flags.DeviceOptions,
    hosts: flags.HostOptions,
    **arguments: Any,
) -> None:
    """Prepare a trial, run search, sweep or tune on it, and print the report.

    The function is given by `name`, so that JAX is imported only once the flags are checked.
    """
    with hosts.joined() as together:
        with together():
            trial = prepare()

        run = resolve_name(f"eval.search.{name}:{name}")
        report = run(trial, **arguments, **vars(device_options))
    print_once(report)

"""What the commands search, sweep and tune do with their flags."""

from pkgutil import resolve_name
from typing import Any

from eval.commands.flags import ItemOptions, SplitOptions, TaskOptions
from jaxloop.commands import flags


def run_trial(
    name: str,
    checkpoint: flags.ModelOptions,
    task_options: TaskOptions,
    item_options: ItemOptions,
    split_options: SplitOptions,
    device_options: flags.DeviceOptions,
    hosts: flags.HostOptions,
    **arguments: Any,
) -> None:
    """Call the function of this name in `eval.search`, whose import of JAX waits until then."""
    with hosts.joined() as together:
        with together():
            task = task_options.make(item_options)
            trial = split_options.prepare(task, checkpoint.find(), item_options.seed)

        from eval.commands.printing import print_report
        from jaxloop.runtime.hosts import is_first

        run = resolve_name(f"eval.search.{name}:{name}")
        report = run(trial, **arguments, **vars(device_options))
    if is_first():
        print_report(report)

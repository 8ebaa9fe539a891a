"""`jaxloop search`."""

from functools import partial
from typing import Annotated

from typer import Option

from eval.commands.flags import ItemOptions, MaxExtra, Out, SplitOptions, TaskOptions
from eval.commands.trials import run_trial, task_trial
from eval.search.budget import DEFAULT_PASSES
from jaxloop.commands import flags

EPILOG = """Examples:

    jaxloop search --data rows.csv --out my-search
    jaxloop search --task addition --lengths 2 --shots 1 --spans 2 --max-extra 8
    jaxloop eval --data other.csv --loop my-search/schedule.json --loop my-search/control.json
"""


def command(
    *,
    checkpoint: flags.ModelOptions,
    task_options: TaskOptions,
    item_options: ItemOptions,
    split_options: SplitOptions,
    spans: Annotated[
        int, Option(metavar="N", min=1, help="The most spans that a schedule may change.")
    ] = 3,
    max_extra: MaxExtra = None,
    budget: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            help="The most layer evaluations, summed over the search items. A gradient counts as "
            "three.",
            show_default=f"{DEFAULT_PASSES:,} times the layers",
        ),
    ] = None,
    out: Out = None,
    batch_size: flags.BatchSize = None,
    device_options: flags.DeviceOptions,
    hosts: flags.HostOptions,
) -> None:
    """Find a loop that gives more right answers, beside a control that adds no steps.

    The items are split first. On the search items it proposes weak repeats by their slopes, learns
    their scales, and tries full-strength repeats and damped loops. The control rescales and skips
    layers, on an equal share of the budget. Both are then compared with the plain model on the
    held-out items, and the verdict says which to use.

    It writes search.json, schedule.json and control.json for --loop, and report.html.
    """
    prepare = partial(task_trial, checkpoint, task_options, item_options, split_options)
    run_trial(
        "search",
        prepare,
        device_options,
        hosts,
        out=out,
        batch_size=batch_size,
        spans=spans,
        max_extra=max_extra,
        budget=budget,
    )

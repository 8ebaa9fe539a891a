"""`jaxloop tune`."""

from typing import Annotated

from typer import Option

from eval.commands.flags import ItemOptions, Out, SplitOptions, TaskOptions
from eval.commands.trials import run_trial
from eval.search.recipe import Recipe
from jaxloop.commands import flags

EPILOG = f"""{flags.SCHEDULES_HELP}
\b
Examples:
  jaxloop tune --data rows.csv --loop block:13:17x2 --out my-tuning
  jaxloop eval --data other.csv --loop my-tuning/schedule.json --loop my-tuning/control.json
"""


def command(
    *,
    checkpoint: flags.ModelOptions,
    task_options: TaskOptions,
    item_options: ItemOptions,
    split_options: SplitOptions,
    loops: flags.OneLoop = None,
    updates: Annotated[
        int, Option(metavar="N", min=1, help="Of the loop, and as many of the control.")
    ] = Recipe().updates,
    update_items: Annotated[
        int, Option(metavar="N", min=1, help="The search items in an update.")
    ] = Recipe().items,
    learning_rate: Annotated[
        float, Option(metavar="RATE", help="Adam's, at the start of a cosine decay.")
    ] = Recipe().learning_rate,
    out: Out = None,
    batch_size: flags.BatchSize = None,
    device_options: flags.DeviceOptions,
    hosts: flags.HostOptions,
) -> None:
    """Learn each step's two branch scales, with the weights frozen.

    It starts from the schedule's own scales, so with @scale=0 as the plain model.
    The same scales are always trained with no repeats too, as a control. Plain, control and looped
    are then compared on held-out items. Confirmed means more right answers than the control.

    It writes tune.json, schedule.json and control.json for --loop, and report.html.
    """
    loop = flags.one_loop(loops)
    recipe = Recipe(updates, update_items, learning_rate)
    options = checkpoint, task_options, item_options, split_options, device_options, hosts
    run_trial("tune", *options, loop=loop, recipe=recipe, out=out, batch_size=batch_size)

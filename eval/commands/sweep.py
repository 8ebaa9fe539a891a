"""`jaxloop sweep`."""

from functools import partial
from typing import Annotated

from typer import Option

from eval.commands.flags import (
    ItemOptions,
    MaxExtra,
    Out,
    SplitOptions,
    TaskOptions,
)
from eval.commands.trials import run_trial, task_trial
from eval.search.candidates import Space
from jaxloop.commands import flags
from jaxloop.commands.flags import integers, words

EPILOG = """Examples:

    jaxloop sweep --data rows.csv --out my-sweep
    jaxloop sweep --task addition --lengths 2 --passes 2,4 --damping @step=1/r --max-extra 12
    jaxloop eval --data other.csv --loop my-sweep/schedule.json
"""


def command(
    *,
    checkpoint: flags.ModelOptions,
    task_options: TaskOptions,
    item_options: ItemOptions,
    split_options: SplitOptions,
    kinds: Annotated[
        str, Option(metavar="NAMES", help="block, layer, or both with a comma.")
    ] = "block",
    passes: Annotated[str, Option(metavar="N,N", help="The numbers of passes to try.")] = "2",
    dampings: Annotated[
        list[str] | None,
        Option(
            "--damping",
            metavar="OPTIONS",
            help="Also try each span so damped, as in @step=1/r@anchor=0.5, where r is the passes. "
            "The flag may be repeated.",
        ),
    ] = None,
    within: Annotated[
        str, Option(metavar="I:J", help="The layers that a span may cover.")
    ] = Space.within,
    min_span: Annotated[int, Option(metavar="N", min=1, help="The fewest layers in a span.")] = 1,
    max_span: Annotated[int | None, Option(metavar="N", min=1, help="The most.")] = None,
    max_extra: MaxExtra = None,
    exact: Annotated[
        bool, Option("--exact", help="Score every candidate on every search item.")
    ] = False,
    out: Out = None,
    batch_size: flags.BatchSize = None,
    device_options: flags.DeviceOptions,
    hosts: flags.HostOptions,
) -> None:
    """Map a grid of schedules, and test the best one on unseen items.

    The items are split first. Each candidate, by default block:i:jx2 for every span, is scored by
    the log-probability of the right answer on the search items, and losers are dropped early. The
    one winner is confirmed if it gives more right answers than the plain model on held-out items.

    It writes sweep.json, schedule.json for --loop, and report.html.
    """
    space = Space(
        kinds=words(kinds),
        passes=integers("--passes", passes),
        dampings=dampings or (),
        within=within,
        min_span=min_span,
        max_span=max_span,
        max_extra=max_extra,
    )
    prepare = partial(task_trial, checkpoint, task_options, item_options, split_options)
    run_trial(
        "sweep",
        prepare,
        device_options,
        hosts,
        space=space,
        out=out,
        exact=exact,
        batch_size=batch_size,
    )

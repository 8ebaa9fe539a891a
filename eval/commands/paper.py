"""`jaxloop paper`."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from typer import Option

from eval.commands.flags import CotTokens, Counts, ItemOptions, Out, given
from eval.commands.printing import print_once
from eval.paper.grid import EVERY_LENGTH, PARTS, QUICK, Size
from jaxloop.commands import flags, least_time
from jaxloop.commands.flags import words
from jaxloop.errors import InputError
from jaxloop.utils.options import parse_mesh
from jaxloop.utils.terminal import print_figures
from jaxloop.utils.units import with_prefix

EPILOG = """Examples:

    jaxloop paper --quick
    jaxloop paper --model Qwen/Qwen2.5-7B-Instruct --dry-run --device h100
    jaxloop paper --model Qwen/Qwen2.5-7B-Instruct --parts failures,recall
"""


def command(
    *,
    checkpoint: flags.ModelOptions,
    quick: Annotated[
        bool, Option("--quick", help="Every part, on few and short strings, with short chains.")
    ] = False,
    parts: Annotated[
        str,
        Option(
            "--parts",
            metavar="NAMES",
            help=f"Some of {', '.join(PARTS)}, separated by commas.",
            show_default="all",
        ),
    ] = ",".join(PARTS),
    all_lengths: Annotated[
        bool, Option("--all-lengths", help="Plot the error at 30, 40, ..., 130.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="State the cost, and stop.")] = False,
    device: flags.Device = None,
    item_options: ItemOptions,
    counts: Counts = None,
    max_new_tokens: flags.MaxNewTokens = None,
    cot_tokens: CotTokens = None,
    out: Out = None,
    batch_size: flags.BatchSize = None,
    draft: flags.Draft = None,
    device_options: flags.DeviceOptions,
    hosts: flags.HostOptions,
) -> None:
    """Run every table and figure of the paper, with the spans scaled to the model's depth.

    It states its cost first. A cell that several parts need runs once, and parts that are run one
    at a time add up in one folder and one report. The paper's published figures stand beside yours.
    """
    if device is not None and not dry_run:
        raise InputError("--device only plans. Add --dry-run, or leave it out to run here.")
    size = QUICK if quick else Size()
    lengths = given(item_options).get("lengths")
    asked: dict[str, Any] = {
        "lengths": lengths,
        "samples": item_options.samples,
        "cot_tokens": cot_tokens,
        "curve_lengths": EVERY_LENGTH if all_lengths else lengths,
    }
    size = size._replace(**{name: value for name, value in asked.items() if value is not None})

    with hosts.joined() as together:
        from eval.paper.dry_run import stand_in_tokenizer
        from eval.paper.study import Study
        from jaxloop.devices.hosts import is_first

        with together():
            source = checkpoint.find()
            study = Study.prepare(
                source,
                size,
                parts=words(parts),
                seed=item_options.seed,
                counts=counts or "binomial",
                max_new_tokens=max_new_tokens,
                tokenizer=stand_in_tokenizer(source) if dry_run else None,
            )
        costs = study.costs(device, batch_size=batch_size, **vars(device_options))
        if is_first():
            _print_costs(costs, device, device_options.mesh)
        if dry_run:
            return
        report = study.run(out, batch_size=batch_size, draft=draft, **vars(device_options))
    print_once(report)


def _print_costs(
    costs: Mapping[str, Sequence[float]], device: str | None, mesh: str | None
) -> None:
    def row(part: str, cost: Sequence[float]) -> list[str]:
        replies, new_tokens, flops, seconds = cost
        figures = [part, f"{replies:,}", f"{new_tokens:,}", with_prefix(flops, "FLOP")]
        return [*figures, least_time.shown(seconds)] if device else figures

    rows = [row(part, cost) for part, cost in costs.items()]
    total = [sum(column) for column in zip(*costs.values(), strict=True)]
    header = ["part", "replies", "new tokens", "FLOPs"]
    print("The cost, if every reply reaches its token limit. A shared cell counts once.\n")
    print_figures([*header, "least time"] if device else header, [rows, [row("all", total)]])
    if device:
        count = math.prod(parse_mesh(mesh or "data=1"))
        print("\n" + least_time.legend("those replies", count, device))
    print()

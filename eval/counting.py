"""`python -m eval.counting` and `jaxloop count`."""

import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from eval.commands.evaluate import evaluated
from eval.commands.flags import Counts, ItemOptions, MethodOptions, Out, Separator, TaskOptions
from eval.commands.printing import print_once
from jaxloop.commands import flags
from jaxloop.commands.app import run_alone

if TYPE_CHECKING:
    from eval.analysis.summary import SummaryRow

SMALL = ItemOptions(lengths="4,8,30,60", samples=12)  # for the small model
SMALL_COT_TOKENS = 128
# The paper's test of which layers can be repeated: the first eighth, a middle one and the last.
TOUR = MethodOptions(
    methods="baseline,loop",
    loops=["layer:0%:12.5%x2", "layer:43.75%:56.25%x2", "layer:87.5%:100%x2"],
    max_new_tokens=32,
)

EPILOG = f"""{flags.SCHEDULES_HELP}
Examples:

    python -m eval.counting
    python -m eval.counting --model Qwen/Qwen2.5-7B-Instruct
    python -m eval.counting --model qwen-7b --methods baseline,loop --loop block:12:16x2
"""


def command(
    *,
    checkpoint: flags.ModelOptions,
    item_options: ItemOptions,
    counts: Counts = None,
    separator: Separator = None,
    method_options: MethodOptions,
    out: Out = None,
    batch_size: flags.BatchSize = None,
    draft: flags.Draft = None,
    device_options: flags.DeviceOptions,
    hosts: flags.HostOptions,
) -> None:
    """Compare plain, looped and chain-of-thought answers on counting.

    The model counts the a's in random strings of a and b. baseline asks for the answer alone; loop
    gives the same prompt to the looped model; cot asks the plain model to reason step by step.
    Decoding is pure argmax. The table adds constant, which always answers half the length.

    With --model this runs the paper's main table: 100 strings each of 30, 45, 60, 80, 100 and 130
    letters. Without it, a small model gets 12 strings each of 4, 8, 30 and 60 letters.

    With no model, task or method flags at all, it is a tour of about a minute. That model cannot
    count, so the tour asks it for facts, with its first, middle or last layers run twice.
    """
    task_options = TaskOptions(["counting"], counts=counts, separator=separator)
    is_small = checkpoint.model is None and checkpoint.adapter is None
    asked = counts, separator, item_options, method_options
    is_tour = is_small and asked == (None, None, ItemOptions(), MethodOptions())
    if is_tour:
        task_options, method_options = TaskOptions(["recall"]), TOUR
    elif is_small:
        given = {name: value for name, value in vars(item_options).items() if value is not None}
        item_options = replace(SMALL, **given)
        cot_tokens = method_options.cot_tokens or SMALL_COT_TOKENS
        method_options = replace(method_options, cot_tokens=cot_tokens)
    groups = item_options, method_options, device_options
    running = {"out": out, "batch_size": batch_size, "draft": draft}
    report = evaluated(checkpoint, hosts, task_options, *groups, **running)
    print_once(report._replace(verdict=tour_conclusion(report.rows)) if is_tour else report)


def tour_conclusion(rows: "Sequence[SummaryRow]") -> list[str]:
    """Which layers survive a repeat, which is to keep half of the plain model's right answers."""
    plain, first, middle, last, *_ = (row.accuracy for row in rows)
    headline = "The paper found that only the middle layers survive a repeat. This run does not."
    if max(first, last) < plain / 2 < middle:
        headline = "Only the middle layers survive a repeat, as the paper found."
    return [
        headline,
        f"The model recalls {plain:.0%} of these facts: {first:.0%} with its first layers run "
        f"twice, {middle:.0%} with middle ones,\nand {last:.0%} with its last. A reply that runs "
        "on to its limit counts as wrong.",
        "Next: see whether a loop helps a larger model to count, beside chain of thought (15 GB):",
        f"  {shlex.quote(sys.executable)} -m eval.counting --model Qwen/Qwen2.5-7B-Instruct",
    ]


if __name__ == "__main__":
    run_alone(command, "python -m eval.counting", EPILOG)

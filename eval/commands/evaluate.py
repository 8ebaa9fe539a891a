"""`jaxloop eval`."""

from typing import TYPE_CHECKING, Any

from eval.commands.flags import ItemOptions, MethodOptions, Out, TaskOptions, given
from eval.commands.printing import print_once
from jaxloop.commands import flags

if TYPE_CHECKING:
    from eval.report import Report

EPILOG = f"""{flags.SCHEDULES_HELP}
Examples:

    jaxloop eval --task pointers --lengths 1,2,4 --samples 20 --cot-tokens 128
    jaxloop eval --data sums.csv --methods baseline,loop --loop block:13:17x2
    jaxloop eval --data arc_easy.parquet --match likelihood --shots 5 --methods baseline,loop
    jaxloop eval --task lm-eval:hellaswag --samples 200
    jaxloop eval --data arc.parquet --data piqa.parquet --passes 1,2,4 --methods baseline,loop
"""


def command(
    *,
    checkpoint: flags.ModelOptions,
    task_options: TaskOptions,
    item_options: ItemOptions,
    method_options: MethodOptions,
    out: Out = None,
    batch_size: flags.BatchSize = None,
    draft: flags.Draft = None,
    device_options: flags.DeviceOptions,
    hosts: flags.HostOptions,
) -> None:
    """Compare plain, looped and chain-of-thought answers on a task or on your own file.

    baseline asks for the answer alone, and loop gives that prompt to the looped model. cot asks the
    plain model to reason step by step, cot-counter to keep a running state, cot-vote takes the
    majority of sampled chains, and cot-loop and cot-loop-vote do those on the looped model. The
    table adds constant, which never reads the input.

    It ends with a verdict, and writes verdict.json and report.html. With several tasks, each gets
    a run folder inside --out, beside their comparison.
    """
    groups = item_options, method_options, device_options
    running = {"out": out, "batch_size": batch_size, "draft": draft}
    print_once(evaluated(checkpoint, hosts, task_options, *groups, **running))


def evaluated(
    checkpoint: flags.ModelOptions,
    hosts: flags.HostOptions,
    task_options: TaskOptions,
    *groups: Any,
    **running: Any,
) -> "Report":
    """The report of the evaluation that these groups of flags ask for."""
    from eval.evaluation import evaluate

    with hosts.joined() as together:
        with together():
            tasks = task_options.all_chosen()
            options = given(task_options, *groups)
            source = checkpoint.find()
        return evaluate(source, tasks if len(tasks) > 1 else tasks[0], **running, **options)

"""`jaxloop tune`."""

from dataclasses import dataclass, replace
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Annotated, Any, ClassVar

from typer import Option

from eval.commands.flags import ItemOptions, Out, SplitOptions, TaskOptions, given
from eval.commands.trials import run_trial
from eval.options import make_task
from eval.tasks.data import Data
from eval.tasks.templates import PLACEHOLDER
from jaxloop.commands import flags
from jaxloop.errors import InputError
from jaxloop.schedule import KINDS, SCALES
from jaxloop.training.recipe import ADAMW, Learning, Recipe

EPILOG = f"""{flags.SCHEDULES_HELP}
Examples:

    jaxloop tune --data rows.csv --loop block:13:17x2 --out my-tuning
    jaxloop tune --data gsm8k.jsonl --train-on solution --learn lora,inject --loop block:12:18x2
    jaxloop tune --task chains --raw --loop block:12:16x2 --learn lora --passes 2:4
    jaxloop eval --data other.csv --loop my-tuning/schedule.json --loop my-tuning/control.json
"""


def _count(text: str, default: str | bool = True, least: int = 1) -> Any:
    return Option(metavar="N", min=least, help=text, show_default=default)


@dataclass(frozen=True)
class TextOptions:
    heading: ClassVar = "What it trains on"

    text: Annotated[
        str | None, Option(metavar="FILE", help="Train on this plain text, in place of a task.")
    ] = None
    train_on: Annotated[
        str | None,
        Option(
            metavar="WHAT",
            help="answer, or a file's worked solution. Then the test is of chains of thought.",
            show_default="answer",
        ),
    ] = None
    test_data: Annotated[
        str | None, Option(metavar="FILE", help="The held-out items, in place of a split.")
    ] = None
    context: Annotated[
        int | None, _count("The most tokens of an example.", "128 for --text, or all", least=2)
    ] = None


def command(
    *,
    checkpoint: flags.ModelOptions,
    task_options: TaskOptions,
    item_options: ItemOptions,
    split_options: SplitOptions,
    text_options: TextOptions,
    loops: flags.OneLoop = None,
    learn: Annotated[
        str, Option(metavar="KINDS", help=f"What to train: some of {', '.join(KINDS)}.")
    ] = SCALES,
    rank: flags.Rank = None,
    train_layers: Annotated[
        str | None,
        Option(metavar="A:B", help="For lora and layers.", show_default="those that repeat"),
    ] = None,
    passes: Annotated[
        str | None,
        Option(
            metavar="N,N", help="The updates take these in turn, or draw from a range like 2:6."
        ),
    ] = None,
    backprop_passes: Annotated[
        int | None, _count("Stop the gradient before the last so many passes.")
    ] = None,
    seeds: Annotated[int, Option(metavar="N", help="How many times each side is trained.")] = 1,
    control: Annotated[
        str,
        Option(metavar="WHAT", help="The control of learned weights gets equal flops or updates."),
    ] = "flops",
    hold_on: Annotated[
        str | None, Option(metavar="FILE", help="Hold the model near the plain one on this text.")
    ] = None,
    hold_weight: Annotated[
        float, Option(metavar="W", help="What multiplies the KL divergence there.")
    ] = 1.0,
    updates: Annotated[int, _count("Of the loop.")] = Recipe().updates,
    update_items: Annotated[int, _count("The items in an update.")] = Recipe().items,
    optimizer: Annotated[str, Option(metavar="NAME", help="adamw or muon.")] = ADAMW,
    learning_rate: Annotated[
        float | None,
        Option(
            metavar="RATE",
            help="At the start of a cosine decay.",
            show_default="0.03 for scales, 0.00005 for layers, otherwise 0.002",
        ),
    ] = None,
    warmup: Annotated[int, _count("The updates over which the rate first rises.", least=0)] = 0,
    validate_every: Annotated[
        int | None, _count("The updates between two validations.", "a tenth of them")
    ] = None,
    out: Out = None,
    batch_size: flags.BatchSize = None,
    device_options: flags.DeviceOptions,
    hosts: flags.HostOptions,
) -> None:
    """Train through a loop, and test it against a control that has no loop.

    scales are two for each step. lora is shared by all passes, and pass-lora has one for each. map
    stands before the span and between its passes. inject makes a later pass's input from the state
    and the loop's own input. layers are trained whole.

    The control of learned weights is ordinary fine-tuning, of as many layers as the loop has
    trained steps. Confirmed means more right answers than it and the plain model on held-out items
    and, for learned weights, over two or more --seeds. Plain text, and conversations or
    completions with no --match, are tested by their held-out loss.

    It writes tune.json, schedule.json and control.json for --loop, any weights, and report.html.
    """
    counts = passes if passes is None or ":" in passes else flags.integers("--passes", passes)
    recipe = Recipe(updates, update_items, learning_rate, optimizer, warmup)
    # This refuses bad flags before JAX is imported.
    recipe.checked(Learning.of(learn, rank, train_layers, counts, backprop_passes).kinds)
    run_trial(
        "tune",
        partial(_trial, checkpoint, task_options, item_options, split_options, text_options),
        device_options,
        hosts,
        loop=flags.one_loop(loops) if loops else None,
        recipe=recipe,
        out=out,
        learn=learn,
        rank=rank,
        train_layers=train_layers,
        passes=counts,
        backprop_passes=backprop_passes,
        seeds=seeds,
        control=control.lower(),
        validate_every=validate_every,
        hold_on=hold_on,
        hold_weight=hold_weight,
        batch_size=batch_size,
    )


def _trial(
    checkpoint: flags.ModelOptions,
    task_options: TaskOptions,
    item_options: ItemOptions,
    split_options: SplitOptions,
    text_options: TextOptions,
) -> Any:
    """The trial of plain text, of conversations or completions, or else of a task."""
    from eval.search import dialogues, plain_text, trial

    options = given(task_options, item_options, split_options, text_options)
    if text := options.pop("text", None):
        others = {flag: True for flag in ("task", "data") if getattr(task_options, flag)}
        _refuse_unused(options | others, plain_text.text_trial, "--text")
        return plain_text.text_trial(text, checkpoint.find(), **options)

    chosen: Any = task_options.chosen()
    names_columns = task_options.prompt_column or task_options.answer_column
    form = dialogues.form_of(chosen) if isinstance(chosen, Path) and not names_columns else None
    if form and not task_options.match:
        _refuse_unused(options, dialogues.dialogue_trial, "this file, with no --match")
        return dialogues.dialogue_trial(chosen, checkpoint.find(), **options)

    def rows_of(file: Any) -> Any:
        return [dialogue.as_row for dialogue in dialogues.read_dialogues(file)] if form else file

    task = make_task(rows_of(chosen), options)
    asked = given(split_options, text_options)
    if test_data := asked.pop("test_data", None):
        if not isinstance(task, Data):
            raise InputError("--test-data goes with --data or --text.")
        task = task.with_test_data(rows_of(test_data))
    if form:  # its prompts are whole, and so are its replies
        asked.setdefault("prompt", PLACEHOLDER)
        if any(map(task.solution_of, task.items(None))):
            asked.setdefault("train_on", trial.SOLUTION)
    prepared = trial.Trial.prepare(task, checkpoint.find(), seed=item_options.seed, **asked)
    if form:
        prepared = replace(prepared, options=prepared.options | {"data": str(chosen)})
    if form == dialogues.MESSAGES:
        prepared = dialogues.with_earlier_replies(prepared, split_options.stop or ())
    return prepared


def _refuse_unused(options: dict[str, Any], make: Any, subject: str) -> None:
    if unused := options.keys() - signature(make).parameters.keys():
        raise InputError(f"--{min(unused).replace('_', '-')} does not apply to {subject}.")

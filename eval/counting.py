"""`python -m eval.counting` and `jaxloop count`."""

import shlex
import sys
from collections.abc import Sequence
from typing import Annotated

from typer import Option

from eval.methods import COT_TOKENS, METHODS
from eval.tasks.counting import COT_PROMPT, PROMPT, Counting
from jaxloop.commands import flags
from jaxloop.commands.app import run_alone
from jaxloop.commands.cluster import cluster
from jaxloop.defaults import SMALL_MODEL
from jaxloop.errors import InputError, quote
from jaxloop.files import local_path

PAPER = Counting()
TOUR = Counting(lengths=(30, 60), samples=12)
TOUR_COT_TOKENS = 128

EPILOG = f"""{flags.SCHEDULES_HELP}
\b
Examples:
  python -m eval.counting
  python -m eval.counting --model Qwen/Qwen2.5-7B-Instruct
  python -m eval.counting --model qwen-7b --methods baseline,loop --loop block:12:16x2
"""

_AFTER_THE_TOUR = """
This was the tour, on a model of 135 million parameters. It shows that the three methods run, and
what each costs. It cannot show whether looping helps: so small a model does not count, and a gap
between methods on so few strings may be chance or a shift in bias. Read each row against constant.

For the paper's table, on accelerators (15 GB of weights for the 7B, and 145 GB for the 72B):
  {python} -m eval.counting --model Qwen/Qwen2.5-7B-Instruct
  {python} -m eval.counting --model Qwen/Qwen2.5-72B-Instruct"""


def _listed(numbers: Sequence[int]) -> str:
    return ",".join(map(str, numbers))


def command(
    model: flags.ModelFlag = None,
    loops: flags.Loops = None,
    methods: Annotated[
        str, Option(metavar="NAMES", help="The methods to run, separated by commas.")
    ] = ",".join(METHODS),
    lengths: Annotated[
        str | None,
        Option(
            metavar="N,N",
            help="Letters in a string.",
            show_default=f"{_listed(PAPER.lengths)}; tour: {_listed(TOUR.lengths)}",
        ),
    ] = None,
    samples: Annotated[
        int | None,
        Option(
            metavar="N",
            help="Distinct strings of each length.",
            show_default=f"{PAPER.samples}; tour: {TOUR.samples}",
        ),
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="The seed for the strings.")] = PAPER.seed,
    max_new_tokens: flags.MaxNewTokens = None,
    cot_tokens: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            help="The token budget of a chain of thought.",
            show_default=f"{COT_TOKENS}, or what the context leaves; tour: {TOUR_COT_TOKENS}",
        ),
    ] = None,
    prompt: Annotated[
        str,
        Option(
            metavar="TEXT",
            help="The prompt of baseline and loop, with {string} where the letters go. For a line "
            "break, type a real one.",
            show_default=repr(PROMPT),
        ),
    ] = PROMPT,
    cot_prompt: Annotated[
        str,
        Option(
            metavar="TEXT", help="The same for chain of thought.", show_default=repr(COT_PROMPT)
        ),
    ] = COT_PROMPT,
    separator: Annotated[
        str, Option(metavar="TEXT", help="What stands between letters.", show_default="one space")
    ] = PAPER.separator,
    out: Annotated[
        str | None,
        Option(
            metavar="DIR",
            help="The run folder. A run in it is carried on, with more methods, lengths or "
            "samples if you ask; no record is ever overwritten.",
            show_default="under runs/, named from the model and settings",
        ),
    ] = None,
    batch_size: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Strings in a batch.", show_default="from free memory"),
    ] = None,
    revision: flags.Revision = None,
    dtype: flags.Dtype = None,
    mesh: flags.MeshFlag = None,
    quantize: flags.Quantize = None,
    layout: flags.Layout = None,
    coordinator: flags.Coordinator = None,
    num_processes: flags.NumProcesses = None,
    process_id: flags.ProcessId = None,
    distributed: flags.Distributed = False,
) -> None:
    """Compare plain, looped and chain-of-thought answers on counting.

    The model counts the a's in random strings of a and b. baseline asks for the answer alone; loop
    gives the same prompt to the looped model; cot asks the plain model to reason step by step.
    Decoding is pure argmax. The table adds constant, which always answers half the length.

    With --model this runs the paper's main table. Without it, a tour of a few minutes on a small
    model.
    """
    tour = model is None
    defaults = TOUR if tour else PAPER
    with cluster(coordinator, num_processes, process_id, distributed) as together:
        with together():
            path = None if out is None else local_path(out)
            task = Counting(
                lengths=defaults.lengths if lengths is None else _parse_lengths(lengths),
                samples=defaults.samples if samples is None else samples,
                seed=seed,
                separator=separator,
                prompt=prompt,
                cot_prompt=cot_prompt,
            )

            from eval.experiment import Experiment

            experiment = Experiment.prepare(
                task,
                SMALL_MODEL if model is None else model,
                revision=revision,
                methods=_words(methods.lower()),
                loops=loops or (),
                max_new_tokens=max_new_tokens,
                cot_tokens=cot_tokens or (TOUR_COT_TOKENS if tour else None),
            )

        from eval.runner import run
        from eval.summary import print_summary
        from jaxloop.hosts import is_first

        folder, rows = run(
            experiment,
            path,
            dtype=dtype,
            mesh=mesh,
            quantize=quantize,
            layout=layout,
            batch_size=batch_size,
        )
    if not is_first():
        return
    print(f"Counting with {experiment.source.name}\n")
    print_summary(rows)
    print(f"\nReplies, timings and this table are in {folder}")
    if tour:
        print(_AFTER_THE_TOUR.format(python=shlex.quote(sys.executable)))


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _parse_lengths(text: str) -> list[int]:
    try:
        return [int(word) for word in _words(text)]
    except ValueError:
        raise InputError(f"Bad --lengths {quote(text)}: write them as in 30,45,60.") from None


if __name__ == "__main__":
    run_alone(command, "python -m eval.counting", EPILOG)

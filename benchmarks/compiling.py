"""`python -m benchmarks.compiling`: the programs of the paper's table, compiled for a GPU."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

from benchmarks.abstract import H100, Compiler, Program, one_gpu, placed
from benchmarks.shapes import shape_named
from eval.paper.grid import Grid, Size
from jaxloop import InputError, Schedule
from jaxloop.commands.app import run_alone
from jaxloop.devices import backend
from jaxloop.devices.published import usable_bytes
from jaxloop.engine.engine import Engine
from jaxloop.engine.footprint import Footprint
from jaxloop.engine.precompiler import without_weights
from jaxloop.engine.prefix_tree import new_tokens
from jaxloop.engine.requests import ReplyRequest
from jaxloop.engine.workload import Workload
from jaxloop.placement import Placement

EPILOG = """Example:

    JAX_PLATFORMS=cpu python -m benchmarks.compiling --then layer:20:60x4
"""

_INSTRUCTION, _AROUND_THE_STRING = 36, 24  # tokens of a prompt that are shared, and that are not
_ANSWER, _ANSWER_LIMIT, _CHAIN_LIMIT = 3, 16, 4096
_MORE = "layer:20:37x2", "layer:20:60x2", "layer:20:60x4", "model:x8"


def run_method(
    placement: Placement, free: int, compiler: Compiler, schedule: Schedule, token_limit: int
) -> None:
    """Take one method of the table through the real engine, at each of the paper's lengths.

    A direct answer has three tokens, and a chain about eight for each letter of its string.
    """
    model, size, rng = without_weights(placement), Size(), np.random.default_rng(0)
    for length in size.lengths:
        prompts = rng.integers(
            9999, size=(size.samples, _INSTRUCTION + _AROUND_THE_STRING + length)
        )
        prompts[:, :_INSTRUCTION] = prompts[0, :_INSTRUCTION]
        rows = list(prompts.astype(np.int32))
        replies = np.full(size.samples, _ANSWER)
        if token_limit == _CHAIN_LIMIT:
            replies = rng.lognormal(np.log(8 * length), 0.4, size.samples).clip(2, token_limit)
        workload = Workload.of(
            schedule, len(rows[0]), token_limit, len(rows), sum(new_tokens(rows))
        )
        limits = Footprint(placement).within(workload, None, free)
        if limits is None:
            raise InputError(f"One sequence under {schedule} does not fit beside the weights.")
        engine = Engine(model, schedule, limits, compiler)
        for prompt, tokens in zip(rows, replies.astype(int).tolist(), strict=True):
            engine.add(ReplyRequest(prompt, tokens))
        while engine.has_work:
            engine.step()


def print_programs(title: str, programs: Iterable[Program]) -> None:
    by_name = defaultdict(list)
    for program in programs:
        by_name[program.name].append(program.seconds)
    print(f"{title}: {sum(map(sum, by_name.values())):.1f} CPU seconds", flush=True)
    for name, seconds in sorted(by_name.items(), key=lambda pair: -sum(pair[1])):
        print(f"  {len(seconds):3} x {name:<12} {sum(seconds):6.1f}", flush=True)


def command(
    shape: Annotated[str, Option(metavar="SIZE", help="A Qwen2.5 shape.")] = "72B",
    quantize: Annotated[str, Option(metavar="KIND", help="int4, int8 or none.")] = "int4",
    then: Annotated[
        list[str] | None, Option(metavar="SCHEDULE", help="One to add afterwards. Repeatable.")
    ] = None,
    gpu: Annotated[Path, Option(metavar="FILE", help="An XLA target config.")] = H100,
    device_memory: Annotated[float, Option(metavar="GB", min=1, max=1e5, help="A GPU's.")] = 80,
) -> None:
    """Compile the paper's main table for a GPU that need not be attached, and then more schedules.

    It prints the programs, and the seconds to trace and compile them. It needs the CUDA plugin.
    """
    config = shape_named(shape)
    more = [Schedule.parse(text, config) for text in then or (_MORE if shape == "72B" else ())]
    plain, loop, compiler = Schedule.parse(None, config), Grid(config.num_layers).main, Compiler()
    mesh = one_gpu(gpu)
    with backend.assuming("gpu"):
        placement = placed(config, mesh, None if quantize == "none" else quantize)
        free = usable_bytes("gpu", device_memory) - placement.weight_bytes()
        table = (plain, _ANSWER_LIMIT), (loop, _ANSWER_LIMIT), (plain, _CHAIN_LIMIT)
        for schedule, token_limit in table:
            run_method(placement, free, compiler, schedule, token_limit)
        print_programs(f"The baseline, {loop} and chains of thought", compiler.programs.values())
        for schedule in more:
            known = len(compiler.programs)
            run_method(placement, free, compiler, schedule, _ANSWER_LIMIT)
            new = list(compiler.programs.values())[known:]
            print_programs(f"Then {schedule}, of {len(schedule.steps)} steps", new)


if __name__ == "__main__":
    run_alone(command, "python -m benchmarks.compiling", EPILOG)

"""`jaxloop plan`."""

import math
from typing import Annotated

from typer import Option

from jaxloop.commands import flags
from jaxloop.defaults import ANSWER_TOKENS, DEFAULT_LOOP, SMALL_MODEL, token_budget
from jaxloop.options import parse_mesh
from jaxloop.schedule import distinct_schedules

EPILOG = f"""{flags.SCHEDULES_HELP}
\b
Example:
  jaxloop plan --model Qwen/Qwen2.5-72B-Instruct --dtype bfloat16 --mesh model=8 --batch-size 100
"""


def command(
    model: flags.ModelFlag = None,
    loops: flags.Loops = None,
    batch_size: Annotated[int, Option(metavar="N", min=1, help="Sequences in a batch.")] = 1,
    prompt_tokens: Annotated[int, Option(metavar="N", min=1, help="Tokens in a prompt.")] = 192,
    max_new_tokens: flags.MaxNewTokens = None,
    revision: flags.Revision = None,
    dtype: flags.Dtype = None,
    mesh: flags.MeshFlag = None,
) -> None:
    """Show a schedule's path, its memory on each device and its FLOPs.

    It reads the config alone: no weights are downloaded, and the devices of --mesh need not be
    attached. The plain model is shown for comparison.
    """
    from jaxloop.checkpoint.hf_config import read_config
    from jaxloop.checkpoint.source import Source

    source = Source.find(SMALL_MODEL if model is None else model, revision)
    config = read_config(source)
    schedules = distinct_schedules([None, *(loops or [DEFAULT_LOOP])], config.num_layers)
    budget = token_budget(config, prompt_tokens, max_new_tokens, ANSWER_TOKENS)

    from jaxloop.backend import compute_dtype
    from jaxloop.footprint import Footprint, Workload, default_mesh, flops
    from jaxloop.model.parameters import parameters
    from jaxloop.sharding import abstract_mesh, mesh_text
    from jaxloop.terminal import print_figures

    resolved = compute_dtype(dtype)
    data, ways = parse_mesh(default_mesh(config, resolved) if mesh is None else mesh)
    footprint = Footprint(config, resolved, abstract_mesh(data, ways, config))

    def row(name: str, steps: int) -> list[str]:
        batch = footprint.batch_bytes(
            Workload(steps, prompt_tokens, budget), -(-batch_size // data)
        )
        memory = [footprint.weight_bytes(), *batch]
        sizes = [_with_prefix(size, "B") for size in (*memory, sum(memory))]
        work = _with_prefix(flops(config, steps, prompt_tokens, budget), "FLOP")
        return [name, str(steps), *sizes, work]

    count = sum(math.prod(parameter.shape) for parameter in parameters(config))
    print(f"Model: {source.name}, {config.num_layers} layers, {count:,} parameters, {resolved}")
    print(f"Mesh:  {mesh_text(footprint.mesh)}")
    print(f"Batch: {batch_size}, with {prompt_tokens} prompt tokens and {budget} new ones each\n")
    print_figures(
        ["schedule", "steps", "weights", "cache", "working", "total", "FLOPs a reply"],
        [[row(str(schedule), len(schedule.path)) for schedule in schedules]],
    )
    print("\nMemory is for one device. Working memory is a rough estimate for the prefill.")
    for schedule in schedules[1:]:
        print(f"\nPath of {schedule}:\n{' '.join(map(str, schedule.path))}")


def _with_prefix(amount: int, unit: str) -> str:
    power = min((len(str(amount)) - 1) // 3, 6)
    return f"{amount / 1000**power:.1f} {['', *'kMGTPE'][power]}{unit}"

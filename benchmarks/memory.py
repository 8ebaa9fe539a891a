"""`python -m benchmarks.memory`: what `jaxloop plan` says, beside the compiler's own analysis."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from benchmarks.shapes import SHAPES
from jaxloop import Schedule
from jaxloop.commands import flags
from jaxloop.commands.app import run_alone
from jaxloop.defaults import DEFAULT_LOOP
from jaxloop.utils.options import parse_mesh, require_choice

EPILOG = """\b
Examples:
  python -m benchmarks.memory --mesh data=4,model=8 --dtype bfloat16
  JAX_PLATFORMS=cpu python -m benchmarks.memory --mesh data=2,model=16 --tpu v5e:4x8
"""


def command(
    shape: Annotated[str, Option(metavar="SIZE", help="A Qwen2.5 shape.")] = "72B",
    mesh: Annotated[str, Option(metavar="SIZES", help="As in data=2,model=4.")] = "model=8",
    loop: Annotated[str, Option(metavar="SCHEDULE", help="The schedule.")] = DEFAULT_LOOP,
    batch_size: Annotated[int, Option(metavar="N", min=1, help="Sequences in a batch.")] = 100,
    prompt_tokens: Annotated[int, Option(metavar="N", min=1, help="Tokens in a prompt.")] = 192,
    max_new_tokens: Annotated[int, Option(metavar="N", min=2, help="The budget.")] = 16,
    tpu: Annotated[
        str | None, Option(metavar="TOPOLOGY", help="Compile for this slice, with libtpu.")
    ] = None,
    gpu: Annotated[
        Path | None,
        Option(metavar="FILE", help="Compile for this XLA target config, with the CUDA plugin."),
    ] = None,
    dtype: flags.Dtype = None,
    quantize: flags.Quantize = None,
    layout: flags.Layout = None,
) -> None:
    """Compile one batch's programs from shapes alone, and compare their peak with the plan's.

    It compiles for simulated CPU devices, or for accelerators that need not be attached.
    """
    from dataclasses import replace

    import numpy as np
    from jax.sharding import Mesh

    from benchmarks.abstract import compile_batch
    from jaxloop.runtime import backend
    from jaxloop.runtime.footprint import Footprint, Workload
    from jaxloop.runtime.placement import Placement
    from jaxloop.runtime.sharding import device_mesh

    config = SHAPES[require_choice("shape", shape.upper(), (*SHAPES,))]
    schedule, (data, model) = Schedule.parse(loop, config.num_layers), parse_mesh(mesh)
    platform, devices = _devices(data * model, tpu, gpu)
    grid = device_mesh(Mesh(np.reshape(devices, (data, model)), ("data", "model")), config)
    rows, workload = (
        -(-batch_size // data),
        Workload.of(schedule, prompt_tokens, max_new_tokens),
    )
    with backend.assuming(platform):
        placement = replace(Placement.unplaced(config, dtype, layout, quantize), mesh=grid)
        planned = placement.weight_bytes() + sum(Footprint(placement).need(workload, rows))
        programs = compile_batch(placement, schedule, rows, prompt_tokens, max_new_tokens)
    peak = max(program.peak_bytes for program in programs)
    for name in ("prefill", "regroup", "decode"):
        print(f"{name}: {max(p.peak_bytes for p in programs if p.name == name) / 1e9:.2f} GB")
    print(f"plan: {planned / 1e9:.2f} GB, {planned / peak:.2f} times the compiler's peak")


def _devices(count: int, tpu: str | None, gpu: Path | None) -> tuple[str, list[Any]]:
    import jax
    from jax.experimental.topologies import get_topology_desc

    if tpu is not None:
        return "tpu", get_topology_desc(tpu, "tpu").devices[:count]
    if gpu is not None:
        node = get_topology_desc(
            "node", "cuda", target_config=gpu.read_text(), topology=f"1x1x{count}"
        )
        return "gpu", node.devices
    jax.config.update("jax_num_cpu_devices", count)
    return "cpu", jax.devices("cpu")


if __name__ == "__main__":
    run_alone(command, "python -m benchmarks.memory", EPILOG)

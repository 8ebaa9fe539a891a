"""`python -m benchmarks.memory`: what `jaxloop plan` says, beside the compiler's own analysis."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from benchmarks import audit
from benchmarks.shapes import shape_named
from jaxloop import Schedule
from jaxloop.commands import flags
from jaxloop.commands.app import run_alone
from jaxloop.schedule.stack import DEFAULT_LOOP
from jaxloop.utils.options import parse_mesh

if TYPE_CHECKING:
    from benchmarks.abstract import Program

EPILOG = """Examples:

    python -m benchmarks.memory --mesh data=4,model=8 --dtype bfloat16
    JAX_PLATFORMS=cpu python -m benchmarks.memory --mesh data=2,model=16 --tpu v5e:4x8
    JAX_PLATFORMS=cpu python -m benchmarks.memory --mesh data=2,model=4 --gpu benchmarks/h100.txtpb
"""


def command(
    shape: Annotated[str, Option(metavar="SIZE", help="A Qwen2.5 shape.")] = "72B",
    mesh: Annotated[str, Option(metavar="SIZES", help="As in data=2,model=4.")] = "model=8",
    loop: Annotated[str, Option(metavar="SCHEDULE", help="The schedule.")] = DEFAULT_LOOP,
    batch_size: Annotated[int, Option(metavar="N", min=1, help="Sequences in a batch.")] = 100,
    prompt_tokens: Annotated[int, Option(metavar="N", min=1, help="Tokens in a prompt.")] = 192,
    max_new_tokens: Annotated[int, Option(metavar="N", min=2, help="The token limit.")] = 16,
    shared_tokens: Annotated[int, Option(metavar="N", min=0, help="Of them, in common.")] = 0,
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
    """Compile one job's programs from shapes alone, and compare their peak with the plan's.

    It compiles for simulated CPU devices, or for accelerators that need not be attached. It also
    lists a decoding step's collectives, and any copies of weights or of the KV cache.
    """
    from dataclasses import replace

    import numpy as np
    from jax.sharding import Mesh

    from benchmarks.abstract import compile_job
    from jaxloop.devices import backend
    from jaxloop.devices.sharding import device_mesh
    from jaxloop.engine.footprint import Footprint
    from jaxloop.engine.workload import Workload
    from jaxloop.placement import Placement

    config = shape_named(shape)
    schedule = Schedule.parse(loop, config.num_layers)
    data, model = parse_mesh(mesh)
    platform, devices = _devices(data * model, tpu, gpu)
    grid = device_mesh(
        Mesh(np.reshape(devices, (data, model)), ("data", "model")), config.head_groups
    )
    workload = Workload.of(schedule, prompt_tokens, max_new_tokens, batch_size)
    with backend.assuming(platform):
        placement = replace(Placement.unplaced(config, dtype, layout, quantize), mesh=grid)
        footprint = Footprint(placement)
        need = footprint.need(workload, footprint.unlimited(workload, batch_size))
        sizes = batch_size, prompt_tokens, max_new_tokens, shared_tokens
        programs = compile_job(placement, schedule, *sizes)
    planned = placement.weight_bytes() + sum(need)
    peak = max(program.peak_bytes for program in programs)
    for name in dict.fromkeys(program.name for program in programs):
        most = max(program.peak_bytes for program in programs if program.name == name)
        print(f"{name}: {most / 1e9:.2f} GB")
    print(f"plan: {planned / 1e9:.2f} GB, {planned / peak:.2f} times the compiler's peak")
    _print_audit(programs)


def _print_audit(programs: list["Program"]) -> None:
    last = {program.name: program for program in programs}
    calls = audit.fused_attention_calls(last["prefill"].text)
    print(f"\nThe prefill's code has {calls} calls of cuDNN's fused attention.")
    print(f"A decoding program, for {len(last['decode'].arguments[-1])} of the steps, has:")
    text = last["decode"].text
    weights, cache = last["decode"].large_arrays
    for name, sizes in (("a weight matrix", weights), ("a slot of the KV cache", cache)):
        copies = audit.copies(text, sizes)
        print(f"  {len(copies)} copies of {name}", *sorted(copies)[:3])
    for (kind, size), count in audit.collectives(text).most_common():
        print(f"  {count} x {kind} of {size:,} numbers")


def _devices(count: int, tpu: str | None, gpu: Path | None) -> tuple[str, list[Any]]:
    import jax
    from jax.experimental.topologies import get_topology_desc

    from benchmarks.abstract import gpu_devices

    if tpu is not None:
        return "tpu", get_topology_desc(tpu, "tpu").devices[:count]
    if gpu is not None:
        return "gpu", gpu_devices(gpu, count)
    jax.config.update("jax_num_cpu_devices", count)
    return "cpu", jax.devices("cpu")


if __name__ == "__main__":
    run_alone(command, "python -m benchmarks.memory", EPILOG)

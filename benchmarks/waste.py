"""`python -m benchmarks.waste`: what a GPU's compiled programs do beyond what they must."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from typer import Option

from benchmarks import audit
from benchmarks.abstract import H100, Compiler, compile_job, one_gpu, placed
from benchmarks.shapes import SHAPES
from benchmarks.simulation import chain_lengths, gpu_limits, simulate
from jaxloop import Schedule
from jaxloop.commands.app import run_alone
from jaxloop.devices import backend
from jaxloop.engine.device import Device
from jaxloop.engine.footprint import Footprint
from jaxloop.engine.precompiler import without_weights
from jaxloop.engine.requests import ReplyRequest, Sampler, Text
from jaxloop.engine.sampling import SamplingBatch
from jaxloop.engine.scheduler import Decode
from jaxloop.engine.workload import Workload
from jaxloop.model.experts import MixtureOfExperts
from jaxloop.schedule import RANK
from jaxloop.schedule.stack import DEFAULT_LOOP
from jaxloop.training.batches import TrainingBatch, Tree
from jaxloop.training.gradients import Backprop, learned_of, loss_and_gradient
from jaxloop.training.memory import training_bytes
from jaxloop.training.optimizers import optimizer_of
from jaxloop.training.recipe import Learning, Recipe
from jaxloop.training.starting_weights import layers_by_kind, starting_weights
from jaxloop.training.step import Sums, Term, TrainStep, add_term
from jaxloop.utils.options import require_choice

EPILOG = """Example:

    JAX_PLATFORMS=cpu python -m benchmarks.waste --parts experts,sampling
"""

Rows = Iterator[tuple[str, str]]  # what was counted, and the figure

_OF_A_TOKEN = "start", "decode", "advance"  # the programs that decoding calls
_EXPERTS = {"hidden_size": 2048, "intermediate_size": 768, "experts_per_token": 8}  # Qwen3-30B's


def decoding(mesh: Mesh) -> Rows:
    """Count the bytes that the 72B reads in the simulation's decoding, against those it needs."""
    config = SHAPES["72B"]
    lengths = chain_lengths(600)
    limits = gpu_limits("72B", "int8", 141, DEFAULT_LOOP, len(lengths))
    placement, compiler = placed(config, mesh, "int8"), Compiler()
    schedule = Schedule.parse(DEFAULT_LOOP, config.num_layers)
    steps = len(schedule.steps)
    device = Device(without_weights(placement), limits, compiler)
    (route,) = device.routes([schedule.steps], schedule, backend.hardware().stage_size)
    sizes = {parameter.name: placement.held_bytes(parameter) for parameter in placement.parameters}
    weights = sum(
        size * (steps if name.startswith("layers.") else 1) for name, size in sizes.items()
    )
    weights -= sizes["embed_tokens.weight"]  # of which a step reads only a few rows
    bytes_a_token = steps * 2 * config.num_kv_heads * config.head_dim * placement.dtype.itemsize
    read, needed = [], []

    def count(work: Decode) -> None:
        compiler.calls.clear()
        device.decode(work._replace(steps=1), route)
        calls = ((compiler.programs[key], count) for key, count in compiler.calls.items())
        a_token = sum(
            count * audit.bytes_read(program.text)
            for program, count in calls
            if program.name in _OF_A_TOKEN
        )
        read.append(work.steps * a_token)
        tokens = sum(row.position + work.steps / 2 for row in work.rows[0])
        needed.append(work.steps * (weights + bytes_a_token * tokens))

    done = simulate(lengths, limits, count)
    worst = max(np.divide(read, needed))
    yield (
        "Bytes read in decoding, against the weights and the live cache",
        (f"{sum(read) / sum(needed):.2f} times, and {worst:.2f} at worst"),
    )
    yield "Rows computed for each live row", f"{done.computed_rows / (lengths - 1).sum():.2f}"
    programs = [program for program in compiler.programs.values() if program.name == "decode"]
    yield "Decoding programs that are compiled", str(len(programs))


def waits(mesh: Mesh) -> Rows:
    config = SHAPES["7B"]
    schedule = Schedule.parse(f"{DEFAULT_LOOP}@step=0.5", config.num_layers)
    programs = compile_job(placed(config, mesh), schedule, 32, 192, 16)
    texts = [program.text for program in programs if program.name in _OF_A_TOKEN]
    within_a_token = sum(map(audit.host_waits, texts))
    yield "Waits for the host within a token of the 7B, under a damped loop", str(within_a_token)


def experts(mesh: Mesh) -> Rows:
    """Count the bytes of experts' weights that are moved, against those in use.

    The experts in use are as many as the tokens use on average, if they choose at random.
    """
    config = replace(SHAPES["7B"], num_experts=128, **_EXPERTS)  # type: ignore[arg-type]
    layer = jax.eval_shape(lambda: MixtureOfExperts(config, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))
    for tokens in (1, 8, 16, 32, 256):
        x = jax.ShapeDtypeStruct((1, tokens, config.hidden_size), jnp.bfloat16)
        text = _compiled(lambda layer, x: layer(x), mesh, layer, x).as_text()
        moved = audit.bytes_of_matrices(text, config.intermediate_size, config.hidden_size)
        in_use = 128 * (1 - (1 - 8 / 128) ** tokens)
        needed = in_use * 3 * config.intermediate_size * config.hidden_size * 2
        yield (
            f"Expert weights moved, against those in use, at {tokens} rows",
            (f"{moved / needed:.2f} times"),
        )


def gradients(mesh: Mesh) -> Rows:
    """Count a gradient's memory for each token.

    The model has four layers with the 7B's heads, and an MLP so narrow that attention's memory
    shows.
    """
    config = replace(SHAPES["7B"], num_layers=4, intermediate_size=128, vocab_size=1024)
    model = without_weights(placed(config, mesh))
    backprop = Backprop.of(Schedule.parse(None, 4), of_scales=True)
    scales = {"scales": np.ones((4, 2), "f4")}
    for count in (32, 64, 128):
        ids = np.random.default_rng(0).integers(1024, size=(count, 129), dtype=np.int32)
        texts = {
            index: Text.of(row[:-1], row[-1:], as_reply=False) for index, row in enumerate(ids)
        }
        batch = TrainingBatch.of(Tree(texts, 1), (128 * count, count), 128)
        program: Any = loss_and_gradient.lower(model, batch, backprop, scales).compile()
        memory = program.memory_analysis().temp_size_in_bytes
        tokens = batch.chunk.ids.size
        kernel = "cuDNN" if audit.fused_attention_calls(program.as_text()) else "not fused"
        yield (
            f"A gradient's memory for each of {tokens:,} tokens",
            (f"{memory / tokens / 1e3:.0f} kB, {kernel}"),
        )


def training(mesh: Mesh) -> Rows:
    """Count the memory and the transfers of a LoRA's update through the 7B's default loop."""
    config, tokens = SHAPES["7B"], 4096
    placement = replace(placed(config, mesh), layout="stacked")
    model, loop = without_weights(placement), Schedule.parse(DEFAULT_LOOP, config.num_layers)
    layers = layers_by_kind(Learning.of("lora"), loop)
    loop = loop.with_weights(*starting_weights(model, layers, loop, RANK, [0]))
    ids = np.zeros(tokens + 1, np.int32)
    tree = Tree({0: Text.of(ids[:1], ids[1:], as_reply=False)}, 1)
    term = Term(TrainingBatch.of(tree, (tokens, tokens), tokens), 1.0)
    step = TrainStep(model, optimizer_of(Recipe()))
    state = step.start.eval_shape(learned_of(loop, of_scales=False))
    sums = Sums(np.float32(0), state.learned)  # type: ignore[arg-type]
    applying = _compiled(step.apply, mesh, state, sums).as_text()
    for keeps in (True, False):
        backprop = replace(Backprop.of(loop, of_scales=False), keeps_products=keeps)
        adding: Any = add_term.lower(model, backprop, state.learned, term, sums).compile()
        memory, text = adding.memory_analysis(), adding.as_text() + applying
        peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes
        planned = training_bytes(placement, loop, tokens, keeps_products=keeps)
        transfers = len(re.findall(r" (outfeed|send|copy-start)\(|callback", text))
        yield (
            f"A LoRA's update of the 7B at {tokens:,} tokens, {'keeping' if keeps else 'redoing'}"
            " matmuls",
            f"{peak / 1e9:.1f} GB; the plan says {(planned + placement.weight_bytes()) / 1e9:.1f}; "
            f"{transfers} transfers to the host and {audit.host_waits(text)} waits",
        )


def sampling(mesh: Mesh) -> Rows:
    request = ReplyRequest(np.ones(1), 2, sampler=Sampler(1.0, 50, 0.9))
    vocab = SHAPES["7B"].vocab_size
    sampling = SamplingBatch.of([[(request, 0)] * 32], 32, vocab)
    logits = jax.ShapeDtypeStruct((1, 32, vocab), jnp.float32)
    text = _compiled(SamplingBatch.choose, mesh, sampling, logits).as_text()
    yield (
        "Sorts for top_k and top_p, and their waits for the host",
        (f"{audit.sorts(text)} and {audit.host_waits(text)}"),
    )


def int4(mesh: Mesh) -> Rows:
    config = SHAPES["72B"]
    placement = placed(config, mesh, "int4")
    schedule = Schedule.parse(DEFAULT_LOOP, 80)
    programs = compile_job(placement, schedule, 32, 192, 512)
    footprint = Footprint(placement)
    workload = Workload.of(schedule, 192, 512, 32)
    planned = sum(footprint.need(workload, footprint.unlimited(workload, 32)))
    peak = max(program.peak_bytes for program in programs)
    yield (
        "Peak memory of the 72B in int4, for 32 rows of 192 + 512 tokens",
        (f"{peak / 1e9:.1f} GB; the plan says {(planned + placement.weight_bytes()) / 1e9:.1f}"),
    )
    shapes = {
        parameter.tensor_shape for parameter in placement.parameters if parameter.dtype == jnp.int4
    }
    matrices = {shape for shape in shapes if shape[-1] >= config.hidden_size}
    written = sum(len(audit.written_matrices(program.text, matrices)) for program in programs)
    yield "Dequantised matrices that it writes to memory", str(written)


def _compiled(function: Any, mesh: Mesh, *arguments: Any) -> Any:
    on_the_gpu = NamedSharding(mesh, PartitionSpec())
    return jax.jit(function, in_shardings=on_the_gpu).lower(*arguments).compile()


_PARTS = decoding, waits, experts, gradients, training, sampling, int4
PARTS = {part.__name__: part for part in _PARTS}


def command(
    gpu: Annotated[Path, Option(metavar="FILE", help="An XLA target config.")] = H100,
    parts: Annotated[str, Option(metavar="NAMES", help="Which to count.")] = ",".join(PARTS),
) -> None:
    """Compile the programs for a GPU that need not be attached, and count their waste.

    It needs the CUDA plugin. Nothing is run or timed.
    """
    names = [require_choice("part", name.strip(), (*PARTS,)) for name in parts.split(",")]
    mesh = one_gpu(gpu)
    with backend.assuming("gpu"):
        for name in names:
            for counted, figure in PARTS[name](mesh):
                print(f"{counted:<68}{figure}", flush=True)


if __name__ == "__main__":
    run_alone(command, "python -m benchmarks.waste", EPILOG)

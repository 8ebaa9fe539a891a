"""`python -m benchmarks.loading`: the time and the host's peak memory in loading and converting."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter, process_time
from typing import Annotated, Any, NamedTuple

import numpy as np
from safetensors.numpy import save_file
from typer import Argument, Exit, Option

import jaxloop
from benchmarks.isolation import Processes
from benchmarks.work import resident_bytes
from jaxloop.commands import flags
from jaxloop.commands.app import run_alone
from jaxloop.utils.files import write_json

_MANY = "many-tensors"
_SOURCE = f"A hub id, a Hugging Face folder, or `{_MANY}` for 75,000 tiny ones in GPTQ's format."


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def command(
    source: Annotated[str, Argument(metavar="SOURCE", help=_SOURCE)],
    dtype: flags.Dtype = None,
    quantize: flags.Quantize = None,
    layout: flags.Layout = None,
    convert: Annotated[bool, Option("--convert", help="Also convert it, and load that.")] = False,
) -> None:
    """Load a model in a new process, and print the time and the peak resident memory.

    On a CPU, the loaded weights are taken off that memory.
    """
    processes = Processes(None)
    options = {"dtype": dtype, "quantize": quantize, "layout": layout}
    with tempfile.TemporaryDirectory() as scratch:
        if source == _MANY:
            source = str(write_many_tensors(Path(scratch)))
        dest = f"{scratch}/converted"
        jobs: list[tuple[str, str, Any]] = [("load", "loading", (source, options))]
        if convert:
            jobs.append(("convert", "converting", (source, dest)))
            jobs.append(("load converted", "loading", (dest, options)))
        for label, work, arguments in jobs:
            for seconds, cpu, peak in processes.run(label, f"loading:{work}", *arguments):
                print(f"{label}: {seconds:.1f} s, {cpu:.1f} CPU seconds, {peak / 1e6:.0f} MB")
    raise Exit(1 if processes.failed else 0)


def converting(source: str, dest: str) -> Iterator[Usage]:
    from convert.to_orbax import to_orbax

    start, cpu_start = perf_counter(), process_time()
    to_orbax(source, dest)
    yield Usage(perf_counter() - start, process_time() - cpu_start, resident_bytes())


def loading(source: str, options: dict[str, Any]) -> Iterator[Usage]:
    import jax

    load = jaxloop.load  # which imports it
    start, cpu_start = perf_counter(), process_time()
    arrays = jax.block_until_ready(jax.tree.leaves(load(source, **options)))
    times = perf_counter() - start, process_time() - cpu_start
    shards = (shard for array in arrays for shard in array.addressable_shards)
    on_cpu = (shard.data for shard in shards if shard.device.platform == "cpu")
    bits = sum(shard.size * jax.dtypes.itemsize_bits(shard.dtype) for shard in on_cpu)
    yield Usage(*times, resident_bytes() - bits // 8)


def write_many_tensors(folder: Path, layers: int = 48, experts: int = 128, width: int = 32) -> Path:
    """One file with the tensors that Qwen3-30B-A3B-GPTQ-Int4 has, at a tiny width."""
    random, group = np.random.default_rng(0), min(width, 128)

    def floats(*shape: int) -> np.ndarray:
        return random.random(shape).astype(np.float16)

    def words(*shape: int) -> np.ndarray:
        return random.integers(2**31, size=shape, dtype=np.int32)

    tensors = {name: floats(64, width) for name in ("model.embed_tokens.weight", "lm_head.weight")}
    tensors["model.norm.weight"] = floats(width)
    norms = "input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"
    matrices = [f"self_attn.{name}_proj" for name in "qkvo"]
    for name in ("gate", "up", "down"):
        matrices += [f"mlp.experts.{expert}.{name}_proj" for expert in range(experts)]
    for layer in (f"model.layers.{index}" for index in range(layers)):
        tensors |= {f"{layer}.{norm}.weight": floats(width) for norm in norms}
        tensors[f"{layer}.mlp.gate.weight"] = floats(experts, width)
        for matrix in matrices:
            tensors[f"{layer}.{matrix}.qweight"] = words(width // 8, width)
            tensors[f"{layer}.{matrix}.qzeros"] = words(width // group, width // 8)
            tensors[f"{layer}.{matrix}.scales"] = floats(width // group, width)
            tensors[f"{layer}.{matrix}.g_idx"] = np.arange(width, dtype=np.int32) // group
    save_file(tensors, folder / "model.safetensors")
    widths = "hidden_size", "intermediate_size", "moe_intermediate_size", "head_dim"
    config = dict.fromkeys(widths, width) | {
        "model_type": "qwen3_moe",
        "vocab_size": 64,
        "num_hidden_layers": layers,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "num_experts": experts,
        "num_experts_per_tok": min(experts, 8),
        "quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": group},
    }
    write_json(folder / "config.json", config)
    return folder


if __name__ == "__main__":
    run_alone(command, "python -m benchmarks.loading", "")

"""The programs of one job, compiled from shapes alone, for devices that need hold nothing."""

import math
import os
import time
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.topologies import get_topology_desc
from jax.sharding import Mesh

from jaxloop import Config, Schedule
from jaxloop.devices.sharding import device_mesh
from jaxloop.engine.device import signature
from jaxloop.engine.engine import Engine
from jaxloop.engine.footprint import Footprint
from jaxloop.engine.precompiler import Precompiler, without_weights
from jaxloop.engine.requests import ReplyRequest
from jaxloop.engine.stages import Weights
from jaxloop.engine.workload import Workload
from jaxloop.model.kv_cache import KVCache
from jaxloop.model.state_pool import StatePool
from jaxloop.placement import Placement

H100 = Path(__file__).with_name("h100.txtpb")

_DEVICELESS = (
    "--xla_gpu_autotune_level=0 "
    "--xla_gpu_cudnn_deviceless_compilation_mode=CUDNN_DEVICELESS_COMPILATION_AUTO"
)


@dataclass
class Program:
    name: str
    compiled: Any
    arguments: tuple[Any, ...]
    seconds: float  # of all cores, to trace and compile it
    alive: int = 0  # a device's most bytes as it starts: its inputs, all weights and all caches

    @cached_property
    def text(self) -> str:
        return str(self.compiled.as_text())

    @property
    def large_arrays(self) -> tuple[set[int], set[int]]:
        """The elements on one device of a decoding program's weight matrices, and of its slots."""
        _, layers, *_, caches = self.arguments

        def sizes(arrays: Any, rank: int) -> set[int]:
            shapes = [x.sharding.shard_shape(x.shape) for x in jax.tree.leaves(arrays)]
            whole_or_slice = shapes + [shape[-rank:] for shape in shapes]
            return {math.prod(shape) for shape in whole_or_slice if len(shape) >= rank}

        return sizes(layers, 2), sizes(caches, 5)

    @property
    def peak_bytes(self) -> int:
        """The most bytes that one device holds, by the compiler's analysis."""
        memory = self.compiled.memory_analysis()
        new = memory.output_size_in_bytes - memory.alias_size_in_bytes
        return int(self.alive + new + memory.temp_size_in_bytes)


def gpu_devices(target_config: Path, count: int) -> list[Any]:
    """GPUs that the CUDA plugin compiles for, though none is attached."""
    os.environ["XLA_FLAGS"] = f"{_DEVICELESS} {os.environ.get('XLA_FLAGS', '')}"
    target = target_config.read_text()
    return get_topology_desc("node", "cuda", target_config=target, topology=f"1x1x{count}").devices


def one_gpu(target_config: Path) -> Mesh:
    return Mesh(np.reshape(gpu_devices(target_config, 1), (1, 1)), ("data", "model"))


def placed(config: Config, mesh: Mesh, quantize: str | None = None) -> Placement:
    unplaced = Placement.unplaced(config, None, None, quantize)
    return replace(unplaced, mesh=device_mesh(mesh, config.head_groups))


def compile_job(
    placement: Placement,
    schedule: Schedule,
    batch_size: int,
    prompt: int,
    token_limit: int,
    shared: int = 0,
    options: dict[str, Any] | None = None,
) -> list[Program]:
    """Compile the programs that the engine runs for one batch of prompts.

    The prompts have `shared` tokens in common, and each reply reaches its token limit.
    """
    compiler = Compiler(options, held=placement.weight_bytes())
    prompts = np.random.default_rng(0).integers(1000, size=(batch_size, prompt), dtype=np.int32)
    prompts[:, :shared] = prompts[0, :shared]
    workload = Workload.of(schedule, prompt, token_limit, batch_size)
    limits = Footprint(placement).unlimited(workload, batch_size)
    engine = Engine(without_weights(placement), schedule, limits, compiler)
    for ids in prompts:
        engine.add(ReplyRequest(ids, token_limit))
    while engine.has_work:
        engine.step()
    return list(compiler.programs.values())


class Compiler(Precompiler):
    """A precompiler that keeps its programs, and follows the bytes that a device would hold."""

    def __init__(self, options: dict[str, Any] | None = None, held: int = 0) -> None:
        super().__init__()
        self._options = options  # XLA's
        self._held = held  # the weights, and then the caches too
        self.programs: dict[Any, Program] = {}
        self.calls: Counter[Any] = Counter()  # by the keys of `programs`
        self._bytes: dict[Any, tuple[int, int]] = {}  # of its other inputs, and added to the caches

    def compile(self, function: Any, *arguments: Any, **static: Any) -> None:
        """Do nothing, because `run` compiles each program, with this compiler's options."""

    def run(self, function: Any, *arguments: Any, **static: Any) -> Any:
        key = signature(function, arguments, static)
        if key not in self.programs:
            started = time.process_time()
            compiled = self._compiled(function, arguments, static)
            seconds = time.process_time() - started
            self.programs[key] = Program(function.__name__, compiled, arguments, seconds)
            self._results[key] = compiled.out_info
            inputs = [argument for argument in arguments if type(argument) is not Weights]
            given, returned = _held_bytes(_caches(inputs)), _held_bytes(_caches(compiled.out_info))
            self._bytes[key] = _held_bytes(inputs) - given, max(0, returned - given)
        program, (other_inputs, added) = self.programs[key], self._bytes[key]
        program.alive = max(program.alive, self._held + other_inputs)
        self._held += added
        self.calls[key] += 1
        return self._results[key]

    def _compiled(self, function: Any, arguments: Any, static: dict[str, Any]) -> Any:
        return function.lower(*arguments, **static).compile(self._options)


def _caches(tree: Any) -> list[Any]:
    def is_cache(node: object) -> bool:
        return isinstance(node, KVCache | StatePool)

    return list(filter(is_cache, jax.tree.leaves(tree, is_leaf=is_cache)))


def _held_bytes(tree: Any) -> int:
    arrays = [leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "sharding")]
    sizes = ((math.prod(array.sharding.shard_shape(array.shape)), array.dtype) for array in arrays)
    return sum(size * jax.dtypes.itemsize_bits(dtype) // 8 for size, dtype in sizes)

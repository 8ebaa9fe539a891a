"""The programs of one batch, compiled from shapes alone, for devices that need hold nothing."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxloop import Model, Schedule
from jaxloop.generation.decoding import DecodeParams, decode, prefill, regroup
from jaxloop.generation.engine import for_decoding
from jaxloop.generation.sampling import Sampler
from jaxloop.model.parameters import assemble
from jaxloop.model.step_table import StepTable
from jaxloop.runtime.buckets import bucket_tokens, cache_capacities, prefill_rows
from jaxloop.runtime.placement import Placement
from jaxloop.runtime.sharding import data_size, on_mesh


class Program(NamedTuple):
    name: str
    compiled: Any
    beside: int  # a device's bytes in the arrays that are alive while it runs, and not its own

    @property
    def peak_bytes(self) -> int:
        """On one device, by the compiler's analysis."""
        memory = self.compiled.memory_analysis()
        new = memory.output_size_in_bytes - memory.alias_size_in_bytes
        return int(memory.argument_size_in_bytes + new + memory.temp_size_in_bytes + self.beside)


def abstract_model(placement: Placement) -> Model:
    assert isinstance(placement.mesh, Mesh)
    stacked = placement.layout == "stacked"
    outer: Any = {p.name: placement.target(p) for p in placement.parameters if not p.stacked}
    layer = {
        p.name: placement.target(p, stacked=stacked) for p in placement.parameters if p.stacked
    }
    layers: Any = layer if stacked else [layer] * placement.config.num_layers
    return assemble(placement.abstract_model(), placement.mesh, outer, layers)


def compile_batch(
    placement: Placement, schedule: Schedule, rows: int, prompt: int, budget: int
) -> list[Program]:
    """As `generate` runs them for `rows` rows a device, which all spend their budget."""
    model = abstract_model(placement)
    mesh, data, width = model.mesh, data_size(model.mesh), bucket_tokens(prompt)
    params = DecodeParams(
        StepTable.of(schedule), np.int32(budget), np.zeros(1, np.int32), Sampler()
    )
    later, group = for_decoding(model, schedule, params), prefill_rows(rows, width)
    ids, seeds = np.zeros((data * group, width), np.int32), np.zeros((data * group, 2), np.uint32)
    kept, unstack = np.zeros((data, rows), np.int32), later.table.unrolled is not None

    with on_mesh(mesh):
        compiled = prefill.lower(model, params, None, ids, ids > 0, seeds, kernel=None).compile()
        states = [compiled.out_info] * -(-rows // group)
        programs = [Program("prefill", compiled, _held_bytes(states[1:]))]
        for capacity in cache_capacities(width, budget):
            settings = {"capacity": capacity, "unstack": unstack, "mesh": mesh}
            compiled = regroup.lower(states, kept, **settings).compile()
            programs.append(Program("regroup", compiled, _held_bytes(model)))
            states = [compiled.out_info]
        compiled = decode.lower(model, later, states[0], np.int32(0)).compile()
    return [*programs, Program("decode", compiled, 0)]


def _held_bytes(tree: Any) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)

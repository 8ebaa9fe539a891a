"""Runs a prefix tree's chunks through the model, for generating and for scoring alike."""

from functools import partial

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from jaxloop.generation.prefix_tree import Chunk
from jaxloop.generation.stopwatch import Stopwatch
from jaxloop.generation.weights import Weights
from jaxloop.model.attention_kernels import Kernel, TreeMask
from jaxloop.model.decoder import Model
from jaxloop.model.forward import context_for, embed
from jaxloop.model.kv_cache import KVCache, cache_shape
from jaxloop.model.recurrence import Carry, Context, run_steps
from jaxloop.model.step_table import StepTable
from jaxloop.runtime import backend
from jaxloop.runtime.hosts import to_host
from jaxloop.runtime.limits import NOWHERE
from jaxloop.runtime.sharding import BY_ROW, data_size, on_each_device


def chunk_context(model: Model, chunk: Chunk) -> Context:
    tree = TreeMask.of(chunk.ends, chunk.position_ids)
    context = context_for(model, tree, chunk.position_ids, chunk.ends.shape[1], chunk.is_long)
    return context._replace(is_reply=chunk.is_reply)


@jax.jit
def start(weights: Weights, ids: ArrayLike, table: StepTable) -> Carry:
    """The state before the first step."""
    model = weights.model()
    return Carry.start(model.config, embed(model, ids), table, None).sharded(model.mesh)


@jax.jit(static_argnames="kernel", donate_argnames="cache")
def prefill(
    weights: Weights,
    chunk: Chunk,
    table: StepTable,
    bounds: tuple[ArrayLike, ArrayLike],
    carry: Carry,
    cache: KVCache,
    *,
    kernel: Kernel | None,
) -> Carry:
    """Run the table's rows from one index to another. One program serves every schedule."""
    context = chunk_context(weights.model(), chunk)._replace(kernel=kernel)
    return run_steps(context, table, carry._replace(cache=cache), bounds=bounds)[0]


@jax.jit(static_argnames=("shape", "dtype", "unrolled", "mesh"))
def allocate(
    *, shape: tuple[int, ...], dtype: DTypeLike, unrolled: bool, mesh: Mesh | None
) -> KVCache:
    return KVCache.empty(shape, dtype, unrolled=unrolled).sharded(mesh)


@jax.jit(static_argnames=("capacity", "mesh"))
def resize(cache: KVCache, *, capacity: int, mesh: Mesh | None) -> KVCache:
    return cache.resized(capacity).sharded(mesh)


@jax.jit(static_argnames="mesh", donate_argnames="cache")
def keep_path(cache: KVCache, moves: jax.Array, *, mesh: Mesh | None) -> KVCache:
    """Move the last chunk's tokens that are on the path, before the next one overwrites them."""

    def on_device(cache: KVCache, moves: jax.Array) -> KVCache:
        def move(slot: jax.Array, cache: KVCache) -> KVCache:
            return cache.put(slot, moves[0], cache.read(slot, 0, moves.shape[1]))

        moved: KVCache = jax.lax.fori_loop(0, cache.slots, move, cache)
        return moved

    return on_each_device(on_device, mesh, (cache.spec, BY_ROW), cache.spec)(cache, moves)


class GrowingCache:
    """A KV cache on the devices, which is allocated when it is first needed."""

    def __init__(self, model: Model, slots: int, stopwatch: Stopwatch, *, unrolled: bool = False):
        self._shape = partial(cache_shape, model.config, slots, data_size(model.mesh))
        self._settings = {"dtype": backend.cache_dtype(model.dtype), "unrolled": unrolled}
        self._run = partial(stopwatch.run, mesh=model.mesh)
        self.arrays: KVCache | None = None

    def with_capacity(self, capacity: int) -> KVCache:
        if self.arrays is None:
            self.arrays = self._run(allocate, shape=self._shape(capacity), **self._settings)
        elif self.arrays.capacity != capacity:
            self.arrays = self._run(resize, self.arrays, capacity=capacity)
        return self.arrays


class Prefiller:
    """Takes a tree's chunks in the order in which they were packed. It can then start again."""

    def __init__(self, model: Model, slots: int, stopwatch: Stopwatch) -> None:
        self.weights, self._mesh, self._run = Weights.of(model), model.mesh, stopwatch.run
        self._kernel = backend.attention_kernel(model.dtype, model.config.head_dim)
        self._extra_passes = np.zeros((data_size(model.mesh), 0), np.int32)
        self.cache = GrowingCache(model, slots, stopwatch)

    def run(
        self, chunk: Chunk, table: StepTable, bounds: tuple[int, int], carry: Carry | None = None
    ) -> Carry:
        """The chunk's state after these steps, from `carry` or else from its embeddings."""
        cache = self.cache.with_capacity(chunk.ends.shape[1])
        if (chunk.moves != NOWHERE).any():
            cache = self._run(keep_path, cache, chunk.moves, mesh=self._mesh)
        carry = carry or self._run(start, self.weights, chunk.ids, table)
        inputs = self.weights, chunk, table, bounds, carry, cache
        last: Carry = self._run(prefill, *inputs, kernel=self._kernel)
        self.cache.arrays = last.cache
        return last._replace(cache=None)

    def extra_passes(self, chunk: Chunk, last: Carry) -> np.ndarray:
        """Those that `@halt` used on the token at each cache position, from each chunk's end."""
        passes, size = np.zeros_like(chunk.ends), chunk.ids.shape[1]
        if last.extra_passes is not None:
            before = self._extra_passes[:, : passes.shape[1]]
            passes[:, : before.shape[1]] = before
            replicas, moved = np.nonzero(chunk.moves != NOWHERE)
            passes[replicas, chunk.moves[replicas, moved]] = before[replicas, moved]
            passes[:, :size] = to_host(last.extra_passes)
            self._extra_passes = passes
        return passes

"""The compiled programs that read a chunk of tokens, and that make room for their keys.

A step's own program never sees the KV cache. Two small ones read and write the pages around it, so
that the cache can change its size without a layer being compiled again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from jaxloop.devices import backend
from jaxloop.devices.sharding import BY_HEAD, BY_ROW, constrain, on_each_device
from jaxloop.engine.prefix_tree import Chunk
from jaxloop.engine.stages import Weights
from jaxloop.model.attention_kernels import Kernel, TreeMask
from jaxloop.model.decoder import Model
from jaxloop.model.delta_rule import Segments
from jaxloop.model.forward import context_for, embed
from jaxloop.model.kv_cache import KV, KVCache
from jaxloop.model.layouts import only_layer
from jaxloop.model.positions import AttentionSpec
from jaxloop.model.recurrence import Carry, Context, run_step
from jaxloop.model.state_pool import StatePool
from jaxloop.model.step_table import StepTable
from jaxloop.model.variants import Hybrid


class ChunkInputs(NamedTuple):
    """What every step of a prefill knows of its tokens."""

    chunk: Chunk
    cached_pages: Any  # `Prefill.context`
    segments: Segments | None  # if the schedule has recurrent steps


def attention_kernel(model: Model, *, differentiable: bool = False) -> Kernel | None:
    """The fused kernel for a chunk. An accelerator's leaves out the later keys of a prefix LM."""
    is_whole = model.mesh is None or model.mesh.size == 1
    if is_whole and model.config.head_dim % 16 == 0 and backend.has_c_kernels():
        return "c"
    if model.config.is_prefix_lm:
        return None
    return backend.attention_kernel(
        model.dtype, model.config.head_dim, differentiable=differentiable
    )


def chunk_context(
    model: Model, specs: Sequence[AttentionSpec], chunk: Chunk, cached: jax.Array | None = None
) -> Context:
    """The `Context` for a chunk's tokens. `cached` has any earlier keys, as in `TreeMask.of`."""
    mask = TreeMask.of(chunk.ends, chunk.position_ids, cached, chunk.starts)
    longest = chunk.ids.shape[1] if cached is None else model.config.context_length
    context = context_for(model, specs, mask, chunk.position_ids, longest, chunk.is_long)
    return context._replace(is_reply=chunk.is_reply)


@jax.jit
def start(weights: Weights, ids: ArrayLike, options: StepTable) -> Carry:
    """The state of these tokens before the first step, in a prefill or in decoding."""
    model = weights.modules()
    return Carry.start(model, embed(model, ids), options).sharded(model.mesh)


def prefill(
    weights: Weights,
    layers: Weights,
    table: StepTable,
    inputs: ChunkInputs,
    carry: Carry,
    latest_kv: KV | None,
    cached_kv: KV | None,
    caches: StatePool | None,
    *,
    page: int,
    kernel: Kernel | None,
) -> tuple[Carry, Any]:
    """Run a chunk through one step. `latest_kv` is apart from `carry`, so as to be donated.

    An attention step takes `cached_kv`, and returns the chunk's keys and values beside the carry.
    A recurrent step takes its states as `caches`, and returns them updated.
    """
    model = weights.modules()
    # Turn each page's entry into one for each of its tokens, whose position ids count up.
    cached = inputs.cached_pages.repeat(page, axis=1)
    cached = cached.at[..., 0].add(jnp.arange(cached.shape[1]) % page)
    context = chunk_context(model, weights.specs, inputs.chunk, cached)._replace(
        layers=only_layer(layers.modules(), 0), kernel=kernel, segments=inputs.segments
    )
    carry = carry._replace(latest_kv=latest_kv)
    return run_step(context, table, table.step(0), carry, cached_kv or caches)


@jax.jit(static_argnames=("head_dim", "mesh"))
def read_pages(cache: KVCache, pages: ArrayLike, *, head_dim: int, mesh: Mesh | None) -> KV:
    """The keys and values in each replica's `pages`."""

    def on_device(cache: KVCache, pages: jax.Array) -> KV:
        keys, values = (x.reshape(1, len(x), -1, head_dim) for x in cache.take(pages[0], head_dim))
        return keys, values

    kv = on_each_device(on_device, mesh, (BY_HEAD, BY_ROW), BY_HEAD)(cache, pages)
    keys, values = (constrain(x, mesh, ("batch", "heads", None, None)) for x in kv)
    return keys, values


@jax.jit(static_argnames="mesh", donate_argnames="cache")
def write_pages(
    cache: KVCache, kv: KV, pages: ArrayLike, sources: ArrayLike, *, mesh: Mesh | None
) -> KVCache:
    """Fill each replica's `pages` with the chunk's tokens at `sources` [replicas, pages, page]."""

    def on_device(cache: KVCache, kv: KV, pages: jax.Array, sources: jax.Array) -> KVCache:
        keys, values = (x[0][:, sources[0]] for x in kv)
        return cache.put(pages[0], (keys, values))

    local = on_each_device(on_device, mesh, (BY_HEAD, BY_HEAD, BY_ROW, BY_ROW), BY_HEAD)
    return local(cache, kv, pages, sources).sharded(mesh)


@jax.jit(static_argnames=("shape", "dtype", "mesh"))
def allocate(*, shape: tuple[int, ...], dtype: DTypeLike, mesh: Mesh | None) -> KVCache:
    return KVCache.empty(shape, dtype).sharded(mesh)


@jax.jit(static_argnames=("shape", "sizes", "mesh"))
def allocate_states(*, shape: Hybrid, sizes: tuple[int, int], mesh: Mesh | None) -> StatePool:
    return StatePool.empty(shape, *sizes).sharded(mesh)


@jax.jit(static_argnames=("pages", "mesh"))
def grow(cache: KVCache, *, pages: int, mesh: Mesh | None) -> KVCache:
    return cache.grown(pages).sharded(mesh)

"""What a job costs, from the config alone, and the mesh and batch size that follow from it."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
import psutil
from jax.sharding import Mesh

from jaxloop import backend
from jaxloop.buckets import bucket_tokens, cache_capacity, prefill_rows, rows_a_device
from jaxloop.config import Config
from jaxloop.defaults import ANSWER_TOKENS
from jaxloop.errors import InputError, require_integer
from jaxloop.model.cache import CACHE_AXES, cache_shape
from jaxloop.model.parameters import parameters
from jaxloop.sharding import (
    AnyMesh,
    Axes,
    abstract_mesh,
    data_size,
    device_mesh,
    mesh_text,
    sharding_for,
)

_WEIGHTS_SHARE = 0.75  # of a device's memory, at most, on the default mesh
_SHARE = 0.6  # of the free memory, at most, for a default batch


class Workload(NamedTuple):
    """The sizes of one sequence: a reply to generate, or else a continuation to score."""

    steps: int
    prompt: int
    budget: int = 0
    scored: int = 0  # the last tokens of `prompt` that are scored


@dataclass(frozen=True)
class Footprint:
    """A model of this shape and dtype on this mesh. Every count of bytes is for one device."""

    config: Config
    dtype: np.dtype
    mesh: AnyMesh | None

    def weight_bytes(self) -> int:
        held = sum(self._held(p.shape, p.axes) for p in parameters(self.config))
        return held * self.dtype.itemsize

    def cache_bytes(self, steps: int, batch: int, tokens: int) -> int:
        shape = cache_shape(self.config, steps, batch, tokens)
        return 2 * self._held(shape, CACHE_AXES) * self.dtype.itemsize

    def working_bytes(self, batch: int, time: int, scored: int = 1) -> int:
        """A rough bound on the float32 temporaries of a pass, with logits at `scored` positions."""
        config, keys = self.config, backend.keys_at_once(time, time)
        scores = self._held((batch, config.num_heads, time, keys), CACHE_AXES)
        mlp = self._held((batch, time, config.intermediate_size), ("batch", None, "mlp"))
        hidden = self._held((batch, time, config.hidden_size), ("batch", None, None))
        logits = self._held((batch, scored, config.vocab_size), ("batch", None, "vocab"))
        return 4 * (2 * scores + 2 * mlp + 4 * hidden + 3 * logits)

    def batch_bytes(self, workload: Workload, rows: int) -> tuple[int, int]:
        """The cache at its largest, and the working memory, with `rows` rows on each device."""
        steps, prompt, budget, scored = workload
        data, width = data_size(self.mesh), bucket_tokens(prompt)
        if scored:
            return 0, self.working_bytes(data * rows, width, bucket_tokens(scored))
        cache = self.cache_bytes(steps, data * rows, cache_capacity(width, budget, budget))
        reading = self.working_bytes(data * prefill_rows(rows, width), width)
        return cache, max(reading, self.working_bytes(data * rows, 1))

    def batch_size(
        self, workload: Workload, items: int, given: int | None = None, *, loaded: bool = True
    ) -> int:
        """The user's size, or the one that cuts `items` into the fewest like batches that fit.

        Unless the model is `loaded`, room is left for its weights. Refuses a workload of which not
        even one sequence fits.
        """
        given = None if given is None else require_integer("batch_size", given)
        free = self._free_bytes() - (0 if loaded else self.weight_bytes())
        if self._peak_bytes(workload, 1) > free:
            raise self._too_large(workload, free)
        if given is not None:
            return given
        data = data_size(self.mesh)
        fit = _largest(backend.most_rows(), lambda n: self._peak_bytes(workload, n), free * _SHARE)
        most = data * max(1, fit)
        size = math.ceil(items / math.ceil(items / most))
        return data * rows_a_device(size, most, data)

    def _peak_bytes(self, workload: Workload, rows: int) -> int:
        cache, working = self.batch_bytes(workload, rows)
        return 2 * cache + working  # while a cache grows, the old one is alive beside the new

    def _too_large(self, workload: Workload, free: int) -> InputError:
        def longest(field: str, **rest: int) -> int:
            def need(size: int) -> int:
                return self._peak_bytes(workload._replace(**{field: size}, **rest), 1)

            return _largest(getattr(workload, field), need, free)

        short = min(workload.budget, ANSWER_TOKENS)
        if budget := longest("budget"):
            remedy = f"A budget of {budget:,} tokens would fit"
        elif prompt := longest("prompt", budget=short):
            remedy = f"A prompt of {prompt:,} tokens would fit"
            remedy += f", with a budget of {short}" if short < workload.budget else ""
        else:
            remedy = "Free some memory, or use bfloat16"
        reply = f" and {workload.budget:,} new ones" if workload.budget else ""
        return InputError(
            f"One sequence of {workload.prompt:,} tokens{reply}, over {workload.steps:,} steps, "
            f"needs {self._peak_bytes(workload, 1) / 1e9:.2f} GB a device, and the weights leave "
            f"{max(free, 0) / 1e9:.2f} GB free. {remedy}. "
            "Fewer steps or a larger model axis need less."
        )

    def _held(self, shape: tuple[int, ...], axes: Axes) -> int:
        if self.mesh is not None:
            shape = sharding_for(self.mesh, shape, axes).shard_shape(shape)
        return math.prod(shape)

    def _free_bytes(self) -> int:
        if stats := jax.local_devices()[0].memory_stats():
            return int(stats["bytes_limit"] - stats["bytes_in_use"])
        # CPU devices share the host's memory.
        return psutil.virtual_memory().available // (self.mesh.size if self.mesh else 1)


def _largest(most: int, need: Callable[[int], int], free: float) -> int:
    """The largest size up to `most` whose need fits, or 0."""
    return bisect_right(range(1, most + 1), free, key=need)


def resolve_mesh(mesh: str | Mesh | None, config: Config, dtype: np.dtype) -> Mesh:
    """The user's mesh or the default, on real devices. Refused if the weights alone cannot fit."""
    resolved = device_mesh(default_mesh(config, dtype) if mesh is None else mesh, config)
    weights = Footprint(config, dtype, resolved).weight_bytes()
    memory = _device_memory() or psutil.virtual_memory().total // len(resolved.local_devices)
    if weights > memory:
        raise InputError(
            f"In {dtype} on {mesh_text(resolved)}, the weights need {weights / 1e9:.1f} GB a "
            f"device, and each {jax.default_backend()} device has {memory / 1e9:.1f} GB. "
            "`jaxloop plan --mesh` shows what other meshes and dtypes need."
        )
    return resolved


def default_mesh(config: Config, dtype: np.dtype) -> str:
    return mesh_that_fits(config, dtype, jax.device_count(), _device_memory())


def _device_memory() -> int | None:
    """What JAX may allocate on an accelerator. A CPU reports nothing."""
    stats = jax.local_devices()[0].memory_stats()
    return int(stats["bytes_limit"]) if stats else None


def mesh_that_fits(config: Config, dtype: np.dtype, devices: int, memory: int | None) -> str:
    """The least model parallelism whose weights fit `memory` bytes a device; the rest is data."""
    for model in (size for size in range(1, devices + 1) if devices % size == 0):
        weights = Footprint(config, dtype, abstract_mesh(1, model, config)).weight_bytes()
        if memory is None or weights <= _WEIGHTS_SHARE * memory:
            break
    return f"data={devices // model},model={model}"


def flops(config: Config, steps: int, prompt_tokens: int, new_tokens: int) -> int:
    """The matmul operations of one reply: causal attention, and the head only where it is read."""
    matrices = (p.tensor_shape for p in parameters(config) if p.stacked and len(p.axes) == 2)
    tokens = prompt_tokens + new_tokens - 1  # the last new token is never fed back
    pairs = tokens * (tokens + 1) // 2
    a_step = tokens * sum(map(math.prod, matrices)) + 2 * pairs * config.num_heads * config.head_dim
    return 2 * (steps * a_step + new_tokens * config.vocab_size * config.hidden_size)

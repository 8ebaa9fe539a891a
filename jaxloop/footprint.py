"""What a job costs, from the config alone, and the mesh and batch size that follow from it."""

import math
from dataclasses import dataclass

import jax
import numpy as np
import psutil
from jax.sharding import Mesh

from jaxloop.config import Config
from jaxloop.errors import InputError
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
_BATCH_SHARE = 0.6  # of the free memory, at most, for a default batch
_CPU_ROWS, _ACCELERATOR_ROWS = 32, 256  # a default batch's most rows on one device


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
        config = self.config
        scores = self._held((batch, config.num_heads, time, time), ("batch", "heads", None, None))
        mlp = self._held((batch, time, config.intermediate_size), ("batch", None, "mlp"))
        hidden = self._held((batch, time, config.hidden_size), ("batch", None, None))
        logits = self._held((batch, scored, config.vocab_size), ("batch", None, "vocab"))
        return 4 * (2 * scores + 2 * mlp + 4 * hidden + 3 * logits)

    def batch_size(self, items: int, bytes_a_row: int) -> int:
        """The size that cuts `items` into the fewest equal batches that fit the free memory."""
        on_cpu = jax.default_backend() == "cpu"
        rows = int(self._free_bytes() * _BATCH_SHARE / bytes_a_row)
        rows = max(1, min(rows, _CPU_ROWS if on_cpu else _ACCELERATOR_ROWS))
        batches = math.ceil(items / (rows * data_size(self.mesh)))
        return math.ceil(items / batches)

    def _held(self, shape: tuple[int, ...], axes: Axes) -> int:
        if self.mesh is not None:
            shape = sharding_for(self.mesh, shape, axes).shard_shape(shape)
        return math.prod(shape)

    def _free_bytes(self) -> int:
        if stats := jax.local_devices()[0].memory_stats():
            return int(stats["bytes_limit"] - stats["bytes_in_use"])
        # CPU devices share the host's memory.
        return psutil.virtual_memory().available // (self.mesh.size if self.mesh else 1)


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

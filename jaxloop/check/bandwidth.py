"""How near decoding comes to the memory's bandwidth, which is what limits a small batch."""

from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxloop.check.random_store import random_model
from jaxloop.devices import backend
from jaxloop.engine.stopwatch import Stopwatch
from jaxloop.generation.generating import generate
from jaxloop.model.config import Config
from jaxloop.placement import Placement

_TOKENS = 33  # of a reply, whose first comes from the prefill
_REPEATS = 3


class Bandwidth(NamedTuple):
    """How fast one device reads its memory, in bytes a second."""

    decoding: float  # as it reads the weights to decode one row
    best: float  # in a sum or a matrix-vector product, whichever is faster


def measure_bandwidth() -> Bandwidth:
    """Time a random model of eight layers, as wide as Qwen2.5-7B's or, on a CPU, the 0.5B's."""
    on_cpu = backend.hardware().platform == "cpu"
    heads, head_dim, wide = (14, 64, 4864) if on_cpu else (28, 128, 18944)
    config = Config(
        vocab_size=4096,
        hidden_size=heads * head_dim,
        intermediate_size=wide,
        num_layers=8,
        num_heads=heads,
        num_kv_heads=heads // 7,
        head_dim=head_dim,
        tied_head=True,
    )
    placement = Placement.attached(config, mesh=f"data={jax.process_count()}")
    model = random_model(placement)
    size = placement.weight_bytes()

    def decode() -> float:
        stopwatch = Stopwatch()
        generate(model, [[1]], max_new_tokens=_TOKENS, stopwatch=stopwatch)
        return stopwatch.by_work["decode"] / (_TOKENS - 1)

    a_token = min(decode() for _ in range(_REPEATS))
    matrix = jnp.ones((size // placement.dtype.itemsize // 4096, 4096), placement.dtype)
    reads = jax.jit(lambda x: x.sum(axis=1)), jax.jit(lambda x: x @ x[0])
    a_read = min(_seconds(read, matrix) for read in reads for _ in range(_REPEATS))
    return Bandwidth(size / a_token, matrix.nbytes / a_read)


def _seconds(read: Callable[[jax.Array], jax.Array], matrix: jax.Array) -> float:
    started = perf_counter()
    jax.block_until_ready([read(matrix) for _ in range(4)])
    return (perf_counter() - started) / 4

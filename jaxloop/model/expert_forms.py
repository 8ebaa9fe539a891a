"""The ways to run each token through its chosen experts, which suit different devices and sizes.

Each takes `tokens` [tokens, hidden] and `chosen` [pairs], with a token's experts side by side,
and gives float32 [pairs, hidden]. `jax.lax.ragged_dot` is not among them: on a CPU or a GPU it
multiplies every token by every expert.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxloop.devices import backend
from jaxloop.model.layers import MLP, Linear
from jaxloop.model.quantized import with_linears
from jaxloop.utils.sizes import geometric, round_up


class Tiles(NamedTuple):
    """How a mixture of experts groups its tokens."""

    size: int  # the tokens in a tile
    number: int  # enough tiles for any routing
    at_once: int  # the tiles in one batched matmul, which copies their experts' weights

    @property
    def sizes(self) -> list[int]:
        """The numbers of rows that a tile may compute. It takes the least that holds its tokens."""
        parts = [size for size in (self.size // 4, self.size // 2) if size >= 32]
        return [0, self.size] if backend.hardware().batches_experts else [0, *parts, self.size]


def expert_tiles(tokens: int, per_token: int, experts: int, expert_bytes: int) -> Tiles:
    """Tiles that each hold about an expert's mean load."""
    hardware, chosen = backend.hardware(), tokens * per_token
    size = min(tokens, geometric(-(-chosen // experts), 16, 2), hardware.expert_tile)
    count = min(chosen, experts + max(0, chosen - experts) // size)
    calls = -(-count // max(1, 2**28 // expert_bytes)) if hardware.batches_experts else count
    return Tiles(size, round_up(count, calls), -(-count // calls))


def expert_capacity(tokens: int, mean_load: int) -> int:
    """The tokens that every expert takes at once. Up to 256 cost no more than reading it."""
    return min(tokens, round_up(max(1, mean_load), 256))


def through_experts(experts: MLP, count: int, tokens: jax.Array, chosen: jax.Array) -> jax.Array:
    """Run the form that moves the fewest weights. `experts` has a leading axis of `count`."""
    if not backend.hardware().batches_experts:
        return _by_tiles(experts, count, tokens, chosen)
    are_plain = all(type(module) in (MLP, Linear) for _, module in nnx.iter_modules(experts))
    if are_plain and backend.uses_pallas(tokens.dtype):
        return _by_grouped_matmul(experts, count, tokens, chosen)
    if len(chosen) < count:
        return _by_pairs(experts, tokens, chosen)
    return _in_place(experts, count, tokens, chosen)


def _by_pairs(experts: MLP, tokens: jax.Array, chosen: jax.Array) -> jax.Array:
    """One matmul for each pair of a token and an expert, for when many experts are idle.

    XLA fuses a one-row matmul with the gather of its weights.
    """
    rows = tokens.repeat(len(chosen) // len(tokens), axis=0)[:, None]
    return jax.vmap(partial(_run_expert, experts))(chosen, rows)[:, 0]


def _in_place(experts: MLP, count: int, tokens: jax.Array, chosen: jax.Array) -> jax.Array:
    """One batched matmul over all the experts, each with its first tokens. Tiles take the rest."""
    capacity = expert_capacity(len(tokens), len(chosen) // count)
    ranks, _ = _ranks(chosen, count)
    fits = ranks < capacity
    places = jnp.where(fits, chosen * capacity + ranks, count * capacity)
    rows = _rows(places, count * capacity, len(tokens)).reshape(count, capacity)
    outputs: jax.Array = jax.vmap(lambda expert, taken: expert(tokens[taken]))(experts, rows)
    outputs = outputs.reshape(count * capacity, -1)[places]
    if capacity == len(tokens):
        return outputs
    rest = _by_tiles(experts, count, tokens, jnp.where(fits, -1, chosen))
    return jnp.where(fits[:, None], outputs, rest)


def _by_tiles(experts: MLP, count: int, tokens: jax.Array, chosen: jax.Array) -> jax.Array:
    """The tokens are sorted by expert into tiles of one size, and each tile is one matmul.

    Empty tiles are skipped. A pair whose expert is -1 gets a meaningless output.
    """
    expert_bytes = sum(array.nbytes for array in jax.tree.leaves(experts)) // count
    tiles = expert_tiles(len(tokens), len(chosen) // len(tokens), count, expert_bytes)
    ranks, loads = _ranks(chosen, count)
    filled = -(-loads // tiles.size)  # the number of tiles that each expert needs
    room = tiles.number * tiles.size
    ends = jnp.cumsum(filled)
    places = jnp.where(chosen < 0, room, (ends - filled)[chosen] * tiles.size + ranks)
    owners = (jnp.arange(tiles.number)[:, None] >= ends[:-1]).sum(axis=1)  # each tile's expert

    def first_rows(size: int, owners: jax.Array, rows: jax.Array) -> jax.Array:
        if size == 0:
            outputs = jnp.zeros((tiles.at_once, 0, tokens.shape[-1]))
        elif tiles.at_once == 1:
            outputs = _run_expert(experts, owners[0], tokens[rows[0, :size]])[None]
        else:
            outputs = jax.vmap(partial(_run_expert, experts))(owners, tokens[rows[:, :size]])
        return jnp.pad(outputs, [(0, 0), (0, tiles.size - size), (0, 0)])

    @jax.checkpoint  # or a gradient would keep a copy of the weights for each tile
    def run_tiles(call: tuple[jax.Array, jax.Array]) -> jax.Array:
        owners, rows = call
        fullest = jnp.sum(rows >= 0, axis=1).max()
        least = (fullest > jnp.array(tiles.sizes)).sum()  # the index of the least size that fits
        branches = [partial(first_rows, size) for size in tiles.sizes]
        outputs: jax.Array = jax.lax.switch(least, branches, owners, rows)
        return outputs

    rows = _rows(places, room, len(tokens)).reshape(-1, tiles.at_once, tiles.size)
    outputs: jax.Array = jax.lax.map(run_tiles, (owners.reshape(-1, tiles.at_once), rows))
    return outputs.reshape(room, -1)[places]


def _by_grouped_matmul(experts: MLP, count: int, tokens: jax.Array, chosen: jax.Array) -> jax.Array:
    """The tokens are sorted by expert, and a TPU's kernel reads each expert's weights in place."""
    ranks, loads = _ranks(chosen, count)
    places = (jnp.cumsum(loads) - loads)[chosen] + ranks
    grouped = with_linears(experts, lambda _, linear: _GroupedMatmul(linear, loads))
    return grouped(tokens[_rows(places, len(chosen), len(tokens))])[places]


class _GroupedMatmul(Linear):
    """Every expert's matrix, for rows that are sorted by expert."""

    def __init__(self, linear: Linear, loads: jax.Array) -> None:
        self.weight, self.bias, self.loads = linear.weight, None, nnx.data(loads)
        self.float32_output = linear.float32_output

    def product(self, x: jax.Array, dtype: Any) -> jax.Array:
        from jaxloop.kernels import tpu  # Pallas is slow to import

        return tpu.grouped_matmul(x, self.weight[...], self.loads)


def _run_expert(experts: MLP, index: jax.Array, rows: jax.Array) -> jax.Array:
    expert: MLP = jax.tree.map(lambda stacked: stacked[index], experts)
    return expert(rows)


def _ranks(chosen: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """How many earlier pairs have each pair's expert, and how many pairs each expert has."""
    is_chosen = chosen[:, None] == jnp.arange(count)
    so_far = jnp.cumsum(is_chosen, axis=0)
    return jnp.where(is_chosen, so_far - 1, 0).sum(axis=1), so_far[-1]


def _rows(places: jax.Array, room: int, tokens: int) -> jax.Array:
    """The token in each of `room` places, or -1. A pair whose place is beyond them is dropped."""
    token_of_pair = jnp.arange(len(places)) // (len(places) // tokens)
    return jnp.full(room, -1, jnp.int32).at[places].set(token_of_pair, mode="drop")

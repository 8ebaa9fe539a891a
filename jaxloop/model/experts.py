"""A mixture of experts, which computes only those that each token chose, and drops no token.

The tokens are sorted by expert into *tiles* of one size, and each tile is a matmul with one
expert's weights. `jax.lax.ragged_dot` is not used: on a CPU it multiplies by every expert.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jaxloop.model.config import Config
from jaxloop.model.layers import contract, is_variable
from jaxloop.model.mlp import MLP
from jaxloop.runtime import backend
from jaxloop.runtime.sharding import mesh_in_force, on_each_device, sharding_for


class Routing(NamedTuple):
    experts: jax.Array  # int32 [batch, time, experts a token]
    weights: jax.Array  # float32, in the same shape


class Router(nnx.Module):
    """It is never quantised: it is small, and a rounding error would change a token's experts."""

    def __init__(self, config: Config, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        weight = jax.random.normal(
            rngs.params(), (config.num_experts or 1, config.hidden_size), dtype
        )
        self.weight = nnx.Param(weight * config.hidden_size**-0.5, axes=(None, None))
        self.config = config

    def __call__(self, x: jax.Array) -> Routing:
        chances = jax.nn.softmax(contract("bti,ei->bte", x, self.weight[...]))
        weights, experts = jax.lax.top_k(chances, self.config.experts_per_token or 1)
        total = weights.sum(axis=-1, keepdims=True) if self.config.normalize_routing else 1
        return Routing(experts, weights / total)


class MixtureOfExperts(nnx.Module):
    """It takes the place of a layer's MLP. Each expert is split over the mesh as an MLP is."""

    # A model sets this on its own copy of a layer, to see the router's choice or to overrule it.
    reroute: Callable[[Routing], Routing] | None = None

    def __init__(self, config: Config, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        keys = jax.random.split(rngs.params(), config.num_experts or 1)
        self.gate = Router(config, dtype=dtype, rngs=rngs)
        self.experts: MLP = nnx.vmap(lambda key: MLP(config, dtype=dtype, rngs=nnx.Rngs(key)))(keys)

    def __call__(self, x: jax.Array) -> jax.Array:
        routing = self.gate(x) if self.reroute is None else self.reroute(self.gate(x))
        if (mesh := mesh_in_force()) is None:
            return _mixed(self.experts, x, routing)

        def spec(variable: Any) -> PartitionSpec:
            return sharding_for(mesh, variable.shape, getattr(variable, "axes", ())).spec

        def share(experts: MLP, x: jax.Array, routing: Routing) -> jax.Array:
            return _mixed(experts, x, routing)[None]

        rows, *_ = sharding_for(mesh, x.shape, ("batch", None, None)).spec
        _, split, _ = spec(self.experts.up_proj.weight)
        weights = jax.tree.map(spec, self.experts, is_leaf=is_variable)
        inputs = weights, PartitionSpec(rows), PartitionSpec(rows)
        shares = on_each_device(share, mesh, inputs, PartitionSpec(split, rows))
        return shares(self.experts, x, routing).sum(axis=0)

    @property
    def unchosen_weights(self) -> int:
        """How many of its matrices' elements one token does not use."""
        config, matrices = self.gate.config, jax.tree.leaves(self.experts)
        one = sum(each.size // each.shape[0] for each in matrices if each.ndim == 3)
        return int(one * ((config.num_experts or 1) - (config.experts_per_token or 1)))


def _mixed(experts: MLP, x: jax.Array, routing: Routing) -> jax.Array:
    """Float32, in the shape of `x`: the weighted sum of each token's experts."""
    tokens, chosen = x.reshape(-1, x.shape[-1]), routing.experts.ravel()
    count, per_token = len(experts.up_proj.weight), routing.experts.shape[-1]
    an_expert = sum(each.nbytes for each in jax.tree.leaves(experts)) // count
    tiles = backend.expert_tiles(len(tokens), per_token, count, an_expert)

    # Each expert's tokens fill its own tiles, in their order.
    is_chosen = chosen[:, None] == jnp.arange(count)
    ranks = jnp.cumsum(is_chosen, axis=0)
    filled = -(-ranks[-1] // tiles.size)
    ends = jnp.cumsum(filled)
    places = jnp.where(is_chosen, (ends - filled) * tiles.size + ranks - 1, 0).sum(axis=1)
    rows = jnp.full(tiles.number * tiles.size, -1, jnp.int32)
    rows = rows.at[places].set(jnp.arange(len(chosen)) // per_token, unique_indices=True)
    owners = (jnp.arange(tiles.number)[:, None] >= ends[:-1]).sum(axis=1)

    def first_rows(size: int, owner: jax.Array, rows: jax.Array) -> jax.Array:
        expert: MLP = jax.tree.map(lambda stacked: stacked[owner], experts)
        outputs = expert(tokens[rows[:size]]) if size else jnp.zeros((0, x.shape[-1]))
        return jnp.pad(outputs, [(0, tiles.size - size), (0, 0)])

    @jax.checkpoint  # or a gradient would keep a copy of the weights for each tile
    def run_tile(tile: tuple[jax.Array, jax.Array]) -> jax.Array:
        least = (jnp.sum(tile[1] >= 0) > jnp.array(tiles.sizes)).sum()
        branches = [partial(first_rows, size) for size in tiles.sizes]
        outputs: jax.Array = jax.lax.switch(least, branches, *tile)
        return outputs

    by_tile = owners, rows.reshape(tiles.number, tiles.size)
    outputs = jax.lax.map(
        run_tile, by_tile, batch_size=None if tiles.at_once == 1 else tiles.at_once
    )
    outputs = outputs.reshape(-1, x.shape[-1])[places.reshape(routing.experts.shape)]
    return jnp.sum(outputs * routing.weights[..., None], axis=-2)

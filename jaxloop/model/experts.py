"""A mixture of experts, which drops no token. `expert_forms` has the ways to compute it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jaxloop.devices.sharding import mesh_in_force, on_each_device, sharding_for
from jaxloop.model.config import Config
from jaxloop.model.expert_forms import through_experts
from jaxloop.model.layers import MLP, contract, is_variable, matrix_elements


class Routing(NamedTuple):
    experts: jax.Array  # int32 [batch, time, experts a token]
    weights: jax.Array  # float32, in the same shape


class Router(nnx.Module):
    """Chooses each token's experts.

    It is never quantised: it is small, and a rounding error would change a token's experts.
    """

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
    """Routed experts, in place of a layer's MLP. Each is split over the mesh as an MLP is."""

    # A model sets this on its own copy of a layer, to see the router's choice or to overrule it.
    reroute: Callable[[Routing], Routing] | None = None

    def __init__(self, config: Config, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        keys = jax.random.split(rngs.params(), config.num_experts or 1)
        self.gate = Router(config, dtype=dtype, rngs=rngs)
        self.experts: MLP = nnx.vmap(lambda key: MLP(config, dtype=dtype, rngs=nnx.Rngs(key)))(keys)
        if config.shared_expert_size:
            width = config.shared_expert_size
            gate = jnp.zeros((1, config.hidden_size), dtype)
            self.shared_expert = MLP(config, dtype=dtype, rngs=rngs, width=width)
            self.shared_expert_gate = nnx.Dict(weight=nnx.Param(gate))

    def __call__(self, x: jax.Array) -> jax.Array:
        if not self.gate.config.shared_expert_size:
            return self._routed(x)
        gate = jax.nn.sigmoid(contract("bti,oi->bto", x, self.shared_expert_gate["weight"][...]))
        return self._routed(x) + gate * self.shared_expert(x)

    def _routed(self, x: jax.Array) -> jax.Array:
        routing = self.gate(x) if self.reroute is None else self.reroute(self.gate(x))
        count = len(self.gate.weight)
        if (mesh := mesh_in_force()) is None:
            return _mixed(self.experts, count, x, routing)

        def spec(variable: Any) -> PartitionSpec:
            return sharding_for(mesh, variable.shape, getattr(variable, "axes", ())).spec

        def share(experts: MLP, x: jax.Array, routing: Routing) -> jax.Array:
            return _mixed(experts, count, x, routing)[None]

        rows, *_ = sharding_for(mesh, x.shape, ("batch", None, None)).spec
        _, split, _ = spec(self.experts.up_proj.weight)
        weights = jax.tree.map(spec, self.experts, is_leaf=is_variable)
        inputs = weights, PartitionSpec(rows), PartitionSpec(rows)
        shares = on_each_device(share, mesh, inputs, PartitionSpec(split, rows))
        return shares(self.experts, x, routing).sum(axis=0)

    @property
    def unchosen_weights(self) -> int:
        """How many of its matrices' elements one token does not use."""
        count = self.gate.config.num_experts or 1
        used = self.gate.config.experts_per_token or 1
        return matrix_elements(self.experts) // count * (count - used)


def _mixed(experts: MLP, count: int, x: jax.Array, routing: Routing) -> jax.Array:
    """Float32, in the shape of `x`: the weighted sum of each token's experts."""
    tokens = x.reshape(-1, x.shape[-1])
    outputs = through_experts(experts, count, tokens, routing.experts.ravel())
    outputs = outputs.reshape(*routing.experts.shape, -1)
    return jnp.sum(outputs * routing.weights[..., None], axis=-2)

"""The two ways in which a model holds its layers, and how a step finds its layer in each."""

from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jaxloop.devices import backend
from jaxloop.errors import InputError
from jaxloop.model.block import Block, as_layer
from jaxloop.model.positions import AttentionSpec
from jaxloop.model.read_only import read_only
from jaxloop.model.subclasses import check_overrides

T = TypeVar("T")

# `stacked`: one Block whose parameters have a leading axis of layers. `separate`: a Block for each.
Layers = Block | nnx.List[Block]


def layer_at(layers: Layers, index: int) -> Block:
    """A new Block, with a separate layer's own parameters or a slice of stacked ones.

    Whatever in it is not the model's own refuses to be changed, since the change would be lost.
    """
    if isinstance(layers, Block):
        sliced = as_layer(jax.tree.map(lambda stacked: stacked[index], layers), index)
        return read_only(sliced, (nnx.Module, nnx.Variable))
    return read_only(as_layer(layers[index], index), (nnx.Module,))


def only_layer(layers: Layers | list[Block], index: int) -> Layers:
    """What `with_layer` needs for a step whose separate layer is known to be at `index`."""
    return layers if isinstance(layers, Block) else nnx.List([layers[index]])


def without_slicing(layers: Layers, num_layers: int) -> Layers:
    """Stacked layers on a CPU, as separate ones in the same memory.

    XLA would copy each layer out of the stack at every step, which is a third of a decoding step.
    """
    if not isinstance(layers, Block) or not all(map(_can_view, jax.tree.leaves(layers))):
        return layers
    return nnx.List([jax.tree.map(partial(_view, index), layers) for index in range(num_layers)])


def _can_view(stacked: Any) -> bool:
    if not backend.hardware().shares_host_memory or not hasattr(stacked, "sharding"):
        return False
    if stacked.dtype == jnp.int4:
        return False  # NumPy has no packed form of 4 bits
    return bool(stacked.sharding.shard_shape(stacked.shape)[0] == stacked.shape[0])


def _view(index: int, stacked: Any) -> Any:
    shape, sharding = stacked.shape[1:], stacked.sharding
    if isinstance(sharding, NamedSharding):
        sharding = sharding.update(spec=PartitionSpec(*sharding.spec[1:]))
    if isinstance(stacked, jax.ShapeDtypeStruct):
        return stacked.update(shape=shape, sharding=sharding)
    shards = [
        jax.device_put(np.asarray(shard.data)[index], shard.device, may_alias=True)
        for shard in stacked.addressable_shards
    ]
    return jax.make_array_from_single_device_arrays(shape, sharding, shards)


def abstract_layers(layers: Layers, num_layers: int) -> list[Block]:
    """A Block for each layer, to be asked about shapes and settings. No weights are copied."""
    if isinstance(layers, Block):
        one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), layers)
        blocks = [one] * num_layers
    else:
        blocks = list(layers)
    if len(blocks) != num_layers:
        raise InputError(f"The model has {len(blocks)} layers, and its config says {num_layers}.")
    for kind in set(map(type, blocks)):  # a user may have replaced a layer since the model was made
        check_overrides(kind)
    return blocks


def attention_specs(layers: Layers, num_layers: int) -> list[AttentionSpec]:
    blocks = abstract_layers(layers, num_layers)
    return [block.attention_spec(index) for index, block in enumerate(blocks)]


def with_layer(
    layers: Layers, index: ArrayLike, is_recurrent: bool, function: Callable[..., T], *inputs: Any
) -> T:
    """`function(layer, *inputs)` for the layer at `index`, which may be traced.

    `is_recurrent` says which kind of layer that is, so that only layers of that kind are traced.
    A list of one layer, as the engine gives, has that layer at every index.
    """
    if isinstance(layers, Block):
        layers, inputs = _behind_barrier(layers, inputs)
        return function(jax.tree.map(lambda stacked: stacked[index], layers), *inputs)
    function = cast(Callable[..., T], jax.jit(function))  # traced once, and not once for each layer
    if len(layers) == 1:
        layer, inputs = _behind_barrier(layers[0], inputs)
        return function(layer, *inputs)
    is_of_kind = [layer.is_recurrent == is_recurrent for layer in layers]
    if not all(is_of_kind):  # count only the layers of this kind
        index = jnp.asarray(np.cumsum(is_of_kind) - 1)[index]
    branches = [partial(function, layer) for layer in compress(layers, is_of_kind)]
    result: T = jax.lax.switch(index, branches, *inputs)
    return result


def _behind_barrier(weights: Block, inputs: T) -> tuple[Block, T]:
    """Add an optimisation barrier, or XLA would upcast and hold all weights before the loop."""
    if any(backend.widens_weights(array.dtype) for array in jax.tree.leaves(weights)):
        weights, inputs = jax.lax.optimization_barrier((weights, inputs))
    return weights, inputs

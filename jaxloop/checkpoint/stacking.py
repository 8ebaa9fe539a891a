"""Each layer's arrays -> stacks with a leading axis of layers, which are filled in place."""

import math
from collections.abc import Iterable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxloop.checkpoint.store import Shapes
from jaxloop.checkpoint.tensor_file import aligned_empty, fill
from jaxloop.devices.sharding import on_each_device
from jaxloop.model.parameters import Arrays


def stacked_on_devices(layers: Iterable[Arrays], targets: Shapes) -> Arrays:
    stacks: Arrays = jax.jit(
        lambda: {name: jnp.zeros(target.shape, target.dtype) for name, target in targets.items()},
        out_shardings={name: target.sharding for name, target in targets.items()},
    )()
    for index, layer in enumerate(layers):
        stacks = jax.block_until_ready(_set_layer(stacks, layer, index))
    return stacks


@partial(jax.jit, donate_argnames="stacks")
def _set_layer(stacks: Arrays, layer: Arrays, index: int) -> Arrays:
    return {name: stack.at[index].set(layer[name]) for name, stack in stacks.items()}


def stacked_on_host(layers: Iterable[Arrays], targets: Shapes) -> Arrays:
    """For a CPU, where XLA would convert a whole stack of a narrow dtype to set one layer."""
    stacks = {name: _HostStack(target) for name, target in targets.items()}
    for index, layer in enumerate(layers):
        for name, stack in stacks.items():
            stack.set(index, layer[name])
    return {name: stack.finish() for name, stack in stacks.items()}


class _HostStack:
    """This process's shards of a stack, as bytes that its devices then take over.

    NumPy gives an int4 a whole byte, so here two share one, as they do on a device.
    """

    def __init__(self, target: jax.ShapeDtypeStruct) -> None:
        self._target, self._shape = target, target.sharding.shard_shape(target.shape)
        items = math.prod(self._shape[1:])
        size = -(-items // 2) if target.dtype == jnp.int4 else items * target.dtype.itemsize
        self._shards = {
            device: aligned_empty((self._shape[0], size), np.uint8)
            for device in target.sharding.addressable_devices
        }

    def set(self, index: int, array: jax.Array) -> None:
        for shard in array.addressable_shards:
            data = np.asarray(shard.data).reshape(-1).view(np.uint8)
            row = self._shards[shard.device][index]
            if array.dtype == jnp.int4:
                low, high = data[::2], data[1::2]
                row[:] = low & 15
                row[: len(high)] |= high * 16
            else:
                fill(row, data)

    def finish(self) -> jax.Array:
        """The stack on the devices. It may be asked for only once."""
        target, shards = self._target, self._shards
        self._shards = {}
        if target.dtype != jnp.int4:
            typed = {
                at: data.view(target.dtype).reshape(self._shape) for at, data in shards.items()
            }
            return _handed_over(typed, target.shape, target.sharding)
        mesh = target.sharding.mesh
        in_turn = PartitionSpec(mesh.axis_names)  # each device's rows follow those of the last
        layers, size = next(iter(shards.values())).shape
        pairs = _handed_over(shards, (mesh.size * layers, size), NamedSharding(mesh, in_turn))
        convert = partial(_as_int4, shape=self._shape)
        convert_each = on_each_device(convert, mesh, in_turn, target.sharding.spec)
        stack: jax.Array = jax.jit(convert_each, out_shardings=target.sharding)(pairs)
        return stack.block_until_ready()


def _handed_over(
    shards: dict[jax.Device, np.ndarray], shape: tuple[int, ...], sharding: NamedSharding
) -> jax.Array:
    arrays = [jax.device_put(data, device, may_alias=True) for device, data in shards.items()]
    return jax.make_array_from_single_device_arrays(shape, sharding, arrays)


def _as_int4(pairs: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    numbers = jnp.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(pairs), -1)
    return numbers[:, : math.prod(shape[1:])].astype(jnp.int4).reshape(shape)

"""The mesh, and the one table that maps logical axes on to it.

Users see two axes: `data` is data parallel, and `model` is tensor parallel. Inside, `model` is
factored in two, because Qwen2.5 has as few as two key/value heads: attention splits over
`model_heads`, which always divides them, and the MLP and the vocabulary split over both factors.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental.mesh_utils import create_device_mesh
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxloop.errors import InputError, quote
from jaxloop.utils.options import parse_mesh

T = TypeVar("T")
Axes = tuple[str | None, ...]  # the logical names of an array's last dimensions
AnyMesh = Mesh | AbstractMesh

_MESH_AXES = {
    "batch": ("data",),
    "heads": ("model_heads",),
    "mlp": ("model_heads", "model_rest"),
    "vocab": ("model_heads", "model_rest"),
}
_AUTO = AxisType.Auto

# How `on_each_device` splits arrays.
BY_ROW = PartitionSpec("data")  # for [replicas, ...]
BY_HEAD = PartitionSpec("data", "model_heads")  # for [replicas, heads, ...]


def sharding_for(mesh: AnyMesh, shape: tuple[int, ...], axes: Axes) -> NamedSharding:
    """Split each named dimension over those of its mesh axes that divide it."""
    spec: list[tuple[str, ...] | None] = []
    unnamed = (None,) * (len(shape) - len(axes))
    for size, axis in zip(shape, unnamed + axes, strict=True):
        names = _MESH_AXES[axis] if axis else ()
        while size % math.prod(mesh.shape[name] for name in names):
            names = names[:-1]
        spec.append(names or None)
    return NamedSharding(mesh, PartitionSpec(*spec))


def constrain(x: jax.Array, mesh: AnyMesh | None, axes: Axes) -> jax.Array:
    """Tell the compiler how `x` is split. A model without a mesh leaves that to its caller."""
    if mesh is None:
        return x
    constrained: jax.Array = jax.lax.with_sharding_constraint(x, sharding_for(mesh, x.shape, axes))
    return constrained


def replicated(tree: T, mesh: Mesh | None) -> T:
    """Tell the compiler that every device has all of these arrays."""
    whole: T = jax.tree.map(lambda x: constrain(x, mesh, ()), tree)
    return whole


def on_each_device(
    function: Callable[..., T], mesh: AnyMesh | None, inputs: Any, outputs: Any
) -> Callable[..., T]:
    """`function` on each device's share, so that the compiler can add no communication.

    `inputs` and `outputs` are the `in_specs` and `out_specs` of `jax.shard_map`.
    """
    if mesh is None or mesh.size == 1:
        return function
    return jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


def on_mesh(mesh: Mesh | None) -> AbstractContextManager[object]:
    """Trace for the factored mesh, whichever mesh the caller has set with `jax.set_mesh`."""
    return nullcontext() if mesh is None else jax.sharding.use_abstract_mesh(mesh.abstract_mesh)


def mesh_in_force() -> AbstractMesh | None:
    """The mesh that `on_mesh` has set, if it has several devices."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh if "model_heads" in mesh.shape and mesh.size > 1 else None


def for_caller(x: jax.Array) -> jax.Array:
    """Move a result on to the caller's mesh if that has explicit axes, or JAX would refuse it."""
    caller = jax.sharding.get_abstract_mesh()
    if not caller.explicit_axes:
        return x
    moved: jax.Array = jax.sharding.reshard(x, PartitionSpec())
    return moved


def abstract_mesh(data: int, model: int, head_groups: int) -> AbstractMesh:
    """The factored mesh of these sizes, whether or not its devices are attached.

    `head_groups` is the most parts into which attention can be split.
    """
    sizes = {"data": data} | _factor(model, head_groups)
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), (_AUTO,) * 3)


def device_mesh(mesh: str | Mesh, head_groups: int) -> Mesh:
    """The factored form of a user's mesh, with its devices in the same order."""
    if not isinstance(mesh, Mesh):
        sizes = parse_mesh(mesh)
        devices = _first_devices(math.prod(sizes), mesh)
        mesh = Mesh(arranged(devices, sizes), ("data", "model"))

    if "model_heads" in mesh.shape:  # another model's, factored for its own heads
        names = [name.removesuffix("_heads") for name in mesh.axis_names if name != "model_rest"]
        shape = [mesh.shape["data"] if name == "data" else -1 for name in names]
        mesh = Mesh(np.reshape(mesh.devices, shape), tuple(names))
    if not {"data", "model"} >= set(mesh.shape):
        raise InputError(f"A mesh's axes must be 'data' and 'model', not {mesh.axis_names}.")
    factored: dict[str, int] = {}
    for name in dict.fromkeys([*mesh.axis_names, "data", "model"]):
        size = mesh.shape.get(name, 1)
        factored |= _factor(size, head_groups) if name == "model" else {name: size}
    return Mesh(np.reshape(mesh.devices, tuple(factored.values())), tuple(factored), (_AUTO,) * 3)


def arranged(devices: list[jax.Device], sizes: tuple[int, int]) -> np.ndarray:
    """A grid in which the devices along `model` are neighbours, as far as they can be."""
    if len({getattr(device, "slice_index", 0) for device in devices}) > 1:
        return np.array(devices).reshape(sizes)  # host by host: JAX knows one slice's links only
    return create_device_mesh(sizes, devices, allow_split_physical_axes=True)


def data_size(mesh: AnyMesh | None) -> int:
    return 1 if mesh is None else int(mesh.shape["data"])


def model_size(mesh: AnyMesh | None) -> int:
    return 1 if mesh is None else mesh.size // data_size(mesh)


def mesh_text(mesh: AnyMesh | None) -> str:
    """A factored mesh as users write it."""
    return f"data={data_size(mesh)},model={model_size(mesh)}"


def _first_devices(count: int, mesh: str) -> list[jax.Device]:
    """The first devices of each process, in equal shares, so that every process takes part."""
    processes = jax.process_count()
    if count > jax.device_count():
        raise InputError(
            f"The mesh {quote(mesh)} needs {count} devices, and JAX sees {jax.device_count()}. "
            "On a CPU, JAX_NUM_CPU_DEVICES simulates more."
        )
    if count % processes:
        raise InputError(
            f"The mesh {quote(mesh)} cannot be shared evenly by {processes} processes. "
            f"Give sizes whose product is {jax.device_count()}."
        )
    shares = (jax.local_devices(index)[: count // processes] for index in range(processes))
    return [device for share in shares for device in share]


def _factor(model: int, head_groups: int) -> dict[str, int]:
    heads = math.gcd(model, head_groups)
    return {"model_heads": heads, "model_rest": model // heads}

"""`load`: any source -> a Model on a mesh."""

import os
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxloop.checkpoint import manifest
from jaxloop.checkpoint.hf_config import read_config
from jaxloop.checkpoint.safetensors_store import SafetensorsStore
from jaxloop.checkpoint.source import Source
from jaxloop.checkpoint.store import Contents, Store
from jaxloop.footprint import resolve_mesh
from jaxloop.model.decoder import Model
from jaxloop.model.parameters import assemble, compute_dtype, parameters
from jaxloop.sharding import on_mesh, sharding_for


def load(
    source: str | os.PathLike[str] | Source,
    *,
    dtype: DTypeLike | None = None,
    mesh: str | Mesh | None = None,
    revision: str | None = None,
) -> Model:
    """A trained model, sharded over a mesh. No pickle is loaded and no remote code runs.

    Args:
        source: A hub id, a Hugging Face folder or a converted folder.
        dtype: float32 or bfloat16; by default float32 on a CPU and bfloat16 on accelerators.
        mesh: Text such as `data=2,model=4`, or a Mesh with those axes. By default, the least
            model parallelism that fits, and the other devices for data.
        revision: A branch, tag or commit of a hub id.
    """
    dtype = compute_dtype(dtype)
    source = Source.find(source, revision)
    config = read_config(source)
    mesh = resolve_mesh(mesh, config, dtype)
    store = _open_store(source)
    contents = Contents(store, config, source.name)
    with on_mesh(mesh):
        arrays = _read_parameters(store, contents, dtype, mesh)
    return assemble(contents.config, mesh, arrays)


def identify(source: Source) -> manifest.Identity:
    if manifest.is_converted(source.folder):
        return manifest.read(source.folder).source
    store = SafetensorsStore(source)
    Contents(store, read_config(source), source.name)  # only a whole model has an identity
    return store.identity()


def _open_store(source: Source) -> Store:
    if not manifest.is_converted(source.folder):
        return SafetensorsStore(source)
    from jaxloop.checkpoint.orbax_store import OrbaxStore  # Orbax is slow to import

    return OrbaxStore(source.folder, manifest.read(source.folder).tensors)


def _read_parameters(
    store: Store, contents: Contents, dtype: DTypeLike, mesh: Mesh
) -> dict[str, jax.Array]:
    """The stacks are filled in place, so the host never holds more than one part."""
    arrays = {
        p.name: jnp.zeros(p.shape, dtype, device=sharding_for(mesh, p.shape, p.axes))
        for p in parameters(contents.config)
        if p.stacked
    }
    for layer in contents.parts:
        part = contents.part(layer)
        wanted = {
            name: jax.ShapeDtypeStruct(
                p.tensor_shape, dtype, sharding=sharding_for(mesh, p.tensor_shape, p.axes)
            )
            for name, p in part.items()
        }
        tensors = {part[name].name: tensor for name, tensor in store.read(wanted).items()}
        if layer is not None:
            tensors = _set_layer({name: arrays[name] for name in tensors}, tensors, layer)
        arrays |= jax.block_until_ready(tensors)
    return arrays


@partial(jax.jit, donate_argnames="stacks")
def _set_layer(
    stacks: dict[str, jax.Array], tensors: dict[str, jax.Array], layer: int
) -> dict[str, jax.Array]:
    return {name: stack.at[layer].set(tensors[name]) for name, stack in stacks.items()}

"""`load`: any source -> a Model on a mesh."""

import os
from collections.abc import Iterable
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxloop.backend import choose_layout, compute_dtype
from jaxloop.checkpoint import manifest
from jaxloop.checkpoint.hf_config import read_config
from jaxloop.checkpoint.safetensors_store import SafetensorsStore
from jaxloop.checkpoint.source import Source
from jaxloop.checkpoint.store import Contents, Store
from jaxloop.config import Config
from jaxloop.footprint import resolve_mesh
from jaxloop.model.decoder import Model
from jaxloop.model.parameters import Arrays, assemble, parameters
from jaxloop.sharding import on_mesh, sharding_for


def load(
    source: str | os.PathLike[str] | Source,
    *,
    dtype: DTypeLike | None = None,
    mesh: str | Mesh | None = None,
    layout: str | None = None,
    revision: str | None = None,
) -> Model:
    """A trained model, sharded over a mesh. No pickle is loaded and no remote code runs.

    Args:
        source: A hub id, a Hugging Face folder or a converted folder.
        dtype: float32 or bfloat16; by default float32 on a CPU and bfloat16 on accelerators.
        mesh: Text such as `data=2,model=4`, or a Mesh with those axes. By default, the least
            model parallelism that fits, and the other devices for data.
        layout: `stacked` holds each kind of weight in one array, and `separate` in an array for
            each layer. By default, the faster on this back end.
        revision: A branch, tag or commit of a hub id.
    """
    dtype, layout = compute_dtype(dtype), choose_layout(layout)
    source = Source.find(source, revision)
    config = read_config(source)
    mesh = resolve_mesh(mesh, config, dtype)
    store = _open_store(source)
    contents = Contents(store, config, source.name)
    read = partial(_read_part, store, contents, dtype, mesh)
    with on_mesh(mesh):
        outer, each = read(None), map(read, range(config.num_layers))
        layers = list(each) if layout == "separate" else _stack(each, config, dtype, mesh)
    return assemble(contents.config, mesh, outer, layers)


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


def _read_part(
    store: Store, contents: Contents, dtype: DTypeLike, mesh: Mesh, layer: int | None
) -> Arrays:
    """It waits for the devices, so the host never holds more than one part."""
    part = contents.part(layer)
    wanted = {
        name: jax.ShapeDtypeStruct(
            p.tensor_shape, dtype, sharding=sharding_for(mesh, p.tensor_shape, p.axes)
        )
        for name, p in part.items()
    }
    arrays = {part[name].name: tensor for name, tensor in store.read(wanted).items()}
    jax.block_until_ready(arrays)
    return arrays


def _stack(layers: Iterable[Arrays], config: Config, dtype: DTypeLike, mesh: Mesh) -> Arrays:
    """The stacks are filled in place, so a device never holds the weights twice."""
    stacked = [p for p in parameters(config) if p.stacked]
    stacks: Arrays = jax.jit(
        lambda: {p.name: jnp.zeros(p.shape, dtype) for p in stacked},
        out_shardings={p.name: sharding_for(mesh, p.shape, p.axes) for p in stacked},
    )()
    for index, layer in enumerate(layers):
        stacks = jax.block_until_ready(_set_layer(stacks, layer, index))
    return stacks


@partial(jax.jit, donate_argnames="stacks")
def _set_layer(stacks: Arrays, layer: Arrays, index: int) -> Arrays:
    return {name: stack.at[index].set(layer[name]) for name, stack in stacks.items()}

"""`load`: any source -> a Model on a mesh."""

import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxloop.checkpoint import fused, manifest
from jaxloop.checkpoint.adapter import Adapter
from jaxloop.checkpoint.hf_config import family_of, read_config, stores_bfloat16
from jaxloop.checkpoint.origin import fingerprints_of, possible_fingerprints, remember
from jaxloop.checkpoint.safetensors_store import SafetensorsStore
from jaxloop.checkpoint.source import ADAPTER_WEIGHTS, Source, replicated_layers
from jaxloop.checkpoint.stacking import stacked_on_devices, stacked_on_host
from jaxloop.checkpoint.store import (
    Contents,
    Part,
    Shapes,
    Store,
    stored_bytes,
    warn_of_unused,
    with_replicated_layers,
)
from jaxloop.checkpoint.unpacking import with_groups_cut
from jaxloop.devices import hosts
from jaxloop.devices.sharding import model_size, on_mesh
from jaxloop.model.block import Block
from jaxloop.model.config import INT4_GROUP, Config
from jaxloop.model.decoder import Model, Origin
from jaxloop.model.parameters import Arrays, arrays_of, assemble, beside
from jaxloop.model.quantized import PACKED_DTYPES, quantized, to_int4, to_int8
from jaxloop.model.subclasses import check_overrides, new_layer
from jaxloop.placement import Placement
from jaxloop.schedule.learned import TrainedOn
from jaxloop.utils.terminal import byte_progress

logger = logging.getLogger(__name__)


def load(
    source: str | os.PathLike[str] | Source,
    *,
    dtype: DTypeLike | None = None,
    mesh: str | Mesh | None = None,
    quantize: str | None = None,
    layout: str | None = None,
    revision: str | None = None,
    block: type[Block] | None = None,
    adapter: str | os.PathLike[str] | None = None,
) -> Model:
    """A trained model, sharded over a mesh. No pickle is loaded and no remote code runs.

    Args:
        source: A hub id, a Hugging Face folder or a converted folder.
        dtype: float32 or bfloat16; by default float32 on a CPU and bfloat16 on accelerators.
        mesh: Text such as `data=2,model=4`, or a Mesh with those axes. By default, the least
            tensor parallelism (`model`) that fits, and the other devices for data parallelism.
        quantize: `int8` or `int4` rounds every matrix to integers. All else, and all arithmetic,
            stays in `dtype`. An AWQ, GPTQ or FP8 checkpoint loads as it is, without this.
        layout: `stacked` holds each kind of weight in one array, and `separate` in an array for
            each layer. By default, the faster on this back end.
        revision: A branch, tag or commit of a hub id.
        block: A subclass of `Block` for the layers. Parameters that it adds are read from the
            checkpoint if they are there, and otherwise keep the values from its constructor.
        adapter: The folder or hub id of a PEFT LoRA adapter, which is merged into the weights.
            An adapter may also be the `source`, and its base is then found. A source with both
            full weights and an adapter needs this: itself to merge that adapter, or `"none"`.

    Returns:
        The model, which remembers where to find its tokenizer.

    Example:
        >>> model = jaxloop.load("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
        >>> model([[1, 2, 3]], schedule="layer:0:1x2").shape[:2]
        (1, 3)
    """
    if block is not None:
        check_overrides(block)
    source = Source.find(source, revision, adapter)
    config = read_config(source, block_name=block.__qualname__ if block else None)
    placement = Placement.attached(config, dtype, mesh, quantize, layout, block or Block)
    return _loaded(source, placement)


def load_compact(source: Source, **placing: Any) -> Model:
    """`load` as the commands do it: on a CPU, a bfloat16 checkpoint's matrices stay at 16 bits."""
    return _loaded(source, compact_placement(source, **placing))


def compact_placement(source: Source, **placing: Any) -> Placement:
    config = read_config(source)
    return Placement.attached(config, **placing, stores_bfloat16=stores_bfloat16(source))


def _loaded(source: Source, placement: Placement) -> Model:
    model = place(open_store(source, placement.config), placement, source.name)
    model.origin = Origin(source, possible_fingerprints)
    remember(model, source)
    return model


def place(store: Store, placement: Placement, source_name: str) -> Model:
    """A model with the store's weights, on the placement's mesh.

    Each process reads the shards of its own devices, and holds at most one part on the way.
    """
    contents = Contents(store, placement.config, source_name, placement.block)
    placement = replace(placement, config=contents.config)
    matrices = {param.name for param in placement.parameters if param.is_matrix}
    stored = {store.tensors[at].dtype for at, name in contents.tensors.items() if name in matrices}
    if stored != {jnp.dtype(jnp.bfloat16)}:  # whatever its config says
        placement = replace(placement, is_compact=False)
    mesh = placement.mesh
    assert isinstance(mesh, Mesh)
    shapes = {param.name: param.tensor_shape for param in placement.parameters}
    tensor_shapes = {tensor: shapes[name] for tensor, name in contents.tensors.items()}
    store = with_groups_cut(store, tensor_shapes)
    with byte_progress("Loading", stored_bytes(store, contents.tensors)) as advance, on_mesh(mesh):
        read = partial(_read_part, store, placement, advance)
        outer = {name: array for part in contents.outer for name, array in read(part).items()}
        untrained = _initialiser(placement, contents.untrained, source_name)
        by_layer = (
            {**read(part), **untrained(layer)} for layer, part in enumerate(contents.layers)
        )
        layers = list(by_layer) if placement.layout == "separate" else _stack(by_layer, placement)
    return assemble(placement.abstract_model(), mesh, outer, layers)


def open_store(source: Source, config: Config) -> Store:
    """The tensors as the model has them: with any adapter merged in, and none fused."""
    family = family_of(source)
    if source.adapter is None:
        return fused.split(_stored(source), family, config)
    adapter = Adapter(source.adapter, family)  # which may refuse before the base is downloaded
    if trained_on := TrainedOn.read(source.adapter.folder / ADAPTER_WEIGHTS):
        base = replace(source, adapter=None)
        trained_on.require_among(fingerprints_of(base), source.adapter.name)
    warn_of_unused(source.adapter.name, adapter.unused)
    store = with_replicated_layers(_stored(source), replicated_layers(source))
    store = fused.split(adapter.merged_into(store, tied_head=config.tied_head), family, config)
    return adapter.merged_into_experts(store)


def _stored(source: Source) -> Store:
    if manifest.is_converted(source.folder):
        from jaxloop.checkpoint.orbax_store import OrbaxStore  # Orbax is slow to import

        return OrbaxStore(source.folder, manifest.read(source.folder).tensors)
    store = SafetensorsStore(source)
    warn_of_unused(source.name, store.unused)
    return store


def _read_part(
    store: Store, placement: Placement, advance: Callable[[int], None], part: Part
) -> Arrays:
    """Read a part on to the devices, waiting after each tensor so that none queue up in memory."""
    targets = {param.name: placement.target(param) for param in placement.parameters}
    wanted = {}
    for tensor, name in part.items():
        target = targets[name]
        # A matrix that is to be quantised is read as it is stored, so that it is rounded only once.
        dtype = store.tensors[tensor].dtype if target.dtype in PACKED_DTYPES else target.dtype
        wanted[tensor] = target.update(dtype=dtype)

    arrays: dict[str, jax.Array] = {}
    for tensor, array in store.read(wanted):
        name = part[tensor]
        placed = {name: array}
        if array.dtype != targets[name].dtype:
            # Finding a row's peak may involve other hosts, for which a CPU waits only 30 s. A host
            # that read its shard sooner waits here instead.
            if hosts.spans_hosts(placement.mesh):
                hosts.gather(None)
            placed = _rounded(array, name, targets)
        arrays |= jax.block_until_ready(placed)
        advance(stored_bytes(store, [tensor]))
    return arrays


def _rounded(matrix: jax.Array, name: str, targets: Shapes) -> dict[str, jax.Array]:
    """The arrays of the quantised module whose weight has this name."""
    by_part = {part: targets.get(beside(name, part)) for part in ("weight", "scale", "zero")}
    shardings = {part: target.sharding for part, target in by_part.items() if target is not None}
    if targets[name].dtype == jnp.int8:
        arrays = jax.jit(to_int8, out_shardings=shardings)(matrix)
    else:
        groups = INT4_GROUP, targets[beside(name, "scale")].shape[-1]
        arrays = jax.jit(to_int4, static_argnums=(1, 2), out_shardings=shardings)(matrix, *groups)
    return {beside(name, part): array for part, array in arrays.items()}


def _initialiser(
    placement: Placement, names: list[str], source_name: str
) -> Callable[[int], Arrays]:
    """A function from a layer's index to these parameters, as the block's constructor has them."""
    if not names:
        return lambda _: {}
    logger.warning(
        "%s has no %s. They keep the values that %s gives them.",
        source_name,
        ", ".join(names),
        placement.block.__name__,
    )
    wanted = {*names, *(beside(name, part) for name in names for part in ("scale", "zero"))}
    shardings = {
        param.name: placement.target(param).sharding
        for param in placement.parameters
        if param.name in wanted
    }

    def initial(layer: jax.Array) -> Arrays:
        block = new_layer(placement.block, placement.config, jax.random.key(layer), placement.dtype)
        arrays = arrays_of(quantized(block, placement.quantization, model_size(placement.mesh)))
        return {name: arrays[name.removeprefix("layers.")] for name in shardings}

    return jax.jit(initial, out_shardings=shardings)


def _stack(layers: Iterable[Arrays], placement: Placement) -> Arrays:
    """Stack the layers' arrays as they arrive, so that a device never holds the weights twice."""
    targets = {
        param.name: placement.target(param, stacked=True)
        for param in placement.parameters
        if param.stacked
    }
    stack = stacked_on_host if jax.default_backend() == "cpu" else stacked_on_devices
    return stack(layers, targets)

"""A model and a schedule -> an ordinary Hugging Face checkpoint, with its layers copied out."""

import logging
import os
from typing import Any, NamedTuple

import numpy as np
from jax.typing import DTypeLike

from convert import mergekit
from jaxloop.checkpoint.destination import (
    check_tokenizer,
    copy_files,
    filling,
    refuse_used,
    require_room_in,
)
from jaxloop.checkpoint.fused import joined
from jaxloop.checkpoint.hf_config import (
    deepened,
    family_of,
    read_unquantised_config,
    with_own_passes,
)
from jaxloop.checkpoint.identity import identify, weight_digests
from jaxloop.checkpoint.loading import open_store
from jaxloop.checkpoint.origin import require_trained_on
from jaxloop.checkpoint.safetensors_store import shard_names, write_index, write_shard
from jaxloop.checkpoint.source import CONFIG, DESCRIPTION, Source
from jaxloop.checkpoint.store import (
    Contents,
    Derived,
    DerivedStore,
    Store,
    stored_bytes,
    tensor_name,
)
from jaxloop.devices.backend import compute_dtype
from jaxloop.errors import InputError
from jaxloop.model.parameters import parameter_count
from jaxloop.schedule import Schedule
from jaxloop.schedule.learned import INJECT, MAP, PASS_LORA
from jaxloop.schedule.steps import Step
from jaxloop.utils.files import local_path, write_json, write_whole
from jaxloop.utils.terminal import byte_progress

logger = logging.getLogger(__name__)

_ROPE_TABLE = "model.rotary_emb.inv_freq"  # which jaxloop computes, and a model's own code may read


class _Copy(NamedTuple):
    """A tensor of the export: its name, the tensor that it copies, and the scale to fold in."""

    name: str
    source: str
    scale: float = 1.0
    adds_one: bool = False  # whether the model multiplies by one plus this tensor
    step: Step | None = None  # of a layer's tensor
    parameter: str = ""  # its name within that layer


def to_safetensors(
    source: str | os.PathLike[str] | Source,
    dest: str | os.PathLike[str],
    schedule: str | Schedule | None,
    *,
    dtype: DTypeLike | None = None,
    revision: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
) -> Schedule:
    """Write a looped model as an ordinary checkpoint, one layer at a time.

    Args:
        source: A hub id, a Hugging Face folder or a converted folder.
        dest: A folder that is new, empty, or left by an interrupted export.
        schedule: The order in which to copy the layers. Of a span's options it may have `@scale`.
        dtype: float32 or bfloat16. By default a tensor keeps its own, or becomes float32 if its
            own would round a scale.
        revision: A branch, tag or commit of a hub id.
        adapter: A LoRA adapter to merge in, as in `jaxloop.load`.

    Returns:
        The schedule that was exported.

    Example:
        >>> str(to_safetensors("HuggingFaceTB/SmolLM2-135M-Instruct", "deeper", "layer:0:1x2"))
        'layer:0:1x2'
    """
    folder = local_path(dest)
    wanted = None if dtype is None else compute_dtype(dtype)
    refuse_used(folder)
    checkpoint = Source.find(source, revision, adapter)
    config = read_unquantised_config(checkpoint, "exported")
    parsed = Schedule.parse(schedule, config)
    kinds = {weights.kind for weights in parsed.weights}
    if kinds & {MAP, INJECT}:
        raise InputError(
            f"{parsed.file or parsed} cannot be exported: its maps or injection change the hidden "
            "state between layers, which no layer of transformers does. Other weights can be."
        )
    if not parsed.exportable:
        raise InputError(
            f"{parsed} cannot be exported: of a span's options only @scale can be, and so can "
            "learned scales. The others, update rules and hooks change or compare states between "
            "layers, which no layer of transformers does."
        )
    if config.own_loop and (parsed.scaled or PASS_LORA in kinds):
        raise InputError(
            f"{parsed} cannot be exported: this model's passes share their weights, so no scale "
            "or LoRA of one pass can be folded into them. A number of passes and a LoRA can be."
        )
    check_tokenizer(checkpoint)
    require_room_in(folder, parameter_count(config))  # before a download
    require_trained_on(checkpoint, [parsed])
    store = open_store(checkpoint, config)
    family = family_of(checkpoint)
    contents = Contents(store, config, checkpoint.name)
    shards = _shards(store, contents, parsed)
    store, shards = _with_learned(store, shards, parsed)
    copies = [copy for shard in shards for copy in shard]
    require_room_in(folder, sum(_most_bytes(store, copy, wanted) for copy in copies))
    if parsed.scaled and wanted is None and store.tensors[copies[0].source].dtype != np.float32:
        logger.warning("A scaled matrix is stored in float32 where its own dtype would round it.")

    total = stored_bytes(store, (copy.source for copy in copies))
    identity = identify(checkpoint)
    names = shard_names(len(shards))
    job = [
        identity.fingerprint,
        weight_digests(checkpoint),
        config.as_json(),
        str(parsed),
        str(wanted),
    ]
    stored = wanted or store.tensors[copies[0].source].dtype
    # Gemma stores a norm's weight minus one, so bfloat16 would round a small scale coarsely.
    loaded_as = wanted or (np.dtype("float32") if config.norms_add_one and parsed.scaled else None)
    dtype_name = None if loaded_as is None else loaded_as.name
    if config.own_loop:
        passes = parsed.path.count(config.own_loop.stop - 1)
        deep = with_own_passes(checkpoint, contents.config, passes, dtype_name)
    else:
        deep = deepened(checkpoint, contents.config, parsed.path, dtype_name)
    with filling(folder, job, names) as destination, byte_progress("Exporting", total) as advance:
        for name, shard in zip(names, shards, strict=True):
            if name not in destination.done:
                tensors = {
                    copy.name: _folded(store.read_whole(copy.source), copy, wanted)
                    for copy in shard
                }
                with destination.adding() as scratch:
                    write_shard(scratch / name, joined(tensors, family, config))
            advance(stored_bytes(store, (copy.source for copy in shard)))
        with destination.adding() as scratch:
            write_index(scratch, (folder / name for name in names))
            copy_files(checkpoint, scratch, (name for name in DESCRIPTION if name != CONFIG))
            if recipe := mergekit.recipe(parsed, checkpoint, identity, config, stored.name):
                write_whole(scratch / mergekit.RECIPE, recipe.encode())
            write_json(scratch / CONFIG, deep)
    return parsed


def _most_bytes(store: Store, copy: _Copy, dtype: np.dtype | None) -> int:
    """The most bytes that a copy takes in the export, where a scaled one may need float32."""
    widest = dtype or (None if copy.scale == 1 else np.dtype("float32"))
    return stored_bytes(store, [copy.source], widest)


def _with_learned(
    store: Store, shards: list[list[_Copy]], schedule: Schedule
) -> tuple[Store, list[list[_Copy]]]:
    """The store with a float32 tensor for each copy that learned weights change, and the copies."""
    derived = {}

    def changed(copy: _Copy) -> _Copy:
        stored = store.tensors[copy.source]
        whole, factors = _learned(schedule, copy)
        shapes = [x.shape for x in whole] + [(len(up), down.shape[1]) for up, down in factors]
        if not shapes:
            return copy
        if set(shapes) != {stored.shape}:
            raise InputError(f"The schedule's weights do not fit {copy.source} of this model.")

        def merged() -> np.ndarray:
            base = whole[0] if whole else store.read_whole(copy.source).astype(np.float32)
            return np.asarray(base + sum(up @ down for up, down in factors))

        name = f"{copy.name}, trained"
        derived[name] = Derived(stored.update(dtype=np.float32), merged)
        return copy._replace(source=name)

    shards = [list(map(changed, shard)) for shard in shards]
    return DerivedStore(store, derived) if derived else store, shards


def _learned(schedule: Schedule, copy: _Copy) -> tuple[list[Any], list[tuple[Any, Any]]]:
    """Any tensor that was learned whole for a copy, and the factors B and A of each LoRA on it."""
    whole, factors = [], []
    module = copy.parameter.removesuffix("weight")
    for weights in schedule.weights:
        if row := copy.step and copy.step.row(weights.kind):
            arrays = weights.arrays
            if copy.parameter in arrays:
                whole.append(arrays[copy.parameter][row - 1])
            elif f"{module}A" in arrays:
                factors.append((arrays[f"{module}B"][row - 1], arrays[f"{module}A"][row - 1]))
    return whole, factors


def _shards(store: Store, contents: Contents, schedule: Schedule) -> list[list[_Copy]]:
    """The export's shards: the embedding, each step, and the head if the source has its own."""
    first = [_Copy(name, name) for name in contents.outer[0]]
    first += [_Copy(name, name) for name in store.tensors if name == _ROPE_TABLE]
    head = tensor_name("lm_head.weight", 0)
    last = [[_Copy(head, head)]] if head in store.tensors and head not in contents.outer[0] else []
    config = contents.config
    steps = []
    # A model that loops by design keeps its layers, and its config repeats them.
    copied = schedule.steps
    if config.own_loop:
        by_layer = {step.layer: step for step in copied}
        copied = tuple(by_layer[layer] for layer in range(config.num_layers))
    for position, step in enumerate(copied):
        scales = dict(zip(config.branch_ends, step.scales, strict=True))
        scales["out_proj"] = step.scales[0]  # of linear attention
        shard = []
        for name, parameter in contents.layers[step.layer].items():
            module = name.split(".")[-2]
            adds_one = config.norms_add_one and name.endswith("norm.weight")
            copy = _Copy(tensor_name(parameter, position), name, scales.get(module, 1), adds_one)
            shard.append(copy._replace(step=step, parameter=parameter.removeprefix("layers.")))
        steps.append(shard)
    return [first, *steps, *last]


def _folded(tensor: np.ndarray, copy: _Copy, dtype: np.dtype | None) -> np.ndarray:
    """The tensor with its scale folded in: in `dtype`, or else in float32 if its own rounds."""
    if copy.scale != 1:
        with np.errstate(all="ignore"):
            exact = tensor.astype(np.float32) * np.float32(copy.scale)
            exact += np.float32(copy.scale - 1) if copy.adds_one else 0
            narrow = exact.astype(tensor.dtype)
        if not np.isfinite(exact).all():
            raise InputError(f"The tensor {copy.source} times {copy.scale:g} is not finite.")
        tensor = narrow if np.array_equal(narrow, exact) else exact
    return np.ascontiguousarray(tensor, dtype)

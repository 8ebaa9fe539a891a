"""Safetensors -> a self-contained Orbax folder, one layer at a time."""

import hashlib
import logging
import os
from pathlib import Path

import numpy as np
from jax.typing import DTypeLike

from jaxloop.checkpoint import manifest
from jaxloop.checkpoint.destination import (
    check_tokenizer,
    copy_files,
    filling,
    refuse_used,
    require_room_in,
)
from jaxloop.checkpoint.hf_config import read_unquantised_config
from jaxloop.checkpoint.identity import WEIGHTS, identify, weight_digests
from jaxloop.checkpoint.loading import open_store
from jaxloop.checkpoint.orbax_store import OrbaxStore, named_parts, save_part
from jaxloop.checkpoint.source import DESCRIPTION, Source, replicated_layers
from jaxloop.checkpoint.store import Contents, Store, stored_bytes
from jaxloop.devices import hosts
from jaxloop.devices.backend import compute_dtype
from jaxloop.errors import InputError
from jaxloop.model.parameters import parameter_count
from jaxloop.utils.files import local_path
from jaxloop.utils.terminal import byte_progress

logger = logging.getLogger(__name__)


def to_orbax(
    source: str | os.PathLike[str],
    dest: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    revision: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
) -> None:
    """Convert a hub id or a Hugging Face folder into `dest`, and check what was written.

    Args:
        source: A hub id or a Hugging Face folder.
        dest: A folder that is new, empty, or left by an interrupted conversion.
        dtype: float32 or bfloat16; by default each tensor keeps its own.
        revision: A branch, tag or commit of a hub id.
        adapter: A LoRA adapter to merge in, as in `jaxloop.load`.

    Example:
        >>> to_orbax("HuggingFaceTB/SmolLM2-135M-Instruct", "converted")
        >>> jaxloop.load("converted").config == model.config
        True
    """
    if not hosts.is_first():  # Orbax would write nothing
        raise InputError("Of a job's processes only process 0 can convert. Run `jaxloop convert`.")
    folder = local_path(dest)
    stored_dtype = None if dtype is None else compute_dtype(dtype)
    if "[" in str(folder.resolve()):
        raise InputError(f"Orbax cannot write to {folder.resolve()}: it takes [ for a pattern.")
    refuse_used(folder)
    checkpoint = Source.find(source, revision, adapter)
    if manifest.is_converted(checkpoint.folder):
        raise InputError(f"{checkpoint.name} is already converted. Give it to --model, or copy it.")
    config = read_unquantised_config(checkpoint, "converted")
    if replicated_layers(checkpoint):
        raise InputError(
            "The adapter's layer_replication makes another model than its base's config describes. "
            "Write that with `jaxloop export --loop none` first, and convert the export."
        )
    check_tokenizer(checkpoint)
    # Before a download, and so with the least that a weight can take.
    require_room_in(folder, 2 * parameter_count(config))
    store = open_store(checkpoint, config)
    contents = Contents(store, config, checkpoint.name)
    require_room_in(folder, stored_bytes(store, contents.tensors, stored_dtype))

    total = stored_bytes(store, contents.tensors)
    identity = identify(checkpoint, stored_dtype)
    digest = weight_digests(checkpoint)[WEIGHTS]
    job = [identity.fingerprint, digest, config.as_json(), str(stored_dtype)]
    parts = named_parts(contents)
    paths = {part: f"{manifest.WEIGHTS}/{part}" for part in parts}
    with (
        filling(folder, job, paths.values()) as destination,
        byte_progress("Converting", total) as advance,
    ):
        logger.info("Converting %s (%d layers) into %s", checkpoint.name, config.num_layers, folder)
        for part, names in parts.items():
            if paths[part] not in destination.done:
                with destination.adding() as scratch:
                    digests = _write_part(store, list(names), scratch, part, stored_dtype)
                    _verify_part(digests, scratch, part)
            advance(stored_bytes(store, names))
        holders = {name: part for part, names in parts.items() for name in names}
        sizes = manifest.weight_sizes(folder, parts)
        merged = checkpoint.adapter.name if checkpoint.adapter else None
        with destination.adding() as scratch:
            files = copy_files(checkpoint, scratch, DESCRIPTION)
            described = manifest.Manifest(identity, files, sizes, holders, digest, merged)
            manifest.write(scratch, described)


def _write_part(
    store: Store, names: list[str], folder: Path, part: str, dtype: DTypeLike | None
) -> dict[str, str]:
    """Write a part, and return its tensors' digests, so that they are freed before the check."""
    tensors = {}
    for name in names:
        tensor = np.ascontiguousarray(store.read_whole(name))
        tensors[name] = tensor if dtype is None else tensor.astype(dtype, copy=False)
    save_part(folder, part, tensors)
    return {name: _digest(tensor) for name, tensor in tensors.items()}


def _verify_part(digests: dict[str, str], folder: Path, part: str) -> None:
    written = OrbaxStore(folder, dict.fromkeys(digests, part))
    for name, digest in digests.items():
        if _digest(written.read_whole(name)) != digest:
            raise OSError(f"The tensor {name} read back from {folder} differs from its source.")


def _digest(tensor: np.ndarray) -> str:
    return f"{tensor.dtype}{tensor.shape}{hashlib.sha256(tensor.view(np.uint8).data).hexdigest()}"

"""Safetensors -> a self-contained Orbax folder, one layer at a time."""

import hashlib
import logging
import os
import shutil
from pathlib import Path

import numpy as np
from jax.typing import DTypeLike

from jaxloop import hosts
from jaxloop.backend import compute_dtype
from jaxloop.checkpoint import manifest
from jaxloop.checkpoint.hf_config import read_config
from jaxloop.checkpoint.orbax_store import OrbaxStore, named_parts, save_part
from jaxloop.checkpoint.safetensors_store import SafetensorsStore
from jaxloop.checkpoint.source import DESCRIPTION, TOKENIZER, Source
from jaxloop.checkpoint.store import Contents, stored_bytes
from jaxloop.errors import InputError
from jaxloop.files import LOCK, claimed, local_path, require_room
from jaxloop.model.parameters import parameter_count
from jaxloop.terminal import byte_progress
from jaxloop.tokenizer import Chat, load_tokenizer

logger = logging.getLogger(__name__)


def to_orbax(
    source: str | os.PathLike[str],
    dest: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    revision: str | None = None,
) -> None:
    """Convert a hub id or a Hugging Face folder into `dest`, and check what was written.

    Tensors keep their dtypes unless `dtype` is given. `dest` must be new, empty, or left by an
    interrupted conversion.
    """
    if not hosts.is_first():  # Orbax would write nothing
        raise InputError("Of a job's processes only process 0 can convert. Run `jaxloop convert`.")
    folder = local_path(dest)
    stored_dtype = None if dtype is None else compute_dtype(dtype)
    if "[" in str(folder.resolve()):
        raise InputError(f"Orbax cannot write to {folder.resolve()}: it takes [ for a pattern.")
    _refuse_used(folder)
    found = Source.find(source, revision)
    if manifest.is_converted(found.folder):
        raise InputError(f"{found.name} is already converted. Give it to --model, or copy it.")
    config = read_config(found)
    if (found.folder / TOKENIZER).exists():
        Chat(load_tokenizer(found)).prompt("")  # to find a fault while the source still exists
    else:
        logger.warning("%s has no %s, so %s will have no tokenizer.", found.name, TOKENIZER, folder)
    # Before a download, and so with the least that a weight can take.
    _require_room(folder, 2 * parameter_count(config))
    store = SafetensorsStore(found)
    contents = Contents(store, config, found.name)

    _require_room(folder, stored_bytes(store, contents.tensors, stored_dtype))

    total = stored_bytes(store, contents.tensors)
    with claimed(folder), byte_progress("Converting", total) as advance:
        _refuse_used(folder)  # again, now that no other process can be writing
        logger.info("Converting %s (%d layers) into %s", found.name, config.num_layers, folder)
        files = _begin(folder, found)
        parts: dict[str, str] = {}
        for part, names in named_parts(contents).items():
            digests = _write_part(store, list(names), folder, part, stored_dtype)
            _verify_part(digests, folder, part)
            parts |= dict.fromkeys(names, part)
            advance(stored_bytes(store, names))
        identity, sizes = store.identity(stored_dtype), manifest.weight_sizes(folder)
        manifest.write(folder, manifest.Manifest(identity, files, sizes, parts))
        (folder / manifest.UNFINISHED).unlink()


def _refuse_used(folder: Path) -> None:
    if manifest.is_converted(folder):
        raise InputError(f"{folder} already holds a converted model. Choose another folder.")
    others = [path.name for path in folder.glob("*") if path.name != LOCK]
    if others and manifest.UNFINISHED not in others:
        raise InputError(f"{folder} is not empty (it holds {others[0]}). Choose another folder.")


def _require_room(folder: Path, size: int) -> None:
    """What an interrupted conversion left will be cleared, so it counts as room."""
    left = sum(manifest.weight_sizes(folder).values())
    require_room(folder, size - left, "Free some, or choose a folder on another disk.")


def _begin(folder: Path, source: Source) -> list[str]:
    """Mark the folder, clear what an interrupted conversion left, and copy the small files."""
    (folder / manifest.UNFINISHED).touch()
    if (folder / manifest.WEIGHTS).exists():
        shutil.rmtree(folder / manifest.WEIGHTS)
    for name in DESCRIPTION:
        (folder / name).unlink(missing_ok=True)
        if (source.folder / name).exists():
            shutil.copyfile(source.folder / name, folder / name)
    return [name for name in DESCRIPTION if (folder / name).exists()]


def _write_part(
    store: SafetensorsStore, names: list[str], folder: Path, part: str, dtype: DTypeLike | None
) -> dict[str, str]:
    """Returns each tensor's digest, so that the tensors can go before they are read back."""
    tensors = {}
    for name in names:
        tensor = store.read_whole(name)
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

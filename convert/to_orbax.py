"""Safetensors -> a self-contained Orbax folder, one layer at a time."""

import logging
import os
import shutil
from pathlib import Path

import numpy as np
from jax.typing import DTypeLike

from jaxloop.backend import compute_dtype
from jaxloop.checkpoint import manifest
from jaxloop.checkpoint.hf_config import read_config
from jaxloop.checkpoint.orbax_store import OrbaxStore, part_name, save_part
from jaxloop.checkpoint.safetensors_store import SafetensorsStore
from jaxloop.checkpoint.source import DESCRIPTION, TOKENIZER, Source
from jaxloop.checkpoint.store import Contents
from jaxloop.errors import InputError
from jaxloop.files import LOCK, claimed
from jaxloop.terminal import progress_bar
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
    folder = Path(dest)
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
    store = SafetensorsStore(found)
    contents = Contents(store, config, found.name)

    with claimed(folder), progress_bar("Converting", len(contents.parts)) as advance:
        _refuse_used(folder)  # again, now that no other process can be writing
        logger.info("Converting %s (%d layers) into %s", found.name, config.num_layers, folder)
        files = _begin(folder, found)
        parts: dict[str, str] = {}
        for layer in contents.parts:
            names = list(contents.part(layer))
            _copy_part(store, names, folder, part_name(layer), stored_dtype)
            parts |= dict.fromkeys(names, part_name(layer))
            advance(1)
        identity, sizes = store.identity(stored_dtype), manifest.weight_sizes(folder)
        manifest.write(folder, manifest.Manifest(identity, files, sizes, parts))
        (folder / manifest.UNFINISHED).unlink()


def _refuse_used(folder: Path) -> None:
    if manifest.is_converted(folder):
        raise InputError(f"{folder} already holds a converted model. Choose another folder.")
    others = [path.name for path in folder.glob("*") if path.name != LOCK]
    if others and manifest.UNFINISHED not in others:
        raise InputError(f"{folder} is not empty (it holds {others[0]}). Choose another folder.")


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


def _copy_part(
    store: SafetensorsStore, names: list[str], folder: Path, part: str, dtype: DTypeLike | None
) -> None:
    tensors = store.read_whole(names)
    if dtype is not None:
        tensors = {name: tensor.astype(dtype, copy=False) for name, tensor in tensors.items()}
    save_part(folder, part, tensors)
    written = OrbaxStore(folder, dict.fromkeys(names, part)).read_whole(names)
    for name, tensor in tensors.items():
        if not _same_bits(tensor, written[name]):
            raise OSError(f"The tensor {name} read back from {folder} differs from its source.")


def _same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    return a.dtype == b.dtype and np.array_equal(a.view(np.uint8), b.view(np.uint8))

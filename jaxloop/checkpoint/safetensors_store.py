"""The safetensors files of a Hugging Face checkpoint: read by slices, and written by shards."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath

import jax
import numpy as np
from jax.typing import DTypeLike
from safetensors import SafetensorError
from safetensors.numpy import save_file

from jaxloop.checkpoint.hf_config import family_of
from jaxloop.checkpoint.manifest import Identity
from jaxloop.checkpoint.source import INDEX, SINGLE_FILE, Source
from jaxloop.checkpoint.store import Shapes, plain_name
from jaxloop.checkpoint.tensor_file import Index, TensorFile
from jaxloop.errors import InputError, quote
from jaxloop.utils.files import read_json, write_failure, write_json, write_through


class SafetensorsStore:
    """The `Store` of a Hugging Face checkpoint.

    The constructor checks every file's header and size, and reads no weights.
    """

    def __init__(self, source: Source) -> None:
        self._source, self._family = source, family_of(source)
        self.tensors: Shapes = {}
        self.unused: list[str] = []  # the stored names of tensors outside the language model
        self._places: dict[str, tuple[TensorFile, str]] = {}  # a tensor's file, and its name there
        for file in map(TensorFile, shard_paths(source)):
            for stored in file.entries:
                self._add(file, stored)

    @property
    def is_renamed(self) -> bool:
        return any(name != stored for name, (_, stored) in self._places.items())

    def read(self, wanted: Shapes) -> Iterator[tuple[str, jax.Array]]:
        return ((name, self._read(name, target)) for name, target in wanted.items())

    def read_whole(self, name: str) -> np.ndarray:
        return self._slice(name, ())

    def identity(self, dtype: DTypeLike | None = None) -> Identity:
        """The identity, which hashes the first, middle and last rows of each tensor in `dtype`."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self.tensors.items()):
            rows = tensor.shape[0] if tensor.shape else 0
            indices = [(slice(row, row + 1),) for row in (0, rows // 2, rows - 1)] if rows else [()]
            for index in indices:
                digest.update(self._slice(name, index, dtype).astype("<f4").tobytes())
        return Identity(self._source.name, self._source.commit, digest.hexdigest()[:16])

    def _read(self, name: str, target: jax.ShapeDtypeStruct) -> jax.Array:
        shard_at = partial(self._slice, name, dtype=target.dtype)
        return jax.make_array_from_callback(target.shape, target.sharding, shard_at)

    def _slice(self, name: str, index: Index | None, dtype: DTypeLike | None = None) -> np.ndarray:
        file, stored = self._places[name]
        return file.read(stored, index or (), dtype)

    def _add(self, file: TensorFile, stored: str) -> None:
        if (name := plain_name(stored, self._family)) is None:
            self.unused.append(stored)
            return
        if name in self._places:
            other = self._places[name][0]
            raise InputError(f"The tensor {name} is in both {other.path} and {file.path}.")
        self.tensors[name] = jax.ShapeDtypeStruct(file.entries[stored].shape, file.dtype(stored))
        self._places[name] = file, stored


def shard_names(count: int) -> list[str]:
    return [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]


def write_shard(path: Path, tensors: dict[str, np.ndarray]) -> None:
    """Write `tensors` and empty the dict, which would otherwise be held while the next is read."""
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise write_failure(path, error) from error
    write_through(path, b"", "ab")  # only for its fsync
    tensors.clear()


def write_index(folder: Path, shards: Iterable[Path]) -> None:
    files: dict[str, Path] = {}
    size = 0
    for shard in shards:
        file = TensorFile(shard)
        files |= dict.fromkeys(file.entries, shard)
        size += sum(map(file.size, file.entries))
    weight_map = {tensor: shard.name for tensor, shard in files.items()}
    write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": weight_map})
    for shard in set(files.values()):  # safetensors lets only the owner read, whatever the umask
        shard.chmod((folder / INDEX).stat().st_mode)


def shard_paths(source: Source) -> list[Path]:
    """The single file or else those that the index names, as transformers chooses. Never a glob."""
    index = source.folder / INDEX
    if not index.exists():
        source.fetch([SINGLE_FILE])
    if (source.folder / SINGLE_FILE).is_file():
        return [source.folder / SINGLE_FILE]
    if not index.exists():
        raise source.lacks(f"{SINGLE_FILE} or {INDEX}")
    names = _indexed_files(index)
    source.fetch(names)
    for name in names:
        if not (source.folder / name).is_file():
            raise InputError(f"The shard {name}, which {index} names, is missing. Fetch it again.")
    return [source.folder / name for name in names]


def _indexed_files(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise InputError(f"{index} has no weight_map.")
    names = sorted({str(name) for name in weight_map.values()})
    for name in names:
        # By name, since the files of the hub's cache are links that lead out of their folder.
        if Path(name).anchor or ".." in PurePosixPath(name.replace("\\", "/")).parts:
            raise InputError(f"{index} names {quote(name)}, which is outside its folder.")
    return names

"""The safetensors files of a Hugging Face checkpoint: read by slices, and written by shards."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from jaxloop.checkpoint.manifest import Identity
from jaxloop.checkpoint.source import INDEX, SINGLE_FILE, Source
from jaxloop.checkpoint.store import Shapes
from jaxloop.checkpoint.tensor_names import plain_name
from jaxloop.errors import InputError, quote
from jaxloop.utils.files import read_json, refuse_lfs_pointer, write_json

SHARDS = "model-*-of-*.safetensors"
_DTYPES = {"BF16": jnp.bfloat16, "F16": jnp.float16, "F32": jnp.float32}


class SafetensorsStore:
    """Opening it checks every file's header and size, and reads no weights."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.tensors: Shapes = {}
        self.unused: list[str] = []  # the stored names of those outside the language model
        self._places: dict[str, tuple[Path, str]] = {}  # each one's file, and its name there
        for path in _shards(source):
            with open_tensors(path) as file:
                for stored in file.keys():  # noqa: SIM118 (not a dict)
                    self._add(stored, file.get_slice(stored), path)

    @property
    def is_renamed(self) -> bool:
        return any(name != stored for name, (_, stored) in self._places.items())

    def read(self, wanted: Shapes) -> Iterator[tuple[str, jax.Array]]:
        return ((name, self._read(name, target)) for name, target in wanted.items())

    def read_whole(self, name: str) -> np.ndarray:
        return self._slice(name, (slice(None),))

    def identity(self, dtype: DTypeLike | None = None) -> Identity:
        """The fingerprint tells retrained weights under an old name from the old ones.

        It hashes the first, middle and last rows of each tensor, rounded to `dtype`, so it is
        quick at any size.
        """
        digest = hashlib.sha256()
        for name in sorted(self.tensors):
            rows = len(self.tensors[name])
            for at in (0, rows // 2, rows - 1):
                row = self._slice(name, (slice(at, at + 1),))
                digest.update(row.astype(dtype or row.dtype).astype("<f4").tobytes())
        return Identity(self._source.name, self._source.commit, digest.hexdigest()[:16])

    def _read(self, name: str, target: jax.ShapeDtypeStruct) -> jax.Array:
        return jax.make_array_from_callback(
            target.shape,
            target.sharding,
            lambda index: self._slice(name, index).astype(target.dtype, copy=False),
        )

    def _slice(self, name: str, index: tuple[slice, ...] | None) -> np.ndarray:
        # Opened for each read: the pages of a file that stays mapped stay in the process's memory.
        path, stored = self._places[name]
        with open_tensors(path) as file:
            return np.asarray(file.get_slice(stored)[index])

    def _add(self, stored: str, header: Any, path: Path) -> None:
        if (name := plain_name(stored)) is None:
            self.unused.append(stored)
            return
        if name in self._places:
            raise InputError(f"The tensor {name} is in both {self._places[name][0]} and {path}.")
        if header.get_dtype() not in _DTYPES:
            raise InputError(
                f"The tensor {name} in {path} has dtype {header.get_dtype()}, so it looks "
                "quantised. Use a release in bfloat16, float16 or float32."
            )
        shape, dtype = tuple(header.get_shape()), _DTYPES[header.get_dtype()]
        self.tensors[name] = jax.ShapeDtypeStruct(shape, dtype)
        self._places[name] = path, stored


def write_shards(folder: Path, shards: Iterable[dict[str, np.ndarray]], count: int) -> None:
    """A file for each of `count` shards, which are taken one at a time, and then their index."""
    files: dict[str, str] = {}
    size = 0
    for number, tensors in enumerate(shards, 1):
        path = folder / f"model-{number:05}-of-{count:05}.safetensors"
        try:
            save_file(tensors, path, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(
                f"Cannot write to {path}: {error}. Mend that, and run it again."
            ) from error
        files |= dict.fromkeys(tensors, path.name)
        size += sum(tensor.nbytes for tensor in tensors.values())
        tensors.clear()  # or it would be held while the next is read
    write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": files})
    for name in set(files.values()):  # safetensors lets only the owner read, whatever the umask
        (folder / name).chmod((folder / INDEX).stat().st_mode)


def _shards(source: Source) -> list[Path]:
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


def open_tensors(path: Path) -> Any:
    try:
        refuse_lfs_pointer(path)
        return safe_open(path, framework="numpy")
    except SafetensorError as error:
        raise InputError(f"{path} is truncated or damaged ({error}). Fetch it again.") from error

"""One safetensors file, whose header is parsed once, read into arrays that a CPU can take over."""

import json
import math
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from safetensors import SafetensorError, safe_open

from jaxloop.errors import InputError
from jaxloop.utils.files import refuse_lfs_pointer

Index = tuple[slice, ...]

_DTYPES = {"BF16": jnp.bfloat16, "F16": jnp.float16, "F32": jnp.float32, "F64": np.float64}
_DTYPES |= {"I32": np.int32, "F8_E4M3": jnp.float8_e4m3fn}  # of quantised checkpoints
_ALIGNMENT = 64  # bytes. A CPU device copies any array that does not start at such an address
_WORTH_A_THREAD = 4 << 20  # bytes
_MOST_THREADS = 8


class _Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    start: int  # in the file


class TensorFile:
    """The library checks the file, and NumPy reads it.

    The library cannot give FP8 to NumPy, and keeps what it has read in the process's memory until
    the file is closed. To open it for each tensor would parse the whole header each time.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        refuse_lfs_pointer(path)
        with path.open("rb") as file:
            self._version = _version(file.fileno())
            try:
                with safe_open(path, framework="numpy"):
                    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            except SafetensorError as error:
                raise InputError(
                    f"{path} is truncated or damaged ({error}). Fetch it again."
                ) from error
            data = file.tell()
        header.pop("__metadata__", None)
        self.entries = {
            name: _Tensor(entry["dtype"], tuple(entry["shape"]), data + entry["data_offsets"][0])
            for name, entry in sorted(header.items())
        }

    def dtype(self, name: str) -> np.dtype:
        if (stored := self.entries[name].dtype) not in _DTYPES:
            raise InputError(
                f"The tensor {name} in {self.path} has dtype {stored}, so it looks "
                "quantised in a way that is not supported. Use the unquantised release."
            )
        dtype: np.dtype = np.dtype(_DTYPES[stored])
        return dtype

    def size(self, name: str) -> int:
        """A tensor's bytes."""
        return math.prod(self.entries[name].shape) * self.dtype(name).itemsize

    def read(self, name: str, index: Index = (), dtype: DTypeLike | None = None) -> np.ndarray:
        """A copy of a tensor's slice, in `dtype` or as it is stored. No other page is read."""
        stored = self._mapped(name)[index]
        copy = aligned_empty(stored.shape, dtype or stored.dtype)
        fill(copy, stored)
        return copy

    def _mapped(self, name: str) -> np.ndarray:
        """The tensor in the file's own pages, which leave the process when the array is dropped."""
        _, shape, start = self.entries[name]
        if not (size := self.size(name)):
            return np.empty(shape, self.dtype(name))
        before = start % mmap.ALLOCATIONGRANULARITY
        with self.path.open("rb", buffering=0) as file:
            if _version(file.fileno()) != self._version:
                raise InputError(f"{self.path} changed while it was being read. Try again.")
            pages = mmap.mmap(
                file.fileno(), before + size, access=mmap.ACCESS_READ, offset=start - before
            )
        return np.frombuffer(pages, self.dtype(name), offset=before).reshape(shape)


def _version(descriptor: int) -> tuple[int, int]:
    stat = os.fstat(descriptor)
    return stat.st_size, stat.st_mtime_ns


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An empty array whose memory a CPU device can take over."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def fill(dest: np.ndarray, source: np.ndarray) -> None:
    """`dest[...] = source`, on several threads, as each waits for the disk and for fresh pages."""
    threads = min(dest.nbytes // _WORTH_A_THREAD, os.cpu_count() or 1, _MOST_THREADS)
    if threads < 2:
        _assign(dest, source)
        return
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(_assign, np.array_split(dest, threads), np.array_split(source, threads)))


def _assign(dest: np.ndarray, source: np.ndarray) -> None:
    dest[...] = source

"""The native kernels for a CPU, which are compiled on first use if there is a compiler.

Without them, XLA gives the same tokens more slowly.
"""

import ctypes
import hashlib
import logging
import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxloop.utils.files import cache_folder

logger = logging.getLogger(__name__)

_KERNELS = "paged_attention", "tree_attention", "matmul"  # each has a C file of its name
_NO_WINDOW = 2**30


def paged_attention(
    queries: jax.Array,
    keys: Any,
    values: Any,
    tables: jax.Array,
    position_ids: jax.Array,
    window: jax.Array | None,
    softcap: jax.Array | None,
) -> jax.Array:
    """Decoding's attention, float32 [kv_heads, rows, group, head_dim] as the queries are.

    The C file gives the shapes of the other arguments.
    """
    arguments = queries.astype(jnp.float32), keys, values, tables, position_ids
    return _attention("paged_attention", arguments, window, softcap)


def tree_attention(
    queries: jax.Array,
    kv: Sequence[jax.Array],
    cached_kv: Sequence[jax.Array],
    mask: Sequence[jax.Array],
    window: jax.Array | None,
    softcap: jax.Array | None,
) -> jax.Array:
    """A prefill's attention, in the queries' shape and dtype. The C file gives the shapes."""
    floats = [array.astype(jnp.float32) for array in (queries, *kv, *cached_kv)]
    integers = [array.astype(jnp.int32) for array in mask]
    return _attention("tree_attention", floats + integers, window, softcap).astype(queries.dtype)


def _attention(
    kernel: str, arguments: Sequence[Any], window: jax.Array | None, softcap: jax.Array | None
) -> jax.Array:
    result = jax.ShapeDtypeStruct(arguments[0].shape, jnp.float32)
    window = jnp.int32(_NO_WINDOW if window is None else window)
    cap = jnp.float32(0) if softcap is None else softcap
    return jax.ffi.ffi_call(f"jaxloop_{kernel}", result)(*arguments, window, cap)


def matmul(x: jax.Array, weight: jax.Array, *grouped: jax.Array) -> jax.Array:
    """Float32 [..., out] from `x` [..., in]. The C file says what the other arguments may be."""
    rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    result = jax.ShapeDtypeStruct((len(rows), len(weight)), jnp.float32)
    call = jax.ffi.ffi_call("jaxloop_matmul", result, vmap_method="sequential")
    return call(rows, weight, *grouped).reshape(*x.shape[:-1], -1)


def has_bfloat16_instructions() -> bool:
    return ctypes.c_bool.in_dll(_library(), "jaxloop_has_bfloat16_instructions").value


@cache
def is_available() -> bool:
    try:
        library = _library()
    except (OSError, subprocess.CalledProcessError) as error:
        logger.info("Decoding is slower, as its C kernels could not be built: %s", error)
        return False
    for name in (f"jaxloop_{kernel}" for kernel in _KERNELS):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="cpu")
    return True


@cache
def _library() -> ctypes.CDLL:
    """The library for this compiler, processor and version of XLA. It is built if not cached."""
    compiler = [*shlex.split(os.environ.get("CC") or "cc"), "-march=native", "-O3"]
    compiler += ["-ffp-contract=fast", "-fno-strict-aliasing", "-I", jax.ffi.include_dir()]
    compiler += [str(Path(__file__).with_name(f"{kernel}.c")) for kernel in _KERNELS]
    # The source, with the macros that name the compiler, the instructions and XLA's interface.
    source = subprocess.run([*compiler, "-E", "-dD", "-P"], capture_output=True, check=True)
    path = cache_folder() / "kernels" / f"{hashlib.sha256(source.stdout).hexdigest()[:16]}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            built = Path(scratch, path.name)
            command = [*compiler, "-shared", "-fPIC", "-o", str(built), "-lm"]
            subprocess.run(command, capture_output=True, check=True)
            built.replace(path)
    return ctypes.CDLL(str(path))

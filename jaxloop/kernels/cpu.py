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

_FILES = "paged_attention", "tree_attention", "matmul"  # each has a kernel of its name
_KERNELS = *_FILES, "tree_attention_gradient"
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
    call = jax.ffi.ffi_call("jaxloop_paged_attention", _floats(queries.shape))
    options = _window_and_cap(window, softcap)
    return call(queries.astype(jnp.float32), keys, values, tables, position_ids, *options)


def tree_attention(
    queries: jax.Array,
    kv: Sequence[jax.Array],
    cached_kv: Sequence[jax.Array] | None,
    mask: Sequence[jax.Array],
    window: jax.Array | None,
    softcap: jax.Array | None,
) -> jax.Array:
    """A chunk's attention, in the queries' shape and dtype. The C file gives the shapes.

    It has a gradient if no keys are cached.
    """
    qkv = [array.astype(jnp.float32) for array in (queries, *kv)]
    cached = cached_kv or [jnp.zeros_like(array[:, :, :0]) for array in kv]
    rest = [array.astype(jnp.float32) for array in cached]
    rest += [array.astype(jnp.int32) for array in mask]
    output: jax.Array = _tree_attention(qkv, [*rest, *_window_and_cap(window, softcap)])
    return output.astype(queries.dtype)


@jax.custom_vjp
def _tree_attention(qkv: list[jax.Array], rest: list[jax.Array]) -> Any:
    return _attention_forward(qkv, rest)[0]


def _attention_forward(qkv: list[jax.Array], rest: list[jax.Array]) -> Any:
    shape = qkv[0].shape
    call = jax.ffi.ffi_call("jaxloop_tree_attention", (_floats(shape), _floats(shape[:-1])))
    output, log_weights = call(*qkv, *rest)
    return output, (*qkv, *rest, output, log_weights)


def _attention_backward(kept: Any, of_output: jax.Array) -> Any:
    queries, keys, _, cached_keys, *_ = kept
    assert cached_keys.size == 0
    call = jax.ffi.ffi_call("jaxloop_tree_attention_gradient", [_floats(queries.shape)] * 3)
    of_queries, *by_head = call(*kept, of_output)
    of_kv = (x.reshape(*keys.shape[:2], -1, *keys.shape[2:]).sum(axis=2) for x in by_head)
    return [of_queries, *of_kv], None


_tree_attention.defvjp(_attention_forward, _attention_backward)


def _window_and_cap(window: jax.Array | None, softcap: jax.Array | None) -> list[jax.Array]:
    cap = jnp.float32(0 if softcap is None else softcap)
    return [jnp.int32(_NO_WINDOW if window is None else window), cap]


def _floats(shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def matmul(x: jax.Array, weight: jax.Array, *grouped: jax.Array) -> jax.Array:
    """Float32 [..., out] from `x` [..., in]. The C file says what the other arguments may be."""
    rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    result = _floats((len(rows), len(weight)))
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
    compiler += [str(Path(__file__).with_name(f"{name}.c")) for name in _FILES]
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

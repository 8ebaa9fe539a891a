"""What the processes of one job say to each other. With one process, none of it does anything.

Every process runs the same program, so each must make these calls in the same order.
"""

import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from jaxloop.devices.sharding import AnyMesh
from jaxloop.errors import InputError, quote

T = TypeVar("T")


class SharedError(Exception):
    """One process failed and told the others, so all of them raise this."""


class _SharedMistake(SharedError, InputError):
    pass


class _SharedFault(SharedError, OSError):
    pass


def is_first() -> bool:
    return jax.process_index() == 0


def gather(value: T) -> list[T]:
    """Each process's JSON value, in the order of the processes."""
    if jax.process_count() == 1:
        return [value]
    return [message["value"] for message in _exchange({"value": value})]


@contextmanager
def together() -> Iterator[None]:
    """If this block meets bad input or a failing file in one process, it raises in all.

    The block may use this module's exchanges, but must run no program across processes.
    """
    try:
        yield
    except (InputError, OSError) as error:
        if jax.process_count() > 1 and not isinstance(error, SharedError):
            mistake = isinstance(error, InputError | PermissionError)
            # This meets whichever exchange the other processes are waiting in.
            _exchange({"error": str(error), "mistake": mistake})
        raise
    gather(None)


def from_first(work: Callable[[], T]) -> T:
    """The JSON value of `work`, which only process 0 does."""
    with together():
        return gather(work() if is_first() else None)[0]  # type: ignore[return-value]


def arrays_from_first(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The arrays that process 0 gives. What the others give is ignored."""
    if jax.process_count() == 1:
        return dict(arrays)
    kinds = from_first(lambda: {name: (x.shape, x.dtype.name) for name, x in arrays.items()})
    given = arrays if is_first() else {name: np.zeros(*kind) for name, kind in kinds.items()}
    return dict(multihost_utils.broadcast_one_to_all(dict(given)))


def require_same(values: dict[str, Any]) -> None:
    first, *others = gather(values)
    for index, theirs in enumerate(others, 1):
        for name in first | theirs:
            if theirs.get(name) != first.get(name):
                raise _SharedMistake(
                    f"Process {index} has {name} {quote(theirs.get(name))}, and process 0 has "
                    f"{quote(first.get(name))}. Every host needs the same checkpoint, "
                    "arguments and libraries."
                )


def spans_hosts(mesh: AnyMesh | None) -> bool:
    return isinstance(mesh, Mesh) and mesh.is_multi_process


def require_same_call(mesh: AnyMesh | None, **arguments: Any) -> None:
    """Refuse arguments that differ between processes, which JAX would silently mix row by row."""
    if spans_hosts(mesh):
        texts = {
            name: json.dumps(value, default=np.ndarray.tolist) for name, value in arguments.items()
        }
        require_same({f"{name} of checksum": zlib.crc32(texts[name].encode()) for name in texts})


def to_host(arrays: Any) -> Any:
    """A tree of arrays in NumPy, with the shards that other processes hold."""
    on_devices = [array for array in jax.tree.leaves(arrays) if isinstance(array, jax.Array)]
    if all(array.is_fully_addressable or array.is_fully_replicated for array in on_devices):
        return jax.device_get(arrays)
    return multihost_utils.process_allgather(arrays, tiled=True)


def _exchange(message: dict[str, Any]) -> list[dict[str, Any]]:
    """Send a message to all processes and return all of theirs. If one is an error, raise it."""
    text = json.dumps(message).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    padded = text.ljust(max(1024, 1 << longest.bit_length()))  # few sizes, so few programs
    rows = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    messages = [json.loads(row.tobytes()) for row in rows]
    for index, received in enumerate(messages):
        if "error" in received:
            kind = _SharedMistake if received["mistake"] else _SharedFault
            raise kind(f"In process {index} of {len(messages)}: {received['error']}")
    return messages

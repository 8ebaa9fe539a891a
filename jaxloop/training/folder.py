"""What a training keeps on disk: its latest checkpoint, and TensorBoard's events.

Process 0 alone touches the files, so the hosts need share none.
"""

import json
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from jaxloop.devices import hosts
from jaxloop.errors import InputError
from jaxloop.utils.files import write_failure, write_whole

Metrics = dict[str, float]

CHECKPOINT = "checkpoint.safetensors"


@dataclass
class Progress:
    """All of a training's state but its arrays."""

    free_bytes: int  # the memory that its batches were planned for
    history: list[Metrics] = field(default_factory=list)  # of each update so far
    best_update: int = 0  # by the validation loss, if there is one


def write_checkpoint(folder: Path, progress: Progress, arrays: Any) -> None:
    """Replace the checkpoint, which is one file, so that a kill leaves the old or the new."""
    leaves = jax.tree.leaves(hosts.to_host(arrays))
    tensors = {str(index): np.asarray(leaf, order="C") for index, leaf in enumerate(leaves)}
    text = json.dumps(asdict(progress)).encode()  # which may be too long for the metadata
    tensors["progress"] = np.frombuffer(text, np.uint8)

    def write() -> None:
        _make(folder)
        write_whole(folder / CHECKPOINT, save(tensors))

    hosts.from_first(write)


def read_checkpoint(folder: Path, like: Any) -> tuple[Progress, Any] | None:
    """Any checkpoint's progress, and its arrays in the structure of `like`."""
    path = folder / CHECKPOINT
    if not hosts.from_first(path.exists):
        return None
    tensors = {}
    with hosts.together():
        if hosts.is_first():
            try:
                with safe_open(path, "numpy") as file:
                    tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            except SafetensorError as error:
                raise InputError(f"{path} is damaged. Delete it, to start again.") from error
    tensors = hosts.arrays_from_first(tensors)
    progress = Progress(**json.loads(tensors.pop("progress").tobytes()))
    stored = [tensors[str(index)] for index in range(len(tensors))]
    wanted, structure = jax.tree.flatten(like)
    if [(x.shape, x.dtype) for x in stored] != [(x.shape, x.dtype) for x in wanted]:
        raise InputError(f"{path} is of other weights or another optimizer. Choose another folder.")
    return progress, jax.tree.unflatten(structure, stored)


class Events:
    """TensorBoard's event file. It starts again from a `history`, so no update is in it twice."""

    def __init__(self, folder: Path, history: Iterable[Metrics]) -> None:
        self._path = folder / "events.out.tfevents.jaxloop"
        self._file: Any = None
        self._updates = 0
        hosts.from_first(lambda: self._write(history))

    def add(self, metrics: Metrics) -> None:
        hosts.from_first(lambda: self._write([metrics]))

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _write(self, history: Iterable[Metrics]) -> None:
        # Not its SummaryWriter, whose thread would print a failure's traceback and carry on.
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import RecordWriter

        try:
            if self._file is None:
                _make(self._path.parent)
                self._file = RecordWriter(str(self._path.absolute()))
            for metrics in history:
                self._updates += 1
                event = Event(wall_time=time.time(), step=self._updates)
                for name, value in metrics.items():
                    event.summary.value.add(tag=name, simple_value=value)
                self._file.write(event.SerializeToString())
            self._file.flush()
        except OSError as error:
            self._file = None  # or closing it would fail again
            raise write_failure(self._path, error) from error


def _make(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise write_failure(folder, error) from error

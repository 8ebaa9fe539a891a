"""Compiles the first programs of each cell while the weights load."""

import logging
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import jax

from eval.execution.batch import Batch
from eval.experiment import Experiment
from eval.methods import Cell
from eval.tasks import Item
from jaxloop.engine.precompiler import Precompiler, without_weights
from jaxloop.placement import Placement

logger = logging.getLogger(__name__)

_SLOW_TO_LOAD = 1e9  # bytes. Fewer are read before a program is compiled


class _Enough(Exception):
    """Ends a cell's precompiling."""


class _UntilLoaded(Precompiler):
    """A precompiler that stops after a cell's first decoding step or result, or once `loaded`."""

    def __init__(self, loaded: threading.Event) -> None:
        super().__init__()
        self._loaded = loaded
        self.on_step = self._after_step

    def compile(self, function: Any, *arguments: Any, **static: Any) -> None:
        if self._loaded.is_set():
            raise _Enough

    @staticmethod
    def _after_step(prompts_read: int, new_tokens: int, ended: int) -> None:
        if ended or new_tokens > prompts_read:
            raise _Enough


@contextmanager
def compiling_meanwhile(
    experiment: Experiment,
    placement: Placement,
    first_batches: Iterable[tuple[Cell, list[Item]]],
    batch_size: int | None,
    draft: int | None,
) -> Iterator[None]:
    """Precompile these batches in a thread, for as long as the block takes to load the weights.

    It changes no result, and a program that it misses is compiled when it is needed. Several hosts
    do without it, since they must all make the same calls.
    """
    if placement.weight_bytes() < _SLOW_TO_LOAD or jax.process_count() > 1:
        yield
        return
    model, loaded = without_weights(placement), threading.Event()

    def precompile() -> None:
        for cell, items in first_batches:
            if loaded.is_set():
                return
            batch = Batch(experiment, model, cell, batch_size, _UntilLoaded(loaded), draft)
            try:
                list(batch.records(items))
            except _Enough:
                continue
            except Exception:  # the run itself will meet this, and report it
                logger.debug("Precompiling failed.", exc_info=True)
                return

    thread = threading.Thread(target=precompile, name="precompiling")
    thread.start()
    try:
        yield
    finally:
        loaded.set()
        thread.join()

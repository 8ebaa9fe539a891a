"""Each side runs in a fresh process: it starts cold, has the device alone, and can be stopped."""

import logging
import multiprocessing
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from time import monotonic
from typing import Any

import psutil

from jaxloop import InputError

logger = logging.getLogger("jaxloop.benchmarks")


@dataclass
class Processes:
    deadline: float | None  # on the monotonic clock
    failed: list[str] = field(default_factory=list)
    out_of_time: list[str] = field(default_factory=list)

    def run(self, label: str, generator: str, *arguments: Any) -> list[Any]:
        """What `benchmarks.<generator>` yields, until it ends, fails or passes the deadline."""
        if self._seconds_left() == 0:
            self.out_of_time.append(label)
            return []
        logger.info("Running %s", label)
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe(duplex=False)
        process = context.Process(target=_serve, args=(theirs, generator, arguments))
        process.start()
        theirs.close()
        try:
            return list(self._received(ours, label))
        finally:
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
            process.kill()
            process.join()

    def _received(self, connection: Connection, label: str) -> Iterator[Any]:
        while connection.poll(self._seconds_left()):
            try:
                message = connection.recv()
            except EOFError:
                self.failed.append(label)
                return
            if isinstance(message, InputError):
                raise message
            if message is StopIteration:
                return
            yield message
        self.out_of_time.append(label)

    def _seconds_left(self) -> float | None:
        return None if self.deadline is None else max(0, self.deadline - monotonic())


def _serve(connection: Connection, generator: str, arguments: tuple[Any, ...]) -> None:
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    try:
        for message in resolve_name(f"benchmarks.{generator}")(*arguments):
            connection.send(message)
    except InputError as error:
        connection.send(error)
    connection.send(StopIteration)

"""The one thread that runs the engine. Other threads hand it jobs, and take them back."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from threading import Lock, Thread

import numpy as np

from jaxloop.engine.engine import Engine
from jaxloop.engine.online import online_limits, precompile
from jaxloop.engine.requests import Output, ReplyRequest
from jaxloop.model.decoder import Model
from jaxloop.schedule import Schedule
from jaxloop.server.bodies import Refusal

logger = logging.getLogger(__name__)

MAX_JOBS = 2048  # waiting or running
MAX_PROMPT_TOKENS = 2**23  # of the requests that are open
_SHORT_PROMPT = 4096  # the tokens of a single choice that those limits never turn away


@dataclass(eq=False)
class Job:
    """One choice of a client's request."""

    request: ReplyRequest
    deliver: Callable[[Output | Refusal], None]  # called on the worker's thread
    id: int | None = None  # in the engine


class Worker:
    """It has one engine, in which all the schedules share the KV cache."""

    def __init__(
        self,
        model: Model,
        schedules: Sequence[Schedule],
        rows: int | None,
        context: int | None,
        draft: int | None = None,
    ) -> None:
        self.config, self.schedules = model.config, schedules
        limits, self.context = online_limits(model, schedules, rows, context, draft)
        self._new_engine = partial(Engine, model, schedules, limits)
        self._precompile = partial(precompile, model, schedules, limits)
        self.engine = self._new_engine()
        self._running: dict[int, Job] = {}
        self._orders: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._jobs = self._tokens = 0  # that count towards the limits
        self._lock = Lock()

    def start(self) -> None:
        """After compiling, and a short reply under each schedule, so that any failure is here."""
        self._precompile()
        for schedule in range(len(self.schedules)):
            self.engine.add(ReplyRequest(np.zeros(1, np.int32), token_limit=2, schedule=schedule))
        list(self.engine.run())
        Thread(target=self._serve, name="engine", daemon=True).start()

    @property
    def is_idle(self) -> bool:
        return not self._jobs

    def submit(self, jobs: Sequence[Job]) -> None:
        tokens = sum(len(job.request.prompt) for job in jobs)
        with self._lock:
            is_full = self._jobs + len(jobs) > MAX_JOBS or self._tokens + tokens > MAX_PROMPT_TOKENS
            if is_full and (len(jobs) > 1 or tokens > _SHORT_PROMPT):
                limits = f"{MAX_JOBS:,} choices and {MAX_PROMPT_TOKENS:,} tokens of their prompts"
                message = f"The queue holds at most {limits}. Ask for fewer, or try again later."
                raise Refusal(429, message, code="rate_limit_exceeded")
            self._jobs += len(jobs)
            self._tokens += tokens
        self._orders.put(partial(self._add, jobs))

    def cancel(self, job: Job) -> None:
        """Nothing happens if it has ended."""
        self._orders.put(partial(self._abort, job))

    def release(self, jobs: Sequence[Job]) -> None:
        """Cancel a request's jobs, whose prompts count until now, since it has kept them."""
        for job in jobs:
            self.cancel(job)
        with self._lock:
            self._tokens -= sum(len(job.request.prompt) for job in jobs)

    def pause(self, client: int) -> None:
        self._orders.put(lambda: self.engine.pause(client))

    def resume(self, client: int) -> None:
        self._orders.put(lambda: self.engine.resume(client))

    def _serve(self) -> None:
        try:
            while True:
                self._follow_orders()
                self._step()
        except Exception:
            logger.exception("The server stops, because no request could be answered.")
            os._exit(1)

    def _follow_orders(self) -> None:
        """Carry out all that have come, and wait for more while there is nothing to run."""
        while not self._orders.empty() or not self.engine.has_work:
            order = self._orders.get()
            order()

    def _add(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            job.id = self.engine.add(job.request)
            self._running[job.id] = job

    def _abort(self, job: Job) -> None:
        if job.id is not None and self._running.get(job.id) is job:
            self.engine.abort(job.id)
            self._end(job)

    def _step(self) -> None:
        try:
            outputs = self.engine.step()
        except Exception:  # such as a device out of memory, after which its cache is gone
            logger.exception("The engine failed, and starts again.")
            self.engine = self._new_engine()
            for job in list(self._running.values()):
                self._end(job)
                job.deliver(Refusal(500, "The engine failed. The server's log has the cause."))
            return
        for output in outputs:
            job = self._running[output.id]
            if output.result is not None:
                self._end(job)
            job.deliver(output)

    def _end(self, job: Job) -> None:
        assert job.id is not None
        del self._running[job.id]
        with self._lock:
            self._jobs -= 1

"""The host's side of a batch: which program runs next, on which rows, with how large a cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from jaxloop.generation.batching import pad_left
from jaxloop.generation.decoding import Job, State, decode, prefill, regroup
from jaxloop.generation.stopwatch import Stopwatch
from jaxloop.model.decoder import Model
from jaxloop.model.kv_cache import Cache
from jaxloop.model.recurrence import Steps, Unrolled
from jaxloop.runtime import backend
from jaxloop.runtime.buckets import (
    bucket_rows,
    cache_capacity,
    prefill_rows,
    round_up,
    rows_a_device,
)
from jaxloop.runtime.hosts import to_host
from jaxloop.runtime.sharding import data_size

_WORTH_A_PROGRAM = 768  # the tokens that a smaller batch must be able to save, on each device
_NOBODY = -1
_BETWEEN_LOOKS = 16  # tokens, if the host must look for the end of a reply


@dataclass(frozen=True)
class Engine:
    """Throughout, `owners` [data, rows] says whose reply each row of each device is writing."""

    model: Model
    job: Job
    batch_size: int
    stopwatch: Stopwatch
    until: Callable[[list[int]], bool] | None = None

    def read_prefix(self, ids: np.ndarray) -> Cache:
        """The cache of the tokens that all prompts begin with."""
        return self._prefill(None, *pad_left([ids], 1), np.zeros((1, 2), np.uint32)).cache

    def answer(
        self, prefix: Cache | None, prompts: Sequence[np.ndarray], seeds: np.ndarray
    ) -> list[list[int]]:
        """Each prompt's new tokens. Those after a stop token mean nothing."""
        job, mesh = decoding_job(self.model, self.job), self.model.mesh
        budget = int(self.job.budget)
        unrolled = isinstance(job.steps, Unrolled)
        rows = rows_a_device(len(prompts), self.batch_size, data_size(mesh))
        states, owners = self._read_prompts(prefix, prompts, seeds, rows)
        width, shape = states[0].cache.capacity, None
        replies: dict[int, list[int]] = {}

        while True:
            tokens, stopped = _progress(states, len(owners))
            replies.update(zip(owners.ravel().tolist(), tokens.tolist(), strict=True))
            owners = np.where(stopped, _NOBODY, owners)
            if self.until is not None:
                ended = [at for at in owners[owners != _NOBODY] if self.until(replies[at])]
                owners = np.where(np.isin(owners, ended), _NOBODY, owners)
                job = job._replace(budget=np.int32(min(budget, tokens.shape[1] + _BETWEEN_LOOKS)))
            chosen, live = tokens.shape[1], (owners != _NOBODY).sum(axis=1).max()
            if chosen == budget or live == 0:
                return [replies[index] for index in range(len(prompts))]

            while live <= _smaller(rows, budget - chosen):
                rows = _smaller(rows, budget - chosen)
            capacity = cache_capacity(width, budget, chosen)
            if shape != (rows, capacity):
                kept, owners = _live_first(owners, rows)
                settings = {"capacity": capacity, "unstack": unrolled, "mesh": mesh}
                states = [self.stopwatch.run(regroup, states, kept, **settings)]
                shape = rows, capacity
            # Unrolled code compiles slowly, so it drops rows only when its cache grows anyway.
            fewest = np.int32(0 if unrolled else _smaller(rows, budget - chosen))
            states = [self.stopwatch.run(decode, self.model, job, states.pop(), fewest)]

    def _read_prompts(
        self, prefix: Cache | None, prompts: Sequence[np.ndarray], seeds: np.ndarray, rows: int
    ) -> tuple[list[State], np.ndarray]:
        """Prefill in equal groups, so that working memory does not grow with the batch."""
        data = data_size(self.model.mesh)
        ids, mask = pad_left(prompts, len(prompts))
        group = prefill_rows(rows, ids.shape[1])
        owners = np.arange(round_up(len(prompts), data * group)).reshape(-1, data).T
        owners[owners >= len(prompts)] = _NOBODY  # such a row repeats the last prompt
        groups = (part.ravel() for part in np.split(owners, owners.shape[1] // group, axis=1))
        return [self._prefill(prefix, ids[at], mask[at], seeds[at]) for at in groups], owners

    def _prefill(self, prefix: Cache | None, *arrays: np.ndarray) -> State:
        kernel = backend.attention_kernel(self.model.dtype, self.model.config.head_dim)
        state: State = self.stopwatch.run(
            prefill, self.model, self.job, prefix, *arrays, kernel=kernel
        )
        return state


def decoding_job(model: Model, job: Job) -> Job:
    """With its steps unrolled, where that pays."""
    assert isinstance(job.steps, Steps)
    sizes = job.steps.size, model.config.num_layers, int(job.budget)
    if model.layout == "separate" and backend.unrolls(*sizes, quantized=bool(model.quantize)):
        return job._replace(steps=Unrolled.of(job.steps))
    return job


def _progress(states: Sequence[State], data: int) -> tuple[np.ndarray, np.ndarray]:
    """The tokens [data * rows, chosen] and who has stopped [data, rows], in the owners' order."""
    chosen, parts = to_host((states[0].chosen, [(s.tokens, s.stopped) for s in states]))
    tokens = np.hstack([tokens[:, :chosen].reshape(data, -1, chosen) for tokens, _ in parts])
    return tokens.reshape(-1, chosen), np.hstack([each.reshape(data, -1) for _, each in parts])


def _smaller(rows: int, tokens_left: int) -> int:
    """The next smaller batch, or 0 if it would not repay its compilation."""
    half = bucket_rows(rows // 2)
    return half if (rows - half) * tokens_left >= _WORTH_A_PROGRAM else 0


def _live_first(owners: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Which `rows` of each device to keep, with -1 for padding, and the owners of those."""
    owners = np.pad(owners, [(0, 0), (0, rows)], constant_values=_NOBODY)
    kept = np.argsort(owners == _NOBODY, axis=1, kind="stable")[:, :rows]
    owners = np.take_along_axis(owners, kept, axis=1)
    return np.where(owners == _NOBODY, -1, kept).astype(np.int32), owners

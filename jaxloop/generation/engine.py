"""The host's side of a batch: which program runs next, on which rows, with how large a cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxloop.generation.batching import pad_left
from jaxloop.generation.decoding import DecodeParams, State, decode, prefill, regroup
from jaxloop.generation.stopwatch import Stopwatch
from jaxloop.model.decoder import Model
from jaxloop.model.kv_cache import KVCache
from jaxloop.model.step_table import StepTable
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
from jaxloop.schedule import Schedule

_MIN_TOKENS_TO_RECOMPILE = 768  # that a device must save, to repay compiling for a smaller batch
_NO_REQUEST = -1  # the request id of a row of padding, or of one whose reply has ended
_UNTIL_INTERVAL = 16  # the tokens decoded between two calls of `until`


class Completion(NamedTuple):
    """One reply."""

    ids: list[int]
    # For each token chosen, the passes after the first that @halt used on the tokens just read:
    # all the prompt's for the first token, and then one token's.
    extra_passes: Sequence[int] = ()


@dataclass(frozen=True)
class Engine:
    """Throughout, `request_ids` [data, rows] says which prompt each row of a device answers."""

    model: Model
    schedule: Schedule
    params: DecodeParams
    batch_size: int
    stopwatch: Stopwatch
    until: Callable[[list[int]], bool] | None = None

    def read_prefix(self, ids: np.ndarray) -> State:
        """The state after the tokens that all prompts begin with."""
        params = self.params._replace(table=self.params.table.for_prefix())
        return self._prefill(params, None, *pad_left([ids], 1), np.zeros((1, 2), np.uint32))

    def answer(
        self, prefix: State | None, prompts: Sequence[np.ndarray], seeds: np.ndarray
    ) -> list[Completion]:
        """Each prompt's new tokens. Those after a stop token mean nothing."""
        params, mesh = for_decoding(self.model, self.schedule, self.params), self.model.mesh
        budget = int(self.params.budget)
        unrolled = params.table.unrolled is not None
        rows = rows_a_device(len(prompts), self.batch_size, data_size(mesh))
        states, request_ids = self._read_prompts(prefix and prefix.cache, prompts, seeds, rows)
        width, shape = states[0].cache.capacity, None
        replies: dict[int, Completion] = {}
        in_prefix = 0 if prefix is None else to_host(prefix.extra_passes)[0, 0]

        while True:
            tokens, extra_passes, stopped = _progress(states, len(request_ids))
            extra_passes[:, 0] += in_prefix
            so_far = map(Completion, tokens.tolist(), extra_passes.tolist())
            replies.update(zip(request_ids.ravel().tolist(), so_far, strict=True))
            request_ids = np.where(stopped, _NO_REQUEST, request_ids)
            if self.until is not None:
                ended = [
                    at
                    for at in request_ids[request_ids != _NO_REQUEST]
                    if self.until(replies[at].ids)
                ]
                request_ids = np.where(np.isin(request_ids, ended), _NO_REQUEST, request_ids)
                params = params._replace(
                    budget=np.int32(min(budget, tokens.shape[1] + _UNTIL_INTERVAL))
                )
            chosen, live = tokens.shape[1], (request_ids != _NO_REQUEST).sum(axis=1).max()
            if chosen == budget or live == 0:
                return [replies[index] for index in range(len(prompts))]

            while live <= _smaller(rows, budget - chosen):
                rows = _smaller(rows, budget - chosen)
            capacity = cache_capacity(width, budget, chosen)
            if shape != (rows, capacity):
                kept, request_ids = _live_first(request_ids, rows)
                settings = {"capacity": capacity, "unstack": unrolled, "mesh": mesh}
                states = [self.stopwatch.run(regroup, states, kept, **settings)]
                shape = rows, capacity
            # Unrolled code compiles slowly, so it drops rows only when its cache grows anyway.
            shrink_at = np.int32(0 if unrolled else _smaller(rows, budget - chosen))
            states = [self.stopwatch.run(decode, self.model, params, states.pop(), shrink_at)]

    def _read_prompts(
        self, prefix: KVCache | None, prompts: Sequence[np.ndarray], seeds: np.ndarray, rows: int
    ) -> tuple[list[State], np.ndarray]:
        """Prefill in equal groups, so that working memory does not grow with the batch."""
        data = data_size(self.model.mesh)
        ids, mask = pad_left(prompts, len(prompts))
        group = prefill_rows(rows, ids.shape[1])
        request_ids = np.arange(round_up(len(prompts), data * group)).reshape(-1, data).T
        request_ids[request_ids >= len(prompts)] = _NO_REQUEST  # such a row repeats the last prompt
        groups = (
            part.ravel() for part in np.split(request_ids, request_ids.shape[1] // group, axis=1)
        )
        states = [self._prefill(self.params, prefix, ids[at], mask[at], seeds[at]) for at in groups]
        return states, request_ids

    def _prefill(self, params: DecodeParams, prefix: KVCache | None, *arrays: np.ndarray) -> State:
        kernel = backend.attention_kernel(self.model.dtype, self.model.config.head_dim)
        state: State = self.stopwatch.run(
            prefill, self.model, params, prefix, *arrays, kernel=kernel
        )
        return state


def for_decoding(model: Model, schedule: Schedule, params: DecodeParams) -> DecodeParams:
    """With the steps that a reply's tokens run, unrolled where that pays."""
    sizes = len(schedule.reply_steps), model.config.num_layers, int(params.budget)
    unroll = model.layout == "separate" and backend.unrolls(*sizes, quantized=bool(model.quantize))
    return params._replace(table=StepTable.for_decoding(schedule, unroll=unroll))


def _progress(states: Sequence[State], data: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The tokens and extra passes [data * rows, chosen], and which rows stopped [data, rows]."""
    by_row = [(s.tokens, s.extra_passes, s.stopped) for s in states]
    chosen, parts = to_host((states[0].num_generated, by_row))
    tokens, extra_passes, stopped = zip(*parts, strict=True)

    def joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
        by_device = np.hstack([each[:, :chosen].reshape(data, -1, chosen) for each in arrays])
        return by_device.reshape(-1, chosen)

    return joined(tokens), joined(extra_passes), np.hstack([s.reshape(data, -1) for s in stopped])


def _smaller(rows: int, tokens_left: int) -> int:
    """The next smaller batch, or 0 if it would not repay its compilation."""
    half = bucket_rows(rows // 2)
    return half if (rows - half) * tokens_left >= _MIN_TOKENS_TO_RECOMPILE else 0


def _live_first(request_ids: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Which `rows` of each device to keep, with -1 for padding, and their request ids."""
    request_ids = np.pad(request_ids, [(0, 0), (0, rows)], constant_values=_NO_REQUEST)
    kept = np.argsort(request_ids == _NO_REQUEST, axis=1, kind="stable")[:, :rows]
    request_ids = np.take_along_axis(request_ids, kept, axis=1)
    return np.where(request_ids == _NO_REQUEST, -1, kept).astype(np.int32), request_ids

"""`score`: the log-probability of given continuations, under one schedule or many."""

import operator
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from jaxloop.errors import InputError
from jaxloop.generation.batching import as_token_lists, by_length, shared_prefix
from jaxloop.generation.likelihood import Texts, advance, embedded, read
from jaxloop.generation.stopwatch import Stopwatch
from jaxloop.model.decoder import Model
from jaxloop.model.recurrence import Steps
from jaxloop.runtime.buckets import rows_a_device
from jaxloop.runtime.footprint import Footprint, Workload
from jaxloop.runtime.hosts import require_same_call, to_host
from jaxloop.runtime.placement import Placement
from jaxloop.runtime.sharding import data_size, on_mesh
from jaxloop.schedule import Schedule

Ids = Sequence[Sequence[int]]

_WORTH_SHARING = 48  # tokens saved, to repay reading the weights again for the prefix


class Scored(NamedTuple):
    """One batch under one schedule."""

    schedule: Schedule
    rows: list[int]
    log_probabilities: np.ndarray  # [temperatures, rows]
    greedy: np.ndarray  # bool [rows]: whether each token of the continuation is the likeliest


def score(
    model: Model,
    prompts: Ids,
    continuations: Ids,
    *,
    schedule: str | Schedule | None = None,
    batch_size: int | None = None,
) -> list[float]:
    """For each prompt, the natural log of its continuation's probability, summed over the tokens.

    Prompts and continuations are lists of token ids of any lengths. An empty continuation scores 0.
    """
    parsed, totals = Schedule.parse(schedule, model.config.num_layers), dict[int, float]()
    for scored in score_each(model, prompts, continuations, [parsed], batch_size):
        totals.update(zip(scored.rows, scored.log_probabilities[0].tolist(), strict=True))
    return [totals[row] for row in range(len(totals))]


def score_each(
    model: Model,
    prompts: Ids,
    continuations: Ids,
    schedules: Sequence[Schedule],
    batch_size: int | None = None,
    temperatures: Sequence[float] = (1.0,),
    stopwatch: Stopwatch | None = None,
) -> Iterator[Scored]:
    """Every schedule on every batch, all through one program.

    The plain model runs once on a batch, and each schedule starts from its state at the step
    where the two part. The tokens that all prompts begin with are read once for a batch.
    """
    starts, ends = checked_pairs(model, prompts, continuations)
    names = list(map(str, schedules))
    require_same_call(model.mesh, texts=[starts, ends], schedule=names, batch=repr(batch_size))
    if not starts:
        return
    plain = Schedule.parse(None, model.config.num_layers)
    trunk, *tables = Steps.alike([plain, *schedules])
    forks = [_steps_in_common(plain, schedule) for schedule in schedules]
    order, heats = np.argsort(forks, kind="stable"), np.asarray(temperatures, np.float32)
    size, shared = batching(model, starts, ends, Workload(trunk.size, 0), batch_size)
    data, run = data_size(model.mesh), stopwatch.run if stopwatch else operator.call
    for rows in by_length([len(a) + len(b) for a, b in zip(starts, ends, strict=True)], size):
        padded = data * rows_a_device(len(rows), size, data)
        texts = Texts.of([starts[row] for row in rows], [ends[row] for row in rows], shared, padded)
        with on_mesh(model.mesh):
            streams, reached = run(embedded, model, texts, trunk), 0
        for at in order:
            with on_mesh(model.mesh):
                streams = run(advance, model, texts, trunk, reached, forks[at], streams)
                reached, end = forks[at], len(schedules[at].path)
                final = run(advance, model, texts, tables[at], reached, end, streams)
                totals, greedy = to_host(run(read, model, texts, final, heats))
            yield Scored(schedules[at], rows, totals[:, : len(rows)], greedy[: len(rows)])


def checked_pairs(
    model: Model, prompts: Ids, continuations: Ids
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    starts = as_token_lists(prompts, "prompts", model.config)
    ends = as_token_lists(continuations, "continuations", model.config, may_be_empty=True)
    if len(starts) != len(ends):
        raise InputError(f"There are {len(starts)} prompts but {len(ends)} continuations.")
    for start, end in zip(starts, ends, strict=True):
        model.config.check_context(len(start), max(0, len(end) - 1))  # the last is never fed in
    return starts, ends


def batching(
    model: Model,
    starts: Sequence[np.ndarray],
    ends: Sequence[np.ndarray],
    workload: Workload,
    batch_size: int | None,
) -> tuple[int, int]:
    """The size of a batch, and the tokens that all prompts share. The texts give the lengths."""
    longest = max(len(start) + len(end) for start, end in zip(starts, ends, strict=True))
    workload = workload._replace(prompt=longest, scored=max(1, *map(len, ends)))
    size = Footprint(Placement.of(model)).batch_size(workload, len(starts), batch_size)
    return size, shared_prefix(starts, _WORTH_SHARING)


def _steps_in_common(first: Schedule, second: Schedule) -> int:
    pairs = zip(first.steps, second.steps, strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

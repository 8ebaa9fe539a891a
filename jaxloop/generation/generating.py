"""`generate`: the host's side of decoding."""

from collections.abc import Iterable, Sequence
from itertools import takewhile

import jax
import numpy as np

from jaxloop.config import as_stop_ids
from jaxloop.defaults import ANSWER_TOKENS
from jaxloop.errors import require_integer
from jaxloop.footprint import Footprint
from jaxloop.generation.batching import as_token_lists, bucket, in_batches, pad_left
from jaxloop.generation.decoding import Job, decode, grow, prefill
from jaxloop.generation.sampling import Sampler, prompt_keys
from jaxloop.generation.stopwatch import Stopwatch
from jaxloop.model.decoder import Model, steps_for
from jaxloop.schedule import Schedule
from jaxloop.sharding import data_size, on_mesh

_FIRST_ROOM = 128  # new tokens that a cache has room for before it first grows


def generate(
    model: Model,
    prompts: Sequence[Sequence[int]],
    *,
    schedule: str | Schedule | None = None,
    max_new_tokens: int = ANSWER_TOKENS,
    stop_ids: Iterable[int] | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    stopwatch: Stopwatch | None = None,
) -> list[list[int]]:
    """The new token ids for each prompt, in order, without the stop token.

    A reply has `max_new_tokens` ids exactly when its budget cut it off.

    Args:
        model: From `jaxloop.load`, or a `jaxloop.Model`.
        prompts: Lists of token ids, of any lengths.
        schedule: The order of the layers; by default the plain model.
        max_new_tokens: The budget of each reply.
        stop_ids: By default the checkpoint's; `()` never stops early.
        temperature: This, `top_k` or `top_p` turns sampling on. Otherwise the choice is pure
            argmax, whatever the checkpoint's generation config says.
        top_k: Draw only from this many of the likeliest tokens.
        top_p: Draw only from the fewest likeliest tokens that have this much probability.
        seed: A sample depends on this and its prompt, not on the batch or the order.
        batch_size: By default chosen from the free memory.
        stopwatch: If given, it accumulates the seconds spent compiling and running.
    """
    config = model.config
    steps = steps_for(model, schedule)
    sampler = Sampler.of(temperature, top_k, top_p)
    budget = require_integer("max_new_tokens", max_new_tokens, least=0)
    stops = config.stop_ids if stop_ids is None else as_stop_ids(stop_ids)
    rows = as_token_lists(prompts, "prompts", config)
    keys = prompt_keys(rows, seed)
    if not rows or budget == 0:
        return [[] for _ in rows]
    lengths = [len(row) for row in rows]
    config.check_context(max(lengths), budget)
    if batch_size is None:
        batch_size = default_batch_size(model, len(steps.slot), len(rows), max(lengths), budget)

    def reply(batch: list[int]) -> list[list[int]]:
        ids, mask = pad_left([rows[index] for index in batch], data_size(model.mesh))
        batch_keys = np.resize(keys[batch], (len(ids), 2))
        job = Job(steps, np.int32(budget), np.asarray(stops, np.int32), sampler, batch_keys)
        tokens = _decode_batch(model, job, ids, mask, stopwatch or Stopwatch())[: len(batch)]
        return [list(takewhile(lambda token: token not in stops, row)) for row in tokens.tolist()]

    with on_mesh(model.mesh):
        return in_batches(reply, lengths, batch_size)


def default_batch_size(model: Model, steps: int, items: int, prompt: int, budget: int) -> int:
    footprint = Footprint(model.config, model.dtype, model.mesh)
    width = bucket(prompt)
    cache = footprint.cache_bytes(steps, 1, bucket(width + budget))
    # While a cache grows, the old one is alive beside the new.
    return footprint.batch_size(items, 2 * cache + footprint.working_bytes(1, width))


def _decode_batch(
    model: Model, job: Job, ids: np.ndarray, mask: np.ndarray, stopwatch: Stopwatch
) -> np.ndarray:
    """The new tokens, [batch, chosen].

    Attention reads a whole cache, so it starts small and doubles only when a reply fills it: a
    token costs the same under any budget.
    """
    width, budget = ids.shape[1], int(job.budget)
    capacity = bucket(width + min(budget, _FIRST_ROOM))
    state = stopwatch.run(prefill, model, job, ids, mask, capacity=capacity)
    while True:
        state = stopwatch.run(decode, model, job, state)
        tokens, chosen, stopped = jax.device_get((state.tokens, state.chosen, state.stopped))
        if chosen == budget or stopped.all():
            return np.asarray(tokens[:, :chosen])
        capacity = min(2 * capacity, bucket(width + budget))
        state = stopwatch.run(grow, state, capacity=capacity)

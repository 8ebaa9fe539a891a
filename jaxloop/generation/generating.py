"""`generate`: checks a request, and cuts it into batches."""

from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile

import numpy as np

from jaxloop.defaults import ANSWER_TOKENS
from jaxloop.errors import require_integer
from jaxloop.generation.batching import as_token_lists, by_length, shared_prefix
from jaxloop.generation.decoding import Job
from jaxloop.generation.engine import Engine
from jaxloop.generation.sampling import Sampler, prompt_keys
from jaxloop.generation.stopwatch import Stopwatch
from jaxloop.model.config import as_stop_ids
from jaxloop.model.decoder import Model, steps_for
from jaxloop.runtime.footprint import Footprint, Workload
from jaxloop.runtime.hosts import require_same_call
from jaxloop.runtime.placement import Placement
from jaxloop.runtime.sharding import on_mesh
from jaxloop.schedule import Schedule

_WORTH_SHARING = 256  # tokens saved, to repay a pass and a program for the prefix


def generate(
    model: Model,
    prompts: Sequence[Sequence[int]],
    *,
    schedule: str | Schedule | None = None,
    max_new_tokens: int = ANSWER_TOKENS,
    stop_ids: Iterable[int] | None = None,
    until: Callable[[list[int]], bool] | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | Sequence[int] = 0,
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
        until: Called now and then on the host with a reply so far. True ends that reply, so it may
            run some tokens past what was looked for.
        temperature: This, `top_k` or `top_p` turns sampling on. Otherwise the choice is pure
            argmax, whatever the checkpoint's generation config says.
        top_k: Draw only from this many of the likeliest tokens.
        top_p: Draw only from the fewest likeliest tokens that have this much probability.
        seed: A sample depends on this and its prompt, not on the batch or the order. A list
            gives each prompt its own.
        batch_size: By default chosen from the free memory.
        stopwatch: If given, it accumulates the seconds spent compiling and running.
    """
    config = model.config
    steps = steps_for(model, schedule)
    sampler = Sampler.of(temperature, top_k, top_p)
    budget = require_integer("max_new_tokens", max_new_tokens, least=0)
    stops = config.stop_ids if stop_ids is None else as_stop_ids(stop_ids)
    rows = as_token_lists(prompts, "prompts", config)
    seeds = prompt_keys(rows, seed)
    choice = [repr(sampler), seeds, stops, budget, repr(batch_size)]
    require_same_call(model.mesh, prompts=rows, schedule=steps, options=choice)
    if not rows or budget == 0:
        return [[] for _ in rows]
    lengths = [len(row) for row in rows]
    config.check_context(max(lengths), budget)
    workload = Workload(steps.size, max(lengths), budget)
    size = Footprint(Placement.of(model)).batch_size(workload, len(rows), batch_size)
    job = Job(steps, np.int32(budget), np.asarray(stops, np.int32), sampler)
    engine = Engine(model, job, size, stopwatch or Stopwatch(), until)
    shared, replies = shared_prefix(rows, _WORTH_SHARING), dict[int, list[int]]()
    with on_mesh(model.mesh):
        prefix = engine.read_prefix(rows[0][:shared]) if shared else None
        for batch in by_length(lengths, size):
            tokens = engine.answer(prefix, [rows[index][shared:] for index in batch], seeds[batch])
            replies.update(zip(batch, tokens, strict=True))
    return [list(takewhile(lambda t: t not in stops, replies[at])) for at in range(len(rows))]

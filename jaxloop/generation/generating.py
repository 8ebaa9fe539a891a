"""`generate`: checks a request, and cuts it into batches."""

from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from jaxloop.defaults import ANSWER_TOKENS
from jaxloop.errors import require_integer
from jaxloop.generation.batching import as_token_lists, by_length, shared_prefix
from jaxloop.generation.decoding import DecodeParams
from jaxloop.generation.engine import Completion, Engine
from jaxloop.generation.sampling import Sampler, prompt_keys
from jaxloop.generation.stopwatch import Stopwatch
from jaxloop.generation.text import as_rows, chat_for
from jaxloop.model.config import as_stop_ids
from jaxloop.model.decoder import Model
from jaxloop.model.step_table import StepTable
from jaxloop.runtime.footprint import Footprint, Workload
from jaxloop.runtime.hosts import require_same_call
from jaxloop.runtime.placement import Placement
from jaxloop.runtime.sharding import on_mesh
from jaxloop.schedule import Schedule

_WORTH_SHARING = 256  # the tokens that sharing a prefix must save, to repay its own program


def generate(
    model: Model,
    prompts: str | Sequence[str] | Sequence[Sequence[int]],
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
    tokenizer: Any = None,
    chat: bool = False,
) -> Any:
    """Reply to each prompt, with a KV cache.

    Args:
        model: From `jaxloop.load`, or a `jaxloop.Model`.
        prompts: One text, a list of texts, or lists of token ids, of any lengths.
        schedule: The order of the layers; by default the plain model.
        max_new_tokens: The budget of each reply.
        stop_ids: By default the checkpoint's; `()` never stops early.
        until: Called now and then on the host with a reply's ids so far. True ends that reply,
            so it may run some tokens past what was looked for.
        temperature: This, `top_k` or `top_p` turns sampling on. Otherwise the choice is pure
            argmax, whatever the checkpoint's generation config says.
        top_k: Draw only from this many of the likeliest tokens.
        top_p: Draw only from the fewest likeliest tokens that have this much probability.
        seed: A sample depends on this and its prompt, not on the batch or the order. A list
            gives each prompt its own.
        batch_size: By default chosen from the free memory.
        stopwatch: If given, it accumulates the seconds spent compiling and running.
        tokenizer: A transformers tokenizer, for texts; by default that of the model's checkpoint.
        chat: Put each text into the chat template, as a user's turn.

    Returns:
        The replies in order and in the prompts' form: one text, a list of texts, or lists of ids.
        They leave out the prompt and the stop token, so a reply has `max_new_tokens` ids exactly
        when its budget cut it off.

    Example:
        >>> reply = jaxloop.generate(model, "Name a colour.", chat=True, schedule="layer:0:1x2")
        >>> isinstance(reply, str)
        True
    """
    rows = as_rows("prompts", prompts)
    if text := chat_for(model, rows, tokenizer, chat=chat):
        rows = [text.encode(text.prompt(row)) for row in rows]
        stop_ids = text.stop_ids(model.config.stop_ids) if stop_ids is None else stop_ids
    generated = generate_each(
        model,
        rows,
        schedule=Schedule.parse(schedule, model.config.num_layers),
        max_new_tokens=max_new_tokens,
        stop_ids=model.config.stop_ids if stop_ids is None else stop_ids,
        until=until,
        sampler=Sampler.of(temperature, top_k, top_p),
        seed=seed,
        batch_size=batch_size,
        stopwatch=stopwatch,
    )
    replies = [text.decode(each.ids) if text else each.ids for each in generated]
    return replies[0] if isinstance(prompts, str) else replies


def generate_each(
    model: Model,
    prompts: Sequence[Sequence[int]],
    *,
    schedule: Schedule,
    max_new_tokens: int,
    stop_ids: Iterable[int],
    until: Callable[[list[int]], bool] | None,
    sampler: Sampler,
    seed: int | Sequence[int],
    batch_size: int | None,
    stopwatch: Stopwatch | None = None,
) -> list[Completion]:
    """`generate` on token ids, with the passes that each reply used."""
    budget, stops = require_integer("max_new_tokens", max_new_tokens, 0), as_stop_ids(stop_ids)
    rows = as_token_lists(prompts, "prompts", model.config)
    seeds = prompt_keys(rows, seed)
    choice = [repr(sampler), seeds, stops, budget, repr(batch_size)]
    require_same_call(model.mesh, prompts=rows, schedule=str(schedule), options=choice)
    if not rows or budget == 0:
        return [Completion([]) for _ in rows]
    lengths = [len(row) for row in rows]
    model.config.check_context(max(lengths), budget)
    workload = Workload.of(schedule, max(lengths), budget)
    size = Footprint(Placement.of(model)).batch_size(workload, len(rows), batch_size)
    stop_array = np.asarray(stops, np.int32)
    params = DecodeParams(StepTable.of(schedule), np.int32(budget), stop_array, sampler)
    engine = Engine(model, schedule, params, size, stopwatch or Stopwatch(), until)
    shared, replies = shared_prefix(rows, _WORTH_SHARING), dict[int, Completion]()
    with on_mesh(model.mesh):
        prefix = engine.read_prefix(rows[0][:shared]) if shared else None
        for batch in by_length(lengths, size):
            found = engine.answer(prefix, [rows[index][shared:] for index in batch], seeds[batch])
            replies.update(zip(batch, found, strict=True))
    return [
        Completion(list(takewhile(lambda token: token not in stops, ids)), extra_passes)
        for ids, extra_passes in map(replies.__getitem__, range(len(rows)))
    ]

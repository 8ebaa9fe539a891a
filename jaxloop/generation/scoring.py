"""`score`: the log-probability of given continuations, under one schedule or many."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from jaxloop.devices.hosts import require_same_call
from jaxloop.engine.device import Device
from jaxloop.engine.engine import Engine
from jaxloop.engine.footprint import FORKED_CHUNKS, Footprint
from jaxloop.engine.prefix_tree import depth_first, new_tokens
from jaxloop.engine.requests import Likelihood, Output, Text
from jaxloop.engine.scorer import score_forked
from jaxloop.engine.stopwatch import Stopwatch
from jaxloop.engine.workload import Workload
from jaxloop.errors import InputError
from jaxloop.generation.text import Prompt, as_rows, chat_for, encode_pair, is_one, require_texts
from jaxloop.model.decoder import Model, schedule_for
from jaxloop.model.inputs import as_token_lists
from jaxloop.placement import Placement
from jaxloop.schedule import Schedule

Ids = Sequence[Sequence[int]]


def score(
    model: Model,
    prompts: Prompt | Sequence[Prompt] | Ids,
    continuations: str | Sequence[str] | Ids,
    *,
    schedule: str | Schedule | None = None,
    batch_size: int | None = None,
    tokenizer: Any = None,
    chat: bool = False,
) -> Any:
    """The log-probability of each continuation after its prompt.

    Args:
        model: From `jaxloop.load`, or a `jaxloop.Model`.
        prompts: One text, a list of texts, or lists of token ids, of any lengths. A conversation,
            which is a list of `{"role": ..., "content": ...}`, may stand for any text.
        continuations: One for each prompt, in the same form. A text is joined to its prompt as it
            is, so begin a new word with a space; a space that ends the prompt is scored with it.
            Under `@on=prompt` it is the reply.
        schedule: The order of the layers; by default the plain model.
        batch_size: Read at most about so many pairs' tokens at once. By default, as memory allows.
        tokenizer: A transformers tokenizer, for texts; by default that of the model's checkpoint.
        chat: Put each prompt into the chat template, so that its continuation starts the reply.

    Returns:
        A list of natural logs, each summed over a continuation's tokens, or one number for one
        text. An empty continuation scores 0, and one on which the model overflows scores NaN.

    Example:
        >>> scores = jaxloop.score(model, ["The capital of France is"] * 2, [" Paris", " Rome"])
        >>> max(scores) < 0
        True
    """
    ids = encoded_pairs(model, prompts, continuations, tokenizer, chat=chat)
    parsed = schedule_for(model, schedule)
    totals: dict[int, float] = {}
    for _, ended in score_each(model, *ids, [parsed], batch_size):
        totals |= {row: likelihood.log_probability for row, likelihood in ended.items()}
    return totals[0] if is_one(prompts) else [totals[row] for row in range(len(totals))]


def score_each(
    model: Model,
    prompts: Ids,
    continuations: Ids,
    schedules: Sequence[Schedule],
    batch_size: int | None = None,
    temperatures: Sequence[float] = (1.0,),
    stopwatch: Stopwatch | None = None,
    *,
    all_prompt: bool = False,
) -> Iterator[tuple[Schedule, dict[int, Likelihood]]]:
    """Score every pair under every schedule, computing each distinct token once a schedule.

    It yields the pairs that each chunk completes under one schedule, by their indices.
    With several schedules the plain model runs once, and each forks from its state at the step
    where the two part. With `all_prompt`, `@on=prompt` loops the continuations' tokens too.
    """
    prompt_ids, continuation_ids = checked_pairs(model, prompts, continuations)
    names = list(map(str, schedules))
    require_same_call(
        model.mesh, texts=[prompt_ids, continuation_ids], schedule=names, batch=repr(batch_size)
    )
    if not prompt_ids:
        return
    has_on_prompt = any(step.on_prompt for schedule in schedules for step in schedule.steps)
    as_reply = has_on_prompt and not all_prompt
    texts = as_texts(model, prompt_ids, continuation_ids, as_reply=as_reply)
    order = depth_first([text.tokens for text in texts], 1)
    so_far = np.cumsum(new_tokens([texts[row].tokens for row in order]))  # distinct tokens
    longest = max(len(text.tokens) for text in texts)
    workload = Workload.to_score(schedules, longest, len(texts), int(so_far[-1]))
    limits = Footprint(Placement.of(model)).limits(workload, batch_size)
    if len(schedules) == 1:
        engine = Engine(model, schedules[0], limits, stopwatch, temperatures)
        for row in order:
            engine.add(texts[row])
        yield from ((schedules[0], _by_row(order, ended)) for ended in engine.run() if ended)
        return
    # The plain model's state is kept for each token, so a large tree is taken in parts.
    device = Device(model, limits, stopwatch or Stopwatch())
    parts = -(-so_far[-1] // (FORKED_CHUNKS * limits.chunk * limits.replicas))
    part_of = dict(zip(order, (so_far - 1) * parts // so_far[-1], strict=True))
    for _, part in groupby(order, part_of.get):
        rows = list(part)
        forked = score_forked(device, limits, [texts[row] for row in rows], schedules, temperatures)
        yield from ((schedule, _by_row(rows, ended)) for schedule, ended in forked if ended)


def _by_row(rows: Sequence[int], ended: list[Output]) -> dict[int, Likelihood]:
    """`rows` has the pair's index for each request's id."""
    return {rows[id]: result for id, _, result, *_ in ended if isinstance(result, Likelihood)}


def encoded_pairs(
    model: Model, prompts: Any, continuations: Any, tokenizer: Any, *, chat: bool
) -> tuple[Ids, Ids]:
    """The prompts and continuations as token ids, from any of the forms that `score` takes."""
    prompt_rows = as_rows("prompts", prompts)
    continuation_rows = as_rows("continuations", continuations)
    text = chat_for(model, prompt_rows, tokenizer, chat=chat)
    if not text:
        return prompt_rows, continuation_rows
    require_texts("continuations", continuation_rows)
    _require_as_many(prompt_rows, continuation_rows)
    pairs = [encode_pair(text, *pair) for pair in zip(prompt_rows, continuation_rows, strict=True)]
    return [ids for ids, _ in pairs], [ids for _, ids in pairs]


def checked_pairs(
    model: Model, prompts: Ids, continuations: Ids
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    prompt_ids = as_token_lists(prompts, "prompts", model.config)
    continuation_ids = as_token_lists(
        continuations, "continuations", model.config, may_be_empty=True
    )
    _require_as_many(prompt_ids, continuation_ids)
    for prompt, end in zip(prompt_ids, continuation_ids, strict=True):
        model.config.check_context(len(prompt), max(0, len(end) - 1))  # the last is never fed in
    return prompt_ids, continuation_ids


def as_texts(
    model: Model, prompts: Sequence[np.ndarray], ends: Sequence[np.ndarray], *, as_reply: bool
) -> list[Text]:
    config = model.config
    text = partial(Text.of, long_after=config.long_after, is_prefix_lm=config.is_prefix_lm)
    return [text(prompt, end, as_reply=as_reply) for prompt, end in zip(prompts, ends, strict=True)]


def _require_as_many(prompts: Sequence[Any], continuations: Sequence[Any]) -> None:
    if len(prompts) != len(continuations):
        raise InputError(
            f"There are {len(prompts)} prompts but {len(continuations)} continuations."
        )

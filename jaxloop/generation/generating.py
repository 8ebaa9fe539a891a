"""`generate` and `stream`: they check the requests, and hand them to an engine."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from jaxloop.checkpoint.tokenizer import Chat
from jaxloop.defaults import ANSWER_TOKENS
from jaxloop.devices import backend
from jaxloop.devices.hosts import require_same_call
from jaxloop.engine.engine import Engine
from jaxloop.engine.footprint import Footprint
from jaxloop.engine.prefix_tree import depth_first, new_tokens
from jaxloop.engine.requests import Completion, Output, ReplyRequest, Sampler
from jaxloop.engine.sampling import prompt_keys
from jaxloop.engine.stopwatch import Stopwatch
from jaxloop.engine.workload import Workload
from jaxloop.errors import InputError, require_integer, require_list
from jaxloop.generation.text import Prompt, as_rows, chat_for, in_pieces, is_one
from jaxloop.model.config import as_stop_ids
from jaxloop.model.decoder import Model, schedule_for
from jaxloop.model.inputs import as_token_lists
from jaxloop.placement import Placement
from jaxloop.schedule import Schedule

logger = logging.getLogger(__name__)


def generate(
    model: Model,
    prompts: Prompt | Sequence[Prompt] | Sequence[Sequence[int]],
    *,
    schedule: str | Schedule | None = None,
    max_new_tokens: int | Sequence[int] = ANSWER_TOKENS,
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
    draft: int | None = None,
) -> Any:
    """Reply to each prompt, with a KV cache.

    Args:
        model: From `jaxloop.load`, or a `jaxloop.Model`.
        prompts: One text, a list of texts, or lists of token ids, of any lengths. A conversation,
            which is a list of `{"role": ..., "content": ...}`, may stand for any text.
        schedule: The order of the layers; by default the plain model.
        max_new_tokens: The token limit of each reply. A list gives each prompt its own.
        stop_ids: By default the checkpoint's; `()` never stops early.
        until: Called on the host with a reply's ids so far, after its first token and then after
            every fourth, or every 16th past 256. True ends the reply there.
        temperature: This, `top_k` or `top_p` turns sampling on. Otherwise the choice is pure
            argmax, whatever the checkpoint's generation config says.
        top_k: Draw only from this many of the likeliest tokens.
        top_p: Draw only from the fewest likeliest tokens that have this much probability.
        seed: A sample depends on this and its prompt, not on the batch or the order. A list
            gives each prompt its own.
        batch_size: The most replies in progress at once. By default, as many as memory holds.
        stopwatch: If given, it accumulates the seconds spent compiling and running.
        tokenizer: A transformers tokenizer, for texts; by default that of the model's checkpoint.
        chat: Put each text into the chat template, as a user's turn.
        draft: The most tokens that a step may guess ahead for one reply, or 0 for none. By default
            the engine chooses. In float32 it changes no token.

    Returns:
        The replies in order and in the prompts' form: one text, a list of texts, or lists of ids.
        They leave out the prompt and the stop token, so a reply has `max_new_tokens` ids exactly
        when that limit cut it off. If the model overflows, its reply ends there, with a warning.

    Example:
        >>> reply = jaxloop.generate(model, "Name a colour.", chat=True, schedule="layer:0:1x2")
        >>> isinstance(reply, str)
        True
    """
    rows, stops, text = _encoded(model, as_rows("prompts", prompts), stop_ids, tokenizer, chat)
    generated = generate_each(
        model,
        rows,
        schedule=schedule_for(model, schedule),
        max_new_tokens=max_new_tokens,
        stop_ids=stops,
        until=until,
        sampler=Sampler.of(temperature, top_k, top_p),
        seed=seed,
        batch_size=batch_size,
        stopwatch=stopwatch,
        draft=draft,
    )
    by_index: dict[int, Completion] = {}
    for ended in generated:
        by_index.update(ended)
    completions = [by_index[index] for index in sorted(by_index)]
    _warn_of_overflows(completions, schedule)
    replies = [text.decode(reply.ids) if text else reply.ids for reply in completions]
    return replies[0] if is_one(prompts) else replies


def stream(
    model: Model,
    prompt: Prompt | Sequence[int],
    *,
    schedule: str | Schedule | None = None,
    max_new_tokens: int = ANSWER_TOKENS,
    stop_ids: Iterable[int] | None = None,
    until: Callable[[list[int]], bool] | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    stopwatch: Stopwatch | None = None,
    tokenizer: Any = None,
    chat: bool = False,
    draft: int | None = None,
) -> Iterator[Any]:
    """Reply to one prompt, a piece at a time. The options are those of `generate`.

    Args:
        model: From `jaxloop.load`, or a `jaxloop.Model`.
        prompt: A text, a conversation or a list of token ids.

    Returns:
        Pieces of text, or lists of ids, that join to the reply of `generate`. A piece of text never
        ends within a character. No more is computed than is asked for.

    Example:
        >>> "".join(jaxloop.stream(model, "Hello")) == jaxloop.generate(model, "Hello")
        True
    """
    rows, stops, text = _encoded(model, [prompt], stop_ids, tokenizer, chat)
    sampler = Sampler.of(temperature, top_k, top_p)
    requests = _requests(model, rows, max_new_tokens, stops, until, sampler, seed)
    parsed = schedule_for(model, schedule)
    steps = _started(model, parsed, requests, batch_size, stopwatch, draft, streams=True)

    def new_ids() -> Iterator[list[int]]:
        for output in chain.from_iterable(steps):
            if isinstance(output.result, Completion):
                _warn_of_overflows([output.result], schedule)
            if output.tokens:
                yield output.tokens

    return in_pieces(text, new_ids()) if text else new_ids()


def generate_each(
    model: Model,
    prompts: Sequence[Sequence[int]],
    *,
    schedule: Schedule,
    max_new_tokens: int | Sequence[int],
    stop_ids: Iterable[int],
    until: Callable[[list[int]], bool] | None,
    sampler: Sampler,
    seed: int | Sequence[int],
    batch_size: int | None,
    stopwatch: Stopwatch | None = None,
    draft: int | None = None,
) -> Iterator[dict[int, Completion]]:
    """`generate` on token ids. It yields the replies as they end, by their prompts' indices."""
    requests = _requests(model, prompts, max_new_tokens, stop_ids, until, sampler, seed)
    for outputs in _started(model, schedule, requests, batch_size, stopwatch, draft):
        ended = {
            output.id: output.result for output in outputs if isinstance(output.result, Completion)
        }
        if ended:
            yield ended


def _encoded(
    model: Model, prompts: list[Any], stop_ids: Iterable[int] | None, tokenizer: Any, chat: bool
) -> tuple[list[Any], Iterable[int], Chat | None]:
    """The prompts as token ids, the stop ids, and what decodes the replies if they are texts."""
    usual: Iterable[int] = model.config.stop_ids
    if text := chat_for(model, prompts, tokenizer, chat=chat):
        prompts = [text.encode(text.prompt(prompt)) for prompt in prompts]
        usual = text.stop_ids(model.config.stop_ids)
    return prompts, usual if stop_ids is None else stop_ids, text


def _requests(
    model: Model,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: Any,
    stop_ids: Iterable[int],
    until: Callable[[list[int]], bool] | None,
    sampler: Sampler,
    seed: int | Sequence[int],
) -> list[ReplyRequest]:
    """A checked request for each prompt."""
    rows = as_token_lists(prompts, "prompts", model.config)
    stops = tuple(as_stop_ids(stop_ids))
    if np.ndim(max_new_tokens):
        token_limits = require_list("max_new_tokens", max_new_tokens)
    else:
        token_limits = [require_integer("max_new_tokens", max_new_tokens, 0)] * len(rows)
    if len(token_limits) != len(rows):
        raise InputError(f"There are {len(rows)} prompts but {len(token_limits)} token limits.")
    requests = []
    for row, given, key in zip(rows, token_limits, prompt_keys(rows, seed).tolist(), strict=True):
        token_limit = require_integer("max_new_tokens", given, 0)
        if token_limit:
            model.config.check_context(len(row), token_limit)
        requests.append(ReplyRequest(row, token_limit, stops, until, sampler, key))
    return requests


def _started(
    model: Model,
    schedule: Schedule,
    requests: list[ReplyRequest],
    batch_size: int | None,
    stopwatch: Stopwatch | None,
    draft: int | None,
    *,
    streams: bool = False,
) -> Iterator[list[Output]]:
    """The steps of a new engine with these requests. An output's id is its request's index."""
    settings = [
        (request.token_limit, request.stop_ids, repr(request.sampler), request.key)
        for request in requests
    ]
    draft = None if draft is None else require_integer("draft", draft, least=0)
    options = settings, repr(batch_size), draft
    prompts = [request.prompt for request in requests]
    require_same_call(model.mesh, prompts=prompts, schedule=str(schedule), options=options)

    # A request with a token limit of 0 ends at once, and the engine never sees it.
    empty = [
        Output(index, [], Completion([]))
        for index, request in enumerate(requests)
        if not request.token_limit
    ]
    order = depth_first(prompts, backend.hardware().page_size // 2)
    order = [index for index in order if requests[index].token_limit]
    if not order:
        return iter([empty])

    workload = _workload(schedule, [requests[index] for index in order])._replace(draft=draft)
    limits = Footprint(Placement.of(model)).limits(workload, batch_size)
    engine = Engine(model, schedule, replace(limits, steps=1) if streams else limits, stopwatch)
    for index in order:
        engine.add(requests[index])
    steps = (
        [output._replace(id=order[output.id]) for output in outputs] for outputs in engine.run()
    )
    return chain([empty], steps)


def _workload(schedule: Schedule, requests: list[ReplyRequest]) -> Workload:
    """The sizes of these requests.

    Its token limit takes the longest prompt to the greatest length that any sequence reaches.
    It is at least 2 if any request decodes.
    """
    prompts = [request.prompt for request in requests]
    longest = max(map(len, prompts))
    greatest_length = max(len(request.prompt) + request.token_limit for request in requests)
    greatest_limit = max(request.token_limit for request in requests)
    token_limit = max(greatest_length - longest, min(greatest_limit, 2))
    return Workload.of(schedule, longest, token_limit, len(requests), sum(new_tokens(prompts)))


def _warn_of_overflows(replies: Sequence[Completion], schedule: object) -> None:
    if overflowed := sum(reply.overflowed for reply in replies):
        logger.warning(
            "Under %s, %d of %d replies end where the model overflowed.",
            schedule or "none",
            overflowed,
            len(replies),
        )

"""`score`: the log-probability of given continuations, under one schedule or many."""

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from jaxloop.errors import InputError
from jaxloop.generation.batching import as_token_lists, by_length, shared_prefix
from jaxloop.generation.likelihood import ScoringBatch, advance, read, start
from jaxloop.generation.stopwatch import Stopwatch
from jaxloop.generation.text import as_rows, chat_for, encode_pair, require_texts
from jaxloop.model.decoder import Model
from jaxloop.model.step_table import StepTable
from jaxloop.runtime.buckets import rows_a_device
from jaxloop.runtime.footprint import Footprint, Workload
from jaxloop.runtime.hosts import require_same_call, to_host
from jaxloop.runtime.placement import Placement
from jaxloop.runtime.sharding import data_size, on_mesh
from jaxloop.schedule import Schedule

Ids = Sequence[Sequence[int]]

_WORTH_SHARING = 48  # the tokens that sharing a prefix must save, to repay its own matmuls


class Scored(NamedTuple):
    """One batch under one schedule."""

    schedule: Schedule
    rows: list[int]
    log_probabilities: np.ndarray  # [temperatures, rows]
    greedy: np.ndarray  # bool [rows]: whether each token of the continuation is the likeliest
    extra_passes: np.ndarray  # [rows]: those after the first that @halt used


def score(
    model: Model,
    prompts: str | Sequence[str] | Ids,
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
        prompts: One text, a list of texts, or lists of token ids, of any lengths.
        continuations: One for each prompt, in the same form. A text is joined to its prompt as it
            is, so begin a new word with a space; a space that ends the prompt is scored with it.
            Under `@on=prompt` it is the reply.
        schedule: The order of the layers; by default the plain model.
        batch_size: By default chosen from the free memory.
        tokenizer: A transformers tokenizer, for texts; by default that of the model's checkpoint.
        chat: Put each prompt into the chat template, so that its continuation starts the reply.

    Returns:
        A list of natural logs, each summed over a continuation's tokens, or one number for one
        text. An empty continuation scores 0.

    Example:
        >>> scores = jaxloop.score(model, ["The capital of France is"] * 2, [" Paris", " Rome"])
        >>> max(scores) < 0
        True
    """
    prompt_ids, continuation_ids = (
        as_rows("prompts", prompts),
        as_rows("continuations", continuations),
    )
    if text := chat_for(model, prompt_ids, tokenizer, chat=chat):
        require_texts("continuations", continuation_ids)
        _require_as_many(prompt_ids, continuation_ids)
        pairs = [
            encode_pair(text, *pair) for pair in zip(prompt_ids, continuation_ids, strict=True)
        ]
        prompt_ids, continuation_ids = [ids for ids, _ in pairs], [ids for _, ids in pairs]
    parsed, totals = Schedule.parse(schedule, model.config.num_layers), dict[int, float]()
    for scored in score_each(model, prompt_ids, continuation_ids, [parsed], batch_size):
        totals.update(zip(scored.rows, scored.log_probabilities[0].tolist(), strict=True))
    return totals[0] if isinstance(prompts, str) else [totals[row] for row in range(len(totals))]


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
) -> Iterator[Scored]:
    """Every schedule on every batch, through one program for each update rule.

    The plain model runs once on a batch, and each schedule forks from its state at the step where
    the two part. The tokens that all prompts begin with are read once for a batch. With
    `all_prompt`, `@on=prompt` loops the continuations' tokens too.
    """
    prompt_ids, continuation_ids = checked_pairs(model, prompts, continuations)
    names = list(map(str, schedules))
    require_same_call(
        model.mesh, texts=[prompt_ids, continuation_ids], schedule=names, batch=repr(batch_size)
    )
    if not prompt_ids:
        return
    plain = Schedule.parse(None, model.config.num_layers)
    size, shared = batching(model, prompt_ids, continuation_ids, [plain, *schedules], batch_size)
    data, run = data_size(model.mesh), stopwatch.run if stopwatch else operator.call
    groups, temperatures_array = _forks(plain, schedules), np.asarray(temperatures, np.float32)
    for rows in by_length(
        [len(a) + len(b) for a, b in zip(prompt_ids, continuation_ids, strict=True)], size
    ):
        padded = data * rows_a_device(len(rows), size, data)
        batch = ScoringBatch.of(
            [prompt_ids[r] for r in rows], [continuation_ids[r] for r in rows], shared, padded
        )
        if all_prompt:
            batch = batch._replace(is_reply=np.zeros_like(batch.is_reply))
        for trunk, forks in groups:
            with on_mesh(model.mesh):
                carry, reached = run(start, model, batch, trunk), 0
            for fork, schedule, table in forks:
                with on_mesh(model.mesh):
                    carry = run(advance, model, batch, trunk, (reached, fork), carry)
                    final = run(advance, model, batch, table, (fork, len(schedule.path)), carry)
                    results = to_host(run(read, model, batch, final, temperatures_array))
                reached = fork
                yield Scored(schedule, rows, *(each[..., : len(rows)] for each in results))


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


def batching(
    model: Model,
    prompt_ids: Sequence[np.ndarray],
    continuation_ids: Sequence[np.ndarray],
    schedules: Sequence[Schedule],
    batch_size: int | None,
    *,
    trained: bool = False,
) -> tuple[int, int]:
    """The size of a batch, and the length of the prefix that its rows share."""
    longest = max(
        len(prompt) + len(end) for prompt, end in zip(prompt_ids, continuation_ids, strict=True)
    )
    workload = Workload.to_score(
        schedules, longest, max(1, *map(len, continuation_ids)), trained=trained
    )
    size = Footprint(Placement.of(model)).batch_size(workload, len(prompt_ids), batch_size)
    return size, shared_prefix(prompt_ids, _WORTH_SHARING)


def _require_as_many(prompts: Sequence[Any], continuations: Sequence[Any]) -> None:
    if len(prompts) != len(continuations):
        raise InputError(
            f"There are {len(prompts)} prompts but {len(continuations)} continuations."
        )


class _Fork(NamedTuple):
    step: int  # the first at which it differs from the plain model
    schedule: Schedule
    table: StepTable


def _forks(plain: Schedule, schedules: Sequence[Schedule]) -> list[tuple[StepTable, list[_Fork]]]:
    """For each update rule, the plain model's table and its schedules, earliest fork first."""
    by_rule = defaultdict(list)
    for schedule in schedules:
        by_rule[schedule.rule].append(schedule)
    groups = []
    for rule, group in by_rule.items():
        trunk, *tables = StepTable.same_shape([plain, *group], rule)
        forks = map(_Fork, (_steps_in_common(plain, each) for each in group), group, tables)
        groups.append((trunk, sorted(forks, key=lambda fork: fork.step)))
    return groups


def _steps_in_common(first: Schedule, second: Schedule) -> int:
    pairs = zip(first.steps, second.steps, strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

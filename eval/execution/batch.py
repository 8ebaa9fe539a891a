"""Puts a batch of items to the model, and makes records that hold each item's answer and cost."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from typing import Any, TypeVar

from eval.experiment import Experiment
from eval.methods import Cell, is_vote
from eval.store.entries import Record
from eval.tasks import Item
from eval.tasks.decoding import Reply
from eval.tasks.prompter import EncodedItem
from jaxloop import Model, Stopwatch
from jaxloop.engine.requests import Likelihood
from jaxloop.generation import refuse_if_plain, score_each
from jaxloop.model.cost import Cost

T = TypeVar("T")


@dataclass(frozen=True)
class Batch:
    """Answers some items of one cell together.

    No cached keys or values outlast a batch, so no method is timed on another's work.
    """

    experiment: Experiment
    model: Model
    cell: Cell
    size: int | None  # the most sequences at once, if the user gave that
    stopwatch: Stopwatch
    draft: int | None

    def records(self, items: Iterable[Item]) -> Iterator[list[Record]]:
        """Yield the items' graded records in groups, as they are finished."""
        for _, group in groupby(items, self.experiment.prompter.subtask):
            subtask = list(group)
            answer = self._score if self._tokens(subtask[0]).answers else self._generate
            for records in answer(subtask):
                yield list(map(self.experiment.grader.graded, records))

    def _score(self, items: list[Item]) -> Iterator[list[Record]]:
        pairs = [self._tokens(item).pairs for item in items]
        prompts, answers = zip(*(pair for choices in pairs for pair in choices), strict=True)
        schedules = [self.cell.method.schedule]
        chunks = score_each(
            self.model, prompts, answers, schedules, self.size, stopwatch=self.stopwatch
        )
        for ended in _by_item((likelihoods for _, likelihoods in chunks), map(len, pairs)):
            yield [self._scored_record(items[index], its) for index, its in ended.items()]

    def _scored_record(self, item: Item, results: Sequence[Likelihood]) -> Record:
        tokens = self._tokens(item)
        scores = [result.log_probability for result in results]
        _, greedy, extra_passes = zip(*results, strict=True)
        new_tokens: dict[tuple[int, ...], int] = {}  # by prompt, so a shared one is paid for once
        overflows = []
        tokens_read = 0
        for (prompt, answer), score in zip(tokens.pairs, scores, strict=True):
            fed = answer[:-1]  # its last token is never fed in
            new_tokens[tuple(prompt)] = new_tokens.get(tuple(prompt), 1) + len(fed)
            tokens_read += len(prompt) + len(fed)
            if not math.isfinite(score):
                overflows.append([*prompt, *fed])
        return self._record(
            item,
            [(len(prompt), count) for prompt, count in new_tokens.items()],
            sum(extra_passes) / tokens_read,
            overflows,
            reply="",
            finish="stop",
            new_tokens=0,
            scores=[score if math.isfinite(score) else None for score in scores],
            greedy=list(greedy),
            terminated=tokens.terminated,
        )

    def _generate(self, items: list[Item]) -> Iterator[list[Record]]:
        prompter, seed = self.experiment.prompter, self.experiment.seed
        chains = range(prompter.chains(self.cell.method, items[0]))
        prompts = [self._tokens(item).prompt for item in items]
        replies = prompter.decoding(self.cell, items).replies(
            self.model,
            [prompt for prompt in prompts for _ in chains],
            schedule=self.cell.method.schedule,
            seed=[_seed(seed, item.id, chain) for item in items for chain in chains],
            batch_size=self.size,
            draft=self.draft,
            stopwatch=self.stopwatch,
        )
        for ended in _by_item(replies, [len(chains)] * len(items)):
            yield [self._generated_record(items[index], its) for index, its in ended.items()]

    def _generated_record(self, item: Item, replies: Sequence[Reply]) -> Record:
        prompt = self._tokens(item).prompt
        sizes, overflows = [], []
        extra_passes = tokens_read = 0
        for _, kept, _ in replies:
            chosen = min(len(kept.ids) + 1, self.cell.token_limit)  # with its stop token
            sizes.append((len(prompt), chosen))
            extra_passes += sum(kept.extra_passes[:chosen])
            tokens_read += len(prompt) + chosen - 1  # the last token chosen is never fed in
            if kept.overflowed:
                overflows.append([*prompt, *kept.ids])
        chains = [
            {"reply": reply.text, "finish": "length" if reply.cut_off else "stop"}
            for reply in replies
        ]
        return self._record(
            item,
            sizes,
            extra_passes / tokens_read,
            overflows,
            **chains[0],
            chains=chains if len(chains) > 1 or is_vote(self.cell.method.name) else None,
            new_tokens=sum(len(reply.kept.ids) for reply in replies),
        )

    def _record(
        self,
        item: Item,
        sizes: Sequence[tuple[int, int]],
        extra_passes: float,
        overflows: Sequence[Sequence[int]],
        **answer: Any,
    ) -> Record:
        """An item's ungraded record.

        Args:
            item: The item.
            sizes: Each sequence's numbers of prompt tokens and new tokens.
            extra_passes: The passes after the first that @halt used, as a mean over the tokens.
            overflows: The tokens of each sequence on which the model overflowed.
            **answer: The record's fields that hold its replies or scores.
        """
        task, method = self.experiment.task, self.cell.method
        for ids in overflows:
            refuse_if_plain(self.model, method.schedule, ids, f"item {item.id}")
        units = method.schedule.halting_units
        return Record(
            **item._asdict(),
            method=method.name,
            prompt=self.experiment.prompt(method.style, item),
            choices=list(task.choices_of(item)) or None,
            item_hash=task.hash_of(item),
            steps=len(method.schedule.path),
            flops=sum(self._cost.flops(method.schedule, *size) for size in sizes),
            cache_bytes=sum(self._cost.cache_bytes(method.schedule, *size) for size in sizes),
            mean_passes=1 + extra_passes / units if units else None,
            overflowed=bool(overflows),
            prediction=None,
            **answer,
        )

    def _tokens(self, item: Item) -> EncodedItem:
        return self.experiment.prompter.encoded(self.cell.method.style, item)

    @cached_property
    def _cost(self) -> Cost:
        return Cost(self.model)


def _by_item(groups: Iterable[dict[int, T]], sizes: Iterable[int]) -> Iterator[dict[int, list[T]]]:
    """Regroup numbered results by item, and yield each item once all its results have come.

    The results come in any order. Item 0 owns the first `sizes[0]` numbers, item 1 the next
    `sizes[1]`, and so on.
    """
    spans = [range(start, end) for start, end in pairwise(accumulate(sizes, initial=0))]
    owners = [item for item, span in enumerate(spans) for _ in span]
    waiting: dict[int, T] = {}
    for group in groups:
        waiting |= group
        complete: dict[int, list[T]] = {}
        for item in sorted({owners[number] for number in group}):
            if all(number in waiting for number in spans[item]):
                complete[item] = [waiting.pop(number) for number in spans[item]]
        if complete:
            yield complete


def _seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8])

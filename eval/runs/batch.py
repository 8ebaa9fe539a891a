"""One batch of items under one method: its work on the model, and the cost in its records."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from eval.methods import Cell
from eval.runs.rows import Record
from eval.tasks import Item
from eval.tasks.matching import READER
from eval.tasks.prompts import Pair
from jaxloop import Model
from jaxloop.generation.engine import Completion
from jaxloop.generation.scoring import score_each
from jaxloop.generation.stopwatch import Stopwatch
from jaxloop.model.cost import Cost


class Likelihood(NamedTuple):
    log_probability: float
    greedy: bool  # whether each token of the answer is the likeliest
    extra_passes: int  # those after the first that @halt used, over all the tokens read


@dataclass(frozen=True)
class Batch:
    """A batch reads its own shared prefix, so no method is timed on another's work."""

    model: Model
    cell: Cell
    items: Sequence[Item]
    size: int  # in sequences
    stopwatch: Stopwatch

    def score(self, choices: Sequence[Sequence[Pair]]) -> list[list[Likelihood]]:
        """The likelihood of each choice of each item."""
        prompts, answers = zip(*(pair for pairs in choices for pair in pairs), strict=True)
        schedules, found = [self.cell.method.schedule], dict[int, Likelihood]()
        for each in score_each(
            self.model, prompts, answers, schedules, self.size, stopwatch=self.stopwatch
        ):
            columns = each.log_probabilities[0], each.greedy, each.extra_passes
            results = map(Likelihood, *(column.tolist() for column in columns))
            found.update(zip(each.rows, results, strict=True))
        in_order = (found[row] for row in range(len(found)))
        return [[next(in_order) for _ in pairs] for pairs in choices]

    def scored(
        self,
        item: Item,
        pairs: Sequence[Pair],
        found: Sequence[Likelihood],
        scores: Sequence[float],
        **fields: Any,
    ) -> Record:
        """An item's record. The cost of a prompt that its choices share is counted once."""
        new_tokens = {tuple(prompt): 1 for prompt, _ in pairs}
        for prompt, answer in pairs:
            new_tokens[tuple(prompt)] += max(0, len(answer) - 1)  # its last token is never fed in
        sizes = [(len(prompt), tokens) for prompt, tokens in new_tokens.items()]
        read = sum(len(prompt) + len(answer[:-1]) for prompt, answer in pairs)
        extra_passes = sum(each.extra_passes for each in found) / read
        finite = [score if math.isfinite(score) else None for score in scores]
        fields |= {"new_tokens": 0, "finish": "stop", "scores": finite}
        return self._record(item, sizes, extra_passes, **fields)

    def generated(
        self, item: Item, prompt_tokens: int, replies: Sequence[Completion], **fields: Any
    ) -> Record:
        """An item's record, from its replies without any stop token or stop string."""
        sizes = [(prompt_tokens, min(len(each.ids) + 1, self.cell.budget)) for each in replies]
        extra = sum(sum(r.extra_passes[:n]) for r, (_, n) in zip(replies, sizes, strict=True))
        extra_passes = extra / sum(prompt + chosen - 1 for prompt, chosen in sizes)
        new_tokens = sum(len(each.ids) for each in replies)
        return self._record(item, sizes, extra_passes, new_tokens=new_tokens, **fields)

    @cached_property
    def _cost(self) -> Cost:
        return Cost(self.model)

    def _record(
        self, item: Item, sizes: Sequence[tuple[int, int]], extra_passes: float, **fields: Any
    ) -> Record:
        """`sizes` has each sequence's prompt and new tokens. `extra_passes` is a token's mean."""
        schedule = self.cell.method.schedule
        units = schedule.halting_units
        return Record(
            **item._asdict(),
            method=self.cell.method.name,
            steps=len(schedule.path),
            flops=sum(self._cost.flops(schedule, *size) for size in sizes),
            cache_bytes=sum(self._cost.cache_bytes(schedule, *size) for size in sizes),
            reader=READER,
            mean_passes=1 + extra_passes / units if units else None,
            **fields,
        )


def likeliest(
    choices: Mapping[str, str], scores: Sequence[float], *, by_length: bool = False
) -> str | None:
    """The letter with the highest score, or score a character. One that overflowed cannot win."""
    ranked = {
        letter: score / max(1, len(text)) if by_length else score
        for (letter, text), score in zip(choices.items(), scores, strict=True)
        if math.isfinite(score)
    }
    return max(ranked, key=ranked.__getitem__, default=None)

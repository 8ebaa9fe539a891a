"""One batch of items under one method: its work on the model, and the cost in its records."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from eval.methods import Cell
from eval.runs.folder import Record
from eval.tasks import Item
from eval.tasks.matching import READER
from eval.tasks.prompts import Pair
from jaxloop import Model
from jaxloop.generation.scoring import score_each
from jaxloop.generation.stopwatch import Stopwatch
from jaxloop.runtime.footprint import cache_bytes, flops
from jaxloop.runtime.placement import Placement


class Likelihood(NamedTuple):
    log_probability: float
    greedy: bool  # whether each token of the answer is the likeliest


@dataclass(frozen=True)
class Batch:
    """Each reads its own shared prefix, so no method is timed on another's work."""

    model: Model
    cell: Cell
    items: Sequence[Item]
    size: int  # in sequences
    stopwatch: Stopwatch

    def score(self, choices: Sequence[Sequence[Pair]]) -> list[list[Likelihood]]:
        """Of each item's choices."""
        prompts, answers = zip(*(pair for pairs in choices for pair in pairs), strict=True)
        schedules, found = [self.cell.method.schedule], dict[int, Likelihood]()
        for each in score_each(
            self.model, prompts, answers, schedules, self.size, stopwatch=self.stopwatch
        ):
            results = map(Likelihood, each.log_probabilities[0].tolist(), each.greedy.tolist())
            found.update(zip(each.rows, results, strict=True))
        in_order = (found[row] for row in range(len(found)))
        return [[next(in_order) for _ in pairs] for pairs in choices]

    def scored(
        self, item: Item, pairs: Sequence[Pair], scores: Sequence[float], **fields: Any
    ) -> Record:
        """An item's record. A prompt that its choices share is counted once."""
        answers = {tuple(prompt): 1 for prompt, _ in pairs}
        for prompt, answer in pairs:
            answers[tuple(prompt)] += max(0, len(answer) - 1)  # its last token is never fed in
        sizes = [(len(prompt), tokens) for prompt, tokens in answers.items()]
        finite = [score if math.isfinite(score) else None for score in scores]
        return self._record(item, sizes, new_tokens=0, finish="stop", scores=finite, **fields)

    def generated(
        self, item: Item, prompt_tokens: int, new_tokens: Sequence[int], **fields: Any
    ) -> Record:
        """An item's record, from the number of tokens in each of its replies."""
        sizes = [(prompt_tokens, min(tokens + 1, self.cell.budget)) for tokens in new_tokens]
        return self._record(item, sizes, new_tokens=sum(new_tokens), **fields)

    def _record(self, item: Item, sizes: Sequence[tuple[int, int]], **fields: Any) -> Record:
        steps, placement = len(self.cell.method.schedule.path), Placement.of(self.model)
        return Record(
            **item._asdict(),
            method=self.cell.method.name,
            steps=steps,
            flops=sum(flops(self.model.config, steps, *size) for size in sizes),
            cache_bytes=sum(cache_bytes(placement, steps, *size) for size in sizes),
            reader=READER,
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

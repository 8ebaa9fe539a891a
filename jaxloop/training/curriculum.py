"""What each update of a training takes: its items, and its number of passes."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxloop.engine.prefix_tree import depth_first, new_tokens
from jaxloop.engine.requests import Text
from jaxloop.model.cost import Cost
from jaxloop.model.decoder import Model
from jaxloop.schedule import Schedule
from jaxloop.training.batches import Choices
from jaxloop.training.gradients import Backprop

# Items that an update takes together, such as the turns of a conversation. They share their tokens.
ItemGroup = Sequence[Choices]


class Update(NamedTuple):
    items: Sequence[Choices]
    schedule: int = 0  # the index of its own among the training's
    held: Text | None = None  # ordinary text, on which it is held near the plain model

    @property
    def texts(self) -> list[Text]:
        return [text for item in self.items for text in item]

    @property
    def tokens(self) -> int:
        """Its distinct tokens."""
        rows = [text.tokens for text in self.texts]
        return sum(new_tokens([rows[index] for index in depth_first(rows, 1)]))

    def flops(self, cost: Cost, schedule: Schedule, backprop: Backprop) -> int:
        """The FLOPs of its matmuls with weights, forward and backward, with none done twice."""
        a_token = cost.training_flops(schedule, backprop.first)
        reads = sum(len(text.targets) for text in self.texts)
        flops = self.tokens * a_token + reads * 2 * cost.head_flops
        if self.held is not None:
            plain = cost.weight_flops(Schedule.parse(None, schedule).steps)
            flops += len(self.held.tokens) * (a_token + plain + 3 * cost.head_flops)
        return flops


def trained_tokens(items: Iterable[Choices]) -> int:
    """What a summed loss is divided by. A choice among several counts as one token."""
    return sum(len(item[0].targets) if len(item) == 1 else 1 for item in items)


def in_epochs(count: int, seed: Sequence[int]) -> Iterator[int]:
    """Indices below `count` without end, in a new order for each epoch."""
    for epoch in itertools.count():
        yield from map(int, np.random.default_rng([*seed, epoch]).permutation(count))


def updates_of(
    group: Callable[[int], ItemGroup], order: Iterator[int], size: int, turns: Iterator[int]
) -> Iterator[Update]:
    """Updates of `size` groups without end. A group is made only when its update comes."""
    for schedule in turns:
        groups = map(group, itertools.islice(order, size))
        yield Update([item for items in groups for item in items], schedule)


def turns_of(count: int, seed: Sequence[int], *, drawn: bool) -> Iterator[int]:
    """The index of each update's schedule, of `count`."""
    random = np.random.default_rng([*seed, 2**32 - 1])
    for update in itertools.count():
        yield int(random.integers(count)) if drawn else update % count


def as_text(model: Model, schedule: Schedule, prompt: Sequence[int], end: Sequence[int]) -> Text:
    """Token ids as a text whose `end` is trained."""
    config = model.config
    config.check_context(len(prompt), len(end) - 1)  # the last is never fed in
    return Text.of(
        np.array(prompt, np.int32),
        np.array(end, np.int32),
        as_reply=any(step.on_prompt for step in schedule.steps),
        long_after=config.long_after,
        is_prefix_lm=config.is_prefix_lm,
    )

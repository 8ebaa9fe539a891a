"""The sizes of one call, from which the memory plan starts."""

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from jaxloop.runtime.limits import pages_for
from jaxloop.schedule import Schedule
from jaxloop.schedule.steps import count_slots


class Workload(NamedTuple):
    """The sizes of one call, which generates replies or else scores continuations."""

    steps: int
    prefill_slots: int  # of the KV cache
    prompt: int  # the longest, with any continuation
    sequences: int = 1
    tokens: int | None = None  # the distinct ones in all; by default none are shared
    budget: int = 0
    slot_layers: tuple[int, ...] = ()  # the layer of each slot that decoding needs
    reply_steps: int = 0
    forked: bool = False  # several schedules are scored
    shared_segments: int = 0  # those that the prompts have in all
    segments_a_prompt: int = 0  # the most of them in one prompt

    @classmethod
    def of(
        cls,
        schedule: Schedule,
        prompt: int,
        budget: int,
        sequences: int = 1,
        tokens: int | None = None,
    ) -> "Workload":
        layers = tuple(step.layer for step in schedule.reply_steps if not step.reuses_kv)
        return cls.to_score([schedule], prompt, sequences, tokens)._replace(
            budget=budget, slot_layers=layers, reply_steps=len(schedule.reply_steps)
        )

    @classmethod
    def to_score(
        cls,
        schedules: Sequence[Schedule],
        longest: int,
        sequences: int = 1,
        tokens: int | None = None,
    ) -> "Workload":
        steps = max(len(each.steps) for each in schedules)
        slots, forked = max(count_slots(each.steps) for each in schedules), len(schedules) > 1
        if forked:  # the plain model runs too
            slots = max(slots, schedules[0].num_layers)
        return cls(steps, slots, longest, sequences, tokens, forked=forked)

    def sharing(self, segments: Collection[Sequence[Hashable]]) -> "Workload":
        """Given the segments that each prompt shares with others."""
        distinct = len({each for own in segments for each in own})
        return self._replace(shared_segments=distinct, segments_a_prompt=max(map(len, segments)))

    @property
    def pages(self) -> int:
        """Of one sequence that spends its budget."""
        return pages_for(self.prompt + self.budget - 1) if self.budget > 1 else 0

    def most_pages(self, rows: int) -> int:
        """With so many, no request waits or is preempted. A shared segment may part-fill one."""
        extra = min(self.shared_segments, rows * self.segments_a_prompt)
        return rows * self.pages + extra if self.pages else 0

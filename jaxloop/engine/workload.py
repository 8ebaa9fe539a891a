"""The sizes of an engine's work, from which the memory plan starts."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxloop.schedule import Schedule
from jaxloop.schedule.steps import count_slots


class Workload(NamedTuple):
    """The sizes of some requests, which generate replies or else score continuations."""

    steps: int
    slots: int  # of the KV cache
    prompt: int  # the tokens of the longest prompt, with any continuation
    sequences: int = 1
    tokens: int | None = None  # the distinct tokens of all the prompts; by default none are shared
    token_limit: int = 0
    slot_layers: tuple[int, ...] = ()  # the layer of each slot that decoding needs
    reuses_kv: bool = False
    forked: bool = False  # several schedules are scored
    state_slots: int = 0  # the steps that keep a recurrent state
    readouts: int = 1  # the logits of a token, of which @contrast needs two
    draft: int | None = None  # the user's limit on the tokens guessed in a step
    is_open: bool = False  # any request may come whose prompt and reply fit `longest`

    @classmethod
    def of(
        cls,
        schedule: Schedule,
        prompt: int,
        token_limit: int,
        sequences: int = 1,
        tokens: int | None = None,
    ) -> "Workload":
        """The workload of generating replies under one schedule."""
        layers = tuple(
            step.layer for step in schedule.reply_steps if not (step.reuses_kv or step.is_recurrent)
        )
        return cls.to_score([schedule], prompt, sequences, tokens)._replace(
            token_limit=token_limit, slot_layers=layers
        )

    @classmethod
    def to_score(
        cls,
        schedules: Sequence[Schedule],
        longest: int,
        sequences: int = 1,
        tokens: int | None = None,
    ) -> "Workload":
        """The workload of scoring texts under each of these schedules."""
        paths = [schedule.steps for schedule in schedules]
        forked = len(schedules) > 1
        most_steps = max(map(len, paths))
        if forked:  # the plain model runs too
            paths.append(Schedule.parse(None, schedules[0]).steps)
        return cls(
            steps=most_steps,
            slots=max(map(count_slots, paths)),
            prompt=longest,
            sequences=sequences,
            tokens=tokens,
            reuses_kv=any(step.reuses_kv for steps in paths for step in steps),
            forked=forked,
            readouts=2 if any(schedule.contrasted for schedule in schedules) else 1,
            state_slots=max(sum(step.is_recurrent for step in steps) for steps in paths),
        )

    @property
    def decodes(self) -> bool:
        """Whether a reply may need more than its first token, which comes from the prefill."""
        return self.token_limit > 1

    @property
    def is_short(self) -> bool:
        """Whether every reply is too short to repay compiling a program that suits it better."""
        return self.token_limit <= 32 and not self.is_open

    @property
    def longest(self) -> int:
        """The most tokens that are fed in for one sequence. A reply's last token never is."""
        return self.prompt + max(0, self.token_limit - 1)

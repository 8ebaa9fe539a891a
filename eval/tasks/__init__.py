"""A task makes items, words their prompts and reads the answers in replies."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from eval.methods import Style
from eval.tasks.matching import Answer, Matcher, matcher

PLACEHOLDER = "{input}"


class Item(NamedTuple):
    id: str | int  # its own within the task
    length: int | None
    input: str
    target: Answer


class Task(ABC):
    """Subclass this and write `items`. All else has a default."""

    question = PLACEHOLDER  # the user's turn, before its instruction
    result = "the result"  # what the instruction asks for
    running = "Work in small steps, and write down the current state after each"  # for cot-counter
    match = "exact"  # or numeric, or choice
    lengths: Sequence[int | None] = (None,)

    @abstractmethod
    def items(self, length: Any) -> Iterable[Item]:
        """Those of one of `lengths`, and the same on every call."""

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def settings(self) -> dict[str, Any]:
        """As JSON values, whatever else decides the items. A run cannot carry on if one changes."""
        return {}

    @property
    def choices(self) -> Iterable[str]:
        """The answers that `choice` matching looks for."""
        return (str(item.target) for length in self.lengths for item in self.items(length))

    def shown(self, item: Item) -> str:
        """What takes the placeholder's place."""
        return item.input

    def template(self, style: Style) -> str:
        digits = ", in digits" if self.match == "numeric" else ""
        last_line = f"then write {self.result} alone on the last line."
        instructions = {
            Style.ANSWER: f"Answer with {self.result} only{digits}.",
            Style.REASON: f"Reason step by step, {last_line}",
            Style.COUNTER: f"{self.running}, {last_line}",
        }
        return f"{self.question}\n\n{instructions[style]}"

    def read(self, reply: str, *, reasoning: bool, cut_off: bool) -> Answer | None:
        """The reply's answer, or None if it is invalid. It never sees the target."""
        if not reasoning:
            return self._matcher.read(reply)
        return None if cut_off else self._matcher.read(self._matcher.conclusion(reply))

    @cached_property
    def _matcher(self) -> Matcher:
        return matcher(self.match)(self.choices)

"""A task makes items, words their prompts and reads the answers in replies."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol


class Item(NamedTuple):
    id: str
    length: int
    input: str
    target: int


class Task(Protocol):
    @property
    def lengths(self) -> Sequence[int]: ...

    @property
    def settings(self) -> dict[str, Any]:
        """As JSON values: `task`, its name, and all that decides its items and prompts."""

    def items(self, length: int) -> Iterator[Item]:
        """The same items on every call."""

    def message(self, item: Item, *, reasoning: bool) -> str:
        """The user's turn, which asks for a chain of thought or for the answer alone."""

    def read(self, reply: str, *, reasoning: bool, cut_off: bool) -> int | None:
        """The reply's answer, or None if it is invalid."""

    def constant(self, length: int) -> int:
        """The best answer that does not look at the input."""

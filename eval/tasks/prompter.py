"""What turns a task's items into tokens: jaxloop's templates, or lm-evaluation-harness's."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from eval.methods import Cell, Method, Style
from eval.tasks import Item, letter
from jaxloop.checkpoint.tokenizer import Chat
from jaxloop.errors import InputError

if TYPE_CHECKING:
    from eval.tasks.decoding import Decoding

Pair = tuple[list[int], list[int]]  # the token ids of a prompt, and of an answer to it


class EncodedItem(NamedTuple):
    """An item's tokens: a prompt to reply to, or the answers to score and their prompts."""

    prompts: list[np.ndarray]  # one prompt shared by all the answers, or one for each answer
    answers: Sequence[list[int]] = ()
    terminated: bool = False  # whether each answer ends with a newline or the end of the turn

    @classmethod
    def of(
        cls,
        prompts: Sequence[list[int]],
        answers: Sequence[list[int]] = (),
        terminated: bool = False,
    ) -> EncodedItem:
        """These tokens, with the prompt stored only once if all the prompts are equal."""
        distinct = prompts[:1] if all(ids == prompts[0] for ids in prompts) else prompts
        return cls([np.array(ids, np.int32) for ids in distinct], answers, terminated)

    @property
    def prompt(self) -> list[int]:
        ids: list[int] = self.prompts[0].tolist()
        return ids

    @property
    def pairs(self) -> list[Pair]:
        """Each answer with its prompt."""
        prompts = [ids.tolist() for ids in self.prompts]
        return [(prompts[i % len(prompts)], answer) for i, answer in enumerate(self.answers)]


class Prompter(ABC):
    """Makes the prompts of one task's items. Each is tokenised once."""

    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        self._encoded: dict[tuple[Style, str | int], EncodedItem] = {}

    @property
    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The options that affect a run's records, as JSON values."""

    @abstractmethod
    def text(self, style: Style, item: Item) -> str:
        """The exact text for the tokenizer."""

    def encoded(self, style: Style, item: Item) -> EncodedItem:
        """An item's tokens. An item that does not fit the model's context is refused."""
        if (style, item.id) not in self._encoded:
            self._encoded[style, item.id] = self._tokenised(style, item)
        return self._encoded[style, item.id]

    @abstractmethod
    def _tokenised(self, style: Style, item: Item) -> EncodedItem: ...

    @abstractmethod
    def token_limit(self, style: Style, prompt_tokens: int) -> int:
        """The most tokens that a reply may have after a prompt of this length."""

    @abstractmethod
    def chains(self, method: Method, item: Item) -> int:
        """How many replies the item gets."""

    def subtask(self, item: Item) -> Hashable:
        """The subtask that an item belongs to. Its items are all scored, or all decoded alike."""
        return None

    @abstractmethod
    def decoding(self, cell: Cell, items: Sequence[Item]) -> Decoding:
        """How the replies to these items of one subtask are generated."""

    @abstractmethod
    def answer_pair(self, item: Item) -> Pair:
        """The prompt and the right reply of an item whose choices are not scored."""

    def ended(self, item: Item, pair: Pair) -> Pair:
        """An item's prompt and right reply, with as much of the reply's end as its limit allows.

        An answer that is scored, and so never written, stays as it is.
        """
        if self.encoded(Style.ANSWER, item).answers:
            return pair
        prompt, answer = pair
        reply, end, token_limit = self._reply_and_end(item, prompt, answer)
        return prompt, reply + end[: max(0, token_limit - len(reply))]

    @abstractmethod
    def _reply_and_end(
        self, item: Item, prompt: list[int], answer: list[int]
    ) -> tuple[list[int], list[int], int]:
        """The answer without any end, the tokens that end a reply, and that reply's token limit."""

    def spaced_pair(self, item: Item) -> Pair | None:
        """`answer_pair` with a space before the reply, if that is free text after a raw prompt."""
        return None

    def search_pairs(self, item: Item, choices: int) -> list[Pair]:
        """The pairs that a search scores: the right answer first, and then the wrong choices.

        `choices` is how many choices the item has.
        """
        pairs = self.encoded(Style.ANSWER, item).pairs or [self.answer_pair(item)]
        if len(pairs) == 1:
            return pairs
        by_letter = {letter(position): pair for position, pair in enumerate(pairs[:choices])}
        if str(item.target) not in by_letter:
            raise InputError(f"Item {item.id} has no right choice to search for.")
        return [by_letter.pop(str(item.target)), *by_letter.values()]

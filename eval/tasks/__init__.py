"""A task makes items, words their prompts and reads the answers in replies."""

import hashlib
import json
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from string import ascii_uppercase
from typing import Any, NamedTuple, Self

from eval.grading import Match, rule_of
from eval.grading.rule import Answer, Rule, Target, accepted
from eval.methods import Style
from eval.tasks.templates import PLACEHOLDER
from jaxloop.checkpoint.conversation import Message
from jaxloop.defaults import ANSWER_TOKENS

MAX_SHOTS = 1_000
_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u200c\u200d\u2060\ufeff"))


class Item(NamedTuple):
    """One question and its answer."""

    id: str | int  # unique within the task
    length: int | None  # its size, which is one of the task's `lengths`
    input: str  # what takes the place of {input} in the question
    target: Target  # the right answer, or a list of them; for multiple choice, its letter


class Example(NamedTuple):
    """One shot of a few-shot prompt."""

    item: Item
    solution: str | None = None  # the worked solution, shown in chain-of-thought prompts


def letter(position: int) -> str:
    """The label of the choice at a 0-based position: A to Z, and then 27, 28 and so on."""
    return ascii_uppercase[position : position + 1] or str(position + 1)


def by_letter(choices: Iterable[str]) -> dict[str, str]:
    return {letter(position): choice for position, choice in enumerate(choices)}


def as_lines(choices: Mapping[str, str]) -> list[str]:
    return [f"{name}. {text}" for name, text in choices.items()]


def likeliest(choices: Sequence[str], scores: Sequence[Any], *, by_length: bool = False) -> str:
    """The letter with the highest score or, with `by_length`, the highest score per character."""
    ranked = [
        score / max(1, len(text)) if by_length else score
        for text, score in zip(choices, scores, strict=False)
    ]
    return letter(ranked.index(max(ranked)))


def item_hash(input: str, choices: Iterable[str]) -> str:
    """A hash of a question and its choices, which ignores spacing and the choices' order."""
    parts = [" ".join(text.split()) for text in (input, *sorted(choices))]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def normalised(text: str) -> str:
    """The text, whatever its case, its spacing and its form in Unicode."""
    composed = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    return " ".join(composed.translate(_INVISIBLE).split())


def identity(question: str, choices: Iterable[str], target: Target) -> str:
    """A hash of what makes an item itself: its question and, of any choices, the right one."""
    right = by_letter(choices).get(str(target))
    return item_hash(normalised(question), [] if right is None else [normalised(right)])


class Task(ABC):
    """A source of items. Subclass it and write `items`; all else has a default.

    Attributes:
        question: The user's turn, with `{input}` for the item. An instruction follows it.
        result: What that instruction asks for, as in `the number`.
        running: The cot-counter method's instruction, which says what to keep track of.
        match: How a reply is graded: exact, text, numeric, math or choice. With `choices_of`, also
            letter or likelihood. Or a method `match(reply, target)` that says whether it is right.
        answer_tokens: The default token limit of a direct answer.
        lengths: The sizes that its items come in. Reports show each size separately.

    Example:
        >>> class Doubles(Task):
        ...     question, match = "What is twice {input}?", "numeric"
        ...     def items(self, length):
        ...         return [Item(n, None, str(n), 2 * n) for n in range(20)]
        >>> Doubles().read("It is 8.", reasoning=False, cut_off=False)
        8
    """

    question = PLACEHOLDER
    result = "the result"
    running = "Work in small steps, and write down the current state after each"
    match: Match = "exact"
    answer_tokens = ANSWER_TOKENS
    lengths: Sequence[int | None] = (None,)

    @abstractmethod
    def items(self, length: Any) -> Iterable[Item]:
        """The items of one length in `lengths`. Every call must give the same items."""

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def settings(self) -> dict[str, Any]:
        """Any other options that decide the items, as JSON values.

        A stored run cannot be resumed if one of them changes.
        """
        return {}

    @property
    def choices(self) -> Iterable[str]:
        """The answers that `choice` matching looks for."""
        items = (item for length in self.lengths for item in self.items(length))
        return (str(answer) for item in items for answer in accepted(item.target))

    @property
    def has_choices(self) -> bool:
        """Whether the task is multiple choice, judged by its first item."""
        first = next(iter(self.items(self.lengths[0])), None)
        return first is not None and bool(self.choices_of(first))

    def choices_of(self, item: Item) -> Sequence[str]:
        """The texts of an item's choices, if it is multiple choice. Its target is then a letter."""
        return ()

    def choices_listed_in(self, prompt: str) -> dict[str, str]:
        """The choices that are written out in an item's own input, as texts by letter."""
        return {}

    def hash_of(self, item: Item) -> str:
        """The hash that an item's records have, and by which older schedule files know it."""
        return item_hash(self.wordings_of(item)[0], self.choices_of(item))

    def wordings_of(self, item: Item) -> Sequence[str]:
        """An item's question, whatever the template, and then any other text that may be that."""
        return [item.input]

    def identities(self, items: Iterable[Item]) -> frozenset[str]:
        """The hashes by which a split and a schedule's file know these items."""
        return frozenset(
            identity(question, self.choices_of(item), item.target)
            for item in items
            for question in self.wordings_of(item)
        )

    def is_among(self, item: Item, hashes: frozenset[str]) -> bool:
        """Whether a schedule's file with these hashes, of either kind, names the item."""
        return self.hash_of(item) in hashes or not hashes.isdisjoint(self.identities([item]))

    def subject_of(self, item: Item) -> str:
        """What an item is about. A search never splits up items that share a subject."""
        return item.input

    def questions_like(self, item: Item) -> Iterable[Item]:
        """The questions on an item's subject, itself included. Training takes them together."""
        return [item]

    def solution_of(self, item: Item) -> str | None:
        """An item's worked solution, if it has one. It ends in the answer."""
        return None

    def is_for_testing(self, item: Item) -> bool:
        """Whether a tuning must hold it out. If no item says so, they are split at random."""
        return False

    def worked_examples(self) -> Sequence[Example]:
        """The few-shot examples that come before every item."""
        return ()

    def shown(self, item: Item) -> str:
        """The text that replaces `{input}` in the prompt."""
        return item.input

    def earlier_turns(self, item: Item) -> Sequence[Message]:
        """The conversation that leads up to an item."""
        return ()

    def with_templates(self, templates: Sequence[str | None]) -> Self:
        """The task adapted to the user's prompt templates, of which the direct one is first."""
        return self

    def shows_item(self, template: str) -> bool:
        """Whether a prompt template has a place for the item."""
        return PLACEHOLDER in template

    def message(self, template: str, item: Item, listed: Mapping[str, str]) -> str:
        """The user's turn: the template, filled in with the item and the `listed` choices."""
        return template.replace(PLACEHOLDER, "\n".join([self.shown(item), *as_lines(listed)]))

    def template(self, style: Style) -> str:
        """The default prompt template of a style: the question, and then an instruction."""
        if style == Style.ANSWER and self.match == "likelihood":
            return self.question
        result = "the letter" if self.has_choices else self.result
        digits = ", in digits" if self.match == "numeric" else ""
        last_line = f"then write {result} alone on the last line."
        instructions = {
            Style.ANSWER: f"Answer with {result} only{digits}.",
            Style.REASON: f"Reason step by step, {last_line}",
            Style.COUNTER: f"{self.running}, {last_line}",
        }
        return f"{self.question}\n\n{instructions[style]}"

    def read(self, reply: str, *, reasoning: bool, cut_off: bool) -> Answer | None:
        """The reply's answer, or None if it is invalid. It never sees the target."""
        return self.rule.read(reply, reasoning=reasoning, cut_off=cut_off)

    @cached_property
    def rule(self) -> Rule:
        return rule_of(self.match)(self.choices)

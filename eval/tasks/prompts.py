"""A task's items -> the text and tokens that the model gets, with their choices and shots."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from eval.methods import Style
from eval.tasks import PLACEHOLDER, Example, Item, Task, by_letter
from eval.tasks.matching import BY_PROBABILITY
from jaxloop.checkpoint.tokenizer import Chat
from jaxloop.errors import InputError, quote

Pair = tuple[list[int], list[int]]  # the token ids of a prompt, and of an answer to it

_UNSPACED_SCRIPTS = "\u0e00-\u0eff", "\u1000-\u109f", "\u1780-\u17ff", "\u2e80-\u9fff"


def templates_for(task: Task, raw: bool, given: Sequence[str | None]) -> dict[Style, str]:
    """The user's template for each style, or else the task's."""
    templates = {}
    for style, template in zip(Style, given, strict=True):
        if template is None:
            cue = "\nAnswer:" if _lists_choices(task, style) else ""
            template = task.question + cue if raw else task.template(style)
        if PLACEHOLDER not in template:
            raise InputError(f"The prompt {quote(template)} needs {PLACEHOLDER} for the item.")
        templates[style] = template
    return templates


class Prompts:
    """Joins text as the model saw it in training, where a space belongs to the word after it."""

    def __init__(self, task: Task, chat: Chat, templates: Mapping[Style, str]) -> None:
        self.task, self.chat, self.templates = task, chat, templates
        self.examples = task.worked_examples()
        self._lists = {style: _lists_choices(task, style) for style in Style}
        self._shots = {s: [self._shot(s, each) for each in self.examples] for s in Style}

    @property
    def settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {"chat_template": self.chat.prompt("{message}")}
        settings |= {style.value: template for style, template in self.templates.items()}
        if self.examples:
            shown = [(each, self.task.choices_of(each.item)) for each in self.examples]
            digest = hashlib.sha256(json.dumps(shown).encode()).hexdigest()
            settings |= {"shots": len(self.examples), "shots_digest": digest[:16]}
        return settings

    def is_scored(self, style: Style) -> bool:
        """Whether the likeliest choice is the answer, with no reply generated."""
        return style == Style.ANSWER and self.task.match in BY_PROBABILITY

    def text(self, style: Style, item: Item) -> str:
        """The exact text for the tokenizer."""
        message = self._trimmed(self._message(style, item))
        return self.chat.prompt(message, thinking=style != Style.ANSWER, earlier=self._shots[style])

    def answers(self, item: Item) -> dict[str, str]:
        """What the model should write for each of an item's choices, by letter."""
        choices = by_letter(self.task.choices_of(item))
        return {each: each for each in choices} if self._lists[Style.ANSWER] else choices

    def choice_pairs(self, item: Item) -> dict[str, Pair]:
        answers = self.answers(item)
        return dict(zip(answers, self._pairs(item, [*answers.values()]), strict=True))

    def answer_pair(self, item: Item, stop_ids: Sequence[int]) -> Pair:
        """In a chat the answer ends the turn, or 1 would earn the probability of 15."""
        ((prompt, answer),) = self._pairs(item, [str(item.target)])
        return prompt, answer + (self.chat.end_of_turn(stop_ids) if self.chat.templated else [])

    def next_example(self, style: Style) -> list[str]:
        """The texts that start another shot. In a chat, the end of the turn comes first."""
        if self.chat.templated or not self.examples:
            return []
        label = self.templates[style].partition(PLACEHOLDER)[0].strip().partition("\n")[0]
        starts = [f"\n\n{label}", f"\n{label}"] if label else ["\n\n"]
        return [s for s in starts if not any(s in answer for _, answer in self._shots[style])]

    def _pairs(self, item: Item, answers: Sequence[str]) -> list[Pair]:
        prompt, message = self.text(Style.ANSWER, item), self._message(Style.ANSWER, item)
        if self.chat.templated:
            ends = [self.chat.as_text(self.chat.gap_after(prompt) + a.strip()) for a in answers]
        else:
            ends = [self._spaced(item, message, answer) for answer in answers]
        start = self.chat.encode(prompt)
        return [(start, self.chat.encode_after(prompt, end)) for end in ends]

    def _message(self, style: Style, item: Item) -> str:
        choices = by_letter(self.task.choices_of(item) if self._lists[style] else ())
        lines = [self.task.shown(item), *(f"{name}. {text}" for name, text in choices.items())]
        return self.templates[style].replace(PLACEHOLDER, "\n".join(lines))

    def _trimmed(self, message: str) -> str:
        return message if self.chat.templated else message.rstrip(" ") or message

    def _spaced(self, item: Item, message: str, answer: str) -> str:
        """The answer as it follows a trimmed message, in plain text."""
        is_choice = bool(self.task.choices_of(item))
        if is_choice or self.examples or not self.chat.raw:
            answer, gap = answer.strip(), "" if message[-1].isspace() else " "
        else:
            gap = " " if _in_a_word(message[-1]) and _in_a_word(answer[:1]) else ""
        if moved := message.removeprefix(self._trimmed(message)):
            return (" " if is_choice else moved) + answer.lstrip(" ")
        return gap + answer

    def _shot(self, style: Style, example: Example) -> tuple[str, str]:
        item, solution = example
        message, answer = self._message(style, item), str(item.target).strip()
        if style != Style.ANSWER:
            answer = solution or answer
        elif self.task.choices_of(item):
            answer = self.answers(item)[answer]
        if self.chat.templated:
            return message, answer
        return self._trimmed(message), self._spaced(item, message, answer)


def _lists_choices(task: Task, style: Style) -> bool:
    return task.has_choices and (style != Style.ANSWER or task.match != "likelihood")


def _in_a_word(character: str) -> bool:
    """Chinese, Japanese, Thai and their neighbours put no spaces between words."""
    unspaced = any(script[0] <= character <= script[-1] for script in _UNSPACED_SCRIPTS)
    return character.isalnum() and not unspaced

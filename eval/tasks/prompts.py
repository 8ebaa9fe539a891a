"""Turns a task's items into the text and tokens that the model gets, with choices and shots."""

from __future__ import annotations

import hashlib
import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations
from typing import TYPE_CHECKING, Any

from eval.grading import BY_PROBABILITY, replies
from eval.grading.rule import accepted
from eval.grading.scripts import UNSPACED
from eval.methods import COT_TOKENS, Cell, Method, Style, Voting, is_vote
from eval.tasks import Example, Item, Task, by_letter
from eval.tasks.prompter import EncodedItem, Pair, Prompter
from eval.tasks.templates import PLACEHOLDER, opening_of
from jaxloop import Config
from jaxloop.checkpoint.conversation import ASSISTANT, SYSTEM, USER, Message, turn
from jaxloop.checkpoint.tokenizer import THOUGHTS, Chat
from jaxloop.defaults import fitted_token_limit
from jaxloop.errors import InputError, quote

if TYPE_CHECKING:
    from eval.tasks.decoding import Decoding

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PromptOptions:
    """The user's options for prompts and replies. None leaves a template or limit to the task."""

    templates: Mapping[Style, str | None]
    system: str | None
    reply_prefix: str
    max_new_tokens: int | None
    cot_tokens: int | None
    stops: list[str]
    voting: Voting

    @property
    def settings(self) -> dict[str, Any]:
        """The options that a run stores only when they are given."""
        given = {
            "stop": sorted(self.stops),
            "system": self.system,
            "reply_prefix": self.reply_prefix,
        }
        return {name: value for name, value in given.items() if value}


def templates_for(task: Task, raw: bool, given: Mapping[Style, str | None]) -> dict[Style, str]:
    """The user's template for each style, or else the task's."""
    templates = {}
    for style, template in given.items():
        if template is None:
            cue = "\nAnswer:" if _lists_choices(task, style) else ""
            template = task.question + cue if raw else task.template(style)
        if not task.shows_item(template):
            raise InputError(f"The prompt {quote(template)} needs {PLACEHOLDER} for the item.")
        templates[style] = template
    return templates


class TemplatePrompter(Prompter):
    """Makes prompts from the task's templates, or the user's.

    Text is joined as the model saw it in training, where a space belongs to the word after it.
    """

    def __init__(self, task: Task, chat: Chat, config: Config, options: PromptOptions) -> None:
        super().__init__(chat)
        self._task = task
        self._config = config
        self._options = options
        self._templates = templates_for(task, chat.raw, options.templates)
        self._examples = task.worked_examples()
        self._lists = {style: _lists_choices(task, style) for style in Style}
        self._shots = {
            style: [turn for example in self._examples for turn in self._shot(style, example)]
            for style in Style
        }

    @property
    def settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {"chat_template": self.chat.prompt("{message}")}
        settings |= {style.value: template for style, template in self._templates.items()}
        if self._examples:
            shown = [(shot, self._task.choices_of(shot.item)) for shot in self._examples]
            digest = hashlib.sha256(json.dumps(shown).encode()).hexdigest()
            settings |= {"shots": len(self._examples), "shots_digest": digest[:16]}
        settings["max_new_tokens"] = self._options.max_new_tokens or self._usual_answer_tokens
        settings["cot_tokens"] = self._options.cot_tokens or COT_TOKENS
        return settings | self._options.settings

    def text(self, style: Style, item: Item) -> str:
        *turns, last = self._turns(style, item)
        item_systems = [message["content"] for message in turns if message["role"] == SYSTEM]
        system = "\n\n".join(filter(None, [self._options.system, *item_systems]))
        system_turns = [turn(SYSTEM, system)] if system else []
        conversation = [
            *system_turns,
            *self._shots[style],
            *(message for message in turns if message["role"] != SYSTEM),
            turn(USER, self._trimmed(last["content"])),
        ]
        prompt = self.chat.prompt(conversation, thinking=style != Style.ANSWER)
        if style != Style.ANSWER:
            return prompt
        prefix = self._options.reply_prefix.rstrip(" ")
        if (prefix or self._is_scored(style)) and self._always_thinks:
            end = THOUGHTS[replies.opened_by(self.chat.prompt("?"))]
            prompt = self.chat.joined(prompt, f"\n{end}\n\n")
        if not prefix:
            return prompt
        gap = "" if prefix[0].isspace() else self.chat.gap_after(prompt)
        return self.chat.joined(prompt, gap + prefix)

    def _tokenised(self, style: Style, item: Item) -> EncodedItem:
        prompt = self.text(style, item)
        ids = self.chat.encode(prompt)
        answers: list[list[int]] = []
        terminated = False
        if self._is_scored(style):
            texts = [*self._choice_answers(item).values()]
            answers = [self._encoded_answer(item, prompt, text) for text in texts]
            # If one answer is a prefix of another, all get a terminator. Otherwise the shorter
            # would earn the probability of the longer too, and always win.
            terminated = any(
                answer != other and answer == other[: len(answer)]
                for answer, other in permutations(answers, 2)
            )
            if terminated:
                answers = [
                    self._encoded_answer(item, prompt, text, terminated=True) for text in texts
                ]
        self._config.check_context(len(ids), max([1, *map(len, answers)]))
        return EncodedItem.of([ids], answers, terminated)

    def token_limit(self, style: Style, prompt_tokens: int) -> int:
        if style != Style.ANSWER:
            return fitted_token_limit(
                self._config, prompt_tokens, self._options.cot_tokens, COT_TOKENS
            )
        given = self._options.max_new_tokens
        return fitted_token_limit(self._config, prompt_tokens, given, self._usual_answer_tokens)

    def chains(self, method: Method, item: Item) -> int:
        return self._options.voting.chains if is_vote(method.name) else 1

    def decoding(self, cell: Cell, items: Sequence[Item]) -> Decoding:
        from eval.tasks.decoding import Decoding  # late, because these import JAX
        from jaxloop.engine.requests import Sampler

        style = cell.method.style
        chat = self.chat
        stops = [*self._options.stops, *self._next_example(style)]
        opened = max(replies.opened_by(self.text(style, item)) for item in items) if stops else ""

        def stop_position(ids: list[int]) -> int | None:
            return replies.stop_position(opened, chat.decode(ids), stops)

        return Decoding(
            cell.token_limit,
            Sampler(self._options.voting.temperature if is_vote(cell.method.name) else 0.0),
            chat.stop_ids(self._config.stop_ids, stops),
            has_stopped=(lambda ids: stop_position(ids) is not None) if stops else None,
            text=lambda ids: chat.decode(ids)[: stop_position(ids)],
        )

    def answer_pair(self, item: Item) -> Pair:
        """The tokens of the prompt and of the right reply.

        In a chat the reply ends the turn. Otherwise 1 would also earn the probability of 15.
        """
        prompt = self.text(Style.ANSWER, item)
        target = self._written_target(item)
        answer = self._encoded_answer(item, prompt, target, terminated=self.chat.templated)
        return self.encoded(Style.ANSWER, item).prompt, answer

    def _reply_and_end(
        self, item: Item, prompt: list[int], answer: list[int]
    ) -> tuple[list[int], list[int], int]:
        limit = self._options.max_new_tokens or self._usual_answer_tokens
        token_limit = min(limit, self._config.context_length - len(prompt))
        if self.chat.templated:
            return answer[: len(answer) - len(self._end_of_turn)], self._end_of_turn, token_limit
        if stops := [*self._options.stops, *self._next_example(Style.ANSWER)]:
            return answer, self.chat.encode_after(self._written_target(item), stops[0]), token_limit
        return answer, self.chat.end_of_text(self._config.stop_ids), token_limit

    def spaced_pair(self, item: Item) -> Pair | None:
        target = self._written_target(item)
        if not self.chat.raw or self._task.has_choices or target[:1].isspace():
            return None
        return self.answer_pair(item._replace(target=f" {target}"))

    def warn_of_handicaps(self, methods: Sequence[Method]) -> None:
        """Warn of whatever would make one of these methods look worse than it is."""
        styles = {method.style for method in methods}
        reasoning = styles - {Style.ANSWER}
        direct = self._templates[Style.ANSWER]
        if reasoning and not any(example.solution for example in self._examples):
            if any(self._templates[style] == direct for style in reasoning):
                logger.warning(
                    "Chain of thought gets the baseline's prompt. Give it a --cot-prompt."
                )
            elif self._examples:
                logger.warning("The shots have no worked solutions to show chain of thought.")
        if Style.ANSWER not in styles or self._is_scored(Style.ANSWER):
            return
        if self._always_thinks and not self._options.reply_prefix:
            logger.warning(
                "This model cannot answer without thinking: its chat template always opens a "
                "thought. So baseline and loop think too, unless --reply-prefix starts their reply."
            )
        limit = self._options.max_new_tokens or self._longest_answer
        if limit < self._longest_answer:
            logger.warning("An answer has %d tokens. Raise --max-new-tokens.", self._longest_answer)

    @cached_property
    def _always_thinks(self) -> bool:
        return bool(replies.opened_by(self.chat.prompt("?")))

    @cached_property
    def _longest_answer(self) -> int:
        """The number of tokens in the right answer that has the most characters."""
        items = (item for length in self._task.lengths for item in self._task.items(length))
        longest = max(map(self._written_target, items), key=len)
        return len(self.chat.encode_after("", longest))

    @cached_property
    def _usual_answer_tokens(self) -> int:
        """The default token limit of a direct answer.

        It is the task's own, unless that leaves no room for a thought or for the longest answer.
        """
        if self._always_thinks and not self._options.reply_prefix:
            return COT_TOKENS
        usual = self._task.answer_tokens
        return usual if self._longest_answer <= usual else 2 * self._longest_answer

    def _written_target(self, item: Item) -> str:
        """The first right answer, as a model would write it: 51 where a file may have 51.0."""
        target = str(accepted(item.target)[0])
        return re.sub(r"(?<=\d)\.0+$", "", target) if self._task.match == "numeric" else target

    def _is_scored(self, style: Style) -> bool:
        """Whether the likeliest choice is the answer, with no reply generated."""
        return style == Style.ANSWER and self._task.match in BY_PROBABILITY

    def _choice_answers(self, item: Item) -> dict[str, str]:
        """What the model should write for each of an item's choices, by letter."""
        choices = by_letter(self._task.choices_of(item))
        return {letter: letter for letter in choices} if self._lists[Style.ANSWER] else choices

    def _next_example(self, style: Style) -> list[str]:
        """Stop strings for a reply that starts another shot. A chat needs none: its turn ends."""
        if self.chat.templated or not self._examples:
            return []
        label = opening_of(self._templates[style]).strip().partition("\n")[0]
        starts = [f"\n\n{label}", f"\n{label}"] if label else ["\n\n"]
        answers = [
            message["content"] for message in self._shots[style] if message["role"] == ASSISTANT
        ]
        return [start for start in starts if not any(start in answer for answer in answers)]

    def _encoded_answer(
        self, item: Item, prompt: str, answer: str, *, terminated: bool = False
    ) -> list[int]:
        """The tokens of an answer as it follows the prompt.

        A `terminated` answer also has the end of the turn or, in plain text, a newline.
        """
        if self._options.reply_prefix:
            answer = self._after_prefix(answer)
        elif self.chat.templated:
            answer = self.chat.gap_after(prompt) + answer.strip()
        else:
            answer = self._spaced(item, self._message(Style.ANSWER, item), answer)
        if not self.chat.templated:
            return self.chat.encode_after(prompt, f"{answer}\n" if terminated else answer)
        end = self._end_of_turn if terminated else []
        return self.chat.encode_after(prompt, self.chat.as_text(answer)) + end

    @cached_property
    def _end_of_turn(self) -> list[int]:
        return self.chat.end_of_turn(self._config.stop_ids)

    def _after_prefix(self, answer: str) -> str:
        """The answer as it follows the reply's prefix.

        A space comes between, unless the prefix ends in a character that takes none, such as an
        opening bracket or a line break.
        """
        prefix = self._options.reply_prefix
        is_tight = re.search(rf"[\n\t(\[{{$*{UNSPACED}]\Z", prefix)
        return ("" if is_tight else " ") + answer.strip()

    def _turns(self, style: Style, item: Item) -> list[Message]:
        """An item's own conversation. In plain text, each of its replies starts a line."""
        turns = []
        for message in self._task.earlier_turns(item):
            gap = "\n" if message["role"] == ASSISTANT and not self.chat.templated else ""
            turns.append(turn(message["role"], gap + message["content"]))
        return [*turns, turn(USER, self._message(style, item))]

    def _message(self, style: Style, item: Item) -> str:
        listed = by_letter(self._task.choices_of(item) if self._lists[style] else ())
        return self._task.message(self._templates[style], item, listed)

    def _trimmed(self, message: str) -> str:
        """The message without its trailing spaces, if the prompt is plain text."""
        return message if self.chat.templated else (message.rstrip(" ") or message)

    def _spaced(self, item: Item, message: str, answer: str) -> str:
        """The answer as it follows a trimmed message, in plain text."""
        is_choice = bool(self._task.choices_of(item))
        if is_choice or self._examples or not self.chat.raw:
            answer = answer.strip()
            gap = "" if message[-1].isspace() else " "
        else:
            gap = " " if _in_a_word(message[-1]) and _in_a_word(answer[:1]) else ""
        trailing_spaces = message.removeprefix(self._trimmed(message))
        if trailing_spaces:
            return (" " if is_choice else trailing_spaces) + answer.lstrip(" ")
        return gap + answer

    def _shot(self, style: Style, example: Example) -> list[Message]:
        """The turns of one few-shot example, ending with its answer."""
        item, solution = example
        *earlier, last = self._turns(style, item)
        message = last["content"]
        answer = self._written_target(item).strip()
        if style != Style.ANSWER:
            answer = solution or answer
        else:
            answer = self._choice_answers(item).get(answer, answer)
            if self._options.reply_prefix:
                answer = self._options.reply_prefix.rstrip(" ") + self._after_prefix(answer)
        if not self.chat.templated:
            answer = self._spaced(item, message, answer)
            message = self._trimmed(message)
        before = [earlier_turn for earlier_turn in earlier if earlier_turn["role"] != SYSTEM]
        return [*before, turn(USER, message), turn(ASSISTANT, answer)]


def _lists_choices(task: Task, style: Style) -> bool:
    return task.has_choices and (style != Style.ANSWER or task.match != "likelihood")


def _in_a_word(character: str) -> bool:
    """Whether a character is a letter or digit of a script that puts spaces between words.

    Chinese, Japanese, Thai and their neighbours do not.
    """
    return character.isalnum() and not re.match(f"[{UNSPACED}]", character)

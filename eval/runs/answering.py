"""How the items of a task are put to a model, and their records made."""

import hashlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from eval.methods import COT_TOKENS, VOTE, Method, Style, Voting
from eval.runs.batch import Batch, Likelihood, by_item, likeliest
from eval.runs.reading import grade
from eval.runs.rows import Record
from eval.tasks import Item, replies
from eval.tasks.prompts import Pair, Prompts
from jaxloop.defaults import ANSWER_TOKENS, token_budget
from jaxloop.errors import quote
from jaxloop.generation.generating import generate_each
from jaxloop.generation.sampling import Sampler
from jaxloop.generation.scheduler import Completion
from jaxloop.model.config import Config

logger = logging.getLogger(__name__)

# Whether a method reasons -> the name of its token budget, and the default.
_BUDGET = {False: ("max_new_tokens", ANSWER_TOKENS), True: ("cot_tokens", COT_TOKENS)}


class Size(NamedTuple):
    """What one item needs."""

    prompt_tokens: int
    scored: int = 0  # the tokens of its longest choice, if it is scored and not generated
    sequences: int = 1


class Answerer(ABC):
    """There is one for jaxloop's own prompts, and one for lm-evaluation-harness's."""

    @property
    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """As JSON values, whatever of its own decides the records."""

    @abstractmethod
    def prompt(self, style: Style, item: Item) -> str:
        """The exact text for the tokenizer."""

    @abstractmethod
    def size(self, style: Style, item: Item) -> Size:
        """Refuses an item that does not fit the context."""

    @abstractmethod
    def budget(self, style: Style, prompt_tokens: int) -> int:
        """The most tokens that a reply may have after a prompt of this length."""

    @abstractmethod
    def pairs(self, item: Item) -> list[Pair]:
        """What a search scores: the right answer, and then any wrong choices."""

    def spaced_pair(self, item: Item) -> Pair | None:
        """The right answer with a leading space, if it is free text after a raw prompt."""
        return None

    @abstractmethod
    def answer(self, batch: Batch) -> Iterator[list[Record]]:
        """The records, as their items are finished."""


class OwnAnswerer(Answerer):
    def __init__(
        self,
        prompts: Prompts,
        config: Config,
        budgets: dict[bool, int | None],  # as given, by whether a method reasons
        stops: list[str],
        voting: Voting,
    ) -> None:
        self._prompts, self._task, self._chat = prompts, prompts.task, prompts.chat
        self._config, self._budgets, self._stops, self._voting = config, budgets, stops, voting

    @property
    def settings(self) -> dict[str, Any]:
        budgets = {name: self._budgets[key] or usual for key, (name, usual) in _BUDGET.items()}
        return self._prompts.settings | budgets | ({"stop": self._stops} if self._stops else {})

    def prompt(self, style: Style, item: Item) -> str:
        return self._prompts.text(style, item)

    def size(self, style: Style, item: Item) -> Size:
        if self._prompts.is_scored(style):
            pairs = self.pairs(item)
            size = Size(len(pairs[0][0]), max(1, *(len(end) for _, end in pairs)), len(pairs))
        else:
            size = Size(len(self._chat.encode(self.prompt(style, item))))
        self._config.check_context(size.prompt_tokens, max(1, size.scored))
        return size

    def budget(self, style: Style, prompt_tokens: int) -> int:
        reasons = style != Style.ANSWER
        given, usual = self._budgets[reasons], _BUDGET[reasons][1]
        return token_budget(self._config, prompt_tokens, given, usual)

    def pairs(self, item: Item) -> list[Pair]:
        if not self._prompts.is_scored(Style.ANSWER):
            return [self._prompts.answer_pair(item, self._config.stop_ids)]
        choices = self._prompts.choice_pairs(item)
        return [choices.pop(str(item.target)), *choices.values()]

    def spaced_pair(self, item: Item) -> Pair | None:
        if not self._prompts.chat.raw or self._task.has_choices or str(item.target)[:1].isspace():
            return None
        return self.pairs(item._replace(target=f" {item.target}"))[0]

    def answer(self, batch: Batch) -> Iterator[list[Record]]:
        return self._score(batch) if batch.cell.scored else self._generate(batch)

    def warn_of_handicaps(self, methods: Sequence[Method]) -> None:
        """Warn of whatever would make one of these methods look worse than it is."""
        prompts, styles = self._prompts, {method.style for method in methods}
        items = [item for length in self._task.lengths for item in self._task.items(length)]
        direct = self.prompt(Style.ANSWER, items[0])
        reasoning = styles - {Style.ANSWER}
        if reasoning and not any(each.solution for each in prompts.examples):
            if any(prompts.templates[s] == prompts.templates[Style.ANSWER] for s in reasoning):
                logger.warning(
                    "Chain of thought gets the baseline's prompt. Give it a --cot-prompt."
                )
            elif prompts.examples:
                logger.warning("The shots have no worked solutions to show chain of thought.")
        if Style.ANSWER in styles and replies.opened_by(direct):
            logger.warning(
                "This model cannot answer without thinking: its chat template always opens a "
                "thought. Raise --max-new-tokens so that the thought can close, or use --raw."
            )
        longest = max((str(item.target) for item in items), key=len)
        size = len(self._chat.encode_after("", longest))
        if size > (self._budgets[False] or ANSWER_TOKENS):
            logger.warning(
                "The answer %s has %d tokens. Raise --max-new-tokens.", quote(longest, 40), size
            )

    def _score(self, batch: Batch) -> Iterator[list[Record]]:
        pairs = [[*self._prompts.choice_pairs(item).values()] for item in batch.items]

        def record(index: int, found: list[Likelihood]) -> Record:
            item = batch.items[index]
            answers, scores = self._prompts.answers(item), [each.log_probability for each in found]
            prediction, normalised = (
                likeliest(answers, scores, by_length=b) for b in (False, True)
            )
            by_text = self._task.match == "likelihood"
            return batch.scored(
                item,
                pairs[index],
                found,
                scores,
                prompt=self.prompt(Style.ANSWER, item),
                choices=list(self._task.choices_of(item)),
                reply=answers[prediction] if prediction else "",
                prediction=prediction,
                correct=prediction == item.target,
                correct_norm=normalised == item.target if by_text else None,
            )

        return ([record(*each) for each in ended.items()] for ended in batch.score(pairs))

    def _generate(self, batch: Batch) -> Iterator[list[Record]]:
        cell, voting, chat = batch.cell, self._voting, self._chat
        method, count = cell.method, cell.sequences
        prompts = [self.prompt(method.style, item) for item in batch.items]
        encoded = list(map(chat.encode, prompts))
        stops = [*self._stops, *self._prompts.next_example(method.style)]
        opened = max(map(replies.opened_by, prompts))

        def has_stopped(ids: list[int]) -> bool:
            return replies.stop_position(opened, chat.decode(ids), stops) is not None

        generated = generate_each(
            batch.model,
            [ids for ids in encoded for _ in range(count)],
            schedule=method.schedule,
            max_new_tokens=cell.budget,
            stop_ids=chat.stop_ids(self._config.stop_ids, stops),
            until=has_stopped if stops else None,
            sampler=Sampler(voting.temperature if method.name == VOTE else 0.0),
            seed=[seed_of(voting.seed, item.id, at) for item in batch.items for at in range(count)],
            batch_size=batch.size,
            stopwatch=batch.stopwatch,
        )

        def record(index: int, own: list[Completion]) -> Record:
            item, prompt = batch.items[index], prompts[index]
            texts, tokens = zip(*(self._cut(prompt, r.ids, stops) for r in own), strict=True)
            kept = list(map(Completion.cut, own, tokens))
            chains = [
                {"reply": text, "finish": "length" if size == cell.budget else "stop"}
                for text, size in zip(texts, tokens, strict=True)
            ]
            choices = list(self._task.choices_of(item)) or None
            graded = grade(self._task, method.name, item, choices, prompt, chains)
            fields = {"prompt": prompt, "choices": choices, **graded}
            return batch.generated(item, encoded[index], kept, **fields)

        finished = by_item(generated, [count] * len(prompts))
        return ([record(*each) for each in ended.items()] for ended in finished)

    def _cut(self, prompt: str, ids: list[int], stops: Sequence[str]) -> tuple[str, int]:
        """A reply's text and tokens up to its stop string, however far decoding ran past that."""

        def position(start: list[int]) -> int | None:
            return replies.stop_position(prompt, self._chat.decode(start), stops)

        ids, tokens = replies.without_overrun(ids, lambda start: position(start) is not None)
        return self._chat.decode(ids)[: position(ids)], tokens


def seed_of(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8])

"""An experiment, checked whole before any weights are read."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from eval.methods import (
    COT_TOKENS,
    DEFAULT_METHODS,
    VOTE,
    Method,
    Style,
    Voting,
    described,
    resolve_methods,
)
from eval.tasks import PLACEHOLDER, Item, Task
from eval.tasks.matching import matcher
from jaxloop.checkpoint.hf_config import read_config
from jaxloop.checkpoint.source import Source
from jaxloop.config import Config
from jaxloop.defaults import ANSWER_TOKENS, token_budget
from jaxloop.errors import InputError, quote, require_integer
from jaxloop.options import check_sampling
from jaxloop.schedule import Schedule
from jaxloop.tokenizer import Chat, load_tokenizer

logger = logging.getLogger(__name__)

MAX_CHAINS = 1_000
_BUDGET = {False: ("max_new_tokens", ANSWER_TOKENS), True: ("cot_tokens", COT_TOKENS)}


class Cell(NamedTuple):
    """One method on the items of one length."""

    method: Method
    length: int | None
    items: int
    prompt_tokens: int  # of the longest prompt
    budget: int
    chains: int  # the replies to each item

    @property
    def key(self) -> tuple[str, int | None]:
        return self.method.name, self.length


@dataclass(frozen=True)
class Experiment:
    task: Task
    source: Source
    config: Config
    chat: Chat
    templates: dict[Style, str]
    budgets: dict[bool, int | None]  # as given, by whether a method reasons
    voting: Voting
    among: frozenset[str | int] | None = None  # the ids of the items to answer, if not all
    cells: tuple[Cell, ...] = ()

    @classmethod
    def prepare(
        cls,
        task: Task,
        model: str | os.PathLike[str] | Source,
        *,
        revision: str | None = None,
        methods: Sequence[str] = DEFAULT_METHODS,
        loops: Sequence[str | Schedule] = (),
        max_new_tokens: int | None = None,
        cot_tokens: int | None = None,
        raw: bool = False,
        prompt: str | None = None,
        cot_prompt: str | None = None,
        counter_prompt: str | None = None,
        voting: Voting = Voting(),  # noqa: B008 (a tuple)
    ) -> Experiment:
        """The arguments are the flags of `jaxloop eval`.

        A budget that is given must fit the context; a default one is cut to fit.
        """
        if not isinstance(task, Task):
            raise InputError(f"The task must be an instance of eval.tasks.Task, not {quote(task)}.")
        _check_items(task)
        templates = _templates(task, raw, (prompt, cot_prompt, counter_prompt))
        voting = _checked(voting)
        source = Source.find(model, revision)
        config = read_config(source)
        resolved = resolve_methods(methods, loops, config.num_layers)
        if any(m.reasoning and templates[m.style] == templates[Style.ANSWER] for m in resolved):
            logger.warning("Chain of thought gets the baseline's prompt. Give it a --cot-prompt.")

        budgets = {
            reasons: None if given is None else require_integer("A token budget", given)
            for reasons, given in ((False, max_new_tokens), (True, cot_tokens))
        }
        chat = Chat(load_tokenizer(source), raw=raw)
        longest = max((str(i.target) for n in task.lengths for i in task.items(n)), key=len)
        if (size := len(chat.encode_after("", longest))) > (budgets[False] or ANSWER_TOKENS):
            logger.warning(
                "The answer %s has %d tokens. Raise --max-new-tokens.", quote(longest, 40), size
            )
        return cls(task, source, config, chat, templates, budgets, voting).of(resolved)

    def of(self, methods: Sequence[Method]) -> Experiment:
        """With a cell for each of these methods and each length."""
        cells: list[Cell] = []
        for length in reversed(self.task.lengths):  # the likeliest refusal comes first
            styles = dict.fromkeys(method.style for method in methods if any(self.items(length)))
            sizes = {style: self._sizes(style, length) for style in styles}
            cells[:0] = [
                Cell(m, length, *sizes[m.style], self._chains(m)) for m in methods if sizes
            ]
        return replace(self, cells=tuple(cells))

    def items(self, length: int | None) -> Iterator[Item]:
        return (i for i in self.task.items(length) if self.among is None or i.id in self.among)

    def only(self, keys: Iterable[tuple[str, int | None]]) -> Experiment:
        """With just the cells of these methods and lengths."""
        wanted = set(keys)
        return replace(self, cells=tuple(cell for cell in self.cells if cell.key in wanted))

    def prompt(self, style: Style, item: Item) -> str:
        """The exact text for the tokenizer."""
        message = self.templates[style].replace(PLACEHOLDER, self.task.shown(item))
        return self.chat.prompt(message, thinking=style != Style.ANSWER)

    @property
    def settings(self) -> dict[str, Any]:
        """As JSON values, all that decides the records, except the weights and their dtype."""
        return {
            "config": self.config.as_json(),
            "task": self.task.name,
            "match": self.task.match,
            **self.task.settings,
            **described(cell.method for cell in self.cells),
            "tokenizer": self.chat.fingerprint,
            "chat_template": self.chat.prompt("{message}"),
            **{style.value: template for style, template in self.templates.items()},
            **{name: self.budgets[key] or default for key, (name, default) in _BUDGET.items()},
            "budgets": {f"{c.method.style}, length {c.length}": c.budget for c in self.cells},
            "voting": self.voting._asdict(),
        }

    def _chains(self, method: Method) -> int:
        return self.voting.chains if method.name == VOTE else 1

    def _sizes(self, style: Style, length: int | None) -> tuple[int, int, int]:
        """The number of items, the tokens of their longest prompt, and their budget."""
        counts, reasons = [], style != Style.ANSWER
        for item in self.items(length):
            try:
                counts.append(len(self.chat.encode(self.prompt(style, item))))
                self.config.check_context(counts[-1], 1)  # at once, not after every long prompt
            except InputError as problem:
                raise InputError(f"Item {item.id}, {quote(item.input, 40)}: {problem}") from None
        budget = token_budget(self.config, max(counts), self.budgets[reasons], _BUDGET[reasons][1])
        return len(counts), max(counts), budget


def _templates(task: Task, raw: bool, given: Sequence[str | None]) -> dict[Style, str]:
    templates = {}
    for style, template in zip(Style, given, strict=True):
        if template is None:
            template = task.question if raw else task.template(style)
        if PLACEHOLDER not in template:
            raise InputError(f"The prompt {quote(template)} needs {PLACEHOLDER} for the item.")
        templates[style] = template
    return templates


def _checked(voting: Voting) -> Voting:
    check_sampling(voting.temperature, None, None)
    chains = require_integer("The number of votes", voting.chains, most=MAX_CHAINS)
    return Voting(chains, float(voting.temperature), require_integer("seed", voting.seed, least=0))


def _check_items(task: Task) -> None:
    """A user's own task may yield what a run folder could not hold."""
    seen, key = set[str | int](), matcher(task.match).key
    for length in task.lengths or [None]:
        before = len(seen)
        for item in task.items(length):
            kinds = (str | int, type(length), str, str | int | float)
            if not isinstance(item, Item) or not all(map(isinstance, item, kinds)):
                raise InputError(f"The task gave {quote(item)}, not an Item of plain values.")
            if item.id in seen or item.length != length:
                problem = "twice" if item.id in seen else f"among those of length {length}"
                raise InputError(f"The task gave the item {quote(item.id)} {problem}.")
            key(item.target)
            seen.add(item.id)
        if len(seen) == before:
            raise InputError(f"The task has no items of length {length}.")
    task.read("", reasoning=False, cut_off=False)  # which makes its matcher

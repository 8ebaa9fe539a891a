"""An experiment, checked whole before any weights are read."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from eval.methods import COT_TOKENS, METHODS, Method, resolve_methods
from eval.tasks import Item, Task
from jaxloop.checkpoint.hf_config import read_config
from jaxloop.checkpoint.source import Source
from jaxloop.config import Config
from jaxloop.defaults import ANSWER_TOKENS, token_budget
from jaxloop.tokenizer import Chat, load_tokenizer

_BUDGET = {False: "max_new_tokens", True: "cot_tokens"}  # by whether a method reasons


class Cell(NamedTuple):
    """One method on the items of one length."""

    method: Method
    length: int
    items: int
    prompt_tokens: int  # of the longest prompt
    budget: int


@dataclass(frozen=True)
class Experiment:
    task: Task
    source: Source
    config: Config
    chat: Chat
    cells: tuple[Cell, ...]
    budgets: dict[str, int]  # as given, or else the defaults before any cut

    @classmethod
    def prepare(
        cls,
        task: Task,
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        methods: Sequence[str] = METHODS,
        loops: Sequence[str] = (),
        max_new_tokens: int | None = None,
        cot_tokens: int | None = None,
    ) -> Experiment:
        """A budget that is given must fit the context; a default one is cut to fit."""
        budgets = {False: (max_new_tokens, ANSWER_TOKENS), True: (cot_tokens, COT_TOKENS)}
        source = Source.find(model, revision)
        config = read_config(source)
        resolved = resolve_methods(methods, loops, config.num_layers)
        chat = Chat(load_tokenizer(source))

        sizes: dict[tuple[int, bool], tuple[int, int, int]] = {}
        for length in sorted(task.lengths, reverse=True):  # the likeliest refusal comes first
            for reasoning in sorted({method.reasoning for method in resolved}, reverse=True):
                given, default = budgets[reasoning]
                counts = []
                for item in task.items(length):
                    counts.append(len(chat.encode(_prompt(task, chat, item, reasoning))))
                    config.check_context(counts[-1])  # at once, not after every long prompt
                budget = token_budget(config, max(counts), given, default)
                sizes[length, reasoning] = len(counts), max(counts), budget
        cells = tuple(
            Cell(method, length, *sizes[length, method.reasoning])
            for length in task.lengths
            for method in resolved
        )
        asked = {_BUDGET[kind]: int(given or default) for kind, (given, default) in budgets.items()}
        return cls(task, source, config, chat, cells, asked)

    def prompt(self, cell: Cell, item: Item) -> str:
        return _prompt(self.task, self.chat, item, cell.method.reasoning)

    @property
    def settings(self) -> dict[str, Any]:
        """As JSON values, all that decides the records, except the weights and their dtype."""
        cut: dict[str, dict[str, int]] = {f"{name}_by_length": {} for name in self.budgets}
        for cell in self.cells:
            cut[f"{_BUDGET[cell.method.reasoning]}_by_length"][str(cell.length)] = cell.budget
        return {
            "config": asdict(self.config) | {"stop_ids": list(self.config.stop_ids)},
            **self.task.settings,
            "methods": list(dict.fromkeys(cell.method.name for cell in self.cells)),
            **self.budgets,
            **cut,
            "tokenizer": self.chat.fingerprint,
            "chat_template": self.chat.prompt("{message}"),
        }


def _prompt(task: Task, chat: Chat, item: Item, reasoning: bool) -> str:
    return chat.prompt(task.message(item, reasoning=reasoning))

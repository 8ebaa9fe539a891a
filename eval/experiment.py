"""An experiment, checked whole before any weights are read."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from eval.methods import (
    BASELINE,
    DEFAULT_METHODS,
    VOTE,
    Cell,
    Method,
    Style,
    Voting,
    described,
    resolve_methods,
)
from eval.runs.models import AnyModel, ModelSource
from eval.tasks import Item, Task, by_letter
from eval.tasks.harness import HarnessTask
from eval.tasks.matching import BY_PROBABILITY, matcher
from eval.tasks.prompts import Prompts, templates_for
from jaxloop.checkpoint.tokenizer import Chat
from jaxloop.errors import InputError, quote, require_integer, require_list
from jaxloop.model.config import Config
from jaxloop.schedule import Schedule
from jaxloop.utils.options import check_sampling

if TYPE_CHECKING:
    from eval.runs.answering import Answerer

logger = logging.getLogger(__name__)

MAX_CHAINS = 1_000


@dataclass(frozen=True)
class Experiment:
    """A task, a model and the methods to compare. Make one with `prepare`, and `run` it."""

    task: Task
    source: ModelSource
    config: Config
    chat: Chat
    answerer: Answerer
    voting: Voting
    among: frozenset[str | int] | None = None  # the ids of the items to answer, if not all
    cells: tuple[Cell, ...] = ()

    @classmethod
    def prepare(
        cls,
        task: Task,
        model: AnyModel,
        *,
        revision: str | None = None,
        methods: Sequence[str] | None = None,
        loops: Sequence[str | Schedule] = (),
        max_new_tokens: int | None = None,
        cot_tokens: int | None = None,
        raw: bool = False,
        prompt: str | None = None,
        cot_prompt: str | None = None,
        counter_prompt: str | None = None,
        stop: Sequence[str] = (),
        voting: Voting = Voting(),  # noqa: B008 (a tuple)
        tokenizer: Any = None,
    ) -> Experiment:
        """Check the task, the prompts and the methods against a model, without reading weights.

        Args:
            task: An instance of `eval.tasks.Task`.
            model: A hub id, a folder or a `jaxloop.Model`.
            revision: A branch, tag or commit of a hub id.
            methods: Some of baseline, loop, cot, cot-counter, cot-vote and cot-loop; by default
                the first three, or the first two for a task of lm-evaluation-harness.
            loops: The schedules that loop and cot-loop run; by default `layer:25%:50%x2`.
            max_new_tokens: The token budget of a direct answer. A budget that is given must fit
                the context, and a default one is cut to fit.
            cot_tokens: The token budget of a chain of thought.
            raw: Apply no chat template, and add no instruction.
            prompt: For baseline and loop, in place of the task's, with `{input}` for the item.
            cot_prompt: The same for cot, cot-vote and cot-loop.
            counter_prompt: The same for cot-counter.
            stop: Strings that end a reply.
            voting: How cot-vote samples its chains.
            tokenizer: A transformers tokenizer, in place of the checkpoint's.

        Returns:
            The experiment, for `eval.runner.run`.

        Example:
            >>> from eval.tasks.addition import Addition
            >>> experiment = Experiment.prepare(Addition([1], samples=2), model, loops=["model:x2"])
            >>> [cell.method.name for cell in experiment.cells]
            ['baseline', 'model:x2', 'cot']
        """
        if not isinstance(task, Task):
            raise InputError(f"The task must be an instance of eval.tasks.Task, not {quote(task)}.")
        _check_items(task)
        given = prompt, cot_prompt, counter_prompt
        templates, stops, voting = templates_for(task, raw, given), _stops(stop), _checked(voting)
        budgets = {
            reasons: None if budget is None else require_integer("A token budget", budget)
            for reasons, budget in ((False, max_new_tokens), (True, cot_tokens))
        }
        if methods is None:
            methods = (BASELINE, "loop") if isinstance(task, HarnessTask) else DEFAULT_METHODS
        source = ModelSource.of(model, revision, tokenizer)
        config = source.config
        resolved = resolve_methods(methods, loops, config.num_layers)
        config.check_routing(any(method.schedule.reuses_routing for method in resolved))

        answerer: Answerer  # its modules import JAX, so a bad flag is refused first
        if isinstance(task, HarnessTask):
            task.refuse_other_prompts(resolved, given, raw)
            from eval.harness.answering import HarnessAnswerer

            answerer = HarnessAnswerer(task, source, budgets[False], stops)
            chat = answerer.back_end.chat
        else:
            from eval.runs.answering import OwnAnswerer

            chat = Chat(source.tokenizer, raw=raw, context=config.context_length)
            answerer = OwnAnswerer(Prompts(task, chat, templates), config, budgets, stops, voting)
            answerer.warn_of_handicaps(resolved)
        return cls(task, source, config, chat, answerer, voting).of(resolved)

    def of(self, methods: Sequence[Method]) -> Experiment:
        """With a cell for each of these methods and each length."""
        cells: list[Cell] = []
        for length in reversed(self.task.lengths):  # the longest is the likeliest to be refused
            styles = {method.style: method for method in methods if any(self.items(length))}
            by_style = {style: self._cell(method, length) for style, method in styles.items()}
            cells[:0] = [self._for(method, by_style[method.style]) for method in methods if styles]
        return replace(self, cells=tuple(cells))

    def items(self, length: int | None) -> Iterator[Item]:
        return (i for i in self.task.items(length) if self.among is None or i.id in self.among)

    def only(self, keys: Iterable[tuple[str, int | None]]) -> Experiment:
        """With just the cells of these methods and lengths."""
        wanted = set(keys)
        return replace(self, cells=tuple(cell for cell in self.cells if cell.key in wanted))

    def prompt(self, style: Style, item: Item) -> str:
        """The exact text for the tokenizer."""
        return self.answerer.prompt(style, item)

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
            "digests": self.chat.digests,
            **self.answerer.settings,
            "budgets": {f"{c.method.style}, length {c.length}": c.budget for c in self.cells},
            "voting": self.voting._asdict(),
        }

    def _for(self, method: Method, cell: Cell) -> Cell:
        sequences = self.voting.chains if method.name == VOTE else cell.sequences
        return cell._replace(method=method, sequences=sequences)

    def _cell(self, method: Method, length: int | None) -> Cell:
        sizes = []
        for item in self.items(length):
            try:
                sizes.append(self.answerer.size(method.style, item))
            except InputError as problem:
                raise InputError(f"Item {item.id}, {quote(item.input, 40)}: {problem}") from None
        longest, scored, sequences = map(max, zip(*sizes, strict=True))
        generates = not all(size.scored for size in sizes)
        budget = self.answerer.budget(method.style, longest) if generates else 0
        return Cell(method, length, len(sizes), longest, budget, sequences, scored)


def _stops(given: Sequence[str]) -> list[str]:
    stops = require_list("stop", given)
    for stop in stops:
        if not isinstance(stop, str) or not stop:
            raise InputError(f"A stop string must be some text, not {quote(stop)}.")
        if "\\n" in stop:
            logger.warning("--stop %s has a backslash and an n. For a line break, type one.", stop)
    return sorted(set(stops))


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
            letters = by_letter(task.choices_of(item))
            if task.match in BY_PROBABILITY and item.target not in letters:
                raise InputError(
                    f"Under {task.match}, the target of item {quote(item.id)} must be the letter "
                    "of one of its `choices_of`."
                )
            seen.add(item.id)
        if len(seen) == before:
            raise InputError(f"The task has no items of length {length}.")
    task.read("", reasoning=False, cut_off=False)  # which makes its matcher

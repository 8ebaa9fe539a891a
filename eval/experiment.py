"""`Experiment`: a task, a model and some methods, all checked before any weights are read."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from eval.grades import Grader
from eval.grading import BY_PROBABILITY, match_name, rule_of
from eval.grading.rule import accepted
from eval.methods import (
    BASELINE,
    DEFAULT_METHODS,
    Cell,
    Method,
    Style,
    Voting,
    described,
    resolve_methods,
    with_controls,
)
from eval.models import AnyModel, ModelSource
from eval.naming import Naming
from eval.tasks import Item, Task, by_letter
from eval.tasks.data import Data
from eval.tasks.harness import HarnessTask
from eval.tasks.prompter import Prompter
from eval.tasks.prompts import PromptOptions, TemplatePrompter, templates_for
from jaxloop import Config
from jaxloop.checkpoint.tokenizer import Chat
from jaxloop.errors import InputError, quote, require_integer, require_list
from jaxloop.schedule import Schedule, at_passes
from jaxloop.utils.options import check_sampling

logger = logging.getLogger(__name__)

MAX_CHAINS = 1_000
_SHOWN_CHARACTERS = 1_000  # of each end of the first item's prompt


@dataclass(frozen=True)
class Experiment:
    """A task, a model and the methods to compare. Make one with `prepare`, and `run` it."""

    task: Task
    source: ModelSource
    config: Config
    prompter: Prompter
    grader: Grader
    voting: Voting
    among: frozenset[str | int] | None = None  # the ids of the items to answer, if not all
    cells: tuple[Cell, ...] = ()
    naming: Naming = field(default_factory=Naming)

    @classmethod
    def prepare(
        cls,
        task: Task,
        model: AnyModel,
        *,
        revision: str | None = None,
        methods: Sequence[str] | None = None,
        loops: Sequence[str | Schedule] = (),
        passes: Sequence[int] | None = None,
        max_new_tokens: int | None = None,
        cot_tokens: int | None = None,
        raw: bool = False,
        prompt: str | None = None,
        cot_prompt: str | None = None,
        counter_prompt: str | None = None,
        system: str | None = None,
        reply_prefix: str | None = None,
        stop: Sequence[str] = (),
        voting: Voting = Voting(),  # noqa: B008 (a tuple)
        tokenizer: Any = None,
    ) -> Experiment:
        """Check the task, the prompts and the methods against a model, without reading weights.

        Args:
            task: An instance of `eval.tasks.Task`.
            model: A hub id, a folder or a `jaxloop.Model`.
            revision: A branch, tag or commit of a hub id.
            methods: Some of baseline, loop, cot, cot-counter, cot-vote, cot-loop and cot-loop-vote;
                by default the first three, without cot where nothing would ask for reasoning.
            loops: The schedules that the looped methods run; by default `layer:25%:50%x2`.
            passes: Run each loop at each of these numbers of passes.
            max_new_tokens: The token limit of a direct answer. A limit that is given must fit
                the context, and a default one is cut to fit.
            cot_tokens: The token limit of a chain of thought.
            raw: Apply no chat template, and add no instruction.
            prompt: The prompt of baseline and loop, in place of the task's, with `{input}` for the
                item and `{name}` for a file's column.
            cot_prompt: The same for cot, and for its votes and loops.
            counter_prompt: The same for cot-counter.
            system: A system prompt.
            reply_prefix: The start of every direct reply, such as `The answer is`.
            stop: Strings that end a reply.
            voting: How a vote samples its chains.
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
        templates = {Style.ANSWER: prompt, Style.REASON: cot_prompt, Style.COUNTER: counter_prompt}
        task = task.with_templates([*templates.values()])
        _check_items(task)
        prompting = PromptOptions(
            templates=templates,
            system=system,
            reply_prefix=reply_prefix or "",
            max_new_tokens=_checked_limit(max_new_tokens),
            cot_tokens=_checked_limit(cot_tokens),
            stops=_checked_stops(stop),
            voting=_checked_voting(voting),
        )
        templates_for(task, raw, templates)  # refuses a bad template before any download
        if methods is None:
            is_shown_how = any(example.solution for example in task.worked_examples())
            can_reason = (not raw or cot_prompt or is_shown_how) and not isinstance(
                task, HarnessTask
            )
            methods = DEFAULT_METHODS if can_reason else (BASELINE, "loop")
        source = ModelSource.of(model, revision, tokenizer)
        config = source.config
        loops = require_list("loops", loops)
        schedules = at_passes(loops, passes, config) if loops or passes is not None else []
        resolved = with_controls(resolve_methods(methods, schedules, config.stack))
        config.check_routing(any(method.schedule.reuses_routing for method in resolved))
        resolved = [_recognising(task, method) for method in resolved]
        for method in resolved:
            method.schedule.require_its_model(source.fingerprints)

        prompter: Prompter
        if isinstance(task, HarnessTask):
            task.refuse_other_prompts(resolved, [*templates.values(), reply_prefix], raw)
            from eval.harness.prompts import HarnessPrompter  # which imports the harness and JAX

            prompter = HarnessPrompter(task, source, prompting)
        else:
            chat = Chat(source.tokenizer, raw=raw, context=config.context_length)
            prompter = TemplatePrompter(task, chat, config, prompting)
            prompter.warn_of_handicaps(resolved)
        grader = Grader(task, prompting.reply_prefix)
        experiment = cls(task, source, config, prompter, grader, prompting.voting).of(resolved)
        experiment = replace(experiment, naming=Naming.of(resolved, schedules))
        if isinstance(task, Data):
            experiment._show_first_item()
        return experiment

    def of(self, methods: Sequence[Method]) -> Experiment:
        """A copy of the experiment with one cell for each length and each of these methods."""
        cells: list[Cell] = []
        for length in reversed(self.task.lengths):  # the longest is the likeliest to be refused
            if items := list(self.items(length)):
                cells = self._cells_for(methods, items) + cells
        return replace(self, cells=tuple(cells))

    @property
    def chat(self) -> Chat:
        return self.prompter.chat

    @property
    def seed(self) -> int:
        """The seed from which replies are sampled."""
        return self.task.seed if isinstance(self.task, HarnessTask) else self.voting.seed

    def items(self, length: int | None) -> Iterator[Item]:
        items = self.task.items(length)
        return (item for item in items if self.among is None or item.id in self.among)

    def only(self, keys: Iterable[tuple[str, int | None]]) -> Experiment:
        """A copy of the experiment with only these cells, each named by its method and length."""
        wanted = set(keys)
        return replace(self, cells=tuple(cell for cell in self.cells if cell.key in wanted))

    def prompt(self, style: Style, item: Item) -> str:
        """The exact text for the tokenizer."""
        return self.prompter.text(style, item)

    @property
    def settings(self) -> dict[str, Any]:
        """Everything that decides the records, except the weights and their dtype, as JSON."""
        token_limits = {
            f"{cell.method.style}, length {cell.length}": cell.token_limit for cell in self.cells
        }
        return {
            "config": self.config.as_json(),
            "task": self.task.name,
            "match": match_name(self.task.match),
            **self.task.settings,
            **described(cell.method for cell in self.cells),
            "tokenizer": self.chat.fingerprint,
            "digests": self.chat.digests,
            **self.prompter.settings,
            "budgets": token_limits,
            "voting": self.voting._asdict(),
        }

    def _cells_for(self, methods: Sequence[Method], items: Sequence[Item]) -> list[Cell]:
        """One cell for each method, on these items of one length."""
        # Methods of one style share their prompts and token limit, so each style is measured once.
        styles = {method.style: method for method in methods}
        measured = {style: self._measured_cell(method, items) for style, method in styles.items()}
        cells = []
        for method in methods:
            sequences = max(self._sequences(method, item) for item in items)
            cells.append(measured[method.style]._replace(method=method, sequences=sequences))
        return cells

    def _sequences(self, method: Method, item: Item) -> int:
        """How many sequences an item takes: one for each scored choice, or else for each reply."""
        answers = self.prompter.encoded(method.style, item).answers
        return len(answers) or self.prompter.chains(method, item)

    def _measured_cell(self, method: Method, items: Sequence[Item]) -> Cell:
        """A cell with the token counts of these items. Refuses an item that does not fit."""
        requests = []
        for item in items:
            try:
                requests.append(self.prompter.encoded(method.style, item))
            except InputError as problem:
                raise InputError(f"Item {item.id}, {quote(item.input, 40)}: {problem}") from None
        longest = max(len(ids) for request in requests for ids in request.prompts)
        answer_lengths = (max(1, len(ids)) for request in requests for ids in request.answers)
        longest_answer = max(answer_lengths, default=0)
        generates = not all(request.answers for request in requests)
        token_limit = self.prompter.token_limit(method.style, longest) if generates else 0
        return Cell(
            method=method,
            length=items[0].length,
            items=len(items),
            prompt_tokens=longest,
            token_limit=token_limit,
            sequences=1,
            scored=longest_answer,
        )

    def _show_first_item(self) -> None:
        item = next(self.items(None))
        method = self.cells[0].method
        prompt = self.prompt(method.style, item)
        if len(prompt) > 3 * _SHOWN_CHARACTERS:
            prompt = f"{prompt[:_SHOWN_CHARACTERS]}\n[...]\n{prompt[-_SHOWN_CHARACTERS:]}"
        printable = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", prompt)
        quoted = "\n".join(f"  | {line}" for line in printable.rstrip("\n").split("\n"))
        choice = by_letter(self.task.choices_of(item)).get(str(item.target))
        target = quote(item.target, 200)
        if choice:
            target += f", which is {quote(choice, 200)}"
        logger.warning(
            "The first item, as %s gets it:\n%s\nIts target is %s, under --match %s.",
            method.name,
            quoted,
            target,
            match_name(self.task.match),
        )


def _recognising(task: Task, method: Method) -> Method:
    """The method, with the hashes that the records of the items it was fitted on have here."""
    fitted_on = method.schedule.fitted_on
    if fitted_on is None:
        return method
    items = [item for length in task.lengths for item in task.items(length)]
    seen = [task.hash_of(item) for item in items if task.is_among(item, fitted_on.items)]
    if len(seen) == len(items):
        raise InputError(
            f"{method.schedule.file or method.name} was fitted or chosen on every one of these "
            "items, so they cannot test it. Raise --samples, or give other items."
        )
    fitted_on = fitted_on._replace(items=fitted_on.items.union(seen))
    return method._replace(schedule=replace(method.schedule, fitted_on=fitted_on))


def _checked_limit(token_limit: int | None) -> int | None:
    return None if token_limit is None else require_integer("A token limit", token_limit)


def _checked_stops(given: Sequence[str]) -> list[str]:
    stops = require_list("stop", given)
    for stop in stops:
        if not isinstance(stop, str) or not stop:
            raise InputError(f"A stop string must be some text, not {quote(stop)}.")
        if "\\n" in stop:
            logger.warning("--stop %s has a backslash and an n. For a line break, type one.", stop)
    return list(dict.fromkeys(stops))


def _checked_voting(voting: Voting) -> Voting:
    check_sampling(voting.temperature, None, None)
    chains = require_integer("The number of votes", voting.chains, most=MAX_CHAINS)
    return Voting(chains, float(voting.temperature), require_integer("seed", voting.seed, least=0))


def _check_items(task: Task) -> None:
    """Refuse items that a run folder could not hold, which a user's own task may yield."""
    seen: set[str | int] = set()
    answer_key = rule_of(task.match).key
    for length in task.lengths or [None]:
        seen_before = len(seen)
        field_types = (str | int, type(length), str, str | int | float | list)  # of an Item
        for item in task.items(length):
            if not isinstance(item, Item) or not all(map(isinstance, item, field_types)):
                raise InputError(f"The task gave {quote(item)}, not an Item of plain values.")
            if item.id in seen or item.length != length:
                problem = "twice" if item.id in seen else f"among those of length {length}"
                raise InputError(f"The task gave the item {quote(item.id)} {problem}.")
            right_answers = [answer_key(answer) for answer in accepted(item.target)]
            if not right_answers:
                raise InputError(f"The task gave the item {quote(item.id)} no target.")
            letters = by_letter(task.choices_of(item))
            if task.match in BY_PROBABILITY and str(item.target) not in letters:
                raise InputError(
                    f"Under {task.match}, the target of item {quote(item.id)} must be the letter "
                    "of one of its `choices_of`."
                )
            seen.add(item.id)
        if len(seen) == seen_before:
            raise InputError(f"The task has no items of length {length}.")
    task.read("", reasoning=False, cut_off=False)  # builds the task's rule now, in case that fails

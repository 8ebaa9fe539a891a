"""The user's own prompts and answers, as a task."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from eval import files
from eval.files import Dataset, Rows, Sample, answers, choices
from eval.files.columns import Options
from eval.grading import RULES, Match
from eval.grading.choice import ChoiceRule, is_letter, listed_in
from eval.grading.rule import accepted
from eval.tasks import MAX_SHOTS, Example, Item, Task, as_lines, by_letter, item_hash, letter
from eval.tasks.generated import Dice
from eval.tasks.templates import PLACEHOLDER, filled, names_in
from jaxloop.checkpoint.conversation import Message
from jaxloop.defaults import FILE_ANSWER_TOKENS
from jaxloop.errors import InputError, quote, require_integer, require_list
from jaxloop.utils.options import require_choice

logger = logging.getLogger(__name__)

# Choices are shuffled if a file has at least this many rows, all with the right one in one place.
_FEWEST_TO_SHUFFLE = 10
_TEST = "test-"  # opens the id of each item of a test file


class ReadAsFile(Task):
    """A task whose replies are read as those of a data file are.

    If all its answers are letters, a reply may also give the text that the prompt lists for one.
    """

    def choices_listed_in(self, prompt: str) -> dict[str, str]:
        listed = listed_in(prompt) if self._has_letters else {}
        return listed if len(listed) > 1 else {}

    @cached_property
    def _has_letters(self) -> bool:
        return self.match == "choice" and all(map(is_letter, self.choices))


class Data(ReadAsFile):
    """The rows of a file, or a list of dicts, as a task. Their ids count from 0.

    Args:
        data: The path of a CSV, TSV, JSON, JSONL or Parquet file, or a list of dicts.
        prompt_column: A name, a dotted path such as `question.stem`, or several with commas
            between. By default one of the usual names.
        answer_column: The same for the answers.
        choices_column: One column with a list, several as in `A,B,C,D`, or `none`.
        distractors: The columns of the wrong choices, where the answer is the right one's text.
        first_index: 0 or 1: what answers that are indices count from.
        columns: The names for a table with no header.
        labels: The names of the classes, in order, where the answers are their numbers.
        match: A rule's name, such as `numeric`, or a function of a reply and its target. By
            default what the answers suit.
        samples: Take only this many items.
        shots: Worked examples before every item. They are the first rows, and the items follow.
        shots_from: Another file or list, whose first rows are the shots.
        seed: The seed for shuffling choices.
        templates: As in `with_templates`, which `Experiment.prepare` calls.

    Example:
        >>> (item,) = Data([{"prompt": "1 + 1 =", "answer": 2}]).items(None)
        >>> item.input, item.target
        ('1 + 1 =', '2')
    """

    answer_tokens = FILE_ANSWER_TOKENS

    def __init__(
        self,
        data: Rows,
        *,
        prompt_column: str | None = None,
        answer_column: str | None = None,
        choices_column: str | None = None,
        distractors: str | Sequence[str] | None = None,
        first_index: int | None = None,
        columns: str | Sequence[str] | None = None,
        labels: str | Sequence[str] | None = None,
        match: Match | None = None,
        samples: int | None = None,
        shots: int = 0,
        shots_from: Rows | None = None,
        seed: int = 0,
        templates: Sequence[str | None] = (),
    ) -> None:
        self._shots = require_integer("shots", shots, 0, MAX_SHOTS)
        self._limit = None if samples is None else require_integer("samples", samples)
        self._seed = require_integer("seed", seed, least=0)
        if match is not None and not callable(match):
            require_choice("matching", match, (*RULES,))
        if first_index is not None:
            require_integer("first_index", first_index, 0, 1)
        if shots_from is not None and not shots:
            raise InputError("--shots-from needs --shots, the number of its rows to show.")
        if distractors and choices_column:
            raise InputError("Give either --distractors or --choices-column.")
        self._data = _rereadable(data)
        self._shots_from = None if shots_from is None else _rereadable(shots_from)
        self._test_data: Rows | None = None
        self._flags = ""  # that would name the columns, as last reported
        wrong = distractors if isinstance(distractors, str | None) else ",".join(distractors)
        given = Options(
            prompt_column,
            choices_column,
            wrong,
            answer_column,
            _names("columns", columns, "prompt,A,B,C,D,answer"),
            _names("labels", labels, "negative,positive"),
            first_index,
            match,
        )
        self._load(_with_templates(given, templates))

    def with_templates(self, templates: Sequence[str | None]) -> Self:
        options = _with_templates(self._options, templates)
        if options == self._options:
            return self
        task = copy(self)
        task._load(options)
        return task

    def with_test_data(self, data: Rows) -> Self:
        """The task with these rows too, as the items that a tuning holds out."""
        task = copy(self)
        task._test_data = _rereadable(data)
        task._load(self._options)
        return task

    @property
    def settings(self) -> dict[str, Any]:
        rows = [(item.input, item.target, *self.choices_of(item)) for item in self._items]
        digest = hashlib.sha256(json.dumps(rows).encode()).hexdigest()
        settings = {"data": files.name_of(self._data), "data_digest": digest[:16]}
        if self.has_choices:
            return settings
        basis_name = "choices" if self.match == "choice" else "answer_lines"
        return settings | {basis_name: self.rule.basis}

    @property
    def choices(self) -> Iterator[str]:
        yield from () if self.choices_of(self._all[0]) else self._labels
        yield from (str(answer) for item in self._all for answer in accepted(item.target))

    def items(self, length: None) -> Iterator[Item]:
        return iter(self._items)

    def choices_of(self, item: Item) -> Sequence[str]:
        return self._samples[item.id].choices

    def wordings_of(self, item: Item) -> Sequence[str]:
        return [self._samples[item.id].identity]

    def solution_of(self, item: Item) -> str | None:
        sample = self._samples[item.id]
        if sample.solution or not sample.explanation:
            return sample.solution
        answer = str(accepted(item.target)[0])
        is_marked = answers.marked_answer(sample.explanation) == answer
        return sample.explanation if is_marked else f"{sample.explanation}\n{answer}"

    def is_for_testing(self, item: Item) -> bool:
        return str(item.id).startswith(_TEST)

    def worked_examples(self) -> Sequence[Example]:
        return self._examples

    def earlier_turns(self, item: Item) -> Sequence[Message]:
        return self._samples[item.id].question.earlier

    def shows_item(self, template: str) -> bool:
        named = self._samples[0].question.cells.keys() & names_in(template)
        return bool(named) or super().shows_item(template)

    def message(self, template: str, item: Item, listed: Mapping[str, str]) -> str:
        sample = self._samples[item.id]
        names = names_in(template)
        values = dict(sample.question.cells)
        columns = self._choice_columns
        # Choices are added after the question, unless the prompt or the template shows them.
        unlisted = (
            {} if choices.are_listed(sample.choices, sample.question.prompt) else dict(listed)
        )
        if len(columns) == 1 and columns[0] in names:
            values[columns[0]] = "\n".join(as_lines(by_letter(sample.choices)))
            unlisted = {}
        for position, column in enumerate(columns):
            if len(columns) > 1 and column in names:
                values[column] = sample.choices[position] if position < len(sample.choices) else ""
                unlisted.pop(letter(position), None)
        if PLACEHOLDER not in template:
            return "\n".join([filled(template, values), *as_lines(unlisted)])
        values["input"] = "\n".join([sample.question.text(without=names), *as_lines(unlisted)])
        return filled(template, values)

    def _load(self, options: Options) -> None:
        """Read the data with these options, and divide its rows into shots and items."""
        self._options = options
        for cached in ("rule", "_has_letters"):
            vars(self).pop(cached, None)
        dataset = files.read(self._data, options)
        self.match, self._labels = dataset.match, dataset.labels
        self._choice_columns = dataset.choice_columns
        # Only the direct prompt says what the classes mean, so the other methods ask it too.
        self.question = (options.prompt if dataset.labels else None) or Task.question
        if isinstance(self._data, str | os.PathLike) and dataset.flags != self._flags:
            logger.info("Reading %s with %s.", Path(self._data).name, dataset.flags)
        self._flags = dataset.flags
        self._samples: dict[str | int, Sample] = {}
        self._all = candidates = self._add(dataset, "")

        def add_other(data: Rows, id_prefix: str) -> list[Item]:
            other = files.read(data, options._replace(match=self.match), dataset.answer_format)
            return self._add(other, id_prefix)

        if self._shots_from is None:
            shots, candidates = self._all[: self._shots], self._all[self._shots :]
        else:
            shots = add_other(self._shots_from, "shot-")[: self._shots]
            if len(shots) < self._shots:
                name = files.name_of(self._shots_from)
                raise InputError(
                    f"--shots {self._shots} needs as many rows; {name} has {len(shots)}."
                )
        self._examples = [Example(shot, self._samples[shot.id].solution) for shot in shots]
        unseen = self._without_shots(candidates)
        if not unseen:
            rows = len(self._all)
            raise InputError(f"--shots {self._shots} leaves none of the {rows} rows as items.")
        if repeated := len(candidates) - len(unseen):
            logger.info("%d rows are also shots, and so are not items.", repeated)
        self._items = unseen[: self._limit]
        if self._test_data is not None:
            tests = add_other(self._test_data, _TEST)
            self._all = [*self._all, *tests]
            self._items += self._without_shots(tests)[: self._limit]
        self.result = Task.result
        if self.match == "choice" and not self.has_choices:
            self._offer_the_answers()

    def _without_shots(self, items: list[Item]) -> list[Item]:
        shown = {item_hash(shot.input, self.choices_of(shot)) for shot, _ in self._examples}
        if not shown:
            return items
        return [item for item in items if item_hash(item.input, self.choices_of(item)) not in shown]

    def _offer_the_answers(self) -> None:
        """Name the possible answers in the instruction, if they are few and a prompt omits one."""
        classes = {ChoiceRule.key(answer): answer.strip().casefold() for answer in self.choices}
        if 1 < len(classes) <= answers.MOST_CLASSES and not self._has_letters:
            patterns = [re.compile(rf"\b{re.escape(name)}\b", re.I) for name in classes.values()]
            if not all(pattern.search(item.input) for item in self._all for pattern in patterns):
                *others, last = sorted(classes.values(), reverse=classes.keys() == {"yes", "no"})
                self.result = f"{', '.join(others)} or {last}"

    def _add(self, dataset: Dataset, id_prefix: str) -> list[Item]:
        """Keep a file's samples, with their choices in the order shown, and return its items."""
        samples = dataset.samples
        from_the_start = {sample.right for sample in samples}
        from_the_end = {len(sample.choices) - sample.right for sample in samples}
        is_in_one_place = len(from_the_start) == 1 or len(from_the_end) == 1
        is_fixed = len(samples) >= _FEWEST_TO_SHUFFLE and is_in_one_place
        items = []
        for index, sample in enumerate(samples):
            may_move = is_fixed and not choices.refer_to_each_other(sample.choices)
            if dataset.is_unordered or may_move:
                sample = self._shuffled(sample)
            id = f"{id_prefix}{index}" if id_prefix else index
            target = letter(sample.right) if sample.choices else sample.target
            items.append(Item(id, None, sample.question.whole_text, target))
            self._samples[id] = sample
        return items

    def _shuffled(self, sample: Sample) -> Sample:
        """The sample with its choices shuffled, unless its prompt lists them."""
        texts = sample.choices
        if not texts or choices.are_listed(texts, sample.question.prompt):
            return sample
        key = item_hash(sample.question.text(), texts)  # so that a repeated row is shuffled alike
        order = Dice(f"choices/{self._seed}/{key}").shuffled(range(len(texts)))
        shuffled = tuple(texts[position] for position in order)
        return sample._replace(choices=shuffled, right=order.index(sample.right))


def _rereadable(data: Rows) -> Rows:
    """The data in a form that can be read twice: a path, or a list."""
    return data if isinstance(data, str | os.PathLike) else require_list("The rows", data)


def _names(flag: str, given: str | Sequence[str] | None, example: str) -> str | None:
    """Two or more names, with commas between."""
    if given is None:
        return None
    listed = given.split(",") if isinstance(given, str) else require_list(flag, given)
    names = [str(name).strip() for name in listed]
    if len(names) < 2 or not all(names) or any("," in name for name in names):
        raise InputError(f"Bad --{flag} {quote(given)}: name each, as in {example}.")
    return ",".join(names)


def _with_templates(options: Options, templates: Sequence[str | None]) -> Options:
    """`options`, with a record of the names that the templates have in braces.

    The items are the usual ones, unless the direct prompt is made of named columns alone.
    """
    given = [template for template in templates if template is not None]
    names = [name for template in given for name in names_in(template)]
    has_input = not names or templates[0] is None or "input" in names
    others = tuple(dict.fromkeys(name for name in names if name != "input"))
    direct = tuple(names_in(templates[0] or "")) if others else ()
    prompt = templates[0] if templates else None
    return options._replace(
        prompt=prompt, in_prompts=others, in_direct_prompt=direct, has_input=has_input
    )

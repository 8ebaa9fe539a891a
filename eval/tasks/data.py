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
from typing import Any, NamedTuple, Self

from eval import files
from eval.files import Rows, Table, answers, choices
from eval.files.columns import Options
from eval.files.questions import Question
from eval.grading import RULES, Match
from eval.grading.choice import Choice, is_letter, listed_in
from eval.grading.rule import Target, accepted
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


class _Entry(NamedTuple):
    """An item, and the rest of its row."""

    item: Item
    question: Question
    choices: tuple[str, ...]
    solution: str | None
    identity: str  # the question as `hash_of` sees it; see `Table.identities`
    explanation: str  # a worked solution in a column of its own, or else empty

    @property
    def hash(self) -> str:
        return item_hash(self.item.input, self.choices)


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
        self._samples = None if samples is None else require_integer("samples", samples)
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
        return copy(self)._reloaded(options)

    def with_test_data(self, data: Rows) -> Self:
        """The task with these rows too, as the items that a tuning holds out."""
        task = copy(self)
        task._test_data = _rereadable(data)
        return task._reloaded(self._options)

    def _reloaded(self, options: Options) -> Self:
        for cached in ("rule", "_has_letters"):
            vars(self).pop(cached, None)
        self._load(options)
        return self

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
        yield from () if self._all[0].choices else self._labels
        yield from (str(answer) for entry in self._all for answer in accepted(entry.item.target))

    def items(self, length: None) -> Iterator[Item]:
        return iter(self._items)

    def choices_of(self, item: Item) -> Sequence[str]:
        return self._entries[item.id].choices

    def wordings_of(self, item: Item) -> Sequence[str]:
        return [self._entries[item.id].identity]

    def solution_of(self, item: Item) -> str | None:
        entry = self._entries[item.id]
        if entry.solution or not entry.explanation:
            return entry.solution
        answer = str(accepted(item.target)[0])
        is_marked = answers.marked_answer(entry.explanation) == answer
        return entry.explanation if is_marked else f"{entry.explanation}\n{answer}"

    def is_for_testing(self, item: Item) -> bool:
        return str(item.id).startswith(_TEST)

    def worked_examples(self) -> Sequence[Example]:
        return self._examples

    def earlier_turns(self, item: Item) -> Sequence[Message]:
        return self._entries[item.id].question.earlier

    def shows_item(self, template: str) -> bool:
        named = self._all[0].question.cells.keys() & names_in(template)
        return bool(named) or super().shows_item(template)

    def message(self, template: str, item: Item, listed: Mapping[str, str]) -> str:
        entry = self._entries[item.id]
        names = names_in(template)
        values = dict(entry.question.cells)
        columns = self._choice_columns
        # Choices are added after the question, unless the prompt or the template shows them.
        unlisted = {} if choices.are_listed(entry.choices, entry.question.prompt) else dict(listed)
        if len(columns) == 1 and columns[0] in names:
            values[columns[0]] = "\n".join(as_lines(by_letter(entry.choices)))
            unlisted = {}
        for position, column in enumerate(columns):
            if len(columns) > 1 and column in names:
                values[column] = entry.choices[position] if position < len(entry.choices) else ""
                unlisted.pop(letter(position), None)
        if PLACEHOLDER not in template:
            return "\n".join([filled(template, values), *as_lines(unlisted)])
        values["input"] = "\n".join([entry.question.text(without=names), *as_lines(unlisted)])
        return filled(template, values)

    def _load(self, options: Options) -> None:
        """Read the data with these options, and divide its rows into shots and items."""
        self._options = options
        table = files.read(self._data, options)
        self.match, self._labels = table.match, table.labels
        self._choice_columns = table.choice_columns
        # Only the direct prompt says what the classes mean, so the other methods ask it too.
        self.question = (options.prompt if table.labels else None) or Task.question
        if isinstance(self._data, str | os.PathLike) and table.flags != self._flags:
            logger.info("Reading %s with %s.", Path(self._data).name, table.flags)
        self._flags = table.flags
        self._all = candidates = self._entries_of(table, "")

        def other_entries(data: Rows, id_prefix: str) -> list[_Entry]:
            other = files.read(data, options._replace(match=self.match), table.reading)
            return self._entries_of(other, id_prefix)

        if self._shots_from is None:
            shots, candidates = self._all[: self._shots], self._all[self._shots :]
        else:
            shots = other_entries(self._shots_from, "shot-")[: self._shots]
            if len(shots) < self._shots:
                name = files.name_of(self._shots_from)
                raise InputError(
                    f"--shots {self._shots} needs as many rows; {name} has {len(shots)}."
                )
        shown = {shot.hash for shot in shots}
        unseen = [entry.item for entry in candidates if not shown or entry.hash not in shown]
        if not unseen:
            rows = len(self._all)
            raise InputError(f"--shots {self._shots} leaves none of the {rows} rows as items.")
        if repeated := len(candidates) - len(unseen):
            logger.info("%d rows are also shots, and so are not items.", repeated)
        self._items = unseen[: self._samples]
        if self._test_data is not None:
            tests = other_entries(self._test_data, _TEST)
            self._all = [*self._all, *tests]
            self._items += [entry.item for entry in tests if entry.hash not in shown][
                : self._samples
            ]
        self._examples = [Example(shot.item, shot.solution) for shot in shots]
        self._entries = {entry.item.id: entry for entry in (*self._all, *shots)}
        self.result = Task.result
        if self.match == "choice" and not table.choices:
            self._offer_the_answers()

    def _offer_the_answers(self) -> None:
        """Name the possible answers in the instruction, if they are few and a prompt omits one."""
        classes = {Choice.key(answer): answer.strip().casefold() for answer in self.choices}
        inputs = [entry.item.input for entry in self._all]
        if 1 < len(classes) <= answers.MOST_CLASSES and not self._has_letters:
            patterns = [re.compile(rf"\b{re.escape(name)}\b", re.I) for name in classes.values()]
            if not all(pattern.search(text) for text in inputs for pattern in patterns):
                *others, last = sorted(classes.values(), reverse=classes.keys() == {"yes", "no"})
                self.result = f"{', '.join(others)} or {last}"

    def _entries_of(self, table: Table, id_prefix: str) -> list[_Entry]:
        offered: Sequence[tuple[str, ...]] = [()] * len(table.questions)
        targets: Sequence[Target] = table.targets
        if table.choices:
            offered, targets = zip(*self._lettered(table), strict=True)
        entries = []
        rows = zip(table.questions, table.answers, table.identities, strict=True)
        for index, (question, written, identity) in enumerate(rows):
            id = f"{id_prefix}{index}" if id_prefix else index
            item = Item(id, None, question.whole_text, targets[index])
            solution = _solution(written.texts[0], item.target, bool(table.choices))
            explanation = table.explanations[index]
            entries.append(_Entry(item, question, offered[index], solution, identity, explanation))
        return entries

    def _lettered(self, table: Table) -> Iterator[tuple[tuple[str, ...], Target]]:
        """Each row's choices in the order in which they are shown, and the right one's letter."""
        rows, positions = table.choices, table.positions
        from_the_end = {len(row.texts) - right for row, right in zip(rows, positions, strict=True)}
        is_in_one_place = len(set(positions)) == 1 or len(from_the_end) == 1
        is_fixed = len(rows) >= _FEWEST_TO_SHUFFLE and is_in_one_place
        for question, row, right in zip(table.questions, rows, positions, strict=True):
            order = list(range(len(row.texts)))
            is_listed = choices.are_listed(row.texts, question.prompt)
            may_move = is_fixed and not choices.refer_to_each_other(row.texts)
            if (table.is_unordered or may_move) and not is_listed:
                key = item_hash(question.text(), row.texts)  # so a repeated row is shuffled alike
                order = Dice(f"choices/{self._seed}/{key}").shuffled(order)
            yield tuple(row.texts[index] for index in order), letter(order.index(right))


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


def _solution(written: str, target: Target, is_choice: bool) -> str | None:
    """The written answer if it is a worked solution, and otherwise None.

    A worked solution says more than its target, and is not just the text of a choice.
    """
    says_more = written not in accepted(target)
    is_marked = answers.marked_answer(written) != written
    is_worked = says_more and (is_marked or (not is_choice and len(written.split()) > 2))
    return written.strip() if is_worked else None

"""The user's own prompts and answers, as a task."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from string import ascii_uppercase
from typing import Any, NamedTuple

from eval.tasks import MAX_SHOTS, Example, Item, Task, answers
from eval.tasks.choice import is_letter, listed_in
from eval.tasks.columns import Cells, Columns, usual_choices
from eval.tasks.matching import BY_PROBABILITY, MATCHERS
from eval.tasks.rows import read_rows, rows_in_memory
from jaxloop.errors import InputError, quote, require_integer, require_list
from jaxloop.utils.files import local_path
from jaxloop.utils.options import require_choice

logger = logging.getLogger(__name__)

Rows = str | os.PathLike[str] | Iterable[Mapping[str, Any]]


class _File(NamedTuple):
    rows: list[Cells]
    form: str
    by_usual_names: bool  # whether its prompts or answers were found by one


class ReadAsFile(Task):
    """Where all answers are letters, a reply may also name the text that its prompt lists."""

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
        prompt_column: A name, or a dotted path such as `question.stem`. By default `prompt`, or
            else one of the names that benchmarks use.
        answer_column: The same for the answers.
        choices_column: One column with a list, or several, as in `A,B,C,D`.
        columns: The names for a table with no header.
        match: exact, numeric, choice, letter or likelihood; by default what the answers suit.
        samples: Take only this many items.
        shots: Worked examples before every item. They are the first rows, and the items follow.
        shots_from: Another file or list, whose first rows are the shots.

    Example:
        >>> (item,) = Data([{"prompt": "1 + 1 =", "answer": 2}], match="numeric").items(None)
        >>> item.input, item.target
        ('1 + 1 =', '2')
    """

    def __init__(
        self,
        data: Rows,
        *,
        prompt_column: str | None = None,
        answer_column: str | None = None,
        choices_column: str | None = None,
        columns: str | Sequence[str] | None = None,
        match: str | None = None,
        samples: int | None = None,
        shots: int = 0,
        shots_from: Rows | None = None,
    ) -> None:
        self._name, shots = _name(data), require_integer("shots", shots, 0, MAX_SHOTS)
        samples = None if samples is None else require_integer("samples", samples)
        if match is not None:
            require_choice("matching", match, (*MATCHERS,))
        if shots_from is not None and not shots:
            raise InputError("--shots-from needs --shots, the number of its rows to show.")
        given, names = Columns(prompt_column, answer_column, choices_column), _names(columns)
        choices = None if match in (None, "choice") else match in BY_PROBABILITY
        file = _read(data, given, names, choices)
        if names and file.form in ("json", "jsonl", "parquet"):
            raise InputError(
                f"--columns is for a table with no header. {self._name} has its own names."
            )
        is_benchmark = file.by_usual_names or all("####" in row.answer for row in file.rows)
        self.match = match or _default_match(file, is_benchmark)
        self._as_written = self.match == "exact" and (match is not None or not is_benchmark)
        if self.match == "numeric" and file.form == ";":
            _refuse_decimal_commas(file.rows)
        self._reading: str | None = None  # how the answers name their choices
        self._choices: dict[str | int, tuple[str, ...]] = {}
        self._all = self._as_items(file.rows, range(len(file.rows)))

        first = shots if shots_from is None else 0
        self._items = self._all[first:][:samples]
        if not self._items:
            raise InputError(f"--shots {shots} leaves none of the {len(self._all)} rows as items.")
        rows, examples = file.rows[:shots], self._all[:shots]
        if shots_from is not None:
            rows = _read(shots_from, given, names, bool(self._choices)).rows
            if len(rows) < shots:
                raise InputError(
                    f"--shots {shots} needs as many rows; {_name(shots_from)} has {len(rows)}."
                )
            examples = self._as_items(rows, [f"shot-{at}" for at in range(len(rows))])[:shots]
        self._examples = list(map(_example, examples, rows))
        self._note_repeated_examples()
        if self._has_letters and not self._choices and not listed_in(self._items[0].input):
            logger.warning("The answers are letters. To show their choices, add --choices-column.")

    @property
    def settings(self) -> dict[str, Any]:
        rows = [(item.input, item.target, *self.choices_of(item)) for item in self._items]
        digest = hashlib.sha256(json.dumps(rows).encode()).hexdigest()
        settings = {"data": self._name, "data_digest": digest[:16]}
        if self._choices:
            return settings
        reading = "choices" if self.match == "choice" else "answer_lines"  # new rows may change it
        return settings | {reading: self._matcher.basis}

    @property
    def choices(self) -> Iterator[str]:
        return (str(item.target) for item in self._all)

    def items(self, length: None) -> Iterator[Item]:
        return iter(self._items)

    def choices_of(self, item: Item) -> Sequence[str]:
        return self._choices.get(item.id, ())

    def worked_examples(self) -> Sequence[Example]:
        return self._examples

    def _as_items(self, rows: list[Cells], ids: Sequence[str | int]) -> list[Item]:
        if not rows[0].choices:
            if self.match in BY_PROBABILITY:
                raise InputError(
                    f"--match {self.match} needs choices. Name them with --choices-column or, if "
                    "the prompts list them, use --match choice."
                )
            targets = [answers.target(row, self.match, as_written=self._as_written) for row in rows]
        elif self.match in (*BY_PROBABILITY, "choice"):
            if len((widest := max(rows, key=lambda row: len(row.choices))).choices) > 26:
                raise InputError(f"{widest.place}: the limit is {len(ascii_uppercase)} choices.")
            targets, self._reading = answers.right_letters(rows, self._reading)
            self._choices |= {id: row.choices for id, row in zip(ids, rows, strict=True)}
        else:
            raise InputError(
                f"--match {self.match} has no use for choices. Use letter, likelihood or choice."
            )
        return [Item(id, None, r.prompt, t) for id, r, t in zip(ids, rows, targets, strict=True)]

    def _note_repeated_examples(self) -> None:
        shown = {(each.item.input, self.choices_of(each.item)) for each in self._examples}
        if seen := sum((item.input, self.choices_of(item)) in shown for item in self._items):
            logger.warning("The shots give away the answers of %d of the items.", seen)


def _names(columns: str | Sequence[str] | None) -> list[str] | None:
    if columns is None:
        return None
    listed = columns.split(",") if isinstance(columns, str) else require_list("columns", columns)
    names = [str(name).strip() for name in listed]
    if len(names) < 2 or not all(names):
        raise InputError(f"Bad --columns {quote(columns)}: name each, as in prompt,A,B,C,D,answer.")
    return names


def _name(data: Rows) -> str:
    return str(local_path(data)) if isinstance(data, str | os.PathLike) else "a list of rows"


def _read(data: Rows, given: Columns, names: list[str] | None, choices: bool | None) -> _File:
    """`choices` says whether to look for them under the usual names. None leaves it to the file."""
    path = Path(_name(data))
    if isinstance(data, str | os.PathLike):
        rows = read_rows(path, given.header(names))
    else:
        rows = rows_in_memory(require_list("The rows", data))
    first = next(rows)
    found = given.found_in(first)
    by_usual_names = found[:2] != (given.prompt or "prompt", given.answer or "answer")
    if found.choices is None and choices is not False:
        # A table or JSONL whose columns the user names may have others, for any purpose.
        if choices or by_usual_names or names or (any(given) and first.form in ("json", "parquet")):
            found = found.with_usual_choices(first)
        elif unused := usual_choices(first):
            logger.warning(
                "The choices are not shown, unless you add --choices-column %s.", unused[0]
            )
    if by_usual_names or found.choices != given.choices:
        taken = (f"--{role}-column {name}" for role, name in found._asdict().items() if name)
        logger.warning("Reading %s with %s.", path.name, " ".join(taken))
    cells, absent = [], found.choices_absent_from(first)
    for row in chain([first], rows):
        cells.append(found.cells(row))
        absent = absent and absent & found.choices_absent_from(row)
    if absent:
        raise InputError(f"{path} has no column {quote(min(absent))}, which is named as a choice.")
    return _File(cells, first.form, by_usual_names)


def _refuse_decimal_commas(rows: list[Cells]) -> None:
    """Spreadsheets put semicolons between cells where a comma stands for the decimal point."""
    for row in rows:
        if re.fullmatch(r"\s*-?\d+,\d{3}\s*", row.answer):
            raise InputError(
                f"{row.place}: the comma in {quote(row.answer)} could mark decimals or thousands. "
                "Write a decimal point, or leave the comma out."
            )


def _default_match(file: _File, is_benchmark: bool) -> str:
    if file.rows[0].choices:
        return "letter"
    match = answers.usual_match([row.answer for row in file.rows]) if is_benchmark else "exact"
    if match != "exact":
        logger.warning("Its answers suit --match %s, which is used.", match)
    return match


def _example(item: Item, row: Cells) -> Example:
    """An answer is a worked solution if it says more than its target, and is not just a choice."""
    is_worked = answers.final(row.answer) != row.answer or (
        not row.choices and item.target != row.answer and len(row.answer.split()) > 2
    )
    return Example(item, row.answer.strip() if is_worked else None)

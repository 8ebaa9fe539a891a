"""Which of a row's fields hold its prompt, its answer and its choices."""

import ast
import json
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import takewhile
from string import ascii_uppercase
from typing import Any, NamedTuple

from eval.tasks.rows import Fields, Header, Row, plain_name, require_length
from jaxloop.errors import InputError, quote

USUAL = {
    "prompt": ("question", "question.stem", "question_stem", "input", "problem", "query", "ctx"),
    "answer": ("target", "answerKey", "label", "output", "gold"),
    "choices": ("choices", "question.choices", "options", "endings"),
}
_ABSENT = object()


class Cells(NamedTuple):
    place: str
    prompt: str
    answer: str
    choices: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()  # the row's own, for its choices


class Columns(NamedTuple):
    """Each is a name or a dotted path. None leaves it to be found."""

    prompt: str | None = None
    answer: str | None = None
    choices: str | None = None  # one with a list in each cell, or several with commas between

    def header(self, names: Sequence[str] | None) -> Header:
        prompt, answer = self.prompt or "prompt", self.answer or "answer"
        if plain_name(prompt) == plain_name(answer):
            raise InputError(f"The prompts and the answers cannot both be in {quote(prompt)}.")
        tests = (
            lambda fields: _has(fields, prompt) and _has(fields, answer),
            lambda fields: all(self._candidates(fields, role) for role in ("prompt", "answer")),
        )
        return Header(tests, f"the columns {quote(prompt)} and {quote(answer)}", names)

    def found_in(self, row: Row) -> "Columns":
        """With the prompt and answer columns filled in, by the usual names where none is given."""
        prompt, answer = (
            _only(row, role, self._candidates(row.fields, role)) for role in ("prompt", "answer")
        )
        return self._replace(prompt=prompt, answer=answer)

    def with_usual_choices(self, row: Row) -> "Columns":
        found = usual_choices(row)
        return self._replace(choices=_only(row, "choices", found)) if found else self

    def choices_absent_from(self, row: Row) -> set[str]:
        """The named choice columns that this row lacks. It is a fault only if all rows do."""
        if self.choices is None or "," not in self.choices or _has(row.fields, self.choices):
            return set()
        return {name for name in self.choices.split(",") if not _has(row.fields, name)}

    def cells(self, row: Row) -> Cells:
        assert self.prompt is not None
        assert self.answer is not None
        prompt, answer = (_cell(row, name) for name in (self.prompt, self.answer))
        return Cells(
            row.place, prompt, answer, *(_choices(row, self.choices) if self.choices else ())
        )

    def _candidates(self, fields: Fields, role: str) -> list[str]:
        if given := getattr(self, role):
            return [given] if _has(fields, given) else []
        if _has(fields, role):
            return [role]
        taken = {plain_name(name) for name in self if name}
        usual = (name for name in USUAL[role] if plain_name(name) not in taken)
        return [n for n in usual if _has(fields, n) and not isinstance(_find(fields, n), tuple)]


def usual_choices(row: Row) -> list[str]:
    """Each set of columns that could hold the choices."""
    named = [n for n in USUAL["choices"] if _has(row.fields, n) or _has(row.fields, f"{n}.text")]
    letters = list(takewhile(lambda name: _has(row.fields, name), ascii_uppercase))
    return named + [",".join(letters)] * (len(letters) > 1)


def _only(row: Row, role: str, found: list[str]) -> str:
    if len(found) == 1:
        return found[0]
    problem = (
        f"the {role} could be in {' or '.join(map(quote, found))}"
        if found
        else f"{role!r} is not among {_names(row)}"
    )
    raise InputError(f"{row.place}: {problem}. Name its column with --{role}-column.")


def _names(row: Row) -> str:
    return quote([name for name, _ in row.fields], 300)


def _has(fields: Fields, path: str) -> bool:
    return _find(fields, path) is not _ABSENT


def _find(value: Any, path: str) -> Any:
    """In a list, a number picks one element, and a name gives that field of each."""
    first, _, rest = path.partition(".")
    if isinstance(value, list):
        if not first.isdecimal():
            found = [_find(each, path) for each in value]
            return _ABSENT if _ABSENT in found else found
        value = tuple((str(index), each) for index, each in enumerate(value))
    if isinstance(value, tuple):
        named = {plain_name(name): each for name, each in value}
        if plain_name(path) in named:  # a name may have a dot in it
            return named[plain_name(path)]
        if plain_name(first) in named:
            return _find(named[plain_name(first)], rest)
    return _ABSENT


def _required(row: Row, path: str) -> Any:
    value = _find(row.fields, path)
    twice = [plain_name(name) for name, _ in row.fields].count(plain_name(path)) > 1
    if twice or value is _ABSENT:
        problem = "stands more than once in" if twice else "is not among"
        raise InputError(f"{row.place}: {quote(path)} {problem} {_names(row)}.")
    return value


def _cell(row: Row, path: str) -> str:
    return _text(row, path, _required(row, path))


def _is_empty(value: Any) -> bool:
    return value is None or value is _ABSENT or (isinstance(value, str) and not value.strip())


def _text(row: Row, column: str, value: Any) -> str:
    if _is_empty(value):
        raise InputError(f"{row.place}: {quote(column)} is empty. Fill it in, or remove the row.")
    if isinstance(value, bool) or (isinstance(value, float) and row.form != "parquet"):
        return json.dumps(value)  # true, or NaN
    if isinstance(value, int | float | Decimal):
        return format(Decimal(str(value).removesuffix(".0")), "f")
    if not isinstance(value, str):
        raise InputError(
            f"{row.place}: {quote(column)} must be text or a number. Name a part of it with a "
            f"dotted path, as in {column}.{'0' if isinstance(value, list) else 'text'}."
        )
    require_length(f"{row.place}: {quote(column)}", value)
    if value.encode(errors="replace").decode() != value:
        raise InputError(f"{row.place}: {quote(column)} has half of a surrogate pair.")
    return value


def _choices(row: Row, column: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The texts of a row's choices, and their labels if the row has its own."""
    labels: Any = ()
    if "," in column and not _has(row.fields, column):
        names = column.split(",")
        texts = [_required(row, name) for name in names[:2]]
        texts += [_find(row.fields, name) for name in names[2:]]
        while len(texts) > 2 and _is_empty(texts[-1]):  # this row has fewer choices
            texts.pop()
    else:
        parent = column.removesuffix(".text")
        path = f"{parent}.text" if _has(row.fields, f"{parent}.text") else column
        texts, labels = _unpacked(_required(row, path)), _find(row.fields, f"{parent}.label")
        labels = _unpacked(labels)
        if isinstance(texts, tuple):  # as in {"A": "Paris", "B": "Rome"}
            labels, texts = [name for name, _ in texts], [text for _, text in texts]
    if not isinstance(texts, list) or len(texts) < 2:
        raise InputError(
            f"{row.place}: {quote(column)} must hold a list of at least two choices, as in "
            '["yes", "no"]. For a column of each, write --choices-column A,B,C,D.'
        )
    labels = labels if isinstance(labels, list) else []
    if labels and len(labels) != len(texts):
        raise InputError(f"{row.place}: there are {len(texts)} choices but {len(labels)} labels.")
    texts, labels = (
        [_text(row, column, each).strip() for each in part] for part in (texts, labels)
    )
    return tuple(texts), tuple(labels)


def _unpacked(cell: Any) -> Any:
    """A table holds a list as its text, in JSON's spelling or in Python's."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(cell.strip())
    return cell

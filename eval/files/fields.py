"""A row's cells, found by name or by dotted path, as text."""

import ast
import json
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

from eval.files.rows import Fields, FileRow, Number, as_fields, plain_name, require_length
from jaxloop.checkpoint.conversation import ASSISTANT, USER
from jaxloop.errors import InputError, quote

ABSENT = object()

_SPEAKERS = {"human": USER, "gpt": ASSISTANT}
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_NUMPY_TEXTS = re.compile(rf"\[(?:(?:{_QUOTED})\s*)+\]")


def has(fields: Fields, path: str) -> bool:
    return find(fields, path) is not ABSENT


def find(value: Any, path: str) -> Any:
    """The value at a dotted path, or `ABSENT`.

    In a list, a number picks one element, and a name gives that field of every element.
    """
    first, _, rest = path.partition(".")
    if isinstance(value, list):
        if not first.isdecimal():
            cells = [find(element, path) for element in value]
            return ABSENT if ABSENT in cells else cells
        value = tuple((str(index), element) for index, element in enumerate(value))
    if isinstance(value, tuple):
        named = {plain_name(name): cell for name, cell in value}
        if plain_name(path) in named:  # a name may have a dot in it
            return named[plain_name(path)]
        if plain_name(first) in named:
            return find(named[plain_name(first)], rest)
    return ABSENT


def as_turn(fields: Any) -> dict[str, Any]:
    """A turn of a conversation, in OpenAI's form or in ShareGPT's."""
    who, what = ("role", "content") if has(fields, "role") else ("from", "value")
    speaker = str(find(fields, who)).strip().lower()
    return {"role": _SPEAKERS.get(speaker, speaker), "content": find(fields, what)}


def is_within(path: str, column: str) -> bool:
    """Whether a dotted path is this column, or a part of it."""
    return f"{plain_name(path)}.".startswith(f"{plain_name(column)}.")


def listed_names(row: FileRow) -> str:
    return quote([name for name, _ in row.fields], 300)


def required(row: FileRow, path: str) -> Any:
    """The value at a dotted path. A column that is missing or named twice is refused."""
    value = find(row.fields, path)
    twice = [plain_name(name) for name, _ in row.fields].count(plain_name(path)) > 1
    if twice or value is ABSENT:
        problem = "stands more than once in" if twice else "is not among"
        raise InputError(f"{row.place}: {quote(path)} {problem} {listed_names(row)}.")
    return value


def is_empty(value: Any) -> bool:
    return value in (None, ABSENT, []) or (isinstance(value, str) and not value.strip())


def as_text(row: FileRow, column: str, value: Any) -> str:
    if is_empty(value):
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
    return str(value)


def as_passage(row: FileRow, column: str) -> str:
    """The text of a cell, which may be empty or a list of paragraphs."""
    value = find(row.fields, column)
    parts = value if isinstance(value, list) else [value]
    return "\n".join(as_text(row, column, part) for part in parts if not is_empty(part))


def unpacked(cell: Any) -> Any:
    """The list or object that a table's cell spells as JSON, Python or NumPy does.

    Any other cell is returned as it is.
    """
    text = cell.strip() if isinstance(cell, str) else ""
    if text.startswith(("[", "{")):
        if _NUMPY_TEXTS.fullmatch(text):  # NumPy omits commas, so Python would join the texts
            text = f"[{','.join(re.findall(_QUOTED, text))}]"
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return as_fields(parse(text))
    return cell


def all_text(value: Any) -> str:
    """The text of a cell of any kind, with a line for each of its parts."""
    if isinstance(value, list | tuple):
        parts = value if isinstance(value, list) else (part for _, part in value)
        return "\n".join(map(all_text, parts))
    return "" if is_empty(value) else str(value)


def scores_in(cell: Any) -> dict[str, float]:
    """The scores of a cell that maps two or more choices to numbers. Of any other, none."""
    pairs = [pair for pair in cell if pair[1] is not None] if isinstance(cell, tuple) else []
    are_scores = len(pairs) > 1 and all(isinstance(n, Number | int | float) for _, n in pairs)
    return {choice: float(score) for choice, score in pairs} if are_scores else {}

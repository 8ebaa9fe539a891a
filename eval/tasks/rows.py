"""A JSONL, CSV or TSV file -> the cells of two named columns, as text and exactly as written."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, product
from pathlib import Path

from jaxloop.errors import InputError, quote

MAX_BYTES = 200_000_000
MAX_ROWS = 100_000
_HEADER_LINES = 100  # within which the header stands
_REMEDY = "Name yours with --prompt-column and --answer-column."

Columns = tuple[str, str]
_Rows = Iterator[tuple[str, list[object]]]  # each with its place in the file


def read_rows(path: Path, columns: Columns) -> list[tuple[str, str, str]]:
    """Each row's place in the file, its prompt and its answer. Empty rows are passed over."""
    if _name(columns[0]) == _name(columns[1]):
        raise InputError(f"The prompts and the answers cannot both be in {quote(columns[0])}.")
    lines = io.StringIO(_text(path), newline=None).readlines()
    read = _json_rows if path.suffix.lower() in (".jsonl", ".ndjson", ".json") else _table_rows
    rows = [
        (place, _cell(place, columns[0], prompt), _cell(place, columns[1], answer))
        for place, (prompt, answer) in islice(read(path, lines, columns), MAX_ROWS + 1)
    ]
    if len(rows) > MAX_ROWS:
        raise InputError(f"{path} is over the limit of {MAX_ROWS:,} rows. Take a sample of it.")
    if not rows:
        raise InputError(f"{path} has no rows of data.")
    return rows


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_BYTES // 10**6} MB.")
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: this is not UTF-8 or UTF-16 text. From a spreadsheet, save it "
            "as CSV UTF-8."
        ) from error


def _json_rows(path: Path, lines: list[str], columns: Columns) -> _Rows:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            pairs = json.loads(line, object_pairs_hook=tuple, parse_int=str, parse_float=str)
        except (json.JSONDecodeError, RecursionError) as error:
            problem = getattr(error, "msg", "it is nested too deeply")
            raise InputError(f"{place}: {problem}. JSONL has one object on each line.") from error
        if not isinstance(pairs, tuple):
            raise InputError(f"{place}: this is no object. JSONL has one object on each line.")
        yield place, [pairs[at][1] for at in _find(place, [key for key, _ in pairs], columns)]


def _table_rows(path: Path, lines: list[str], columns: Columns) -> _Rows:
    start, separator, header = _header(path, lines, columns)
    wanted = _find(f"{path}, line {start}", header, columns)
    width = max(at for at, name in enumerate(header, 1) if name.strip())
    names, spaced = list(map(_name, header)), header[1].startswith(" ")
    csv.field_size_limit(MAX_BYTES)
    reader = csv.reader(lines[start:], delimiter=separator, strict=True)
    while True:
        place = f"{path}, line {start + reader.line_num + 1}"
        try:
            row = next(reader, None)
        except csv.Error as error:
            raise InputError(
                f"{place}: {error}. A cell that opens with a quote must close with one, and have "
                "each quote within it doubled."
            ) from error
        if row is None:
            return
        if spaced and any(cell.startswith(' "') for cell in row):
            raise InputError(f"{place}: remove the space before the quote that opens a cell.")
        if any(map(str.strip, row[width:])):
            raise InputError(
                f"{place}: the row has {len(row)} cells, and the header has {width}. A cell that "
                f"holds {separator!r} must be in double quotes."
            )
        if any(map(str.strip, row)) and list(map(_name, row)) != names:  # joined files repeat it
            yield place, [row[at] if at < len(row) else "" for at in wanted]


def _header(path: Path, lines: list[str], columns: Columns) -> tuple[int, str, list[str]]:
    """The number, separator and cells of the first line that names both columns."""
    for (number, line), separator in product(enumerate(lines[:_HEADER_LINES], 1), ",;\t|"):
        with suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=separator))
            if set(map(_name, columns)) <= set(map(_name, cells)):
                return number, separator, cells
    first = next((line.strip() for line in lines if line.strip()), "")
    raise InputError(
        f"{path} has no header with the columns {quote(columns[0])} and {quote(columns[1])}; it "
        + (f"begins {quote(first)}. {_REMEDY}" if first else "is empty.")
        + (" A JSONL file's name must end in .jsonl." if first.startswith("{") else "")
    )


def _find(place: str, names: Sequence[str], columns: Columns) -> list[int]:
    found = list(map(_name, names))
    for column in columns:
        if (count := found.count(_name(column))) != 1:
            problem = "stands more than once in" if count else "is not among"
            raise InputError(f"{place}: {quote(column)} {problem} {quote(names)}. {_REMEDY}")
    return [found.index(_name(column)) for column in columns]


def _name(text: str) -> str:
    return text.strip().strip('"\N{BYTE ORDER MARK}').strip().casefold()


def _cell(place: str, column: str, value: object) -> str:
    text = json.dumps(value) if isinstance(value, bool | float) else value  # true, or NaN
    if text is None or (isinstance(text, str) and not text.strip()):
        raise InputError(f"{place}: {quote(column)} is empty. Fill it in, or remove the row.")
    if not isinstance(text, str):
        raise InputError(f"{place}: {quote(column)} must be text or a number.")
    if text.encode(errors="replace").decode() != text:
        raise InputError(f"{place}: {quote(column)} has half of a surrogate pair.")
    return text

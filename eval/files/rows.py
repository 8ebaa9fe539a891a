"""Parses a CSV, TSV, JSON, JSONL or Parquet file into rows, with text exactly as written."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import dropwhile, islice, product
from pathlib import Path
from string import ascii_uppercase
from typing import Any, NamedTuple, TextIO

from eval.files.refusals import Unrecognised
from jaxloop.errors import InputError, quote
from jaxloop.utils.files import refuse_lfs_pointer

MAX_BYTES = 200_000_000
MAX_ROWS = 100_000
MAX_LINES = 10_000_000  # counting empty lines
MAX_CHARACTERS = 10_000_000  # of a cell, or of a line of a table
_HEADER_LINES = 100  # the header must be within this many lines of the start
_SEPARATORS = ",;\t|"

# A row or a JSON object, as pairs of a name and a value. Unlike a dict, it keeps a repeated name.
Fields = tuple[tuple[str, Any], ...]
Lines = Callable[[], Iterable[str]]  # reads a file's lines from its start


class Number(str):
    """A JSON number, as it is written."""


_JSON = json.JSONDecoder(parse_int=Number, parse_float=Number, object_pairs_hook=tuple)


class FileRow(NamedTuple):
    place: str  # where the row is in its file, for messages
    fields: Fields
    form: str  # json, parquet, or a table's separator
    is_too_long: bool = False  # whether it has empty cells beyond the header's

    @property
    def in_table(self) -> bool:
        return self.form in _SEPARATORS


class Header(NamedTuple):
    """How the names of the columns are found."""

    tests: Sequence[Callable[[Fields], bool]]  # whether a row has the names wanted; the best first
    wanted: str  # those names in words, for a message
    names: Sequence[str] | None = None  # for a table with no header


def read_rows(path: Path, header: Header) -> Iterator[FileRow]:
    """The rows of a file, without the empty ones."""
    is_parquet = path.suffix.lower() == ".parquet"
    count = 0
    try:
        rows = _parquet_rows(path) if is_parquet else _text_rows(path, header)
        for count, row in enumerate(rows, 1):
            _require_size(path, rows=count)
            yield row
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {cause}.") from error
    if not count:
        raise InputError(f"{path} has no rows of data.")


def rows_in_memory(rows: Sequence[Any]) -> Iterator[FileRow]:
    """A list of dicts, read as the JSONL file of them would be."""
    if not 0 < len(rows) <= MAX_ROWS:
        raise InputError(f"Give from 1 to {MAX_ROWS:,} rows, not {len(rows):,}.")
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise InputError(f"Row {index} must be a dict with named fields, not {quote(row)}.")
        text = json.dumps(dict(row), skipkeys=True, default=_as_plain)
        yield FileRow(f"Row {index}", _JSON.decode(text), "json")


def _as_plain(value: Any) -> Any:
    """A value that JSON can hold: NumPy's numbers and arrays as Python's, and all else as text."""
    if getattr(value, "dtype", None) in ("float16", "float32") and value.ndim == 0:
        return float(str(value))  # 0.1, and not the float64 that is nearest to its bits
    return value.tolist() if hasattr(value, "tolist") else str(value)


def as_fields(value: Any) -> Any:
    """The value, with every dict in it converted to `Fields`."""
    if isinstance(value, dict):
        return tuple((str(name), as_fields(cell)) for name, cell in value.items())
    return list(map(as_fields, value)) if isinstance(value, list | tuple) else value


@lru_cache(maxsize=1024)
def plain_name(text: str) -> str:
    """A column's name, as it is compared."""
    return text.strip().strip('"\N{BYTE ORDER MARK}').strip().casefold()


def require_length(subject: str, text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{subject} is over the limit of {MAX_CHARACTERS:,} characters.")


def _require_size(path: Path, *, rows: int = 0, size: int = 0) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"{path} is over the limit of {MAX_ROWS:,} rows. Take a sample of it.")
    if size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES // 10**6} MB.")


def _text_rows(path: Path, header: Header) -> Iterator[FileRow]:
    name = path.name.lower()
    with gzip.open(path) if name.endswith(".gz") else path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    _require_size(path, size=len(content))
    if max(content.count(b"\n"), content.count(b"\r")) > MAX_LINES:
        raise InputError(f"{path} is over the limit of {MAX_LINES:,} lines. Take a sample of it.")
    text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content))
    is_json = name.removesuffix(".gz").endswith((".jsonl", ".ndjson", ".json"))
    try:
        yield from _json_rows(path, text, header) if is_json else _table_rows(path, text, header)
    except UnicodeDecodeError as error:
        offset = text.buffer.tell() - len(error.object) + error.start
        line = 1 + content.count(b"\n", 0, offset)
        raise InputError(
            f"{path}, line {line}: this is not UTF-8 or UTF-16 text. From a spreadsheet, save it "
            "as CSV UTF-8."
        ) from error


def _parquet_rows(path: Path) -> Iterator[FileRow]:
    import pyarrow  # slow to import
    from pyarrow.parquet import ParquetFile

    def retyped(kind: Any, floats: Any) -> Any:
        """A column's type, with `floats` in place of every float32 in it."""
        if pyarrow.types.is_struct(kind):
            return pyarrow.struct([(field.name, retyped(field.type, floats)) for field in kind])
        if pyarrow.types.is_list(kind):
            return pyarrow.list_(retyped(kind.value_type, floats))
        return floats if pyarrow.types.is_float32(kind) else kind

    def as_rows(batch: Any) -> list[dict[str, Any]]:
        """A batch's rows. A float32 is cast through text, or 0.1 would become 0.10000000149."""
        kinds = [(field.name, field.type) for field in batch.schema]
        table = pyarrow.Table.from_batches([batch])
        for floats in (pyarrow.string(), pyarrow.float64()):
            schema = pyarrow.schema((name, retyped(kind, floats)) for name, kind in kinds)
            table = table.cast(schema)
        return list(table.to_pylist())

    number = size = 0
    try:
        with path.open("rb") as file:
            table = ParquetFile(file)
            _require_size(path, rows=table.metadata.num_rows)
            for batch in table.iter_batches(256):
                size += batch.nbytes
                _require_size(path, size=size)
                for row in as_rows(batch):
                    number += 1
                    if any(value is not None for value in row.values()):
                        yield FileRow(f"{path}, row {number}", as_fields(row), "parquet")
    except pyarrow.ArrowException as error:
        refuse_lfs_pointer(path)
        raise InputError(f"{path} is not a Parquet file that can be read: {error}") from error


def label_names(path: Path, column: str) -> list[str]:
    """The names that a Parquet file from the hub gives a column's classes, if any."""
    from pyarrow.parquet import read_schema

    with path.open("rb") as file, suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(read_schema(file).metadata[b"huggingface"])["info"]["features"]
        names = {plain_name(name): kind for name, kind in features.items()}[column]["names"]
        return [] if all(map(str.isdecimal, names)) else list(names)
    return []


def _json_rows(path: Path, file: TextIO, header: Header) -> Iterator[FileRow]:
    """The rows of a file that is one JSON document, or has an object on each line."""
    for place, value in _document_rows(path, file, header) or _json_lines(path, file):
        if not isinstance(value, tuple):
            raise InputError(f"{place}: this is no object with named fields, as a row must be.")
        yield FileRow(place, value, "json")


def _document_rows(path: Path, file: TextIO, header: Header) -> Iterator[tuple[str, Any]] | None:
    """The rows of a file that is one JSON document, or None if it has a value on each line."""
    lines = filter(None, map(str.strip, file))
    line_ends = [line[0] + line[-1] for line in islice(lines, 2)]
    if not line_ends or line_ends == ["{}", "{}"]:
        return None
    file.seek(0)
    first, rest = _json_value(path, file.read(), 1)
    is_row = isinstance(first, tuple) and any(test(first) for test in header.tests)
    if rest or is_row or (rows := _listed_rows(path, first, header)) is None:
        return None
    return ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))


def _json_lines(path: Path, file: TextIO) -> Iterator[tuple[str, Any]]:
    file.seek(0)
    for number, line in enumerate(file, 1):
        if line.strip():
            value, rest = _json_value(path, line.rstrip(), number)
            if rest:
                raise InputError(f"{path}, line {number}: JSONL has one object on each line.")
            yield f"{path}, line {number}", value


def _json_value(path: Path, text: str, line: int) -> tuple[Any, str]:
    """The first value in a text that starts on this line, and the rest of the text."""
    try:
        value, end = _JSON.raw_decode(text, len(text) - len(text.lstrip()))
    except (json.JSONDecodeError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        raise InputError(
            f"{path}, line {line}: {getattr(error, 'msg', 'it is nested too deeply')}. JSON holds "
            "a list of rows, and JSONL has one object on each line."
        ) from error
    return value, text[end:].strip()


def _listed_rows(path: Path, document: Any, header: Header) -> list[Any] | None:
    """The rows of a list, of an object with one list, or of an object with a row for each id."""
    if not isinstance(document, tuple):
        return document if isinstance(document, list) else None
    lists = {
        name: value
        for name, value in document
        if isinstance(value, list) and value and isinstance(value[0], tuple)
    }
    if len(lists) > 1:
        raise InputError(f"{path} has lists of rows in {quote(list(lists))}. Save one on its own.")
    if lists:
        # BIG-bench has a `task_prefix`, which goes before every row.
        opening = tuple(("instruction", text) for name, text in document if name == "task_prefix")
        rows = [inner for row in next(iter(lists.values())) for inner in _unnested(row)]
        return [opening + row if isinstance(row, tuple) else row for row in rows]
    values = [value for _, value in document]
    if not values or not all(isinstance(value, tuple) for value in values):
        return None
    if any(test(values[0]) for test in header.tests):
        return values
    raise InputError(
        f"{path} is an object of objects, and the first lacks {header.wanted}. "
        "Name yours with --prompt-column and --answer-column or, if these objects are columns, "
        "save a list of rows."
    )


def _unnested(row: Any) -> list[Any]:
    """A row for each question in SQuAD's `paragraphs` and `qas`, with the cells around it."""
    for name, inner in row if isinstance(row, tuple) else ():
        is_nest = name in ("paragraphs", "qas") and isinstance(inner, list)
        parts = [part for part in inner if isinstance(part, tuple)] if is_nest else []
        if parts and (name == "qas" or "qas" in dict(parts[0])):
            outer = tuple(field for field in row if field[0] != name)
            return [outer + question for part in parts for question in _unnested(part)]
    return [row]


def _table_rows(path: Path, file: TextIO, header: Header) -> Iterator[FileRow]:
    def lines() -> Iterator[str]:
        file.seek(0)
        for number, line in enumerate(iter(partial(file.readline, MAX_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_CHARACTERS:
                require_length(f"{path}, line {number}", line)
            yield line

    csv.field_size_limit(MAX_CHARACTERS)
    if header.names is None:
        start, separator, names = _header_line(path, [*islice(lines(), _HEADER_LINES)], header)
        yield from _rows(path, lines, start, separator, names)
        return

    def is_title_or_header(row: FileRow) -> bool:
        cells = tuple((cell, "") for _, cell in row.fields if cell.strip())
        return len(cells) == 1 or any(test(cells) for test in header.tests)

    separator = _separator(path, lines, len(header.names))
    yield from dropwhile(is_title_or_header, _rows(path, lines, 0, separator, header.names))


def _rows(
    path: Path, lines: Lines, start: int, separator: str, header: Sequence[str]
) -> Iterator[FileRow]:
    """A table's rows after `start` lines, without empty rows and repeats of the header."""
    width = max(number for number, name in enumerate(header, 1) if name.strip())
    names = list(map(plain_name, header))
    is_bare = separator == "\t" and _quotes_nothing(islice(lines(), start, None), len(header))
    spaced_names = [name.startswith(" ") for name in header[1:width]]
    is_spaced = any(spaced_names) and all(spaced_names)
    if is_spaced:  # and so are the rows, unless only the header was typed that way
        first = [
            line for line in islice(lines(), start, start + _HEADER_LINES) if separator in line
        ]
        is_spaced = 2 * sum(f"{separator} " in line for line in first) > len(first)
    reader = csv.reader(
        islice(lines(), start, None),
        delimiter=separator,
        quotechar=None if is_bare else '"',
        skipinitialspace=is_spaced,
        strict=True,
    )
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
        if any(spaced_names) and not is_spaced and any(cell.startswith(' "') for cell in row):
            raise InputError(f"{place}: remove the space before the quote that opens a cell.")
        if any(map(str.strip, row[width:])):
            raise InputError(
                f"{place}: the row has {len(row)} cells, and the header has {width}. A cell that "
                f"holds {separator!r} must be in double quotes."
            )
        is_rule = separator == "|" and not "".join(row).strip(" :-")  # under Markdown's header
        if any(map(str.strip, row)) and list(map(plain_name, row)) != names and not is_rule:
            padded = row + [""] * width
            fields = tuple(zip(header, padded, strict=False))
            yield FileRow(place, fields, separator, is_too_long=len(row) > len(header))


def _quotes_nothing(lines: Iterable[str], width: int) -> bool:
    """Whether each line of a TSV is a whole row, and some cell opens with a quote of its own."""
    has_bare_quote = False
    for line in filter(str.strip, lines):
        cells = line.rstrip("\n").split("\t")
        if len(cells) != width:
            return False
        opened = (cell[1:].replace('""', "") for cell in cells if cell.startswith('"'))
        has_bare_quote |= any(not rest.endswith('"') or '"' in rest[:-1] for rest in opened)
    return has_bare_quote


def _header_line(path: Path, lines: list[str], header: Header) -> tuple[int, str, list[str]]:
    """The number, separator and cells of the first line that names the columns."""
    split = []
    for (number, line), separator in product(enumerate(lines, 1), _SEPARATORS):
        with suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=separator))
            split += [(number, separator, cells)] if len(cells) > 1 else []
    for test, (number, separator, cells) in product(header.tests, split):
        if test(tuple((cell, "") for cell in cells)):
            return number, separator, cells
    first = next((line.strip() for line in lines if line.strip()), "")
    if not first:
        raise InputError(f"{path} is empty.")
    problem = f"{path} has no header with {header.wanted}; it begins {quote(first)}."
    if first[0] in "{[" or not split:
        raise InputError(f"{problem} A JSON file's name must end in .jsonl or .json.")
    number, separator, cells = min(split, key=lambda line: (line[0], -len(line[2])))
    names = [cell.strip() for cell in cells if cell.strip()]
    if names and all(re.fullmatch(r"[^\W\d][\w.-]*( [\w.-]+){0,2}", name) for name in names):
        return number, separator, cells  # a header, though not with the usual names
    usual = ",".join(["prompt", *ascii_uppercase[: len(cells) - 2], "answer"])
    raise Unrecognised(problem, {"name its columns": {"columns": usual}})


def _separator(path: Path, lines: Lines, width: int) -> str:
    """The separator that splits the most of a table's first rows into `width` cells."""

    def fitting(separator: str) -> int:
        rows = islice(csv.reader(lines(), delimiter=separator), _HEADER_LINES)
        with suppress(csv.Error):  # a quote that this separator leaves open
            return sum(len(row) >= width and not any(map(str.strip, row[width:])) for row in rows)
        return 0

    best = max(_SEPARATORS, key=fitting)
    if not fitting(best):
        raise InputError(f"--columns names {width} columns, and no row of {path} has as many.")
    return best

"""A run folder: the only module that knows its files."""

import csv
import hashlib
import io
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from eval.settings import Settings, carried_on
from jaxloop.errors import InputError
from jaxloop.files import read_versioned, write_json, write_through, write_whole

FORMAT_VERSION = 1

T = TypeVar("T")


@dataclass(frozen=True)
class Record:
    """One item under one method."""

    id: str
    method: str
    length: int
    input: str
    target: int
    prompt: str  # the exact text given to the tokenizer
    reply: str
    prediction: int | None  # None if the reply is invalid
    new_tokens: int  # without the stop token
    finish: Literal["stop", "length"]


@dataclass(frozen=True)
class Timing:
    """One batch."""

    method: str
    length: int
    size: int
    compile_seconds: float
    run_seconds: float
    devices: int
    device_kind: str
    mesh: str


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._run = path / "run.json"
        self._records = path / "records.jsonl"
        self._timings = path / "timings.jsonl"
        self._summary = path / "summary.csv"

    @staticmethod
    def default_path(settings: Settings) -> Path:
        model = re.sub(r"[^\w.-]", "_", Path(settings["model"]).name)[:100]
        lasting = settings | {"revision": None}  # a commit need not touch the weights
        digest = hashlib.sha256(json.dumps(lasting, sort_keys=True).encode()).hexdigest()
        return Path("runs", f"{settings['task']}-{model}-{digest[:8]}")

    def resume(self, settings: Settings) -> list[tuple[str, str]]:
        """The method and id of each stored record. Refuses a folder that holds another run."""
        if self._run.exists():
            self._carried_on(settings)
        else:
            for path in (self._records, self._timings, self._summary):
                if path.exists():
                    raise InputError(f"{path} is there without a run.json. Choose another folder.")
        stored = [(record.method, record.id) for record in self.records()]
        for path in (self._records, self._timings):
            whole = sum(map(len, _whole_lines(path)))
            if path.exists() and path.stat().st_size > whole:
                os.truncate(path, whole)
        return stored

    def begin(self, settings: Settings, details: dict[str, Any]) -> None:
        """Ready the folder for more records. A run keeps the details of its first start."""
        run = {"format_version": FORMAT_VERSION, "settings": settings} | details
        write_json(self._run, self._carried_on(settings) if self._run.exists() else run)
        self._summary.unlink(missing_ok=True)

    def append(self, records: Sequence[Record], timing: Timing) -> None:
        # The timing goes first, so that no stored record is without one.
        for path, rows in ((self._timings, [timing]), (self._records, records)):
            write_through(path, "".join(json.dumps(asdict(row)) + "\n" for row in rows), "a")

    def records(self) -> Iterator[Record]:
        seen = set()
        for record in _read(self._records, Record):
            if (record.method, record.id) in seen:
                raise InputError(f"{self._records} has {record.id} twice for {record.method}.")
            seen.add((record.method, record.id))
            yield record

    def timings(self) -> Iterator[Timing]:
        return _read(self._timings, Timing)

    def write_summary(self, rows: Sequence[dict[str, Any]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        if not self._summary.exists():  # `begin` removes one that more records would outdate
            write_whole(self._summary, text.getvalue())

    def _carried_on(self, settings: Settings) -> dict[str, Any]:
        run = read_versioned(self._run, FORMAT_VERSION)
        recorded = {record.method for record in self.records()}
        try:
            return run | {"settings": carried_on(run["settings"], settings, recorded, self.path)}
        except (AttributeError, KeyError, TypeError) as error:
            raise InputError(f"The settings in {self._run} are damaged ({error!r}).") from error


def _whole_lines(path: Path) -> Iterator[bytes]:
    """A last line without its newline was torn by an interruption."""
    if path.exists():
        with path.open("rb") as file:
            yield from (line for line in file if line.endswith(b"\n"))


def _read(path: Path, row_type: type[T]) -> Iterator[T]:
    for number, line in enumerate(_whole_lines(path), 1):
        if line.strip():
            try:
                yield row_type(**json.loads(line))
            except (ValueError, TypeError) as error:
                raise InputError(f"Line {number} of {path} is damaged: {error}.") from error

"""A run folder: the only module that knows its files."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

from eval.naming import Naming
from eval.store.checking import check
from eval.store.csv_text import csv_text
from eval.store.entries import (
    STORED_AS,
    Checkpoint,
    Finalist,
    Grade,
    Key,
    Loss,
    Record,
    RunFile,
    Scores,
    Selection,
    Slopes,
    Spacing,
    Timing,
    Trace,
    Training,
)
from eval.store.settings import Settings, merged_settings
from eval.store.upgrade import upgrade_entry, upgrade_run
from jaxloop.errors import InputError
from jaxloop.schedule import Schedule
from jaxloop.schedule.learned import WEIGHT_FILES
from jaxloop.utils.files import read_json, read_versioned, write_json, write_through, write_whole

logger = logging.getLogger(__name__)

FORMAT_VERSION = 3
RECALL, LATENCY = "recall", "latency"  # the run folders within the paper's

T = TypeVar("T")
Plan = Mapping[tuple[str, int | None], int]  # a method and a length -> the items asked for


_LOGS: dict[type, str] = {
    Record: "records.jsonl",
    Grade: "grades.jsonl",
    Timing: "timings.jsonl",
    Loss: "losses.jsonl",
    Scores: "scores.jsonl",
    Training: "training.jsonl",
    Checkpoint: "checkpoints.jsonl",
    Slopes: "slopes.jsonl",
    Finalist: "finalists.jsonl",
    Selection: "selection.jsonl",
    Spacing: "spacing.jsonl",
    Trace: "traces.jsonl",
}
_MEND = "Correct it, or run the experiment again in a new folder."
_OUR_PDF = b"/Creator (jaxloop)"
_CHECKPOINTS = "checkpoints"
_VERSION_2_GRADES = "reread.jsonl"
_SUMMARY, _PAGE, VERDICTS = "summary.csv", "report.html", "verdict.json"
# A search's schedule files, and the key of its findings that says whether each was confirmed.
SCHEDULE_FILES = {"schedule.json": "confirmed", "control.json": "control_confirmed"}
_FINDINGS = ("search.json", "sweep.json", "tune.json", *SCHEDULE_FILES)
_WEIGHTS = (*WEIGHT_FILES.values(), *(f"control-{name}" for name in WEIGHT_FILES.values()))


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.page = path / _PAGE
        self.checkpoints = path / _CHECKPOINTS
        self.events = path / "tensorboard"
        self._run = path / "run.json"

    @staticmethod
    def default_path(settings: Settings) -> Path:
        model = re.sub(r"[^\w.-]", "_", Path(settings["model"]).name)[:100]
        lasting = settings | {"revision": None, "parts": None}  # neither changes a record
        for name in ("digests", "generation"):  # so that earlier releases' folders keep their names
            lasting.pop(name, None)
        digest = hashlib.sha256(json.dumps(lasting, sort_keys=True).encode()).hexdigest()
        kind = settings["task"] if settings["kind"] == "eval" else settings["kind"]
        return Path("runs", f"{re.sub(r'[^a-z0-9]', '_', kind)}-{model}-{digest[:8]}")

    @property
    def holds_a_run(self) -> bool:
        return self._run.exists()

    def run(self) -> dict[str, Any]:
        """The content of run.json."""
        if not self.holds_a_run:
            raise InputError(f"{self.path} is not a run folder: it has no {self._run.name}.")
        run = read_versioned(self._run, FORMAT_VERSION)
        try:
            check(run, RunFile)
            check(run.get("naming", {}), Naming)
        except ValueError as error:
            problem = f"{self._run} is damaged, or not of format version {run['format_version']}"
            raise InputError(f"{problem}: {error}. {_MEND}") from error
        upgrade_run(run)
        return run

    def nested(self) -> list["RunFolder"]:
        """The runs within this one, which only the paper's has."""
        names = (RECALL, LATENCY) if self.run()["settings"]["kind"] == "paper" else ()
        folders = [RunFolder(self.path / name) for name in names]
        return [folder for folder in folders if folder.holds_a_run]

    def plan(self) -> Plan:
        planned = self.run()["planned"] if self.holds_a_run else []
        return {(cell["method"], cell["length"]): cell["items"] for cell in planned}

    def resume(self, settings: Settings) -> None:
        """Refuse a folder that holds another run, and remove lines that an interruption tore."""
        if self.holds_a_run:
            self._merged_settings(settings)  # raises if the settings conflict
        else:
            weights = (*_WEIGHTS, _CHECKPOINTS) if "learning" in settings else ()
            weights += (f"{_CHECKPOINTS}/*/checkpoint.safetensors",)
            outputs = (*_LOGS.values(), _SUMMARY, _PAGE, VERDICTS, *_FINDINGS, *weights, "*.png")
            for pattern in outputs:
                if stray := next(self.path.glob(pattern), None):
                    raise InputError(f"{stray} is there without a run.json. Choose another folder.")
        for name in _LOGS.values():
            path = self.path / name
            whole_bytes = sum(map(len, _whole_lines(path)))
            if path.exists() and path.stat().st_size > whole_bytes:
                os.truncate(path, whole_bytes)
            elif whole_bytes and path.stat().st_size < whole_bytes:
                write_through(path, b"\n", "ab")

    def begin(
        self,
        settings: Settings,
        plan: Plan,
        command: str | None,
        details: dict[str, Any],
        naming: Naming | None = None,
    ) -> None:
        """Write run.json, or add these settings and this plan to the one that is there.

        A run keeps the `details` of its first start, and each command that asked for more.
        """
        before = self.run() if self.holds_a_run else {}
        run = {"format_version": None} | (before or details)  # the version comes first in the file
        cells = dict(self.plan())
        cells |= {key: max(items, cells.get(key, 0)) for key, items in plan.items()}
        run |= {
            "format_version": FORMAT_VERSION,
            "settings": self._merged_settings(settings) if before else settings,
            "planned": [
                {"method": method, "length": length, "items": items}
                for (method, length), items in cells.items()
            ],
        }
        if naming is not None:
            run["naming"] = vars(naming.after(Naming.read(before)))
        if run != before:
            commands = dict.fromkeys([*before.get("commands", ()), command])
            write_json(self._run, run | {"commands": list(filter(None, commands))})

    def append(self, *entries: Any) -> None:
        """Append each entry to its type's file, in order, and remove the now outdated report."""
        self._remove_report()
        for kind in dict.fromkeys(map(type, entries)):
            of_this_kind = (entry for entry in entries if type(entry) is kind)
            write_through(self.path / _LOGS[kind], _as_lines(of_this_kind), "ab")

    def sort_records(self, order: Sequence[Key]) -> None:
        """Sort each stretch of records of one method and length into this order.

        Lines are moved and never changed. Records that `order` lacks go last in their stretch.
        """
        path = self.path / _LOGS[Record]
        rank_of = {key: rank for rank, key in enumerate(order)}
        lines = [line for line in _whole_lines(path) if line.strip()]
        cells, ranks = [], []
        for record in self.read(Record):
            cells.append((record.method, record.length))
            ranks.append(rank_of.get(record.keys[0], len(rank_of)))
        new_order: list[int] = []
        for _, stretch in groupby(range(len(lines)), key=lambda index: cells[index]):
            new_order += sorted(stretch, key=lambda index: ranks[index])
        if new_order != sorted(new_order):
            write_whole(path, b"".join(lines[index] for index in new_order))

    @property
    def has_old_grades(self) -> bool:
        """Whether an earlier release was the last to grade its replies."""
        is_old = self.holds_a_run and self.run()["format_version"] < FORMAT_VERSION
        return is_old and not (self.path / _LOGS[Grade]).exists()

    def write_grades(self, grades: Sequence[Grade]) -> bool:
        """Store these grades in place of the earlier ones, and return whether they differ.

        `grades` holds only those that differ from their records' own.
        """
        are_new = list(grades) != list(self.read(Grade))
        if are_new or self.has_old_grades:
            self._remove_report()
            write_whole(self.path / _LOGS[Grade], _as_lines(grades))
        return are_new

    def read(self, kind: type[T]) -> Iterator[T]:
        path = self.path / _LOGS[kind]
        if kind is Grade and not path.exists():
            path = self.path / _VERSION_2_GRADES
        if not path.exists():
            return
        settings = self.run()["settings"]
        for number, line in enumerate(_whole_lines(path), 1):
            if line.strip():
                try:
                    fields, its_type = {**json.loads(line)}, kind
                    with suppress(KeyError):  # which the check then names
                        its_type = upgrade_entry(kind, fields, settings)
                    check(fields, kind, STORED_AS if kind in (Record, Grade) else None)
                    if fields.get("target") == []:
                        raise ValueError("'target' has no answer")
                    yield its_type(**fields)
                except (ValueError, TypeError) as error:
                    problem = f"Line {number} of {path} is damaged: {error}."
                    raise InputError(f"{problem} {_MEND}") from error

    def records(self) -> Iterator[Record]:
        """The stored records, each with its latest grade."""
        grades = {(grade.method, grade.id): grade for grade in self.read(Grade)}
        seen = set()
        for record in self.read(Record):
            if (record.method, record.id) in seen:
                path = self.path / _LOGS[Record]
                raise InputError(f"{path} has {record.id} twice for {record.method}.")
            seen.add((record.method, record.id))
            if grade := grades.get((record.method, record.id)):
                target = record.target if grade.target is None else grade.target
                record = replace(record, **vars(replace(grade, target=target)))
            yield record

    def write_summary(self, columns: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        write_whole(self.path / _SUMMARY, csv_text(columns, rows).encode(errors="replace"))

    def write_report(self, page: str, figures: Mapping[str, bytes]) -> None:
        """Write the page and its figures. A user's own PDF with a figure's name is kept."""
        for name, content in figures.items():
            path = self.path / name
            if path.suffix == ".pdf" and path.exists() and _OUR_PDF not in path.read_bytes():
                logger.warning("%s is not jaxloop's, so that figure has no PDF.", path)
            else:
                write_whole(path, content)
        write_whole(self.page, page.encode(errors="xmlcharrefreplace"))

    def write_verdicts(self, verdicts: list[dict[str, Any]]) -> None:
        write_json(self.path / VERDICTS, verdicts)

    def write_findings(self, findings: dict[str, Any]) -> None:
        """Write search.json, sweep.json or tune.json. A number that overflowed becomes null."""
        findings = json.loads(json.dumps(findings), parse_constant=lambda _: None)
        write_json(self._findings, {"format_version": FORMAT_VERSION} | findings)

    def write_schedules(self, schedules: Iterable[Schedule]) -> None:
        """Save a search's winner and any control, marked as confirmed or not by the findings."""
        findings = read_json(self._findings)
        for (name, key), schedule in zip(SCHEDULE_FILES.items(), schedules, strict=False):
            if not schedule.has_code:
                replace(schedule, confirmed=findings[key]).save(self.path / name)
            else:
                logger.warning("There is no %s, because a file cannot hold an update rule.", name)

    def relabel_schedules(self) -> None:
        """Update `confirmed` in the existing schedule files, to match the current findings."""
        findings = read_json(self._findings)
        for name, key in SCHEDULE_FILES.items():
            path = self.path / name
            if path.exists() and key in findings:
                write_json(path, read_json(path) | {"confirmed": findings[key]})

    def _remove_report(self) -> None:
        for name in (_SUMMARY, _PAGE, VERDICTS):
            (self.path / name).unlink(missing_ok=True)

    @property
    def _findings(self) -> Path:
        return self.path / f"{self.run()['settings']['kind']}.json"

    def _merged_settings(self, settings: Settings) -> Settings:
        stored = self.run()["settings"]
        recorded = {record.method for record in self.records()}
        try:
            return merged_settings(stored, settings, recorded, self.path)
        except (AttributeError, KeyError, TypeError) as error:
            raise InputError(f"The settings in {self._run} are damaged ({error!r}).") from error


def _as_lines(entries: Iterable[Any]) -> bytes:
    return "".join(json.dumps(vars(entry)) + "\n" for entry in entries).encode()


def _whole_lines(path: Path) -> Iterator[bytes]:
    """A file's lines, each with a newline, except a last one that an interruption tore."""
    if path.exists():
        with path.open("rb") as file:
            for line in file:
                if line.endswith(b"\n"):
                    yield line
                elif _is_json(line):
                    yield line + b"\n"


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True

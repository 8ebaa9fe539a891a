"""Finds the runs, and groups those that may stand in a table as one model on one task."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from eval.analysis.outcomes import Items, outcomes_of, pooled, unseen
from eval.analysis.verdicts import is_mostly_cut_off
from eval.grading import BY_HARNESS
from eval.methods import BASELINE, CONSTANT
from eval.naming import Naming
from eval.store.folder import RECALL, RunFolder
from eval.store.settings import Settings, model_name, task_name, task_settings
from jaxloop.errors import InputError

MAX_RUNS = 10_000
_MODEL_KEYS = ("fingerprint", "dtype", "quantize", "config", "tokenizer")


@dataclass(frozen=True)
class ComparedRun:
    path: Path
    settings: Settings
    naming: Naming
    methods: dict[str, Items]  # over all lengths, with the constant guess last
    doubts: list[str]  # each ends a note that begins with the run's path

    @classmethod
    def read(cls, folder: RunFolder) -> ComparedRun:
        stored = folder.run()
        settings = stored["settings"]
        records = list(folder.records())
        kept, left_out = unseen(records, settings)
        held = Counter((record.method, record.length) for record in records)
        doubts = []
        if any(held[cell] < items for cell, items in folder.plan().items()):
            doubts.append("is unfinished, so its methods may have answered different items")
        has_replies = not all(record.scores for record in records)
        if settings["match"] != BY_HARNESS and has_replies and folder.has_old_grades:
            doubts.append("was graded by an earlier release. Run jaxloop report --reread on it")
        if undecided := sum(record.undecided for record in kept):
            doubts.append(f"has {undecided:,} answers whose comparison timed out or crashed")
        if left_out:
            doubts.append("leaves out the items that a loop was fitted or chosen on")
        methods = pooled(outcomes_of(kept, settings))
        naming = Naming.read(stored)
        if cut := [name for name, items in methods.items() if is_mostly_cut_off(items.values())]:
            names = ", ".join(map(naming.label, cut))
            doubts.append(f"shows no difference with {names}, whose replies were mostly cut off")
        return cls(folder.path, settings, naming, methods, doubts)

    @property
    def model(self) -> dict[str, Any]:
        """The facts that identify the run's model. A run from an earlier release lacks some."""
        facts = {key: self.settings[key] for key in _MODEL_KEYS if key in self.settings}
        digests = self.settings["digests"]
        return facts | {f"{part} files": digest for part, digest in digests.items()}

    @property
    def task(self) -> dict[str, Any]:
        """The facts that identify the run's task. Two runs must agree on those that both have."""
        items = sorted(outcome.question for outcome in self.methods[CONSTANT].values())
        asked = task_settings(self.settings, self.methods.keys() - {CONSTANT})
        return {"items": hash(tuple(items))} | asked


@dataclass
class Group:
    """One model on one task. Each method is paired with the baseline of its own run."""

    model: str
    task: str
    methods: dict[str, Items] = field(default_factory=dict)
    baselines: dict[str, Items | None] = field(default_factory=dict)
    naming: Naming = field(default_factory=Naming)

    def agrees_with(self, run: ComparedRun) -> bool:
        """Whether every method that both have was right on the same items."""

        def grades(items: Items) -> dict[int, bool]:
            return {outcome.question: outcome.correct for outcome in items.values()}

        shared = (self.methods.keys() & run.methods.keys()) - {CONSTANT}
        return all(grades(self.methods[name]) == grades(run.methods[name]) for name in shared)

    def add(self, run: ComparedRun) -> None:
        self.naming = run.naming.after(self.naming)
        for name, items in run.methods.items():
            if name not in self.methods or self.baselines[name] is None:
                self.methods[name], self.baselines[name] = items, run.methods.get(BASELINE)


def find_runs(paths: Sequence[Path]) -> list[RunFolder]:
    runs: dict[Path, RunFolder] = {}
    for path in paths:
        if not path.is_dir():
            raise InputError(f"{path} is not a folder. Give run folders, or folders of them.")
        within = {folder.path.resolve(): folder for folder in _runs_within(path)}
        if not within:
            raise InputError(f"{path} is not a run folder, and holds none: there is no run.json.")
        for resolved, folder in within.items():
            runs.setdefault(resolved, folder)  # each once, in the order given
        if len(runs) > MAX_RUNS:
            raise InputError(f"There are over {MAX_RUNS:,} runs, which is the limit.")
    if not runs:
        raise InputError("There are no runs to compare.")
    return list(runs.values())


def _runs_within(path: Path) -> Iterator[RunFolder]:
    if (folder := RunFolder(path)).holds_a_run:
        yield folder
        yield from (nested for nested in folder.nested() if nested.path.name == RECALL)
        return
    for child in sorted(path.iterdir()):
        if child.is_dir() and (RunFolder(child).holds_a_run or not child.is_symlink()):
            yield from _runs_within(child)


def grouped(folders: Sequence[RunFolder]) -> tuple[list[Group], list[str]]:
    """The groups, and a note on all that a reader must know of the runs."""
    notes: list[str] = []
    models, tasks = _Names(notes), _Names(notes)
    groups: dict[tuple[str, str], Group] = {}
    for run in map(ComparedRun.read, folders):
        if not run.methods:
            notes.append(f"{run.path} has no answers, and is left out.")
            continue
        notes += [f"{run.path} {doubt}." for doubt in run.doubts]
        model = models.of(model_name(run.settings), run.model, run.path)
        task = tasks.of(task_name(run.settings), run.task, run.path)
        if (earlier := groups.get((model, task))) and not earlier.agrees_with(run):
            task = f"{task} ({run.path})"
            notes.append(f"{run.path} has other grades than a run like it, so it stands apart.")
        groups.setdefault((model, task), Group(model, task)).add(run)
    if not groups:
        raise InputError("None of these runs has any answers yet.")
    # Schedules that differ only in a hash are numbered in this order, alike in every group.
    schedules = dict(pair for group in groups.values() for pair in group.naming.schedules.items())
    for group in groups.values():
        group.naming = replace(group.naming, schedules={**schedules, **group.naming.schedules})
    order = list(dict.fromkeys(model for model, _ in groups))
    return sorted(groups.values(), key=lambda group: order.index(group.model)), notes


class _Names:
    """Gives a name to each model or task. Two that differ never get the same one."""

    def __init__(self, notes: list[str]) -> None:
        self._notes = notes
        self._variants: dict[str, list[dict[str, Any]]] = {}

    def of(self, name: str, facts: dict[str, Any], path: Path) -> str:
        """The name, numbered as in "name (2)" if it was first given to one with other facts."""
        variants = self._variants.setdefault(name, [])
        differences = [
            [key for key in facts if key in variant and variant[key] != facts[key]]
            for variant in variants
        ]
        if all(differences):  # it agrees with no variant so far
            variants.append({})
            differences.append([])
            if len(variants) > 1:
                self._notes.append(
                    f"{name} ({len(variants)}) is from {path}. It differs from {name} in its "
                    f"{', '.join(differences[0])}."
                )
        index = differences.index([])
        variants[index] |= facts
        return f"{name} ({index + 1})" if index else name

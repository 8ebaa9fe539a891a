"""The page of `jaxloop compare`."""

import re
from collections.abc import Sequence
from itertools import compress

from eval.analysis.summary import summary_row
from eval.comparing import formats
from eval.comparing.runs import Group
from eval.comparing.table import TableRow
from eval.report.curve import Curves
from eval.report.page import Figure, Page, Section, Table
from eval.report.tables import points

MOST_DRAWN = 12  # the most pairs of a model and a task that get curves
_MOST_NAMED = 3


def comparison_page(
    groups: Sequence[Group], rows: Sequence[TableRow], notes: Sequence[str]
) -> Page:
    models = list(dict.fromkeys(group.model for group in groups))
    tasks = list(dict.fromkeys(group.task for group in groups))
    title = f"{_named(models, 'model')} on {_named(tasks, 'task')}"
    curves = [(group, _curves(group)) for group in groups]
    curves.sort(key=lambda pair: not pair[1].lines)  # curves against passes come first
    figures: list[Figure] = []
    for number, (group, group_curves) in enumerate(curves[:MOST_DRAWN], 1):
        name = re.sub(r"[^a-z0-9]+", "-", f"{group.model[:40]}-{group.task[:40]}".lower())
        prefix = f"{number}-{name.strip('-')}-"
        figures += group_curves.figures(prefix, f"{group.model}, on {group.task}")
    note = f"The first {MOST_DRAWN} pairs are drawn. To draw others, compare fewer runs."
    table = _table(rows, len(models) > 1, len(tasks) > 1)
    parts = [
        Section("Notes", notes),
        Section("The table", [table]),
        Section("More curves", [*figures[2:], *([note] if len(groups) > MOST_DRAWN else [])]),
    ]
    return Page(title, _verdict(rows, notes), figures[:2], parts, [table])


def _table(rows: Sequence[TableRow], has_models: bool, has_tasks: bool) -> Table:
    """The table, with a column for the model and for the task only if there are several."""
    names = list(compress(("model", "task"), (has_models, has_tasks)))
    groups = [
        [
            [*(getattr(row, name) for name in names), *formats.cells(row), "*" if row.sign else ""]
            for row in group
        ]
        for _, _, group in formats.by_model_and_task(rows)
    ]
    caption = f"{formats.CAPTION} A star marks a difference that is shown to be real."
    return Table([*names, *formats.HEADER, ""], groups, caption, words=len(names) + 1)


def _curves(group: Group) -> Curves:
    rows = [summary_row(method, None, items, [], {}) for method, items in group.methods.items()]
    return Curves(rows, group.methods, group.naming)


def _verdict(rows: Sequence[TableRow], notes: Sequence[str]) -> list[str]:
    tested = [row for row in rows if row.difference is not None]
    better = [row for row in tested if row.sign == 1]
    worse = [row for row in tested if row.sign == -1]
    if tested:
        lines = [
            f"Of {_counted(len(tested), 'comparison')} with a baseline, {len(better)} showed more "
            f"right answers, and {len(worse)} fewer."
        ]
    else:
        lines = ["Nothing is compared: no run has answers from the baseline and another method."]
    for word, changed in (("Better", better), ("Worse", worse)):
        largest_first = sorted(changed, key=lambda row: -abs(row.difference or 0))
        for row in largest_first[:_MOST_NAMED]:
            change = points(row.difference or 0)
            lines.append(f"{word}: {row.method} with {row.model} on {row.task}, {change} points.")
    lines += [f"Note: {note}" for note in notes[:_MOST_NAMED]]
    if len(notes) > _MOST_NAMED:
        lines.append(f"The page has {_counted(len(notes) - _MOST_NAMED, 'more note')}.")
    return lines


def _named(names: Sequence[str], noun: str) -> str:
    return names[0] if len(names) == 1 else _counted(len(names), noun)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

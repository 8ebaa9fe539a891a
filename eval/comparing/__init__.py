"""`compare`: run folders -> one table and its curves, with no model."""

import os
from collections.abc import Sequence
from pathlib import Path

from eval.comparing import formats
from eval.comparing.page import comparison_page
from eval.comparing.runs import find_runs, grouped
from eval.comparing.table import table_rows
from eval.report import Report
from eval.report.page import render
from eval.store.folder import RunFolder
from jaxloop.errors import InputError, require_list
from jaxloop.utils.files import claimed, local_path, read_json, write_json, write_whole

FORMAT_VERSION = 1
_INDEX, _PAGE = "comparison.json", "report.html"

Folder = str | os.PathLike[str]


def compare(runs: Folder | Sequence[Folder], out: Folder) -> Report:
    """Put runs in one table, as CSV, Markdown and LaTeX, with a page of their curves.

    Args:
        runs: Run folders, or folders of them. None of their files is changed.
        out: The folder for table.csv, table.md, table.tex, report.html and the figures. An earlier
            comparison there is replaced, and no other file is.

    Returns:
        The report, whose `rows` are those of table.csv.
    """
    given = [runs] if isinstance(runs, str | os.PathLike) else require_list("runs", runs)
    folder = local_path(out)
    require_no_run(folder)
    run_folders = find_runs(list(map(local_path, given)))
    groups, notes = grouped(run_folders)
    rows = table_rows(groups)
    page = comparison_page(groups, rows, notes)
    html, files = render(page)
    texts = {
        "table.csv": formats.as_csv(rows),
        "table.md": formats.as_markdown(rows, notes),
        "table.tex": formats.as_latex(rows, notes),
    }
    files |= {name: text.encode(errors="replace") for name, text in texts.items()}
    files[_PAGE] = html.encode(errors="xmlcharrefreplace")
    with claimed(folder):
        _replace(folder, files, [str(run.path) for run in run_folders])
    return Report(folder / _PAGE, page.title, page.verdict, rows, tables=page.tables)


def require_no_run(out: Path) -> None:
    if RunFolder(out).holds_a_run:
        raise InputError(f"{out} is a run folder, with a report of its own. Choose another --out.")


def _replace(folder: Path, files: dict[str, bytes], runs: list[str]) -> None:
    """Write a comparison's files in place of an earlier comparison's, and touch no others.

    The index lists a file before it is written, so an interruption leaves none unlisted.
    """
    index = folder / _INDEX
    earlier = set[str]()
    match read_json(index) if index.exists() else None:
        case {"format_version": 1, "runs": list(), "files": list(names)}:
            earlier = {Path(name).name for name in names}
        case dict():
            raise InputError(f"{index} is not jaxloop's. Move it, or choose another --out.")
    for name in sorted(files.keys() - earlier):
        if (folder / name).exists():
            raise InputError(
                f"{folder / name} is not from a comparison. Move it, or choose another --out."
            )
    content = {"format_version": FORMAT_VERSION, "runs": runs}
    write_json(index, content | {"files": sorted({*earlier, *files})})
    for name, data in files.items():
        write_whole(folder / name, data)
    for name in earlier - files.keys():
        (folder / name).unlink(missing_ok=True)
    write_json(index, content | {"files": sorted(files)})

"""A file's multiple choices: which columns hold them, and which of them each answer names."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from string import ascii_uppercase
from typing import Any, NamedTuple

from eval.files.answers import Written, marked_answer
from eval.files.columns import NO_CHOICES, Options, column_names, contains, named_in, texts_in
from eval.files.fields import as_text, find, has, is_empty, required, scores_in, unpacked
from eval.files.refusals import Flags, Unrecognised
from eval.files.rows import FileRow
from eval.grading.choice import ChoiceRule, is_letter
from jaxloop.errors import InputError, quote

_MAX_CHOICES = len(ascii_uppercase)  # of one row
_WITHOUT: dict[str, Flags] = {"have no choices": {"choices_column": NO_CHOICES}}

_LISTS = ("choices", "question.choices", "options", "endings")
_LABEL = re.compile(r"^\(?(\w)(?:\.0+|[.)]|(?<=[A-Z])[.)] .*)$")  # as in "1.0" and "B. Rome"
_IN_A_RUN = re.compile(r"(?:(option|choice|answer|sol|ending)[ _-]?)?\(?([a-z]|\d{1,2})\)?", re.I)


class Choices(NamedTuple):
    """One row's choices, and its answer as written."""

    place: str
    answer: str
    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()  # the labels that the row gives its choices, if any
    right: int = 0  # the position of the one that the answer names


def usual_column(
    rows: Sequence[FileRow], written: Sequence[Written], used: Sequence[str]
) -> str | None:
    """The column with a list of choices, or the run of columns whose cells the answers name."""
    first, answers = rows[0], [answer.texts[0] for answer in written]
    lists = [name for name in _LISTS if _has_column(first, name)]
    runs = _runs([name for name in column_names(rows) if name not in used])
    candidates = lists + [
        run for run in runs if _are_named(rows, answers, run) and not _are_operands(rows, run, used)
    ]
    if len(candidates) > 1:
        problem = f"{first.place}: the choices could be in {' or '.join(map(quote, candidates))}."
        raise Unrecognised(problem, offering(candidates))
    return next(iter(candidates), None)


def _has_column(row: FileRow, name: str) -> bool:
    return has(row.fields, name) or has(row.fields, f"{name}.text")


def possible_columns(rows: Sequence[FileRow]) -> list[str]:
    """All the columns that have a usual name for choices, and could be them."""
    lists = (name for name in _LISTS if not isinstance(unpacked(find(rows[0].fields, name)), str))
    return [*lists, *(name for run in _runs(column_names(rows)) for name in run.split(","))]


def offering(columns: Sequence[str]) -> dict[str, Flags]:
    return {f"offer {quote(column)} as choices": {"choices_column": column} for column in columns}


def named_among(rows: Sequence[FileRow], answers: Sequence[str], paths: Sequence[str]) -> list[str]:
    """The lists, and groups of columns, among `paths` whose cells the answers could name."""
    first = rows[0].fields
    lists = [name for name in paths if isinstance(unpacked(find(first, name)), list)]
    cells = [name for name in paths if name not in lists]
    if not all(map(is_letter, answers)):  # then only columns of words count
        cells = [name for name in cells if re.search(r"[^\W\d]", str(find(first, name)))]
    groups = [group for group in by_stem(cells) if len(group) > 1] or [cells]
    columns = [*lists, *(",".join(group) for group in groups if len(group) > 1)]
    is_varied = len(set(answers)) > 1
    return [name for name in columns if is_varied and _are_named(rows, answers, name, share=1)]


def by_stem(names: Sequence[str]) -> list[list[str]]:
    """Groups of names that differ only in their last character."""
    stems = dict.fromkeys(name[:-1] for name in names)
    return [[name for name in names if name[:-1] == stem] for stem in stems]


def _runs(names: Sequence[str]) -> list[str]:
    """The runs of consecutively named columns, such as `A,B,C` or `option1,option2`."""
    stems: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        if match := _IN_A_RUN.fullmatch(name):
            stem, label = match.groups(default="")
            if stem or label.isalpha():
                stems[stem.lower()][label.upper()] = name
    runs = []
    for columns in stems.values():
        start = next((first for first in "A01" if first in columns), "A")
        labels = ascii_uppercase if start == "A" else map(str, range(int(start), 100))
        run = []
        for label in labels:
            if label not in columns:
                break
            run.append(columns[label])
        if len(run) > 1:
            runs.append(",".join(run))
    return runs


def _are_operands(rows: Sequence[FileRow], run: str, used: Sequence[str]) -> bool:
    """Whether these are columns such as `a,b`, whose numbers the questions hold."""
    questions = list(map(" ".join, zip(*(texts_in(rows, name) for name in used), strict=True)))
    return run.startswith("a,b") and all(
        re.fullmatch(r"-?[\d.]+", cell) and contains(question, cell)
        for name in run.split(",")
        for question, cell in zip(questions, texts_in(rows, name), strict=True)
    )


def _are_named(
    rows: Sequence[FileRow], answers: Sequence[str], column: str, share: float = 0.51
) -> bool:
    """Whether this share of the answers name a choice here. The rest are refused later."""
    missed = 0
    for row, answer in zip(rows, answers, strict=True):
        spellings = []
        with suppress(InputError):
            choices = _listed(row, column, answer)
            spellings = [choices.labels, *(spelled(choices) for spelled in _FORMATS.values())]
        names_several = re.fullmatch(r"[A-E](,? ?[A-E])+", answer)
        missed += not names_several and all(_position(answer, among) is None for among in spellings)
        if missed > (1 - share) * len(rows):
            return False
    return True


def scored(row: FileRow, column: str) -> Choices:
    """A row's choices from a cell that maps each to a score. The top one is the answer."""
    scores = scores_in(unpacked(required(row, column)))
    best = [place for place, score in enumerate(scores.values()) if score == max(scores.values())]
    if len(best) != 1:
        raise Unrecognised(
            f"{row.place}: {quote(column)} must give one choice the top score, and gives it to "
            f"{len(best)}. Correct it or remove the row.",
            {"take the answers from 'target'": {"answer_column": "target"}},
        )
    choices = _choices(row, column, "", list(scores), [])
    return choices._replace(answer=choices.texts[best[0]], right=best[0])


def from_columns(
    rows: Sequence[FileRow],
    written: Sequence[Written],
    source: str,
    options: Options,
    answer_format: str | None,
) -> tuple[list[Choices], str | None]:
    """Each row's choices from the columns in `source`, and the format of the answers."""
    names = named_in(rows[0].fields, source)
    for name in names:
        if not any(_has_column(row, name) for row in rows):
            raise InputError(
                f"{rows[0].place}: there is no column {quote(name)}, which is named as a choice. "
                f"The columns are {quote(column_names(rows), 300)}."
            )
    for place, texts in written:
        if len(texts) > 1:
            raise InputError(f"{place}: with choices, the answer must be one, and not a list.")
    if options.joined_by:
        rows = [_split(row, source, options.joined_by) for row in rows]
    answers = [answer.texts[0] for answer in written]
    read = _with_distractors if options.distractors else _listed
    found = [read(row, source, answer) for row, answer in zip(rows, answers, strict=True)]
    if options.distractors:
        return found, answer_format
    return with_right(found, options.first_index, answer_format)


def _listed(row: FileRow, column: str, answer: str) -> Choices:
    """A row's choices, from one column that lists them or from several with commas between."""
    labels: Any
    names = named_in(row.fields, column)
    if len(names) > 1:
        texts = [required(row, name) for name in names[:2]]
        texts += [find(row.fields, name) for name in names[2:]]
        while len(texts) > 2 and is_empty(texts[-1]):  # this row has fewer choices
            texts.pop()
        labels = names[: len(texts)] if all(len(name) > 2 for name in names) else []
    else:
        parent = column.removesuffix(".text")
        path = f"{parent}.text" if has(row.fields, f"{parent}.text") else column
        texts = unpacked(required(row, path))
        labels = unpacked(find(row.fields, f"{parent}.label"))
        if has(texts, "text"):  # a table's cell that holds both
            texts, labels = find(texts, "text"), find(texts, "label")
        elif isinstance(texts, tuple):  # as in {"A": "Paris", "B": "Rome"}
            labels, texts = [name for name, _ in texts], [text for _, text in texts]
    if not isinstance(texts, list) or len(texts) < 2:
        raise Unrecognised(
            f"{row.place}: {quote(column)} must hold a list of at least two choices, as in "
            '["yes", "no"].',
            _WITHOUT,
        )
    labels = labels if isinstance(labels, list) else []
    if labels and len(labels) != len(texts):
        raise InputError(f"{row.place}: there are {len(texts)} choices but {len(labels)} labels.")
    return _choices(row, column, answer, texts, labels)


def refuse_joined(rows: Sequence[FileRow], column: str, written: Sequence[Written]) -> None:
    """Refuse distractors that have a separator far more often than the answers do."""
    cells = [cell for row in rows if isinstance(cell := unpacked(find(row.fields, column)), str)]
    answers = [answer.texts[0] for answer in written]
    for mark in (";", "|", "\n", ", "):
        surplus = sum(mark in cell for cell in cells) - sum(mark in text for text in answers)
        if 2 * surplus > len(rows) or (mark == ";" and 10 * surplus > len(rows)):
            raise Unrecognised(
                f"{rows[0].place}: {quote(column)} seems to join several wrong answers with "
                f'{mark!r}. Write them as a list, as in ["a", "b"], or each in its own column.',
                {"do without that flag": {"distractors": None}},
            )


def _split(row: FileRow, column: str, pattern: str) -> FileRow:
    """The row with a list in place of the text that joins its choices."""
    parts = re.split(pattern, as_text(row, column, required(row, column)))
    return row._replace(fields=((column, [part for part in parts if part.strip()]),))


def _with_distractors(row: FileRow, columns: str, answer: str) -> Choices:
    """A row's choices: its answer first, and then the wrong ones from these columns."""
    cells = [required(row, name) for name in named_in(row.fields, columns)]
    if len(cells) == 1 and isinstance(unpacked(cells[0]), list):
        cells = unpacked(cells[0])
    wrong = [cell for cell in cells if not is_empty(cell)] or [None]
    choices = _choices(row, columns, answer, [answer, *wrong], [])
    if choices.texts[0] in choices.texts[1:]:
        raise InputError(f"{row.place}: the answer {quote(answer)} is also among its distractors.")
    return choices


def _choices(
    row: FileRow, column: str, answer: str, texts: list[Any], labels: list[Any]
) -> Choices:
    if len(texts) > _MAX_CHOICES:
        raise InputError(f"{row.place}: the limit is {_MAX_CHOICES} choices.")

    def stripped(cells: list[Any]) -> tuple[str, ...]:
        return tuple(as_text(row, column, cell).strip() for cell in cells)

    offered = stripped(texts)
    row_labels = stripped(labels)
    pairs = zip(ascii_uppercase, offered, strict=False)
    lettered = [re.fullmatch(rf"\(?{letter}[.)]\s*(.+)", text, re.S) for letter, text in pairs]
    if all(lettered):  # as in "A) 21"
        row_labels = row_labels or offered
        offered = tuple(match[1] for match in lettered if match)
    return Choices(row.place, answer, offered, row_labels)


def refer_to_each_other(texts: Sequence[str]) -> bool:
    """Whether a choice refers to others, as "None of the above" does, so that order matters."""
    return any(re.search(r"of the above|\b[A-E],? (?:and|or|&) [A-E]\b", text) for text in texts)


def are_listed(texts: Sequence[str], prompt: str) -> bool:
    """Whether a prompt has each of these choices after its letter, as in `(B) Rome`."""
    return all(
        text in prompt and re.search(rf"\b{letter}[.):\]]\s*{re.escape(text)}", prompt, re.I)
        for letter, text in zip(ascii_uppercase, texts, strict=False)
    )


def _position(answer: str, among: Sequence[str]) -> int | None:
    """The index of the text in `among` that an answer names, or None.

    Letter case counts only where it tells two choices apart.
    """
    spellings = answer, marked_answer(answer), _LABEL.sub(r"\1", answer.strip())
    for key in (str.strip, ChoiceRule.key):
        keys = list(map(key, among))
        for spelling in spellings:
            if key(spelling) in keys:
                return keys.index(key(spelling))
    return None


_INDICES = ("a 0-based index", "a 1-based index")
# The formats in which answers name their choices. Each gives the names of a row's choices.
_FORMATS: dict[str, Callable[[Choices], Sequence[str]]] = {
    "a letter": lambda row: ascii_uppercase[: len(row.texts)],
    _INDICES[0]: lambda row: [str(index) for index in range(len(row.texts))],
    _INDICES[1]: lambda row: [str(index + 1) for index in range(len(row.texts))],
    "a choice's text": lambda row: row.texts,
}


def with_right(
    rows: Sequence[Choices], first_index: int | None, known: str | None = None
) -> tuple[list[Choices], str]:
    """The rows with their right choices, and the one format that fits all the answers.

    An answer that is one of its row's labels names that choice in any format, unless it is also
    a choice's text, and more answers are texts. A `known` format, from another file, wins if it
    fits.
    """
    allowed = list(_FORMATS) if first_index is None else [_INDICES[first_index]]
    labelled = [_position(row.answer, row.labels) for row in rows]
    if None in labelled and any(row.labels for row in rows):
        by_text = [_position(row.answer, row.texts) for row in rows]
        if by_text.count(None) < labelled.count(None):
            pairs = zip(by_text, labelled, strict=True)
            labelled = [label if text is None else text for text, label in pairs]
    by_format = {
        name: [
            _position(row.answer, _FORMATS[name](row)) if position is None else position
            for row, position in zip(rows, labelled, strict=True)
        ]
        for name in allowed
    }
    fitting = {name: positions for name, positions in by_format.items() if None not in positions}
    if not fitting:
        name = min(by_format, key=lambda name: by_format[name].count(None))
        row = rows[by_format[name].index(None)]
        raise Unrecognised(
            f"{row.place}: the answer {quote(row.answer)} names none of its {len(row.texts)} "
            f"choices as {name}. All answers must be letters, or all indices, or all texts.",
            _WITHOUT if 2 * by_format[name].count(None) > len(rows) else {},
        )
    name = known if known in fitting else next(iter(fitting))
    rivals = [] if name == known else list(fitting)
    for other in rivals:
        for row, ours, theirs in zip(rows, fitting[name], fitting[other], strict=True):
            if ours != theirs:
                raise Unrecognised(
                    f"{row.place}: the answer {quote(row.answer)} could be {name} or {other}, as "
                    "could all the others. Write them in a form that fits only one.",
                    {f"count from {first}": {"first_index": first} for first in (0, 1)},
                )
    return [row._replace(right=at or 0) for row, at in zip(rows, fitting[name], strict=True)], name

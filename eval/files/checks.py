"""Stops at a file that could be misread, and suggests roles that give no answer away."""

import re
from collections import defaultdict
from collections.abc import Sequence

from eval.files import choices, columns
from eval.files.answers import Written
from eval.files.columns import Options, contains, other_columns, texts_in
from eval.files.fields import is_within
from eval.files.questions import Question
from eval.files.refusals import Flags, Unrecognised, listed
from eval.files.rows import FileRow, plain_name
from eval.grading.rule import Target, accepted
from jaxloop.errors import InputError, quote

# A name like these may be the answer's, so no remedy shows its column.
_TELLING = re.compile("answer|correct|gold|target|label|output|solution|expla|rationale", re.I)
_WRONG = re.compile("distractor|incorrect|wrong", re.I)
_TOTAL = re.compile(r"\W*(?:(?:grand |sub)?totals?(?: score| \(.*\))?|sum|average|mean)\W*", re.I)
_FREE_TEXT = re.compile("note|comment|remark|explanation", re.I)


def answer_column(rows: Sequence[FileRow], options: Options) -> str:
    """The one column of answers. If none has a usual name, the refusal offers the likeliest."""
    names = options.named(rows[0], "answer")
    if len(names) == 1:
        return names[0]
    problem = f"the answer could be in {' or '.join(map(quote, names))}"
    if not names:
        problem = f"'answer' is not among {quote(columns.column_names(rows), 300)}"
        paths = other_columns(rows, options.candidates(rows[0].fields, "prompt"))
        plain = [path for path in paths if not columns.is_bookkeeping(path)]

        def unlikeliness(path: str) -> tuple[bool, bool, bool, int]:
            cells = texts_in(rows, path)
            rest = [other for other in plain if other != path]
            is_named = _TELLING.search(path) and not _WRONG.search(path)
            is_index = choices.named_among(rows, cells, rest)
            return not is_index, not is_named, len(set(cells)) == 1, sum(map(len, cells))

        likely = [path for path in reversed(paths) if path in plain or _TELLING.search(path)]
        names = sorted(likely, key=unlikeliness)[:1]
    remedies = {f"take the answers from {quote(name)}": {"answer_column": name} for name in names}
    raise Unrecognised(
        f"{rows[0].place}: {problem}. Name its column with --answer-column.", remedies
    )


def unused_columns(rows: Sequence[FileRow], options: Options, others: Sequence[str]) -> list[str]:
    """Those of the `others` that nothing accounts for. A layout accounts for all its columns."""
    if options.layout:
        return []
    turned_off = [] if options.may_have_choices else choices.possible_columns(rows)
    plain = (path for path in others if not columns.is_bookkeeping(path))
    return [path for path in plain if not any(is_within(path, name) for name in turned_off)]


def refuse_unused(
    rows: Sequence[FileRow],
    questions: Sequence[Question],
    prompts: Sequence[str],
    unused: Sequence[str],
    rights: list[list[str]],
) -> None:
    texts = [question.whole_text for question in questions]
    unknown = [path for path in unused if not _adds_nothing(texts_in(rows, path), texts)]
    if not unknown:
        return
    remedies = _as_distractors(unknown) | _showing(rows, prompts, unknown, rights)
    remedies[f"leave out {listed(unknown)}"] = {"prompt_column": ",".join(prompts)}
    raise Unrecognised(
        f"{rows[0].place}: {listed(unknown)} would not be shown, and may belong to the question.",
        remedies,
    )


def refuse_choices(
    rows: Sequence[FileRow],
    written: Sequence[Written],
    prompts: Sequence[str],
    unused: Sequence[str],
) -> None:
    """Refuse unused columns that the answers could name."""
    if named := choices.named_among(rows, [answer.texts[0] for answer in written], unused):
        remedies = choices.offering(named)
        if prompts:  # no other column is offered for showing, since it may tell the right choice
            remedies["have no choices"] = {
                "choices_column": columns.NO_CHOICES,
                "prompt_column": ",".join(prompts),
            }
        problem = f"{rows[0].place}: the answers could name choices in {listed(named)}."
        raise Unrecognised(problem, remedies)


def without_prompt(
    rows: Sequence[FileRow], options: Options, unused: Sequence[str], rights: list[list[str]]
) -> Unrecognised:
    """The refusal of a file with no usual name for its prompts, or with several."""
    candidates = options.candidates(rows[0].fields, "prompt")
    remedies = _as_distractors(unused) | _showing(rows, [], unused, rights)
    for name in candidates or unused[:1]:
        remedies |= _showing(rows, [], [name], rights)
    where = (
        f"could be in {' or '.join(map(quote, candidates))}" if candidates else "has no usual name"
    )
    problem = f"{rows[0].place}: the prompt {where}. Name its column with --prompt-column."
    return Unrecognised(problem, remedies)


def refuse_alike(
    rows: Sequence[FileRow],
    shown: Sequence[object],
    targets: Sequence[Target],
    prompts: Sequence[str],
    others: Sequence[str],
) -> None:
    """Refuse a file if over a tenth of its items are `shown` as one with another answer is."""
    rights = [[str(text).strip().casefold() for text in accepted(target)] for target in targets]
    by_item = defaultdict(set)
    for item, texts in zip(shown, rights, strict=True):
        by_item[item].add(frozenset(texts))
    places = [row.place for row, item in zip(rows, shown, strict=True) if len(by_item[item]) > 1]
    if 10 * len(places) <= len(rows):
        return
    remedies: dict[str, Flags] = {}
    for path in others:
        if not re.fullmatch(r"(.*[\W_])?idx?", path, re.I):  # an id tells rows apart, to no use
            remedies |= _showing(rows, prompts, [path], rights)
    raise Unrecognised(
        f"{places[0]}: {len(places)} of the {len(rows)} items, such as this, are shown exactly as "
        "one with another answer is. Show what tells them apart, or list an item's answers in one "
        "row.",
        remedies,
    )


def refuse_total(last: FileRow, prompt: str) -> None:
    """Refuse a last row with a label such as "Total", which a spreadsheet may end with."""
    first_cell = last.fields[0][1] if last.in_table else ""
    for label in (prompt, first_cell):
        if _TOTAL.fullmatch(label):
            raise InputError(
                f"{last.place}: the last row, {quote(label)}, seems to sum up the others. Remove "
                "it or, if it is an item, move it up."
            )


def refuse_split_cells(rows: Sequence[FileRow], answer: str, used: Sequence[str]) -> None:
    """Refuse a row whose answer seems to have been shifted or split by an unquoted comma.

    Such a comma pushes the rest of its row to the right, which goes unnoticed if the column after
    the answer has room.
    """
    names = [plain_name(name) for name, _ in rows[0].fields]
    if rows[0].form != "," or plain_name(answer) not in names[:-1]:
        return
    index = names.index(plain_name(answer))
    next_name = names[index + 1]
    if next_name in map(plain_name, used):
        return
    # Each row's answer, and the cell after it.
    pairs = [(row.fields[index][1], row.fields[index + 1][1]) for row in rows]

    def is_rare(count: int) -> bool:
        return 2 * count <= len(rows)

    numbers = [next_cell for _, next_cell in pairs if re.fullmatch(r"[-\d.]+", next_cell)]
    holds_text = _FREE_TEXT.search(next_name) or is_rare(len(numbers))
    spaced = [any(re.fullmatch(r" \S(.*\S)?", cell) for cell in pair) for pair in pairs]
    spaces_are_rare = is_rare(sum(spaced))
    long_rows_are_rare = is_rare(sum(row.is_too_long for row in rows))
    for row, (answer_cell, next_cell), is_spaced in zip(rows, pairs, spaced, strict=True):
        joined = f"{answer_cell},{next_cell}"
        is_thousands = holds_text and re.fullmatch(r"\W{0,2}\d{1,3},\d{3}(\.\d+)?", joined)
        is_pushed = (is_spaced and spaces_are_rare) or (row.is_too_long and long_rows_are_rare)
        if is_thousands or (is_pushed and next_cell.strip()):
            raise InputError(
                f"{row.place}: a comma may have split a cell, so that {quote(answer_cell)} is read "
                f"as the answer and {quote(next_cell)} as {quote(next_name)}. Put a cell that "
                "holds a comma in double quotes. If the row is right, save the file with tabs."
            )


def _as_distractors(paths: Sequence[str]) -> dict[str, Flags]:
    groups = choices.by_stem([path for path in paths if _WRONG.search(path)])
    return {
        f"offer {listed(group)} as wrong choices": {"distractors": ",".join(group)}
        for group in sorted(groups, key=len, reverse=True)[:1]
    }


def _adds_nothing(cells: Sequence[str], questions: Sequence[str]) -> bool:
    """Whether a column is constant, which one row cannot show, or is within the questions."""
    is_constant = len(cells) > 1 and len(set(cells)) == 1
    pairs = zip(questions, cells, strict=True)
    return is_constant or all(contains(question, cell) for question, cell in pairs if cell)


def _showing(
    rows: Sequence[FileRow], prompts: Sequence[str], more: Sequence[str], rights: list[list[str]]
) -> dict[str, Flags]:
    """The remedy that adds those of `more` to the prompt that give no answer away, if few."""
    safe = [
        path
        for path in more
        if not (_TELLING.search(path) or _WRONG.search(path))
        and not _gives_away(texts_in(rows, path), rights)
    ]
    order = {plain_name(path): place for place, path in enumerate(other_columns(rows, ()))}
    shown = sorted([*prompts, *safe], key=lambda name: order.get(plain_name(name), len(order)))
    return (
        {f"show {listed(safe)}": {"prompt_column": ",".join(shown)}} if 0 < len(safe) <= 3 else {}
    )


def _gives_away(cells: Sequence[str], rights: list[list[str]]) -> bool:
    """Whether cells hold their own row's answer more often than another's, or are a code for it."""

    def holding(answers: list[list[str]]) -> int:
        pairs = zip(cells, answers, strict=True)
        return sum(any(contains(cell, text) for text in texts) for cell, texts in pairs if cell)

    own, filled = holding(rights), sum(map(bool, cells))
    others = holding(rights[1:] + rights[:1]) if len(cells) > 1 else 0
    if own - others > max(1, filled / 10) or others < own == filled:
        return True
    codes = {(cell, texts[0]) for cell, texts in zip(cells, rights, strict=True)}
    return len(codes) == len(set(cells)) <= len(cells) / 2

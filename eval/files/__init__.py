"""The one place that decides how a file is read. It reads only what it recognises.

`rows` parses the file, `columns` finds the prompts and answers, `choices` the multiple choices, and
`answers` the matching rule. `checks` stops at whatever could be misread, and `refusals` finds the
flags that work.
"""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from eval.files import answers, checks, choices, columns, labels, questions
from eval.files.answers import Written
from eval.files.columns import Options, named_in
from eval.files.fields import all_text, required, scores_in, unpacked
from eval.files.questions import Question
from eval.files.refusals import Flags, Unrecognised, as_arguments, remedy_lines
from eval.files.rows import FileRow, plain_name, read_rows, rows_in_memory
from eval.grading import BY_PROBABILITY, Match
from eval.grading.rule import Target
from jaxloop.errors import InputError, quote, require_list
from jaxloop.utils.files import local_path

Rows = str | os.PathLike[str] | Iterable[Mapping[str, Any]]


class Sample(NamedTuple):
    """What one row says."""

    question: Question
    identity: str  # the question as read with no flags, if that tells the rows apart
    target: Target  # with choices, the right one's text
    solution: str | None  # the answer as written, if that is a worked solution
    explanation: str  # a worked solution in a column of its own, or else empty
    choices: tuple[str, ...] = ()
    right: int = 0  # the position of the right choice


class Dataset(NamedTuple):
    samples: list[Sample]
    match: Match
    is_unordered: bool  # whether the choices have no order of their own
    answer_format: str | None  # how the answers name their choices
    choice_columns: list[str]
    labels: list[str]  # the names of its classes, if the answers are their numbers
    flags: str  # the command-line flags that would name the columns that were read


def name_of(data: Rows) -> str:
    return str(local_path(data)) if isinstance(data, str | os.PathLike) else "a list of rows"


def read(data: Rows, given: Options, answer_format: str | None = None) -> Dataset:
    """Read all the rows, or refuse them with the first row and the flags that would work.

    `answer_format` is that of another file of the same task.
    """
    name = name_of(data)

    @cache
    def rows_under(header: str | None) -> list[FileRow]:
        if isinstance(data, str | os.PathLike):
            rows = list(read_rows(Path(name), given._replace(columns=header).as_header()))
        else:
            rows = list(rows_in_memory(require_list("The rows", data)))
        if header and not rows[0].in_table:
            raise InputError(f"--columns is for a table with no header. {name} has its own names.")
        return rows

    def read_with(flags: Flags) -> Dataset:
        options = given._replace(**flags)
        rows = rows_under(options.columns)
        return _dataset(name, rows, options, answer_format)

    try:
        return read_with({})
    except Unrecognised as refusal:
        lines = [str(refusal)]
        with suppress(Unrecognised):  # a table with no header, whose first line is quoted already
            fields = rows_under(given.columns)[0].fields
            cells = (f"{column}: {quote(all_text(cell), 60)}" for column, cell in fields[:20])
            lines.append(f"The first row is {', '.join(cells)}.")
        raise InputError("\n".join([*lines, *remedy_lines(refusal, read_with)])) from None


def _dataset(name: str, rows: list[FileRow], given: Options, answer_format: str | None) -> Dataset:
    first, options = rows[0], given.with_layout(rows)
    answer = checks.answer_column(rows, options)
    prompts = options.prompt_columns(first)

    # The answers, and any choices.
    is_scored = bool(scores_in(unpacked(required(first, answer))))
    offered = [choices.scored(row, answer) for row in rows] if is_scored else []
    written = [Written(row.place, [row.answer]) for row in offered]
    written = written or answers.written_answers(rows, answer, options.match)
    source = options.choices_column or options.distractors
    if not options.may_have_choices:
        source, offered = None, []
    elif not source and not is_scored:
        source = choices.usual_column(rows, written, [answer, *prompts])
    if source and source == given.distractors:  # a layout knows how its own are written
        choices.refuse_joined(rows, source, written)
    if source:
        offered, answer_format = choices.from_columns(rows, written, source, options, answer_format)
    choice_columns = named_in(first.fields, source) if source else []

    # The questions, which must leave no column unaccounted for.
    hidden = [answer, *choice_columns, *(["target"] if is_scored else [])]
    shown = questions.shown_columns(rows, options, prompts, hidden)
    used = [*prompts, *shown.before, *shown.in_templates, *hidden]
    checks.refuse_split_cells(rows, answer, used)
    others = columns.other_columns(rows, [*used, answer.partition(".")[0]])
    unused = checks.unused_columns(rows, options, others)
    if options.may_have_choices and not offered:
        checks.refuse_choices(rows, written, prompts, unused)
    rights = [[row.texts[row.right]] for row in offered] or [row.texts for row in written]
    if options.needs_prompt and not prompts:
        raise checks.without_prompt(rows, options, unused, rights)
    asked = [questions.question_in(row, shown) for row in rows]
    checks.refuse_total(rows[-1], asked[-1].text())
    if not options.prompt_column and set(shown.in_templates).isdisjoint(options.in_direct_prompt):
        checks.refuse_unused(rows, asked, prompts, unused, rights)

    # The matching rule, and the targets.
    classes = [] if offered else labels.as_choices(name, first, answer, written, options)
    if classes:
        written = [Written(row.place, [row.texts[row.right]]) for row in classes]
        offered = classes if options.match in BY_PROBABILITY else []
    if options.match in BY_PROBABILITY and not offered:
        raise InputError(
            f"--match {options.match} needs choices. Name them with --choices-column or, if the "
            "prompts list them, use --match choice."
        )
    usual_match = "letter" if offered else "choice" if classes else None
    match = options.match or usual_match or answers.usual_match(answers.final_answers(written))
    targets: list[Target] = [row.texts[row.right] for row in offered or classes]
    targets = targets or answers.targets(written, match, first.form)

    samples = []
    for index, identity in enumerate(questions.identities(rows, options, asked)):
        solution = answers.solution(written[index].texts[0], targets[index], bool(offered))
        explanation = answers.explanation(rows[index], used)
        sample = Sample(asked[index], identity, targets[index], solution, explanation)
        if offered:
            sample = sample._replace(choices=offered[index].texts, right=offered[index].right)
        samples.append(sample)
    items = [(" ".join(one.question.whole_text.split()), *sorted(one.choices)) for one in samples]
    checks.refuse_alike(rows, items, targets, prompts, others)

    listed_in = None if options.distractors else source
    flags = {
        "prompt_column": ",".join([*shown.context, *prompts]) or None,
        "answer_column": answer,
        "choices_column": listed_in,
        "first_index": options.first_index,
    }
    return Dataset(
        samples,
        match,
        is_unordered=is_scored or bool(options.distractors),
        answer_format=answer_format,
        choice_columns=list(map(plain_name, choice_columns)) if listed_in else [],
        labels=list(classes[0].texts) if classes else [],
        flags=f"the layout of {options.layout}" if options.template else as_arguments(flags),
    )

"""The one place that decides how a file is read. It reads only what it recognises.

`rows` parses the file, `layouts` and `columns` find the prompts and answers, `choices` the multiple
choices, and `answers` the matching rule. `unknown` stops at any other column, and `refusals` finds
the flags that work.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from eval.files import answers, choices, columns, labels, slips, unknown
from eval.files.answers import Written
from eval.files.choices import Choices
from eval.files.columns import Options, context_columns, named_in
from eval.files.fields import all_text, find, has, is_within, required, scores_in, unpacked
from eval.files.questions import Question, identities, question_in
from eval.files.refusals import Flags, Unrecognised, as_arguments, remedy_lines
from eval.files.rows import FileRow, plain_name, read_rows, rows_in_memory
from eval.grading import BY_PROBABILITY, Match
from eval.grading.rule import Target
from jaxloop.errors import InputError, quote, require_list
from jaxloop.utils.files import local_path

Rows = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
_WITH_CHOICES = (None, "choice", *BY_PROBABILITY)  # the matches that have a use for them
_EXPLANATIONS = "solution", "rationale", "explanation", "reasoning"


class Table(NamedTuple):
    """A file's questions, answers and choices, with an entry for each row."""

    match: Match
    questions: list[Question]
    identities: list[str]  # each question as read with no flags, if that tells the rows apart
    answers: list[Written]
    targets: list[Target]  # with choices, the right one's text
    choices: list[Choices]  # empty unless the file is multiple choice
    positions: list[int]  # of the right choices
    is_unordered: bool  # whether the choices have no order of their own
    reading: str | None  # how the answers name their choices
    choice_columns: list[str]
    labels: list[str]  # the names of its classes, if the answers are their numbers
    flags: str  # the command-line flags that would name the columns that were read
    explanations: list[str]  # from any column of worked solutions, or else empty texts


def name_of(data: Rows) -> str:
    return str(local_path(data)) if isinstance(data, str | os.PathLike) else "a list of rows"


def read(data: Rows, given: Options, reading: str | None = None) -> Table:
    """Read all the rows, or refuse them with the first row and the flags that would work.

    `reading` is that of another file of the same task.
    """

    @cache
    def rows_under(header: str | None) -> list[FileRow]:
        if isinstance(data, str | os.PathLike):
            rows = list(read_rows(Path(name_of(data)), given._replace(columns=header).as_header()))
        else:
            rows = list(rows_in_memory(require_list("The rows", data)))
        if header and not rows[0].in_table:
            raise InputError(
                f"--columns is for a table with no header. {name_of(data)} has its own names."
            )
        return slips.without_spaced_separators(rows)

    def read_with(flags: Flags) -> Table:
        options = given._replace(**flags)
        return _table(data, rows_under(options.columns), options, reading)

    try:
        return read_with({})
    except Unrecognised as refusal:
        lines = [str(refusal)]
        with suppress(Unrecognised):  # a table with no header, whose first line is quoted already
            fields = rows_under(given.columns)[0].fields
            cells = (f"{name}: {quote(all_text(cell), 60)}" for name, cell in fields[:20])
            lines.append(f"The first row is {', '.join(cells)}.")
        raise InputError("\n".join([*lines, *remedy_lines(refusal, read_with)])) from None


def _table(data: Rows, rows: list[FileRow], given: Options, reading: str | None) -> Table:
    first = rows[0]
    options = given.with_layout(rows)
    answer = unknown.answer_column(rows, options)
    has_choices = callable(options.match) or options.match in _WITH_CHOICES
    has_choices &= plain_name(options.choices_column or "") != choices.NO_CHOICES
    is_scored = bool(scores_in(unpacked(required(first, answer))))
    offered = [choices.scored(row, answer) for row in rows] if is_scored else []
    if is_scored:
        written = [Written(row.place, [row.texts[int(row.answer)]]) for row in offered]
    else:
        as_written = options.match in answers.AS_WRITTEN
        written = answers.written_answers(rows, answer, as_written=as_written)
    firsts = [row.texts[0] for row in written]

    asks_prompt = options.has_input and not options.template
    candidates = options.named(first, "prompt") if asks_prompt else []
    prompts = named_in(first.fields, candidates[0]) if len(candidates) == 1 else []

    source = options.choices_column or options.distractors
    if not source and has_choices and not is_scored:
        source = choices.usual_column(rows, firsts, [answer, *prompts])
    if not has_choices:
        if plain_name(given.choices_column or given.distractors or "none") != choices.NO_CHOICES:
            raise InputError(
                f"--match {options.match} has no use for choices. Use letter, likelihood or choice."
            )
        source, offered = None, []
    elif source:
        offered = _choices(rows, written, source, options, given)
    positions = [0] * len(offered)  # with distractors, the right choice is read first
    if offered and not options.distractors:
        positions, reading = choices.right_positions(
            offered, first_index=options.first_index, known=reading
        )
    chosen = [row.texts[position] for row, position in zip(offered, positions, strict=True)]
    rights = [[text] for text in chosen] or [row.texts for row in written]

    choice_columns = named_in(first.fields, source) if source else []
    unshown = [answer, *choice_columns, *(["target"] if is_scored else [])]
    columns.refuse_misspelt(rows, options.in_prompts)
    in_templates = [
        plain_name(name)
        for name in options.in_prompts
        if any(has(row.fields, name) for row in rows)
        and not any(is_within(name, other) or is_within(other, name) for other in unshown)
    ]
    context = context_columns(rows, prompts, [*prompts, *unshown]) if prompts else []
    for_all_methods = [name for name in in_templates if name in options.in_direct_prompt]
    before = [*map(plain_name, context), *for_all_methods]
    before = [name for name in before if name not in map(plain_name, prompts)]
    used = [*prompts, *before, *in_templates, *unshown]
    slips.refuse_split_cells(rows, answer, used)

    # A layout accounts for every column, and an answer with parts for all of its parts.
    others = columns.other_columns(rows, [*used, answer.partition(".")[0]])
    unused = [] if options.layout else [path for path in others if not columns.is_aside(path)]
    if not has_choices:
        usual = choices.possible_columns(rows)
        unused = [path for path in unused if not any(is_within(path, name) for name in usual)]
    elif not offered:
        unknown.refuse_choices(rows, firsts, prompts, unused)
    if asks_prompt and not prompts:
        raise unknown.without_prompt(rows, candidates, unused, rights)

    questions = [question_in(row, before, prompts, in_templates, options.template) for row in rows]
    slips.refuse_total(rows[-1], questions[-1].text())
    if not options.prompt_column and not for_all_methods:
        unknown.refuse_unused(rows, questions, prompts, unused, rights)

    names = [] if offered else labels.names_of(name_of(data), first, answer, firsts, options)
    if names:
        classes = labels.as_choices(written, names)
        first_index = options.first_index if options.labels else 0
        indices, _ = choices.right_positions(classes, first_index=first_index)
        chosen = [names[index] for index in indices]
        written = [Written(row.place, [name]) for row, name in zip(rows, chosen, strict=True)]
        if options.match in BY_PROBABILITY:
            offered, positions = classes, indices
    if options.match in BY_PROBABILITY and not offered:
        raise InputError(
            f"--match {options.match} needs choices. Name them with --choices-column or, if the "
            "prompts list them, use --match choice."
        )
    usual_match = "letter" if offered else "choice" if names else None
    match = options.match or usual_match or answers.usual_match(answers.final_answers(written))
    targets: list[Target] = [*chosen] or answers.targets(written, match, first.form)
    lists = [tuple(sorted(row.texts)) for row in offered] or [()] * len(rows)
    texts = (" ".join(question.whole_text.split()) for question in questions)
    unknown.refuse_alike(rows, list(zip(texts, lists, strict=True)), targets, prompts, others)

    listed_in = None if options.distractors else source
    shown = ",".join([*context, *prompts]) or None
    flags = {"prompt_column": shown, "answer_column": answer, "choices_column": listed_in}
    return Table(
        match,
        questions,
        identities(rows, options, questions),
        written,
        targets,
        offered,
        positions,
        is_scored or bool(options.distractors),
        reading,
        list(map(plain_name, choice_columns)) if listed_in else [],
        names,
        f"the layout of {options.layout}" if options.template else as_arguments(flags),
        [_explanation(row, used) for row in rows],
    )


def _explanation(row: FileRow, used: Sequence[str]) -> str:
    cells = (find(row.fields, name) for name in _EXPLANATIONS if name not in map(plain_name, used))
    return next((cell.strip() for cell in cells if isinstance(cell, str)), "")


def _choices(
    rows: Sequence[FileRow],
    written: Sequence[Written],
    source: str,
    options: Options,
    given: Options,
) -> list[Choices]:
    names = named_in(rows[0].fields, source)
    for name in names:
        if not any(has(row.fields, name) or has(row.fields, f"{name}.text") for row in rows):
            raise InputError(
                f"{rows[0].place}: there is no column {quote(name)}, which is named as a choice. "
                f"The columns are {quote(columns.column_names(rows), 300)}."
            )
    for place, texts in written:
        if len(texts) > 1:
            raise InputError(f"{place}: with choices, the answer must be one, and not a list.")
    if options.joined_by:
        rows = [choices.split(row, source, options.joined_by) for row in rows]
    pairs = [(row, answer.texts[0]) for row, answer in zip(rows, written, strict=True)]
    if not options.distractors:
        return [choices.choices_in(row, source, answer) for row, answer in pairs]
    if given.distractors and len(names) == 1:
        choices.refuse_joined(rows, source, [answer for _, answer in pairs])
    return [choices.with_distractors(row, source, text) for row, text in pairs]

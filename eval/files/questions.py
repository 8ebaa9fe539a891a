"""What each row of a file asks."""

import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import NamedTuple

from eval.files.columns import Options, column_names, contains
from eval.files.fields import as_passage, as_text, as_turn, find, has, is_within, required, unpacked
from eval.files.rows import FileRow, plain_name
from jaxloop.checkpoint.conversation import Message, checked_conversation
from jaxloop.errors import InputError, quote

_CONTEXT = ("passage", "context", "body", "premise", "article")


class Question(NamedTuple):
    """What one row asks."""

    earlier: list[Message]  # the turns before the last, in a conversation
    context: dict[str, str]  # the texts that go before the prompt, by column
    prompt: str
    cells: dict[str, str]  # the cells that the templates name, by column

    @property
    def whole_text(self) -> str:
        turns = (f"{turn['role']}: {turn['content']}" for turn in self.earlier)
        return "\n".join([*turns, self.text()])

    def text(self, without: Iterable[str] = ()) -> str:
        """The text of the last turn: the context, less the columns `without`, then the prompt."""
        shown = (text for name, text in self.context.items() if name not in without)
        return "\n".join(filter(None, [*shown, self.prompt]))


class ShownColumns(NamedTuple):
    """The columns that make up a question."""

    prompts: list[str]
    template: str | None  # a layout's, in place of `prompts`
    context: list[str]  # such as `passage`
    in_templates: list[str]  # those that the user's templates name
    before: list[str]  # what every method gets before the prompt: context, and --prompt's columns


def shown_columns(
    rows: Sequence[FileRow], options: Options, prompts: list[str], hidden: Sequence[str]
) -> ShownColumns:
    """The columns that are shown beside `prompts`. None is part of a `hidden` one, or holds it."""
    names = column_names(rows)
    plain_prompts = list(map(plain_name, prompts))
    present = [name for name in options.in_prompts if any(has(row.fields, name) for row in rows)]
    for name in options.in_prompts:
        close = get_close_matches(name, list(map(plain_name, names)), n=1, cutoff=0.85)
        if close and name not in present and "." not in name:  # it would be sent as typed
            raise InputError(f"The prompt has {{{name}}}, and the column is {quote(close[0])}.")
    in_templates = [
        plain_name(name)
        for name in present
        if not any(is_within(name, other) or is_within(other, name) for other in hidden)
    ]
    usual = [*_CONTEXT, "instruction"] if "input" in plain_prompts else _CONTEXT
    context = [
        name
        for name in (names if prompts else ())
        if plain_name(name) in usual
        and not isinstance(find(rows[0].fields, name), tuple)
        and not any(is_within(path, name) for path in (*prompts, *hidden))
    ]
    in_direct = [name for name in in_templates if name in options.in_direct_prompt]
    before = [name for name in (*map(plain_name, context), *in_direct) if name not in plain_prompts]
    return ShownColumns(prompts, options.template, context, in_templates, before)


def identities(rows: Sequence[FileRow], given: Options, questions: Sequence[Question]) -> list[str]:
    """A text that identifies each row's question, whatever the templates and columns.

    It lets a search's items be recognised in a later run. It is the question as read with no flags,
    unless that fails or tells too few of the rows apart.
    """
    asked = [question.whole_text for question in questions]
    prompts = Options().prompt_columns(rows[0])
    if not (prompts and (given.in_prompts or given.prompt_column or given.template)):
        return asked
    shown = shown_columns(rows, Options(), prompts, hidden=())
    try:
        usual = [question_in(row, shown).whole_text for row in rows]
    except InputError:
        return asked
    tells_rows_apart = 2 * len(set(usual)) > len(set(asked))
    return usual if tells_rows_apart else asked


def question_in(row: FileRow, shown: ShownColumns) -> Question:
    prompts, named = shown.prompts, shown.in_templates
    earlier: list[Message] = []
    for column in prompts:
        required(row, column)
    if len(prompts) == 1 and (conversation := _conversation(row, prompts[0])):
        *earlier, last = conversation
        prompt = last["content"]
    elif shown.template:
        prompt = re.sub(r"\{([\w. ]+)\}", lambda name: as_passage(row, name[1]), shown.template)
    else:
        prompt = "\n".join(filter(None, (as_passage(row, column) for column in prompts)))
    context = {}
    for column in shown.before:
        text = as_passage(row, column)
        if column in named or not contains(prompt, text):
            context[column] = text
    question = Question(earlier, context, prompt, {name: as_passage(row, name) for name in named})
    if not question.text().strip() or (prompts and not prompt and "instruction" not in context):
        as_text(row, [*prompts, *shown.before, "prompt"][0], None)  # raises, as it is empty
    return question


def _conversation(row: FileRow, column: str) -> list[Message] | None:
    cell = find(row.fields, column)
    cell = unpacked(cell) if row.in_table else cell
    if not isinstance(cell, list) or not any(has(turn, "role") for turn in cell):
        return None
    turns = list(map(as_turn, cell))
    return checked_conversation(f"{row.place}: {quote(column)}", turns)

"""Which columns hold a file's prompts and answers, and which may be left unused."""

import re
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from eval.files.fields import all_text, find, has, is_within, listed_names, scores_in
from eval.files.rows import Fields, FileRow, Header, plain_name
from eval.grading import BY_PROBABILITY, Match
from eval.grading.scripts import UNSPACED
from jaxloop.errors import InputError, quote

NO_CHOICES = "none"

# The usual names of each role's column, in groups. The first group with a name in the file is used.
USUAL = {
    "prompt": (
        ("prompt",),
        ("question", "question.stem", "question_stem", "input", "problem", "query", "ctx"),
        ("goal", "sentence", "instruction", "messages"),
    ),
    "answer": (
        ("answer",),
        ("target_scores",),
        ("target", "answerKey", "label", "output", "gold"),
        ("answers", "answers.text", "correct_answer", "correct answer"),
    ),
}
# A column with one of these words in its name is about an item, and is no part of its question.
_BOOKKEEPING = frozenset(
    "solution explanation rationale reasoning note label subject category topic type level "
    "difficulty url id idx split author license canary tag meta metadata".split()
)


class Options(NamedTuple):
    """How a file is read: the flags, each None unless it is given, and what follows from them."""

    prompt_column: str | None = None  # this and the next two may name several, with commas between
    choices_column: str | None = None
    distractors: str | None = None
    answer_column: str | None = None
    columns: str | None = None
    labels: str | None = None
    first_index: int | None = None
    match: Match | None = None
    prompt: str | None = None  # the direct template
    in_prompts: Sequence[str] = ()  # the templates' names in braces, which may be columns
    in_direct_prompt: Sequence[str] = ()  # the direct template's names, shown to every method
    has_input: bool = True  # whether the templates ask for {input}
    layout: str | None = None  # its name. This and the next two come only from a layout
    template: str | None = None
    joined_by: str | None = None

    @property
    def needs_prompt(self) -> bool:
        return self.has_input and not self.template

    @property
    def may_have_choices(self) -> bool:
        has_use = callable(self.match) or self.match in (None, "choice", *BY_PROBABILITY)
        return has_use and plain_name(self.choices_column or "") != NO_CHOICES

    def as_header(self) -> Header:
        """How to recognise the header of a file that has these columns."""
        prompt = self.prompt_column or "prompt"
        answer = self.answer_column or "answer"
        if plain_name(answer) in map(plain_name, prompt.split(",")):
            raise InputError(f"The prompts and the answers cannot both be in {quote(answer)}.")

        def is_as_named(fields: Fields) -> bool:
            return all(has(fields, name) for name in [answer, *named_in(fields, prompt)])

        def is_known(fields: Fields) -> bool:
            in_prompts = not self.has_input and any(has(fields, name) for name in self.in_prompts)
            has_prompt = in_prompts or self.candidates(fields, "prompt")
            is_usual = has_prompt and self.candidates(fields, "answer")
            return bool(is_usual or layout_of(name for name, _ in fields))

        wanted = f"the columns {quote(prompt)} and {quote(answer)}"
        names = [name.strip() for name in self.columns.split(",")] if self.columns else None
        return Header((is_as_named, is_known), wanted, names)

    def with_layout(self, rows: Sequence[FileRow]) -> "Options":
        """These options, with the file's layout for those that are not given."""
        source = plain_name(self.choices_column or self.distractors or "")
        if source not in ("", NO_CHOICES) and not self.may_have_choices:
            raise InputError(
                f"--match {self.match} has no use for choices. Use letter, likelihood or choice."
            )
        if not (layout := layout_of(column_names(rows))):
            return self
        usual = layout.options
        if layout.programs and not callable(self.match):
            raise InputError(
                f"{rows[0].place}: these are the columns of {usual.layout}, whose answers are "
                "programs to run. Use jaxloop lm-eval for it."
            )
        answers = {plain_name(name) for name in (self.answer_column, usual.answer_column) if name}
        if layout.programs or len(answers) > 1:
            return self
        if source:
            usual = usual._replace(
                choices_column=None, distractors=None, joined_by=None, match=None
            )
        named = (f"{{{name}}}" for name in self.in_direct_prompt if name != "input")
        if self.prompt_column or any(name in (usual.template or "") for name in named):
            usual = usual._replace(template=None)
        given = {name: value for name, value in self._asdict().items() if value is not None}
        return usual._replace(**given)

    def prompt_columns(self, first: FileRow) -> list[str]:
        """The columns that make up the prompt, or none if there is not exactly one candidate."""
        candidates = self.named(first, "prompt") if self.needs_prompt else []
        return named_in(first.fields, candidates[0]) if len(candidates) == 1 else []

    def candidates(self, fields: Fields, role: str) -> list[str]:
        """The columns that could hold the `role`, which is "prompt" or "answer"."""
        if given := getattr(self, f"{role}_column"):
            return [given] if all(has(fields, name) for name in named_in(fields, given)) else []
        named = self.prompt_column, self.answer_column, self.choices_column, self.distractors
        taken = {plain_name(name) for name in named if name}
        for group in USUAL[role]:
            free = (name for name in group if plain_name(name) not in taken and has(fields, name))
            columns = [name for name in free if not _has_parts(fields, name)]
            if columns:
                return columns
        return []

    def named(self, row: FileRow, role: str) -> list[str]:
        """The `candidates` of a row. A column that a flag names must be there."""
        columns = self.candidates(row.fields, role)
        if not columns and (given := getattr(self, f"{role}_column")):
            raise InputError(
                f"{row.place}: {given!r} is not among {listed_names(row)}. Name one of those with "
                f"--{role}-column."
            )
        return columns


class Layout(NamedTuple):
    """A published benchmark, from `layouts.toml`."""

    columns: frozenset[str]
    optional: frozenset[str]
    programs: bool
    options: Options


@cache
def layouts() -> list[Layout]:
    entries = tomllib.loads(files(__package__).joinpath("layouts.toml").read_text("utf-8"))
    found = []
    for name, entry in entries.items():
        columns = frozenset(map(plain_name, entry.pop("columns")))
        optional = frozenset(map(plain_name, entry.pop("optional", ())))
        programs = entry.pop("programs", False)
        found.append(Layout(columns, optional, programs, Options(layout=name, **entry)))
    return found


def layout_of(names: Iterable[str]) -> Layout | None:
    present = set(filter(None, map(plain_name, names)))
    return next((one for one in layouts() if present - one.optional == one.columns), None)


def _has_parts(fields: Fields, name: str) -> bool:
    cell = find(fields, name)
    return (isinstance(cell, tuple) and not scores_in(cell)) or has(fields, f"{name}.0.text")


def named_in(fields: Fields, columns: str) -> list[str]:
    """The columns in a flag's value. It is split at commas, unless it is one column's name."""
    return [columns] if has(fields, columns) else [name.strip() for name in columns.split(",")]


def column_names(rows: Sequence[FileRow]) -> list[str]:
    """The names that any row has, in order."""
    return list(dict.fromkeys(name.strip() for row in rows for name, _ in row.fields))


def contains(text: str, part: str) -> bool:
    """Whether a text contains `part` as whole words, whatever the spacing and letter case."""
    return f" {_spaced_words(part)} " in f" {_spaced_words(text)} "


def _spaced_words(text: str) -> str:
    """A text's words and symbols in lower case, with one space between them."""
    return " ".join(re.findall(rf"[{UNSPACED}]|\w+|\S", text.casefold()))


def other_columns(rows: Sequence[FileRow], used: Sequence[str]) -> list[str]:
    """The dotted paths of the columns that are not used, in the file's order."""
    paths = dict.fromkeys(path for row in rows for path in _paths(row.fields))
    return [path for path in paths if not any(is_within(path, column) for column in used)]


def is_bookkeeping(path: str) -> bool:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", path)
    return any(word.lower().removesuffix("s") in _BOOKKEEPING for word in words)


def texts_in(rows: Sequence[FileRow], path: str) -> list[str]:
    return [all_text(find(row.fields, path)).strip() for row in rows]


def _paths(fields: Any) -> Iterator[str]:
    """The dotted paths of an object's cells, including those of objects nested in it."""
    for name, value in fields:
        if isinstance(value, tuple) and not scores_in(value):
            yield from (f"{name}.{path}" for path in _paths(value))
        elif name.strip():
            yield name.strip()

"""Reads a file's answers, chooses the matching rule that suits them, and makes their targets."""

import ast
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from eval.files.fields import as_text, find, is_empty, required, unpacked
from eval.files.refusals import Unrecognised
from eval.files.rows import FileRow, Number, plain_name
from eval.grading import Match, replies, rule_of
from eval.grading.choice import ChoiceRule, is_letter, usual_choices
from eval.grading.mathematics import is_expression
from eval.grading.numeric import MOST_DIGITS, is_placeholder, number_in
from eval.grading.rule import Target, accepted
from jaxloop.errors import InputError, quote

MOST_CLASSES = 10  # a file with more distinct answers is not taken for multiple choice
_AS_WRITTEN = ("exact", "literal")  # the rules that take an answer as it stands
_NEARLY_ALL = 0.8
_EXPLANATIONS = "solution", "rationale", "explanation", "reasoning"
_INITIALS = {"t": "true", "f": "false", "y": "yes", "n": "no"}
_NO_NUMBER = re.compile(r"na|nan|none|null|unknown|[-?\u2013\u2014]+", re.I)
_DECIMAL_COMMA = re.compile(r"\s*-?[\d.]+,\d+\s*")
_WITH_A_UNIT = re.compile(r"\s*(\S+)\s+\([^\W\d][^()]*\)\s*")
_CODE = re.compile(r"\n(?:  |\t)|^\s*(?:def|return|import|SELECT) |\w\w\(.*\)|[\w)];\s*$")


class Written(NamedTuple):
    """One row's answer. Any of its texts is right."""

    place: str
    texts: list[str]

    def map(self, function: Callable[[str], str]) -> "Written":
        return Written(self.place, [function(text) for text in self.texts])


def written_answers(rows: Sequence[FileRow], column: str, match: Match | None) -> list[Written]:
    """Each row's answer. A table's cell may spell a list, unless `match` takes it as written."""
    cells = [required(row, column) for row in rows]
    if all(map(is_empty, cells)):
        raise InputError(
            f"{rows[0].place}: {quote(column)} is empty, in every row. Fill it in, or name another "
            "column with --answer-column."
        )
    if rows[0].in_table and match not in _AS_WRITTEN:
        lists = list(map(unpacked, cells))
        if all(isinstance(cell, list) and set(map(type, cell)) == {str} for cell in lists):
            cells = lists
    answers = []
    for row, cell in zip(rows, cells, strict=True):
        values = cell if isinstance(cell, list) and cell else [cell]
        are_texts = all(
            isinstance(value, str) and not isinstance(value, Number) for value in values
        )
        if len(values) > 1 and not are_texts:
            raise Unrecognised(
                f"{row.place}: the list in {quote(column)} could be one answer, or several that "
                "are each right. Write it as one text, or as a list of texts.",
                {"take its first alone": {"answer_column": f"{column}.0"}},
            )
        answers.append(Written(row.place, [as_text(row, column, value) for value in values]))
    return answers


def marked_answer(text: str) -> str:
    """The answer after a text's last marker, such as `####`. A text with none is returned whole."""
    for marked in replies.marked(text):
        if named := marked.text.strip().removesuffix(".").strip("*"):
            return named
    return text


def solution(written: str, target: Target, is_choice: bool) -> str | None:
    """The written answer if it is a worked solution, which says more than its target."""
    if written in accepted(target):
        return None
    is_worked = marked_answer(written) != written or (not is_choice and len(written.split()) > 2)
    return written.strip() if is_worked else None


def explanation(row: FileRow, used: Sequence[str]) -> str:
    """The worked solution in a column of its own, or else nothing."""
    cells = (find(row.fields, name) for name in _EXPLANATIONS if name not in map(plain_name, used))
    return next((cell.strip() for cell in cells if isinstance(cell, str)), "")


def final_answers(answers: Sequence[Written]) -> list[Written]:
    """The answers, with each worked solution reduced to its result, and T/F or Y/N spelled out.

    The words "the answer is" may belong to an answer. They mark a result only before a number, a
    letter, yes or no, or in a file whose answers mostly have them after some working.
    """
    working = re.compile(r"[.\n]\s+(?:\w+,? )?(?:the )?(?:final )?answer(?: is|:)", re.I)
    is_worked = 2 * sum(bool(working.search(row.texts[0])) for row in answers) > len(answers)

    def final(text: str) -> str:
        result = marked_answer(text)
        if result == text or is_worked or re.search(r"####|\\boxed", text):
            return result
        return result if number_in(result) is not None or usual_choices(result) else text

    initials = {text.strip().casefold() for row in answers for text in row.texts}
    if initials in ({"t", "f"}, {"y", "n"}):
        return [row.map(lambda text: _INITIALS[text.strip().casefold()]) for row in answers]
    return _without_units([row.map(final) for row in answers])


def _without_units(answers: list[Written]) -> list[Written]:
    """The answers with `9 (apples)` as `9`, if most of them are then numbers."""

    def bare(text: str) -> str:
        parts = _WITH_A_UNIT.fullmatch(text)
        return parts[1] if parts and number_in(parts[1]) is not None else text

    stripped = [row.map(bare) for row in answers]
    numbers = (number_in(row.texts[0]) is not None for row in stripped)
    return stripped if 2 * sum(numbers) > len(answers) else answers


def usual_match(answers: Sequence[Written]) -> str:
    """The name of the rule that suits these final answers. A cell that is no answer is refused."""
    counts = Counter(text for row in answers for text in row.texts)
    real = {text: count for text, count in counts.items() if not _is_missing(text)}

    def are_nearly_all(is_of_kind: Callable[[str], object]) -> bool:
        matching = sum(count for text, count in real.items() if is_of_kind(text))
        total = sum(real.values())
        are_all_but_one = matching == total - 1 and matching >= 3
        return matching > 0 and (matching >= _NEARLY_ALL * total or are_all_but_one)

    is_maths = any(map(_needs_algebra, real)) and are_nearly_all(is_expression)
    _refuse_ungradable(answers, is_maths)
    if is_maths:
        _refuse_first(answers, _is_missing, "mathematics")
        return "math"
    if are_nearly_all(lambda text: number_in(text) is not None or _DECIMAL_COMMA.fullmatch(text)):
        _refuse_first(answers, lambda text: number_in(text) is None, "numbers")
        return "numeric"
    # A rare "N/A" is a gap in the file. A common one is one of its answers.
    placeholders = sum(count for text, count in counts.items() if is_placeholder(text))
    if placeholders <= max(1, len(answers) / 10):
        _refuse_first(answers, is_placeholder, "filled in")
    classes = set(map(ChoiceRule.key, counts))
    are_few = len(classes) <= min(MOST_CLASSES, len(answers) // 2)
    are_usual = all(map(is_letter, classes)) or classes <= {"yes", "no"}
    # An answer of symbols alone, such as `] )`, cannot be told from a reply's punctuation.
    have_words = all(any(map(str.isalnum, name)) for name in classes)
    return "choice" if (are_few or are_usual) and have_words else "text"


def _refuse_ungradable(answers: Sequence[Written], is_maths: bool) -> None:
    """Refuse answers that a right reply may put in other words, or that `text` would blur."""
    texts = [(row.place, row.texts[0].strip()) for row in answers]
    others = [(place, text) for place, text in texts if not (is_maths and is_expression(text))]
    odd = [(place, text, kind) for place, text in others if (kind := _ungradable_kind(text))]
    if 10 * len(odd) > len(answers):
        place, text, kind = odd[0]
        rules = {
            "a Python literal": {"literal": "as Python literals"},
            "a sentence": {"numeric": "by the number in each", "text": "word for word"},
        }.get(kind, {}) | {"exact": "as written"}
        raise Unrecognised(
            f"{place}: the answer {quote(text)} is {kind}, and no rule is sure to grade such "
            "answers." + (" To run programs, use jaxloop lm-eval." if kind == "code" else ""),
            {f"compare answers {how}": {"match": rule} for rule, how in rules.items()},
        )


def _ungradable_kind(text: str) -> str | None:
    if re.match(r"""[\[({].*\w|b?['"]""", text, re.S):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if not isinstance(ast.literal_eval(text), int | float):
                return "a Python literal"
    if _CODE.search(text):
        return "code"
    # A list of words has no capital and no full stop, and a name or title has several capitals.
    lower = sum(word.islower() for word in text.split())
    ends = text.endswith(("\u3002", "\uff01")) or (lower >= 2 and text.endswith((*".!?",)))
    is_long = text[:1].isupper() and lower >= 5
    return "a sentence" if ends or is_long else None


def _is_missing(text: str) -> bool:
    return is_placeholder(text) or _NO_NUMBER.fullmatch(text.strip()) is not None


def _needs_algebra(text: str) -> bool:
    """Whether an answer has a fraction or LaTeX, or is too long a number for a float."""
    number = number_in(text)
    if number is not None and abs(number) >= 10**MOST_DIGITS:
        return True
    is_date = re.search(r"\d/\d+/\d", text)
    return not is_date and bool(
        re.search(r"\d ?/ ?\d|\\[A-Za-z]|\^|sqrt\(|^\d*pi$|[¼-¾⅐-⅞²³√π]", text)
    )


def _refuse_first(answers: Sequence[Written], is_wrong: Callable[[str], bool], kind: str) -> None:
    """Refuse the first answer that `is_wrong`. `kind` says what the other answers are."""
    for row in answers:
        for text in row.texts:
            if not is_wrong(text):
                continue
            problem = f"is not like the others, which are {kind}. Correct it or remove the row"
            if _DECIMAL_COMMA.fullmatch(text):
                problem = "has a comma that marks no thousands. Write a decimal point"
            raise Unrecognised(
                f"{row.place}: the answer {quote(text)} {problem}.",
                {"compare all answers as words": {"match": "text"}},
            )


def targets(answers: list[Written], match: Match, form: str) -> list[Target]:
    """Each row's target under a rule. `form` is the file's, as in `FileRow`."""
    if match == "numeric":
        answers = _without_units(answers)
    elif not callable(match) and match not in _AS_WRITTEN:
        answers = final_answers(answers)
    found: list[Target] = []
    for place, texts in answers:
        # Spreadsheets put semicolons between cells where a comma stands for the decimal point.
        is_number = form == ";" and match in ("numeric", "math")
        if is_number and re.fullmatch(r"\s*-?\d+,\d{3}\s*", texts[0]):
            raise InputError(
                f"{place}: the comma in {quote(texts[0])} could mark decimals or thousands. Write "
                "a decimal point, or leave the comma out."
            )
        try:
            rights = list(map(rule_of(match).target, texts))
        except InputError as problem:
            raise InputError(f"{place}: {problem}") from None
        found.append(rights if len(rights) > 1 else rights[0])
    return found

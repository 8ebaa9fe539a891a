"""A file's answers, as they are written -> the targets that replies are compared with."""

import re
from collections.abc import Callable, Sequence
from string import ascii_uppercase

from eval.tasks import letter, replies
from eval.tasks.choice import Choice, is_letter
from eval.tasks.columns import Cells
from eval.tasks.matching import read_answer
from eval.tasks.numeric import Numeric, is_number, is_plain_number
from jaxloop.errors import InputError, quote

_MOST_CLASSES = 10  # a file with more distinct answers is not taken for multiple choice


def usual_match(answers: Sequence[str]) -> str:
    """The rule that suits these answers."""
    finals = list(map(final, answers))
    if all(map(is_number, finals)):
        return "numeric"
    classes = set(map(Choice.key, finals))
    few = len(classes) <= min(_MOST_CLASSES, len(finals) // 2)
    return "choice" if few or all(map(is_letter, classes)) else "exact"


def final(answer: str) -> str:
    """What the last marker of a worked solution names. Any other answer is left as it is."""
    for marked in replies.marked(answer):
        if named := marked.text.strip().removesuffix(".").strip("*"):
            return named
    return answer


def target(row: Cells, match: str, *, as_written: bool) -> str:
    """The target of a row with no choices. With `as_written`, a worked solution stays whole."""
    if match != "numeric":
        return row.answer if as_written else final(row.answer)
    text = row.answer
    if re.fullmatch(r"\s*(#DIV/0!|Err:\d+)\s*", text):  # the spreadsheet errors that have digits
        raise InputError(f"{row.place}: the answer {quote(text)} is a spreadsheet's error.")
    if not is_plain_number(text) and (read := read_answer(text, match, reasoning=True)) is not None:
        text = f"{read:.15f}".rstrip("0") if "e" in str(read) else str(read)
    try:
        Numeric.key(text)
    except InputError as problem:
        raise InputError(f"{row.place}: {problem}") from None
    return text


def _position(answer: str, among: Sequence[str]) -> int | None:
    """Letter case counts only where it tells two choices apart."""
    for key in (str.strip, Choice.key):
        for spelling in (answer, final(answer)):
            if key(spelling) in (keys := list(map(key, among))):
                return keys.index(key(spelling))
    return None


_READINGS: dict[str, Callable[[Cells], Sequence[str]]] = {
    "a letter": lambda row: ascii_uppercase[: len(row.choices)],
    "a 0-based index": lambda row: list(map(str, range(len(row.choices)))),
    "a choice's text": lambda row: row.choices,
}


def right_letters(rows: Sequence[Cells], known: str | None = None) -> tuple[list[str], str]:
    """The letter of each row's right choice, and the one reading that fits all the answers.

    A row's own labels decide for it. A `known` reading, from another file, wins if it fits.
    """
    labelled = [_position(row.answer, row.labels) for row in rows]
    readings = {
        name: [
            _position(row.answer, spelled(row)) if at is None else at
            for row, at in zip(rows, labelled, strict=True)
        ]
        for name, spelled in _READINGS.items()
    }
    fitting = {name: found for name, found in readings.items() if None not in found}
    if not fitting:
        name = min(readings, key=lambda name: readings[name].count(None))
        row = rows[readings[name].index(None)]
        raise InputError(
            f"{row.place}: the answer {quote(row.answer)} names none of its {len(row.choices)} "
            f"choices as {name}. All answers must be letters, or all 0-based indices, or all texts."
        )
    name = known if known in fitting else next(iter(fitting))
    for other in fitting if name != known else ():
        for row, ours, theirs in zip(rows, fitting[name], fitting[other], strict=True):
            if ours != theirs:
                raise InputError(
                    f"{row.place}: the answer {quote(row.answer)} could be {name} or {other}, as "
                    "could all the others. Rewrite the answers in a form that fits only one."
                )
    return [letter(at) for at in fitting[name] if at is not None], name

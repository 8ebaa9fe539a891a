"""The Python literal that a reply gives, such as a program's output. No code is run."""

import ast
import re
import warnings
from collections.abc import Iterable

from eval.grading import replies
from eval.grading.rule import Answer, Rule
from jaxloop.errors import InputError, quote

_FENCE = re.compile(r"^[ \t]*```\w*[ \t]*$\n?|\[/?ANSWER\]", re.M)  # the tags are CRUXEval's
_LEAD_IN = re.compile(r"==|:|\b(?:is|be|returns|prints|outputs)\b")
_END_OF_CLAUSE = re.compile(r"[.,] (?=[A-Za-z]+ )|$")
_MOST_PLACES = 16  # where a line's literal may start, or end


class LiteralRule(Rule):
    """Reads what a marker points to, or else a literal that is alone on a line or ends one."""

    def _read(self, text: str, reasoning: bool, cut_off: bool) -> str | None:
        text = _FENCE.sub("", text).lstrip()
        if whole := _alone(text):
            return whole
        first, line_break, _ = text.partition("\n")
        for span, end, boxed in replies.marked(text):
            if line := _alone(text[:end].rpartition("\n")[2]):  # the marker is within a string
                return line
            if boxed:
                return _alone(replies.without_text_command(span))
            is_finished = not cut_off or end < len(text) or span.rstrip().endswith(".")
            if is_finished and (named := _alone(span + text[end:]) or _opening(span)):
                return named
        if not reasoning and line_break and (opening := _alone(first)):
            return opening
        return None if cut_off else _first(map(_ending, reversed(text.split("\n"))))

    @classmethod
    def target(cls, written: str) -> str:
        cls.key(written)  # refuses what is no literal
        return written

    @staticmethod
    def key(answer: Answer) -> str:
        if (spelling := _normal_form(str(answer))) is None:
            raise InputError(
                f"The answer {quote(answer)} is not a Python literal. Put a string in quotes, or "
                "compare the answers as they are written, with --match exact."
            )
        return spelling


def _alone(text: str) -> str | None:
    """The literal that a text is, but for Markdown and a sentence's punctuation."""
    bare = text.strip().rstrip(".,").strip("`*$ ").removesuffix(".")
    return bare if _normal_form(bare) else None


def _opening(line: str) -> str | None:
    """The literal that is a line's first clause, or else the one that ends the line."""
    ends = [end.start() for end in _END_OF_CLAUSE.finditer(line)][:_MOST_PLACES]
    return _first(_alone(line[:end]) for end in reversed(ends)) or _ending(line)


def _ending(line: str) -> str | None:
    """The literal that is all of a line, or all that follows `==` or a word such as "returns"."""
    starts = [0, *(lead_in.end() for lead_in in _LEAD_IN.finditer(line))][:_MOST_PLACES]
    return _first(_alone(line[start:]) for start in starts)


def _first(literals: Iterable[str | None]) -> str | None:
    return next(filter(None, literals), None)


def _normal_form(text: str) -> str | None:
    """One spelling for all literals of equal value and types, or None if the text is not one."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of an escape such as \d
            return _spelled(ast.literal_eval(text.strip()))
    except (ValueError, TypeError, SyntaxError, MemoryError, OverflowError, RecursionError):
        return None


def _spelled(value: object) -> str:
    """Like `repr`, with sets and dicts sorted, and one zero."""
    match value:
        case dict():
            pairs = (f"{_spelled(key)}: {_spelled(entry)}" for key, entry in value.items())
            return f"{{{', '.join(sorted(pairs))}}}"
        case set() if value:
            return f"{{{', '.join(sorted(map(_spelled, value)))}}}"
        case list():
            return f"[{', '.join(map(_spelled, value))}]"
        case tuple():
            return f"({', '.join(map(_spelled, value))}{',' if len(value) == 1 else ''})"
        case float() | complex():
            return repr(value + 0)
    if value is Ellipsis:
        raise ValueError("In a reply, three dots stand for what is left out.")
    return repr(value)

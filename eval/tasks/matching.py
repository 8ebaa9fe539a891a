"""The rules that read an answer from a reply and compare it. They never see the right answer."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from eval.tasks import replies
from jaxloop.errors import InputError, quote, require_list
from jaxloop.options import require_choice

Answer = str | int | float

MAX_CHOICES = 10_000
MOST_DIGITS = 15  # what a float64, and so any JSON reader, holds exactly
BY_PROBABILITY = ("letter", "likelihood")  # the matches that score each choice, with no reply
BY_HARNESS = "lm-eval"  # the match of a task whose own metric says what is right
READER = 2  # the version of these rules, which every record carries


def read_answer(
    reply: str,
    match: str,
    *,
    choices: Iterable[str] | None = None,
    reasoning: bool = False,
    cut_off: bool = False,
) -> Answer | None:
    """The answer that a reply gives, or None if it gives none, or several.

    Args:
        reply: The model's text. Thinking, and a next question that it invents, are passed over.
        match: `exact`, `numeric` or `choice`. `letter` and `likelihood` read as `choice` does.
        choices: The allowed answers, under `choice`. A dict from letters to their texts lets a
            reply name either.
        reasoning: Whether it is a chain of thought, which has its answer at the end.
        cut_off: Whether the token budget ended it.

    Returns:
        A line of text, a number, or a choice as `choices` spells it.

    >>> read_answer("3 + 4 = 7. So the answer is 7.", "numeric")
    7
    """
    rule = matcher(match)
    if rule is not Choice:
        choices = ()
    elif not isinstance(choices, Mapping):
        choices = require_list("choices", choices)
    return rule(choices).read(reply, reasoning=reasoning, cut_off=cut_off)


class Matcher(ABC):
    """Made from all the answers of a task. A reply is right if its answer has the target's key."""

    basis: object = None  # as JSON, what it took from the answers

    def __init__(self, answers: Iterable[str]) -> None:  # noqa: B027 (some need none)
        pass

    def read(self, reply: str, *, reasoning: bool = False, cut_off: bool = False) -> Answer | None:
        whole = replies.without_thinking(reply)
        own = replies.before_next_question(whole)
        return self._read(own, reasoning, unfinished=reasoning and cut_off and own == whole)

    @abstractmethod
    def _read(self, text: str, reasoning: bool, unfinished: bool) -> Answer | None: ...

    @staticmethod
    @abstractmethod
    def key(answer: Answer) -> str | float: ...


class Exact(Matcher):
    """A chain's last line. Otherwise the first, or as many lines as the longest answer has."""

    def __init__(self, answers: Iterable[str]) -> None:
        breaks = (answer.strip().count("\n") for answer in answers)
        self.basis = self._lines = 1 + max(breaks, default=0)

    def _read(self, text: str, reasoning: bool, unfinished: bool) -> str | None:
        lines = [] if unfinished else text.strip().split("\n")
        return "\n".join(lines[-1:] if reasoning else lines[: self._lines]).strip() or None

    @staticmethod
    def key(answer: Answer) -> str:
        return str(answer).strip()


class _Candidate(NamedTuple):
    start: int
    end: int
    value: Answer | None  # None for a malformed number
    by_text: bool = False  # a lettered choice, named by its text


# What may stand between a marker and its answer, and what joins an answer to a rival or an operand.
_LEAD_IN = re.compile(r"(?:[\W_]|option|choice|letter|about|approximately|the|text)*", re.I)
_JOINT = re.compile(
    r"[\s)\]]*(?:(?:,? ?(?:or|and|to)|[-+*/x^,:\xd7\xf7]|\\times|\\cdot)[\s(\[$]*)?"
)
_END_OF_CLAUSE = re.compile(r"[.,;] | \(|\b(?:because|since)\b")
_DOUBT = re.compile(r"\W*(?:wait|but|hmm|is (?:that|this|it)|did i|am i)\b", re.I)


class _Searching(Matcher):
    """Looks among other words: for what a marker names, or else for one line's only candidate."""

    @abstractmethod
    def _candidates(self, text: str) -> list[_Candidate]: ...

    @abstractmethod
    def _of_line(self, line: str) -> Answer | None: ...

    @abstractmethod
    def _cleaned(self, text: str) -> str:
        """Without what only looks like a candidate."""

    def _read(self, text: str, reasoning: bool, unfinished: bool) -> Answer | None:
        lines = self._cleaned(text).splitlines(keepends=True)
        own = self._before_unlabelled_question(lines, reasoning)
        unfinished = unfinished and len(own) == len(lines)
        if named := self._named("".join(own), unfinished):
            return named[0]
        found = [(line, each) for line in own for each in self._candidates(line)]
        if unfinished or not found:
            return None
        found = [(line, each) for line, each in found if not each.by_text] or found
        return self._of_line(found[-1 if reasoning else 0][0])

    def _before_unlabelled_question(self, lines: list[str], reasoning: bool) -> list[str]:
        """A chain asks itself questions, so there only a new paragraph after a marker is one."""
        answered = False
        for at, line in enumerate(lines):
            asks = "?" in line and not _DOUBT.match(line)
            if answered and asks and not (reasoning and lines[at - 1].strip()):
                return lines[:at]
            answered = answered or bool(self._named(line) if reasoning else self._candidates(line))
        return lines

    def _named(self, text: str, unfinished: bool = False) -> list[Answer | None]:
        """What the last marker that applies names, alone in a list; or an empty list."""
        for span, end, boxed in replies.marked(text):
            if not (found := self._candidates(span)):
                continue
            if boxed:
                return [self._of_line(span)]
            goes_on = unfinished and end == len(text)
            if self._opens(span, found):
                if not (goes_on and self._may_grow(span[found[0].end :])):
                    return [found[0].value]
            elif not goes_on and not self._candidates(text[end:]):  # or it opens a solution
                return [None if re.match(r"not\b", span) else self._of_line(span)]
        return []

    def _opens(self, span: str, found: list[_Candidate]) -> bool:
        """Whether the span opens with an answer, and not with a calculation or a list of them."""
        first, *others = found
        if not _LEAD_IN.fullmatch(span[: first.start]):
            return False
        if "=" in _END_OF_CLAUSE.split(span[first.end :])[0].lstrip(" ="):
            return False
        return not any(
            each.value != first.value
            and _JOINT.fullmatch(span[first.end : each.start].replace("**", ""))
            for each in others[:1]
        )

    def _may_grow(self, rest: str) -> bool:
        """Whether the budget may have split an answer that only this follows."""
        return not rest.strip()


# Everything that reads as one number. A hyphen after a word, as in "count-12", is not a sign.
_NUMBER = re.compile(
    r"(?P<minus>(?<!\w)[-\N{MINUS SIGN}](?:\\?[$€£¥])?)?(?P<size>(?:(?<![\w.])\.)?\d+(?:[.,]\d+)*)"
)
_WELL_FORMED = re.compile(r"(\d*|\d{1,3}(?:,\d{3})+)(\.\d+)?")
_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)")
_LATEX_COMMA = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3})")
_NO_QUANTITY = re.compile(r"<<[^<>\n]*>>|\b[Ss]tep \d+(?=\**[:.])")  # GSM8K's calculator; a heading
_NUMBERING = re.compile(r"^[ \t#*]*(\d{1,2})[.)] (?=\S)", re.M)
_FORMULA = re.compile(r"\\(?:sqrt|[dt]?frac|pi)\b|[√π]|[A-Za-z]\^\{?\d")
_EQUALS = re.compile(r"(?<![<>!])=")


class Numeric(_Searching):
    """A number in digits."""

    def _cleaned(self, text: str) -> str:
        text = _NO_QUANTITY.sub("", _LATEX_COMMA.sub(",", text))
        is_list = {"1", "2"} <= set(_NUMBERING.findall(text))
        return _NUMBERING.sub("", text) if is_list else text

    def _candidates(self, text: str) -> list[_Candidate]:
        return [_Candidate(*each.span(), _value(each)) for each in _NUMBER.finditer(text)]

    def _of_line(self, line: str) -> Answer | None:
        *before, result = _EQUALS.split(line)
        values = [each.value for each in self._candidates(result)]
        if before and not values:
            return self._of_line(line.replace("=", " ")) if result.strip() else None
        restated = before and len(set(values)) == 1 and not re.search(r"\d *[-+*/x] *\d", result)
        return values[0] if (len(values) == 1 or restated) and not _FORMULA.search(result) else None

    def _opens(self, span: str, found: list[_Candidate]) -> bool:
        clause = _END_OF_CLAUSE.split(span)[0]
        is_operand = re.match(r" *[-+*/x] *[\d(]", span[found[0].end :])
        return super()._opens(span, found) and not is_operand and not _FORMULA.search(clause)

    def _may_grow(self, rest: str) -> bool:
        return re.fullmatch(r"[.,]|[-+*/x= ]*", rest) is not None

    @staticmethod
    def key(answer: Answer) -> float:
        text = answer.strip() if isinstance(answer, str) else f"{answer:.15g}"
        if (isinstance(answer, str) and not is_plain_number(text)) or not (
            abs(float(text)) < 10**MOST_DIGITS
        ):
            raise InputError(
                f"The answer {quote(answer)} is not a plain number. Numeric matching takes one "
                f"number of up to {MOST_DIGITS} digits, with a point for its decimals."
            )
        return float(text)


def is_plain_number(text: str) -> bool:
    return _PLAIN.fullmatch(text.strip()) is not None


def _value(number: re.Match[str]) -> int | float | None:
    size = number["size"]
    if not _WELL_FORMED.fullmatch(size) or sum(map(str.isdigit, size)) > MOST_DIGITS:
        return None
    value = float(size.replace(",", "")) * (-1 if number["minus"] else 1)
    return int(value) if value.is_integer() else value


_BRACKETED = re.compile(r"\(([a-z])\)")
# A letter on its own, and not the one in "I'm", "X-ray", "U.S." or "20 °C".
_LETTER = r"(?<!\w['\u2019.-])(?<![°\\])[a-z](?!['\u2019-]\w|\.[a-z]\b)"
_NEXT_WORD = re.compile(r" +(?!(?:is|or|and|because|since|as|which|seems)\b)[a-z]")
_LISTED = re.compile(r"^[ \t]*(\(?[A-Z][.)]) +(\S.*)$", re.M)
_LIST = re.compile(rf"(?:{_LISTED.pattern}\n?){{2,}}", re.M)


class Choice(_Searching):
    """One of the task's answers, as whole words in any letter case. `(B)` and `B` are the same."""

    def __init__(self, answers: Iterable[str]) -> None:
        texts = answers if isinstance(answers, Mapping) else {}
        spelled = [str(answer).strip() for answer in answers]
        self._spellings = {self.key(answer): answer for answer in spelled}
        if not 0 < len(self._spellings) <= MAX_CHOICES:
            raise InputError(f"Choice matching takes from 1 to {MAX_CHOICES:,} different answers.")
        self.basis = sorted(set(map(str.casefold, spelled)))
        keys = {letter: self.key(text).rstrip(".") for letter, text in texts.items()}
        counts = Counter(keys.values())
        self._texts = {
            k: letter for letter, k in keys.items() if counts[k] == 1 and not is_letter(k)
        }
        words = {*self._spellings, *self._texts, *spelled}
        longest_first = sorted((w for w in words if w and not is_letter(w)), key=len, reverse=True)
        patterns = "|".join([*map(re.escape, longest_first), _LETTER])  # New York, before York
        self._any = re.compile(rf"(?<!\w)(?<!\d[.,/])(?:{patterns})(?!\w|(?<=\d)[.,/]\d)", re.I)

    def _cleaned(self, text: str) -> str:
        """A reply that lists the choices again has chosen none of them."""
        return _LIST.sub(lambda rows: rows[0] if len(listed_in(rows[0])) < 2 else "", text)

    def _candidates(self, text: str) -> list[_Candidate]:
        found = []
        for each in self._any.finditer(text):
            key = self.key(each[0])
            if key in self._spellings and not (is_letter(key) and self._is_a_word(each)):
                found.append(_Candidate(*each.span(), self._spellings[key]))
            elif key in self._texts:
                found.append(_Candidate(*each.span(), self._texts[key], by_text=True))
        return found

    def _is_a_word(self, found: re.Match[str]) -> bool:
        """Such as the article, the pronoun I, or a lower-case variable among other words."""
        letter, before, after = found[0], found.string[: found.start()], found.string[found.end() :]
        if after.startswith(")") or not any(map(str.isalnum, before + after)):
            return False
        if letter not in self._spellings[self.key(letter)]:
            return True
        opens_sentence = before.rstrip(" *\"'")[-1:] in ("", *".!?:)-\n")
        may_be_word = letter in "aI" or (letter == "A" and opens_sentence)
        return may_be_word and _NEXT_WORD.match(after) is not None

    def _of_line(self, line: str) -> Answer | None:
        found = self._candidates(line)
        named = {each.value for each in found if not each.by_text} or {e.value for e in found}
        return named.pop() if len(named) == 1 else None

    @staticmethod
    def key(answer: Answer) -> str:
        text = str(answer).strip().casefold()
        return text[1] if _BRACKETED.fullmatch(text) else text


def is_letter(answer: str) -> bool:
    return re.fullmatch("[a-z]", Choice.key(answer)) is not None


def listed_in(text: str) -> dict[str, str]:
    """The choices that a text lists, a line each, as in `(A) Paris` or `A. Paris`."""
    return {
        label if label.startswith("(") and label.endswith(")") else label.strip("(.)"): choice
        for label, choice in _LISTED.findall(text)
    }


MATCHERS: dict[str, type[Matcher]] = {
    "exact": Exact,
    "numeric": Numeric,
    **dict.fromkeys(("choice", *BY_PROBABILITY), Choice),
}


def matcher(name: str) -> type[Matcher]:
    if name == BY_HARNESS:
        return Exact
    return MATCHERS[require_choice("matching", name, (*MATCHERS,))]

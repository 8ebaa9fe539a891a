"""The rules that read an answer from a reply and compare it. They never choose among several."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable

from jaxloop.errors import InputError, quote
from jaxloop.options import require_choice

Answer = str | int | float

MAX_CHOICES = 10_000
MOST_DIGITS = 15  # what a float64, and so any JSON reader, holds exactly

# Everything that reads as one number. A hyphen after a word, as in "count-12", is not a sign.
_NUMBER = re.compile(r"(?:(?<!\w)[-\N{MINUS SIGN}])?(?:(?<![\w.])\.)?\d+(?:[.,]\d+)*")
_WELL_FORMED = re.compile(r"(\d*|\d{1,3}(?:,\d{3})+)(\.\d+)?")
_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)")


class Matcher(ABC):
    """Made from all the answers of a task. A reply is right if its answer has the target's key."""

    basis: object = None  # as JSON, what it took from the answers

    def __init__(self, answers: Iterable[str]) -> None:  # noqa: B027 (some need none)
        pass

    @abstractmethod
    def read(self, text: str) -> Answer | None:
        """None if the text is invalid."""

    @staticmethod
    @abstractmethod
    def key(answer: Answer) -> str | float: ...

    def conclusion(self, reply: str) -> str:
        """A chain's last line with a letter or digit, and so not a closing code fence."""
        lines = [line for line in reply.splitlines() if any(map(str.isalnum, line))]
        return lines[-1] if lines else ""


class Exact(Matcher):
    """The first line, or as many lines as the longest answer has, but for the space around."""

    def __init__(self, answers: Iterable[str]) -> None:
        self.basis = self._lines = 1 + max(answer.strip().count("\n") for answer in answers)

    def read(self, text: str) -> str | None:
        return "\n".join(text.strip().split("\n")[: self._lines]).strip() or None

    @staticmethod
    def key(answer: Answer) -> str:
        return str(answer).strip()

    def conclusion(self, reply: str) -> str:
        return reply.strip().rpartition("\n")[2]


class Numeric(Matcher):
    """The one number in the text, in digits."""

    def read(self, text: str) -> int | float | None:
        numbers = _NUMBER.findall(text)
        size = numbers[0].lstrip("-\N{MINUS SIGN}") if len(numbers) == 1 else "?"
        if not _WELL_FORMED.fullmatch(size) or _digits(size) > MOST_DIGITS:
            return None
        value = float(size.replace(",", "")) * (1 if size == numbers[0] else -1)
        return int(value) if value.is_integer() else value

    @staticmethod
    def key(answer: Answer) -> float:
        text = answer.strip() if isinstance(answer, str) else f"{answer:.15g}"
        if (isinstance(answer, str) and not _PLAIN.fullmatch(text)) or not (
            abs(float(text)) < 10**MOST_DIGITS
        ):
            raise InputError(
                f"The answer {quote(answer)} is not a plain number. Numeric matching takes up to "
                f"{MOST_DIGITS} digits and a decimal point, with no comma or unit."
            )
        return float(text)


class Choice(Matcher):
    """The one answer of the task's that the text names, as whole words in any letter case.

    Among other words, a single letter must have its own case: the article a is not the choice A.
    """

    def __init__(self, answers: Iterable[str]) -> None:
        self._spellings = {self.key(answer): answer.strip() for answer in answers}
        if len(self._spellings) > MAX_CHOICES:
            raise InputError(f"Choice matching takes at most {MAX_CHOICES:,} different answers.")
        self.basis = sorted(self._spellings)
        longest_first = sorted(self._spellings, key=len, reverse=True)  # New York, then York
        self._any = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, longest_first))})(?!\w)")

    def read(self, text: str) -> str | None:
        named = {self._spellings[key] for key in self._any.findall(text.casefold())}
        if len(words := re.findall(r"\w+", text)) > 1:
            named = {each for each in named if len(each) > 1 or not each.isalpha() or each in words}
        return named.pop() if len(named) == 1 else None

    @staticmethod
    def key(answer: Answer) -> str:
        return str(answer).strip().casefold()


MATCHERS: dict[str, type[Matcher]] = {"exact": Exact, "numeric": Numeric, "choice": Choice}


def matcher(name: str) -> type[Matcher]:
    return MATCHERS[require_choice("matching", name, (*MATCHERS,))]


def _digits(number: str) -> int:
    return sum(map(str.isdigit, number))

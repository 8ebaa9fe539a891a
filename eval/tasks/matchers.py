"""What the rules for reading a reply share: its own text, its markers and its lines."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from eval.tasks import replies

Answer = str | int | float


class Matcher(ABC):
    """Made from all the answers of a task. A reply is right if its answer has the target's key."""

    basis: object = None  # what it learned from the answers, as JSON for a run's settings

    def __init__(self, answers: Iterable[str]) -> None:  # noqa: B027 (some need none)
        pass

    def read(self, reply: str, *, reasoning: bool = False, cut_off: bool = False) -> Answer | None:
        whole = replies.without_thinking(reply)
        own = replies.before_next_question(whole, self._has_answer)
        return self._read(own, reasoning, unfinished=reasoning and cut_off and own == whole)

    def _has_answer(self, text: str) -> bool:
        return bool(text.strip())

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


class Candidate(NamedTuple):
    start: int
    end: int
    value: Answer | None  # None for a malformed number
    by_text: bool = False  # a lettered choice, named by its text


# What may stand between a marker and its answer, and what joins an answer to a rival or an operand.
_LEAD_IN = re.compile(r"(?:[\W_]|option|choice|letter|about|approximately|the|text)*", re.I)
_JOINT = re.compile(
    r"[\s)\]]*(?:(?:,? ?(?:or|and|to)|[-+*/x^,:\xd7\xf7]|\\times|\\cdot)[\s(\[$]*)?"
)
END_OF_CLAUSE = re.compile(r"[.,;] | \(|\b(?:because|since)\b")
_DOUBT = re.compile(r"\W*(?:wait|but|hmm|is (?:that|this|it)|did i|am i)\b", re.I)


class Searching(Matcher):
    """Looks among other words: for what a marker names, or else for one line's only candidate."""

    @abstractmethod
    def _candidates(self, text: str) -> list[Candidate]: ...

    @abstractmethod
    def _of_line(self, line: str) -> Answer | None: ...

    @abstractmethod
    def _cleaned(self, text: str) -> str:
        """The text with what only looks like an answer taken out."""

    def _has_answer(self, text: str) -> bool:
        return bool(self._candidates(self._cleaned(text)))

    def _read(self, text: str, reasoning: bool, unfinished: bool) -> Answer | None:
        lines = self._cleaned(text).splitlines(keepends=True)
        own = self._before_unlabelled_question(lines, reasoning)
        unfinished = unfinished and len(own) == len(lines)
        for answer in self._marked_answers("".join(own), unfinished):
            return answer
        found = [(line, each) for line in own for each in self._candidates(line)]
        if unfinished or not found:
            return None
        at = -1 if reasoning else 0
        if lettered := [(line, each) for line, each in found if not each.by_text]:
            line, letter = lettered[at]
            if not any(map(str.isalnum, line[: letter.start])):
                return self._of_line(line)  # "B. Rome" outweighs another choice's text in passing
        return self._of_line(found[at][0])

    def _before_unlabelled_question(self, lines: list[str], reasoning: bool) -> list[str]:
        """A chain asks itself questions, so only a paragraph after a marker starts a new one."""
        answered = False
        for at, line in enumerate(lines):
            asks = "?" in line and not _DOUBT.match(line)
            is_new_paragraph = not lines[at - 1].strip() or lines[at - 1].startswith("####")
            if answered and asks and (is_new_paragraph or not reasoning):
                return lines[:at]
            found = self._marked_answers(line) if reasoning else self._candidates(line)
            answered = answered or any(True for _ in found)
        return lines

    def _marked_answers(self, text: str, unfinished: bool = False) -> Iterator[Answer | None]:
        """What each marker names, from the last to the first. It is None if that is ambiguous."""
        for span, end, boxed in replies.marked(text):
            if not (found := self._candidates(span)):
                continue
            if boxed:
                yield self._of_line(span)
            elif self._opens(span, found):
                is_at_the_cut = unfinished and end == len(text)
                if not (is_at_the_cut and self._may_grow(span[found[0].end :])):
                    yield found[0].value
            # A sentence after "Answer:" is the start of a solution, unless nothing follows it.
            elif not unfinished and not self._candidates(text[end:]):
                yield None if re.match(r"not\b", span) else self._of_line(span)

    def _opens(self, span: str, found: list[Candidate]) -> bool:
        """Whether the span opens with an answer, and not with a calculation or a list of them."""
        first, *others = found
        if not _LEAD_IN.fullmatch(span[: first.start]):
            return False
        if "=" in END_OF_CLAUSE.split(span[first.end :])[0].lstrip(" ="):
            return False
        return not any(
            each.value != first.value
            and _JOINT.fullmatch(span[first.end : each.start].replace("**", ""))
            for each in others[:1]
        )

    def _may_grow(self, rest: str) -> bool:
        """Whether the token budget may have cut an answer short, given the text after it."""
        return not rest.strip()

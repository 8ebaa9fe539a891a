"""What a matching rule is, and the simplest one."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from eval.grading import replies

Answer = str | int | float
Target = Answer | list[str]  # in a list, every answer is right


def accepted(target: Target) -> list[Answer]:
    """The answers that are right."""
    return list(target) if isinstance(target, list | tuple) else [target]


class Rule(ABC):
    """Reads the answer in a reply, and compares it with a target.

    It is made from all the answers of a task, and reads without knowing which of them is right.
    """

    basis: object = None  # what it learned from the answers, as JSON for a run's settings

    def __init__(self, answers: Iterable[str]) -> None:  # noqa: B027 (some need none)
        pass

    def read(self, reply: str, *, reasoning: bool = False, cut_off: bool = False) -> Answer | None:
        """The answer that a reply gives, or None if it gives none, or several."""
        whole = replies.without_thinking(reply)
        kept = replies.before_next_question(whole, self._has_answer)
        # A reply that went on to another question had finished its answer.
        return self._read(kept, reasoning, cut_off and kept == whole)

    def _has_answer(self, text: str) -> bool:
        return bool(text.strip())

    @abstractmethod
    def _read(self, text: str, reasoning: bool, cut_off: bool) -> Answer | None: ...

    @classmethod
    def target(cls, written: str) -> str:
        """The target that a file's answer stands for."""
        return written

    @staticmethod
    @abstractmethod
    def key(answer: Answer) -> str | float:
        """An answer's normal form, which is the same for all its spellings."""

    @classmethod
    def is_equal(cls, answer: Answer, target: Answer) -> bool | None:
        """Whether two answers are the same, or None if the comparison timed out or crashed."""
        return cls.key(answer) == cls.key(target)

    @classmethod
    def accepts(cls, answer: Answer | None, target: Target) -> bool:
        return answer is not None and any(cls.is_equal(answer, right) for right in accepted(target))


class ExactRule(Rule):
    """Compares text exactly, apart from the space around it.

    It reads the last line of a chain of thought. Of a direct reply it reads the first line, or as
    many lines as the task's longest answer has.
    """

    def __init__(self, answers: Iterable[str]) -> None:
        breaks = (answer.strip().count("\n") for answer in answers)
        self.basis = self._lines = 1 + max(breaks, default=0)

    def _read(self, text: str, reasoning: bool, cut_off: bool) -> str | None:
        if reasoning and cut_off:
            return None
        lines = text.strip().split("\n")
        answer_lines = lines[-1:] if reasoning else lines[: self._lines]
        return "\n".join(answer_lines).strip() or None

    @staticmethod
    def key(answer: Answer) -> str:
        return str(answer).strip()

"""The base of the rules that search a reply for its answer: numeric, math and choice."""

import re
from abc import abstractmethod
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from eval.grading import replies
from eval.grading.rule import Answer, Rule


class AnswerSpan(NamedTuple):
    """A stretch of a reply that could be its answer."""

    start: int
    end: int
    value: Answer | None  # None for a malformed number
    doubt: int = 0  # above 0 for a choice that is named less plainly, as by its text


# What may stand between a marker and its answer, and what joins an answer to a rival or an operand.
_LEAD_IN = re.compile(r"(?:[\W_]|option|choice|letter|about|approximately|the|text)*", re.I)
_OPERATOR = r"[-+*/x^,:&\xd7\xf7\xb7\u2212\u2013和或、]|mod|\\(?:times|cdot|div)"
_JOINT = re.compile(rf"[\s)\]]*(?:(?:,? ?(?:or|and|to)|{_OPERATOR})[\s(\[$]*)?")
END_OF_CLAUSE = re.compile(r"[.,;] | \(|\b(?:because|since)\b")
_QUESTION = re.compile(r"\w\?|\?\s*$")
_DOUBT = re.compile(r"\W*(?:wait|but|hmm|is (?:that|this|it)|did i|am i)\b", re.I)
_EXPLANATION = re.compile(
    r"\W*(?:explanation|reason(?:ing)?|because|here.{1,3} (?:how|why))\b", re.I
)
_UNIT = re.compile(r"(?<=\d)\**(?: [a-z]+){1,2}\W*$")
_ORNAMENTS = re.compile(r"[\s*_`$€£¥%.。!\"'()\[\]\\]*")  # around a bare answer


class SearchingRule(Rule):
    """Reads what a marker points to, or else the only candidate on the answer line.

    A marker is a phrase such as "the answer is". An answer line is a line that has a candidate: the
    first such line of a direct reply, or the last of a chain of thought.
    """

    @abstractmethod
    def _cleaned(self, text: str) -> str:
        """The text with what only looks like an answer taken out."""

    @abstractmethod
    def _candidates(self, text: str) -> list[AnswerSpan]:
        """The stretches of a text that could be the answer, in order."""

    @abstractmethod
    def _of_line(self, line: str) -> Answer | None:
        """The answer that one line gives, or None if it gives none, or several."""

    def _of_box(self, content: str) -> Answer | None:
        return self._of_line(content)

    def _has_answer(self, text: str) -> bool:
        return bool(self._candidates(self._cleaned(text)))

    def _read(self, text: str, reasoning: bool, cut_off: bool) -> Answer | None:
        lines = self._cleaned(text).splitlines(keepends=True)
        is_chain = reasoning or self._is_worked(lines)
        kept = self._before_unlabelled_question(lines, is_chain)
        cut_off = cut_off and len(kept) == len(lines)
        # The last marker decides, even if it is ambiguous and so gives None.
        last_marked = list(islice(self._marked_answers("".join(kept), cut_off), 1))
        if last_marked:
            return last_marked[0]
        if cut_off:
            return self._opening_answer(kept, reasoning)
        candidates = [(line, candidate) for line in kept for candidate in self._candidates(line)]
        if not candidates:
            return None
        first_or_last = -1 if is_chain else 0
        undoubted = [(line, candidate) for line, candidate in candidates if not candidate.doubt]
        if undoubted:
            line, candidate = undoubted[first_or_last]
            if not any(map(str.isalnum, line[: candidate.start])):
                return self._of_line(line)  # "B. Rome" outweighs another choice's text in passing
        line, _ = candidates[first_or_last]
        return self._of_sentence(line)

    def _of_sentence(self, line: str) -> Answer | None:
        """A line's answer. Among several candidates, it is the one in the conclusion or in bold."""
        bold = " ; ".join(re.findall(r"\*\*(.+?)\*\*", line))
        for part in (line, replies.conclusion(line), bold):
            answer = self._of_line(part)
            if answer is not None:
                return answer
        return None

    def _is_bare(self, line: str) -> bool:
        """Whether a line is an answer and nothing else."""
        candidates = self._candidates(line)
        if len({candidate.value for candidate in candidates}) != 1:
            return False
        for candidate in reversed(candidates):
            line = line[: candidate.start] + line[candidate.end :]
        return _ORNAMENTS.fullmatch(line) is not None

    def _opening_answer(self, lines: list[str], reasoning: bool) -> Answer | None:
        """The bare answer on the first line, if there is one.

        In a chain of thought, further bare lines show that it is only the start of a running count.
        """
        first, *others = [line for line in lines if line.strip()] or [""]
        if not self._is_bare(first) or (reasoning and any(map(self._is_bare, others))):
            return None
        return self._of_line(first)

    def _is_worked(self, lines: list[str]) -> bool:
        """Whether a direct reply works towards its answer, and does not open with it."""
        kept = self._before_unlabelled_question(lines, reasoning=False)
        first = next((index for index, line in enumerate(kept) if self._candidates(line)), None)
        if first is None or self._is_bare(_UNIT.sub("", kept[first])):
            return False
        if _QUESTION.search(kept[first]):  # it restates the question, or asks itself one
            return True
        if any(map(_EXPLANATION.match, kept[first + 1 :])):
            return False
        answer_lines = [line for line in kept[first:] if self._candidates(line)]
        opening, *later = answer_lines
        return bool(later) and (
            self._of_line(opening) is None
            or self._is_bare(later[-1])
            or any(map(replies.conclusion, later))
            or self._are_steps(answer_lines)
        )

    def _are_steps(self, answer_lines: list[str]) -> bool:
        """Whether these lines are the steps of a solution, though none says so.

        A first number that a later sum uses was given, and is not the answer.
        """
        opening, *later = answer_lines
        is_used = not set(re.findall(r"\d+", opening)).isdisjoint(re.findall(r"\d+", later[0]))
        return len(later) > 1 or "=" in opening or (is_used and "=" in later[0])

    def _before_unlabelled_question(self, lines: list[str], reasoning: bool) -> list[str]:
        """The lines before a next question that the model invents with no label such as "Q:".

        A chain of thought asks itself questions, so there only a new paragraph after a marked
        answer starts one.
        """
        answered = False
        for index, line in enumerate(lines):
            asks = _QUESTION.search(line) and not _DOUBT.match(line)
            is_new_paragraph = not lines[index - 1].strip() or lines[index - 1].startswith("####")
            if answered and asks and (is_new_paragraph or not reasoning):
                return lines[:index]
            answers = self._marked_answers(line) if reasoning else self._candidates(line)
            answered = answered or any(True for _ in answers)
        return lines

    def _marked_answers(self, text: str, cut_off: bool = False) -> Iterator[Answer | None]:
        """The answer that each marker names, from the last to the first. None means ambiguous."""
        for span, end, boxed in replies.marked(text):
            candidates = self._candidates(span)
            if boxed:
                if (answer := self._of_box(span)) is not None or candidates:
                    yield answer
            elif not candidates:
                continue
            elif self._opens(span, candidates):
                is_at_the_cut = cut_off and end == len(text)
                if not (is_at_the_cut and self._may_grow(span[candidates[0].end :])):
                    yield candidates[0].value
            # A sentence after "Answer:" is the start of a solution, unless nothing follows it.
            elif not cut_off and not self._candidates(text[end:]):
                yield None if re.match(r"not\b", span) else self._of_sentence(span)

    def _opens(self, span: str, candidates: list[AnswerSpan]) -> bool:
        """Whether the span opens with an answer, and not with a calculation or a list of them."""
        first, *others = candidates
        if not _LEAD_IN.fullmatch(span[: first.start]):
            return False
        if "=" in END_OF_CLAUSE.split(span[first.end :])[0].lstrip(" ="):
            return False
        if not others or others[0].value == first.value:
            return True
        between = span[first.end : others[0].start].replace("**", "")
        return not _JOINT.fullmatch(between)

    def _may_grow(self, rest: str) -> bool:
        """Whether the token limit may have cut an answer short, given the text after it."""
        return not rest.strip()

"""An answer in words, compared as SQuAD compares them (Rajpurkar et al., 2016)."""

import re
import string
import unicodedata
from collections.abc import Iterable

from eval.grading import replies
from eval.grading.rule import Answer, Rule
from eval.grading.scripts import HALF_WIDTH, UNSPACED

_ARTICLES = ("a", "an", "the")
_BARE_WORDS = 4  # the most that a line may have, to be taken for an answer and not a sentence
_LEAD_IN = re.compile(r"^\W*(?:(?:so|therefore|thus|hence),|(?:final )?result\**:)[\s*]*", re.I)
_PREAMBLE = re.compile(r"(?:let|sure|ok|okay|certainly|first)\b|.*:\W*$", re.I)
# Symbols that tell answers apart, as in C++, B-, 3.5, -5, 1/2, x*y and a<b.
_MEANINGFUL = (
    r"(?<=\w)(?:[+#]+|-(?![\w-]))|(?<=\d)[./:](?=\d)|(?<!\w)[-.](?=\d)|(?<=\w)\*(?=\w)|[+=<>^]"
)
_SYMBOL = re.compile(rf"({_MEANINGFUL})|[\W_]")
_COMMA = re.compile(r"(?<!\d),\s*|,(?!\d{3}\b)\s*")  # but not that of 1,000
_SPACE_BEFORE_UNSPACED = re.compile(rf"(?<=,) (?=[{UNSPACED}])")


class TextRule(Rule):
    """Reads what a marker points to, or else a direct reply's first line or a chain's last."""

    def __init__(self, answers: Iterable[str]) -> None:
        answers = list(answers)
        self._known = set(map(self.key, answers))
        self._line_counts = sorted({len(_lines(answer)) for answer in answers} | {1}, reverse=True)

    def _read(self, text: str, reasoning: bool, cut_off: bool) -> str | None:
        lines = list(map(self._without_lead_in, _lines(text)))
        if not lines:
            return None
        for span, end, boxed in replies.marked(text):
            is_finished = boxed or not cut_off or end < len(text) or span.rstrip().endswith(".")
            line = text[:end].rpartition("\n")[2].strip()
            if self.key(line) in self._known:  # the marker's words are part of the answer
                return line
            if is_finished and span.strip():
                following = [replies.without_text_command(span).strip(), *_lines(text[end:])]
                known = self._known_start(following[:1] if boxed else following)
                return known or self._known_start(following[0].split(". ")[:1]) or following[0]
        if not reasoning and (known := self._known_start(lines)):
            return known
        if cut_off:
            is_finished = len(lines) > 1 or text.endswith("\n")
            is_whole = is_finished or len(text.split()) == 1 or self.key(text) in self._known
            return lines[0] if is_whole and self._is_bare(lines[0]) else None
        if not reasoning and self._is_bare(lines[0]):
            return lines[0]
        endings = ("\n".join(lines[-count:]) for count in self._line_counts)
        known = next((ending for ending in endings if self.key(ending) in self._known), None)
        is_chain = reasoning or _PREAMBLE.match(lines[0]) or self._is_bare(lines[-1])
        return known or lines[-1 if is_chain else 0]

    def _without_lead_in(self, line: str) -> str:
        return line if self.key(line) in self._known else _LEAD_IN.sub("", line) or line

    def _known_start(self, lines: list[str]) -> str | None:
        """The longest run of opening lines that is one of the task's answers, or None."""
        starts = ("\n".join(lines[:count]) for count in self._line_counts)
        return next((start for start in starts if self.key(start) in self._known), None)

    def _is_bare(self, line: str) -> bool:
        """Whether a line looks like an answer alone: it is short, or one of the task's answers."""
        is_short = len(line.split()) <= _BARE_WORDS and not _PREAMBLE.match(line)
        return is_short or self.key(line) in self._known

    @staticmethod
    def key(answer: Answer) -> str:
        text = unicodedata.normalize("NFC", str(answer)).translate(HALF_WIDTH).casefold().strip()
        if not any(map(str.isalnum, text)):
            symbols = "".join(text.split())
            return symbols.strip("`").removesuffix(".") or symbols
        if _is_formula(text):
            return re.sub(r"[\s`]", "", text).strip("*.\"'")
        text = _SPACE_BEFORE_UNSPACED.sub("", _COMMA.sub(", ", text))
        words = _SYMBOL.sub(_unless_punctuation, text).split()
        are_letters = all(len(word) == 1 for word in words)
        kept = [word for word in words if word not in _ARTICLES or are_letters]
        return " ".join(kept or words)

    @classmethod
    def is_equal(cls, answer: Answer, target: Answer) -> bool:
        """`100,200` has two readings: it equals `100200`, and the list `100, 200`."""
        as_lists = [str(side).replace(",", ", ") for side in (answer, target)]
        return cls.key(answer) == cls.key(target) or cls.key(as_lists[0]) == cls.key(as_lists[1])


def _is_formula(text: str) -> bool:
    """Whether a text is numbers or letters with symbols between, as in `[1, 2]` and `x - 3`."""
    without_thousands = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text)
    has_word = re.search(r"[^\W\d]{2}", text)
    return not has_word and re.search(r"\w\s*[-+*/=<>^,]\s*\w", without_thousands) is not None


def _unless_punctuation(symbol: re.Match[str]) -> str:
    """A matched symbol, or nothing if it is punctuation that does not tell answers apart."""
    character = symbol[0][0]
    is_punctuation = character in string.punctuation or unicodedata.category(character)[0] == "P"
    return "" if is_punctuation and not symbol[1] else symbol[0]


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n") if line.strip() and line.strip() != "```"]

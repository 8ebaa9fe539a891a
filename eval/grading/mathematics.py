"""The mathematical expression that a reply gives, in LaTeX or in plain text."""

import re
import unicodedata
from fractions import Fraction

from eval.grading import replies
from eval.grading.equivalence import are_close, are_equivalent
from eval.grading.numeric import SCALE, number_in, only_quantities
from eval.grading.rule import Answer
from eval.grading.searching import AnswerSpan, SearchingRule

_DELIMITER = re.compile(r"\\?\$|(?<!\\)\\[()\[\]]|\*\*|`")
_COMMAND = r"\\(?:text\w*|mbox|mathrm|begin|end|operatorname)\s*\{[^{}]*\}|\\[A-Za-z]+|\\."
_FUNCTION = r"(?<![A-Za-z\\])((?:arc)?(?:sin|cos|tan|cot|sec|csc)|log|ln|exp)(?= ?[(\d]| [a-z]\b)"
_PRODUCT = r"sqrt|(?<=\d)(?:abc|xyz)"  # letters that are no word
_SHORT_WORDS = "is|it|in|if|of|on|or|to|so|we|he|be|by|at|as|an|no|do|up|my|cm|mm|km|kg|ft"
_PROSE = (
    rf"(?:\b[ai] )?(?:[a-z]{{3,}}|\b(?:{_SHORT_WORDS})\b)(?:['\u2019-][a-z]+)*(?: [ai](?= \w))?"
    r"|[^\x00-\x7f\xd7\xf7\u0391-\u03c9\u2200-\u22ff]+|[.;?](?=\s|$)|!(?=\s*$)|:(?!\d)|#|\n"
)
_PIECE = re.compile(rf"{_COMMAND}|{_PRODUCT}|(?P<prose>{_PROSE})", re.I)
_IS_MATHS = re.compile(r"\d|\\[A-Za-z]|[A-Za-z)] ?[-+*/^=] ?[A-Za-z(]")
_CONJUNCTION = re.compile(r"(?<=[\d})]),? (?:and|or) (?=[-\d\\(])")
_WORD = re.compile(r"(?!(?i:done|correct|thanks|qed)$)[A-Za-z]+|\([A-Za-z]\)")
_TWO_ROOTS = re.compile(r"\b([a-z]) ?= ?([^=\n]{1,40}?),? (?:and|or) \1 ?= ?")
_BOX = r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}"
_ADJACENT_BOXES = re.compile(rf"{_BOX}(?:, ?{_BOX})+")
_SYMBOLS = str.maketrans(
    {"\u2212": "-", "\u2013": "-", "π": r"\pi ", "∞": r"\infty ", "±": r"\pm ", "°": r"^\circ "}
)
_SUPERSCRIPTS = re.compile("[²³¹⁰⁴-⁹⁻]+")
# Scientific notation, which the parser takes for one number only if it has a capital E.
_E_NOTATION = re.compile(r"(?<=\d)[eE]\+?(-?\d+)")
_TIMES_A_POWER = re.compile(
    r"(?<![\d/^])(\d*\.\d+) *(?:\\times|\\cdot|[*x\xd7\xb7]) *10\^(?:\{ *\+?(-?\d+) *\}|(-?\d+))"
)
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")


class MathRule(SearchingRule):
    """Reads an expression: a stretch of a line with no prose in it, or all that is in a box."""

    def _cleaned(self, text: str) -> str:
        text = _TWO_ROOTS.sub(r"\2, ", _as_latex(only_quantities(text)))
        text = _CONJUNCTION.sub(", ", text)
        return _ADJACENT_BOXES.sub(_as_one_box, text)

    def _candidates(self, text: str) -> list[AnswerSpan]:
        prose = [piece.span() for piece in _PIECE.finditer(text) if piece["prose"]]
        # The stretches between the pieces of prose.
        starts = [0, *(end for _, end in prose)]
        ends = [*(start for start, _ in prose), len(text)]
        candidates = []
        for start, end in zip(starts, ends, strict=True):
            expression = _trimmed(text[start:end])
            if _IS_MATHS.search(expression):
                start = text.index(expression, start)
                end = start + len(expression)
                is_part = re.match(SCALE, text[end:]) or text.endswith("root of ", 0, start)
                candidates.append(AnswerSpan(start, end, None if is_part else expression))
        return candidates

    def _of_line(self, line: str) -> Answer | None:
        """The only expression on a line.

        Of several, the last counts if it is an equation or follows "is".
        """
        candidates = self._candidates(line)
        if len(candidates) < 2:
            return candidates[0].value if candidates else None
        last = candidates[-1]
        return last.value if "=" in str(last.value) or line[: last.start].endswith(" is ") else None

    def _of_box(self, content: str) -> Answer | None:
        return content.strip() or None

    def _is_bare(self, line: str) -> bool:
        return super()._is_bare(line) and not re.search(r"=|\d [-+*/x] |[-+*/^{(,]\s*$", line)

    def _may_grow(self, rest: str) -> bool:
        return rest.strip() in ("", ".", ",")

    def _read(self, text: str, reasoning: bool, cut_off: bool) -> Answer | None:
        """The reply's expression, or else one word or letter.

        The word must follow a marker, or be alone on the last line.
        """
        answer = super()._read(text, reasoning, cut_off)
        last_line = text.strip().rpartition("\n")[2]
        marked = next((span.text for span in replies.marked(text)), None)
        word = (marked or last_line).strip().strip("*$.")
        may_count = not cut_off and (answer is None or reasoning)
        return word if may_count and _WORD.fullmatch(word) else answer

    @staticmethod
    def key(answer: Answer) -> str:
        number = number_in(str(answer))
        return "".join(str(answer).split()) if number is None else f"{number.normalize():f}"

    @classmethod
    def is_equal(cls, answer: Answer, target: Answer) -> bool | None:
        texts = [_as_latex(str(side)).strip() for side in (answer, target)]
        if replies.without_text_command(texts[0]) == replies.without_text_command(texts[1]):
            return True
        texts = [_TIMES_A_POWER.sub(r"\1E\2\3", text) for text in texts]
        numbers = [None if re.search("/|frac", text) else number_in(text) for text in texts]
        plain = [
            _E_NOTATION.sub(r"E\1", text if number is None else str(number))
            for text, number in zip(texts, numbers, strict=True)
        ]
        if numbers[0] is not None and numbers[1] is not None:
            return are_close(Fraction(numbers[0]), Fraction(numbers[1]), plain)
        return are_equivalent(*plain)


def is_expression(text: str) -> bool:
    """Whether a text is mathematics throughout."""
    text = _as_latex(text).strip()
    if not _IS_MATHS.search(text):
        return False
    return not any(piece["prose"] for piece in _PIECE.finditer(text))


def _as_one_box(boxes: re.Match[str]) -> str:
    """Adjacent boxes merged into one, since several solutions make one answer."""
    return rf"\boxed{{{', '.join(re.findall(_BOX, boxes[0]))}}}"


def _as_latex(text: str) -> str:
    """The text in LaTeX, without the delimiters of LaTeX and Markdown or Unicode's symbols."""
    text = _DELIMITER.sub("", re.sub(r"(?<=[\da-z)])\*\*(?=\d)", "^", text)).translate(_SYMBOLS)
    text = re.sub(r"(?<![A-Za-z\\])pi\b", r"\\pi", text)
    text = re.sub(_FUNCTION, r"\\\1", text)
    text = re.sub(r"(?<![\w/])(\d+) (\d+)/(\d+)\b", r"\1\\frac{\2}{\3}", text)
    text = re.sub(r"√\s*(\d+|\w|\([^()]*\))", r"\\sqrt{\1}", text)
    text = _SUPERSCRIPTS.sub(lambda power: f"^{{{_decomposed(power[0])}}}", text)
    return _VULGAR_FRACTION.sub(_as_latex_fraction, text)


def _as_latex_fraction(fraction: re.Match[str]) -> str:
    numerator, denominator = _decomposed(fraction[0]).split("\N{FRACTION SLASH}")
    return rf"\frac{{{numerator}}}{{{denominator}}}"


def _decomposed(text: str) -> str:
    return unicodedata.normalize("NFKC", text).translate(_SYMBOLS)


def _trimmed(stretch: str) -> str:
    """A stretch of a line, without the punctuation of its sentence or the bullet of a list."""
    return (
        stretch.strip(" \t\r,*\"'")
        .removeprefix("- ")
        .removesuffix("(")
        .removesuffix(" -")
        .strip(" ,")
    )

"""The number that a reply gives, and the spellings of a number in a file."""

import math
import re
import unicodedata
from decimal import Decimal

from eval.grading.number_words import in_digits
from eval.grading.rule import Answer
from eval.grading.scripts import IN_A_WORD
from eval.grading.searching import END_OF_CLAUSE, AnswerSpan, SearchingRule
from jaxloop.errors import InputError, quote

MOST_DIGITS = 15  # what a float64, and so any JSON reader, holds exactly

_MINUS = r"[-\N{MINUS SIGN}\N{EN DASH}]"
SCALE = (
    r"(?:[kKMB]\b| (?i:hundred|thousand|[mb]illion|trillion|dozen|squared|cubed)\b|[百千万亿萬億])"
)
_CURRENCY = r"\\?[$€£¥₹₩₽]"
# Everything that reads as one number. A hyphen after a word, as in "count-12", is not a sign.
_NUMBER = re.compile(
    rf"(?P<minus>(?<!{IN_A_WORD}){_MINUS}(?:{_CURRENCY})?)?"
    rf"(?P<size>(?:(?<!{IN_A_WORD})(?<!\.)\.)?\d+(?:[.,]\d+)*(?:[eE][-+]?\d+)?"
    rf"{SCALE}?)"  # a scale makes it malformed
    r"(?:/(?P<denominator>\d+)(?![.,]?\d))?"
)
_WELL_FORMED = re.compile(r"(\d*|\d{1,3}(?:,\d{3})+)(\.\d+)?([eE][-+]?\d{1,3})?")
_CELL = re.compile(
    rf"(?:{_CURRENCY} ?)?(?:(?P<minus>{_MINUS})|\+)?(?:{_CURRENCY})?"
    r"(?P<size>\.?\d[\d.,]*?(?:[eE][-+]?\d+)?)\.?(?: ?(?:%|€))?"
)
_SIGN_IN_WORDS = re.compile(r"(?:\b[Nn]egative |(?<!\d )\b[Mm]inus |[负\uff0d])(?=\$?\d)")
_FULL_WIDTH_MARK = re.compile(r"(?<=\d)(?:\uff0e(?=\d)|\uff0c(?=\d{3}(?!\d)))")
_SPACED_THOUSANDS = re.compile(r"(?<=\d)[\xa0\u202f\u2009](?=\d{3}\b)")
_LATEX_COMMA = re.compile(r"(?<=\d)(?:\{,\}|,\\! ?|\\,)(?=\d{3})")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\s*(?:\{(-?\d+)\}|(\d))\s*(?:\{(\d+)\}|(\d))")
_NO_QUANTITY = re.compile(r"<<[^<>\n]*>>|\b[Ss]tep \d+(?=\**[:.])")  # the first is GSM8K's
_UNIT_POWER = re.compile(r"\b(?:[ckm]?m|ft|in|inches|units?)\}?\^\{?[23]\b|(?<=\{-) +")
_NUMBERING = re.compile(r"^[ \t#*]*(\d{1,2})[.)] (?=\S)", re.M)
_BOXED_UNIT = re.compile(
    r"(?<=\d)(?:\\[,; ]|[ ~])*"
    r"(?:\\(?:text|mathrm|mbox).*|\\%|°|\^\{?\\circ\}?|(?<= )[A-Za-z]{2,}[a-z ]*|[ckm]?[mg])?$"
)
_EQUALS = re.compile(r"(?<![<>!])=")

# What shows that a number is only a part of an expression: on its line, before it, and after it.
_FORMULA = re.compile(
    r"\\(?:sqrt|[dt]?frac|pi|infty|pm|binom|overline|cup|log|ln|sin|cos|tan)(?![a-z])"
    r"|[√π∞±]|[A-Za-z]\^\{?\d"
)
_NO_UNIT = "[bcjknp-rt-z]"  # the letters that are seldom a unit, as g, m and s are, or a word
_VARIABLE = rf"(?:{_NO_UNIT}|[ai](?! \w))(?![\w'-])"
_OPERATOR = r"(?:[-+*/]| [-+*/] | ?(?:[<>≤≥]=?|\\[lg]eq?\b) ?)"
_ENDS_AN_OPERAND = re.compile(
    rf"(?:[\w)}}]\^[{{(]?|[\w)}}]_\{{|\b[a-z]_|\b[a-z]{_OPERATOR}|[a-z]\()$"
)
_CONTINUES = re.compile(
    r" ?\^(?!\{?\\(?:circ|text))|_[{\d]| ?[¼-¾⅐-⅞]|[²³¹⁰-⁻₀-₉]"
    rf"|(?:{_OPERATOR}|\\cdot ?)?{_VARIABLE}|{_NO_UNIT}[-+]|[xyθ]+\b|\(\d"
)


class NumericRule(SearchingRule):
    """Reads a number in digits or, in a reply that has no digits, in words."""

    def _cleaned(self, text: str) -> str:
        return _as_slashed(_UNIT_POWER.sub("", only_quantities(text)))

    def _candidates(self, text: str) -> list[AnswerSpan]:
        return [AnswerSpan(*number.span(), _value(number)) for number in _NUMBER.finditer(text)]

    def _of_line(self, line: str) -> Answer | None:
        *before, result = _EQUALS.split(line)
        values = [candidate.value for candidate in self._candidates(result)]
        if before and not values:
            return self._of_line(line.replace("=", " ")) if result.strip() else None
        restated = before and len(set(values)) == 1 and not re.search(r"\d *[-+*/x] *\d", result)
        return values[0] if (len(values) == 1 or restated) and not _FORMULA.search(result) else None

    def _of_box(self, content: str) -> Answer | None:
        """The number in a box, which must hold nothing else except a unit."""
        if re.search(rf"\d(?:\s*\\text\w*\{{)?{SCALE}", content):
            return None
        result = _EQUALS.split(content)[-1].strip()
        number = number_in(_BOXED_UNIT.sub("", result))
        if number is not None:
            return _as_answer(float(number))
        return self._of_line(result) if re.match(r"\\(?:text|math)\w*\{", result) else None

    def _opens(self, span: str, candidates: list[AnswerSpan]) -> bool:
        clause = END_OF_CLAUSE.split(span)[0]
        is_operand = re.match(r"[a-z]? *[-+*/x] *[\d(]", span[candidates[0].end :])
        return super()._opens(span, candidates) and not is_operand and not _FORMULA.search(clause)

    def _may_grow(self, rest: str) -> bool:
        return re.fullmatch(r"[.,]|[-+*/x=^ ]*", rest) is not None

    @classmethod
    def target(cls, written: str) -> str:
        """A file's answer in plain digits.

        A sentence or a worked solution is read as a chain of thought is.
        """
        if re.fullmatch(r"\s*[-+]?(\d+\.?\d*|\.\d+)\s*", written):
            cls.key(written)  # refuses a number that is too large
            return written
        number = number_in(written)
        if number is None and not is_placeholder(written):
            answer = cls(()).read(written, reasoning=True)
            number = None if answer is None else Decimal(str(answer))
        return format(number, "f") if number is not None else str(cls.key(written))

    @staticmethod
    def key(answer: Answer) -> float:
        number = number_in(str(answer))
        if number is None or abs(number) >= 10**MOST_DIGITS:
            raise InputError(
                f"The answer {quote(answer)} is not a plain number. Numeric matching takes one "
                f"number of up to {MOST_DIGITS} digits, with a point for its decimals."
            )
        return float(f"{number:.{MOST_DIGITS}g}")


def only_quantities(text: str) -> str:
    """The text without the numbers of steps and lists, and with its number words in digits."""
    text = _SPACED_THOUSANDS.sub(",", text)
    text = _LATEX_COMMA.sub(",", text)
    text = _NO_QUANTITY.sub("", text)
    text = _FULL_WIDTH_MARK.sub(lambda mark: unicodedata.normalize("NFKC", mark[0]), text)
    text = _SIGN_IN_WORDS.sub(" -", text)
    is_list = {"1", "2"} <= set(_NUMBERING.findall(text))
    return in_digits(_NUMBERING.sub("", text) if is_list else text)


def number_in(cell: str) -> Decimal | None:
    """The value of a text that is one number, as in `-1,200.50`, `$5`, `1e-05` or `1/2`."""
    text = _as_slashed(_LATEX_COMMA.sub(",", cell.strip()))
    if re.fullmatch(r"\W?\d{1,3}(\s\d{3})+(\.\d+)?", text):
        text = re.sub(r"\s", ",", text)
    text, slash, denominator = text.partition("/")
    parts = _CELL.fullmatch(text)
    if not parts or not _WELL_FORMED.fullmatch(parts["size"]):
        return None
    if slash and not (denominator.isdecimal() and Decimal(denominator)):
        return None
    number = Decimal(("-" if parts["minus"] else "") + parts["size"].replace(",", ""))
    return number / Decimal(denominator) if slash else number


def is_placeholder(cell: str) -> bool:
    """Whether a cell says that it has no value, or is a spreadsheet's error."""
    return bool(re.fullmatch(r"n/a|tbd|#[a-z]+(/0|/a)?[!?]|#n/a|err:\d+", cell.strip(), re.I))


def _as_slashed(text: str) -> str:
    r"""The text with `\frac12` as `1/2`. A space parts it from any digit just before it."""

    def slashed(fraction: re.Match[str]) -> str:
        gap = " " if text[fraction.start() - 1 : fraction.start()].isdigit() else ""
        return gap + "/".join(filter(None, fraction.groups()))

    return _LATEX_FRACTION.sub(slashed, text)


def _value(number: re.Match[str]) -> int | float | None:
    """A matched number's value, or None if it is malformed or part of a larger expression."""
    size = number["size"]
    text = number.string
    before = text[max(0, number.start() - 8) : number.start()]
    if _ENDS_AN_OPERAND.search(before) or _CONTINUES.match(text, number.end()):
        return None
    if not _WELL_FORMED.fullmatch(size):
        return None
    value = float(size.replace(",", "")) * (-1 if number["minus"] else 1)
    if number["denominator"]:
        divisor = float(number["denominator"])
        if not _is_in_lowest_terms(value, divisor):  # so it is a division that is still to be done
            return None
        value /= divisor
    return _as_answer(value)


def _as_answer(value: float) -> int | float | None:
    if not abs(value) < 10**MOST_DIGITS:
        return None
    return int(value) if value.is_integer() else value


def _is_in_lowest_terms(numerator: float, denominator: float) -> bool:
    is_fraction = numerator.is_integer() and 1 < denominator < 10**MOST_DIGITS
    return is_fraction and math.gcd(int(numerator), int(denominator)) == 1

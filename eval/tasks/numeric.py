"""The number that a reply gives."""

import re

from eval.tasks.matchers import END_OF_CLAUSE, Answer, Candidate, Searching
from eval.tasks.number_words import in_digits
from jaxloop.errors import InputError, quote

MOST_DIGITS = 15  # what a float64, and so any JSON reader, holds exactly

# Everything that reads as one number. A hyphen after a word, as in "count-12", is not a sign.
_NUMBER = re.compile(
    r"(?P<minus>(?<!\w)(?:[-\N{MINUS SIGN}\N{EN DASH}]|negative )(?:\\?[$€£¥])?)?"
    r"(?P<size>(?:(?<![\w.])\.)?\d+(?:[.,]\d+)*"
    r"(?:[eE][-+]?\d+|[kK]\b| (?:thousand|[mb]illion)\b)?)"  # a scale makes it malformed
)
_WELL_FORMED = re.compile(r"(\d*|\d{1,3}(?:,\d{3})+)(\.\d+)?")
_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)")
_LATEX_COMMA = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3})")
_NO_QUANTITY = re.compile(
    r"<<[^<>\n]*>>"  # GSM8K's calculator
    r"|\b[Ss]tep \d+(?=\**[:.])"
    r"|\b(?:[ckm]?m|ft|in|units?)\}?\^\{?[23]\b"  # an area's unit, or a volume's
    r"|(?<=\{-) +"
)
_NUMBERING = re.compile(r"^[ \t#*]*(\d{1,2})[.)] (?=\S)", re.M)
_FORMULA = re.compile(r"\\(?:sqrt|[dt]?frac|pi)\b|[√π]|[A-Za-z]\^\{?\d")
_EQUALS = re.compile(r"(?<![<>!])=")


class Numeric(Searching):
    """A number in digits or, in a reply that has none, in words."""

    def _cleaned(self, text: str) -> str:
        text = _NO_QUANTITY.sub("", _LATEX_COMMA.sub(",", text))
        is_list = {"1", "2"} <= set(_NUMBERING.findall(text))
        return in_digits(_NUMBERING.sub("", text) if is_list else text)

    def _candidates(self, text: str) -> list[Candidate]:
        return [Candidate(*each.span(), _value(each)) for each in _NUMBER.finditer(text)]

    def _of_line(self, line: str) -> Answer | None:
        *before, result = _EQUALS.split(line)
        values = [each.value for each in self._candidates(result)]
        if before and not values:
            return self._of_line(line.replace("=", " ")) if result.strip() else None
        restated = before and len(set(values)) == 1 and not re.search(r"\d *[-+*/x] *\d", result)
        return values[0] if (len(values) == 1 or restated) and not _FORMULA.search(result) else None

    def _opens(self, span: str, found: list[Candidate]) -> bool:
        clause = END_OF_CLAUSE.split(span)[0]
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


def is_number(text: str) -> bool:
    """Plain, or with commas between its thousands."""
    return is_plain_number(text.replace(",", "")) and bool(
        _WELL_FORMED.fullmatch(text.strip(" +-"))
    )


def is_plain_number(text: str) -> bool:
    return _PLAIN.fullmatch(text.strip()) is not None


def _value(number: re.Match[str]) -> int | float | None:
    size = number["size"]
    if not _WELL_FORMED.fullmatch(size) or sum(map(str.isdigit, size)) > MOST_DIGITS:
        return None
    value = float(size.replace(",", "")) * (-1 if number["minus"] else 1)
    return int(value) if value.is_integer() else value

"""The rules that read a number from a reply. They never choose among several."""

import re

_MOST_DIGITS = 15  # what a float64, and so any JSON reader, holds exactly

# Everything that reads as one number. A hyphen after a word, as in "count-12", is not a sign.
_NUMBER = re.compile(r"(?:(?<!\w)[-\N{MINUS SIGN}])?(?:(?<![\w.])\.)?\d+(?:[.,]\d+)*")
_WHOLE = re.compile(r"([-\N{MINUS SIGN}]?)(\d+|\d{1,3}(?:,\d{3})+)(?:\.0+)?")


def read_chain_of_thought(reply: str, *, cut_off: bool) -> int | None:
    """The one number on the last line of a reply that ended by itself.

    Lines with no letter or digit, such as the end of a code fence or a formula, are passed over.
    """
    lines = [line for line in reply.splitlines() if any(map(str.isalnum, line))]
    return None if cut_off or not lines else read_answer_only(lines[-1])


def read_answer_only(reply: str) -> int | None:
    """The reply's one number, which must be whole."""
    numbers = _NUMBER.findall(reply)
    whole = _WHOLE.fullmatch(numbers[0]) if len(numbers) == 1 else None
    if whole is None:
        return None
    sign, digits = whole[1], whole[2].replace(",", "")
    if len(digits) > _MOST_DIGITS:
        return None
    return -int(digits) if sign else int(digits)

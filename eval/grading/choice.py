"""The choice that a reply names, by its letter or by its text."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from string import ascii_uppercase

from eval.grading import replies
from eval.grading.rule import Answer
from eval.grading.scripts import HALF_WIDTH, IN_A_WORD, UNSPACED
from eval.grading.searching import AnswerSpan, SearchingRule
from jaxloop.errors import InputError

MAX_ANSWERS = 10_000

_SYNONYMS = {"true": "yes", "false": "no"}
_COMMA = re.compile(r", *")
_BRACKETED = re.compile(r"\(([a-z])\)")
# A letter on its own, and not the one in "I'm", "X-ray", "U.S." or "20 °C".
_LETTER = r"(?<!\w['\u2019.-])(?<![°\\])[a-z](?!['\u2019-]\w|\.[a-z]\b)"
_NEXT_WORD = re.compile(r" +(?!(?:is|or|and|because|since|as|which|seems)\b)[a-z]")
_NOT_A_CHOICE = re.compile(
    r"\b[Nn]o(?= (?:idea|way|clue|information)\b)|\(?\b[A-Z]\b\)?(?= is (?:incorrect|wrong)\b)"
    r"|(?<=\ba )(?:true|false)(?= (?!statement|claim)[a-z])"  # as in "a true story"
)
_NEGATION = re.compile(r"(?:\bnot|n['\u2019]t) \(?$")
_LISTED = re.compile(r"^[ \t]*(\(?[A-Z][.)]) +(\S.*)$", re.M)
_LIST = re.compile(rf"(?:{_LISTED.pattern}\n?){{2,}}", re.M)


class ChoiceRule(SearchingRule):
    """Reads one of the task's answers, as whole words in any letter case. `(B)` equals `B`."""

    def __init__(self, answers: Iterable[str]) -> None:
        texts = answers if isinstance(answers, Mapping) else {}
        spelled = [str(answer).strip() for answer in answers]
        self._spellings = {self.key(answer): answer for answer in spelled}
        if not 0 < len(self._spellings) <= MAX_ANSWERS:
            raise InputError(f"Choice matching takes from 1 to {MAX_ANSWERS:,} different answers.")
        self.basis = sorted(set(map(str.casefold, spelled)))
        keys = {letter: self.key(text).rstrip(".") for letter, text in texts.items()}
        counts = Counter(keys.values())
        # A reply may name a choice by its text, unless that is shared or is itself a letter.
        self._texts = {
            key: letter for letter, key in keys.items() if counts[key] == 1 and not is_letter(key)
        }
        self._written = set(map(_folded, spelled))
        synonyms = (word for pair in _SYNONYMS.items() for word in pair)
        words = {*self._spellings, *self._texts, *spelled, *synonyms}
        not_letters = [_COMMA.sub(",", word) for word in words if word and not is_letter(word)]
        longest_first = sorted(not_letters, key=len, reverse=True)  # so New York beats York
        any_spacing = (re.escape(word).replace(",", _COMMA.pattern) for word in longest_first)
        patterns = "|".join([*any_spacing, _LETTER])
        start = rf"(?:(?<!{IN_A_WORD})|(?=[{UNSPACED}]))(?<!\d[.,/])"
        end = rf"(?:(?!{IN_A_WORD})|(?<=[{UNSPACED}]))(?!(?<=\d)[.,/]\d)"
        self._any = re.compile(f"{start}(?:{patterns}){end}", re.I)

    def _cleaned(self, text: str) -> str:
        """The text without phrases such as "no idea", and without any list of the choices.

        A reply that lists the choices again has chosen none of them, unless it marks one.
        """

        def only_markers(rows: re.Match[str]) -> str:
            listing = rows[0]
            if len(listed_in(listing)) < 2:
                return listing
            return "".join(map(replies.from_marker, listing.splitlines(keepends=True)))

        return _NOT_A_CHOICE.sub("", _LIST.sub(only_markers, text.translate(HALF_WIDTH)))

    def _candidates(self, text: str) -> list[AnswerSpan]:
        candidates = []
        for mention in self._any.finditer(text):
            key = self.key(mention[0])
            if _NEGATION.search(text, max(0, mention.start() - 6), mention.start()):
                continue
            if key in self._spellings and not (is_letter(key) and self._is_a_word(mention)):
                doubt = self._doubt(mention)
                candidates.append(AnswerSpan(*mention.span(), self._spellings[key], doubt))
            elif key in self._texts:
                candidates.append(AnswerSpan(*mention.span(), self._texts[key], doubt=1))
        return candidates

    def _doubt(self, mention: re.Match[str]) -> int:
        """How doubtful a mention of a choice is.

        It is 2 for the no of "no difference", 1 for a synonym of an answer, and otherwise 0.
        """
        if mention[0] == "no" and _NEXT_WORD.match(mention.string, mention.end()):
            return 2
        is_synonym = not is_letter(mention[0]) and _folded(mention[0]) not in self._written
        return 1 if is_synonym else 0

    def _is_a_word(self, mention: re.Match[str]) -> bool:
        """Whether a letter is an ordinary word here: the article a, the pronoun I or a variable."""
        letter = mention[0]
        before = mention.string[: mention.start()]
        after = mention.string[mention.end() :]
        if after.startswith(")") or not any(map(str.isalnum, before + after)):
            return False
        if letter not in self._spellings[self.key(letter)]:
            return True
        opens_sentence = before.rstrip(" *\"'")[-1:] in ("", *".!?:)-\n")
        may_be_word = letter in "aI" or (letter == "A" and opens_sentence)
        return may_be_word and _NEXT_WORD.match(after) is not None

    def _of_line(self, line: str) -> Answer | None:
        candidates = self._candidates(line)
        least_doubt = min((candidate.doubt for candidate in candidates), default=0)
        named = {candidate.value for candidate in candidates if candidate.doubt == least_doubt}
        return named.pop() if len(named) == 1 else None

    def _are_steps(self, answer_lines: list[str]) -> bool:
        """Never, since a reply that has chosen may go on to say why each other choice is wrong."""
        return False

    @staticmethod
    def key(answer: Answer) -> str:
        text = _folded(str(answer).strip().translate(HALF_WIDTH))
        return text[1] if _BRACKETED.fullmatch(text) else _SYNONYMS.get(text, text)


def _folded(text: str) -> str:
    """The text in lower case, with no spaces after its commas."""
    return _COMMA.sub(",", text.casefold())


def is_letter(answer: str) -> bool:
    return re.fullmatch("[a-z]", ChoiceRule.key(answer)) is not None


def usual_choices(target: str) -> list[str] | None:
    """The choices that a target implies: A to Z for a letter, or yes and no. Otherwise None."""
    if ChoiceRule.key(target) in _SYNONYMS.values():
        return [*_SYNONYMS.values()]
    return list(ascii_uppercase) if is_letter(target) else None


def listed_in(text: str) -> dict[str, str]:
    """The choices that a text lists, a line each, as in `(A) Paris` or `A. Paris`."""
    return {
        label if label.startswith("(") and label.endswith(")") else label.strip("(.)"): choice
        for label, choice in _LISTED.findall(text)
    }

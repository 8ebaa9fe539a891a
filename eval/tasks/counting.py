"""Count the a's in a string over {a, b}, whose letters are fair and independent."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from eval.tasks import Item
from eval.tasks.answers import read_answer_only, read_chain_of_thought
from jaxloop.errors import InputError, quote, require_integer, require_list

MAX_LENGTH = 1_000_000
MAX_SAMPLES = 100_000
MAX_SEPARATOR = 16  # characters

PLACEHOLDER = "{string}"
_QUESTION = f"How many times does the letter a appear in this string?\n\n{PLACEHOLDER}\n\n"
PROMPT = _QUESTION + "Answer with the number only, in digits."
COT_PROMPT = _QUESTION + "Reason step by step, then write the number alone on the last line."


@dataclass(frozen=True)
class Counting:
    """The defaults are those of the paper's main table."""

    lengths: Sequence[int] = (30, 45, 60, 80, 100, 130)
    samples: int = 100
    seed: int = 0
    separator: str = " "  # so that each letter is a token
    prompt: str = PROMPT
    cot_prompt: str = COT_PROMPT

    def __post_init__(self) -> None:
        given = require_list("lengths", self.lengths)
        if not given:
            raise InputError("Give at least one length.")
        lengths = {require_integer("A length", length, most=MAX_LENGTH) for length in given}
        object.__setattr__(self, "lengths", tuple(sorted(lengths)))
        object.__setattr__(self, "samples", require_integer("samples", self.samples))
        object.__setattr__(self, "seed", require_integer("seed", self.seed, least=0))
        if self.samples > (distinct := 2 ** self.lengths[0]):
            raise InputError(
                f"Cannot draw {self.samples} samples: there are only {distinct} distinct strings "
                f"of length {self.lengths[0]}. Use fewer samples or longer strings."
            )
        require_integer("samples", self.samples, most=MAX_SAMPLES)
        if len(self.separator) > MAX_SEPARATOR or {"a", "b"} & set(self.separator.lower()):
            raise InputError(
                f"The separator {quote(self.separator)} must have at most {MAX_SEPARATOR} "
                "characters, and no a or b."
            )
        for prompt in (self.prompt, self.cot_prompt):
            if PLACEHOLDER not in prompt:
                raise InputError(f"The prompt {quote(prompt)} needs {PLACEHOLDER} for the letters.")

    @property
    def settings(self) -> dict[str, Any]:
        return {"task": "counting", **asdict(self), "lengths": list(self.lengths)}

    def items(self, length: int) -> Iterator[Item]:
        strings = itertools.islice(_distinct_strings(length, self.seed), self.samples)
        for index, string in enumerate(strings):
            yield Item(f"{length}-{index}", length, string, string.count("a"))

    def message(self, item: Item, *, reasoning: bool) -> str:
        wording = self.cot_prompt if reasoning else self.prompt
        return wording.replace(PLACEHOLDER, self.separator.join(item.input))

    def read(self, reply: str, *, reasoning: bool, cut_off: bool) -> int | None:
        return (
            read_chain_of_thought(reply, cut_off=cut_off) if reasoning else read_answer_only(reply)
        )

    def constant(self, length: int) -> int:
        return length // 2


def _distinct_strings(length: int, seed: int) -> Iterator[str]:
    """Drawn from a hash, so that no version of Python or NumPy can change a stored run's items."""
    seen: set[int] = set()
    for draw in itertools.count():
        noise = hashlib.shake_256(f"counting/{seed}/{length}/{draw}".encode())
        bits = int.from_bytes(noise.digest(length // 8 + 1)) % 2**length
        if bits not in seen:
            seen.add(bits)
            yield f"{bits:0{length}b}".translate(str.maketrans("01", "ab"))

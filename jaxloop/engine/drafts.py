"""Guesses a reply's next tokens from what last followed its latest few. It has no JAX in it.

A decoding step reads all the weights for one token a row, so a few more rows cost little. A guess
is such a row: it has its request's pages and the next position. It is kept only if it is the token
that the row before it chose, so a draft changes how many steps a reply takes, and nothing else.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from jaxloop.engine.limits import EngineLimits
from jaxloop.engine.requests import OVERFLOW
from jaxloop.engine.sequences import Sequence

_CONTEXTS = 8, 5, 3, 2, 1  # the lengths that are looked up, in this order
_LEAST_CHANCE = 0.1  # of a guess that is worth a row
_MOST_ENTRIES = 500_000  # of what a job's replies share, after which it starts again
_HOSTS_SHARE = 0.1  # of a step's time, for a visit to the host after every step

Table = dict[int, int]  # the hash of some tokens -> the token that last followed them
Kind = tuple[int, bool]  # of a guess: its context's length, and whether it is the request's own


@dataclass
class _Record:
    """How often each kind of guess has been right. Every token counts, whether drafted or not."""

    made: Counter[Kind] = field(default_factory=Counter)
    right: Counter[Kind] = field(default_factory=Counter)

    def chance(self, kind: Kind) -> float:
        return (self.right[kind] + 0.1 * kind[0]) / (self.made[kind] + 2)


@dataclass
class _Text:
    """One request's prompt and reply, as far as they have been read."""

    record: _Record
    replies: Table  # of all the requests that it may learn from
    tokens: list[int] = field(default_factory=list)
    own: Table = field(default_factory=dict)

    def read_prompt(self, prompt: list[int]) -> None:
        self.tokens = prompt
        for length in _CONTEXTS:
            contexts = zip(*(prompt[start:] for start in range(length)), strict=False)
            self.own.update(zip(map(hash, contexts), prompt[length:], strict=False))

    def read_reply(self, tokens: list[int]) -> None:
        for token in tokens:
            if guess := self._guess(self.tokens):
                guessed, kind = guess
                self.record.made[kind] += 1
                self.record.right[kind] += guessed == token
            for length in _CONTEXTS:
                key = hash(tuple(self.tokens[-length:]))
                self.own[key] = self.replies[key] = token
            self.tokens.append(token)

    def guesses(self, most: int) -> Iterator[tuple[int, float]]:
        """The next tokens, each with the chance that it and all before it are right."""
        tokens, chance = self.tokens[-_CONTEXTS[0] :], 1.0
        for _ in range(most):
            guess = self._guess(tokens)
            if guess is None or (chance := chance * self.record.chance(guess[1])) < _LEAST_CHANCE:
                return
            tokens.append(guess[0])
            yield guess[0], chance

    def _guess(self, tokens: list[int]) -> tuple[int, Kind] | None:
        for length in _CONTEXTS:
            key = hash(tuple(tokens[-length:]))
            if key in self.own:
                return self.own[key], (length, True)
            if key in self.replies:
                return self.replies[key], (length, False)
        return None


class Drafts(NamedTuple):
    """The guesses for one step."""

    tokens: dict[int, list[int]]  # by the request's id
    size: int  # the rows of the program, with its padding
    are_near: bool = False  # if there are none: whether some may soon be worth a step


class Drafter:
    """Chooses the guesses of each step from counts, so that all hosts choose alike."""

    def __init__(self, limits: EngineLimits) -> None:
        self._limits = limits
        self._texts: dict[int, _Text] = {}  # by the request's id
        self._record, self._replies = _Record(), Table()

    def plan(self, batches: list[list[Sequence]], size: int, room: dict[int, int]) -> Drafts:
        """The guesses that give the most tokens for their cost, if any beat a step of `size` rows.

        `batches` has each replica's rows, and `room` the most that each may guess.
        """
        limits, live = self._limits, max(map(len, batches))
        rows = sum(map(len, batches))
        # The guesses' attention costs about as much as one more reading of the cache.
        cached = max(sum(row.position for row in batch) for batch in batches)
        overhead = _HOSTS_SHARE + cached / (cached + limits.layer_in_tokens)

        def cost(size: int) -> float:
            return max(1, size / limits.free_rows)

        plain = rows / cost(size)  # tokens for the time of a step that only reads the weights
        sizes = sorted({size, limits.free_rows, 2 * limits.free_rows})
        sizes = [n for n in sizes if n > live and n * len(batches) / (cost(n) + overhead) > plain]
        if not sizes:
            return Drafts({}, size)

        ranked = [self._ranked(batch, room) for batch in batches]
        best, best_rate = Drafts({}, size, are_near=self._is_often_right(batches)), plain
        for candidate in sizes:
            pairs = zip(ranked, batches, strict=True)
            taken = [guess for its, batch in pairs for guess in its[: candidate - len(batch)]]
            rate = (rows + sum(chance for chance, _, _ in taken)) / (cost(candidate) + overhead)
            if taken and rate > best_rate:
                best, best_rate = Drafts({}, candidate), rate
                for _, id, token in taken:
                    best.tokens.setdefault(id, []).append(token)
        return best

    def forget(self, sequence: Sequence) -> None:
        """Drop a request's text, once the others have learned from the end of its reply."""
        if sequence.id in self._texts:
            self._text(sequence)
            del self._texts[sequence.id]

    def _ranked(self, batch: list[Sequence], room: dict[int, int]) -> list[tuple[float, int, int]]:
        """Each guess's chance, request and token, the likeliest first and so a reply's in order."""
        texts = [(row.id, self._text(row)) for row in batch]
        guesses = [
            (chance, id, token) for id, text in texts for token, chance in text.guesses(room[id])
        ]
        return sorted(guesses, key=lambda guess: -guess[0])

    def _is_often_right(self, batches: list[list[Sequence]]) -> bool:
        texts = [self._texts[row.id] for batch in batches for row in batch]
        return any(text.record.right.total() > 0.2 * text.record.made.total() for text in texts)

    def _text(self, row: Sequence) -> _Text:
        """A row's text, read to its end. Nothing is read until a guess could be of use."""
        if row.id not in self._texts:
            if self._limits.isolates_requests:  # so that no client's time tells of another's words
                self._record, self._replies = _Record(), Table()
            elif len(self._replies) > _MOST_ENTRIES:
                self._replies.clear()
            self._texts[row.id] = _Text(self._record, self._replies)
            self._texts[row.id].read_prompt(row.asked.prompt.tolist())
        text = self._texts[row.id]
        new = row.reply[len(text.tokens) - len(row.asked.prompt) :]
        text.read_reply([token for token in new if token != OVERFLOW])
        return text


def accepted(row: Sequence, guesses: list[int], chosen: list[int]) -> int:
    """How many of the tokens that a step chose for a row followed only right guesses.

    A TPU's kernel lets a wrong guess that overflowed spoil the rows before it. So an overflow is
    never accepted here, and the row goes on without drafts.
    """
    pairs = zip(guesses, chosen, strict=False)
    count = 1 + len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    if OVERFLOW in chosen[:count]:
        row.may_draft = False
        return chosen.index(OVERFLOW)
    return count

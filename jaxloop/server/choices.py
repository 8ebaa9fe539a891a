"""One choice of a response, as its tokens arrive."""

import math
from typing import NamedTuple

from jaxloop.checkpoint.tokenizer import Chat
from jaxloop.engine.requests import Completion, Output, TokenScore
from jaxloop.generation.text import ReplyText
from jaxloop.server.prompts import Prompt
from jaxloop.server.refusals import Refusal
from jaxloop.server.reply_parts import ReplyParts


class Scored(NamedTuple):
    score: TokenScore
    offset: int  # of its token in the choice's text


class Piece(NamedTuple):
    """What a choice gains at once. A whole choice is one too."""

    index: int  # type: ignore[assignment]
    thought: str
    text: str
    scores: list[Scored]  # if they were asked for
    finish_reason: str | None
    tokens: int  # that were generated for it, with any stop token

    @property
    def size(self) -> int:
        """About the memory that it holds, in log-probabilities."""
        of_text = 3 + (len(self.thought) + len(self.text)) // 32
        return of_text + sum(3 + len(scored.score.likeliest) for scored in self.scores)


class Choice:
    """Turns an engine's outputs into pieces, each with up to `likeliest` tokens in its scores.

    The engine is always asked for a token, which is dropped here if the budget is 0.
    """

    def __init__(
        self, index: int, prompt: Prompt, chat: Chat, stops: list[str], likeliest: int
    ) -> None:
        self.index, self.prompt = index, prompt
        self._chat, self._likeliest = chat, likeliest
        self._text = ReplyText(chat, after=prompt.ids[-4:] if prompt.is_continued else ())
        self._parts = ReplyParts(stops, may_think=prompt.may_think, thought_end=prompt.thought_end)
        self._tokens = 0
        self._characters = len(prompt.echo or "")  # that its tokens have spelt
        self._has_begun = False

    def add(self, output: Output) -> Piece:
        shown: list[tuple[str, str]] = []  # of the thought, and of the answer
        offsets: list[int] = []
        for token in output.tokens[: self.prompt.budget]:
            if not self._parts.has_stopped:
                text = self._text.add([token])
                # Any more than its own text is of earlier bytes that made no character.
                offsets.append(self._characters + max(0, len(text) - len(self._chat.token(token))))
                self._characters += len(text)
                shown.append(self._parts.add(text))
        self._tokens += len(offsets)

        finish_reason = "stop" if self._parts.has_stopped else None
        if isinstance(output.result, Completion) and not finish_reason:
            if output.result.overflowed:
                raise _overflow()
            rest = self._text.finish()
            shown.append(self._parts.add(rest, is_last=True))
            ends_itself = self._tokens < self.prompt.budget
            finish_reason = "stop" if ends_itself or self._parts.has_stopped else "length"
            offsets += [self._characters + len(rest)] * ends_itself

        tokens, scores = len(offsets), list(output.scores)
        if self.prompt.echo is not None and not self._has_begun:
            shown.insert(0, ("", self.prompt.echo))
            if not all(math.isfinite(score.log_probability) for score in output.prompt_scores):
                raise _overflow()
            if scores:
                first = TokenScore(self.prompt.ids[0], math.nan, [])  # which nothing predicts
                scores = [first, *output.prompt_scores, *scores]
                offsets = [*(self.prompt.offsets or ()), *offsets]
        self._has_begun = True
        scored = [
            Scored(score._replace(likeliest=score.likeliest[: self._likeliest]), offset)
            for score, offset in zip(scores, offsets, strict=False)
        ]
        thought, text = ("".join(parts[side] for parts in shown) for side in (0, 1))
        return Piece(self.index, thought, text, scored, finish_reason, tokens)


def joined(pieces: list[Piece]) -> Piece:
    return pieces[-1]._replace(
        thought="".join(piece.thought for piece in pieces),
        text="".join(piece.text for piece in pieces),
        scores=[score for piece in pieces for score in piece.scores],
    )


def _overflow() -> Refusal:
    message = "The model's numbers overflowed on this prompt, under this schedule."
    return Refusal(422, message, "model", "model_overflow")

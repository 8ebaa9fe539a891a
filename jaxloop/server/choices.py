"""One choice of a response as its tokens arrive: its thought, its answer and its scores."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxloop.checkpoint.tokenizer import THOUGHTS, Chat
from jaxloop.engine.requests import Completion, Output, TokenScore
from jaxloop.generation.text import ReplyText
from jaxloop.server.bodies import Refusal
from jaxloop.server.prompts import EncodedPrompt


class ReplyParts:
    """Text is held back while it may be the start of a stop, or of a thought's marker.

    Args:
        stops: The strings that end the answer. None of them ends a thought.
        may_think: Whether the reply may open with a thought.
        thought_end: The marker that ends a thought which is open already.
    """

    def __init__(
        self, stops: Sequence[str], *, may_think: bool = False, thought_end: str | None = None
    ) -> None:
        self.has_stopped = False
        self._stops, self._thought_end = stops, thought_end
        self._may_think = may_think and thought_end is None
        self._follows_thought = False  # until the first of the answer that is not a space
        self._held = ""

    def add(self, text: str, *, is_last: bool = False) -> tuple[str, str]:
        """What can now be shown of the thought, and of the answer."""
        self._held += text
        if self._may_think:
            start = self._held.lstrip()
            if opener := next(filter(start.startswith, THOUGHTS), None):
                self._held, self._thought_end = start.removeprefix(opener), THOUGHTS[opener]
            elif not is_last and any(opener.startswith(start) for opener in THOUGHTS):
                return "", ""
            self._may_think = False
        thought = ""
        if self._thought_end is not None:
            thought, has_ended = self._up_to([self._thought_end], is_last)
            if not has_ended:
                return thought, ""
            self._thought_end, self._follows_thought = None, True
        if self._follows_thought:
            self._held = self._held.lstrip()
            self._follows_thought = not self._held
        answer, self.has_stopped = self._up_to(self._stops, is_last)
        return thought, answer

    def _up_to(self, markers: Sequence[str], is_last: bool) -> tuple[str, bool]:
        """Take the held text that is surely before any marker, and say whether one was found."""
        held = self._held
        if found := [(held.index(marker), marker) for marker in markers if marker in held]:
            text, _, self._held = held.partition(min(found)[1])
            return text, True
        starts = () if is_last else range(len(held))
        begun = (at for at in starts if any(marker.startswith(held[at:]) for marker in markers))
        cut = next(begun, len(held))
        self._held = held[cut:]
        return held[:cut], False


class Delta(NamedTuple):
    """What a choice gains at once. A whole choice is one too."""

    index: int  # type: ignore[assignment]
    thought: str
    text: str
    scores: list[TokenScore]  # if they were asked for
    offsets: list[int]  # of each of those tokens in the choice's text
    finish_reason: str | None
    tokens: int  # that were generated for it, with any stop token

    @property
    def size(self) -> int:
        """About the memory that it holds, in log-probabilities."""
        of_text = 3 + (len(self.thought) + len(self.text)) // 32
        return of_text + sum(3 + len(score.top_logprobs) for score in self.scores)


class ChoiceStream:
    """Turns an engine's outputs into deltas, with up to `top` other tokens in each score.

    The engine is always asked for a token, which is dropped here if the token limit is 0.
    """

    def __init__(
        self, index: int, prompt: EncodedPrompt, chat: Chat, stops: list[str], top: int
    ) -> None:
        self.index, self.prompt = index, prompt
        self._chat, self._top = chat, top
        self._text = ReplyText(chat, after=prompt.ids[-4:] if prompt.is_continued else ())
        self._parts = ReplyParts(stops, may_think=prompt.may_think, thought_end=prompt.thought_end)
        self._tokens = 0
        self._characters = len(prompt.echo or "")  # that its tokens have spelt
        self._has_begun = False

    def add(self, output: Output) -> Delta:
        shown: list[tuple[str, str]] = []  # of the thought, and of the answer
        offsets: list[int] = []
        for token in output.tokens[: self.prompt.token_limit]:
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
            ends_itself = self._tokens < self.prompt.token_limit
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
        scores = [
            score._replace(top_logprobs=score.top_logprobs[: self._top])
            for score in scores[: len(offsets)]
        ]
        thought, text = ("".join(parts[side] for parts in shown) for side in (0, 1))
        return Delta(
            self.index, thought, text, scores, offsets[: len(scores)], finish_reason, tokens
        )


def joined(deltas: list[Delta]) -> Delta:
    return deltas[-1]._replace(
        thought="".join(delta.thought for delta in deltas),
        text="".join(delta.text for delta in deltas),
        scores=[score for delta in deltas for score in delta.scores],
        offsets=[offset for delta in deltas for offset in delta.offsets],
    )


def _overflow() -> Refusal:
    message = "The model's numbers overflowed on this prompt, under this schedule."
    return Refusal(422, message, "model", "model_overflow")

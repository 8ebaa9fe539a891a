"""The bodies of OpenAI's responses, whole and in chunks."""

import json
import math
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jaxloop.checkpoint.tokenizer import Chat
from jaxloop.engine.requests import TokenScore
from jaxloop.server.choices import Delta

Json = dict[str, Any]

_PART = 2**16  # characters


class Response:
    """The response to one request. With `has_scores`, its choices have log-probabilities."""

    prefix: str  # of its id
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, chat: Chat, has_scores: bool) -> None:
        self._head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time())}
        self._head["model"] = model
        self._chat, self._has_scores = chat, has_scores

    def whole(self, deltas: Iterable[Delta], usage: Json) -> Iterator[str]:
        """The JSON of the whole response, in small parts that are made as they are sent."""
        head = json.dumps(self._head | {"object": self.whole_object, "usage": usage})
        yield f'{head.removesuffix("}")}, "choices": ['
        for index, delta in enumerate(deltas):
            text = (", " if index else "") + json.dumps(self._choice(delta, is_chunk=False))
            yield from (text[start : start + _PART] for start in range(0, len(text), _PART))
        yield "]}"

    def chunk(self, deltas: Sequence[Delta]) -> Json:
        choices = [self._choice(delta, is_chunk=True) for delta in deltas]
        return self._head | {"object": self.chunk_object, "choices": choices}

    def _choice(self, delta: Delta, *, is_chunk: bool) -> Json:
        logprobs = self._logprobs(delta) if self._has_scores else None
        shared = {"index": delta.index, "logprobs": logprobs, "finish_reason": delta.finish_reason}
        return shared | self._text(delta, is_chunk=is_chunk)

    def _text(self, delta: Delta, *, is_chunk: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self, delta: Delta) -> Json:
        raise NotImplementedError


class CompletionResponse(Response):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _text(self, delta: Delta, *, is_chunk: bool) -> Json:
        return {"text": delta.text}

    def _logprobs(self, delta: Delta) -> Json:
        """A stop token has its entry too: lm-evaluation-harness drops the last one unseen."""
        values = [score.log_probability for score in delta.scores]
        return {
            "tokens": [self._spelling(score.token) for score in delta.scores],
            "token_logprobs": [None if math.isnan(value) else value for value in values],
            "top_logprobs": list(map(self._by_text, delta.scores)),
            "text_offset": delta.offsets,
        }

    def _spelling(self, id: int) -> str:
        """A token's text or, as OpenAI writes part of a character, its bytes."""
        spelt = self._chat.token_bytes(id)
        try:
            return spelt.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt)

    def _by_text(self, score: TokenScore) -> dict[str, float] | None:
        """The likeliest tokens and its own. Of two with one text, the likelier is kept."""
        found: dict[str, float] = {}
        for id, value in [*score.top_logprobs, score[:2]]:
            found.setdefault(self._spelling(id), value)
        return None if math.isnan(score.log_probability) else found


class ChatResponse(Response):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, chat: Chat, has_scores: bool) -> None:
        super().__init__(model, chat, has_scores)
        self._begun: set[int] = set()  # the choices whose role has been sent

    def _text(self, delta: Delta, *, is_chunk: bool) -> Json:
        said = {"content": delta.text} | (
            {"reasoning_content": delta.thought} if delta.thought else {}
        )
        if not is_chunk:
            return {"message": {"role": "assistant", **said, "refusal": None}}
        role = {} if delta.index in self._begun else {"role": "assistant"}
        self._begun.add(delta.index)
        return {"delta": role | said}

    def _logprobs(self, delta: Delta) -> Json:
        content = [
            self._entry(score.token, score.log_probability)
            | {"top_logprobs": [self._entry(*pair) for pair in score.top_logprobs]}
            for score in delta.scores
            if not self._chat.is_special(score.token)
        ]
        return {"content": content, "refusal": None}

    def _entry(self, id: int, log_probability: float) -> Json:
        spelt = list(self._chat.token_bytes(id))
        return {"token": self._chat.token(id), "logprob": log_probability, "bytes": spelt}


def usage(prompt: int, completion: int) -> Json:
    total = prompt + completion
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": total}

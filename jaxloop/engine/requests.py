"""What an engine is asked, and what it gives back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from jaxloop.engine.prefix_tree import as_tokens
from jaxloop.utils.options import check_sampling

OVERFLOW = -1  # what the device gives in place of a token, if its logits are not all finite
MAX_TOP_LOGPROBS = 20  # the tokens that a `TokenScore` lists beside its own


class Sampler(NamedTuple):
    """Pure argmax at temperature 0. Otherwise temperature, then `top_k`, then `top_p`."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None

    @classmethod
    def of(cls, temperature: float | None, top_k: int | None, top_p: float | None) -> Sampler:
        check_sampling(temperature, top_k, top_p)
        if temperature is None:
            temperature = 0.0 if top_k is None and top_p is None else 1.0
        return cls(temperature, None if top_k is None else int(top_k), top_p)


class ReplyRequest(NamedTuple):
    """A prompt to reply to."""

    prompt: np.ndarray  # int32
    token_limit: int
    stop_ids: Collection[int] = ()
    until: Callable[[list[int]], bool] | None = None  # whether a reply so far is complete
    sampler: Sampler = Sampler()
    key: Sequence[int] = (0, 0)  # the data of its random key
    scores_reply: bool = False  # whether its outputs have a score for each new token
    scores_prompt: bool = False  # whether its first output scores all prompt tokens but the first
    schedule: int = 0  # the index of its own, among the engine's
    client: int | None = None  # if it has one, the clients get equal shares of the rows

    def ends(self, reply: list[int]) -> bool:
        """Whether a reply is complete.

        `until` is asked at fixed lengths, so that a reply does not depend on its batch.
        """
        if self.stops_at(reply[-1]) or len(reply) == self.token_limit:
            return True
        interval = 4 if len(reply) < 256 else 16  # a call costs more as the reply grows
        return self.until is not None and len(reply) % interval == 1 and self.until(reply.copy())

    def stops_at(self, token: int) -> bool:
        return token == OVERFLOW or token in self.stop_ids


class Text(NamedTuple):
    """A prompt and its continuation, to be scored."""

    tokens: np.ndarray  # of `TOKEN`: all but the continuation's last, which is never fed in
    targets: np.ndarray  # the continuation
    first_read: int  # the token whose output gives the first target

    @classmethod
    def of(
        cls,
        prompt: np.ndarray,
        continuation: np.ndarray,
        *,
        as_reply: bool,
        long_after: int | None = None,
        is_prefix_lm: bool = False,
    ) -> Text:
        ids = np.append(prompt, continuation[:-1])
        both_ways = len(prompt) if is_prefix_lm else 0
        tokens = as_tokens(ids, len(prompt) if as_reply else None, long_after, both_ways)
        return cls(tokens, continuation, len(tokens) - len(continuation))


class Completion(NamedTuple):
    """One reply, without its stop token."""

    ids: list[int]
    # For each token chosen, the passes after the first that @halt used on the tokens just read:
    # all the prompt's for the first token, and then one token's.
    extra_passes: Sequence[int] = ()
    overflowed: bool = False  # whether it ended because the model overflowed

    def cut(self, tokens: int) -> Completion:
        """The reply's first tokens, as up to a stop string. An overflow after them is forgotten."""
        return self if tokens == len(self.ids) else Completion(self.ids[:tokens], self.extra_passes)


class Likelihood(NamedTuple):
    """The score of one continuation."""

    log_probabilities: np.ndarray  # at each temperature
    greedy: bool  # whether each of its tokens is the likeliest
    extra_passes: int  # the passes after the first that @halt used, over all the tokens read

    @property
    def log_probability(self) -> float:
        """At the first temperature, which is usually the only one."""
        return float(self.log_probabilities[0])


class TokenScore(NamedTuple):
    """A token's log-probability, beside those of the likeliest tokens in its place."""

    token: int
    log_probability: float
    top_logprobs: list[tuple[int, float]]  # each token, with its log-probability


class Output(NamedTuple):
    """What one step of an engine gives of one request."""

    id: int
    tokens: list[int]  # the tokens that the step added to the reply
    result: Completion | Likelihood | None  # None until the request has ended
    scores: Sequence[TokenScore] = ()  # of `tokens` and any after them, such as a stop token
    prompt_scores: Sequence[TokenScore] = ()

"""The compiled program that scores tokens, and its result."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxloop.engine.requests import Text, TokenScore
from jaxloop.engine.stages import Weights
from jaxloop.model.forward import logits_of
from jaxloop.model.recurrence import Final


class Read(NamedTuple):
    """One token of a continuation, and the position in a chunk that predicts it."""

    position: int
    target: int
    text: int  # the id of the text that it belongs to


NO_READ = Read(0, 0, -1)  # for padding
POSITION, TARGET, TEXT = range(3)  # where an array of reads has each field, on its last axis


def reads_of(text: Text, id: int, start: int, indices: np.ndarray) -> list[Read]:
    """The reads for a text's tokens from `start` on, which are at these indices of a chunk."""
    first = max(start, text.first_read)
    pairs = zip(indices[first - start :], text.targets[first - text.first_read :], strict=False)
    return [Read(index, target, id) for index, target in pairs]


class Logprobs(NamedTuple):
    """Some tokens' log-probabilities. The last axis has a token, and then the top ones there."""

    ids: Any  # int32 [..., 1 + top]
    values: Any  # float32, or NaN where a logit is not finite

    @classmethod
    def of(cls, logits: jax.Array, ids: jax.Array, temperature: ArrayLike = 1) -> "Logprobs":
        """Those of `ids`, from `with_top_ids`."""
        values = jnp.take_along_axis(jax.nn.log_softmax(logits / temperature), ids, axis=-1)
        return cls(ids, jnp.where(jnp.isfinite(logits).all(-1, keepdims=True), values, jnp.nan))

    def at(self, *index: int | slice) -> "Logprobs":
        return Logprobs(self.ids[index], self.values[index])

    def listed(self) -> list[TokenScore]:
        """A `TokenScore` for each row of arrays [tokens, 1 + top] that are on the host."""
        return [
            TokenScore(ids[0], values[0], list(zip(ids[1:], values[1:], strict=True)))
            for ids, values in zip(self.ids.tolist(), self.values.tolist(), strict=True)
        ]


def with_top_ids(logits: jax.Array, tokens: jax.Array, top: int) -> jax.Array:
    """Each token, and after it the `top` with the highest logits in its place."""
    if top == 1:
        top_ids = logits.argmax(axis=-1, keepdims=True)
    else:
        _, top_ids = jax.lax.top_k(logits, min(top, logits.shape[-1]))
    return jnp.concatenate([tokens[..., None], top_ids], axis=-1)


@jax.jit(static_argnames="top")
def score(
    weights: Weights, final: Final, reads: jax.Array, temperatures: ArrayLike, *, top: int
) -> Logprobs:
    """The log-probabilities of the reads' targets, [temperatures, replicas, reads, 1 + top]."""
    logits = logits_of(weights.modules(), final, reads[..., POSITION])
    ids = with_top_ids(logits, reads[..., TARGET], top)
    scores: Logprobs = jax.lax.map(partial(Logprobs.of, logits, ids), temperatures)
    return scores

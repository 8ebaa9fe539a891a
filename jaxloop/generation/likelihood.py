"""Pairs of a prompt and a continuation as a prefix tree, and the programs that score them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxloop.generation import prefix_tree
from jaxloop.generation.prefix_tree import Chunk, Packer, Piece
from jaxloop.generation.weights import Weights
from jaxloop.model.forward import head_at
from jaxloop.runtime.limits import Limits


class Text(NamedTuple):
    """A prompt and its continuation."""

    tokens: np.ndarray  # all but the continuation's last, which is never fed in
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
    ) -> Text:
        join = prefix_tree.with_reply if as_reply else np.append
        tokens = prefix_tree.marked(join(prompt, continuation[:-1]), long_after)
        return cls(tokens, continuation, len(tokens) - len(continuation))


class Read(NamedTuple):
    """One token of a continuation, and the position in a chunk that predicts it."""

    position: int
    target: int
    text: int


NO_READ = Read(0, 0, -1)


class Tree:
    """Some texts by their numbers, in depth-first order."""

    def __init__(self, texts: Mapping[int, Text]) -> None:
        numbers, tokens = list(texts), [each.tokens for each in texts.values()]
        order = prefix_tree.depth_first(tokens, 1)
        self.texts = {numbers[at]: texts[numbers[at]] for at in order}
        self._ends = np.cumsum(prefix_tree.new_tokens([tokens[at] for at in order]))
        self.size = int(self._ends[-1])  # its distinct tokens

    def split(self, parts: int) -> list[dict[int, Text]]:
        """Runs of its texts with about as many distinct tokens each. Some may be empty."""
        runs: list[dict[int, Text]] = [{} for _ in range(parts)]
        for (number, text), end in zip(self.texts.items(), self._ends, strict=True):
            runs[(end - 1) * parts // self.size][number] = text
        return runs

    def packers(self, replicas: int) -> list[Packer]:
        packers = list(map(Packer, range(replicas)))
        for packer, run in zip(packers, self.split(replicas), strict=True):
            for number, text in run.items():
                packer.add(number, text.tokens, text.first_read)
        return packers

    def chunks(self, limits: Limits) -> Iterator[tuple[Chunk, list[Piece]]]:
        packers = self.packers(limits.replicas)
        while any(each.unread for each in packers):
            yield prefix_tree.next_chunk(packers, limits)

    def reads(self, pieces: Sequence[Piece], replicas: int) -> list[list[Read]]:
        reads: list[list[Read]] = [[] for _ in range(replicas)]
        for number, replica, positions, first, _ in pieces:
            text = self.texts[number]
            pairs = zip(positions[first:], text.targets[first - text.first_read :], strict=False)
            reads[replica] += (Read(*pair, number) for pair in pairs)
        return reads


@jax.jit
def read(
    weights: Weights, hidden: jax.Array, reads: jax.Array, temperatures: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """Log-probabilities [temperatures, replicas, reads], and which targets are the likeliest."""
    logits, targets = head_at(weights.model(), hidden, reads[..., 0]), reads[..., 1]

    def at_temperature(temperature: jax.Array) -> jax.Array:
        every = jax.nn.log_softmax(logits / temperature)
        found = jnp.take_along_axis(every, targets[..., None], axis=-1)[..., 0]
        return jnp.where(jnp.isfinite(logits).all(axis=-1), found, jnp.nan)

    return jax.lax.map(at_temperature, temperatures), logits.argmax(axis=-1) == targets

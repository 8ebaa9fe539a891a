"""Pairs of a prompt and a continuation as a prefix tree, and the programs that score them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxloop.generation import prefix_tree
from jaxloop.generation.batching import padded
from jaxloop.generation.prefill import chunk_context
from jaxloop.generation.prefix_tree import Chunk, Packer, Piece
from jaxloop.generation.weights import Weights
from jaxloop.model.decoder import Model
from jaxloop.model.forward import embed, first_carry, head_at
from jaxloop.model.recurrence import run_steps
from jaxloop.model.step_table import StepTable
from jaxloop.runtime.limits import Limits, bucket


class Text(NamedTuple):
    """A prompt and its continuation."""

    tokens: np.ndarray  # all but the continuation's last, which is never fed in
    targets: np.ndarray  # the continuation
    first_read: int  # the token whose output gives the first target

    @classmethod
    def of(cls, prompt: np.ndarray, continuation: np.ndarray, *, as_reply: bool) -> Text:
        join = prefix_tree.with_reply if as_reply else np.append
        tokens = join(prompt, continuation[:-1])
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
        return jnp.take_along_axis(every, targets[..., None], axis=-1)[..., 0]

    return jax.lax.map(at_temperature, temperatures), logits.argmax(axis=-1) == targets


class TrainingBatch(NamedTuple):
    """A whole tree in one chunk, so that a gradient needs no KV cache."""

    chunk: Chunk
    reads: np.ndarray  # int32 [replicas, reads, the fields of `Read`]

    @classmethod
    def same_shape(cls, trees: Sequence[Tree], replicas: int) -> list[TrainingBatch]:
        packers = [tree.packers(replicas) for tree in trees]
        size = bucket(max(each.unread_tokens for own in packers for each in own))
        chunks, pieces = zip(*(prefix_tree.pack(own, size, 0) for own in packers), strict=True)
        reads = [tree.reads(own, replicas) for tree, own in zip(trees, pieces, strict=True)]
        most = bucket(max(1, *(len(each) for own in reads for each in own)))
        return list(map(cls, chunks, (padded(own, most, NO_READ) for own in reads)))


@jax.jit
@partial(jax.value_and_grad, argnums=3)
def loss_and_gradient(
    model: Model,
    batch: TrainingBatch,
    table: StepTable,
    scales: jax.Array,
    choices: np.ndarray | None = None,
) -> jax.Array:
    """Minus the batch's log-probability, and its gradient with respect to `scales` [steps, 2].

    For multiple choice, `choices` is bool [items, texts an item], in the order of the texts'
    numbers. It marks each item's real choices, with the right one first. The loss is then the
    cross-entropy of a softmax over those. An item with no marks has the usual loss of its first.
    """
    first = first_carry(model, table, embed(model, batch.chunk.ids))
    context = chunk_context(model, batch.chunk)
    last, _ = run_steps(context, table.with_scales(scales), first, remat=True)
    texts = batch.reads[..., 2]
    (each,), _ = read(Weights.of(model), last.hidden, batch.reads, jnp.ones(1))
    each = jnp.where(texts >= 0, each, 0)
    if choices is None:
        return -each.sum()
    totals = jnp.where(texts == jnp.arange(choices.size)[:, None, None], each, 0).sum(axis=(1, 2))
    totals, has_choices = totals.reshape(choices.shape), choices.any(axis=1, keepdims=True)
    marked = jnp.hstack([jnp.where(choices, totals, -jnp.inf), jnp.where(has_choices, -jnp.inf, 0)])
    return (jax.nn.logsumexp(marked, axis=1) - totals[:, 0]).sum()

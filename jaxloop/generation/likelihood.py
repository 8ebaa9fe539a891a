"""The compiled programs that score given continuations, with no cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxloop.generation.batching import pad_left
from jaxloop.model.decoder import Model, embed, head
from jaxloop.model.positions import Positions
from jaxloop.model.recurrence import Setting, Steps, Stream, step
from jaxloop.runtime.buckets import bucket_tokens


class Texts(NamedTuple):
    """A batch of prompts with their continuations, padded on the left."""

    prefix: tuple[np.ndarray, np.ndarray] | None  # the ids and mask [1, time] that all begin with
    ids: np.ndarray  # int32 [batch, time]: the rest, less each row's last token
    mask: np.ndarray
    targets: np.ndarray  # int32 [batch, last]: the continuations
    scored: np.ndarray  # bool [batch, last]

    @classmethod
    def of(
        cls, starts: Sequence[np.ndarray], ends: Sequence[np.ndarray], shared: int, batch: int
    ) -> Texts:
        pairs = zip(starts, ends, strict=True)
        ids, mask = pad_left([np.append(start[shared:], end[:-1]) for start, end in pairs], batch)
        longest = max(1, *map(len, ends))
        last = min(longest if longest <= 2 else bucket_tokens(longest), ids.shape[1])
        targets, scored = (each[:, -last:] for each in pad_left(ends, batch))
        prefix = pad_left([starts[0][:shared]], 1) if shared else None
        return cls(prefix, ids, mask, targets, scored)

    def rows(self, chosen: np.ndarray) -> Texts:
        return Texts(self.prefix, *(each[chosen] for each in (self.ids, self.mask, *self[3:])))


Streams = tuple[Stream | None, Stream]  # of the prefix, and of the rows


@jax.jit
def embedded(model: Model, texts: Texts, steps: Steps) -> Streams:
    def start(ids: np.ndarray, mask: np.ndarray) -> Stream:
        return Stream.start(embed(model, jnp.asarray(ids), jnp.asarray(mask)), steps)

    return start(*texts.prefix) if texts.prefix else None, start(texts.ids, texts.mask)


@jax.jit
def advance(
    model: Model, texts: Texts, steps: Steps, start: ArrayLike, stop: ArrayLike, streams: Streams
) -> Streams:
    """Run some rows of a table. The bounds are traced, so one program serves every schedule."""
    visit = _visitor(model, texts)
    advanced: Streams = jax.lax.fori_loop(
        start, stop, lambda at, streams: visit(streams, steps.row(at)), streams
    )
    return advanced


@jax.jit
def read(
    model: Model, texts: Texts, streams: Streams, temperatures: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """Log-probabilities [temperatures, batch], and whether each row is the greedy choice."""
    logits = head(model, streams[1].hidden[:, -texts.targets.shape[1] :])

    def total(temperature: jax.Array) -> jax.Array:
        every = jax.nn.log_softmax(logits / temperature)
        each = jnp.take_along_axis(every, texts.targets[..., None], axis=-1)[..., 0]
        return each.sum(axis=1, where=texts.scored)

    greedy = jnp.all(logits.argmax(axis=-1) == texts.targets, axis=1, where=texts.scored)
    return jax.lax.map(total, temperatures), greedy


@jax.jit
@partial(jax.value_and_grad, argnums=3)
def loss_and_gradient(
    model: Model, texts: Texts, steps: Steps, scales: jax.Array, choices: np.ndarray | None = None
) -> jax.Array:
    """Minus the batch's log-probability. Each step is computed again for the gradient, not kept.

    With `choices`, bool [items, rows an item], an item's first row is its right answer, and its
    probability is that row's share among the marked ones. An item may mark none.
    """
    visit = jax.checkpoint(_visitor(model, texts), prevent_cse=False)
    streams, _ = jax.lax.scan(
        lambda streams, row: (visit(streams, row), None),
        embedded(model, texts, steps),
        steps._replace(scales=scales),
    )
    totals: jax.Array = read(model, texts, streams, jnp.ones(1))[0]
    if choices is None:
        return -totals.sum()
    totals, has_choices = totals.reshape(choices.shape), choices.any(axis=1, keepdims=True)
    marked = jnp.hstack([jnp.where(choices, totals, -jnp.inf), jnp.where(has_choices, -jnp.inf, 0)])
    return (jax.nn.logsumexp(marked, axis=1) - totals[:, 0]).sum()


def _visitor(model: Model, texts: Texts) -> Callable[[Streams, Steps], Streams]:
    """A step of the prefix, and then the same step of the rows, which attend to it."""

    def setting(mask: ArrayLike, time: int) -> Setting:
        mask = jnp.asarray(mask)
        positions = Positions.of(model.config, mask, mask.shape[1] - time, time)
        return Setting(model.layers, positions, model.mesh)

    batch, time = texts.ids.shape
    before = texts.prefix[1] if texts.prefix else np.zeros((1, 0), bool)
    of_prefix = setting(before, before.shape[1])
    of_rows = setting(jnp.hstack([jnp.repeat(before, batch, axis=0), texts.mask]), time)

    def visit(streams: Streams, row: Steps) -> Streams:
        prefix, heads = (None, None) if streams[0] is None else step(of_prefix, row, streams[0])
        return prefix, step(of_rows, row, streams[1], heads)[0]

    return visit

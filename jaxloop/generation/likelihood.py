"""The compiled programs that score given continuations: `start`, `advance` and `read`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxloop.generation.batching import pad_left
from jaxloop.model.decoder import Model
from jaxloop.model.forward import context_for, embed, empty_cache, first_carry, head
from jaxloop.model.recurrence import Carry, run_steps
from jaxloop.model.step_table import StepTable
from jaxloop.runtime.buckets import bucket_tokens


class ScoringBatch(NamedTuple):
    """Prompts with their continuations, padded on the left."""

    prefix: tuple[np.ndarray, np.ndarray] | None  # the ids and mask [1, time] that all begin with
    ids: np.ndarray  # int32 [batch, time]: the rest, less each row's last token
    mask: np.ndarray
    is_reply: np.ndarray  # bool [batch, time]: the tokens that @on=prompt does not loop
    targets: np.ndarray  # int32 [batch, last]: the continuations
    scored: np.ndarray  # bool [batch, last]

    @classmethod
    def of(
        cls, starts: Sequence[np.ndarray], ends: Sequence[np.ndarray], shared: int, batch: int
    ) -> ScoringBatch:
        """`shared` is the length of the prefix. Rows of padding bring it up to `batch`."""
        pairs = zip(starts, ends, strict=True)
        ids, mask = pad_left([np.append(start[shared:], end[:-1]) for start, end in pairs], batch)
        longest = max(1, *map(len, ends))
        last = min(longest if longest <= 2 else bucket_tokens(longest), ids.shape[1])
        targets, scored = (each[:, -last:] for each in pad_left(ends, batch))
        is_reply = np.arange(ids.shape[1]) > ids.shape[1] - scored.sum(axis=1, keepdims=True)
        prefix = pad_left([starts[0][:shared]], 1) if shared else None
        return cls(prefix, ids, mask, is_reply, targets, scored)

    def rows(self, chosen: np.ndarray) -> ScoringBatch:
        return ScoringBatch(self.prefix, *(each[chosen] for each in (self.ids, *self[2:])))


class Progress(NamedTuple):
    """A batch, part of the way through a schedule."""

    prefix: Carry | None  # its KV cache is what the rows attend to
    rows: Carry


@jax.jit
def start(model: Model, batch: ScoringBatch, table: StepTable) -> Progress:
    """Before the first step."""
    prefix = None
    if batch.prefix is not None:
        ids, mask = map(jnp.asarray, batch.prefix)
        cache = empty_cache(model, table.prefix_slots, mask, differentiable=True)
        prefix = Carry.start(embed(model, ids, mask), table, cache)
    context = context_for(model, batch.mask, prefix and prefix.cache)
    return Progress(prefix, first_carry(model, context, table, embed(model, batch.ids, batch.mask)))


@jax.jit
def advance(
    model: Model,
    batch: ScoringBatch,
    table: StepTable,
    bounds: tuple[ArrayLike, ArrayLike],
    progress: Progress,
) -> Progress:
    """Run the table's rows from one index to another. One program serves every schedule."""
    return _run(model, batch, table, progress, bounds=bounds)


@jax.jit
def read(
    model: Model, batch: ScoringBatch, progress: Progress, temperatures: ArrayLike
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Log-probabilities [temperatures, batch], whether each row is greedy, and its extra passes."""
    logits = head(model, progress.rows.hidden[:, -batch.targets.shape[1] :])

    def total(temperature: jax.Array) -> jax.Array:
        every = jax.nn.log_softmax(logits / temperature)
        each = jnp.take_along_axis(every, batch.targets[..., None], axis=-1)[..., 0]
        return each.sum(axis=1, where=batch.scored)

    greedy = jnp.all(logits.argmax(axis=-1) == batch.targets, axis=1, where=batch.scored)
    extra_passes = progress.rows.extra_passes(batch.mask)
    if progress.prefix is not None and batch.prefix is not None:
        extra_passes += progress.prefix.extra_passes(batch.prefix[1])
    return jax.lax.map(total, temperatures), greedy, extra_passes


@jax.jit
@partial(jax.value_and_grad, argnums=3)
def loss_and_gradient(
    model: Model,
    batch: ScoringBatch,
    table: StepTable,
    scales: jax.Array,
    choices: np.ndarray | None = None,
) -> jax.Array:
    """Minus the batch's log-probability, and its gradient with respect to `scales` [steps, 2].

    With `choices`, bool [items, rows an item], an item's first row is its right answer, and its
    probability is that row's share among the marked ones. An item may mark none.
    """
    progress = _run(model, batch, table.with_scales(scales), start(model, batch, table), remat=True)
    totals: jax.Array = read(model, batch, progress, jnp.ones(1))[0]
    if choices is None:
        return -totals.sum()
    totals, has_choices = totals.reshape(choices.shape), choices.any(axis=1, keepdims=True)
    marked = jnp.hstack([jnp.where(choices, totals, -jnp.inf), jnp.where(has_choices, -jnp.inf, 0)])
    return (jax.nn.logsumexp(marked, axis=1) - totals[:, 0]).sum()


def _run(
    model: Model, batch: ScoringBatch, table: StepTable, progress: Progress, **options: Any
) -> Progress:
    """The prefix first, and then the rows. `options` are those of `run_steps`."""
    prefix = progress.prefix
    if prefix is not None and batch.prefix is not None:
        prefix, _ = run_steps(context_for(model, batch.prefix[1]), table, prefix, **options)
    context = context_for(model, batch.mask, prefix and prefix.cache)
    rows, _ = run_steps(context._replace(is_reply=batch.is_reply), table, progress.rows, **options)
    return Progress(prefix, rows)

"""The compiled programs that score given continuations: `start`, `advance` and `read`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxloop.generation.batching import pad_left
from jaxloop.model.decoder import Model
from jaxloop.model.forward import context_for, embed, first_carry, head
from jaxloop.model.recurrence import Carry, Context, run_steps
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
        cls,
        prompt_ids: Sequence[np.ndarray],
        continuation_ids: Sequence[np.ndarray],
        shared: int,
        batch: int,
    ) -> ScoringBatch:
        """`shared` is the length of the prefix. Rows of padding bring it up to `batch`."""
        pairs = zip(prompt_ids, continuation_ids, strict=True)
        ids, mask = pad_left([np.append(start[shared:], end[:-1]) for start, end in pairs], batch)
        longest = max(1, *map(len, continuation_ids))
        last = min(longest if longest <= 2 else bucket_tokens(longest), ids.shape[1])
        targets, scored = (each[:, -last:] for each in pad_left(continuation_ids, batch))
        is_reply = np.arange(ids.shape[1]) > ids.shape[1] - scored.sum(axis=1, keepdims=True)
        prefix = pad_left([prompt_ids[0][:shared]], 1) if shared else None
        return cls(prefix, ids, mask, is_reply, targets, scored)

    def rows(self, chosen: np.ndarray) -> ScoringBatch:
        return ScoringBatch(self.prefix, *(each[chosen] for each in (self.ids, *self[2:])))


@jax.jit
def start(model: Model, batch: ScoringBatch, table: StepTable) -> Carry:
    """The state before the first step."""
    context, prefix = _context(model, batch), None
    if isinstance(context.prefix, Context) and batch.prefix is not None:
        prefix = first_carry(model, context.prefix, table, embed(model, *batch.prefix))
    rows = first_carry(model, context, table, embed(model, batch.ids, batch.mask))
    return rows._replace(prefix=prefix)


@jax.jit
def advance(
    model: Model,
    batch: ScoringBatch,
    table: StepTable,
    bounds: tuple[ArrayLike, ArrayLike],
    carry: Carry,
) -> Carry:
    """Run the table's rows from one index to another. One program serves every schedule."""
    return run_steps(_context(model, batch), table, carry, bounds=bounds)[0]


@jax.jit
def read(
    model: Model, batch: ScoringBatch, carry: Carry, temperatures: ArrayLike
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Log-probabilities [temperatures, batch], whether each row is greedy, and its extra passes."""
    logits = head(model, carry.hidden[:, -batch.targets.shape[1] :])

    def total(temperature: jax.Array) -> jax.Array:
        every = jax.nn.log_softmax(logits / temperature)
        each = jnp.take_along_axis(every, batch.targets[..., None], axis=-1)[..., 0]
        return each.sum(axis=1, where=batch.scored)

    greedy = jnp.all(logits.argmax(axis=-1) == batch.targets, axis=1, where=batch.scored)
    extra_passes = carry.extra_passes(batch.mask)
    if carry.prefix is not None and batch.prefix is not None:
        extra_passes += carry.prefix.extra_passes(batch.prefix[1])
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

    For multiple choice, `choices` is bool [items, rows an item] and marks each item's real choices,
    with the right one first. The loss is then the cross-entropy of a softmax over those. An item
    with no marks has the usual loss of its first row.
    """
    first = start(model, batch, table)
    last, _ = run_steps(_context(model, batch), table.with_scales(scales), first, remat=True)
    totals: jax.Array = read(model, batch, last, jnp.ones(1))[0]
    if choices is None:
        return -totals.sum()
    totals, has_choices = totals.reshape(choices.shape), choices.any(axis=1, keepdims=True)
    marked = jnp.hstack([jnp.where(choices, totals, -jnp.inf), jnp.where(has_choices, -jnp.inf, 0)])
    return (jax.nn.logsumexp(marked, axis=1) - totals[:, 0]).sum()


def _context(model: Model, batch: ScoringBatch) -> Context:
    prefix = None if batch.prefix is None else context_for(model, batch.prefix[1])
    return context_for(model, batch.mask, prefix)._replace(is_reply=batch.is_reply)

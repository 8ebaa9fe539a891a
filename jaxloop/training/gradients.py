"""The loss of a batch, and its gradient with respect to what a schedule learns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxloop.devices.hosts import to_host
from jaxloop.devices.sharding import on_mesh
from jaxloop.engine.logprobs import POSITION, TARGET, TEXT
from jaxloop.engine.prefill import attention_kernel, chunk_context
from jaxloop.model.decoder import Model
from jaxloop.model.forward import embed, logits_of
from jaxloop.model.layouts import attention_specs
from jaxloop.model.recurrence import Carry, Context, Final, run_steps
from jaxloop.model.step_table import StepTable
from jaxloop.schedule import SCALES, Schedule
from jaxloop.training.batches import TrainingBatch, loss_pieces

# By kind: the scales [steps, 2], or the arrays of some `LearnedWeights`.
Learned = dict[str, Any]

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Backprop:
    """A schedule's steps, and how a gradient goes back through them."""

    table: StepTable  # with no weights
    first: int = field(default=0, metadata=_STATIC)  # the first step that it reaches
    trained: tuple[int, int] = field(default=(0, 0), metadata=_STATIC)  # the steps with weights
    keeps_products: bool = field(default=False, metadata=_STATIC)  # as in `run_steps`

    @classmethod
    def of(cls, schedule: Schedule, *, of_scales: bool, passes: int | None = None) -> "Backprop":
        """It reaches the first step that learns, but no further than the loop's last `passes`."""
        using = [index for index, step in enumerate(schedule.steps) if any(step.learned)]
        trained = (using[0], using[-1] + 1) if using else (0, 0)
        first = 0 if of_scales else trained[0]
        if passes is not None and (unit := schedule.repeated_unit) and unit.span.passes > passes:
            first = max(first, unit.after(unit.span.passes - passes))
        return cls(replace(StepTable.of(schedule), weights={}), first, trained)

    def final(self, model: Model, batch: TrainingBatch, learned: Learned) -> Final:
        """The states after the last step. Those before `first` run apart, with no gradient."""
        table = self.table.with_scales(learned[SCALES]) if SCALES in learned else self.table
        weights = {kind: arrays for kind, arrays in learned.items() if kind != SCALES}
        context = context_of(model, batch)
        carry = Carry.start(model, embed(model, batch.chunk.ids), table)
        cuts = sorted({0, self.first, *self.trained, table.size})
        for start, stop in pairwise(cuts):
            part = table.rows(start, stop, weights if start in range(*self.trained) else {})
            if start < self.first:
                part = jax.lax.stop_gradient(part)
            carry, _ = run_steps(
                context, part, carry, remat=True, keeps_products=self.keeps_products
            )
        return carry.final


def learned_of(schedule: Schedule, *, of_scales: bool) -> Learned:
    learned: Learned = {weights.kind: dict(weights.arrays) for weights in schedule.weights}
    if of_scales:
        scales = [step.scales for step in schedule.steps if not step.in_branch]
        learned[SCALES] = np.array(scales, np.float32)
    return learned


def context_of(model: Model, batch: TrainingBatch) -> Context:
    specs = attention_specs(model.layers, model.config.num_layers)
    context = chunk_context(model, specs, batch.chunk)
    assert context.mask is not None
    ancestors = None if model.config.is_prefix_lm else batch.ancestors  # a run sees no later one
    return context._replace(
        mask=context.mask._replace(ancestors=ancestors),
        kernel=attention_kernel(model, differentiable=True),
        segments=batch.segments,
    )


def batch_loss(
    model: Model,
    batch: TrainingBatch,
    backprop: Backprop,
    learned: Learned,
    plain: StepTable | None = None,
) -> jax.Array:
    """The batch's `summed_loss` or, with a `plain` table, its summed divergence from that."""
    final = backprop.final(model, batch, learned)
    if plain is None:
        return summed_loss(model, batch, final)
    usual = _at_reads(Backprop(plain).final(model, batch, {}), batch)

    def divergence(logits: jax.Array, hidden: jax.Array) -> jax.Array:
        ours, theirs = map(jax.nn.log_softmax, (logits, logits_of(model, Final(hidden))))
        return (jnp.exp(theirs) * (theirs - ours)).sum(axis=-1)

    return _by_read(model, batch, final, divergence, usual.hidden).sum()


loss_and_gradient = jax.jit(jax.value_and_grad(batch_loss, argnums=3))


def gradient_of_scales(
    model: Model, schedule: Schedule, batches: Sequence[TrainingBatch]
) -> np.ndarray:
    """The gradient of these batches' summed loss at the schedule's own scales, [steps, 2]."""
    backprop = Backprop.of(schedule, of_scales=True)
    learned = learned_of(schedule, of_scales=True)
    with on_mesh(model.mesh):
        parts = [to_host(loss_and_gradient(model, batch, backprop, learned)) for batch in batches]
    return np.asarray(np.sum([gradient[SCALES] for _, gradient in parts], axis=0))


def summed_loss(model: Model, batch: TrainingBatch, final: Final) -> jax.Array:
    """Minus the summed log-probability of the right answers.

    For an item with several choices, the probability is the right one's share of them all.
    """

    def log_probability(logits: jax.Array, targets: jax.Array) -> jax.Array:
        of_targets = jnp.take_along_axis(logits, targets[..., None], axis=-1)[..., 0]
        return of_targets - jax.nn.logsumexp(logits, axis=-1)

    texts, choices = batch.reads[..., TEXT], batch.choices
    by_read = _by_read(model, batch, final, log_probability, batch.reads[..., TARGET])
    if choices is None:
        return -by_read.sum()
    is_of_text = texts == jnp.arange(choices.size)[:, None, None]
    totals = jnp.where(is_of_text, by_read, 0).sum(axis=(1, 2)).reshape(choices.shape)
    # An item with no marks gets one more column, of log 1, so that its share is of 1.
    no_choices = jnp.where(choices.any(axis=1, keepdims=True), -jnp.inf, 0)
    marked = jnp.hstack([jnp.where(choices, totals, -jnp.inf), no_choices])
    return (jax.nn.logsumexp(marked, axis=1) - totals[:, 0]).sum()


def _at_reads(final: Final, batch: TrainingBatch) -> Final:
    positions = batch.reads[..., POSITION, None]
    taken: Final = jax.tree.map(
        lambda x: jnp.take_along_axis(x, positions, axis=1) if x.ndim else x, final
    )
    return taken


def _by_read(
    model: Model,
    batch: TrainingBatch,
    final: Final,
    function: Callable[[jax.Array, Any], jax.Array],
    given: Any,
) -> jax.Array:
    """`function(logits, given)` at each read, [replicas, reads], with 0 for padding.

    The head takes a piece of the reads at a time. A read's result depends on its own state alone,
    so its gradient is taken at once, and no logits are kept or computed again for later.
    """
    final = _at_reads(final, batch)
    states = [final.hidden] if final.early is None else [final.hidden, final.early.hidden]
    replicas, reads, _ = batch.reads.shape

    def of_piece(piece: Any) -> Any:
        its_states, its_given = piece

        def results(states: list[jax.Array]) -> jax.Array:
            early = final.early and replace(jax.lax.stop_gradient(final.early), hidden=states[1])
            return function(logits_of(model, Final(states[0], early)), its_given)

        values, pull_back = jax.vjp(results, its_states)
        return values, *pull_back(jnp.ones_like(values))

    def cut(x: jax.Array) -> jax.Array:
        return x.reshape(replicas, loss_pieces(reads), -1, *x.shape[2:]).swapaxes(0, 1)

    def joined(x: jax.Array) -> jax.Array:
        return x.swapaxes(0, 1).reshape(replicas, reads, *x.shape[3:])

    pieces = jax.tree.map(cut, jax.lax.stop_gradient((states, given)))
    values, slopes = jax.tree.map(joined, jax.lax.map(of_piece, pieces))
    for state, slope in zip(states, slopes, strict=True):  # this adds 0, and the gradient
        values += (slope * (state - jax.lax.stop_gradient(state))).sum(axis=-1)
    return jnp.where(batch.reads[..., TEXT] >= 0, values, 0)

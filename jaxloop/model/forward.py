"""The parts of a pass through a whole model, and the pass over all of a text."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxloop.devices.sharding import constrain
from jaxloop.model.attention_kernels import TreeMask
from jaxloop.model.layers import softcapped
from jaxloop.model.layouts import attention_specs
from jaxloop.model.positions import AttentionSpec, Positions
from jaxloop.model.recurrence import Carry, Context, Final, ModelParts, hidden_state, run_steps
from jaxloop.model.step_table import StepTable
from jaxloop.schedule.spans import Unit
from jaxloop.schedule.steps import Step


def embed(model: ModelParts, ids: ArrayLike, mask: ArrayLike = True) -> jax.Array:
    hidden = model.embed_tokens.rows(jnp.where(mask, ids, 0))  # padding may hold any id
    hidden *= model.config.embedding_scale
    return constrain(hidden, model.mesh, ("batch", None, None))


def head(model: ModelParts, hidden: jax.Array) -> jax.Array:
    """Float32 logits from hidden states [batch, time, hidden]."""
    table = model.embed_tokens if model.lm_head is None else model.lm_head
    logits = table(model.norm(hidden)) / model.config.logit_divisor
    if model.own_loop is not None:
        logits = model.own_loop.scaled_logits(logits)
    logits = softcapped(logits, model.config.logit_softcap)
    return constrain(logits, model.mesh, ("batch", None, "vocab"))


def logits_of(model: ModelParts, final: Final, positions: ArrayLike | None = None) -> jax.Array:
    """A pass's logits with any contrast, at all tokens or at `positions` [batch, n]."""
    states = [final.hidden] if final.early is None else [final.hidden, final.early.hidden]
    if positions is not None:
        indices = jnp.asarray(positions)[..., None]
        states = [jnp.take_along_axis(x, indices, axis=1) for x in states]
    if final.early is None:
        return head(model, states[0])
    logits, early = jnp.split(head(model, jnp.concatenate(states, axis=1)), 2, axis=1)
    weight = final.early.weight
    if final.early.by_margin:
        highest, _ = jax.lax.top_k(jax.nn.softmax(logits), 2)
        weight *= 1 - (highest[..., :1] - highest[..., 1:])
    return logits + weight * (logits - early)


def context_for(
    model: ModelParts,
    specs: Sequence[AttentionSpec],
    mask: TreeMask | None,
    position_ids: ArrayLike,
    longest: int,
    is_long: ArrayLike = False,
) -> Context:
    """The context for tokens at `position_ids`, in sequences of at most `longest` tokens."""
    positions = Positions.of(specs, position_ids, longest, is_long)
    return Context.of(model, positions, mask)


class Inputs(NamedTuple):
    """Whole sequences, [batch, time]."""

    tokens: jax.Array  # ids, or else embeddings with a last axis
    mask: jax.Array  # False for padding
    both_ways: jax.Array | None = None  # the tokens of a prompt that attend both ways


def _started(model: ModelParts, inputs: Inputs, table: StepTable) -> tuple[Context, Carry]:
    tokens, mask, both_ways = inputs
    if tokens.ndim == 2:
        hidden = embed(model, tokens, mask)
    else:
        hidden = jnp.where(mask[..., None], tokens, embed(model, 0, mask))
    specs = attention_specs(model.layers, model.config.num_layers)
    positions = Positions.of_whole(specs, mask, model.config)
    context = Context.of(model, positions, TreeMask.causal(mask, both_ways))
    return context._replace(is_real=mask), Carry.start(model, hidden, table)


@jax.jit
def forward(model: ModelParts, inputs: Inputs, table: StepTable) -> jax.Array:
    context, first = _started(model, inputs, table)
    return logits_of(model, run_steps(context, table, first)[0].final)


@jax.jit
def hidden_states(model: ModelParts, inputs: Inputs, table: StepTable) -> jax.Array:
    """The embeddings, and the result of each step."""
    context, first = _started(model, inputs, table)
    _, states = run_steps(context, table, first, collect=hidden_state)
    return jnp.concatenate([first.hidden[None], states])


@jax.jit
def attention_maps(model: ModelParts, inputs: Inputs, table: StepTable) -> jax.Array:
    context, first = _started(model, inputs, table)
    batch, time = inputs.mask.shape
    first = first._replace(attention=jnp.zeros((batch, model.config.num_heads, time, time)))
    maps: jax.Array = run_steps(context, table, first, collect=lambda _, carry: carry.attention)[1]
    return maps


@jax.jit(static_argnames="unit")
def readouts(model: ModelParts, inputs: Inputs, table: StepTable, unit: Unit) -> jax.Array:
    """The logits if `unit` stopped after each of its passes."""
    states = hidden_states(model, inputs, table)
    context, _ = _started(model, inputs, table)
    rest = replace(table.rows(unit.stop, table.size, table.weights), hook=None)

    def through_the_rest(x: jax.Array) -> jax.Array:
        return run_steps(context, rest, Carry.start(model, x, rest))[0].hidden

    early = states[unit.after(1) : unit.stop : unit.size]
    ends = jnp.concatenate([jax.lax.map(through_the_rest, early), states[-1:]])
    logits: jax.Array = jax.lax.map(partial(head, model), ends)
    return logits


@jax.jit
def chosen_experts(model: ModelParts, ids: jax.Array, table: StepTable) -> jax.Array:
    """Each step's experts for unpadded sequences: int32 [steps, batch, time, experts a token]."""

    def experts(step: Step, carry: Carry) -> jax.Array:
        assert carry.routing is not None
        return carry.routing.experts[step.layer]

    # The carry keeps the routing only if the table has this column.
    table = replace(table, columns={"reuses_routing": jnp.zeros(table.size, bool)} | table.columns)
    context, first = _started(model, Inputs(ids, jnp.ones(ids.shape, bool)), table)
    chosen: jax.Array = run_steps(context, table, first, collect=experts)[1]
    return chosen

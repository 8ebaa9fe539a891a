"""A schedule as compiled recurrence: `run_step` runs one layer, and `run_steps` scans them all.

The engine calls `run_step` itself, for a few steps at a time and with their caches.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from jaxloop.devices import backend
from jaxloop.devices.sharding import constrain
from jaxloop.errors import InputError
from jaxloop.model import delta_rule
from jaxloop.model.adaptation import Row, adapted, layer_rows
from jaxloop.model.attention_kernels import (
    QKV,
    Kernel,
    TreeMask,
    attend,
    attend_by_runs,
    attend_fused,
    attend_in_c,
    attention_weights,
)
from jaxloop.model.between_passes import Contrast, Early, PassUpdate, loops_of
from jaxloop.model.block import Block, Scales, as_layer
from jaxloop.model.config import Config
from jaxloop.model.delta_rule import DeltaInputs, Segments
from jaxloop.model.experts import MixtureOfExperts, Routing
from jaxloop.model.kv_cache import KV
from jaxloop.model.layers import PRODUCT, Linear
from jaxloop.model.layouts import Layers, with_layer
from jaxloop.model.loop import At, Loop, ModelLoop, branch
from jaxloop.model.paged_attention import BlockTable, attend_to_pages
from jaxloop.model.positions import Positions
from jaxloop.model.state_pool import StatePool
from jaxloop.model.step_table import StepTable
from jaxloop.model.variants import Hybrid
from jaxloop.schedule.steps import Step

T = TypeVar("T")

_REUSED_KV = "reused_kv"


class ModelParts(Protocol):
    """What a pass needs of a `Model`, so that it need not import the class that calls it."""

    config: Config
    mesh: Mesh | None
    embed_tokens: Linear
    layers: Layers
    own_loop: ModelLoop | None
    norm: Any
    lm_head: Linear | None

    @property
    def dtype(self) -> np.dtype: ...


class Context(NamedTuple):
    """The inputs that all the steps of a pass share: the layers, and where the tokens stand."""

    layers: Layers
    positions: Positions
    mesh: Mesh | None
    dtype: DTypeLike  # the model's
    mask: TreeMask | None  # the keys that each token sees; None when decoding
    pages: BlockTable | None = None  # when decoding
    kernel: Kernel | None = None  # for fused attention
    is_reply: ArrayLike = False  # bool [batch, time]: the tokens that @on=prompt does not loop
    learned: dict[str, Row] | None = None  # the running step's `layer_rows`
    own_loop: Loop | None = None  # of a model that loops by design
    final_norm: Any = None
    hybrid: Hybrid | None = None  # the shape of the recurrent layers, if the model has any
    # Recurrent layers find their tokens through one of these three, by the kind of pass.
    is_real: jax.Array | None = None  # whole sequences: bool [batch, time], False for padding
    segments: Segments | None = None  # a chunk: its tree of tokens, cut into segments
    state_entries: jax.Array | None = None  # decoding: each row's entry of the pool, or -1

    @classmethod
    def of(cls, model: ModelParts, positions: Positions, mask: TreeMask | None) -> Context:
        context = cls(model.layers, positions, model.mesh, model.dtype, mask)
        hybrid = model.config.hybrid
        return context._replace(own_loop=model.own_loop, final_norm=model.norm, hybrid=hybrid)

    def with_layer(self, step: Step, function: Callable[..., T], *inputs: Any) -> T:
        """`function(block, *inputs)` on this step's layer. `is_recurrent` must be a constant."""
        if self.learned:
            function = adapted(function, jnp.dtype(self.dtype))
            inputs = (self.learned, *inputs)
        return with_layer(self.layers, step.layer, step.is_recurrent, function, *inputs)


class Final(NamedTuple):
    """What the head needs of a pass."""

    hidden: jax.Array
    early: Early | None = None  # under @contrast


class Carry(NamedTuple):
    """What one step hands to the next."""

    hidden: jax.Array  # float32 [batch, time, hidden]: the residual stream
    states: dict[str, Any]  # of each `Loop` that has one, by its name
    routing: Routing | None  # for @route=first: each layer's latest routing, [layers, ...]
    latest_kv: KV | None  # for @cache=first: each layer's latest keys and values, [layers, ...]
    attention: jax.Array | None = None  # the last step's weights, if there was an array before

    @classmethod
    def start(cls, model: ModelParts, hidden: jax.Array, table: StepTable) -> Carry:
        """The carry before the first step, with only the fields that this table needs."""
        config = model.config
        batch, time, _ = hidden.shape
        assert table.stack == config.stack, "the schedule must be parsed with the model's config"
        config.check_routing(table.uses("reuses_routing"))
        loops = _loops(table, model.own_loop)
        states = {name: loop.start(hidden, table) for name, loop in loops.items()}
        routing = latest_kv = None
        if table.uses("reuses_routing"):
            shape: Any = config.num_layers, batch, time, config.experts_per_token
            routing = Routing(jnp.zeros(shape, jnp.int32), jnp.zeros(shape))
        if table.uses("reuses_kv"):
            shape = config.num_layers, batch, config.num_kv_heads, time, config.head_dim
            no_keys = jnp.zeros(shape, backend.cache_dtype(model.dtype, differentiable=True))
            latest_kv = no_keys, no_keys
        return cls(hidden, _kept(states), routing, latest_kv)

    @property
    def final(self) -> Final:
        return Final(self.hidden, self.states.get(Contrast.__name__))

    @property
    def extra_passes(self) -> jax.Array | None:
        """Int32 [batch, time]: the passes after the first that each token used, under `@halt`."""
        state = self.states.get(PassUpdate.__name__)
        return None if state is None else state.extra_passes

    def sharded(self, mesh: Mesh | None) -> Carry:
        def by_row(x: jax.Array) -> jax.Array:
            has_rows = x.shape[:2] == self.hidden.shape[:2]
            return constrain(x, mesh, ("batch", *[None] * (x.ndim - 1)) if has_rows else ())

        hidden, states = jax.tree.map(by_row, (self.hidden, self.states))
        routing = jax.tree.map(lambda x: constrain(x, mesh, ("batch", None, None)), self.routing)
        return Carry(hidden, states, routing, _by_head(self.latest_kv, mesh), self.attention)


def _loops(table: StepTable, own_loop: Loop | None) -> dict[str, Loop]:
    """All the loops around a step, from the outermost."""
    return loops_of(table) | ({} if own_loop is None else {"own": own_loop})


def _kept(states: dict[str, Any]) -> dict[str, Any]:
    """Without the loops that have no state, since a stage's table may leave those out."""
    return {name: state for name, state in states.items() if state is not None}


def _by_head(kv: T, mesh: Mesh | None) -> T:
    split: T = jax.tree.map(partial(constrain, mesh=mesh, axes=("batch", "heads", None, None)), kv)
    return split


def hidden_state(_: Step, carry: Carry) -> jax.Array:
    return carry.hidden


def run_steps(
    context: Context,
    table: StepTable,
    carry: Carry,
    *,
    collect: Callable[[Step, Carry], Any] | None = None,
    remat: bool = False,
    keeps_products: bool = False,
    offsets: jax.Array | None = None,
) -> tuple[Carry, Any]:
    """Run a table's steps in order, with no cache. Calls of the model and gradients use this.

    Args:
        context: The layers and the tokens' positions.
        table: The schedule.
        carry: The state before the first step.
        collect: What to keep after each step, such as `hidden_state`. It gains an axis of steps.
        remat: For a gradient, keep only each step's input, and compute the rest again.
        keeps_products: With `remat`, keep the results of the weights' matmuls too.
        offsets: Added to the hidden state after each step. Give zeros, for its gradient there.

    Returns:
        The state after the last step, and what was collected or None.
    """

    def visit(carry: Carry, inputs: Any) -> tuple[Carry, Any]:
        row, offset = inputs
        carry, _ = run_step(context, table, Step(**row), carry)
        if offset is not None:
            carry = carry._replace(hidden=carry.hidden + offset)
        return carry, collect(Step(**row), carry) if collect else None

    carry = carry.sharded(context.mesh)
    # Without this policy, a step that reuses one layer's keys would keep all for the gradient.
    policy = jax.checkpoint_policies.save_only_these_names(
        _REUSED_KV, *([PRODUCT] if keeps_products else [])
    )
    body = jax.checkpoint(visit, prevent_cse=False, policy=policy) if remat else visit
    return jax.lax.scan(body, carry, (table.columns, offsets))


def run_step(
    context: Context, table: StepTable, step: Step, carry: Carry, cache: Any = None
) -> tuple[Carry, Any]:
    """Run one layer, within the loops around it. `step`'s fields may be traced.

    `cache` is the step's slot, and is returned updated: a `StatePool` for a recurrent layer, and a
    `KVCache` for attention. A prefill's attention takes the earlier keys and values instead, and
    returns the new ones.
    """
    if not isinstance(step.is_recurrent, bool):
        return _by_kind(step, lambda step: run_step(context, table, step, carry))
    loops = _loops(table, context.own_loop)
    at = At(step, table, context.positions.position_ids, context.is_reply, context.final_norm)
    x, states = carry.hidden, dict.fromkeys(loops) | carry.states
    for name, loop in loops.items():
        x, states[name] = loop.before(x, states[name], at)
    positions = context.positions._replace(layer=step.layer)
    context = context._replace(positions=positions, learned=layer_rows(table.weights, step))
    carry, cache = _run_layer(context, step, carry._replace(hidden=x), cache)
    x = carry.hidden
    for name, loop in reversed(loops.items()):
        x, states[name] = loop.after(x, states[name], at)
    return carry._replace(hidden=x, states=_kept(states)).sharded(context.mesh), cache


def _run_layer(context: Context, step: Step, carry: Carry, cache: Any) -> tuple[Carry, Any]:
    x, states, routing, latest_kv, weights = carry
    if step.is_recurrent:
        attn_output, cache = _linear_attention(context, step, x, cache)
        cache = cache and cache.sharded(context.mesh)
        weights = None if weights is None else jnp.full_like(weights, jnp.nan)
    else:
        qkv = _queries_keys_values(context, step, x, latest_kv)
        # This is written here, and not in `with_layer`, whose `lax.switch` would copy it.
        if latest_kv is not None:
            latest_kv = jax.tree.map(partial(_set_row, step.layer), latest_kv, qkv.kv)
        attn_output, cache = _attention(context, qkv, cache)
        if weights is not None and context.mask is not None:
            window, softcap = context.positions.window, context.positions.softcap
            weights = attention_weights(qkv, context.mask, window, softcap)
    inputs = step.layer, x, attn_output, step.scales
    if routing is None:
        x = context.with_layer(step, _finish, *inputs)
    else:
        kept = jax.tree.map(lambda by_layer: by_layer[step.layer], routing)
        x, used = context.with_layer(step, _finish_routed, kept, step.reuses_routing, *inputs)
        routing = jax.tree.map(partial(_set_row, step.layer), routing, used)
    return Carry(x, states, routing, latest_kv, weights), cache


def branch_sum(context: Context, layer: Any, x: jax.Array) -> jax.Array:
    """The derivative of a layer's output with respect to the scale of its branches, at 0."""
    context = context._replace(positions=context.positions._replace(layer=layer))

    def derivative(step: Step) -> jax.Array:
        if step.is_recurrent:
            attn_output, _ = _linear_attention(context, step, x, None)
        else:
            qkv = _queries_keys_values(context, step, x, None)
            attn_output, _ = _attention(context, qkv, None)
        return context.with_layer(step, _branch_sum, layer, x, attn_output)

    if context.hybrid is None:
        return derivative(Step(layer))
    is_recurrent: Any = jnp.isin(layer, jnp.array(context.hybrid.linear_layers))
    return _by_kind(Step(layer, is_recurrent=is_recurrent), derivative)


def _by_kind(step: Step, function: Callable[[Step], T]) -> T:
    """`function(step)`, in a branch where the traced `step.is_recurrent` is a constant."""
    if_recurrent = partial(function, step._replace(is_recurrent=True))
    if_attention = partial(function, step._replace(is_recurrent=False))
    return branch(step.is_recurrent, if_recurrent, if_attention)


def _linear_attention(
    context: Context, step: Step, x: jax.Array, states: StatePool | None
) -> tuple[jax.Array, StatePool | None]:
    """The delta rule's output, and any pool with the new states in it."""
    inputs = context.with_layer(step, _project, x)
    shape, mesh = context.hybrid, context.mesh
    assert shape is not None
    if context.is_real is not None:
        return delta_rule.over_whole_sequences(inputs, context.is_real, shape), None
    if context.state_entries is not None and states is not None:
        return delta_rule.decode(inputs, context.state_entries, states, shape, mesh)
    assert context.segments is not None
    if states is None:
        return delta_rule.over_tree(inputs, context.segments, shape), None
    return delta_rule.prefill(inputs, context.segments, states, shape, mesh)


def _queries_keys_values(context: Context, step: Step, x: jax.Array, latest_kv: KV | None) -> QKV:
    """The step's queries, keys and values. A later pass of `@cache=first` computes only queries."""
    positions = context.positions

    def computed(*_: KV) -> QKV:
        return context.with_layer(step, _project_qkv, x, positions).with_finite_values()

    def reused(stored: KV) -> QKV:
        queries = context.with_layer(step, _project_queries, x, positions)
        keys, values = (array.astype(queries.dtype) for array in stored)
        return QKV(queries, keys.mT, values)

    if step.reuses_kv is False or latest_kv is None:
        return computed()
    stored = jax.tree.map(lambda by_layer: by_layer[step.layer], latest_kv)
    return branch(step.reuses_kv, reused, computed, checkpoint_name(stored, _REUSED_KV))


def _attention(context: Context, qkv: QKV, cache: Any) -> tuple[jax.Array, Any]:
    """Attention's output, and what `run_step` returns for this `cache`."""
    mask, positions, mesh = context.mask, context.positions, context.mesh
    if mask is None:  # decoding
        assert context.pages is not None
        return attend_to_pages(qkv, cache, context.pages, positions, mesh)
    kv, kernel = qkv.kv, context.kernel
    new_kv = None if cache is None else _by_head(kv, mesh)
    if kernel == "c":
        return attend_in_c(qkv, cache, mask, positions.window, positions.softcap), new_kv
    if cache is not None:
        kv = jax.tree.map(lambda *parts: jnp.concatenate(parts, 2, parts[0].dtype), kv, cache)

    def over(queries: jax.Array, kv: KV, mask: TreeMask) -> jax.Array:
        if kernel is None or positions.softcaps is not None:  # these kernels have no soft cap
            return attend(queries, kv, mask, positions.window, positions.softcap)
        return attend_fused(queries, kv, mask, positions.window, kernel, mesh)

    if mask.ancestors is None:
        return over(qkv.queries, kv, mask), new_kv
    return attend_by_runs(over, qkv.queries, kv, mask), new_kv


def _set_row(index: ArrayLike, array: jax.Array, row: jax.Array) -> jax.Array:
    return array.at[index].set(row.astype(array.dtype))


# The functions below are for `with_layer`. They look each method up on the instance, so that a
# subclass's overrides run.


def _project_qkv(block: Block, x: jax.Array, positions: Positions) -> QKV:
    return QKV(*as_layer(block, positions.layer).project_qkv(x, positions))


def _project(block: Any, x: jax.Array) -> DeltaInputs:
    inputs: DeltaInputs = block.project(x)
    return inputs


def _project_queries(block: Block, x: jax.Array, positions: Positions) -> jax.Array:
    return _project_qkv(block, x, positions).queries  # XLA drops the unused projections


def _finish(
    block: Block, layer: ArrayLike, x: jax.Array, attn_output: jax.Array, scales: Scales
) -> jax.Array:
    return as_layer(block, layer).finish(x, attn_output, scales).astype(x.dtype)


def _finish_routed(
    block: Block, kept: Routing, reuse: ArrayLike, layer: ArrayLike, *inputs: Any
) -> tuple[jax.Array, Routing]:
    """`_finish`, with the `kept` routing if `reuse` is set. Also returns the routing used."""
    block = as_layer(block, layer)
    used: list[Routing] = []

    def reroute(fresh: Routing) -> Routing:
        used.append(jax.tree.map(partial(jnp.where, reuse), kept, fresh))
        return used[-1]

    for _, module in nnx.iter_modules(block):
        if isinstance(module, MixtureOfExperts):
            module.reroute = reroute
    x = _finish(block, layer, *inputs)
    if len(used) != 1:
        raise InputError(
            f"{type(block).__name__} calls its experts {len(used)} times in a step. To keep or "
            "trace its routing, that must be once."
        )
    return x, used[0]


def _branch_sum(block: Block, layer: ArrayLike, x: jax.Array, attn_output: jax.Array) -> jax.Array:
    if type(block).finish is Block.finish:  # the JVP gives the same, but runs the MLP twice
        block = as_layer(block, layer)
        return block.attention_branch(attn_output).astype(x.dtype) + block.mlp_branch(x)
    zero, one = jnp.float32(0), jnp.float32(1)
    _, slope = jax.jvp(lambda s: _finish(block, layer, x, attn_output, (s, s)), [zero], [one])
    return jnp.asarray(slope)

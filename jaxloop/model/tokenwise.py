"""Refuses a user's code that would go wrong where tokens are packed or cached.

There, a call has whichever tokens are at hand, of any sequences and in any order. So each function
is tried on random states, and again on them in another order, among others unlike them.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxloop.devices.hosts import to_host
from jaxloop.devices.sharding import on_mesh
from jaxloop.errors import InputError
from jaxloop.model.between_passes import HookAt, checked_hook, checked_rule
from jaxloop.model.block import Block, as_layer
from jaxloop.model.config import Config
from jaxloop.model.layouts import abstract_layers, attention_specs, layer_at
from jaxloop.model.positions import Positions
from jaxloop.model.recurrence import ModelParts
from jaxloop.schedule import Schedule

# A function of states [batch, time, hidden], their position ids and an index, in the same layout.
Tried = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]

_LONGEST = 2048  # the places at which a rule or a hook is tried
_REMEDY = (
    "It runs in model(...), but here tokens are packed or cached. Treat each token on its own, and "
    "choose tokens with jnp.where on position_ids."
)
_passed: set[Any] = set()  # the structures of the layers that have been tried


def require_tokenwise(model: ModelParts, schedule: Schedule | None = None) -> None:
    for kind in type(model).__mro__:
        if "__call__" in vars(kind) and not _is_ours(kind):
            raise InputError(
                f"{kind.__name__}.__call__ would not run here, where tokens are packed or cached. "
                "Change the layers with a subclass of Block, or the states with Schedule.with_hook."
            )
        if _is_ours(kind):
            break
    with jax.ensure_compile_time_eval():
        if schedule is not None and (schedule.rule or schedule.hook):
            _try_schedule(schedule, model.config)
        for index, block in enumerate(abstract_layers(model.layers, model.config.num_layers)):
            if (structure := jax.tree.structure(block)) not in _passed:
                _try_layer(model, index, block)
                _passed.add(structure)


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith(("jaxloop.", "flax."))


@lru_cache(maxsize=64)
def _try_schedule(schedule: Schedule, config: Config) -> None:
    rule, hook, time = schedule.rule, schedule.hook, min(config.context_length, _LONGEST)
    places = np.array([(step.layer, step.pass_index) for step in schedule.steps], np.int32)
    if rule is not None:

        def two_passes(x: jax.Array, position_ids: jax.Array, k: jax.Array) -> jax.Array:
            carry = jax.tree.map(jnp.asarray, (rule.init or jnp.zeros_like)(x))
            for _ in range(2):
                x, carry = checked_rule(rule)(x, jnp.tanh(x) + 1, carry, k)
            return x

        _try(f"The update rule {rule.name}", two_passes, 1 + places[:, 1].max(), time, config)
    if hook is not None:

        def hooked(x: jax.Array, position_ids: jax.Array, step: jax.Array) -> jax.Array:
            layer, pass_index = jnp.asarray(places)[step]
            return checked_hook(hook, x, HookAt(step, layer, pass_index, position_ids))

        _try(f"The hook {hook.name}", hooked, len(schedule.path), time, config)


def _try_layer(model: ModelParts, index: int, abstract: Block) -> None:
    if all(_is_ours(type(module)) for _, module in nnx.iter_modules(abstract)):
        return
    config, specs = model.config, attention_specs(model.layers, model.config.num_layers)
    with on_mesh(model.mesh):
        block = layer_at(model.layers, index)
    if any(isinstance(array, jax.core.Tracer) for array in jax.tree.leaves(block)):
        block = jax.tree.map(lambda x: jnp.full(x.shape, 0.01, x.dtype), block)

    def halves(block: Block, x: jax.Array, position_ids: jax.Array, layer: jax.Array) -> jax.Array:
        block = as_layer(block, layer)
        positions = Positions.of(specs, position_ids, config.context_length)._replace(layer=layer)
        queries, keys, values = block.project_qkv(x, positions)
        parts = [y.swapaxes(1, 2).reshape(*x.shape[:2], -1) for y in (queries, keys.mT, values)]
        return jnp.concatenate([*parts, block.finish(x, queries, (1, 1))], axis=-1)

    tolerance = 1e-3 if model.dtype == jnp.float32 else 0.05
    with on_mesh(model.mesh):
        tried = jax.tree_util.Partial(halves, block)
        _try(type(block).__name__, tried, config.num_layers, 12, config, tolerance)


def _try(
    name: str, function: Tried, count: int, time: int, config: Config, tolerance: float = 1e-3
) -> None:
    """Refuse a function if, at any index below `count`, a token's result depends on its place."""
    order = np.random.default_rng(0).permutation(2 * time)

    def shuffled(x: jax.Array) -> jax.Array:
        return x.reshape(2 * time, *x.shape[2:])[order][None]

    def differing(function: Tried) -> jax.Array:
        x = jax.random.normal(jax.random.key(0), (2, time, config.hidden_size))
        position_ids = jnp.broadcast_to(jnp.arange(time), (2, time))
        # Beside larger states at later positions, a statistic of the whole call changes.
        states = jnp.concatenate([shuffled(x), 3 + 8 * x[:1]], axis=1)
        places = jnp.concatenate([shuffled(position_ids), position_ids[:1] + 1], axis=1)

        def tokens_that_differ(index: jax.Array) -> jax.Array:
            whole = shuffled(function(x, position_ids, index))
            apart = function(states, places, index)[:, : 2 * time]
            size = jnp.abs(whole).max(axis=-1)
            return (jnp.abs(whole - apart).max(axis=-1) > tolerance * size).sum()

        return jnp.max(jax.lax.map(tokens_that_differ, jnp.arange(count)))

    if not isinstance(function, jax.tree_util.Partial):
        function = jax.tree_util.Partial(function)
    try:
        is_tokenwise = not to_host(jax.jit(differing)(function))
    except InputError:
        raise
    except (TypeError, ValueError, IndexError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise InputError(f"{name} fails on tokens of another shape: {cause}. {_REMEDY}") from error
    if not is_tokenwise:
        raise InputError(f"{name} mixes tokens, or picks them by their place. {_REMEDY}")

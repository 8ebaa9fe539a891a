"""The optimiser of a recipe."""

from typing import Any

import jax
import numpy as np
import optax

from jaxloop.training.recipe import LEARNING_RATES, MUON, Recipe

_MAX_GRADIENT_NORM = 1.0
_GATE_RATE = 10  # a gate must go from 0 to near 1, and the other weights far less


def optimizer_of(recipe: Recipe, factor: float = 1) -> optax.GradientTransformation:
    """Clipping, then AdamW or Muon with no weight decay, under a warm-up and a cosine decay.

    Each kind learns at `factor` times its usual rate.
    """
    rate = optax.cosine_decay_schedule(factor, recipe.updates - recipe.warmup)
    if recipe.warmup:
        rising = optax.linear_schedule(factor / recipe.warmup, factor, recipe.warmup - 1)
        rate = optax.join_schedules([rising, rate], [recipe.warmup])
    if recipe.optimizer == MUON:  # with the size of Adam's steps, so that both take the same rates
        core = optax.contrib.muon(rate, muon_weight_dimension_numbers=_matrices, consistent_rms=0.2)
    else:
        core = optax.adamw(rate, weight_decay=0)
    clip = optax.clip_by_global_norm(_MAX_GRADIENT_NORM)
    return optax.chain(clip, core, optax.stateless(_at_usual_rates))


def first_steps(optimizer: optax.GradientTransformation, learned: Any) -> str:
    """The sizes of an optimiser's first steps on a tiny problem, which tell it from another."""
    tiny = jax.tree.map(lambda array: np.ones((2,) * array.ndim, np.float32), learned)

    def step(state: Any, gradient: jax.Array) -> tuple[Any, jax.Array]:
        changes, state = optimizer.update(jax.tree.map(lambda x: gradient * x, tiny), state, tiny)
        return state, optax.tree.norm(changes)

    _, sizes = jax.lax.scan(step, optimizer.init(tiny), jax.numpy.array([1, -0.1, 3]))
    return " ".join(f"{size:.4g}" for size in sizes.tolist())


def _matrices(learned: Any) -> Any:
    """Muon takes each row's matrices. The arrays that have none are left to Adam."""
    last_two = optax.contrib.MuonDimensionNumbers(reduction_axis=-1, output_axis=-2)
    return jax.tree.map(lambda array: last_two if array.ndim > 2 else None, learned)


def _at_usual_rates(changes: Any, _: Any) -> Any:
    def scaled(path: Any, change: jax.Array) -> jax.Array:
        kind, name = path[0].key, path[-1].key
        return change * LEARNING_RATES[kind] * (_GATE_RATE if name == "gate" else 1)

    return jax.tree.map_with_path(scaled, changes)

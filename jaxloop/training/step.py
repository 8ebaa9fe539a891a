"""An update on the devices. Only its loss and its gradient's norm come back to the host."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

from jaxloop.devices import backend
from jaxloop.devices.sharding import constrain, on_mesh
from jaxloop.model.decoder import Model
from jaxloop.model.parameters import parameters
from jaxloop.model.step_table import StepTable
from jaxloop.training.batches import TrainingBatch
from jaxloop.training.gradients import Backprop, Learned, batch_loss, loss_and_gradient

T = TypeVar("T")


class TrainState(NamedTuple):
    learned: Learned
    optimizer: Any


class Term(NamedTuple):
    """One batch's part of an update's objective."""

    batch: TrainingBatch
    weight: float
    plain: StepTable | None = None  # as in `batch_loss`


class Sums(NamedTuple):
    """Of an update's terms so far."""

    loss: jax.Array  # unweighted, and without any divergence
    gradient: Learned


@jax.jit(donate_argnames="sums")
def add_term(model: Model, backprop: Backprop, learned: Learned, term: Term, sums: Sums) -> Sums:
    loss, gradient = loss_and_gradient(model, term.batch, backprop, learned, term.plain)
    gradient = optax.tree.add_scale(sums.gradient, term.weight, gradient)
    return _sharded(model, Sums(sums.loss + (loss if term.plain is None else 0), gradient))


class TrainStep:
    """The programs that depend on a training's optimiser. They donate what they replace."""

    def __init__(self, model: Model, optimizer: optax.GradientTransformation) -> None:
        self._model = model

        def start(learned: Learned) -> TrainState:
            return _sharded(model, TrainState(learned, optimizer.init(learned)))

        def apply(state: TrainState, sums: Sums) -> tuple[TrainState, Sums, dict[str, jax.Array]]:
            changes, moments = optimizer.update(sums.gradient, state.optimizer, state.learned)
            metrics = {"loss": sums.loss, "gradient_norm": optax.tree.norm(sums.gradient)}
            new = TrainState(optax.apply_updates(state.learned, changes), moments)
            return _sharded(model, (new, optax.tree.zeros_like(sums), metrics))

        self.start = jax.jit(start)
        self.place = jax.jit(lambda arrays: _sharded(model, jax.tree.map(jnp.copy, arrays)))
        self.apply = jax.jit(apply, donate_argnames=("state", "sums"))
        self._zeros = jax.jit(
            lambda x: _sharded(model, Sums(jnp.zeros(()), optax.tree.zeros_like(x)))
        )
        self._sums: Sums | None = None

    def update(
        self, state: TrainState, backprop: Backprop, terms: Sequence[Term]
    ) -> tuple[TrainState, dict[str, float]]:
        with on_mesh(self._model.mesh):
            sums = self._sums or self._zeros(state.learned)
            for term in terms:
                sums = add_term(self._model, backprop, state.learned, term, sums)
                if backend.hardware().platform == "cpu":
                    jax.block_until_ready(sums)  # or queued programs hold a collective's threads
            state, self._sums, metrics = self.apply(state, sums)
        return state, {name: float(value) for name, value in jax.device_get(metrics).items()}

    def loss(self, learned: Learned, backprop: Backprop, batches: Sequence[TrainingBatch]) -> float:
        with on_mesh(self._model.mesh):
            return sum(float(_loss(self._model, batch, backprop, learned)) for batch in batches)


_loss = jax.jit(batch_loss)


def _sharded(model: Model, arrays: T) -> T:
    """Whole layers, with their gradients and moments, are split as the model's. The rest is not."""
    of_layers = (parameter for parameter in parameters(model.config) if parameter.stacked)
    axes = {parameter.name.removeprefix("layers."): parameter.axes for parameter in of_layers}

    def split(path: Any, array: jax.Array) -> jax.Array:
        its_axes = axes.get(getattr(path[-1], "key", ""), ()) if path else ()
        return constrain(array, model.mesh, its_axes if array.ndim > len(its_axes) else ())

    constrained: T = jax.tree.map_with_path(split, arrays)
    return constrained

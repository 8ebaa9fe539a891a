"""Learns a schedule's scales with Adam, and keeps its progress in the run folder."""

import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import optax
from numpy.typing import ArrayLike

from eval.runs.rows import Checkpoint, Training
from eval.search.evidence import Id
from eval.search.recipe import Recipe
from eval.search.trial import Scorer
from eval.tasks.generated import Dice
from jaxloop.errors import InputError
from jaxloop.generation.gradients import summed_loss_and_gradient, training_batches
from jaxloop.model.step_table import StepTable
from jaxloop.schedule import Schedule
from jaxloop.utils.terminal import progress_bar

logger = logging.getLogger(__name__)

_MAX_GRADIENT_NORM = 1.0
_MOST_CHECKPOINTS = 100  # of one training
_PACKED_UPDATES = 1000  # those whose batches are made together, and so share their shapes


class TrainingOverflow(InputError):
    """The loss or its gradient was not finite."""


def trained(
    scorer: Scorer, schedule: Schedule, ids: Sequence[Id], recipe: Recipe, rates: ArrayLike = 1
) -> Schedule:
    """The schedule with scales learned on these items, starting from its own.

    `rates` [steps, 1] multiplies each step's learning rate. A step with 0 keeps its scales.
    """
    rows = _train(scorer, schedule, ids, recipe, np.asarray(rates, np.float32))
    return schedule.with_scales(scorer.run.row(Training, (str(schedule),), lambda: rows).scales)


def _train(
    scorer: Scorer, schedule: Schedule, ids: Sequence[Id], recipe: Recipe, rates: np.ndarray
) -> Iterator[Checkpoint | Training]:
    name, runner, table = str(schedule), scorer.run.runner, StepTable.of(schedule)
    items, count = (
        scorer.choices(ids, as_reply=table.uses("on_prompt")),
        min(recipe.items, len(ids)),
    )
    order = (items[at] for at in _epochs(len(items), scorer.trial.seed))
    groups = (list(itertools.islice(order, count)) for _ in range(recipe.updates))
    updates = (
        batches
        for some in iter(lambda: list(itertools.islice(groups, _PACKED_UPDATES)), [])
        for batches in training_batches(runner.model, schedule, some, runner.batch_size)
    )

    decay = optax.cosine_decay_schedule(recipe.learning_rate, recipe.updates)
    optimiser = optax.chain(optax.clip_by_global_norm(_MAX_GRADIENT_NORM), optax.adam(decay))
    scales = np.array([step.scales for step in schedule.steps], np.float32)
    state, kept = optimiser.init(scales), scorer.run.read(Checkpoint)
    kept = [each for each in kept if each.schedule == name]
    losses = [loss for each in kept for loss in each.losses]
    if kept:
        logger.info("%s carries on after update %d", name, len(losses))
        scales, state = _restored((scales, state), kept[-1].state)

    interval = -(-recipe.updates // _MOST_CHECKPOINTS)
    with progress_bar(f"Tuning {name}", recipe.updates) as advance:
        advance(len(losses))
        for update, batches in itertools.islice(enumerate(updates, 1), len(losses), None):
            loss, gradient = summed_loss_and_gradient(runner.model, batches, table, scales)
            if not (math.isfinite(loss) and np.isfinite(gradient).all()):
                scorer.fill([scorer.trial.plain], ids)  # which says if even that overflows
                raise TrainingOverflow(
                    f"The loss of {name} overflowed at update {update}. Start it nearer the "
                    "plain model with @scale=0, or lower the learning rate."
                )
            change, state = optimiser.update(np.where(rates, gradient / count, 0), state)
            scales = scales + rates * np.asarray(change)
            losses.append(loss / count)
            advance(1)
            if update % interval == 0:
                arrays = [each.tolist() for each in jax.tree.leaves((scales, state))]
                yield Checkpoint(name, arrays, losses[-interval:])
            if update % 10 == 0:
                logger.info("%s, update %d: a loss of %.3f", name, update, np.mean(losses[-10:]))
    yield Training(name, scales.tolist(), losses)


def _restored(like: Any, stored: list[Any]) -> Any:
    arrays, structure = jax.tree.flatten(like)
    pairs = zip(stored, arrays, strict=True)
    return jax.tree.unflatten(structure, [np.array(new, old.dtype) for new, old in pairs])


def _epochs(items: int, seed: int) -> Iterator[int]:
    for epoch in itertools.count():
        yield from Dice(f"epoch/{seed}/{epoch}").shuffled(range(items))

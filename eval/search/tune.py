"""Learn each step's two branch scales with the weights frozen, beside a control with no repeats."""

import itertools
import logging
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import optax

from eval.report import Report
from eval.runner import Out
from eval.runs.folder import Training
from eval.search.recipe import Recipe
from eval.search.trial import Trial
from eval.tasks.generated import Dice
from jaxloop import Model
from jaxloop.defaults import DEFAULT_LOOP
from jaxloop.errors import InputError, quote
from jaxloop.generation.likelihood import Texts, loss_and_gradient
from jaxloop.generation.scoring import batching, checked_pairs
from jaxloop.model.recurrence import Steps
from jaxloop.runtime.buckets import round_up
from jaxloop.runtime.footprint import Workload
from jaxloop.runtime.hosts import to_host
from jaxloop.runtime.sharding import data_size, on_mesh
from jaxloop.schedule import Schedule
from jaxloop.utils.terminal import progress_bar

logger = logging.getLogger(__name__)

_MOST_NORM = 1.0  # of a gradient


def tune(
    trial: Trial,
    loop: str | Schedule = DEFAULT_LOOP,
    recipe: Recipe = Recipe(),  # noqa: B008 (a tuple)
    out: Out = None,
    *,
    batch_size: int | None = None,
    **placing: Any,
) -> Report:
    """The loop and the control get the same items in the same order, and the same recipe."""
    looped, recipe = Schedule.parse(loop, trial.plain.num_layers), recipe.checked()
    if looped.path == trial.plain.path:
        raise InputError(
            f"{quote(str(looped))} repeats no layer. That is the control, which always runs."
        )
    if looped.learned:
        raise InputError("That schedule's scales are already learned, perhaps on held-out items.")
    placing["layout"] = placing.get("layout") or "stacked"  # whose gradient copies no weights
    settings: dict[str, Any] = {"loop": str(looped), "recipe": recipe._asdict()}
    with trial.opened("tune", out, batch_size, placing, **settings) as scorer:
        run, learned = scorer.run, []
        stored = {each.schedule: each for each in run.read(Training)}
        for schedule in (trial.plain, looped):
            if (training := stored.get(str(schedule))) is None:
                training = train(run.runner.model, trial, schedule, recipe, batch_size)
                run.append(training)
            learned.append(schedule.with_scales(training.scales))
        scorer.confirm(learned)
        return run.finish()


def train(
    model: Model, trial: Trial, schedule: Schedule, recipe: Recipe, batch_size: int | None
) -> Training:
    """From the schedule's own scales. An update too large for a batch is summed over several."""
    starts, ends = checked_pairs(model, *trial.pairs(trial.search))
    spans = trial.rows(trial.search)
    steps, count, width = Steps.of(schedule), min(recipe.items, len(spans)), max(map(len, spans))
    size, shared = batching(model, starts, ends, Workload(steps.size, 0, trained=True), batch_size)
    size = round_up(min(max(1, size // width), count), data_size(model.mesh))  # in items
    texts = Texts.of(starts, ends, shared, len(starts) + 1)  # one shape, and a row of padding
    table = np.array([[*rows, *[-1] * (width - len(rows))] for rows in (*spans, ())])

    def gradient_of(items: np.ndarray) -> Any:
        rows = table[items]
        choices = (rows >= 0) & (rows[:, 1:2] >= 0) if trial.wrong else None
        return to_host(loss_and_gradient(model, texts.rows(rows.ravel()), steps, scales, choices))

    rates = optax.cosine_decay_schedule(recipe.learning_rate, recipe.updates)
    optimiser = optax.chain(optax.clip_by_global_norm(_MOST_NORM), optax.adam(rates))
    scales = np.array([step.scales for step in schedule.steps], np.float32)
    state, order, losses = optimiser.init(scales), _epochs(len(spans), trial.seed), []
    with progress_bar(f"Tuning {schedule}", recipe.updates) as advance:
        for update in range(1, recipe.updates + 1):
            items = np.full(round_up(count, size), -1)
            items[:count] = list(itertools.islice(order, count))
            with on_mesh(model.mesh):
                parts = list(map(gradient_of, items.reshape(-1, size)))
            loss, gradient = (np.sum(each, axis=0) / count for each in zip(*parts, strict=True))
            if not (math.isfinite(loss) and np.isfinite(gradient).all()):
                raise InputError(
                    f"The loss of {schedule} overflowed at update {update}. Start it nearer the "
                    "plain model with @scale=0, or lower the learning rate."
                )
            change, state = optimiser.update(gradient, state)
            scales = np.asarray(optax.apply_updates(scales, change))
            losses.append(float(loss))
            advance(1)
            if update % 10 == 0:
                logger.info(
                    "%s, update %d: a loss of %.3f", schedule, update, np.mean(losses[-10:])
                )
    return Training(str(schedule), scales.tolist(), losses)


def _epochs(items: int, seed: int) -> Iterator[int]:
    for epoch in itertools.count():
        yield from Dice(f"epoch/{seed}/{epoch}").shuffled(range(items))

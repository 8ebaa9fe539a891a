"""Learn each step's two branch scales with the weights frozen, beside a control with no repeats."""

import itertools
import logging
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import optax

from eval.report import Report
from eval.runs.models import OnDisk
from eval.runs.rows import Training, by_name
from eval.runs.runner import Out
from eval.search.recipe import Recipe
from eval.search.trial import Trial
from eval.tasks.generated import Dice
from jaxloop import Model
from jaxloop.defaults import DEFAULT_LOOP
from jaxloop.errors import InputError, quote
from jaxloop.generation.likelihood import Text, TrainingBatch, Tree, loss_and_gradient
from jaxloop.generation.scoring import checked_pairs
from jaxloop.model.step_table import StepTable
from jaxloop.runtime.footprint import Footprint
from jaxloop.runtime.hosts import to_host
from jaxloop.runtime.placement import Placement
from jaxloop.runtime.sharding import data_size, on_mesh
from jaxloop.schedule import Schedule, distinct_schedules
from jaxloop.utils.terminal import progress_bar

logger = logging.getLogger(__name__)

_MAX_GRADIENT_NORM = 1.0


def tune(
    trial: Trial,
    loop: str | Schedule = DEFAULT_LOOP,
    recipe: Recipe = Recipe(),  # noqa: B008 (a tuple)
    out: Out = None,
    *,
    batch_size: int | None = None,
    **placing: Any,
) -> Report:
    """Learn a loop's scales and a control's with no repeats, and compare them on held-out items.

    Args:
        trial: From `Trial.prepare`.
        loop: The schedule, whose own scales are where the learning starts.
        recipe: The budget, which the loop and the control each get, on the same items.
        out: This, `batch_size` and `placing` are as in `eval.runner.run`.

    Returns:
        The report. Beside its page are tune.json, schedule.json and control.json.

    Example:
        >>> from eval.tasks.addition import Addition
        >>> trial = Trial.prepare(Addition([1], samples=12), model)
        >>> tune(trial, "layer:0:1x2@scale=0", Recipe(updates=20), "tuned")  # doctest: +SKIP
    """
    (looped,), recipe = distinct_schedules([loop], trial.plain.num_layers), recipe.checked()
    if looped.path == trial.plain.path:
        raise InputError(
            f"{quote(str(looped))} repeats no layer. That is the control, which always runs."
        )
    if looped.learned:
        raise InputError("That schedule's scales are already learned, perhaps on held-out items.")
    if isinstance(trial.experiment.source, OnDisk):
        # The backward pass through separate layers would copy their weights.
        placing["layout"] = placing.get("layout") or "stacked"
    settings: dict[str, Any] = {"loop": str(looped), "recipe": recipe._asdict()}
    with trial.opened("tune", out, batch_size, placing, **settings) as scorer:
        run, arms = scorer.run, (trial.plain, looped)

        def trained(lacking: list[Schedule]) -> Iterator[list[Training]]:
            return ([train(run.runner.model, trial, each, recipe, batch_size)] for each in lacking)

        run.fill_in(Training, by_name(arms), trained)
        scales = {each.schedule: each.scales for each in run.read(Training)}
        control, tuned = (schedule.with_scales(scales[str(schedule)]) for schedule in arms)
        scorer.confirm([control, tuned])
        return scorer.finish([tuned, control])


def train(
    model: Model, trial: Trial, schedule: Schedule, recipe: Recipe, batch_size: int | None
) -> Training:
    """From the schedule's own scales. An update too large for a batch is summed over several."""
    rows_of, steps = trial.rows(trial.search), StepTable.of(schedule)
    pairs = zip(*checked_pairs(model, *trial.pairs(trial.search)), strict=True)
    texts = [Text.of(*pair, as_reply=steps.uses("on_prompt")) for pair in pairs]
    count, width = min(recipe.items, len(rows_of)), max(map(len, rows_of))
    longest, replicas = max(len(each.tokens) for each in texts), data_size(model.mesh)
    most_tokens = Footprint(Placement.of(model)).training_tokens(schedule, longest)

    def trees(items: list[int]) -> list[Tree]:
        """These items, halved until each part fits a pass. An item's texts stay together."""
        rows = [
            (at * width + n, row) for at, i in enumerate(items) for n, row in enumerate(rows_of[i])
        ]
        tree = Tree({number: texts[row] for number, row in rows})
        fits = all(each.unread_tokens <= most_tokens for each in tree.packers(replicas))
        if len(items) == 1 or (fits and len(rows) <= (batch_size or len(rows))):
            return [tree]
        return trees(items[: len(items) // 2]) + trees(items[len(items) // 2 :])

    order = _epochs(len(rows_of), trial.seed)
    updates = [trees(list(itertools.islice(order, count))) for _ in range(recipe.updates)]
    batches = iter(TrainingBatch.same_shape([tree for each in updates for tree in each], replicas))

    def gradient_of(tree: Tree) -> Any:
        present = np.isin(np.arange(count * width), list(tree.texts)).reshape(count, width)
        choices = present & present[:, 1:2] if trial.wrong else None
        return to_host(loss_and_gradient(model, next(batches), steps, scales, choices))

    rates = optax.cosine_decay_schedule(recipe.learning_rate, recipe.updates)
    optimiser = optax.chain(optax.clip_by_global_norm(_MAX_GRADIENT_NORM), optax.adam(rates))
    scales = np.array([step.scales for step in schedule.steps], np.float32)
    state, losses = optimiser.init(scales), []
    with progress_bar(f"Tuning {schedule}", recipe.updates) as advance:
        for update, own in enumerate(updates, 1):
            with on_mesh(model.mesh):
                parts = list(map(gradient_of, own))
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

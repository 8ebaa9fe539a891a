"""Train through a loop, beside a control with no repeats, and compare them on held-out items."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from eval.execution.run import Out
from eval.report import Report
from eval.search.plain_text import passages
from eval.search.scorer import opened
from eval.search.sides import CONTROL, CONTROLS, FLOPS, LOOP, Hold, Sides
from eval.search.trial import Trial, require_no_contrast
from eval.search.tune_report import Learned
from jaxloop.devices import hosts
from jaxloop.errors import InputError, quote, require_integer
from jaxloop.schedule import SCALES, FittedOn, Schedule, at_passes, distinct_schedules
from jaxloop.training.recipe import Learning, Recipe
from jaxloop.training.starting_weights import layers_by_kind
from jaxloop.utils.options import require_choice

_PASSES_BEYOND = 2  # how far the held-out curve goes beyond the most passes that were trained


def tune(
    trial: Trial,
    loop: str | Schedule | None = None,
    recipe: Recipe = Recipe(),  # noqa: B008 (a tuple)
    out: Out = None,
    *,
    learn: str = SCALES,
    rank: int | None = None,
    train_layers: str | range | None = None,
    passes: str | Sequence[int] | None = None,
    backprop_passes: int | None = None,
    seeds: int = 1,
    control: str = FLOPS,
    validate_every: int | None = None,
    hold_on: str | os.PathLike[str] | None = None,
    hold_weight: float = 1.0,
    batch_size: int | None = None,
    **placing: Any,
) -> Report:
    """Train a loop and a control with no repeats, and compare them on held-out items.

    Args:
        trial: From `Trial.prepare`, `plain_text.text_trial` or `dialogues.dialogue_trial`.
        loop: The schedule, whose own scales are where the learning starts. By default
            `layer:25%:50%x2` or, for a model that loops by design, twice its passes.
        recipe: The loop's updates, and the optimiser of both sides.
        out: This, `batch_size` and `placing` are as in `eval.runner.run`.
        learn: This, `rank`, `train_layers`, `passes` and `backprop_passes` are as in
            `jaxloop.train`. The test is at the most passes.
        seeds: How many times each side is trained. The files are those of the first training.
            Learned weights need two or more to be confirmed.
        control: Whether the control of learned weights gets the loop's `flops` or its `updates`.
        validate_every: The updates between two validations; by default a tenth of them.
        hold_on: A file of ordinary text, on which both sides are held near the plain model.
        hold_weight: What multiplies a token's KL divergence there, beside an item's loss.

    Returns:
        The report. Beside its page are tune.json, schedule.json, control.json and any weights.
    """
    learning = Learning.of(learn, rank, train_layers, passes, backprop_passes)
    seeds = require_integer("seeds", seeds, most=100)
    control = require_choice("control", control, CONTROLS)
    if validate_every is not None:
        validate_every = require_integer("validate_every", validate_every)
    if not 0 < hold_weight < math.inf:
        raise InputError(f"The weight of the hold must be above 0, not {quote(hold_weight)}.")
    stack = trial.plain.stack
    recipe = recipe.checked(learning.kinds)
    loops = at_passes([] if loop is None else [loop], learning.passes, stack)
    loops = distinct_schedules(loops, stack)
    looped = _checked(loops[-1], learning)
    is_graded = bool(trial.experiment.cells)
    if is_graded:
        trial = trial.testing(looped)

    settings = _settings(trial, looped, learning, recipe, seeds, control, validate_every)
    hold = None
    if hold_on is not None:
        with hosts.together():
            held = passages(hold_on, trial.experiment.source)
        hold, settings["hold"] = Hold(held, hold_weight), [held.digest, hold_weight]
    with opened(trial, "tune", out, batch_size, trial.for_gradients(placing), **settings) as scorer:
        sides = Sides(scorer, loops, learning, recipe, control, validate_every, hold)
        sides.show_first_example()
        tuned, unlooped = sides.result(LOOP, 0), sides.result(CONTROL, 0)
        # Later trainings get no files, so once they are tested their weights are not needed.
        later = {
            str(sides.entry(side, seed).result): (side, seed)
            for seed in range(1, seeds)
            for side in (LOOP, CONTROL)
        }
        untested = [sides.result(*later[name]) for name in later if not scorer.has_tested(name)]
        curve = _curve(tuned, learning)
        labels = {name: f"{side}, training {seed + 1}" for name, (side, seed) in later.items()}
        scorer.label([tuned, unlooped], curve, labels)
        scorer.confirm([unlooped, tuned, *untested, *([] if is_graded else [looped])], curve)
        seen = trial.experiment.task.identities(item for items in sides.fresh for item in items)
        fitted_on = FittedOn(scorer.run.settings["model"], seen)
        tuned = replace(tuned, fitted_on=fitted_on.joined(looped.fitted_on))
        unlooped = replace(unlooped, fitted_on=fitted_on)
        return scorer.finish([tuned, unlooped])


def _settings(
    trial: Trial,
    looped: Schedule,
    learning: Learning,
    recipe: Recipe,
    seeds: int,
    control: str,
    validate_every: int | None,
) -> dict[str, Any]:
    """What a run stores of a tuning. An option that is as usual is left out."""
    basics = {name: getattr(recipe, name) for name in ("updates", "items", "learning_rate")}
    settings: dict[str, Any] = {"loop": str(looped), "recipe": basics}
    passes = list(learning.passes) if learning.passes else None
    learned = Learned(",".join(learning.kinds), learning.rank, passes, seeds)
    if learned != Learned():
        settings["learning"] = learned._asdict()
    options = {
        "optimizer": recipe.optimizer != Recipe().optimizer and recipe.optimizer,
        "warmup": recipe.warmup,
        "train_layers": learning.layers,
        "draws_passes": learning.draws_passes,
        "backprop_passes": learning.backprop_passes,
        "control": control != FLOPS and control,
        "validate_every": validate_every,
    }
    if given := {name: value for name, value in options.items() if value}:
        settings["training"] = given
    if learning.has_weights and (ends := trial.digest_of_ends()):
        settings["trained_reply_ends"] = ends
    if not trial.experiment.cells:
        tokens = fmean(sum(len(trial.texts[id][1]) for id in ids) for ids in trial.heldout)
        settings["passage_tokens"] = int(tokens) if tokens.is_integer() else tokens
    return settings


def _checked(looped: Schedule, learning: Learning) -> Schedule:
    """The loop, unless it cannot be trained in this way."""
    is_plain = looped.path == Schedule.parse(None, looped).path
    lacks_repeats = learning.has_weights and not looped.repeated_layers
    if is_plain or lacks_repeats:
        if looped.stack.own_loop and looped.repeated_layers:
            cause = "runs it as published"
        else:
            cause = "repeats no layer"
        raise InputError(f"{quote(str(looped))} {cause}. That is the control, which always runs.")
    require_no_contrast(looped)
    if looped.learned or looped.weights:
        raise InputError("That schedule's scales are already learned, perhaps on held-out items.")
    layers_by_kind(learning, looped)  # which refuses what it cannot learn
    return looped


def _curve(tuned: Schedule, learning: Learning) -> list[Schedule]:
    if learning.passes is None:
        return []
    most = max(learning.passes)
    return [tuned.with_passes(count) for count in range(1, most + _PASSES_BEYOND + 1)]

"""The loop of a training: updates, validation, reports and checkpoints."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from statistics import fmean
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
import optax

from jaxloop.devices.hosts import to_host
from jaxloop.devices.sharding import on_mesh
from jaxloop.engine.footprint import Footprint
from jaxloop.errors import InputError
from jaxloop.model.cost import Cost
from jaxloop.model.decoder import Model
from jaxloop.model.step_table import StepTable
from jaxloop.placement import Placement
from jaxloop.schedule import SCALES, Schedule
from jaxloop.training.batches import Choices, TrainingBatch, training_batches
from jaxloop.training.curriculum import Update, trained_tokens
from jaxloop.training.folder import Events, Metrics, Progress, read_checkpoint, write_checkpoint
from jaxloop.training.gradients import Backprop, Learned, learned_of
from jaxloop.training.memory import can_keep_products, training_tokens
from jaxloop.training.recipe import Learning
from jaxloop.training.starting_weights import with_learned
from jaxloop.training.step import Term, TrainState, TrainStep
from jaxloop.utils.sizes import in_slices
from jaxloop.utils.terminal import status_bar
from jaxloop.utils.units import duration

logger = logging.getLogger(__name__)

VALIDATION_LOSS = "validation_loss"
_PACKED_UPDATES = 256  # whose batches are made together, and so share their shapes
_CHECKPOINTS = 10  # in a training, unless they would be further apart than the next
_CHECKPOINT_UPDATES = 100
_SECONDS_A_LINE = 15
_RECENT = 10  # the updates whose mean is reported


class TrainingOverflow(InputError):
    """The loss or its gradient was not finite."""


class Trained(NamedTuple):
    schedule: Schedule
    progress: Progress


@dataclass(frozen=True)
class Trainer:
    """Trains one set of scales or weights.

    Attributes:
        schedules: Those that the updates index, all with the same starting weights. The last is
            the deepest, and the one that is validated and returned.
        per_item: Whether the gradient is of the mean loss of an item, and not of a token.
        hold_weight: What multiplies the mean divergence on an update's `held` text, for each item.
        validation: Items whose loss is taken every `validate_every` updates, and after the last.
            The training then returns the weights with the lowest.
        checkpoints: A folder in which it keeps its state, and resumes from that.
        events: A folder for TensorBoard.
    """

    model: Model
    schedules: Sequence[Schedule]
    learning: Learning
    name: str = "Training"
    batch_size: int | None = None
    per_item: bool = False
    hold_weight: float = 0
    validation: Sequence[Choices] = ()
    validate_every: int = 1
    checkpoints: Path | None = None
    events: Path | None = None
    on_update: Callable[[int, Metrics], object] | None = None

    @property
    def start(self) -> Learned:
        return learned_of(self.schedules[-1], of_scales=SCALES in self.learning.kinds)

    def flops(self, update: Update) -> int:
        index = update.schedule
        return update.flops(self._cost, self.schedules[index], self._backprops[index])

    def run(
        self,
        optimizer: optax.GradientTransformation,
        updates: Iterable[Update],
        count: int,
        resumed: tuple[Progress, TrainState] | None = None,
    ) -> Trained:
        """Make the first `count` of these updates, apart from those that a checkpoint covers."""
        step = TrainStep(self.model, optimizer)
        progress, state, best = self._resumed(step, resumed)
        history = progress.history
        if 0 < len(history) < count:
            logger.info("%s carries on after update %d", self.name, len(history))
        interval = min(-(-count // _CHECKPOINTS), _CHECKPOINT_UPDATES)
        planned = self._planned(islice(updates, count), len(history), progress.free_bytes)
        validation: list[TrainingBatch] = []
        with ExitStack() as stack:
            report = _reporter(self.name, count, stack.enter_context(status_bar()))
            events = self.events and stack.enter_context(closing(Events(self.events, history)))
            for number, (update, backprop, terms) in enumerate(planned, len(history) + 1):
                started = monotonic()
                state, metrics = step.update(state, backprop, terms)
                if not all(map(math.isfinite, metrics.values())):
                    raise TrainingOverflow(
                        f"{self.name}: the loss overflowed at update {number}. Start it nearer the "
                        "plain model with @scale=0, or lower the learning rate."
                    )
                metrics["loss"] /= trained_tokens(update.items)
                metrics |= {"tokens": update.tokens, "flops": self.flops(update)}
                metrics["tokens_a_second"] = metrics["tokens"] / (monotonic() - started)
                if self.learning.passes:
                    metrics["passes"] = self.learning.passes[update.schedule]
                history.append(metrics)
                if self.validation and (number % self.validate_every == 0 or number == count):
                    validation = validation or self._validation_batches(progress.free_bytes)
                    loss = step.loss(state.learned, self._backprops[-1], validation)
                    metrics[VALIDATION_LOSS] = loss / trained_tokens(self.validation)
                    if _is_best(progress):
                        progress.best_update, best = number, self._placed(step, state.learned)
                if self.checkpoints and (number % interval == 0 or number == count):
                    write_checkpoint(self.checkpoints, progress, (state, best))
                if events:
                    events.add(metrics)
                report(history)
                if self.on_update:
                    self.on_update(number, dict(metrics))
        learned = to_host(best if progress.best_update else state.learned)
        return Trained(with_learned(self.schedules[-1], learned), progress)

    @cached_property
    def _cost(self) -> Cost:
        return Cost(self.model)

    @cached_property
    def _placement(self) -> Placement:
        return Placement.of(self.model)

    @cached_property
    def _backprops(self) -> list[Backprop]:
        of_scales, passes = SCALES in self.learning.kinds, self.learning.backprop_passes
        return [Backprop.of(loop, of_scales=of_scales, passes=passes) for loop in self.schedules]

    def _placed(self, step: TrainStep, arrays: Any) -> Any:
        with on_mesh(self.model.mesh):
            return step.place(arrays)

    def _resumed(
        self, step: TrainStep, given: tuple[Progress, TrainState] | None
    ) -> tuple[Progress, TrainState, Learned | None]:
        """The progress, the state and the best weights: of a checkpoint, as given, or at first."""
        free = Footprint(self._placement).free_bytes()
        training_tokens(self._placement, self.schedules[-1], 1, free)  # before they are allocated
        best = self.start if self.validation else None
        with on_mesh(self.model.mesh):
            like = step.start.eval_shape(self.start), best
            if stored := self.checkpoints and read_checkpoint(self.checkpoints, like):
                progress, arrays = stored
            elif given:
                progress, arrays = given[0], (given[1], best)
            else:
                progress, arrays = Progress(free), (step.start(self.start), best)
        if not 0 < 0.9 * progress.free_bytes <= free:  # otherwise the batches stay as they were
            progress.free_bytes = free
        state, best = self._placed(step, arrays)
        return progress, state, best

    def _planned(
        self, updates: Iterator[Update], done: int, free: int
    ) -> Iterator[tuple[Update, Backprop, list[Term]]]:
        """Each update after the first `done`. Its batches do not depend on where a run resumed."""
        deepest = self.schedules[-1]
        plain = StepTable.of(Schedule.parse(None, deepest))
        for index, window in enumerate(in_slices(updates, _PACKED_UPDATES)):
            skipped = max(0, done - index * _PACKED_UPDATES)
            if skipped >= len(window):
                continue
            by_update = self._batches([update.items for update in window], free)
            held = [[[update.held]] for update in window if update.held is not None]
            held_batches = self._batches(held, free) if held else [[]] * len(window)
            largest = max(batch.chunk.ids.shape[1] for of_one in by_update for batch in of_one)
            keeps = can_keep_products(self._placement, deepest, largest, free)
            in_window = zip(window, by_update, held_batches, strict=True)
            for update, batches, holding in islice(in_window, skipped, None):
                share = 1 / (len(update.items) if self.per_item else trained_tokens(update.items))
                terms = [Term(batch, share) for batch in batches]
                if update.held is not None:
                    pull = share * len(update.items) * self.hold_weight / len(update.held.targets)
                    terms += [Term(batch, pull, plain) for batch in holding]
                yield update, replace(self._backprops[update.schedule], keeps_products=keeps), terms

    def _batches(self, groups: Sequence[Sequence[Choices]], free: int) -> list[list[TrainingBatch]]:
        return training_batches(
            self.model,
            self.schedules[-1],
            groups,
            self.batch_size,
            free=free,
            programs=len(self.schedules),
        )

    def _validation_batches(self, free: int) -> list[TrainingBatch]:
        (batches,) = self._batches([self.validation], free)
        return batches


def _is_best(progress: Progress) -> bool:
    """Whether the latest update's validation loss is the lowest so far."""
    history = progress.history
    lowest = (
        history[progress.best_update - 1][VALIDATION_LOSS] if progress.best_update else math.inf
    )
    return history[-1][VALIDATION_LOSS] < lowest


def _reporter(
    name: str, count: int, show: Callable[[float, str], None] | None
) -> Callable[[list[Metrics]], None]:
    """A function that reports the latest update: on a terminal's bar, and now and then in a log."""
    logged = monotonic()

    def report(history: list[Metrics]) -> None:
        nonlocal logged
        recent = [metrics for metrics in history[-_RECENT:] if "tokens" in metrics]
        speed = float(np.median([metrics["tokens_a_second"] for metrics in recent]))
        left = (count - len(history)) * fmean(metrics["tokens"] for metrics in recent) / speed
        text = f"{name}, update {len(history)} of {count}: loss "
        text += f"{fmean(metrics['loss'] for metrics in recent):.3f} a token"
        if is_validated := VALIDATION_LOSS in history[-1]:
            text += f", validation {history[-1][VALIDATION_LOSS]:.3f}"
        text += f"; {speed:,.0f} tokens a second, {duration(left)} left"
        if show:
            show(len(history) / count, text)
        is_due = not show and monotonic() > logged + _SECONDS_A_LINE
        if is_validated or is_due or len(history) == count:
            logger.info("%s", text)
            logged = monotonic()

    return report

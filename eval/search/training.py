"""Runs the trainings of a search or a tuning, and keeps them in its run folder."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import jax
import numpy as np
import optax
from numpy.typing import ArrayLike

from eval.search.scorer import Scorer
from eval.search.scores import Id
from eval.store.entries import Checkpoint, Training
from eval.tasks.generated import Dice
from jaxloop.checkpoint.manifest import WEIGHTS
from jaxloop.devices import hosts
from jaxloop.errors import InputError
from jaxloop.schedule import SCALES, LearnedWeights, Schedule
from jaxloop.schedule.file import ScheduleFile
from jaxloop.schedule.learned import TrainedOn
from jaxloop.training.curriculum import Update, updates_of
from jaxloop.training.folder import CHECKPOINT, Progress
from jaxloop.training.optimizers import optimizer_of
from jaxloop.training.recipe import Learning, Recipe, usual_rate
from jaxloop.training.step import TrainState
from jaxloop.training.trainer import VALIDATION_LOSS, Trainer, TrainingOverflow

_RESULT = "schedule.json"


def in_order(count: int, seed: int, turn: int) -> Iterator[int]:
    """Indices without end, in a new order for each epoch and each `turn` of a side's trainings."""
    key = f"epoch/{seed}/training {turn}" if turn else f"epoch/{seed}"
    for epoch in itertools.count():
        yield from Dice(f"{key}/{epoch}").shuffled(range(count))


def trained_scales(
    scorer: Scorer, schedule: Schedule, ids: Sequence[Id], recipe: Recipe, rates: ArrayLike = 1
) -> Schedule:
    """The schedule with scales learned on these items, starting from its own.

    `rates` [steps, 1] multiplies each step's learning rate. A step with 0 keeps its scales.
    """
    name, recipe, rates = str(schedule), recipe.checked(), np.asarray(rates, np.float32)
    stored = Stored(scorer, name, 0, hashlib.sha256(name.encode()).hexdigest()[:16])

    def train() -> Training:
        runner, items = scorer.run.runner, scorer.choices(ids)
        trainer = Trainer(runner.model, [schedule], Learning((SCALES,)), "Learning the scales")
        trainer = replace(trainer, batch_size=runner.batch_size, per_item=True)
        optimizer = optax.chain(
            optax.stateless(lambda gradient, _: {SCALES: gradient[SCALES] * (rates != 0)}),
            optimizer_of(recipe, (recipe.learning_rate or 0) / usual_rate([SCALES])),
            optax.stateless(lambda change, _: {SCALES: change[SCALES] * rates}),
        )
        order, size = in_order(len(ids), scorer.trial.seed, 0), min(recipe.items, len(ids))
        updates = updates_of(lambda index: [items[index]], order, size, itertools.repeat(0))
        return stored.train(trainer, optimizer, updates, recipe.updates)

    return schedule.with_scales(stored.entry(train).scales)


@dataclass(frozen=True)
class Stored:
    """One training in a run folder. Process 0 alone touches its files."""

    scorer: Scorer
    name: str  # of its schedule, before anything is learned
    seed: int
    label: str  # of its own folder

    @property
    def folder(self) -> Path:
        return self.scorer.run.folder.checkpoints / self.label

    def entry(self, train: Callable[[], Training]) -> Training:
        """The folder's entry for this training, which is run first if need be."""
        key = Training(self.name, [], [], self.seed).keys[0]
        entry = self.scorer.run.entry(Training, key, lambda: [train()])
        hosts.from_first(self._remove_checkpoint)
        return entry

    def train(
        self,
        trainer: Trainer,
        optimizer: optax.GradientTransformation,
        updates: Iterable[Update],
        count: int,
    ) -> Training:
        trainer = replace(trainer, checkpoints=self.folder)
        try:
            resumed = self._released_state(trainer, optimizer)
            schedule, progress = trainer.run(optimizer, updates, count, resumed)
        except TrainingOverflow:
            # If even the plain model overflows, scoring it raises an error that says so.
            trial = self.scorer.trial
            self.scorer.fill([trial.plain], trial.search[: Recipe().items])
            raise
        if schedule.weights:
            hosts.from_first(lambda: self._save(schedule))
        history = progress.history
        measured = [metrics for metrics in history if "flops" in metrics]
        by_update = enumerate((metrics.get(VALIDATION_LOSS) for metrics in history), 1)
        return Training(
            self.name,
            list(map(list, schedule.learned)),
            [metrics["loss"] for metrics in history],
            self.seed,
            str(schedule),
            int(sum(row["flops"] for row in measured)) if measured == history else None,
            "token" if measured else "item",
            [(update, loss) for update, loss in by_update if loss is not None] or None,
            progress.best_update or None,
            median(row["tokens_a_second"] for row in measured) if measured else None,
        )

    def with_weights(self, schedule: Schedule, entry: Training, file: Path) -> Schedule | None:
        """The schedule with the weights that `entry` names: from its own folder, or else `file`."""
        found: tuple[LearnedWeights, ...] = ()

        def find() -> list[tuple[str, tuple[int, ...], TrainedOn | None]]:
            nonlocal found
            for path in (self.folder / _RESULT, file):
                with suppress(InputError):
                    found = ScheduleFile.read(path).weights
                    if str(schedule.with_weights(*found)) == entry.result:
                        return [(own.kind, own.layers, own.trained_on) for own in found]
            return []

        weights = []
        for index, (kind, layers, origin) in enumerate(hosts.from_first(find)):
            arrays = hosts.arrays_from_first(found[index].arrays if found else {})
            weights.append(
                LearnedWeights(kind, tuple(layers), arrays, origin and TrainedOn(*origin))
            )
        return schedule.with_weights(*weights) if weights else None

    def _save(self, schedule: Schedule) -> None:
        """Keep the weights alone, since a file cannot hold a schedule's update rule."""
        self.folder.mkdir(parents=True, exist_ok=True)
        replace(schedule, rule=None, hook=None).save(self.folder / _RESULT)

    def _remove_checkpoint(self) -> None:
        (self.folder / CHECKPOINT).unlink(missing_ok=True)
        with suppress(OSError):  # unless they hold more
            self.folder.rmdir()
            self.folder.parent.rmdir()

    def released_entries(self) -> list[Checkpoint]:
        entries = self.scorer.run.read(Checkpoint)
        return [
            entry for entry in entries if (entry.schedule, entry.seed) == (self.name, self.seed)
        ]

    def _released_state(
        self, trainer: Trainer, optimizer: optax.GradientTransformation
    ) -> tuple[Progress, TrainState] | None:
        """Any checkpoint of the first releases: scales in its entry, and weights with Orbax."""
        if not (entries := self.released_entries()):
            return None
        history = [{"loss": loss} for entry in entries for loss in entry.losses]
        wanted, structure = jax.tree.flatten(
            TrainState(trainer.start, optimizer.init(trainer.start))
        )
        stored = entries[-1].state
        if not stored:
            from jaxloop.checkpoint.orbax_store import OrbaxStore  # which is slow to import

            names, arrays = [f"array{index}" for index in range(len(wanted))], {}
            with hosts.together():
                if hosts.is_first():
                    if not (self.folder / WEIGHTS / str(len(history))).exists():
                        raise lost_weights(self.scorer.run.folder.path)
                    store = OrbaxStore(self.folder, dict.fromkeys(names, str(len(history))))
                    arrays = {name: store.read_whole(name) for name in names}
            stored = list(map(hosts.arrays_from_first(arrays).get, names))
        pairs = zip(stored, wanted, strict=True)
        leaves = [np.array(values, like.dtype).reshape(like.shape) for values, like in pairs]
        return Progress(0, history), jax.tree.unflatten(structure, leaves)


def lost_weights(folder: Path) -> InputError:
    return InputError(
        f"{folder} no longer holds all the weights that were trained there: checkpoints/ was "
        "removed or changed. It is left as it is. Restore that, or train in another folder."
    )

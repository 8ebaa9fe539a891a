"""The two sides of a tuning, the loop and its control, and what each is trained on."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, count
from typing import NamedTuple

from eval.search.fresh_items import fresh_items
from eval.search.scorer import Scorer
from eval.search.scores import PLAIN, Id
from eval.search.training import Stored, in_order, lost_weights
from eval.store.entries import Checkpoint, Training
from eval.store.folder import SCHEDULE_FILES
from eval.tasks import Item
from eval.tasks.generated import Dice, Generated
from eval.tasks.prompter import Pair
from jaxloop.schedule import LORA, MAP, RANK, SCALES, Schedule
from jaxloop.schedule.learned import LAYERS
from jaxloop.training.curriculum import ItemGroup, Update, as_text, turns_of, updates_of
from jaxloop.training.examples import cut_to
from jaxloop.training.optimizers import optimizer_of
from jaxloop.training.recipe import Learning, Recipe, usual_rate
from jaxloop.training.starting_weights import layers_by_kind, starting_weights
from jaxloop.training.trainer import Trainer
from jaxloop.utils.terminal import printable

logger = logging.getLogger(__name__)

LOOP, CONTROL = "loop", "control"
FLOPS, UPDATES = CONTROLS = "flops", "updates"  # what a control gets as much of as its loop
_VALIDATIONS = 10  # in a training, by default
_VALIDATION_ITEMS = range(16, 257)  # within that, a twentieth of those that are trained on
_SHOWN_TOKENS = 200  # of each end of the first example


class Hold(NamedTuple):
    """Ordinary text, on which a training is held near the plain model."""

    passages: Sequence[Pair]
    weight: float


def control_layers(loop: Schedule, layers: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    """The loop's trained layers, and then those after and before them.

    There are as many as the loop has repeated or trained steps. `layers` is its `layers_by_kind`.
    """
    trained: set[int] = set()
    for kind, its_layers in layers.items():
        trained.update(its_layers if kind in (LORA, LAYERS) else loop.repeated_layers)
    steps = sum(layer in trained or layer in loop.repeated_layers for layer in loop.path)
    first = min(trained)
    nearest = [*sorted(trained), *range(first, loop.num_layers), *reversed(range(first))]
    return tuple(sorted(list(dict.fromkeys(nearest))[:steps]))


@dataclass(frozen=True)
class Sides:
    """Trains each side on the same items, in the same order. `loops` are as in `Trainer`."""

    scorer: Scorer
    loops: Sequence[Schedule]
    learning: Learning
    recipe: Recipe
    control: str
    validate_every: int | None
    hold: Hold | None

    def entry(self, side: str, seed: int) -> Training:
        return self._stored(side, seed).entry(lambda: self._train(side, seed))

    def result(self, side: str, seed: int) -> Schedule:
        entry, stored = self.entry(side, seed), self._stored(side, seed)
        schedule = self._schedules(side)[-1]
        schedule = schedule.with_scales(entry.scales) if entry.scales else schedule
        if not self.learning.has_weights:
            return schedule
        folder = self.scorer.run.folder.path
        file = folder / [*SCHEDULE_FILES][side == CONTROL]
        found = stored.with_weights(schedule, entry, file)
        if found is None and stored.released_entries():  # its last checkpoint has them
            self._train(side, seed)
            found = stored.with_weights(schedule, entry, file)
        if found is None:
            raise lost_weights(folder)
        return found

    @cached_property
    def fresh(self) -> list[list[Item]]:
        """New items to train weights on if the task is a built-in one, and otherwise none."""
        trial, loop = self.scorer.trial, self.loops[-1]
        task = trial.experiment.task
        if not (isinstance(task, Generated) and self.learning.has_weights):
            return []
        unseen = trial.items([*self._validation_ids, *(id for ids in trial.heldout for id in ids)])
        for_control = 1 if self._is_released else -(-len(loop.steps) // loop.num_layers)
        return fresh_items(task, unseen, self.recipe.updates * self.recipe.items * for_control)

    def show_first_example(self) -> None:
        trial, chat = self.scorer.trial, self.scorer.trial.experiment.chat
        (prompt, trained), *_ = self._items_of(0)[-1]

        def shown(ids: list[int]) -> str:
            if len(ids) > 2 * _SHOWN_TOKENS:
                return f"{shown(ids[:_SHOWN_TOKENS])} ... {shown(ids[-_SHOWN_TOKENS:])}"
            return printable(chat.spelled(ids))

        lines = f"{shown(prompt)}[[{shown(trained)}]]".split("\n")
        quoted = "\n".join(f"  | {line}" for line in lines)
        logger.warning("The first example, with its trained tokens in [[ ]]:\n%s", quoted)
        task = trial.experiment.task
        if "train_on" not in trial.options and any(
            map(task.solution_of, trial.items(trial.search))
        ):
            logger.warning(
                "The worked solutions are left out, and only the answers are trained on. "
                "--train-on solution trains on them."
            )

    def _stored(self, side: str, seed: int) -> Stored:
        name = PLAIN if side == CONTROL else str(self.loops[-1])
        return Stored(self.scorer, name, seed, f"{side}-{seed}")

    def _schedules(self, side: str) -> Sequence[Schedule]:
        return [self.scorer.trial.plain] if side == CONTROL else self.loops

    @cached_property
    def _is_released(self) -> bool:
        """Whether the first releases began this folder, which then keeps their control."""
        run = self.scorer.run
        return bool(run.read(Checkpoint)) or any(
            entry.loss_unit == "item" for entry in run.read(Training)
        )

    def _train(self, side: str, seed: int) -> Training:
        trainer, layers = self._trainer(side, seed)
        recipe = self.recipe
        if side == CONTROL and self.control == FLOPS and layers:
            wanted = self.entry(LOOP, seed).flops or 0
            spent = accumulate(map(trainer.flops, self._updates(side, seed)))
            enough = next(number for number, flops in enumerate(spent, 1) if flops >= wanted)
            recipe = recipe._replace(updates=max(recipe.updates, enough))
        every = self.validate_every or -(-recipe.updates // _VALIDATIONS)
        trainer = replace(trainer, validate_every=every)
        factor = (recipe.learning_rate or 0) / usual_rate(self.learning.kinds)
        entry = self._stored(side, seed).train(
            trainer, optimizer_of(recipe, factor), self._updates(side, seed), recipe.updates
        )
        return replace(entry, layers=list(layers) or None)

    def _trainer(self, side: str, seed: int) -> tuple[Trainer, tuple[int, ...]]:
        """The side's trainer and, for the control of learned weights, the layers that it trains."""
        trial, run, loop = self.scorer.trial, self.scorer.run, self.loops[-1]
        learning, layers = self.learning, layers_by_kind(self.learning, loop)
        widened: tuple[int, ...] = ()
        if side == CONTROL:
            if MAP in layers and self._is_released:
                repeated = loop.repeated_layers
                layers = {MAP: (repeated[0], max(repeated[len(repeated) // 2], repeated[0] + 1))}
            elif layers and not self._is_released:
                widened = control_layers(loop, layers)
                # Whole layers learn slowly, so alone they would be weak beside any low-rank kind.
                kinds = {kind if kind == LAYERS else LORA for kind in layers}
                layers = dict.fromkeys(sorted(kinds), widened)
            learning = Learning((*{SCALES}.intersection(learning.kinds), *layers))
        source, rank = trial.experiment.source, self.learning.rank or RANK
        starts = starting_weights(
            run.runner.model, layers, loop, rank, (trial.seed, seed), source.fused
        )
        starts = [replace(weights, trained_on=source.trained_on()) for weights in starts]
        trainer = Trainer(
            run.runner.model,
            [schedule.with_weights(*starts) for schedule in self._schedules(side)],
            learning,
            name=f"The {side}" + (f", training {seed + 1}" if seed else ""),
            batch_size=run.runner.batch_size,
            per_item=self._is_released or not self.learning.has_weights,
            hold_weight=self.hold.weight if self.hold else 0,
            validation=[
                item for id in self._validation_ids for item in self._lesson(self._of_id(id))
            ],
            events=run.folder.events / f"{side}-{seed}",
        )
        return trainer, widened

    def _updates(self, side: str, seed: int) -> Iterator[Update]:
        trial, model = self.scorer.trial, self.scorer.run.runner.model
        training_items = len(self.fresh or self._training_ids)
        drawn = self.learning.draws_passes
        updates = updates_of(
            lambda index: self._lesson(self._items_of(index)),
            in_order(training_items, trial.seed, seed),
            min(self.recipe.items, training_items),
            turns_of(len(self._schedules(side)), [trial.seed, seed], drawn=drawn),
        )
        for number, update in zip(count(1), updates):
            if self.hold is not None:
                passages = self.hold.passages
                passage = passages[Dice(f"hold/{seed}/{number}").below(len(passages))]
                update = update._replace(held=as_text(model, trial.plain, *passage))
            yield update

    @cached_property
    def _validation_ids(self) -> list[Id]:
        """The last of the search items, of which a file keeps at least nine in ten to train on."""
        trial = self.scorer.trial
        if self._is_released or not (self.learning.has_weights or self.validate_every):
            return []
        wanted = self.recipe.updates * self.recipe.items // 20
        wanted = min(max(wanted, _VALIDATION_ITEMS[0]), _VALIDATION_ITEMS[-1])
        if isinstance(trial.experiment.task, Generated) and self.learning.has_weights:
            return trial.search[-wanted:]
        by_prompt: defaultdict[int, list[Id]] = defaultdict(list)  # so that no copy is trained on
        for id in reversed(trial.search):
            prompt, end = trial.texts[id]
            by_prompt[hash((*prompt, *(end if len(prompt) == 1 else ())))].append(id)
        chosen: list[Id] = []
        for copies in by_prompt.values():
            if len(chosen) + len(copies) <= min(wanted, len(trial.search) // 10):
                chosen += copies
        return chosen

    @cached_property
    def _training_ids(self) -> list[Id]:
        validated = set(self._validation_ids)
        return [id for id in self.scorer.trial.search if id not in validated]

    @cached_property
    def _ended(self) -> dict[Id, Pair]:
        return self.scorer.trial.ended() if self.learning.has_weights else {}

    def _items_of(self, lesson: int) -> list[list[Pair]]:
        """The items of the lesson with this index, each as the pairs of its choices."""
        if not self.fresh:
            return self._of_id(self._training_ids[lesson])
        if lesson not in self._fresh_pairs:
            prompter, pairs = self.scorer.trial.experiment.prompter, []
            for item in self.fresh[lesson]:
                with_space = prompter.spaced_pair(item) if self.scorer.adds_spaces else None
                pairs.append(
                    [prompter.ended(item, with_space or prompter.search_pairs(item, 0)[0])]
                )
            self._fresh_pairs[lesson] = pairs
        return self._fresh_pairs[lesson]

    @cached_property
    def _fresh_pairs(self) -> dict[int, list[list[Pair]]]:
        return {}

    def _of_id(self, id: Id) -> list[list[Pair]]:
        trial = self.scorer.trial
        choices = [self._ended.get(id) or trial.texts[id], *trial.wrong.get(id, ())]
        return [*([pair] for pair in trial.earlier.get(id, ())), choices]

    def _lesson(self, items: list[list[Pair]]) -> ItemGroup:
        trial, model = self.scorer.trial, self.scorer.run.runner.model
        context = trial.options.get("context") or model.config.context_length
        return [
            [as_text(model, self.loops[-1], *cut_to(pair, context)) for pair in pairs]
            for pairs in items
            if all(len(prompt) <= context for prompt, _ in pairs)
        ]

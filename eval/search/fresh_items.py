"""New items of a built-in task to train on. Weights would learn a few search items by heart."""

from collections.abc import Sequence
from dataclasses import replace

from eval.tasks import Item
from eval.tasks.generated import MAX_SAMPLES, MAX_TOTAL_LENGTH, Dice, Generated


def fresh_items(task: Generated, held_out: Sequence[Item], count: int) -> list[list[Item]]:
    """About `count` new subjects of a built-in task, each with its questions. None is held out."""
    most = min(task.distinct(task.lengths[0]) - task.shots, MAX_SAMPLES)
    most = min(most, MAX_TOTAL_LENGTH // sum(task.lengths) - task.shots)
    samples = min(-(-count // len(task.lengths)), most)
    seed = 2**32 + Dice(f"training/{task.seed}").below(2**32)
    reseeded = replace(task, samples=samples, seed=seed)
    unseen = set(map(task.subject_of, held_out))
    drawn = (item for length in task.lengths for item in reseeded.items(length))
    return [
        list(task.questions_like(item._replace(id=f"training-{item.id}")))
        for item in drawn
        if task.subject_of(item) not in unseen
    ]

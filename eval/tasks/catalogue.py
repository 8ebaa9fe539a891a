"""The built-in tasks, by name."""

from collections.abc import Callable

from eval.tasks import Task
from eval.tasks.addition import Addition
from eval.tasks.counting import Counting
from eval.tasks.parity import Parity
from eval.tasks.pointers import Pointers
from eval.tasks.recall import Recall

TASKS: dict[str, Callable[..., Task]] = {
    task.__name__.lower(): task for task in (Counting, Parity, Addition, Pointers, Recall)
}

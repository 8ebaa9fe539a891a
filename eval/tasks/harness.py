"""A task or group of lm-evaluation-harness, with its own prompts, first filter and first metric."""

import hashlib
import json
import os
import random
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from importlib.util import find_spec
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from eval.grading import BY_HARNESS
from eval.methods import Method
from eval.tasks import MAX_SHOTS, Item, Task
from eval.tasks.documents import Document, documents_of, wordings
from jaxloop.errors import InputError, quote, require_integer
from jaxloop.utils.files import local_path

PREFIX = "lm-eval:"

_SEED = 1234  # the harness's default, for NumPy and for the shots
_PROBED = 5  # how many documents of each task its metric is tried on, before anything runs


def require_harness() -> None:
    if find_spec("lm_eval") is None:
        raise InputError(
            'The harness is not installed. In the clone, run: pip install ".[lm-eval]"'
        )


class HarnessTask(Task):
    """A task or group of lm-evaluation-harness, with its own prompts, filter and metric.

    Args:
        name: Its name in the harness, without `lm-eval:`.
        include_path: A folder of your own tasks.
        shots: Its `num_fewshot`; by default the task's own.
        samples: Its `limit`.
        seed: 0 gives the shots that the harness draws by default.
        apply_chat_template: Without it, prompts are plain text.
        max_length: Cut prompts on the left to fit so many tokens. Without it, they must fit.

    Example:
        >>> _ = Path("sums.jsonl").write_text('{"q": "1 + 1 =", "a": "2"}')
        >>> _ = Path("sums.yaml").write_text(
        ...     "{task: sums, dataset_path: json, dataset_kwargs: {data_files: sums.jsonl},"
        ...     " test_split: train, doc_to_text: q, doc_to_target: a}"
        ... )
        >>> list(HarnessTask("sums", include_path=".").items(None))
        [Item(id=0, length=None, input='1 + 1 =', target='2')]
    """

    match = BY_HARNESS

    def __init__(
        self,
        name: str,
        *,
        include_path: str | os.PathLike[str] | None = None,
        shots: int | None = None,
        samples: int | None = None,
        seed: int = 0,
        apply_chat_template: bool = False,
        max_length: int | None = None,
    ) -> None:
        require_harness()
        self.max_length = max_length
        self._name = name
        self.apply_chat_template = apply_chat_template
        self._samples = None if samples is None else require_integer("samples", samples)
        self.seed = require_integer("seed", seed, least=0)
        shots = None if shots is None else require_integer("shots", shots, 0, MAX_SHOTS)
        with _seeded():
            self._tasks = _load(name, include_path)
        for task in self._tasks.values():
            _require_runnable(task)
            if shots and task.get_config("num_fewshot") == 0:
                raise InputError(
                    f"The task {task.config.task} sets its shots to 0, and takes none."
                )
            num_fewshot = (task.config.num_fewshot or 0) if shots is None else shots
            task.set_config("num_fewshot", num_fewshot)
        documents = self.documents()
        for _, subtask in groupby(documents.values(), lambda document: document.task.config.task):
            for document in islice(subtask, _PROBED):
                document.probe()
        self._items = [
            Item(id, None, document.question(), document.target)
            for id, document in documents.items()
        ]
        self._choices = {id: document.choices for id, document in documents.items()}
        self._wordings = wordings(documents)
        self.plain_documents = documents

    @property
    def name(self) -> str:
        return PREFIX + self._name

    @property
    def settings(self) -> dict[str, Any]:
        configs = {name: task.config for name, task in self._tasks.items()}
        rules = [
            (config.generation_kwargs, config.repeats, config.filter_list, config.metric_list)
            for config in configs.values()
        ]
        generation = [(config.generation_kwargs, config.repeats) for config in configs.values()]
        return {
            "samples": len(self._items),
            "seed": self.seed,
            "apply_chat_template": self.apply_chat_template,
            "num_fewshot": {name: config.num_fewshot for name, config in configs.items()},
            "metrics": {name: next(iter(task.aggregation())) for name, task in self._tasks.items()},
            "harness_digest": _digest(rules),
            "generation": _digest(generation),
        }

    def items(self, length: None) -> Iterator[Item]:
        return iter(self._items)

    def choices_of(self, item: Item) -> Sequence[str]:
        return self._choices[item.id]

    def wordings_of(self, item: Item) -> Sequence[str]:
        return self._wordings[item.id]

    def document(self, id: str | int) -> Document | None:
        """The document with this id, for grading.

        A run folder may hold more documents than this run asks for, so any of the task's is found.
        """
        return self.plain_documents.get(id) or self._all_documents.get(id)

    @cached_property
    def _all_documents(self) -> dict[str | int, Document]:
        return self.documents(whole=True)

    def documents(
        self,
        template: Callable[..., str] | None = None,
        system: str | None = None,
        whole: bool = False,
    ) -> dict[str | int, Document]:
        """The documents by id, with their prompts in plain text or in this chat template."""
        documents: dict[str | int, Document] = {}
        is_group = list(self._tasks) != [self._name]
        with _seeded():
            for name, task in self._tasks.items():
                task.set_fewshot_seed(_SEED + self.seed)
                with _refusals(name):
                    task.build_all_requests(
                        limit=None if whole else self._samples,
                        system_instruction=system,
                        apply_chat_template=template is not None,
                        fewshot_as_multiturn=template is not None,
                        chat_template=template,
                    )
                documents |= documents_of(task, name if is_group else None)
        return documents

    def refuse_other_prompts(
        self, methods: Sequence[Method], prompts: Sequence[str | None], raw: bool
    ) -> None:
        if any(prompts) or any(method.reasoning for method in methods):
            raise InputError(
                f"{self.name} has its own prompts, so it takes no other, no reply prefix and no "
                "cot method. For chain of thought, name a task of the harness that asks for it."
            )
        if raw and self.apply_chat_template:
            raise InputError("Give either --raw or --apply-chat-template.")


def _digest(value: object) -> str:
    text = json.dumps(value, default=lambda function: getattr(function, "__name__", ""))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _load(name: str, include_path: str | os.PathLike[str] | None) -> dict[str, Any]:
    folder = None if include_path is None else local_path(include_path)
    if folder is not None and not folder.is_dir():
        raise InputError(f"--include-path {folder} is not a folder.")
    with _refusals(name):
        manager = task_manager([name], None if folder is None else str(folder))
        if name not in manager.all_tasks:
            raise InputError(
                f"The harness has no task {quote(name)}. `lm-eval ls tasks` lists its own, and "
                "--include-path names a folder of yours."
            )
        return dict(manager.load([name])["tasks"])


def task_manager(names: Collection[str], include_path: str | None, **options: Any) -> Any:
    """A `TaskManager` that knows these names.

    The harness takes seconds to index all its tasks, which only a group, a tag or a pattern needs.
    """
    from lm_eval import tasks

    user_folders = [include_path] if include_path else []
    manager = tasks.TaskManager(include_path=user_folders, include_defaults=False, **options)
    if missing := set(names) - set(manager.all_subtasks):
        folders = [*_folders_with(missing, Path(tasks.__file__).parent), *user_folders]
        manager = tasks.TaskManager(include_path=folders, include_defaults=False, **options)
    if set(names) <= set(manager.all_subtasks):
        return manager
    return tasks.TaskManager(include_path=include_path, **options)


def _folders_with(names: Collection[str], root: Path) -> list[str]:
    """The folders whose YAML files define these tasks.

    The files are searched as text, which is far faster than parsing them.
    """
    spellings = "|".join(map(re.escape, names))
    defines = re.compile(rf"""^["']?task["']?: *["']?(?:{spellings})["']?\s*$""".encode(), re.M)
    paths = (path for path in root.rglob("*.yaml") if defines.search(path.read_bytes()))
    return sorted({str(path.parent) for path in paths})


def _require_runnable(task: Any) -> None:
    name = task.config.task
    if getattr(task, "UNSAFE_CODE", False):
        raise InputError(f"The task {name} runs the model's code. Use `jaxloop lm-eval` for it.")
    if getattr(task, "MULTIMODAL", False):
        raise InputError(f"The task {name} needs images or sound, and jaxloop reads only text.")


@contextmanager
def _refusals(name: str) -> Iterator[None]:
    """Turn any failure of a task's own file, code or data set into an error that names it."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"The harness cannot load {name}: {quote(error, 400)}.") from error


@contextmanager
def _seeded() -> Iterator[None]:
    """Seed the global generators as the harness does, since some tasks shuffle with them."""
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(_SEED)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)

"""An item's replies -> its prediction: as they are generated, or again from a run folder."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

from eval.methods import VOTE, is_reasoning
from eval.runs.folder import RunFolder
from eval.runs.rows import Reading, Record
from eval.runs.settings import Settings
from eval.tasks import Item, Task, by_letter, replies
from eval.tasks.catalogue import TASKS
from eval.tasks.choice import Choice
from eval.tasks.data import ReadAsFile
from eval.tasks.matchers import Answer
from eval.tasks.matching import READER, matcher
from jaxloop.errors import InputError, quote

logger = logging.getLogger(__name__)

Chain = dict[str, Any]  # its `reply` and `finish`, and once it is read its `prediction`


def grade(
    task: Task,
    method: str,
    item: Item,
    choices: Sequence[str] | None,
    prompt: str,
    chains: Sequence[Chain],
) -> dict[str, Any]:
    """The fields of a record that follow from reading its replies."""
    listed = by_letter(choices or ()) or task.choices_listed_in(item.input)
    read, key = Choice(listed).read if listed else task.read, matcher(task.match).key
    opened, reasoning = replies.opened_by(prompt), is_reasoning(method)

    def prediction(chain: Chain) -> Answer | None:
        cut_off = chain["finish"] == "length"
        return read(opened + chain["reply"], reasoning=reasoning, cut_off=cut_off)

    chains = [chain | {"prediction": prediction(chain)} for chain in chains]
    chosen = majority(chains, task.match)
    correct = chosen["prediction"] is not None and key(chosen["prediction"]) == key(item.target)
    return chosen | {"correct": correct, "chains": chains if method == VOTE else None}


def majority(chains: Sequence[Chain], match: str) -> Chain:
    """The first chain with the commonest valid answer, or the very first if none is valid."""
    valid = [chain for chain in chains if chain["prediction"] is not None]
    keys = [matcher(match).key(chain["prediction"]) for chain in valid]
    return valid[keys.index(max(keys, key=keys.count))] if valid else chains[0]


def reread_stored(folder: RunFolder) -> None:
    """`reread` a run, and any within it, with nothing but its folder."""
    for each in (folder, *folder.nested()):
        reread(each)


def reread(folder: RunFolder, task: Task | None = None) -> None:
    """Read by today's rules the replies that an earlier release read. The records stay as they are.

    Without the `task`, its way of reading is taken from the folder's settings.
    """
    if all(record.reader >= READER for record in folder.records()):
        return
    records = [record for record in folder.read(Record) if record.reader < READER]
    task = task or _stored_task(folder, [str(record.target) for record in records])
    readings = []
    for r in records:
        item = Item(r.id, r.length, r.input, r.target)
        chains = r.chains or [{"reply": r.reply, "finish": r.finish}]
        graded = grade(task, r.method, item, r.choices, r.prompt, chains)
        readings.append(Reading(r.id, r.method, READER, **graded))
    folder.write_readings(readings)
    logger.info("Read the %d stored replies in %s again.", len(records), folder.path)


class _StoredFile(ReadAsFile):
    """Reads replies as a file did, which may be gone by now."""

    def __init__(self, settings: Settings, targets: list[str]) -> None:
        self.match = settings["match"]
        # `exact` takes nothing from the answers but the most lines that one has.
        longest = "\n".join(["line"] * (settings.get("answer_lines") or 1))
        # The settings hold the choices in lower case, and a letter is read as a capital.
        stored = (each.upper() if len(each) == 1 else each for each in settings.get("choices", ()))
        self._answers = [longest] if self.match == "exact" else [*stored, *targets]

    @property
    def choices(self) -> Iterable[str]:
        return self._answers

    def items(self, length: None) -> Iterable[Item]:
        return ()


def _stored_task(folder: RunFolder, targets: list[str]) -> Task:
    settings = folder.run()["settings"]
    if settings["task"] == "data":
        return _StoredFile(settings, targets)
    if settings["task"] not in TASKS:
        raise InputError(
            f"{folder.path} holds a run of {quote(settings['task'])}, a task with its own code. "
            "Run that experiment again in this folder: it reads the replies, and generates none."
        )
    return TASKS[settings["task"]]()

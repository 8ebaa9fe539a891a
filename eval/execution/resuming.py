"""Checks that a folder's records are of the items and prompts that an experiment asks now."""

from eval.experiment import Experiment
from eval.methods import style_of
from eval.store.entries import Record
from eval.store.folder import RunFolder
from eval.store.upgrade import Version1Record
from eval.tasks import Item
from eval.tasks.harness import HarnessTask
from jaxloop.checkpoint.control_tokens import Escaped
from jaxloop.errors import InputError, quote


def require_same_items(folder: RunFolder, experiment: Experiment) -> None:
    task = experiment.task
    items = {item.id: item for length in task.lengths for item in task.items(length)}
    for record in folder.read(Record):
        if record.id not in items:
            continue
        if change := _change(record, items[record.id], experiment):
            raise InputError(
                f"{folder.path} holds a run whose item {record.id} {change} It is left as it is; "
                "choose another folder."
            )


def _change(record: Record, item: Item, experiment: Experiment) -> str | None:
    """How the item now differs from its stored record, as the end of a sentence, or None."""
    task = experiment.task
    style = style_of(record.method)
    if isinstance(task, HarnessTask):  # whose target follows from its metric, which may be edited
        item = item._replace(target=record.target)
    stored = (record.input, record.target, *(record.choices or ()))
    asked = (item.input, item.target, *task.choices_of(item))
    if record.length != item.length or stored != asked:
        return f"is {quote(stored)}, not {quote(asked)}."
    if not any(cell.method.style == style for cell in experiment.cells):
        return None
    is_version_1 = isinstance(record, Version1Record)
    prompt = experiment.prompt(style, item)
    if record.prompt != prompt:
        cause = (
            " An earlier release joined raw text wrongly, and the correction changes its tokens."
        )
        change = f"has the prompt {quote(record.prompt, 60)}, not {quote(prompt, 60)}."
        return change + cause if is_version_1 else change
    if is_version_1 and isinstance(prompt, Escaped):
        return "spells a control token. An earlier release took that for the token."
    if record.scores and record.terminated != experiment.prompter.encoded(style, item).terminated:
        return "has a choice that begins another. An earlier release scored the two unfairly."
    return None

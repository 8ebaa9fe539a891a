"""Brings what an earlier release stored into today's form, as it is read. No file is changed."""

import re
from typing import Any

from eval.grading import rule_of
from eval.grading.rule import accepted
from eval.methods import schedule_of
from eval.naming import CONTROL, LOOP
from eval.store.entries import Record, Training
from eval.store.settings import Settings
from jaxloop.schedule import Stack, recorded_schedule

_PASSES = re.compile(r"(?<=x)\d+(?=[@+]|$)")


class Version1Record(Record):
    """A record of version 1, which encoded some prompts otherwise. Any folder may hold some."""


def upgrade_run(run: dict[str, Any]) -> None:
    """Add to the content of a run.json what versions 1 and 2 did not store."""
    run["settings"].setdefault("digests", {})
    naming = run.setdefault("naming", {})
    schedules = naming.setdefault("schedules", {})
    for cell in run["planned"]:
        schedule = schedule_of(cell["method"])
        if schedule not in schedules:
            schedules[schedule] = _role_and_passes(schedule, naming.get("plain_passes", 1))


def upgrade_entry(kind: type, fields: dict[str, Any], settings: Settings) -> type:
    """Do the same for a line of one of the run's JSONL files, and return its type."""
    fields.pop("reader", None)  # in version 2, the release that read the reply
    if kind is Training and fields.get("result") is None:  # version 1, which learned only scales
        untrained = recorded_schedule(fields["schedule"], Stack.recorded(settings["config"]))
        fields["result"] = str(untrained.with_scales(fields["scales"]))
    if kind is not Record:
        return kind
    prediction = fields.get("prediction")
    if fields.get("correct") is None:
        kind = Version1Record
        key = rule_of(settings["match"]).key
        right_answers = map(key, accepted(fields["target"]))
        fields["correct"] = prediction is not None and key(prediction) in right_answers
    if "greedy" not in fields and fields.get("scores") and not fields.get("choices"):  # version 2
        fields["greedy"] = [prediction != "(another text)"] * len(fields["scores"])
    return kind


def _role_and_passes(schedule: str, plain_passes: int) -> dict[str, Any]:
    """What `Naming` stores of a schedule, worked out from its text."""
    notation = re.sub("@(update|learned)=.*", "", schedule)
    if notation.startswith("path:"):
        pieces = re.findall(r"(\d+)(?::(\d+))?", notation)
        path = [n for start, stop in pieces for n in range(int(start), int(stop or int(start) + 1))]
        return {"role": LOOP if len(set(path)) < len(path) else CONTROL, "passes": None}
    counts = set(map(int, _PASSES.findall(notation))) or {plain_passes}
    return {
        "role": CONTROL if counts == {plain_passes} else LOOP,
        "passes": counts.pop() if len(counts) == 1 else None,
        "families": [_PASSES.sub("r", schedule)],
    }

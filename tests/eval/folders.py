"""Run folders with planted answers, made with no model."""

import csv
import json
from contextlib import contextmanager
from dataclasses import replace

from eval.analysis.outcomes import outcomes_of
from eval.store.entries import Record, Timing
from eval.store.folder import RunFolder
from jaxloop import Schedule
from jaxloop.utils.files import write_whole

DETAILS = {"started": "", "devices": 1, "device_kind": "cpu", "mesh": "data=1", "versions": {}}


def records(method, predictions, targets, length=9, **fields):
    for index, (prediction, target) in enumerate(zip(predictions, targets, strict=True)):
        plain = {"id": f"{length}-{index}", "input": f"item {index}", "prompt": "?", "reply": "!"}
        plain |= {"finish": "length" if prediction is None else "stop", "new_tokens": index}
        plain |= {"steps": 8, "flops": 1000, "cache_bytes": 10, "method": method, "length": length}
        yield Record(**plain | fields, target=target, prediction=prediction)


def outcomes(records, match="exact"):
    """Their outcomes, where an answer is right if it equals the target."""
    graded = [replace(record, correct=record.prediction == record.target) for record in records]
    return outcomes_of(graded, {"match": match})


def planted(path, *groups, match="numeric", command=None, **settings):
    """A finished run of these groups of records."""
    path.mkdir(exist_ok=True)
    folder, groups = RunFolder(path), [list(group) for group in groups]
    plain = {"kind": "eval", "task": "toy", "model": "tiny", "revision": None, "match": match}
    plain |= {"dtype": "float32", "quantize": None}
    plan = {(group[0].method, group[0].length): len(group) for group in groups}
    folder.begin(plain | settings, plan, command, DETAILS)
    for (method, length), group in zip(plan, groups, strict=True):
        folder.append(Timing(method, length, len(group), 50.0, 10.0, 1, "", ""), *group)
    return folder


def scaled_by(scale):
    return Schedule.parse("layer:2:3x2", 8).with_scales([(1, 1)] * 3 + [(scale, 1)] + [(1, 1)] * 5)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def summary(folder):
    return list(csv.DictReader((folder / "summary.csv").read_text().splitlines()))


def write_rows(path, rows):
    path.write_text("".join(json.dumps({"prompt": p, "answer": a}) + "\n" for p, a in rows))
    return path


@contextmanager
def interrupted_training(monkeypatch, after):
    """As on a full disk, once so many checkpoints have been written."""
    written = []

    def write(path, content):
        written.append(path)
        write_whole(path if len(written) <= after else path / "nowhere", content)

    with monkeypatch.context() as patch:
        patch.setattr("jaxloop.training.folder.write_whole", write)
        yield

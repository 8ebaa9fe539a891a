"""The harness's scores of each document under several schedules -> the paired verdict."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import lm_eval

from eval.analysis.comparisons import compare
from eval.analysis.outcomes import tally
from eval.analysis.results import Analysis
from eval.methods import BASELINE, CONSTANT
from eval.report import verdict
from eval.runs.folder import RunFolder
from eval.runs.rows import Loss, Record
from eval.tasks.harness import NO_ANSWER, OVERFLOWED, is_right_or_wrong
from eval.tasks.matching import BY_HARNESS
from jaxloop.schedule import Schedule

logger = logging.getLogger(__name__)


@contextmanager
def kept_records(schedule: Schedule) -> Iterator[list[Record]]:
    """Capture a record of each document from the harness's command, which returns nothing."""
    records: list[Record] = []
    evaluate = lm_eval.simple_evaluate

    def keeping(*arguments: Any, log_samples: bool, **options: Any) -> Any:
        results = evaluate(*arguments, log_samples=True, **options)
        samples = results["samples"] if log_samples else results.pop("samples")
        for task, own in samples.items():
            prefix = f"{task}/" if len(samples) > 1 else None
            records.extend(_records(results["configs"][task], own, prefix, schedule))
        return results

    with patch("lm_eval.simple_evaluate", keeping):
        yield records


def print_verdict(
    records: Mapping[Schedule, Sequence[Record]], losses: Sequence[Loss], out: str | None
) -> None:
    """Print the verdict over the documents of all tasks together."""
    base = next((each for each in records if str(each) == "none"), next(iter(records)))
    if str(base) != "none":
        logger.warning("With no --loop none, the verdict takes %s as the plain model.", base)
    named = [replace(record, method=BASELINE) for record in records[base]]
    named += [record for each in records if each != base for record in records[each]]
    outcomes = tally(named, {"match": BY_HARNESS})
    for methods in outcomes.values():
        del methods[CONSTANT]  # the harness's samples do not say which choice is right
    nats = {loss.schedule: loss.value for loss in losses}
    nats["none"] = nats[str(base)]
    analysis = Analysis(outcomes, compare(outcomes)[0], [], nats, "--num_fewshot or --gen_kwargs")
    if not analysis.verdicts:
        print("No verdict: no task has a score of 0 or 1 for each item.")
        return
    print(*verdict.opening(analysis), sep="\n")
    if out:
        RunFolder(Path(out)).write_verdicts([each.as_json() for each in analysis.verdicts])


def _records(
    config: dict[str, Any], samples: list[dict[str, Any]], prefix: str | None, schedule: Schedule
) -> list[Record]:
    """A record for each document, by the task's first filter and first metric."""
    samples = [sample for sample in samples if sample["filter"] == samples[0]["filter"]]
    listed = [each["metric"] for each in config.get("metric_list") or ()]
    metric = next(
        name for name in (*listed, *samples[0]["metrics"]) if name in samples[0]["metrics"]
    )
    if not all(is_right_or_wrong(sample[metric]) for sample in samples):
        logger.warning(
            "The verdict leaves out %s: its %s is not 0 or 1 for each item.", config["task"], metric
        )
        return []
    records = [
        Record(
            id=f"{prefix}{sample['doc_id']}" if prefix else sample["doc_id"],
            method=str(schedule),
            length=None,
            input=f"{config['task']} {sample['doc_hash']}",
            target=str(sample["target"]),
            prompt="",
            reply="",
            prediction=None if answer in (NO_ANSWER, "") and not sample[metric] else str(answer),
            new_tokens=0,
            finish="stop",
            steps=len(schedule.path),
            flops=0,
            cache_bytes=0,
            correct=bool(sample[metric]),
        )
        for sample in samples
        for answer in sample["filtered_resps"][:1]
    ]
    voided: dict[str, Any] = {"overflowed": True, "prediction": None, "correct": False}
    pairs = zip(records, samples, strict=True)
    return [replace(r, **voided) if _overflowed(sample["resps"]) else r for r, sample in pairs]


def _overflowed(responses: Any) -> bool:
    if isinstance(responses, list | tuple):
        return any(map(_overflowed, responses))
    return responses in (OVERFLOWED, -math.inf)

"""Turns the harness's responses under several schedules into the paired verdict."""

import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from eval.analysis.comparisons import compare
from eval.analysis.outcomes import Items, Outcome
from eval.analysis.results import Analysis
from eval.harness.running import has_overflowed
from eval.methods import BASELINE, Method
from eval.naming import Naming
from eval.report import verdict
from eval.store.entries import Loss
from eval.store.folder import VERDICTS, RunFolder
from eval.tasks import identity, item_hash
from eval.tasks.documents import Document, NoScoreError, documents_of, wordings
from jaxloop.errors import InputError
from jaxloop.schedule import Schedule

logger = logging.getLogger(__name__)

Tasks = Mapping[str, Any]  # the harness's, by name, with their responses


def require_no_other_verdict(out: Path) -> None:
    """Refuse a folder whose verdict.json is not from an earlier `jaxloop lm-eval`."""
    if RunFolder(out).holds_a_run:
        raise InputError(f"{out} is a run folder, with its own verdict. Choose another --out.")
    path = out / VERDICTS
    if path.exists():
        with suppress(OSError, ValueError, LookupError, TypeError):
            first_verdict = json.loads(path.read_bytes())[0]
            if {"method", "outcome", "fixed_ids"} <= set(first_verdict):
                return
        raise InputError(f"{path} is not jaxloop's. Move it, or choose another --out.")


def print_verdict(runs: Mapping[Schedule, Tasks], losses: Sequence[Loss], out: str | None) -> None:
    """Print the verdict over the documents of all tasks together."""
    methods = [Method(BASELINE if str(loop) == "none" else str(loop), loop) for loop in runs]
    outcomes, seen = {}, {}
    for name, schedule in methods:
        outcomes[name], seen[name] = _outcomes(runs[schedule], schedule)
    # A document that every loop was fitted on is left out for all, so that their figures compare.
    seen[BASELINE] = set.intersection(*(seen[name] for name in seen if name != BASELINE))
    kept = {
        name: {id: outcome for id, outcome in items.items() if id not in seen[name]}
        for name, items in outcomes.items()
        if items.keys() - seen[name]
    }
    left_out = {name: len(ids) for name, ids in seen.items() if ids}
    nats = {loss.schedule: loss.value for loss in losses}
    naming = Naming.of(methods)
    (comparisons,) = compare({None: kept}, namings=[naming])
    analysis = Analysis(
        outcomes={None: kept},
        comparisons=comparisons,
        timings=[],
        losses=nats,
        flag="--num_fewshot or --gen_kwargs",
        limit_flag="max_gen_toks in --gen_kwargs",
        left_out=left_out,
        naming=naming,
    )
    if not analysis.verdicts and not left_out:
        print("No verdict: no task has a score of 0 or 1 for each item.")
        return
    print(*verdict.with_note_on_cut_offs(verdict.opening(analysis), analysis), sep="\n")
    if out and analysis.verdicts:
        earlier = Path(out, VERDICTS)
        if earlier.exists():  # it is kept under its date, as the harness's own results are
            written = datetime.fromtimestamp(earlier.stat().st_mtime)
            earlier.rename(earlier.with_stem(f"verdict_{written:%Y-%m-%dT%H-%M-%S.%f}"))
        RunFolder(Path(out)).write_verdicts([result.as_json() for result in analysis.verdicts])


def _outcomes(tasks: Tasks, schedule: Schedule) -> tuple[Items, set[str | int]]:
    """Each document's outcome, and the ids of those that the schedule was fitted or chosen on."""
    outcomes: Items = {}
    seen = set()
    for name, task in tasks.items():
        documents = documents_of(task, name if len(tasks) > 1 else None)
        try:
            outcomes |= {id: _outcome(document, schedule) for id, document in documents.items()}
        except NoScoreError as error:
            logger.warning(
                "The verdict leaves out %s: its %s is not 0 or 1 for each item.", name, error.metric
            )
            continue
        if schedule.fitted_on:
            for id, texts in wordings(documents).items():
                choices, target = documents[id].choices, documents[id].target
                hashes = {identity(text, choices, target) for text in texts}
                if schedule.fitted_on.items & {item_hash(texts[0], choices), *hashes}:
                    seen.add(id)
    return outcomes, seen


def _outcome(document: Document, schedule: Schedule) -> Outcome:
    document.require_score()
    responses = [request.resps for request in document.requests]
    overflowed = has_overflowed(responses)
    answer, metrics = (None, {}) if overflowed else document.graded(responses)
    return Outcome(
        question=hash((document.question(), document.target, *document.choices)),
        answer=answer,
        truth=document.target,
        correct=bool(metrics.get(document.metric)),
        cut_off=int(document.generates and document.requests[0].cut_off),
        steps=len(schedule.path),
        overflowed=overflowed,
    )

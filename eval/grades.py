"""Grades records from their replies or scores. New records and stored ones take this one path."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any

from eval.grading import RULES, replies, rule_of
from eval.grading.choice import ChoiceRule
from eval.grading.rule import Answer, Rule, Target, accepted
from eval.methods import is_reasoning
from eval.store.entries import Grade, Record
from eval.store.folder import RunFolder
from eval.store.settings import Settings
from eval.tasks import Task, by_letter, likeliest
from eval.tasks.catalogue import TASKS
from eval.tasks.data import ReadAsFile
from eval.tasks.documents import Document
from eval.tasks.harness import HarnessTask
from jaxloop.errors import InputError, quote

logger = logging.getLogger(__name__)

Chain = dict[str, Any]  # its `reply` and `finish`, and once it is read its `prediction`


@dataclass(frozen=True)
class Grader:
    task: Task
    reply_prefix: str = ""
    always_reasons: bool = False  # as after a training on worked solutions

    def graded(self, record: Record) -> Record:
        """The record with its prediction and grade, by the task as it is now."""
        if isinstance(self.task, HarnessTask):
            if document := self.task.document(record.id):
                record = _by_harness(record, document)
        elif not record.scores:
            record = self._read(record)
        elif not record.overflowed:
            record = self._by_scores(record)
        return replace(record, prediction=None, correct=False) if record.overflowed else record

    def regrade(self, folder: RunFolder) -> None:
        """Grade all of a folder's records again, and store the grades that differ from theirs.

        Where a comparison times out or crashes, the stored grade stays.
        """
        changed = []
        for record, latest in zip(folder.read(Record), folder.records(), strict=True):
            graded = self.graded(record)
            grade = Grade.of(latest if graded.undecided else graded)
            if grade != Grade.of(record):
                changed.append(grade)
        if folder.write_grades(changed):
            logger.info("The stored replies in %s have new grades.", folder.path)

    def _by_scores(self, record: Record) -> Record:
        choices, scores = record.choices or (), record.scores or ()
        by_text = self.task.match == "likelihood"
        prediction = likeliest(choices, scores)
        normalised = likeliest(choices, scores, by_length=True)
        return replace(
            record,
            reply=by_letter(choices)[prediction] if by_text else prediction,
            prediction=prediction,
            correct=prediction == record.target,
            correct_norm=normalised == record.target if by_text else None,
        )

    def _read(self, record: Record) -> Record:
        match = self.task.match
        rule = rule_of(match)
        chains = record.chains or [{"reply": record.reply, "finish": record.finish}]
        chains = [{"reply": chain["reply"], "finish": chain["finish"]} for chain in chains]
        chains = [chain | {"prediction": self._prediction(record, chain)} for chain in chains]
        if callable(match):  # a report cannot call it, so each chain keeps its grade
            for chain in chains:
                chain["correct"] = bool(match(chain["reply"], record.target))
        chosen = majority(chains, rule)
        if not callable(match):
            chosen = chosen | {"correct": rule.accepts(chosen["prediction"], record.target)}
        undecided = not callable(match) and _is_undecided(chains, chosen, record.target, rule)
        return replace(
            record, **chosen, chains=chains if record.chains else None, undecided=undecided
        )

    def _prediction(self, record: Record, chain: Chain) -> Answer | None:
        reasoning = self.always_reasons or is_reasoning(record.method)
        reply = str(chain["reply"])
        if callable(self.task.match):
            return reply.strip()
        if not reasoning and self.task.match != "exact" and replies.from_marker(self.reply_prefix):
            # The prefix holds a marker such as "The answer is", which points to the answer.
            reply = self.reply_prefix.rstrip(" ") + reply
        listed = by_letter(record.choices or ()) or self.task.choices_listed_in(record.input)
        read = ChoiceRule(listed).read if listed else self.task.read
        cut_off = chain["finish"] == "length"
        return read(replies.opened_by(record.prompt) + reply, reasoning=reasoning, cut_off=cut_off)


def majority(chains: Sequence[Chain], rule: type[Rule]) -> Chain:
    """The first chain with the commonest valid answer, or the very first if none is valid."""
    valid = [chain for chain in chains if chain["prediction"] is not None]
    if len(valid) < 2:
        return (valid or chains)[0]
    counts = Counter(chain["prediction"] for chain in valid)
    votes = {}
    for answer in counts:
        votes[answer] = sum(counts[other] for other in counts if rule.is_equal(answer, other))
    return max(valid, key=lambda chain: votes[chain["prediction"]])


def _is_undecided(chains: Sequence[Chain], chosen: Chain, target: Target, rule: type[Rule]) -> bool:
    """Whether a grade rests on a comparison that gave no result, in the vote or with the target."""
    answers = {chain["prediction"] for chain in chains} - {None}
    pairs = list(permutations(answers, 2))
    if answers and not chosen["correct"]:
        pairs += [(chosen["prediction"], right) for right in accepted(target)]
    return any(rule.is_equal(*pair) is None for pair in pairs)


def _by_harness(record: Record, document: Document) -> Record:
    record = replace(record, target=document.target)
    if record.overflowed:
        return record
    if not record.scores:
        texts = [chain["reply"] for chain in record.chains] if record.chains else [record.reply]
        prediction, metrics = document.graded([texts])
        return replace(record, prediction=prediction, correct=bool(metrics[document.metric]))
    lacks_greedy = not record.greedy and document.metric == "exact_match"  # which alone reads it
    if lacks_greedy or len(record.scores) != len(document.requests):
        return record
    greedy = record.greedy or [True] * len(record.scores)
    responses = [[response] for response in zip(record.scores, greedy, strict=True)]
    prediction, metrics = document.graded(responses)
    return replace(
        record,
        reply=by_letter(record.choices or ()).get(str(prediction), ""),
        prediction=prediction,
        correct=bool(metrics[document.metric]),
        correct_norm=bool(metrics["acc_norm"]) if "acc_norm" in metrics else None,
    )


def regrade_without_task(folder: RunFolder) -> None:
    """Grade a run again, and any within it, by the rule that its settings name."""
    for run_folder in (folder, *folder.nested()):
        settings = run_folder.run()["settings"]
        if records := list(run_folder.read(Record)):
            task = _stored_task(run_folder, settings, records)
            prefix, reasons = settings.get("reply_prefix", ""), "train_on" in settings
            Grader(task, prefix, reasons).regrade(run_folder)


class _StoredFile(ReadAsFile):
    """A task that reads replies as a data file's task did, without the file, which may be gone."""

    def __init__(self, settings: Settings, targets: list[str]) -> None:
        self.match = settings["match"]
        # `exact` takes nothing from the answers but the most lines that one has.
        longest = "\n".join(["line"] * (settings.get("answer_lines") or 1))
        # The settings hold the choices in lower case, and a letter is read as a capital.
        stored = (text.upper() if len(text) == 1 else text for text in settings.get("choices", ()))
        self._answers = [longest] if self.match == "exact" else [*stored, *targets]

    @property
    def choices(self) -> Iterable[str]:
        return self._answers

    def items(self, length: None) -> list[Any]:
        return []


def _stored_task(folder: RunFolder, settings: Settings, records: Sequence[Record]) -> Task:
    if settings["task"] == "data" and settings["match"] in RULES:
        targets = [str(target) for record in records for target in accepted(record.target)]
        return _StoredFile(settings, targets)
    if settings["task"] not in TASKS:
        raise InputError(
            f"{folder.path} holds a run of {quote(settings['task'])}, which has its own code for "
            "grading. Run that experiment again in this folder: it grades the replies, and "
            "generates none."
        )
    return TASKS[settings["task"]]()

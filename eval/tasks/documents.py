"""A document of lm-evaluation-harness, graded by its task's first filter and first metric."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from numbers import Real
from typing import Any

import numpy as np

from eval.tasks import letter, likeliest
from jaxloop.errors import InputError

_NO_ANSWER = "[invalid]"  # what the harness's filters give for a reply in which they find none
_ANOTHER_TEXT = "(another text)"  # the prediction where the one continuation is not the likeliest


def is_right_or_wrong(value: object) -> bool:
    return isinstance(value, Real | np.bool_) and value in (0, 1)


class NoScoreError(InputError):
    def __init__(self, task: Any, metric: str) -> None:
        super().__init__(
            f"The task {task.config.task} has no score of 0 or 1 for each item: its first metric "
            f"is {metric}. `jaxloop lm-eval` gives its figures, without a verdict."
        )
        self.metric = metric


@dataclass(frozen=True)
class Document:
    """One item. The harness makes a request for its reply, or one for each of its choices."""

    task: Any
    requests: list[Any]

    @property
    def generates(self) -> bool:
        return bool(self.requests[0].request_type == "generate_until")

    @property
    def metric(self) -> str:
        return str(next(iter(self.task.aggregation()), None))

    @property
    def choices(self) -> list[str]:
        if self.task.OUTPUT_TYPE != "multiple_choice":
            return []
        return list(map(str, self.task.doc_to_choice(self.requests[0].doc)))

    def graded(self, responses: Sequence[list[Any]]) -> tuple[str | None, dict[str, Any]]:
        """The prediction and the metrics, from each request's responses.

        A response is a reply, or a log-probability and whether its tokens were all the likeliest.
        """
        filtered, metrics = self._measured(responses)
        if self.generates:
            is_invalid = filtered[0] in (_NO_ANSWER, "") and not metrics[self.metric]
            return None if is_invalid else str(filtered[0]), metrics
        scores, greedy = zip(*(repeats[0] for repeats in responses), strict=True)
        if choices := self.choices:
            return likeliest(choices, scores, by_length=self.metric == "acc_norm"), metrics
        return self.target if greedy[0] else _ANOTHER_TEXT, metrics

    def _measured(self, responses: Sequence[list[Any]]) -> tuple[list[Any], dict[str, Any]]:
        """Each request's responses after the first filter, and the metrics of those."""
        from lm_eval.filters import build_filter_ensemble

        filters = self.task.config.filter_list or [{"filter": [{"function": "take_first"}]}]
        steps = []
        for step in filters[0]["filter"]:
            options = dict(step)
            function = options.pop("function")
            steps.append((function, options))
        answered = list(map(copy, self.requests))
        for request, request_responses in zip(answered, responses, strict=True):
            request.resps = request_responses
            request.filtered_resps = {}
        build_filter_ensemble("first", steps).apply(answered)
        filtered = [request.filtered_resps["first"] for request in answered]
        metrics = self.task.process_results(answered[0].doc, filtered)
        if not is_right_or_wrong(metrics.get(self.metric)):
            raise NoScoreError(self.task, self.metric)
        return filtered, metrics

    def question(self) -> str:
        """The question without the shots, or the first context if each choice has its own."""
        text = self.task.doc_to_text(self.requests[0].doc)
        return text if isinstance(text, str) else self.choices[0]

    @cached_property
    def target(self) -> str:
        """The right reply, or the letter of the choice that the metric scores as right."""
        doc = self.requests[0].doc
        choices = self.choices
        given = self.task.doc_to_target(doc)
        given = given[0] if isinstance(given, list) and given else given
        if not choices:
            is_index = isinstance(given, int) and self.task.config.doc_to_choice is not None
            return str(self.task.doc_to_choice(doc)[given] if is_index else given)
        # Make each choice the likeliest in turn, the given one first, until the metric accepts one.
        likely, unlikely = (-1e-3, True), (-1e3, False)  # a log-probability, and if it is greedy
        for winner in sorted(range(len(choices)), key=lambda position: position != given):
            responses = [[likely if i == winner else unlikely] for i in range(len(self.requests))]
            _, metrics = self._measured(responses)
            if metrics[self.metric]:
                return letter(winner)
        return ""

    def require_score(self) -> None:
        if self.task.OUTPUT_TYPE == "loglikelihood_rolling":
            raise NoScoreError(self.task, self.metric)

    def probe(self) -> None:
        """Try the metric on made-up responses, and refuse it unless it gives only 0 or 1."""
        self.require_score()
        if self.generates:
            self._measured([[f"{self.target} and more"] * self.requests[0].repeats])
        else:
            self._measured([[(-1.0 - index, False)] for index in range(len(self.requests))])


def documents_of(task: Any, prefix: str | None) -> dict[str | int, Document]:
    """The documents whose requests the task has built, by id."""
    return {
        number if prefix is None else f"{prefix}/{number}": Document(task, list(requests))
        for number, requests in groupby(task.instances, lambda request: request.doc_id)
    }


def wordings(documents: Mapping[str | int, Document]) -> dict[str | int, list[str]]:
    """Each document's question as its task words it, and then each text field that may be that.

    A field that most documents share, such as a subject, is not. Nor is the answer, or a word
    that is never shown.
    """
    docs = {id: document.requests[0].doc for id, document in documents.items()}
    values = defaultdict(list)
    for doc in docs.values():
        for name, value in doc.items():
            if isinstance(value, str):
                values[name].append(value)
    names = [name for name, texts in values.items() if 3 * len(set(texts)) > len(texts)]
    found = {}
    for id, doc in docs.items():
        question, target = documents[id].question(), documents[id].target
        texts = [doc[name] for name in names if isinstance(doc.get(name), str)]
        asked = [text for text in texts if len(text.split()) > 2 or text in question]
        found[id] = [question, *(text for text in asked if text.strip() not in ("", target))]
    return found

"""The items of a task of lm-evaluation-harness, answered as `jaxloop lm-eval` answers them."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from eval.harness.back_end import Decoding, LoopedLM, Reply
from eval.methods import Style
from eval.runs.answering import Answerer, Size, seed_of
from eval.runs.batch import Batch, Likelihood, by_item, likeliest
from eval.runs.models import ModelSource
from eval.runs.rows import Record
from eval.tasks import Item, by_letter
from eval.tasks.harness import NO_ANSWER, Document, HarnessTask
from eval.tasks.prompts import Pair
from jaxloop.errors import InputError

_ANOTHER_TEXT = "(another text)"  # the prediction where the one continuation is not the likeliest


class _Tokenising(LoopedLM):
    """Its `loglikelihood` gives the tokens that it would score."""

    def _loglikelihood_tokens(self, requests: Sequence[Any], *_: Any, **__: Any) -> list[Any]:
        return self.truncated(requests)


class HarnessAnswerer(Answerer):
    def __init__(
        self, task: HarnessTask, source: ModelSource, budget: int | None, stops: list[str]
    ) -> None:
        self._task, self._budget, self._stops = task, budget, stops
        self.back_end = _Tokenising(source)
        self._documents = task.plain_documents
        if task.apply_chat_template:
            if not self.back_end.tokenizer.chat_template:
                raise InputError(f"{source.name} has no chat template to apply.")
            self._documents = task.documents(self.back_end.apply_chat_template)

    @property
    def settings(self) -> dict[str, Any]:
        return {"max_new_tokens": self._budget} | ({"stop": self._stops} if self._stops else {})

    def prompt(self, style: Style, item: Item) -> str:
        return str(self._documents[item.id].requests[0].args[0])

    def size(self, style: Style, item: Item) -> Size:
        document = self._documents[item.id]
        if document.generates:
            return Size(len(self._prompt_ids(document)), 0, document.requests[0].repeats)
        prompts, answers = zip(*self._scored_pairs(document), strict=True)
        return Size(max(map(len, prompts)), max(1, *map(len, answers)), len(prompts))

    def budget(self, style: Style, prompt_tokens: int) -> int:
        return max(self._decoding(d).budget for d in self._documents.values() if d.generates)

    def pairs(self, item: Item) -> list[Pair]:
        document = self._documents[item.id]
        if document.generates:
            request = _Request((self.prompt(Style.ANSWER, item), self._continuation(item)))
            return list(self.back_end.loglikelihood([request], disable_tqdm=True))
        pairs, letters = self._scored_pairs(document), by_letter(self._task.choices_of(item))
        if not letters:
            return pairs
        if item.target not in letters:
            raise InputError(
                f"Item {item.id} of {self._task.name} has no right choice to search for."
            )
        choices = dict(zip(letters, pairs, strict=False))
        return [choices.pop(str(item.target)), *choices.values()]

    def answer(self, batch: Batch) -> Iterator[list[Record]]:
        for _, group in groupby(batch.items, lambda i: self._documents[i.id].task.config.task):
            items = list(group)
            generates = self._documents[items[0].id].generates
            yield from self._generate(batch, items) if generates else self._score(batch, items)

    def _score(self, batch: Batch, items: list[Item]) -> Iterator[list[Record]]:
        pairs = [self._scored_pairs(self._documents[item.id]) for item in items]

        def record(index: int, found: list[Likelihood]) -> Record:
            item = items[index]
            document, choices = self._documents[item.id], by_letter(self._task.choices_of(item))
            _, metrics = document.graded([[each[:2]] for each in found])
            scores = [each.log_probability for each in found][: len(choices) or 1]
            if choices:
                prediction = likeliest(choices, scores, by_length=document.metric == "acc_norm")
            else:
                prediction = str(item.target) if found[0].greedy else _ANOTHER_TEXT
            return batch.scored(
                item,
                pairs[index],
                found,
                scores,
                prompt=self.prompt(Style.ANSWER, item),
                choices=[*choices.values()] or None,
                reply=choices.get(prediction or "", ""),
                prediction=prediction,
                correct=bool(metrics[document.metric]),
                correct_norm=bool(metrics["acc_norm"]) if "acc_norm" in metrics else None,
            )

        return ([record(*each) for each in ended.items()] for ended in batch.score(pairs))

    def _generate(self, batch: Batch, items: list[Item]) -> Iterator[list[Record]]:
        documents = [self._documents[item.id] for item in items]
        prompts, count = list(map(self._prompt_ids, documents)), documents[0].requests[0].repeats
        replies = self.back_end.replies(
            batch.model,
            [ids for ids in prompts for _ in range(count)],
            self._decoding(documents[0]),
            schedule=batch.cell.method.schedule,
            seed=[seed_of(self._task.seed, item.id, at) for item in items for at in range(count)],
            batch_size=batch.size,
            stopwatch=batch.stopwatch,
        )

        def record(index: int, own: list[Reply]) -> Record:
            item, document = items[index], documents[index]
            (answer,), metrics = document.graded([[each.text for each in own]])
            correct = bool(metrics[document.metric])
            chains = [{"reply": r.text, "finish": "length" if r.cut_off else "stop"} for r in own]
            return batch.generated(
                item,
                prompts[index],
                [each.kept for each in own],
                prompt=self.prompt(Style.ANSWER, item),
                **chains[0],
                chains=chains if count > 1 else None,
                prediction=None if answer in (NO_ANSWER, "") and not correct else str(answer),
                correct=correct,
            )

        finished = by_item(replies, [count] * len(items))
        return ([record(*each) for each in ended.items()] for ended in finished)

    def _scored_pairs(self, document: Document) -> list[Pair]:
        return list(self.back_end.loglikelihood(document.requests, disable_tqdm=True))

    def _decoding(self, document: Document) -> Decoding:
        return self.back_end.decoding(document.requests[0].args[1], self._budget, self._stops)

    def _prompt_ids(self, document: Document) -> list[int]:
        return self.back_end.prompt_ids(document.requests[0].args[0], self._decoding(document))

    def _continuation(self, item: Item) -> str:
        """The right reply, joined to its prompt as a shot's is."""
        prompt, target = self.prompt(Style.ANSWER, item), str(item.target)
        is_spaced = prompt[-1:].isspace() or target[:1].isspace() or self._task.apply_chat_template
        return ("" if is_spaced else self._documents[item.id].task.config.target_delimiter) + target


class _Request(NamedTuple):
    args: tuple[str, str]  # a context and its continuation

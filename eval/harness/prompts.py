"""The prompts of a task of lm-evaluation-harness, as `jaxloop lm-eval` gives them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from eval.harness.back_end import LoopedLM
from eval.methods import Cell, Method, Style
from eval.models import ModelSource
from eval.tasks import Item
from eval.tasks.decoding import Decoding
from eval.tasks.harness import HarnessTask
from eval.tasks.prompter import EncodedItem, Pair, Prompter
from eval.tasks.prompts import PromptOptions
from jaxloop.errors import InputError


class _Tokenising(LoopedLM):
    """A back end whose `loglikelihood` returns the tokens to score, in place of their scores."""

    def _loglikelihood_tokens(self, requests: Sequence[Any], *_: Any, **__: Any) -> list[Any]:
        return [(context, continuation) for _, context, continuation in requests]


class _Continuation(NamedTuple):
    """Stands for one of the harness's requests."""

    args: tuple[str, str]  # a context and its continuation


class HarnessPrompter(Prompter):
    def __init__(self, task: HarnessTask, source: ModelSource, options: PromptOptions) -> None:
        self._back_end = _Tokenising(source, max_length=task.max_length)
        super().__init__(self._back_end.chat)
        self._task = task
        self._options = options
        self._context = source.config.context_length
        self._stop_ids = source.config.stop_ids
        self._documents = task.plain_documents
        if task.apply_chat_template and not self._back_end.tokenizer.chat_template:
            raise InputError(f"{source.name} has no chat template to apply.")
        if task.apply_chat_template or options.system:
            template = self._back_end.apply_chat_template if task.apply_chat_template else None
            self._documents = task.documents(template, options.system)

    @property
    def settings(self) -> dict[str, Any]:
        limit = self._back_end.max_length
        shorter = {"max_length": limit} if limit < self._context else {}
        return {"max_new_tokens": self._options.max_new_tokens} | self._options.settings | shorter

    def text(self, style: Style, item: Item) -> str:
        return str(self._documents[item.id].requests[0].args[0])

    def _tokenised(self, style: Style, item: Item) -> EncodedItem:
        document = self._documents[item.id]
        if not document.generates:
            prompts, answers = zip(*self._pairs(document.requests), strict=True)
            return EncodedItem.of(prompts, answers)
        ids = self._back_end.prompt_ids(self.text(style, item))
        return EncodedItem.of([self._fitted(ids, self._decoding(item).token_limit)])

    def token_limit(self, style: Style, prompt_tokens: int) -> int:
        one_per_subtask = {self.subtask(item): item for item in self._task.items(None)}.values()
        generated = (item for item in one_per_subtask if self._documents[item.id].generates)
        return max(self._decoding(item).token_limit for item in generated)

    def chains(self, method: Method, item: Item) -> int:
        return int(self._documents[item.id].requests[0].repeats)

    def subtask(self, item: Item) -> str:
        return str(self._documents[item.id].task.config.task)

    def decoding(self, cell: Cell, items: Sequence[Item]) -> Decoding:
        return self._decoding(items[0])

    def answer_pair(self, item: Item) -> Pair:
        """The tokens of the prompt and the right reply, which are joined as a shot's are."""
        prompt = self.text(Style.ANSWER, item)
        target = str(item.target)
        is_spaced = prompt[-1:].isspace() or target[:1].isspace() or self._task.apply_chat_template
        gap = "" if is_spaced else self._documents[item.id].task.config.target_delimiter
        return self._pairs([_Continuation((prompt, gap + target))])[0]

    def _reply_and_end(
        self, item: Item, prompt: list[int], answer: list[int]
    ) -> tuple[list[int], list[int], int]:
        document = self._documents[item.id]
        config = document.task.config
        stops = list(self._options.stops)
        until = document.requests[0].args[1].get("until") or ()
        if config.num_fewshot and config.fewshot_delimiter in until:
            stops.append(config.fewshot_delimiter)
        if self._task.apply_chat_template:
            end = self.chat.end_of_turn(self._stop_ids)
        elif stops:
            end = self.chat.encode_after(str(item.target), stops[0])
        else:
            end = self.chat.end_of_text(self._stop_ids)
        return answer, end, min(self._decoding(item).token_limit, self._context - len(prompt))

    def _decoding(self, item: Item) -> Decoding:
        of_task = self._documents[item.id].requests[0].args[1]
        return self._back_end.decoding(of_task, self._options.max_new_tokens, self._options.stops)

    def _pairs(self, requests: Sequence[Any]) -> list[Pair]:
        pairs = self._back_end.loglikelihood(requests, disable_tqdm=True)
        return [(self._fitted(prompt, len(answer) - 1), answer) for prompt, answer in pairs]

    def _fitted(self, prompt: list[int], room: int) -> list[int]:
        """The prompt, leaving `room` tokens. One too long is cut if the user asked, or refused."""
        if self._task.max_length is None and len(prompt) + room > self._context:
            raise InputError(
                f"A prompt of {len(prompt):,} tokens with room for {room:,} more would pass the "
                f"model's context limit of {self._context} tokens. Use fewer --shots or, to cut "
                f"prompts on the left as the harness does, add --max-length {self._context}."
            )
        return self._back_end.truncated(prompt, room)

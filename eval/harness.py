"""A looped model as a back end of lm-evaluation-harness, which importing this registers."""

import random
import zlib
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import (
    handle_stop_sequences,
    normalize_gen_kwargs,
    postprocess_generated_text,
)
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from jaxloop import Model, generate, load, load_tokenizer
from jaxloop.checkpoint.hf_config import read_config
from jaxloop.checkpoint.loading import agree_on_model
from jaxloop.checkpoint.source import Source
from jaxloop.errors import InputError, quote, require_integer
from jaxloop.generation.scoring import score_each
from jaxloop.placement import Placement
from jaxloop.schedule import Schedule
from jaxloop.terminal import progress_bar

NAME = "jaxloop"
_AT_ONCE = 512  # requests, between two steps of the progress bar and of the harness's cache
_NO_EFFECT = {"repetition_penalty": 1, "num_beams": 1}


@register_model(NAME)
class LoopedLM(TemplateLM):  # type: ignore[misc]
    """It tokenises and truncates as the harness's `hf` back end does.

    `placing` is `dtype`, `mesh`, `quantize` and `layout`, as in `jaxloop.load`.
    """

    def __init__(
        self,
        pretrained: str,
        loop: str | Schedule | None = None,
        *,
        revision: str | None = None,
        sequences: int | None = None,
        max_length: int | None = None,
        enable_thinking: bool | None = None,
        **placing: Any,
    ) -> None:
        super().__init__()
        self._source, self._placing = Source.find(pretrained, revision), placing
        config = read_config(self._source)
        self._schedule, self._sequences = Schedule.parse(loop, config.num_layers), sequences
        self._seed = zlib.crc32(repr(random.getstate()).encode())  # which the harness has seeded
        context = config.context_length
        self.max_length = require_integer("max_length", max_length or context, most=context)
        self.tokenizer = load_tokenizer(self._source)
        self._thinking = {} if enable_thinking is None else {"enable_thinking": enable_thinking}

    @classmethod
    def create_from_arg_obj(cls, arg_dict: dict[str, Any], additional_config: Any = None) -> Any:
        """The harness's device is for PyTorch, and its batch size is 1 unless one was given."""
        size = str((additional_config or {}).get("batch_size"))
        if size.isdecimal() and size != "1":
            arg_dict = {"sequences": int(size), **arg_dict}
        return cls(**{key: value for key, value in arg_dict.items() if key != "trust_remote_code"})

    def set_cache_hook(self, cache_hook: Any) -> None:
        """The harness keys its cache by the request alone, so a cache serves only one model."""
        model, cache = self._model, cache_hook.dbdict
        weights = model.quantize or model.dtype.name
        own = f"{self._source.name} as {self._schedule}, in {weights}, to {self.max_length} tokens"
        if cache and (owner := cache.get(NAME, "another back end")) != own:
            raise InputError(f"That cache holds the results of {owner}. Use another --use_cache.")
        cache[NAME] = own
        super().set_cache_hook(cache_hook)

    @property
    def eot_token_id(self) -> int:
        return int(self.tokenizer.eos_token_id)

    @property
    def prefix_token_id(self) -> int:
        bos = self.tokenizer.bos_token_id
        return self.eot_token_id if bos is None else int(bos)

    @property
    def tokenizer_name(self) -> str:
        return self._source.name.replace("/", "__")

    def get_model_info(self) -> dict[str, Any]:
        return {"schedule": str(self._schedule), "model_dtype": self._model.dtype.name}

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        text: str = self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **self._thinking,
        )
        return text

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:  # unless a chat template has written the first token
            add_special_tokens = not string.startswith(self.tokenizer.decode(self.prefix_token_id))
        return list(
            self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)
        )

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        """Each request is its key in the cache, a context and a continuation."""
        ends = [end for _, _, end in requests]
        if (longest := max(map(len, ends), default=0)) > self.max_length:
            raise InputError(f"A continuation of {longest:,} tokens passes the context limit.")
        starts = [start[-(self.max_length + 1 - len(end)) :] for _, start, end in requests]
        results = {}
        with progress_bar("Scoring", len(requests)) as advance:
            for each in score_each(self._model, starts, ends, [self._schedule], self._sequences):
                found = zip(each.log_probabilities[0].tolist(), each.greedy.tolist(), strict=True)
                for row, result in zip(each.rows, found, strict=True):
                    results[row] = result
                    if requests[row][0] is not None:
                        self.cache_hook.add_partial("loglikelihood", requests[row][0], result)
                advance(len(each.rows))
        return [results[row] for row in range(len(requests))]

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        owners, windows, totals = [], [], [0.0] * len(requests)
        for index, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1):
                owners.append(index)
                windows.append((None, *make_disjoint_window(window)))
        for owner, (total, _greedy) in zip(
            owners, self._loglikelihood_tokens(windows), strict=True
        ):
            totals[owner] += total
        return totals

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        alike, replies = defaultdict(list), {}
        for index, request in enumerate(requests):
            alike[repr(request.args[1])].append(index)
        with progress_bar("Generating", len(requests)) as advance:
            for group in alike.values():
                for start in range(0, len(group), _AT_ONCE):
                    rows = group[start : start + _AT_ONCE]
                    texts = self._generate(
                        {row: requests[row].args[0] for row in rows}, requests[rows[0]].args[1]
                    )
                    for row, text in zip(rows, texts, strict=True):
                        replies[row] = text
                        self.cache_hook.add_partial("generate_until", requests[row].args, text)
                    advance(len(rows))
        return [replies[row] for row in range(len(requests))]

    def _generate(self, contexts: dict[int, str], asked: dict[str, Any]) -> list[str]:
        options = dict(normalize_gen_kwargs(asked))
        stops = handle_stop_sequences(options.pop("until"), self.tokenizer.eos_token)
        budget, samples = options.pop("max_gen_toks"), options.pop("do_sample")
        sampling = {name: options.pop(name, None) for name in ("temperature", "top_k", "top_p")}
        if unknown := {k: v for k, v in options.items() if _NO_EFFECT.get(k) != v}:
            raise InputError(f"The generation options {quote(unknown)} are not supported.")
        if budget >= self.max_length:
            raise InputError(f"max_gen_toks of {budget:,} leaves no room in the context.")

        def has_ended(ids: list[int]) -> bool:
            text = self.tokenizer.decode(ids)
            return any(stop in text for stop in stops if stop)

        replies = generate(
            self._model,
            [
                (self.tok_encode(text) or [self.prefix_token_id])[budget - self.max_length :]
                for text in contexts.values()
            ],
            schedule=self._schedule,
            max_new_tokens=budget,
            stop_ids={*self._model.config.stop_ids, self.eot_token_id},
            until=has_ended,
            seed=[self._seed << 32 | row for row in contexts],
            batch_size=self._sequences,
            **(sampling if samples else {}),
        )
        texts = (self.tokenizer.decode(ids, skip_special_tokens=True) for ids in replies)
        return [postprocess_generated_text(text, stops, None) for text in texts]

    @property
    def _model(self) -> Model:
        return _loaded(self._source, **self._placing)


@lru_cache(maxsize=1)
def _loaded(source: Source, **placing: Any) -> Model:
    """Several schedules in turn share the weights."""
    agree_on_model(source, Placement.attached(read_config(source), **placing))
    return load(source, **placing)

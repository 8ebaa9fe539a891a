"""A looped model as a back end of lm-evaluation-harness."""

import json
import logging
import math
import os
import random
import zlib
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import (
    handle_stop_sequences,
    normalize_gen_kwargs,
    postprocess_generated_text,
)
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from eval.models import AnyModel, InMemory, ModelSource
from eval.prose import loss_on_prose
from eval.store.entries import Loss
from eval.tasks.decoding import Decoding
from jaxloop import Model
from jaxloop.checkpoint.conversation import rendered
from jaxloop.checkpoint.source import Source
from jaxloop.checkpoint.tokenizer import Chat
from jaxloop.engine.requests import Sampler
from jaxloop.errors import InputError, quote, require_integer
from jaxloop.generation import refuse_if_plain, score_each
from jaxloop.placement import Placement
from jaxloop.schedule import Schedule
from jaxloop.utils.terminal import progress_bar

logger = logging.getLogger(__name__)

NAME = "jaxloop"
OVERFLOWED = "[overflowed]"  # what the harness is given in place of a reply that overflowed
_NO_EFFECT = {"repetition_penalty": 1, "num_beams": 1}  # accepted only at these values


@register_model(NAME)
class LoopedLM(TemplateLM):  # type: ignore[misc]
    """A model for `lm_eval.simple_evaluate`, which tokenises and truncates as its `hf` one does.

    Args:
        pretrained: A hub id, a folder or a `jaxloop.Model`.
        loop: The schedule; by default the plain model.
        revision: A branch, tag or commit of a hub id.
        adapter: As in `jaxloop.load`.
        sequences: The most sequences at once; by default as many as memory holds.
        draft: As in `jaxloop.generate`.
        max_length: The most tokens at once; by default the model's context.
        enable_thinking: Whether the chat template lets the model think; by default its choice.
        think_end_token: A text or a token id. A reply is then what follows the last of those.
        tokenizer: A transformers tokenizer, in place of the checkpoint's.
        overflows_are_zeroed: Whether the tasks count an item that overflowed as wrong, as under
            `jaxloop lm-eval`. If not, an overflow among choices raises an `InputError`.
        **placing: `dtype`, `mesh`, `quantize` and `layout`, as in `jaxloop.load`.

    Example:
        >>> LoopedLM(model, "layer:0:1x2").get_model_info()["schedule"]
        'layer:0:1x2'
    """

    def __init__(
        self,
        pretrained: AnyModel,
        loop: str | Schedule | None = None,
        *,
        revision: str | None = None,
        adapter: str | None = None,
        sequences: int | None = None,
        max_length: int | None = None,
        draft: int | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | int | None = None,
        tokenizer: Any = None,
        overflows_are_zeroed: bool = False,
        **placing: Any,
    ) -> None:
        super().__init__()
        if adapter is not None:
            if not isinstance(pretrained, str | os.PathLike | Source):
                raise InputError("An adapter is merged on loading. Give it to jaxloop.load.")
            pretrained = Source.find(pretrained, revision, adapter)
        self._source = ModelSource.of(pretrained, revision, tokenizer)
        self._placing = placing
        config = self._source.config
        self._schedule = Schedule.parse(loop, config)
        self._schedule.require_its_model(self._source.fingerprints)
        self._sequences, self._draft = sequences, draft
        self._seed = zlib.crc32(repr(random.getstate()).encode())  # which the harness has seeded
        context = config.context_length
        self.max_length = require_integer("max_length", max_length or context, most=context)
        self.tokenizer = self._source.tokenizer
        self._thinking = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        is_id = str(think_end_token).isdecimal()
        self._think_end = int(str(think_end_token)) if is_id else think_end_token
        self.chat = Chat(self.tokenizer, raw=True)
        self._overflows_are_zeroed = overflows_are_zeroed
        self._noted: set[str] = set()
        self._stop_ids = self.chat.stop_ids(config.stop_ids)
        if isinstance(self._source, InMemory):
            self._source.placement(placing)  # which refuses another dtype or mesh

    @classmethod
    def create_from_arg_obj(cls, arg_dict: dict[str, Any], additional_config: Any = None) -> Any:
        """Make the back end from the harness's arguments.

        The harness's device is ignored, because it is for PyTorch. So is a batch size of 1, which
        is what the harness passes when none was given.
        """
        size = str((additional_config or {}).get("batch_size"))
        if size.isdecimal() and size != "1":
            arg_dict = {"sequences": int(size), **arg_dict}
        return cls(**{key: value for key, value in arg_dict.items() if key != "trust_remote_code"})

    def set_cache_hook(self, cache_hook: Any) -> None:
        """Mark the harness's cache as this model's, and refuse one that another model has filled.

        The harness keys its cache by the request alone, so a cache can serve only one model.
        """
        model = self._model
        cache = cache_hook.dbdict
        weights = model.quantize or model.dtype.name
        label = (
            f"{self._source.name} as {self._schedule}, in {weights}, to {self.max_length} tokens"
        )
        if self._think_end is not None:
            label += f", after {self._think_end}"
        owner = cache.get(NAME, "another back end") if cache else label
        if owner != label:
            raise InputError(f"That cache holds the results of {owner}. Use another --use_cache.")
        digests = self._source.digests() | self.chat.digests
        digests["config"] = json.dumps(self._source.config.as_json())
        digests["fingerprint"] = self._source.identity(Placement.of(model)).fingerprint
        for part, digest in digests.items():
            if cache.get(f"{NAME} {part}", digest) != digest:
                raise InputError(f"That cache is of a model whose {part} differed. Use a new one.")
        cache.update({NAME: label} | {f"{NAME} {part}": digest for part, digest in digests.items()})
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
        return rendered(
            self.tokenizer,
            chat_history,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **self._thinking,
        )

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:  # unless a chat template has written the first token
            add_special_tokens = not string.startswith(self.tokenizer.decode(self.prefix_token_id))
        return list(
            self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)
        )

    def truncated(self, prompt: list[int], room: int) -> list[int]:
        """The prompt, cut on the left as by the harness's back ends, to leave `room` tokens."""
        if room >= self.max_length:
            raise InputError(f"A continuation of {room + 1:,} tokens passes the context limit.")
        if len(prompt) + room > self.max_length:
            self._note(f"Some prompts are cut on the left, to fit {self.max_length:,} tokens.")
        return prompt[room - self.max_length :]

    def loglikelihood(self, requests: Sequence[Any], **options: Any) -> list[Any]:
        results: list[Any] = super().loglikelihood(requests, **options)
        for request, (score, _) in zip(requests, results, strict=True):
            if score == -math.inf and request.idx and not self._overflows_are_zeroed:
                raise InputError(
                    f"{self._schedule} overflows on {request.task_name}, where the harness would "
                    "take the first choice as its answer. Weaken the loop, or run it with "
                    "`jaxloop lm-eval`, which counts such an item as wrong."
                )
        return results

    def _loglikelihood_tokens(
        self, requests: Sequence[Any], all_prompt: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        """Score requests that are each a key in the cache, a context and a continuation."""
        keys = [key for key, _, _ in requests]
        contexts = [self.truncated(context, len(answer) - 1) for _, context, answer in requests]
        answers = [answer for _, _, answer in requests]
        results: dict[int, tuple[float, bool]] = {}
        with progress_bar("Scoring", len(requests)) as advance:
            for _schedule, ended in score_each(
                self._model,
                contexts,
                answers,
                [self._schedule],
                self._sequences,
                all_prompt=all_prompt,
            ):
                for row, likelihood in ended.items():
                    if math.isfinite(likelihood.log_probability):
                        results[row] = likelihood.log_probability, likelihood.greedy
                    else:  # the harness would take a NaN for the likeliest
                        self._note_overflow([*contexts[row], *answers[row][:-1]])
                        results[row] = -math.inf, False
                    if keys[row] is not None:
                        self.cache_hook.add_partial("loglikelihood", keys[row], results[row])
                advance(len(ended))
        return [results[row] for row in range(len(requests))]

    def _note_overflow(self, ids: list[int]) -> None:
        refuse_if_plain(self._model, self._schedule, ids, "a request")
        self._note(
            f"{self._schedule} overflows on some requests, which get the reply {OVERFLOWED} or a "
            "log-likelihood of -inf."
        )

    def _note(self, notice: str) -> None:
        """Log a warning, unless it has been logged before."""
        if notice not in self._noted:
            logger.warning("%s", notice)
            self._noted.add(notice)

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        windows = []
        owners = []  # the index of each window's request
        for index, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1):
                owners.append(index)
                windows.append((None, *make_disjoint_window(window)))
        scores = self._loglikelihood_tokens(windows, all_prompt=True)  # as in the loss on prose
        totals = [0.0] * len(requests)
        for owner, (score, _greedy) in zip(owners, scores, strict=True):
            totals[owner] += score
        return totals

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        """Generate the replies. A request's `args` are its prompt and its generation options."""
        rows_by_options = defaultdict(list)
        for row, request in enumerate(requests):
            rows_by_options[repr(request.args[1])].append(row)
        replies = {}
        with progress_bar("Generating", len(requests)) as advance:
            for rows in rows_by_options.values():
                decoding = self.decoding(requests[rows[0]].args[1])
                encoded = (self.prompt_ids(requests[row].args[0]) for row in rows)
                prompts = [self.truncated(ids, decoding.token_limit) for ids in encoded]
                for ended in decoding.replies(
                    self._model,
                    prompts,
                    schedule=self._schedule,
                    seed=[self._seed << 32 | row for row in rows],
                    batch_size=self._sequences,
                    draft=self._draft,
                ):
                    for index, (text, kept, cut_off) in ended.items():
                        row = rows[index]
                        if kept.overflowed:
                            self._note_overflow([*prompts[index], *kept.ids])
                            text = OVERFLOWED
                        replies[row] = text
                        requests[row].cut_off = cut_off  # for the verdict; a reply is only text
                        self.cache_hook.add_partial("generate_until", requests[row].args, text)
                    advance(len(ended))
        return [replies[row] for row in range(len(requests))]

    def decoding(
        self, asked: dict[str, Any], token_limit: int | None = None, more_stops: Sequence[str] = ()
    ) -> Decoding:
        """How to decode under a request's options, with any other limit and more stop strings."""
        options = dict(normalize_gen_kwargs(asked))
        stops = handle_stop_sequences(options.pop("until"), self.tokenizer.eos_token)
        asked_limit = options.pop("max_gen_toks")
        do_sample = options.pop("do_sample")
        sampling = {name: options.pop(name, None) for name in ("temperature", "top_k", "top_p")}
        unknown = {name: value for name, value in options.items() if _NO_EFFECT.get(name) != value}
        if unknown:
            raise InputError(f"The generation options {quote(unknown)} are not supported.")
        token_limit = token_limit or asked_limit
        if token_limit >= self.max_length:
            raise InputError(
                f"A limit of {token_limit:,} tokens (max_gen_toks) leaves no room for a prompt in "
                f"{self.max_length:,}. Lower the token limit, or raise any --max-length."
            )
        stops = [stop for stop in (*stops, *more_stops) if stop]

        def has_stopped(ids: list[int]) -> bool:
            said = self._after_thinking(ids, skip_special_tokens=False)
            return said is not None and any(stop in said for stop in stops)

        def text(ids: list[int]) -> str:
            said = self._after_thinking(ids, skip_special_tokens=True)
            said = self.tokenizer.decode(ids, skip_special_tokens=True) if said is None else said
            return str(postprocess_generated_text(said, stops, None))

        sampler = Sampler.of(**sampling) if do_sample else Sampler()
        return Decoding(token_limit, sampler, self._stop_ids, has_stopped, text)

    def prompt_ids(self, text: str) -> list[int]:
        return self.tok_encode(text) or [self.prefix_token_id]

    def _after_thinking(self, ids: list[int], *, skip_special_tokens: bool) -> str | None:
        """A reply's text after the last `think_end_token`, or None while that is still awaited."""
        decode = partial(self.tokenizer.decode, skip_special_tokens=skip_special_tokens)
        end = self._think_end
        if isinstance(end, int):
            if end not in ids:
                return None
            start = len(ids) - ids[::-1].index(end)
            return str(decode(ids[start:])).lstrip()
        text: str = decode(ids)
        if not end:
            return text
        return text.rpartition(end)[2].lstrip() if end in text else None

    def loss_on_prose(self, schedules: Sequence[Schedule]) -> list[Loss]:
        return loss_on_prose(self._model, self.chat, schedules)

    @property
    def _model(self) -> Model:
        if isinstance(self._source, InMemory):
            return self._source.model
        return _loaded(self._source, **self._placing)


@lru_cache(maxsize=1)
def _loaded(source: ModelSource, **placing: Any) -> Model:
    """Load the model, and keep the last one so that several schedules in turn share its weights."""
    source.identity(source.placement(placing))  # refuses hosts whose weights differ
    return source.load(placing)

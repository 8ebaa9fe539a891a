"""transformers' side: the same layers repeated, each with its own cache slot, at its best."""

import copy
import functools
import statistics
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, CompileConfig, GenerationConfig, StaticCache

from benchmarks.work import JOB, Pass, Result, Settings, resident_bytes
from eval.store.entries import Record
from eval.store.folder import RunFolder
from jaxloop import load_tokenizer
from jaxloop.checkpoint.tokenizer import Chat

# How far below the reference's best a chosen token's logit may be, in standard deviations of the
# logits. A near tie can flip, but a token of another model lies several below.
TOLERANCE = {"float32": 0.001, "bfloat16": 0.5, "int8": 0.5, "int4": 2.0}

# That argument's new name is unknown to the oldest transformers that jaxloop supports.
warnings.filterwarnings("ignore", "`past_key_values` is deprecated", FutureWarning)


def device_of(settings: Settings) -> str:
    return "cuda" if settings.platform == "gpu" else "cpu"


def wait(settings: Settings) -> None:
    if settings.platform == "gpu":
        torch.cuda.synchronize()


class Peer:
    def __init__(self, settings: Settings, *, compiled: bool) -> None:
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans again for each length of the cache
        torch._dynamo.config.recompile_limit = 64  # or later shapes would run uncompiled
        self.settings, self.compiled = settings, compiled
        self.side = "transformers, compiled" if compiled else "transformers, eager"
        dtype = getattr(torch, settings.dtype)
        plain = AutoModelForCausalLM.from_pretrained(settings.model, dtype=dtype)
        plain.generation_config = GenerationConfig()  # without the checkpoint's sampling
        self.plain = plain.to(device_of(settings)).eval().requires_grad_(False)
        self.looped = repeated(self.plain, settings.schedule.path)
        if compiled and settings.platform != "gpu":  # on a GPU `generate` does this by itself
            for model in (self.plain, self.looped):
                _compile_decoding(model)
        self._caches: dict[tuple[int, int, int], StaticCache] = {}
        if not compiled:
            self.generate(self.looped, [[0] * 8], 4)  # torch's own start is not timed

    def generate(
        self,
        model: Any,
        prompts: Sequence[list[int]],
        token_limit: int,
        stop_ids: Sequence[int] = (),
    ) -> tuple[list[list[int]], float, float]:
        """The new tokens, the seconds in all, and those after the prefill."""
        width = max(map(len, prompts))
        padded = [[-1] * (width - len(prompt)) + prompt for prompt in prompts]
        ids = torch.tensor(padded, device=model.device)
        prefilled: list[float] = []

        def clock(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            if not prefilled:
                wait(self.settings)
                prefilled.append(perf_counter())
            return scores

        static = self._static(model, len(prompts), width + token_limit) if self.compiled else {}
        started = perf_counter()
        tokens = model.generate(
            ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            max_new_tokens=token_limit,
            eos_token_id=list(stop_ids) or None,
            pad_token_id=stop_ids[0] if stop_ids else 0,
            logits_processor=[clock],
            **static,
        )[:, width:].tolist()
        ended = perf_counter()
        return tokens, ended - started, ended - prefilled[0]

    def _static(self, model: Any, batch: int, capacity: int) -> dict[str, Any]:
        """The arguments that make `generate` compile, with a static cache.

        A shape keeps its cache, or its CUDA graphs would be recorded again in the timed run.
        """
        new = StaticCache(config=model.config, max_cache_len=capacity)
        cache = self._caches.setdefault((id(model), batch, capacity), new)
        cache.reset()
        return {"past_key_values": cache, "compile_config": CompileConfig(dynamic=False)}

    def result(self, work: str, runs: list[tuple[float, float]]) -> Result:
        """The result of these runs, each given as its whole time and the time to report.

        If the model is compiled, the first run only warms up.
        """
        timed = runs[1:] if self.compiled else runs
        result = Result(work, self.side, [figure for _, figure in timed])
        if self.compiled:
            warm = statistics.median(whole for whole, _ in timed)
            result.compile_seconds = max(0, runs[0][0] - warm)
        on_gpu = self.settings.platform == "gpu"
        result.peak_bytes = torch.cuda.max_memory_allocated() if on_gpu else resident_bytes()
        return result

    def check(self, work: Pass, result: Result) -> Result:
        """Score the result's tokens with one uncached pass of the looped model."""
        prompts = work.checked(work.prompts(self.settings.config))
        rows = [prompt + reply for prompt, reply in zip(prompts, result.replies, strict=True)]
        ids = torch.tensor(rows, device=self.looped.device)
        logits = self.looped(ids[:, :-1], logits_to_keep=work.new_tokens, use_cache=False).logits
        logits = logits.float()
        chosen = logits.gather(-1, ids[:, work.prompt :, None])[..., 0]
        gap = float(((logits.amax(-1) - chosen) / logits.std(-1)).max())
        result.agrees = gap <= TOLERANCE[self.settings.quantize or self.settings.dtype]
        result.check = f"{chosen.numel()} tokens, gap {gap:.2g}"
        return result


def passes(settings: Settings, compiled: bool, ours: Sequence[Result]) -> Iterator[Result]:
    """Check and yield the results in `ours`, and then transformers' own."""
    peer = Peer(settings, compiled=compiled)
    warm_ups = 1 if compiled else 0
    works = {work.name: work for work in settings.passes}
    yield from (peer.check(works[result.work], result) for result in ours)
    for work in works.values():
        runs = []
        for _ in range(settings.repeats + warm_ups):
            prompts = work.prompts(settings.config)
            replies, whole, decoding = peer.generate(peer.looped, prompts, work.new_tokens)
            runs.append((whole, decoding / (work.new_tokens - 1) if work.new_tokens > 1 else whole))
        result = peer.result(work.name, runs)
        result.replies = work.checked(replies)
        yield peer.check(work, result)


def job(settings: Settings, compiled: bool, folder: Path) -> Iterator[Result]:
    """Time generation alone, on the prompts in jaxloop's run folder, with a batch for each cell."""
    assert settings.model is not None
    peer = Peer(settings, compiled=compiled)
    chat = Chat(load_tokenizer(settings.model))
    cells = _read_cells(settings, chat, folder)
    stops = settings.config.stop_ids
    warm_ups = 1 if compiled else 0
    runs = []
    for _ in range(1 + warm_ups):
        seconds = 0.0
        equal, begin_alike = [], []
        for cell in cells:
            model = peer.looped if cell.looped else peer.plain
            replies, whole, _ = peer.generate(model, cell.prompts, cell.token_limit, stops)
            seconds += whole
            for reply, ours in zip(replies, cell.replies, strict=True):
                ids = [token for token in reply if token not in stops]
                equal.append(ours == chat.decode(ids))
                begin_alike.append(ours.startswith(chat.decode(ids[:1])))
        runs.append((seconds, seconds))
    result = peer.result(JOB, runs)
    # In bfloat16 or int8 one flipped tie changes the rest of a reply.
    exact = settings.dtype == "float32" and not settings.quantize
    result.agrees = all(equal) if exact else statistics.fmean(begin_alike) > 0.5
    result.check = f"{sum(equal)} of {len(equal)} replies equal"
    yield result


def repeated(plain: Any, path: Sequence[int]) -> Any:
    """A model with a layer for each step, which shares its weights with `plain`."""
    shared = {id(parameter): parameter for parameter in plain.parameters()}
    looped = copy.deepcopy(plain, dict(shared))
    shared = {**shared, id(looped.config): looped.config}
    layers = [copy.deepcopy(looped.model.layers[index], dict(shared)) for index in path]
    for slot, layer in enumerate(layers):
        layer.self_attn.layer_idx = slot
    looped.model.layers = torch.nn.ModuleList(layers)
    looped.config.num_hidden_layers = len(path)
    if getattr(looped.config, "layer_types", None):
        looped.config.layer_types = [looped.config.layer_types[index] for index in path]
    return looped


def _compile_decoding(model: Any) -> None:
    eager = model.forward
    compiled = torch.compile(model.forward, dynamic=False)

    @functools.wraps(eager)
    def forward(input_ids: torch.Tensor, **inputs: Any) -> Any:
        return (compiled if input_ids.shape[1] == 1 else eager)(input_ids, **inputs)

    model.forward = forward


class _JobCell(NamedTuple):
    """One method at one length of the counting job, as jaxloop's run folder has it."""

    looped: bool
    token_limit: int
    prompts: list[list[int]]
    replies: list[str]


def _read_cells(settings: Settings, chat: Chat, folder: Path) -> list[_JobCell]:
    groups: defaultdict[tuple[str, int | None], list[Record]] = defaultdict(list)
    for record in RunFolder(folder).records():
        groups[record.method, record.length].append(record)
    return [
        _JobCell(
            looped=method == str(settings.schedule),
            token_limit=settings.job_token_limits[method],
            prompts=[chat.encode(record.prompt) for record in records],
            replies=[record.reply for record in records],
        )
        for (method, _), records in groups.items()
    ]

"""`python -m benchmarks.widths`: decoding at each width of weights, and with drafts, on a CPU."""

import json
import os
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

import jaxloop
from jaxloop.checkpoint.loading import load_compact
from jaxloop.checkpoint.source import Source
from jaxloop.commands.app import run_alone
from jaxloop.utils.terminal import print_figures

Prompts = list[list[int]]
Replies = Callable[[Prompts, int], tuple[Prompts, float, float]]  # with prefill's and decoding's s

_BENCH = "llama-batched-bench"
_CHAIN_TOKENS = 128
_RANDOM = np.random.default_rng(0).integers(1000, size=(16, 512))


def command(
    model: Annotated[str, Argument(metavar="SOURCE", help="A checkpoint in bfloat16.")],
    chains: Annotated[Path, Option(metavar="FILE", help="Questions, in GSM8K's JSON Lines.")],
    questions: Annotated[int, Option(metavar="N", min=1, help="How many of them.")] = 4,
    gguf: Annotated[
        list[Path] | None, Option(metavar="FILE", help=f"The model for {_BENCH}. Repeat it.")
    ] = None,
    only_chains: Annotated[bool, Option("--only-chains", help="Time only the drafts.")] = False,
) -> None:
    """Time the plain model beside transformers. Only the rows that say so have drafts."""
    source, tokenizer = Source.find(model), jaxloop.load_tokenizer(model)
    asked = [json.loads(line)["question"] for line in chains.read_text().splitlines()[:questions]]
    turns = [[{"role": "user", "content": f"{text}\nThink step by step."}] for text in asked]
    prompts = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)

    rows: list[list[str]] = []
    if not only_chains:
        for name, load in {
            "float32": partial(jaxloop.load, model),
            "16 bits": partial(load_compact, source),
            "int8": partial(load_compact, source, quantize="int8"),
            "int4": partial(load_compact, source, quantize="int4"),
        }.items():
            rows.append([f"jaxloop, {name}", *_passes(partial(_ours, load(), draft=0))])
        for dtype in ("float32", "bfloat16"):
            rows.append([f"transformers, {dtype}", *_passes(_theirs(model, dtype))])
        for path in gguf or ():
            rows.append([f"llama.cpp, {path.stem}", *_passes(partial(_llama_cpp, path))])
        print_figures(["side", "1 row, a token", "16 rows, a token", "prefill of 512"], [rows])

    ours = partial(_ours, load_compact(source), batch_size=1)
    stops = {"stop_ids": [tokenizer.eos_token_id]}
    sides: dict[str, tuple[Replies, Prompts]] = {
        "chains, no drafts": (partial(ours, draft=0, **stops), prompts),
        "chains, drafts": (partial(ours, **stops), prompts),
        "random tokens, no drafts": (partial(ours, draft=0, temperature=1e3), prompts[:1]),
        "random tokens, drafts": (partial(ours, temperature=1e3), prompts[:1]),
    }
    undrafted: dict[str, Prompts] = {}
    rows = []
    for name, (replies, its_prompts) in sides.items():
        found, _, seconds = replies(its_prompts, _CHAIN_TOKENS)
        is_same = undrafted.setdefault(name.split(",")[0], found) == found
        tokens = sum(len(reply) - 1 for reply in found)
        rows.append([name, _ms(seconds / tokens), str(tokens), "yes" if is_same else "NO"])
    if not only_chains:
        chains_found = zip(prompts, undrafted["chains"], strict=True)
        theirs = _theirs(model, "bfloat16")
        runs = [(theirs([prompt], len(reply)), reply) for prompt, reply in chains_found]
        tokens = sum(len(reply) - 1 for _, reply in runs)
        seconds = sum(run[2] for run, _ in runs)
        is_same = all(run[0] == [reply] for run, reply in runs)
        name = "chains, transformers in bfloat16"
        rows.append([name, _ms(seconds / tokens), str(tokens), "yes" if is_same else "no"])
    print_figures(["16 bits, 1 row", "a token", "tokens", "as with no drafts"], [rows])


def _passes(replies: Replies) -> list[str]:
    """The faster of two runs of each work."""

    def runs(rows: int, length: int, token_limit: int) -> np.ndarray:
        prompts = _RANDOM[:rows, :length].tolist()
        return np.asarray(np.min([replies(prompts, token_limit)[1:] for _ in range(2)], axis=0))

    return [_ms(runs(1, 64, 17)[1] / 16), _ms(runs(16, 8, 7)[1] / 6), _ms(runs(1, 512, 1)[0])]


def _ours(
    model: jaxloop.Model, prompts: Prompts, token_limit: int, **options: Any
) -> tuple[Prompts, float, float]:
    clock = jaxloop.Stopwatch()
    options.setdefault("stop_ids", ())
    replies = jaxloop.generate(
        model, prompts, max_new_tokens=token_limit, stopwatch=clock, **options
    )
    return replies, clock.by_work["prefill"], clock.by_work.get("decode", 0.0)


def _theirs(name: str, dtype: str) -> Replies:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).requires_grad_(False)

    def replies(prompts: Prompts, token_limit: int) -> tuple[Prompts, float, float]:
        ids, cache, chosen, times = torch.tensor(prompts), None, [], [perf_counter()]
        for _ in range(token_limit):
            output = model(ids, past_key_values=cache, logits_to_keep=1)
            ids, cache = output.logits.argmax(-1), output.past_key_values
            chosen.append(ids)
            times.append(perf_counter())
        return torch.cat(chosen, 1).tolist(), times[1] - times[0], times[-1] - times[1]

    return replies


def _llama_cpp(gguf: Path, prompts: Prompts, token_limit: int) -> tuple[Prompts, float, float]:
    """Its own benchmark, on random tokens of these sizes. It gives no replies."""
    sizes = {"-npl": len(prompts), "-npp": len(prompts[0]), "-ntg": max(1, token_limit - 1)}
    flags = {"-m": gguf, "-c": 1024, "-t": os.cpu_count(), "--output-format": "jsonl", **sizes}
    words = [str(word) for flag in flags.items() for word in flag]
    times = json.loads(subprocess.run([_BENCH, *words], capture_output=True, check=True).stdout)
    return [], times["t_pp"], times["t_tg"]


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:,.1f} ms"


if __name__ == "__main__":
    run_alone(command, "python -m benchmarks.widths", "")

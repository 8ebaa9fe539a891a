"""`python -m benchmarks.chores`: work other than greedy decoding, beside its peer, on a CPU."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import numpy as np
from typer import Argument

import jaxloop
from jaxloop.checkpoint.loading import load_compact
from jaxloop.checkpoint.source import Source
from jaxloop.commands.app import run_alone
from jaxloop.generation import score_each
from jaxloop.utils.terminal import print_figures

Chores = dict[str, Callable[[], Any]]

_RANDOM = np.random.default_rng(0)
_PROMPTS = _RANDOM.integers(1000, size=(4, 100)).repeat(4, axis=0)  # each with four choices
_CHOICES = _RANDOM.integers(1000, size=(16, 5))
_LONG = _RANDOM.integers(1000, size=(1, 4000))
_SEARCHED = np.s_[::4, -50:]  # of the prompts and the choices
_LOOPS = [f"block:{start}%:{start + 20}%x2" for start in range(10, 80, 10)]
_SAMPLING: dict[str, Any] = {"max_new_tokens": 32, "temperature": 0.7, "top_p": 0.9}
_WORKS = {
    "score": "scoring 4 choices for each of 4 prompts of 100 tokens",
    "sample": "sampling 32 tokens with top_p",
    "search": f"a search of {len(_LOOPS)} loops on 4 prompts of 50 tokens",
    "long": "a prompt of 4,000 tokens",
}


def command(
    model: Annotated[str, Argument(metavar="SOURCE", help="A checkpoint in bfloat16.")],
) -> None:
    """Time each work beside transformers, and an export beside mergekit.

    A time is that of a second run. The long prompt and the export run once, with all they compile.
    """
    sides: dict[str, Callable[[], Chores]] = {
        "jaxloop, 16 bits": lambda: _ours(load_compact(Source.find(model))),
        "jaxloop, bfloat16": lambda: _ours(jaxloop.load(model, dtype="bfloat16")),
        "transformers, float32": partial(_theirs, model, "float32"),
        "transformers, bfloat16": partial(_theirs, model, "bfloat16"),
    }
    rows = [[work] for work in _WORKS.values()]
    for side in sides.values():
        chores = side()
        for row, name in zip(rows, _WORKS, strict=True):
            if name != "long":
                chores[name]()
            row.append(_timed(chores[name]))
    print_figures(["work", *sides], [rows])

    with tempfile.TemporaryDirectory() as scratch:
        ours, theirs = Path(scratch, "ours"), Path(scratch, "theirs")
        programs = Path(sys.executable).parent
        export = [programs / "jaxloop", "export", ours, "--model", model, "--loop", _LOOPS[3]]
        merge = [programs / "mergekit-yaml", ours / "mergekit_config.yml", theirs]
        run = partial(subprocess.run, capture_output=True, check=True)
        times = [_timed(partial(run, words)) for words in (export, merge)]
    print_figures(["work", "jaxloop", "mergekit"], [[["an export, as a whole process", *times]]])


def _ours(model: jaxloop.Model) -> Chores:
    loops = [jaxloop.Schedule.parse(loop, model.config) for loop in _LOOPS]
    searched = _PROMPTS[_SEARCHED].tolist(), _CHOICES[_SEARCHED].tolist()
    short = _PROMPTS[:1, :8].tolist()
    return {
        "score": partial(jaxloop.score, model, _PROMPTS.tolist(), _CHOICES.tolist()),
        "sample": partial(jaxloop.generate, model, short, stop_ids=(), **_SAMPLING),
        "search": lambda: list(score_each(model, *searched, loops)),
        "long": partial(jaxloop.generate, model, _LONG.tolist(), max_new_tokens=1),
    }


def _theirs(name: str, dtype: str) -> Chores:
    import torch
    from transformers import AutoModelForCausalLM

    from benchmarks.peer import repeated

    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).requires_grad_(False)
    paths = [jaxloop.Schedule.parse(loop, model.config.num_hidden_layers).path for loop in _LOOPS]
    looped = [repeated(model, path) for path in paths]
    texts = torch.tensor(np.hstack([_PROMPTS, _CHOICES]))
    searched = torch.tensor(np.hstack([_PROMPTS[_SEARCHED], _CHOICES[_SEARCHED]]))

    def scored(model: Any, ids: Any) -> Any:
        return model(ids[:, :-1], logits_to_keep=5, use_cache=False).logits.float().log_softmax(-1)

    sampling = _SAMPLING | {"min_new_tokens": 32, "do_sample": True, "top_k": 0}
    return {
        "score": partial(scored, model, texts),
        "sample": partial(model.generate, texts[:1, :8], **sampling),
        "search": lambda: [scored(loop, searched) for loop in looped],
        "long": partial(model, torch.tensor(_LONG), logits_to_keep=1),
    }


def _timed(chore: Callable[[], Any]) -> str:
    started = perf_counter()
    chore()
    return f"{perf_counter() - started:.1f} s"


if __name__ == "__main__":
    run_alone(command, "python -m benchmarks.chores", "")

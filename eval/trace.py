"""What each step of a schedule does to the hidden state of a prompt's last token."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from eval.experiment import Experiment
from eval.report import Report
from eval.runner import Out, Runner
from eval.runs.folder import Trace
from eval.tasks import PLACEHOLDER, Item, Task
from jaxloop import Model
from jaxloop.checkpoint.source import Source
from jaxloop.checkpoint.tokenizer import Chat
from jaxloop.defaults import DEFAULT_LOOP
from jaxloop.errors import InputError, require_list
from jaxloop.model.decoder import head
from jaxloop.runtime.hosts import to_host
from jaxloop.runtime.sharding import on_mesh
from jaxloop.schedule import Schedule

_TOKENS = 3


@dataclass(frozen=True)
class Prompt(Task):
    text: str

    @property
    def settings(self) -> dict[str, Any]:
        return {"text": self.text}

    def items(self, length: None) -> Iterator[Item]:
        yield Item(0, None, self.text, "")


def prepare(
    prompt: str, model: str | os.PathLike[str] | Source, loops: Sequence[str] = (), **options: Any
) -> Experiment:
    """The plain model comes first. `options` are `revision` and `raw`."""
    if not prompt:
        raise InputError("The prompt is empty.")
    loops = ["none", *(require_list("loops", loops) or [DEFAULT_LOOP])]
    options |= {"prompt": PLACEHOLDER, "max_new_tokens": 1}
    return Experiment.prepare(Prompt(prompt), model, methods=["loop"], loops=loops, **options)


def trace(experiment: Experiment, out: Out = None, **placing: Any) -> Report:
    (item,), chat = experiment.items(None), experiment.chat
    ids = chat.encode(chat.prompt(item.input))  # as it was typed, with any space at its end
    with Runner(experiment, None, placing).opened(experiment, out, "trace") as run:
        run.begin()
        held = {each.schedule for each in run.read(Trace)}
        for name, schedule in (cell.method for cell in experiment.cells):
            if name not in held:
                run.append(_traced(run.runner.model, chat, ids, schedule))
        return run.finish()


def _traced(model: Model, chat: Chat, ids: list[int], schedule: Schedule) -> Trace:
    hidden = model.hidden_states(np.array([ids]), schedule=schedule)
    with on_mesh(model.mesh):
        states, (chances, likeliest) = to_host(_last_token(model, hidden))
    states = np.where(np.isfinite(states), states, np.nan).astype(float)
    norm, latest, drift = np.linalg.norm(states, axis=1), dict[int, int](), list[Any]([np.nan])
    for at, layer in enumerate(schedule.path, 1):
        drift.append(
            np.linalg.norm(states[at] - states[latest[layer]]) if layer in latest else np.nan
        )
        latest[layer] = at
    cosine = np.sum(states[1:] * states[:-1], axis=1) / np.maximum(norm[1:] * norm[:-1], 1e-30)
    return Trace(
        str(schedule),
        [None, *schedule.path],
        _defined(norm),
        [None, *_defined(np.linalg.norm(np.diff(states, axis=0), axis=1))],
        [None, *_defined(cosine)],
        _defined(drift),
        [
            [(chat.token(token), p) for token, p in zip(*row, strict=True) if p > 0]
            for row in zip(likeliest.tolist(), chances.tolist(), strict=True)
        ],
    )


@jax.jit
def _last_token(model: Model, hidden: jax.Array) -> tuple[jax.Array, Any]:
    def likeliest(state: jax.Array) -> Any:
        return jax.lax.top_k(jax.nn.softmax(head(model, state[None, None])[0, 0]), _TOKENS)

    return hidden[:, 0, -1], jax.lax.map(likeliest, hidden[:, 0, -1])


def _defined(values: Any) -> list[float | None]:
    return [None if np.isnan(value) else float(value) for value in values]

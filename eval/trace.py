"""What each step of a schedule does to the hidden state of a prompt's last token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from eval.execution.run import Out, Runner
from eval.experiment import Experiment
from eval.methods import resolve_methods
from eval.models import AnyModel
from eval.naming import Naming
from eval.report import Report
from eval.runner import finish
from eval.store.entries import Trace, by_name
from eval.tasks import Item, Task
from eval.tasks.templates import PLACEHOLDER
from jaxloop import Model
from jaxloop.checkpoint.tokenizer import Chat
from jaxloop.devices.hosts import to_host
from jaxloop.devices.sharding import on_mesh
from jaxloop.errors import InputError
from jaxloop.generation import refuse_if_plain
from jaxloop.model.forward import chosen_experts, head
from jaxloop.model.step_table import StepTable
from jaxloop.schedule import Schedule

_TOKENS = 3  # how many of the likeliest tokens the logit lens shows at each step


@dataclass(frozen=True)
class _OnePrompt(Task):
    """A task whose one item is the prompt to trace."""

    text: str

    @property
    def name(self) -> str:
        return "prompt"

    @property
    def settings(self) -> dict[str, Any]:
        return {"text": self.text}

    def items(self, length: None) -> Iterator[Item]:
        yield Item(0, None, self.text, "")


def prepare(
    prompt: str, model: AnyModel, loops: Sequence[str | Schedule] = (), **options: Any
) -> Experiment:
    """Check a prompt and some schedules for `trace`.

    Args:
        prompt: What the user says to the model.
        model: A hub id, a folder or a `jaxloop.Model`.
        loops: The schedules to trace after the plain model; by default `layer:25%:50%x2`.
        **options: `revision`, `raw` and `tokenizer`, as in `Experiment.prepare`.

    Returns:
        The experiment to give to `trace`.

    Example:
        >>> [cell.method.name for cell in prepare("Hello", model, ["model:x2"]).cells]
        ['none', 'model:x2']
    """
    if not prompt:
        raise InputError("The prompt is empty.")
    options |= {"prompt": PLACEHOLDER, "max_new_tokens": 1}
    looped = Experiment.prepare(_OnePrompt(prompt), model, methods=["loop"], loops=loops, **options)
    schedules: list[str | Schedule] = [
        Schedule.parse(None, looped.config),
        *(loops or [looped.config.stack.default_loop]),
    ]
    return looped.of(resolve_methods(["loop"], schedules, looped.config.stack))


def trace(experiment: Experiment, out: Out = None, **placing: Any) -> Report:
    """Record the last token's norm, change and logit lens at every step of each schedule.

    Args:
        experiment: From `prepare`.
        out: The run folder, as in `eval.runner.run`.
        **placing: `dtype`, `mesh`, `quantize` and `layout`, as in `jaxloop.load`.

    Returns:
        The report, whose verdict says whether each loop settles or blows up.

    Example:
        >>> trace(prepare("Hello", model, ["model:x2"]), "traced").page.name
        'report.html'
    """
    (item,) = experiment.items(None)
    chat = experiment.chat
    ids = chat.encode(chat.prompt(item.input))  # as it was typed, with any space at its end
    with Runner(experiment, None, placing).opened(experiment, out, "trace") as run:
        run.begin((), Naming.of([cell.method for cell in experiment.cells]))
        run.compute_missing(
            Trace,
            by_name(cell.method.schedule for cell in experiment.cells),
            lambda lacking: ([_traced(run.runner.model, chat, ids, loop)] for loop in lacking),
        )
        return finish(run)


def _traced(model: Model, chat: Chat, ids: list[int], schedule: Schedule) -> Trace:
    types = np.ones((1, len(ids)), bool) if model.config.is_prefix_lm else None
    hidden = model.hidden_states(np.array([ids]), schedule=schedule, token_type_ids=types)
    with on_mesh(model.mesh):
        states, (chances, likeliest) = to_host(_last_token(model, hidden))
    if not np.isfinite(chances[-1]).all():
        refuse_if_plain(model, schedule, ids, "this prompt")
    states = np.where(np.isfinite(states), states, np.nan).astype(float)
    norm = np.linalg.norm(states, axis=1)
    drift: list[Any] = [np.nan]
    last_step: dict[int, int] = {}  # a layer -> the step at which it last ran
    for step, layer in enumerate(schedule.path, 1):
        if layer in last_step:
            drift.append(np.linalg.norm(states[step] - states[last_step[layer]]))
        else:
            drift.append(np.nan)
        last_step[layer] = step
    cosine = np.sum(states[1:] * states[:-1], axis=1) / np.maximum(norm[1:] * norm[:-1], 1e-30)
    readouts = readout_change = None
    if schedule.repeated_layers and schedule.repeated_unit:
        logits = model.readouts(np.array([ids]), schedule=schedule, token_type_ids=types)
        with on_mesh(model.mesh):
            ranked, divergences = to_host(_last_readouts(logits))
        readouts, readout_change = _named(chat, *ranked), [None, *_defined(divergences)]
    return Trace(
        schedule=str(schedule),
        layers=[None, *schedule.path],
        norm=_defined(norm),
        change=[None, *_defined(np.linalg.norm(np.diff(states, axis=0), axis=1))],
        cosine=[None, *_defined(cosine)],
        drift=_defined(drift),
        tokens=_named(chat, chances, likeliest),
        rerouted=[None, *_rerouted(model, ids, schedule)] if model.config.num_experts else None,
        readouts=readouts,
        readout_change=readout_change,
    )


def _named(chat: Chat, chances: np.ndarray, tokens: np.ndarray) -> list[list[tuple[str, float]]]:
    """Each row's tokens as text, with their probabilities."""
    rows = map(zip, tokens.tolist(), chances.tolist())
    return [[(chat.token(token), chance) for token, chance in row if chance > 0] for row in rows]


@jax.jit
def _last_readouts(logits: jax.Array) -> tuple[Any, jax.Array]:
    """Each readout's likeliest last tokens, and each one's KL divergence from the one before."""
    scores = jax.nn.log_softmax(logits[:, 0, -1])
    divergences = (jnp.exp(scores[1:]) * (scores[1:] - scores[:-1])).sum(axis=-1)
    return jax.lax.top_k(jnp.exp(scores), _TOKENS), divergences


def _rerouted(model: Model, ids: list[int], schedule: Schedule) -> Iterator[float | None]:
    """For each repeat of a layer, the share of tokens whose experts differ from its first run's."""
    with on_mesh(model.mesh):
        chosen = np.sort(to_host(chosen_experts(model, np.array([ids]), StepTable.of(schedule))))
    for step, layer in enumerate(schedule.path):
        first = schedule.path.index(layer)
        yield float((chosen[step] != chosen[first]).any(axis=-1).mean()) if first < step else None


@jax.jit
def _last_token(model: Model, hidden: jax.Array) -> tuple[jax.Array, Any]:
    def logit_lens(state: jax.Array) -> Any:
        return jax.lax.top_k(jax.nn.softmax(head(model, state[None, None])[0, 0]), _TOKENS)

    return hidden[:, 0, -1], jax.lax.map(logit_lens, hidden[:, 0, -1])


def _defined(values: Any) -> list[float | None]:
    return [None if np.isnan(value) else float(value) for value in values]

"""Ways to watch the engine: the programs that it runs, and the logits that it chooses from."""

import inspect
import math
import re
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, ClassVar, NamedTuple
from unittest.mock import patch

import jax
import numpy as np

from jaxloop import generate
from jaxloop.engine.device import signature
from jaxloop.engine.requests import Text
from jaxloop.engine.sampling import SamplingBatch
from jaxloop.engine.stopwatch import Stopwatch
from jaxloop.generation import score_each
from jaxloop.training import gradients
from jaxloop.training.batches import TrainingBatch, Tree
from jaxloop.utils.sizes import bucket

# XLA's defaults, which conftest turns off for speed. Any check of memory or copies needs them.
OPTIMISED = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}
if jax.__version_info__ < (0, 11):
    OPTIMISED["xla_cpu_use_fusion_emitters"] = True


class Call(NamedTuple):
    name: str
    lowered: Any
    arguments: dict  # by name
    result: Any

    @property
    def program(self):
        return self.lowered.compile(OPTIMISED)


class Recorder(Stopwatch):
    def __init__(self):
        super().__init__()
        self.calls, self._lowered = [], {}

    def run(self, function, *arguments, **static):
        key = signature(function, arguments, static)
        if key not in self._lowered:
            self._lowered[key] = function.lower(*arguments, **static), inspect.signature(function)
        lowered, declared = self._lowered[key]
        result = super().run(function, *arguments, **static)
        by_name = dict(zip(declared.parameters, arguments, strict=False))
        self.calls.append(Call(function.__name__, lowered, by_name, result))
        return result

    def named(self, name):
        return [call for call in self.calls if call.name == name]

    def distinct(self, name, argument):
        """The values of an argument, once each, though several calls may have taken them."""
        values = [call.arguments[argument] for call in self.named(name)]
        return list({id(value): value for value in values}.values())

    @property
    def chunks(self):
        return [inputs.chunk for inputs in self.distinct("prefill", "inputs")]

    @property
    def prefilled(self):
        """The tokens of all chunks, without their padding."""
        return sum(np.count_nonzero(chunk.ends) for chunk in self.chunks)

    @property
    def rows(self):
        """Of each decoding step, over all replicas."""
        return [call.arguments["cursor"].tokens.size for call in self.named("advance")]

    @property
    def decoded_caches(self):
        """The slots that the last decoding step used."""
        last_start = max(at for at, call in enumerate(self.calls) if call.name == "start")
        stages = [call for call in self.calls[last_start:] if call.name == "decode"]
        return [cache for call in stages for cache in call.result[1]]


def assert_cache_stays_in_place(recorder):
    """In the optimised programs, a slot of the KV cache is only ever updated."""
    size = recorder.decoded_caches[0].keys.size
    for name in ("write_pages", "decode"):
        text = recorder.named(name)[-1].program.as_text()
        shapes = re.findall(r"= \w+\[([\d,]+)\]\S* ([\w-]+)\(", text)
        whole = {op for dims, op in shapes if math.prod(map(int, dims.split(","))) == size}
        assert whole & {"dynamic-update-slice", "scatter"}
        assert not whole & {"copy", "convert", "transpose"}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Spy(SamplingBatch):
    """Being of another type, it gets programs of its own."""

    seen: ClassVar[list] = []

    def choose(self, logits, _step=0):
        jax.debug.callback(self.seen.append, logits[0, 0], ordered=True)
        return logits.argmax(-1)


def reply_and_logits(model, prompt, schedule, token_limit):
    """A greedy reply, and the logits from the prefill and from each decoding step."""
    _Spy.seen.clear()
    with patch("jaxloop.engine.device.SamplingBatch", _Spy):
        (reply,) = generate(
            model, [prompt], schedule=schedule, max_new_tokens=token_limit, stop_ids=()
        )
    jax.effects_barrier()
    return reply, np.array(_Spy.seen)


def likelihoods(model, prompts, ends, schedules, *options, **named):
    """By schedule, the result of each pair in order. Each must come exactly once."""
    found = {schedule: [] for schedule in schedules}
    for schedule, ended in score_each(model, prompts, ends, schedules, *options, **named):
        found[schedule] += ended.items()
    in_order = {schedule: sorted(pairs, key=itemgetter(0)) for schedule, pairs in found.items()}
    assert all([row for row, _ in pairs] == [*range(len(prompts))] for pairs in in_order.values())
    return {schedule: [result for _, result in pairs] for schedule, pairs in in_order.items()}


def totals(results):
    return [result.log_probability for result in results]


def training_batch(prompts, continuations, replicas=1):
    pairs = zip(map(np.int32, prompts), map(np.int32, continuations), strict=True)
    tree = Tree({row: Text.of(*pair, as_reply=True) for row, pair in enumerate(pairs)}, replicas)
    longest = max(len(text.tokens) for text in tree.texts.values())
    return TrainingBatch.of(tree, (bucket(tree.size), bucket(tree.reads)), longest)


@jax.jit
def loss_and_gradient(model, batch, table, scales):
    """With respect to the scales of a table's steps."""
    learned = {"scales": scales}
    loss, gradient = gradients.loss_and_gradient(model, batch, gradients.Backprop(table), learned)
    return loss, gradient["scales"]

"""The checks: a small random model, something for it to do, and its distance from the reference."""

from collections import ChainMap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np

from jaxloop.check.random_store import random_model
from jaxloop.check.reference import Reference, softmax
from jaxloop.checkpoint.fingerprint import host_tensors
from jaxloop.devices import backend
from jaxloop.devices.hosts import to_host
from jaxloop.devices.sharding import data_size
from jaxloop.engine.stopwatch import Stopwatch
from jaxloop.generation.generating import generate
from jaxloop.generation.scoring import as_texts, checked_pairs, score
from jaxloop.model.config import Config, Quantization
from jaxloop.model.decoder import Model
from jaxloop.model.variants import Hybrid
from jaxloop.placement import Placement
from jaxloop.schedule import Schedule
from jaxloop.training.batches import training_batches
from jaxloop.training.gradients import gradient_of_scales

LOOP = "layer:1:2x2"
PATH = (0, 1, 1)  # the layers that `LOOP` runs, spelt out for the reference
DENSE = Config(
    vocab_size=512,
    hidden_size=128,
    intermediate_size=256,
    num_layers=2,
    num_heads=4,
    num_kv_heads=2,
    head_dim=128,
    attention_scale=0.15,  # sharper than usual, so that a wrong key or value shows
)
SLIDING = replace(DENSE, sliding_window=70, sliding_layers=(1,))
EXPERTS = replace(DENSE, intermediate_size=128, num_experts=4, experts_per_token=2)
WIDE_HEADS = replace(DENSE, num_heads=2, num_kv_heads=1, head_dim=256, attention_scale=0.1)
HYBRID = replace(  # as Qwen3.5, and it is the layer with linear attention that loops
    DENSE,
    variant=Hybrid((1,), key_heads=2, value_heads=4, key_dim=32, value_dim=32, conv_size=4),
    attention_scale=None,  # or rounding errors grow near the tolerance
    qk_norm=True,
    qkv_bias=False,
    norms_add_one=True,
    rotary_dim=32,
)
FP8 = replace(DENSE, quantization=Quantization("fp8", 128, "fp8"))

_TOKEN_LIMITS = [40, 12, 12, 8, 8, 6]  # so that rows end at different times
_TOLERANCES = {"float32": 1e-3, "bfloat16": 0.25}


def _ids(length: int, seed: int) -> list[int]:
    return list(map(int, np.random.default_rng(seed).integers(DENSE.vocab_size, size=length)))


# The prompts share pages, and together they take more than one chunk.
PROMPTS = [_ids(150, 0) + _ids(length, length) for length in (1, 3, 40, 70, 130, 250)]
CHOICES = [_ids(length, length) for length in (2, 3, 4)]


# Each check below returns its errors. An error in logits is in units of their standard deviation.


def forward(model: Model, reference: Reference) -> np.ndarray:
    expected = reference.logits(PROMPTS[0])
    logits = to_host(model(np.array(PROMPTS[:1]), schedule=LOOP))[0]
    return np.asarray(np.abs(logits - expected).max(axis=-1) / expected.std())


def decoding(model: Model, reference: Reference, prompts: int = len(PROMPTS)) -> np.ndarray:
    """How far each token is from the reference's best. A reply that ends early is all errors."""
    token_limits = _TOKEN_LIMITS[:prompts]
    replies = generate(
        model, PROMPTS[:prompts], schedule=LOOP, max_new_tokens=token_limits, draft=0
    )
    return _gaps(reference, PROMPTS, replies, token_limits)


def drafts(model: Model, reference: Reference) -> np.ndarray:
    """A prompt that is asked again has its reply guessed, so some guesses must be accepted."""
    prompts, clock = PROMPTS[:1] * (data_size(model.mesh) + 1), Stopwatch()  # so the last waits
    replies = generate(
        model, prompts, schedule=LOOP, max_new_tokens=40, batch_size=1, stopwatch=clock
    )
    if clock.tokens_a_step == 1:
        return np.array([np.inf])
    return _gaps(reference, prompts[-1:], replies[-1:], [40])


def _gaps(
    reference: Reference,
    prompts: list[list[int]],
    replies: list[list[int]],
    token_limits: list[int],
) -> np.ndarray:
    gaps = []
    for prompt, reply, token_limit in zip(prompts, replies, token_limits, strict=False):
        if len(reply) < token_limit:
            return np.array([np.inf])
        logits = reference.logits(prompt + reply[:-1])[-token_limit:]
        gaps += list((logits.max(axis=-1) - logits[range(token_limit), reply]) / logits.std())
    return np.array(gaps)


def decoding_one_row(model: Model, reference: Reference) -> np.ndarray:
    return decoding(model, reference, 1)


def scoring(model: Model, reference: Reference) -> np.ndarray:
    pairs = [(prompt, choice) for prompt in PROMPTS for choice in CHOICES]
    prompts = [prompt for prompt, _ in pairs]
    choices = [choice for _, choice in pairs]
    scores = score(model, prompts, choices, schedule=LOOP)
    expected = np.array([reference.log_probability(*pair) for pair in pairs])
    return np.asarray(np.abs(scores - expected))


def sampling(model: Model, reference: Reference) -> np.ndarray:
    """The tokens drawn under `top_k` and `top_p` must be just those that the reference allows."""
    chances = softmax(reference.logits(PROMPTS[0])[-1])
    best = np.argsort(-chances)[:8]
    shares = np.cumsum(chances[best]) / chances[best].sum()
    top_p = float(shares[2:4].mean())  # which keeps four
    drawn = generate(
        model, PROMPTS[:1] * 200, schedule=LOOP, max_new_tokens=1, top_k=8, top_p=top_p
    )
    return np.array([len({token for (token,) in drawn} ^ set(best[:4]))])


def gradients(model: Model, reference: Reference) -> np.ndarray:
    """Compare the gradients that `search` and `tune` take with finite differences."""
    prompts = PROMPTS[:4]  # the reference is slow on the longer ones
    ends = [_ids(4, seed) for seed in range(len(prompts))]
    scales = np.ones((len(PATH), 2))
    texts = as_texts(model, *checked_pairs(model, prompts, ends), as_reply=False)
    loop = Schedule.parse(LOOP, model.config)
    (batches,) = training_batches(model, loop, [[[text] for text in texts]], None)
    gradient = gradient_of_scales(model, loop, batches)

    def loss(scales: np.ndarray) -> float:
        pairs = zip(prompts, ends, strict=True)
        return -sum(reference.log_probability(*pair, scales) for pair in pairs)

    nudges = 1e-7 * np.eye(scales.size).reshape(-1, *scales.shape)
    at_ones = loss(scales)
    expected = np.array([(loss(scales + nudge) - at_ones) / 1e-7 for nudge in nudges])
    return np.asarray(np.abs(gradient.ravel() - expected) / np.abs(expected).max())


class CheckResult(NamedTuple):
    work: str
    model: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance  # which NaN is not


@dataclass(frozen=True)
class Case:
    """One model, and what it is to do."""

    name: str
    works: tuple[Callable[[Model, Reference], np.ndarray], ...]
    config: Config = DENSE
    dtype: str | None = None
    mesh: str | None = None
    quantize: str | None = None
    layout: str | None = None
    is_compact: bool = False

    def run(self) -> Iterator[CheckResult]:
        """Yield the result of each check, which is its worst error."""
        placing = self.dtype, self.mesh, self.quantize, self.layout
        model = random_model(Placement.attached(self.config, *placing).compacted(self.is_compact))
        reference = Reference(self.config, ChainMap(*host_tensors(model)), PATH)
        dtype = model.dtype.name
        for work in self.works:
            error = work(model, reference).max()
            name = work.__name__.replace("_", " ")
            yield CheckResult(name, f"{self.name}, {dtype}", float(error), _TOLERANCES[dtype])


def cases() -> list[Case]:
    """The cases to check on this machine.

    A case with no dtype has the machine's default, since accelerators' kernels are for bfloat16.
    """
    usual = backend.choose_layout(None, has_experts=False, quantize=None)
    other = "stacked" if usual == "separate" else "separate"
    chosen = [
        Case("dense", (forward, decoding, scoring, sampling, gradients), dtype="float32"),
        Case("dense", (decoding, scoring, gradients), dtype="bfloat16"),
        Case("dense", (drafts,)),
        Case(f"{other} layers", (decoding,), layout=other),
        Case("sliding windows", (decoding,), SLIDING),
        Case("experts", (decoding, decoding_one_row, gradients), EXPERTS),
        Case("heads of 256", (decoding, gradients), WIDE_HEADS),
        Case("hybrid", (decoding, gradients), HYBRID),
        Case("int8", (decoding,), quantize="int8"),
        Case("int4", (decoding,), quantize="int4"),
        Case("FP8", (decoding,), FP8),
    ]
    if backend.hardware().platform == "cpu":
        chosen.append(Case("16-bit weights", (decoding,), is_compact=True))
    devices = jax.device_count()
    if devices > 1:  # the cases above are data parallel
        mesh = f"model={devices}"
        chosen.append(Case(mesh, (decoding, gradients), mesh=mesh))
        chosen.append(Case(f"experts, {mesh}", (decoding,), EXPERTS, mesh=mesh))
    return chosen

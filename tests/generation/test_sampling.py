import jax.numpy as jnp
import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from jaxloop import generate
from jaxloop.engine.requests import ReplyRequest, Sampler
from jaxloop.engine.sampling import SamplingBatch, prompt_keys
from tests.checkpoints import random_prompts

PROMPTS = random_prompts(3, 9, 5)
SAMPLED = {"temperature": 1.0, "max_new_tokens": 8, "stop_ids": ()}


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(0.7, None, None), (1.0, 5, None), (1.0, 500, 1.0), (1.3, None, 0.8), (0.7, 20, 0.8)],
)
def test_the_distribution_is_transformers(temperature, top_k, top_p):
    logits = torch.randn(4, 100, generator=torch.manual_seed(0)) * 2
    theirs = TemperatureLogitsWarper(temperature)(None, logits)
    theirs = TopKLogitsWarper(top_k or 100)(None, theirs)
    theirs = TopPLogitsWarper(top_p or 1.0)(None, theirs)
    beside = [Sampler(2.0, 3), Sampler()]  # rows with other settings
    samplers = [*[Sampler(temperature, top_k, top_p)] * 4, *beside]
    rows = [(ReplyRequest([1], 1, sampler=sampler), 0) for sampler in samplers]
    sampling = SamplingBatch.of([rows], 6, 100)
    filtered = sampling.filtered(jnp.asarray(logits)[None, [0, 1, 2, 3, 0, 0]])
    ours = torch.tensor(np.array(filtered))[0, :4]
    np.testing.assert_allclose(ours.softmax(-1), theirs.softmax(-1), rtol=1e-4)


def test_draws_follow_the_distribution_and_are_independent_between_tokens():
    probabilities = np.array([0.5, 0.3, 0.15, 0.05])
    logits = np.tile(np.log(probabilities), (4000, 1))
    keys = prompt_keys([np.array([1])] * 4000, seed=0)
    sampling = SamplingBatch.of(
        [[(ReplyRequest([1], 2, sampler=Sampler(1.0), key=k), 0) for k in keys]], 4000, 4
    )
    first, second = (sampling.choose(logits[None], step)[0] for step in (0, 1))
    joint = np.bincount(first * 4 + second, minlength=16).reshape(4, 4) / 4000
    np.testing.assert_allclose(joint, np.outer(probabilities, probabilities), atol=0.025)


def test_a_sample_depends_on_the_seed_and_not_on_the_batch_or_order(model):
    together = generate(model, PROMPTS, seed=1, **SAMPLED)
    assert generate(model, PROMPTS[::-1], seed=1, batch_size=1, **SAMPLED) == together[::-1]
    assert generate(model, PROMPTS[1:2], seed=1, **SAMPLED) == together[1:2]
    other = generate(model, PROMPTS, seed=2, **SAMPLED)
    assert other != together
    assert generate(model, PROMPTS, seed=[1, 2, 1], **SAMPLED) == [
        together[0],
        other[1],
        together[2],
    ]


def test_copies_of_a_prompt_get_different_samples(model):
    assert len(set(map(tuple, generate(model, PROMPTS[:1] * 3, **SAMPLED)))) == 3


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_k": 1}, {"top_p": 1e-6}])
def test_the_limits_of_sampling_are_greedy(model, settings):
    assert generate(model, PROMPTS, seed=3, **settings) == generate(model, PROMPTS)

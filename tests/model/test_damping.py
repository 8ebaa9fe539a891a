"""`@step`, `@anchor`, `@scale` and learned scales, against a PyTorch loop, in every driver."""

import jax
import numpy as np
import pytest
import torch

import jaxloop
from jaxloop import Schedule
from jaxloop.model.step_table import StepTable
from tests import reference
from tests.checkpoints import random_ids, random_prompts
from tests.recording import (
    OPTIMISED,
    Recorder,
    likelihoods,
    loss_and_gradient,
    training_batch,
)
from tests.reference import assert_close

IDS = random_ids(2, 24)
ALL_THREE = "layer:0:3:2x2@scale=0.5+block:3:8/3x3@step=1/3@anchor=0.25@scale=0.75"
_MIXED = {"passes": 3, "step": 1 / 3, "anchor": 0.25, "scale": 0.75}
UNITS = {
    "block:2:5x3@step=1/3": {(2, 5): {"passes": 3, "step": 1 / 3}},
    "block:2:8x1@step=0.5": {(2, 8): {"passes": 1, "step": 0.5}},
    "layer:2:5x3@anchor=0.4": {(at, at + 1): {"passes": 3, "anchor": 0.4} for at in (2, 3, 4)},
    "block:0:6x2@scale=0.3": {(0, 6): {"passes": 2, "scale": 0.3}},
    ALL_THREE: {(at, at + 1): {"passes": 2, "scale": 0.5} for at in (0, 2)}
    | {(3, 6): _MIXED, (6, 8): _MIXED},
}


@pytest.mark.parametrize("schedule", UNITS)
def test_logits(saved, model, schedule):
    theirs = reference.logits(reference.damped(saved(), UNITS[schedule]), IDS)
    assert_close(model(IDS, schedule=schedule), theirs)


@pytest.mark.parametrize("option", ["@scale=0", "@anchor=1", "@anchor=1@step=100"])
def test_a_scale_of_0_or_an_anchor_of_1_gives_the_plain_model(saved, model, option):
    """The last overflows in the passes that it throws away."""
    plain = reference.logits(reference.load(saved()), IDS)
    assert_close(model(IDS, schedule=f"block:2:4x30{option}"), plain)


@pytest.mark.parametrize(
    ("mesh", "layout", "token_limit"),
    [
        ("data=2,model=2", "stacked", 8),
        pytest.param("data=1", "separate", 33, marks=pytest.mark.slow),
    ],
)
def test_cached_decoding_on_a_mesh_and_with_separate_layers(
    saved, loaded, mesh, layout, token_limit
):
    prompts, theirs = random_prompts(3, 20), reference.damped(saved(), UNITS[ALL_THREE])
    ours = loaded(mesh=mesh, layout=layout)
    replies = jaxloop.generate(
        ours, prompts, schedule=ALL_THREE, max_new_tokens=token_limit, stop_ids=()
    )
    reference.assert_greedy(theirs, prompts, replies, token_limit)


@pytest.mark.parametrize(
    ("mesh", "layout"),
    [("data=2,model=2", "stacked"), pytest.param("data=1", "separate", marks=pytest.mark.slow)],
)
def test_many_schedules_fork_from_the_plain_model_in_one_program(saved, loaded, mesh, layout):
    theirs = {text: reference.damped(saved(), units) for text, units in UNITS.items()}
    theirs |= {text: reference.load(saved(), path) for text, path in reference.PATHS.items()}
    prompts = [IDS[0].tolist() + own for own in random_prompts(1, 7, 3, 2)]
    ends, schedules = random_prompts(3, 1, 2, 1), [Schedule.parse(text, 8) for text in theirs]
    ours, recorder = loaded(mesh=mesh, layout=layout), Recorder()
    found = likelihoods(ours, prompts, ends, schedules, 4, (1, 3), recorder)
    programs = {call.lowered.as_text() for call in recorder.named("prefill")}
    assert len(programs) == 1
    for schedule, results in found.items():
        for result, *pair in zip(results, prompts, ends, strict=True):
            model = theirs[str(schedule)]
            expected = [reference.log_probability(model, *pair, heat) for heat in (1, 3)]
            assert_close(result.log_probabilities, expected)


def test_learned_scales_and_their_gradient_through_a_shared_prefix(saved, model):
    schedule, path = Schedule.parse("block:2:5x2", 8), reference.PATHS["block:2:5x2"]
    scales = np.random.default_rng(0).uniform(0.5, 1.5, (11, 2)).astype(np.float32)
    theirs, learned = reference.load(saved(), path), torch.tensor(scales, requires_grad=True)
    reference.scale_branches(theirs.model.layers, learned)
    prompts = [random_ids(270).tolist() + own for own in random_prompts(1, 5)]  # several blocks
    ends = random_prompts(2, 1)
    total = -sum(map(reference.log_probability, [theirs] * 2, prompts, ends))
    total.backward()

    texts = training_batch(prompts, ends)
    loss, gradient = loss_and_gradient(model, texts, StepTable.of(schedule), scales)
    assert_close(loss, total.detach())
    assert_close(gradient, learned.grad)
    assert_close(
        model(IDS, schedule=schedule.with_scales(scales)), theirs(torch.tensor(IDS)).logits.detach()
    )


@pytest.mark.slow
def test_a_gradient_keeps_one_hidden_state_for_each_step(model):
    texts = training_batch(random_ids(4, 64), random_ids(4, 1))

    def temporaries(passes):
        steps = StepTable.of(Schedule.parse(f"model:x{passes}", 8))
        scales = jax.ShapeDtypeStruct((steps.size, 2), np.float32)
        program = loss_and_gradient.lower(model, texts, steps, scales).compile(OPTIMISED)
        return program.memory_analysis().temp_size_in_bytes

    assert temporaries(5) - temporaries(1) <= 1.5 * 32 * (4 * 64 * 64 * 4)

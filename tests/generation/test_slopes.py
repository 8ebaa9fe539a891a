"""`slopes`, against PyTorch's autograd through physically repeated layers."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

import jaxloop
from jaxloop import Block, InputError, Schedule
from jaxloop.engine.requests import Text
from jaxloop.model.step_table import StepTable
from jaxloop.training.span_slopes import by_layer, repeat_slopes
from tests import reference
from tests.checkpoints import random_prompts
from tests.recording import OPTIMISED, training_batch

PROMPTS = [[5, 6, 7, *own] for own in random_prompts(3, 9, 1)]
ENDS = random_prompts(2, 4, 1)
SPANS = [(0, 1), (0, 8), (2, 5), (3, 4), (6, 8), (7, 8)]


def torch_slope(folder, path, weak, prepare=lambda _, tensor: tensor):
    """In the scale of the steps `weak`, at 0."""
    theirs, scale = reference.load(folder, path), torch.zeros((), requires_grad=True)
    for name, parameter in theirs.named_parameters():
        parameter.copy_(prepare(name, parameter))
    layers = [theirs.model.layers[step] for step in weak]
    reference.scale_branches(layers, [(scale, scale)] * len(layers))
    mean = sum(map(reference.log_probability, [theirs] * 3, PROMPTS, ENDS)) / 3
    return float(torch.autograd.grad(mean, scale)[0])


def of_spans(folder, **options):
    paths = [([*range(j), *range(i, 8)], range(j, 2 * j - i)) for i, j in SPANS]
    return [torch_slope(folder, *path, **options) for path in paths]


@pytest.mark.parametrize(
    ("kind", "mesh", "layout", "quantize"),
    [
        ("qwen-untied", "data=1", "stacked", None),
        ("llama-biases", "data=2,model=2", "stacked", "int8"),
        pytest.param("qwen-tied-14-2", "data=1", "separate", None, marks=pytest.mark.exhaustive),
    ],
)
def test_slopes_are_those_of_autograd(saved, loaded, kind, mesh, layout, quantize):
    found = jaxloop.slopes(loaded(kind, "float32", mesh, layout, quantize), PROMPTS, ENDS)
    assert found.dtype == np.float32
    np.testing.assert_array_equal(np.isfinite(found), np.triu(np.ones((8, 9), bool), 1))
    rounding = {"prepare": reference.rounded_to_int8} if quantize else {}
    reference.assert_close([found[span] for span in SPANS], of_spans(saved(kind), **rounding))


def test_an_accelerator_attends_by_runs_of_a_large_tree(saved, loaded, as_on_a_gpu):
    """Its 700 tokens make three runs, which start within a text and within a shared prefix."""
    first, second = random_prompts(200, 150)
    prompts = [first + own for own in random_prompts(90, 3, 130)]
    prompts += [second + own for own in random_prompts(60, 70)]
    ends, kind = random_prompts(2, 4, 1, 3, 2), "qwen3-yarn-windows"
    assert training_batch(prompts, ends).ancestors.shape == (1, 3, 384)
    theirs, scale = reference.load(saved(kind), [0, 1, 2, 3, 2, 3, 4, 5, 6, 7]), torch.zeros(())
    reference.scale_branches(theirs.model.layers[4:6], [(scale.requires_grad_(),) * 2] * 2)
    mean = sum(map(reference.log_probability, [theirs] * 5, prompts, ends)) / 5
    expected = float(torch.autograd.grad(mean, scale)[0])
    assert jaxloop.slopes(loaded(kind), prompts, ends)[2, 4] == pytest.approx(expected, rel=1e-3)


def test_slopes_of_a_repeat_added_to_a_loop(saved, model):
    pairs = zip(map(np.int32, PROMPTS), map(np.int32, ENDS), strict=True)
    items = [[Text.of(*pair, as_reply=False)] for pair in pairs]
    found = repeat_slopes(model, Schedule.parse("block:2:4x2", 8), [(0, 2), (5, 7)], items, 2)
    before = torch_slope(saved(), [0, 1, 0, 1, 2, 3, 2, 3, 4, 5, 6, 7], [2, 3])
    after = torch_slope(saved(), [0, 1, 2, 3, 2, 3, 4, 5, 6, 5, 6, 7], [9, 10])
    reference.assert_close([found[0, 2], found[5, 7]], [before, after])


def test_a_layer_with_its_own_second_half_has_its_own_slopes(saved, model):
    class Doubling(Block):
        """The same at a scale of 1, and twice as steep at 0."""

        def finish(self, x, attn_output, scales):
            return super().finish(x, attn_output, tuple(s * (2 - s) for s in scales))

    ours = jaxloop.slopes(jaxloop.load(saved(), block=Doubling, mesh="data=1"), PROMPTS, ENDS)
    np.testing.assert_allclose(ours, 2 * jaxloop.slopes(model, PROMPTS, ENDS), rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_memory_grows_with_the_depth_and_not_with_the_spans(model):
    batch = training_batch(random_prompts(255), random_prompts(2))

    def temporaries(depth):
        config = replace(model.config, num_layers=depth)
        shapes = jax.eval_shape(lambda: jaxloop.Model(config, rngs=nnx.Rngs(0)))
        table, indices = StepTable.of(Schedule.parse(None, depth)), jnp.arange(depth)
        program = by_layer.lower(shapes, batch, table, indices, indices).compile(OPTIMISED)
        return program.memory_analysis().temp_size_in_bytes

    state = 256 * model.config.hidden_size * 4
    assert 48 * state <= temporaries(64) - temporaries(16) <= 48 * 4 * state


def test_no_prompts_are_refused(model):
    with pytest.raises(InputError, match="no prompts"):
        jaxloop.slopes(model, [], [])

"""What Qwen3, Llama 3 and Mistral add, through every path that attention takes."""

import numpy as np
import pytest

import jaxloop
from tests import reference
from tests.checkpoints import random_ids, random_prompts
from tests.reference import PATHS, assert_close

LOOP = "path:0:3,5,5,4:8"  # which moves sliding layers to where full ones were


@pytest.mark.parametrize(
    ("kind", "mesh", "layout", "quantize"),
    [
        ("qwen3-yarn-windows", "data=1", "separate", None),
        ("mistral-linear", "data=2,model=2", "stacked", None),
        pytest.param(
            "qwen3-yarn-windows", "data=2,model=4", "stacked", "int8", marks=pytest.mark.exhaustive
        ),
        pytest.param("llama3", "model=8", "separate", "int8", marks=pytest.mark.exhaustive),
    ],
)
def test_a_shared_prefix_with_padding_after_it(
    saved, loaded, monkeypatch, kind, mesh, layout, quantize
):
    """A window counts real tokens, so it reaches across that padding. No fused kernel knows one."""
    monkeypatch.setattr("jaxloop.runtime.backend.attention_kernel", lambda *_: "xla")
    weights = {"prepare": reference.rounded_to_int8} if quantize else {}
    theirs = reference.streamed(saved(kind), PATHS[LOOP], **weights)
    ours = loaded(kind, mesh=mesh, layout=layout, quantize=quantize)
    prompts = [random_ids(270).tolist() + own for own in random_prompts(1, 3, 30)]
    replies = jaxloop.generate(ours, prompts, schedule=LOOP, max_new_tokens=33, stop_ids=())
    reference.assert_greedy(theirs, prompts, replies, 33)
    expected = list(map(reference.log_probability, [theirs] * 3, prompts, replies))
    assert_close(jaxloop.score(ours, prompts, replies, schedule=LOOP), expected)


def test_padding_anywhere_takes_no_room_in_a_window(saved, loaded):
    ids, mask = random_ids(2, 24), np.random.default_rng(0).random((2, 24)) < 0.7
    theirs, ours = reference.load(saved("mistral-linear")), loaded("mistral-linear")(ids, mask)
    for row, real in enumerate(mask):
        assert_close(ours[row][real], reference.logits(theirs, [ids[row][real]])[0])

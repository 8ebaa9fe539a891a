"""Drafts change how many steps a reply takes, and nothing else."""

import numpy as np
import pytest

from jaxloop import InputError, Schedule, Stopwatch, generate, stream
from jaxloop.engine.engine import Engine
from jaxloop.engine.online import online_limits
from jaxloop.engine.requests import ReplyRequest
from tests import reference
from tests.checkpoints import byte_tokenizer, random_prompts
from tests.reference import PATHS, assert_greedy

LOOP, SLOW = "block:2:5x2", pytest.mark.slow
PROMPTS = random_prompts(5, 21) * 2  # so that the later replies can be guessed from the earlier


def drafted(model, prompts=PROMPTS, **settings):
    """The replies with drafts, of which some must have been accepted."""
    clock = Stopwatch()
    replies = generate(model, prompts, stopwatch=clock, **settings)
    assert clock.tokens_a_step > 1.02
    return replies


@pytest.mark.parametrize(
    ("platform", "mesh", "kernels"),
    [
        ("cpu", "data=1", "on"),
        pytest.param("cpu", "data=1", "off", marks=SLOW),
        pytest.param("gpu", "data=1", "on", marks=SLOW),
        pytest.param("gpu", "data=2,model=2", "on", marks=SLOW),
    ],
)
def test_greedy_replies_are_transformers(
    saved, loaded, request, monkeypatch, platform, mesh, kernels
):
    monkeypatch.setenv("JAXLOOP_KERNELS", kernels)
    if platform == "gpu":
        request.getfixturevalue("as_on_a_gpu")
    settings = {"schedule": LOOP, "max_new_tokens": 70, "stop_ids": (), "batch_size": 2}
    replies = drafted(loaded(mesh=mesh), PROMPTS * (1 if mesh == "data=1" else 2), **settings)
    assert_greedy(reference.load(saved(), PATHS[LOOP]), PROMPTS, replies[:4], 70)


@SLOW
@pytest.mark.parametrize(
    ("kind", "schedule"),
    [
        ("qwen-untied", "block:2:5x3@step=0.5@cache=first"),
        ("qwen-untied", "block:2:5x2@on=prompt"),
        ("qwen-untied", "block:2:5x2@contrast=0.5"),
        ("gemma2", "layer:1:3x2"),
        ("ouro", "own:x2"),
    ],
)
def test_no_sampled_token_changes_and_no_stop_is_passed(loaded, kind, schedule):
    model, random = loaded(kind), np.random.default_rng(0)
    settings = {"schedule": schedule, "temperature": 0.2, "top_k": 2, "batch_size": 1}
    settings["max_new_tokens"] = random.integers(90, 120, 4).tolist()
    plain = generate(model, PROMPTS, draft=0, stop_ids=(), **settings)
    assert drafted(model, stop_ids=(), **settings) == plain
    stop = plain[0][30]
    cut = [reply[: reply.index(stop)] if stop in reply else reply for reply in plain]
    assert generate(model, PROMPTS, stop_ids=[stop], **settings) == cut


@SLOW
def test_a_stream_gives_each_token_once(model):
    settings = {"max_new_tokens": 80, "stop_ids": (), "tokenizer": byte_tokenizer(), "chat": False}
    streamed = "".join(stream(model, "abab abab", draft=5, **settings))
    assert streamed == generate(model, "abab abab", draft=0, **settings)


@SLOW
def test_log_probabilities_are_those_of_the_kept_tokens(saved, model):
    schedule, clock = Schedule.parse(LOOP, 8), Stopwatch()
    limits, _ = online_limits(model, [schedule], 1, 256)
    engine = Engine(model, schedule, limits, clock)
    engine.add(ReplyRequest(np.int32(PROMPTS[0]), 120, scores_reply=True))
    outputs = [output for step in engine.run() for output in step]
    total = sum(score.log_probability for output in outputs for score in output.scores)
    theirs, reply = reference.load(saved(), PATHS[LOOP]), outputs[-1].result.ids
    assert clock.tokens_a_step > 1
    assert total == pytest.approx(float(reference.log_probability(theirs, PROMPTS[0], reply)), 1e-4)


@pytest.mark.parametrize("draft", [-1, 2.5, "3"])
def test_a_bad_limit_is_refused(model, draft):
    with pytest.raises(InputError, match="draft"):
        generate(model, [[1]], draft=draft)

"""The engine as a server would use it, and each form of decoding attention."""

import numpy as np
import pytest

import jaxloop
from jaxloop import InputError, Schedule
from jaxloop.engine.engine import Engine
from jaxloop.engine.footprint import Footprint
from jaxloop.engine.requests import ReplyRequest, Sampler, Text
from jaxloop.engine.sampling import prompt_keys
from jaxloop.engine.workload import Workload
from jaxloop.kernels import cpu
from jaxloop.placement import Placement
from tests import reference
from tests.checkpoints import random_ids, random_prompts
from tests.recording import Recorder

LOOP = "block:2:5x2"
PREFIX = random_ids(40, seed=9).tolist()
PROMPTS = [PREFIX + own for own in random_prompts(1, 9, 30)]


def test_requests_with_their_own_settings_come_and_go_in_mid_run(saved, model):
    schedule, theirs = Schedule.parse(LOOP, 8), reference.load(saved(), reference.PATHS[LOOP])
    limits = Footprint(Placement.of(model)).limits(Workload.of(schedule, 70, 30, 4))
    engine, prompts, results = Engine(model, schedule, limits), list(map(np.int32, PROMPTS)), {}
    expected = reference.greedy(theirs, PROMPTS[1], 30)

    greedy, dropped = (
        engine.add(ReplyRequest(prompts[0], 21)),
        engine.add(ReplyRequest(prompts[2], 30)),
    )
    engine.step()
    engine.step()
    engine.abort(dropped)
    stopped = engine.add(ReplyRequest(prompts[1], 30, stop_ids=expected[5:6]))
    (key,) = prompt_keys(prompts[2:], 0)
    sampled = engine.add(ReplyRequest(prompts[2], 7, sampler=Sampler(0.9, 20, 0.8), key=key))
    scored = engine.add(Text.of(prompts[0], np.int32([7, 8]), as_reply=False))
    for outputs in engine.run():
        results |= {id: result for id, _, result, *_ in outputs if result}

    assert results.keys() == {greedy, stopped, sampled, scored}
    assert results[greedy].ids == reference.greedy(theirs, PROMPTS[0], 21)
    assert results[stopped].ids == expected[: expected.index(expected[5])]
    settings = {"max_new_tokens": 7, "stop_ids": (), "temperature": 0.9, "top_k": 20, "top_p": 0.8}
    assert [results[sampled].ids] == jaxloop.generate(model, PROMPTS[2:], schedule=LOOP, **settings)
    total = float(reference.log_probability(theirs, PROMPTS[0], [7, 8]))
    assert results[scored].log_probabilities == pytest.approx([total], rel=1e-4)
    with pytest.raises(InputError, match="more than this engine was planned for"):
        engine.add(ReplyRequest(prompts[2], 31))


def test_a_token_limit_for_each_prompt(saved, model):
    replies = jaxloop.generate(model, PROMPTS, max_new_tokens=[9, 0, 1], stop_ids=())
    theirs = reference.load(saved())
    assert replies == [
        reference.greedy(theirs, PROMPTS[0], 9),
        [],
        reference.greedy(theirs, PROMPTS[2], 1),
    ]
    with pytest.raises(InputError, match="3 prompts but 2 token limits"):
        jaxloop.generate(model, PROMPTS, max_new_tokens=[1, 2])


def test_a_stream_joins_to_the_reply_and_computes_only_what_is_taken(saved, model):
    settings, recorder = {"max_new_tokens": 30, "stop_ids": ()}, Recorder()
    pieces = jaxloop.stream(model, PROMPTS[0], stopwatch=recorder, **settings)
    first = next(pieces) + next(pieces)
    assert len(recorder.named("advance")) == 1
    assert sum(pieces, first) == reference.greedy(reference.load(saved()), PROMPTS[0], 30)
    settings |= {"temperature": 1.0, "chat": True}  # random bytes, some of which form characters
    assert "".join(jaxloop.stream(model, "Hi", **settings)) == jaxloop.generate(
        model, "Hi", **settings
    )


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(cpu, "_library", cpu._library.__wrapped__)
    monkeypatch.setattr(cpu, "is_available", cpu.is_available.__wrapped__)


@pytest.mark.parametrize("kind", ["qwen-untied", "gemma2"])
@pytest.mark.parametrize("form", ["native", "xla"])
def test_both_forms_of_attention_give_transformers_tokens(saved, loaded, request, kind, form):
    if form == "xla":
        request.getfixturevalue("no_compiler")
    elif not cpu.is_available():
        pytest.skip("There is no C compiler.")
    recorder = Recorder()
    replies = jaxloop.generate(
        loaded(kind), PROMPTS, max_new_tokens=20, stop_ids=(), stopwatch=recorder
    )
    reference.assert_greedy(reference.load(saved(kind)), PROMPTS, replies, 20)
    text = recorder.named("decode")[0].lowered.as_text()
    assert ("jaxloop_paged_attention" in text) == (form == "native")

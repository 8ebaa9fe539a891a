"""The host walks a schedule, so that few programs serve every depth and every schedule."""

import threading
from contextlib import contextmanager

import jax
import pytest

import jaxloop
from eval import evaluate
from jaxloop import generate, score
from jaxloop.checkpoint import loading
from jaxloop.engine.precompiler import Precompiler, without_weights
from jaxloop.placement import Placement
from tests import reference
from tests.checkpoints import random_prompts
from tests.recording import Recorder
from tests.reference import PATHS, assert_greedy
from tests.reference_loops import Looped

PROMPTS = random_prompts(3, 8)
SETTINGS = {"max_new_tokens": 6, "stop_ids": ()}


@contextmanager
def compilations():
    """Collects the name of each program that XLA compiles, and the thread that asked for it."""
    seen = []

    def listener(event, seconds, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            seen.append((fun_name, threading.current_thread()))

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


@pytest.mark.parametrize(
    ("platform", "mesh", "layout"),
    [
        ("cpu", "data=1", "separate"),
        pytest.param("cpu", "data=2,model=2", "stacked", marks=pytest.mark.slow),
        pytest.param("gpu", "data=2,model=2", "separate", marks=pytest.mark.slow),
        pytest.param("gpu", "data=1", "stacked", marks=pytest.mark.slow),
    ],
)
def test_another_schedule_compiles_nothing(saved, loaded, request, platform, mesh, layout):
    if platform == "gpu":
        request.getfixturevalue("as_on_a_gpu")
    model = loaded(mesh=mesh, layout=layout)
    generate(model, PROMPTS, schedule="block:2:5x2", **SETTINGS)
    score(model, PROMPTS, PROMPTS, schedule="block:2:5x2")
    paths = {"none": PATHS["none"], "layer:7:8x2": [*range(8), 7], "model:x35": [*range(8)] * 35}
    with compilations() as compiled:
        replies = {text: generate(model, PROMPTS, schedule=text, **SETTINGS) for text in paths}
        score(model, PROMPTS, PROMPTS, schedule="model:x3")
    assert compiled == []
    for text in ("none", "layer:7:8x2"):
        assert_greedy(reference.load(saved(), paths[text]), PROMPTS, replies[text], 6)


@pytest.mark.slow
def test_a_gpus_decoding_has_no_branch_and_donates_no_slot_twice(saved, loaded, as_on_a_gpu):
    schedule, recorder = "layer:0:1x5@cache=first+block:1:7x2@step=0.5", Recorder()
    units = {(0, 1): {"passes": 5, "cache": "first"}, (1, 7): {"passes": 2, "step": 0.5}}
    model = loaded(layout="separate")
    replies = generate(model, PROMPTS, schedule=schedule, stopwatch=recorder, **SETTINGS)
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        assert_greedy(Looped(saved(), units).after(prompt), [prompt], [reply], 6)
    stages = recorder.named("decode")
    assert {len(call.arguments["caches"]) for call in stages} == {1, 4}
    for text in {call.lowered.as_text() for call in stages}:
        assert "stablehlo.case" not in text
        assert "stablehlo.while" not in text


@pytest.mark.parametrize(
    ("platform", "wasted"), [("cpu", 0), pytest.param("gpu", 1, marks=pytest.mark.slow)]
)
def test_the_host_learns_of_a_stop_between_tokens(saved, model, request, platform, wasted):
    if platform == "gpu":
        request.getfixturevalue("as_on_a_gpu")
    expected, recorder = reference.greedy(reference.load(saved()), PROMPTS[1], 3), Recorder()
    settings = {"max_new_tokens": 30, "stop_ids": expected[2:], "stopwatch": recorder}
    assert generate(model, PROMPTS[1:], **settings) == [expected[:2]]
    assert len(recorder.named("advance")) == 2 + wasted


@pytest.mark.parametrize(
    ("kind", "placing"),
    [
        ("qwen-untied", {"mesh": "data=1"}),
        ("qwen-untied", {"mesh": "data=2,model=2", "layout": "separate", "quantize": "int4"}),
        ("qwen3.5", {"mesh": "data=1"}),
    ],
)
@pytest.mark.slow
def test_precompiling_leaves_nothing_to_compile(saved, kind, placing):
    model = jaxloop.load(saved(kind), **placing)
    jax.clear_caches()
    empty = without_weights(Placement.attached(model.config, **placing))
    with compilations() as precompiled:
        generate(empty, PROMPTS, stopwatch=Precompiler(), **SETTINGS)
    with compilations() as compiled:
        generate(model, PROMPTS, **SETTINGS)
    assert "jit(decode)" in dict(precompiled)
    assert compiled == []


@pytest.mark.slow
def test_an_experiment_compiles_while_its_weights_load(saved, tmp_path, monkeypatch):
    def after_precompiling(*arguments, load=loading.load_compact, **placing):
        for thread in threading.enumerate():
            if thread.name == "precompiling":
                thread.join()
        return load(*arguments, **placing)

    def records(name):
        settings = {"lengths": [5], "samples": 3, "methods": ["baseline"], "mesh": "data=1"}
        evaluate(saved(), task="counting", out=tmp_path / name, **settings)
        return (tmp_path / name / "records.jsonl").read_text()

    usual = records("first")
    jax.clear_caches()
    monkeypatch.setattr("eval.execution.compiling._SLOW_TO_LOAD", 0)
    monkeypatch.setattr(loading, "load_compact", after_precompiling)
    with compilations() as compiled:
        assert records("second") == usual
    of_steps = [thread.name for name, thread in compiled if name in ("jit(prefill)", "jit(decode)")]
    assert of_steps == ["precompiling"] * 2

"""Nanbeige, Huginn and HRM-Text, against transformers or their published definitions."""

import functools
import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import jaxloop
from convert.to_safetensors import to_safetensors
from jaxloop import InputError, Schedule
from jaxloop.engine.engine import Engine
from jaxloop.engine.footprint import Footprint
from jaxloop.engine.requests import ReplyRequest
from jaxloop.engine.workload import Workload
from jaxloop.placement import Placement
from tests import checkpoints, reference, reference_huginn
from tests.checkpoints import random_ids, random_prompts
from tests.recording import Recorder
from tests.reference import assert_close, assert_greedy
from tests.reference_steps import Stepped, contrasted

IDS = random_ids(2, 12)
PROMPTS = [random_ids(37, seed=9).tolist() + own for own in random_prompts(1, 9, 4)]
ENDS = random_prompts(3, 1, 2)
FAMILIES = "nanbeige", "huginn", "hrm"
HRM = {"model_type": "hrm_text", "num_hidden_layers": 2, "head_dim": 16, "L_cycles": 2}
slow = pytest.mark.slow


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return folder


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    @functools.cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        if family == "huginn":
            return reference_huginn.save_random(folder)
        if family == "hrm":
            return checkpoints.save_random(folder, **HRM, embedding_scale=8.0)
        if family == "llama":
            return checkpoints.save_random(folder, model_type="llama", num_hidden_layers=3)
        shutil.copytree(save("llama"), folder, dirs_exist_ok=True)
        names = {"model_type": "nanbeige", "architectures": ["NanbeigeForCausalLM"]}
        return edit_config(folder, **names, num_loops=2, loop_loss_weights=[])

    return save


def their_model(folders, family, passes=None, prompt=None, *, skips_norm=False):
    """Called as transformers' models are. HRM-Text's first `prompt` tokens attend both ways."""
    if family == "huginn":
        return reference_huginn.Huginn(folders(family), passes)
    if family == "hrm":
        hrm = reference.load(folders(family), H_cycles=passes or 2, use_cache=False)
        types = lambda ids: (torch.arange(ids.shape[1]) < (prompt or 0)).long().expand_as(ids)  # noqa: E731
        return lambda ids: hrm(ids, token_type_ids=types(ids))

    def nanbeige(m, x):
        for number in range(passes or 2):
            x = m.through(m.norm(x) if number and not skips_norm else x, 0)
        return m.head(x)

    return Stepped(folders("llama"), nanbeige)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_logits_and_each_readout(folders, family):
    ours = jaxloop.load(folders(family), mesh="data=1")
    assert_close(ours(IDS), reference.logits(their_model(folders, family), IDS))
    expected = [reference.logits(their_model(folders, family, passes), IDS) for passes in (1, 2, 3)]
    assert_close(ours.readouts(IDS, schedule="own:x3"), expected)


@pytest.mark.parametrize(
    ("mesh", "layout", "platform"),
    [("data=1", "stacked", "cpu"), ("data=2,model=2", "separate", "gpu")],
)
@pytest.mark.parametrize("family", FAMILIES)
@slow
def test_decoding_and_scoring_under_contrast(folders, request, family, mesh, layout, platform):
    if platform == "gpu":
        request.getfixturevalue("as_on_a_gpu")
    ours = jaxloop.load(folders(family), mesh=mesh, layout=layout, dtype="float32")
    prompts, ends = [*PROMPTS, PROMPTS[1]], [*ENDS, [7, 8]]
    settings = {"schedule": "own:x3@contrast=0.5"}
    replies = jaxloop.generate(ours, prompts, max_new_tokens=12, stop_ids=(), **settings)
    scores = jaxloop.score(ours, prompts, ends, **settings)
    for prompt, end, reply, score in zip(prompts, ends, replies, scores, strict=True):
        both = [their_model(folders, family, passes, len(prompt)) for passes in (3, 1)]

        def theirs(ids, both=both):
            return SimpleNamespace(logits=contrasted(*(model(ids).logits for model in both), 0.5))

        assert_greedy(theirs, [prompt], [reply], 12)
        assert_close(score, reference.log_probability(theirs, prompt, end))


@pytest.mark.parametrize("family", FAMILIES)
@slow
def test_an_export_and_a_saved_model_keep_the_familys_own_files(folders, tmp_path, family):
    to_safetensors(folders(family), tmp_path / "deep", schedule="own:x4")
    model = jaxloop.load(tmp_path / "deep", mesh="data=1")
    jaxloop.save(model, tmp_path / "saved")
    expected = reference.logits(their_model(folders, family, 4), IDS)
    source = load_file(folders(family) / "model.safetensors")
    for folder in (tmp_path / "deep", tmp_path / "saved"):
        assert_close(jaxloop.load(folder, mesh="data=1")(IDS), expected)
        written = {}
        for file in folder.glob("*.safetensors"):
            written |= load_file(file)
        left_out = {"lm_head.weight", "freqs_cis"} if folder.name == "saved" else set()
        assert written.keys() | left_out == source.keys() | left_out
        assert all(torch.equal(tensor, source[name]) for name, tensor in written.items())
        if family == "hrm":
            assert_close(reference.logits(reference.load(folder), IDS), expected)


@pytest.mark.parametrize("family", FAMILIES)
@slow
def test_the_commands_vary_and_trace_the_loop(cli, folders, family):
    flags = "--model", folders(family), "--mesh", "data=1"
    sizes = "--lengths", 3, "--samples", 2, "--methods", "baseline,loop", "--max-new-tokens", 2
    result = cli("count", *flags, *sizes, "--passes", "1,4", "--out", "run")
    assert (result.code, cli("report", "run").code) == (0, 0)
    assert "own:x4" in result.out
    assert cli("trace", "Hello", *flags, "--quantize", "int8", "--loop", "own:x4").code == 0


def test_nanbeige_may_skip_the_norm_between_passes(folders, tmp_path):
    folder = edit_config(
        shutil.copytree(folders("nanbeige"), tmp_path / "m"), skip_loop_final_norm=True
    )
    theirs = their_model(folders, "nanbeige", skips_norm=True)
    assert_close(jaxloop.load(folder, mesh="data=1")(IDS), reference.logits(theirs, IDS))


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("nanbeige", "loop_share_kv", True),
        ("nanbeige", "loop_loss_weights", [0.5]),
        ("huginn", "injection_type", "add"),
        ("huginn", "test_time_noise", 0.1),
        ("huginn", "n_layers_in_coda", 0),
        ("hrm", "L_cycles", 0),
    ],
)
def test_other_switches_are_refused_by_name(folders, tmp_path, family, key, value):
    folder = edit_config(shutil.copytree(folders(family), tmp_path / "m"), **{key: value})
    with pytest.raises(InputError, match=key):
        jaxloop.load(folder)


def test_hrms_prompt_attends_both_ways_only_when_it_is_marked(folders, model):
    ours, types = jaxloop.load(folders("hrm"), mesh="data=1"), np.tile(np.arange(12) < 5, (2, 1))
    expected = reference.logits(their_model(folders, "hrm", prompt=5), IDS)
    assert_close(ours(IDS, token_type_ids=types), expected)
    for refused, message in [
        (lambda: ours(IDS, token_type_ids=types ^ (np.arange(12) == 2)), "must be adjacent"),
        (lambda: model(IDS, token_type_ids=types), "attend both ways"),
        (lambda: ours.new_cache(1, 8), "attend both ways"),
        (lambda: ours(IDS, schedule="own:x2@cache=first"), "runs a layer several times"),
    ]:
        with pytest.raises(InputError, match=message):
            refused()


@slow
def test_hrms_prompt_is_read_whole_and_survives_preemption(folders):
    ours, recorder = jaxloop.load(folders("hrm"), mesh="data=1"), Recorder()
    long = random_ids(600).tolist()
    prompts, schedule = (
        [long, long, long[:100], long[:590], long],
        Schedule.parse(None, ours.config),
    )
    limits = Footprint(Placement.of(ours)).limits(Workload.of(schedule, 600, 260, 5))
    tight = replace(limits, pools=(limits.pools[0]._replace(pages=76),))
    engine, replies = Engine(ours, schedule, tight, recorder), {}
    for index, prompt in enumerate(prompts):
        engine.add(ReplyRequest(np.int32(prompt), 260, scores_prompt=index == 4))
    for outputs in engine.run():
        replies |= {id: result.ids for id, _, result, *_ in outputs if result}
    assert any(chunk.is_reply.any() for chunk in recorder.chunks)
    for index, prompt in enumerate(prompts):  # a prompt that is scored never sees ahead
        theirs = their_model(folders, "hrm", prompt=0 if index == 4 else len(prompt))
        assert_greedy(theirs, [prompt], [replies[index]], 260)

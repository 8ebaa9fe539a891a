"""The benchmark's arithmetic and its checks. Nothing here depends on a time."""

from dataclasses import replace

import pytest
from torch.utils.flop_counter import FlopCounterMode

import jaxloop
from benchmarks import ours, peer, sweeps
from benchmarks.isolation import Processes
from benchmarks.limit import Limit, Rates
from benchmarks.report import merged, print_results
from benchmarks.shapes import SHAPES, save_random
from benchmarks.work import Pass, Result, Settings
from jaxloop import Schedule
from jaxloop.checkpoint.hf_config import read_config
from jaxloop.checkpoint.source import Source
from jaxloop.checkpoint.tokenizer import Chat
from tests import checkpoints, reference
from tests.checkpoints import random_prompts

LOOP = "block:2:5x2"


def settings_for(folder, config, loop=LOOP, dtype="float32"):
    schedule = Schedule.parse(loop, config.num_layers)
    return Settings(str(folder), config, schedule, dtype, "data=1", "stacked", "cpu", 2, 1, 2)


@pytest.fixture
def settings(saved, model):
    return settings_for(saved(), model.config)


def test_the_peer_is_the_reference_with_shared_weights(saved, settings):
    prompts, theirs = random_prompts(3, 9), reference.load(saved(), reference.PATHS[LOOP])
    side = peer.Peer(settings, compiled=False)
    replies, _, _ = side.generate(side.looped, prompts, 8)
    assert replies == [reference.greedy(theirs, prompt, 8) for prompt in prompts]
    assert set(map(id, side.looped.parameters())) == set(map(id, side.plain.parameters()))


@pytest.mark.parametrize(("loop", "agrees"), [(LOOP, True), ("layer:2:5x2", False)])
def test_the_check_tells_our_tokens_from_another_schedules(settings, monkeypatch, loop, agrees):
    monkeypatch.setattr(Settings, "passes", [Pass("decode", 2, 8, 16)])
    results = list(ours.passes(replace(settings, schedule=Schedule.parse(loop, 8))))
    checked = [(result.side, result.agrees) for result in peer.passes(settings, False, results)]
    assert checked == [("jaxloop", agrees), ("transformers, eager", True)]


def test_the_limit_counts_pytorchs_flops(saved, settings):
    theirs = reference.load(saved(), reference.PATHS[LOOP], attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        reference.greedy(theirs, [1], 5)
    limit = Limit(settings, Rates(bytes_a_second=1e30, flops=1))
    assert limit.of_batch(settings.schedule, [[1]], [5]) == pytest.approx(
        counter.get_total_flops(), rel=1e-4
    )


def test_the_limit_of_decoding_is_the_bytes_of_each_steps_weights_and_live_cache():
    settings = settings_for("", SHAPES["7B"], "layer:25%:50%x2", "bfloat16")
    limit = Limit(settings, Rates(bytes_a_second=1, flops=1e30))
    a_layer, head, cache = 233_046_016, 152_064 * 3584, 35 * 2 * 100 * 400 * 512
    assert limit.of_pass(Pass("", 100, 368, 64)) == 2 * (35 * a_layer + head + cache)
    limit = replace(limit, settings=replace(settings, quantize="int8"))
    assert limit.of_pass(Pass("", 100, 368, 64)) == 35 * a_layer + head + 2 * cache


def test_random_weights_load_with_a_token_for_each_letter(tmp_path):
    config = replace(SHAPES["0.5B"], vocab_size=400, intermediate_size=16, num_layers=1)
    list(save_random(config, tmp_path))
    assert jaxloop.load(tmp_path, mesh="data=1").config == config
    chat = Chat(jaxloop.load_tokenizer(tmp_path))
    assert len({chat.decode([token]) for token in range(380, 400)}) == 20
    assert len(chat.encode(chat.prompt("a b b a"))) == len(chat.encode(chat.prompt("a"))) + 3


def test_int8_passes_on_random_weights_that_are_never_written(settings, monkeypatch):
    monkeypatch.setattr(Settings, "passes", [Pass("decode", 2, 8, 16)])
    (result,) = ours.passes(replace(settings, model=None, quantize="int8"))
    assert result.check == "not checked"
    assert len({token for reply in result.replies for token in reply}) > 4  # NaN would give only 0


def test_the_peers_search_scores_what_ours_does(tmp_path):
    folder = checkpoints.save_random(tmp_path / "model", num_hidden_layers=3)
    settings = replace(settings_for(folder, read_config(Source.find(folder)), "none"), samples=6)
    _, exact = sweeps.ours(settings, tmp_path)
    assert "has rank 1, 0.000 below" in exact.check  # 6 candidates are too few to drop any
    assert [result.agrees for result in sweeps.peer(settings, tmp_path)] == [True]
    checkpoints.edit_tensors(folder, lambda tensors: tensors["model.norm.weight"].mul_(2))
    assert [result.agrees for result in sweeps.peer(settings, tmp_path)] == [False]


def test_the_table_gives_the_spread_the_ratios_and_any_difference(capsys):
    runs = [Result("job", "jaxloop", [s]) for s in (20, 50, 30)]
    runs += [Result("job", "peer", [60]), Result("job", "peer", [90], check="1 of 2", agrees=False)]
    print_results(merged(runs), {"job": 15})
    table = " ".join(capsys.readouterr().out.split())
    assert "jaxloop 30 s 20 s to 50 s 50% 1.00" in table
    assert "peer 75 s 60 s to 90 s 20% 2.50 - - 1 of 2: FAILED" in table


def test_a_process_reports_a_failure_and_a_deadline():
    processes = Processes(deadline=None)
    (result,) = processes.run("fine", "report:merged", [Result("job", "peer", [1.5])])
    assert result.seconds == [1.5]
    assert processes.run("broken", "work:absent") == []
    processes.deadline = 0
    assert processes.run("late", "work:absent") == []
    assert (processes.failed, processes.out_of_time) == (["broken"], ["late"])

"""The benchmark's arithmetic and its checks. Nothing here depends on a time."""

from dataclasses import replace
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from torch.utils.flop_counter import FlopCounterMode

import jaxloop
from benchmarks import audit, few_shot, ours, peer, simulation
from benchmarks.abstract import compile_job
from benchmarks.isolation import Processes
from benchmarks.limit import least_seconds
from benchmarks.report import merged, print_results
from benchmarks.shapes import SHAPES, save_random
from benchmarks.work import Pass, Result, Settings
from eval.tasks.harness import HarnessTask
from jaxloop import Schedule
from jaxloop.checkpoint.tokenizer import Chat
from jaxloop.devices.published import Rates
from jaxloop.devices.sharding import device_mesh
from jaxloop.model.cost import Bound, Cost
from jaxloop.model.parameters import abstract_model
from jaxloop.placement import Placement
from tests import reference
from tests.checkpoints import random_prompts
from tests.recording import OPTIMISED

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


def test_the_limit_counts_pytorchs_flops(saved, model, settings):
    theirs = reference.load(saved(), reference.PATHS[LOOP], attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        reference.greedy(theirs, [1], 5)
    bound = Bound(Cost(model), Rates(bytes_a_second=1e30, flops=1))
    seconds = bound.of_replies(settings.schedule, {range(1): 1}, 5)
    assert seconds == pytest.approx(counter.get_total_flops(), rel=1e-4)


def test_the_limit_of_decoding_is_the_bytes_of_each_steps_weights_and_live_cache():
    settings = settings_for("", SHAPES["7B"], "layer:25%:50%x2", "bfloat16")
    rates, work = Rates(bytes_a_second=1, flops=1e30), Pass("", 100, 368, 64)
    a_layer, head, cache = 233_046_016, 152_064 * 3584, 35 * 2 * 100 * 400 * 512
    assert least_seconds(settings, rates, work) == 2 * (35 * a_layer + head + cache)
    settings = replace(settings, quantize="int8")
    assert least_seconds(settings, rates, work) == 35 * a_layer + head + 2 * cache


def test_a_cache_that_holds_half_of_the_replies_doubles_the_reads_of_the_weights():
    settings = settings_for("", SHAPES["7B"], "none", "bfloat16")
    bound = Bound(
        Cost(abstract_model(SHAPES["7B"], "bfloat16")), Rates(bytes_a_second=1, flops=1e30)
    )
    weights, cache = 2 * (28 * 233_046_016 + 152_064 * 3584), 100 * 400 * 28 * 2 * 512 * 2
    for room, passes in [(cache, 1), (cache / 2, 2)]:
        seconds = bound.of_replies(settings.schedule, {range(399): 100}, 2, room=room)
        assert seconds == (1 + passes) * weights + cache


def test_random_weights_load_with_a_token_for_each_letter(tmp_path):
    config = replace(SHAPES["0.5B"], vocab_size=400, intermediate_size=16, num_layers=1)
    list(save_random(config, tmp_path))
    assert jaxloop.load(tmp_path, mesh="data=1").config == config
    chat = Chat(jaxloop.load_tokenizer(tmp_path))
    assert len({chat.decode([token]) for token in range(380, 400)}) == 20
    assert len(chat.encode(chat.prompt("a b b a"))) == len(chat.encode(chat.prompt("a"))) + 3


@pytest.mark.slow
def test_int8_passes_on_random_weights_that_are_never_written(settings, monkeypatch):
    monkeypatch.setattr(Settings, "passes", [Pass("decode", 2, 8, 16)])
    (result,) = ours.passes(replace(settings, model=None, quantize="int8"))
    assert result.check == "not checked"
    assert len({token for reply in result.replies for token in reply}) > 4  # NaN would give only 0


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


def test_simulated_chains_take_under_a_quarter_of_the_steps_of_fixed_batches():
    """The 72B in int8 on 141 GB, which holds five chains that each spend 4,096 tokens."""
    lengths = np.random.default_rng(1).integers(100, 1201, 600)
    limits = simulation.gpu_limits("72B", "int8", 141, "layer:25%:50%x2", 600)
    device = simulation.simulate(lengths, limits)
    assert (lengths - 1).sum() / 256 < device.decoding_steps
    assert device.decoding_steps < simulation.in_fixed_batches(lengths, 5) / 4
    assert device.computed_rows < 1.4 * (lengths - 1).sum()
    assert device.pages * 64 * 100 * 2 * 8 * 128 * 2 < 0.9 * 141e9 - 72.7e9


def test_the_audit_finds_the_slices_of_stacked_weights_and_the_all_reduces():
    config = replace(SHAPES["0.5B"], num_layers=3, vocab_size=1000)
    placement = Placement(config, np.dtype("float32"), device_mesh("model=2", config.head_groups))
    with patch("jaxloop.model.layouts._can_view", lambda _: False):
        programs = compile_job(placement, Schedule.parse(None, 3), 2, 20, 2, options=OPTIMISED)
    (decode,) = [program for program in programs if program.name == "decode"]
    text, (weights, cache) = decode.compiled.as_text(), decode.large_arrays
    assert len(audit.copies(text, weights)) >= 7
    assert audit.copies(text, {max(cache)}) == []
    assert audit.collectives(text)["all-reduce", 2 * 896] == 2


def test_the_audit_counts_waits_sorts_and_the_part_of_an_array_that_is_read():
    def program(table, rows):
        total = jax.lax.fori_loop(0, rows[0], lambda at, sum: sum + table[rows + at], table[:8])
        return jax.lax.cond(rows[1] > 0, jnp.sort, jnp.negative, total)

    lowered = jax.jit(program).lower(jnp.zeros((1000, 256)), jnp.arange(8))
    text = lowered.compile(OPTIMISED).as_text()
    assert (audit.host_waits(text), audit.sorts(text)) == (2, 1)
    assert 2 * 8 * 256 * 4 <= audit.bytes_read(text) < 100 * 256 * 4


@pytest.mark.parametrize("name", few_shot.JOBS)
@pytest.mark.slow
def test_a_few_shot_job_is_a_task_of_the_harness(tmp_path, name):
    job = few_shot.JOBS[name]
    few_shot.write_task(job, tmp_path / name, None, None)
    task = HarnessTask(name, include_path=str(tmp_path / name), shots=job.shots)
    assert len(task.plain_documents) == job.items
    prompt = next(iter(task.plain_documents.values())).requests[0].args[0]
    assert prompt.count("Question:") == job.shots + 1


@pytest.mark.parametrize(
    ("pairs", "agrees"),
    [
        ([("one", "one"), ("two", "two")], True),
        ([("one", "one"), ("two", "too")], False),
        ([([-1.0, -2.0], [-1.001, -2.0])], True),
        ([([-1.0, -2.0], [-1.0, -2.1])], False),
    ],
)
def test_few_shot_answers_must_agree_in_float32(pairs, agrees):
    assert few_shot.compared(Result("job", "peer", [1]), pairs, "float32").agrees == agrees

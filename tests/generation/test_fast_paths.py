"""Each way of saving work gives transformers' tokens, and is really taken."""

import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxloop
from jaxloop import Schedule, generate
from jaxloop.generation.batching import shared_prefix
from jaxloop.model.forward import decode_step, prefill
from jaxloop.model.kv_cache import KVCache
from jaxloop.model.step_table import StepTable
from jaxloop.runtime import backend
from tests import reference
from tests.checkpoints import random_ids, random_prompts, save_random
from tests.recording import Recorder
from tests.reference import PATHS, assert_close, assert_greedy

LOOP = "block:2:5x2"
PREFIX = random_ids(70, seed=99).tolist()
ALIKE = [PREFIX + tail for tail in random_prompts(1, 30, 7, 12, 3)]


@pytest.fixture(scope="module")
def theirs(saved):
    return reference.load(saved(), PATHS[LOOP])


@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_shared_prefix_is_read_once(model, theirs, batch_size):
    recorder = Recorder()
    replies = generate(
        model, ALIKE, schedule=LOOP, stop_ids=(), batch_size=batch_size, stopwatch=recorder
    )
    assert_greedy(theirs, ALIKE, replies, 16)
    prefix, *rest = recorder.named("prefill")
    assert (prefix.rows, prefix.capacity) == (1, 72)
    assert len(rest) == (3 if batch_size else 1)
    assert all(call.lowered.args_info[0][3].shape[1] <= 32 for call in rest)


@pytest.mark.parametrize(
    ("rows", "shared"),
    [
        (ALIKE, 70),
        ([PREFIX] * 9, 69),  # each keeps a token, whose logits choose its first
        ([*ALIKE * 9, PREFIX[:20]], 19),
        ([*ALIKE * 9, [255 - PREFIX[0], *PREFIX[1:]]], 0),
        (ALIKE[:2], 0),  # too little to save
        ([PREFIX * 9], 0),
    ],
)
def test_what_is_shared(rows, shared):
    assert shared_prefix(list(map(np.array, rows)), 256) == shared


@pytest.mark.parametrize(
    ("mesh", "layout"),
    [
        ("data=1", "stacked"),
        pytest.param("data=2", "stacked", marks=pytest.mark.exhaustive),
        ("data=2", "separate"),
    ],
)
def test_finished_rows_are_dropped(loaded, theirs, monkeypatch, mesh, layout):
    monkeypatch.setattr(backend, "prefill_tokens", lambda: 32)  # so that groups are joined too
    prompts, stops, recorder = random_prompts(*range(2, 17)), range(0, 256, 9), Recorder()
    model = loaded(mesh=mesh, layout=layout)
    settings = {"max_new_tokens": 400, "stop_ids": stops, "stopwatch": recorder}
    replies = generate(model, prompts, schedule=LOOP, **settings)
    assert_greedy(theirs, prompts, replies, 400, stops)
    assert len(recorder.named("prefill")) >= 4
    rows = [call.rows for call in recorder.named("decode")]
    assert rows[0] == 16
    assert rows[-1] <= 8


def test_a_sample_survives_sharing_and_dropping(model):
    settings = {"max_new_tokens": 400, "stop_ids": range(0, 256, 20), "temperature": 1.0}
    recorder = Recorder()
    together = generate(model, ALIKE, stopwatch=recorder, **settings)
    assert len({call.rows for call in recorder.named("decode")}) > 1
    assert together[::2] == [generate(model, [prompt], **settings)[0] for prompt in ALIKE[::2]]


@pytest.mark.parametrize(
    ("schedule", "budget", "unrolled"),
    [(LOOP, 140, True), (LOOP, 16, False), ("model:x4", 140, False)],
)
def test_separate_weights_unroll_only_long_replies_of_shallow_loops(
    saved, loaded, schedule, budget, unrolled
):
    prompts, recorder = random_prompts(3, 8), Recorder()
    settings = {"max_new_tokens": budget, "stop_ids": (), "stopwatch": recorder}
    replies = generate(loaded(layout="separate"), prompts, schedule=schedule, **settings)
    theirs = reference.load(saved(), PATHS.get(schedule, PATHS["none"] * 4))
    assert_greedy(theirs, prompts, replies, budget)
    for call in recorder.named("decode"):
        assert ("stablehlo.case" not in call.lowered.as_text()) == unrolled


@pytest.mark.parametrize("mesh", ["data=1", "data=2,model=4"])
def test_a_gpus_paths_with_xlas_kernel_in_cudnns_place(saved, theirs, monkeypatch, mesh):
    jax.clear_caches()  # JAX does not know that a trace depends on the back end's name
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(backend, "attention_kernel", lambda *_: "xla")
    model, recorder = jaxloop.load(saved(), dtype="float32", mesh=mesh), Recorder()
    settings = {"max_new_tokens": 40, "stop_ids": (), "stopwatch": recorder}
    replies = generate(model, ALIKE, schedule=LOOP, **settings)
    jax.clear_caches()
    assert_greedy(theirs, ALIKE, replies, 40)
    assert model.layout == "separate"
    assert all("stablehlo.sort" in call.lowered.as_text() for call in recorder.named("prefill"))


def test_fused_attention_skips_any_padding(model):
    ids, mask = random_ids(3, 24), random_ids(3, 24, seed=1) > 80
    ids[:, :12], mask[:, :12], mask[:, -1] = ids[0, :12], mask[0, :12], True
    fused, steps = jax.jit(prefill, static_argnums=5), StepTable.of(Schedule.parse(LOOP, 8))
    _, prefix, _ = fused(model, None, ids[:1, :12], mask[:1, :12], steps, "xla")
    logits, *_ = fused(model, prefix, ids[:, 12:], mask[:, 12:], steps, "xla")
    assert_close(logits, model(ids, mask, schedule=LOOP)[:, -1])


@pytest.mark.parametrize(
    ("platform", "capability", "dtype", "head_dim", "kernel"),
    [
        ("PJRT C API\ncuda 13000", "9.0", jnp.bfloat16, 128, "cudnn"),
        ("PJRT C API\ncuda 13000", "10.0", jnp.bfloat16, 64, "cudnn"),
        ("PJRT C API\ncuda 13000", "7.5", jnp.bfloat16, 128, None),
        ("PJRT C API\ncuda 13000", "9.0", jnp.float32, 128, None),
        ("PJRT C API\ncuda 13000", "9.0", jnp.bfloat16, 12, None),
        ("PJRT C API\nrocm 60000", "gfx942", jnp.bfloat16, 128, None),
    ],
)
def test_where_cudnn_is_used(monkeypatch, platform, capability, dtype, head_dim, kernel):
    client = SimpleNamespace(platform_version=platform)
    device = SimpleNamespace(client=client, compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert backend.attention_kernel(np.dtype(dtype), head_dim) == kernel


def test_decoding_reads_no_block_past_the_live_part_of_the_cache(model):
    """A masked NaN poisons the result of any attention that reads it."""
    ids, steps = random_ids(1, 101), StepTable.of(Schedule.parse(None, 8))
    cache = KVCache.empty(model.config, 8, 1, 256, model.dtype)
    _, cache, _ = jax.jit(decode_step)(model, cache, ids[:, :100], steps)
    cache = cache._replace(values=cache.values.at[..., 128:, :].set(jnp.nan))
    logits, *_ = jax.jit(decode_step)(model, cache, ids[:, 100:], steps)
    assert_close(logits, model(ids)[:, -1])


@pytest.mark.parametrize(
    ("dtype", "layout"), [("float32", "stacked"), ("float32", "separate"), ("bfloat16", "stacked")]
)
def test_no_step_copies_or_converts_the_cache(tmp_path, dtype, layout):
    """With SmolLM2's heads and the counting job's sizes, because XLA's choices depend on them."""
    sizes = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}
    folder = save_random(tmp_path, model_type="llama", num_hidden_layers=2, **sizes)
    model, recorder = jaxloop.load(folder, dtype=dtype, mesh="data=1", layout=layout), Recorder()
    prompts = [PREFIX[:38] + tail for tail in random_prompts(*[104] * 8)]
    generate(model, prompts, schedule="model:x3", max_new_tokens=2, stopwatch=recorder)
    for call in (*recorder.named("prefill")[1:], *recorder.named("decode")):
        loops = call.program.as_text().partition("\nENTRY")[0]
        whole_cache = r"= \w+\[6,8,3,\d+,\d+\]\S* "
        assert re.search(whole_cache + "dynamic-update-slice", loops)
        assert not re.search(whole_cache + r"(copy|convert)\(", loops)


def test_bfloat16_tokens_are_the_references_or_near_ties(loaded, theirs, layout):
    model = loaded(dtype="bfloat16", layout=layout)
    replies = generate(model, ALIKE, schedule=LOOP, max_new_tokens=40, stop_ids=())
    for prompt, reply in zip(ALIKE, replies, strict=True):
        logits = reference.logits(theirs, [prompt + reply])[0, len(prompt) - 1 : -1]
        assert np.max(logits.max(-1) - logits[range(40), reply]) < 0.1 * logits.std()


def test_memory_is_linear_in_the_prompts_length(model):
    def working_bytes(length):
        recorder = Recorder()
        generate(model, random_prompts(length), max_new_tokens=1, stopwatch=recorder)
        return recorder.calls[0].program.memory_analysis().temp_size_in_bytes

    assert working_bytes(2040) < 4.4 * working_bytes(510)


def test_nearby_batch_sizes_and_lengths_share_their_programs(model):
    recorder = Recorder()
    for count, length in [(9, 17), (10, 20), (12, 24)]:
        generate(model, random_prompts(*[length] * count), stopwatch=recorder)
    assert len({(call.name, call.rows, call.capacity) for call in recorder.calls}) == 3

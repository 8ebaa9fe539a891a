"""Each way of saving work gives transformers' tokens, and is really taken."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxloop
from jaxloop import Schedule, generate, score
from jaxloop.devices import backend
from jaxloop.engine.footprint import Footprint
from tests import reference
from tests.checkpoints import random_ids, random_prompts, save_random
from tests.recording import Recorder, assert_cache_stays_in_place, likelihoods, totals
from tests.reference import PATHS, assert_close, assert_greedy

LOOP, PAGE = "block:2:5x2", 16
PREFIX = random_ids(70, seed=99).tolist()
ALIKE = [PREFIX + tail for tail in random_prompts(1, 30, 7, 12, 3)]


@pytest.fixture(scope="module")
def theirs(saved):
    return reference.load(saved(), PATHS[LOOP])


def distinct_tokens(sequences):
    return len({tuple(ids[:stop]) for ids in sequences for stop in range(1, len(ids) + 1)})


@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_tree_of_prompts_is_read_once_and_stored_once(model, theirs, batch_size):
    questions = [PREFIX + own for own in random_ids(2, 40, seed=50).tolist()]
    prompts, recorder = [*ALIKE, *([*q, end] for end in range(3) for q in questions)], Recorder()
    replies = generate(
        model, prompts, schedule=LOOP, stop_ids=(), batch_size=batch_size, stopwatch=recorder
    )
    assert_greedy(theirs, prompts, replies, 16)
    assert recorder.prefilled < distinct_tokens(prompts) + 2 * PAGE * len(recorder.chunks)
    assert recorder.prefilled < sum(map(len, prompts)) / 3
    written = sum((pages >= 0).sum() for pages in recorder.distinct("write_pages", "pages"))
    full_pages = {tuple(p[:end]) for p in prompts for end in range(PAGE, len(p) + 1, PAGE)}
    assert written == len(full_pages) + sum(len(prompt) % PAGE > 0 for prompt in prompts)


def test_replies_of_one_token_need_no_decoding_and_share_their_chunks(model, theirs):
    prompts, recorder = random_ids(8, 8).tolist(), Recorder()
    replies = generate(
        model, prompts, schedule=LOOP, max_new_tokens=1, stop_ids=(), stopwatch=recorder
    )
    assert_greedy(theirs, prompts, replies, 1)
    assert (len(recorder.chunks), recorder.named("decode")) == (2, [])


def test_choices_read_their_question_and_all_read_the_shots_once(model, theirs):
    questions = [PREFIX + own for own in random_prompts(9, 4, 12)]
    choices = [[7, 8, 9], [7, 8], [5], []]
    prompts, ends = zip(*((q, end) for end in choices for q in questions), strict=True)
    recorder, schedule = Recorder(), Schedule.parse(LOOP, 8)
    found = likelihoods(model, prompts, ends, [schedule], stopwatch=recorder)[schedule]
    pairs = zip(prompts, ends, strict=True)
    assert_close(totals(found), [reference.log_probability(theirs, *pair) for pair in pairs])
    assert recorder.prefilled == distinct_tokens([[*q, 7, 8] for q in questions])


def test_under_on_prompt_a_reply_is_not_shared_with_a_prompt_of_the_same_tokens(model):
    pairs = [(PREFIX[:10], PREFIX[10:20]), (PREFIX[:15], PREFIX[15:20])]
    alone = [score(model, [a], [b], schedule=LOOP + "@on=prompt")[0] for a, b in pairs]
    assert_close(score(model, *zip(*pairs, strict=True), schedule=LOOP + "@on=prompt"), alone)


@pytest.mark.parametrize(
    ("mesh", "layout"),
    [
        ("data=1", "stacked"),
        pytest.param("data=2", "stacked", marks=pytest.mark.exhaustive),
        pytest.param("data=2", "separate", marks=pytest.mark.slow),
    ],
)
def test_a_finished_row_goes_to_the_next_request(loaded, theirs, mesh, layout):
    prompts, recorder = random_prompts(*range(2, 14)), Recorder()
    long = {reference.greedy(theirs, prompt, 1)[0] for prompt in prompts[::4]}
    settings = {"max_new_tokens": 41, "stop_ids": (), "stopwatch": recorder, "batch_size": 4}
    settings |= {"draft": 0, "until": lambda ids: len(ids) > 1 and ids[0] not in long}
    replies = generate(loaded(mesh=mesh, layout=layout), prompts, schedule=LOOP, **settings)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_greedy(theirs, [prompt], [reply], 41 if reply[0] in long else 5)
    assert max(recorder.rows) == 4
    # Each fixed batch of four would take 40 steps.
    assert len(recorder.named("advance")) < 2 * 40


@pytest.mark.slow
def test_a_sample_survives_sharing_and_preemption(model, monkeypatch):
    settings = {"max_new_tokens": 200, "stop_ids": (), "temperature": 1.0}
    settings["schedule"] = LOOP + "@halt=0.5@on=prompt"
    alone = [generate(model, [prompt], **settings)[0] for prompt in ALIKE[::4]]
    limits, recorder = Footprint.limits, Recorder()

    def with_few_pages(*given):
        planned = limits(*given)
        return replace(planned, pools=tuple(pool._replace(pages=56) for pool in planned.pools))

    monkeypatch.setattr(Footprint, "limits", with_few_pages)
    assert generate(model, ALIKE, stopwatch=recorder, **settings)[::4] == alone
    assert any(chunk.is_reply.any() for chunk in recorder.chunks)
    assert {cache.pages for cache in recorder.decoded_caches} == {56}


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.slow)])
def test_a_request_that_overflows_spoils_no_other(saved, theirs, request, platform):
    if platform == "gpu":
        request.getfixturevalue("as_on_a_gpu")
    model = jaxloop.load(saved(), dtype="float32", mesh="data=1", layout="stacked")
    spoilt = next(token for token in range(255, 0, -1) if all(token not in p for p in ALIKE))
    expected = [reference.greedy(theirs, prompt, 6) for prompt in ALIKE]
    model.embed_tokens.weight[...] = model.embed_tokens.weight[...].at[spoilt].set(jnp.nan)
    prompts = [[*PREFIX, spoilt, 1], *ALIKE]
    settings = {"schedule": LOOP, "max_new_tokens": 6, "stop_ids": (), "batch_size": 4}
    assert generate(model, prompts, **settings)[1:] == expected
    scores = score(model, prompts, [[1]] * len(prompts), schedule=LOOP)
    assert np.isnan(scores).tolist() == [True] + [False] * len(ALIKE)


@pytest.mark.parametrize("mesh", ["data=1", pytest.param("data=2,model=4", marks=pytest.mark.slow)])
def test_a_gpus_paths(saved, theirs, as_on_a_gpu, mesh):
    model, recorder = jaxloop.load(saved(), dtype="float32", mesh=mesh), Recorder()
    prompts = [*ALIKE, PREFIX + random_ids(1100).tolist()]  # which spans several chunks
    settings = {"max_new_tokens": 40, "stop_ids": (), "stopwatch": recorder}
    assert_greedy(theirs, prompts, generate(model, prompts, schedule=LOOP, **settings), 40)
    assert model.layout == "separate"
    assert recorder.named("decode")[0].arguments["places"].shared is not None
    assert "attend_fused" in recorder.named("prefill")[0].lowered.as_text(debug_info=True)


@pytest.mark.parametrize(
    ("platform", "capability", "dtype", "head_dim", "kernel"),
    [
        ("PJRT C API\ncuda 13000", "9.0", jnp.bfloat16, 128, "cudnn"),
        ("PJRT C API\ncuda 13000", "10.0", jnp.bfloat16, 64, "cudnn"),
        ("PJRT C API\ncuda 13000", "9.0", jnp.bfloat16, 256, "cudnn"),
        ("PJRT C API\ncuda 13000", "8.0", jnp.bfloat16, 256, None),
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
    monkeypatch.setenv("JAXLOOP_KERNELS", "off")
    assert backend.attention_kernel(np.dtype(dtype), head_dim) is None


@pytest.mark.parametrize(
    ("capability", "head_dim", "kernel"),
    [("9.0", 256, "cudnn"), ("10.0", 256, None), ("12.0", 256, None), ("10.0", 128, "cudnn")],
)
def test_a_gradient_takes_wide_heads_to_cudnn_only_on_hopper(
    monkeypatch, capability, head_dim, kernel
):
    client = SimpleNamespace(platform_version="PJRT C API\ncuda 13000")
    device = SimpleNamespace(client=client, compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert backend.attention_kernel(jnp.bfloat16, head_dim) == "cudnn"
    assert backend.attention_kernel(jnp.bfloat16, head_dim, differentiable=True) == kernel


@pytest.mark.parametrize(
    ("dtype", "layout"), [("float32", "stacked"), ("float32", "separate"), ("bfloat16", "stacked")]
)
@pytest.mark.slow
def test_no_step_copies_or_converts_the_cache(tmp_path, dtype, layout):
    """With SmolLM2's heads and the counting job's sizes, because XLA's choices depend on them."""
    sizes = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}
    folder = save_random(tmp_path, model_type="llama", num_hidden_layers=2, **sizes)
    model, recorder = jaxloop.load(folder, dtype=dtype, mesh="data=1", layout=layout), Recorder()
    prompts = [PREFIX[:38] + tail for tail in random_prompts(*[104] * 8)]
    generate(model, prompts, schedule="model:x3", max_new_tokens=2, stopwatch=recorder)
    assert_cache_stays_in_place(recorder)


def test_stacked_layers_run_in_place_on_a_cpu(model, theirs):
    recorder = Recorder()
    replies = generate(model, ALIKE, schedule=LOOP, stop_ids=(), stopwatch=recorder)
    assert_greedy(theirs, ALIKE, replies, 16)
    stack = model.layers.mlp.up_proj.weight[...]
    (layer,) = recorder.named("decode")[3].arguments["layers"].modules()
    view = layer.mlp.up_proj.weight[...]
    assert view.unsafe_buffer_pointer() == stack.unsafe_buffer_pointer() + 3 * view.nbytes
    assert model.layout == "stacked"


@pytest.mark.slow
def test_bfloat16_tokens_are_the_references_or_near_ties(loaded, theirs, layout):
    model = loaded(dtype="bfloat16", layout=layout)
    replies = generate(model, ALIKE, schedule=LOOP, max_new_tokens=40, stop_ids=())
    for prompt, reply in zip(ALIKE, replies, strict=True):
        logits = reference.logits(theirs, [prompt + reply])[0, len(prompt) - 1 : -1]
        assert np.max(logits.max(-1) - logits[range(40), reply]) < 0.1 * logits.std()


def test_one_long_prompt_does_not_make_short_ones_pay_its_length(model):
    prompts, recorder = [*random_prompts(2000), *random_prompts(*[10] * 255)], Recorder()
    generate(model, prompts, max_new_tokens=2, stopwatch=recorder)
    assert sum(chunk.ids.size for chunk in recorder.chunks) < 1.5 * sum(map(len, prompts))
    assert recorder.named("prefill")[-1].arguments["inputs"].cached_pages.shape[1] * PAGE < 2000
    pages = max(cache.pages for cache in recorder.decoded_caches)
    assert pages * PAGE <= 64 * 256  # not 64 x 2,000


@pytest.mark.slow
def test_a_gpu_reads_a_full_pool_in_place_and_gathers_from_a_sparse_one(model, theirs, as_on_a_gpu):
    prompts, recorder = random_prompts(*[130] * 16), Recorder()
    settings = {"max_new_tokens": [70, *[3] * 15], "stop_ids": (), "stopwatch": recorder}
    assert_greedy(theirs, prompts[:1], generate(model, prompts, schedule=LOOP, **settings)[:1], 70)
    first, *_, last = (call.arguments["places"].private for call in recorder.named("decode"))
    assert first.pages is None
    assert last.pages.shape[1] <= first.starts.shape[1] / 4

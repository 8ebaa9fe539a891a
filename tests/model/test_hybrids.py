"""Qwen3.5 and Qwen3-Next, whose linear-attention layers keep a recurrent state."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForImageTextToText

import jaxloop
from convert.to_orbax import to_orbax
from convert.to_safetensors import to_safetensors
from jaxloop import InputError, Schedule
from jaxloop.engine.engine import Engine
from jaxloop.engine.footprint import Footprint
from jaxloop.engine.limits import Pool
from jaxloop.engine.prefix_tree import Packer, as_tokens
from jaxloop.engine.requests import ReplyRequest
from jaxloop.engine.workload import Workload
from jaxloop.generation.scoring import score_each
from jaxloop.model import segments
from jaxloop.placement import Placement
from tests import reference
from tests.checkpoints import HYBRIDS, random_ids, random_prompts
from tests.eval.folders import write_rows
from tests.recording import Recorder, likelihoods, totals
from tests.reference import PATHS, assert_close
from tests.reference_loops import Looped

LOOP = "block:2:5x2"  # two linear layers, around one with attention
slow = pytest.mark.slow
every_hybrid = pytest.mark.parametrize(
    "kind", ["qwen3.5", "qwen3-next", pytest.param("qwen3.5-moe", marks=slow)]
)


@every_hybrid
def test_looped_logits_with_padding_anywhere(saved, loaded, kind):
    ids, mask = random_ids(2, 90), np.random.default_rng(0).random((2, 90)) < [[0.7], [1]]
    theirs, ours = reference.load(saved(kind), PATHS[LOOP]), loaded(kind)(ids, mask, schedule=LOOP)
    for row, real in enumerate(mask):
        assert_close(ours[row][real], reference.logits(theirs, [ids[row][real]])[0])


@pytest.mark.parametrize(
    ("kind", "mesh", "schedule"),
    [
        ("qwen3.5", "data=1", LOOP),
        pytest.param("qwen3.5", "data=1", "path:0,1,1", marks=pytest.mark.exhaustive),
        pytest.param("qwen3-next", "data=2,model=4", LOOP, marks=slow),
        *(
            pytest.param(kind, "data=2,model=2", "none", marks=pytest.mark.exhaustive)
            for kind in HYBRIDS
        ),
    ],
)
def test_replies_and_choices_after_a_prefix_of_several_chunks(saved, loaded, kind, mesh, schedule):
    ours, path = loaded(kind, mesh=mesh), PATHS.get(schedule, [0, 1, 1])
    theirs = reference.load(saved(kind), path, use_cache=False)  # its cache needs full attention
    prompts = [random_ids(600).tolist() + own for own in random_prompts(1, 3, 30, 45)]
    prompts += [prompts[2], [5]]
    settings = {"schedule": schedule, "max_new_tokens": 9, "stop_ids": (), "batch_size": 4}
    reference.assert_greedy(theirs, prompts, jaxloop.generate(ours, prompts, **settings), 9)
    pairs = [(prompt, end) for prompt in prompts[2:] for end in ([7], [7, 8, 9], [7, 8, 3, 4])]
    expected = [reference.log_probability(theirs, *pair) for pair in pairs]
    assert_close(jaxloop.score(ours, *zip(*pairs, strict=True), schedule=schedule), expected)


@slow
def test_as_on_a_gpu(saved, loaded, as_on_a_gpu):
    prompts = [random_ids(150).tolist() + own for own in random_prompts(1, 30, 45)]
    replies = jaxloop.generate(loaded("qwen3.5"), prompts, schedule=LOOP, stop_ids=())
    reference.assert_greedy(reference.load(saved("qwen3.5"), PATHS[LOOP]), prompts, replies, 16)


def test_a_few_shot_prefix_is_computed_once(loaded):
    prompts = [random_ids(800).tolist() + random_ids(40, seed=n + 1).tolist() for n in range(40)]
    recorder, plain = Recorder(), [Schedule.parse(None, loaded("qwen3.5").config)]
    list(score_each(loaded("qwen3.5"), prompts, [[7]] * 40, plain, stopwatch=recorder))
    assert 2400 - 40 <= recorder.prefilled <= 2400 + 5 * 16


@slow
def test_preempted_rows_carry_on_exactly(saved, loaded):
    model, prompts, recorder = loaded("qwen3.5"), random_prompts(20, 21, 22), Recorder()
    schedule = Schedule.parse(LOOP, model.config)
    limits = Footprint(Placement.of(model)).limits(Workload.of(schedule, 22, 300, 3))
    tight = replace(limits, pools=(Pool(limits.pools[0].slots, 32),))
    engine, replies = Engine(model, schedule, tight, recorder), {}
    for prompt in prompts:
        engine.add(ReplyRequest(np.array(prompt, np.int32), 300))
    for outputs in engine.run():
        replies |= {id: result.ids for id, _, result, *_ in outputs if result}
    assert any(chunk.is_reply.any() for chunk in recorder.chunks)
    theirs = reference.load(saved("qwen3.5"), PATHS[LOOP])
    reference.assert_greedy(theirs, prompts, [replies[at] for at in range(3)], 300)


@slow
def test_schedules_that_fork_together(saved, loaded):
    model, texts = loaded("qwen3.5"), ["none", LOOP, "layer:2:4x3", "path:0:3,5,5,4:8"]
    prompts = [random_ids(530).tolist() + own for own in random_prompts(3, 30)]
    schedules = [Schedule.parse(text, model.config) for text in texts]
    for schedule, found in likelihoods(model, prompts, [[7, 8]] * 2, schedules).items():
        theirs = reference.load(saved("qwen3.5"), PATHS[texts[schedules.index(schedule)]])
        expected = [reference.log_probability(theirs, prompt, [7, 8]) for prompt in prompts]
        assert_close(totals(found), expected)


@slow
def test_options_between_passes(saved, loaded):
    options = {"passes": 3, "step": 0.5, "on": "prompt", "halt": 0.4}
    theirs, (prompt,) = Looped(saved("qwen3.5"), {(4, 7): options}), random_prompts(40)
    settings = {"schedule": "block:4:7x3@step=0.5@on=prompt@halt=0.4", "stop_ids": ()}
    replies = jaxloop.generate(loaded("qwen3.5"), [prompt], **settings)
    reference.assert_greedy(theirs.after(prompt), [prompt], replies, 16)


@slow
def test_slopes_through_a_tree_equal_pytorchs(saved, loaded):
    prompts = [random_ids(40).tolist() + own for own in random_prompts(3, 9)]
    found = jaxloop.slopes(loaded("qwen3.5"), prompts, [[7, 8], [9, 1]])
    theirs, scale = (
        reference.load(saved("qwen3.5"), PATHS[LOOP]),
        torch.zeros((), requires_grad=True),
    )
    reference.scale_branches(theirs.model.layers[5:8], [(scale, scale)] * 3)
    theirs.config.use_cache = False
    total = sum(map(reference.log_probability, [theirs] * 2, prompts, [[7, 8], [9, 1]]))
    assert_close([found[2, 5]], [torch.autograd.grad(total / 2, scale)[0]], 1e-3)


@slow
def test_the_gradient_of_an_embedding_equals_pytorchs(saved, loaded):
    x = np.random.default_rng(0).standard_normal((1, 70, 64), np.float32)
    model, theirs = loaded("qwen3-next"), reference.load(saved("qwen3-next"), PATHS[LOOP])
    ours = jax.grad(lambda x: model(inputs_embeds=x, schedule=LOOP)[0, -1, 7])(jnp.asarray(x))
    given = torch.tensor(x, requires_grad=True)
    logit = theirs(inputs_embeds=given, use_cache=False).logits[0, -1, 7]
    assert_close(ours, torch.autograd.grad(logit, given)[0], 1e-3)


@every_hybrid
def test_an_export_with_scales(saved, tmp_path, kind):
    to_safetensors(saved(kind), tmp_path / "deep", f"{LOOP}@scale=0.5")
    theirs, ids = reference.load(saved(kind), PATHS[LOOP]), random_ids(2, 24)
    reference.scale_branches(theirs.model.layers[5:8], [(0.5, 0.5)] * 3)
    exported = reference.load(tmp_path / "deep")
    assert_close(reference.logits(exported, ids), reference.logits(theirs, ids))


@slow
@pytest.mark.parametrize("kind", HYBRIDS)
def test_what_is_converted_and_then_saved(saved, tmp_path, kind):
    to_orbax(saved(kind), tmp_path / "converted")
    jaxloop.save(jaxloop.load(tmp_path / "converted", mesh="data=1"), tmp_path / "again")
    again, theirs = reference.load(tmp_path / "again"), reference.load(saved(kind))
    assert_close(*(reference.logits(model, random_ids(2, 24)) for model in (again, theirs)))


@slow
def test_the_text_model_from_inside_a_multimodal_checkpoint(saved, tmp_path):
    text, ids = reference.load(saved("qwen3.5")), random_ids(2, 24)
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
    parts = {"text_config": text.config.to_dict(), "vision_config": vision}
    config = AutoConfig.for_model("qwen3_5", tie_word_embeddings=True, **parts)
    whole = AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path / "whole")
    expected = whole(torch.tensor(ids)).logits
    assert_close(jaxloop.load(tmp_path / "whole", mesh="data=1")(ids), expected)
    to_safetensors(tmp_path / "whole", tmp_path / "text", None)
    assert_close(reference.logits(reference.load(tmp_path / "text"), ids), expected)


@slow
def test_int8_in_bfloat16_stays_close(loaded):
    prompts, ends = random_prompts(40, 41), [[7, 8, 9]] * 2
    rounded = loaded("qwen3.5", "bfloat16", quantize="int8")
    assert_close(*(jaxloop.score(m, prompts, ends) for m in (rounded, loaded("qwen3.5"))), 0.05)
    assert [len(r) for r in jaxloop.generate(rounded, prompts, stop_ids=())] == [16, 16]


@slow
def test_an_overflow_spoils_only_what_follows_it(loaded):
    x = np.random.default_rng(0).standard_normal((1, 50, 64), np.float32)
    model, spoilt = loaded("qwen3.5"), np.where(np.arange(50)[:, None] == 20, np.inf, x)
    logits = model(inputs_embeds=spoilt, schedule="path:0:3")[0]
    assert_close(logits[:20], model(inputs_embeds=x, schedule="path:0:3")[0, :20])
    assert np.isnan(logits[20:]).all()


def test_what_has_no_meaning_is_refused(saved, loaded):
    with pytest.raises(InputError, match="layer 2 has linear attention"):
        loaded("qwen3.5")([[1]], schedule=Schedule.parse(f"{LOOP}@cache=first", 8))
    assert Schedule.parse("layer:3:4x2@cache=first", loaded("qwen3.5").config).path.count(3) == 2
    with pytest.raises(InputError, match="cannot be stacked"):
        jaxloop.load(saved("qwen3.5"), layout="stacked")


@slow
def test_the_commands_and_a_lora_that_peft_reads(cli, saved, loaded, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [(f"q{n}:", "a") for n in range(16)])
    model = ["--model", saved("qwen3.5"), "--mesh=data=1"]
    items = ["--data", data, "--max-new-tokens=2"]
    assert cli("trace", "Hello", *model, "--out=a").code == cli("plan", *model).code == 0
    assert cli("sweep", *model, *items, "--within=2:4", "--out=b").code == 0
    assert cli("tune", *model, *items, "--learn=lora", "--updates=3", "--out=c").code == 0
    merged = peft.PeftModel.from_pretrained(
        reference.load(saved("qwen3.5")), tmp_path / "c/adapter"
    )
    merged.merge_and_unload().save_pretrained(tmp_path / "merged")
    ids, learned = random_ids(2, 24), tmp_path / "c/schedule.json"
    expected = reference.logits(
        reference.load(tmp_path / "merged", [0, 1, 2, 2, 3, 3, 4, 5, 6, 7]), ids
    )
    assert_close(loaded("qwen3.5")(ids, schedule=learned), expected)
    to_safetensors(saved("qwen3.5"), tmp_path / "deep", learned)
    assert_close(reference.logits(reference.load(tmp_path / "deep"), ids), expected)


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=45), min_size=1, max_size=9),
    st.data(),
)
def test_segments_give_each_token_the_state_of_its_own_prefix(sequences, data):
    """Here a state is the list of the tokens that it has read."""
    packer, prefixes, writes = Packer(512), {}, {}
    for entry, tokens in enumerate(sorted(sequences)):
        indices = packer.add(as_tokens(tokens, None, None)).tolist()
        prefixes |= {index: tokens[: at + 1] for at, index in enumerate(indices)}
        writes.setdefault(data.draw(st.sampled_from(indices)), []).append(entry)
    registers, pool, seen = {segments.NONE: []}, {}, {}
    for segment in segments.plan(packer.ends.tolist(), {}, writes):
        assert segment.length <= segments.SEGMENT_TOKENS
        state = registers[segment.source]
        for index in range(segment.first, segment.first + segment.length):
            state = seen[index] = [*state, packer.tokens["id"][index]]
        registers[segment.target] = pool[segment.write] = state
    assert seen == prefixes
    assert all(pool[entry] == prefixes[index] for index, own in writes.items() for entry in own)

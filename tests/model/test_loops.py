"""Update rules, `@on=prompt`, `@cache=first` and `@halt`, against a PyTorch loop, in every path."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import jaxloop
from jaxloop import InputError, Schedule
from jaxloop.model.cost import Cost
from jaxloop.model.step_table import StepTable
from jaxloop.schedule.spans import SpanOptions
from tests import reference
from tests.checkpoints import random_ids, random_prompts, save_random
from tests.recording import (
    OPTIMISED,
    Recorder,
    assert_cache_stays_in_place,
    likelihoods,
    loss_and_gradient,
    reply_and_logits,
    totals,
    training_batch,
)
from tests.reference import assert_close
from tests.reference_loops import Looped

IDS = random_ids(2, 24)
PREFIX = random_ids(90, seed=9).tolist()
PROMPTS = [PREFIX + own for own in random_prompts(1, 6, 3, 2)]
ENDS = random_prompts(5, 1, 2, 7)


def momentum(x, gx, carry, k):
    """It runs on JAX's arrays and on PyTorch's, and uses all that a rule is given."""
    velocity, start = carry
    velocity = 0.5 * velocity + (gx - x) / (k + 1)
    return x + velocity + 0.1 * (start - x), (velocity, start)


def at_rest(x):
    return 0 * x, x


def layers(start, stop, **options):
    return {(at, at + 1): options for at in range(start, stop)}


MIXED = (
    "block:0:2x3@on=prompt@step=0.5@anchor=0.3+layer:2:4x4@halt=0.2@step=0.5@anchor=0.25"
    "+block:4:6x3@cache=first@scale=0.5+block:6:8x4@on=prompt@cache=first@halt=0.33"
)
RULED = "block:1:3x4@halt=0.3@cache=first+layer:4:6x2@on=prompt@scale=0.5+block:7:8x1"
_RULE = {"rule": momentum, "init": at_rest}
UNITS = {
    "block:2:5x3@on=prompt": {(2, 5): {"passes": 3, "on": "prompt"}},
    "block:2:5x3@cache=first": {(2, 5): {"passes": 3, "cache": "first"}},
    "block:2:4x6@halt=0.45": {(2, 4): {"passes": 6, "halt": 0.45}},
    MIXED: {
        (0, 2): {"passes": 3, "on": "prompt", "step": 0.5, "anchor": 0.3},
        **layers(2, 4, passes=4, halt=0.2, step=0.5, anchor=0.25),
        (4, 6): {"passes": 3, "cache": "first", "scale": 0.5},
        (6, 8): {"passes": 4, "on": "prompt", "cache": "first", "halt": 0.33},
    },
    RULED: {
        (1, 3): {"passes": 4, "halt": 0.3, "cache": "first", **_RULE},
        **layers(4, 6, passes=2, on="prompt", scale=0.5, **_RULE),
        (7, 8): {"passes": 1, **_RULE},
    },
}
WIDE = pytest.mark.exhaustive


def parsed(text):
    schedule = Schedule.parse(text, 8)
    return schedule.with_update(momentum, init=at_rest) if text == RULED else schedule


@pytest.fixture(scope="module")
def looped(saved):
    return functools.cache(lambda text: Looped(saved(), UNITS[text]))


@pytest.mark.parametrize("text", UNITS)
def test_logits_of_a_prompt_and_of_each_cached_step_after_it(model, looped, text):
    schedule, theirs = parsed(text), looped(text)
    assert_close(model(IDS, schedule=schedule), reference.logits(theirs.after(IDS[0]), IDS))

    prompt = IDS[0].tolist()
    reply, logits = reply_and_logits(model, prompt, schedule, 4)
    assert_close(logits, reference.logits(theirs.after(prompt), [prompt + reply])[0, -5:-1])


# @contrast changes only the logits, and is refused with @on=prompt.
NUMERIC_OPTIONS = [
    name
    for name, default in SpanOptions()._asdict().items()
    if not isinstance(default, str) and name != "contrast"
]


@pytest.mark.parametrize("name", sorted(set(NUMERIC_OPTIONS) - {"anchor", "halt"}))
def test_every_option_acts_and_leaves_the_last_word_to_halt_and_anchor(model, name):
    def logits(passes, more=""):
        return model(IDS, schedule=f"block:2:5x{passes}@{name}=0.5{more}")

    assert not np.allclose(logits(3), model(IDS, schedule="block:2:5x3"), atol=1e-3)
    assert_close(logits(3, "@anchor=1"), model(IDS))
    assert_close(logits(3, "@halt=1000000"), logits(2))  # every token halts after its second pass


@pytest.mark.parametrize("name", sorted(set(NUMERIC_OPTIONS) - {"anchor"}))
def test_every_option_keeps_to_its_own_span(model, name):
    undone = f"block:0:2x2+block:2:5x3@{name}=0.5@anchor=1"
    assert_close(model(IDS, schedule=undone), model(IDS, schedule="block:0:2x2"))


def test_every_option_has_a_finite_gradient_where_a_pass_changes_nothing(model):
    options = "".join(f"@{name}=0.5" for name in NUMERIC_OPTIONS if name != "scale")

    def total(embeddings):
        return model(inputs_embeds=embeddings, schedule=f"block:2:5x3{options}@scale=0").sum()

    embeddings = jax.random.normal(jax.random.key(0), (1, 3, model.config.hidden_size))
    assert np.isfinite(jax.grad(total)(embeddings)).all()


def test_with_every_option_on_the_prompt_only_decoding_agrees_with_scoring(model):
    """Decoding skips a reply's later passes, and scoring runs them and discards their output."""
    options = "".join(f"@{name}=0.5" for name in NUMERIC_OPTIONS)
    schedule, prompt = parsed(f"block:2:5x3@on=prompt{options}"), IDS[0].tolist()
    reply, logits = reply_and_logits(model, prompt, schedule, 4)
    decoded = jax.nn.log_softmax(logits)[np.arange(4), np.array(reply)].sum()
    assert_close(jaxloop.score(model, [prompt], [reply], schedule=schedule), [decoded])


@pytest.mark.parametrize("text", [text for text in UNITS if "halt" in text])
def test_the_thresholds_here_halt_some_tokens_and_not_others(looped, text):
    assert all(len(unit.unique()) > 1 for unit in looped(text).passes_used(PREFIX, []))


@pytest.mark.parametrize(
    ("text", "mesh", "layout"),
    [
        (MIXED, "data=2,model=2", "stacked"),
        pytest.param(RULED, "data=1", "separate", marks=pytest.mark.slow),
        pytest.param(MIXED, "data=2,model=2", "separate", marks=WIDE),
        pytest.param(RULED, "data=2,model=4", "stacked", marks=WIDE),
    ],
)
def test_decoding_after_a_shared_prefix(loaded, looped, text, mesh, layout):
    ours, recorder = loaded(mesh=mesh, layout=layout), Recorder()
    settings = {"max_new_tokens": 33, "stop_ids": (), "stopwatch": recorder}
    replies = jaxloop.generate(ours, PROMPTS, schedule=parsed(text), **settings)
    again = len(PREFIX) % 16 * len(recorder.chunks)  # what follows its last full page
    assert recorder.prefilled <= len(PREFIX) * ours.mesh.shape["data"] + 12 + again
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        reference.assert_greedy(looped(text).after(prompt), [prompt], [reply], 33)


@pytest.mark.parametrize(
    ("mesh", "layout"),
    [("data=2,model=2", "stacked"), pytest.param("data=1", "separate", marks=WIDE)],
)
def test_scores_and_passes_of_schedules_that_fork_together(loaded, looped, mesh, layout):
    texts = {parsed(text): text for text in UNITS}
    found = likelihoods(loaded(mesh=mesh, layout=layout), PROMPTS, ENDS, list(texts))
    for schedule, results in found.items():
        theirs, pairs = looped(texts[schedule]), list(zip(PROMPTS, ENDS, strict=True))
        assert_close(totals(results), [theirs.log_probability(*pair) for pair in pairs])
        if schedule.halting_units:
            used = [theirs.passes_used(prompt, end[:-1]) for prompt, end in pairs]
            extra = [result.extra_passes for result in results]
            assert extra == [(passes - 1).sum() for passes in used]


def test_gradients_of_the_scales_reach_through_reused_keys_and_a_rule(saved, model):
    schedule, theirs = parsed(RULED), Looped(saved(), UNITS[RULED])
    scales = np.array([step.scales for step in schedule.steps], np.float32)
    factor = torch.ones(2, requires_grad=True)  # of step 1, which makes the keys that are reused
    reference.scale_branches(theirs.units[0].copies[0][:1], [factor])
    sum(map(theirs.log_probability, PROMPTS, ENDS)).backward()
    batch = training_batch(PROMPTS, ENDS)
    _, gradient = loss_and_gradient(model, batch, StepTable.of(schedule), scales)
    assert_close(-gradient[1], factor.grad)

    factor.grad = None
    theirs.after(IDS[0])(torch.tensor(IDS)).logits[:, -1, 0].sum().backward()
    gradient = jax.grad(lambda s: model(IDS, schedule=schedule, scales=s)[:, -1, 0].sum())(scales)
    assert_close(gradient[1], factor.grad)


@WIDE
def test_a_bfloat16_gradient_passes_through_the_cache(loaded):
    table = StepTable.of(Schedule.parse("block:2:5x2@cache=first", 8))
    batch = training_batch(PROMPTS, ENDS)
    wide, narrow = (
        loss_and_gradient(loaded(dtype=dtype), batch, table, np.ones((11, 2), np.float32))[1]
        for dtype in ("float32", "bfloat16")
    )
    assert_close(narrow, wide, 0.1)


@WIDE
def test_a_gradient_keeps_no_whole_cache_for_each_step(model):
    batch = training_batch(random_ids(4, 72), random_ids(4, 1))

    def temporaries(passes):
        table = StepTable.of(Schedule.parse(f"model:x{passes}@cache=first", 8))
        scales = jax.ShapeDtypeStruct((table.size, 2), np.float32)
        program = loss_and_gradient.lower(model, batch, table, scales).compile(OPTIMISED)
        return program.memory_analysis().temp_size_in_bytes

    a_state = 4 * 72 * 64 * 4  # which here is also the size of one slot's keys and values
    assert temporaries(6) - temporaries(2) <= 2.5 * 32 * a_state


@WIDE
def test_a_rule_may_close_over_a_traced_value(model):
    def logit(size):
        rule = lambda x, gx, carry, k: (x + size * (gx - x), carry)  # noqa: E731
        return model(IDS, schedule=Schedule.parse("block:2:4x2", 8).with_update(rule))[0, -1, 0]

    low, high = (model(IDS, schedule=f"block:2:4x2@step={a}")[0, -1, 0] for a in (0.49, 0.51))
    assert jax.grad(logit)(0.5) == pytest.approx(float(high - low) / 0.02, rel=0.01)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda x, gx: gx, r"must take \(x, gx, carry, k\)"),
        (lambda x, gx, carry, k: (gx, carry > 0), "another shape or type"),
        (lambda x, gx, carry, k: gx, r"must return \(x, carry\)"),
        (lambda x, gx, carry, k: (gx, (x, gx)), "give init="),
        (lambda x, gx, carry, k: (gx if k else x, carry), "use jnp.where"),
    ],
)
def test_a_faulty_rule_is_named(model, rule, message):
    with pytest.raises(InputError, match=message):
        model(IDS, schedule=Schedule.parse("model:x2", 8).with_update(rule))


def test_a_reply_on_prompt_runs_the_plain_models_own_program(model):
    def decoding(schedule):
        recorder = Recorder()
        jaxloop.generate(model, IDS, schedule=schedule, stopwatch=recorder)
        return recorder.named("decode")[0].lowered.as_text(), len(recorder.decoded_caches)

    assert decoding("block:2:5x9@step=0.5@on=prompt") == decoding(None)


@pytest.mark.slow
def test_reused_keys_need_the_plain_models_cache_and_no_copy_of_it(tmp_path):
    """With SmolLM2's heads, because XLA's choices depend on the sizes."""
    sizes = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}
    folder = save_random(tmp_path, model_type="llama", num_hidden_layers=5, **sizes)
    model, recorder = jaxloop.load(folder, mesh="data=1"), Recorder()
    schedule = "block:0:2x3@cache=first+block:2:4x2@on=prompt"
    jaxloop.generate(
        model, random_prompts(*[104] * 8), schedule=schedule, max_new_tokens=2, stopwatch=recorder
    )
    assert len(recorder.named("allocate")) == 5 + 2  # the plain model's, and two for prompts
    assert_cache_stays_in_place(recorder)


def test_flops_and_cache_bytes_follow_the_options(saved, model):
    def counted(path, tokens):
        theirs = reference.load(saved(), path, attn_implementation="eager")
        with FlopCounterMode(display=False) as counter:
            reference.greedy(theirs, [1], tokens)
        return counter.get_total_flops()

    loop, plain, cost = reference.PATHS["block:2:5x2"], reference.PATHS["none"], Cost(model)
    expected = {
        "@halt=100": (counted(loop, 5), 11),
        "@on=prompt": (counted(loop, 1) + counted(plain, 5) - counted(plain, 1), 8),
        "@cache=first": (counted(loop, 5) - 3 * 5 * (2 * 2 * 64 * 32), 8),  # k_proj and v_proj
    }
    for option, (flops, slots) in expected.items():
        schedule = Schedule.parse(f"block:2:5x2{option}", 8)
        assert cost.flops(schedule, 1, 5) == pytest.approx(flops, rel=1e-4)
        assert cost.cache_bytes(schedule, 1, 5) == slots * 5 * 2 * 32 * 4


def test_windows_and_normed_keys_loop_too(saved, loaded):
    kind, options = "qwen3-yarn-windows", {"passes": 3, "cache": "first", "on": "prompt"}
    theirs = Looped(saved(kind), {(1, 3): options})  # two sliding layers
    ours = jaxloop.score(loaded(kind), PROMPTS, ENDS, schedule="block:1:3x3@cache=first@on=prompt")
    assert_close(ours, list(map(theirs.log_probability, PROMPTS, ENDS)))


def test_embeddings_take_the_place_of_ids(saved, model):
    x = np.random.default_rng(0).normal(size=(2, 24, 64)).astype(np.float32)
    theirs = reference.load(saved(), reference.PATHS["model:x2"])
    expected = theirs(inputs_embeds=torch.tensor(x[:, 4:])).logits
    x[:, :4], mask = np.nan, np.arange(24) >= np.full((2, 1), 4)
    assert_close(model(inputs_embeds=x, attention_mask=mask, schedule="model:x2")[:, 4:], expected)
    for arguments, message in [
        ({}, "exactly one of"),
        ({"input_ids": IDS, "inputs_embeds": x}, "exactly one of"),
        ({"inputs_embeds": x[..., :3]}, r"\[batch, time, 64\]"),
        ({"input_ids": IDS, "scales": jnp.ones(8)}, r"\[8 steps, 2\]"),
    ]:
        with pytest.raises(InputError, match=message):
            model(**arguments)

"""Readouts, contrast, hooks and attention weights, against loops written out in PyTorch."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

import jaxloop
from jaxloop import InputError, Schedule
from jaxloop.engine.workload import Workload
from jaxloop.model.cost import Cost
from jaxloop.model.step_table import StepTable
from tests import reference
from tests.checkpoints import random_ids, random_prompts
from tests.recording import likelihoods, loss_and_gradient, totals, training_batch
from tests.reference import PATHS, assert_close, assert_greedy
from tests.reference_steps import Stepped, contrasted

IDS = random_ids(2, 12)
PROMPTS = [random_ids(37, seed=9).tolist() + own for own in random_prompts(1, 9, 4)]
ENDS = random_prompts(3, 1, 2)
slow = pytest.mark.slow


def readouts(m, x):
    """Of block:2:5x3@step=0.5@anchor=0.25."""
    x, states = m.through(x, 0, 2), []
    first = m.through(x, 2, 5)
    for _ in range(3):
        x = x + 0.5 * (m.through(x, 2, 5) - x)
        states.append(x)
    states[-1] = 0.25 * first + 0.75 * x
    return torch.stack([m.head(m.through(state, 5)) for state in states])


def damped(m, x):
    early, _, logits = readouts(m, x)
    return contrasted(logits, early, 0.7, by_margin=True)


def skipped(m, x):
    return contrasted(m.head(m.through(x, 0)), m.head(m.through(m.through(x, 0, 2), 5)), 0.5)


def first_skipped(m, x):
    return contrasted(m.head(m.through(x, 0)), m.head(m.through(x, 3)), 0.5)


def whole(m, x):
    once = m.through(x, 0)
    return contrasted(m.head(m.through(once, 0)), m.head(once), 2)


def before_another_unit(m, x):
    def rest(x):
        x = m.through(x, 3, 5)
        for _ in range(2):
            x = x + 0.5 * (m.through(x, 5, 7) - x)
        return m.head(m.through(x, 7))

    once = m.through(x, 0, 3)
    return contrasted(rest(m.through(once, 1, 3)), rest(once), 0.3)


DAMPED = "block:2:5x3@step=0.5@anchor=0.25@contrast=0.7@weigh=margin"
CONTRASTS = {
    DAMPED: damped,
    "block:2:5x1@contrast=0.5": skipped,
    "block:0:3x1@contrast=0.5": first_skipped,
    "model:x2@contrast=2": whole,
    "block:1:3x2@contrast=0.3+block:5:7x2@step=0.5": before_another_unit,
}


def assert_runs_everywhere(model, schedule, theirs):
    assert_close(model(IDS, schedule=schedule), reference.logits(theirs, IDS))
    replies = jaxloop.generate(model, PROMPTS, schedule=schedule, max_new_tokens=12, stop_ids=())
    assert_greedy(theirs, PROMPTS, replies, 12)
    expected = [
        reference.log_probability(theirs, *pair) for pair in zip(PROMPTS, ENDS, strict=True)
    ]
    assert_close(jaxloop.score(model, PROMPTS, ENDS, schedule=schedule), expected)


@pytest.mark.parametrize(
    ("kind", "mesh", "text"),
    [
        ("qwen-untied", "data=1", DAMPED),
        pytest.param(
            "qwen-untied", "data=1", "block:1:3x2@contrast=0.3+block:5:7x2@step=0.5", marks=slow
        ),
        pytest.param("gemma2", "data=2,model=2", DAMPED, marks=slow),
        pytest.param("qwen3.5", "data=1", "block:2:5x1@contrast=0.5", marks=slow),
    ],
)
def test_contrast_in_a_call_in_decoding_and_in_scoring(saved, loaded, kind, mesh, text):
    assert_runs_everywhere(loaded(kind, mesh=mesh), text, Stepped(saved(kind), CONTRASTS[text]))


@slow
def test_contrasts_fork_from_the_plain_model(saved, model):
    schedules = [Schedule.parse(text, 8) for text in CONTRASTS]
    for schedule, found in likelihoods(model, PROMPTS, ENDS, schedules).items():
        theirs, pairs = Stepped(saved(), CONTRASTS[str(schedule)]), zip(PROMPTS, ENDS, strict=True)
        assert_close(totals(found), [reference.log_probability(theirs, *pair) for pair in pairs])


@slow
def test_a_gradient_and_given_scales_go_through_the_branch(model):
    schedule = Schedule.parse("block:2:5x2@contrast=0.5", 8)
    scales = np.random.default_rng(0).uniform(0.5, 1, (11, 2)).astype(np.float32)
    batch, table = training_batch(PROMPTS, ENDS), StepTable.of(schedule)
    loss, gradient = loss_and_gradient(model, batch, table, scales)
    scaled = schedule.with_scales(scales)
    assert_close(-loss, sum(jaxloop.score(model, PROMPTS, ENDS, schedule=scaled)))
    assert_close(model(IDS, schedule=schedule, scales=scales), model(IDS, schedule=scaled))
    assert gradient.shape == (11, 2)


def test_readouts_follow_each_pass_and_end_in_the_logits_before_contrast(saved, model):
    assert_close(
        model.readouts(IDS, schedule=DAMPED), reference.logits(Stepped(saved(), readouts), IDS)
    )
    for text in ("none", "layer:2:4x2", "block:1:3x2+block:4:6x2"):
        with pytest.raises(InputError, match="one repeated unit"):
            model.readouts(IDS, schedule=text)


def test_the_branch_is_paid_for_and_is_no_part_of_the_path(model):
    schedule, plain_loop = (Schedule.parse(f"block:2:5x2{end}", 8) for end in ("@contrast=1", ""))
    copied = Schedule.parse("path:0:5,2:8,5:8", 8)
    assert schedule.path == plain_loop.path
    assert Workload.of(schedule, 9, 9).slots == 14
    cost = Cost(model)
    assert (
        cost.flops(schedule, 9, 5)
        == cost.flops(copied, 9, 5) + 5 * 2 * 64 * model.config.vocab_size
    )
    assert str(Schedule.parse(DAMPED, 8).with_passes(1)) == "block:2:5x1@step=0.5@anchor=0.25"
    assert not Schedule.parse("model:x1@contrast=1", 8).is_plain


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("layer:2:4x2@contrast=1", "one unit"),
        ("block:1:2x2@contrast=1+block:3:4x2@contrast=1", "one unit"),
        ("block:1:2x2@contrast=1+block:3:4x2@on=prompt", "cannot go with @on=prompt"),
        ("block:1:2x2@weigh=margin", "needs one"),
        ("block:1:2x2@contrast=11", "from 0 to 10"),
    ],
)
def test_a_contrast_with_no_meaning_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        Schedule.parse(text, 8)


def steer(x, at):
    """It uses every field, and acts at one position on one step."""
    x += 0.01 * at.layer + 0.1 * at.pass_index
    return jnp.where(((at.step == 4) & (at.position_ids == 3))[..., None], -x, x)


def steered(m, x, prompt=None):
    """block:2:5x2@step=0.5 under `steer`. With `prompt`, it has @on=prompt."""

    def hook(x, step, layer, k):
        x = x + 0.01 * layer + 0.1 * k
        x[:, 3] *= -1 if step == 4 else 1
        return x

    for layer in (0, 1):
        x = hook(m.through(x, layer, layer + 1), layer, layer, 0)
    for k in (0, 1):
        y = x
        for layer in (2, 3):
            y = hook(m.through(y, layer, layer + 1), layer + 3 * k, layer, k)
        y = m.through(y, 4, 5)
        new = hook(x + 0.5 * (y - x), 4 + 3 * k, 4, k)
        if prompt is not None:
            new[:, prompt:] = (x if k else hook(y, 4, 4, 0))[:, prompt:]
        x = new
    for layer in (5, 6, 7):
        x = hook(m.through(x, layer, layer + 1), layer + 3, layer, 0)
    return m.head(x)


@pytest.mark.parametrize("mesh", ["data=1", pytest.param("data=2,model=2", marks=slow)])
def test_a_hook_acts_at_its_position_under_any_batching(saved, loaded, mesh):
    schedule = Schedule.parse("block:2:5x2@step=0.5", 8).with_hook(steer)
    assert_runs_everywhere(loaded(mesh=mesh), schedule, Stepped(saved(), steered))


@slow
def test_a_hook_leaves_out_the_passes_that_a_reply_skips(saved, model):
    schedule = Schedule.parse("block:2:5x2@step=0.5@on=prompt", 8).with_hook(steer)
    prompt, theirs = [5, 6], Stepped(saved(), lambda m, x: steered(m, x, 2))
    (reply,) = jaxloop.generate(model, [prompt], schedule=schedule, stop_ids=())
    assert_greedy(theirs, [prompt], [reply], 16)
    expected = [reference.log_probability(theirs, prompt, reply)]
    assert_close(jaxloop.score(model, [prompt], [reply], schedule=schedule), expected)


@slow
def test_a_hook_shares_nothing_with_the_plain_model_and_stays_out_of_the_branch(saved, model):
    def shift(x, at):
        return x + 0.1

    def expected(m, x):
        states = []
        for layer in PATHS["block:2:5x2"]:
            states.append(x := m.through(x, layer, layer + 1) + 0.1)
        return contrasted(m.head(x), m.head(m.through(states[4], 5)), 1)

    hooked = Schedule.parse("block:2:5x2@contrast=1", 8).with_hook(shift)
    found = likelihoods(model, PROMPTS[:1], ENDS[:1], [Schedule.parse(None, 8), hooked])
    theirs = reference.log_probability(Stepped(saved(), expected), PROMPTS[0], ENDS[0])
    assert_close(totals(found[hooked]), [theirs])


def test_a_hook_is_named_and_limited_as_a_rule_is(tmp_path, model):
    hooked = Schedule.parse(None, 8).with_hook(steer)
    assert str(hooked).startswith("none@hook=steer-")
    assert (hooked.is_plain, hooked.exportable) == (False, False)
    with pytest.raises(InputError, match="cannot be saved"):
        hooked.save(tmp_path / "schedule.json")
    with pytest.raises(InputError, match=r"must take \(x, at\)"):
        hooked.with_hook(lambda x: x)
    with pytest.raises(InputError, match=r"use jnp\.where"):
        model(IDS, schedule=hooked.with_hook(lambda x, at: x if at.step else -x))


class Centred(jaxloop.Block):
    def mlp_branch(self, x):
        y = super().mlp_branch(x)
        return jnp.where(self.layer_index == 5, y - y.mean(axis=1, keepdims=True), y)


class Doubled(jaxloop.Model):
    def __call__(self, *arguments, **options):
        return 2 * super().__call__(*arguments, **options)


LOOP = Schedule.parse("block:2:5x2", 8)


@pytest.mark.parametrize(
    "schedule",
    [
        LOOP.with_hook(lambda x, at: jnp.where(at.step == 9, x.at[:, 700].add(1), x)),
        LOOP.with_hook(lambda x, at: x.at[:, -1].add(1)),
        LOOP.with_hook(lambda x, at: x.at[1].multiply(0.5)),
        LOOP.with_hook(lambda x, at: x + np.ones((2, 12, 64))),
        LOOP.with_update(lambda x, gx, carry, k: (gx + carry, jnp.roll(gx, 1, axis=1))),
        LOOP.with_update(lambda x, gx, c, k: (gx * jnp.linalg.norm(x) / jnp.linalg.norm(gx), c)),
        LOOP.with_hook(lambda x, at: x - 0.03 * x.mean(axis=1, keepdims=True)),
        LOOP.with_hook(lambda x, at: x * (at.position_ids < at.position_ids.max())[..., None]),
    ],
    ids=["far place", "last place", "row", "shape", "token before", "norm", "mean", "maximum"],
)
@slow
def test_code_that_mixes_tokens_runs_in_a_call_and_is_refused_where_they_are_packed(
    model, schedule
):
    assert np.isfinite(model(IDS, schedule=schedule)).all()
    for packs in (
        lambda: jaxloop.generate(model, PROMPTS, schedule=schedule),
        lambda: jaxloop.score(model, PROMPTS, ENDS, schedule=schedule),
        lambda: model.new_cache(1, 8, schedule=schedule),
    ):
        with pytest.raises(InputError, match=r"jnp\.where on position_ids"):
            packs()


@slow
def test_so_are_such_a_block_and_a_models_own_call(saved, model):
    centred = jaxloop.load(saved(), block=Centred, mesh="data=1")
    assert np.isfinite(centred(IDS)).all()
    for packs in (jaxloop.score, jaxloop.slopes):
        with pytest.raises(InputError, match="Centred mixes tokens"):
            packs(centred, PROMPTS, ENDS)
    with pytest.raises(InputError, match=r"Doubled\.__call__ would not run"):
        jaxloop.generate(Doubled(model.config, rngs=nnx.Rngs(0)), PROMPTS)


@pytest.mark.parametrize("kind", ["qwen-untied", pytest.param("gemma2", marks=slow)])
def test_attention_weights_are_transformers_whatever_the_padding(saved, loaded, kind):
    theirs = reference.load(saved(kind), PATHS["block:2:5x2"], attn_implementation="eager")
    ids = random_ids(1, 20)
    expected = torch.stack(theirs(torch.tensor(ids), output_attentions=True).attentions)
    padded, mask = (np.pad(x, [(0, 0), (3, 0)]) for x in (ids, np.ones_like(ids)))
    ours = loaded(kind).attention_weights(padded, mask, schedule="block:2:5x2")
    assert_close(ours, np.pad(expected, [(0, 0)] * 3 + [(3, 0)] * 2))


def decoded(model, schedule, prompts, mask, steps, length):
    """Greedy tokens under `lax.scan`, and the logits of the prompts and of each step."""

    def step(state, _):
        logits, cache = model.extend(state[0].argmax(-1)[:, None], state[1])
        return (logits[:, 0], cache), (state[0].argmax(-1), logits[:, 0])

    cache = model.new_cache(len(prompts), length, schedule=schedule)
    first, cache = model.extend(prompts, cache, mask)
    _, (tokens, later) = jax.lax.scan(step, (first[:, -1], cache), length=steps)
    return tokens.T, jnp.concatenate([first, later.swapaxes(0, 1)], axis=1)


@pytest.mark.parametrize(
    ("kind", "mesh", "text", "form"),
    [
        ("qwen-untied", "data=1", "block:2:5x1@contrast=0.5", "kernel"),
        pytest.param("gemma2", "data=2,model=2", DAMPED, "xla", marks=slow),
        pytest.param("qwen-untied", "data=1", "block:2:5x1@contrast=0.5", "gpu", marks=slow),
        pytest.param("qwen3.5", "data=2", "block:2:5x1@contrast=0.5", "kernel", marks=slow),
    ],
)
def test_extend_decodes_under_scan(saved, loaded, request, monkeypatch, kind, mesh, text, form):
    if form == "gpu":
        request.getfixturevalue("as_on_a_gpu")
    monkeypatch.setenv("JAXLOOP_KERNELS", "on" if form == "kernel" else "off")
    prompts, padding = random_ids(3, 40), [0, 7, 35]
    mask = np.arange(40) >= np.array(padding)[:, None]
    run = jax.jit(decoded, static_argnums=(1, 4, 5))
    tokens, logits = run(loaded(kind, mesh=mesh), text, prompts, mask, 6, 44)
    theirs = Stepped(saved(kind), CONTRASTS[text])
    assert np.isnan(logits[0, 44:]).all()  # the first row runs past the cache's length
    for row, start in enumerate(padding):
        ids = [*prompts[row, start:], *tokens[row].tolist()][:44]
        assert_close(logits[row, start : start + len(ids)], reference.logits(theirs, [ids])[0])


def test_a_cache_refuses_what_it_cannot_hold(model):
    with pytest.raises(InputError, match="@on=prompt"):
        model.new_cache(1, 8, schedule="block:2:5x2@on=prompt")
    with pytest.raises(InputError, match="at most 2,048 tokens"):
        model.new_cache(1, 2049)
    with pytest.raises(InputError, match="has 1 rows, and input_ids 2"):
        model.extend(IDS, model.new_cache(1, 8))
    with pytest.raises(InputError, match=r"must come from model\.new_cache"):
        model.extend(IDS, None)
    shallow = jaxloop.Model(replace(model.config, num_layers=2), rngs=nnx.Rngs(0))
    with pytest.raises(InputError, match="is for 8 layers, not 2"):
        shallow.extend(IDS, model.new_cache(2, 8))

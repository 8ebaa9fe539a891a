"""Each kind of learned weights, and its gradient, against PyTorch and PEFT."""

import shutil

import jax
import peft
import pytest
import torch

import jaxloop
from convert.to_safetensors import to_safetensors
from jaxloop import InputError, Schedule
from jaxloop.model.step_table import StepTable
from jaxloop.training.gradients import Backprop, learned_of, loss_and_gradient
from tests import reference
from tests.checkpoints import random_ids, random_prompts
from tests.recording import likelihoods, totals, training_batch
from tests.reference import PATHS, assert_close, assert_greedy
from tests.training.learned import LOOP, in_torch, trained, untrained

IDS, PROMPTS, ENDS = random_ids(2, 12), random_prompts(9, 20), random_prompts(3, 2)
THRICE = [0, 1, 2, 3, 2, 3, 2, 3, 4, 5, 6, 7]
slow = pytest.mark.slow


def gradient(model, schedule, batch, *plain, **options):
    backprop = Backprop.of(schedule, of_scales=False, **options)
    return loss_and_gradient(model, batch, backprop, learned_of(schedule, of_scales=False), *plain)


def assert_same_gradients(ours, loss, own):
    loss.backward()
    for kind, arrays in own.items():
        for name, array in arrays.items():
            if not name.endswith("k_proj.bias"):  # whose gradient is nearly all rounding
                assert_close(ours[kind][name], array.grad)


@pytest.mark.parametrize(
    ("kinds", "text", "layers", "hooks"),
    [
        ("lora", LOOP, None, {}),
        ("map", "layer:2:4x3", None, {"maps": [(2, 0), (3, 1), (4, 1), (6, 1), (7, 1)]}),
        pytest.param("map", "none", {"map": (2, 3)}, {"maps": [(2, 0), (3, 1)]}, marks=slow),
        pytest.param("pass-lora", LOOP, None, {}, marks=slow),
        pytest.param(
            "inject", "layer:2:4x3", None, {"injections": [(2, 3, 4), (5, 6, 7)]}, marks=slow
        ),
        pytest.param("layers", LOOP, {"layers": (1, 2, 6)}, {}, marks=slow),
        (
            "lora,pass-lora,map,inject,layers",
            LOOP,
            None,
            {"maps": [(2, 0), (5, 1)], "injections": [(2, 5)]},
        ),
    ],
)
def test_gradients_and_tokens_are_pytorchs(saved, model, kinds, text, layers, hooks, tmp_path):
    trained(kinds, model, text, layers).save(tmp_path / "schedule.json")
    schedule = Schedule.parse(tmp_path / "schedule.json", 8)
    theirs, own = in_torch(saved(), schedule, PATHS[text], **hooks)
    loss = -sum(map(reference.log_probability, [theirs] * 2, PROMPTS, ENDS))
    ours, gradients = gradient(model, schedule, training_batch(PROMPTS, ENDS))
    assert float(ours) == pytest.approx(float(loss.detach()), rel=1e-4)
    assert_same_gradients(gradients, loss, own)
    with torch.no_grad():
        replies = jaxloop.generate(model, PROMPTS, schedule=schedule, max_new_tokens=5, stop_ids=())
        assert_greedy(theirs, PROMPTS, replies, 5)
        assert_close(model(IDS, schedule=schedule), reference.logits(theirs, IDS))


@slow
def test_a_later_pass_uses_the_last_lora_and_a_gradient_may_stop_early(saved, model):
    schedule = trained("pass-lora,lora", model, "block:2:4x2").with_passes(3)
    theirs, own = in_torch(saved(), schedule, THRICE, detached_at=4)
    loss = -sum(map(reference.log_probability, [theirs] * 2, PROMPTS, ENDS))
    _, gradients = gradient(model, schedule, training_batch(PROMPTS, ENDS), passes=2)
    assert_same_gradients(gradients, loss, own)


@slow
def test_the_loss_in_several_pieces_is_pytorchs(saved, model):
    schedule, prompts, ends = (
        trained("lora", model),
        random_prompts(2, 3, 4),
        random_prompts(99, 98, 97),
    )
    theirs, own = in_torch(saved(), schedule, PATHS[LOOP])
    loss = -sum(map(reference.log_probability, [theirs] * 3, prompts, ends))
    assert_same_gradients(gradient(model, schedule, training_batch(prompts, ends))[1], loss, own)


@pytest.mark.parametrize("text", ["block:2:5x3", pytest.param("layer:2:4x2", marks=slow)])
def test_an_untrained_injection_gives_the_plain_model(saved, model, text):
    plain = reference.logits(reference.load(saved()), IDS)
    assert_close(model(IDS, schedule=untrained("inject", model, text)), plain)


def test_the_hold_is_pytorchs_divergence_from_the_plain_model(saved, model):
    schedule, (prompt,), (rest,) = trained("lora", model), random_prompts(1), random_prompts(9)
    theirs, own = in_torch(saved(), schedule, PATHS[LOOP])
    ids = torch.tensor([prompt + rest[:-1]])
    looped, plain = (m(ids).logits.log_softmax(-1) for m in (theirs, reference.load(saved())))
    expected = torch.nn.functional.kl_div(looped, plain, reduction="sum", log_target=True)
    usual = StepTable.of(Schedule.parse(None, 8))
    ours, gradients = gradient(model, schedule, training_batch([prompt], [rest]), usual)
    assert float(ours) == pytest.approx(float(expected.detach()), rel=1e-4)
    assert_same_gradients(gradients, expected, own)


def test_nothing_is_computed_backward_below_the_first_trained_layer(model):
    schedule = trained("lora", model)
    backprop, learned = (
        Backprop.of(schedule, of_scales=False),
        learned_of(schedule, of_scales=False),
    )
    batch = training_batch(PROMPTS, ENDS)
    program = jax.make_jaxpr(loss_and_gradient.__wrapped__)(model, batch, backprop, learned)
    scans = [eqn.params for eqn in program.eqns if eqn.primitive.name == "scan"]
    assert sorted(scan["length"] for scan in scans if scan["reverse"]) == [3, 6]


@slow
def test_whole_layers_and_each_passs_lora_are_exported(saved, model, tmp_path):
    looped = trained("layers,lora,pass-lora", model, train_layers="1:4")
    to_safetensors(saved(), tmp_path / "deep", looped)
    theirs, _ = in_torch(saved(), looped, PATHS[LOOP])
    theirs.forward = torch.no_grad(theirs.forward)
    assert_close(
        reference.logits(reference.load(tmp_path / "deep"), IDS), reference.logits(theirs, IDS)
    )


@pytest.mark.slow
def test_learned_schedules_fork_from_one_plain_pass_on_a_mesh(loaded, model):
    schedules = [
        trained("layers,inject", model),
        trained("map,pass-lora", model),
        trained("lora", model, None, {"lora": (2, 3, 4)}),
    ]
    sharded = loaded(mesh="data=2,model=2", layout="separate")
    for schedule, found in likelihoods(sharded, PROMPTS, ENDS, schedules).items():
        assert_close(totals(found), jaxloop.score(model, PROMPTS, ENDS, schedule=schedule))


def test_peft_loads_the_adapter_and_an_export_merges_it(saved, model, tmp_path):
    control, looped = trained("lora", model, None, {"lora": (2, 3, 4)}), trained("lora", model)
    control.save(tmp_path / "control.json")
    looped.save(tmp_path / "schedule.json")
    theirs = peft.PeftModel.from_pretrained(reference.load(saved()), tmp_path / "control-adapter")
    assert_close(model(IDS, schedule=tmp_path / "control.json"), reference.logits(theirs, IDS))
    assert to_safetensors(saved(), tmp_path / "deep", tmp_path / "schedule.json") == looped
    exported = reference.logits(reference.load(tmp_path / "deep"), IDS)
    assert_close(model(IDS, schedule=looped), exported)
    assert reference.distance(model(IDS, schedule=LOOP), exported) > 0.1
    shutil.rmtree(tmp_path / "adapter")
    with pytest.raises(InputError, match="adapter, are missing"):
        Schedule.parse(tmp_path / "schedule.json", 8)


def test_maps_are_saved_and_refused_by_export_and_by_another_model(saved, loaded, model, tmp_path):
    (control := trained("map", model, None, {"map": (2, 3)})).save(tmp_path / "control.json")
    assert Schedule.parse(tmp_path / "control.json", 8).steps == control.steps
    with pytest.raises(InputError, match="its maps or injection change the hidden state"):
        to_safetensors(saved(), tmp_path / "deep", control)
    for schedule in (
        control,
        trained("lora", model),
        trained("layers", model),
        trained("inject", model),
    ):
        with pytest.raises(InputError, match="for another model"):
            loaded("qwen-tied-14-2")(IDS, schedule=schedule)

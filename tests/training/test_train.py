"""`jaxloop.train`."""

import itertools
import struct
from dataclasses import replace

import jax
import numpy as np
import optax
import pytest
import torch
from tensorboardX.proto.event_pb2 import Event

import jaxloop
from jaxloop import InputError, Schedule
from jaxloop.devices.hardware import CPU, PLATFORMS
from jaxloop.engine.requests import Text
from jaxloop.training.batches import training_batches
from tests import reference
from tests.checkpoints import random_prompts
from tests.reference import PATHS, assert_close
from tests.training.learned import LOOP, in_torch, untrained

HI = [{"role": "user", "content": "Hi"}]
PAIRS = list(zip(random_prompts(9, 20, 4), random_prompts(3, 2, 7), strict=True))


@pytest.mark.parametrize("mesh", ["data=1", pytest.param("data=2,model=2", marks=pytest.mark.slow)])
def test_two_updates_are_pytorchs_and_leave_the_model_as_it_was(saved, loaded, model, mesh):
    ours, seen = loaded(mesh=mesh), []
    before = jax.tree.map(np.array, jax.tree.leaves(ours))
    looped = jaxloop.train(
        ours,
        LOOP,
        PAIRS,
        learn="layers",
        optimizer=optax.sgd(0.05),
        updates=2,
        on_update=lambda update, metrics: seen.append((update, metrics["loss"])),
    )
    theirs, own = in_torch(saved(), untrained("layers", model), PATHS[LOOP])
    optimizer = torch.optim.SGD(own["layers"].values(), 0.05)
    for update in (1, 2):
        optimizer.zero_grad()
        loss = -sum(reference.log_probability(theirs, *pair) for pair in PAIRS) / 12
        loss.backward()
        optimizer.step()
        assert seen[update - 1] == (update, pytest.approx(float(loss.detach()), rel=1e-4))
    for name, array in own["layers"].items():
        assert_close(looped.weights[0].arrays[name], array.detach())
    jax.tree.map(np.testing.assert_array_equal, before, jax.tree.leaves(ours))


def events(path):
    """TensorBoard's records: a length, its checksum, an event and its checksum."""
    data = path.read_bytes()
    while data:
        (length,) = struct.unpack("<Q", data[:8])
        yield Event.FromString(data[12 : 12 + length])
        data = data[16 + length :]


@pytest.mark.slow
def test_an_interrupted_training_resumes_to_the_same_bytes(model, tmp_path):
    seen = {}

    def train(out, interrupted_at=None, **changes):
        def on_update(update, metrics):
            seen[update] = metrics
            if update == interrupted_at:
                raise KeyboardInterrupt

        endless = ((f"{n} is", " odd" if n % 2 else " even") for n in itertools.count())
        options = {"learn": "inject,pass-lora", "rank": 2, "passes": "2:3", "updates": 20} | changes
        return jaxloop.train(
            model, LOOP, endless, **options, out=tmp_path / out, on_update=on_update
        )

    whole = train("whole")
    assert {metrics["passes"] for metrics in seen.values()} == {2, 3}
    assert seen[20]["loss"] < seen[1]["loss"] - 0.5
    with pytest.raises(KeyboardInterrupt):
        train("broken", interrupted_at=7)
    seen.clear()
    assert train("broken") == whole == Schedule.parse(tmp_path / "broken/schedule.json", 8)
    assert (list(seen), whole.passes) == (list(range(7, 21)), 3)
    logged = list(events(next(tmp_path.glob("broken/tensorboard/*tfevents*"))))
    assert [event.step for event in logged] == list(range(1, 21))
    last = {value.tag: value.simple_value for value in logged[-1].summary.value}
    assert last["loss"] == pytest.approx(seen[20]["loss"])
    with pytest.raises(InputError, match="holds a training with"):
        train("broken", updates=21)
    with pytest.raises(InputError, match="holds a training with optimizer"):
        train("broken", optimizer=optax.adamw(0.1))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["plain", "chat", "conversation"])
def test_the_loss_is_on_each_reply_and_its_end(saved, model, form):
    tokenizer, theirs, losses = jaxloop.load_tokenizer(saved()), reference.load(saved()), []
    turns = [
        {"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate("abcd")
    ]
    example = turns if form == "conversation" else ("a", "b")
    options = {"updates": 1, "chat": form == "chat", "train_layers": "7:8"}
    jaxloop.train(
        model, None, [example], **options, on_update=lambda _, m: losses.append(m["loss"])
    )
    pairs = [(tokenizer.encode("a"), [*tokenizer.encode("b"), tokenizer.eos_token_id])]
    if form != "plain":
        pairs = [
            (
                tokenizer.apply_chat_template(
                    turns[:n], add_generation_prompt=True, return_dict=False
                ),
                tokenizer.encode(turns[n]["content"] + "<|im_end|>"),
            )
            for n in range(1, len(example), 2)
        ]
    total = -sum(float(reference.log_probability(theirs, *pair).detach()) for pair in pairs)
    assert losses == [pytest.approx(total / (2 * len(pairs)), rel=1e-4)]


@pytest.mark.parametrize("seed", range(3))
def test_a_few_long_examples_do_not_pad_the_others(model, monkeypatch, seed):
    monkeypatch.setitem(PLATFORMS, "cpu", replace(CPU, flops_to_compile=1e9))  # for a small model
    random = np.random.default_rng(seed)
    lengths = random.permutation([*random.integers(5, 30, 396), *[1200] * 4])
    rows = [random.integers(200, size=length, dtype=np.int32) for length in lengths]
    items = [[Text.of(row[:3], row[3:], as_reply=False)] for row in rows]
    groups = [items[start : start + 8] for start in range(0, 400, 8)]
    by_group = training_batches(model, Schedule.parse(LOOP, 8), groups, None)
    batches = [batch for of_group in by_group for batch in of_group]
    assert sum(np.count_nonzero(batch.reads[..., 2] >= 0) for batch in batches) == sum(lengths - 3)
    assert sum(batch.chunk.ids.shape[1] for batch in batches) < 1.3 * sum(lengths)
    assert len({(batch.chunk.ids.shape, batch.reads.shape) for batch in batches}) < 6


@pytest.mark.parametrize(
    ("examples", "options", "cause"),
    [
        ([], {}, "no examples"),
        ("a text", {}, "must be pairs or conversations"),
        ([("a", "b"), "ab"], {}, r"examples\[1\] must be \(prompt, completion\)"),
        ([("", "b")], {}, "empty prompt"),
        ([[{"role": "user", "content": "a"}]], {}, "must end with the assistant's turn"),
        ([[*HI, {"role": "assistant", "content": " "}]], {}, "empty turn"),
        ([[*HI, *[{"role": "assistant", "content": "a"}] * 2]], {}, "in a row"),
        ([([1], [10**6])], {}, "vocabulary"),
        (PAIRS, {"optimizer": optax.adam}, "one of optax's"),
        (PAIRS, {"learn": "scales", "rank": 2}, "--rank is for"),
    ],
)
def test_bad_arguments_are_refused(model, examples, options, cause):
    with pytest.raises(InputError, match=cause):
        jaxloop.train(model, LOOP, examples, **options)

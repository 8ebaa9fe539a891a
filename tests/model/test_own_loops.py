"""Ouro and Dory, which loop by design."""

import csv
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxloop
from convert.to_orbax import to_orbax
from convert.to_safetensors import to_safetensors
from jaxloop import InputError, Schedule
from tests import reference
from tests.checkpoints import edit_json, random_ids, random_prompts
from tests.eval.folders import write_rows
from tests.recording import likelihoods, totals
from tests.reference import assert_close
from tests.reference_ouro import Ouro

both = pytest.mark.parametrize("kind", ["ouro", "dory"])


def theirs(folder, passes=None):
    if json.loads((folder / "config.json").read_text())["model_type"] == "ouro":
        return Ouro(folder, passes)
    return reference.load(folder, **{"n_recurrent_loops": passes} if passes else {})


@both
def test_logits_as_published_and_at_other_passes(saved, loaded, kind):
    ids = random_ids(2, 24)
    for schedule, passes in (None, None), ("own:x1", 1), ("own:x3", 3):
        expected = reference.logits(theirs(saved(kind), passes), ids)
        assert_close(loaded(kind)(ids, schedule=schedule), expected)


@both
@pytest.mark.parametrize(
    ("mesh", "layout"),
    [("data=1", "stacked"), pytest.param("data=2,model=2", "separate", marks=pytest.mark.slow)],
)
def test_decoding_and_scores_after_a_shared_prefix(saved, loaded, kind, mesh, layout):
    ours, expected = loaded(kind, mesh=mesh, layout=layout), theirs(saved(kind), 3)
    prompts = [random_ids(70).tolist() + own for own in random_prompts(1, 3, 30)]
    replies = jaxloop.generate(ours, prompts, schedule="own:x3", max_new_tokens=20, stop_ids=())
    reference.assert_greedy(expected, prompts, replies, 20)
    schedules = [Schedule.parse(f"own:x{passes}", ours.config) for passes in (1, 3, 5)]
    for schedule, found in likelihoods(ours, prompts, replies, schedules).items():
        model, pairs = theirs(saved(kind), schedule.passes), zip(prompts, replies, strict=True)
        assert_close(totals(found), [reference.log_probability(model, *pair) for pair in pairs])


@pytest.mark.parametrize(
    ("option", "settings"),
    [
        ("@cache=first", {"first_keys": True}),
        ("@on=prompt", {"prompt": 21}),
        pytest.param("@halt=0.8", {"halt": 0.8}, marks=pytest.mark.slow),
    ],
)
def test_a_spans_options(saved, loaded, option, settings):
    expected, prompts = Ouro(saved("ouro"), 4, **settings), random_prompts(21)
    options = {"schedule": f"own:x4{option}", "max_new_tokens": 12, "stop_ids": ()}
    replies = jaxloop.generate(loaded("ouro"), prompts, **options)
    reference.assert_greedy(expected, prompts, replies, 12)
    score = jaxloop.score(loaded("ouro"), prompts, replies, schedule=options["schedule"])
    assert_close(score, [reference.log_probability(expected, *prompts, *replies)])
    assert abs(score[0] - jaxloop.score(loaded("ouro"), prompts, replies)[0]) > 0.01


@pytest.mark.slow
def test_dorys_reply_takes_one_pass_under_on_prompt(saved, loaded):
    """The first pass sees only first passes, so it is that of the model with one loop."""
    (prompt,), once = random_prompts(21), theirs(saved("dory"), 1)
    model, states = loaded("dory"), {}
    (reply,) = jaxloop.generate(model, [prompt], schedule="own:x3@on=prompt", stop_ids=())
    looped = theirs(saved("dory"), 3)
    last = once.model.layers[4], looped.model.layers[4]
    last[0].register_forward_pre_hook(lambda _, inputs: states.update(once=inputs[0]))
    reference.logits(once, [prompt + reply])

    def with_reply_of_one_pass(_, inputs):
        inputs[0][:, 21:] = states["once"][:, 21:]

    last[1].register_forward_pre_hook(with_reply_of_one_pass)
    reference.assert_greedy(looped, [prompt], [reply], 16)


@both
def test_an_export_sets_the_passes_and_keeps_every_tensor(saved, tmp_path, kind):
    ids = random_ids(2, 24)
    to_safetensors(saved(kind), tmp_path / "three", "own:x3")
    expected = reference.logits(theirs(saved(kind), 3), ids)
    assert_close(reference.logits(theirs(tmp_path / "three"), ids), expected)
    written = {n for file in (tmp_path / "three").glob("*.safetensors") for n in load_file(file)}
    assert len(written) == len(load_file(saved(kind) / "model.safetensors"))
    assert kind == "ouro" or "backbone.layers.3.mlp_alpha" in written  # as its makers store it
    assert_close(jaxloop.load(tmp_path / "three", mesh="data=1")(ids), expected)
    with pytest.raises(InputError, match="share their weights"):
        to_safetensors(saved(kind), tmp_path / "scaled", "own:x3@scale=0.5")


@both
@pytest.mark.slow
def test_what_is_converted_and_then_saved(saved, tmp_path, kind):
    to_orbax(saved(kind), tmp_path / "converted")
    jaxloop.save(jaxloop.load(tmp_path / "converted", mesh="data=1"), tmp_path / "again")
    again, first = theirs(tmp_path / "again"), theirs(saved(kind))
    assert_close(*(reference.logits(model, random_ids(2, 24)) for model in (again, first)))


@both
@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "tolerance"), [({"dtype": "bfloat16"}, 0.1), ({"quantize": "int8"}, 0.1)]
)
def test_lower_precisions_stay_close(loaded, kind, settings, tolerance):
    ids = random_ids(2, 24)
    assert_close(loaded(kind, **settings)(ids), loaded(kind)(ids), tolerance)


@both
@pytest.mark.parametrize("text", ["model:x2", "block:0:2x2", "path:0:3", "own:x2+own:x3"])
def test_a_schedule_with_no_exact_meaning_is_refused(loaded, kind, text):
    with pytest.raises(InputError, match=r"loops by design|overlap"):
        loaded(kind)([[1]], schedule=text)


def test_a_schedule_that_was_parsed_with_only_the_depth(loaded, model):
    ouro = loaded("ouro")
    assert np.array_equal(ouro([[1, 2]], schedule=Schedule.parse(None, 3)), ouro([[1, 2]]))
    with pytest.raises(InputError, match="loops by design"):
        ouro([[1]], schedule=Schedule.parse("model:x2", 3))
    with pytest.raises(InputError, match="own: is for a model that loops by design"):
        model([[1]], schedule="own:x2")
    assert Schedule.parse("own:x3", loaded("dory").config).path == (0, 1, 2, 3, 2, 3, 2, 3, 4)


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("ouro", "early_exit_threshold", 0.5),
        ("ouro", "early_exit_step", 1),
        ("dory", "recurrent_kv_cache_mode", "last_loop"),
    ],
)
def test_other_exits_and_caches_are_refused_by_name(saved, tmp_path, kind, key, value):
    folder = shutil.copytree(saved(kind), tmp_path / "model")
    edit_json(folder / "config.json", **{key: value})
    with pytest.raises(InputError, match=key):
        jaxloop.load(folder)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "published"), [("ouro", "4"), ("dory", "2")])
def test_the_commands(cli, saved, tmp_path, kind, published):
    data = write_rows(tmp_path / "rows.jsonl", [(f"q{n}:", "a") for n in range(16)])
    model, items = ["--model", saved(kind), "--mesh=data=1"], ["--data", data, "--max-new-tokens=2"]
    assert (
        cli("eval", *model, *items, "--passes=1,2,4", "--methods=baseline,loop", "--out=a").code
        == 0
    )
    assert cli("compare", "a", "--out=table").code == 0
    with (tmp_path / "table" / "table.csv").open() as file:
        passes = {row["method"]: row["passes"] for row in csv.DictReader(file)}
    assert passes == {"baseline": published, "own:x1": "1", "own:x2": "2", "own:x4": "4"}
    assert "against the number of passes" in (tmp_path / "a" / "report.html").read_text()
    assert cli("trace", "Hello", *model, "--out=b").code == cli("plan", *model).code == 0
    for learn in ("scales", "lora", "map"):
        tuned = cli("tune", *model, *items, "--learn", learn, "--updates=2", "--out", learn)
        assert tuned.code == 0, tuned.err
        assert cli("generate", "Hi", *model, "--loop", f"{learn}/schedule.json").code == 0
    for command in ("search", "sweep"):
        assert "loops by design" in cli(command, *model, *items, "--out=c").err

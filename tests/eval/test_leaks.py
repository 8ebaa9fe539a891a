"""Nothing that was trained is lost or run on another model, and no held-out item is trained on."""

import copy
import json
import shutil
import unicodedata
from dataclasses import replace

import jax
import numpy as np
import pytest
import yaml
from flax import nnx

import eval
import jaxloop
from convert.to_orbax import to_orbax
from eval.experiment import Experiment
from eval.models import ModelSource
from eval.search.plain_text import text_trial
from eval.search.trial import Trial
from eval.tasks.data import Data
from eval.tasks.harness import HarnessTask
from jaxloop import InputError, Schedule
from jaxloop.checkpoint.source import Source
from jaxloop.schedule import FittedOn
from tests.checkpoints import byte_tokenizer, save_random
from tests.eval.folders import write_rows
from tests.eval.test_harness import tasks  # noqa: F401
from tests.training.learned import trained


def quiz(count, spelling=str, wrong="stone"):
    return [
        {"question": spelling(f"Café {n} sells?"), "choices": choices, "answer": "AB"[n % 2]}
        for n in range(count)
        for choices in [[spelling(f"tea {n}"), wrong][:: -1 if n % 2 else 1]]
    ]


def decomposed(text):
    return unicodedata.normalize("NFD", text)


@pytest.mark.parametrize(
    "again",
    [
        quiz(12, str.upper),
        quiz(12, lambda text: text.replace(" ", "\u00a0 ") + " "),
        quiz(12, decomposed),
        quiz(12, wrong="sand"),
    ],
    ids=["case", "spaces", "unicode", "distractor"],
)
def test_a_question_given_twice_stays_on_one_side_and_is_known_again(saved, again):
    trial = Trial.prepare(Data(quiz(12) + again), saved(), raw=True)
    assert sorted(trial.heldout) == [[n, n + 12] for n, _ in sorted(trial.heldout)]
    assert len(trial.heldout) == 6
    hashes, later = trial.hashes(id for id in trial.search if id < 12), Data(again)
    known = {item.id for item in later.items(None) if later.is_among(item, hashes)}
    assert known == {id for id in trial.search if id < 12}


def test_one_question_with_other_right_choices_is_other_items(saved):
    rows = [row | {"question": "Which is sold?"} for row in quiz(12)]
    assert len(Trial.prepare(Data(rows), saved(), raw=True).heldout) == 6


def test_a_released_hash_still_leaves_its_item_out(model, tmp_path):
    """The hash is that of `printf '["Two and 2?"]' | sha256sum`."""
    rows = [{"prompt": prompt, "answer": 4} for prompt in ("Two and 2?", "Three and 1?")]
    stored = {"format_version": 2, "num_layers": 8, "schedule": "layer:0:1x2"}
    stored["fitted_on"] = {"model": "tiny", "items": ["1e3bc8c13ca0360e"]}
    (file := tmp_path / "schedule.json").write_text(json.dumps(stored))
    options = {"methods": ["baseline", "loop"], "max_new_tokens": 1, "out": tmp_path / "out"}
    assert [row.n for row in eval.evaluate(model, rows, loops=file, **options).rows] == [1, 1, 1]


def test_a_files_items_are_known_in_a_task_of_the_harness(cli, saved, tasks, tmp_path):  # noqa: F811
    rows = quiz(6)
    (tmp_path / "quiz.json").write_text(json.dumps([row | {"kind": "of a cafe"} for row in rows]))
    task = yaml.safe_load((tmp_path / "tasks/choices.yaml").read_text())
    task["dataset_kwargs"]["data_files"]["test"] = str(tmp_path / "quiz.json")
    task |= {"task": "quiz", "doc_to_text": "Question: {{question}}\nAnswer:"}
    task |= {"doc_to_choice": "choices", "doc_to_target": "{{'AB'.index(answer)}}"}
    (tmp_path / "tasks/quiz.yaml").write_text(yaml.safe_dump(task))
    in_file, in_harness = Data(rows), HarnessTask("quiz", include_path=tmp_path / "tasks")
    for ours, theirs in ((in_harness, in_file), (in_file, in_harness)):
        hashes = ours.identities(list(ours.items(None))[:2])
        assert [item.id for item in theirs.items(None) if theirs.is_among(item, hashes)] == [0, 1]
    loop = replace(Schedule.parse("layer:0:1x2", 8), fitted_on=FittedOn("tiny", hashes))
    loop.save("found.json")
    flags = ["--model", saved(), "--mesh=data=1", "--loop=found.json", "--include-path=tasks"]
    assert "It leaves out 2 " in cli("eval", "--task=lm-eval:quiz", *flags).out
    assert "It leaves out 2 " in cli("lm-eval", "--tasks=quiz", "--loop=none", *flags).out


def test_a_document_given_twice_is_not_on_both_sides(saved, tmp_path):
    text = "".join(np.random.default_rng(0).choice(list("abcdefgh "), 2000))
    (tmp_path / "book.txt").write_text(f"{text}\n\n{text}")
    trial = text_trial(tmp_path / "book.txt", saved())
    passages = {id: byte_tokenizer().decode(rest) for id, (_, rest) in trial.texts.items()}
    taught = "|".join(passages[id] for id in trial.search)
    held_out = [passages[id] for (id,) in trial.heldout]
    assert not any(passage[at : at + 48] in taught for passage in held_out for at in range(80))
    assert len(passages) >= 2000 // 129


@pytest.fixture
def learned(saved, model, tmp_path):
    """learned(kind, source) is a schedule file whose weights were trained on that checkpoint."""

    def save(kind, source=None):
        schedule = trained(kind, model)
        trained_on = ModelSource.of(source or saved()).trained_on()
        (tmp_path / kind).mkdir()
        file = tmp_path / kind / "schedule.json"
        schedule.with_weights(replace(*schedule.weights, trained_on=trained_on)).save(file)
        return file

    return save


@pytest.fixture
def over_an_adapter(saved, model, tmp_path):
    trained("lora", model, None, {"lora": (2, 3, 4)}).save(tmp_path / "first.json")
    return Source.find(saved(), adapter=tmp_path / "first-adapter")


@pytest.mark.parametrize("kind", ["lora", "map"])
def test_weights_are_refused_on_another_model_from_python(model, learned, over_an_adapter, kind):
    file = learned(kind, over_an_adapter)
    derived = jax.tree.map(lambda array: array, model)
    for call in (
        lambda: model([[1, 2]], schedule=file),
        lambda: jax.jit(lambda model: model([[1, 2]], schedule=file))(derived),
        lambda: jaxloop.Model(model.config, rngs=nnx.Rngs(0))([[1, 2]], schedule=file),
        lambda: jaxloop.generate(model, [[1, 2]], schedule=Schedule.parse(file, 8).with_passes(3)),
        lambda: jaxloop.stream(model, [1, 2], schedule=file),
        lambda: jaxloop.score(model, [[1]], [[2]], schedule=file),
        lambda: Experiment.prepare(Data(quiz(2)), model, loops=[file]),
    ):
        with pytest.raises(InputError, match=r"trained on another model: .* the adapter .*first-"):
            call()


@pytest.mark.parametrize(
    "command", ["generate Hi", "chat", "trace Hi", "export deep", "eval --task parity --lengths 8"]
)
def test_weights_are_refused_on_another_model_by_the_commands(
    cli, saved, learned, over_an_adapter, command
):
    flags = ["--model", saved(), "--adapter", over_an_adapter.adapter.name]
    result = cli(*command.split(), *flags, "--loop", learned("lora"))
    assert (result.code, "with no adapter" in result.err, "Loading" in result.err) == (
        2,
        True,
        False,
    )


def test_the_saved_adapter_names_a_base_that_loads(saved, learned, over_an_adapter):
    adapter = learned("lora", over_an_adapter).with_name("adapter")
    assert Source.find(adapter).folder == saved()
    with pytest.raises(InputError, match="trained on another model"):
        jaxloop.load(adapter)


def test_another_precision_or_folder_is_the_same_model(saved, loaded, learned, tmp_path):
    file = learned("map")
    to_orbax(saved(), tmp_path / "rounded", dtype="bfloat16")
    for source in (tmp_path / "rounded", shutil.copytree(saved(), tmp_path / "copy")):
        Experiment.prepare(Data(quiz(2)), source, methods=["loop"], loops=[file])
    assert np.isfinite(loaded(quantize="int8")([[1, 2]], schedule=file)).all()


@pytest.mark.parametrize(
    ("data", "options", "reply"),
    [
        ({}, {}, "xy<|endoftext|>"),
        ({}, {"stop": ["~", "!"]}, "xy~"),
        ({"shots": 1}, {}, " xy\n\n"),
        ({"shots": 1}, {"prompt": "Q: {input}"}, " xy\n\nQ:"),
        ({}, {"max_new_tokens": 2}, "xy"),
        ({}, {"raw": False}, "xy<|im_end|>"),
        ({}, {"raw": False, "max_new_tokens": 2}, "xy"),
    ],
)
def test_weights_are_trained_to_end_a_reply(saved, data, options, reply):
    task = Data([{"prompt": f"{n}=", "answer": "xy"} for n in range(5)], **data)
    tokenizer = copy.deepcopy(byte_tokenizer())
    tokenizer.eos_token = "<|endoftext|>"  # as a base model's is, beside a chat template
    trial = Trial.prepare(task, saved(), tokenizer=tokenizer, **{"raw": True} | options)
    assert {byte_tokenizer().decode(ids) for _, ids in trial.ended().values()} == {reply}


def test_a_scored_choice_has_no_end(saved):
    assert Trial.prepare(Data(quiz(4)), saved(), raw=True).digest_of_ends() is None


@pytest.mark.slow
def test_raw_replies_end_and_their_weights_outlast_the_checkpoints(cli, tmp_path):
    model = save_random(tmp_path / "model", num_hidden_layers=3)
    rows = write_rows(tmp_path / "rows.jsonl", [(f"{n}=", "xy") for n in range(60)])
    command = ["tune", "--model", model, "--mesh=data=1", "--data", rows, "--raw", "--out=out"]
    command += "--learn lora --loop layer:1:2x2 --updates 40 --learning-rate 0.02".split()
    command += "--seeds 2 --max-new-tokens 6".split()
    first = cli(*command)
    findings = json.loads((tmp_path / "out/tune.json").read_text())
    assert findings["accuracy"][findings["best"]] == 1
    weights = {path: path.read_bytes() for path in tmp_path.glob("out/*adapter/*")}
    assert Schedule.parse("out/schedule.json", 3).weights[0].trained_on.model == str(model)
    shutil.rmtree("out/checkpoints")
    assert cli(*command).out == first.out
    assert {path: path.read_bytes() for path in weights} == weights
    run = json.loads((tmp_path / "out/run.json").read_text())
    ends = run["settings"].pop("trained_reply_ends")  # which an earlier release did not store
    (tmp_path / "out/run.json").write_text(json.dumps(run))
    assert "by an earlier release" in cli(*command).err
    run["settings"]["trained_reply_ends"] = ends
    (tmp_path / "out/run.json").write_text(json.dumps(run))
    shutil.rmtree("out/adapter")
    lost = cli(*command)
    assert (lost.code, "no longer holds all the weights" in lost.err) == (2, True)
    assert not (tmp_path / "out/adapter").exists()

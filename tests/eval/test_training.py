"""`jaxloop tune` with learned weights: what it trains on, its control, and resuming."""

import json
import re
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import jaxloop
from eval.analysis import stats
from eval.models import ModelSource
from eval.search import plain_text
from eval.search.dialogues import dialogue_trial
from eval.search.fresh_items import fresh_items
from eval.search.sides import control_layers
from eval.tasks import Item
from eval.tasks.chains import Chains
from jaxloop import Schedule
from tests import reference
from tests.checkpoints import byte_tokenizer, save_random
from tests.eval.folders import interrupted_training, lines, write_rows
from tests.reference import PATHS
from tests.training.learned import LOOP, in_torch, trained


def test_chains_follow_their_assignments_and_train_on_none_that_is_held_out():
    task, example = (
        Chains([1, 3], samples=200),
        "K = red; P = blue; D = P; T = K; W = T; F = D; W =",
    )
    questions = task.questions_like(Item(0, 3, example, "red"))
    found = {item.input[-3]: (item.length, item.target) for item in questions}
    assert (len(found), found["W"], found["D"]) == (6, (3, "red"), (2, "blue"))
    for item in task.items(3):
        values, name = dict(a.split(" = ") for a in item.input.split("; ")[:-1]), item.input[-3]
        assert values[values[values[name]]] == item.target
    held_out = list(task.items(1))
    fresh = fresh_items(task, held_out, 4000)
    assert 3900 < len(fresh) < 4000
    assert not {item.input for own in fresh for item in own} & {item.input for item in held_out}


def test_a_gain_must_hold_over_the_luck_of_trainings():
    """Each training has luck of its own, which many items would take for a gain."""
    random, claims = np.random.default_rng(0), []
    for gain in (0, 0.4):
        lucks = gain + random.normal(0, 0.05, (400, 3, 1))
        tests = [stats.over_seeds(luck + random.normal(0, 0.5, (3, 500))) for luck in lucks]
        claims.append(np.mean([test.sign != 0 for test in tests]))
    assert claims[0] < 0.08
    assert claims[1] > 0.95


@pytest.fixture(scope="module")
def shallow(tmp_path_factory):
    return save_random(tmp_path_factory.mktemp("shallow"), num_hidden_layers=3)


@pytest.mark.slow
def test_a_training_resumes_and_what_it_learned_goes_everywhere(
    cli, shallow, tmp_path, monkeypatch
):
    model = ["--model", shallow, "--mesh", "data=1"]
    task = "--task chains --lengths 1,2 --samples 8 --raw --max-new-tokens 7".split()
    recipe = "--learn lora --rank 2 --passes 2,3 --updates 20 --update-items 2 --seeds 2".split()
    command = ["tune", *model, *task, "--loop", "layer:1:2x2", *recipe]
    _, out, err = cli(*command, "--out", "whole")
    assert ("whole/schedule.json x5, length 1" in err, "@learned" in err) == (True, False)
    assert ("Over 2 trainings a side" in out, "@learned" in out) == (True, False)
    assert ("whole/schedule.json x5" in out, "control, training 2" in out) == (True, True)

    with interrupted_training(monkeypatch, after=3):
        failed = cli(*command, "--out", "broken")
    assert (failed.code, "Cannot write to" in failed.err, "Traceback" in failed.err) == (
        1,
        True,
        False,
    )
    assert "carries on after update 6" in cli(*command, "--out", "broken").err
    whole, broken = (
        Schedule.parse(tmp_path / f"{n}/schedule.json", 3) for n in ("whole", "broken")
    )
    assert (whole, whole.path) == (broken, (0, 1, 1, 1, 2))
    assert Schedule.parse(tmp_path / "whole/control.json", 3).weights[0].layers == (0, 1, 2)
    assert not list(tmp_path.glob("broken/checkpoints/*/checkpoint.safetensors"))
    assert "with training" in cli(*command, "--control=updates", "--out", "whole").err
    methods = json.loads((tmp_path / "whole/tune.json").read_text())["accuracy"]
    assert {str(whole.with_passes(count)) for count in range(1, 6)} < methods.keys()

    loop = ["--loop", "whole/schedule.json"]
    out = cli("eval", *model, *task, *loop, "--passes", "2,3", "--methods", "baseline,loop").out
    assert "whole/schedule.json x3" in out
    assert "whole/schedule.json" in cli("generate", "A =", *model, *loop).out
    assert cli("trace", "A =", *model, *loop).code == 0


@pytest.mark.parametrize(("kind", "quantize"), [("lora", ["--quantize=int8"]), ("map", [])])
@pytest.mark.slow
def test_a_rule_is_learned_and_a_loop_with_nothing_to_add_is_not_confirmed(
    cli, shallow, tmp_path, kind, quantize
):
    """The answer follows from the prompt's last letter, which the control can learn too."""
    rows = [(f"{n}{'ab'[n % 2]}", "xy"[n % 2]) for n in range(80)]
    data = ["--data", write_rows(tmp_path / "rows.jsonl", rows), "--raw", "--max-new-tokens", 2]
    recipe = ["--learn", kind, "--updates", 60, "--learning-rate", 0.02, "--loop", "block:0:2x2"]
    cli("tune", "--model", shallow, "--mesh=data=1", *quantize, *data, *recipe, "--out", "out")
    findings = json.loads((tmp_path / "out/tune.json").read_text())
    assert findings["accuracy"][findings["best"]] > 0.9 > 0.6 > findings["accuracy"]["baseline"]
    assert (findings["confirmed"], findings["control_confirmed"]) == (False, True)
    assert 1 <= findings["control_training_flops"] / findings["training_flops"] < 1.02
    assert len(lines(tmp_path / "out/training.jsonl")) == 2


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--passes 2,3", "--passes is for --learn lora or map"),
        ("--learn dora", "must be scales or lora or pass-lora"),
        ("--learn map --loop path:0,1,1,2", "a path: has no span"),
        ("--learn lora --passes 3:2", "from 1 to 256 numbers of passes"),
        ("--learn lora --train-layers 1:9", "must name some of the layers 0:3"),
        ("--learn lora --train-layers -1", "two whole numbers"),
        ("--learn map --train-layers 0:1", "--train-layers is for"),
        ("--learn lora --loop layer:0:2x2 --backprop-passes 1", "one repeated block"),
        ("--learn lora --warmup 100", "warmup"),
        ("--learn lora --train-on solution", "needs a file with worked solutions"),
        ("--learn lora --test-data other.csv", "--test-data goes with --data"),
        ("--learn lora --loop layer:1:2x2 --passes 1", "repeats no layer"),
    ],
)
def test_a_bad_recipe_is_refused(cli, shallow, flags, cause):
    result = cli("tune", "--model", shallow, "--task", "chains", "--samples", 4, *flags.split())
    assert (result.code, cause in result.err) == (2, True)


@pytest.mark.slow
def test_plain_text_heals_a_loop_unless_it_is_held_to_the_plain_model(cli, shallow, tmp_path):
    words = np.random.default_rng(0).choice(["ab", "cd", "ef"], 1500)
    (tmp_path / "book.txt").write_text(" ".join(words))
    command = ["tune", "--model", shallow, "--mesh=data=1", "--text=book.txt", "--learn=lora"]
    command += "--loop layer:1:2x2 --updates 20 --update-items 1 --learning-rate 0.02".split()
    gains = []
    for name, flags in (("free", []), ("held", ["--hold-on=book.txt", "--hold-weight=1e5"])):
        assert (
            cli(*command, *flags, "--out", name).out.count("Not confirmed: the trained loop") == 1
        )
        findings = json.loads((tmp_path / name / "tune.json").read_text())
        gains.append(findings["loss"]["none"] - findings["loss"][findings["best"]])
    assert gains[0] > 1 > 0.3 > abs(gains[1])
    assert Schedule.parse(tmp_path / "free/schedule.json", 3).weights[0].layers == (1,)
    assert "--task does not apply to --text" in cli(*command, "--task", "chains").err


def test_the_plan_covers_a_training(cli, shallow):
    totals = [
        cli("plan", "--model", shallow, "--loop=model:x2", "--learn=lora", "--rank", r).out
        for r in (1, 999)
    ]
    small, large = (re.search(r"model:x2 .* ([\d.]+) MB$", out, re.M)[1] for out in totals)
    sizes = 64 + 64, 64 + 32, 64 + 32, 64 + 64, *[64 + 96] * 3  # a layer's inputs and outputs
    assert float(large) - float(small) == pytest.approx(998 * 3 * sum(sizes) * 24 / 1e6, rel=0.01)


@pytest.mark.slow
def test_a_planted_teacher_is_recovered(cli, saved, model, tmp_path):
    """The teacher is PyTorch's looped model with random maps. Its answers are all that is seen."""
    random = np.random.default_rng(0)
    prompts = sorted({"".join(random.choice(list("abcdefgh"), 4)) for _ in range(700)})
    ids, letters = byte_tokenizer()(prompts).input_ids, byte_tokenizer()(list("wxyz")).input_ids
    teacher, _ = in_torch(saved(), trained("map", model), PATHS[LOOP], maps=[(2, 0), (5, 1)])
    logits = teacher(torch.tensor(ids)).logits[:, -1, np.ravel(letters)].detach().numpy()
    answers = (logits - logits.mean(axis=0)).argmax(axis=-1)
    rows = [(prompt, "wxyz"[answer]) for prompt, answer in zip(prompts, answers, strict=True)]
    data = ["--data", write_rows(tmp_path / "rows.jsonl", rows), "--raw", "--max-new-tokens=2"]
    recipe = (
        "--learn map --updates 200 --update-items 32 --learning-rate 0.01 --heldout 0.25".split()
    )
    cli("tune", "--model", saved(), "--mesh=data=1", *data, *recipe, "--loop", LOOP, "--out=out")
    findings = json.loads((tmp_path / "out/tune.json").read_text())
    assert findings["accuracy"][findings["best"]] > 0.7 > 0.4 > findings["accuracy"]["constant"]


@pytest.mark.parametrize(
    ("text", "layers", "expected"),
    [
        ("block:12:18x3", {"lora": range(12, 18)}, range(12, 30)),
        ("block:12:18x2", {"map": ()}, range(12, 24)),
        ("block:26:29x2", {"inject": (26,)}, range(24, 30)),
        ("block:12:18x2", {"layers": range(12, 30)}, range(6, 30)),
        ("block:12:14x2", {"lora": range(2)}, range(6)),
        ("block:10:20x4", {"pass-lora": range(10, 20)}, range(30)),
    ],
)
def test_the_control_has_a_layer_for_each_trained_step(text, layers, expected):
    assert control_layers(Schedule.parse(text, 30), layers) == tuple(expected)


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


QUICK = "--mesh=data=1 --loop=layer:1:2x2 --updates=4 --update-items=2 --out=out".split()


@pytest.mark.slow
def test_solutions_are_trained_on_only_if_asked_and_a_test_file_is_held_out(cli, shallow, tmp_path):
    rows = [
        {"question": f"{n}+1?", "answer": f"One more than {n}.\n#### {n + 1}"} for n in range(30)
    ]
    files = ["--data", write_lines(tmp_path / "a.jsonl", rows[:22])]
    files += ["--test-data", write_lines(tmp_path / "b.jsonl", rows[20:])]
    command = ["tune", "--model", shallow, *files, *QUICK, "--learn=layers,inject", "--raw"]
    bare = cli(*command, "--max-new-tokens=4", "--out=bare")
    assert "worked solutions are left out" in bare.err
    assert re.search(r"\d+\+1\?\[\[ ?\d+<", bare.err)

    worked = cli(*command, "--train-on=solution", "--optimizer=muon", "--warmup=2")
    assert (worked.code, "left out" in worked.err) == (0, False)
    assert re.search(r"\[\[ ?One more than \d+.\n  \| #### \d+<", worked.err)
    assert "2 rows are also in the test file" in worked.err
    findings = json.loads((tmp_path / "out/tune.json").read_text())
    assert findings["heldout_ids"] == [f"test-{n}" for n in range(10)]
    assert findings["search_ids"] == list(range(20))
    control = Schedule.parse(tmp_path / "out/control.json", 3).weights
    assert [(own.kind, own.layers) for own in control] == [("lora", (1, 2)), ("layers", (1, 2))]
    for entry in lines(tmp_path / "out/training.jsonl"):
        assert entry["best_update"] == min(entry["validation"], key=lambda mark: mark[1])[0]
    assert (
        "with train_on"
        in cli(*command, "--max-new-tokens=50", "--optimizer=muon", "--warmup=2").err
    )


@pytest.mark.slow
def test_conversations_are_tested_by_the_loss_on_the_assistants_turns(cli, shallow, tmp_path):
    roles = "user", "assistant", "user", "assistant"
    chats = [
        [{"role": role, "content": f"{role[0]}{n}{'!' * at}"} for at, role in enumerate(roles)]
        for n in range(24)
    ]
    data = write_lines(tmp_path / "chats.jsonl", [{"messages": turns} for turns in chats])
    command = ["tune", "--model", shallow, "--data", data, *QUICK, "--learn=pass-lora"]
    assert "Not confirmed: the trained loop" in cli(*command, "--passes=2:3").out
    findings = json.loads((tmp_path / "out/tune.json").read_text())
    tokenizer, theirs = jaxloop.load_tokenizer(shallow), reference.load(shallow)
    total = tokens = 0
    groups = json.loads((tmp_path / "out/run.json").read_text())["settings"]["heldout_ids"]
    assert list(map(len, groups)) == [2] * 12
    for id in (id for group in groups for id in group):
        row, reply = map(int, id.split("/"))
        *asked, answer = chats[row][: 2 * reply + 2]
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
        end = tokenizer.encode(answer["content"] + "<|im_end|>")
        total -= float(reference.log_probability(theirs, prompt, end).detach())
        tokens += len(end)
    assert findings["loss"]["none"] == pytest.approx(total / tokens, rel=1e-4)
    assert len(Schedule.parse(tmp_path / "out/schedule.json", 3).fitted_on.items) == 24

    graded = cli(*command, "--match=exact", "--out=graded")
    assert (graded.code, "Accuracy" in graded.out) == (0, True)


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}


@pytest.mark.parametrize("match", [[], ["--match=exact"]])
def test_no_reply_to_a_held_out_prompt_is_trained_on(cli, shallow, tmp_path, monkeypatch, match):
    trials = []
    monkeypatch.setattr(
        "eval.search.tune.tune", lambda trial, **_: trials.append(trial) or sys.exit(0)
    )
    rows = [chat(f"q{n}", f"secret{n}", "more", "b", system="Be brief.") for n in range(9)]
    files = ["--data", write_lines(tmp_path / "a.jsonl", rows), "--test-data"]
    files += [write_lines(tmp_path / "b.jsonl", [chat(f"q{n}", f"secret{n}") for n in range(7)])]
    assert (
        "7 replies answer held-out prompts" in cli("tune", "--model", shallow, *files, *match).err
    )
    (trial,) = trials
    pairs = [pair for id in trial.search for pair in (trial.texts[id], *trial.earlier.get(id, ()))]
    replies = {byte_tokenizer().decode(ids, skip_special_tokens=True) for _, ids in pairs}
    assert replies == {"b", "secret7", "secret8"}


def test_chats_that_open_alike_are_split_by_their_rows_in_any_form(shallow, tmp_path):
    chats = [chat("Hi", "Hello", f"q{n}", f"a{n}") for n in range(20)]
    names = {"user": "human", "assistant": "gpt"}
    shared = [
        {
            "conversations": [
                {"from": names[t["role"]], "value": t["content"]} for t in row["messages"]
            ]
        }
        for row in chats
    ]
    pq.write_table(pa.Table.from_pylist(chats), tmp_path / "c.parquet")
    (tmp_path / "d.csv").write_text(
        "id,Messages\n" + "".join(f'1,"{row["messages"]}"\n' for row in chats)
    )
    files = [write_lines(tmp_path / "a.jsonl", chats), write_lines(tmp_path / "b.jsonl", shared)]
    files.append(tmp_path / "typed.jsonl")
    typed = files[0].read_text().replace("user", " User").replace("assistant", "ASSISTANT")
    files[-1].write_text(typed)
    first, *others = (
        dialogue_trial(file, shallow)
        for file in (*files, tmp_path / "c.parquet", tmp_path / "d.csv")
    )
    assert (len(first.search), len(first.heldout)) == (10, 10)
    assert all(other.texts == first.texts for other in others)


@pytest.mark.slow
def test_completions_are_graded_with_match_and_cut_to_the_context(cli, shallow, tmp_path):
    rows = [{"prompt": f"{n}{'?' * 99 * (n < 9)}", "completion": f"{n + 1}"} for n in range(30)]
    data = ["--data", write_lines(tmp_path / "a.jsonl", rows), "--max-new-tokens=3"]
    done = cli("tune", "--model", shallow, *data, *QUICK, "--match=numeric", "--context=60")
    assert (done.code, "Accuracy" in done.out, "prompts past --context" in done.err) == (
        0,
        True,
        True,
    )


def test_text_read_in_pieces_has_the_tokens_of_the_whole(shallow, tmp_path, monkeypatch):
    words = np.random.default_rng(0).choice(["ab", "é", "\n\n", " ", "日本", "x's", "12"], 3000)
    (tmp_path / "book.txt").write_text(text := " ".join(words))
    monkeypatch.setattr(plain_text, "_PIECE", 101)
    found = plain_text.passages(tmp_path / "book.txt", ModelSource.of(shallow))
    ids = [id for first, rest in found for id in first + rest]
    whole = jaxloop.load_tokenizer(shallow).encode(text)
    assert ids == whole[: len(whole) - len(whole) % 129]

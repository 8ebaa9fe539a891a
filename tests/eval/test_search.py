"""`jaxloop sweep`, `tune` and `trace`, on a teacher's answers."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from eval.analysis.conclusion import conclude
from eval.analysis.results import Analysis
from eval.report import write_report
from eval.report.traces import account
from eval.search.budget import rounds
from eval.search.candidates import Space
from eval.search.scorer import Scorer
from eval.search.scores import ScoreTable, SplitScores
from eval.search.sweep import best_of
from eval.search.trial import Trial
from eval.store.entries import Scores, Trace, Training
from eval.tasks.data import Data
from jaxloop import InputError, Schedule
from tests import reference
from tests.checkpoints import contents
from tests.eval.folders import interrupted_training, lines, outcomes, planted, records, write_rows
from tests.eval.searches import Luck, mean_score, prompts, taught_by

PLANTED = "block:2:5x2"
FLAGS = "--raw --max-new-tokens 3 --out run".split()


@pytest.fixture(scope="module")
def tokenizer(saved):
    return Tokenizer.from_file(f"{saved()}/tokenizer.json")


@pytest.fixture(scope="module")
def taught(saved, tmp_path_factory):
    teacher = reference.load(saved(), reference.PATHS[PLANTED])
    return taught_by(teacher, saved(), tmp_path_factory.mktemp("taught"), 60)


def test_a_sweep_finds_a_planted_schedule_and_resumes(cli, saved, taught, tmp_path, monkeypatch):
    (data, ids), out = taught, tmp_path / "run"
    command = ["sweep", "--model", saved(), "--data", data, *FLAGS, "--mesh", "data=2,model=2"]
    assert f"Confirmed: {PLANTED}" in cli(*command).out
    found = json.loads((out / "sweep.json").read_text())
    search_ids, heldout = found["search_ids"], found["heldout_ids"]
    assert (found["best"], found["confirmed"], len(heldout)) == (PLANTED, True, 30)
    assert sorted(search_ids + heldout) == list(range(60))
    winner = Schedule.parse(out / "schedule.json", 8)
    assert (str(winner), winner.confirmed) == (PLANTED, True)
    assert json.loads((out / "verdict.json").read_text())[0]["outcome"] == "better"
    assert [candidate["items"] for candidate in found["candidates"]] == [30] * 8 + [8] * 4 + [
        4
    ] * 24
    looked = {s["schedule"] for s in lines(out / "scores.jsonl") if set(s["ids"]) & set(heldout)}
    assert looked == {"none", PLANTED}
    assert {record["id"] for record in lines(out / "records.jsonl")} == set(heldout)

    plain, teacher = reference.load(saved()), reference.load(saved(), reference.PATHS[PLANTED])
    base, heat = mean_score(plain, ids, heldout), found["temperature"]
    assert found["gain"] == pytest.approx(mean_score(teacher, ids, heldout) - base, rel=1e-4)
    assert found["temperature_gain"] == pytest.approx(
        mean_score(plain, ids, heldout, heat) - base, abs=1e-4
    )
    assert np.argmax([mean_score(plain, ids, search_ids, heat * by) for by in (1, 0.85, 1.2)]) == 0

    stored = (out / "scores.jsonl").read_bytes()
    (out / "scores.jsonl").write_bytes(stored[: len(stored) // 3])
    assert "Unfinished: nothing is confirmed" in cli("report", out).out
    assert cli(*command).code == 0
    again = json.loads((out / "sweep.json").read_text())
    assert (again["best"], again["gain"]) == (PLANTED, pytest.approx(found["gain"]))
    assert (out / "scores.jsonl").read_bytes().count(b"\n") == stored.count(b"\n")

    before = contents(out)
    monkeypatch.delattr("jaxloop.checkpoint.loading.load")
    assert cli(*command).code == 0
    changes = {"--passes=3": "space", "--seed=1": "seed 0, not 1", "--exact": "exact"}
    changes |= {"--samples=50": "items 60, not 50", "--heldout=0.25": "prompts 30, not 15"}
    for flag, difference in changes.items():
        assert difference in cli(*command, flag).err
    assert contents(out) == before


def confirms(luck, candidates, exact):
    scorer = Scorer(luck.trial, luck, ScoreTable([]))
    winner = best_of(scorer, candidates, exact=exact)
    scorer.confirm([winner])
    analysis = Analysis(outcomes(luck.records), [], [], {}, "", {})
    return conclude(analysis, str(winner))[1].is_confirmed


def test_with_nothing_to_find_a_winner_is_seldom_confirmed_unless_items_leak(
    saved, taught, monkeypatch
):
    trials = [Trial.prepare(Data(taught[0]), saved(), raw=True, seed=seed) for seed in range(3)]
    candidates = [candidate.schedule for candidate in Space().candidates(8)]

    def rate(trials, exact):
        runs = (Luck(trial, seed, monkeypatch) for seed, trial in enumerate(trials))
        return np.mean([confirms(run, candidates, exact) for run in runs])

    assert rate(trials * 60, exact=False) <= 0.025  # one side of the 95% interval
    assert rate(trials * 30, exact=True) <= 0.025
    leaky = [replace(trial, search=list(trial.texts)) for trial in trials]
    assert rate(leaky * 30, exact=True) > 0.05


def test_a_likelier_answer_that_is_right_less_often_is_not_confirmed(tmp_path, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    ids, loop = [f"9-{at}" for at in range(40)], "block:0:1x2"
    settings = {"kind": "sweep", "config": {"num_layers": 1}, "space": Space().settings}
    settings |= {"search_ids": ["seen"], "heldout_ids": [[id] for id in ids]}
    answers = {"baseline": [1] * 21 + [0] * 19, loop: [1] * 2 + [0] * 38}
    folder = planted(tmp_path, *(records(m, a, [1] * 40) for m, a in answers.items()), **settings)
    for name, score, heat in [("none", -3, None), ("none", -3, 1), (loop, -2, None)]:
        folder.append(Scores(name, [*ids, "seen"], [score] * 41, heat))
    assert write_report(tmp_path).verdict[0].startswith(f"Not confirmed: {loop} gives fewer right")
    found = json.loads((tmp_path / "sweep.json").read_text())
    assert (found["gain"], found["likelier"], found["confirmed"]) == (1, True, False)
    assert not (tmp_path / "schedule.json").exists()  # which the search writes, and no report
    folder.write_schedules([Schedule.parse(loop, 1)])
    assert Schedule.parse(tmp_path / "schedule.json", 1).confirmed is False


@pytest.mark.parametrize(("control", "confirmed"), [(10, [True, False]), (28, [False, True])])
def test_a_tuned_loop_must_be_right_more_often_than_its_control(
    tmp_path, monkeypatch, control, confirmed
):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    ids, scales = [f"9-{at}" for at in range(40)], {"none": [[2, 2]], "model:x2": [[1, 1]] * 2}
    names = [str(Schedule.parse(text, 1).with_scales(learned)) for text, learned in scales.items()]
    right = zip(["baseline", *names], [10, control, 30], strict=True)
    groups = (records(method, [1] * n + [0] * (40 - n), [1] * 40) for method, n in right)
    settings = {"kind": "tune", "config": {"num_layers": 1}, "search_ids": []}
    folder = planted(tmp_path, *groups, **settings, heldout_ids=[[id] for id in ids])
    folder.append(*(Training(text, learned, [1.0]) for text, learned in scales.items()))
    for name, heat in [("none", None), ("none", 1), *((name, None) for name in names)]:
        folder.append(Scores(name, ids, [-1] * 40, heat))
    opening = write_report(tmp_path).verdict
    assert opening[0].startswith("Confirmed" if confirmed[0] else "Not confirmed")
    assert ("use control.json" in opening[-1]) == confirmed[1]
    folder.write_schedules([Schedule.parse(text, 1) for text in reversed(scales)])
    files = (Schedule.parse(tmp_path / f"{name}.json", 1) for name in ("schedule", "control"))
    assert [file.confirmed for file in files] == confirmed


@pytest.mark.figures
def test_the_plain_models_own_samples_confirm_nothing(cli, saved, tokenizer, tmp_path):
    rng, plain = np.random.default_rng(0), reference.load(saved())
    ids = prompts(rng)
    answers = (reference.logits(plain, ids)[:, -1, :94] + rng.gumbel(size=(60, 94))).argmax(-1)
    rows = [
        (tokenizer.decode(p), tokenizer.decode([a]))
        for p, a in zip(ids.tolist(), answers.tolist(), strict=True)
    ]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    result = cli("sweep", "--model", saved(), "--data", data, *FLAGS, "--mesh", "data=1", "--exact")
    found = json.loads((tmp_path / "run/sweep.json").read_text())
    assert ("Not confirmed" in result.out, found["confirmed"]) == (True, False)
    assert [candidate["items"] for candidate in found["candidates"]] == [30] * 36


def test_a_prompt_stays_on_one_side_and_a_raw_answer_keeps_its_space(saved, tokenizer, tmp_path):
    data = Data(write_rows(tmp_path / "rows.jsonl", [(f"q{n % 10}", " a") for n in range(30)]))
    raw = Trial.prepare(data, saved(), raw=True, heldout=0.3)
    assert [[id % 10 for id in group] for group in raw.heldout] == [[g[0]] * 3 for g in raw.heldout]
    assert (len(raw.heldout), len(raw.search)) == (3, 21)
    assert list(map(tokenizer.decode, raw.texts[0])) == ["q0", " a"]
    assert Trial.prepare(data, saved()).texts[0][1] == tokenizer.encode("a<|im_end|>").ids


@pytest.mark.parametrize(
    ("template", "answer"),
    [("{% for m in messages %} {{ m.content }}[/INST]{% endfor %}", " a<|im_end|>"), (None, " a")],
)
def test_an_answer_is_spaced_as_the_model_would(folder, tokenizer, tmp_path, template, answer):
    (folder / "chat_template.jinja").unlink()
    if template:
        (folder / "chat_template.jinja").write_text(template)
    data = Data(write_rows(tmp_path / "rows.jsonl", [("p", "a"), ("q", "a")]))
    assert Trial.prepare(data, folder).texts[0][1] == tokenizer.encode(answer).ids


def test_a_repeated_prompt_weighs_in_the_interval_as_it_does_in_the_gain():
    ids, gains = list(range(90)), [1 + n / 100 for n in range(30)] + [-1.0] * 60
    table = ScoreTable([Scores("none", ids, [0.0] * 90), Scores("loop", ids, gains)])
    gain = SplitScores({"heldout_ids": [*([id] for id in ids[:30]), ids[30:]]}, table).gain("loop")
    assert (gain.mean, gain.test.n, gain.test.sign) == (pytest.approx(np.mean(gains)), 31, 0)


def test_the_candidates():
    def texts(layers=8, **space):
        return [str(candidate.schedule) for candidate in Space(**space).candidates(layers)]

    assert set(texts(30)) == {f"block:{i}:{j}x2" for j in range(31) for i in range(j)}
    assert texts(kinds=["block", "layer"], within="25%:50%") == [
        "block:2:3x2",
        "block:3:4x2",
        "block:2:4x2",
        "layer:2:4x2",
    ]
    assert texts(2, passes=[3, 4], dampings=["step=1/r"], min_span=2, max_extra=4) == [
        "block:0:2x3",
        "block:0:2x3@step=1/3",
    ]
    assert rounds(465, 50) == [(465, 4), (155, 8), (52, 16), (18, 32), (8, 50)]
    for space, message in [
        ({"min_span": 9}, "no candidate"),
        ({"passes": range(2, 2000)}, "limit of 50,000"),
        ({"passes": [1]}, "at least 2"),
        ({"dampings": ["@slow"]}, "'@slow'"),
        ({"within": "3"}, "as in 4:12"),
        ({"within": "0:9"}, "Bad layers '0:9': .*8"),
    ]:
        with pytest.raises(InputError, match=message):
            texts(**space)


@pytest.mark.slow
def test_tune_credits_only_the_gain_over_its_control(cli, saved, taught, tmp_path):
    (data, ids), out = taught, tmp_path / "run"
    command = ["tune", "--model", saved(), "--data", data, *FLAGS, "--loop", f"{PLANTED}@scale=0"]
    command += ["--updates", 20, "--learning-rate", 0.1, "--mesh", "data=2"]
    assert "Not confirmed: the tuned loop is not shown to give more right" in cli(*command).out
    found, scores = json.loads((out / "tune.json").read_text()), {}
    for name, path in {"control": range(8), "schedule": reference.PATHS[PLANTED]}.items():
        theirs, stored = (
            reference.load(saved(), path),
            json.loads((out / f"{name}.json").read_text()),
        )
        reference.scale_branches(theirs.model.layers, stored["scales"])
        scores[name] = mean_score(theirs, ids, found["heldout_ids"])
    plain = mean_score(reference.load(saved()), ids, found["heldout_ids"])
    assert found["gain"] == pytest.approx(scores["schedule"] - scores["control"], rel=1e-3)
    assert found["likelier"]
    assert 0 < found["control_gain"] == pytest.approx(scores["control"] - plain, rel=1e-3)
    assert (
        json.loads((out / "run.json").read_text())["settings"]["scales"][found["best"]]
        == stored["scales"]
    )

    looped, control = lines(out / "training.jsonl")
    assert control["losses"][0] == pytest.approx(looped["losses"][0])  # the same items and start
    (out / "training.jsonl").write_text(json.dumps(control) + "\n")
    with pytest.MonkeyPatch.context() as patch, interrupted_training(patch, after=4):
        cli(*command)
    assert "carries on after update 8" in cli(*command, "--batch-size", 6).err
    assert lines(out / "training.jsonl")[1]["losses"] == pytest.approx(looped["losses"], rel=1e-3)
    assert "is the control" in cli(*command[:-8], "--loop", "none").err


@pytest.mark.figures
def test_a_trace_is_that_of_transformers_states(cli, saved, tokenizer, tmp_path):
    flags = ["--raw", "--loop", "layer:2:4x3", "--mesh", "data=2,model=2", "--out", "run"]
    assert "over 3 passes of layer 3" in cli("trace", "A <b>prompt", "--model", saved(), *flags).out
    theirs, states = reference.load(saved(), reference.PATHS["layer:2:4x3"]), []
    for module in (theirs.model.embed_tokens, *theirs.model.layers):
        module.register_forward_hook(lambda _module, _inputs, output: states.append(output[0, -1]))
    reference.logits(theirs, [tokenizer.encode("A <b>prompt").ids])
    states, (_, ours) = torch.stack(states), lines(tmp_path / "run/traces.jsonl")
    reference.assert_close(ours["norm"], states.norm(dim=1))
    reference.assert_close(ours["change"][1:], states.diff(dim=0).norm(dim=1))
    reference.assert_close(ours["cosine"][1:], torch.cosine_similarity(states[1:], states[:-1]))
    chances, likeliest = theirs.lm_head(theirs.model.norm(states)).softmax(-1).max(-1)
    reference.assert_close([tokens[0][1] for tokens in ours["tokens"]], chances)
    for tokens, id in zip(ours["tokens"], likeliest.tolist(), strict=True):
        assert tokens[0][0] == (tokenizer.decode([id], skip_special_tokens=False) or f"<{id}>")
    assert (tmp_path / "run/trace-norm.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("norm", "drift", "finding"),
    [
        ([1, 2, 2, 2], [1, 0.1], "settles:"),
        ([1, 2, 3, 4], [1, 1], "neither settles nor blows up"),
        ([1, 2, 8, 30], [6, 2], "blows up:"),
        ([1, 2, 8, None], [6, None], "overflows at step 3"),
    ],
)
def test_what_a_trace_is_said_to_show(norm, drift, finding):
    trace = Trace("model:x3", [None, 0, 0, 0], norm, [], [], [None, None, *drift], [])
    assert finding in account(trace, trace)

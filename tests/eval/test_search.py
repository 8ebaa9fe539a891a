"""`jaxloop sweep`, `tune` and `trace`, on a teacher's answers."""

import json

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from eval import runner
from eval.report.traces import account
from eval.run_folder import Scores, Trace
from eval.search.candidates import Space
from eval.search.evidence import Evidence, ScoreTable
from eval.search.sweep import rounds, search
from eval.search.trial import Scorer, Trial
from eval.tasks.data import Data
from jaxloop import InputError, Schedule
from tests import reference
from tests.checkpoints import contents
from tests.eval.folders import lines, write_rows

PLANTED = "block:2:5x2"
FLAGS = "--raw --max-new-tokens 1 --out run".split()


@pytest.fixture(scope="module")
def tokenizer(saved):
    return Tokenizer.from_file(f"{saved()}/tokenizer.json")


@pytest.fixture(scope="module")
def taught(saved, tokenizer, tmp_path_factory):
    """60 rows, each answered with the looped teacher's likeliest three printable tokens."""
    teacher = reference.load(saved(), reference.PATHS[PLANTED])
    ids = np.random.default_rng(0).integers(0, 94, (60, 6))
    for _ in range(3):
        ids = np.hstack([ids, reference.logits(teacher, ids)[:, -1:, :94].argmax(-1)])
    rows = [(tokenizer.decode(row[:6]), tokenizer.decode(row[6:])) for row in ids.tolist()]
    return write_rows(tmp_path_factory.mktemp("taught") / "rows.jsonl", rows), ids.tolist()


def mean_score(model, ids, rows, temperature=1):
    each = [reference.log_probability(model, ids[at][:6], ids[at][6:], temperature) for at in rows]
    return float(np.mean(each))


def test_a_sweep_finds_a_planted_schedule_and_resumes(cli, saved, taught, tmp_path, monkeypatch):
    (data, ids), out = taught, tmp_path / "run"
    command = ["sweep", "--model", saved(), "--data", data, *FLAGS, "--mesh", "data=2,model=2"]
    assert f"Confirmed: {PLANTED}" in cli(*command).out
    found = json.loads((out / "sweep.json").read_text())
    search_ids, heldout = found["search_ids"], found["heldout_ids"]
    assert (found["best"], found["confirmed"], len(heldout)) == (PLANTED, True, 30)
    assert sorted(search_ids + heldout) == list(range(60))
    assert str(Schedule.parse(out / "schedule.json", 8)) == PLANTED
    assert [each["items"] for each in found["candidates"]] == [30] * 8 + [8] * 4 + [4] * 24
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
    monkeypatch.delattr(runner, "load")
    assert cli(*command).code == 0
    changes = {"--passes=3": "space", "--seed=1": "seed 0, not 1", "--exact": "exact"}
    changes |= {"--samples=50": "items 60, not 50", "--heldout=0.25": "prompts 30, not 15"}
    for flag, difference in changes.items():
        assert difference in cli(*command, flag).err
    assert contents(out) == before


class Noise(Scorer):
    """Scores for which no schedule is better than another."""

    def fill(self, schedules, ids, advance=None):
        for name in map(str, schedules):
            self.table.add([Scores(name, ids, self.run.gumbel(size=len(ids)).tolist())])


def test_with_nothing_to_find_the_winner_looks_good_but_is_seldom_confirmed(saved, taught):
    trial, rng = Trial.prepare(Data(taught[0]), saved(), raw=True), np.random.default_rng(0)
    candidates, confirmed, flattered = [c.schedule for c in Space().candidates(8)], [], []
    for _ in range(200):
        scorer = Noise(trial, rng, ScoreTable([]))
        winner = search(scorer, candidates, exact=False)
        evidence = Evidence({"heldout_ids": trial.heldout}, scorer.table)
        scorer.fill([trial.plain, winner], evidence.heldout)
        confirmed.append(evidence.gain(str(winner)).test.sign > 0)
        flattered.append(
            np.subtract(*(scorer.table.mean(str(s), trial.search) for s in (winner, trial.plain)))
        )
    assert np.mean(confirmed) <= 0.05
    assert np.mean(flattered) > 0.3


@pytest.mark.figures
def test_the_plain_models_own_samples_confirm_nothing(cli, saved, tokenizer, tmp_path):
    rng, plain = np.random.default_rng(0), reference.load(saved())
    ids = rng.integers(0, 94, (60, 6))
    answers = (reference.logits(plain, ids)[:, -1, :94] + rng.gumbel(size=(60, 94))).argmax(-1)
    rows = [
        (tokenizer.decode(p), tokenizer.decode([a]))
        for p, a in zip(ids.tolist(), answers.tolist(), strict=True)
    ]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    result = cli("sweep", "--model", saved(), "--data", data, *FLAGS, "--mesh", "data=1", "--exact")
    found = json.loads((tmp_path / "run/sweep.json").read_text())
    assert ("Not confirmed" in result.out, found["confirmed"]) == (True, False)
    assert [each["items"] for each in found["candidates"]] == [30] * 36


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
    gain = Evidence({"heldout_ids": [*([id] for id in ids[:30]), ids[30:]]}, table).gain("loop")
    assert (gain.mean, gain.test.n, gain.test.sign) == (pytest.approx(np.mean(gains)), 31, 0)


def test_the_candidates():
    def texts(layers=8, **space):
        return [str(each.schedule) for each in Space(**space).candidates(layers)]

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


def test_tune_credits_only_the_gain_over_its_control(cli, saved, taught, tmp_path):
    (data, ids), out = taught, tmp_path / "run"
    command = ["tune", "--model", saved(), "--data", data, *FLAGS, "--loop", f"{PLANTED}@scale=0"]
    command += ["--updates", 20, "--learning-rate", 0.1, "--mesh", "data=2"]
    assert "Confirmed: the tuned loop beats" in cli(*command).out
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
    assert 0 < found["control_gain"] == pytest.approx(scores["control"] - plain, rel=1e-3)
    assert (
        json.loads((out / "run.json").read_text())["settings"]["scales"][found["best"]]
        == stored["scales"]
    )

    control, looped = lines(out / "training.jsonl")
    assert control["losses"][0] == pytest.approx(looped["losses"][0])  # the same items and start
    (out / "training.jsonl").write_text(json.dumps(control) + "\n")
    assert cli(*command, "--batch-size", 6).code == 0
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

"""`jaxloop search`: on teachers' answers, and on a simulation with nothing to find."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eval.analysis.conclusion import conclude
from eval.analysis.results import Analysis, Results
from eval.report.verdict import on_accuracy
from eval.search.budget import GRADIENT, Limits, slopes_cost
from eval.search.measurements import Measurements
from eval.search.moves import Kind, Move, Variant
from eval.search.scorer import Scorer
from eval.search.scores import ScoreTable
from eval.search.search import _halves, select
from eval.search.trial import Trial
from eval.tasks.data import Data
from jaxloop import InputError, Schedule
from jaxloop.devices.hardware import CPU, PLATFORMS
from jaxloop.engine.requests import Text
from jaxloop.schedule.stack import Stack
from jaxloop.training.batches import training_batches
from tests import reference
from tests.checkpoints import contents, edit_tensors, random_ids
from tests.eval.folders import interrupted_training, lines, outcomes, planted, records, write_rows
from tests.eval.searches import Luck, mean_score, taught_by

FLAGS = "--raw --max-new-tokens 3 --out run".split()


def findings(out):
    return json.loads((out / "search.json").read_text())


@pytest.mark.figures
@pytest.mark.slow
def test_it_finds_a_full_strength_repeat_and_resumes(cli, saved, tmp_path, monkeypatch):
    teacher, out = reference.load(saved(), reference.PATHS["block:2:5x2"]), tmp_path / "run"
    data, ids = taught_by(teacher, saved(), tmp_path, 60)
    command = ["search", "--model", saved(), "--data", data, *FLAGS, "--mesh", "data=2"]
    command += ["--spans", 1, "--budget", 20_000]
    result, found = cli(*command), findings(out)
    assert "Use the loop: it gives more right answers than the plain model and the" in result.out
    assert result.err.index("that may take") < result.err.index("The loop: trying")
    assert found["best"] == "block:2:5x2"
    assert (found["confirmed"], found["beyond_control"]) == (True, True)
    assert 0 < found["evaluated_steps"] <= 20_000
    best, control = (Schedule.parse(out / f"{name}.json", 8) for name in ("schedule", "control"))
    assert (str(best), best.confirmed) == (found["best"], True)
    assert (str(control), control.confirmed) == (found["control"], found["control_confirmed"])
    assert len(control.path) <= 8
    heldout, plain = found["heldout_ids"], reference.load(saved())
    gain = mean_score(teacher, ids, heldout) - mean_score(plain, ids, heldout)
    assert found["gain"] == pytest.approx(gain, rel=1e-4)
    looked = {s["schedule"] for s in lines(out / "scores.jsonl") if set(s["ids"]) & set(heldout)}
    assert looked == {"none", found["best"], found["control"]}
    for name in ("slopes", "path-loop", "path-control", "finalists"):
        assert (out / f"{name}.png").read_bytes().startswith(b"\x89PNG")

    # As after a kill in the control's training.
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    (out / "training.jsonl").write_text(json.dumps(lines(out / "training.jsonl")[0]) + "\n")
    for name in ("finalists", "selection", "records"):
        (out / f"{name}.jsonl").unlink()
    assert "Unfinished: nothing is confirmed" in cli("report", out).out
    assert "reply_tokens" in cli(*command, "--max-new-tokens=9").err
    with interrupted_training(monkeypatch, after=2):
        cli(*command)
    assert "carries on after update" in cli(*command).err
    assert findings(out) == found

    before = contents(out)
    monkeypatch.delattr("jaxloop.checkpoint.loading.load")
    assert cli(*command).code == 0
    for flag in ("--spans=2", "--budget=30000", "--max-extra=2"):
        assert flag[2:].partition("=")[0].replace("-", "_") in cli(*command, flag).err
    assert contents(out) == before


@pytest.mark.slow
def test_it_finds_two_damped_spans(cli, saved, tmp_path):
    """The model is made sure of its answers, so that no schedule scores above their teacher."""
    sure = shutil.copytree(saved(), tmp_path / "sure")
    edit_tensors(sure, lambda tensors: tensors["lm_head.weight"].mul_(8))
    path, scale = [0, 1, 2, 1, 2, 3, 4, 5, 6, 5, 6, 7], 0.3
    teacher = reference.load(sure, path)
    weak = [teacher.model.layers[step] for step in (3, 4, 9, 10)]
    reference.scale_branches(weak, [(scale, scale)] * 4)
    data, _ = taught_by(teacher, sure, tmp_path, 400)
    cli("search", "--model", sure, "--data", data, *FLAGS, "--mesh", "data=1", "--spans", 2)
    found, best = findings(tmp_path / "run"), Schedule.parse(tmp_path / "run/schedule.json", 8)
    assert (list(best.path), found["use"], found["beyond_control"]) == (path, "loop", True)
    np.testing.assert_allclose(np.array(best.learned)[[3, 4, 9, 10]], scale, atol=0.15)


class Lucky(Measurements):
    """Slopes are noise, and training helps only the items that it is given. Both cost as usual."""

    def __init__(self, scorer, luck):
        super().__init__(scorer)
        self.luck, self.fitted, self.chosen_by = luck, set(), set()

    def slopes(self, variant, moves, ids):
        self.spent += len(ids) * slopes_cost(variant.schedule, moves)
        self.fitted |= set(ids)
        return dict(zip(moves, self.luck.rng.normal(size=len(moves)), strict=True))

    def trained(self, variant, ids, recipe):
        self.spent += GRADIENT * len(variant.schedule.steps) * recipe.updates * recipe.items
        self.fitted |= set(ids)
        last, before = variant.moves[-1], replace(variant, moves=variant.moves[:-1])
        learned = before.plus(last.of_size(self.luck.rng.uniform()))
        self.luck.of(learned.schedule)[ids] += 3
        return learned

    def finalist(self, variant, ids):
        self.spent += len(ids) * len(variant.schedule.steps)
        self.chosen_by |= set(ids)
        return SimpleNamespace(right=np.sum(self.luck.of(variant.schedule)[ids] > 0))


@pytest.fixture(scope="module")
def trial(saved, tmp_path_factory):
    rows = [(f"q{n}:", "a") for n in range(60)]
    data = Data(write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", rows))
    return Trial.prepare(data, saved(), raw=True)


def shown_gains(conclusion):
    found = conclusion.as_json()
    return [found[key] for key in ("confirmed", "control_confirmed", "beyond_control")]


def simulated(trial, limits, seed, halves):
    with pytest.MonkeyPatch.context() as patch:
        luck = Luck(trial, seed, patch)
        scorer = Scorer(trial, luck, ScoreTable([]))
        measure = Lucky(scorer, luck)
        best, control = select(measure, Stack(8), limits, *halves)
        scorer.confirm([best, control])
    analysis = Analysis(outcomes(luck.records), [], [], {}, "", {})
    return measure, best, control, conclude(analysis, str(best), str(control), is_rival=True)[1]


def test_with_nothing_to_find_it_seldom_confirms_unless_items_leak(trial):
    def rate(halves, runs):
        limits = Limits.of(8, 1, None, 3000)
        conclusions = (simulated(trial, limits, seed, halves)[-1] for seed in range(runs))
        return np.mean([any(shown_gains(conclusion)) for conclusion in conclusions])

    assert rate([trial.search[:15], trial.search[15:]], 120) <= 0.025
    assert rate([[id for (id,) in trial.heldout]] * 2, 30) > 0.3


@settings(max_examples=20)
@given(st.integers(1, 4), st.integers(1, 20), st.floats(1, 8), st.integers(1, 29))
def test_it_stays_within_its_limits(trial, spans, max_extra, times_the_least, cut):
    budget, halves = int(spans * 1440 * times_the_least), [trial.search[:cut], trial.search[cut:]]
    measure, best, control, _ = simulated(
        trial, Limits.of(8, spans, max_extra, budget), cut, halves
    )
    assert measure.spent <= budget
    assert len(control.path) <= 8 < len(best.path) <= 8 + max_extra
    assert np.count_nonzero(np.diff(best.path) < 1) <= 2 * spans
    assert measure.fitted <= set(halves[0])
    assert set() < measure.chosen_by <= set(halves[1])


@pytest.mark.parametrize(
    ("loop", "control", "use", "confirmed"),
    [
        (30, 10, "loop", [True, False, True]),
        (30, 28, "control", [True, True, False]),
        (12, 30, "control", [False, True, False]),
        (18, 14, "loop", [True, False, False]),
        (16, 10, "neither", [False, False, False]),  # p is 0.03, which would do for one test alone
    ],
)
def test_which_schedule_the_verdict_says_to_use(loop, control, use, confirmed):
    right = {"baseline": 10, "block:0:1x2": loop, "path:0": control}
    rows = [r for m, n in right.items() for r in records(m, [1] * n + [0] * (40 - n), [1] * 40)]
    analysis = Analysis(outcomes(rows), [], [], {}, "", {})
    _, conclusion = conclude(analysis, "block:0:1x2", "path:0", is_rival=True)
    assert (conclusion.use, shown_gains(conclusion)) == (use, confirmed)


@pytest.mark.parametrize(
    ("loop", "control", "use", "as_well"),
    [(30, 40, "free control", False), (0, 25, "free control", True), (30, 0, "loop", True)],
)
def test_the_note_on_a_guess_is_about_the_schedule_to_use(tmp_path, loop, control, use, as_well):
    truth = ["a"] * 30 + ["b"] * 10  # so a constant guess gets 30
    right = {"baseline": 0, "block:0:1x2": loop, "path:0": control}
    groups = (records(name, truth[:n] + ["c"] * (40 - n), truth) for name, n in right.items())
    (results,) = Results.read(planted(tmp_path, *groups, match="exact"))
    results, conclusion = conclude(results, "block:0:1x2", "path:0", is_rival=True)
    tested = results.tested("block:0:1x2")
    headline, *_ = on_accuracy(results, conclusion, tested, "the loop", rival="path:0")
    assert headline.startswith(f"Use the {use}")
    assert ("A constant guess does as well" in headline) == as_well


def test_moves_make_a_schedule():
    plain = Variant(Stack(6), max_extra=5)
    loop = plain.plus(Move(Kind.DAMPED, 4, 6)).plus(Move(Kind.SCALED, 1, 2).of_size(0.25, 0.1))
    assert list(loop.schedule.path) == [0, 1, 1, 2, 3, 4, 5, 4, 5, 4, 5]
    assert [step.scales[0] for step in loop.schedule.steps[:4]] == [1, 1, 0.25, 1]
    assert loop.learning_rates[:, 0].tolist() == [0, 0, 0.1] + [0] * 8
    assert loop.next_moves(Kind.REPEAT) == []
    control = plain.plus(Move(Kind.SKIP, 1, 3)).plus(Move(Kind.RESCALE, 3, 4).of_size(-0.5))
    assert list(control.schedule.path) == [0, 3, 4, 5]
    assert [step.scales[1] for step in control.schedule.steps] == [1, 0.5, 1, 1]


def test_items_that_differ_only_in_their_choices_are_halved(saved, tmp_path):
    rows = [{"question": "Which?", "choices": [f"a{n}", "b"], "answer": "A"} for n in range(8)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    trial = Trial.prepare(Data(tmp_path / "rows.json", match="likelihood"), saved(), raw=True)
    assert list(map(len, _halves(trial))) == [2, 2]


def test_one_long_item_does_not_lengthen_the_other_batches(model, monkeypatch):
    monkeypatch.setitem(PLATFORMS, "cpu", replace(CPU, flops_to_compile=1e8))  # for this model
    items = [[Text.of(random_ids(n), random_ids(1), as_reply=False)] for n in (400, 101, 100, 20)]
    batches = training_batches(model, Schedule.parse(None, 8), [[item] for item in items], None)
    assert [batch.chunk.ids.shape[1] for (batch,) in batches] == [416, 104, 104, 104]


def test_too_small_a_budget_or_too_few_items_are_refused(cli, saved, tmp_path):
    with pytest.raises(InputError, match="3 spans in 30 layers need 36,000"):
        Limits.of(30, 3, None, 35_999)
    data = write_rows(tmp_path / "rows.jsonl", [("p", "a"), ("q", "b")])
    assert "two distinct prompts" in cli("search", "--model", saved(), "--data", data, *FLAGS).err
    assert not (tmp_path / "run").exists()

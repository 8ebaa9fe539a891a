"""A loop with contrast is credited only if it beats contrast with no loop."""

import json

import pytest

from eval import evaluate
from eval.analysis.results import Results
from eval.methods import BASELINE, Method
from eval.naming import Naming
from eval.report.verdict import headline
from jaxloop import Schedule
from tests.eval.folders import DETAILS, planted, records

LOOP = "block:2:5x3@step=0.5@contrast=0.4"
CONTROLS = [f"block:2:5x1@contrast={weight}" for weight in (0.1, 0.2, 0.4)]


@pytest.mark.parametrize(
    ("right", "wrong", "outcome", "words"),
    [
        ((20, 30, 20), None, "no evidence", "not shown to beat contrast"),  # they were cut off
        ((20, 30, 20), -1, "better", "also beats contrast with no loop: 30% with " + CONTROLS[1]),
        ((20, 78, 20), -1, "no evidence", "not shown to beat contrast with no loop: 78% with"),
        ((20, 20), -1, "no evidence", f"{CONTROLS[2]}, has not been run"),
    ],
)
def test_the_loop_must_beat_its_best_control(tmp_path, right, wrong, outcome, words):
    scores = {BASELINE: 20, LOOP: 80} | dict(zip(CONTROLS, right, strict=False))
    targets = list(range(100))
    groups = [
        records(name, targets[:n] + [wrong if name in CONTROLS else -1] * (100 - n), targets)
        for name, n in scores.items()
    ]
    folder = planted(tmp_path, *groups, match="exact", methods=list(scores), budgets={})
    methods = [Method(name, Schedule.parse(name, 8)) for name in (LOOP, *CONTROLS)]
    folder.begin(folder.run()["settings"], {}, None, DETAILS, Naming.of(methods))
    (results,) = Results.read(folder)
    assert results.verdict(LOOP).outcome == outcome
    assert words in headline(results)
    assert headline(results).lower().startswith(outcome)


@pytest.mark.slow
def test_eval_adds_the_controls_and_runs_a_hook(model, tmp_path):
    hooked = Schedule.parse("block:2:5x2", 8).with_hook(lambda x, at: x + 0.1 * at.pass_index)
    rows = [{"prompt": f"{n} + 1 =", "answer": n + 1} for n in range(2)]
    settings = {"methods": ["baseline", "loop"], "max_new_tokens": 2, "out": tmp_path}
    report = evaluate(model, rows, loops=[LOOP, CONTROLS[2], hooked], **settings)
    ran = [row.method for row in report.rows if row.method != "constant"]
    assert ran == [BASELINE, LOOP, CONTROLS[2], str(hooked), *CONTROLS[:2]]
    roles = json.loads((tmp_path / "run.json").read_text())["naming"]["schedules"]
    assert [roles[name]["role"] for name in (LOOP, *CONTROLS)] == ["loop", *["control"] * 3]


@pytest.mark.parametrize(
    "command", ["tune --loop block:0:1x2@contrast=0.3", "sweep --damping @contrast=0.3"]
)
def test_nothing_confirms_a_contrast_without_its_controls(cli, saved, command):
    result = cli(*command.split(), "--model", saved(), "--task", "chains", "--samples", 4)
    assert (result.code, "no control for that" in result.err) == (2, True)


def test_one_pass_is_on_the_curve_of_a_loop_with_contrast():
    loops = [Schedule.parse(LOOP, 8).with_passes(passes) for passes in (1, 2, 3)]
    names = list(map(str, loops))
    naming = Naming.of([Method(str(loop), loop) for loop in loops])
    assert naming.lines([*names, *CONTROLS])["block:2:5xr@step=0.5@contrast=0.4"] == names

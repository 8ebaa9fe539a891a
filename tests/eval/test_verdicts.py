"""What a verdict calls each method, what it confirms, and the figures that it gives."""

import json
from dataclasses import replace

import pytest

from eval.analysis.results import Results
from eval.experiment import Experiment
from eval.methods import Method
from eval.naming import Naming
from eval.report import verdict
from eval.search import tune_report
from eval.store.entries import Scores, Training
from eval.store.upgrade import upgrade_run
from eval.tasks.addition import Addition
from jaxloop import Schedule
from jaxloop.schedule.stack import OwnLoop, Stack
from tests.eval.folders import outcomes, planted, records

ITEMS = 60


def right(method, count, **fields):
    """Records that are right on the first `count` items, each of which has its own answer."""
    truth = [f"t{n}" for n in range(ITEMS)]
    return records(method, truth[:count] + ["no"] * (ITEMS - count), truth, **fields)


def opening(path, *groups, match="exact"):
    return verdict.opening(*Results.read(planted(path, *groups, match=match)))


@pytest.mark.parametrize(
    ("text", "stack", "role", "passes"),
    [
        ("block:2:5x3", Stack(8), "loop", 3),
        ("layer:1:2x2+layer:3:4x3", Stack(8), "loop", None),
        ("path:0:3,2,5:8", Stack(8), "loop", None),
        ("path:0:3,5:8", Stack(8), "control", None),
        ("block:2:5x1@step=0.5", Stack(8), "control", 1),
        ("own:x2", Stack(8, OwnLoop(0, 8, 4)), "loop", 2),
        ("own:x4@step=0.5", Stack(8, OwnLoop(0, 8, 4)), "control", 4),
    ],
)
def test_roles_and_passes_are_stored_and_an_older_folder_has_them_too(text, stack, role, passes):
    naming = Naming.of([Method(text, Schedule.parse(text, stack))])
    assert naming.schedules == {text: {"role": role, "passes": passes}}
    run = {"settings": {}, "planned": [{"method": text}]}
    run["naming"] = {"plain_passes": naming.plain_passes}
    upgrade_run(run)
    older = Naming.read(run)
    assert (older.role(text), older.passes(text)) == (role, passes)
    renamed = Naming(schedules={"model:x7": naming.schedules[text]})
    assert (renamed.role("model:x7"), renamed.passes("model:x7")) == (role, passes)


def test_a_control_that_skips_layers_is_never_the_best_loop(tmp_path):
    skips = "path:0:3,5:8"
    groups = right("baseline", 20), right("model:x2", 20), right(skips, 60)
    assert opening(tmp_path / "both", *groups)[0].startswith("No evidence that looping helps")
    groups = right("baseline", 20), right("path:0:7", 20), right(skips, 60)
    lines = opening(tmp_path / "controls", *groups)
    assert lines[0].startswith("Better: 1 of the 2 controls beat")
    assert not any("loop" in line for line in lines[:-1])


def test_replies_that_ran_to_their_limit_give_no_cost_in_flops(tmp_path):
    baseline = [replace(r, finish="length", new_tokens=99) for r in right("baseline", 20)]
    assert opening(tmp_path, baseline, right("model:x3", 20, steps=24, flops=980))[3] == (
        "Cost: 3.0 times the layers a token, with no total since replies of baseline ran to their "
        "limit."
    )


def test_worse_gives_the_figure_that_was_worse(tmp_path):
    truth = list(range(ITEMS))
    off = [
        records(name, [n + by for n in truth], truth)
        for name, by in (("baseline", 5), ("model:x2", 9))
    ]
    headline, *_, step = opening(tmp_path, *off, match="numeric")
    assert "the baseline. It gives a higher error (9.00 against 5.00)." in headline
    assert "add items" not in step


def test_two_replies_have_no_correlation(tmp_path):
    (results,) = Results.read(planted(tmp_path, records("baseline", [1, 5, None], [2, 3, 4])))
    assert [row.correlation for row in results.rows] == [None, None]


@pytest.mark.parametrize(
    ("answers", "accuracy"),
    [("a", 0), ("abc", 0), ("abcdd", 0), ("aaa", 1), ("aaab", 0.75), ("aaaaabbbbb", 0.5)],
)
def test_a_guess_is_not_right_for_having_seen_an_items_own_answer(tmp_path, answers, accuracy):
    (results,) = Results.read(
        planted(tmp_path, records("baseline", answers, answers), match="exact")
    )
    assert results.rows[-1].accuracy == accuracy


def tuned(path, kind, plain, pairs, **settings):
    """A tuning's page, from the right answers of the plain model and each loop and control."""
    ids = [f"9-{n}" for n in range(ITEMS)]
    counts, entries = {"none": plain, "model:x2": 0}, [Scores("none", ids, [-1] * ITEMS, 1.0)]
    groups = [right("baseline", plain, flops=9000)]
    for seed, pair in enumerate(pairs):
        for name, count, flops in zip(("model:x2", "none"), pair, (2000, 1000), strict=True):
            result = f"{name}@learned={seed}"
            counts[result] = count
            groups.append(right(result, count, flops=flops))
            entries.append(Training(name, [], [1.0], seed, result))
    entries += [Scores(name, ids, [count - 99.0] * ITEMS) for name, count in counts.items()]
    settings |= {"config": {"num_layers": 8}, "learning": {"kind": kind, "seeds": len(pairs)}}
    settings |= {"search_ids": [], "heldout_ids": [[id] for id in ids], "loop": "model:x2"}
    folder = planted(path, *groups, match="exact", **json.loads(json.dumps(settings)))
    folder.append(*entries)
    return tune_report.page(*Results.read(folder))


@pytest.mark.parametrize("settings", [{}, {"passage_tokens": 128}], ids=["task", "text"])
@pytest.mark.parametrize(
    ("kind", "plain", "pairs", "start", "end"),
    [
        ("scales", 10, [(50, 20)], "Confirmed", "than its control and the plain model"),
        ("lora", 10, [(50, 20), (51, 21)], "Confirmed", "than its control and the plain model"),
        ("lora", 10, [(50, 20)], "Not confirmed", "is ahead, but from one seed"),
        ("map", 10, [(50, 20), (20, 50)], "Not confirmed", "is "),
        ("scales", 60, [(40, 20)], "Not confirmed", "than the plain model"),
        ("scales", 40, [(40, 20)], "Not confirmed", "than the plain model"),
        ("scales", 10, [(40, 40)], "Not confirmed", "than its control on"),
    ],
)
def test_a_tuned_loop_must_beat_its_control_and_the_plain_model(
    tmp_path, settings, kind, plain, pairs, start, end
):
    page = tuned(tmp_path, kind, plain, pairs, **settings)
    assert (page.verdict[0].startswith(start), end in page.verdict[0]) == (True, True)
    assert page.findings["confirmed"] == (start == "Confirmed")


def test_an_interval_over_seeds_stays_within_a_hundred_points(tmp_path):
    page = tuned(tmp_path, "lora", 0, [(40, 20), (60, 20)])
    assert page.findings["over_seeds"]["interval"][1] == 1


def test_a_tuned_loops_cost_is_against_its_control(tmp_path):
    assert (
        tuned(tmp_path, "lora", 10, [(50, 20)]).verdict[3] == "Cost: 2.0 times the control's FLOPs."
    )


@pytest.mark.parametrize(("cot_prompt", "more"), [(None, []), ("{input} Think:", ["cot"])])
def test_a_raw_prompt_is_not_run_as_a_chain_of_thought(saved, cot_prompt, more):
    experiment = Experiment.prepare(Addition([1], 2), saved(), raw=True, cot_prompt=cot_prompt)
    assert [cell.method.name for cell in experiment.cells][2:] == more


def test_a_constant_guess_gets_half_of_a_few_balanced_classes():
    by_length = outcomes(records("baseline", [0] * 6, [0, 1] * 3))
    (by_method,) = by_length.values()
    assert sum(outcome.correct for outcome in by_method["constant"].values()) == 3

"""`eval.evaluate`, and every command's Python form on a model in memory and with an update rule."""

import html
import json
from pathlib import Path

import pytest
from flax import nnx

import jaxloop
from eval import evaluate
from eval.report import write_report
from eval.search.candidates import Space
from eval.search.sweep import sweep
from eval.search.trial import Trial
from eval.search.tune import tune
from eval.tasks.addition import Addition
from eval.tasks.data import Data
from eval.trace import prepare, trace
from jaxloop import InputError, Schedule
from jaxloop.training.recipe import Recipe
from tests import reference
from tests.checkpoints import PROSE_TOKENS, STOP_IDS, byte_tokenizer
from tests.eval.folders import lines, write_rows
from tests.reference_loops import Looped

TOKENIZER = byte_tokenizer()
ROWS = [{"prompt": f"{n} + 1 =", "answer": n + 1} for n in range(4)]
QUICK = {"raw": True, "max_new_tokens": 4}

pytestmark = pytest.mark.usefixtures("cli")  # for its empty folder, and no figures


def halfway(x, gx, carry, k):
    return (x + gx) / 2, carry


@pytest.mark.slow
def test_a_run_is_of_the_weights_in_memory_and_is_tied_to_them(saved, model):
    changed, theirs = nnx.clone(model), reference.load(saved())
    changed.layers.mlp.down_proj.weight[3] *= -1
    theirs.model.layers[3].mlp.down_proj.weight *= -1
    report = evaluate(changed, ROWS, methods=["baseline"], out="run", **QUICK)
    for record in lines(Path("run/records.jsonl")):
        ids = reference.greedy(theirs, TOKENIZER.encode(record["prompt"]), 4, STOP_IDS)
        assert record["reply"] == TOKENIZER.decode(ids, skip_special_tokens=True)
    assert report.title.endswith("in memory, on a list of rows")
    assert html.escape(report.page.read_text()) in report._repr_html_()

    stored = Path("run/records.jsonl").read_bytes()
    file = write_rows(Path("rows.jsonl"), [row.values() for row in ROWS])
    assert evaluate(changed, file, methods="baseline", out="run", **QUICK).rows == report.rows
    changed.layers.mlp.up_proj.weight[5, 7, 3] += 1e-6
    with pytest.raises(InputError, match="fingerprint"):
        evaluate(changed, ROWS, methods=["baseline"], out="run", **QUICK)
    assert Path("run/records.jsonl").read_bytes() == stored


def test_a_source_and_a_named_task_give_the_commands_run(cli, saved):
    options = {"lengths": [1], "samples": 4, "seed": 3, "mesh": "data=1", "batch_size": 4}
    report = evaluate(saved(), "addition", methods="baseline", **options, **QUICK)
    flags = "--task addition --lengths 1 --samples 4 --seed 3 --methods baseline --raw"
    again = cli("eval", "--model", saved(), *flags.split(), "--max-new-tokens", 4)
    assert f"{report.page.parent} already holds 4 of the 4 records" in again.err


@pytest.mark.parametrize("choices", [pytest.param(None, marks=pytest.mark.slow), ["x", "yzw"]])
def test_records_give_the_mean_passes_and_the_prose_is_all_prompt(saved, model, choices):
    from eval.prose import PROSE

    units = {
        (2, 4): {"passes": 6, "halt": 0.45},
        (5, 6): {"passes": 4, "halt": 0.3, "on": "prompt"},
    }
    theirs, loop = Looped(saved(), units), "block:2:4x6@halt=0.45+block:5:6x4@halt=0.3@on=prompt"
    shared = "A prefix that is long enough to be read only once. " * 2
    rows = [{"question": shared + row["prompt"], "answer": "x", "choices": choices} for row in ROWS]
    options = {"match": "likelihood" if choices else "exact", **QUICK}
    report = evaluate(model, rows, methods="loop", loops=loop, out="run", **options)
    expected = []
    for record in (records := lines(Path("run/records.jsonl"))):
        prompt = TOKENIZER.encode(record["prompt"])
        ends = [TOKENIZER.encode(f" {choice}") for choice in choices or ()]
        ends = ends or jaxloop.generate(model, [prompt], schedule=loop, max_new_tokens=4)
        used = [theirs.passes_used(prompt, end[:-1]) for end in ends]
        expected.append(float(sum(x.sum() for x in used) / sum(x.numel() for x in used)))
    assert [record["mean_passes"] for record in records] == pytest.approx(expected)
    assert report.rows[0].mean_passes == pytest.approx(sum(expected) / 4)

    ids = TOKENIZER.encode(PROSE)
    loss = -reference.log_probability(theirs.after(ids), ids[:1], ids[1:]) / (PROSE_TOKENS - 1)
    assert report.rows[0].prose_loss == pytest.approx(float(loss), rel=1e-4)


@pytest.mark.slow
def test_an_update_rule_is_traced_swept_and_tuned_as_its_equal_in_the_notation(model):
    ruled = Schedule.parse("block:2:4x2", 8).with_update(halfway)
    trace(prepare("Hi", model, [ruled, "block:2:4x2@step=0.5"], raw=True), "trace")
    _, ours, damped = lines(Path("trace/traces.jsonl"))
    assert (ours["schedule"], ours["norm"]) == (str(ruled), pytest.approx(damped["norm"]))

    trial = Trial.prepare(Data(ROWS), model, **QUICK)
    report = sweep(trial, Space(within="2:4", min_span=2, update=halfway), "sweep")
    found = json.loads(Path("sweep/sweep.json").read_text())
    pairs = trial.pairs(found["heldout_ids"])
    looped, plain = (jaxloop.score(model, *pairs, schedule=s) for s in (damped["schedule"], None))
    assert found["gain"] == pytest.approx((sum(looped) - sum(plain)) / 2, abs=1e-4)
    assert (found["best"], Path("sweep/schedule.json").exists()) == (str(ruled), False)
    assert write_report("sweep") == report


@pytest.mark.exhaustive
def test_an_update_rule_is_tuned(model):
    ruled = Schedule.parse("block:2:4x2", 8).with_update(halfway)
    trial, recipe = Trial.prepare(Data(ROWS), model, **QUICK), Recipe(updates=2)
    tune(trial, ruled, recipe, "ruled")
    tune(trial, "block:2:4x2@step=0.5", recipe, "damped")
    ours, damped = (json.loads(Path(f"{run}/tune.json").read_text()) for run in ("ruled", "damped"))
    assert ours["best"].startswith(f"{ruled}@learned=")
    assert ours["gain"] == pytest.approx(damped["gain"], abs=1e-4)


def test_a_random_model_runs_with_a_tokenizer(model):
    random = jaxloop.Model(model.config, rngs=nnx.Rngs(0))
    with pytest.raises(InputError, match="Give tokenizer="):
        evaluate(random, ROWS)
    report = evaluate(random, ROWS, methods="baseline", tokenizer=TOKENIZER, **QUICK)
    assert (report.rows[0].n, report.title) == (4, "Looping a model in memory, on a list of rows")


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("additon", {}, "'additon' is no file, and no task"),
        (Addition, {}, r"as in Addition\(\)"),
        (Addition(), {"samples": 3}, "--samples does not apply"),
        ("addition", {"sample": 3}, "'sample' is not an option"),
        (ROWS, {"dtype": "bfloat16"}, "already in memory. Give dtype= to jaxloop.load"),
        (ROWS, {"revision": "main"}, "already in memory"),
        ([], {}, "from 1 to 100,000 rows"),
        ([ROWS[0], ("1 + 1", 2)], {}, "Row 1 must be a dict"),
        ([ROWS[0], {"prompt": "?", "answer": None}], {}, "Row 1: 'answer' is empty"),
    ],
)
def test_a_mistake_is_named_before_a_folder_is_made(model, task, options, message):
    with pytest.raises(InputError, match=message):
        evaluate(model, task, **options)
    assert not Path("runs").exists()


def test_a_run_uses_and_names_the_values_of_its_own_start(saved, caplog):
    class Scaled(jaxloop.Block):
        by = 1.0

        def mlp_branch(self, x):
            return self.by * super().mlp_branch(x)

    model, loops = jaxloop.load(saved(), block=Scaled, mesh="data=1"), []
    for share in (0.1, 0.5):  # both rules see the last
        rule = lambda x, gx, carry, k: (x + share * (gx - x), carry)  # noqa: B023, E731
        loops.append(Schedule.parse("block:2:4x2", 8).with_update(rule))
    trace(prepare("Hi", model, loops, raw=True), "before")
    assert [entry["schedule"] for entry in lines(Path("before/traces.jsonl"))][1:] == [
        str(loops[1])
    ]
    assert "has changed since with_update" in caplog.text
    Scaled.by = 0.0
    trace(prepare("Hi", model, ["none"], raw=True), "after")
    before, after = (lines(Path(f"{run}/traces.jsonl"))[0]["norm"] for run in ("before", "after"))
    assert before[-1] != pytest.approx(after[-1], rel=0.01)

"""`--passes`, several tasks at once, votes, and what a report and a log say of them."""

import json
from dataclasses import replace
from itertools import count

import pytest

import eval
from eval.analysis import stats
from eval.analysis.results import Results
from eval.analysis.stats import Estimate
from eval.execution import progress
from eval.methods import Cell, Method
from eval.naming import Naming
from eval.report import plots, verdict, write_report
from eval.report.curve import accuracy_by_chains
from jaxloop import InputError, Schedule
from jaxloop.checkpoint import loading
from tests import reference
from tests.checkpoints import byte_tokenizer
from tests.eval.folders import lines, planted, records, scaled_by, summary, write_rows

FLAGS = "--mesh data=1 --max-new-tokens 3 --methods baseline,loop".split()


@pytest.mark.parametrize(
    ("text", "passes", "expected"),
    [
        ("layer:1:3x2+block:4:6x5@cache=first", 3, "layer:1:3x3+block:4:6x3@cache=first"),
        ("block:2:5x2@step=1/r@anchor=0.5", 8, "block:2:5x8@step=0.125@anchor=0.5"),
        ("block:2:5x2@step=1/2", 8, "block:2:5x8@step=0.5"),
        ("model:x4@STEP=1/R", 1, "model:x1"),
    ],
)
def test_with_passes(text, passes, expected):
    assert Schedule.parse(text, 8).with_passes(7).with_passes(passes) == Schedule.parse(expected, 8)


@pytest.mark.parametrize(
    ("schedule", "passes", "cause"),
    [
        ("path:0,0,1", 2, "has no span"),
        ("none", 2, "has no span"),
        (scaled_by(0.5), 2, "learned scales"),
        ("model:x2", 0, "at least 1"),
        ("model:x2", 9999, "over the limit"),
    ],
)
def test_what_has_no_passes_is_refused(schedule, passes, cause):
    with pytest.raises(InputError, match=cause):
        Schedule.parse(schedule, 8).with_passes(passes)


def test_a_curve_joins_the_loops_that_differ_only_in_passes():
    given = [Schedule.parse(f"model:x2@step={step}", 8) for step in ("1/r", "0.5")]
    loops = [schedule.with_passes(passes) for schedule in given for passes in (1, 2, 4)]
    assert Naming.of([], loops[:3]).after(Naming.of([], loops[3:])).lines(
        [*map(str, dict.fromkeys(loops)), "cot+model:x1", "cot"]
    ) == {
        "model:xr@step=1/r": ["model:x1", "model:x2@step=0.5", "model:x4@step=0.25"],
        "model:xr@step=0.5": ["model:x1@step=0.5", "model:x2@step=0.5", "model:x4@step=0.5"],
        "cot+model:xr@step=1/r": ["cot+model:x1"],
    }


def test_two_tasks_at_two_passes_load_once_and_resume(cli, saved, tmp_path, monkeypatch):
    loads, load = count(), loading.load_compact
    monkeypatch.setattr(loading, "load_compact", lambda *a, **k: (next(loads), load(*a, **k))[1])
    rows = write_rows(tmp_path / "Sums.jsonl", [("1 + 1", 2), ("2 + 2", 4)])
    tasks = ["--data", rows, "--task", "parity", "--lengths", 3, "--samples", 2, "--raw"]
    command = ["eval", "--model", saved(), *tasks, *FLAGS, "--loop", "block:2:5x9", "--out", "out"]
    assert f"{saved().name} on 2 tasks" in cli(*command, "--passes", "1,2").out
    stored = lines(tmp_path / "out/sums/records.jsonl")
    assert [r["method"] for r in stored[::2]] == ["baseline", "block:2:5x1", "block:2:5x2"]
    theirs, tokenizer = reference.load(saved(), reference.PATHS["block:2:5x2"]), byte_tokenizer()
    reply = reference.greedy(theirs, tokenizer.encode(stored[-1]["prompt"]), 3)
    assert stored[-1]["reply"] == tokenizer.decode(reply, skip_special_tokens=True)
    assert summary(tmp_path / "out/parity")[0]["task"] == "parity"
    page = (tmp_path / "out/parity/report.html").read_text()
    assert page.index("<img") < page.index("<h2>Results")
    assert len((tmp_path / "out/table.csv").read_text().splitlines()) == 1 + 2 * 3
    assert cli(*command, "--passes", "2").code == 0
    assert next(loads) == 1
    assert "is a run folder" in cli(*command, "--out", "out/sums").err
    assert "--counts does not apply" in cli(*command, "--counts", "uniform").err


def test_generate_shows_each_number_of_passes(cli, saved):
    flags = "--mesh data=1 --max-new-tokens 1 --loop model:x2 --passes 2,3".split()
    out = cli("generate", "Hi", "--model", saved(), *flags).out
    assert ("model:x2" in out, "24 steps" in out) == (True, True)


def test_a_loop_votes_with_the_seeds_of_the_plain_model(model, tmp_path):
    rows, methods = [{"prompt": "Hi", "answer": "x"}], ["cot-vote", "cot-loop-vote"]
    settings = {"loops": "model:x2", "passes": [1, 2], "votes": 3, "cot_tokens": 4}
    odd = {"match": lambda reply, _: len(reply.encode()) % 2}
    report = eval.evaluate(model, rows, methods=methods, out=tmp_path, **settings | odd)
    plain, once, twice = (record["chains"] for record in lines(tmp_path / "records.jsonl"))
    assert plain == once != twice
    assert len({chain["reply"] for chain in twice}) == 3
    assert report.rows[2].method == "cot-vote+model:x2"
    assert report.rows[2].pass_at_k == any(len(c["reply"].encode()) % 2 for c in twice)


def test_the_vote_at_each_number_of_chains(tmp_path):
    given = [[1, 2, 2], [2, None, 1], [None, 1, 1], [3, 3, 3]]  # where 1 is right
    votes = [
        next(records("cot-vote", [winner], [1], id=n, input=str(n), chains=chains))
        for n, (winner, answers) in enumerate(zip([2, 2, 1, 3], given, strict=True))
        for chains in [[{"reply": "", "finish": "stop", "prediction": x} for x in answers]]
    ]
    (results,) = Results.read(planted(tmp_path, votes))
    assert [share.value for share in accuracy_by_chains(results.together["cot-vote"])] == [
        0.25,
        0.5,
        0.25,
    ]
    assert (results.rows[0].accuracy, results.rows[0].pass_at_k) == (0.25, 0.75)


def test_the_verdict_is_about_what_was_asked(cli, tmp_path):
    truth, control = list(range(60)), "none@learned=02ac63ca"
    answers = {"baseline": [-1] * 60, "model:x2": truth, "model:x3": [-1] * 60, control: truth}
    folder = planted(tmp_path, *(records(m, given, truth) for m, given in answers.items()))

    def opening(*asked):
        run = json.loads((tmp_path / "run.json").read_text())
        run["naming"] = {"files": {control: "found/control.json"}, "asked": asked}
        (tmp_path / "run.json").write_text(json.dumps(run))
        return "\n".join(write_report(folder.path).verdict)

    assert "Better: 1 of the 2 loops" in opening()
    assert "No evidence that looping helps" in opening("baseline", "model:x3", control)
    assert "Better: the control beat" in (alone := opening("baseline", control))
    assert "100% with found/control.json" in alone
    assert "02ac63ca" not in cli("report", tmp_path).out


def test_a_schedule_file_is_known_by_its_folder_and_name(tmp_path):
    (tmp_path / "found").mkdir()
    scaled_by(0.5).save(tmp_path / "found/schedule.json")
    schedule = Schedule.parse(tmp_path / "found/schedule.json", 8)
    assert Naming.of([], [schedule]).label(f"cot+{schedule}") == "cot+found/schedule.json"


def test_a_files_curve_is_known_by_the_file_unless_it_has_other_schedules_too():
    naming = Naming.of([], [Schedule.parse(f"model:x{r}", 8) for r in (2, 3, 4)])
    naming = replace(naming, files=dict.fromkeys(["model:x2", "model:x3"], "a/schedule.json"))
    assert list(naming.lines(["model:x2", "model:x3"])) == ["a/schedule.json"]
    assert list(naming.lines(["model:x2", "model:x3", "model:x4"])) == ["model:xr"]


def canvas_of(kind, *data):
    return plots.drawn(lambda plot: kind(*data, plot), plots.new_palette())


def test_a_label_has_no_hash():
    names = [
        "model:x2@learned=849e043e",
        "model:x2@learned=02ac63ca",
        "model:x3@update=ema-1a2b3c4d",
    ]
    naming = Naming(schedules={name: {} for name in names})
    assert [naming.label(name) for name in (*names, f"cot+{names[2]}")] == [
        "model:x2@learned (1)",
        "model:x2@learned (2)",
        "model:x3@update=ema",
        "cot+model:x3@update=ema",
    ]


@pytest.mark.parametrize("length", [10, 25, 34])
def test_a_legend_stays_inside_its_figure(length):
    points = [(1, Estimate(0.5, 0.4, 0.6)), (2, Estimate(0.6, 0.5, 0.7))]
    series = {f"block:{n}:18x3@learned=849e043e849e043e"[:length]: points for n in range(4)}
    axes = plots.Axis("Length"), plots.Axis("Accuracy", "share")
    for canvas in (
        canvas_of(plots.curves, series, *axes),
        canvas_of(plots.trend, series, {}, *axes),
    ):
        canvas.draw_without_rendering()
        (legend,) = canvas.legends
        assert legend.get_window_extent().width <= canvas.bbox.width


@pytest.mark.parametrize(("share", "family"), [(0.02, 1), (0.2, 9), (0.9, 30)])
def test_the_items_that_a_verdict_asks_for_detect_five_points(share, family):
    needed = stats.pairs_needed(0.05, share, family)
    assert 0.035 < stats.detectable(needed, round(share * needed), family) < 0.052


def test_a_small_run_says_how_many_items_to_run(tmp_path):
    both = records("baseline", [1, 0] * 4, [1] * 8), records("model:x2", [0, 1] * 4, [1] * 8)
    assert (
        "To detect 5 points, run about"
        in verdict.opening(*Results.read(planted(tmp_path, *both)))[2]
    )


def test_axes_fit_their_data():
    def drawn(xs, scale):
        points = {"loop": [(x, stats.Estimate(0.1, 0.1, 0.1)) for x in xs]}
        canvas = canvas_of(
            plots.trend, points, {}, plots.Axis("x", scale), plots.Axis("y", "share")
        )
        canvas.draw_without_rendering()
        return canvas.axes[0]

    assert list(drawn([29, 30], "linear").get_xticks()) == [29, 30]
    assert [drawn(xs, "log").get_xscale() for xs in ([20, 25], [20, 900])] == ["linear", "log"]
    assert "10%" in [label.get_text() for label in drawn([1], "linear").get_yticklabels()]
    (axes,) = canvas_of(
        plots.against_truth, {"loop": [(n, n) for n in (1, 2, 3, 4, 5, 90_000)]}
    ).axes
    assert (axes.get_xscale(), axes.get_yscale()) == ("symlog", "symlog")


@pytest.mark.figures
def test_a_users_pdf_is_kept(tmp_path):
    folder = planted(tmp_path, records("baseline", [None], [1]))
    (tmp_path / "accuracy.pdf").write_text("mine")
    write_report(folder.path)
    ours = (tmp_path / "cost-flops.pdf").read_bytes()
    assert ((tmp_path / "accuracy.pdf").read_text(), b"/Creator (jaxloop)" in ours) == (
        "mine",
        True,
    )


def test_a_log_gets_a_line_a_minute_with_the_time_left(monkeypatch, caplog):
    clock = [0]
    monkeypatch.setattr(progress, "monotonic", lambda: clock[0])
    caplog.set_level("INFO", "eval")
    monkeypatch.setattr(progress.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(progress.logger, "propagate", False)
    cell = Cell(Method("cot", Schedule.parse(None, 8)), None, 10, 50, 1000, 1)
    stopwatch = progress.RunProgress({cell: 10}, None).watch(cell)
    for work, seconds, step in [
        ("prefill", 10, (10, 0, 0)),
        ("decode", 60, (0, 1000, 0)),  # 9,000 tokens may remain, at 0.06 s each
        ("decode", 30, (0, 500, 0)),
        ("decode", 30, (0, 500, 5)),  # five replies of 400 tokens remain
    ]:
        clock[0] += seconds
        stopwatch.by_work[work] += seconds
        stopwatch.on_step(*step)
    assert caplog.messages == [
        "cot: 0 of 10 replies, 1,000 new tokens; at most 9 min left in all",
        "cot: 5 of 10 replies, 2,000 new tokens; about 2 min left in all",
    ]

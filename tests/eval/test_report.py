"""The verdict, the page in a real browser, and `jaxloop report`."""

import json
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from eval.analysis.results import Results
from eval.analysis.stats import Estimate
from eval.report import plots, verdict, write_report
from eval.store.entries import Loss
from tests.eval.folders import planted, records, summary
from tests.processes import python

TRUTH = [10 + index % 7 for index in range(60)]
OFF = {by: [truth + by for truth in TRUTH] for by in (0, 5, 9)}
HOSTILE = (
    "</pre><script>document.title='run'</script><img src=x> {{ 7*7 }} $\\bad{$ &amp; " + "w" * 300
)


def results_of(path, baseline, loop, **fields):
    both = (
        records("baseline", baseline, TRUTH, **fields),
        records("model:x2", loop, TRUTH, **fields),
    )
    return Results.read(planted(path, *both))[0]


@pytest.mark.parametrize(
    ("baseline", "loop", "outcome", "headline"),
    [
        (OFF[5], OFF[0], "better", "Better: looping beat the baseline and a constant guess."),
        (OFF[9], OFF[5], "closer", "Closer: looping lowered the error, but is not shown to be"),
        (OFF[0], OFF[5], "worse", "Worse: looping did worse than the baseline. A constant guess"),
        (
            OFF[5],
            OFF[5][:35] + [None] * 25,
            "worse",
            "Worse: looping did worse than the baseline. It gives fewer readable replies (58%",
        ),
        (OFF[0], [None] * 60, "not measured", "Not measured: most replies of model:x2 were cut"),
        (OFF[9], OFF[5][:30] + [None] * 30, "mixed", "Mixed: "),
        (OFF[5], OFF[0][:3] + OFF[5][3:], "no evidence", "No evidence that looping helps. A const"),
        ([None] * 60, OFF[0], "not measured", "Not measured: most replies of baseline were cut"),
        ([None] * 30 + OFF[9][30:], OFF[9][:30] + [None] * 30, "not measured", "Not measured: nei"),
        ([None] * 60, OFF[0][:2] + [None] * 58, "not measured", "Not measured: most replies"),
    ],
)
def test_the_verdict_follows_the_statistics(tmp_path, baseline, loop, outcome, headline):
    results = results_of(tmp_path, baseline, loop)
    opening, (found,) = verdict.opening(results), results.verdicts
    assert (opening[0].startswith(headline), found.as_json()["outcome"]) == (True, outcome)
    assert len(opening) <= 5
    assert max(map(len, opening)) < 200
    assert ("--max-new-tokens" in found.as_json()["reason"]) == (None in baseline + loop)


def test_a_loop_that_gives_no_answers_is_not_called_the_best(tmp_path):
    replies = {"baseline": OFF[0], "model:x2": [None] * 60, "model:x3": OFF[0][:30] + OFF[5][30:]}
    groups = (records(method, answers, TRUTH) for method, answers in replies.items())
    (results,) = Results.read(planted(tmp_path, *groups))
    assert "50% with model:x3, the best of 2 loops" in verdict.opening(results)[1]


def test_a_loop_that_only_guesses_the_commonest_answer_is_called_that(tmp_path):
    truth = [7] * 40 + [8] * 20
    both = records("baseline", [0] * 60, truth), records("model:x2", [7] * 60, truth)
    (results,) = Results.read(planted(tmp_path, *both))
    assert verdict.headline(results).endswith("baseline, but a constant guess does as well.")


def test_a_gain_at_one_length_alone_is_said_to_be_that(tmp_path):
    wrong, right = [0] * 60, [1] * 60
    groups = [
        records("baseline", wrong, right, 4),
        records("model:x2", right[:16] + wrong[16:], right, 4),
        records("baseline", right[:20] + wrong[20:], right),
        records("model:x2", wrong[:20] + right[20:26] + wrong[26:], right),
    ]
    groups = [[replace(r, input=r.id) for r in group] for group in groups]
    (results,) = Results.read(planted(tmp_path, *groups, match="exact"))
    assert verdict.headline(results).startswith("Better: looping beat the baseline at length 4,")
    assert verdict.headline(results).endswith("more right answers at length 4 (27% against 0%).")
    assert results.with_planned("model:x2", "baseline").verdicts[0].outcome == "no evidence"


@pytest.mark.parametrize(("texts", "accuracy"), [("{}|other", 0.5), ("yes|no", 1)])
def test_a_guess_cannot_use_the_order_of_choices_that_are_not_listed(tmp_path, texts, accuracy):
    first = records("baseline", ["A"] * 400, ["A"] * 400)
    first = [replace(r, choices=texts.format(r.id).split("|")) for r in first]
    (results,) = Results.read(planted(tmp_path, first, match="likelihood"))
    assert results.rows[-1].accuracy == pytest.approx(accuracy, abs=0.08)


def test_the_five_lines_and_verdict_json(tmp_path, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    baseline = records("baseline", OFF[0][:20] + OFF[5][20:], TRUTH)
    loop = records("model:x2", OFF[5][:2] + OFF[0][2:50] + OFF[5][50:], TRUTH, flops=2000)
    folder = planted(tmp_path, baseline, loop, records("cot", OFF[0], TRUTH, flops=9000))
    folder.append(Loss("none", 9, 2.5), Loss("model:x2", 9, 3.25))
    report = write_report(tmp_path)
    found, chain = json.loads((tmp_path / "verdict.json").read_text())
    assert [found[key] for key in ("method", "n", "fixed", "broken")] == ["model:x2", 60, 30, 2]
    assert (found["broken_ids"], chain["method"]) == (["9-0", "9-1"], "cot")
    assert 0 < found["interval"][0] < found["difference"] == pytest.approx(28 / 60)
    assert report.verdict[1] == (
        "Accuracy: 80% with model:x2; 33% plain. Of 60 items it fixed 30 and broke 2."
    )
    assert report.verdict[2].startswith("Difference: +46.7 points (interval +")
    assert report.verdict[3] == (
        "Cost: 2.0 times the FLOPs; loss on prose 3.25 against 2.50. "
        "Chain of thought: 100% at 9.0 times."
    )
    assert [row["prose_loss"] for row in summary(tmp_path)] == ["2.5", "3.25", "2.5", ""]
    assert "model:x2 broke 2" in report.page.read_text()


def test_errors_are_compared_on_the_items_that_both_answered(tmp_path):
    results = results_of(
        tmp_path, [None] * 20 + OFF[5][20:], OFF[0][:20] + OFF[5][20:50] + [None] * 10
    )
    by_measure = {test.subject.measure: test for test in results.against("model:x2", "baseline")}
    error, valid = by_measure["error"], by_measure["valid share"]
    assert (error.ours, error.theirs, error.test.n) == (5, 5, 30)
    assert (valid.ours, valid.theirs) == pytest.approx((50 / 60, 40 / 60))


@pytest.mark.parametrize(("largest", "has_error"), [(100, True), (70_000, False)])
def test_a_mean_error_is_shown_only_if_the_answers_are_of_one_size(tmp_path, largest, has_error):
    truth = [*range(1, 60), largest]
    off = {"baseline": 9, "model:x2": 5}
    groups = (records(name, [n + by for n in truth], truth, None) for name, by in off.items())
    report = write_report(planted(tmp_path, *groups).path)
    assert ("MAE" in report.page.read_text(), "MAE" in report.tables[0].header) == (has_error,) * 2
    assert report.verdict[0].startswith("Closer" if has_error else "Not measured: neither side")
    assert [row.mae for row in report.rows[:2]] == [9, 5]


def test_a_method_has_one_colour_and_its_line_breaks_where_it_has_no_data(tmp_path, monkeypatch):
    canvases = []
    monkeypatch.setattr(
        plots, "as_png_and_pdf", lambda canvas, _: canvases.append(canvas) or (b"",) * 2
    )
    groups = [records("model:x2", [None] * 60, TRUTH, length) for length in (4, 8, 9)]
    groups += [records("path:0,0", [None] * 60 if n == 8 else OFF[5], TRUTH, n) for n in (4, 8, 9)]
    write_report(planted(tmp_path, *groups).path)
    lines = [line for canvas in canvases for line in canvas.axes[0].lines]
    accuracy, error, *others = (line for line in lines if line.get_label() == "path:0,0")
    assert len({line.get_color() for line in (accuracy, error, *others)}) == 1
    assert np.isnan(error.get_ydata()).tolist() == [False, True, False]


def test_a_question_asked_many_times_counts_once(tmp_path):
    results = results_of(tmp_path, OFF[5], OFF[0], input="the same")
    assert {comparison.test.n for comparison in results.comparisons} == {7}
    assert [row.accuracy_low for row in results.rows[1:2]] == [pytest.approx(0.025 ** (1 / 7))]


@pytest.mark.slow
def test_a_partial_run_is_rebuilt_with_no_jax_and_its_records_are_left_alone(tmp_path):
    stored = results_of(tmp_path, OFF[5], OFF[0]).folder.path / "records.jsonl"
    torn = b"".join(stored.read_bytes().splitlines(keepends=True)[:64]) + b'{"id": "9-'
    stored.write_bytes(torn)
    program = "import sys; from jaxloop.commands.main import main\n"
    program += "try: main()\nfinally: assert 'jax' not in sys.modules"
    assert "it holds 64 of the 120 records" in " ".join(
        python("-c", program, "report", tmp_path).split()
    )
    assert [row["n"] for row in summary(tmp_path)] == ["60", "4", "60"]
    assert stored.read_bytes() == torn
    stored.unlink()
    assert write_report(tmp_path).verdict[0].startswith("No verdict")


def test_a_folder_that_is_no_run_or_a_newer_one_is_refused(cli, tmp_path):
    assert "has no run.json" in cli("report", tmp_path).err
    (tmp_path / "run.json").write_text('{"format_version": 3}')
    result = cli("report", tmp_path)
    assert (result.code, "format version 3" in result.err) == (2, True)


def test_a_label_is_never_read_as_mathematics():
    draw = partial(plots.intervals, {"$\\bad{$": Estimate(1)}, plots.Axis("$\\bad{$"))
    canvas = plots.drawn(draw, plots.new_palette())
    png, pdf = plots.as_png_and_pdf(canvas, HOSTILE)
    assert (png[:4], pdf[:4]) == (b"\x89PNG", b"%PDF")


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
@pytest.mark.slow
def test_the_page_in_a_browser_wide_and_narrow(tmp_path):
    texts = {"input": HOSTILE, "prompt": HOSTILE, "reply": "\n" + HOSTILE}
    groups = (
        records(m, OFF[5], TRUTH, n, **texts) for n in (9, 20) for m in ("baseline", "model:x2")
    )
    planted(tmp_path / "run", *groups, command=HOSTILE, data=HOSTILE)
    report = write_report(tmp_path / "run")
    figures = len(list(report.page.parent.glob("*.png")))
    alone = shutil.copy(report.page, tmp_path / "alone.html")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for width in (1280, 360):
            page, requests = browser.new_page(viewport={"width": width, "height": 800}), []
            page.on("request", lambda request, seen=requests: seen.append(request.url))
            page.goto(alone.as_uri())
            assert requests == [alone.as_uri()]
            assert page.locator("h2").first.inner_text() == report.verdict[0]
            assert page.locator("script").count() == 0
            assert {HOSTILE, "\n" + HOSTILE} < set(page.locator("pre").all_text_contents())
            drawn = page.evaluate("[...document.images].map(image => image.naturalWidth > 0)")
            assert drawn == [True] * figures == [True] * 5
            for folded in page.locator("summary").all():
                folded.click()
            assert page.evaluate("document.documentElement.scrollWidth") <= width

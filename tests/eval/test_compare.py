"""`compare`, on planted run folders and on released ones."""

import csv
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import eval
from eval.analysis.outcomes import Outcome
from eval.comparing.runs import Group
from eval.comparing.table import table_rows
from eval.store.folder import RunFolder
from jaxloop import InputError
from tests.checkpoints import contents
from tests.eval.folders import planted, records

RELEASED = Path(__file__).parents[1] / "released"
TRUTH = list(range(40))
HOSTILE = r"=a_b & 50% #1 {x} $\input{y}$ ~^ <b>|[z]*`--"


def right_on(count):
    return [truth if truth < count else -1 for truth in TRUTH]


def run(path, rights, truth=TRUTH, **settings):
    """`rights` has the number of items, from the first, that each method gets right."""
    path.parent.mkdir(exist_ok=True)
    groups = (
        records(method, right_on(count), truth, flops=1000 * (1 + index))
        for index, (method, count) in enumerate(rights.items())
    )
    return planted(path, *groups, **settings).path


def table(folder):
    return list(csv.DictReader((folder / "table.csv").read_text().splitlines()))


@pytest.fixture(autouse=True)
def no_drawing(cli):
    """That fixture skips the saving of figures, unless a test is marked."""


@pytest.mark.figures
def test_the_table_and_the_curves(cli, tmp_path):
    rights = {"baseline": 10, "model:x1": 10, "model:x2": 30, "model:x4": 9, "cot": 12}
    run(tmp_path / "runs/a", rights, model="org/small")
    run(tmp_path / "runs/b", {"baseline": 20, "path:0,0,1": 0}, model="org/large")
    before, result = contents(tmp_path / "runs"), cli("compare", "runs", "--out", "out")
    assert (
        "Of 5 comparisons with a baseline, 1 showed more right answers, and 1 fewer." in result.out
    )
    assert contents(tmp_path / "runs") == before
    rows = table(tmp_path / "out")
    columns = "model task method passes n accuracy accuracy_low accuracy_high difference"
    assert list(rows[0]) == [*columns.split(), "difference_low", "difference_high", "flops"]
    shown = [[row[key] for key in ("model", "method", "passes", "difference")] for row in rows]
    assert shown == [
        ["small", "baseline", "1", ""],
        ["small", "model:x1", "1", "0.0"],
        ["small", "model:x2", "2", "0.5"],
        ["small", "model:x4", "4", "-0.025"],
        ["small", "cot", "1", "0.05"],
        ["large", "baseline", "1", ""],
        ["large", "path:0,0,1", "", "-0.5"],
    ]
    # Bonett and Price's interval for 20 of 40 fixed and none broken, as one of five.
    half = stats.norm.isf(0.025 / 5) * np.sqrt((22 / 42 - (20 / 42) ** 2) / 42)
    assert float(rows[2]["difference_low"]) == pytest.approx(20 / 42 - half)
    assert float(rows[2]["flops"]) == 3000
    figures = sorted(path.name for path in (tmp_path / "out").glob("*.pdf"))
    assert figures == [
        "1-small-toy-accuracy-by-passes.pdf",
        "1-small-toy-cost-flops.pdf",
        "2-large-toy-cost-flops.pdf",
    ]
    page = (tmp_path / "out/report.html").read_text()
    assert page.index("<img") < page.index("<h2>The table")
    assert "**+50.0 [" in (tmp_path / "out/table.md").read_text()


@pytest.mark.parametrize(
    ("other", "names", "cause"),
    [
        ({}, ("tiny", "toy"), None),
        ({"shots": 3}, ("tiny", "toy (2)"), "in its shots"),
        ({"truth": [*TRUTH[:-1], 99]}, ("tiny", "toy (2)"), "in its items"),
        ({"dtype": "bfloat16"}, ("tiny (2)", "toy"), "in its dtype"),
        ({"digests": {"chat template": "b"}}, ("tiny (2)", "toy"), "in its chat template files"),
        ({"cot_tokens": 9}, ("tiny", "toy"), None),  # which neither run uses
    ],
)
def test_runs_are_merged_only_if_their_items_and_settings_agree(tmp_path, other, names, cause):
    usual = {"cot_tokens": 5, "digests": {"chat template": "a"}}
    first = run(tmp_path / "a", {"baseline": 10, "model:x2": 12}, **usual)
    second = run(tmp_path / "b", {"baseline": 10, "model:x3": 14}, **usual | other)
    report = eval.compare([first, second, first], tmp_path / "out")
    assert (report.rows[-1].model, report.rows[-1].task) == names
    assert len(report.rows) == (4 if cause else 3)
    assert len(report.verdict) == (2 if cause else 1)
    for name in ("table.md", "table.tex", "report.html"):
        assert (cause or "model:x3") in (tmp_path / "out" / name).read_text()


def test_a_run_of_votes_joins_one_of_loops_whatever_its_direct_token_limit(tmp_path):
    loops = run(tmp_path / "a", {"baseline": 10, "model:x2": 12}, max_new_tokens=2)
    votes = run(tmp_path / "b", {"cot-vote": 20}, max_new_tokens=512)
    assert {row.task for row in eval.compare([loops, votes], tmp_path / "out").rows} == {"toy"}


def test_a_method_is_paired_only_with_its_own_runs_baseline(tmp_path):
    first = run(tmp_path / "a", {"baseline": 10})
    alone = run(tmp_path / "b", {"model:x2": 30})
    regraded = run(tmp_path / "c", {"baseline": 20, "model:x3": 24})
    rows = eval.compare([first, alone, regraded], tmp_path / "out").rows
    assert [row.difference for row in rows] == [None, None, None, 0.1]
    assert rows[-1].task == f"toy ({regraded})"


def test_names_stay_text(tmp_path):
    eval.compare(run(tmp_path / "a", {"baseline": 9, "model:x2": 3}, model=HOSTILE), tmp_path)
    assert table(tmp_path)[0]["model"] == f"'{HOSTILE}"
    assert r"\$\\input{y}\$ \~^ \<b\>\|\[z\]\*\`" in (tmp_path / "table.md").read_text()
    assert "<b>" not in (tmp_path / "report.html").read_text()
    latex = (tmp_path / "table.tex").read_text()
    assert r"=a\_b \& 50\% \#1 \{x\} \$\textbackslash{}input\{y\}\$" in latex
    if shutil.which("pdflatex"):
        document = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}"
        command = ["pdflatex", "-halt-on-error", "-jobname=paper", document + r"\end{document}"]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)


def test_it_replaces_only_its_own_files(tmp_path):
    first = run(tmp_path / "a", {"baseline": 1, "model:x2": 2, "model:x3": 3})
    second, out = run(tmp_path / "b", {"baseline": 1}), tmp_path / "out"
    with pytest.raises(InputError, match="is a run folder"):
        eval.compare(first, second)
    eval.compare(first, out)
    (out / "mine.pdf").write_text("mine")
    eval.compare(second, out)
    assert sorted(path.name for path in out.glob("*.pdf")) == [
        "1-tiny-toy-cost-flops.pdf",
        "mine.pdf",
    ]
    (out / "comparison.json").write_text('{"files": ["mine.pdf"]}')
    with pytest.raises(InputError, match="is not jaxloop's"):
        eval.compare(first, out)
    (tmp_path / "table.tex").write_text("mine")
    with pytest.raises(InputError, match=r"table\.tex is not from a comparison"):
        eval.compare(first, tmp_path)
    assert not (tmp_path / "table.csv").exists()


@pytest.mark.parametrize(("name", "cause"), [("absent", "is not a folder"), (".", "holds none")])
def test_a_folder_with_no_run_is_refused(cli, name, cause):
    result = cli("compare", name)
    assert (result.code, cause in result.err) == (2, True)


def test_released_folders_compare_and_their_old_grades_are_noted(tmp_path):
    report = eval.compare([RELEASED / "version_1", RELEASED / "version_2"], tmp_path)
    for stored in RELEASED.glob("version_*/**/run.json"):
        settings = json.loads(stored.read_text())["settings"]
        assert Path(settings["model"]).name in {row.model.split(" (")[0] for row in report.rows}
    assert "report --reread" in (tmp_path / "table.md").read_text()


def test_at_most_one_table_in_twenty_has_a_false_claim():
    """Four tasks with five loops each, which are as good as the baseline and mostly agree."""
    random, false = np.random.default_rng(0), 0
    for _ in range(150):
        groups = []
        for task in "abcd":
            shared, group = random.random(60) < 0.5, Group("model", task)
            for method in ("baseline", *(f"model:x{passes}" for passes in range(2, 7))):
                right = shared ^ (random.random(60) < 0.3)
                group.methods[method] = {
                    n: Outcome(n, "a", "a", bool(x)) for n, x in enumerate(right)
                }
                group.baselines[method] = group.methods["baseline"]
            groups.append(group)
        false += any(row.sign for row in table_rows(groups))
    assert false <= 0.05 * 150


@pytest.mark.parametrize(
    ("name", "old", "new", "said"),
    [
        ("records.jsonl", '"correct": null', '"correct": 7', "'correct' cannot be 7"),
        ("records.jsonl", '"flops": 1000', '"flops": "many"', "'flops' cannot be 'many'"),
        ("records.jsonl", '"flops": 1000', '"flops": NaN', "'flops' cannot be nan"),
        ("records.jsonl", '"chains": null', '"chains": [{"reply": ""}]', "'finish' is missing"),
        ("records.jsonl", '"steps": 8, ', "", "'steps' is missing"),
        ("run.json", '"match"', '"other"', "'match' is missing"),
        ("run.json", '"items": 40', '"items": null', "'items' cannot be None"),
        ("run.json", '"planned"', '"naming": {"files": 1}, "planned"', "'files' cannot be 1"),
    ],
)
def test_a_damaged_file_is_named_with_its_key(cli, tmp_path, name, old, new, said):
    path = run(tmp_path / "run", {"baseline": 20}) / name
    path.write_text(path.read_text().replace(old, new, 1))
    for result in (cli("compare", path.parent, "--out=out"), cli("report", path.parent)):
        assert result.code == 2
        assert f"{path} is damaged" in result.err
        assert said in result.err


def test_a_last_record_needs_no_newline(tmp_path):
    folder = RunFolder(run(tmp_path / "run", {"baseline": 20}))
    path, records = folder.path / "records.jsonl", list(folder.records())
    path.write_bytes(path.read_bytes()[:-1])
    assert list(folder.records()) == records


def test_schedules_that_differ_in_a_hash_have_the_same_numbers_on_every_task(tmp_path):
    weak, strong = "model:x2@update=damp-11111111", "model:x2@update=damp-22222222"
    run(tmp_path / "runs/a", {"baseline": 4, weak: 10, strong: 20}, task="a")
    run(tmp_path / "runs/b", {"baseline": 4, strong: 20, weak: 10}, task="b")
    run(tmp_path / "runs/c", {"baseline": 4, strong: 20}, task="c")
    eval.compare(tmp_path / "runs", tmp_path / "out")
    assert {(row["method"], row["accuracy"]) for row in table(tmp_path / "out")} == {
        ("baseline", "0.1"),
        ("model:x2@update=damp (1)", "0.25"),
        ("model:x2@update=damp (2)", "0.5"),
    }


def test_there_is_no_difference_from_a_baseline_that_was_cut_off(cli, tmp_path):
    groups = records("baseline", [None] * 40, TRUTH), records("model:x2", TRUTH, TRUTH)
    result = cli("compare", planted(tmp_path / "run", *groups).path, "--out", "out")
    assert "baseline, whose replies were mostly cut off" in " ".join(result.out.split())
    found = [(row["accuracy"], row["difference"]) for row in table(tmp_path / "out")]
    assert found == [("0.0", ""), ("1.0", "")]

"""Run folders of format versions 1 and 2, as commits ce521e9 and c3e4b5f wrote them.

`sums` holds SmolLM2-135M-Instruct's replies, and the others those of the tests' random Qwen.
"""

import json
import shutil
from pathlib import Path

import pytest

from eval.store.entries import Record
from eval.store.folder import RunFolder
from tests.eval.folders import lines, summary, write_rows

FLAGS = "--data rows.jsonl --raw --max-new-tokens 4 --mesh data=1 --out run".split()


@pytest.fixture
def stored(tmp_path):
    write_rows(tmp_path / "rows.jsonl", [(f"{n} + 1 =", str(n + 1)) for n in range(4)])
    return lambda name, version=1: shutil.copytree(
        Path(__file__).parent / f"version_{version}" / name, tmp_path / "run"
    )


def test_what_version_1_did_not_store_is_worked_out_as_it_is_read(stored):
    run = stored("sums")
    first, second, *_ = lines(run / "records.jsonl")
    edited = [first | {"prediction": float(first["target"])}, second | {"prediction": -1}]
    (run / "records.jsonl").write_text("".join(json.dumps(line) + "\n" for line in edited))
    before = {path: path.read_bytes() for path in run.iterdir()}
    assert [record.correct for record in RunFolder(run).read(Record)] == [True, False]
    loop = RunFolder(run).run()["naming"]["schedules"]["layer:7:15x2"]
    assert (loop["role"], loop["passes"]) == ("loop", 2)
    assert {path: path.read_bytes() for path in run.iterdir()} == before


def test_replies_keep_their_reading_until_they_are_read_again_with_no_model(cli, stored):
    run = stored("sums")
    records = (run / "records.jsonl").read_bytes()
    assert b'"reply": "66 + 96 = 162", "prediction": null' in records
    first = cli("report", run).out
    assert ("Not measured" in first, "jaxloop report --reread" in first) == (True, True)
    assert summary(run)[0]["valid"] == "0.0"

    again = cli("report", run, "--reread").out
    assert [summary(run)[0][column] for column in ("valid", "accuracy")] == ["1.0", "0.25"]
    assert "--reread" not in again
    assert cli("report", run).out == again
    assert (run / "records.jsonl").read_bytes() == records


def test_a_run_carries_on_with_one_way_of_reading(cli, stored, saved):
    run, flags = stored("rows"), "--match numeric --methods baseline,loop --loop model:x2".split()
    records = (run / "records.jsonl").read_bytes()
    assert cli("eval", "--model", saved(), *FLAGS, *flags).code == 0
    assert (run / "records.jsonl").read_bytes().startswith(records)
    assert [row["n"] for row in summary(run)] == ["4"] * 3
    assert "--reread" not in cli("report", run).out
    assert json.loads((run / "run.json").read_text())["format_version"] == 3


@pytest.mark.parametrize("is_carried_on", [False, True])
def test_changed_prompts_ask_for_a_new_folder(cli, stored, saved, is_carried_on):
    run = stored("spaced")
    write_rows(Path("rows.jsonl"), [("0 + 1 = ", "1")])
    if is_carried_on:  # as a run of other methods leaves it
        edited = RunFolder(run).run() | {"format_version": 3}
        (run / "run.json").write_text(json.dumps(edited))
    before = (run / "run.json").read_bytes()
    result = cli("eval", "--model", saved(), *FLAGS, "--methods=baseline", "--match=exact")
    assert (result.code, "correction changes its tokens" in result.err) == (2, True)
    assert (run / "run.json").read_bytes() == before
    assert cli("report", run).code == 0


def test_a_sweep_resumes_and_its_schedule_is_neither_confirmed_nor_not(
    cli, stored, saved, monkeypatch
):
    run = stored("sweep")
    gain = json.loads((run / "sweep.json").read_text())["gain"]
    assert cli("report", run).code == 0
    assert "confirmed" not in cli("plan", "--model", saved(), "--loop", run / "schedule.json").err
    monkeypatch.delattr("jaxloop.checkpoint.loading.load")
    assert cli("sweep", "--model", saved(), *FLAGS, "--within=2:3", "--match=exact").code == 0
    found = json.loads((run / "sweep.json").read_text())
    assert (found["gain"], found["confirmed"], found["likelier"]) == (gain, False, False)
    noted = cli("plan", "--model", saved(), "--loop", run / "schedule.json").err
    assert noted.count("was not confirmed") == 1


def test_only_reading_again_marks_a_released_schedule_file(cli, stored):
    run = stored("sweep")
    before = json.loads((run / "schedule.json").read_text())
    assert cli("report", run, "--reread").code == 0
    assert json.loads((run / "schedule.json").read_text()) == before | {"confirmed": False}


def test_a_run_under_old_defaults_names_the_flags_that_carry_it_on(cli, stored, saved):
    run = stored("rows", 2)
    records = (run / "records.jsonl").read_bytes()
    assert cli("report", run).code == 0
    command = ["eval", "--model", saved(), "--data=rows.jsonl", "--raw", "--mesh=data=1"]
    command += ["--out=run", "--methods=baseline"]
    flags = "--match exact --max-new-tokens 16"
    assert f"Carry it on with {flags}," in cli(*command).err
    assert cli(*command, *flags.split()).code == 0
    assert (run / "records.jsonl").read_bytes().startswith(records)
    assert summary(run)[0]["n"] == "4"


def test_grades_that_version_2_read_again_are_kept(cli, stored):
    run = stored("sums", 2)
    assert cli("report", run).code == 0
    assert [summary(run)[0][column] for column in ("valid", "accuracy")] == ["1.0", "0.25"]


def test_choices_that_were_scored_unfairly_open_but_are_not_carried_on(cli, stored, saved):
    run = stored("cities", 2)
    assert cli("report", run).code == 0
    row = {"question": "Capital?", "choices": ["Mexico", "Mexico City"], "answer": "B"}
    Path("rows.jsonl").write_text(json.dumps(row))
    result = cli("eval", "--model", saved(), *FLAGS, "--match=likelihood", "--methods=baseline")
    assert (result.code, "a choice that begins another" in result.err) == (2, True)

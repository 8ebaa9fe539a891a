"""A run that is cut off, by real signals and a real write error, or asked for more."""

import csv
import json
import shutil
import signal

import pytest

from eval.store.entries import Record
from eval.store.folder import RunFolder
from tests.checkpoints import contents, save_random
from tests.processes import LIMITED, ended, started, wait_for_lines

FLAGS = "--max-new-tokens 4 --cot-tokens 4 --prompt {input} --mesh data=1".split()


@pytest.fixture(scope="module")
def shallow(tmp_path_factory):
    return save_random(tmp_path_factory.mktemp("shallow"), num_hidden_layers=4)


@pytest.fixture
def count(cli, shallow):
    def run(out, flags):
        result = cli("count", "--model", shallow, *FLAGS, "--out", out, *flags.split())
        assert result.code == 0, result.err
        return (out / "records.jsonl").read_bytes()

    return run


@pytest.mark.slow
def test_a_kill_ctrl_c_and_a_full_disk_lose_nothing(cli, count, shallow, tmp_path):
    flags, out = "--lengths 12 --samples 600 --methods baseline", tmp_path / "broken"
    unbroken, records = count(tmp_path / "unbroken", flags), out / "records.jsonl"
    command = ["count", "--model", shallow, *FLAGS, *flags.split(), "--out", out, "--batch-size", 1]

    stored = 0
    for sign, code in [(signal.SIGKILL, -9), (signal.SIGINT, 130)]:
        with started("-m", "jaxloop", *command) as process:
            wait_for_lines(records, stored + 3, process)
            process.send_signal(signal.SIGSTOP)
            assert "Another process is writing" in cli(*command).err
            process.send_signal(sign)
            process.send_signal(signal.SIGCONT)
            assert ended(process)[0] == code
        assert set(records.read_bytes().split(b"\n")[:-1]) < set(unbroken.splitlines())
        stored = records.read_bytes().count(b"\n")

    before = records.read_bytes()
    limit = len(before) + 1001
    with started("-c", LIMITED, *command, limit) as process:
        code, _, err = ended(process)
    assert (code, f"Cannot write to {records}" in err) == (1, True)
    assert (records.read_bytes()[: len(before)], records.stat().st_size) == (before, limit)
    assert not (out / "summary.csv").exists()

    assert count(out, flags) == unbroken
    timings = [json.loads(line) for line in (out / "timings.jsonl").read_text().splitlines()]
    assert 600 <= sum(timing["size"] for timing in timings) <= 603  # a cut batch runs again


def test_any_prefix_of_the_files_is_carried_on_and_a_stored_line_is_trusted(count, tmp_path):
    flags, out = "--lengths 6 --samples 2 --methods baseline,loop", tmp_path / "out"
    whole = count(out, flags).replace(b'"reply": "', b'"reply": "edited', 1)
    first = whole.index(b"\n") + 1
    for size in (first, first + 1, len(whole) // 2 + 40, len(whole) - 1, len(whole) + 9):
        (out / "records.jsonl").write_bytes(whole.ljust(size, b"\0")[:size])
        (out / "timings.jsonl").write_bytes((out / "timings.jsonl").read_bytes()[:-5])
        assert count(out, flags) == whole
        assert (out / "timings.jsonl").read_bytes()[-1:] in (b"\n", b"")


def test_methods_lengths_and_samples_grow(count, tmp_path):
    out, larger = tmp_path / "out", "--lengths 6,7 --samples 3 --cot-prompt Think:{input}"
    small = count(out, "--lengths 7 --samples 2 --methods loop")
    grown = count(out, larger + " --batch-size 2")
    assert grown.startswith(small)
    assert sorted(grown.splitlines()) == sorted(count(tmp_path / "at-once", larger).splitlines())
    rows = list(csv.DictReader((out / "summary.csv").read_text().splitlines()))
    assert [row["n"] for row in rows] == ["3"] * 8

    before = contents(out)
    count(out, "--lengths 6 --samples 1 --methods baseline")
    changed = {path.name for path, content in contents(out).items() if content != before[path]}
    assert changed == {"run.json", "report.html"}  # which name the latest command

    count(out, "--lengths 5 --samples 1 --methods baseline")
    settings = json.loads((out / "run.json").read_text())["settings"]
    assert (settings["lengths"], settings["samples"]) == ([5, 6, 7], 3)
    assert settings["methods"] == ["layer:1:2x2", "baseline", "cot"]
    assert (settings["cot_prompt"], settings["budgets"]["cot_prompt, length 7"]) == (
        "Think:{input}",
        4,
    )


def test_a_token_limit_may_change_until_a_record_depends_on_it(cli, count, shallow, tmp_path):
    flags, out = "--lengths 6 --samples 2 --methods baseline,cot", tmp_path / "out"
    whole = count(out, flags)
    (out / "records.jsonl").write_bytes(b"".join(whole.splitlines(keepends=True)[:2]))
    records = list(map(json.loads, count(out, flags + " --cot-tokens 2").splitlines()))
    assert [record["new_tokens"] for record in records] == [4, 4, 2, 2]
    result = cli("count", "--model", shallow, *FLAGS, *flags.split(), "--out", out)
    assert (result.code, "cot_tokens 2, not 4" in result.err) == (2, True)


def test_the_same_weights_at_another_path_carry_on(count, shallow, tmp_path):
    flags, moved = "--lengths 6 --methods baseline", shutil.copytree(shallow, tmp_path / "moved")
    first = count(tmp_path / "out", f"{flags} --samples 2")
    assert count(tmp_path / "out", f"{flags} --samples 4 --model {moved}").startswith(first)


def test_damaged_settings_are_named(cli, count, shallow, tmp_path):
    count(tmp_path / "out", "--lengths 6 --samples 2 --methods baseline")
    (tmp_path / "out/run.json").write_text('{"format_version": 1}')
    result = cli("count", "--model", shallow, *FLAGS, "--out", tmp_path / "out")
    assert (result.code, "run.json" in result.err and "damaged" in result.err) == (2, True)


def test_records_are_stored_as_replies_end_and_are_sorted_at_last(count, tmp_path, monkeypatch):
    stored, append = [], RunFolder.append

    def watched(self, *rows):
        stored.append([row.id for row in rows if isinstance(row, Record)])
        append(self, *rows)

    monkeypatch.setattr(RunFolder, "append", watched)
    flags = "--lengths 6 --samples 12 --methods baseline --max-new-tokens 40 --stop e --stop a"
    records = list(map(json.loads, count(tmp_path / "out", flags).splitlines()))
    tokens = {record["id"]: record["new_tokens"] for record in records}
    first, *_, last = stored
    assert max(map(tokens.get, first)) < min(map(tokens.get, last))
    assert [id for group in stored for id in group] != list(tokens)
    assert (
        count(tmp_path / "alone", flags + " --batch-size 1")
        == (tmp_path / "out/records.jsonl").read_bytes()
    )

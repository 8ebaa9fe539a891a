"""`jaxloop count`, from its flags to its run folder."""

import csv
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import Tokenizer

from eval import runner
from eval.counting import tour_conclusion
from eval.experiment import Experiment
from eval.tasks.counting import Counting
from jaxloop import InputError
from jaxloop.utils.files import claimed
from tests import reference
from tests.checkpoints import STOP_IDS, contents, edit_json, edit_tensors
from tests.eval.folders import lines

SMALL = "--lengths 6,4 --samples 3 --max-new-tokens 4 --cot-tokens 6 --mesh data=1".split()
SMALL += ["--prompt", "Count: {input}", "--cot-prompt", "Think: {input}"]


@pytest.fixture
def count(cli, folder):
    return lambda *flags: cli("count", "--model", folder, *SMALL, *flags)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_records_hold_transformers_replies_for_all_three_methods(count, folder, out):
    result = count("--out", out, "--loop", "layer:25%:50%x3", "--loop", "layer:2:4x3")
    assert result.code == 0
    records = lines(out / "records.jsonl")
    methods = ["baseline", "layer:2:4x3", "cot"]
    assert [(r["length"], r["method"]) for r in records] == [
        (length, method) for length in (4, 6) for method in methods for _ in range(3)
    ]
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    theirs = {name: reference.load(folder, reference.PATHS.get(name)) for name in methods}
    for record in records:
        word, token_limit = ("Think", 6) if record["method"] == "cot" else ("Count", 4)
        message = f"{word}: {' '.join(record['input'])}"
        assert record["prompt"] == f"<|im_start|>user\n{message}<|im_end|>\n<|im_start|>assistant\n"
        assert record["target"] == record["input"].count("a")
        prompt = tokenizer.encode(record["prompt"]).ids
        ids = reference.greedy(theirs[record["method"]], prompt, token_limit, STOP_IDS)
        assert (record["reply"], record["new_tokens"]) == (tokenizer.decode(ids), len(ids))
        assert record["finish"] == ("length" if len(ids) == token_limit else "stop")

    summary = list(csv.DictReader((out / "summary.csv").read_text().splitlines()))
    assert [row["method"] for row in summary] == [*methods, "constant"] * 2
    assert {"length", "n", "accuracy", "valid", "mae", "bias", "seconds"} < set(summary[0])
    assert result.out.count("\nconstant  ") == 2
    assert "[18/18]" in result.err


def test_the_run_folder_says_how_it_was_made(count, folder, tmp_path):
    result = count("--batch-size", "2", "--seed", "7", "--methods", "Loop")
    (out,) = (tmp_path / "runs").iterdir()
    assert out.name.startswith("counting-checkpoint-")
    assert out.name in result.out
    names = {"run.json", "records.jsonl", "timings.jsonl", "losses.jsonl", "summary.csv"}
    names |= {"report.html"}
    assert {path.name for path in out.iterdir() if path.suffix not in (".png", ".pdf")} == names
    run = json.loads((out / "run.json").read_text())
    assert (run["format_version"], run["batch_size"], run["mesh"]) == (3, 2, "data=1,model=1")
    expected = {"model": str(folder), "seed": 7, "methods": ["layer:2:4x2"], "separator": " "}
    assert {name: run["settings"][name] for name in expected} == expected
    assert {"jax", "flax", "transformers"} < set(run["versions"])
    timings = lines(out / "timings.jsonl")
    assert [(t["length"], t["size"]) for t in timings] == [(4, 2), (4, 1), (6, 2), (6, 1)]
    assert all(t["run_seconds"] > 0 for t in timings)
    assert timings[0]["compile_seconds"] > 0


def test_a_finished_run_is_shown_again_and_never_overwritten(count, folder, out, monkeypatch):
    first = count("--out", out)
    before = contents(out)
    monkeypatch.delattr("jaxloop.checkpoint.loading.load")
    assert count("--out", out, "--batch-size", "1").out == first.out
    for flags, named in [
        (["--seed", "1"], "seed 0, not 1"),
        (["--dtype", "bfloat16"], "dtype 'float32', not 'bfloat16'"),
        (["--quantize", "int8"], "quantize None, not 'int8'"),
        (["--separator", ","], "separator"),
        (["--cot-prompt", "{input}"], "cot_prompt"),
        (["--cot-tokens", "5", "--lengths", "7"], "cot_tokens 6, not 5"),
    ]:
        result = count("--out", out, *flags)
        assert (result.code, named in result.err) == (2, True)
    tokenizer = folder / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("<|endoftext|>", "<|other|>"))
    assert "run with tokenizer" in count("--out", out).err
    edit_tensors(folder, lambda tensors: tensors["model.layers.6.mlp.up_proj.weight"].mul_(1.01))
    assert "fingerprint" in count("--out", out).err
    assert contents(out) == before


def test_a_doubled_or_damaged_record_is_refused(count, out):
    count("--out", out)
    whole = (out / "records.jsonl").read_text()
    for text, message in [(whole * 2, "4-0 twice"), (whole + "{}\n", "Line 19")]:
        (out / "records.jsonl").write_text(text)
        assert message in count("--out", out).err


def test_the_tour_repeats_three_spans_and_ends_with_the_next_step(cli, folder, monkeypatch):
    monkeypatch.setattr("jaxloop.commands.flags.SMALL_MODEL", str(folder))
    lines = cli("count", "--mesh", "data=1", "--out", "tour").out.splitlines()
    methods = ["baseline", "layer:0:1x2", "layer:3:4x2", "layer:7:8x2", "constant"]
    assert [line.split()[0] for line in lines[4:9]] == methods
    assert lines[-3].endswith("-m eval.counting --model Qwen/Qwen2.5-7B-Instruct")
    assert max(map(len, lines[:-3])) <= 100


def test_with_any_flag_of_the_task_the_small_model_counts(cli, folder, monkeypatch):
    monkeypatch.setattr("jaxloop.commands.flags.SMALL_MODEL", str(folder))
    cli("count", "--samples", "1", "--lengths", "4", "--mesh", "data=1", "--out", "small")
    settings = json.loads(Path("small/run.json").read_text())["settings"]
    assert (settings["task"], settings["cot_tokens"]) == ("counting", 128)
    assert settings["methods"] == ["baseline", "layer:2:4x2", "cot"]


def test_only_the_commands_for_counting_show_its_flags(cli):
    shown = {name: "--separator" in cli(name, "--help").out for name in ("count", "tune", "search")}
    assert shown == {"count": True, "tune": False, "search": False}


def test_from_python_with_numpys_integers(folder, out):
    two = np.int64(2)
    task = Counting(lengths=np.arange(4, 5), samples=two, seed=two)
    experiment = Experiment.prepare(task, folder, methods=["baseline"], max_new_tokens=two)
    rows = runner.run(experiment, out, mesh="data=1", batch_size=two).rows
    assert [(row.method, row.n) for row in rows] == [("baseline", 2), ("constant", 2)]
    with pytest.raises(InputError, match="loops must be a list"):
        Experiment.prepare(task, folder, loops="model:x2")


def test_anothers_results_or_a_folder_in_use_are_refused(count, folder, out):
    (folder / "summary.csv").write_text("mine")
    before = contents(folder)
    assert "summary.csv is there without" in count("--out", folder).err
    assert contents(folder) == before
    with claimed(out):
        assert "Another process" in count("--out", out).err


def test_a_default_token_limit_is_cut_to_the_context_with_a_notice(cli, folder, out):
    edit_json(folder / "config.json", max_position_embeddings=32)
    flags = "--lengths 4 --samples 2 --methods cot --mesh data=1 --cot-prompt {input}".split()
    result = cli("count", "--model", folder, "--out", out, *flags)
    assert "4096 tokens is cut to 6" in result.err  # 19 tokens of template, and 7 of the string
    assert max(record["new_tokens"] for record in lines(out / "records.jsonl")) == 6


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--loop", "blok:2:5x2"], "'blok:2:5x2'"),
        (["--loop", "block:3:3x2"], "'block:3:3x2'"),
        (["--loop", "model:x99999999999"], "limit of 10,000"),
        (["--loop", "model:x2", "--methods", "cot"], "add loop to the methods"),
        (["--methods", "baseline,magic"], "'magic'"),
        (["--methods", ""], "Unknown method"),
        (["--lengths", "3", "--samples", "9"], "only 8 distinct inputs"),
        (["--lengths", "30", "--samples", "100001"], "limit of 100,000"),
        (["--samples", "0"], "samples"),
        (["--lengths", "30,4x"], "'30,4x'"),
        (["--lengths", "0"], "not 0"),
        (["--lengths", ","], "at least one length"),
        (["--lengths", "99999999999"], "limit of 1,000,000"),
        (["--lengths", "4,1100"], "limit of 2048"),
        (["--cot-tokens", "2048"], "limit of 2048"),
        (["--max-new-tokens", "2048"], "limit of 2048"),
        (["--prompt", "How many?"], "'How many?' needs {input}"),
        (["--separator", " and "], "' and '"),
        (["--counts", "normal"], "'normal'"),
        (["--votes", "1001"], "limit of 1,000"),
        (["--temperature", "-1"], "temperature"),
        (["--dtype", "half"], "'half'"),
        (["--mesh", "data=64"], "'data=64' needs 64 devices"),
        (["--batch-size", "0"], "--batch-size"),
        (["--model", "./nowhere"], "'./nowhere'"),
        (["--model", "gs://bucket/model"], "Mount the bucket"),
        (["--out", "gs://bucket/run"], "'gs://bucket/run' is an address"),
        (["--coordinator", "127.0.0.1:1"], "Give all three"),
        (["--distributed", "--process-id", "0"], "--distributed alone"),
        ("--coordinator node0 --num-processes 2 --process-id 1".split(), "'node0'"),
        ("--coordinator 127.0.0.1:1 --num-processes 2 --process-id 2".split(), "counts from 0"),
    ],
)
def test_bad_input_exits_2_before_any_weights_are_read(count, folder, tmp_path, flags, message):
    (folder / "model.safetensors").unlink()
    result = count(*flags)
    assert (result.code, result.out) == (2, "")
    assert message in result.err
    assert not (tmp_path / "runs").exists()


def test_bad_weights_exit_2_and_leave_no_run(count, folder, out):
    edit_tensors(folder, lambda tensors: tensors.pop("model.norm.weight"))
    result = count("--out", out)
    assert (result.code, "model.norm.weight" in result.err) == (2, True)
    assert not out.exists()


def test_a_job_that_cannot_fit_is_refused_before_the_weights_are_read(cli, folder, monkeypatch):
    (folder / "model.safetensors").unlink()
    monkeypatch.setattr("jaxloop.engine.footprint.Footprint.free_bytes", lambda _: 4_000_000)
    result = cli("count", "--model", folder, "--lengths", "5", "--samples", "2", "--mesh", "data=1")
    assert (result.code, result.out) == (2, "")
    assert "tokens would fit" in result.err


@pytest.mark.parametrize(
    ("accuracies", "is_shown"),
    [((0.5, 0, 0.5, 0.1), True), ((0.5, 0, 0.1, 0), False), ((0.5, 0, 0.5, 0.4), False)],
)
def test_the_tour_says_only_what_its_run_shows(accuracies, is_shown):
    headline, *_ = tour_conclusion([SimpleNamespace(accuracy=share) for share in accuracies])
    assert headline.startswith("Only the middle layers") == is_shown

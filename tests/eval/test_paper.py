import json
import re

import pytest
import torch
from tokenizers import Tokenizer

from eval.paper.grid import PARTS, Grid, Size
from eval.prose import PROSE
from tests import reference
from tests.checkpoints import PROSE_TOKENS, QWEN_7B, contents, edit_json, save_random
from tests.eval.folders import lines, planted, records


def texts(part, layers=80):
    return list(map(str, Grid(layers).loops(part)))


def test_at_80_layers_the_grid_is_the_papers():
    assert texts("main") == texts("recall") == ["layer:20:40x2"]
    assert texts("lengths") == [f"layer:20:40x{r}" for r in (2, 3, 4)]
    forms = ["layer:20:60", "block:20:60/2", "block:20:60/5", "block:20:60/10"]
    assert texts("depth") == [f"{form}x{r}" for form in forms for r in (2, 3, 4)]
    assert texts("schemes") == [f"{f}x{r}" for f in (*forms[::2], "model:") for r in (2, 4, 8)]
    assert texts("failures")[:3] == ["layer:0:10x2", "layer:70:80x2", "model:x2"]
    assert len(Grid(80).loops("failures")[-1].path) == 8 * 80
    assert [Size().lengths_of(part) for part in ("lengths", "depth")] == [[60, 80, 100, 130], [100]]


@pytest.mark.parametrize("layers", [1, 2, 3, 7, 30])
def test_the_grid_scales_to_any_depth(layers):
    assert all(len(loop.path) > layers for part in PARTS for loop in Grid(layers).loops(part))
    assert 8 * layers <= len(Grid(layers).loops("failures")[-1].path) < 9 * layers


def test_a_dry_run_bounds_the_time_from_the_config_alone(cli, tmp_path):
    """By hand: ten chains of 1,000 tokens, and each pass reads the 7B's 7.07 billion weights."""
    (tmp_path / "config.json").write_text(json.dumps(QWEN_7B))
    flags = "--dry-run --device a100 --parts main --lengths 30 --samples 10 --max-new-tokens 1"

    def dry_run(*more):
        result = cli("paper", "--model", tmp_path, *flags.split(), "--cot-tokens", 1000, *more)
        assert "is a bound" in result.out
        return float(re.search(r"\nall .* ([\d.]+) s\n", result.out)[1]), result.err

    a_pass = 2 * 7.07e9 / 2.039e12
    assert dry_run()[0] == pytest.approx(1000 * a_pass, rel=0.04)
    assert dry_run("--batch-size", 2)[0] == pytest.approx(5000 * a_pass, rel=0.02)
    assert dry_run("--mesh", "model=4")[0] == pytest.approx(250 * a_pass, rel=0.04)
    (tmp_path / "config.json").write_text(json.dumps(QWEN_7B | {"num_hidden_layers": 160}))
    assert "The weights do not fit" in dry_run()[1]


@pytest.mark.slow
def test_parts_add_up_in_one_folder_and_share_their_cells(cli, tmp_path, monkeypatch):
    model = save_random(tmp_path / "model", num_hidden_layers=2)
    edit_json(model / "config.json", max_position_embeddings=200)
    flags = "--quick --lengths 4 --samples 2 --max-new-tokens 1 --cot-tokens 1 --mesh data=1"
    command = ["paper", "--model", model, *flags.split()]
    stated = cli(*command, "--dry-run")
    assert (stated.code, (tmp_path / "runs").exists()) == (0, False)

    assert cli(*command, "--parts", "failures").code == 0
    (out,) = (tmp_path / "runs").iterdir()
    assert "The main table" not in (out / "report.html").read_text()
    first = (out / "records.jsonl").read_bytes()
    ids = torch.tensor(
        [Tokenizer.from_file(f"{model}/tokenizer.json").encode(PROSE).ids[:PROSE_TOKENS]]
    )
    losses = {loss["schedule"]: loss["nats"] for loss in lines(out / "losses.jsonl")}
    for schedule, path in {"none": [0, 1], "layer:1:2x2": [0, 1, 1]}.items():
        expected = reference.load(model, path)(ids, labels=ids).loss
        assert losses[schedule] == pytest.approx(float(expected), rel=1e-4)

    assert cli(*command).code == 0
    assert (out / "records.jsonl").read_bytes().startswith(first)
    generated = [batch["size"] for path in out.rglob("timings.jsonl") for batch in lines(path)]
    stored = sum(len(lines(path)) for path in out.rglob("records.jsonl"))
    assert sum(generated) == stored == int(re.search(r"\nall +(\d+)", stated.out)[1])
    assert {batch["size"] for batch in lines(out / "latency/timings.jsonl")} == {1}
    page = (out / "report.html").read_text()
    assert page.count("<h2>") == 4 + len(PARTS)
    assert ("Qwen2.5-72B: cot" in page, "0% / 16.61 (89%)" in page) == (True, True)
    assert ("Not run yet" in page, "unfinished" in page) == (False, False)

    before = contents(out)
    monkeypatch.delattr("jaxloop.checkpoint.loading.load")
    assert cli(*command).code == 0
    assert contents(out) == before
    for path in out.rglob("*.jsonl"):
        path.write_text(path.read_text().partition("\n")[0] + "\n")
    assert "unfinished" in cli("report", out).out


@pytest.mark.parametrize(
    ("wrong", "against_cot", "counted"),
    [
        (-1, "better", "1 did better"),
        (None, "not measured. Most replies of cot were cut off", "0 did better"),
    ],
    ids=["wrong", "cut off"],
)
def test_a_loop_never_beats_replies_that_were_cut_off(cli, tmp_path, wrong, against_cot, counted):
    """At the short length every method is right, which must not hide the long one's cut-offs."""
    truth = list(range(40, 80))
    loops = [str(Grid(8).main), str(Grid(8).loops("depth")[0])]
    answers = dict.fromkeys(["baseline", "cot"], [wrong] * 40) | dict.fromkeys(loops, truth)
    groups = [records(method, given, truth, 100) for method, given in answers.items()]
    groups += [records(method, truth * 2, truth * 2, 30) for method in answers]
    parts = {"lengths": [30, 100], "depth": [100]}
    run = planted(tmp_path / "run", *groups, kind="paper", config={"num_layers": 8}, parts=parts)
    assert cli("report", run.path).code == 0
    page = (run.path / "report.html").read_text()
    assert f"Against chain of thought: {against_cot}" in page
    assert f"loops at length 100, {counted}" in page


def test_an_unknown_part_is_refused(cli, saved):
    result = cli("paper", "--model", saved(), "--parts", "main,figure9")
    assert (result.code, "'figure9'" in result.err) == (2, True)

"""A loop that overflows is a result, which is counted. A plain model that does is a fault."""

import json

import numpy as np
import pytest

import jaxloop
from convert.to_safetensors import to_safetensors
from eval.search.scorer import opened
from eval.search.scores import ScoreTable, SplitScores
from eval.search.trial import Trial
from eval.store.entries import Scores
from eval.tasks.data import Data
from jaxloop import InputError
from tests import reference
from tests.checkpoints import edit_tensors
from tests.eval.folders import lines, scaled_by, summary, write_rows

FLAGS = "--data rows.jsonl --raw --max-new-tokens 2 --mesh data=1 --out run".split()


@pytest.fixture(autouse=True)
def rows(tmp_path):
    write_rows(tmp_path / "rows.jsonl", [(f"{n}:", "1") for n in range(4)])


@pytest.mark.parametrize("scale", [1e22, 1e39])
def test_the_library_gives_nan_and_ends_the_reply(model, caplog, scale):
    """At 1e22 the state is finite, and only its square is not."""
    assert np.isnan(jaxloop.score(model, [[1, 2]], [[3]], schedule=scaled_by(scale))).all()
    assert jaxloop.generate(model, [[1, 2]], schedule=scaled_by(scale)) == [[]]
    assert "1 of 1 replies end where the model overflowed" in caplog.text


@pytest.mark.parametrize("choices", [False, True])
def test_records_say_so_and_the_verdict_counts_them(cli, saved, tmp_path, choices):
    scaled_by(1e22).save("huge.json")
    if choices:
        row = {"question": "?", "choices": ["a", "b"], "answer": "A"}
        (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    out = cli("eval", "--model", saved(), *FLAGS, "--methods=baseline,loop", "--loop=huge.json").out
    count = 1 if choices else 4
    records = lines(tmp_path / "run/records.jsonl")
    assert [record["overflowed"] for record in records] == [False] * count + [True] * count
    assert {(record["prediction"], record["correct"]) for record in records[count:]} == {
        (None, False)
    }
    (verdict,) = json.loads((tmp_path / "run/verdict.json").read_text())
    assert (verdict["outcome"], verdict["overflowed"]) == ("not measured", count)
    assert summary(tmp_path / "run")[1]["overflowed"] == str(count)
    assert f"On {count} the model overflowed" in out
    losses = lines(tmp_path / "run/losses.jsonl")
    assert all((loss["nats"] is None) == (loss["schedule"] != "none") for loss in losses)


@pytest.mark.parametrize(
    "command", [["eval"], ["eval", "--methods=baseline"], ["sweep", "--within=2:3"]]
)
def test_one_nan_in_a_weight_stops_the_run_and_is_named(cli, folder, tmp_path, command):
    name = "model.layers.5.mlp.up_proj.weight"
    edit_tensors(folder, lambda tensors: tensors[name][3, 4].fill_(np.nan))
    result = cli(*command, "--model", folder, *FLAGS)
    assert (result.code, f"its tensor {name} holds a NaN" in result.err) == (2, True)
    assert not (tmp_path / "run/records.jsonl").exists()


def test_a_plain_model_with_finite_weights_names_the_layer(cli, folder):
    edit_tensors(folder, lambda tensors: tensors["model.layers.5.mlp.down_proj.weight"].mul_(1e25))
    assert "the output of layer 5 is not" in cli("eval", "--model", folder, *FLAGS).err


def test_an_export_refuses_a_scale_that_overflows(saved, tmp_path):
    with pytest.raises(InputError, match=r"o_proj.weight times 1e\+39 is not finite"):
        to_safetensors(saved(), tmp_path / "out", scaled_by(1e39))


@pytest.mark.slow
def test_a_long_answer_keeps_its_real_score_above_an_overflow(saved, model, tmp_path):
    answer, huge = "".join(f"{n:x} " for n in range(500)).strip(), scaled_by(1e22)
    trial = Trial.prepare(
        Data([{"prompt": f"{p}\n", "answer": answer} for p in "ab"]), model, raw=True
    )
    with opened(trial, "sweep", tmp_path / "run", None, {}) as scorer:
        scorer.fill([trial.plain, huge], [0])
    expected = float(reference.log_probability(reference.load(saved()), *scorer.trial.texts[0]))
    assert scorer.table.mean("none", [0]) == pytest.approx(expected, rel=1e-4)
    assert scorer.table.mean(str(huge), [0]) < expected < -1e4
    assert [None] in [entry["scores"] for entry in lines(tmp_path / "run/scores.jsonl")]


def test_an_overflow_gives_no_gain():
    table = ScoreTable([Scores("none", [0, 1], [-2, -3]), Scores("loop", [0, 1], [-1, None])])
    gain = SplitScores({"heldout_ids": [[0], [1]]}, table).gain("loop")
    assert (gain.mean, gain.test.sign) == (-np.inf, 0)


def test_a_score_that_the_first_release_clamped_is_measured_again():
    assert Scores("none", [0, 1, 2], [-1e4, -12e3, None]).keys == [("none", 1), ("none", 2)]

import numpy as np
import pytest

from eval.run_folder import Record, Timing
from eval.summary import print_summary, summarise

TARGETS = [4, 5, 7, 2]


def records(method, predictions):
    for index, (prediction, target) in enumerate(zip(predictions, TARGETS, strict=True)):
        finish = "length" if prediction is None else "stop"
        yield Record(f"9-{index}", method, 9, "", target, "", "", prediction, index, finish)


@pytest.fixture
def rows():
    timings = [Timing("cot", 9, size, 50.0, run, 1, "", "") for size, run in [(3, 6.0), (1, 4.0)]]
    both = [*records("cot", [4, 8, 6, None]), *records("path:0,[b]", [None] * 4)]
    return summarise(both, timings, lambda length: length // 2)


def test_an_invalid_reply_is_wrong_and_is_left_out_of_the_error(rows):
    row = rows[0]
    assert (row.method, row.length, row.n, row.accuracy, row.valid) == ("cot", 9, 4, 0.25, 0.75)
    assert (row.mae, row.bias) == pytest.approx((4 / 3, 2 / 3))
    assert row.correlation == pytest.approx(np.corrcoef([4, 8, 6], [4, 5, 7])[0, 1])
    assert (row.cut_off, row.new_tokens, row.seconds) == (0.25, 1.5, 2.5)


def test_no_valid_reply_leaves_the_error_undefined(rows):
    row = rows[1]
    assert (row.accuracy, row.valid, row.mae, row.bias, row.correlation) == (0, 0, None, None, None)


def test_the_constant_guess_is_scored_once_on_each_of_the_runs_items(rows):
    row = rows[2]
    assert (row.method, row.n, row.accuracy, row.mae, row.bias) == ("constant", 4, 0.25, 1.5, -0.5)


def test_the_table_is_whole_in_a_narrow_terminal(rows, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    print_summary(rows)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "cot 9 4 25% 75% 1.33 +0.67 +0.33 25% 1.5 2.5" in lines
    assert "path:0,[b] 9 4 0% 0% - - - 100% 1.5 -" in lines

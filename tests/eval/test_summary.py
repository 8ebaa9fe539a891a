from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from eval.analysis.results import Results
from eval.commands.printing import print_report
from eval.report import Report, tables
from tests.eval.folders import planted, records

TARGETS = [4, 5, 7, 2]


@pytest.fixture
def rows(tmp_path):
    both = records("cot", [4, 8, 6, None], TARGETS), records("path:0,[b]", [None] * 4, TARGETS)
    return Results.read(planted(tmp_path, *both, constant_by_length={"9": 4}))[0].rows


def test_an_invalid_reply_is_wrong_and_is_left_out_of_the_error(rows):
    row = rows[0]
    assert (row.method, row.length, row.n, row.accuracy, row.valid) == ("cot", 9, 4, 0.25, 0.75)
    assert (row.mae, row.bias) == pytest.approx((4 / 3, 2 / 3))
    assert row.correlation == pytest.approx(stats.pearsonr([4, 8, 6], [4, 5, 7]).statistic)
    assert (row.cut_off, row.chains, row.new_tokens, row.seconds) == (1, 4, 1.5, 2.5)


def test_intervals(rows):
    row, error = rows[0], stats.ttest_1samp([0, 3, 1], 0).confidence_interval()
    assert (row.accuracy_low, row.accuracy_high) == pytest.approx((0.0063, 0.8059), abs=1e-4)
    assert (row.mae_low, row.mae_high) == pytest.approx(np.maximum(error, 0))


def test_no_valid_reply_leaves_the_error_undefined(rows):
    row = rows[1]
    assert (row.accuracy, row.valid, row.mae, row.bias, row.correlation) == (0, 0, None, None, None)


def test_the_constant_guess_is_scored_once_on_each_of_the_runs_items(rows):
    row = rows[2]
    assert (row.method, row.n, row.accuracy, row.mae, row.bias) == ("constant", 4, 0.25, 1.5, -0.5)


def test_elsewhere_the_constant_is_the_commonest_answer(tmp_path):
    answers = records("baseline", ["7", "x", "007", "x"], ["007", "NA", "007", "7"], length=None)
    (results,) = Results.read(planted(tmp_path, answers, match="exact"))
    assert [(row.accuracy, row.mae) for row in results.rows] == [(0.25, None), (0.5, None)]


def test_the_table_is_whole_in_a_narrow_terminal(rows, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    print_report(Report("", "", [], rows, tables=tables.brief(rows)))
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "cot 9 4 25% 1% to 81% 75% 1.33 1.0 k 2.50" in lines
    assert "path:0,[b] 9 4 0% 0% to 60% 0% - 1.0 k 2.50" in lines


@pytest.mark.parametrize("characters", [8, 30, 45, 60])
def test_the_table_fits_a_hundred_columns(rows, capsys, characters):
    rows = [replace(row, method="m" * characters, acc_norm=0.5, prose_loss=3.0) for row in rows]
    print_report(Report("", "", [], rows, tables=tables.brief(rows)))
    out = capsys.readouterr().out
    assert max(map(len, out.splitlines())) <= 100
    assert ("accuracy" in out, "m" * characters in out) == (True, True)

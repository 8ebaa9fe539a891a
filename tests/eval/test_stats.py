"""The tests against SciPy's own, and their rate of false claims by seeded simulation."""

import numpy as np
import pytest
from scipy import stats as scipy_stats

from eval.analysis import stats
from eval.analysis.comparisons import compare
from tests.eval.folders import outcomes, records

DRAWS = {  # how a method's answers fall around the truth, when no method is better than another
    "near": lambda rng, n: rng.integers(-2, 3, n),
    "wild": lambda rng, n: np.round(rng.standard_cauchy(n) * 3),
}


@pytest.mark.parametrize("differences", [[0, 1, 1, 2, 2, 2, 3, 3, 4], [-0.5, 9.5] * 2 + [4.5] * 16])
def test_without_skew_p_is_the_larger_of_the_t_tests_and_the_sign_tests(differences):
    t = scipy_stats.ttest_1samp(differences, 0)
    signs = scipy_stats.binomtest(sum(d > 0 for d in differences), np.count_nonzero(differences))
    found = stats.paired(differences, family=2)
    assert found.p == pytest.approx(2 * max(t.pvalue, signs.pvalue))
    assert found.difference[1:] == pytest.approx(t.confidence_interval(0.975))


def test_skew_widens_the_interval_on_its_side_until_it_covers():
    samples = np.random.default_rng(0).exponential(1, (600, 20))
    above = [stats.paired(sample).difference.high < 1 for sample in samples]
    students = scipy_stats.ttest_1samp(samples, 0, axis=1).confidence_interval().high < 1
    assert np.mean(above) <= stats.ALPHA < np.mean(students)


@pytest.mark.parametrize(
    ("differences", "sign"),
    [([-1] * 6, -1), ([1] * 5, 0), ([0] * 50, 0), ([2.5], 0), ([1] * 30 + [-1000], 0)],
)
def test_few_equal_or_lopsided_differences(differences, sign):
    assert stats.paired(differences).sign == sign


def test_an_interval_leaves_out_zero_only_if_the_test_does():
    assert stats.paired([1] * 5).difference == (1, None, None)
    assert stats.paired([9] * 12 + [-0.1] * 12).difference.low == 0


def test_no_differing_pair_still_leaves_an_interval():
    _, low, high = stats.paired([0] * 20, binary=True).difference
    assert low < -0.1 < 0.1 < high


@pytest.mark.parametrize("n", [12, 20, 100])
def test_one_test_makes_false_claims_at_most_at_the_stated_rate(n):
    rng = np.random.default_rng(n)
    shares = (rng.random((2, 500, n)) < 0.3).astype(int)
    skewed = rng.exponential(1, (500, n)) - 1  # its mean is 0, but not its median
    assert np.mean([stats.paired(d, binary=True).sign != 0 for d in shares[0] - shares[1]]) <= 0.05
    assert np.mean([stats.paired(d).sign != 0 for d in skewed]) <= 0.05


def simulated(rng, draw, gain=0.0):
    """The claims about the baseline in a run of three methods at two lengths."""
    found = []
    for length in (9, 20):
        truth = rng.integers(0, 30, 60)
        for method in ("baseline", "model:x2", "model:x3"):
            hit = rng.random(60) < gain * (method == "model:x2")
            answers = np.where(hit, truth, truth + draw(rng, 60))
            answers = [None if rng.random() < 0.1 else float(answer) for answer in answers]
            found += records(method, answers, truth.tolist(), length)
    (comparisons,) = compare(outcomes(found, "numeric"))
    return [c for c in comparisons if c.subject.reference == "baseline" and c.gain]


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.slow
def test_a_whole_report_makes_any_false_claim_at_most_at_the_stated_rate(name):
    rng = np.random.default_rng(0)
    assert np.mean([bool(simulated(rng, DRAWS[name])) for _ in range(100)]) <= stats.ALPHA


def test_a_planted_gain_is_found_and_credited_to_its_method_alone():
    claims = simulated(np.random.default_rng(0), DRAWS["near"], gain=0.6)
    assert {(c.subject.method, c.gain) for c in claims} == {("model:x2", 1)}


@pytest.mark.parametrize(("n", "disagreeing", "family"), [(200, 40, 1), (500, 60, 8), (60, 2, 4)])
def test_a_detectable_difference_is_shown_four_times_in_five(n, disagreeing, family):
    least = stats.detectable(n, disagreeing, family)
    rate = max(disagreeing / n, least)
    shares = (rate + least) / 2, (rate - least) / 2, 1 - rate
    fixed, broken, _ = np.random.default_rng(0).multinomial(n, shares, 20_000).T
    p = 2 * scipy_stats.binom.cdf(broken, fixed + broken, 0.5)
    assert np.mean(p * family < 0.05) == pytest.approx(0.8, abs=0.01)


def test_nothing_is_detectable_with_no_disagreement_or_too_few_items():
    assert (stats.detectable(100, 0), stats.detectable(5, 5)) == (None, None)

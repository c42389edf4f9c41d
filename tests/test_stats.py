import math

import numpy as np
import pytest
import scipy.stats

from nanokimi.comparison import stats


@pytest.mark.parametrize("df", [1, 2, 4, 9, 200])
@pytest.mark.parametrize("confidence", [0.95, 0.995])
def test_student_t_matches_scipy(df, confidence):
    expected = scipy.stats.t.ppf((1 + confidence) / 2, df)
    assert stats.student_t(confidence, df) == pytest.approx(expected, rel=1e-5)


def test_the_interval_is_the_paired_one():
    losses, baseline = [2.0, 3.1, 4.02, 1.05], [2.2, 3.25, 4.2, 1.3]
    found = stats.paired(losses, baseline)
    expected = scipy.stats.ttest_rel(losses, baseline).confidence_interval()
    assert found["interval"] == pytest.approx(list(expected))
    assert found["verdict"] == "better"
    assert stats.paired(baseline, losses)["verdict"] == "worse"


@pytest.mark.parametrize("seeds, rivals", [(2, 1), (3, 1), (8, 1), (3, 4)])
def test_equal_optimizers_raise_a_false_alarm_in_one_table_of_twenty(seeds, rivals):
    rng, tables, alarms = np.random.default_rng(0), 3000, 0
    for _ in range(tables):
        luck = rng.normal(2, 0.1, seeds)  # of the seed, which all the arms share
        baseline, *others = (luck + rng.normal(0, 0.01, (1 + rivals, seeds))).tolist()
        verdicts = {stats.paired(losses, baseline, rivals)["verdict"] for losses in others}
        alarms += verdicts != {"no clear difference"}
    assert alarms / tables == pytest.approx(0.05, abs=0.012)  # three standard errors


def test_what_cannot_be_judged_is_not():
    assert stats.paired([1.0, 2.0], [1.0, 2.0])["verdict"] == "no clear difference"
    assert stats.paired([1.0], [2.0]) == {"difference": -1, "verdict": "one seed cannot tell"}
    assert stats.paired([1.0, math.inf], [2.0, 2.0]) == {"verdict": "diverged on 1 of 2 seeds"}
    assert stats.paired([1.0, 1.0], [2.0, math.inf])["verdict"].startswith("the baseline diverged")


@pytest.mark.parametrize("start", [1e-4, 0.003, 0.01, 0.05, 1.0])
def test_the_search_finds_the_best_rate_from_far_off(start):
    curve, rate = {}, start
    for _ in range(11):
        curve[rate] = math.log(rate / 0.01) ** 2 if rate < 0.08 else math.inf
        rate = stats.next_rate(curve)
    assert len(curve) == 11 and stats.is_bracketed(curve)
    assert 0.007 < stats.best_rate(curve) < 0.014


def test_a_best_rate_at_an_end_or_beside_a_wide_gap_is_not_bracketed():
    assert stats.is_bracketed({1: 3.0, 2: 2.0, 4: math.inf})
    assert not stats.is_bracketed({1: 3.0, 2: 2.0, 4: 1.0})
    assert not stats.is_bracketed({1: 3.0, 2: 2.0, 16: 3.0})
    assert not stats.is_bracketed(dict.fromkeys([1, 2, 4], math.inf))


def test_cost_to_reach_interpolates_and_never_extrapolates():
    steps = [100, 150, 200]
    losses = [5 - math.log(n) for n in steps]
    assert stats.cost_to_reach(5 - math.log(170), losses, steps) == pytest.approx(170)
    assert stats.cost_to_reach(5 - math.log(201), losses, steps) is None

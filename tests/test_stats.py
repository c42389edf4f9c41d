import math
from itertools import combinations

import numpy as np
import pytest
import scipy.stats

from nanokimi.comparison import stats


@pytest.mark.parametrize("df", [1, 4, 200])
@pytest.mark.parametrize("confidence", [0.95, 0.995])
def test_student_t_matches_scipy(df, confidence):
    expected = scipy.stats.t.ppf((1 + confidence) / 2, df)
    assert stats.student_t(confidence, df) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("seeds, arms", [(2, 2), (3, 4)])
def test_equal_optimizers_raise_a_false_alarm_in_one_table_of_twenty(seeds, arms):
    rng, tables, alarms = np.random.default_rng(0), 2000, 0
    for _ in range(tables):
        luck = rng.normal(2, 0.1, seeds)  # of the seed, which all the arms share
        pairs = list(combinations((luck + rng.normal(0, 0.01, (arms, seeds))).tolist(), 2))
        verdicts = {stats.paired(*pair, len(pairs)).verdict for pair in pairs}
        alarms += verdicts != {"no clear difference"}
    assert alarms / tables == pytest.approx(0.05, abs=0.015)  # three standard errors


@pytest.mark.parametrize("effect", [0.35, 0.6, 1.2])
@pytest.mark.parametrize("n_intervals", [1, 6])
def test_the_seeds_that_are_needed_give_a_verdict_four_times_in_five(effect, n_intervals):
    def power(n):
        critical = scipy.stats.t.ppf(1 - 0.025 / n_intervals, n - 1)
        return scipy.stats.nct.sf(critical, n - 1, effect * n**0.5)

    expected = next((n for n in range(4, 101) if power(n) >= 0.8), None)
    found = stats.paired([effect - 1, effect, effect + 1], [0, 0, 0], n_intervals).seeds_needed
    assert found == pytest.approx(expected, abs=1)


def test_what_cannot_be_judged_is_not():
    assert stats.paired([1.0, 2.0], [1.0, 2.0]).verdict == "identical"
    assert stats.paired([1.0, 2.0], [2.0, 1.0]).verdict == "no clear difference"
    assert stats.paired([1.0], [2.0]) == stats.Outcome("one seed cannot tell", -1)
    assert stats.paired([1.0, math.inf], [1.0, math.inf]).verdict == "diverged on 1 of 2 seeds"
    assert stats.paired([1.0, 1.0], [2.0, math.inf]).verdict.startswith("the other diverged")


@pytest.mark.parametrize("start", [1e-4, 0.01, 1.0])
def test_the_search_finds_the_best_rate_from_far_off(start):
    curve, rate = {}, start
    for _ in range(11):
        curve[rate] = math.log(rate / 0.01) ** 2 if rate < 0.08 else math.inf
        rate = stats.next_rate(curve)
    assert len(curve) == 11 and stats.is_bracketed(curve)
    assert 0.007 < stats.best_rate(curve) < 0.014

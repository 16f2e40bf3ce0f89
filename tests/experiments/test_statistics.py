import math

import numpy as np
import pytest
from scipy import stats

from alfcore.experiments import (
    estimate,
    interquartile_mean,
    performance_profile,
    probability_of_improvement,
)

RANDOM = np.random.default_rng(1)
X, Y = RANDOM.normal(size=(3, 8)), RANDOM.normal(size=(3, 12))


def test_the_statistics_on_paper():
    scores = [[0, 2], [10, 10, 10, 30], [100]]  # the tasks' means are 1, 15 and 100
    assert estimate(scores, "mean").value == pytest.approx(116 / 3)
    assert estimate(scores, "median").value == 15
    # 0 and 2 weigh two twelfths each, each 10 and the 30 one, and 100 four.
    assert interquartile_mean(scores) == pytest.approx((2 + 3 * 10 + 30 + 100) / 6)
    assert interquartile_mean([[1, 2, 6]]) == pytest.approx((0.25 * 1 + 2 + 0.25 * 6) / 1.5)
    assert estimate([[1, 2, 6]], "median").value == 2
    assert performance_profile(scores, [1, 10])[0].tolist() == pytest.approx([2.5 / 3, 1.25 / 3])
    assert probability_of_improvement([[1, 2], [5]], [[2, 3], [4]]).value == (0.5 / 4 + 1) / 2


def test_they_equal_scipys():
    assert interquartile_mean(X) == pytest.approx(stats.trim_mean(X, 0.25, axis=None))
    wins = stats.mannwhitneyu(X.round(), Y.round(), axis=1).statistic / (8 * 12)
    assert probability_of_improvement(X.round(), Y.round()).value == pytest.approx(wins.mean())


def test_the_interval_resamples_each_task_apart_as_scipy_does():
    tasks = X + np.array([[0], [10], [1000]])

    def trimmed(*tasks, axis):
        return stats.trim_mean(np.concatenate(tasks, axis), 0.25, axis)

    for name, function in {"mean": lambda *x, axis: np.mean(x, (0, axis)), "iqm": trimmed}.items():
        peer = stats.bootstrap(tuple(tasks), function, method="percentile", rng=RANDOM)
        assert estimate(tasks, name)[1:] == pytest.approx(peer.confidence_interval, abs=0.06)


def test_one_run_has_no_interval_and_nonsense_is_refused():
    assert all(map(math.isnan, estimate([[1.0], [1.0, 2.0]])[1:]))
    for scores in ([], [1.0, 2.0], [[]], [[math.nan]]):
        with pytest.raises(ValueError, match="scores"):
            estimate(scores)

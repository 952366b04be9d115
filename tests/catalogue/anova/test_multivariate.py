"""MANOVA, against R, statsmodels and theory."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.multivariate.manova import MANOVA
from support import as_batch, assert_near, assert_reference, get_row, run, run_with_samples

from mcstudy.catalogue.anova import multivariate

_INDICES = np.arange(1, 49)
Y = (_INDICES**2 % 23 + (_INDICES % 4) * (_INDICES % 5)).reshape(12, 4)


def call_method(method, *arrays):
    (estimate,) = method.function(*map(as_batch, arrays), "two-sided").values()
    return estimate


# summary(manova(y ~ factor(rep(1:4, c(3, 4, 2, 3)))), test = ...)
@pytest.mark.parametrize(
    ("method", "statistic", "p"),
    [
        (multivariate.pillai, 1.08507411265907, 0.48773454179180),
        (multivariate.wilks, 0.189660296093541, 0.505797164999544),
        (multivariate.hotelling_lawley, 2.911362621720680, 0.580316351937079),
        (multivariate.largest_root, 2.3946152358632373, 0.0481317618331087),
    ],
)
def test_manova_matches_r_and_fails_for_a_redundant_outcome(method, statistic, p):
    group = np.repeat([1, 2, 3, 4], [3, 4, 2, 3])
    estimate = call_method(method, Y * [1, 1e-6, 1e6, 1], group)
    assert (estimate.extras["statistic"][0], np.asarray(estimate.p)[0]) == pytest.approx((statistic, p), rel=1e-9)
    assert not any(map(np.any, estimate.failed.values()))
    with np.errstate(all="ignore"):
        assert any(map(np.any, call_method(method, np.column_stack([Y, Y.sum(axis=1)]), group).failed.values()))


@pytest.mark.parametrize(("groups", "outcomes"), [(2, 3), (5, 2), (4, 6)])
def test_manova_matches_statsmodels(groups, outcomes):
    parameters = {"n": 6, "groups": groups, "outcomes": outcomes}
    for method, name in {"pillai": "Pillai's trace", "wilks": "Wilks' lambda"}.items():
        for sample, actual in run_with_samples("multivariate", method, "equal_means", parameters, count=2):
            x = pd.get_dummies(sample["group"], dtype=float).to_numpy()
            table = MANOVA(sample["y"], x).mv_test([("group", np.diff(np.eye(groups), axis=0))])["group"]["stat"]
            assert actual.p_value == pytest.approx(table["Pr > F"][name], rel=1e-9)


def test_pillai_size_matches_reference():
    summary_row = get_row(run("multivariate", ["pillai"], {"n": 10}, replicates=300_000))
    assert_reference("manova_pillai", summary_row.rejection, summary_row.rejection_mcse)


def test_two_group_power_matches_hotellings_t_squared():
    parameters = {"n": [10, 15], "means": [[0, 0], [1, 0]], "sd": [[2, 1], [2, 1]], "correlation": -0.6}
    power = stats.ncf.sf(stats.f.isf(0.05, 2, 22), 2, 22, 6 * 0.5**2 / (1 - 0.6**2))
    for _, summary_row in run("multivariate", None, parameters, replicates=50_000).summary.iterrows():
        assert_near(summary_row, "rejection", power)


def test_separate_anovas_return_smallest_p_value():
    for sample, actual in run_with_samples("multivariate", "separate_anovas", "equal_means", {"outcomes": 4}, count=5):
        expected = stats.f_oneway(*np.split(sample["y"], 3)).pvalue.min()
        assert actual.p_value == pytest.approx(expected, rel=1e-9)

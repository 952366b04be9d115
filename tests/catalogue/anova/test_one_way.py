"""One-way ANOVA and Levene's test, against SciPy, statsmodels and theory."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.oneway import anova_oneway
from support import assert_near, assert_reference, draw_samples, get_row, run, run_with_samples

import mcstudy
from mcstudy.errors import RunError

UNBALANCED = {"n": [5, 12, 8, 7], "means": [0, 1, 0.5, 0], "sd": [1, 2, 1, 3]}


def split_by_group(sample):
    return [sample["y"][sample["group"] == code] for code in np.unique(sample["group"])]


def run_brown_forsythe_anova(groups):
    # The attribute pvalue uses Mehrotra's numerator df, and pvalue2 the original k − 1.
    return SimpleNamespace(pvalue=anova_oneway(groups, use_var="bf").pvalue2)


ORACLES = {
    ("brown_forsythe_anova", "equal_means"): run_brown_forsythe_anova,
    ("anova", "equal_means"): lambda groups: stats.f_oneway(*groups),
    ("welch_anova", "equal_means"): lambda groups: anova_oneway(groups, use_var="unequal"),
    ("levene", "equal_variances"): lambda groups: stats.levene(*groups, center="mean"),
    ("brown_forsythe", "equal_variances"): lambda groups: stats.levene(*groups, center="median"),
}


@pytest.mark.parametrize("rounding", [0, 0.25])
@pytest.mark.parametrize(("method", "estimand"), ORACLES)
def test_one_way_p_values_match_scipy_and_statsmodels(method, estimand, rounding):
    for sample, actual in run_with_samples("k_groups", method, estimand, UNBALANCED | {"rounding": rounding}, count=11):
        assert actual.p_value == pytest.approx(ORACLES[method, estimand](split_by_group(sample)).pvalue, rel=1e-9)


@pytest.mark.parametrize(("method", "center"), [("levene", "mean"), ("brown_forsythe", "median")])
def test_two_group_levene_supports_a_shifted_one_sided_null(method, center):
    study_keys = {"null_values": {"sd_ratio": 2}, "alternative": "greater", "count": 5}
    for sample, actual in run_with_samples("two_groups", method, "sd_ratio", {"n2": 15, "sd2": 500}, **study_keys):
        expected = stats.levene(sample["y1"], sample["y2"] / 2, center=center).pvalue / 2
        assert actual.p_value == pytest.approx(expected, rel=1e-9)


def test_unequal_sds_inflate_size_of_pooled_f_but_not_welch():
    results = run("k_groups", None, {"n": [20, 20, 10], "sd": [2, 2, 4], "means": [0, 0, 0]}, replicates=400_000)
    for method, name in (("anova", "anova_f_size"), ("welch_anova", "anova_welch_size")):
        summary_row = get_row(results, method=method)
        assert summary_row.null_true
        assert_reference(name, summary_row.rejection, summary_row.rejection_mcse)


def test_anova_power_matches_noncentral_f():
    summary_row = get_row(run("k_groups", ["anova"], {"n": [5, 10, 15], "means": [0, 1, 2], "sd": 2}))
    assert summary_row.truth == pytest.approx(np.repeat([0, 1, 2], [5, 10, 15]).std() / 2)
    assert_near(summary_row, "rejection", stats.ncf.sf(stats.f.isf(0.05, 2, 27), 2, 27, 30 * summary_row.truth**2))


def test_equal_geometric_means_are_null_on_log_scale_but_not_for_arithmetic_means():
    results = run("k_groups", ["anova"], {"units": "percent", "sd": [20, 50, 100]}, replicates=10)
    assert get_row(results, scale="log", against="own").null_true
    assert get_row(results, scale="raw", against="stated").null_true
    assert not get_row(results, scale="raw", against="own").null_true


def test_anova_accepts_random_allocation_and_singleton_groups():
    @mcstudy.design(truth={"equal_means": 0})
    def random_allocation(rng):
        return {"y": rng.normal(size=12), "group": rng.permutation([7, *[1] * 5, *[3] * 6])}

    actual = (
        run(random_allocation, ["anova"], replicates=9, keep="estimates").estimates.sort_values("replicate").p_value
    )
    expected = [
        stats.f_oneway(*split_by_group(sample)).pvalue
        for sample in draw_samples(random_allocation, count=9, methods=["anova"])
    ]
    np.testing.assert_allclose(actual, expected, rtol=1e-9)


def test_constant_groups_are_counted_as_failures():
    results = run("k_groups", None, {"n": 2, "means": 0.5, "sd": 0.1, "rounding": 1}, replicates=20_000)
    for method, probability in (("anova", 1 / 8), ("welch_anova", 7 / 8)):
        assert stats.binomtest(int(get_row(results, method=method).failed), 20_000, probability).pvalue > 1e-4
    assert set(results.failures.reason) == {"there is no error variance", "a group has no variance"}


@pytest.mark.parametrize("method", ["levene", "brown_forsythe"])
def test_levene_fails_for_groups_of_two(method):
    with pytest.raises(RunError, match="equally far"):
        run("k_groups", [method], {"n": 2, "means": 1e9, "sd": 1}, replicates=100)

"""Two groups with a covariate, against statsmodels and SciPy."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats
from support import assert_agrees, assert_near, assert_reference, get_row, run, run_with_samples

HETEROGENEOUS = {"n": 30, "n2": 10, "mean": 300, "difference": 100, "sd": 30, "sd2": 60}
HETEROGENEOUS |= {"covariate_mean": 50, "covariate_mean2": 60, "covariate_sd": 5}


def fit_group_lines(sample):
    return [sm.OLS(sample[f"y{g}"], sm.add_constant(sample[f"x{g}"])).fit() for g in (1, 2)]


def compute_x_mean(sample):
    return np.r_[sample["x1"], sample["x2"]].mean()


def compute_two_sds(sample):
    return 2 * np.sqrt((sample["x1"].var(ddof=1) + sample["x2"].var(ddof=1)) / 2)


@pytest.mark.parametrize(
    ("estimand", "at", "weights", "truth"),
    [
        ("adjusted_difference", {"at": 52}, lambda sample: [1, 52], lambda sample: 37 - 3 * 4.2),
        ("adjusted_difference", {}, lambda s: [1, compute_x_mean(s)], lambda s: 37 + 4.2 * (compute_x_mean(s) - 55)),
        ("slope_difference", {}, lambda sample: [0, 1], lambda sample: 4.2),
        (
            "slope_difference_2sd",
            {},
            lambda sample: [0, compute_two_sds(sample)],
            lambda sample: 4.2 * compute_two_sds(sample),
        ),
    ],
)
def test_separate_slopes_agree_with_statsmodels_and_truth_is_conditional_on_sample(estimand, at, weights, truth):
    for sample, actual in run_with_samples(
        "two_groups_covariate", "separate_slopes", estimand, HETEROGENEOUS | at, count=5
    ):
        first, second = (fit.t_test(np.array(weights(sample))) for fit in fit_group_lines(sample))
        difference = (second.effect - first.effect).item()
        variances = np.array([first.sd.item(), second.sd.item()]) ** 2
        se = np.sqrt(variances.sum())
        t = stats.t(se**4 / (variances**2 / [28, 8]).sum(), difference, se)
        expected = difference, se, *t.interval(0.9), 2 * min(t.cdf(0), t.sf(0)), truth(sample)
        actual_values = actual.estimate, actual.se, actual.lower, actual.upper, actual.p_value, actual.truth
        assert actual_values == pytest.approx(expected, rel=1e-9)


def test_adjusted_difference_is_standardized_by_residual_sd():
    parameters = HETEROGENEOUS | {"at": 55}
    for sample, actual in run_with_samples(
        "two_groups_covariate", "separate_slopes", "adjusted_standardized", parameters, 5
    ):
        first, second = fit_group_lines(sample)
        difference = (second.params - first.params) @ [1, 55]
        assert actual.estimate == pytest.approx(difference / np.sqrt((first.scale + second.scale) / 2), rel=1e-9)
        assert actual.truth == pytest.approx(37 / np.sqrt(0.51 * (30**2 + 60**2) / 2))


def test_common_slope_agrees_with_statsmodels():
    for sample, actual in run_with_samples(
        "two_groups_covariate", "common_slope", "adjusted_difference", HETEROGENEOUS, count=5
    ):
        matrix = np.column_stack([np.ones(40), np.arange(40) >= 30, np.r_[sample["x1"], sample["x2"]]])
        assert_agrees(actual, sm.OLS(np.r_[sample["y1"], sample["y2"]], matrix).fit().t_test([0, 1, 0]))


def test_unadjusted_difference_agrees_with_scipy():
    for sample, actual in run_with_samples("two_groups_covariate", "unadjusted", "difference", HETEROGENEOUS, count=5):
        reference = stats.ttest_ind(sample["y2"], sample["y1"], equal_var=False)
        expected = *reference.confidence_interval(0.9), reference.pvalue
        assert (actual.lower, actual.upper, actual.p_value) == pytest.approx(expected, rel=1e-9)


def test_only_separate_slopes_hold_coverage_with_heterogeneous_groups():
    results = run("two_groups_covariate", None, HETEROGENEOUS | {"at": 55}, estimands=["adjusted_difference"])
    for name, method in (("cov_separate", "separate_slopes"), ("cov_ancova", "common_slope")):
        summary_row = get_row(results, method=method)
        assert summary_row.truth == pytest.approx(37)
        assert_reference(name, summary_row.coverage, summary_row.coverage_mcse)
    assert_near(get_row(results, method="unadjusted"), "bias", 100 - 37)

"""one_sample and two_groups, against SciPy on the same samples and against exact theory."""

import math

import numpy as np
import pytest
from scipy import special, stats
from statsmodels.stats import weightstats
from support import assert_near, assert_reference, get_row, run, run_with_samples


@pytest.mark.parametrize(
    ("name", "distribution"),
    [("shape_lognormal", "lognormal(1)"), ("shape_t3", "t(3)"), ("shape_zipf", "zipf(1, 100)")],
)
def test_t_test_size_for_non_normal_data_matches_reference(name, distribution):
    summary_row = get_row(run("one_sample", ["t"], {"n": 30, "distribution": distribution}, replicates=300_000))
    assert_reference(name, summary_row.rejection, summary_row.rejection_mcse)


for_all_alternatives = pytest.mark.parametrize("alternative", ["two-sided", "less", "greater"])
UNBALANCED = {"n": 4, "n2": 13, "sd2": 20, "difference": 30}


def assert_matches(actual, estimate, interval, p):
    np.testing.assert_allclose(
        [actual.estimate, actual.lower, actual.upper, actual.p_value], [estimate, *interval, p], 1e-9
    )


def compute_p_value(distribution, x, alternative):
    return {"less": distribution.cdf(x), "greater": distribution.sf(x)}.get(
        alternative, 2 * min(distribution.cdf(x), distribution.sf(x))
    )


@for_all_alternatives
def test_one_sample_methods_match_scipy(alternative):
    study_keys = {"parameters": {"n": 7}, "alternative": alternative, "count": 8}
    for sample, actual in run_with_samples("one_sample", "t", "mean", null_values={"mean": 390}, **study_keys):
        interval = stats.ttest_1samp(sample["y"], 390).confidence_interval(0.9)
        assert_matches(
            actual, sample["y"].mean(), interval, stats.ttest_1samp(sample["y"], 390, alternative=alternative)[1]
        )
    for sample, actual in run_with_samples("one_sample", "z", "mean", null_values={"mean": 390}, **study_keys):
        statsmodels_alternative = {"less": "smaller", "greater": "larger"}.get(alternative, alternative)
        p = weightstats.ztest(sample["y"], value=390, alternative=statsmodels_alternative)[1]
        assert_matches(actual, sample["y"].mean(), weightstats.zconfint(sample["y"], alpha=0.1), p)
    for sample, actual in run_with_samples("one_sample", "chi_square", "sd", null_values={"sd": 40}, **study_keys):
        s = sample["y"].std(ddof=1)
        interval = s * np.sqrt(6 / stats.chi2.ppf([0.95, 0.05], 6))
        assert_matches(actual, s, interval, compute_p_value(stats.chi2(6), 6 * s**2 / 1600, alternative))


@for_all_alternatives
def test_two_group_methods_match_scipy(alternative):
    study_keys = {"parameters": UNBALANCED, "alternative": alternative, "count": 8}
    for method in ("welch", "student"):
        for sample, actual in run_with_samples(
            "two_groups", method, "difference", null_values={"difference": 5}, **study_keys
        ):
            y1, y2, pooled = sample["y1"], sample["y2"], method == "student"
            p = stats.ttest_ind(y2 - 5, y1, equal_var=pooled, alternative=alternative).pvalue
            assert_matches(
                actual, y2.mean() - y1.mean(), stats.ttest_ind(y2, y1, equal_var=pooled).confidence_interval(0.9), p
            )
    for sample, actual in run_with_samples("two_groups", "f_ratio", "sd_ratio", **study_keys):
        ratio = sample["y2"].std(ddof=1) / sample["y1"].std(ddof=1)
        interval = ratio / np.sqrt(stats.f.ppf([0.95, 0.05], 12, 3))
        assert_matches(actual, ratio, interval, compute_p_value(stats.f(12, 3), ratio**2, alternative))


@pytest.mark.parametrize("method", ["cohen", "hedges"])
def test_standardized_differences_match_formulas(method):
    for sample, actual in run_with_samples("two_groups", method, "standardized", UNBALANCED, count=8):
        v1, v2 = sample["y1"].var(ddof=1), sample["y2"].var(ddof=1)
        df = (v1 + v2) ** 2 / (v1**2 / 3 + v2**2 / 12)
        correction = (
            special.gamma(df / 2) / (math.sqrt(df / 2) * special.gamma((df - 1) / 2)) if method == "hedges" else 1
        )
        d = correction * (sample["y2"].mean() - sample["y1"].mean()) / math.sqrt((v1 + v2) / 2)
        se = math.sqrt((v1 / 4 + v2 / 13) / ((v1 + v2) / 2) + d**2 / (2 * df))
        assert_matches(actual, d, stats.norm(d, se).interval(0.9), 2 * stats.norm.sf(abs(d) / se))


@pytest.mark.parametrize(
    ("name", "design", "method", "parameters", "measure"),
    [
        ("one_sd_mean", "one_sample", "chi_square", {"n": 10}, "mean_estimate"),
        ("z_size_n10", "one_sample", "z", {"n": 10}, "rejection"),
        ("z_size_n30", "one_sample", "z", {"n": 30}, "rejection"),
        ("z_size_n121", "one_sample", "z", {"n": 121}, "rejection"),
        ("z_cover_n5", "one_sample", "z", {"n": 5}, "coverage"),
        ("two_welch_cover", "two_groups", "welch", {"sd": 1, "sd2": 2}, "coverage"),
        ("two_welch_20_20_sd12", "two_groups", "welch", {"sd": 1, "sd2": 2}, "rejection"),
        ("two_student_40_60_sd12", "two_groups", "student", {"n": 40, "n2": 60, "sd": 1, "sd2": 2}, "rejection"),
        ("two_student_40_60_sd21", "two_groups", "student", {"n": 40, "n2": 60, "sd": 2, "sd2": 1}, "rejection"),
        ("two_student_20_10_sd24", "two_groups", "student", {"n2": 10, "sd": 2, "sd2": 4}, "rejection"),
        ("two_welch_20_10_sd24", "two_groups", "welch", {"n2": 10, "sd": 2, "sd2": 4}, "rejection"),
        ("two_sdratio_laplace", "two_groups", "f_ratio", {"distribution": "laplace"}, "coverage"),
        ("power_30_30", "two_groups", "student", {"n": 30, "difference": 25}, "rejection"),
    ],
)
def test_measures_match_reference_values(name, design, method, parameters, measure):
    summary_row = get_row(run(design, [method], parameters, replicates=1_000_000))
    assert_reference(name, summary_row[measure], summary_row[f"{measure}_mcse"])


def test_cohens_d_bias_matches_reference():
    summary_row = get_row(
        run("two_groups", ["cohen"], {"n": 10, "sd": 1, "sd2": 2, "difference": 3}, replicates=1_000_000)
    )
    assert_reference("two_d_ratio", 1 + summary_row.relative_bias, summary_row.relative_bias_mcse)


def test_raw_and_log_scale_measures_match_reference_values():
    results = run("one_sample", ["t", "chi_square"], {"units": "percent", "sd": 100}, replicates=1_000_000)
    rows = {(record.estimand, record.scale, record.against): record for record in results.summary.itertuples()}
    for name, key, measure, factor in [
        ("log_gm_bias", ("mean", "log", "stated"), "relative_bias", 100),
        ("log_raw_excess", ("mean", "raw", "stated"), "relative_bias", 100),
        ("log_cv_mean", ("sd", "log", "stated"), "mean_estimate", 1),
        ("log_rawcv_mean", ("sd", "raw", "stated"), "mean_estimate", 1),
        ("log_raw_t_cover", ("mean", "raw", "own"), "coverage", 1),
        ("log_raw_sd_cover", ("sd", "raw", "own"), "coverage", 1),
    ]:
        assert_reference(name, factor * getattr(rows[key], measure), factor * getattr(rows[key], f"{measure}_mcse"))
    assert [rows["mean", scale, "stated"].truth for scale in ("raw", "log")] == [400, 400]
    assert rows["mean", "raw", "own"].truth == pytest.approx(508.615, abs=1e-3)
    assert rows["sd", "raw", "own"].truth == pytest.approx(399.451, abs=1e-3)
    assert rows["mean", "log", "own"].coverage == rows["mean", "log", "stated"].coverage
    assert not results.summary.truth_mcse.any()


@pytest.mark.parametrize("parameters", [{"n": 2}, {"mean": 1e9, "sd": 1}, {"sd": 1e-6}, {"mean": 0, "sd": 1e-30}])
def test_coverage_is_nominal_for_extreme_parameters(parameters):
    for design, methods in (("one_sample", ["t", "chi_square"]), ("two_groups", ["student"])):
        for _, summary_row in run(design, methods, parameters, replicates=400_000).summary.iterrows():
            assert_near(summary_row, "coverage", 0.9)
            assert_near(summary_row, "rejection", 0.05)
            assert summary_row.null_true
            assert summary_row.failed == 0


def test_welch_does_not_fail_for_two_constant_groups():
    summary_row = get_row(run("two_groups", ["welch"], {"n": 2, "distribution": "poisson(0.1)"}, replicates=5000))
    assert summary_row.failed == 0

"""Distributions, and true values on each scale, against SciPy's integrals and against simulation."""

import math

import numpy as np
import pytest
from scipy import stats
from support import assert_near, get_row, run

from mcstudy.kernels.sampling.streams import BatchGenerator, derive_stream_key
from mcstudy.model.distributions import parse_distribution

DISTRIBUTIONS = ["normal", "t(9)", "lognormal(0.5)", "exponential", "gamma(2)", "uniform", "laplace", "bimodal(3)"]
DISTRIBUTIONS += [
    "contaminated(0.05, 3)",
    "poisson(4)",
    "zipf(1, 100)",
    "fleishman(1, 2)",
    "-gamma(2)",
    "-lognormal(0.5)",
]


@pytest.mark.parametrize("text", DISTRIBUTIONS)
def test_standardized_draws_have_mean_0_and_sd_1(text):
    x = parse_distribution(text).draw_standardized(BatchGenerator(derive_stream_key(text), 0, 1000), 1000).ravel()
    assert abs(x.mean()) < 4.5 / 1000
    assert abs((x**2).mean() - 1) < 4.5 * (x**2).std() / 1000
    assert (stats.skew(x) < -0.5) == text.startswith("-")


def test_fleishman_draws_have_the_requested_skewness_and_kurtosis():
    x = (
        parse_distribution("fleishman(1, 2)")
        .draw_standardized(BatchGenerator(derive_stream_key(), 0, 2000), 1000)
        .ravel()
    )
    for power, expected in ((3, 1), (4, 5)):
        assert abs((x**power).mean() - expected) < 4.5 * (x**power).std() / math.sqrt(len(x))


@pytest.mark.parametrize("text", DISTRIBUTIONS)
@pytest.mark.parametrize("units", ["raw", "percent"])
def test_sample_mean_is_unbiased_on_every_scale(text, units):
    parameters = {"distribution": text, "units": units, "sd": 20, "n": 400}
    summary = run("one_sample", ["t", "chi_square"], parameters, scales=["raw", "log", "root"], replicates=2000).summary
    for summary_row in summary.query("against == 'own'").dropna(subset="truth").itertuples():
        small_sample_bias = summary_row.empirical_se**2 / summary_row.truth if summary_row.estimand == "sd" else 0
        assert abs(summary_row.bias) < 4.5 * summary_row.bias_mcse + small_sample_bias, summary_row
    has_no_mgf = units == "percent" and text.startswith(("t(", "lognormal", "fleishman"))
    assert summary.query("against == 'own' and scale != 'log'").truth.isna().all() == has_no_mgf


def test_log_scale_conditions_the_truth_on_positive_values_and_fails_other_replicates():
    summary_row = get_row(run("one_sample", ["t"], {"mean": 100, "sd": 50, "n": 5}, scales=["log"], replicates=50_000))
    normal = stats.norm(100, 50)
    assert summary_row.truth == pytest.approx(
        normal.expect(lambda y: 100 * np.log(y), lb=0, ub=1000, conditional=True), rel=1e-8
    )
    expected = 1 - normal.sf(0) ** 5
    assert abs(summary_row.failed / 50_000 - expected) < 4 * math.sqrt(expected / 50_000)
    assert_near(summary_row, "bias", 0)


def test_undefined_truth_makes_dependent_measures_missing():
    results = run("one_sample", ["t", "chi_square"], {"distribution": "t(2)"}, replicates=20_000)
    assert (
        get_row(results, method="chi_square")[["truth", "bias", "coverage", "rejection", "coverage_verdict"]]
        .isna()
        .all()
    )
    assert get_row(results, method="chi_square").failed == 0
    assert get_row(results, method="t").truth == 400
    assert get_row(run("one_sample", ["t"], {"distribution": "t(1)"}, replicates=20_000)).heavy_tails
    assert not get_row(run("one_sample", ["t"], {"distribution": "exponential"}, replicates=20_000)).heavy_tails


def test_percent_effects_and_null_values_convert_to_each_scale():
    parameters = {"units": "percent", "sd": 30, "difference": -5}
    results = run("two_groups", ["student"], parameters, null_values={"difference": -5}, scales=["raw", "log", "root"])
    assert results.summary.null_true.all()
    assert get_row(results, scale="log", against="own").truth == pytest.approx(100 * math.log(0.95))
    assert get_row(results, scale="raw", against="own").truth == pytest.approx(-20 * math.exp(math.log(1.3) ** 2 / 2))
    assert get_row(results, scale="raw", against="stated").truth == -5
    assert_near(get_row(results, scale="log", against="stated"), "rejection", 0.05)
    assert_near(get_row(results, scale="log", against="stated"), "coverage", 0.9)


def test_equal_geometric_means_with_unequal_sds_make_the_raw_null_false():
    results = run("two_groups", ["welch"], {"units": "percent", "sd": 20, "sd2": 100}, replicates=1000)
    assert not get_row(results, scale="raw", against="own").null_true
    assert get_row(results, scale="raw", against="stated").null_true


def test_rounded_outcomes_have_a_simulated_truth_and_an_exact_null():
    summary_row = get_row(run("one_sample", ["chi_square"], {"mean": 3, "sd": 1, "rounding": 1}, replicates=100))
    assert 0 < summary_row.truth_mcse < 1e-3
    assert abs(summary_row.truth - math.sqrt(1 + 1 / 12)) < 4.5 * summary_row.truth_mcse
    summary_row = get_row(run("two_groups", ["welch"], {"rounding": 50}, replicates=100))
    assert (summary_row.truth, summary_row.truth_mcse, summary_row.null_true) == (0, 0, True)


def test_simulated_truth_is_independent_of_other_estimands():
    parameters = {"rounding": 30, "difference": 10, "sd2": 20}
    expected = get_row(run("two_groups", ["f_ratio"], parameters, replicates=20))
    assert (
        get_row(run("two_groups", ["cohen", "f_ratio"], parameters, replicates=20), method="f_ratio").truth
        == expected.truth
    )


def test_simulated_truth_is_shared_across_sizes_but_not_across_populations_or_seeds():
    def compute_truths(**keys):
        grid = {"n": [10, 20], "change": [30, 60]}
        results = run("paired", ["paired_t"], {"distribution": "uniform"}, grid=grid, scales=["log"], **keys)
        assert (results.summary.truth_mcse > 0).all()
        return results.summary.truth.tolist()

    first = compute_truths(replicates=10)
    second = compute_truths(replicates=10, seed=2)
    assert first[:2] == first[2:]
    assert len({*first, *second}) == 4
    assert first == pytest.approx(second, rel=1e-3)

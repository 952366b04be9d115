"""Credible intervals for a normal mean, against closed forms and numerical integration."""

import numpy as np
import pytest
from scipy import integrate, stats
from support import as_batch, assert_reference, get_row, run, run_with_samples

import mcstudy
from mcstudy.catalogue.bayesian import normal


@pytest.mark.parametrize(("method", "df"), [("reference_prior", 6), ("flat_sd_prior", 5), ("flat_variance_prior", 4)])
def test_power_priors_give_t_and_chi_square_intervals(method, df):
    for sample, actual in run_with_samples("one_sample", method, "mean", {"n": 7}, 5):
        expected = stats.t.interval(0.9, df, sample["y"].mean(), np.sqrt(sample["y"].var() / df))
        assert (actual.lower, actual.upper) == pytest.approx(expected, rel=1e-9)
    for sample, actual in run_with_samples("one_sample", method, "sd", {"n": 7}, 5):
        expected = np.sqrt(stats.invgamma.interval(0.9, df / 2, scale=7 * sample["y"].var() / 2))
        assert (actual.lower, actual.upper) == pytest.approx(expected, rel=1e-9)


def test_flat_sd_prior_has_above_nominal_coverage():
    results = run("one_sample", ["flat_sd_prior"], {"n": 5}, levels=[0.95], replicates=400_000)
    summary_row = get_row(results, estimand="mean")
    assert_reference("bayes_flat_sigma", summary_row.coverage, summary_row.coverage_mcse)


def test_improper_posterior_is_a_counted_failure():
    results = run("one_sample", ["flat_variance_prior"], grid={"n": [3, 4]}, estimands=["mean"], replicates=10)
    assert list(results.summary.failed) == [10, 0]
    results = run("one_sample", ["bounded_sd_prior", "normal_prior"], {"n": 3, "rounding": 100}, replicates=50)
    assert set(results.failures.reason) == {normal.NO_VARIATION}
    with pytest.raises(mcstudy.RunError, match="too few values for a proper posterior"):
        run("one_sample", ["flat_sd_prior"], {"n": 2})


@pytest.mark.parametrize(("n", "mean", "sd"), [(3, 400, 50), (8, 1e9, 1), (20, 0, 1e-6), (100_000, 400, 50)])
def test_large_max_sd_matches_flat_sd_prior(n, mean, sd):
    parameters = {"n": n, "mean": mean, "sd": sd}
    bounded_method = {"name": "bounded_sd_prior", "max_sd": sd * 1e9}
    bounded, flat = (
        run_with_samples("one_sample", method, "mean", parameters, 9) for method in (bounded_method, "flat_sd_prior")
    )
    for (_, actual), (_, reference) in zip(bounded, flat, strict=True):
        assert actual.upper - actual.lower == pytest.approx(reference.upper - reference.lower, rel=2e-6)
        assert actual.p_value == pytest.approx(reference.p_value, abs=2e-6)


@pytest.mark.parametrize(
    ("n", "prior_mean", "prior_sd", "max_sd"),
    [
        (2, 0, np.inf, 10),
        (6, 0, np.inf, 10),
        (30, 0, np.inf, 1),
        (5, 8, 2, 10),
        (12, 40, 1, 100),
        (4, 14, 6, 10_000),
        (8, 25, 6, 10_000),
        (200, -30, 0.5, 1000),
    ],
)
def test_credible_interval_matches_integration_over_mean(n, prior_mean, prior_sd, max_sd):
    y = np.random.default_rng(n).normal(5, 3, n)
    if prior_sd == np.inf:
        fit = normal.bounded_sd_prior(as_batch(y), 0.9, 4.0, "greater", max_sd)["mean"]
    else:
        fit = normal.normal_prior(as_batch(y), 0.9, 4.0, "greater", prior_mean, prior_sd, max_sd)["mean"]
    # Here the SD is integrated out in closed form, and the mean is on a fine grid.
    mu = np.linspace(-70, 80, 60_001)
    sum_of_squares = n * (y.var() + (y.mean() - mu) ** 2)
    log_density = stats.chi2.logsf(sum_of_squares / max_sd**2, n - 1) - (n - 1) / 2 * np.log(sum_of_squares)
    log_density -= ((mu - prior_mean) / prior_sd) ** 2 / 2
    density = np.exp(log_density - log_density.max())
    cdf = integrate.cumulative_simpson(density, x=mu, initial=0)
    probabilities = np.interp([fit.lower[0], fit.upper[0], 4.0], mu, cdf / cdf[-1])
    assert probabilities == pytest.approx([0.05, 0.95, fit.p[0]], abs=1e-5)
    assert fit.estimate[0] == pytest.approx(density @ mu / density.sum(), abs=1e-6)


def test_non_finite_data_give_nan():
    y = np.array([[1, np.nan, np.inf], [2, 2, 2], [4, 4, 4]])
    with np.errstate(all="ignore"):
        fit = normal.normal_prior(y, 0.9, 0.0, "less")["mean"]
    assert list(np.isnan(fit.lower)) == [False, True, True]

"""Posterior intervals of a proportion, against SciPy and adaptive quadrature."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, optimize, special, stats
from support import as_batch, run

from mcstudy.catalogue.bayesian import proportion as priors


def enumerate_estimates(method, n, p=0.5, **study_keys):
    """Return the stored estimates for each count from 0 to `n`."""
    results = run("proportion", [method], {"n": n, "p": p}, exact=True, keep="estimates", **study_keys)
    return results.estimates.sort_values("replicate")


def test_haldane_fails_only_where_posterior_is_improper():
    actual = enumerate_estimates("haldane", 9)
    counts = np.arange(1, 9)
    assert list(actual.failed.astype(bool)) == [True] + [False] * 8 + [True]
    np.testing.assert_allclose(actual[["lower", "upper"]][1:-1].T, stats.beta.interval(0.9, counts, 9 - counts))
    np.testing.assert_allclose(actual.estimate[1:-1], counts / 9)
    flat = enumerate_estimates({"name": "haldane", "interval": "highest_density"}, 2).iloc[1]
    assert (flat.lower, flat.upper) == pytest.approx((0.05, 0.95))


@given(st.integers(1, 500), st.floats(0, 1), st.floats(0.2, 5), st.floats(0.2, 5), st.sampled_from([0.5, 0.9, 0.999]))
def test_highest_density_interval_has_nominal_probability_and_minimal_width(n, fraction, a, b, level):
    k = round(n * fraction)
    fit = priors.beta_prior(as_batch(k), n, level, 0.5, "less", a, b, "highest_density")["p"]
    posterior = stats.beta(a + k, b + n - k)
    tails = np.linspace(0, 1 - level, 41)
    assert posterior.cdf(fit.upper) - posterior.cdf(fit.lower) == pytest.approx(level, abs=1e-9)
    assert fit.upper - fit.lower <= (posterior.isf(1 - level - tails) - posterior.ppf(tails)).min() + 1e-12


@pytest.mark.parametrize(("k", "n", "sd"), [(0, 1, 3), (0, 14, 10), (14, 14, 100), (5, 9, 0.05), (2, 10**6, 10)])
def test_logit_normal_interval_matches_adaptive_quadrature(k, n, sd):
    def compute_log_density(logit):
        return k * logit - n * np.logaddexp(0, logit) - (logit / sd) ** 2 / 2

    mode = optimize.brentq(lambda logit: k - n * special.expit(logit) - logit / sd**2, -50, 50)

    def integrate_density(start, end, weight=np.ones_like):
        start, end = np.clip([start, end], mode - 12 * sd, mode + 12 * sd)
        breaks = np.clip(mode + np.array([-30, -10, -3, 0, 3, 10, 30]), start, end)
        return integrate.quad(
            lambda x: weight(x) * np.exp(compute_log_density(x) - compute_log_density(mode)), start, end, points=breaks
        )[0]

    fit = priors.logit_normal_prior(as_batch(k), n, 0.9, sd)["p"]
    total = integrate_density(-np.inf, np.inf)
    assert integrate_density(-np.inf, special.logit(fit.lower[0])) / total == pytest.approx(0.05, abs=1e-8)
    assert fit.estimate[0] == pytest.approx(integrate_density(-np.inf, np.inf, special.expit) / total, rel=1e-7)
    if k < n:  # otherwise the upper bounds round to 1
        assert integrate_density(special.logit(fit.upper[0]), np.inf) / total == pytest.approx(0.05, abs=1e-8)
        fit = priors.logit_normal_prior(as_batch(k), n, 0.9, sd, "highest_density")["p"]
        bounds = np.concatenate([fit.lower, fit.upper])
        assert integrate_density(*special.logit(bounds)) / total == pytest.approx(0.9, abs=1e-8)
        if k:
            log_densities = compute_log_density(special.logit(bounds)) - np.log(bounds * (1 - bounds))
            assert log_densities[0] == pytest.approx(log_densities[1], abs=1e-6)

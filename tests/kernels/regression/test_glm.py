"""Logistic and Poisson fits, against statsmodels, a linear program for separation, and Firth's penalised likelihood."""

import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special

from mcstudy.kernels import logistic_fit, poisson_fit
from mcstudy.kernels.regression.glm import EMPTY_CELL, NOT_BINARY, NOT_COUNT, NOT_FINITE, SEPARATED, ZERO_TOTAL
from mcstudy.kernels.regression.least_squares import SINGULAR

SHAPES = [((41, 30), 0, 3), ((41, 30), 1, 67), ((90,), 3, 1), ((31, 30, 45), 2, 9)]


def draw_groups(group_sizes, covariate_count, replicate_count, slope=0.7, is_poisson=False, decimals=12):
    """Draw a list of outcomes and a list of covariates, with one array per group."""
    rng = np.random.default_rng([*group_sizes, covariate_count, replicate_count])
    x = [np.round(rng.normal(size=(n, covariate_count, replicate_count)), decimals) for n in group_sizes]
    etas = [0.4 * index + slope * covariates.sum(axis=1) for index, covariates in enumerate(x)]
    y = [1.0 * (rng.poisson(np.exp(eta)) if is_poisson else rng.binomial(1, special.expit(eta))) for eta in etas]
    return y, x


def extract_replicate(y, x, fit, r):
    """Return the outcome of replicate `r`, and the design matrix for the coefficients of `fit`."""
    indicators = np.repeat(np.eye(len(y)), [len(outcome) for outcome in y], axis=0)
    centred = np.vstack([covariates[..., r] - centre[:, r] for covariates, centre in zip(x, fit.centres, strict=True)])
    return np.concatenate(y)[:, r], np.hstack([indicators, centred])


def get_failure_reasons(fit):
    """Return each replicate's first failure reason, or None."""
    replicate_count = fit.centres.shape[-1]
    return [next((reason for reason, mask in fit.failed.items() if mask[r]), None) for r in range(replicate_count)]


def assert_replicate_matches(fit, r, expected):
    np.testing.assert_allclose(fit.coefficients[:, r], expected.params, rtol=1e-9, atol=1e-9)
    np.testing.assert_allclose(fit.covariance[..., r], expected.cov_params(), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(("group_sizes", "covariate_count", "replicate_count"), SHAPES)
def test_logistic_fit_matches_statsmodels(group_sizes, covariate_count, replicate_count):
    y, x = draw_groups(group_sizes, covariate_count, replicate_count)
    fit = logistic_fit(y, x)
    for r in {0, replicate_count // 2, replicate_count - 1}:
        assert_replicate_matches(fit, r, sm.Logit(*extract_replicate(y, x, fit, r)).fit(disp=0, tol=1e-12))


@pytest.mark.parametrize("has_exposure", [False, True])
@pytest.mark.parametrize(("group_sizes", "covariate_count", "replicate_count"), SHAPES[:2])
def test_poisson_fit_matches_statsmodels(group_sizes, covariate_count, replicate_count, has_exposure):
    y, x = draw_groups(group_sizes, covariate_count, replicate_count, slope=1.5, is_poisson=True)
    exposures = [np.random.default_rng(n).uniform(0.5, 3, (n, replicate_count)) for n in group_sizes]
    fit = poisson_fit(y, x, exposures if has_exposure else None)
    for r in {0, replicate_count // 2, replicate_count - 1}:
        exposure = np.concatenate(exposures)[:, r] if has_exposure else None
        expected = sm.Poisson(*extract_replicate(y, x, fit, r), exposure=exposure).fit(disp=0, tol=1e-12)
        assert_replicate_matches(fit, r, expected)


def is_separated(y, design_matrix, is_poisson):
    """Return whether the likelihood increases monotonically along some direction of the coefficients."""
    signed_matrix = design_matrix * np.where(y > 0, 1, -1)[:, None]
    equalities = {"A_eq": design_matrix[y > 0], "b_eq": np.zeros((y > 0).sum())} if is_poisson and y.any() else {}
    result = optimize.linprog(
        -signed_matrix.sum(axis=0), -signed_matrix, np.zeros(len(y)), bounds=(-1, 1), **equalities
    )
    return result.fun < -1e-7


@pytest.mark.parametrize(
    ("is_poisson", "covariate_count", "decimals", "group_sizes"),
    [
        (False, 1, 12, (6, 7)),
        (False, 1, 0, (6, 7)),
        (False, 2, 12, (9, 8)),
        (False, 2, 0, (9, 8)),
        (True, 1, 0, (3, 3)),
    ],
)
def test_fit_fails_if_and_only_if_no_finite_estimate_exists(is_poisson, covariate_count, decimals, group_sizes):
    y, x = draw_groups(group_sizes, covariate_count, 150, slope=1.2, is_poisson=is_poisson, decimals=decimals)
    fit = (poisson_fit if is_poisson else logistic_fit)(y, x)
    reasons = get_failure_reasons(fit)
    assert reasons.count(SEPARATED) > 3
    for r, reason in enumerate(reasons):
        outcome, design_matrix = extract_replicate(y, x, fit, r)
        if np.linalg.matrix_rank(design_matrix) < design_matrix.shape[1]:
            assert reason
            continue
        assert bool(reason) == is_separated(outcome, design_matrix, is_poisson)
        assert bool(reason) == np.isnan(fit.coefficients[:, r]).all()
        if not reason:
            fitted_means = (np.exp if is_poisson else special.expit)(design_matrix @ fit.coefficients[:, r])
            np.testing.assert_allclose(design_matrix.T @ (outcome - fitted_means), 0, atol=1e-9)


def compute_information(beta, design_matrix):
    p = special.expit(design_matrix @ beta)
    return design_matrix.T * (p * (1 - p)) @ design_matrix


def compute_firth_loss(beta, outcome, design_matrix):
    eta = design_matrix @ beta
    penalty = np.linalg.slogdet(compute_information(beta, design_matrix))[1] / 2
    return (np.logaddexp(0, eta) - outcome * eta).sum() - penalty


@pytest.mark.parametrize("covariate_count", [0, 1, 2])
def test_firth_fit_maximises_penalised_likelihood_under_separation(covariate_count):
    y, x = draw_groups((7, 9), covariate_count, 12, slope=2.0)
    y[0][:, 0] = 0
    fit = logistic_fit(y, x, firth=True)
    for r in range(12):
        outcome, design_matrix = extract_replicate(y, x, fit, r)
        start = np.zeros(design_matrix.shape[1])
        expected = optimize.minimize(compute_firth_loss, start, (outcome, design_matrix), jac="3-point", tol=1e-9).x
        np.testing.assert_allclose(fit.coefficients[:, r], expected, atol=1e-5)
        expected_covariance = np.linalg.inv(compute_information(expected, design_matrix))
        np.testing.assert_allclose(fit.covariance[..., r], expected_covariance, rtol=1e-4, atol=1e-6)


@settings(max_examples=20, deadline=None)
@given(st.sampled_from([(1e9, 1.0), (0.0, 1e-6), (-5e3, -1e6)]), st.integers(8, 40), st.booleans())
def test_fit_is_independent_of_covariate_units_and_other_replicates(shift_and_scale, n, firth):
    shift, scale = shift_and_scale
    y, x = draw_groups((n, n + 1), 1, 70, decimals=2)
    expected = logistic_fit(y, x, firth)
    y_subset = [outcome[:, 65:] for outcome in y]
    rescaled_x_subset = [shift + scale * covariates[..., 65:] for covariates in x]
    actual = logistic_fit(y_subset, rescaled_x_subset, firth)
    np.testing.assert_allclose(actual.slopes * scale, expected.slopes[:, 65:], rtol=1e-4, atol=1e-5)


def test_failed_replicates_report_their_reasons():
    y, x = draw_groups((20, 20), 1, 7)
    y[0][:, 1] = 0
    y[1][3, 2] = 2
    x[0][5, 0, 3] = np.inf
    y[0][2, 4] = np.nan
    x[0][..., 5], x[1][..., 5] = 0.1, 0.7
    x[0][:, 0, 6], x[1][:, 0, 6] = y[0][:, 6], y[1][:, 6]
    common_reasons = [NOT_BINARY, NOT_FINITE, NOT_BINARY, SINGULAR]
    assert get_failure_reasons(logistic_fit(y, x)) == [None, EMPTY_CELL, *common_reasons, SEPARATED]
    assert get_failure_reasons(logistic_fit(y, x, firth=True)) == [None, None, *common_reasons, None]
    poisson_reasons = [None, ZERO_TOTAL, None, NOT_FINITE, NOT_COUNT, SINGULAR, SEPARATED]
    assert get_failure_reasons(poisson_fit(y, x)) == poisson_reasons
    assert get_failure_reasons(poisson_fit(y, None, [np.zeros((20, 7)), np.ones((20, 7))])) == [NOT_COUNT] * 7


def test_collinear_covariates_fail_as_singular():
    y, x = draw_groups((20, 20), 1, 3)
    collinear_x = [np.hstack([covariates, 2 * covariates]) for covariates in x]
    assert get_failure_reasons(logistic_fit(y, collinear_x)) == [SINGULAR] * 3


def test_mismatched_covariate_shape_raises_value_error():
    y, x = draw_groups((20, 20), 1, 3)
    with pytest.raises(ValueError, match=r"x\[1\] must have shape \(20, 1, 3\) .* got \(19, 1, 3\)"):
        logistic_fit(y, [x[0], x[1][1:]])

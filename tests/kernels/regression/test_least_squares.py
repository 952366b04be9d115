"""Cross-products, the sweep operator and least-squares fits, against NumPy and statsmodels."""

import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st

from mcstudy.kernels.regression.least_squares import add_combination, cross_products, fit_least_squares, sweep


@settings(max_examples=30, deadline=None)
@given(st.integers(1, 30), st.lists(st.integers(0, 3), max_size=6), st.sampled_from([1, 7, 64, 131]))
def test_cross_products_match_numpy_for_any_shapes(n, column_counts, replicate_count):
    rng = np.random.default_rng(n)
    matrices = [rng.normal(size=(n, column_count, replicate_count)) for column_count in column_counts]
    vector = rng.normal(size=(n, replicate_count))
    columns = np.concatenate([*matrices, vector[:, None]], axis=1)
    centred = columns - columns.mean(axis=0)
    means, products = cross_products(*matrices, vector)
    np.testing.assert_allclose(means, columns.mean(axis=0), atol=1e-13)
    np.testing.assert_allclose(products, np.einsum("ijr,ikr->jkr", centred, centred), atol=1e-11)


@pytest.mark.parametrize(("count", "replicate_count"), [(0, 3), (2, 1), (3, 67), (5, 130)])
def test_sweep_returns_inverse_solution_and_determinant(count, replicate_count):
    x = np.random.default_rng(1).normal(size=(replicate_count, 12, 5))
    matrices = x.mT @ x
    a, b, c = matrices[:, :count, :count], matrices[:, :count, count:], matrices[:, count:, count:]
    solution = np.linalg.solve(a, b)
    actual = sweep(np.tril(matrices).transpose(1, 2, 0), count)
    expected = np.block([[np.linalg.inv(a), solution], [solution.mT, c - b.mT @ solution]])
    np.testing.assert_allclose(actual.matrix.transpose(2, 0, 1), expected, atol=1e-12)
    np.testing.assert_allclose(actual.pivots.prod(axis=0), np.linalg.det(a))
    assert not actual.singular.any()


@pytest.mark.parametrize(("mean", "error_sd"), [(0, 1), (1e9, 1), (0, 1e-9)])
def test_fit_matches_statsmodels_with_large_means_or_small_errors(mean, error_sd):
    rng = np.random.default_rng(2)
    x = mean + rng.normal(size=(25, 3, 5))
    y = mean + (x - mean).sum(axis=1) + error_sd * rng.normal(size=(25, 5))
    fit = fit_least_squares([x[:, 0], x[:, 1:]], y)
    fitted_value, leverage = fit.predict_mean(mean + 1)
    residuals = fit.compute_residuals([x], y)
    rtol = 1e-9 if error_sd == 1 else 1e-5  # y itself holds only seven digits of the small errors
    for r in range(5):
        expected = sm.OLS(y[:, r] - mean, sm.add_constant(x[..., r] - mean)).fit()
        np.testing.assert_allclose(fit.slopes[:, r], expected.params[1:], rtol=1e-9)
        np.testing.assert_allclose(fit.covariance[..., r], expected.cov_params()[1:, 1:], rtol=rtol)
        np.testing.assert_allclose(residuals[:, r], expected.resid, atol=1e-6 * max(error_sd, 1e-6))
        prediction = expected.t_test(np.ones(4))
        np.testing.assert_allclose(fitted_value[r] - mean, prediction.effect, rtol=1e-5)
        np.testing.assert_allclose(leverage[r] * fit.variance[r], prediction.sd[0] ** 2, rtol=1e-5)


def test_fit_marks_only_collinear_replicates_as_singular():
    rng = np.random.default_rng(3)
    x = rng.normal(size=(9, 2, 5))
    y = rng.normal(size=(9, 5))
    x[:, 0, 1] = 0.1
    x[:, 1, 2] = 1 - 0.3 * x[:, 0, 2]
    x[4, 0, 3] = np.nan
    y[:, 4] = 0.7 * x[:, 0, 4]
    fit = fit_least_squares([x], y)
    assert fit.singular.tolist() == [False, True, True, False, False]
    assert np.isnan(fit.slopes).all(axis=0).tolist() == [False, True, True, True, False]
    assert fit.rss[4] == 0


def test_mismatched_shapes_raise_value_error():
    with pytest.raises(ValueError, match="same observations"):
        cross_products(np.ones((4, 2)), np.ones((5, 2)))
    with pytest.raises(ValueError, match="same observations"):
        add_combination(np.ones((4, 2)), [np.ones((4, 3))], 1.0)
    with pytest.raises(ValueError, match=r"count must be in \[0, p\], got \(2, 2, 1\) and count=3"):
        sweep(np.ones((2, 2, 1)), 3)

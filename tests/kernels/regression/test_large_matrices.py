"""Fits that go to BLAS and LAPACK, against NumPy's least squares and the sweep in SIMD lanes."""

import numpy as np
import pytest
import statsmodels.api as sm

from mcstudy.estimators.linear import compute_influence_statistics
from mcstudy.kernels.regression import least_squares
from mcstudy.kernels.regression.least_squares import fit_least_squares, sweep


@pytest.mark.parametrize(("p", "replicate_count"), [(7, 1), (25, 3), (60, 9)])
def test_fit_matches_numpy_and_flags_only_the_singular_replicate(p, replicate_count):
    rng = np.random.default_rng(p)
    x, y = 1e3 + rng.normal(size=(90, p, replicate_count + 1)), rng.normal(size=(90, replicate_count + 1))
    x[:, 4, 0] = x[:, 1, 0] - 2 * x[:, 2, 0]
    fit = fit_least_squares([x], y)
    assert np.flatnonzero(fit.singular).tolist() == [0]
    centred = x[..., -1] - x[..., -1].mean(axis=0)
    slopes, rss = np.linalg.lstsq(centred, y[:, -1] - y[:, -1].mean())[:2]
    covariance = np.linalg.inv(centred.T @ centred) * rss / (89 - p)
    np.testing.assert_allclose(fit.slopes[:, -1], slopes, rtol=1e-8)
    np.testing.assert_allclose(fit.covariance[..., -1], covariance, rtol=1e-7, atol=1e-12)
    x_means = x[..., -1].mean(axis=0)
    assert fit.predict_mean(0.0)[1][-1] == pytest.approx(
        1 / 90 + x_means @ np.linalg.inv(centred.T @ centred) @ x_means
    )
    for index in (0, 3, -1, 5):
        assert np.isnan(fit.compute_slope_se(index)[0])
        assert fit.compute_slope_se(index)[-1] == pytest.approx(covariance[index, index] ** 0.5, rel=1e-9)


@pytest.mark.parametrize("count", [50, 53])
def test_sweep_matches_the_sweep_in_lanes(count, monkeypatch):
    x = np.random.default_rng(count).normal(size=(80, 53, 4))
    x[:, 20, 1] = x[:, 3, 1]
    x[0, 0, 2] = np.nan
    matrix = np.einsum("nir,njr->ijr", x, x) * np.tri(53)[..., None]
    actual = sweep(matrix, count)
    monkeypatch.setattr(least_squares, "prefers_lapack", lambda *_: False)
    expected = sweep(matrix, count)
    np.testing.assert_allclose(actual.matrix, expected.matrix, rtol=1e-8, atol=1e-11)
    np.testing.assert_allclose(actual.pivots, expected.pivots, rtol=1e-9)
    np.testing.assert_array_equal(actual.singular[[0, 1, 3]], [False, True, False])


def test_hc3_variances_match_statsmodels():
    rng = np.random.default_rng(3)
    x, y = 5 + rng.normal(size=(80, 30, 2)), rng.normal(size=(80, 2))
    fit = fit_least_squares([x], y)
    actual = compute_influence_statistics(fit, x, fit.compute_residuals([x], y)).hc3_variances[:, 1]
    expected = sm.OLS(y[:, 1], sm.add_constant(x[..., 1], prepend=False)).fit(cov_type="HC3").bse ** 2
    np.testing.assert_allclose(actual, expected, rtol=1e-9)

"""The random-slope kernel and the cached workspace give the results of the general code."""

import numpy as np
import pytest

from mcstudy.estimators.regression_models import RandomTerm, RegressionData, assembly, fit_regression, linear_mixed

ROW_COUNT = 77
SUBJECTS = np.arange(ROW_COUNT) % 11
ITEMS = np.arange(ROW_COUNT) // 11
ONES = np.ones(ROW_COUNT)


def draw_data(rng, structure, time, replicate_count=11, is_masked=False):
    x = rng.normal(size=(ROW_COUNT, replicate_count))
    effects = rng.normal(size=(2, 11, replicate_count))[:, SUBJECTS]
    y = rng.normal(size=x.shape) + effects[0] + effects[1] * x + rng.normal(size=(7, replicate_count))[ITEMS]
    terms = {
        "varying_slope": [RandomTerm(SUBJECTS, [ONES, x])],
        "shared_slope": [RandomTerm(SUBJECTS, [ONES, time])],
        "crossed": [RandomTerm(SUBJECTS, [ONES]), RandomTerm(ITEMS, [ONES])],
    }
    observed = rng.random(x.shape) > 0.15 if is_masked else None
    return RegressionData(y, [ONES, time, x], terms[structure], observed=observed)


def flatten_fit(fit):
    arrays = [fit.basis_coefficients, fit.basis_covariance, fit.partial_deviance, *fit.random_covariances]
    return np.concatenate([np.ravel(array) for array in [fit.transform, *arrays]])


@pytest.mark.parametrize("inference", ["satterthwaite", "likelihood_ratio"])
@pytest.mark.parametrize("is_masked", [False, True])
def test_random_slope_kernel_matches_general_kernel(monkeypatch, inference, is_masked):
    rng = np.random.default_rng(1)
    data = draw_data(rng, "varying_slope", rng.normal(size=ROW_COUNT), is_masked=is_masked)
    actual = flatten_fit(fit_regression(data, inference=inference))
    monkeypatch.setattr(linear_mixed, "MAX_TRAILING_COUNT", 0)
    expected = flatten_fit(fit_regression(data, inference=inference))
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("structure", ["varying_slope", "shared_slope", "crossed"])
def test_fit_does_not_depend_on_previous_fit(structure):
    rng = np.random.default_rng(2)
    times = rng.normal(size=(2, ROW_COUNT))
    samples = [
        draw_data(rng, structure, times[rng.integers(2)], rng.choice([1, 3, 11]), is_masked=rng.random() < 0.25)
        for _ in range(30)
    ]
    consecutive_fits = [flatten_fit(fit_regression(data)) for data in samples]
    for data, actual in zip(samples, consecutive_fits, strict=True):
        assembly._cache.clear()
        np.testing.assert_array_equal(actual, flatten_fit(fit_regression(data)))

"""Means and variances, against NumPy."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mcstudy import kernels


@given(
    st.integers(0, 2**32), st.integers(2, 40), st.integers(1, 19), st.sampled_from([0, 1e9]), st.sampled_from([1e-6, 1])
)
def test_mean_and_variance_match_numpy(seed, n, replicate_count, standardized_mean, sd):
    y = standardized_mean * sd + sd * np.random.default_rng(seed).normal(size=(n, replicate_count))
    mean, variance = kernels.mean_variance(y)
    np.testing.assert_allclose(mean, y.mean(axis=0), rtol=1e-13, atol=1e-14 * sd)
    np.testing.assert_allclose(variance, (y - y[0]).var(axis=0, ddof=1), rtol=1e-11)


def test_variance_of_constant_data_is_exactly_zero():
    assert not kernels.mean_variance(np.full((7, 9), 0.1))[1].any()

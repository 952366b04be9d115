"""Vectorised exp and log, against NumPy."""

import numpy as np

from mcstudy import kernels


def test_exp_and_log_match_numpy_to_rounding_error():
    x = np.random.default_rng(1).uniform(-700, 709, 200_001)
    np.testing.assert_allclose(kernels.exp(x), np.exp(x), rtol=5e-16)
    np.testing.assert_allclose(kernels.log(np.exp(x / 300)), np.log(np.exp(x / 300)), rtol=1e-15)


def test_exp_and_log_match_numpy_at_special_values():
    x = np.array([np.nan, np.inf, -np.inf, 0.0, 1.0, -1.0, 5e-324, 1e308, -1e308, 709.7, 710])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(kernels.exp(x), np.exp(x), rtol=5e-16)
        np.testing.assert_allclose(kernels.log(x), np.log(x), rtol=5e-16)

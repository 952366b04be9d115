"""Generalised eigenvalues, against LAPACK."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg

from mcstudy.kernels.regression.eigenvalues import compute_generalized_eigenvalues


def draw_gram_matrices(rng, n, p, replicate_count):
    x = rng.normal(size=(n, p, replicate_count))
    return np.einsum("nir,njr->ijr", x, x)


@settings(max_examples=30, deadline=None)
@given(st.integers(1, 9), st.integers(0, 9), st.sampled_from([1, 13]), st.integers(0, 2**32))
def test_eigenvalues_match_lapack_at_any_rank(p, rank, replicate_count, seed):
    rng = np.random.default_rng(seed)
    h = draw_gram_matrices(rng, rank, p, replicate_count)
    e = draw_gram_matrices(rng, p + 5, p, replicate_count)
    expected = np.transpose([linalg.eigh(h[..., r], e[..., r])[0] for r in range(replicate_count)])
    actual = np.sort(compute_generalized_eigenvalues(h, e), axis=0)
    np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-11)


def test_nan_affects_only_its_own_replicate():
    h = np.repeat([[[2.0], [1]], [[1], [2]]], 3, axis=2)
    e = np.repeat(np.eye(2)[..., None], 3, axis=2)
    h[1, 0, 1] = h[0, 1, 1] = np.nan
    actual = np.sort(compute_generalized_eigenvalues(h, e), axis=0)
    np.testing.assert_allclose(actual.T, [[1, 3], [np.nan, np.nan], [1, 3]])

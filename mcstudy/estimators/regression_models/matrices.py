"""Operations on stacks of small matrices, with the replicate as the last axis."""

import numpy as np

from mcstudy.kernels.compilation.jit import FloatArray


def multiply_matrices(left: FloatArray, right: FloatArray) -> FloatArray:
    """Multiply (i, j, replicate) by (j, k, replicate). A replicate axis of length 1 is broadcast."""
    return np.einsum("ijr,jkr->ikr", left, right)


def transform_covariance(weights: FloatArray, covariance: FloatArray) -> FloatArray:
    """Return W C W' for `weights` (i, j, replicate) and `covariance` (j, j, replicate)."""
    return np.einsum("ikr,jkr->ijr", multiply_matrices(weights, covariance), weights)


def subtract_rounding_error(sandwich: FloatArray, model_variance: FloatArray) -> FloatArray:
    """Lower the eigenvalues of `sandwich` (i, i, replicate) by a bound on their rounding error.

    A sandwich covariance can be singular, as when a group's residuals are all 0. A variance that is 0 in exact
    arithmetic is then negative in any units, and not noise of either sign. `model_variance` sets the scale.
    """
    return sandwich - np.eye(len(sandwich))[..., None] * 1e-13 * (np.einsum("iir->r", sandwich) + model_variance)


def invert_triangular(factor: FloatArray) -> FloatArray:
    """Invert upper triangular matrices (i, i, replicate)."""
    inverse = np.zeros(factor.shape)
    for i in reversed(range(len(factor))):
        inverse[i, i] = 1.0
        inverse[i, i + 1 :] = -np.einsum("jr,jkr->kr", factor[i, i + 1 :], inverse[i + 1 :, i + 1 :])
        inverse[i] /= factor[i, i]
    return inverse


def decompose_symmetric(matrix: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the ascending eigenvalues (i, replicate) and the eigenvectors in rows (i, i, replicate).

    A matrix with an element that is not finite gets NaN eigenvalues.
    """
    is_finite = np.isfinite(matrix).all(axis=(0, 1))
    values, vectors = np.linalg.eigh(np.where(is_finite, matrix, 0.0).T)
    return np.where(is_finite, values.T, np.nan), vectors.T


def compute_whitening(matrix: FloatArray) -> FloatArray:
    """Return W with W `matrix` W' = I, or NaN where `matrix` (i, i, replicate) is not clearly positive definite."""
    scales = 1 / np.sqrt(np.einsum("iir->ir", matrix))
    values, vectors = decompose_symmetric(matrix * scales * scales[:, None])
    return vectors * scales / np.sqrt(np.where(values[0] > 1e-12, values, np.nan))[:, None]

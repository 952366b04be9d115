"""The eigenvalues of inv(E) H for a block of small symmetric matrices, by Jacobi rotations."""

import numpy as np

from mcstudy.kernels.compilation.jit import Array, FloatArray, allocate_aligned, kernel

_MAX_SWEEP_COUNT = 40  # convergence is quadratic, so fewer than 10 are ever needed


@kernel
def _add_multiple(matrix: FloatArray, target: int, source: int, multiple: FloatArray) -> None:
    """Add `multiple` × row `source` to row `target` of (p, p, replicate) `matrix`, then do the same for the columns."""
    for j in range(len(matrix)):
        target_entry, source_entry = matrix[target, j], matrix[source, j]
        for r in range(len(multiple)):
            target_entry[r] += multiple[r] * source_entry[r]
    for j in range(len(matrix)):
        target_entry, source_entry = matrix[j, target], matrix[j, source]
        for r in range(len(multiple)):
            target_entry[r] += multiple[r] * source_entry[r]


@kernel
def _whiten_matrix(h: FloatArray, e: FloatArray) -> None:
    """Apply to `h` the congruence transformation that takes `e` to the identity. Both are overwritten."""
    p, _, replicate_count = e.shape
    multiple = allocate_aligned(replicate_count)
    scale = np.empty((p, replicate_count))
    for k in range(p):
        for r in range(replicate_count):
            scale[k, r] = 1.0 / np.sqrt(e[k, k, r])
        for i in range(k + 1, p):
            for r in range(replicate_count):
                multiple[r] = -e[i, k, r] / e[k, k, r]
            _add_multiple(e, i, k, multiple)
            _add_multiple(h, i, k, multiple)
    for i in range(p):
        for j in range(p):
            entry = h[i, j]
            for r in range(replicate_count):
                entry[r] *= scale[i, r] * scale[j, r]


@kernel
def _apply_rotation(a: FloatArray, i: int, j: int, cosine: FloatArray, sine: FloatArray) -> None:
    """Rotate the lower triangle of `a` so that a[i, j] is 0, for i > j. `cosine` and `sine` are workspace."""
    a_ii, a_jj, a_ij = a[i, i], a[j, j], a[i, j]
    for r in range(len(sine)):
        half_difference = (a_jj[r] - a_ii[r]) / 2.0
        radius = np.sqrt(half_difference * half_difference + a_ij[r] * a_ij[r])
        denominator = half_difference + np.copysign(radius, half_difference)
        tangent = a_ij[r] / denominator if abs(denominator) > 1e-150 else 0.0
        cosine[r] = 1.0 / np.sqrt(1.0 + tangent * tangent)
        sine[r] = tangent * cosine[r]
        a_ii[r] -= tangent * a_ij[r]
        a_jj[r] += tangent * a_ij[r]
        a_ij[r] = 0.0
    for k in range(len(a)):
        if k not in (i, j):
            u, v = a[max(k, i), min(k, i)], a[max(k, j), min(k, j)]
            for r in range(len(sine)):
                u[r], v[r] = cosine[r] * u[r] - sine[r] * v[r], sine[r] * u[r] + cosine[r] * v[r]


@kernel
def _diagonalise_matrix(a: FloatArray) -> None:
    """Rotate symmetric (p, p, replicate) `a`, in place, until its diagonal holds the eigenvalues."""
    p, _, replicate_count = a.shape
    cosine, sine = allocate_aligned(replicate_count), allocate_aligned(replicate_count)
    tolerance = np.zeros(replicate_count)
    for i in range(p):
        for r in range(replicate_count):
            tolerance[r] += 1e-15 * abs(a[i, i, r])
    for _ in range(_MAX_SWEEP_COUNT):
        has_converged = True
        for i in range(p):
            for j in range(i):
                entry = a[i, j]
                nonzero_count = 0
                for r in range(replicate_count):
                    nonzero_count += abs(entry[r]) > tolerance[r]
                if nonzero_count:
                    _apply_rotation(a, i, j, cosine, sine)
                    has_converged = False
        if has_converged:
            return


def compute_generalized_eigenvalues(h: Array, e: Array) -> FloatArray:
    """Compute the (p, replicate) eigenvalues of inv(e) h, unsorted.

    `h` and `e` are (p, p, replicate) sums of squares and cross-products, and `e` must be non-singular.
    """
    if h.shape != e.shape or h.ndim != 3 or h.shape[0] != h.shape[1]:
        raise ValueError(f"h and e must have the same shape (p, p, replicate), got {h.shape} and {e.shape}")
    matrix = np.array(h, float, order="C")
    _whiten_matrix(matrix, np.array(e, float, order="C"))
    _diagonalise_matrix(matrix)
    return np.maximum(np.einsum("iir->ir", matrix), 0.0)

"""Elementary functions and small-matrix operations on lanes, for use inside kernels."""

import math

import numpy as np

from mcstudy.kernels.compilation.jit import inline
from mcstudy.kernels.mixed_models.lanes import (
    LaneArray,
    Lanes,
    broadcast,
    maximum,
    merge_bits,
    minimum,
    select,
    shift_into_exponent,
    shift_out_exponent,
)
from mcstudy.kernels.special.elementary import (
    _EXP_COEFFICIENTS,
    _LN2,
    _LN2_RESIDUAL,
    _LOG_COEFFICIENTS,
    _ROUNDING_OFFSET,
)


@inline
def evaluate_series(coefficients: tuple[float, ...], x: Lanes) -> Lanes:
    """Evaluate a polynomial with an even number of `coefficients`, highest power first."""
    square = x * x
    total = coefficients[0] * x + coefficients[1]
    for i in range(1, len(coefficients) // 2):
        total = total * square + (coefficients[2 * i] * x + coefficients[2 * i + 1])
    return total


@inline
def compute_exp(x: Lanes) -> Lanes:
    """Return exp(x), with `x` clipped to ±700."""
    x = minimum(maximum(x, -700.0), 700.0)
    rounded = x * (1 / _LN2) + (_ROUNDING_OFFSET + 1023)
    power = rounded - (_ROUNDING_OFFSET + 1023)
    return evaluate_series(_EXP_COEFFICIENTS, x - power * _LN2 - power * _LN2_RESIDUAL) * shift_into_exponent(rounded)


@inline
def compute_log(x: Lanes) -> Lanes:
    """Return ln(x), or NaN unless `x` is between 1e-300 and 1e300."""
    # The exponent of x * sqrt(2) leaves a mantissa between sqrt(1/2) and sqrt(2).
    power = merge_bits(shift_out_exponent(x * math.sqrt(2.0)), 2.0**52) - (2.0**52 + 1023)
    mantissa = x * shift_into_exponent((_ROUNDING_OFFSET + 1023) - power)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    return select(
        (x > 1e-300) & (x < 1e300), power * _LN2 + ratio * evaluate_series(_LOG_COEFFICIENTS, ratio * ratio), np.nan
    )


@inline
def fill_vector(vector: LaneArray, value: float) -> None:
    """Set every element of `vector` to `value`."""
    for i in range(len(vector)):
        vector[i] = broadcast(value)


@inline
def fill_diagonal(matrix: LaneArray, value: float) -> None:
    """Set `matrix` to `value` times the identity."""
    for i in range(matrix.shape[0]):
        for j in range(matrix.shape[1]):
            matrix[i, j] = broadcast(value if i == j else 0.0)


@inline
def compute_dot(left: LaneArray, right: LaneArray) -> Lanes:
    """Return the inner product of two vectors of equal length."""
    even = odd = broadcast(0.0)  # two sums, so that an addition need not wait for the previous one
    length = len(left)
    for i in range(length >> 1):
        even += left[2 * i] * right[2 * i]
        odd += left[2 * i + 1] * right[2 * i + 1]
    if length & 1:
        even += left[length - 1] * right[length - 1]
    return even + odd


@inline
def add_multiple(total: LaneArray, factor: Lanes, vector: LaneArray) -> None:
    """Add `factor` times `vector` to `total`."""
    for i in range(len(total)):
        total[i] += factor * vector[i]


@inline
def sweep_pivot(matrix: LaneArray, index: int, pivot: Lanes) -> None:
    """Apply one Gauss-Jordan step to `matrix` in place, with `pivot` as the diagonal element `index`.

    After the pivots of A, [[A, B], [B', C]] has become [[inv(A), inv(A) B], [-B' inv(A), C - B' inv(A) B]].
    """
    row_count, column_count = matrix.shape
    inverse = 1.0 / pivot
    matrix[index, index] = broadcast(1.0)
    for j in range(column_count):
        matrix[index, j] *= inverse
    for i in range(row_count):
        if i != index:
            factor = matrix[i, index]
            matrix[i, index] = broadcast(0.0)
            for j in range(column_count):
                matrix[i, j] -= factor * matrix[index, j]


@inline
def diagonalize_symmetric(matrix: LaneArray, vectors: LaneArray, size: int) -> None:
    """Reduce the leading `size` rows and columns of `matrix` to its eigenvalues, by cyclic Jacobi rotations.

    The columns of `vectors` receive the eigenvectors. The number of sweeps is fixed, so that lanes are independent.
    """
    fill_diagonal(vectors, 1.0)
    for _ in range(1 if size == 2 else 4 + size // 2):
        for a in range(size):
            for b in range(a):
                gap = 0.5 * (matrix[b, b] - matrix[a, a])
                root = math.sqrt(gap * gap + matrix[a, b] * matrix[a, b]) + 1e-150
                tangent = matrix[a, b] / (gap + select(gap < 0.0, -root, root))
                cosine = 1.0 / math.sqrt(1.0 + tangent * tangent)
                sine = tangent * cosine
                first = matrix[a, a] - tangent * matrix[a, b]
                second = matrix[b, b] + tangent * matrix[a, b]
                for i in range(size):
                    left, right = matrix[i, a], matrix[i, b]
                    matrix[i, a] = matrix[a, i] = cosine * left - sine * right
                    matrix[i, b] = matrix[b, i] = sine * left + cosine * right
                    left, right = vectors[i, a], vectors[i, b]
                    vectors[i, a] = cosine * left - sine * right
                    vectors[i, b] = sine * left + cosine * right
                matrix[a, a] = first
                matrix[b, b] = second
                matrix[a, b] = matrix[b, a] = broadcast(0.0)

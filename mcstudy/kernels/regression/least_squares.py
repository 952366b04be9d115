"""Least squares for a block of replicates, from centred cross-products and the sweep operator.

A variable is an (observation, replicate) array. An (observation, column, replicate) array holds several variables.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mcstudy.kernels.compilation.intrinsics import fma
from mcstudy.kernels.compilation.jit import (
    Array,
    BoolArray,
    FloatArray,
    allocate_aligned,
    as_readonly_float_array,
    inline,
    kernel,
)
from mcstudy.kernels.regression.large_matrices import (
    PIVOT_TOLERANCE,
    FactoredInverse,
    multiply_in_blas,
    prefers_blas_products,
    prefers_lapack,
    solve_by_cholesky,
)
from mcstudy.kernels.special.elementary import sqrt
from mcstudy.kernels.statistics.deferred import ReducedArray, find_shared_basis
from mcstudy.kernels.statistics.sharing import share_within_block

SINGULAR = "the fit is singular: a predictor is constant, or others determine it"
NO_RESIDUAL_DF = "too few observations to estimate the error"

U64 = np.uint64  # indices are unsigned, because the check for a negative index prevents vectorisation
_TILE = 128  # replicates whose workspace fits in the L1 cache
_UNROLL = 8  # observations added to a cross-product between its load and its store
_ARRAY_COUNT = 4  # the length of the tuple that the kernel takes; fixed, so that it compiles once
_EMPTY_ARRAY = as_readonly_float_array(np.empty((0, 0, 0)))


@inline
def _round_up_to_vector(count: int) -> int:
    """Round `count` up to a multiple of 8, the number of floats in the widest SIMD register."""
    return (count + 7) & -8


@kernel
def _accumulate_cross_products(arrays: tuple[FloatArray, ...], p: int) -> tuple[FloatArray, FloatArray]:
    """Compute `cross_products` for (observation, column, replicate) `arrays` that have `p` columns in total."""
    n, _, replicate_count = arrays[0].shape
    means = allocate_aligned(p * replicate_count).reshape(p, replicate_count)
    products = allocate_aligned(p * p * replicate_count).reshape(p, p, replicate_count)
    workspace = allocate_aligned((p * _UNROLL + p * p + 2 * p) * _TILE)
    shifted = workspace[: p * _UNROLL * _TILE].reshape(p, _UNROLL * _TILE)
    accumulators = workspace[p * _UNROLL * _TILE :].reshape(p + 2, p, _TILE)
    origins, sums = accumulators[p], accumulators[p + 1]
    for start in range(0, replicate_count, _TILE):
        lane_count = min(_TILE, replicate_count - start)
        for index in range(len(workspace)):
            workspace[index] = 0.0
        # One pass about the first observation: accurate for any mean, and exactly 0 for constant data.
        for first_row in range(0, n, _UNROLL):
            j = 0
            for array in arrays:
                for column in range(array.shape[1]):
                    if first_row == 0:
                        for r in range(lane_count):
                            origins[j, r] = array[0, column, U64(start + r)]
                    for i in range(_UNROLL):  # rows past the end repeat the origin, and so add 0
                        row = U64(first_row + i if first_row + i < n else 0)
                        for r in range(lane_count):
                            shifted[j, U64(i * _TILE + r)] = array[row, column, U64(start + r)] - origins[j, r]
                    for r in range(_round_up_to_vector(lane_count)):
                        total = sums[j, r]
                        for i in range(_UNROLL):
                            total += shifted[j, U64(i * _TILE + r)]
                        sums[j, r] = total
                    j += 1
            for j in range(p):
                for k in range(j + 1):
                    for r in range(_round_up_to_vector(lane_count)):
                        value = accumulators[j, k, r]
                        for i in range(_UNROLL):
                            value = fma(shifted[j, U64(i * _TILE + r)], shifted[k, U64(i * _TILE + r)], value)
                        accumulators[j, k, r] = value
        inverse_n = 1.0 / n
        for j in range(p):
            mean = means[j, start:]
            for r in range(lane_count):
                mean[r] = origins[j, r] + sums[j, r] / n
            for k in range(p):
                centred, uncentred = products[j, k, start:], accumulators[max(j, k), min(j, k)]
                for r in range(lane_count):
                    centred[r] = uncentred[r] - sums[j, r] * sums[k, r] * inverse_n
    return means, products


@kernel
def _multiply_coordinates(arrays: tuple[FloatArray, ...], p: int) -> tuple[FloatArray, FloatArray]:
    """Compute `cross_products` from the rows of reduced `arrays`, which have `p` columns in total."""
    row_count, _, replicate_count = arrays[0].shape
    means = allocate_aligned(p * replicate_count).reshape(p, replicate_count)
    products = allocate_aligned(p * p * replicate_count).reshape(p, p, replicate_count)
    coordinates = allocate_aligned(p * row_count * _TILE).reshape(p, row_count, _TILE)
    total = allocate_aligned(_TILE)
    for start in range(0, replicate_count, _TILE):
        lane_count = min(_TILE, replicate_count - start)
        j = 0
        for array in arrays:
            for column in range(array.shape[1]):
                for r in range(lane_count):
                    means[j, U64(start + r)] = array[0, column, U64(start + r)]
                for i in range(1, row_count):
                    for r in range(lane_count):
                        coordinates[j, i, r] = array[i, column, U64(start + r)] - array[0, column, U64(start + r)]
                j += 1
        for j in range(p):
            for k in range(j + 1):
                for r in range(lane_count):
                    total[r] = coordinates[j, 1, r] * coordinates[k, 1, r]
                for i in range(2, row_count):
                    for r in range(lane_count):
                        total[r] = fma(coordinates[j, i, r], coordinates[k, i, r], total[r])
                for r in range(lane_count):
                    products[j, k, U64(start + r)] = total[r]
                for r in range(lane_count if k < j else 0):
                    products[k, j, U64(start + r)] = total[r]
    return means, products


def _get_rows(variable: Any) -> FloatArray:
    rows: FloatArray = variable.rows
    return rows


def _as_column_arrays(variables: Sequence[Array]) -> list[FloatArray]:
    """Convert `variables` to shape (observation, column, replicate), and validate them: kernels check no bounds."""
    arrays = [as_readonly_float_array(variable) for variable in variables]
    arrays = [array[:, None] if array.ndim == 2 else array for array in arrays]
    if any(array.ndim != 3 or array.shape[::2] != arrays[0].shape[::2] for array in arrays) or not len(arrays[0]):
        shapes = ", ".join(str(variable.shape) for variable in variables)
        raise ValueError(f"variables must have the same observations (at least 1) and replicates, got shapes {shapes}")
    return arrays


@share_within_block
def cross_products(*variables: Array) -> tuple[FloatArray, FloatArray]:
    """Compute the means (p, replicate) and centred sums of cross-products (p, p, replicate) of p variables.

    Each of `variables` has shape (observation, replicate) or (observation, column, replicate).
    """
    basis = find_shared_basis(*variables)
    is_reduced = basis is not None and len(basis.sizes) == 1
    arrays = _as_column_arrays([_get_rows(variable) for variable in variables] if is_reduced else variables)
    p = sum(array.shape[1] for array in arrays)
    if prefers_blas_products(p, arrays[0].shape[-1]):
        return multiply_in_blas(arrays, is_reduced)
    if len(arrays) > _ARRAY_COUNT:
        arrays[_ARRAY_COUNT - 1 :] = [as_readonly_float_array(np.concatenate(arrays[_ARRAY_COUNT - 1 :], axis=1))]
    padding = [_EMPTY_ARRAY] * (_ARRAY_COUNT - len(arrays))
    return (_multiply_coordinates if is_reduced else _accumulate_cross_products)((*arrays, *padding), p)


class SweepResult(NamedTuple):
    """The result of sweeping the block A of [[A, B], [B', C]].

    For the cross-products of predictors followed by outcomes, the swept blocks are the unscaled covariance, the slopes
    and the residual cross-products.

    Attributes:
        matrix: [[inv(A), inv(A) B], [B' inv(A), C - B' inv(A) B]], (p, p, replicate). NaN where A is singular.
        pivots: The pivots, whose product is det(A), (count, replicate).
        singular: Whether A is singular, (replicate,).
    """

    matrix: FloatArray
    pivots: FloatArray
    singular: BoolArray


@kernel
def _sweep_matrices(matrix: FloatArray, pivot_count: int) -> tuple[FloatArray, FloatArray, BoolArray]:
    p, _, replicate_count = matrix.shape
    swept = allocate_aligned(p * p * replicate_count).reshape(p, p, replicate_count)
    pivots = allocate_aligned(pivot_count * replicate_count).reshape(pivot_count, replicate_count)
    singular = np.zeros(replicate_count, np.bool_)
    workspace = allocate_aligned((p + 3) * p * _TILE).reshape(p + 3, p, _TILE)
    column, ratio, inverse_pivot = workspace[p], workspace[p + 1], workspace[p + 2]
    for start in range(0, replicate_count, _TILE):
        lane_count = min(_TILE, replicate_count - start)
        tile_singular = singular[start:]
        for i in range(p):
            for j in range(i + 1):
                source, entry = matrix[i, j, start:], workspace[i, j]
                for r in range(lane_count):
                    entry[r] = source[r]
        for k in range(pivot_count):
            diagonal = matrix[k, k, start:]
            pivot = pivots[k, start:]
            for r in range(lane_count):
                is_collinear = workspace[k, k, r] <= PIVOT_TOLERANCE * abs(diagonal[r])
                tile_singular[r] |= is_collinear
                pivot[r] = np.nan if is_collinear else workspace[k, k, r]
                inverse_pivot[0, r] = 1.0 / pivot[r]
            for i in range(p):
                entry = workspace[max(i, k), min(i, k)]
                for r in range(lane_count):
                    column[i, r] = -1.0 if i == k else entry[r]
                    ratio[i, r] = column[i, r] * inverse_pivot[0, r]
                    entry[r] = 0.0
            for i in range(p):
                for j in range(i + 1):
                    entry = workspace[i, j]
                    for r in range(lane_count):
                        entry[r] -= column[i, r] * ratio[j, r]
        for i in range(p):
            for j in range(p):
                destination, entry = swept[i, j, start:], workspace[max(i, j), min(i, j)]
                sign = -1.0 if max(i, j) < pivot_count else 1.0  # the symmetric sweep leaves -inv(A)
                for r in range(lane_count):
                    destination[r] = sign * entry[r]
    return swept, pivots, singular


def sweep(matrix: Array, count: int | None = None) -> SweepResult:
    """Sweep the first `count` rows, by default all, of the symmetric (p, p, replicate) `matrix`; see `SweepResult`.

    Only the lower triangle is read. A replicate is singular unless the swept block is numerically positive definite.
    """
    count = len(matrix) if count is None else int(count)
    if matrix.ndim != 3 or not 0 <= count <= matrix.shape[0] == matrix.shape[1]:
        raise ValueError(
            f"matrix must have shape (p, p, replicate) and count must be in [0, p], got {matrix.shape} and {count=}"
        )
    if prefers_lapack(count, matrix.shape[-1]):
        inverse, solution, residual, pivots, singular = solve_by_cholesky(matrix, count)
        swept = np.vstack([np.hstack([inverse.observations, solution.swapaxes(0, 1)]), np.hstack([solution, residual])])
    else:
        swept, pivots, singular = _sweep_matrices(as_readonly_float_array(matrix), count)
    return SweepResult(matrix=swept, pivots=pivots, singular=singular)


@kernel
def _add_weighted_columns(total: FloatArray, x: FloatArray, weights: FloatArray, centres: FloatArray) -> None:
    n, p, replicate_count = x.shape
    if replicate_count < 4:  # too few to pay for a loop over replicates inside the loop over columns
        for r in range(replicate_count):
            column = min(r, weights.shape[1] - 1)
            for i in range(n):
                value = total[i, r]
                for j in range(p):
                    value = fma(weights[j, column], x[i, j, r] - centres[j, column], value)
                total[i, r] = value
        return
    for i in range(n):
        row = total[i]
        for j in range(p):
            if weights.shape[1] == 1:
                weight, centre = weights[j, 0], centres[j, 0]
                for r in range(replicate_count):
                    row[r] = fma(weight, x[i, j, r] - centre, row[r])
            else:
                for r in range(replicate_count):
                    row[r] = fma(weights[j, r], x[i, j, r] - centres[j, r], row[r])


def add_combination(
    total: FloatArray, variables: Sequence[Array], weights: ArrayLike, centres: ArrayLike = 0.0
) -> FloatArray:
    """Add the sum of weight × (variable - centre) to (observation, replicate) `total`, and return the result.

    A NumPy array `total` is overwritten. `weights` and `centres` broadcast to (p, replicate), for the p columns of
    `variables`.
    """
    if basis := find_shared_basis(total, *variables):
        rows = add_combination(_get_rows(total).copy(), list(map(_get_rows, variables)), weights, centres)
        reduced: Any = ReducedArray(rows, basis)
        return reduced
    total = np.require(total, requirements=("C", "W"))
    arrays = _as_column_arrays([total, *variables])[1:]
    varies_by_replicate = np.broadcast(weights, centres).shape[-1:] not in ((), (1,))
    shape = (sum(array.shape[1] for array in arrays), total.shape[1] if varies_by_replicate else 1)
    weight_rows = as_readonly_float_array(np.full(shape, weights, float))
    centre_rows = as_readonly_float_array(np.full(shape, centres, float))
    first_column = 0
    for array in arrays:
        _add_weighted_columns(total, array, weight_rows[first_column:], centre_rows[first_column:])
        first_column += array.shape[1]
    return total


def stack_weights(*weights: float | Array) -> Array:
    """Stack one weight per variable for `add_combination`. A weight with a prior is a (replicate,) array."""
    return np.reshape(np.broadcast_arrays(*weights), (len(weights), -1))


class LeastSquaresFit(NamedTuple):
    """A least-squares fit with an intercept and p predictors.

    Attributes:
        slopes: The predictors' coefficients, (p, replicate).
        inverse: The inverse of the predictors' centred cross-products, (p, p, replicate).
        rss: The residual sum of squares, (replicate,).
        tss: The sum of squares about the outcome's mean, (replicate,).
        x_means: The predictors' means, (p, replicate).
        y_mean: The outcome's mean, (replicate,).
        n: The number of observations.
        singular: Whether the predictors are collinear, (replicate,).
    """

    slopes: FloatArray
    inverse: FloatArray
    rss: FloatArray
    tss: FloatArray
    x_means: FloatArray
    y_mean: FloatArray
    n: int
    singular: BoolArray

    @property
    def df(self) -> int:
        """The residual degrees of freedom."""
        return self.n - len(self.slopes) - 1

    @property
    def variance(self) -> FloatArray:
        """The residual variance, (replicate,). NaN if `df` is not positive."""
        return self.rss * (1 / self.df if self.df > 0 else np.nan)

    @property
    def covariance(self) -> FloatArray:
        """The covariance of the slopes, (p, p, replicate)."""
        return self.inverse * self.variance

    @property
    def failed(self) -> dict[str, BoolArray]:
        """The masks of failed replicates by reason, for `Estimate(failed=...)`."""
        if self.df > 0:
            return {SINGULAR: self.singular}
        return {NO_RESIDUAL_DF: np.ones_like(self.singular)}

    @property
    def magnitude(self) -> FloatArray:
        """The root sum of squares of the terms that make up the outcome, which sets its rounding error."""
        return np.sqrt(self.tss + self.n * (self.y_mean**2 + np.square(self.slopes * self.x_means).sum(axis=0)))

    def compute_slope_se(self, index: int) -> FloatArray:
        """Compute the standard error of `slopes[index]`."""
        return sqrt(self.inverse[index, index] * self.variance)

    def estimate_slope(self, index: int) -> tuple[FloatArray, FloatArray, int]:
        """Return the estimate, SE and df of `slopes[index]`."""
        return self.slopes[index], self.compute_slope_se(index), self.df

    def predict_mean(self, x: float | Array) -> tuple[FloatArray, FloatArray]:
        """Return the fitted value at `x`, which broadcasts to (p, replicate), and its variance over `variance`."""
        centred_x = x - self.x_means
        if isinstance(self.inverse, FactoredInverse):
            leverage = 1 / self.n + self.inverse.compute_quadratic_form(centred_x)
        else:
            leverage = 1 / self.n + np.einsum("ir,ijr,jr->r", centred_x, self.inverse, centred_x)
        return self.y_mean + (self.slopes * centred_x).sum(axis=0), leverage

    def compute_residuals(self, predictors: Sequence[Array], y: Array) -> FloatArray:
        """Compute the (observation, replicate) residuals of `y` on `predictors`."""
        return add_combination(y - self.y_mean, predictors, -self.slopes, self.x_means)


def _solve_normal_equations(predictors: Sequence[Array], y: Array) -> LeastSquaresFit:
    """Fit `y` on `predictors` from their cross-products. The error of RSS is about 1e-15 × TSS."""
    means, products = cross_products(*predictors, y)
    p = len(means) - 1
    inverse: Any
    if prefers_lapack(p, means.shape[-1]):
        inverse, solution, residual, _, singular = solve_by_cholesky(products, p)
    else:
        swept, _, singular = sweep(products, p)
        inverse, solution, residual = swept[:p, :p], swept[p:, :p], swept[p:, p:]
    return LeastSquaresFit(
        slopes=solution[0],
        inverse=inverse,
        rss=np.maximum(residual[0, 0], 0),
        tss=products[p, p],
        x_means=means[:p],
        y_mean=means[p],
        n=len(y),
        singular=singular,
    )


@share_within_block
def fit_least_squares(predictors: Sequence[Array], y: Array) -> LeastSquaresFit:
    """Regress (observation, replicate) `y` on an intercept and `predictors`."""
    if y.ndim != 2:
        raise ValueError(f"the outcome must have shape (observation, replicate), got {y.shape}")
    fit = _solve_normal_equations(predictors, y)
    needs_refinement = fit.rss < 1e-6 * fit.tss
    if not needs_refinement.any():
        return fit
    # The RSS of a nearly exact fit suffers cancellation. One step of iterative refinement restores the digits.
    correction = _solve_normal_equations(predictors, fit.compute_residuals(predictors, y))
    slopes = fit.slopes + np.where(needs_refinement, correction.slopes, 0.0)
    rss = np.where(needs_refinement, correction.rss, fit.rss)
    # In an exact fit, the residuals and the slopes that should be 0 are only rounding error.
    rounding_error = 1e-14 * fit.magnitude
    is_exact = needs_refinement & (rss < rounding_error**2)
    is_zero = is_exact & (np.abs(slopes) <= rounding_error * np.sqrt(np.abs(np.einsum("iir->ir", fit.inverse))))
    return fit._replace(slopes=np.where(is_zero, 0.0, slopes), rss=np.where(is_exact, 0.0, rss))

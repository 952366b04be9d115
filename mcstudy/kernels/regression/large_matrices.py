"""Cross-products and Cholesky solves in BLAS and LAPACK, for matrices too large for replicates as SIMD lanes."""

import functools
from typing import Any, NamedTuple, override

import numpy as np
lazy from scipy.linalg import lapack

from mcstudy.kernels.compilation.jit import Array, BoolArray, FloatArray
from mcstudy.kernels.statistics.deferred import DeferredArray

PIVOT_TOLERANCE = 1e-10  # a pivot this small, relative to its diagonal entry, has lost all but six digits
_MAX_SOLVE_COUNT = 4
_MIN_ORDER = 48
_MIN_NARROW_ORDER = 6  # for fewer replicates than fill the SIMD lanes


def prefers_blas_products(p: int, replicate_count: int) -> bool:
    """Return whether BLAS computes the cross-products of `p` variables faster than SIMD lanes of replicates do."""
    return p >= (_MIN_ORDER if replicate_count >= 8 else _MIN_NARROW_ORDER)


def prefers_lapack(order: int, replicate_count: int) -> bool:
    """Return whether LAPACK solves systems of this `order` faster than SIMD lanes of replicates do."""
    return order >= min(_MIN_ORDER, 16 + 2 * replicate_count)


def multiply_in_blas(arrays: list[FloatArray], is_reduced: bool) -> tuple[FloatArray, FloatArray]:
    """Compute `cross_products` of (observation, column, replicate) `arrays`, or of the rows of reduced ones."""
    n, _, replicate_count = arrays[0].shape
    origins = np.concatenate([array[0] for array in arrays]).T
    deviations = np.empty((replicate_count, n, origins.shape[1]))
    np.concatenate([array.transpose(2, 0, 1) for array in arrays], axis=2, out=deviations)
    deviations -= origins[:, None]  # exactly 0 for constant data
    if not is_reduced:
        offsets = np.full(n, 1 / n) @ deviations
        deviations -= offsets[:, None]
        origins = origins + offsets
    return np.ascontiguousarray(origins.T), (deviations.mT @ deviations).T


class FactoredInverse(DeferredArray):
    """The (p, p, replicate) inverses of matrices, given as (replicate, p, p) upper Cholesky `factors`.

    A quadratic form, or one of the first few diagonal entries that are read, costs only a triangular solve.
    """

    def __init__(self, factors: FloatArray) -> None:
        self.shape = (*factors.shape[1:], len(factors))
        self._factors = factors
        self._solve_count = 0

    @functools.cached_property
    def _inverse_factors(self) -> FloatArray:
        return np.array([lapack.dtrtri(factor.T, lower=True)[0].T for factor in self._factors])

    @functools.cached_property
    def _diagonal(self) -> FloatArray:
        return np.einsum("rij,rij->ir", self._inverse_factors, self._inverse_factors)

    @override
    def _compute_observations(self) -> FloatArray:
        return (self._inverse_factors @ self._inverse_factors.mT).T

    def compute_quadratic_form(self, x: Array) -> FloatArray:
        """Compute x' inv(A) x for each replicate of (p, replicate) `x`."""
        solutions = [lapack.dtrtrs(factor.T, x[:, r], lower=True)[0] for r, factor in enumerate(self._factors)]
        return np.square(solutions).sum(axis=1)

    @override
    def __getitem__(self, key: Any) -> Any:
        if not (type(key) is tuple and len(key) == 2 and type(key[0]) is type(key[1]) is int and key[0] == key[1]):
            return self.observations[key]
        self._solve_count += 1
        if self._solve_count > _MAX_SOLVE_COUNT:
            return self._diagonal[key[0]]
        unit_vectors = np.zeros(self.shape[1:])
        unit_vectors[key[0]] = 1.0
        return self.compute_quadratic_form(unit_vectors)


class CholeskySolution(NamedTuple):
    """The parts of a `SweepResult` for [[A, B], [B', C]], with the replicate last. They are NaN where A is singular."""

    inverse: FactoredInverse
    solution: FloatArray  # B' inv(A)
    residual: FloatArray  # C - B' inv(A) B
    pivots: FloatArray
    singular: BoolArray


def solve_by_cholesky(matrix: Array, count: int) -> CholeskySolution:
    """Factorise the first `count` rows of the symmetric (p, p, replicate) `matrix`. Only its lower triangle is read."""
    p, _, replicate_count = matrix.shape
    factors = np.empty((replicate_count, count, count))
    solution = np.full((p - count, count, replicate_count), np.nan)
    residual = np.full((p - count, p - count, replicate_count), np.nan)
    pivots = np.full((count, replicate_count), np.nan)
    singular = np.zeros(replicate_count, bool)
    for r in range(replicate_count):
        entries = matrix[..., r]
        factor = factors[r].T  # in Fortran order, so that LAPACK works in place
        factor[...] = entries[:count, :count]
        failed_pivot = lapack.dpotrf(factor, lower=True, overwrite_a=True)[1]
        squares = np.diagonal(factor) ** 2
        is_collinear = squares <= PIVOT_TOLERANCE * np.abs(np.diagonal(entries)[:count])
        if failed_pivot:
            is_collinear[failed_pivot - 1] = True
        singular[r] = is_collinear.any()
        valid_count = is_collinear.argmax() if singular[r] else count
        pivots[:valid_count, r] = squares[:valid_count]
        if singular[r]:
            factor[...] = np.nan
        elif count < p:
            whitened = lapack.dtrtrs(factor, entries[count:, :count].T, lower=True)[0]
            solution[..., r] = lapack.dtrtrs(factor, whitened, lower=True, trans=1)[0].T
            remainder = np.tril(entries[count:, count:])
            residual[..., r] = remainder + np.tril(remainder, -1).T - whitened.T @ whitened
    return CholeskySolution(FactoredInverse(factors), solution, residual, pivots, singular)

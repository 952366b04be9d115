"""Critical values, so that no special function is called per replicate.

Where the degrees of freedom vary among replicates, each critical value is approximated by a polynomial in 1/df.
Chi-square's, which grows with df, is df times a polynomial in 1/√df. Each fit is checked against SciPy, and its
interval is bisected until the error is within tolerance.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from mcstudy.kernels.compilation.jit import (
    Array,
    FloatArray,
    IntArray,
    allocate_aligned,
    as_readonly_float_array,
    inline,
    kernel,
)
from mcstudy.kernels.special.elementary import evaluate_polynomial, sqrt

F32 = np.float32
_TILE = 512
_GRID_SIZE = 64  # intervals of the polynomial's argument end on multiples of 1/64, so that cells share fits
_RELATIVE_TOLERANCE = 3e-10
_CHEBYSHEV_NODES = np.cos(np.pi * (np.arange(8) + 0.5) / 8)
_VALIDATION_POINTS = np.cos(np.pi * np.arange(0.25, 8) / 8)
_INVERSE_VANDERMONDE = np.linalg.inv(np.vander(_CHEBYSHEV_NODES))


class _Family(NamedTuple):
    """A survival function and its inverse. Each takes a value, the df and F's numerator df."""

    sf: Callable[[Any, Any, Any], Any]
    isf: Callable[[Any, Any, Any], Any]


# A "low" family is the distribution of the negated statistic, which turns a lower tail into an upper tail.
_FAMILIES = {
    "t": _Family(
        sf=lambda x, df, _: special.stdtr(df, -x),
        isf=lambda q, df, _: -special.stdtrit(df, q),
    ),
    "chi_square": _Family(
        sf=lambda x, df, _: special.chdtrc(df, np.maximum(x, 0)),
        isf=lambda q, df, _: special.chdtri(df, q),
    ),
    "low chi_square": _Family(
        sf=lambda x, df, _: special.chdtr(df, -x),
        isf=lambda q, df, _: -2 * special.gammaincinv(df / 2, q),
    ),
    "f": _Family(
        sf=lambda x, df, numerator_df: special.fdtrc(numerator_df, df, np.maximum(x, 0)),
        isf=lambda q, df, numerator_df: 1 / special.fdtri(df, numerator_df, q),
    ),
    "low f": _Family(
        sf=lambda x, df, numerator_df: special.fdtr(numerator_df, df, -x),
        isf=lambda q, df, numerator_df: -special.fdtri(numerator_df, df, q),
    ),
    "low uniform": _Family(
        sf=lambda x, df, _: -x,
        isf=lambda q, df, _: -q,
    ),
}


class NullDistribution(NamedTuple):
    """The distribution of a test statistic, apart from the df, which may vary among replicates.

    Attributes:
        family: The name of the distribution family.
        shape_parameter: The parameter that all replicates share, such as the numerator df of F.
    """

    family: str
    shape_parameter: float = 0.0

    def sf(self, x: Any, df: Any) -> Any:
        """Compute the survival function P(X >= x). `x` and `df` are scalars or arrays that broadcast."""
        return _FAMILIES[self.family].sf(x, df, self.shape_parameter)

    def isf(self, probability: Any, df: Any) -> Any:
        """Compute the inverse survival function. `probability` and `df` are scalars or arrays that broadcast."""
        return _FAMILIES[self.family].isf(probability, df, self.shape_parameter)

    @property
    def scales_with_df(self) -> bool:
        """Whether critical values grow in proportion to df."""
        return self.family.endswith("chi_square")

    def transform_df(self, df: FloatArray) -> FloatArray:
        """Map `df` to the argument of the polynomial approximation: 1/√df for chi-square, otherwise 1/df."""
        return 1 / (sqrt(df) if self.scales_with_df else df)


T_DISTRIBUTION = NullDistribution("t")
_NEGATED_UNIFORM = NullDistribution("low uniform")


@functools.lru_cache(maxsize=4096)
def _compute_exact_critical_values(
    distribution: NullDistribution, probabilities: tuple[float, ...], df: float
) -> FloatArray:
    return as_readonly_float_array(distribution.isf(np.array(probabilities), df))


@functools.lru_cache(maxsize=4096)
def _fit_polynomials(
    distribution: NullDistribution, probabilities: tuple[float, ...], low: int, high: int
) -> FloatArray | None:
    """Fit the critical values for transformed df from `low / _GRID_SIZE` to `high / _GRID_SIZE`.

    Returns:
        A row per probability: 8 coefficients, then the slope and offset that map the interval to [-1, 1]. None if
        the error exceeds the tolerance.
    """
    midpoint = (high + low) / (2 * _GRID_SIZE)
    half_width = (high - low) / (2 * _GRID_SIZE)

    def compute_exact_values(points: FloatArray) -> FloatArray:
        df = (midpoint + half_width * points) ** (-2 if distribution.scales_with_df else -1)
        return distribution.isf(np.array(probabilities)[:, None], df) / (df if distribution.scales_with_df else 1)

    coefficients = compute_exact_values(_CHEBYSHEV_NODES) @ _INVERSE_VANDERMONDE.T
    exact_values = compute_exact_values(_VALIDATION_POINTS)
    errors = np.abs(coefficients @ np.vander(_VALIDATION_POINTS).T - exact_values)
    if not np.all(errors <= _RELATIVE_TOLERANCE * np.abs(exact_values) + 1e-14):
        return None
    slope_and_offset = np.tile([1 / half_width, -midpoint / half_width], (len(probabilities), 1))
    return as_readonly_float_array(np.column_stack([coefficients, slope_and_offset]))


def _partition_by_fit(
    distribution: NullDistribution, probabilities: tuple[float, ...], transformed_df: FloatArray
) -> Iterator[tuple[slice | IntArray, FloatArray | None]]:
    """Yield (indices, fit) for subsets of the replicates. `fit` is None where no polynomial is accurate enough."""
    minimum = np.fmin.reduce(transformed_df)
    maximum = np.fmax.reduce(transformed_df)
    if not 0 <= minimum <= maximum:
        yield slice(None), None
        return
    low = int(min(minimum, 2) * _GRID_SIZE)
    high = max(math.ceil(min(maximum, 2) * _GRID_SIZE), low + 1)
    fit = _fit_polynomials(distribution, probabilities, low, high) if high <= _GRID_SIZE else None
    if fit is not None or high == low + 1:
        yield slice(None), fit
        return
    in_lower_half = transformed_df <= (low + high) // 2 / _GRID_SIZE
    for half_indices in (np.flatnonzero(in_lower_half), np.flatnonzero(~in_lower_half)):
        for indices, fit in _partition_by_fit(distribution, probabilities, transformed_df[half_indices]):
            yield half_indices[indices], fit


@inline
def _get_coefficients(row: FloatArray) -> tuple[float, ...]:
    return row[0], row[1], row[2], row[3], row[4], row[5], row[6], row[7]


@kernel
def _evaluate_fit(fit: FloatArray, transformed_df: FloatArray) -> FloatArray:
    out = allocate_aligned(len(transformed_df))
    coefficients = _get_coefficients(fit[0])
    slope, offset = fit[0, 8], fit[0, 9]
    for r in range(len(out)):
        out[r] = evaluate_polynomial(coefficients, slope * transformed_df[r] + offset)
    return out


@inline
def _count_above_cubic(statistic: Array, points: Array, count: int, row: FloatArray) -> int:
    """Count the float32 `statistic` values above the fit `row` at `points`, or return -1 if one is too close to tell.

    Single precision and four of the eight terms decide nearly every tile, at a quarter of the cost.
    """
    a, b, c, d = F32(row[4]), F32(row[5]), F32(row[6]), F32(row[7])
    truncation_error = abs(row[0]) + abs(row[1]) + abs(row[2]) + abs(row[3])
    margin = F32(1.01 * truncation_error + 1e-6 * (abs(row[4]) + abs(row[5]) + abs(row[6]) + abs(row[7])) + 1e-30)
    above_count = not_below_count = np.int32(0)
    for r in range(count):
        x = points[r]
        excess = statistic[r] - (((a * x + b) * x + c) * x + d)
        above_count = np.int32(above_count + (excess > margin))
        not_below_count = np.int32(not_below_count + (excess >= -margin))
    return int(above_count) if above_count == not_below_count else -1


@kernel(reorder_sums=True)
def _accumulate_above_fit(
    out: FloatArray, statistic: FloatArray, weights: FloatArray, fit: FloatArray, transformed_df: FloatArray
) -> None:
    slope, offset = fit[0, 8], fit[0, 9]
    single_statistics, single_points = np.empty(_TILE, F32), np.empty(_TILE, F32)
    for start in range(0, len(statistic), _TILE):
        tile = statistic[start : start + _TILE]
        tile_weights, tile_df = weights[start:], transformed_df[start:]
        weighted_count = 0
        for r in range(len(tile)):
            single_statistics[r], single_points[r] = tile[r], slope * tile_df[r] + offset
            weighted_count += tile_weights[r] != 1.0
        for k in range(len(fit)):
            count = -1 if weighted_count else _count_above_cubic(single_statistics, single_points, len(tile), fit[k])
            total = float(max(count, 0))
            coefficients = _get_coefficients(fit[k])
            for r in range(len(tile) if count < 0 else 0):
                critical_value = evaluate_polynomial(coefficients, slope * tile_df[r] + offset)
                total += tile_weights[r] if tile[r] >= critical_value else 0.0
            out[k] += total


@kernel(reorder_sums=True)
def _accumulate_above_values(
    out: FloatArray, statistic: FloatArray, weights: FloatArray, critical_values: FloatArray
) -> None:
    last = len(critical_values) - 1
    for start in range(0, len(statistic), 4 * _TILE):
        tile, tile_weights = statistic[start : start + 4 * _TILE], weights[start:]
        weighted_count = 0
        for r in range(len(tile)):
            weighted_count += tile_weights[r] != 1.0
        for k in range(0, len(critical_values), 3):  # three critical values share each load
            a, b, c = critical_values[k], critical_values[min(k + 1, last)], critical_values[min(k + 2, last)]
            count_a = count_b = count_c = 0
            for r in range(0 if weighted_count else len(tile)):
                count_a += tile[r] >= a
                count_b += tile[r] >= b
                count_c += tile[r] >= c
            above_a, above_b, above_c = float(count_a), float(count_b), float(count_c)
            for r in range(len(tile) if weighted_count else 0):
                weight = tile_weights[r]
                above_a += weight if tile[r] >= a else 0.0
                above_b += weight if tile[r] >= b else 0.0
                above_c += weight if tile[r] >= c else 0.0
            out[k] += above_a
            if k + 1 <= last:
                out[k + 1] += above_b
            if k + 2 <= last:
                out[k + 2] += above_c


def compute_critical_value(distribution: NullDistribution, probability: float, df: float | FloatArray) -> Any:
    """Compute the value whose upper-tail area is `probability`. The result is a scalar or an array, like `df`."""
    if not isinstance(df, np.ndarray) or df.ndim == 0:
        return _compute_exact_critical_values(distribution, (probability,), float(df))[0]
    if not df.size:
        return np.empty(df.shape)
    flat_df = df.ravel()
    transformed_df = distribution.transform_df(flat_df)
    out = np.empty(df.size)
    for indices, fit in _partition_by_fit(distribution, (probability,), transformed_df):
        if fit is None:
            out[indices] = distribution.isf(probability, flat_df[indices])
        else:
            values = _evaluate_fit(fit, as_readonly_float_array(transformed_df[indices]))
            if distribution.scales_with_df:
                values *= flat_df[indices]
            if isinstance(indices, slice):  # one fit covers every replicate
                return values.reshape(df.shape)
            out[indices] = values
    return out.reshape(df.shape)


def accumulate_rejections(
    out: FloatArray,
    distribution: NullDistribution,
    probabilities: tuple[float, ...],
    statistic: FloatArray,
    df: float | FloatArray,
    weights: FloatArray,
) -> None:
    """Add to `out[k]` the total weight of the replicates whose upper-tail area is at most `probabilities[k]`.

    `statistic` and `weights` have shape (replicate,), as does `df` unless it is a scalar.
    """
    if not isinstance(df, np.ndarray):
        critical_values = _compute_exact_critical_values(distribution, probabilities, float(df))
        _accumulate_above_values(
            out, as_readonly_float_array(statistic), as_readonly_float_array(weights), critical_values
        )
        return
    transformed_df = distribution.transform_df(df)
    scaled_statistic = statistic / df if distribution.scales_with_df else statistic
    for indices, fit in _partition_by_fit(distribution, probabilities, transformed_df):
        if fit is None:
            tail_areas = distribution.sf(statistic[indices], df[indices])
            accumulate_rejections(out, _NEGATED_UNIFORM, probabilities, -tail_areas, 0.0, weights[indices])
        else:
            _accumulate_above_fit(
                out,
                as_readonly_float_array(scaled_statistic[indices]),
                as_readonly_float_array(weights[indices]),
                fit,
                as_readonly_float_array(transformed_df[indices]),
            )


def t_critical(level: float, df: float | FloatArray = math.inf) -> Any:
    """Compute the multiplier of an SE for a two-sided interval at `level`. The default `df` gives the normal's."""
    return compute_critical_value(T_DISTRIBUTION, (1 - level) / 2, df)


def chi_square_critical(level: float, df: float | FloatArray) -> tuple[Any, Any]:
    """Compute the lower and upper chi-square quantiles of the equal-tailed interval with probability `level`."""
    tail_probability = (1 - level) / 2
    lower = -compute_critical_value(NullDistribution("low chi_square"), tail_probability, df)
    upper = compute_critical_value(NullDistribution("chi_square"), tail_probability, df)
    return lower, upper


def f_critical(level: float, top_df: float, bottom_df: float | FloatArray) -> tuple[Any, Any]:
    """Compute the lower and upper F quantiles of the equal-tailed interval with probability `level`.

    `top_df` is the numerator df, a scalar. `bottom_df` is the denominator df, a scalar or an array.
    """
    tail_probability = (1 - level) / 2
    lower = -compute_critical_value(NullDistribution("low f", top_df), tail_probability, bottom_df)
    upper = compute_critical_value(NullDistribution("f", top_df), tail_probability, bottom_df)
    return lower, upper

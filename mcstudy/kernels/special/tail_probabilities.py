"""Survival functions as piecewise polynomials, for methods that need the p value itself in every replicate."""

import functools
from collections.abc import Callable

import numpy as np
from scipy import special

from mcstudy.kernels.compilation.jit import FloatArray, allocate_aligned, as_readonly_float_array, inline, kernel
from mcstudy.kernels.special.elementary import compute_exp, evaluate_polynomial

_TABLE_LIMIT = 32.0  # the normal survival function is 1e-224 here
_INTERVALS_PER_UNIT = 8
_CHEBYSHEV_NODES = (1 + np.cos(np.pi * (np.arange(8) + 0.5) / 8)) / 2


def tabulate_log_sf(sf: Callable[[FloatArray], FloatArray]) -> FloatArray:
    """Fit a polynomial to ln `sf` on each interval from 0 to `_TABLE_LIMIT`. Returns (interval, 8) coefficients."""
    points = (np.arange(_TABLE_LIMIT * _INTERVALS_PER_UNIT) + _CHEBYSHEV_NODES[:, None]) / _INTERVALS_PER_UNIT
    return as_readonly_float_array(np.linalg.solve(np.vander(_CHEBYSHEV_NODES), np.log(sf(points))).T)


@inline
def interpolate_log_sf(table: FloatArray, x: float) -> float:
    """Evaluate a `table` from `tabulate_log_sf` at `x`. The result is -inf outside [0, `_TABLE_LIMIT`) and for NaN."""
    in_range = (x >= 0.0) & (x < _TABLE_LIMIT)
    position = x * _INTERVALS_PER_UNIT if in_range else 0.0
    i = np.uint64(position)
    row = table[i, 0], table[i, 1], table[i, 2], table[i, 3], table[i, 4], table[i, 5], table[i, 6], table[i, 7]
    value = evaluate_polynomial(row, position - i)
    return value if in_range else -np.inf


@kernel
def _interpolate_symmetric_sf(table: FloatArray, x: FloatArray) -> FloatArray:
    out = allocate_aligned(len(x))
    for r in range(len(x)):
        tail_area = compute_exp(interpolate_log_sf(table, abs(x[r])))
        out[r] = tail_area if x[r] >= 0.0 else 1.0 - tail_area
    return out


@functools.lru_cache(maxsize=64)
def _tabulate_t(df: float) -> FloatArray:
    return tabulate_log_sf(lambda t: special.stdtr(df, -t))


def compute_t_sf(t: FloatArray, df: float) -> FloatArray:
    """Compute P(T >= t) for `t` of any shape and a scalar `df`, with a relative error of about 1e-11."""
    flat_t = as_readonly_float_array(t).ravel()
    tail_areas = _interpolate_symmetric_sf(_tabulate_t(float(df)), flat_t)
    out_of_range = np.flatnonzero(~((flat_t > -_TABLE_LIMIT) & (flat_t < _TABLE_LIMIT)))
    tail_areas[out_of_range] = special.stdtr(df, -flat_t[out_of_range])
    return tail_areas.reshape(t.shape)

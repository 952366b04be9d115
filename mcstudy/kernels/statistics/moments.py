"""Means, variances and counts along the first axis."""

import numpy as np

from mcstudy.kernels.compilation.intrinsics import fma
from mcstudy.kernels.compilation.jit import (
    TILE,
    Array,
    FloatArray,
    IntArray,
    allocate_aligned,
    as_readonly_float_array,
    get_tile_range,
    kernel,
)
from mcstudy.kernels.statistics.deferred import DeferredArray, ReducedArray
from mcstudy.kernels.statistics.sharing import share_within_block


@kernel
def compute_mean_variance(y: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Compute `mean_variance` of non-empty, contiguous (observation, replicate) `y`, inside or outside a kernel."""
    n, replicate_count = y.shape
    total = allocate_aligned(replicate_count)
    squares = allocate_aligned(replicate_count)
    for r in range(replicate_count):
        total[r] = squares[r] = 0.0
    # One pass about the first observation: as accurate as two for any mean, and exactly 0 for constant data.
    origin = y[0]
    for i in range(1, n - 3, 4):
        y0, y1, y2, y3 = y[i], y[i + 1], y[i + 2], y[i + 3]
        for r in range(replicate_count):
            a, b, c, d = y0[r] - origin[r], y1[r] - origin[r], y2[r] - origin[r], y3[r] - origin[r]
            total[r] += (a + b) + (c + d)
            squares[r] += fma(a, a, b * b) + fma(c, c, d * d)
    for i in range(n - (n - 1) % 4, n):
        row = y[i]
        for r in range(replicate_count):
            a = row[r] - origin[r]
            total[r] += a
            squares[r] += a * a
    inverse_df = 1.0 / (n - 1)
    for r in range(replicate_count):  # the sums become the variance and the mean, in place
        offset = total[r] / n
        squares[r] = abs(squares[r] - offset * total[r]) * inverse_df
        total[r] = origin[r] + offset
    return total, squares


@kernel
def _compute_reduced_moments(rows: FloatArray, sizes: IntArray) -> tuple[FloatArray, FloatArray]:
    """Compute the mean and the variance of a `ReducedArray` from its `rows`, merging one stratum at a time."""
    replicate_count = rows.shape[1]
    row_count = len(rows) // len(sizes)
    means = allocate_aligned(replicate_count)
    variances = allocate_aligned(replicate_count)
    inverse_df = 1.0 / (sizes.sum() - 1)
    merged_size = 0
    for stratum, size in enumerate(sizes):
        origin = rows[stratum * row_count]
        if merged_size:
            fraction = size / (merged_size + size)
            for r in range(replicate_count):
                deviation = origin[r] - means[r]
                means[r] += fraction * deviation
                variances[r] += merged_size * fraction * inverse_df * deviation * deviation
        else:
            for r in range(replicate_count):
                means[r], variances[r] = origin[r], 0.0
        for j in range(1, row_count):
            row = rows[stratum * row_count + j]
            for r in range(replicate_count):
                coordinate = row[r] - origin[r]
                variances[r] = fma(coordinate * inverse_df, coordinate, variances[r])
        merged_size += size
    return means, variances


@share_within_block
def mean_variance(y: Array) -> tuple[FloatArray, FloatArray]:
    """Compute the mean and the n - 1 variance along the first axis of (observation, ..., replicate) `y`."""
    if len(y) == 0:
        return np.full(y.shape[1:], np.nan), np.full(y.shape[1:], np.nan)
    if isinstance(y, ReducedArray):
        rows = as_readonly_float_array(y.rows).reshape(len(y.rows), -1)
        means, variances = _compute_reduced_moments(rows, y.basis.sizes)
        return means.reshape(y.shape[1:]), variances.reshape(y.shape[1:])
    if isinstance(y, DeferredArray) and (moments := y.compute_moments()):
        return moments
    if y.ndim == 2:
        return compute_mean_variance(as_readonly_float_array(y))
    means, variances = compute_mean_variance(as_readonly_float_array(y).reshape(len(y), -1))
    return means.reshape(y.shape[1:]), variances.reshape(y.shape[1:])


def mean(y: Array) -> FloatArray:
    """Compute the mean along the first axis of (observation, ..., replicate) `y`."""
    return mean_variance(y)[0]


@kernel
def _count_in_interval(y: FloatArray, low: FloatArray, high: FloatArray) -> FloatArray:
    counts = np.zeros(y.shape[1])
    for start in range(0, len(counts), TILE):
        for i in range(len(y)):
            for r in get_tile_range(start, len(counts)):
                counts[r] += 1.0 if (low[r] <= y[i, r]) & (y[i, r] <= high[r]) else 0.0
    return counts


def count_within(y: Array, low: float | Array, high: float | Array) -> FloatArray:
    """Count the values of (observation, replicate) `y` in [`low`, `high`]. The bounds broadcast to (replicate,)."""
    bounds = (as_readonly_float_array(np.broadcast_to(bound, y.shape[1])) for bound in (low, high))
    return _count_in_interval(as_readonly_float_array(y), *bounds)

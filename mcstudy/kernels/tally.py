"""Mergeable summary statistics of replicates.

A tally is a vector: sums, then maxima, then pairs, then averages. An average is (weight, mean, sum of squared
deviations). A pair is (weight, two means, and the central co-moments in POWERS). Moments are central and merged
pairwise (Pébay 2008), because raw power sums suffer catastrophic cancellation when the mean is large. Stored results
depend on this order.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mcstudy.kernels.compilation.jit import FloatArray, IntArray, allocate_aligned, inline, kernel

POWERS = ((2, 0), (1, 1), (0, 2), (3, 0), (2, 1), (1, 2), (0, 3), (4, 0), (2, 2), (0, 4))
PAIR_SIZE = 3 + len(POWERS)
AVERAGE_SIZE = 3
# Indices within a pair. The co-moments are in the order of POWERS.
_WEIGHT, _X_MEAN, _Y_MEAN, _XX, _XY, _YY, _XXX, _XXY, _XYY, _YYY, _XXXX, _XXYY, _YYYY = range(PAIR_SIZE)
# Indices within an average, after _WEIGHT.
_MEAN, _SQUARES = 1, 2


class TallyLayout(NamedTuple):
    """The number of statistics of each kind in a tally."""

    sums: int = 0
    maxima: int = 0
    pairs: int = 0
    averages: int = 0

    @property
    def size(self) -> int:
        """The number of floats in a tally."""
        return self.sums + self.maxima + self.pairs * PAIR_SIZE + self.averages * AVERAGE_SIZE


@inline
def merge_average(average: FloatArray, weight: float, mean: float, squares: float) -> None:
    """Merge into `average` values with total `weight`, `mean` and sum of squared deviations `squares`."""
    if weight > 0.0:
        total_weight = average[_WEIGHT] + weight
        delta = mean - average[_MEAN]
        average[_SQUARES] += squares + (
            delta * delta * average[_WEIGHT] * weight / total_weight if average[_WEIGHT] > 0.0 else 0.0
        )
        average[_MEAN] += delta * (weight / total_weight)
        average[_WEIGHT] = total_weight


@kernel
def _recentre_pair(pair: FloatArray, x_mean: float, y_mean: float) -> None:
    """Convert the co-moments of `pair`, in place, to moments about `x_mean` and `y_mean`, by the binomial theorem."""
    w = pair[_WEIGHT]
    a, b = pair[_X_MEAN] - x_mean, pair[_Y_MEAN] - y_mean
    xx, xy, yy = pair[_XX], pair[_XY], pair[_YY]
    xxx, xxy, xyy, yyy = pair[_XXX], pair[_XXY], pair[_XYY], pair[_YYY]
    pair[_X_MEAN], pair[_Y_MEAN] = x_mean, y_mean
    pair[_XX] += w * a * a
    pair[_XY] += w * a * b
    pair[_YY] += w * b * b
    pair[_XXX] += a * (3 * xx + w * a * a)
    pair[_XXY] += b * xx + a * (2 * xy + w * a * b)
    pair[_XYY] += a * yy + b * (2 * xy + w * a * b)
    pair[_YYY] += b * (3 * yy + w * b * b)
    pair[_XXXX] += a * (4 * xxx + a * (6 * xx + w * a * a))
    pair[_XXYY] += 2 * (b * xxy + a * xyy) + b * b * xx + a * a * yy + a * b * (4 * xy + w * a * b)
    pair[_YYYY] += b * (4 * yyy + b * (6 * yy + w * b * b))


@kernel
def _merge_pair(target: FloatArray, source: FloatArray) -> None:
    """Merge the pair `source` into the pair `target`. `source` is overwritten."""
    if source[_WEIGHT] > 0.0:
        if target[_WEIGHT] > 0.0:
            fraction = source[_WEIGHT] / (target[_WEIGHT] + source[_WEIGHT])
            x_mean = target[_X_MEAN] + (source[_X_MEAN] - target[_X_MEAN]) * fraction
            y_mean = target[_Y_MEAN] + (source[_Y_MEAN] - target[_Y_MEAN]) * fraction
            _recentre_pair(target, x_mean, y_mean)
            _recentre_pair(source, x_mean, y_mean)
        target[_WEIGHT] += source[_WEIGHT]
        target[_X_MEAN], target[_Y_MEAN] = source[_X_MEAN], source[_Y_MEAN]
        for i in range(_XX, PAIR_SIZE):
            target[i] += source[i]


@kernel
def _merge_rows(
    totals: FloatArray, group_indices: IntArray, tallies: FloatArray, sum_count: int, max_count: int, pair_count: int
) -> None:
    """Merge each `tallies[row]` into `totals[group_indices[row]]`. `tallies` is overwritten."""
    averages_start = sum_count + max_count + pair_count * PAIR_SIZE
    for row in range(len(tallies)):
        total, tally = totals[group_indices[row]], tallies[row]
        for i in range(sum_count):
            total[i] += tally[i]
        for i in range(sum_count, sum_count + max_count):
            total[i] = np.maximum(total[i], tally[i])
        for i in range(sum_count + max_count, averages_start, PAIR_SIZE):
            _merge_pair(total[i:], tally[i:])
        for i in range(averages_start, len(tally), AVERAGE_SIZE):
            merge_average(total[i:], tally[i + _WEIGHT], tally[i + _MEAN], tally[i + _SQUARES])


def merge_tallies(layout: TallyLayout, group_indices: ArrayLike, group_count: int, tallies: ArrayLike) -> FloatArray:
    """Merge the rows of `tallies` by their `group_indices`, into an array of shape (group_count, layout.size)."""
    totals = np.zeros((group_count, layout.size))
    indices = np.array(group_indices, dtype=np.int64)
    _merge_rows(totals, indices, np.array(tallies, dtype=float, order="C"), layout.sums, layout.maxima, layout.pairs)
    return totals


@inline
def subtract_strictly(a: float, b: float) -> float:
    """Compute a - b without reassociation, so that a kernel with `reorder_sums` still subtracts before it sums."""
    return a - b


@inline
def _apply_power(y: float, squared: bool) -> float:
    return y * (y if squared else 1.0)


@kernel(reorder_sums=True)
def add_average(average: FloatArray, x: FloatArray, weights: FloatArray) -> None:
    """Add the non-empty (replicate,) values `x`, with positive `weights`, to `average`."""
    weight = total = squares = 0.0
    origin = x[0]
    for r in range(len(x)):
        weight += weights[r]
        total += weights[r] * subtract_strictly(x[r], origin)
    mean = origin + total / weight
    for r in range(len(x)):
        squares += weights[r] * subtract_strictly(x[r], mean) ** 2
    merge_average(average, weight, mean, squares)


def add_rate(average: FloatArray, weight: float, event_weight: float) -> None:
    """Add 0/1 values to `average`, given their total `weight` and the total `event_weight` of the ones."""
    if weight:
        total_weight = average[_WEIGHT] + weight
        rate = (average[_WEIGHT] * average[_MEAN] + event_weight) / total_weight
        average[:] = total_weight, rate, total_weight * rate * (1 - rate)


@kernel(reorder_sums=True)
def add_pair(
    pair: FloatArray, x: FloatArray, x_origin: float, y: FloatArray, squared: bool, weights: FloatArray
) -> None:
    """Add the values (x - x_origin, y), or (x - x_origin, y²) if `squared`, to `pair`.

    `x`, `y` and `weights` have shape (replicate,) and are not empty. `weights` are positive.
    """
    weight = x_total = y_total = 0.0
    x_first, y_first = x[0], _apply_power(y[0], squared)
    for r in range(len(x)):
        weight += weights[r]
        x_total += weights[r] * subtract_strictly(x[r], x_first)
        y_total += weights[r] * subtract_strictly(_apply_power(y[r], squared), y_first)
    x_offset = x_total / weight
    y_mean = y_first + y_total / weight
    xx = xy = yy = xxx = xxy = xyy = yyy = xxxx = xxyy = yyyy = 0.0
    for r in range(len(x)):
        a = subtract_strictly(subtract_strictly(x[r], x_first), x_offset)
        b = subtract_strictly(_apply_power(y[r], squared), y_mean)
        waa, wbb = weights[r] * a * a, weights[r] * b * b
        xx += waa
        xy += weights[r] * a * b
        yy += wbb
        xxx += waa * a
        xxy += waa * b
        xyy += wbb * a
        yyy += wbb * b
        xxxx += waa * a * a
        xxyy += waa * b * b
        yyyy += wbb * b * b
    block = np.empty(PAIR_SIZE)
    block[_WEIGHT], block[_X_MEAN], block[_Y_MEAN] = weight, subtract_strictly(x_first, x_origin) + x_offset, y_mean
    block[_XX], block[_XY], block[_YY] = xx, xy, yy
    block[_XXX], block[_XXY], block[_XYY], block[_YYY] = xxx, xxy, xyy, yyy
    block[_XXXX], block[_XXYY], block[_YYYY] = xxxx, xxyy, yyyy
    _merge_pair(pair, block)


@kernel(reorder_sums=True)
def add_intervals(
    misses: FloatArray,
    width_average: FloatArray,
    lower: FloatArray,
    upper: FloatArray,
    min_truth: float,
    max_truth: float,
    weights: FloatArray,
) -> None:
    """Add the non-empty (replicate,) intervals [`lower`, `upper`], with positive `weights`, to a tally.

    `misses[0]` gains the weight of the intervals entirely below `min_truth`, and `misses[1]` of those entirely above
    `max_truth`. The widths are added to `width_average`.
    """
    below = above = 0.0
    widths = allocate_aligned(len(lower))
    for r in range(len(lower)):
        below += weights[r] if upper[r] < min_truth else 0.0
        above += weights[r] if lower[r] > max_truth else 0.0
        widths[r] = upper[r] - lower[r]
    misses[0] += below
    misses[1] += above
    add_average(width_average, widths, weights)


@kernel
def count_outside(x: FloatArray, low: float, high: float) -> int:
    """Count the values of the flat array `x` that are NaN or outside [`low`, `high`]."""
    inside_count = 0
    for r in range(len(x)):
        inside_count += (x[r] >= low) & (x[r] <= high)
    return len(x) - inside_count

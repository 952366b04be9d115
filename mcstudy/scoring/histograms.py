"""Mergeable histograms of bounded size, for the measures that moments do not determine.

A histogram is an array of shape (bin, BIN_SIZE), in ascending order. Two values share a bin if their floats agree in
all but the last k bits, where k is the smallest number that leaves at most MAX_BINS bins. That depends on the values
alone, so a merged histogram is the same however the values were split. Up to MAX_BINS distinct values are held exactly,
and bins are narrowest near 0.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from mcstudy.kernels.compilation.jit import Array, FloatArray, IntArray

MAX_BINS = 2048
# The stored columns: a bin's extreme values, its total weight, and the weight of the values equal to each extreme.
BIN_SIZE = 5
_MINIMUM, _MAXIMUM, _WEIGHT, _MINIMUM_WEIGHT, _MAXIMUM_WEIGHT = range(BIN_SIZE)
_PROBABILITY_TOLERANCE = 1e-13  # for rounding in sums of weights


def _view_bits(values: FloatArray) -> Array:
    return (values + 0.0).view(np.uint64)  # the sum turns -0.0 into 0.0


def _count_ignored_bits(sorted_values: FloatArray) -> int:
    """Return the fewest trailing bits to ignore so that `sorted_values` fall into at most MAX_BINS bins."""
    if len(sorted_values) <= MAX_BINS:
        return 0
    bits = _view_bits(sorted_values)
    return int(np.partition(bits[1:] ^ bits[:-1], -MAX_BINS)[-MAX_BINS]).bit_length()


def _find_run_starts(keys: Array) -> IntArray:
    """Return the index of the first element of each run of equal `keys`."""
    return np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]]))


def build_histogram(values: FloatArray, weights: FloatArray | None, edges: ArrayLike | None = None) -> FloatArray:
    """Build the histogram of the non-empty `values`, none of which is NaN. `weights` of None are all 1.

    With the ascending `edges`, bins end at those values instead. The histogram is then exact there, but not mergeable.
    """
    if weights is None:
        values = np.sort(values)
        starts = _find_run_starts(values)
        weights = np.diff(starts, append=len(values)).astype(float)
    else:
        order = np.argsort(values)
        values = values[order]
        starts = _find_run_starts(values)
        weights = np.add.reduceat(weights[order], starts)
    values = values[starts]
    keys = _view_bits(values) >> _count_ignored_bits(values) if edges is None else np.searchsorted(edges, values)
    first = _find_run_starts(keys)
    last = np.append(first[1:], len(values)) - 1
    columns = [values[first], values[last], np.add.reduceat(weights, first), weights[first], weights[last]]
    return np.column_stack(columns)


def merge_histograms(histograms: Sequence[FloatArray]) -> FloatArray:
    """Merge `histograms`, which may be flattened."""
    if len(histograms) == 1:
        return histograms[0].reshape(-1, BIN_SIZE)
    bins = np.concatenate(histograms, axis=None).reshape(-1, BIN_SIZE)
    bins = bins[np.argsort(bins[:, _MINIMUM], kind="stable")]
    # A bin's extremes show which of its halves are occupied, so they give the same count as all of its values would.
    ignored_bit_count = _count_ignored_bits(np.sort(bins[:, [_MINIMUM, _MAXIMUM]], axis=None))
    starts = _find_run_starts(_view_bits(bins[:, _MINIMUM]) >> ignored_bit_count)
    sizes = np.diff(starts, append=len(bins))
    minima = bins[starts, _MINIMUM]
    maxima = np.maximum.reduceat(bins[:, _MAXIMUM], starts)
    bins[:, _MINIMUM_WEIGHT] *= bins[:, _MINIMUM] == np.repeat(minima, sizes)
    bins[:, _MAXIMUM_WEIGHT] *= bins[:, _MAXIMUM] == np.repeat(maxima, sizes)
    return np.column_stack([minima, maxima, np.add.reduceat(bins[:, _WEIGHT:], starts)])


class HistogramDistribution:
    """The distribution of a `histogram`: a point mass at each extreme of a bin, and uniform between them."""

    def __init__(self, histogram: FloatArray) -> None:
        minima, maxima, weights, minimum_weights, maximum_weights = histogram.T
        maximum_weights = np.where(minima < maxima, maximum_weights, 0.0)
        interior_weights = np.maximum(weights - minimum_weights - maximum_weights, 0.0)
        increments = np.column_stack([np.zeros_like(weights), minimum_weights, interior_weights, maximum_weights])
        cumulative_weights = np.cumsum(increments)
        self.total_weight = float(cumulative_weights[-1])
        # The vertices of the distribution function's graph.
        self._probabilities = cumulative_weights / self.total_weight
        self._values = np.column_stack([minima, minima, maxima, maxima]).ravel()

    def compute_quantiles(self, probabilities: ArrayLike) -> FloatArray:
        """Return the quantiles. Where the distribution function is flat, a quantile is the midpoint."""
        lower, upper = (
            np.interp(np.add(probabilities, offset), self._probabilities, self._values)
            for offset in (-_PROBABILITY_TOLERANCE, _PROBABILITY_TOLERANCE)
        )
        return (lower + upper) / 2

    def cdf(self, value: float) -> float:
        """Return the probability of at most `value`."""
        index = int(np.searchsorted(self._values, value, side="right"))
        if index in (0, len(self._values)):
            return float(index > 0)
        segment = slice(index - 1, index + 1)
        return float(np.interp(value, self._values[segment], self._probabilities[segment]))

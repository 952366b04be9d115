"""Tallies of the paired differences between two methods. Arrays are (replicate,) and not empty."""

import numpy as np

from mcstudy.kernels.compilation.jit import BoolArray, FloatArray, allocate_aligned, inline, kernel
from mcstudy.kernels.tally import add_average, add_pair, merge_average, subtract_strictly

_TILE = 1024  # replicates whose differences stay in the L1 cache


@kernel
def add_estimate_differences(
    errors: FloatArray,
    bias: FloatArray,
    squared_error: FloatArray,
    estimate: FloatArray,
    reference: FloatArray,
    truth: float,
    weights: FloatArray,
) -> None:
    """Add to the pair `errors` and the averages `bias` and `squared_error`. A NaN `truth` omits the last."""
    origin = 0.0 if np.isnan(truth) else truth
    differences, products, reference_errors = allocate_aligned(_TILE), allocate_aligned(_TILE), allocate_aligned(_TILE)
    for start in range(0, len(weights), _TILE):
        x, y, w = estimate[start : start + _TILE], reference[start : start + _TILE], weights[start : start + _TILE]
        for r in range(len(w)):
            differences[r] = x[r] - y[r]
            reference_errors[r] = y[r] - origin
            products[r] = (x[r] - y[r]) * ((x[r] - origin) + (y[r] - origin))
        add_pair(errors, x, origin, reference_errors[: len(w)], False, w)
        add_average(bias, differences[: len(w)], w)
        if not np.isnan(truth):
            add_average(squared_error, products[: len(w)], w)


@inline
def _add_signs(average: FloatArray, weight: float, gain: float, loss: float) -> None:
    """Add values of total `weight` to `average`: 1 with weight `gain`, -1 with weight `loss`, and otherwise 0."""
    mean = (gain - loss) / weight
    merge_average(average, weight, mean, max(gain + loss - mean * (gain - loss), 0.0))


@kernel(reorder_sums=True)
def add_rejection_differences(
    rejection: FloatArray, rejects: BoolArray, reference_rejects: BoolArray, weights: FloatArray
) -> None:
    """Add the differences between the masks `rejects` and `reference_rejects` to the average `rejection`."""
    weight = gain = loss = 0.0
    for r in range(len(weights)):
        w = weights[r]
        weight += w
        gain += w if rejects[r] > reference_rejects[r] else 0.0
        loss += w if rejects[r] < reference_rejects[r] else 0.0
    _add_signs(rejection, weight, gain, loss)


@kernel(reorder_sums=True)
def add_interval_differences(
    coverage: FloatArray,
    width: FloatArray,
    limits: tuple[FloatArray, FloatArray, FloatArray, FloatArray],
    min_truth: float,
    max_truth: float,
    weights: FloatArray,
) -> None:
    """Add to the averages `width` and, unless `min_truth` is NaN, `coverage`.

    `limits` are the method's lower and upper limits, then the reference's.
    """
    lower, upper, reference_lower, reference_upper = limits
    differences = allocate_aligned(len(weights))
    weight = gain = loss = 0.0
    for r in range(len(weights)):
        w = weights[r]
        covers = (lower[r] <= max_truth) & (upper[r] >= min_truth)
        reference_covers = (reference_lower[r] <= max_truth) & (reference_upper[r] >= min_truth)
        weight += w
        gain += w if covers > reference_covers else 0.0
        loss += w if covers < reference_covers else 0.0
        reference_width = subtract_strictly(reference_upper[r], reference_lower[r])
        differences[r] = subtract_strictly(subtract_strictly(upper[r], lower[r]), reference_width)
    add_average(width, differences, weights)
    if not np.isnan(min_truth):
        _add_signs(coverage, weight, gain, loss)

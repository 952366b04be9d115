"""Differences rounded to about ten digits, so that 400.3 - 400.1 ties with 7.2 - 7.0, and 3 × 0.1 - 0.3 is 0."""

from typing import NamedTuple

import numpy as np

from mcstudy.kernels.compilation.intrinsics import cast_to_bits, cast_to_float
from mcstudy.kernels.compilation.jit import (
    TILE,
    Array,
    FloatArray,
    as_readonly_float_array,
    get_tile_range,
    inline,
    kernel,
)
from mcstudy.kernels.ranking.sorting import TagArray

_DISCARDED_BITS = np.uint64(2**20 - 1)  # the low 20 of a float's 52 mantissa bits


class SignedDifferences(NamedTuple):
    """Rounded differences, decomposed into sign and magnitude.

    Attributes:
        positive_count: The number of positive differences, (replicate,). NaN if any difference is NaN.
        negative_count: The number of negative differences, (replicate,).
        magnitudes: The rounded absolute differences, (observation, replicate).
        is_positive: 1 where the difference is positive and otherwise 0, (observation, replicate).
    """

    positive_count: FloatArray
    negative_count: FloatArray
    magnitudes: FloatArray
    is_positive: TagArray


@inline
def _subtract_with_tolerance(after: float, before: float) -> float:
    difference = after - before
    return 0.0 if abs(difference) < 4.5e-16 * abs(before) else difference


@inline
def _round_magnitude(difference: float) -> float:
    rounded = cast_to_float((cast_to_bits(abs(difference)) + (_DISCARDED_BITS >> np.uint64(1))) & ~_DISCARDED_BITS)
    return rounded if difference == difference else np.nan


@kernel
def _scan_differences(
    after: FloatArray, before: FloatArray, magnitudes: FloatArray | None, is_positive: TagArray | None
) -> tuple[FloatArray, FloatArray]:
    """Count positive and negative differences, and fill `magnitudes` and `is_positive` unless they are None."""
    n, replicate_count = after.shape
    positive_count, negative_count = np.zeros(replicate_count), np.zeros(replicate_count)
    for start in range(0, replicate_count, TILE):
        for i in range(n):
            row = min(i, len(before) - 1)  # `before` may be a single row that all observations share
            for r in get_tile_range(start, replicate_count):
                difference = _subtract_with_tolerance(after[i, r], before[row, r])
                positive_count[r] += 1.0 if difference > 0 else 0.0 if difference == difference else np.nan
                negative_count[r] += 1.0 if difference < 0 else 0.0
                if magnitudes is not None and is_positive is not None:
                    magnitudes[i, r], is_positive[i, r] = _round_magnitude(difference), difference > 0
    return positive_count, negative_count


def _broadcast_operands(after: Array, before: float | Array) -> tuple[FloatArray, FloatArray]:
    row_count = len(after) if np.ndim(before) > 1 else 1
    return as_readonly_float_array(after), as_readonly_float_array(np.broadcast_to(before, (row_count, after.shape[1])))


def count_signs(after: Array, before: float | Array) -> tuple[FloatArray, FloatArray]:
    """Count each replicate's positive and negative values of `after - before`. The first count is NaN if a value is.

    `after` has shape (observation, replicate), and `before` broadcasts to it.
    """
    return _scan_differences(*_broadcast_operands(after, before), None, None)


def decompose_differences(after: Array, before: float | Array) -> SignedDifferences:
    """Decompose `after - before` into signs and rounded magnitudes. The shapes are those of `count_signs`."""
    magnitudes = np.empty(after.shape)
    is_positive = np.empty(after.shape, np.int32)
    positive_count, negative_count = _scan_differences(*_broadcast_operands(after, before), magnitudes, is_positive)
    return SignedDifferences(
        positive_count=positive_count, negative_count=negative_count, magnitudes=magnitudes, is_positive=is_positive
    )


def compute_rounded_differences(after: Array, before: Array) -> FloatArray:
    """Compute `after - before`, rounded to about ten digits, for two arrays of the same shape."""
    differences = decompose_differences(after.reshape(1, -1), before.reshape(1, -1))
    return np.where(differences.is_positive, differences.magnitudes, -differences.magnitudes).reshape(after.shape)

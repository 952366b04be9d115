"""The true value and the null value against which an estimate is scored."""

import math
from typing import NamedTuple

import numpy as np

from mcstudy.evaluation.batch_estimate import PerReplicate

# The null distance of a true value strictly inside a one-sided null hypothesis. Tallies merge distances by their
# maximum from 0, so it must be above 0 and below any real distance.
INSIDE_NULL = 1e-300


class Truth(NamedTuple):
    """An estimand's true value, NaN if unknown, and its Monte Carlo standard error if it was simulated."""

    value: PerReplicate = math.nan
    mcse: float = 0.0


class Target(NamedTuple):
    """What one row of the summary is scored against.

    Attributes:
        truth: The true value.
        null_value: The value that p values test.
        null_distance: The true value's distance from the null hypothesis, less rounding and Monte Carlo error. It is
            0 at the null value, `INSIDE_NULL` elsewhere in a one-sided null hypothesis, and NaN if unknown.
    """

    truth: Truth
    null_value: PerReplicate
    null_distance: float


def build_target(truth: Truth, null_value: PerReplicate | None, alternative: str = "two-sided") -> Target:
    """Build the target that tests `null_value` against `alternative`, or the true value if `null_value` is None."""
    if null_value is None:
        return Target(truth, null_value=truth.value, null_distance=math.nan if np.isnan(truth.value).any() else 0.0)
    difference = truth.value - null_value
    distance = np.abs(difference) - 4 * truth.mcse - 1e-13 * np.abs(null_value)
    if alternative != "two-sided":
        is_inside = difference < 0 if alternative == "greater" else difference > 0
        distance = np.where(is_inside & (distance > 0), INSIDE_NULL, distance)
    max_distance = distance if isinstance(distance, float) else distance.max()
    return Target(truth, null_value=null_value, null_distance=max(max_distance, 0.0))

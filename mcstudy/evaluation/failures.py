"""Find the replicates whose results are invalid, and attribute each to one reason."""

import math
import sys
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from mcstudy.evaluation.batch_estimate import BatchEstimate, PerReplicate
from mcstudy.kernels.compilation.jit import BoolArray, as_readonly_float_array
from mcstudy.kernels.tally import count_outside
from mcstudy.model.tails import PValue

# These texts are stored in the `reason` column of failures.parquet, where users filter on them.
NO_RESULT = "no answer was returned"
_INVALID_ESTIMATE = "the estimate is NaN or infinite"
_INVALID_SE = "the SE is NaN or negative"
_INVALID_DF = "the df is NaN or not positive"
_INVALID_STATISTIC = "p is NaN"
_INVALID_P_VALUE = "p is NaN or not between 0 and 1"
_INVALID_DECISION = "rejected is neither true nor false"
_INVALID_INTERVAL = "a limit is NaN, or the lower is above the upper"

_MAX_FLOAT = sys.float_info.max
_MIN_DF = 1e-300
_P_VALUE_TOLERANCE = 1e-9


class Failure(NamedTuple):
    """The replicates that failed for one reason.

    Attributes:
        key: Identifies the reason across blocks.
        message: The reason as users see it. An exception's message may differ between replicates.
        mask: True for the failed replicates; of shape (replicate,), or broadcastable to it.
        traceback: The formatted traceback, if the method raised an exception.
    """

    key: str
    message: str
    mask: BoolArray
    traceback: str = ""


class ForwardedReason(str):
    """The key of an inner method's `failure`. In `Estimate.failed` it retains that failure's message and traceback."""

    message: str
    traceback: str

    def __new__(cls, failure: Failure) -> Self:
        """Create the reason of `failure`."""
        reason = super().__new__(cls, failure.key)
        reason.message, reason.traceback = failure.message, failure.traceback
        return reason


def _build_failure(reason: str, mask: BoolArray) -> Failure:
    if isinstance(reason, ForwardedReason):
        return Failure(str(reason), reason.message, mask, reason.traceback)
    return Failure(reason, reason, mask)


def find_failures(result: BatchEstimate) -> list[Failure]:
    """Return a `Failure` for each check that some replicate fails, the method's own reasons first.

    The masks may overlap. A standard error of 0 and infinite confidence limits are valid.
    """
    failures = [_build_failure(reason, mask) for reason, mask in result.failure_masks.items() if mask.any()]
    if result.is_empty:
        failures.append(Failure(NO_RESULT, NO_RESULT, np.ones(1, bool)))
    if result.estimate is not None:
        failures += _check_range(result.estimate, -_MAX_FLOAT, _MAX_FLOAT, _INVALID_ESTIMATE)
    if result.se is not None:
        failures += _check_range(result.se, 0.0, math.inf, _INVALID_SE)
    if result.df is not None:
        failures += _check_range(result.df, _MIN_DF, math.inf, _INVALID_DF)
    if isinstance(result.p_value, PValue):
        tail = result.p_value.tails[0]
        failures += _check_range(tail.statistic, -math.inf, math.inf, _INVALID_STATISTIC)
        if tail.distribution.family != "low uniform":
            failures += _check_range(tail.df, _MIN_DF, math.inf, _INVALID_DF)
    elif result.p_value is not None:
        failures += _check_range(result.p_value, -_P_VALUE_TOLERANCE, 1 + _P_VALUE_TOLERANCE, _INVALID_P_VALUE)
    if result.rejected is not None and (is_invalid := (result.rejected != 0) & (result.rejected != 1)).any():
        failures.append(Failure(_INVALID_DECISION, _INVALID_DECISION, is_invalid))
    for interval in result.intervals.values():
        is_ordered = interval.lower <= interval.upper
        if not is_ordered.all():
            failures.append(Failure(_INVALID_INTERVAL, _INVALID_INTERVAL, ~is_ordered))
    return failures


def _check_range(values: PerReplicate, minimum: float, maximum: float, reason: str) -> list[Failure]:
    """Return one failure for the values that are NaN or outside [minimum, maximum], or an empty list."""
    if type(values) is float and minimum <= values <= maximum:
        return []
    array = as_readonly_float_array(values)
    if not count_outside(array, minimum, maximum):  # the usual case allocates no mask
        return []
    return [Failure(reason, reason, ~((array >= minimum) & (array <= maximum)))]


def partition_failures(candidates: Iterable[Failure], replicate_count: int) -> tuple[list[Failure], BoolArray | None]:
    """Attribute each failed replicate to the first of `candidates` that includes it.

    Returns:
        The failures, with disjoint non-empty masks of shape (replicate_count,), and the mask of the valid
        replicates, which is None if all are valid.
    """
    failures = []
    valid_mask = None
    for candidate in candidates:
        mask = np.broadcast_to(candidate.mask, replicate_count) if valid_mask is None else candidate.mask & valid_mask
        if mask.any():
            valid_mask = ~mask if valid_mask is None else valid_mask & ~mask
            failures.append(Failure(candidate.key, candidate.message, mask, candidate.traceback))
    return failures, valid_mask

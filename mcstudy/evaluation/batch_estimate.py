"""The validated array form of what a method returned for one estimand."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mcstudy.kernels.compilation.jit import BoolArray, FloatArray, IntArray
from mcstudy.model.tails import PValue

type PerReplicate = float | FloatArray
"""One value shared by all replicates, or an array of shape (replicate,)."""


class Interval(NamedTuple):
    """Confidence limits at one level, each of shape (replicate,)."""

    lower: FloatArray
    upper: FloatArray


class ExtraKey(NamedTuple):
    """The name of an extra, and its level if the method is called once for each level."""

    name: str
    level: float | None


def select_replicates(values: Any, mask: BoolArray | None) -> Any:
    """Return `values[mask]`, or `values` itself if `mask` is None or `values` is not stored per replicate."""
    if mask is None or not (isinstance(values, PValue) or np.ndim(values)):
        return values
    return values[mask]


def select_intervals(intervals: dict[float, Interval], mask: BoolArray) -> dict[float, Interval]:
    """Return the intervals of the replicates where `mask` is true."""
    return {level: Interval(interval.lower[mask], interval.upper[mask]) for level, interval in intervals.items()}


@dataclass(slots=True, kw_only=True)
class BatchEstimate:
    """A method's output for one estimand. Arrays have shape (replicate,), and None means not returned.

    Attributes:
        estimate: The point estimates.
        se: Their standard errors.
        df: The degrees of freedom of `se`.
        p_value: The method's own p values, as numbers or as test statistics.
        rejected: Instead of `p_value`, 1 where the method rejects the null hypothesis and 0 where it does not.
        intervals: The method's own confidence intervals, by level.
        failure_masks: The replicates that the method reported as failed, by reason.
        extras: Any further values that the method returned.
    """

    estimate: FloatArray | None = None
    se: FloatArray | None = None
    df: PerReplicate | None = None
    p_value: PValue | FloatArray | None = None
    rejected: FloatArray | None = None
    intervals: dict[float, Interval] = field(default_factory=dict)
    failure_masks: dict[str, BoolArray] = field(default_factory=dict)
    extras: dict[ExtraKey, FloatArray] = field(default_factory=dict)

    @property
    def is_empty(self) -> bool:
        """Whether the method returned nothing other than `df` and failures."""
        return self.estimate is None and self.se is None and not (self.has_own_test or self.intervals or self.extras)

    @property
    def has_own_test(self) -> bool:
        """Whether the method returned a test, which is then not derived from `se`."""
        return self.p_value is not None or self.rejected is not None

    def select_replicates(self, mask: BoolArray) -> BatchEstimate:
        """Return a copy that has only the replicates where `mask` is true."""
        return BatchEstimate(
            estimate=select_replicates(self.estimate, mask),
            se=select_replicates(self.se, mask),
            df=select_replicates(self.df, mask),
            p_value=select_replicates(self.p_value, mask),
            rejected=select_replicates(self.rejected, mask),
            intervals=select_intervals(self.intervals, mask),
            failure_masks={reason: failed[mask] for reason, failed in self.failure_masks.items()},
            extras={key: values[mask] for key, values in self.extras.items()},
        )

    def fill_missing(self, other: BatchEstimate) -> None:
        """Copy the fields that this estimate lacks from `other`, the result of a call at another level."""
        if self.estimate is None:
            self.estimate = other.estimate
        if self.se is None:
            self.se = other.se
        if self.df is None:
            self.df = other.df
        if self.p_value is None:
            self.p_value = other.p_value
        if self.rejected is None:
            self.rejected = other.rejected
        self.intervals = other.intervals | self.intervals
        self.failure_masks = other.failure_masks | self.failure_masks
        self.extras = other.extras | self.extras


class PartialEstimate(NamedTuple):
    """The estimate for the replicates at `indices` of a block; None stands for all of them."""

    indices: IntArray | None
    estimate: BatchEstimate


def combine_partial_estimates(parts: Sequence[PartialEstimate], replicate_count: int) -> BatchEstimate:
    """Combine `parts` into arrays of length `replicate_count`, with NaN where no part has a value."""

    def assign_values(target: Any, indices: IntArray | None, values: Any) -> Any:
        if values is None:
            return target
        if target is None:
            target = np.full(replicate_count, np.nan)
        target[indices] = values
        return target

    combined = BatchEstimate()
    for indices, part in parts:
        combined.estimate = assign_values(combined.estimate, indices, part.estimate)
        combined.se = assign_values(combined.se, indices, part.se)
        combined.df = assign_values(combined.df, indices, part.df)
        combined.p_value = assign_values(combined.p_value, indices, part.p_value)
        combined.rejected = assign_values(combined.rejected, indices, part.rejected)
        for level, interval in part.intervals.items():
            if level not in combined.intervals:
                combined.intervals[level] = Interval(np.full(replicate_count, np.nan), np.full(replicate_count, np.nan))
            combined.intervals[level].lower[indices] = interval.lower
            combined.intervals[level].upper[indices] = interval.upper
        for reason, failed in part.failure_masks.items():
            if reason not in combined.failure_masks:
                combined.failure_masks[reason] = np.zeros(replicate_count, bool)
            combined.failure_masks[reason][indices] = failed
        for key, values in part.extras.items():
            combined.extras[key] = assign_values(combined.extras.get(key), indices, values)
    return combined

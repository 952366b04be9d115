"""Derive the confidence intervals and p values that a method leaves to its standard error."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mcstudy.evaluation.batch_estimate import BatchEstimate, Interval, PerReplicate, select_intervals, select_replicates
from mcstudy.kernels.compilation.jit import BoolArray, FloatArray, allocate_aligned, as_readonly_float_array, kernel
from mcstudy.kernels.special.critical_values import t_critical
from mcstudy.model import tails
from mcstudy.model.scales import Scale


@dataclass(slots=True, kw_only=True)
class BatchInference:
    """Estimates with their intervals at every level and their p values. Arrays have shape (replicate,)."""

    estimate: FloatArray | None
    se: FloatArray | None
    df: PerReplicate
    intervals: dict[float, Interval]
    p_value: tails.PValue | None

    def select_replicates(self, mask: BoolArray) -> BatchInference:
        """Return a copy that has only the replicates where `mask` is true."""
        return BatchInference(
            estimate=select_replicates(self.estimate, mask),
            se=select_replicates(self.se, mask),
            df=select_replicates(self.df, mask),
            intervals=select_intervals(self.intervals, mask),
            p_value=select_replicates(self.p_value, mask),
        )

    def drop_estimates(self) -> BatchInference:
        """Return a copy that has only the test, for a scale on which estimates have no meaning."""
        return BatchInference(estimate=None, se=None, df=self.df, intervals={}, p_value=self.p_value)

    def convert_to_stated_units(
        self, scale: Scale, kind: str, get_reference_means: Callable[[], FloatArray]
    ) -> BatchInference:
        """Convert from the units of `scale` to the units of the study file. The p values do not change.

        Args:
            scale: The scale on which the method ran.
            kind: The estimand's kind.
            get_reference_means: Returns each replicate's mean of the reference outcome, if the conversion needs it.
        """
        estimate = se = None
        if self.estimate is not None:
            estimate = scale.convert_to_stated_units(kind, self.estimate, get_reference_means)
            if self.se is not None:
                se = scale.convert_se_to_stated_units(kind, self.se, estimate, get_reference_means)
        intervals = {
            level: Interval(
                lower=scale.convert_to_stated_units(kind, interval.lower, get_reference_means),
                upper=scale.convert_to_stated_units(kind, interval.upper, get_reference_means),
            )
            for level, interval in self.intervals.items()
        }
        return BatchInference(estimate=estimate, se=se, df=self.df, intervals=intervals, p_value=self.p_value)


def derive_inference(
    result: BatchEstimate, levels: tuple[float, ...], null_value: PerReplicate, alternative: str, alpha: float
) -> BatchInference:
    """Complete `result` with Wald intervals at `levels` and a t test, wherever the method returned none.

    Every replicate of `result` must be valid. No test is derived if `null_value` is NaN. A result with neither a test
    nor a standard error is tested by its interval, if it has one at the level that matches `alpha`.
    """
    df = math.inf if result.df is None else result.df
    intervals = {level: result.intervals[level] for level in levels if level in result.intervals}
    p_value = tails.wrap_p_values(result.p_value) if isinstance(result.p_value, np.ndarray) else result.p_value
    if result.rejected is not None:
        p_value = tails.Decision(result.rejected == 1)
    if result.estimate is not None and result.se is not None:
        estimate = as_readonly_float_array(result.estimate)
        se = as_readonly_float_array(result.se)
        for level in levels:
            if level not in intervals:
                critical_values = as_readonly_float_array(t_critical(level, df))
                intervals[level] = Interval(*_compute_wald_interval(estimate, se, critical_values))
        if p_value is None:
            p_value = _compute_t_test(estimate, se, df, null_value, alternative)
    if p_value is None:
        p_value = _invert_interval(intervals, null_value, alternative, alpha)
    return BatchInference(estimate=result.estimate, se=result.se, df=df, intervals=intervals, p_value=p_value)


def compute_test_level(alpha: float, alternative: str) -> float:
    """Return the level of the two-sided interval that is equivalent to a test at `alpha`."""
    return round(1 - (alpha if alternative == "two-sided" else 2 * alpha), 12)


def _invert_interval(
    intervals: dict[float, Interval], null_value: PerReplicate, alternative: str, alpha: float
) -> tails.Decision | None:
    test_level = compute_test_level(alpha, alternative)
    interval = next((interval for level, interval in intervals.items() if round(level, 12) == test_level), None)
    if interval is None or np.isnan(null_value).any():
        return None
    tolerance = 1e-15 * np.abs(null_value)  # intervals are closed, to within rounding
    is_above = interval.lower > null_value + tolerance
    is_below = interval.upper < null_value - tolerance
    return tails.Decision({"greater": is_above, "less": is_below, "two-sided": is_above | is_below}[alternative])


def _compute_t_test(
    estimate: FloatArray, se: FloatArray, df: PerReplicate, null_value: PerReplicate, alternative: str
) -> tails.PValue | None:
    if isinstance(null_value, np.ndarray) and null_value.ndim:
        return tails.t(_compute_t_statistic(as_readonly_float_array(estimate - null_value), 0.0, se), df, alternative)
    if math.isnan(null_value):
        return None
    return tails.t(_compute_t_statistic(estimate, float(null_value), se), df, alternative)


@kernel
def _compute_wald_interval(
    estimate: FloatArray, se: FloatArray, critical_values: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return estimate ± critical value × se. `critical_values` has one element, or one for each replicate."""
    lower = allocate_aligned(len(se))
    upper = allocate_aligned(len(se))
    if len(critical_values) == 1:
        critical_value = critical_values[0]
        for r in range(len(se)):
            half_width = critical_value * se[r]
            lower[r], upper[r] = estimate[r] - half_width, estimate[r] + half_width
    else:
        for r in range(len(se)):
            half_width = critical_values[r] * se[r]
            lower[r], upper[r] = estimate[r] - half_width, estimate[r] + half_width
    return lower, upper


@kernel
def _compute_t_statistic(estimate: FloatArray, null_value: float, se: FloatArray) -> FloatArray:
    statistic = allocate_aligned(len(se))
    for r in range(len(se)):
        difference = estimate[r] - null_value
        # An estimate equal to the null value is no evidence against it, even if its SE is 0.
        statistic[r] = difference / se[r] if abs(difference) > 1e-15 * abs(null_value) else 0.0
    return statistic

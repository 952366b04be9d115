"""Invert a method's confidence intervals, for a magnitude-based inference where it has no standard error.

If the lower limit at the level L equals x, the confidence that the estimand exceeds x is (1 + L) / 2. Between the
levels that are evaluated, the normal quantile of that confidence is interpolated linearly in x.
"""

from collections.abc import Iterable

import numpy as np
from scipy import special

from mcstudy.evaluation.batch_estimate import PerReplicate
from mcstudy.evaluation.evaluator import EstimandResult
from mcstudy.kernels.compilation.jit import FloatArray

_MAX_Z = 4.0


def list_inversion_levels(z_step: float, exact_probabilities: Iterable[float]) -> tuple[float, ...]:
    """List levels whose normal quantiles are `z_step` apart, and those that decide each of `exact_probabilities`."""
    grid = 2 * special.ndtr(np.arange(z_step, _MAX_Z + z_step / 2, z_step)) - 1
    levels = {round(float(level), 12) for level in (*grid, *(abs(1 - 2 * p) for p in exact_probabilities))}
    return tuple(sorted(levels - {0.0}))


class ConfidenceDistribution:
    """The confidence distribution of each replicate, from a `result` that has intervals at many levels."""

    def __init__(self, result: EstimandResult) -> None:
        intervals = result.inference.intervals
        levels = sorted(intervals)
        z_scores = special.ndtri((1 + np.array(levels)) / 2)
        limits = [intervals[level].lower for level in reversed(levels)] + [intervals[level].upper for level in levels]
        self._z_scores = np.concatenate([z_scores[::-1], -z_scores])
        self._limits = np.maximum.accumulate([result.expand(values) for values in limits])  # (limit, replicate)

    @np.errstate(all="ignore")
    def compute_exceedance_z(self, threshold: PerReplicate) -> FloatArray:
        """Return the normal quantile of the confidence that the estimand exceeds `threshold`; NaN for a failure."""
        limits = self._limits
        below_counts = (limits < threshold).sum(axis=0)
        upper_indices = np.clip(below_counts, 1, len(limits) - 1)
        replicate_indices = np.arange(limits.shape[1])
        lower = limits[upper_indices - 1, replicate_indices]
        upper = limits[upper_indices, replicate_indices]
        fraction = np.where(np.isfinite(upper - lower), (threshold - lower) / (upper - lower), 0.5)
        z = self._z_scores[upper_indices - 1] + fraction * np.diff(self._z_scores)[upper_indices - 1]
        conditions = [np.isnan(lower) | np.isnan(threshold), below_counts == 0, below_counts == len(limits)]
        return np.select(conditions, [np.nan, np.inf, -np.inf], z)

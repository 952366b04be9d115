"""Bootstrap confidence intervals for any batch statistic, and the p values that invert them.

With B resamples, the limits for a tail probability α are the k-th smallest and the k-th largest resampled value, where
k = floor((B + 1) α). The one-sided p value is (1 + the count at or beyond the null value) / (B + 1), so p ≤ α if and
only if that limit excludes the null value. BCa adjusts α first. Bootstrap-t ranks estimate - t* × SE instead of the
resampled estimates.
"""

import functools
from collections.abc import Sequence
from typing import Annotated, Literal, get_args

import numpy as np
from scipy import special

from mcstudy.errors import InputError
from mcstudy.estimators.resampling import Resampler, Statistic, compute_acceleration, split_into_chunks
from mcstudy.kernels.compilation.jit import Array, BoolArray, FloatArray, IntArray, as_readonly_float_array
from mcstudy.kernels.sampling.resampling import count_around_thresholds
from mcstudy.kernels.sampling.streams import MAX_VALUES, BatchGenerator
from mcstudy.model.estimate import Estimate
from mcstudy.model.parameters import OneOf, ParameterSpec

_RESAMPLE_COUNT_SPEC = ParameterSpec(is_integer=True, at_least=19, at_most=MAX_VALUES)
ResampleCount = Annotated[int, _RESAMPLE_COUNT_SPEC]
IntervalType = Literal["percentile", "bca", "t"]
_MAX_CACHED_VALUES = 2**24  # resampled values beyond this count are regenerated for each confidence level
_LOWER, _UPPER = 1, -1  # the sign of each side in the BCa formulas


def compute_studentized_values(
    estimate: FloatArray, se: FloatArray, resampled_estimate: FloatArray, resampled_se: FloatArray
) -> FloatArray:
    """Return estimate - t* × SE, for a sample's `estimate` and `se` and those of its resamples. All four broadcast."""
    deviation = resampled_estimate - estimate
    # A resample with an SE of 0 has an infinite t, unless its estimate equals the original one.
    return np.where(np.abs(deviation) <= 1e-12 * se, estimate, estimate - deviation / resampled_se * se)


def _studentize_resamples(original: Estimate, resampled: Estimate) -> FloatArray:
    """Return the studentized values, shaped (replicate, resample). `resampled` has those two axes flattened."""
    shape = (len(original.estimate), -1)
    resampled_se = np.broadcast_to(resampled.se, np.shape(resampled.estimate)).reshape(shape)
    resampled_estimate = np.reshape(resampled.estimate, shape)
    return compute_studentized_values(
        original.estimate[:, None], original.se[:, None], resampled_estimate, resampled_se
    )


class BootstrapDistribution:
    """The resampled `values` of a batch of replicates, shaped (replicate, resample). NaN values are excluded.

    The other arguments have shape (replicate,). An `acceleration` selects the BCa interval.

    Attributes:
        valid_count: Each replicate's number of values that are not NaN.
    """

    def __init__(
        self, values: FloatArray, estimate: FloatArray, null_value: FloatArray, acceleration: FloatArray | None
    ) -> None:
        self._values = values
        self._is_sorted = False
        self._is_bca = acceleration is not None
        # The tolerance for ties scales with the 13th smallest of 16 deviations, because the largest may be an outlier.
        typical_deviation = np.sort(np.abs(self._values[:, :16] - estimate[:, None]))[:, 12]
        tolerance = as_readonly_float_array(np.where(np.isfinite(typical_deviation), 1e-9 * typical_deviation, 0.0))
        if acceleration is not None:
            below, tied, above = count_around_thresholds(self._values, as_readonly_float_array(estimate), tolerance)
            self._bias_correction = special.ndtri((below + tied / 2) / (below + tied + above))
            self._acceleration = acceleration
        below, tied, above = count_around_thresholds(self._values, as_readonly_float_array(null_value), tolerance)
        self._count_at_most_null = below + tied
        self._count_at_least_null = above + tied
        self.valid_count = below + tied + above

    def _compute_rank(self, tail_probability: float, side: int) -> IntArray:
        """Return the rank of the limit on `side`, counted from that end. It is 0 if there are too few resamples."""
        rank = np.floor((self.valid_count + 1) * tail_probability + 1e-9)
        if self._is_bca:
            shifted_z = side * self._bias_correction + special.ndtri(tail_probability)
            z = side * self._bias_correction + shifted_z / np.maximum(1 - side * self._acceleration * shifted_z, 0)
            adjusted_rank = np.floor((self.valid_count + 1) * special.ndtr(z) + 1e-9)
            rank = np.where(rank > 0, np.fmin(np.fmax(adjusted_rank, 1), self.valid_count), 0)
        return rank.astype(np.intp)

    def _select_order_statistics(self, indices: IntArray) -> FloatArray:
        """Return, for each replicate, the value at its entry of `indices` in ascending order."""
        indices = np.clip(indices, 0, self._values.shape[1] - 1)
        if not self._is_sorted:
            if (indices == indices[0]).all():
                self._values.partition(indices[0], axis=1)
            else:
                self._values.sort(axis=1)
                self._is_sorted = True
        return self._values[np.arange(len(indices)), indices]

    def compute_interval(self, level: float) -> FloatArray:
        """Return the lower and upper confidence limits at `level`, shaped (2, replicate)."""
        lower_rank = self._compute_rank((1 - level) / 2, _LOWER)
        upper_rank = self._compute_rank((1 - level) / 2, _UPPER)
        lower = self._select_order_statistics(lower_rank - 1)
        upper = self._select_order_statistics(self.valid_count.astype(np.intp) - upper_rank)
        return np.array([np.where(lower_rank > 0, lower, -np.inf), np.where(upper_rank > 0, upper, np.inf)])

    def _compute_one_sided_p_value(self, extreme_count: Array, side: int) -> FloatArray:
        """Return the smallest tail probability whose limit on `side` excludes the null value."""
        percentile_p = (extreme_count + 1) / (self.valid_count + 1)
        if not self._is_bca:
            return percentile_p
        z = special.ndtri(percentile_p) - side * self._bias_correction
        adjusted_p = special.ndtr(z / np.maximum(1 + side * self._acceleration * z, 0) - side * self._bias_correction)
        is_outside_range = (extreme_count == 0) | (extreme_count == self.valid_count)
        return np.where(is_outside_range, percentile_p, np.maximum(adjusted_p, 1 / (self.valid_count + 1)))

    def compute_p_value(self, alternative: str) -> FloatArray:
        """Return each replicate's p value for `alternative`."""
        p_greater = self._compute_one_sided_p_value(self._count_at_most_null, _LOWER)
        p_less = self._compute_one_sided_p_value(self._count_at_least_null, _UPPER)
        if alternative == "two-sided":
            return np.minimum(2 * np.minimum(p_greater, p_less), 1)
        return p_greater if alternative == "greater" else p_less

    def find_failures(self) -> dict[str, BoolArray]:
        """Return a mask of the failed replicates for each reason. The reasons are stored in the `failures` table."""
        failures = {"most resamples have no estimate": 2 * self.valid_count < self._values.shape[1]}
        if self._is_bca:
            failures["every resample is on one side of the estimate"] = np.isinf(self._bias_correction)
            failures["there is no estimate once a case is left out"] = ~np.isfinite(self._acceleration)
        return failures


def _prepare_groups(
    groups: Sequence[Array | tuple[Array, ...]], rng: BatchGenerator | np.random.Generator
) -> tuple[list[list[FloatArray]], list[Array]]:
    """Validate `groups`. Return each group's arrays, shaped (observation, ..., replicate), and each group's seeds."""
    group_arrays = [
        [np.asarray(array, float) for array in (group if isinstance(group, tuple) else (group,))] for group in groups
    ]
    seeds: list[Array]
    if isinstance(rng, np.random.Generator):  # a per-replicate method, whose arrays have no replicate axis
        group_arrays = [[array[..., None] for array in group] for group in group_arrays]
        seeds = [rng.integers(2**64, size=1, dtype=np.uint64) for _ in group_arrays]
    else:
        seeds = [rng.seeds() for _ in group_arrays]
    is_empty = not (group_arrays and all(group_arrays))
    if is_empty or any(array.ndim < 2 or array.shape[-1] != len(seeds[0]) for group in group_arrays for array in group):
        raise InputError(
            "bootstrap: groups must be one or more arrays, or tuples of arrays, shaped as the method received them."
        )
    if any(len(array) != len(group[0]) for group in group_arrays for array in group):
        raise InputError(
            "bootstrap: the arrays of a tuple in groups are resampled by case, and must have equal length."
        )
    return group_arrays, seeds


def bootstrap(
    statistic: Statistic,
    *groups: Array | tuple[Array, ...],
    rng: BatchGenerator | np.random.Generator,
    resamples: int = 999,
    interval: str = "percentile",
    null_value: float | FloatArray | None = None,
    alternative: str = "two-sided",
    of_means: bool = False,
) -> Estimate:
    """Compute a statistic, its bootstrap confidence interval at any level and, given `null_value`, its p value.

        @mcstudy.method(batch=True)
        def medians(y1, y2, rng, null_value, alternative):
            difference = lambda a, b: np.median(b, axis=0) - np.median(a, axis=0)
            return mcstudy.bootstrap(difference, y1, y2, rng=rng, null_value=null_value, alternative=alternative)

    Resamples with no estimate are excluded, and their proportion is the extra `undefined_resamples`. If they are the
    majority, the replicate fails. If there are too few resamples for a level, its limits are infinite.

    Args:
        statistic: Takes all the arrays in order, shaped (observation, ..., column), and returns one value for each
            column, or an Estimate. A column is one resample of one replicate.
        *groups: Arrays that are resampled independently. A tuple of arrays, such as (pre, post), is resampled by case.
        rng: The method's `rng` argument.
        resamples: The number of resamples, at least 19.
        interval: "percentile", "bca" (which also calls `statistic` once for each case) or "t" (which requires its se).
        null_value: The value under the null hypothesis. None gives no p value.
        alternative: "two-sided", "less" or "greater".
        of_means: Whether `statistic` takes each array's mean over the observations, which is several times faster.
    """
    resample_count = _RESAMPLE_COUNT_SPEC.validate_value("resamples", resamples)
    interval = OneOf(*get_args(IntervalType))(interval)
    alternative = OneOf("two-sided", "less", "greater")(alternative)
    group_arrays, seeds = _prepare_groups(groups, rng)
    resampler = Resampler(statistic, group_arrays, seeds, of_means)
    replicate_count = resampler.replicate_count
    original = resampler.evaluate_original()
    if interval == "t" and original.se is None:
        raise InputError('bootstrap: with interval = "t", statistic must return mcstudy.Estimate(estimate, se=...).')
    estimate = as_readonly_float_array(original.estimate)
    se = np.broadcast_to(np.nan if original.se is None else original.se, replicate_count)
    null_values = np.broadcast_to(np.nan if null_value is None else null_value, replicate_count)

    def build_distribution(chunk: slice) -> BootstrapDistribution:
        selected = resampler.select_replicates(chunk)
        studentize = functools.partial(_studentize_resamples, Estimate(estimate[chunk], se[chunk]))
        values = selected.evaluate_resamples(
            resample_count, studentize if interval == "t" else lambda fit: fit.estimate
        )
        acceleration = compute_acceleration(selected.iterate_jackknives(), len(values)) if interval == "bca" else None
        return BootstrapDistribution(values, estimate[chunk], np.nan_to_num(null_values[chunk]), acceleration)

    chunks = split_into_chunks(replicate_count, resample_count * resampler.values_per_resample)
    cached_distributions: dict[int, BootstrapDistribution] = {}
    p_values = np.empty(replicate_count)
    valid_counts = np.empty(replicate_count)
    failures = dict(original.failed or {})
    failures["the estimate is NaN or infinite"] = ~np.isfinite(estimate)
    with np.errstate(all="ignore"):
        for chunk in chunks:
            distribution = build_distribution(chunk)
            p_values[chunk] = distribution.compute_p_value(alternative)
            valid_counts[chunk] = distribution.valid_count
            for reason, mask in distribution.find_failures().items():
                failures.setdefault(reason, np.zeros(replicate_count, bool))[chunk] = mask
            if chunk.stop * resample_count <= _MAX_CACHED_VALUES:
                cached_distributions[chunk.start] = distribution

    def compute_interval(level: float) -> tuple[FloatArray, FloatArray]:
        with np.errstate(all="ignore"):
            distributions = (cached_distributions.get(chunk.start) or build_distribution(chunk) for chunk in chunks)
            lower, upper = np.hstack([distribution.compute_interval(level) for distribution in distributions])
        return lower, upper

    has_no_null = np.isnan(null_values)
    return Estimate(
        estimate,
        limits=compute_interval,
        p=None if has_no_null.all() else np.where(has_no_null, np.nan, p_values),
        failed=failures,
        undefined_resamples=1 - valid_counts / resample_count,
    )

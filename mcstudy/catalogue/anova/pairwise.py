"""Comparisons of every pair of groups on the pooled error variance, with and without multiplicity adjustment.

Each method returns three kinds of estimand:

    difference_1_2  one pair, second minus first, with its adjusted interval and p value
    equal_means     whether any pair is significant
    familywise      the errors of the whole family. Its rejection rate is the proportion of samples in which any true
                    null hypothesis is rejected. Its coverage is simultaneous coverage: its interval is that of the pair
                    furthest from its true value, centred on that value and in units of its SE
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mcstudy.catalogue.anova.estimands import EQUAL_MEANS, FAMILYWISE, PAIRWISE_DIFFERENCES
from mcstudy.catalogue.anova.k_groups import MAX_PAIRWISE_GROUPS
from mcstudy.errors import InputError
from mcstudy.estimators.anova import ZERO_ERROR_VARIANCE
from mcstudy.kernels.compilation.jit import Array, FloatArray, allocate_aligned, as_readonly_float_array, kernel
from mcstudy.kernels.special.critical_values import T_DISTRIBUTION, NullDistribution, compute_critical_value
from mcstudy.kernels.special.studentized_range import create_studentized_range
from mcstudy.kernels.special.tail_probabilities import compute_t_sf
from mcstudy.kernels.statistics.groups import split, summarise_groups
from mcstudy.model import tails
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method

type _Truths = Mapping[str, Any] | None

_ESTIMANDS = [EQUAL_MEANS, FAMILYWISE, PAIRWISE_DIFFERENCES]


class _PairwiseDifferences:
    """The pairs' `differences`, `se` and `true_differences`, each shaped (pair, replicate)."""

    def __init__(self, y: Array, group: Array, truth: _Truths) -> None:
        groups = summarise_groups(split(y, group))
        self.group_count = len(groups.sizes)
        if self.group_count > MAX_PAIRWISE_GROUPS:
            raise InputError(f"Pairwise comparisons take at most {MAX_PAIRWISE_GROUPS} groups, not {self.group_count}.")
        first, second = np.triu_indices(self.group_count, 1)
        error_ss = groups.compute_within_ss()
        self.df = groups.within_df
        self.names = [f"difference_{i + 1}_{j + 1}" for i, j in zip(first, second, strict=True)]
        self.failed = {ZERO_ERROR_VARIANCE: error_ss == 0}
        self.differences = groups.means[second] - groups.means[first]
        self.se = np.outer(np.sqrt(1 / groups.sizes[first] + 1 / groups.sizes[second]), np.sqrt(error_ss / self.df))
        # Real data have no true values. On the rank scale, true differences other than 0 are NaN.
        truth = truth or {}
        self.reports_familywise = "familywise" in truth
        self.has_true_differences = truth.get("familywise") == 0 and all(name in truth for name in self.names)
        true_differences = np.broadcast_arrays(*(truth.get(name, math.nan) for name in self.names))
        self.true_differences = np.reshape(true_differences, (len(self.names), -1))

    def compute_statistics(self, null_value: float, alternative: str) -> FloatArray:
        """Compute each pair's t, oriented so that large values favour `alternative`."""
        t = (self.differences - null_value if np.any(null_value) else self.differences) / self.se
        if alternative == "greater":
            return t
        return np.negative(t, out=t) if alternative == "less" else np.abs(t, out=t)

    def find_max_over_true_nulls(self, values: FloatArray, alternative: str) -> FloatArray:
        """Return the maximum of `values` over the pairs whose null hypothesis is true, or -inf if there are none."""
        compare = {"two-sided": np.equal, "greater": np.less_equal, "less": np.greater_equal}[alternative]
        return values.max(axis=0, where=compare(self.true_differences, 0), initial=-np.inf)

    def find_largest_error(self) -> FloatArray | None:
        """Return the signed error, in SEs, of the pair furthest from its true value, or None if one is unknown."""
        if np.isnan(self.true_differences).any():
            return None
        errors = (self.differences - self.true_differences) / self.se
        min_error = errors.min(axis=0)
        max_error = errors.max(axis=0)
        return np.where(max_error > -min_error, max_error, min_error)

    def build_results(
        self,
        *,
        estimate_pair: Callable[[int], Estimate],
        test_any_pair: Callable[[], Estimate],
        test_familywise: Callable[[], Estimate],
    ) -> dict[str, Any]:
        """Map each estimand's name to a function, so that only the requested estimands are computed."""
        results: dict[str, Any] = {name: functools.partial(estimate_pair, i) for i, name in enumerate(self.names)}
        results["equal_means"] = test_any_pair
        if self.has_true_differences:
            results["familywise"] = test_familywise
        elif self.reports_familywise:
            results["familywise"] = Estimate(failed={"the true differences are unknown": True})
        return results


def _run_single_step_tests(
    pairs: _PairwiseDifferences,
    null_value: float,
    alternative: str,
    distribution: NullDistribution,
    *,
    statistic_scale: float = 1.0,
    test_count: int = 1,
) -> dict[str, Any]:
    """Refer each pair's t times `statistic_scale` to `distribution`, and multiply its p value by `test_count`."""
    statistics = pairs.compute_statistics(null_value, alternative)
    interval_sides = 2 if distribution == T_DISTRIBUTION else 1
    test_sides = interval_sides if alternative == "two-sided" else 1

    def build_p_value(statistic: FloatArray) -> tails.PValue:
        return tails.PValue(tails.Tail(statistic * statistic_scale, distribution, pairs.df, test_sides * test_count))

    def compute_interval(centre: FloatArray, se: FloatArray | float, level: float) -> tuple[FloatArray, FloatArray]:
        tail_probability = (1 - level) / (interval_sides * test_count)
        half_width = compute_critical_value(distribution, tail_probability, pairs.df) / statistic_scale * se
        return centre - half_width, centre + half_width

    def estimate_pair(index: int) -> Estimate:
        return Estimate(
            pairs.differences[index],
            se=pairs.se[index],
            df=pairs.df,
            limits=functools.partial(compute_interval, pairs.differences[index], pairs.se[index]),
            p=build_p_value(statistics[index]),
            failed=pairs.failed,
        )

    def test_family(max_statistic: FloatArray, largest_error: FloatArray | None = None) -> Estimate:
        if np.any(null_value):
            raise InputError(
                "null_values: equal_means and familywise test differences of 0, and accept no other value."
            )
        interval = None if largest_error is None else functools.partial(compute_interval, largest_error, 1.0)
        return Estimate(limits=interval, p=build_p_value(max_statistic), failed=pairs.failed)

    return pairs.build_results(
        estimate_pair=estimate_pair,
        test_any_pair=lambda: test_family(statistics.max(axis=0)),
        test_familywise=lambda: test_family(
            pairs.find_max_over_true_nulls(statistics, alternative), pairs.find_largest_error()
        ),
    )


@method(batch=True, deferred=True, estimands=_ESTIMANDS, designs=["k_groups"], order=70, usual=False)
def unadjusted(y: Array, group: Array, null_value: float, alternative: str, truth: _Truths) -> dict[str, Any]:
    """A t test and interval for each pair (difference_1_2 is group 2 minus group 1), on the pooled error variance.

    For equal_means it rejects if any pair does. The familywise row's size is the familywise error rate, under a partial
    null too, and its coverage is the simultaneous coverage of all the intervals.
    """
    return _run_single_step_tests(_PairwiseDifferences(y, group, truth), null_value, alternative, T_DISTRIBUTION)


@method(batch=True, deferred=True, estimands=_ESTIMANDS, designs=["k_groups"], order=70, usual=False)
def bonferroni(y: Array, group: Array, null_value: float, alternative: str, truth: _Truths) -> dict[str, Any]:
    """As unadjusted, with the error rate divided equally among the pairs."""
    pairs = _PairwiseDifferences(y, group, truth)
    return _run_single_step_tests(pairs, null_value, alternative, T_DISTRIBUTION, test_count=len(pairs.names))


@method(batch=True, deferred=True, estimands=_ESTIMANDS, designs=["k_groups"], order=70, usual=False)
def tukey(y: Array, group: Array, null_value: float, truth: _Truths) -> dict[str, Any]:
    """As unadjusted, on the studentized range: Tukey's test, or for unequal sizes the Tukey-Kramer test."""
    pairs = _PairwiseDifferences(y, group, truth)
    distribution = create_studentized_range(pairs.group_count)
    return _run_single_step_tests(pairs, null_value, "two-sided", distribution, statistic_scale=math.sqrt(2))


@kernel
def _apply_holm_adjustment(tail_probabilities: FloatArray, sides: float) -> FloatArray:
    """Compute Holm's adjusted p values from one-sided `tail_probabilities`, shaped (pair, replicate).

    Each p value is multiplied by the number that are at least as large, and a running maximum keeps their order.
    """
    pair_count, replicate_count = tail_probabilities.shape
    adjusted = np.zeros((pair_count, replicate_count))
    scaled = allocate_aligned(replicate_count)
    for j in range(pair_count):
        current = tail_probabilities[j]
        for r in range(replicate_count):
            scaled[r] = 0.0
        for i in range(pair_count):
            other = tail_probabilities[i]
            for r in range(replicate_count):
                scaled[r] += 1.0 if other[r] >= current[r] else 0.0
        for r in range(replicate_count):
            scaled[r] = min(scaled[r] * sides * current[r], 1.0)
        for i in range(pair_count):
            other = tail_probabilities[i]
            adjusted_row = adjusted[i]
            for r in range(replicate_count):
                adjusted_row[r] = max(adjusted_row[r], scaled[r] if other[r] >= current[r] else 0.0)
    for i in range(pair_count):
        row = tail_probabilities[i]
        adjusted_row = adjusted[i]
        for r in range(replicate_count):
            adjusted_row[r] = np.nan if np.isnan(row[r]) else adjusted_row[r]
    return adjusted


@method(batch=True, deferred=True, estimands=_ESTIMANDS, designs=["k_groups"], order=70, usual=False)
def holm(y: Array, group: Array, alternative: str, truth: _Truths) -> dict[str, Any]:
    """Holm's (1979) step-down form of bonferroni. It has no interval."""
    pairs = _PairwiseDifferences(y, group, truth)
    tail_probabilities = compute_t_sf(pairs.compute_statistics(0.0, alternative), pairs.df)
    sides = 2.0 if alternative == "two-sided" else 1.0
    p = _apply_holm_adjustment(as_readonly_float_array(tail_probabilities), sides)
    return pairs.build_results(
        estimate_pair=lambda index: Estimate(pairs.differences[index], p=p[index], failed=pairs.failed),
        test_any_pair=lambda: Estimate(p=p.min(axis=0), failed=pairs.failed),
        test_familywise=lambda: Estimate(
            p=np.minimum(-pairs.find_max_over_true_nulls(-p, alternative), 1.0), failed=pairs.failed
        ),
    )

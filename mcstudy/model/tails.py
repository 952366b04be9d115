"""P values represented by test statistics, which the engine compares with critical values instead of integrating.

Pass one as `Estimate(p=...)`. A statistic is an array shaped (replicate,), and a df is a number or such an array.
`alternative` is "two-sided", "less" or "greater".
"""

import functools
import math
from typing import Any, NamedTuple, override

import numpy as np

from mcstudy.kernels.compilation.jit import Array, BoolArray
from mcstudy.kernels.special.critical_values import (
    T_DISTRIBUTION,
    NullDistribution,
    accumulate_rejections,
    compute_critical_value,
)

_ROUNDING_ALLOWANCE = 1 + 1e-9  # Fisher's one-sided p for 3 v 3 computes as 0.05000000000000001


class Tail(NamedTuple):
    """The p value `sides` × P(X >= `statistic`), where X has the null `distribution` with `df` degrees of freedom."""

    statistic: Array
    distribution: NullDistribution
    df: Any
    sides: int

    def select_replicates(self, indices: Array) -> Tail:
        """Return the tail of the replicates in `indices`."""
        df = self.df[indices] if np.ndim(self.df) else self.df
        return Tail(self.statistic[indices], self.distribution, df, self.sides)

    def is_significant(self, alpha: float) -> BoolArray:
        """Return for each replicate whether the p value is at most `alpha`."""
        (probability,) = _compute_tail_probabilities((alpha,), self.sides)
        return self.statistic >= compute_critical_value(self.distribution, probability, self.df)


@functools.lru_cache(maxsize=64)
def _compute_tail_probabilities(thresholds: tuple[float, ...], sides: int) -> tuple[float, ...]:
    return tuple(threshold * _ROUNDING_ALLOWANCE / sides for threshold in thresholds)


class PValue:
    """One p value for each replicate: the minimum over its `tails`. `np.asarray` computes the values."""

    def __init__(self, *tails: Tail) -> None:
        self.tails = tails
        self._significant_masks: dict[float, BoolArray] = {}  # a reference method is compared with several others

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        p_values = (tail.sides * tail.distribution.sf(tail.statistic, tail.df) for tail in self.tails)
        return np.asarray(functools.reduce(np.minimum, p_values, 1.0), dtype)

    def __getitem__(self, indices: Array) -> PValue:
        return PValue(*(tail.select_replicates(indices) for tail in self.tails))

    def is_significant(self, alpha: float) -> BoolArray:
        """Return for each replicate whether the p value is at most `alpha`."""
        if alpha not in self._significant_masks:
            masks = (tail.is_significant(alpha) for tail in self.tails)
            self._significant_masks[alpha] = functools.reduce(np.logical_or, masks)
        return self._significant_masks[alpha]

    def accumulate_rejections(self, out: Array, thresholds: tuple[float, ...], weights: Array) -> None:
        """Add to `out[k]` the `weights` of the replicates whose p value is at most `thresholds[k]`."""
        for tail in self.tails:
            probabilities = _compute_tail_probabilities(thresholds, tail.sides)
            accumulate_rejections(out, tail.distribution, probabilities, tail.statistic, tail.df, weights)


class Decision(PValue):
    """A test with no p value: for each replicate, whether it `rejected` at the study's alpha."""

    def __init__(self, rejected: BoolArray) -> None:
        self.rejected = rejected

    @override
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.full(len(self.rejected), np.nan, dtype)

    @override
    def __getitem__(self, indices: Array) -> Decision:
        return Decision(self.rejected[indices])

    @override
    def is_significant(self, alpha: float) -> BoolArray:
        return self.rejected

    @override
    def accumulate_rejections(self, out: Array, thresholds: tuple[float, ...], weights: Array) -> None:
        """Add the rejections to `out[0]`, which is for the study's alpha. Those at other thresholds become NaN."""
        out[0] += weights.sum(where=self.rejected)
        out[1:] = np.nan


def wrap_p_values(p: Array) -> PValue:
    """Represent the computed p values `p` as a statistic whose null distribution is uniform."""
    return PValue(Tail(-p, NullDistribution("low uniform"), df=0.0, sides=1))


def t(statistic: Array, df: Any, alternative: str = "two-sided") -> PValue:
    """Return the p value of a t `statistic` with `df` degrees of freedom."""
    if alternative == "two-sided":
        return PValue(Tail(np.abs(statistic), T_DISTRIBUTION, df, sides=2))
    return PValue(Tail(statistic if alternative == "greater" else -statistic, T_DISTRIBUTION, df, sides=1))


def normal(statistic: Array, alternative: str = "two-sided") -> PValue:
    """Return the p value of a standard normal `statistic`."""
    return t(statistic, math.inf, alternative)


def _build_asymmetric_p_value(statistic: Array, family: str, numerator_df: float, df: Any, alternative: str) -> PValue:
    sides = 2 if alternative == "two-sided" else 1
    tails = []
    if alternative != "less":
        tails.append(Tail(statistic, NullDistribution(family, numerator_df), df, sides))
    if alternative != "greater":
        tails.append(Tail(-statistic, NullDistribution(f"low {family}", numerator_df), df, sides))
    return PValue(*tails)


def chi_square(statistic: Array, df: Any, alternative: str = "greater") -> PValue:
    """Return the p value of a chi-square `statistic`. A two-sided p value doubles the smaller tail."""
    return _build_asymmetric_p_value(statistic, "chi_square", 0.0, df, alternative)


def f(statistic: Array, top_df: float, bottom_df: Any, alternative: str = "greater") -> PValue:
    """Return the p value of an F `statistic`. A two-sided p value doubles the smaller tail.

    `top_df` is the numerator df, which must be one number, and `bottom_df` is the denominator df.
    """
    return _build_asymmetric_p_value(statistic, "f", float(top_df), bottom_df, alternative)

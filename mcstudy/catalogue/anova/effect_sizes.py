"""Population effect sizes of the ANOVA designs. Each value is a number, or with priors an array (replicate,)."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mcstudy.catalogue.shared.rounding import round_negligible_to_zero
from mcstudy.model.population import LinearCombination


def compute_weighted_mean(values: Sequence[Any], weights: Sequence[float]) -> Any:
    """Compute the weighted mean of `values`, without rounding error if they are all equal."""
    weighted_deviations = (weight * (value - values[0]) for value, weight in zip(values, weights, strict=True))
    return values[0] + sum(weighted_deviations) / sum(weights)


def remove_rounding_error(value: Any, operands: Sequence[Any]) -> Any:
    """Return `value`, or 0 where it is no larger than the rounding error of the `operands` it was computed from."""
    return round_negligible_to_zero(value, functools.reduce(np.maximum, map(np.abs, operands)), tolerance=1e-14)


def compute_weighted_sd(values: Sequence[Any], weights: Sequence[float]) -> Any:
    """Compute the weighted SD of `values`. It is exactly 0 if they differ only by rounding error."""
    mean = compute_weighted_mean(values, weights)
    variance = compute_weighted_mean([(value - mean) ** 2 for value in values], weights)
    return remove_rounding_error(np.sqrt(variance), values)


def standardize_effect_sd(effect_sd: Any, error_variance: Any) -> Any:
    """Divide `effect_sd` by the error SD. The result is 0 where `effect_sd` is, even if `error_variance` is NaN."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(effect_sd == 0, 0.0, effect_sd / np.sqrt(error_variance))[()]


def compute_pooled_variance(outcomes: Sequence[LinearCombination], weights: Sequence[float]) -> Any:
    """Compute the weighted mean of the variances of `outcomes`."""
    return compute_weighted_mean([y.variance for y in outcomes], weights)


def compute_cohens_f(outcomes: Sequence[LinearCombination], weights: Sequence[float]) -> Any:
    """Compute the SD of the means of `outcomes`, divided by their pooled SD."""
    effect_sd = compute_weighted_sd([y.mean for y in outcomes], weights)
    if not np.any(effect_sd):
        return 0.0
    return standardize_effect_sd(effect_sd, compute_pooled_variance(outcomes, weights))


def convert_to_eta_squared(cohens_f: Any) -> Any:
    """Convert Cohen's f to partial eta squared."""
    return cohens_f * cohens_f / (1 + cohens_f * cohens_f)

"""Estimates of a mean, an SD and a difference in means. Samples are shaped (observation, replicate)."""

from typing import Any

import numpy as np

from mcstudy.estimators.bootstrap import bootstrap
from mcstudy.kernels.compilation.jit import Array, FloatArray, allocate_aligned, as_readonly_float_array, inline, kernel
from mcstudy.kernels.special.critical_values import chi_square_critical
from mcstudy.kernels.special.elementary import sqrt
from mcstudy.kernels.statistics.sharing import share_within_block
from mcstudy.kernels.statistics.weighted import count_observations, mean_variance
from mcstudy.model import tails
from mcstudy.model.estimate import Estimate


def _compute_scaled_sqrt(values: FloatArray, factor: Any) -> FloatArray:
    return sqrt(values * factor) if isinstance(factor, np.ndarray) else sqrt(values, factor)


def estimate_mean(y: Array) -> Estimate:
    """Estimate the mean of `y`, with its SE and df."""
    mean, variance = mean_variance(y)
    n = count_observations(y)
    return Estimate(mean, se=_compute_scaled_sqrt(variance, 1 / np.maximum(n, 1)), df=n - 1)


def estimate_sd(variance: FloatArray, df: Any, null_value: Any, alternative: str) -> Estimate:
    """Estimate an SD from a `variance` on `df` degrees of freedom. Its chi-square inference assumes normal data."""
    sd = sqrt(variance)

    def compute_interval(level: float) -> tuple[FloatArray, FloatArray]:
        lower_critical, upper_critical = chi_square_critical(level, df)
        return sd * np.sqrt(df / upper_critical), sd * np.sqrt(df / lower_critical)

    statistic = variance * (df / np.square(null_value))
    return Estimate(sd, limits=compute_interval, p=tails.chi_square(statistic, df, alternative))


@inline
def _combine_terms(term1: float, df1: float, term2: float, df2: float) -> tuple[float, float]:
    total = term1 + term2
    # An SE of 0 is a valid result, so it needs a finite df.
    fraction = term1 / total if total > 0.0 else df1 / (df1 + df2)
    return np.sqrt(total), df1 * df2 / (fraction * fraction * df2 + (1.0 - fraction) * (1.0 - fraction) * df1)


@kernel
def _combine_varying_terms(
    term1: FloatArray, df1: FloatArray, term2: FloatArray, df2: FloatArray
) -> tuple[FloatArray, FloatArray]:
    sd = allocate_aligned(len(term1))
    df = allocate_aligned(len(term1))
    for r in range(len(term1)):
        sd[r], df[r] = _combine_terms(term1[r], df1[r], term2[r], df2[r])
    return sd, df


@kernel
def _compute_satterthwaite(
    variance1: FloatArray, weight1: float, df1: float, variance2: FloatArray, weight2: float, df2: float
) -> tuple[FloatArray, FloatArray]:
    sd = allocate_aligned(len(variance1))
    df = allocate_aligned(len(variance1))
    for r in range(len(variance1)):
        sd[r], df[r] = _combine_terms(weight1 * variance1[r], df1, weight2 * variance2[r], df2)
    return sd, df


@share_within_block
def combine_variances(
    variance1: Array, df1: Any, variance2: Array, df2: Any, weights: tuple[Any, Any] = (1.0, 1.0)
) -> tuple[FloatArray, FloatArray]:
    """Return the square root of a weighted sum of two independent variance estimates, and its df.

    The variances and both results are shaped (replicate,). The df follow Satterthwaite (1946).
    """
    if isinstance(df1, np.ndarray) or isinstance(df2, np.ndarray):
        terms = np.broadcast_arrays(weights[0] * variance1, df1, weights[1] * variance2, df2)
        return _combine_varying_terms(*map(as_readonly_float_array, terms))
    return _compute_satterthwaite(
        as_readonly_float_array(variance1),
        float(weights[0]),
        float(df1),
        as_readonly_float_array(variance2),
        float(weights[1]),
        float(df2),
    )


def estimate_welch_difference(y1: Array, y2: Array) -> Estimate:
    """Estimate the mean of `y2` minus the mean of `y1`, allowing unequal variances."""
    n1, n2 = count_observations(y1), count_observations(y2)
    mean1, variance1 = mean_variance(y1)
    mean2, variance2 = mean_variance(y2)
    se, df = combine_variances(variance1, n1 - 1, variance2, n2 - 1, weights=(1 / n1, 1 / n2))
    return Estimate(mean2 - mean1, se=se, df=df)


def estimate_pooled_difference(y1: Array, y2: Array) -> Estimate:
    """Estimate the mean of `y2` minus the mean of `y1`, with one pooled variance."""
    n1, n2 = count_observations(y1), count_observations(y2)
    mean1, variance1 = mean_variance(y1)
    mean2, variance2 = mean_variance(y2)
    df = n1 + n2 - 2
    within_ss = variance1 * (n1 - 1) + variance2 * (n2 - 1)
    return Estimate(mean2 - mean1, se=_compute_scaled_sqrt(within_ss, np.divide(1 / n1 + 1 / n2, df)), df=df)


def _compute_contrast(*means: FloatArray) -> FloatArray:
    return means[0] if len(means) == 1 else means[1] - means[0]


def estimate_mean_by_bootstrap(*groups: Array, interval: str, **options: Any) -> Estimate:
    """Bootstrap the mean of one group, or the second group's mean minus the first's.

    `interval` and `options` are passed to `bootstrap`. The bootstrap-t interval uses the unequal-variance SE.
    """

    def estimate_contrast_with_se(*moments: FloatArray) -> Estimate:
        """Take three resampled means for each group: of y, of y - y[0], and of the square of y - y[0]."""
        squared_se = np.zeros(len(moments[0]))
        for y, shifted_mean, shifted_mean_square in zip(groups, moments[1::3], moments[2::3], strict=True):
            variance = shifted_mean_square - shifted_mean * shifted_mean
            # A constant resample has a variance of 0, up to rounding error.
            squared_se += np.where(variance <= 1e-13 * shifted_mean_square, 0.0, variance) / (len(y) - 1)
        return Estimate(_compute_contrast(*moments[::3]), se=np.sqrt(squared_se))

    if interval == "t":
        variables = [(y, y - y[0], np.square(y - y[0])) for y in groups]
        estimate = bootstrap(estimate_contrast_with_se, *variables, interval=interval, of_means=True, **options)
    else:
        estimate = bootstrap(_compute_contrast, *groups, interval=interval, of_means=True, **options)
    estimate.extras.clear()  # no resample can fail, since each has a mean
    return estimate

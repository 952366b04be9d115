"""Two independent groups: the difference in means, its standardized form, and the ratio of SDs."""

from typing import Any

import numpy as np

from mcstudy.catalogue.shared import rank_truths
from mcstudy.catalogue.shared.estimands import DIFFERENCE, SD_RATIO, STANDARDIZED
from mcstudy.catalogue.shared.rank_estimands import EQUAL_DISTRIBUTIONS, EQUAL_MEDIANS, SUPERIORITY
from mcstudy.catalogue.shared.schemas import TWO_GROUPS
from mcstudy.estimators.effect_sizes import standardize_effect
from mcstudy.estimators.means import combine_variances, estimate_pooled_difference, estimate_welch_difference
from mcstudy.kernels.compilation.jit import Array, FloatArray
from mcstudy.kernels.sampling.streams import BatchGenerator
from mcstudy.kernels.special.critical_values import f_critical
from mcstudy.kernels.special.elementary import sqrt
from mcstudy.kernels.special.noncentral_t import compute_noncentral_p_value, compute_noncentrality_interval
from mcstudy.kernels.statistics.weighted import count_observations, mean_variance
from mcstudy.model import tails
from mcstudy.model.design import design
from mcstudy.model.distributions import NORMAL, Distribution
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method
from mcstudy.model.parameters import (
    Effect,
    Location,
    OutcomeDistribution,
    SecondDistribution,
    Size,
    Spread,
    same_as,
)
from mcstudy.model.population import Population
from mcstudy.model.subjects import draw_group


def _compute_truths(
    population: Population,
    n: int,
    n2: int,
    mean: float,
    difference: float,
    sd: float,
    sd2: float,
    distribution: Distribution,
    distribution2: Distribution,
) -> dict[str, Any]:
    y1 = population.outcome(mean + sd * population.term(distribution))
    y2 = population.outcome(mean + difference + sd2 * population.term(distribution2))
    return {
        "difference": lambda: y2.mean - y1.mean,
        "standardized": lambda: (y2.mean - y1.mean) / np.sqrt((y1.variance + y2.variance) / 2),
        "sd_ratio": lambda: y2.sd / y1.sd,
        "superiority": lambda: rank_truths.compute_superiority(population, y1, y2),
        "equal_distributions": lambda: rank_truths.compute_kolmogorov_distance(population, [y1, y2]),
        "equal_medians": lambda: rank_truths.compute_distance_at_median(population, [y1, y2], [n, n2]),
    }


@design(
    batch=True,
    deferred=True,
    truth=_compute_truths,
    outcome=("y1", "y2"),
    schema=TWO_GROUPS,
    estimands=[DIFFERENCE, STANDARDIZED, SD_RATIO, SUPERIORITY, EQUAL_DISTRIBUTIONS, EQUAL_MEDIANS],
)
def two_groups(
    rng: BatchGenerator,
    n: Size = 20,
    n2: Size = same_as("n"),
    mean: Location = 400.0,
    difference: Effect = 0.0,
    sd: Spread = 50.0,
    sd2: Spread = same_as("sd"),
    distribution: OutcomeDistribution = NORMAL,
    distribution2: SecondDistribution = same_as("distribution"),
) -> dict[str, Array]:
    """Two independent groups, or a trial with only a post-test (arrays y1, y2).

    n: the size of the first group
    n2: the size of the second group
    mean: the first group's mean
    difference: the second group's mean minus the first's
    sd: the first group's SD
    sd2: the second group's SD
    """
    return {
        "y1": draw_group(rng, distribution, mean, sd, n),
        "y2": draw_group(rng, distribution2, mean + difference, sd2, n2),
    }


@method(batch=True, deferred=True, padded=True, estimands=[DIFFERENCE], designs=["two_groups"])
def welch(y1: Array, y2: Array) -> dict[str, Estimate]:
    """Welch's t, which allows unequal variances."""
    return {"difference": estimate_welch_difference(y1, y2)}


@method(batch=True, deferred=True, padded=True, estimands=[DIFFERENCE], designs=["two_groups"], for_data=False)
def student(y1: Array, y2: Array) -> dict[str, Estimate]:
    """Student's t, which pools the variances."""
    return {"difference": estimate_pooled_difference(y1, y2)}


def _estimate_standardized_difference(y1: Array, y2: Array, *, corrected: bool, sd_error: bool) -> Estimate:
    _, variance1 = mean_variance(y1)
    _, variance2 = mean_variance(y2)
    df1, df2 = count_observations(y1) - 1, count_observations(y2) - 1
    sd, sd_df = combine_variances(variance1, df1, variance2, df2, weights=(0.5, 0.5))
    return standardize_effect(estimate_welch_difference(y1, y2), sd, sd_df, corrected, sd_error)


@method(batch=True, deferred=True, padded=True, estimands=[STANDARDIZED], designs=["two_groups"])
def cohen(y1: Array, y2: Array, sd_error: bool = True) -> dict[str, Estimate]:
    """Cohen's d: the difference divided by the square root of the mean variance.

    Much software divides by the pooled SD, as pooled_d does. The interval is normal, with the SD's sampling error.
    With sd_error = false, its interval is Welch's divided by that SD.
    """
    return {"standardized": _estimate_standardized_difference(y1, y2, corrected=False, sd_error=sd_error)}


@method(batch=True, deferred=True, padded=True, estimands=[STANDARDIZED], designs=["two_groups"])
def hedges(y1: Array, y2: Array, sd_error: bool = True) -> dict[str, Estimate]:
    """Hedges's g: cohen's estimate, on the root mean variance, with its small-sample bias removed."""
    return {"standardized": _estimate_standardized_difference(y1, y2, corrected=True, sd_error=sd_error)}


@method(batch=True, deferred=True, estimands=[SD_RATIO], designs=["two_groups"])
def f_ratio(y1: Array, y2: Array, null_value: float, alternative: str) -> dict[str, Estimate]:
    """The second SD divided by the first, with the F interval and test. Both assume normal data."""
    numerator_df = len(y2) - 1
    denominator_df = len(y1) - 1
    variance_ratio = mean_variance(y2)[1] / mean_variance(y1)[1]
    sd_ratio = sqrt(variance_ratio)

    def compute_interval(level: float) -> tuple[FloatArray, FloatArray]:
        lower_critical, upper_critical = f_critical(level, numerator_df, denominator_df)
        return sd_ratio / np.sqrt(upper_critical), sd_ratio / np.sqrt(lower_critical)

    p = tails.f(variance_ratio / np.square(null_value), numerator_df, denominator_df, alternative)
    return {"sd_ratio": Estimate(sd_ratio, limits=compute_interval, p=p)}


@method(batch=True, estimands=[STANDARDIZED], designs=["two_groups"], usual=False, for_data=True)
def pooled_d(y1: Array, y2: Array, null_value: float, alternative: str) -> dict[str, Estimate]:
    """Cohen's d on the pooled SD, with the noncentral t interval and test. Both assume normal data with equal SDs."""
    difference = estimate_pooled_difference(y1, y2)
    df = len(y1) + len(y2) - 2
    d_per_t = np.sqrt(1 / len(y1) + 1 / len(y2))
    t = difference.estimate / difference.se

    def compute_interval(level: float) -> tuple[FloatArray, FloatArray]:
        lower, upper = compute_noncentrality_interval(t, df, level)
        return lower * d_per_t, upper * d_per_t

    if np.any(null_value):
        p = tails.wrap_p_values(compute_noncentral_p_value(t, df, null_value / d_per_t, alternative))
    else:
        p = tails.t(t, df, alternative)
    failed = {"the standardizing SD is 0": difference.se == 0}
    return {"standardized": Estimate(t * d_per_t, limits=compute_interval, p=p, failed=failed)}

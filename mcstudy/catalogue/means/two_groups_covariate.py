"""Two groups with a covariate: the difference at one value of it, and the difference in slopes."""

import functools
from typing import Annotated, Any, NamedTuple

import numpy as np

from mcstudy.catalogue.shared.estimands import DIFFERENCE
from mcstudy.catalogue.shared.linear_projection import compute_linear_projection
from mcstudy.catalogue.shared.rounding import round_negligible_to_zero
from mcstudy.estimators.effect_sizes import standardize_effect
from mcstudy.estimators.linear import estimate_ancova_difference, fit_group_regressions
from mcstudy.estimators.means import combine_variances, estimate_welch_difference
from mcstudy.kernels.compilation.jit import Array, FloatArray
from mcstudy.kernels.regression.least_squares import add_combination
from mcstudy.kernels.sampling.streams import BatchGenerator
from mcstudy.kernels.statistics.moments import mean_variance
from mcstudy.model.design import design
from mcstudy.model.distributions import NORMAL, Distribution
from mcstudy.model.estimand import Estimand
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method
from mcstudy.model.parameters import (
    Correlation,
    Effect,
    Location,
    OutcomeDistribution,
    ParameterSpec,
    Positive,
    SecondDistribution,
    Spread,
    same_as,
)
from mcstudy.model.population import ConditionalTruth, Population
from mcstudy.model.precision import require_resolvable_sd
from mcstudy.model.schema import Schema, Variable
from mcstudy.model.subjects import select_generator

ADJUSTED_DIFFERENCE = Estimand("adjusted_difference", "effect")
ADJUSTED_STANDARDIZED = Estimand("adjusted_standardized", "unitless", null=0.0)
SLOPE_DIFFERENCE = Estimand("slope_difference", "effect")
SLOPE_DIFFERENCE_2SD = Estimand("slope_difference_2sd", "effect")

RegressionSize = Annotated[int, ParameterSpec(is_integer=True, at_least=3)]
Number = Annotated[float, ParameterSpec()]


class _ProjectionDifference(NamedTuple):
    """The second group's linear projection minus the first's. With priors the fields are arrays."""

    at_centre: Any
    slope: Any
    residual_sd: Any  # the square root of the groups' mean residual variance


def _compute_pooled_mean(x1: Array, x2: Array) -> FloatArray:
    mean1, _ = mean_variance(x1)
    mean2, _ = mean_variance(x2)
    return mean1 + (mean2 - mean1) * (len(x2) / (len(x1) + len(x2)))


def _compute_two_sds(x1: Array, x2: Array) -> FloatArray:
    """Compute twice the covariate's SD within groups."""
    return np.sqrt(2 * (mean_variance(x1)[1] + mean_variance(x2)[1]))


def _compute_truths(
    population: Population,
    n: int,
    n2: int,
    mean: float,
    difference: float,
    sd: float,
    sd2: float,
    r: float,
    r2: float,
    covariate_mean: float,
    covariate_mean2: float,
    covariate_sd: float,
    covariate_sd2: float,
    at: float | None,
    distribution: Distribution,
    distribution2: Distribution,
) -> dict[str, Any]:
    # Moments are taken within each group, so the groups can share terms. Identical groups then simulate identically.
    z = population.term()
    error = population.term(distribution)
    error2 = error if distribution2 == distribution else population.term(distribution2)
    y1 = population.outcome(mean + sd * (r * z + np.sqrt(1 - r**2) * error))
    y2 = population.outcome(mean + difference + sd2 * (r2 * z + np.sqrt(1 - r2**2) * error2))
    centre = covariate_mean + (covariate_mean2 - covariate_mean) * n2 / (n + n2) if at is None else at
    two_sds = np.sqrt(2 * (covariate_sd**2 + covariate_sd2**2))

    @functools.cache
    def compare_projections() -> _ProjectionDifference:
        first = compute_linear_projection(y1, covariate_mean - centre + covariate_sd * z)
        second = compute_linear_projection(y2, covariate_mean2 - centre + covariate_sd2 * z)
        return _ProjectionDifference(
            at_centre=round_negligible_to_zero(second.intercept - first.intercept, y2.mean - y1.mean),
            slope=round_negligible_to_zero(second.slopes[0] - first.slopes[0], first.slopes[0]),
            residual_sd=np.sqrt((first.residual_sd**2 + second.residual_sd**2) / 2),
        )

    def compute_adjusted_difference(divisor: Any) -> ConditionalTruth:
        projections = compare_projections()
        return ConditionalTruth(
            value=projections.at_centre / divisor,
            slope=projections.slope / divisor if at is None else 0.0,
            offset=lambda x1, x2: _compute_pooled_mean(x1, x2) - centre,
        )

    def compute_slope_difference_per_two_sds() -> ConditionalTruth:
        slope = compare_projections().slope
        return ConditionalTruth(
            value=slope * two_sds, slope=slope, offset=lambda x1, x2: _compute_two_sds(x1, x2) - two_sds
        )

    return {
        "adjusted_difference": lambda: compute_adjusted_difference(1.0),
        "adjusted_standardized": lambda: compute_adjusted_difference(compare_projections().residual_sd),
        "slope_difference": lambda: compare_projections().slope,
        "slope_difference_2sd": compute_slope_difference_per_two_sds,
        "difference": lambda: y2.mean - y1.mean,
    }


def _validate_parameters(
    n: int, covariate_mean: float, covariate_mean2: float, covariate_sd: float, covariate_sd2: float
) -> None:
    sds = (covariate_sd, covariate_sd2)
    require_resolvable_sd("covariate_sd", sds, "covariate_mean", (covariate_mean, covariate_mean2), n)


def _draw_group(
    rng: BatchGenerator,
    distribution: Distribution,
    size: int,
    *,
    y_mean: Any,
    y_sd: Any,
    r: Any,
    x_mean: Any,
    x_sd: Any,
) -> tuple[FloatArray, FloatArray]:
    """Draw a normal covariate x and an outcome y with correlation `r`, each shaped (observation, replicate)."""
    rng = select_generator(rng, size, 2, distribution)
    x = rng.normal(x_mean, x_sd, size)
    y = distribution.draw(rng, y_mean, y_sd * np.sqrt(1 - r**2), size)
    return x, add_combination(y, [x], r * y_sd / x_sd, x_mean)


@design(
    batch=True,
    deferred=True,
    truth=_compute_truths,
    outcome=("y1", "y2"),
    check=_validate_parameters,
    schema=Schema(Variable("x", ("x1", "x2")), Variable("y", ("y1", "y2")), size_parameters=("n", "n2")),
    estimands=[ADJUSTED_DIFFERENCE, ADJUSTED_STANDARDIZED, SLOPE_DIFFERENCE, SLOPE_DIFFERENCE_2SD, DIFFERENCE],
)
def two_groups_covariate(
    rng: BatchGenerator,
    n: RegressionSize = 20,
    n2: RegressionSize = same_as("n"),
    mean: Location = 400.0,
    difference: Effect = 0.0,
    sd: Spread = 50.0,
    sd2: Spread = same_as("sd"),
    r: Correlation = 0.7,
    r2: Correlation = same_as("r"),
    covariate_mean: Number = 0.0,
    covariate_mean2: Number = same_as("covariate_mean"),
    covariate_sd: Positive = 1.0,
    covariate_sd2: Positive = same_as("covariate_sd"),
    at: Annotated[float | None, ParameterSpec()] = None,
    distribution: OutcomeDistribution = NORMAL,
    distribution2: SecondDistribution = same_as("distribution"),
) -> dict[str, Array]:
    """Two independent groups, each with its own regression on a normal covariate (arrays x1, y1, x2, y2).

    n: the size of the first group
    n2: the size of the second group
    mean: the first group's mean outcome
    difference: the second group's mean outcome minus the first's, before any adjustment
    sd: the first group's SD of the outcome, before any adjustment
    sd2: the second group's SD of the outcome
    r: the correlation of outcome and covariate in the first group
    r2: that correlation in the second group
    covariate_mean: the first group's mean of the covariate
    covariate_mean2: the second group's mean of the covariate
    covariate_sd: the first group's SD of the covariate
    covariate_sd2: the second group's SD of the covariate
    at: the covariate value at which groups are compared; if none, the sample mean, on which the truth is conditional
    """
    x1, y1 = _draw_group(rng, distribution, n, y_mean=mean, y_sd=sd, r=r, x_mean=covariate_mean, x_sd=covariate_sd)
    x2, y2 = _draw_group(
        rng, distribution2, n2, y_mean=mean + difference, y_sd=sd2, r=r2, x_mean=covariate_mean2, x_sd=covariate_sd2
    )
    return {"x1": x1, "y1": y1, "x2": x2, "y2": y2}


@method(
    batch=True,
    deferred=True,
    estimands=[ADJUSTED_DIFFERENCE, ADJUSTED_STANDARDIZED, SLOPE_DIFFERENCE, SLOPE_DIFFERENCE_2SD],
    designs=["two_groups_covariate"],
)
def separate_slopes(x1: Array, y1: Array, x2: Array, y2: Array, at: float | None) -> dict[str, Any]:
    """A regression and a residual variance for each group, with Satterthwaite's df.

    It standardizes by the residual SD, and gives the difference in slopes per unit of the covariate and per two of its
    SDs in the sample.
    """
    regressions = fit_group_regressions(x1, y1, x2, y2)
    adjusted_difference = regressions.estimate_difference_at(regressions.x_mean if at is None else at)

    def standardize_difference() -> Estimate:
        first, second = regressions
        sd, sd_df = combine_variances(first.variance, first.df, second.variance, second.df, weights=(0.5, 0.5))
        estimate = standardize_effect(adjusted_difference, sd, sd_df, corrected=False)
        estimate.failed = {**regressions.failed, **(estimate.failed or {})}
        return estimate

    def estimate_slope_difference_per_two_sds() -> Estimate:
        per_unit = regressions.estimate_slope_difference()
        two_sds = _compute_two_sds(x1, x2)
        return Estimate(per_unit.estimate * two_sds, se=per_unit.se * two_sds, df=per_unit.df, failed=per_unit.failed)

    return {
        "adjusted_difference": adjusted_difference,
        "adjusted_standardized": standardize_difference,
        "slope_difference": regressions.estimate_slope_difference,
        "slope_difference_2sd": estimate_slope_difference_per_two_sds,
    }


@method(batch=True, deferred=True, estimands=[ADJUSTED_DIFFERENCE], designs=["two_groups_covariate"])
def common_slope(x1: Array, y1: Array, x2: Array, y2: Array) -> dict[str, Estimate]:
    """Standard ANCOVA, with one slope and one residual variance for both groups."""
    return {"adjusted_difference": estimate_ancova_difference(x1, y1, x2, y2)}


@method(batch=True, deferred=True, estimands=[ADJUSTED_DIFFERENCE, DIFFERENCE], designs=["two_groups_covariate"])
def unadjusted(y1: Array, y2: Array) -> dict[str, Estimate]:
    """Welch's t, ignoring the covariate. It is biased for the adjusted difference if the covariate means differ."""
    return dict.fromkeys(["adjusted_difference", "difference"], estimate_welch_difference(y1, y2))

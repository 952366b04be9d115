"""Validity: a practical measure calibrated against a criterion."""

import functools
from typing import Annotated, Any

import numpy as np

from mcstudy.catalogue.shared.estimands import ERROR, R
from mcstudy.catalogue.shared.linear_projection import compute_linear_projection
from mcstudy.catalogue.shared.rounding import round_negligible_to_zero
from mcstudy.errors import require
from mcstudy.estimators.differences import subtract_measurements
from mcstudy.estimators.linear import (
    CONSTANT_VARIABLE,
    build_correlation_estimate,
    build_slope_estimate,
    estimate_fitted_value,
    estimate_residual_sd,
)
from mcstudy.estimators.means import estimate_mean
from mcstudy.kernels.compilation.jit import FloatArray
from mcstudy.kernels.regression.least_squares import add_combination, fit_least_squares
from mcstudy.kernels.sampling.streams import BatchGenerator
from mcstudy.model.design import design
from mcstudy.model.distributions import NORMAL, Distribution
from mcstudy.model.estimand import Estimand
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method
from mcstudy.model.parameters import Effect, Location, OutcomeDistribution, ParameterSpec, Spread, SpreadOrZero
from mcstudy.model.population import ConditionalTruth, Population
from mcstudy.model.precision import require_resolvable_sd
from mcstudy.model.schema import Schema, Variable
from mcstudy.model.subjects import select_generator

CALIBRATION_ESTIMANDS = [
    Estimand("slope", "unitless", 0.0),
    Estimand("intercept", "effect"),
    ERROR,
    R,
    Estimand("mean_bias", "effect"),
    Estimand("true_score_slope", "unitless", 0.0),
]
PREDICTION_ESTIMANDS = [Estimand("predicted_mean", "location"), Estimand("predicted_value", "location")]


def _validate_parameters(
    n: int, mean: float, sd: float, slope: float, error: float, practical_error: float, units: str
) -> None:
    if units == "raw":
        require_resolvable_sd("error", error, "slope × mean", (slope * mean, slope * sd), n)
    require(
        practical_error < sd,
        f"practical_error is a component of sd, so it must be below {sd:g}, got {practical_error:g}.",
    )


def _compute_truths(
    population: Population,
    mean: float,
    sd: float,
    intercept: float,
    slope: float,
    error: float,
    practical_error: float,
    distribution: Distribution,
) -> dict[str, Any]:
    true_score = mean + np.sqrt(sd**2 - practical_error**2) * population.term(distribution)
    y = population.outcome(intercept + slope * true_score + error * population.term(distribution))
    x = population.outcome(true_score + practical_error * population.term(distribution))
    get_projection = functools.cache(lambda: compute_linear_projection(y, x))
    transform = population.scale.transform
    # On the model's scale the line is defined even if the terms have infinite variance, unless error attenuates it.
    is_line_defined = (practical_error == 0) | (distribution.moment_limit > 2)
    attenuation = np.where(is_line_defined, (practical_error / sd) ** 2, np.nan)[()]

    def compute_slope() -> Any:
        if population.is_linear:
            return slope * (1 - attenuation)
        return get_projection().slopes[0]

    def compute_intercept() -> Any:
        if population.is_linear:
            return intercept + slope * mean * attenuation
        return round_negligible_to_zero(get_projection().intercept, y.mean)

    def build_predicted_mean() -> ConditionalTruth:
        # A simulated line has its smallest Monte Carlo error near the mean of x.
        centre = np.nan_to_num(transform(np.array([np.mean(mean)]))[0], neginf=0.0)
        value_at_centre = compute_intercept() + compute_slope() * centre
        return ConditionalTruth(value_at_centre, compute_slope(), lambda x: transform(x[-1]) - centre)

    def compute_true_score_slope() -> float:
        return compute_linear_projection(y, population.outcome(true_score)).slopes[0]

    truths: dict[str, Any] = {
        "slope": compute_slope,
        "intercept": compute_intercept,
        "error": lambda: get_projection().residual_sd,
        "r": lambda: x.correlation(y),
        "mean_bias": lambda: round_negligible_to_zero(x.mean - y.mean, 1e-5 * y.mean),
        "predicted_mean": build_predicted_mean,
        "predicted_value": ConditionalTruth(0.0, 1.0, lambda y: transform(y[-1])),
    }
    if np.any(practical_error):
        truths["true_score_slope"] = slope if population.is_linear else compute_true_score_slope
    return truths


@design(
    batch=True,
    deferred=True,
    truth=_compute_truths,
    outcome=("y", "x"),
    check=_validate_parameters,
    schema=Schema(Variable("x"), Variable("y"), size_parameters=("n",)),
    estimands=[*CALIBRATION_ESTIMANDS, *PREDICTION_ESTIMANDS],
    null_parameters={"slope": "slope", "r": ("error", "practical_error"), "error": ("error", "practical_error")},
)
def validity(
    rng: BatchGenerator,
    n: Annotated[int, ParameterSpec(is_integer=True, at_least=3)] = 20,
    mean: Location = 400.0,
    sd: Spread = 50.0,
    intercept: Effect = 0.0,
    slope: float = 1.0,
    error: Spread = 20.0,
    practical_error: SpreadOrZero = 0.0,
    distribution: OutcomeDistribution = NORMAL,
) -> dict[str, FloatArray]:
    """A practical measure calibrated against a criterion (arrays x and y, respectively).

    A scale transforms both. In percent units y = (1 + intercept / 100) × x^slope, apart from error.

    n: the number of subjects
    mean: the practical measure's mean
    sd: the practical measure's SD, including its measurement error
    intercept: the intercept of the criterion on the practical measure's true score
    slope: the slope of the criterion on that true score
    error: the criterion's SD about that line
    practical_error: the practical measure's SD about its true score; it attenuates the slope that calibration estimates
    """
    rng = select_generator(rng, n, 3, distribution)
    x = distribution.draw(rng, mean, np.sqrt(sd**2 - practical_error**2), n)
    y = add_combination(distribution.draw(rng, intercept + slope * mean, error, n), [x], slope, mean)
    if np.any(practical_error):
        x += distribution.draw(rng, 0.0, practical_error, n)
    return {"x": x, "y": y}


@method(batch=True, deferred=True, estimands=CALIBRATION_ESTIMANDS, designs=["validity"])
def calibration(x: FloatArray, y: FloatArray, null_value: float, alternative: str) -> dict[str, Any]:
    """The least-squares line of y on x, its standard error of the estimate, Pearson's r, and the mean of x - y.

    With error in x this is still the line for prediction, but its slope is biased for the true-score slope.
    """
    fit = fit_least_squares([x], y)

    def estimate_r() -> Estimate:
        r = fit.slopes[0] / np.sqrt(fit.inverse[0, 0] * fit.tss)
        failed = fit.failed | {CONSTANT_VARIABLE: fit.tss == 0}
        return build_correlation_estimate(r, fit.n, null_value, alternative, failed)

    return {
        "slope": lambda: build_slope_estimate(fit, 0),
        "intercept": lambda: estimate_fitted_value(fit, 0.0),
        "error": lambda: estimate_residual_sd(fit, null_value, alternative),
        "r": estimate_r,
        "mean_bias": lambda: estimate_mean(subtract_measurements(x, y)),
        "true_score_slope": lambda: build_slope_estimate(fit, 0),
    }


@method(batch=True, estimands=PREDICTION_ESTIMANDS, designs=["validity"], usual=False)
def prediction(x: FloatArray, y: FloatArray) -> dict[str, Estimate]:
    """The confidence and prediction intervals at the last subject's x, from a line fitted to the other subjects."""
    fit = fit_least_squares([x[:-1]], y[:-1])
    return {
        "predicted_mean": estimate_fitted_value(fit, x[-1]),
        "predicted_value": estimate_fitted_value(fit, x[-1], for_new_subject=True),
    }

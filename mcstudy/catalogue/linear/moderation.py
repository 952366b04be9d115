"""Moderation: a predictor's slope that depends linearly on a second predictor."""

import functools
import math
from typing import Annotated, Any, NamedTuple

import numpy as np

from mcstudy.catalogue.shared.linear_projection import compute_linear_projection
from mcstudy.estimators.linear import build_slope_estimate
from mcstudy.kernels.compilation.jit import BoolArray, FloatArray, allocate_aligned, as_readonly_float_array, kernel
from mcstudy.kernels.regression.least_squares import LeastSquaresFit, fit_least_squares, stack_weights
from mcstudy.kernels.sampling.streams import BatchGenerator
from mcstudy.kernels.special.critical_values import t_critical
from mcstudy.kernels.statistics.moments import count_within, mean_variance
from mcstudy.kernels.statistics.sharing import share_within_block
from mcstudy.model.design import design
from mcstudy.model.distributions import NORMAL, Distribution
from mcstudy.model.estimand import Estimand
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method
from mcstudy.model.parameters import Correlation, Effect, Location, OutcomeDistribution, ParameterSpec, Spread
from mcstudy.model.population import ConditionalTruth, Population
from mcstudy.model.schema import Schema, Variable

_MODERATOR_Z_SCORES = {"simple_slope_low": -1.0, "simple_slope_mean": 0.0, "simple_slope_high": 1.0}
MODERATION = Estimand("moderation", "effect")
SIMPLE_SLOPES = [Estimand(name, "effect") for name in _MODERATOR_Z_SCORES]
CROSSOVER = Estimand("crossover", "unitless")


def _build_simple_slope_truth(slope: float, interaction: float, z_score: float) -> ConditionalTruth:
    """Build the true slope of x where w is `z_score` sample SDs from its sample mean."""

    def compute_offset(w: FloatArray) -> FloatArray:
        w_mean, w_variance = mean_variance(w)
        return w_mean + z_score * (np.sqrt(w_variance) - 1)

    return ConditionalTruth(slope + interaction * z_score, interaction, compute_offset)


def _compute_truths(
    population: Population,
    mean: float,
    slope: float,
    moderator_slope: float,
    moderation: float,
    correlation: float,
    error: float,
    distribution: Distribution,
) -> dict[str, Any]:
    w = population.term()
    x = correlation * w + np.sqrt(1 - correlation**2) * population.term()
    additive_part = mean + slope * x + moderator_slope * w + error * population.term(distribution)
    exponential_rate = population.scale._replace(rounding=0.0).rate or 0
    if population.is_linear:
        population.outcome(additive_part + moderation * correlation)  # the reference outcome; only its mean is used
        interaction = moderation
    elif 2 * exponential_rate * np.max(np.abs(moderation) * (1 + np.sign(moderation) * correlation)) >= 1:
        slope = interaction = math.nan  # the exponential of the product term has infinite variance
    else:
        product = x * w
        y = population.outcome(additive_part + moderation * product)
        slope, _, interaction = compute_linear_projection(y, x, w, product).slopes
    simple_slope_truths = {
        name: _build_simple_slope_truth(slope, interaction, z_score) for name, z_score in _MODERATOR_Z_SCORES.items()
    }
    crossover = -slope / np.where(moderation != 0, interaction, np.nan)[()]
    return {"moderation": interaction, **simple_slope_truths, "crossover": crossover}


@kernel
def _add_interaction_model(x: FloatArray, w: FloatArray, y: FloatArray, coefficients: FloatArray) -> None:
    """Add to the errors `x` and `y` their predictions. `coefficients` are the correlation and the three slopes."""
    correlation, slope, moderator_slope, interaction = (
        coefficients[0],
        coefficients[1],
        coefficients[2],
        coefficients[3],
    )
    for i in range(len(y)):
        for r in range(y.shape[1]):
            x[i, r] += correlation[r] * w[i, r]
        for r in range(y.shape[1]):
            y[i, r] += (slope[r] + interaction[r] * w[i, r]) * x[i, r] + moderator_slope[r] * w[i, r]


@design(
    batch=True,
    deferred=True,
    truth=_compute_truths,
    outcome="y",
    schema=Schema(Variable("x"), Variable("w"), Variable("y"), size_parameters=("n",)),
    estimands=[MODERATION, *SIMPLE_SLOPES, CROSSOVER],
)
def moderation(
    rng: BatchGenerator,
    n: Annotated[int, ParameterSpec(is_integer=True, at_least=5)] = 100,
    mean: Location = 400.0,
    slope: Effect = 0.3,
    moderator_slope: Effect = 0.3,
    moderation: Effect = 0.2,
    correlation: Correlation = 0.0,
    error: Spread = 1.0,
    distribution: OutcomeDistribution = NORMAL,
) -> dict[str, FloatArray]:
    """An outcome (array y) whose slope on a predictor (x) changes with a moderator (w). Both are standard normal.

    n: the number of subjects
    mean: the outcome's mean with x and w at 0
    slope: the slope on x, with w at 0
    moderator_slope: the slope on w, with x at 0
    moderation: the interaction: the change in the slope on x per unit of w
    correlation: the correlation of x and w
    error: the SD of the errors
    """
    w = rng.normal(size=n)
    x = rng.normal(0.0, np.sqrt(1 - correlation**2), n)
    y = distribution.draw(rng, mean, error, n)
    coefficients = np.broadcast_to(stack_weights(correlation, slope, moderator_slope, moderation), (4, rng.replicates))
    _add_interaction_model(x, w, y, as_readonly_float_array(coefficients))
    return {"x": x, "w": w, "y": y}


class JohnsonNeymanRegion(NamedTuple):
    """The values of the centred moderator at which the simple slope is significant."""

    lower: FloatArray  # NaN, like `upper`, if there is no boundary
    upper: FloatArray
    is_significant_outside: BoolArray  # otherwise the slope is significant between the boundaries


class SimpleSlope(NamedTuple):
    """The slope on x as a function of the centred moderator w: b1 + b3 × w.

    v11, v13 and v33 are the entries of the covariance matrix of b1 and b3.
    """

    b1: FloatArray
    b3: FloatArray
    v11: FloatArray
    v13: FloatArray
    v33: FloatArray

    def evaluate_at(self, w: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the slope at `w` and its variance."""
        return self.b1 + self.b3 * w, self.v11 + w * (2 * self.v13 + w * self.v33)

    def find_significance_region(self, t: float) -> JohnsonNeymanRegion:
        """Solve a w² + 2 b w + c = 0 for the values of w at which the slope is `t` SEs from 0."""
        a = self.b3**2 - t**2 * self.v33
        b = self.b1 * self.b3 - t**2 * self.v13
        c = self.b1**2 - t**2 * self.v11
        # The discriminant b² - ac is expanded to omit the terms that cancel.
        quadratic_form = self.b1**2 * self.v33 - 2 * self.b1 * self.b3 * self.v13 + self.b3**2 * self.v11
        sqrt_discriminant = t * np.sqrt(quadratic_form - t**2 * (self.v11 * self.v33 - self.v13**2))
        q = -(b + np.copysign(sqrt_discriminant, b))
        roots = q / a, c / q
        return JohnsonNeymanRegion(lower=np.minimum(*roots), upper=np.maximum(*roots), is_significant_outside=a > 0)


class _InteractionModel(NamedTuple):
    """The regression of y on x, w and the product of their centred values."""

    fit: LeastSquaresFit
    simple_slope: SimpleSlope
    w_mean: FloatArray
    w_sd: FloatArray


@kernel
def _multiply_deviations(x: FloatArray, x_mean: FloatArray, w: FloatArray, w_mean: FloatArray) -> FloatArray:
    n, replicate_count = x.shape
    product = allocate_aligned(n * replicate_count).reshape(n, replicate_count)
    for i in range(n):
        for r in range(replicate_count):
            product[i, r] = (x[i, r] - x_mean[r]) * (w[i, r] - w_mean[r])
    return product


@share_within_block
def _fit_interaction_model(x: FloatArray, w: FloatArray, y: FloatArray) -> _InteractionModel:
    w_mean, w_variance = mean_variance(w)
    if x.shape != w.shape or x.ndim != 2:
        raise ValueError(f"x and w must both have shape (observation, replicate), got {x.shape} and {w.shape}")
    product = _multiply_deviations(*map(as_readonly_float_array, (x, mean_variance(x)[0], w, w_mean)))
    fit = fit_least_squares([x, w, product], y)
    v11, v13, v33 = (fit.inverse[index] * fit.variance for index in ((0, 0), (0, 2), (2, 2)))
    simple_slope = SimpleSlope(b1=fit.slopes[0], b3=fit.slopes[2], v11=v11, v13=v13, v33=v33)
    return _InteractionModel(fit=fit, simple_slope=simple_slope, w_mean=w_mean, w_sd=np.sqrt(w_variance))


@method(batch=True, deferred=True, estimands=[MODERATION, *SIMPLE_SLOPES], designs=["moderation"])
def simple_slopes(x: FloatArray, w: FloatArray, y: FloatArray) -> dict[str, Any]:
    """Least squares with the product of x and w, and t intervals for the interaction and the simple slopes.

    The simple slopes, and their true values, are at the sample mean of w and one sample SD either side.
    """
    model = _fit_interaction_model(x, w, y)

    def estimate_simple_slope(z_score: float) -> Estimate:
        slope, variance = model.simple_slope.evaluate_at(z_score * model.w_sd)
        return Estimate(slope, np.sqrt(variance), model.fit.df, failed=model.fit.failed)

    slopes = {name: functools.partial(estimate_simple_slope, z_score) for name, z_score in _MODERATOR_Z_SCORES.items()}
    return {"moderation": build_slope_estimate(model.fit, 2), **slopes}


@method(batch=True, deferred=True, estimands=[CROSSOVER], designs=["moderation"], usual=False)
def johnson_neyman(x: FloatArray, w: FloatArray, y: FloatArray, level: float) -> dict[str, Estimate]:
    """The Johnson-Neyman boundaries, as a confidence interval for the w at which the slope on x is 0.

    The interval is infinite unless the slope is significant, at 1 - level, on both sides. Extras give the form of the
    region of significance, and the proportion of subjects in it.
    """
    model = _fit_interaction_model(x, w, y)
    region = model.simple_slope.find_significance_region(t_critical(level, model.fit.df))
    lower = region.lower + model.w_mean
    upper = region.upper + model.w_mean
    is_outside = region.is_significant_outside
    is_between = ~is_outside & (lower < upper)
    proportion_between = count_within(w, lower, upper) / len(w)
    estimate = Estimate(
        lower=np.where(is_outside, lower, -np.inf),
        upper=np.where(is_outside, upper, np.inf),
        failed=model.fit.failed | {"the fit is not finite": ~np.isfinite(model.fit.rss)},
        significant_outside=is_outside,
        significant_between=is_between,
        significant_nowhere=~is_outside & ~is_between,
        significant_share=np.where(is_outside, 1 - proportion_between, proportion_between),
    )
    return {"crossover": estimate}

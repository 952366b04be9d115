"""The multiple regression design and its true values."""

import math
from typing import Annotated, Any, NamedTuple

import numpy as np

from mcstudy.catalogue.shared.correlated_terms import build_exchangeable_weights, validate_exchangeable_correlation
from mcstudy.catalogue.shared.estimands import ERROR
from mcstudy.catalogue.shared.linear_projection import compute_linear_projection
from mcstudy.catalogue.shared.list_parameters import Effects, as_tuple
from mcstudy.catalogue.shared.rounding import round_negligible_to_zero
from mcstudy.errors import require
from mcstudy.kernels.compilation.jit import FloatArray
from mcstudy.kernels.regression.least_squares import add_combination, stack_weights
from mcstudy.kernels.sampling.streams import BatchGenerator, check_size
from mcstudy.kernels.special.elementary import exp
from mcstudy.model.design import design
from mcstudy.model.distributions import NORMAL, Distribution
from mcstudy.model.estimand import Estimand
from mcstudy.model.parameters import Correlation, Count, Location, OutcomeDistribution, ParameterSpec, Size, Spread
from mcstudy.model.population import Population
from mcstudy.model.reference import compute_masked_mean, compute_overall_mean
from mcstudy.model.schema import Schema, Variable
from mcstudy.model.subjects import select_generator


def compute_slope_reference(name: str, x: FloatArray, y: FloatArray) -> FloatArray:
    """Compute the mean of `y` that percents of the slope `name` refer to.

    For a 0/1 predictor it is the mean of the reference category, in which that predictor and those that exclude it
    are all 0. For any other predictor it is the overall mean.
    """
    predictors = x[:, None] if x.ndim == 2 else x
    predictor = predictors[:, int(name.rpartition("_")[2]) - 1]
    if not np.isin(predictor, (0, 1)).all():
        return compute_overall_mean(y)
    is_indicator = np.isin(predictors, (0, 1)).all(axis=0)
    is_same_factor = is_indicator & ~(predictors * predictor[:, None]).any(axis=0)
    return compute_masked_mean(y, (predictor == 0) & ~(predictors * is_same_factor).any(axis=1))


SLOPES = Estimand("slope_*", "effect", reference=compute_slope_reference)
ADJUSTED_MEAN = Estimand("adjusted_mean", "location")
R_SQUARED = Estimand("r_squared", "unitless", 0.0)
PARTIAL_R_SQUARED = Estimand("partial_r_squared", "unitless", 0.0)

_MAX_SLOPES = 500

OptionalList = float | tuple[float, ...] | None


def _compute_category_probabilities(categories: OptionalList, shares: OptionalList) -> FloatArray:
    """Compute the probability of each category, starting with the reference category."""
    category_count = 1 + len(as_tuple(categories))
    weights = np.array(as_tuple(shares) or [1.0] * category_count)
    return weights / weights.sum()


def _validate_parameters(
    n: int, slopes: Effects, correlation: float, categories: OptionalList, shares: OptionalList, tested: int
) -> None:
    for name, values in {"slopes": slopes, "categories": categories, "shares": shares}.items():
        require(
            not any(isinstance(value, tuple) for value in as_tuple(values)), f"{name} must not contain nested lists."
        )
    require(categories is not None or shares is None, "shares requires categories to be set.")
    continuous_count = len(as_tuple(slopes))
    dummy_count = len(as_tuple(categories))
    slope_count = continuous_count + dummy_count
    share_count = len(as_tuple(shares))
    require(
        slope_count <= _MAX_SLOPES,
        f"slopes and categories together must have at most {_MAX_SLOPES} values, got {slope_count}.",
    )
    validate_exchangeable_correlation(continuous_count, correlation, "slopes")
    require(
        share_count in (0, dummy_count + 1),
        f"shares must have {dummy_count + 1} values, one more than categories, got {share_count}.",
    )
    require(tested <= slope_count, f"tested must be at most {slope_count}, the number of slopes, got {tested}.")
    require(n >= slope_count + 2, f"n must be at least {slope_count + 2}, the number of slopes plus 2, got {n}.")
    check_size(n * (slope_count + 1))


def _compute_error_sd_factor(x: FloatArray, scatter: float) -> FloatArray:
    """Compute the heteroscedastic error SD at a standard normal `x`, as a multiple of its root mean square."""
    log_scatter = np.log(scatter)
    return exp(log_scatter * (x - log_scatter))


class _PopulationFit(NamedTuple):
    """The linear projection of the outcome on all predictors."""

    continuous_slopes: list[float]
    category_means: list[float]  # with every continuous predictor at 0
    error_variance: float


def _compute_incremental_variance(slopes: Any, correlation: float, retained_count: int) -> float:
    """Compute the variance that the continuous predictors after the first `retained_count` explain in addition."""
    partial_covariance = correlation * (1 - correlation) / (1 + (retained_count - 1) * correlation)
    added_slopes = slopes[retained_count:]
    return (1 - correlation) * sum(slope**2 for slope in added_slopes) + partial_covariance * sum(added_slopes) ** 2


def _fit_population(
    population: Population,
    *,
    mean: float,
    slopes: tuple[float, ...],
    correlation: float,
    error: float,
    category_effects: tuple[float, ...],
    probabilities: FloatArray,
    scatter: float,
    distribution: Distribution,
) -> _PopulationFit:
    """Project the outcome, on the population's scale, on the predictors. Values are NaN where it has no variance."""
    # The later predictors act only through their weighted sum, which is a multiple of the first predictor plus one
    # orthogonal term.
    first_predictor = population.term()
    orthogonal_term = population.term()
    error_term = population.term(distribution)
    parallel_slope = correlation * sum(slopes[1:])
    orthogonal_slope = np.sqrt(_compute_incremental_variance(slopes, correlation, 1))
    if not population.is_linear and np.any(scatter != 1):
        # The exponential of heteroscedastic errors has no finite mean.
        if population.scale._replace(rounding=0.0).rate or distribution.moment_limit <= 2:
            return _PopulationFit(
                continuous_slopes=[math.nan] * len(slopes),
                category_means=[math.nan] * len(category_effects),
                error_variance=math.nan,
            )
        sd_factors = _compute_error_sd_factor(population.get_simulated_values(first_predictor), scatter)
        error_term = population.wrap_simulated_values(sd_factors) * error_term
    latent_outcome = (
        mean + (slopes[0] + parallel_slope) * first_predictor + orthogonal_slope * orthogonal_term + error * error_term
    )
    outcomes = [population.outcome(latent_outcome + effect) for effect in category_effects]

    def average_over_categories(values: list[Any]) -> Any:
        return sum(probability * value for probability, value in zip(probabilities, values, strict=True))

    population.outcomes.insert(0, average_over_categories(outcomes))  # the default reference for percents
    for index in range(len(slopes) + len(outcomes) - 1):
        population.references[f"slope_{index + 1}"] = population.outcomes[0] if index < len(slopes) else outcomes[0]
    if population.is_linear:
        return _PopulationFit(
            continuous_slopes=list(slopes),
            category_means=[mean + effect for effect in category_effects],
            error_variance=(error * error_term).variance,
        )
    fits = [compute_linear_projection(outcome, first_predictor, orthogonal_term) for outcome in outcomes]
    pooled_first_slope = average_over_categories([fit.slopes[0] for fit in fits])
    pooled_orthogonal_slope = average_over_categories([fit.slopes[1] for fit in fits])
    # Normal predictors that act through one sum keep the ratios of their slopes on every scale (Stein's lemma).
    slope_factor = pooled_orthogonal_slope / np.where(orthogonal_slope > 0, orthogonal_slope, np.inf)
    first_slope = round_negligible_to_zero(pooled_first_slope - slope_factor * parallel_slope, pooled_first_slope)
    mean_squared_errors = [
        fit.residual_sd**2 + (fit.slopes[0] - pooled_first_slope) ** 2 + (fit.slopes[1] - pooled_orthogonal_slope) ** 2
        for fit in fits
    ]
    return _PopulationFit(
        continuous_slopes=[first_slope, *(slope_factor * slope for slope in slopes[1:])],
        category_means=[fit.intercept for fit in fits],
        error_variance=average_over_categories(mean_squared_errors),
    )


def _compute_partial_r_squared(
    fit: _PopulationFit, correlation: float, probabilities: FloatArray, retained_count: int
) -> float:
    """Compute the partial R² of the slopes after the first `retained_count`, given those."""
    continuous_count = len(fit.continuous_slopes)
    # The reduced model merges each category whose slope is dropped with the reference category.
    merged_categories = [0, *range(1 + max(retained_count - continuous_count, 0), len(probabilities))]
    effects = [
        (probabilities[category], fit.category_means[category] - fit.category_means[0])
        for category in merged_categories
    ]
    weighted_sum = sum(probability * effect for probability, effect in effects)
    weighted_square_sum = sum(probability * effect**2 for probability, effect in effects)
    explained_variance = weighted_square_sum - weighted_sum**2 / probabilities[merged_categories].sum()
    if retained_count < continuous_count:
        continuous_variance = _compute_incremental_variance(fit.continuous_slopes, correlation, retained_count)
        explained_variance = explained_variance + continuous_variance
    return explained_variance / (explained_variance + fit.error_variance)


def _compute_truths(
    population: Population,
    mean: float,
    slopes: Effects,
    correlation: float,
    error: float,
    categories: OptionalList,
    shares: OptionalList,
    scatter: float,
    tested: int,
    distribution: Distribution,
) -> dict[str, Any]:
    continuous_slopes = as_tuple(slopes)
    dummy_slopes = as_tuple(categories)
    probabilities = _compute_category_probabilities(categories, shares)
    fit = _fit_population(
        population,
        mean=mean,
        slopes=continuous_slopes,
        correlation=correlation,
        error=error,
        category_effects=(0.0, *dummy_slopes),
        probabilities=probabilities,
        scatter=scatter,
        distribution=distribution,
    )
    reference_mean, *other_means = fit.category_means
    if population.is_linear:  # the parameters themselves, free of rounding error
        all_slopes = [*continuous_slopes, *dummy_slopes]
    else:
        all_slopes = [*fit.continuous_slopes, *(other_mean - reference_mean for other_mean in other_means)]
    return {f"slope_{number}": slope for number, slope in enumerate(all_slopes, 1)} | {
        "adjusted_mean": reference_mean,
        "error": np.sqrt(fit.error_variance),
        "r_squared": lambda: _compute_partial_r_squared(fit, correlation, probabilities, 0),
        "partial_r_squared": lambda: _compute_partial_r_squared(
            fit, correlation, probabilities, len(all_slopes) - tested
        ),
    }


def _draw_continuous_predictors(rng: BatchGenerator, n: int, count: int, correlation: float) -> FloatArray:
    """Draw exchangeable standard normal predictors, shaped (subject, predictor, replicate)."""
    x = rng.normal(size=(n, count))
    if count > 1 and np.any(correlation):
        weights = build_exchangeable_weights(count, correlation)
        common_term = x.sum(axis=1, keepdims=True) * weights.common
        x *= weights.diagonal[0]
        x += common_term
    return x


@design(
    batch=True,
    deferred=True,
    truth=_compute_truths,
    outcome="y",
    check=_validate_parameters,
    schema=Schema(Variable("x"), Variable("y"), size_parameters=("n",)),
    estimands=[SLOPES, ADJUSTED_MEAN, ERROR, R_SQUARED, PARTIAL_R_SQUARED],
)
def regression(
    rng: BatchGenerator,
    n: Size = 50,
    mean: Location = 400.0,
    slopes: Effects = (0.5, 0.2),
    correlation: Correlation = 0.0,
    error: Spread = 1.0,
    categories: Annotated[OptionalList, ParameterSpec("effect", allow_list=True)] = None,
    shares: Annotated[OptionalList, ParameterSpec(above=0, allow_list=True)] = None,
    scatter: Annotated[float, ParameterSpec(at_least=0.1, at_most=10)] = 1.0,
    tested: Count = 1,
    distribution: OutcomeDistribution = NORMAL,
) -> dict[str, FloatArray]:
    """Multiple regression of an outcome (array y) on standard normal predictors and an optional categorical one.

    The array x has a column for each slope.

    n: the number of subjects
    mean: the outcome's mean with every predictor at 0, which is the estimand adjusted_mean
    slopes: the slope on each continuous predictor
    correlation: the correlation of each pair of continuous predictors
    error: the SD of the errors, as a root mean square over subjects
    categories: the effect of each category after the first; each adds a 0/1 column to x, and the next slope
    shares: the relative probability of each category, including the first; equal if none
    scatter: the factor by which the error SD grows per SD of the first predictor
    tested: the number of final slopes that extra_f tests jointly
    """
    continuous_slopes = as_tuple(slopes)
    dummy_slopes = as_tuple(categories)
    is_heteroscedastic = np.any(scatter != 1)
    if not (dummy_slopes or is_heteroscedastic):
        rng = select_generator(rng, n, len(continuous_slopes) + 1, distribution)
    x = _draw_continuous_predictors(rng, n, len(continuous_slopes), correlation)
    if is_heteroscedastic:
        y = distribution.draw(rng, 0.0, error, n) * _compute_error_sd_factor(x[:, 0], scatter) + mean
    else:
        y = distribution.draw(rng, mean, error, n)
    if dummy_slopes:
        category_count = 1 + len(dummy_slopes)
        category = rng.choice(category_count, n, _compute_category_probabilities(categories, shares))
        dummies = category[:, None] == np.arange(1, category_count)[:, None]
        x = np.concatenate([x, dummies], axis=1)
    return {"x": x, "y": add_combination(y, [x], stack_weights(*continuous_slopes, *dummy_slopes))}

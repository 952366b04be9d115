"""True values of the estimands of rank tests, which depend on the order of outcomes and not on their moments.

A `compute_` function takes a population and its outcomes. An `approximate_` function takes a large sample.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special
lazy from scipy import optimize

from mcstudy.kernels.compilation.jit import Array, FloatArray
from mcstudy.kernels.ranking.ranks import midranks
from mcstudy.kernels.ranking.rounded_differences import compute_rounded_differences
from mcstudy.model.distributions import NORMAL, Distribution, NoClosedFormError
from mcstudy.model.population import LinearCombination, Population, SimulatedPopulation, Term
from mcstudy.model.scales import Scale

_DISTANCE_DECIMALS = 8  # the accuracy of the grid search for a distance between distributions
_MAX_ORDERED_GROUPS = 50  # each pair of groups may need a simulation


class _LocationScale(NamedTuple):
    """The distribution of `mean` + `sd` × X, where X has the standardized `distribution`."""

    distribution: Distribution
    mean: float
    sd: float


class _Cdfs(NamedTuple):
    """The distribution functions of several outcomes."""

    points: FloatArray  # ascending, and spanning all the outcomes
    evaluate: Callable[[FloatArray], FloatArray]  # maps (point,) to (outcome, point)


def _compute_tie_upper_bound(scale: Scale, x: Array) -> Array:
    """Compute the largest latent value that is rounded to the same outcome as each latent value in `x`."""
    if not scale.rounding:
        return x
    raw = np.exp(x / 100) if scale.percent else x
    upper_bound = (np.rint(raw / scale.rounding) + 0.5) * scale.rounding
    return 100 * np.log(upper_bound) if scale.percent else upper_bound


def _compute_normal_sd(model: LinearCombination) -> Any:
    """Compute the SD of the latent `model` if it is normal, otherwise return None."""
    if not (model.is_normal and model.weights):
        return None
    return np.sqrt(sum(weight * weight for weight in model.weights.values()))


def _to_location_scale(model: LinearCombination) -> _LocationScale:
    """Express the latent `model` as one shifted and scaled distribution, or raise `NoClosedFormError`."""
    if model.has_priors:
        raise NoClosedFormError
    if (sd := _compute_normal_sd(model)) is not None:
        return _LocationScale(NORMAL, mean=model.constant, sd=sd)
    (term, sd), *other_terms = model.weights.items()
    if other_terms or not isinstance(term, Term) or sd < 0 or term.distribution.zero_probability:
        raise NoClosedFormError
    return _LocationScale(term.distribution, mean=model.constant, sd=sd)


def _build_empirical_cdfs(population: SimulatedPopulation, outcomes: list[LinearCombination]) -> _Cdfs:
    samples = [np.sort(values[~np.isnan(values)]) for values in map(population.get_simulated_values, outcomes)]
    return _Cdfs(
        points=np.unique(np.concatenate([sample[::-128] for sample in samples])),
        evaluate=lambda x: np.array([sample.searchsorted(x, "right") / len(sample) for sample in samples]),
    )


def _build_cdfs(population: Population, outcomes: list[LinearCombination]) -> _Cdfs:
    if isinstance(population, SimulatedPopulation):
        return _build_empirical_cdfs(population, outcomes)
    scale = population.scale
    marginals = [_to_location_scale(population.get_latent_model(outcome)) for outcome in outcomes]
    origin = 0.0 if scale.rounding else marginals[0].mean  # avoids cancellation if the means far exceed the SDs

    def evaluate_mid_cdfs(x: Array, offset: float) -> Array:
        return np.array(
            [distribution.compute_mid_cdf((x - (mean - origin)) / sd + offset) for distribution, mean, sd in marginals]
        )

    def evaluate_cdfs(x: Array) -> Array:
        x = _compute_tie_upper_bound(scale, x)
        # Evaluate just above x, since the mid-CDF counts only half of the probability mass at x.
        probabilities = evaluate_mid_cdfs(x, 1e-10)
        if scale.rounding and (probabilities - evaluate_mid_cdfs(x, -1e-10)).max() > 1e-7:
            raise NoClosedFormError  # a value halfway between two multiples may be rounded in either direction
        return probabilities

    points = [mean - origin + sd * distribution.compute_quadrature()[0] for distribution, mean, sd in marginals]
    return _Cdfs(points=np.unique(np.concatenate(points)), evaluate=evaluate_cdfs)


def compute_kolmogorov_distance(population: Population, groups: list[LinearCombination]) -> float:
    """Compute the maximum difference between the distribution functions of any two `groups`."""
    if population.is_exchangeable(groups):
        return 0.0
    points, evaluate_cdfs = _build_cdfs(population, groups)
    peak_index = int(np.ptp(evaluate_cdfs(points), axis=0).argmax())
    fine_grid = np.linspace(points[max(peak_index - 3, 0)], points[min(peak_index + 3, len(points) - 1)], 1001)
    distances = np.ptp(evaluate_cdfs(np.append(fine_grid, points[peak_index])), axis=0)
    return round(distances.max(), _DISTANCE_DECIMALS)


def compute_distance_at_median(population: Population, groups: list[LinearCombination], sizes: Sequence[int]) -> float:
    """Compute the range over `groups` of the probability of exceeding their median, pooled with the weights `sizes`."""
    if population.is_exchangeable(groups):
        return 0.0
    points, evaluate_cdfs = _build_cdfs(population, groups)
    for _ in range(5):
        median_index = int(np.argmax(np.average(evaluate_cdfs(points), 0, sizes) >= 0.5))
        points = np.linspace(points[max(median_index - 1, 0)], points[median_index], 201)
    return round(np.ptp(evaluate_cdfs(points[-1:])), _DISTANCE_DECIMALS)


def _solve_median(cdf: Callable[[float], Any]) -> float:
    """Solve `cdf(x)` = 0.5 for a standardized variable. Raise `NoClosedFormError` if `cdf` jumps or is flat there."""
    try:
        median = optimize.bisect(lambda x: cdf(x) - 0.5, -4.0, 4.0, xtol=2e-12)
    except ValueError:  # the median is outside the bracket
        raise NoClosedFormError from None
    below = cdf(median - 1e-9)
    above = cdf(median + 1e-9)
    if not 0.5 - 1e-7 < below < 0.5 - 1e-12 < 0.5 + 1e-12 < above < 0.5 + 1e-7:
        raise NoClosedFormError
    return round(median, 10)


def compute_population_median(population: Population, y: LinearCombination) -> float:
    """Compute the median of the outcome `y`, conditional on its being in the scale's domain."""
    if isinstance(population, SimulatedPopulation):
        return np.nanmedian(population.get_simulated_values(y))
    distribution, mean, sd = _to_location_scale(population.get_latent_model(y))
    scale = population.scale
    is_untruncated = scale.percent or scale.has_design_units
    excluded_mass = 0.0 if is_untruncated else distribution.compute_mid_cdf(np.array(-mean / sd))
    if scale.rounding or excluded_mass > 0.5:
        raise NoClosedFormError
    median = _solve_median(lambda x: (distribution.compute_mid_cdf(np.array(x)) - excluded_mass) / (1 - excluded_mass))
    return scale.transform(np.array([mean + sd * median]))[0]


def approximate_pseudomedian(y: Array) -> float:
    """Approximate the pseudomedian from the means of pairs of values in `y`, shaped (observation,)."""
    return np.nanmedian(y + np.roll(y, len(y) // 3)) / 2


def compute_pseudomedian(population: Population, y: LinearCombination) -> float:
    """Compute the median of the mean of two independent copies of the outcome `y`."""
    if isinstance(population, SimulatedPopulation) or not population.is_linear:
        return approximate_pseudomedian(population.get_simulated_values(y))
    distribution, mean, sd = _to_location_scale(y)
    points, weights = distribution.compute_quadrature()
    return mean + sd * _solve_median(lambda x: distribution.compute_mid_cdf(2 * x - points) @ weights)


def compute_superiority(population: Population, y1: LinearCombination, y2: LinearCombination) -> Any:
    """Compute P(`y2` > `y1`) + P(`y2` = `y1`) / 2 for independent outcomes. With priors, no closed form gives NaN."""
    try:
        return population.compute_superiority(y2, y1)
    except NoClosedFormError:
        if (population.get_latent_model(y2) - population.get_latent_model(y1)).has_priors:
            return np.nan
        if not population.scale.rounding:
            raise
    points, evaluate_cdfs = _build_cdfs(population, [y1, y2])
    fine_grid = np.interp(np.arange(8 * len(points)) / 8, np.arange(len(points)), points)
    cdf1, cdf2 = np.pad(evaluate_cdfs(fine_grid), ((0, 0), (1, 0)))
    return round(np.diff(cdf2) @ (cdf1[1:] + cdf1[:-1]) / 2, _DISTANCE_DECIMALS - 1)


def compute_ordered_superiority(population: Population, groups: list[LinearCombination], sizes: Sequence[int]) -> Any:
    """Average the superiority of the later group over pairs of independent `groups`, weighted by their `sizes`."""
    if population.is_exchangeable(groups):
        return 0.5
    if len(groups) > _MAX_ORDERED_GROUPS:
        return np.nan
    pairs = list(itertools.combinations(zip(groups, sizes, strict=True), 2))
    deviation = sum(n1 * n2 * (compute_superiority(population, y1, y2) - 0.5) for (y1, n1), (y2, n2) in pairs)
    return 0.5 + deviation / sum(n1 * n2 for (_, n1), (_, n2) in pairs)


def _standardize_normal_change(population: Population, pre: LinearCombination, post: LinearCombination) -> Any:
    """Return mean / SD of the latent change `post` - `pre` if it is normal and nothing is rounded, otherwise None."""
    change = population.get_latent_model(post) - population.get_latent_model(pre)
    sd = None if population.scale.rounding else _compute_normal_sd(change)
    return None if sd is None else change.constant / sd


def _draw_changes(population: Population, pre: LinearCombination, post: LinearCombination) -> Array:
    return compute_rounded_differences(population.get_simulated_values(post), population.get_simulated_values(pre))


def _select_nonzero(changes: Array) -> Array:
    return changes[np.abs(changes) > 0]  # also drops NaN


def approximate_increase_probability(changes: Array) -> float:
    """Return the proportion of the nonzero `changes` that are positive."""
    return float(np.mean(_select_nonzero(changes) > 0))


def approximate_rank_biserial(changes: Array) -> float:
    """Return the mean sign of the sums of pairs of nonzero `changes`."""
    changes = _select_nonzero(changes)
    return float(np.mean(np.sign(changes + np.roll(changes, len(changes) // 3 + 1))))


def compute_increase_probability(population: Population, pre: LinearCombination, post: LinearCombination) -> Any:
    """Compute P(`post` > `pre`), conditional on their being different."""
    if population.is_exchangeable([pre, post]):
        return 0.5
    if (z := _standardize_normal_change(population, pre, post)) is not None:
        return special.ndtr(z)
    return approximate_increase_probability(_draw_changes(population, pre, post))


def compute_rank_biserial(population: Population, pre: LinearCombination, post: LinearCombination) -> Any:
    """Compute the mean sign of the sum of two subjects' nonzero changes. It is 0 if changes are symmetric about 0."""
    if population.is_exchangeable([pre, post]):
        return 0.0
    z = _standardize_normal_change(population, pre, post)
    if z is not None and population.is_linear:  # the magnitudes of changes, unlike their signs, depend on the scale
        return special.erf(z)
    return approximate_rank_biserial(_draw_changes(population, pre, post))


def approximate_concordance(y: Array) -> float:
    """Return Kendall's W of `y`, shaped (subject, condition), corrected for its expectation under the null."""
    ranks = midranks(y[~np.isnan(y).any(axis=1)].T) - (y.shape[1] + 1) / 2
    return float((np.square(ranks.sum(axis=1)).sum() / np.square(ranks).sum() - 1) / (ranks.shape[1] - 1))


def compute_concordance(population: Population, conditions: list[LinearCombination]) -> Any:
    """Compute Kendall's W: the proportion of the variance of within-subject ranks that is between `conditions`."""
    if population.is_exchangeable(conditions):
        return 0.0
    k = len(conditions)
    centred_mean_ranks: list[Any] = [0.0] * k
    for i, j in itertools.combinations(range(k), 2):
        if (z := _standardize_normal_change(population, conditions[i], conditions[j])) is None:
            columns = [population.get_simulated_values(condition) for condition in conditions]
            return approximate_concordance(np.column_stack(columns))
        deviation = special.ndtr(z) - 0.5
        centred_mean_ranks[i] -= deviation
        centred_mean_ranks[j] += deviation
    return 12 * sum(rank**2 for rank in centred_mean_ranks) / (k**3 - k)

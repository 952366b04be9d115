"""Correlated measurements of each subject: random draws and population terms from the same mixing weights."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mcstudy.errors import require
from mcstudy.kernels.compilation.jit import FloatArray, allocate_aligned, as_readonly_float_array, kernel
from mcstudy.kernels.sampling.streams import BatchGenerator
from mcstudy.kernels.statistics.deferred import map_rows
from mcstudy.model.distributions import NORMAL, Distribution
from mcstudy.model.population import LinearCombination, Population


class MixingWeights(NamedTuple):
    """Weights that turn independent terms e into correlated measurements m with unit variance.

    The recurrence is m[j] = diagonal[j] × e[j] + common × sum(e) + lag × m[j - 1].
    """

    diagonal: tuple[float, ...]
    common: float
    lag: float


def build_exchangeable_weights(count: int, correlation: float) -> MixingWeights:
    """Build weights that give every pair of `count` measurements the same `correlation`.

    They are the symmetric square root of the correlation matrix, so the measurements are exchangeable for any
    distribution of the terms, and `correlation` may be negative.
    """
    diagonal = np.sqrt(1 - correlation)
    common = (np.sqrt(1 + (count - 1) * correlation) - diagonal) / count
    return MixingWeights(diagonal=(diagonal,) * count, common=common, lag=0.0)


def build_autoregressive_weights(count: int, correlation: float) -> MixingWeights:
    """Build AR(1) weights, under which measurements i and j have the correlation `correlation`^|i - j|."""
    innovation_sd = np.sqrt(1 - correlation * correlation)
    return MixingWeights(diagonal=(1.0,) + (innovation_sd,) * (count - 1), common=0.0, lag=correlation)


def validate_exchangeable_correlation(count: int, correlation: float, plural_noun: str) -> None:
    """Require a positive definite correlation matrix for `count` variables, which the message calls `plural_noun`."""
    lower_bound = -1 / max(count - 1, 1)
    require(
        1 + (count - 1) * correlation > 0,
        f"correlation must be above {lower_bound:.4g} for {count} {plural_noun}, got {correlation:g}.",
    )


def build_correlated_terms(
    population: Population, distribution: Distribution, weights: MixingWeights
) -> list[LinearCombination]:
    """Build one population variable for each measurement, with the joint distribution of `draw_correlated`."""
    terms = [population.term(distribution) for _ in weights.diagonal]
    common_term = weights.common * sum(terms)
    measurements: list[LinearCombination] = []
    for weight, term in zip(weights.diagonal, terms, strict=True):
        lag_term = weights.lag * measurements[-1] if measurements else 0.0
        measurements.append(weight * term + common_term + lag_term)
    return measurements


def build_marginal_terms(
    population: Population, distribution: Distribution, weights: MixingWeights
) -> list[LinearCombination]:
    """Build variables with each measurement's marginal distribution, but not necessarily their joint distribution.

    Normal measurements share a single term, which has closed-form moments on more scales.
    """
    if distribution == NORMAL:
        return [population.term()] * len(weights.diagonal)
    return build_correlated_terms(population, distribution, weights)


@kernel
def _apply_mixing_weights(
    y: FloatArray, means: FloatArray, sds: FloatArray, diagonal: FloatArray, common: FloatArray, lag: FloatArray
) -> None:
    """Replace the independent terms `y`, shaped (subject, measurement, replicate), by correlated measurements."""
    n, measurement_count, replicate_count = y.shape
    total = allocate_aligned(replicate_count)
    previous = allocate_aligned(replicate_count)
    for i in range(n):
        for r in range(replicate_count):
            total[r] = previous[r] = 0.0
        for j in range(measurement_count):
            row = y[i, j]
            for r in range(replicate_count):
                total[r] += row[r]
        for j in range(measurement_count):
            row = y[i, j]
            mean = means[j]
            sd = sds[j]
            weight = diagonal[j]
            for r in range(replicate_count):
                cross_term = common[r] * total[r] + lag[r] * previous[r]
                # In percent units a pilot value of 0 is -inf, which must not propagate to independent measurements.
                mixed = weight[r] * row[r] + (cross_term if (common[r] != 0.0) | (lag[r] != 0.0) else 0.0)
                value = mean[r] + sd[r] * mixed
                previous[r] = mixed
                row[r] = value


def _broadcast_to_replicates(values: Sequence[float], replicate_count: int) -> FloatArray:
    """Return `values` as a (value, replicate) array. With priors, any of them may be an array over replicates."""
    rows = np.empty((len(values), replicate_count))
    for index, value in enumerate(values):
        rows[index] = value
    return as_readonly_float_array(rows)


def draw_correlated(
    rng: BatchGenerator,
    distribution: Distribution,
    n: int,
    means: Sequence[float],
    sds: Sequence[float],
    weights: MixingWeights,
) -> FloatArray:
    """Draw correlated measurements of `n` subjects, shaped (subject, measurement, replicate)."""
    common, lag = _broadcast_to_replicates([weights.common, weights.lag], rng.replicates)
    coefficients = [_broadcast_to_replicates(values, rng.replicates) for values in (means, sds, weights.diagonal)]

    def mix_terms(terms: FloatArray) -> FloatArray:
        _apply_mixing_weights(terms, *coefficients, common, lag)  # nothing else refers to `terms`
        return terms

    return map_rows(mix_terms, distribution.draw(rng, 0.0, 1.0, (n, len(means))))

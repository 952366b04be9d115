"""The same subjects measured twice: the mean change and its standardized form."""

from typing import Any

from mcstudy.catalogue.shared import rank_truths
from mcstudy.catalogue.shared.estimands import CHANGE, STANDARDIZED
from mcstudy.catalogue.shared.rank_estimands import INCREASE_PROBABILITY, RANK_BISERIAL
from mcstudy.estimators.differences import subtract_measurements
from mcstudy.estimators.effect_sizes import standardize_effect
from mcstudy.estimators.means import estimate_mean, estimate_welch_difference
from mcstudy.kernels.compilation.jit import Array
from mcstudy.kernels.sampling.streams import BatchGenerator
from mcstudy.kernels.statistics.moments import mean_variance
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
    SpreadOrZero,
    same_as,
)
from mcstudy.model.population import Population
from mcstudy.model.schema import Schema, Variable
from mcstudy.model.subjects import select_generator


def _compute_truths(
    population: Population,
    mean: float,
    change: float,
    sd: float,
    error: float,
    error2: float,
    distribution: Distribution,
    distribution2: Distribution,
) -> dict[str, Any]:
    true_value = mean + sd * population.term(distribution)
    pre = population.outcome(true_value + error * population.term(distribution))
    post = population.outcome(true_value + change + error2 * population.term(distribution2))
    return {
        "change": lambda: post.mean - pre.mean,
        "standardized": lambda: (post.mean - pre.mean) / pre.sd,
        "chance_of_rise": lambda: rank_truths.compute_increase_probability(population, pre, post),
        "rank_biserial": lambda: rank_truths.compute_rank_biserial(population, pre, post),
    }


@design(
    batch=True,
    deferred=True,
    truth=_compute_truths,
    outcome=("pre", "post"),
    schema=Schema(Variable("pre"), Variable("post"), size_parameters=("n",)),
    estimands=[CHANGE, STANDARDIZED, INCREASE_PROBABILITY, RANK_BISERIAL],
)
def paired(
    rng: BatchGenerator,
    n: Size = 20,
    mean: Location = 400.0,
    change: Effect = 0.0,
    sd: SpreadOrZero = 50.0,
    error: Spread = 20.0,
    error2: Spread = same_as("error"),
    distribution: OutcomeDistribution = NORMAL,
    distribution2: SecondDistribution = same_as("distribution"),
) -> dict[str, Array]:
    """One group measured twice, or matched pairs (arrays pre, post).

    n: the number of subjects
    mean: the mean on the first occasion
    change: the second occasion's mean minus the first's
    sd: the SD of the subjects' true values, free of error
    error: the SD of the measurement error on the first occasion
    error2: the SD of the measurement error on the second occasion
    distribution2: the distribution of the second occasion's error; changes are symmetric unless the two errors differ
    """
    rng = select_generator(rng, n, 3, distribution, distribution2)
    true_values = distribution.draw(rng, mean, sd, n)
    pre = distribution.draw(rng, 0.0, error, n)
    post = distribution2.draw(rng, change, error2, n)
    pre += true_values
    post += true_values
    return {"pre": pre, "post": post}


@method(batch=True, deferred=True, padded=True, estimands=[CHANGE], designs=["paired"])
def paired_t(pre: Array, post: Array) -> dict[str, Estimate]:
    """Student's t interval and test of the changes."""
    return {"change": estimate_mean(subtract_measurements(post, pre))}


@method(batch=True, deferred=True, padded=True, estimands=[CHANGE], designs=["paired"], usual=False)
def unpaired(pre: Array, post: Array) -> dict[str, Estimate]:
    """Welch's t, which ignores the pairing: a comparator."""
    return {"change": estimate_welch_difference(pre, post)}


@method(batch=True, deferred=True, estimands=[STANDARDIZED], designs=["paired"], usual=False)
def standardized_change(pre: Array, post: Array, corrected: bool = True) -> dict[str, Estimate]:
    """The mean change divided by the first occasion's SD; if corrected, with its small-sample bias removed."""
    if corrected and len(pre) < 3:
        return {"standardized": Estimate(failed={"the bias cannot be removed with fewer than 3 subjects": True})}
    _, variance = mean_variance(pre)
    return {
        "standardized": standardize_effect(
            estimate_mean(subtract_measurements(post, pre)), variance**0.5, len(pre) - 1, corrected
        )
    }

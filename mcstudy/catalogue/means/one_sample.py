"""One sample: its mean and its SD."""

from typing import Any

from mcstudy.catalogue.shared import rank_truths
from mcstudy.catalogue.shared.estimands import MEAN, SD
from mcstudy.catalogue.shared.rank_estimands import MEDIAN, PSEUDOMEDIAN
from mcstudy.catalogue.shared.schemas import ONE_SAMPLE
from mcstudy.estimators.means import estimate_mean, estimate_sd
from mcstudy.kernels.compilation.jit import Array
from mcstudy.kernels.sampling.streams import BatchGenerator
from mcstudy.kernels.statistics.moments import mean_variance
from mcstudy.model.design import design
from mcstudy.model.distributions import NORMAL, Distribution
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method
from mcstudy.model.parameters import Location, OutcomeDistribution, Size, Spread
from mcstudy.model.population import Population
from mcstudy.model.subjects import draw_group


def _compute_truths(population: Population, mean: float, sd: float, distribution: Distribution) -> dict[str, Any]:
    y = population.outcome(mean + sd * population.term(distribution))
    return {
        "mean": y.mean,
        "sd": lambda: y.sd,
        "median": lambda: rank_truths.compute_population_median(population, y),
        "pseudomedian": lambda: rank_truths.compute_pseudomedian(population, y),
    }


@design(
    batch=True,
    deferred=True,
    truth=_compute_truths,
    outcome="y",
    schema=ONE_SAMPLE,
    estimands=[MEAN, SD, MEDIAN, PSEUDOMEDIAN],
)
def one_sample(
    rng: BatchGenerator,
    n: Size = 20,
    mean: Location = 400.0,
    sd: Spread = 50.0,
    distribution: OutcomeDistribution = NORMAL,
) -> dict[str, Array]:
    """One sample from one population (array y).

    n: the sample size
    mean: the population mean
    sd: the population SD
    """
    return {"y": draw_group(rng, distribution, mean, sd, n)}


@method(batch=True, deferred=True, padded=True, estimands=[MEAN], designs=["one_sample"])
def t(y: Array) -> dict[str, Estimate]:
    """Student's t interval and test."""
    return {"mean": estimate_mean(y)}


@method(batch=True, deferred=True, padded=True, estimands=[MEAN], designs=["one_sample"], for_data=False)
def z(y: Array) -> dict[str, Estimate]:
    """The normal interval and test, which treat the sample SD as known."""
    t_estimate = estimate_mean(y)
    return {"mean": Estimate(t_estimate.estimate, se=t_estimate.se)}


@method(batch=True, deferred=True, estimands=[SD], designs=["one_sample"])
def chi_square(y: Array, null_value: float, alternative: str) -> dict[str, Estimate]:
    """The chi-square interval and test for the SD."""
    _, variance = mean_variance(y)
    return {"sd": estimate_sd(variance, len(y) - 1, null_value, alternative)}

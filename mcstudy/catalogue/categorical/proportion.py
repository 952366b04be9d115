"""One proportion: the number of events in n trials."""

import numpy as np
from scipy import special

from mcstudy.catalogue.shared.estimands import P
from mcstudy.estimators.binomial import (
    compute_exact_binomial_p_value,
    compute_p_value_per_count,
    compute_wilson_interval,
    validate_null_proportion,
)
from mcstudy.kernels.compilation.jit import Array, FloatArray
from mcstudy.kernels.sampling.multinomial import check_enumeration_size
from mcstudy.kernels.sampling.streams import BatchGenerator, compute_binomial_pmf
from mcstudy.kernels.special.critical_values import t_critical
from mcstudy.kernels.statistics.memoization import once_per_count
from mcstudy.model import tails
from mcstudy.model.design import design
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method
from mcstudy.model.parameters import Count, Probability


def _enumerate_samples(n: int, p: float) -> tuple[dict[str, Array], FloatArray]:
    check_enumeration_size(n + 1, 2)
    return {"events": np.arange(n + 1.0)}, compute_binomial_pmf(n, p)


@design(batch=True, truth=lambda p: {"p": p}, outcomes=_enumerate_samples, counts={"events": "n"}, estimands=[P])
def proportion(rng: BatchGenerator, n: Count = 20, p: Probability = 0.5) -> dict[str, Array]:
    """The number of events in n independent trials (array events).

    n: the number of trials
    p: the probability of an event
    """
    return {"events": rng.binomial(n, p)}


def _compute_wald_interval(centre: FloatArray, n: float, z: float) -> tuple[FloatArray, FloatArray]:
    half_width = z * np.sqrt(centre * (1 - centre) / n)
    return np.maximum(centre - half_width, 0), np.minimum(centre + half_width, 1)


@method(batch=True, estimands=[P], designs=["proportion"], for_data=False)
def wald(events: Array, n: int) -> dict[str, Estimate]:
    """The estimate ± z SEs, clipped to 0 and 1. The interval has zero width when there are no events."""
    p_hat = events / n
    se = np.sqrt(p_hat * (1 - p_hat) / n)
    return {"p": Estimate(p_hat, se=se, limits=lambda level: _compute_wald_interval(p_hat, n, t_critical(level)))}


@method(batch=True, estimands=[P], designs=["proportion"])
def wilson(events: Array, n: int, null_value: float, alternative: str) -> dict[str, Estimate]:
    """Wilson's interval, and the score test that it inverts."""
    validate_null_proportion(null_value)
    deviation = events - n * null_value
    z = np.where(deviation == 0, 0.0, deviation / np.sqrt(n * null_value * (1 - null_value)))
    p = tails.normal(z, alternative)
    return {"p": Estimate(events / n, limits=lambda level: compute_wilson_interval(events, n, level), p=p)}


@method(batch=True, estimands=[P], designs=["proportion"])
def agresti_coull(events: Array, n: int) -> dict[str, Estimate]:
    """Wald's interval after adding z²/2 events and as many non-events. It has no test."""

    def compute_interval(level: float) -> tuple[FloatArray, FloatArray]:
        z = t_critical(level)
        adjusted_n = n + z * z
        return _compute_wald_interval((events + z * z / 2) / adjusted_n, adjusted_n, z)

    return {"p": Estimate(events / n, limits=compute_interval)}


def _compute_clopper_pearson_interval(events: Array, n: int, level: float) -> FloatArray:
    """Compute the lower and upper bounds, shaped (2, replicate)."""
    tail_probability = (1 - level) / 2
    lower = special.betaincinv(events, n - events + 1, tail_probability)
    upper = special.betainccinv(events + 1, n - events, tail_probability)
    return np.array([np.where(events == 0, 0.0, lower), np.where(events == n, 1.0, upper)])


@method(batch=True, estimands=[P], designs=["proportion"])
def clopper_pearson(events: Array, n: int, null_value: float, alternative: str) -> dict[str, Estimate]:
    """The Clopper-Pearson interval, whose coverage is never below its level, and the exact binomial test."""

    def compute_interval(level: float) -> tuple[FloatArray, FloatArray]:
        lower, upper = once_per_count(lambda counts: _compute_clopper_pearson_interval(counts, n, level), events)
        return lower, upper

    def compute_p_value(counts: Array) -> FloatArray:
        return compute_exact_binomial_p_value(counts, n, null_value, alternative)

    p = compute_p_value_per_count(events, null_value, compute_p_value)
    return {"p": Estimate(events / n, limits=compute_interval, p=p)}

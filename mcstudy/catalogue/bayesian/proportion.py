"""Credible intervals for a proportion, under beta and logit-normal priors."""

import functools
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
from scipy import special

from mcstudy.catalogue.bayesian.proportion_posteriors import (
    Posterior,
    build_beta_posterior,
    build_logit_normal_posterior,
)
from mcstudy.catalogue.shared.estimands import P
from mcstudy.estimators.binomial import compute_p_value_per_count, select_tail_p_value
from mcstudy.kernels.compilation.jit import FloatArray
from mcstudy.kernels.statistics.memoization import memoize_by_count
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method
from mcstudy.model.parameters import ParameterSpec

CredibleIntervalType = Literal["equal_tailed", "highest_density"]
BetaShape = Annotated[float, ParameterSpec(at_least=0, at_most=1e9)]
LogitSd = Annotated[float, ParameterSpec(at_least=1e-3, at_most=100)]

_METHOD_OPTIONS: dict[str, Any] = {"batch": True, "estimands": [P], "designs": ["proportion"], "order": 10}


@functools.lru_cache(maxsize=32)
def _get_posterior_summariser(
    build_posterior: Callable[..., Posterior],
    n: int,
    prior_parameters: tuple[float, ...],
    level: float,
    interval: CredibleIntervalType,
    to_boundary: bool,
) -> Callable[[FloatArray], FloatArray]:
    """Return a memoized function from event counts to rows of the posterior mean, lower limit and upper limit."""

    def summarise_posterior(events: FloatArray) -> FloatArray:
        posterior = build_posterior(events, n, *prior_parameters)
        if interval == "highest_density":
            lower, upper = posterior.compute_highest_density_interval(level)
        else:
            lower, upper = posterior.compute_equal_tailed_interval(level)
        if to_boundary:
            lower = np.where(events == 0, 0.0, lower)
            upper = np.where(events == n, 1.0, upper)
        return np.array([posterior.mean, lower, upper])

    return memoize_by_count(summarise_posterior)


@method(usual=False, **_METHOD_OPTIONS)
def beta_prior(
    events: FloatArray,
    n: int,
    level: float,
    null_value: float,
    alternative: str,
    a: BetaShape = 1.0,
    b: BetaShape = 1.0,
    interval: CredibleIntervalType = "equal_tailed",
    to_boundary: bool = False,
) -> dict[str, Estimate]:
    """The posterior mean and credible interval under a Beta(a, b) prior.

    The p value is the posterior tail probability beyond the null value. The interval may be "highest_density". With
    to_boundary, a limit moves to 0 or 1 when the count is 0 or n.
    """

    def compute_p_value(counts: FloatArray) -> FloatArray:
        upper_tail = special.betainc(b + n - counts, a + counts, 1 - null_value)
        lower_tail = special.betainc(a + counts, b + n - counts, null_value)
        return select_tail_p_value(upper_tail, lower_tail, alternative)

    summarise = _get_posterior_summariser(build_beta_posterior, n, (a, b), level, interval, to_boundary)
    mean, lower, upper = summarise(events)
    p_value = compute_p_value_per_count(events, null_value, compute_p_value)
    failed = None if a and b else {"the posterior is improper": (a + events == 0) | (b + (n - events) == 0)}
    return {"p": Estimate(mean, lower=lower, upper=upper, p=p_value, failed=failed)}


@method(**_METHOD_OPTIONS)
def jeffreys(
    events: FloatArray,
    n: int,
    level: float,
    null_value: float,
    alternative: str,
    interval: CredibleIntervalType = "equal_tailed",
    to_boundary: bool = False,
) -> dict[str, Estimate]:
    """The credible interval under Jeffreys's prior, Beta(1/2, 1/2); see beta_prior."""
    return beta_prior(events, n, level, null_value, alternative, 0.5, 0.5, interval, to_boundary)


@method(**_METHOD_OPTIONS)
def uniform_prior(
    events: FloatArray,
    n: int,
    level: float,
    null_value: float,
    alternative: str,
    interval: CredibleIntervalType = "equal_tailed",
    to_boundary: bool = False,
) -> dict[str, Estimate]:
    """The credible interval under a uniform prior; see beta_prior."""
    return beta_prior(events, n, level, null_value, alternative, 1.0, 1.0, interval, to_boundary)


@method(usual=False, **_METHOD_OPTIONS)
def haldane(
    events: FloatArray,
    n: int,
    level: float,
    null_value: float,
    alternative: str,
    interval: CredibleIntervalType = "equal_tailed",
    to_boundary: bool = False,
) -> dict[str, Estimate]:
    """The credible interval under Haldane's prior, Beta(0, 0). It fails at a count of 0 or n."""
    return beta_prior(events, n, level, null_value, alternative, 0.0, 0.0, interval, to_boundary)


@method(usual=False, **_METHOD_OPTIONS)
def logit_normal_prior(
    events: FloatArray,
    n: int,
    level: float,
    prior_sd: LogitSd = 10.0,
    interval: CredibleIntervalType = "equal_tailed",
    to_boundary: bool = False,
) -> dict[str, Estimate]:
    """The posterior mean and credible interval under a normal prior on logit p with mean 0. It has no test."""
    summarise = _get_posterior_summariser(build_logit_normal_posterior, n, (prior_sd,), level, interval, to_boundary)
    mean, lower, upper = summarise(events)
    return {"p": Estimate(mean, lower=lower, upper=upper)}

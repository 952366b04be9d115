"""Credible intervals for a normal mean. A prior is in the units of the analysis scale."""

from typing import Annotated, Any

import numpy as np

from mcstudy.catalogue.shared.estimands import MEAN, SD
from mcstudy.estimators.binomial import select_tail_p_value
from mcstudy.estimators.means import estimate_sd
from mcstudy.kernels.compilation.jit import FloatArray
from mcstudy.kernels.posterior.normal_mixtures import summarise_mixtures
from mcstudy.kernels.posterior.quadrature import QuadratureNodes, generate_log_variance_nodes
from mcstudy.kernels.special.elementary import exp, log, sqrt
from mcstudy.kernels.statistics.moments import mean_variance
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method
from mcstudy.model.parameters import ParameterSpec

PriorScale = Annotated[float, ParameterSpec(at_least=1e-100, at_most=1e100)]
NO_VARIATION = "the values do not vary, so the posterior is improper"

_METHOD_OPTIONS: dict[str, Any] = {
    "batch": True,
    "deferred": True,
    "designs": ["one_sample"],
    "order": 60,
    "usual": False,
}


@method(estimands=[MEAN, SD], **_METHOD_OPTIONS)
def reference_prior(y: FloatArray, null_value: float, alternative: str, power: float = 1.0) -> dict[str, Any]:
    """A flat prior on the mean, and the prior density 1 / SD^power on the SD.

    At power 1 the intervals are those of t and chi_square; 2 is Jeffreys's joint prior. The se is the scale of the
    posterior, a t distribution on n + power - 2 df.
    """
    n = len(y)
    df = n + power - 2
    if df <= 0:
        return dict.fromkeys(("mean", "sd"), Estimate(failed={"too few values for a proper posterior": True}))
    mean, variance = mean_variance(y)
    variance = variance * ((n - 1) / df)
    return {
        "mean": lambda: Estimate(mean, np.sqrt(variance / n), df),
        "sd": lambda: estimate_sd(variance, df, null_value, alternative),
    }


@method(estimands=[MEAN, SD], **_METHOD_OPTIONS)
def flat_sd_prior(y: FloatArray, null_value: float, alternative: str) -> dict[str, Any]:
    """Flat priors on the mean and on the SD: t and chi-square intervals on n - 2 df."""
    return reference_prior(y, null_value, alternative, power=0.0)


@method(estimands=[MEAN, SD], **_METHOD_OPTIONS)
def flat_variance_prior(y: FloatArray, null_value: float, alternative: str) -> dict[str, Any]:
    """Flat priors on the mean and on the variance: t and chi-square intervals on n - 3 df."""
    return reference_prior(y, null_value, alternative, power=-1.0)


def _estimate_posterior_mean(
    y: FloatArray,
    level: float,
    null_value: float,
    alternative: str,
    *,
    prior_mean: float,
    prior_variance: float,
    max_sd: float,
) -> Estimate:
    """Summarise the mean's posterior, a mixture of normal distributions over quadrature nodes of the log variance.

    The prior on the mean is normal, or flat if `prior_variance` is infinite. The prior on the SD is uniform up to
    `max_sd`. For precision, locations are computed relative to the sample mean.
    """
    n = len(y)
    mean, variance = mean_variance(y)
    sum_of_squares = variance * (n - 1)
    prior_offset = prior_mean - mean if prior_variance < np.inf else np.zeros_like(mean)
    null_offset = null_value - mean

    def summarise_chunk(nodes: QuadratureNodes) -> FloatArray:
        replicates, segments, log_variances, log_weights = nodes
        sampling_variance = exp(log_variances, factor=1 / n)
        prior_weight = sampling_variance / (sampling_variance + prior_variance)
        data_weight = 1 / (1 + sampling_variance / prior_variance)
        squared_offsets = segments.repeat_values(prior_offset[replicates] ** 2)
        mean_square = segments.repeat_values(sum_of_squares[replicates] / n) + squared_offsets * prior_weight
        log_weights -= ((n - 2) * log_variances + mean_square / sampling_variance - log(data_weight)) / 2
        sds = sqrt(sampling_variance * data_weight)
        return summarise_mixtures(
            segments, log_weights, prior_weight, sds, prior_offset[None, replicates], null_offset[replicates], level
        )[:, 0]

    # A normal prior widens the range of integration that a flat prior needs. One bound is the range for a mean known
    # to equal prior_mean. The other offsets exp(offset² / 2 prior_variance), by which the prior can raise a weight.
    max_sum_of_squares = np.fmin(
        sum_of_squares + n * prior_offset**2,
        sum_of_squares * exp(prior_offset**2, 1 / prior_variance / max(n - 2, 1) ** 0.5),
    )
    chunks = generate_log_variance_nodes(
        (n - 2, n - 1), (sum_of_squares, max_sum_of_squares), 2 * np.log(max_sd), lambda _: 8
    )
    estimate, lower, upper, lower_tail, upper_tail = np.hstack([summarise_chunk(nodes) for nodes in chunks])
    return Estimate(
        mean + estimate,
        lower=mean + lower,
        upper=mean + upper,
        p=select_tail_p_value(upper_tail, lower_tail, alternative),
        failed={NO_VARIATION: variance == 0},
    )


@method(estimands=[MEAN], **_METHOD_OPTIONS)
def bounded_sd_prior(
    y: FloatArray, level: float, null_value: float, alternative: str, max_sd: PriorScale = 1000.0
) -> dict[str, Estimate]:
    """A flat prior on the mean, and a uniform prior on the SD up to max_sd.

    The p value is the posterior tail probability beyond the null value.
    """
    estimate = _estimate_posterior_mean(
        y, level, null_value, alternative, prior_mean=0.0, prior_variance=np.inf, max_sd=max_sd
    )
    return {"mean": estimate}


@method(estimands=[MEAN], **_METHOD_OPTIONS)
def normal_prior(
    y: FloatArray,
    level: float,
    null_value: float,
    alternative: str,
    prior_mean: float = 0.0,
    prior_sd: PriorScale = 1000.0,
    max_sd: PriorScale = 1000.0,
) -> dict[str, Estimate]:
    """A normal prior on the mean, and a uniform prior on the SD up to max_sd.

    The p value is the posterior tail probability beyond the null value.
    """
    estimate = _estimate_posterior_mean(
        y, level, null_value, alternative, prior_mean=prior_mean, prior_variance=prior_sd**2, max_sd=max_sd
    )
    return {"mean": estimate}


@method(estimands=[MEAN], **_METHOD_OPTIONS)
def known_sd_prior(
    y: FloatArray, prior_mean: float = 0.0, prior_sd: PriorScale = 1000.0, known_sd: PriorScale = 50.0
) -> dict[str, Estimate]:
    """A normal prior on the mean, with the population SD assumed to be known_sd. The se is the posterior SD."""
    mean = mean_variance(y)[0]
    sampling_variance = known_sd**2 / len(y)
    prior_weight = sampling_variance / (sampling_variance + prior_sd**2)
    return {"mean": Estimate(mean + prior_weight * (prior_mean - mean), np.sqrt(prior_weight) * prior_sd)}

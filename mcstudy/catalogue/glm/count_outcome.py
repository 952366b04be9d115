"""The design for a count outcome in two groups, and its true values."""

import functools
import math
from typing import Annotated, Any

import numpy as np

from mcstudy.catalogue.glm.linear_predictor import (
    COVARIATE_SLOPE,
    Imbalance,
    Ratio,
    compute_covariate_means,
    compute_covariate_slope,
    compute_normal_expectation,
    has_covariate,
)
from mcstudy.catalogue.shared.estimands import DIFFERENCE
from mcstudy.errors import require
from mcstudy.kernels.compilation.jit import FloatArray
from mcstudy.kernels.sampling.streams import BatchGenerator, build_negative_binomial_table
from mcstudy.kernels.special.elementary import exp
from mcstudy.model.design import design
from mcstudy.model.estimand import Estimand
from mcstudy.model.parameters import ParameterSpec, Size, same_as
from mcstudy.model.schema import Schema, Variable

LOG_RATE_RATIO = Estimand("log_rate_ratio", "unitless", 0.0, display="exp")
ROOT_DIFFERENCE = Estimand("root_difference", "unitless", 0.0, lambda y1, y2: np.sqrt(y2).mean() - np.sqrt(y1).mean())
ROOT_SD = Estimand("root_sd", "unitless", None, lambda y1: np.sqrt(y1).std(ddof=1))


def _convert_cv_to_log_sd(cv: float) -> float:
    """Return the SD of the log of a lognormal variable with the coefficient of variation `cv`."""
    return np.sqrt(np.log1p(np.square(cv)))


def _compute_expected_sqrt(mean: float, dispersion: float, log_sd: float) -> float:
    """Compute E√y for counts whose conditional means are lognormal, with this `mean` and `log_sd`.

    It integrates √y = ∫ (1 - exp(-ty)) t^(-3/2) dt / 2√π by the trapezoid rule in ln t.
    """
    step = 0.3
    t = np.exp(np.arange(-100, 70, step))
    weights = step / 2 / np.sqrt(np.pi * t)
    overdispersion = np.maximum(np.expand_dims(dispersion, -1) - 1, 1e-100)
    decay = np.log1p(-overdispersion * np.expm1(-t)) / overdispersion  # E exp(-ty) is exp(-mean × decay)

    def compute_conditional_expectation(log_factor: float) -> FloatArray:
        conditional_mean = np.expand_dims(mean, -1) * np.exp(np.expand_dims(log_factor, -1))
        return -np.expm1(-conditional_mean * decay) @ weights

    return compute_normal_expectation(compute_conditional_expectation, -np.square(log_sd) / 2, log_sd)


def _compute_truths(
    n: int,
    n2: int,
    rate: float,
    rate_ratio: float,
    dispersion: float,
    covariate_rate_ratio: float,
    imbalance: float,
    null_covariate: bool,
    exposure_mean: float,
    exposure_mean2: float,
    exposure_cv: float,
) -> dict[str, Any]:
    slope = compute_covariate_slope(covariate_rate_ratio)
    x_mean1, x_mean2 = compute_covariate_means(n, n2, imbalance)
    mean_counts = (
        rate * exposure_mean * np.exp(slope * x_mean1 + slope**2 / 2),
        rate * rate_ratio * exposure_mean2 * np.exp(slope * x_mean2 + slope**2 / 2),
    )

    @functools.cache
    def compute_mean_sqrt(group: int) -> float:
        log_sd = np.hypot(slope, _convert_cv_to_log_sd(exposure_cv))
        return _compute_expected_sqrt(mean_counts[group], dispersion, log_sd)

    truths = {
        "log_rate_ratio": np.log(rate_ratio),
        "difference": mean_counts[1] - mean_counts[0],
        "root_difference": lambda: compute_mean_sqrt(1) - compute_mean_sqrt(0),
        "root_sd": lambda: np.sqrt(mean_counts[0] - compute_mean_sqrt(0) ** 2),
    }
    if has_covariate(covariate_rate_ratio, imbalance, null_covariate):
        truths["covariate_slope"] = slope
    return truths


def _validate_parameters(
    rate: float,
    rate_ratio: float,
    covariate_rate_ratio: float,
    imbalance: float,
    exposure_mean: float,
    exposure_mean2: float,
    exposure_cv: float,
) -> None:
    slope = compute_covariate_slope(covariate_rate_ratio)
    max_log_deviation = abs(slope * imbalance) + 6 * math.hypot(slope, _convert_cv_to_log_sd(exposure_cv))
    max_log_mean = math.log(rate * max(exposure_mean, rate_ratio * exposure_mean2)) + max_log_deviation
    require(
        max_log_mean < math.log(1e9),
        "rate, rate_ratio, covariate_rate_ratio and the exposures would give some subjects counts above 1e9.",
    )


def _draw_counts(rng: BatchGenerator, mean: Any, dispersion: float, size: int) -> FloatArray:
    """Draw counts with the variance dispersion × mean: Poisson if `dispersion` is 1, otherwise negative binomial."""
    if np.all(dispersion == 1):
        return rng.poisson(mean, size)
    if np.ndim(mean) == np.ndim(dispersion) == 0 and dispersion < 1000:
        return rng.from_table(build_negative_binomial_table(float(mean), float(dispersion)), size)
    overdispersion = np.maximum(dispersion - 1, 1e-12)
    return rng.poisson(rng.gamma(mean / overdispersion, overdispersion, size))


@design(
    batch=True,
    truth=_compute_truths,
    check=_validate_parameters,
    schema=Schema(
        Variable("y", ("y1", "y2"), kind="count"),
        Variable("x", ("x1", "x2")),
        Variable("exposure", ("exposure1", "exposure2")),
        size_parameters=("n", "n2"),
    ),
    estimands=[LOG_RATE_RATIO, COVARIATE_SLOPE, DIFFERENCE, ROOT_DIFFERENCE, ROOT_SD],
)
def count_outcome(
    rng: BatchGenerator,
    n: Size = 20,
    n2: Size = same_as("n"),
    rate: Ratio = 5.0,
    rate_ratio: Ratio = 1.0,
    dispersion: Annotated[float, ParameterSpec(at_least=1, at_most=1e6)] = 1.0,
    covariate_rate_ratio: Ratio = 1.0,
    imbalance: Imbalance = 0.0,
    null_covariate: bool = False,
    exposure_mean: Ratio = 1.0,
    exposure_mean2: Ratio = same_as("exposure_mean"),
    exposure_cv: Annotated[float, ParameterSpec(at_least=0, at_most=100)] = 0.0,
) -> dict[str, FloatArray]:
    """Counts in two groups (arrays y1, y2), with an optional covariate (x1, x2) and exposures (exposure1, exposure2).

    n: the size of the first group
    n2: the size of the second group
    rate: the first group's mean count per unit of exposure, at the covariate's mean
    rate_ratio: the second group's rate divided by the first's
    dispersion: a subject's variance divided by their mean: 1 is Poisson, and above 1 is negative binomial
    covariate_rate_ratio: the rate ratio per 2 SD of a normal covariate; at 1, with no imbalance, there is no covariate
    imbalance: the second group's mean of the covariate minus the first's, in SDs
    null_covariate: true to draw a covariate, and adjust for it, even if it has no effect
    exposure_mean: the first group's mean exposure, such as hours played
    exposure_mean2: the second group's mean exposure
    exposure_cv: the coefficient of variation of the subjects' lognormal exposures
    """
    has_exposure = np.any(exposure_mean != 1) or np.any(exposure_mean2 != 1) or np.any(exposure_cv != 0)
    log_sd = _convert_cv_to_log_sd(exposure_cv)
    counts = {}
    optional_arrays = {}

    def draw_group(group: int, size: int, subject_rate: Any, exposure: Any, x_mean: float) -> None:
        if has_covariate(covariate_rate_ratio, imbalance, null_covariate):
            x = rng.normal(x_mean, 1.0, size)
            optional_arrays[f"x{group}"] = x
            subject_rate = subject_rate * exp(compute_covariate_slope(covariate_rate_ratio) * x)
        if np.any(log_sd):
            exposure = exposure * rng.lognormal(-(log_sd**2) / 2, log_sd, size)
        if has_exposure:
            optional_arrays[f"exposure{group}"] = np.broadcast_to(exposure, (size, rng.replicates))
        counts[f"y{group}"] = _draw_counts(rng, subject_rate * exposure, dispersion, size)

    x_mean1, x_mean2 = compute_covariate_means(n, n2, imbalance)
    draw_group(1, n, rate, exposure_mean, x_mean1)
    draw_group(2, n2, rate * rate_ratio, exposure_mean2, x_mean2)
    return counts | optional_arrays

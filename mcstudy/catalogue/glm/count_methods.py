"""Methods for a count outcome: Poisson and quasi-Poisson regression, and the square-root transformation."""

from typing import Any

import numpy as np

from mcstudy.catalogue.glm.count_outcome import LOG_RATE_RATIO, ROOT_DIFFERENCE, ROOT_SD
from mcstudy.catalogue.glm.linear_predictor import COVARIATE_SLOPE, build_coefficient_estimates, pair_optional_arrays
from mcstudy.estimators.means import estimate_welch_difference
from mcstudy.kernels.compilation.jit import FloatArray
from mcstudy.kernels.regression.glm import GlmFit, poisson_fit
from mcstudy.kernels.special.elementary import exp, sqrt
from mcstudy.kernels.statistics.moments import mean_variance
from mcstudy.kernels.statistics.sharing import share_within_block
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method

_REGRESSION_OPTIONS: dict[str, Any] = {
    "batch": True,
    "deferred": True,
    "estimands": [LOG_RATE_RATIO, COVARIATE_SLOPE],
    "designs": ["count_outcome"],
    "optional": ("x1", "x2", "exposure1", "exposure2"),
}

_compute_roots = share_within_block(sqrt)
_fit_poisson = share_within_block(poisson_fit)


@method(for_data=False, **_REGRESSION_OPTIONS)
def poisson(
    y1: FloatArray,
    y2: FloatArray,
    x1: FloatArray | None = None,
    x2: FloatArray | None = None,
    exposure1: FloatArray | None = None,
    exposure2: FloatArray | None = None,
) -> dict[str, Any]:
    """Poisson regression on the group and any covariate, with Wald intervals. Overdispersion makes them too narrow."""
    x = pair_optional_arrays("x", x1, x2)
    exposures = pair_optional_arrays("exposure", exposure1, exposure2)
    return build_coefficient_estimates(_fit_poisson([y1, y2], x, exposures), "log_rate_ratio")


def _compute_pearson_statistic(
    fit: GlmFit, y: list[FloatArray], x: list[FloatArray] | None, exposures: list[FloatArray] | None
) -> FloatArray:
    """Compute the sum of squared Pearson residuals over both groups, for each replicate."""
    statistic = np.zeros(y[0].shape[-1])
    for group, counts in enumerate(y):
        if x or exposures:
            fitted = exp(fit.compute_linear_predictor(group, x[group]) if x else fit.coefficients[group])
            if exposures:
                fitted = fitted * exposures[group]
            statistic += (np.square(counts - fitted) / np.maximum(fitted, 1e-300)).sum(axis=0)
        elif len(counts) > 1:  # every fitted value is the group's mean
            mean, variance = mean_variance(counts)
            statistic += (len(counts) - 1) * variance / mean
    return statistic


@method(**_REGRESSION_OPTIONS)
def quasi_poisson(
    y1: FloatArray,
    y2: FloatArray,
    x1: FloatArray | None = None,
    x2: FloatArray | None = None,
    exposure1: FloatArray | None = None,
    exposure2: FloatArray | None = None,
) -> dict[str, Any]:
    """Poisson regression with its SEs scaled by the square root of Pearson's dispersion, and t intervals."""
    x = pair_optional_arrays("x", x1, x2)
    exposures = pair_optional_arrays("exposure", exposure1, exposure2)
    fit = _fit_poisson([y1, y2], x, exposures)
    df = len(y1) + len(y2) - len(fit.coefficients)
    dispersion = _compute_pearson_statistic(fit, [y1, y2], x, exposures) / df
    fit = fit._replace(failed=fit.failed | {"too few observations to estimate the dispersion": np.array(df < 1)})
    return build_coefficient_estimates(fit, "log_rate_ratio", np.sqrt(dispersion), df)


@method(batch=True, deferred=True, estimands=[ROOT_DIFFERENCE, ROOT_SD], designs=["count_outcome"])
def root(y1: FloatArray, y2: FloatArray) -> dict[str, Any]:
    """Welch's t on the square roots of the counts, ignoring any covariate and exposure.

    Its estimands are the difference in mean square roots, and the first group's SD of square roots, which is near 0.5
    for Poisson counts.
    """
    sqrt_y1 = _compute_roots(y1)
    return {
        "root_difference": lambda: estimate_welch_difference(sqrt_y1, sqrt(y2)),
        "root_sd": lambda: Estimate(np.sqrt(mean_variance(sqrt_y1)[1])),
    }

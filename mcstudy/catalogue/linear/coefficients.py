"""Methods for regression coefficients, with model-based and robust SEs, and for the residuals."""

import functools
from typing import Any

import numpy as np

from mcstudy.catalogue.linear.regression import ADJUSTED_MEAN, SLOPES
from mcstudy.catalogue.shared.estimands import ERROR
from mcstudy.estimators.linear import (
    build_slope_estimate,
    compute_influence_statistics,
    estimate_fitted_value,
    estimate_residual_sd,
)
from mcstudy.kernels.compilation.jit import FloatArray
from mcstudy.kernels.regression.least_squares import fit_least_squares
from mcstudy.kernels.statistics.moments import count_within
from mcstudy.model.estimand import Estimand
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method

FIRST_SLOPE = Estimand("slope_1", "effect", reference=SLOPES.reference)


@method(batch=True, deferred=True, estimands=[SLOPES, ADJUSTED_MEAN], designs=["regression"], order=10)
def ols(x: FloatArray, y: FloatArray) -> dict[str, Any]:
    """Ordinary least squares, with t intervals that assume homoscedastic errors."""
    fit = fit_least_squares([x], y)
    slopes = {
        f"slope_{index + 1}": functools.partial(build_slope_estimate, fit, index) for index in range(len(fit.slopes))
    }
    return slopes | {"adjusted_mean": lambda: estimate_fitted_value(fit, 0.0)}


@method(batch=True, deferred=True, estimands=[FIRST_SLOPE], designs=["regression"], order=10, usual=False)
def first_alone(x: FloatArray, y: FloatArray) -> dict[str, Estimate]:
    """Least squares on the first predictor alone. It is biased by any omitted predictor correlated with the first."""
    first_predictor = x if x.ndim == 2 else x[:, 0]
    return {"slope_1": build_slope_estimate(fit_least_squares([first_predictor], y), 0)}


@method(batch=True, deferred=True, estimands=[SLOPES, ADJUSTED_MEAN], designs=["regression"], order=10)
def hc3(x: FloatArray, y: FloatArray) -> dict[str, Estimate]:
    """Least squares with MacKinnon and White's heteroscedasticity-consistent HC3 SEs, on the residual df."""
    fit = fit_least_squares([x], y)
    influence = compute_influence_statistics(fit, x, fit.compute_residuals([x], y))
    coefficients = {f"slope_{number}": slope for number, slope in enumerate(fit.slopes, 1)}
    coefficients["adjusted_mean"] = estimate_fitted_value(fit, 0.0).estimate
    return {
        name: Estimate(coefficient, se, fit.df, failed=influence.failed)
        for (name, coefficient), se in zip(coefficients.items(), np.sqrt(influence.hc3_variances), strict=True)
    }


@method(batch=True, deferred=True, estimands=[ERROR], designs=["regression"], order=10)
def residual_sd(x: FloatArray, y: FloatArray, null_value: float, alternative: str) -> dict[str, Estimate]:
    """The standard error of the estimate, with the chi-square interval and test."""
    return {"error": estimate_residual_sd(fit_least_squares([x], y), null_value, alternative)}


@method(batch=True, estimands=[ERROR], designs=["regression", "validity"], order=10, usual=False)
def residual_screens(x: FloatArray, y: FloatArray, studentized: bool = False) -> dict[str, Estimate]:
    """Field's three screens of the standardized residuals, and whether any flags the fit, as extras.

    With studentized, each residual is also divided by the square root of 1 - its leverage.
    """
    fit = fit_least_squares([x], y)
    residuals = fit.compute_residuals([x], y)
    sd = np.sqrt(fit.variance)
    failed = fit.failed
    if studentized:
        influence = compute_influence_statistics(fit, x, residuals)
        residuals /= np.sqrt(influence.leverage_complements)
        failed = influence.failed

    def count_outliers(z: float) -> FloatArray:
        return fit.n - count_within(residuals, -z * sd, z * sd)

    screens = {
        "any_beyond_3_29": count_outliers(3.29) > 0,
        "over_1_percent_beyond_2_58": 100 * count_outliers(2.58) > fit.n,
        "over_5_percent_beyond_1_96": 20 * count_outliers(1.96) > fit.n,
    }
    estimate = Estimate(sd, failed=failed | {"the fit is perfect, so residuals have no SD": sd == 0})
    estimate.extras = screens | {"any_screen": np.any(list(screens.values()), axis=0)}
    return {"error": estimate}

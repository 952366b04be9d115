"""Analysis of covariance for several groups, and the test of equal slopes."""

import functools
from typing import Any, NamedTuple

import numpy as np

from mcstudy.catalogue.anova.estimands import (
    ADJUSTED_DIFFERENCES,
    EQUAL_ADJUSTED_MEANS,
    EQUAL_SLOPES,
    PARTIAL_ETA_SQUARED,
)
from mcstudy.estimators.anova import estimate_eta_squared, run_f_test
from mcstudy.estimators.differences import remove_exact_fit_error
from mcstudy.kernels.compilation.jit import Array, BoolArray, FloatArray
from mcstudy.kernels.regression.least_squares import SINGULAR, sweep
from mcstudy.kernels.statistics.groups import compute_group_products
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method


class _Regression(NamedTuple):
    """The regression of the outcome on the covariates."""

    slopes: FloatArray  # (covariate, replicate)
    inverse: FloatArray  # (covariate, covariate, replicate): the inverse of the covariates' cross-products
    residual_ss: FloatArray
    singular: BoolArray


def _fit_regression(products: FloatArray) -> _Regression:
    """Regress the last variable on the others, given centred cross-`products` (variable, variable, replicate)."""
    swept = sweep(products, len(products) - 1)
    residual_ss = swept.matrix[-1, -1]
    return _Regression(
        slopes=swept.matrix[-1, :-1],
        inverse=swept.matrix[:-1, :-1],
        residual_ss=np.where(residual_ss <= 1e-14 * products[-1, -1], 0.0, residual_ss),
        singular=swept.singular,
    )


def _add_singular_failure(estimate: Estimate, singular: BoolArray) -> Estimate:
    estimate.failed = {SINGULAR: singular, **(estimate.failed or {})}
    return estimate


@method(
    batch=True,
    deferred=True,
    estimands=[EQUAL_ADJUSTED_MEANS, PARTIAL_ETA_SQUARED, ADJUSTED_DIFFERENCES],
    designs=["k_groups"],
    order=10,
    usual=False,
)
def ancova(y: Array, x: Array, group: Array, alternative: str) -> dict[str, Any]:
    """The F test of the groups adjusted for the covariate, with a common slope.

    adjusted_1_2 is group 2's adjusted mean minus group 1's. It requires covariate_r.
    """
    groups = compute_group_products([x, y], group)
    group_count = len(groups.sizes)
    fit = _fit_regression(groups.within)
    error_df = groups.within_df - len(fit.slopes)
    fit_without_groups = _fit_regression(groups.within + groups.between)
    effect_ss = np.maximum(fit_without_groups.residual_ss - fit.residual_ss, 0)

    def test_groups() -> Estimate:
        test = run_f_test(effect_ss, group_count - 1, fit.residual_ss, error_df, alternative)
        return _add_singular_failure(test, fit.singular)

    def estimate_effect_size() -> Estimate:
        return _add_singular_failure(estimate_eta_squared(effect_ss, fit.residual_ss), fit.singular)

    def estimate_adjusted_difference(index: int) -> Estimate:
        differences = groups.means[index] - groups.means[0]
        x_differences = differences[:-1]
        quadratic_form = (x_differences * (fit.inverse * x_differences).sum(axis=1)).sum(axis=0)
        variance_factor = 1 / groups.sizes[0] + 1 / groups.sizes[index] + quadratic_form
        se = np.sqrt(variance_factor * fit.residual_ss / error_df)
        adjusted = differences[-1] - (fit.slopes * x_differences).sum(axis=0)
        adjusted = remove_exact_fit_error(adjusted, se, lambda: np.abs(groups.means[:, -1]).max(axis=0))
        return _add_singular_failure(Estimate(adjusted, se=se, df=error_df), fit.singular)

    results: dict[str, Any] = {"equal_adjusted_means": test_groups, "partial_eta_squared": estimate_effect_size}
    for index in range(1, group_count):
        results[f"adjusted_1_{index + 1}"] = functools.partial(estimate_adjusted_difference, index)
    return results


@method(batch=True, deferred=True, estimands=[EQUAL_SLOPES], designs=["k_groups"], order=10, usual=False)
def equal_slopes(y: Array, x: Array, group: Array, alternative: str) -> dict[str, Estimate]:
    """The F test of a separate slope for each group against a common slope. It requires covariate_r."""
    groups = compute_group_products([x, y], group)
    group_count = len(groups.sizes)
    covariate_count = len(groups.within) - 1
    separate_fits = [_fit_regression(products) for products in groups.products]
    error_ss = functools.reduce(np.add, [fit.residual_ss for fit in separate_fits])
    error_df = groups.within_df - group_count * covariate_count
    effect_ss = np.maximum(_fit_regression(groups.within).residual_ss - error_ss, 0)
    test = run_f_test(effect_ss, (group_count - 1) * covariate_count, error_ss, error_df, alternative)
    singular = np.logical_or.reduce([fit.singular for fit in separate_fits])
    return {"equal_slopes": _add_singular_failure(test, singular)}

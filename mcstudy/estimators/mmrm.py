"""The mixed model for repeated measures of two arms: separate terms at each visit, and an unstructured covariance.

With monotone dropout the restricted likelihood factorises into a regression of each visit on the earlier ones
(Anderson 1957), so REML and its Hessian have closed forms. Other patterns are fitted by iteration.
"""

from typing import NamedTuple

import numpy as np

from mcstudy.estimators.unstructured_reml import FitError, fit_unstructured_model
from mcstudy.kernels.compilation.jit import BoolArray, FloatArray
from mcstudy.kernels.regression.least_squares import cross_products, sweep
from mcstudy.kernels.statistics.weighted import Mask, pad_rows
from mcstudy.model.estimate import Estimate

_SINGULAR = "the fit is singular: a measurement is constant, or others determine it"
_EXACT_FIT_TOLERANCE = 1e-10


class Visits(NamedTuple):
    """One arm's measurements. The first `baseline_count`, 0 or 1, are covariates and the others are visits."""

    values: FloatArray  # (subject, measurement, replicate)
    observed: BoolArray  # the same shape
    baseline_count: int


class _Regression(NamedTuple):
    """The regression of one measurement on the arm and earlier measurements. The last axis is the replicate."""

    effect: FloatArray
    slopes: FloatArray  # on the earlier visits
    slope_factors: FloatArray  # their covariance over the residual variance
    effect_factor: FloatArray  # the effect's variance over the residual variance, if `slopes` were known
    rss: FloatArray
    df: FloatArray  # REML's divisor of `rss`, which does not count `slopes`
    has_too_few: BoolArray
    is_singular: BoolArray


def _regress_last_column(arms: tuple[Visits, Visits], columns: slice | list[int]) -> _Regression:
    """Regress the last of `columns` on the arm and the other `columns`, in the subjects who have that last one."""
    counts, means, products = [], [], []
    for arm in arms:
        mask = Mask(arm.observed[:, columns][:, -1])
        arm_means, arm_products = cross_products(pad_rows(arm.values[:, columns], mask.observed))
        counts.append(mask.counts)
        means.append(arm_means)
        products.append(arm_products)
    differences = means[1] - means[0]
    pooled = products[0] + products[1]
    p, first_visit = len(pooled) - 1, arms[0].baseline_count
    swept, _, is_singular = sweep(pooled, p)
    effect_factor = 1 / counts[0] + 1 / counts[1]
    if first_visit:
        effect_factor = effect_factor + differences[0] ** 2 / pooled[0, 0]
    return _Regression(
        effect=differences[p] - (swept[p, :p] * differences[:p]).sum(axis=0),
        slopes=swept[p, first_visit:p],
        slope_factors=swept[first_visit:p, first_visit:p],
        effect_factor=effect_factor,
        rss=swept[p, p],
        df=counts[0] + counts[1] - 2 - first_visit,
        has_too_few=(np.minimum(*counts) < 1) | (counts[0] + counts[1] < p + 3),
        is_singular=is_singular | (swept[p, p] <= _EXACT_FIT_TOLERANCE * pooled[p, p]),
    )


def _describe_too_few(visit: int | str) -> str:
    return f"too few subjects are left at {visit if isinstance(visit, str) else f'visit {visit}'}"


def estimate_final_ancova(control: Visits, treated: Visits) -> Estimate:
    """Estimate the difference at the last visit from the subjects who have it, adjusted for any baseline."""
    fit = _regress_last_column((control, treated), [*range(control.baseline_count), -1])
    failed = {_describe_too_few("the last visit"): fit.has_too_few, _SINGULAR: fit.is_singular}
    return Estimate(fit.effect, np.sqrt(fit.effect_factor * fit.rss / fit.df), fit.df, failed=failed)


def _estimate_from_monotone_data(arms: tuple[Visits, Visits]) -> Estimate:
    first_visit = arms[0].baseline_count
    _, measurement_count, replicate_count = arms[0].values.shape
    fits = [_regress_last_column(arms, slice(stop)) for stop in range(first_visit + 1, measurement_count + 1)]
    # loadings[t, u] is the weight of regression u's error in visit t.
    loadings = np.zeros((len(fits), len(fits), replicate_count))
    for visit, fit in enumerate(fits):
        loadings[visit] = np.einsum("sr,sur->ur", fit.slopes, loadings[:visit])
        loadings[visit, visit] = 1.0
    weights = loadings[-1]
    residual_variances = np.array([fit.rss / fit.df for fit in fits])
    effect_variances = residual_variances * np.array([fit.effect_factor for fit in fits])
    terms = weights * weights * effect_variances
    # The variance of the squared SE by the delta method. The estimates of each regression's slopes and residual
    # variance are uncorrelated with all others.
    sensitivities = 2 * np.einsum("sur,ur->sr", loadings, weights * effect_variances)
    uncertainty = np.zeros(replicate_count)
    for visit, fit in enumerate(fits):
        gradient = weights[visit] * sensitivities[:visit]
        uncertainty += 2 * terms[visit] ** 2 / fit.df
        uncertainty += residual_variances[visit] * np.einsum("sr,str,tr->r", gradient, fit.slope_factors, gradient)
    variance = terms.sum(axis=0)
    failed = {_describe_too_few(visit): fit.has_too_few for visit, fit in enumerate(fits, 1)}
    failed[_SINGULAR] = np.array([fit.is_singular for fit in fits]).any(axis=0)
    effect = (weights * np.array([fit.effect for fit in fits])).sum(axis=0)
    return Estimate(effect, np.sqrt(variance), 2 * variance**2 / uncertainty, failed=failed)


def _fit_replicate(arms: tuple[Visits, Visits], index: int) -> tuple[float, float, float]:
    """Return the effect, its SE and its df for any pattern of missing values. Raise `FitError` if there are none."""
    first_visit = arms[0].baseline_count
    values = np.concatenate([arm.values[..., index] for arm in arms])
    observed = np.concatenate([arm.observed[:, first_visit:, index] for arm in arms])
    is_treated = np.arange(len(values)) >= len(arms[0].values)
    for visit, has_visit in enumerate(observed.T, 1):
        if has_visit.sum() < 3 + first_visit or np.ptp(is_treated[has_visit].astype(int)) == 0:
            raise FitError(_describe_too_few(visit))
    rows = observed.any(axis=1)
    covariates = np.column_stack([is_treated, values[:, :first_visit]]).astype(float)
    return fit_unstructured_model(values[rows, first_visit:], observed[rows], covariates[rows])


def estimate_mmrm_effect(control: Visits, treated: Visits) -> Estimate:
    """Estimate the difference at the last visit, with the SE and Satterthwaite df of R's mmrm."""
    if control.values.shape[1] != treated.values.shape[1]:
        raise ValueError(
            f"the arms must have the same visits, got shapes {control.values.shape}, {treated.values.shape}"
        )
    arms = (control, treated)
    result = _estimate_from_monotone_data(arms)
    has_gaps = np.logical_or(*((arm.observed[:, 1:] > arm.observed[:, :-1]).any(axis=(0, 1)) for arm in arms))
    failed = {reason: mask & ~has_gaps for reason, mask in (result.failed or {}).items()}
    for index in np.flatnonzero(has_gaps).tolist():
        try:
            result.estimate[index], result.se[index], result.df[index] = _fit_replicate(arms, index)
        except FitError as error:
            failed.setdefault(str(error), np.zeros_like(has_gaps))[index] = True
    result.failed = failed
    return result

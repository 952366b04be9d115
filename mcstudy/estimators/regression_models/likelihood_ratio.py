"""Likelihood-ratio tests of the fixed effects, and the confidence intervals that invert them."""

from typing import Any

import numpy as np
from scipy import special
lazy from scipy import linalg

from mcstudy.estimators.regression_models.data import RegressionData, normalize_data, select_replicates
from mcstudy.estimators.regression_models.fitting import fit_regression
from mcstudy.estimators.regression_models.inference import JointTest, RegressionFit, as_constraints
from mcstudy.kernels.compilation.jit import FloatArray

_MAX_ITERATIONS = 30
_TOLERANCE = 1e-3  # on the last secant step, relative to the distance from the estimate; the error left is far smaller


def _combine_columns(data: RegressionData, weights: FloatArray) -> FloatArray:
    """Return the sum of the columns times `weights`. Zero weights are skipped, so that shared columns stay shared."""
    terms = (weight * column for weight, column in zip(weights, data.columns, strict=True) if np.any(weight))
    return sum(terms, np.zeros((len(data.y), 1)))


def _fit_constrained(data: RegressionData, fit: RegressionFit, matrix: FloatArray, values: FloatArray) -> RegressionFit:
    """Refit the model of `fit` to normalised `data`, with `matrix` times the coefficients equal to `values`."""
    if fit.is_restricted or fit.working_correlation is not None:
        raise ValueError("fit must be a maximum likelihood fit: use fit_regression(inference='likelihood_ratio')")
    # Solve the constraints for the best-conditioned coefficients, and substitute those into the model.
    order = linalg.qr(matrix, mode="r", pivoting=True)[1]
    solved, free = order[: len(matrix)], np.sort(order[len(matrix) :])
    basis = np.eye(matrix.shape[1])[free]
    basis[:, solved] = -np.linalg.solve(matrix[:, solved], matrix[:, free]).T
    offset = data.offset
    if values.any():
        coefficients = np.zeros((matrix.shape[1], values.shape[1]))
        coefficients[solved] = np.linalg.solve(matrix[:, solved], values)
        offset = _combine_columns(data, coefficients) + (0.0 if offset is None else offset)
    constrained = data._replace(columns=[_combine_columns(data, row) for row in basis], offset=offset)
    return fit_regression(constrained, fit.family, "likelihood_ratio", fit.quadrature_points)


@np.errstate(all="ignore")
def compute_likelihood_ratio(
    data: RegressionData, fit: RegressionFit, weights: Any, null_values: Any = 0.0
) -> JointTest:
    """Test that `weights` (constraint, coefficient) times the coefficients is `null_values`, by refitting `data`.

    `fit` must be the maximum likelihood fit of `data`. `null_values` is a number, (constraint,) or
    (constraint, replicate).
    """
    matrix, values = as_constraints(weights, null_values, len(data.columns))
    null_fit = _fit_constrained(normalize_data(data), fit, matrix, values)
    is_fitted = ~np.any(list(fit.failed.values()), axis=0)
    failed = fit.failed | {f"under the null, {reason}": mask & is_fitted for reason, mask in null_fit.failed.items()}
    statistic = np.maximum(null_fit.partial_deviance - fit.partial_deviance, 0.0)
    return JointTest(statistic / len(matrix), len(matrix), None, failed)


def _find_endpoint(
    data: RegressionData, fit: RegressionFit, matrix: FloatArray, estimate: FloatArray, unit: FloatArray, z: float
) -> FloatArray:
    """Find by the secant method the multiple of `unit` from `estimate` at which the likelihood ratio's root is `z`."""
    endpoints = np.full(len(estimate), np.nan)
    active = np.flatnonzero(np.isfinite(unit))
    distance = np.full(len(active), z)
    previous_distance = previous_root = np.zeros(len(active))
    for _ in range(_MAX_ITERATIONS):
        if not len(active):
            break
        values = (estimate[active] + distance * unit[active])[None]
        subset = data if len(active) == len(estimate) else select_replicates(data, active)
        gap = _fit_constrained(subset, fit, matrix, values).partial_deviance - fit.partial_deviance[active]
        root = np.sqrt(np.maximum(gap, 0.0))
        slope = np.maximum((root - previous_root) / (distance - previous_distance), 1e-9)
        step = np.clip((z - root) / slope, -0.75 * distance, 3 * distance)
        is_converged = np.abs(step) <= _TOLERANCE * distance
        endpoints[active[is_converged]] = (values[0] + step * unit[active])[is_converged]
        is_active = np.abs(step) > _TOLERANCE * distance
        active, previous_distance, previous_root = active[is_active], distance[is_active], root[is_active]
        distance = previous_distance + step[is_active]
    return endpoints


@np.errstate(all="ignore")
def compute_profile_interval(
    data: RegressionData, fit: RegressionFit, weights: Any, level: float
) -> tuple[FloatArray, FloatArray]:
    """Return the two-sided profile-likelihood interval at `level` for the coefficients times `weights` (coefficient,).

    `fit` must be the maximum likelihood fit of `data`. Each endpoint takes about three refits, and is NaN if one fails.
    """
    matrix, _ = as_constraints(weights, 0.0, len(data.columns))
    estimate, se, _ = fit.estimate_contrast(weights)
    data = normalize_data(data)
    z = special.ndtri(0.5 + level / 2)
    return _find_endpoint(data, fit, matrix, estimate, -se, z), _find_endpoint(data, fit, matrix, estimate, se, z)

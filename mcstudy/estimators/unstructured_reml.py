"""REML for one sample of repeated measures with an unstructured covariance matrix and any pattern of missing values.

The parameters are the entries of that matrix, in which the derivatives are those of Harville (1977).
"""

from typing import NamedTuple

import numpy as np

from mcstudy.kernels.compilation.jit import BoolArray, FloatArray

MAX_VISITS = 30  # memory grows with the fourth power

_MAX_ITERATIONS = 200
_MAX_HALVINGS = 30
_TOLERANCE = 1e-14  # on the decrease of the deviance that a Newton step predicts
_ROUNDING_ALLOWANCE = 1e-12  # relative to the deviance
_MIN_EIGENVALUE = 1e-8  # of the covariance matrix of the standardized visits
_SINGULAR = "the covariance matrix of the visits is singular: there are too few subjects for so many visits"


class FitError(Exception):
    """The model cannot be fitted. The message is the reason."""


class _Point(NamedTuple):
    """The generalised least-squares fit for one covariance matrix. Coefficients are ordered (visit, covariate)."""

    covariance: FloatArray
    deviance: float
    coefficients: FloatArray
    coefficient_covariance: FloatArray
    precisions: FloatArray  # (subject, visit, visit), with 0 for a missing visit
    weighted_residuals: FloatArray  # (subject, visit)


class _Derivatives(NamedTuple):
    """Derivatives with respect to the lower triangle of the covariance matrix."""

    gradient: FloatArray  # of the deviance
    hessian: FloatArray
    expected_hessian: FloatArray
    information_slopes: FloatArray  # minus those of the inverse of `coefficient_covariance`


def _evaluate_point(covariance: FloatArray, y: FloatArray, observed: BoolArray, x: FloatArray) -> _Point:
    pairs = observed[:, :, None] & observed[:, None]
    padded = np.where(pairs, covariance, np.eye(len(covariance)))
    precisions = np.linalg.inv(padded) * pairs
    size = y.shape[1] * x.shape[1]
    information = np.einsum("ist,ia,ib->satb", precisions, x, x, optimize=True).reshape(size, size)
    coefficient_covariance = np.linalg.inv(information)
    coefficients = coefficient_covariance @ (np.matvec(precisions, y).T @ x).ravel()
    residuals = y - x @ coefficients.reshape(y.shape[1], -1).T
    weighted = np.matvec(precisions, residuals)
    deviance = np.linalg.slogdet(padded)[1].sum() + np.linalg.slogdet(information)[1] + (weighted * residuals).sum()
    return _Point(covariance, float(deviance), coefficients, coefficient_covariance, precisions, weighted)


def _compute_derivatives(point: _Point, x: FloatArray) -> _Derivatives:
    precisions, residuals, covariance = point.precisions, point.weighted_residuals, point.coefficient_covariance
    visit_count = len(point.covariance)
    rows, columns = np.tril_indices(visit_count)
    unit_matrices = np.zeros((len(rows), visit_count, visit_count))
    unit_matrices[np.arange(len(rows)), rows, columns] = unit_matrices[np.arange(len(rows)), columns, rows] = 1.0

    def sum_traces(matrices: FloatArray) -> FloatArray:
        """Sum tr(matrix D_j precision D_k) over the subjects, for each pair of unit matrices D."""
        products = np.einsum("iab,icd->bcda", matrices, precisions, optimize=True).reshape(visit_count**2, -1)
        return unit_matrices.reshape(len(rows), -1) @ products @ unit_matrices.reshape(len(rows), -1).T

    designs = (precisions[..., None] * x[:, None, None]).reshape(len(x), visit_count, -1)
    leverages = designs @ covariance @ designs.mT
    outer_residuals = residuals[:, :, None] * residuals[:, None]
    slopes = np.tensordot(unit_matrices, np.einsum("isa,itb->stab", designs, designs, optimize=True))
    scores = np.tensordot(unit_matrices, np.einsum("isa,it->sta", designs, residuals, optimize=True))
    scaled_slopes = covariance @ slopes
    expected = sum_traces(precisions - 2 * leverages) + np.einsum("jab,kba->jk", *[scaled_slopes] * 2, optimize=True)
    return _Derivatives(
        gradient=np.tensordot(unit_matrices, (precisions - leverages - outer_residuals).sum(axis=0)),
        hessian=2 * (sum_traces(outer_residuals) - scores @ covariance @ scores.T) - expected,
        expected_hessian=expected,
        information_slopes=slopes,
    )


def _search_line(point: _Point, step: FloatArray, y: FloatArray, observed: BoolArray, x: FloatArray) -> _Point:
    change = np.zeros_like(point.covariance)
    rows, columns = np.tril_indices(len(change))
    change[rows, columns] = change[columns, rows] = step
    for halving in range(_MAX_HALVINGS):
        covariance = point.covariance + change / 2**halving
        if np.linalg.eigvalsh(covariance)[0] > _MIN_EIGENVALUE:
            candidate = _evaluate_point(covariance, y, observed, x)
            if candidate.deviance <= point.deviance + _ROUNDING_ALLOWANCE * (abs(point.deviance) + len(y)):
                return candidate
    raise FitError(_SINGULAR)


def _standardize_visits(y: FloatArray, observed: BoolArray, x: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return `y` centred and in units of each visit's residual SD, with 0 where it is missing, and those SDs."""
    centred = np.where(observed, y - np.mean(y, axis=0, where=observed), 0.0)
    sds = np.empty(y.shape[1])
    for visit, rows in enumerate(observed.T):
        _, rss, rank, _ = np.linalg.lstsq(x[rows], centred[rows, visit])
        if rank < x.shape[1] or not rss[0] > 1e-10 * np.square(centred[:, visit]).sum():
            raise FitError(f"the fit is singular: visit {visit + 1} is constant, or the covariates determine it")
        sds[visit] = np.sqrt(rss[0] / (rows.sum() - rank))
    return centred / sds, sds


def fit_unstructured_model(y: FloatArray, observed: BoolArray, covariates: FloatArray) -> tuple[float, float, float]:
    """Return the coefficient of the first covariate at the last visit, its SE and Satterthwaite's df.

    `y` and `observed` are (subject, visit). Each visit has its own intercept and its own coefficients for the
    (subject, covariate) `covariates`.

    Raises:
        FitError: The sample does not identify the model, or the fit does not converge.
    """
    if y.shape[1] > MAX_VISITS:
        raise FitError(f"with intermittent missing values there can be at most {MAX_VISITS} visits")
    if not (np.isfinite(y[observed]).all() and np.isfinite(covariates).all()):
        raise FitError("a measurement is NaN or infinite")
    if not (observed.T @ observed).all():
        raise FitError("no subject has both of two visits, so their covariance is unknown")
    scales = np.where(np.ptp(covariates, axis=0) > 0, covariates.std(axis=0), 1.0)
    x = np.column_stack([(covariates - covariates.mean(axis=0)) / scales, np.ones(len(y))])
    y, sds = _standardize_visits(y, observed, x)
    try:
        point = _evaluate_point(np.eye(y.shape[1]), y, observed, x)
        for _ in range(_MAX_ITERATIONS):
            derivatives = _compute_derivatives(point, x)
            is_convex = np.linalg.eigvalsh(derivatives.hessian)[0] > 0
            step = -np.linalg.solve(
                derivatives.hessian if is_convex else derivatives.expected_hessian, derivatives.gradient
            )
            if is_convex and -step @ derivatives.gradient < _TOLERANCE:
                break
            point = _search_line(point, step, y, observed, x)
        else:
            raise FitError("the fit did not converge")
    except np.linalg.LinAlgError:
        raise FitError(_SINGULAR) from None
    index = (y.shape[1] - 1) * x.shape[1]
    covariances = point.coefficient_covariance[index]
    variance_gradient = derivatives.information_slopes @ covariances @ covariances
    df = covariances[index] ** 2 / (variance_gradient @ np.linalg.solve(derivatives.hessian, variance_gradient))
    unit = sds[-1] / scales[0]
    return point.coefficients[index] * unit, np.sqrt(covariances[index]) * unit, df

"""Denominator degrees of freedom for linear mixed models."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mcstudy.estimators.regression_models.matrices import (
    compute_whitening,
    decompose_symmetric,
    multiply_matrices,
    transform_covariance,
)
from mcstudy.kernels.compilation.jit import FloatArray

_MIN_DF = 1.0  # a nearly flat deviance can give df such as 0.01, whose intervals of 1e100 would swamp every mean width


class Satterthwaite(NamedTuple):
    """Satterthwaite's df from the observed information, as in lmerTest.

    Kuznetsova, Brockhoff and Christensen (2017), Journal of Statistical Software 82(13). The residual variance is
    profiled out, which leaves it the term 1 / `residual_df`. A parameter held on the boundary adds no uncertainty.
    """

    covariance: FloatArray  # (coefficient, coefficient, replicate), up to a factor
    slopes: FloatArray  # (parameter, coefficient, coefficient, replicate): the derivatives of `covariance`
    inverse_hessian: FloatArray  # (parameter, parameter, replicate), of the profiled REML criterion
    residual_df: FloatArray

    def compute_contrast_df(self, weights: FloatArray) -> FloatArray:
        """Return the df (replicate,) of t for `weights` (coefficient, replicate)."""
        products = weights[:, None] * weights
        gradient = np.einsum("kijr,ijr->kr", self.slopes, products) / np.einsum("ijr,ijr->r", self.covariance, products)
        uncertainty = transform_covariance(gradient[None], self.inverse_hessian)[0, 0]
        return np.maximum(1 / (1 / self.residual_df + uncertainty), _MIN_DF)

    def compute_joint_df(self, weights: FloatArray) -> tuple[FloatArray, float]:
        """Match the mean of F to that of its independent squared t statistics (Fai and Cornelius 1996)."""
        _, vectors = decompose_symmetric(transform_covariance(weights, self.covariance))
        dfs = np.array([self.compute_contrast_df(row) for row in multiply_matrices(vectors, weights)])
        mean = (dfs / (dfs - 2)).mean(axis=0)
        is_equal = np.ptp(dfs, axis=0) < 1e-4
        # With 2 df or fewer the mean is infinite, and lmerTest takes 2.
        return np.where(is_equal, dfs.mean(axis=0), np.where(dfs.min(axis=0) > 2, 2 * mean / (mean - 1), 2.0)), 1.0


class KenwardRoger(NamedTuple):
    """The df and scale of Kenward and Roger (1997), Biometrics 53, 983-997, as in pbkrtest."""

    covariance: FloatArray  # (coefficient, coefficient, replicate): the unadjusted one, up to a factor
    slopes: FloatArray  # its derivatives along independent directions of unit variance, on the first axis

    def compute_contrast_df(self, weights: FloatArray) -> FloatArray:
        """Return the df (replicate,) of t for `weights` (coefficient, replicate). Its scale is 1."""
        products = weights[:, None] * weights
        gradient = np.einsum("kijr,ijr->kr", self.slopes, products) / np.einsum("ijr,ijr->r", self.covariance, products)
        return np.maximum(2 / np.square(gradient).sum(axis=0), _MIN_DF)

    def compute_joint_df(self, weights: FloatArray) -> tuple[FloatArray, FloatArray | float]:
        """Return the df and the scale of F for `weights` (constraint, coefficient, replicate)."""
        count = len(weights)
        if count == 1:
            return self.compute_contrast_df(weights[0]), 1.0
        whitened = multiply_matrices(compute_whitening(transform_covariance(weights, self.covariance)), weights)
        slopes = np.array([transform_covariance(whitened, slope) for slope in self.slopes])
        a1 = np.square(np.einsum("kiir->kr", slopes)).sum(axis=0)
        a2 = np.square(slopes).sum(axis=(0, 1, 2))
        b = (a1 + 6 * a2) / (2 * count)
        g = ((count + 1) * a1 - (count + 4) * a2) / ((count + 2) * a2)
        c1, c2, c3 = (numerator / (3 * count + 2 * (1 - g)) for numerator in (g, count - g, count + 2 - g))
        inverse_mean = 1 - a2 / count
        rho = (inverse_mean / (1 - c2 * b)) ** 2 * (1 + c1 * b) / (count * (1 - c3 * b))
        df = 4 + (count + 2) / (count * rho - 1)
        # In a stratum with exactly 2 df these are 0 / 0, and their limits are those of the exact F test.
        is_limit = (np.abs(inverse_mean) < 1e-5) & (np.abs(1 - c2 * b) < 1e-5)
        return np.where(is_limit, 2.0, df), np.where(is_limit, 1.0, df * inverse_mean / (df - 2))


def adjust_kenward_roger(
    evaluate: Callable[[FloatArray, bool], tuple[FloatArray, FloatArray]],
    parameters: FloatArray,
    frame: FloatArray,
    residual_df: FloatArray,
) -> tuple[KenwardRoger, FloatArray]:
    """Return the df method and the adjusted covariance, the latter in units of the residual variance.

    V is linear in the variances and covariances. The expected information is therefore minus half the Hessian of the
    REML criterion's log determinants, and the adjustment is minus the second derivative of the coefficients'
    covariance, summed over directions that whiten that information. Both are central differences. Scaling all of V is
    one such direction, with no second derivative; the others hold the residual variance fixed, less their projection
    on that one.

    Args:
        evaluate: Returns the gradient with the value appended, and the swept cross-products, at given parameters.
        parameters: The REML estimates, as (parameter, replicate).
        frame: The axes of the local coordinates, as (parameter, parameter, replicate).
    """
    # Rounding error grows with the variance ratio, and the best step of a second difference with its fourth root.
    local_step = 2e-4 * (600 + np.abs(parameters).max(axis=0)) ** 0.25

    def differentiate(direction: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the derivative of the gradient, and the first and second of the covariance."""
        step = local_step / np.sqrt(np.square(direction).sum(axis=0))
        displacement = np.einsum("ijr,jr->ir", frame, direction) * step
        (upper_gradient, upper), (lower_gradient, lower) = (
            evaluate(parameters + s * displacement, False) for s in (1, -1)
        )
        curvature = (upper + lower - 2 * swept)[:-1, :-1] / step**2
        return (upper_gradient - lower_gradient)[:-1] / (2 * step), (upper - lower)[:-1, :-1] / (2 * step), curvature

    gradient, swept = evaluate(parameters, False)
    covariance = swept[:-1, :-1]
    traces = np.einsum("ijr,jr->ir", frame, gradient[:-1])
    hessian = multiply_matrices(np.array([differentiate(axis[:, None])[0] for axis in np.eye(len(frame))]), frame)
    information = -0.25 * (hessian + hessian.swapaxes(0, 1)) - 0.5 * traces[:, None] * traces / residual_df
    slopes = [covariance * np.sqrt(2 / residual_df)]
    adjusted = covariance.copy()
    for direction in compute_whitening(information):
        _, slope, curvature = differentiate(direction)
        slopes.append(slope - covariance * (direction * traces).sum(axis=0) / residual_df)
        adjusted -= curvature
    return KenwardRoger(covariance, np.array(slopes)), adjusted

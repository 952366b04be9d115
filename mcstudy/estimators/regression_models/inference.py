"""A fitted regression model, and its tests of linear hypotheses."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import special

from mcstudy.estimators.differences import remove_exact_fit_error
from mcstudy.estimators.regression_models.failures import INVALID_DF, SINGULAR_TEST
from mcstudy.estimators.regression_models.matrices import compute_whitening, multiply_matrices, transform_covariance
from mcstudy.kernels.compilation.jit import BoolArray, FloatArray


class ContrastEstimate(NamedTuple):
    """One linear combination of the coefficients. Each array is shaped (replicate,)."""

    estimate: FloatArray
    se: FloatArray
    df: FloatArray | None  # None for the normal distribution


class JointTest(NamedTuple):
    """A test of several linear constraints. Each array is shaped (replicate,)."""

    statistic: FloatArray  # on the F scale
    numerator_df: int
    denominator_df: FloatArray | None  # None if `chi_square` has a chi-square distribution
    failed: dict[str, BoolArray]

    @property
    def chi_square(self) -> FloatArray:
        """The statistic on the chi-square scale."""
        return self.statistic * self.numerator_df

    @property
    def p_value(self) -> FloatArray:
        """The upper tail probability of the statistic."""
        if self.denominator_df is None:
            return special.chdtrc(self.numerator_df, self.chi_square)
        return special.fdtrc(self.numerator_df, self.denominator_df, self.statistic)


class DfMethod(Protocol):
    """Denominator degrees of freedom. Weights apply to the coefficients in the fit's orthonormal basis."""

    def compute_contrast_df(self, weights: FloatArray) -> FloatArray:
        """Return the df (replicate,) of t for `weights` (coefficient, replicate)."""

    def compute_joint_df(self, weights: FloatArray) -> tuple[FloatArray, FloatArray | float]:
        """Return the df of F for `weights` (constraint, coefficient, replicate), and the factor that scales F."""


class ResidualDf(NamedTuple):
    """The same df for every hypothesis."""

    df: FloatArray

    def compute_contrast_df(self, weights: FloatArray) -> FloatArray:
        """Return the residual df."""
        return self.df

    def compute_joint_df(self, weights: FloatArray) -> tuple[FloatArray, float]:
        """Return the residual df, and 1."""
        return self.df, 1.0


def as_constraints(weights: Any, null_values: Any, coefficient_count: int) -> tuple[FloatArray, FloatArray]:
    """Return `weights` as (constraint, coefficient), and `null_values` as (constraint, replicate or 1)."""
    matrix = np.atleast_2d(np.asarray(weights, np.float64))
    if matrix.ndim != 2 or matrix.shape[1] != coefficient_count or np.linalg.matrix_rank(matrix) < max(len(matrix), 1):
        raise ValueError(f"weights must be independent rows of {coefficient_count} numbers, got {matrix.tolist()}")
    values = np.asarray(null_values, np.float64)
    return matrix, np.zeros((len(matrix), 1)) + (values[:, None] if values.ndim == 1 and len(matrix) > 1 else values)


@dataclass(kw_only=True)
class RegressionFit:
    """A model fitted to each replicate, which is the last axis of every array. Values are NaN where a fit failed."""

    family: str
    failed: dict[str, BoolArray]
    singular: BoolArray  # a random-effect covariance matrix is singular, or theta is infinite
    # The model is fitted to orthonormal columns. `transform` (coefficient, basis, replicate) maps to the given ones.
    transform: FloatArray
    basis_coefficients: FloatArray
    basis_covariance: FloatArray
    df_method: DfMethod | None = None
    partial_deviance: FloatArray  # without the terms that depend on the outcome alone
    compute_deviance_constant: Callable[[], FloatArray | float] = float
    is_restricted: bool = False  # fitted by REML
    quadrature_points: int = 1
    residual_sd: FloatArray | None = None
    random_covariances: list[FloatArray] = field(default_factory=list)  # for each term, (column, column, replicate)
    theta: FloatArray | None = None
    thresholds: FloatArray | None = None  # (threshold, replicate)
    working_correlation: FloatArray | None = None

    def __post_init__(self) -> None:
        is_failed = np.any(list(self.failed.values()), axis=0)
        if not is_failed.any():
            return
        self.singular = self.singular & ~is_failed
        self.random_covariances = [np.where(is_failed, np.nan, matrix) for matrix in self.random_covariances]
        for name in ("transform", "partial_deviance", "residual_sd", "theta", "thresholds", "working_correlation"):
            if (values := getattr(self, name)) is not None:
                setattr(self, name, np.where(is_failed, np.nan, values))

    @functools.cached_property
    def coefficients(self) -> FloatArray:
        """The fixed effects, as (coefficient, replicate)."""
        return np.einsum("ijr,jr->ir", self.transform, self.basis_coefficients)

    @functools.cached_property
    def covariance(self) -> FloatArray:
        """The covariance of the fixed effects, as (coefficient, coefficient, replicate)."""
        return transform_covariance(self.transform, self.basis_covariance)

    @property
    def deviance(self) -> FloatArray:
        """Minus twice the log likelihood, or the REML criterion."""
        with np.errstate(all="ignore"):
            return self.partial_deviance + self.compute_deviance_constant()

    @np.errstate(all="ignore")
    def estimate_contrast(self, weights: Any) -> ContrastEstimate:
        """Estimate the sum of the coefficients times `weights`, shaped (coefficient,) or (coefficient, replicate)."""
        column = np.asarray(weights, np.float64).reshape(len(self.transform), -1)
        basis_weights = np.einsum("ir,ijr->jr", column, self.transform)
        estimate = np.einsum("ir,ir->r", basis_weights, self.basis_coefficients)
        variance = np.maximum(transform_covariance(basis_weights[None], self.basis_covariance)[0, 0], 0.0)

        def compute_magnitude() -> FloatArray:
            return np.linalg.norm(basis_weights, axis=0) * np.linalg.norm(self.basis_coefficients, axis=0)

        estimate = remove_exact_fit_error(estimate, variance, compute_magnitude)
        if self.df_method is None:
            return ContrastEstimate(estimate, np.sqrt(variance), None)
        df = self.df_method.compute_contrast_df(basis_weights)
        return ContrastEstimate(estimate, np.sqrt(variance), np.where(np.isnan(estimate), np.nan, df))

    @np.errstate(all="ignore")
    def test_joint(self, weights: Any, null_values: Any = 0.0) -> JointTest:
        """Test by Wald's statistic that `weights` (constraint, coefficient) times the coefficients is `null_values`."""
        matrix, values = as_constraints(weights, null_values, len(self.transform))
        basis_weights = multiply_matrices(matrix[..., None], self.transform)
        differences = np.einsum("ijr,jr->ir", basis_weights, self.basis_coefficients) - values
        whitening = compute_whitening(transform_covariance(basis_weights, self.basis_covariance))
        statistic = np.square(np.einsum("ijr,jr->ir", whitening, differences)).mean(axis=0)
        is_fitted = ~np.any(list(self.failed.values()), axis=0)
        failed = self.failed | {SINGULAR_TEST: is_fitted & np.isnan(statistic)}
        if self.df_method is None:
            return JointTest(statistic, len(matrix), None, failed)
        df, scale = self.df_method.compute_joint_df(basis_weights)
        is_valid = (df > 0) & (scale > 0) & ~np.isnan(statistic)
        failed[INVALID_DF] = ~is_valid & ~np.isnan(statistic)
        return JointTest(
            np.where(is_valid, statistic * scale, np.nan), len(matrix), np.where(is_valid, df, np.nan), failed
        )

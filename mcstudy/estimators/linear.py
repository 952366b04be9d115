"""Estimators based on least squares: slopes, fitted values, correlations, HC3 variances and group comparisons."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mcstudy.estimators.differences import remove_exact_fit_error
from mcstudy.estimators.means import combine_variances, estimate_sd
from mcstudy.kernels.compilation.jit import (
    BoolArray,
    FloatArray,
    allocate_aligned,
    as_readonly_float_array,
    inline,
    kernel,
)
from mcstudy.kernels.regression.large_matrices import prefers_blas_products
from mcstudy.kernels.regression.least_squares import (
    NO_RESIDUAL_DF,
    SINGULAR,
    LeastSquaresFit,
    cross_products,
    fit_least_squares,
    sweep,
)
from mcstudy.kernels.special.critical_values import t_critical
from mcstudy.kernels.statistics.moments import mean
from mcstudy.kernels.statistics.weighted import count_observations, get_padded_values
from mcstudy.model import tails
from mcstudy.model.estimate import Estimate

CONSTANT_VARIABLE = "a variable has no variation to correlate"

_HC3_TILE = 64  # replicates


def build_slope_estimate(fit: LeastSquaresFit, index: int) -> Estimate:
    """Build the estimate of slope `index`, counted from 0, with its model-based SE."""
    return Estimate(*fit.estimate_slope(index), failed=fit.failed)


def estimate_fitted_value(fit: LeastSquaresFit, x: float | FloatArray, *, for_new_subject: bool = False) -> Estimate:
    """Estimate the mean outcome at `x`. With `for_new_subject`, the SE gives a prediction interval."""
    fitted, variance_factor = fit.predict_mean(x)
    se = np.sqrt((variance_factor + for_new_subject) * fit.variance)
    fitted = remove_exact_fit_error(fitted, se, lambda: fit.magnitude)
    return Estimate(fitted, se, fit.df, failed=fit.failed)


def estimate_residual_sd(fit: LeastSquaresFit, null_value: float, alternative: str) -> Estimate:
    """Estimate the residual SD (the standard error of the estimate), with the chi-square interval and test."""
    estimate = estimate_sd(fit.variance, fit.df, null_value, alternative)
    estimate.failed = fit.failed
    return estimate


@np.errstate(divide="ignore", invalid="ignore")
def estimate_ancova_difference(x1: FloatArray, y1: FloatArray, x2: FloatArray, y2: FloatArray) -> Estimate:
    """Estimate group 2's mean minus group 1's, adjusted for x with a common slope and residual variance."""
    n1, n2 = count_observations(y1), count_observations(y2)
    x1, y1, x2, y2 = map(get_padded_values, (x1, y1, x2, y2))
    df = n1 + n2 - 3

    def pool_groups(outcome1: FloatArray, outcome2: FloatArray) -> tuple[FloatArray, FloatArray]:
        (means1, products1), (means2, products2) = cross_products(x1, outcome1), cross_products(x2, outcome2)
        return means2 - means1, products1 + products2

    if y1.ndim != 2 or y2.ndim != 2 or x1.ndim != 2 or x2.ndim != 2:
        raise ValueError(f"x and y must have shape (observation, replicate), got {x1.shape} and {y1.shape}")
    (x_difference, y_difference), ((xx, xy), (_, yy)) = pool_groups(y1, y2)
    slope = xy / xx
    rss = yy - slope * xy
    needs_refinement = rss < 1e-6 * yy
    if needs_refinement.any():  # the RSS of a nearly exact fit suffers cancellation, unlike that of its residuals
        _, ((_, residual_xy), (_, residual_yy)) = pool_groups(
            *(y - slope * (x - mean(x)) for x, y in ((x1, y1), (x2, y2)))
        )
        refined_rss = residual_yy - residual_xy**2 / xx
        rss = np.where(
            needs_refinement, np.where(refined_rss < 1e-28 * (yy + n1 * np.square(mean(y1))), 0.0, refined_rss), rss
        )
    size_factor = 1 / n1 + 1 / n2
    x_factor = x_difference * x_difference / xx
    se = np.sqrt((size_factor + x_factor) * rss * np.divide(1, df))
    failed = {SINGULAR: (xx == 0) | (x_factor >= 1e10 * size_factor)}
    if np.any(df <= 0):
        failed = {NO_RESIDUAL_DF: np.asarray(df <= 0)} | failed
    difference = remove_exact_fit_error(
        y_difference - slope * x_difference, se, lambda: np.abs(mean(y1)) + np.abs(y_difference) + np.sqrt(yy)
    )
    return Estimate(difference, se, df, failed=failed)


class GroupRegressions(NamedTuple):
    """A simple regression in each of two groups, with separate error variances. Differences are second minus first."""

    first: LeastSquaresFit
    second: LeastSquaresFit

    @property
    def x_mean(self) -> FloatArray:
        """The covariate's mean over both groups."""
        second_fraction = self.second.n / (self.first.n + self.second.n)
        return self.first.x_means[0] + second_fraction * (self.second.x_means[0] - self.first.x_means[0])

    @property
    def failed(self) -> dict[str, BoolArray]:
        """For each reason, a mask of the replicates in which either fit failed."""
        first_masks = self.first.failed
        return first_masks | {
            reason: mask | first_masks.get(reason, False) for reason, mask in self.second.failed.items()
        }

    def estimate_difference_at(self, x: float | FloatArray) -> Estimate:
        """Estimate the difference between the fitted values at `x`."""
        fitted1, variance_factor1 = self.first.predict_mean(x)
        fitted2, variance_factor2 = self.second.predict_mean(x)
        return self._build_estimate(fitted2 - fitted1, variance_factor1, variance_factor2)

    def estimate_slope_difference(self) -> Estimate:
        """Estimate the difference between the slopes."""
        difference = self.second.slopes[0] - self.first.slopes[0]
        return self._build_estimate(difference, self.first.inverse[0, 0], self.second.inverse[0, 0])

    def _build_estimate(
        self, difference: FloatArray, variance_factor1: FloatArray, variance_factor2: FloatArray
    ) -> Estimate:
        """Add Satterthwaite's SE and df. A group contributes its variance factor times its error variance."""
        variance1 = variance_factor1 * self.first.variance
        variance2 = variance_factor2 * self.second.variance
        se, df = combine_variances(variance1, self.first.df, variance2, self.second.df)

        def compute_magnitude() -> FloatArray:
            return self.first.magnitude * np.sqrt(variance_factor1) + self.second.magnitude * np.sqrt(variance_factor2)

        return Estimate(remove_exact_fit_error(difference, se, compute_magnitude), se, df, failed=self.failed)


def fit_group_regressions(x1: FloatArray, y1: FloatArray, x2: FloatArray, y2: FloatArray) -> GroupRegressions:
    """Regress y on x separately in two groups. Each array is shaped (observation, replicate)."""
    return GroupRegressions(first=fit_least_squares([x1], y1), second=fit_least_squares([x2], y2))


def build_correlation_estimate(
    r: FloatArray, n: int, null_value: float, alternative: str, failed: dict[str, BoolArray]
) -> Estimate:
    """Build the estimate for a correlation `r` of `n` pairs, with Fisher's z interval.

    A `null_value` of 0 is tested by the exact t test, and any other by Fisher's z.
    """
    r = np.clip(r, -1.0, 1.0)
    if n < 3:
        return Estimate(r, failed={"too few pairs for a correlation": np.ones(len(r), bool)})
    inverse_z_se = np.sqrt(n - 3)

    def compute_interval(level: float) -> tuple[FloatArray, FloatArray]:
        if n == 3:  # z has no finite variance
            return np.full_like(r, -1.0), np.full_like(r, 1.0)
        # tanh(atanh(r) ± h), by the addition formula.
        tanh_half_width = np.tanh(t_critical(level) / inverse_z_se)
        lower = (r - tanh_half_width) / (1 - r * tanh_half_width)
        upper = (r + tanh_half_width) / (1 + r * tanh_half_width)
        return lower, upper

    with np.errstate(divide="ignore", invalid="ignore"):
        if np.any(null_value):
            p_value = tails.normal((np.arctanh(r) - np.arctanh(null_value)) * inverse_z_se, alternative)
        else:
            p_value = tails.t(r * np.sqrt((n - 2) / (1 - r * r)), n - 2, alternative)
    return Estimate(r, limits=compute_interval, p=p_value, failed=failed)


def estimate_correlation(
    x: FloatArray, y: FloatArray, null_value: float, alternative: str, controls: Sequence[FloatArray] = ()
) -> Estimate:
    """Estimate Pearson's r of two (observation, replicate) arrays, or their partial r given `controls`."""
    products = cross_products(*controls, x, y)[1]
    control_count = len(products) - 2
    residual_products, _, is_singular = sweep(products, control_count)
    x_residual_ss = residual_products[-2, -2]
    y_residual_ss = residual_products[-1, -1]
    is_constant = (x_residual_ss <= 1e-10 * products[-2, -2]) | (y_residual_ss <= 1e-10 * products[-1, -1])
    with np.errstate(divide="ignore", invalid="ignore"):
        r = residual_products[-2, -1] / (np.sqrt(x_residual_ss) * np.sqrt(y_residual_ss))
    failed = {SINGULAR: is_singular, CONSTANT_VARIABLE: is_constant}
    return build_correlation_estimate(r, len(x) - control_count, null_value, alternative, failed)


class InfluenceStatistics(NamedTuple):
    """The results of a least-squares fit that depend on the observations' leverages."""

    hc3_variances: FloatArray  # (coefficient, replicate): the slopes, then the intercept
    leverage_complements: FloatArray  # (observation, replicate): 1 - leverage
    failed: dict[str, BoolArray]


@kernel
def _compute_hc3_variances(
    x: FloatArray, residuals: FloatArray, means: FloatArray, inverse: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the first two fields of `InfluenceStatistics`, for `x` shaped (observation, predictor, replicate)."""
    n, p, replicate_count = x.shape
    variances = np.zeros((p + 1, replicate_count))
    leverage_complements = allocate_aligned(n * replicate_count).reshape(n, replicate_count)
    deviations = allocate_aligned(p * _HC3_TILE).reshape(p, _HC3_TILE)
    # influences[j] is the derivative of coefficient j with respect to the current observation's y.
    influences = allocate_aligned((p + 1) * _HC3_TILE).reshape(p + 1, _HC3_TILE)
    deleted_residuals = allocate_aligned(_HC3_TILE)
    for start in range(0, replicate_count, _HC3_TILE):
        lane_count = min(_HC3_TILE, replicate_count - start)
        for i in range(n):
            complement = leverage_complements[i, start:]
            _fill_influences(x[i], means, inverse, n, start, lane_count, deviations, influences, complement)
            residual = residuals[i, start:]
            for r in range(lane_count):
                deleted_residuals[r] = residual[r] / complement[r]
            for j in range(p + 1):
                variance = variances[j, start:]
                for r in range(lane_count):
                    coefficient_change = influences[j, r] * deleted_residuals[r]
                    variance[r] += coefficient_change * coefficient_change
    return variances, leverage_complements


@inline
def _fill_influences(
    x: FloatArray,
    means: FloatArray,
    inverse: FloatArray,
    n: int,
    start: int,
    lane_count: int,
    deviations: FloatArray,
    influences: FloatArray,
    complement: FloatArray,
) -> None:
    """Fill `deviations`, `influences` and `complement` for one observation `x`, in the tile at replicate `start`."""
    p = len(x)
    intercept_influence = influences[p]
    for r in range(lane_count):
        complement[r] = 1.0 - 1.0 / n
        intercept_influence[r] = 1.0 / n
    for j in range(p):
        values = x[j, start:]
        mean = means[j, start:]
        for r in range(lane_count):
            deviations[j, r] = values[r] - mean[r]
            influences[j, r] = 0.0
    for j in range(p):
        influence = influences[j]
        mean = means[j, start:]
        for k in range(p):
            inverse_entry = inverse[j, k, start:]
            for r in range(lane_count):
                influence[r] += inverse_entry[r] * deviations[k, r]
        for r in range(lane_count):
            complement[r] -= influence[r] * deviations[j, r]
            intercept_influence[r] -= influence[r] * mean[r]


def _compute_hc3_variances_in_blas(
    x: FloatArray, residuals: FloatArray, means: FloatArray, inverse: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Compute the result of `_compute_hc3_variances` one replicate at a time."""
    n, p, replicate_count = x.shape
    variances, complements = np.empty((p + 1, replicate_count)), np.empty((n, replicate_count))
    for r in range(replicate_count):
        deviations = x[..., r] - means[:, r]
        influences = deviations @ np.ascontiguousarray(inverse[..., r])
        complements[:, r] = 1 - 1 / n - np.vecdot(influences, deviations)
        weights = np.square(residuals[:, r] / complements[:, r])
        variances[p, r] = weights @ np.square(1 / n - influences @ means[:, r])
        variances[:p, r] = weights @ np.square(influences, out=influences)
    return variances, complements


def compute_influence_statistics(fit: LeastSquaresFit, x: FloatArray, residuals: FloatArray) -> InfluenceStatistics:
    """Compute the HC3 variances (MacKinnon and White, 1985) and leverages of `fit`, a regression on `x`."""
    uses_blas = prefers_blas_products(3 * len(fit.slopes), x.shape[-1])  # this product is not symmetric, so pays sooner
    variances, complements = (_compute_hc3_variances_in_blas if uses_blas else _compute_hc3_variances)(
        as_readonly_float_array(x).reshape(len(x), -1, x.shape[-1]),
        as_readonly_float_array(residuals),
        as_readonly_float_array(fit.x_means),
        as_readonly_float_array(fit.inverse),
    )
    variances[:, fit.rss == 0] = 0.0  # the residuals of an exact fit are rounding error
    failed = fit.failed | {"an observation has a leverage of 1": complements.min(axis=0) < 1e-9}
    return InfluenceStatistics(hc3_variances=variances, leverage_complements=complements, failed=failed)

"""Logistic and Poisson regression for a block of replicates, with an intercept per group and common slopes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mcstudy.kernels.compilation.jit import Array, BoolArray, FloatArray, IntArray, as_readonly_float_array
from mcstudy.kernels.regression.irls import (
    accumulate_group,
    create_newton_state,
    find_covariate_ranges,
    store_converged,
    sum_outcomes,
    take_newton_step,
)
from mcstudy.kernels.regression.least_squares import SINGULAR, add_combination, sweep
from mcstudy.kernels.sampling.binary import BinaryArray
from mcstudy.kernels.special.elementary import log
from mcstudy.kernels.statistics.moments import mean

# Failure reasons. They are stored with the results, where users may filter on them.
EMPTY_CELL = "separation: a group has no events, or nothing but events"
SEPARATED = "separation: the covariates split the outcomes, so the estimates diverge"
ZERO_TOTAL = "a group's total count is zero"
NOT_BINARY = "an outcome is not 0 or 1"
NOT_COUNT = "a count is negative or missing, or its exposure is not positive"
NOT_FINITE = "a covariate is NaN or infinite"
NOT_CONVERGED = "the fit did not converge"


class GlmFit(NamedTuple):
    """A generalised linear model fitted to each replicate.

    Attributes:
        coefficients: Each group's linear predictor at its covariate means, then the slopes, (coefficient, replicate).
            NaN where the fit failed.
        covariance: The covariance of the coefficients, (coefficient, coefficient, replicate).
        centres: The covariate means, (group, covariate, replicate).
        failed: The masks of failed replicates by reason, for `Estimate(failed=...)`.
    """

    coefficients: FloatArray
    covariance: FloatArray
    centres: FloatArray
    failed: dict[str, BoolArray]

    @property
    def slopes(self) -> FloatArray:
        """The covariates' coefficients, (covariate, replicate)."""
        return self.coefficients[len(self.centres) :]

    def build_design_row(self, group: int, x: float | Array) -> FloatArray:
        """Build the weights that give the linear predictor of `group` at `x`, broadcast to (covariate, replicate)."""
        weights = np.zeros_like(self.coefficients)
        weights[group] = 1.0
        weights[len(self.centres) :] = x - self.centres[group]
        return weights

    def estimate_contrast(self, weights: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the sum of the coefficients times (coefficient, replicate) `weights`, and its SE."""
        variance = np.einsum("ir,ijr,jr->r", weights, self.covariance, weights)
        return np.einsum("ir,ir->r", weights, self.coefficients), np.sqrt(variance)

    def compute_linear_predictor(self, group: int, x: Array) -> FloatArray:
        """Compute the (observation, replicate) linear predictor for covariates `x` and the intercept of `group`."""
        eta = np.tile(self.coefficients[group], (len(x), 1))
        return add_combination(eta, [x], self.slopes, self.centres[group])


class _GroupData(NamedTuple):
    """One group's arguments to `accumulate_group`."""

    y: FloatArray
    x: FloatArray
    centres: FloatArray
    exposure: FloatArray | None

    def select_replicates(self, indices: IntArray) -> _GroupData:
        def select_columns(array: FloatArray) -> FloatArray:
            return as_readonly_float_array(array.take(indices, axis=-1))

        return _GroupData(
            y=select_columns(self.y),
            x=select_columns(self.x),
            centres=select_columns(self.centres),
            exposure=None if self.exposure is None else select_columns(self.exposure),
        )


def _prepare_groups(
    y: Sequence[Array], x: Sequence[Array] | None, exposure: Sequence[Array] | None
) -> list[_GroupData]:
    """Convert each group's arrays and validate their shapes: kernels check no bounds."""
    groups: list[_GroupData] = []
    for index, values in enumerate(y):
        # Without covariates a logistic fit needs only the count of events.
        outcome = values if x is None and isinstance(values, BinaryArray) else as_readonly_float_array(values)
        if outcome.ndim != 2 or not len(outcome) or outcome.shape[1] != y[0].shape[1]:
            raise ValueError(
                f"y[{index}] must have shape (observation, replicate), with at least 1 observation and the same "
                f"replicates in every group, got {outcome.shape}"
            )
        n, replicate_count = outcome.shape
        if x is None:
            covariates = np.empty((n, 0, replicate_count))
        else:
            covariates = as_readonly_float_array(x[index][:, None] if x[index].ndim == 2 else x[index])
        expected_shape = (n, (groups[0].x if groups else covariates).shape[1], replicate_count)
        if covariates.shape != expected_shape:
            raise ValueError(
                f"x[{index}] must have shape {expected_shape} to match y[{index}] of shape {outcome.shape}, "
                f"got {covariates.shape}"
            )
        centres = as_readonly_float_array(mean(covariates)) if covariates.size else covariates[0]
        group_exposure = None
        if exposure is not None:
            group_exposure = as_readonly_float_array(np.broadcast_to(exposure[index], outcome.shape))
        groups.append(_GroupData(y=outcome, x=covariates, centres=centres, exposure=group_exposure))
    return groups


def _inspect_covariates(groups: list[_GroupData], binary: bool) -> tuple[FloatArray, BoolArray]:
    """Return each covariate's largest within-group range, and whether any single covariate separates the outcomes.

    It does if, in the same direction in every group, the observations above the minimum outcome and those below the
    maximum outcome overlap in at most one value of the covariate. With one covariate that test is exact, ties included.
    """
    covariate_ranges = np.zeros(groups[0].centres.shape)
    separated = np.zeros(groups[0].y.shape[1], bool)
    max_outcome = 1.0 if binary else np.inf
    for j in range(len(covariate_ranges)):
        events_above = events_below = np.ones_like(separated)
        for group in groups:
            event_min, event_max, nonevent_min, nonevent_max = find_covariate_ranges(group.y, group.x, j, max_outcome)
            events_above = events_above & (nonevent_max <= event_min)
            events_below = events_below & (event_max <= nonevent_min)
            group_range = np.maximum(event_max, nonevent_max) - np.minimum(event_min, nonevent_min)
            np.maximum(covariate_ranges[j], group_range, out=covariate_ranges[j])
        separated |= events_above | events_below
    return covariate_ranges, separated


def _build_newton_system(
    groups: list[_GroupData], beta: FloatArray, binary: bool, firth_inverse: FloatArray | None
) -> FloatArray:
    """Build the lower triangle of [[X'WX, score], [score', 0]], whose sweep gives the covariance and Newton step."""
    p, replicate_count = beta.shape
    system = np.zeros((p + 1, p + 1, replicate_count))
    for index, group in enumerate(groups):
        coefficient_indices = (index, *range(len(groups), p))
        accumulate_group(system, coefficient_indices, *group, beta, float(binary), firth_inverse)
    return system


def _merge_failure_masks(failed: dict[str, BoolArray]) -> BoolArray:
    return np.any(list(failed.values()), axis=0)


def _run_newton_iterations(
    groups: list[_GroupData], fit: GlmFit, state: FloatArray, *, binary: bool, firth: bool
) -> None:
    """Fill `fit` in place, starting from the `state` of `create_newton_state`.

    Each replicate stops independently, when a step changes no linear predictor by more than a tolerance. Diverging
    coefficients never meet that criterion, although the gain in likelihood tends to 0.
    """
    p, replicate_count = fit.coefficients.shape
    # Firth's iteration converges linearly. Newton's converges quadratically: the step after 1e-7 would be 1e-14.
    tolerance = 1e-10 if firth else 1e-7
    max_iterations = 2000 if firth else 100
    block_indices = np.arange(replicate_count)
    active = ~_merge_failure_masks(fit.failed)
    for iteration in range(max_iterations):
        if 2 * np.count_nonzero(active) <= len(active):  # compact the arrays once half the replicates have stopped
            active_indices = np.flatnonzero(active)
            if not len(active_indices):
                return
            groups = [group.select_replicates(active_indices) for group in groups]
            state = state.take(active_indices, axis=1)
            block_indices = block_indices[active_indices]
            active = active[active_indices]
        system = _build_newton_system(groups, state[:p], binary, None)
        inverse, _, singular = sweep(system, p)
        if iteration == 0:
            fit.failed[SINGULAR][block_indices] |= singular & active
            active &= ~singular
        swept = inverse
        if firth:
            system = _build_newton_system(groups, state[:p], binary, inverse)
            swept = sweep(system, p).matrix
        converged = take_newton_step(system, swept, state, tolerance, active)
        store_converged(fit.coefficients, fit.covariance, block_indices, np.flatnonzero(converged), state, inverse)
    fit.failed[NOT_CONVERGED if firth else SEPARATED][block_indices] |= active


def _fit_glm(
    groups: list[_GroupData],
    intercepts: FloatArray,
    variances: FloatArray,
    failed: dict[str, BoolArray],
    *,
    binary: bool,
    firth: bool,
) -> GlmFit:
    """Fit `groups`, starting from the closed-form (group, replicate) `intercepts` and `variances` of the null model."""
    centres = np.array([group.centres for group in groups])
    group_count, covariate_count, replicate_count = centres.shape
    if not covariate_count:
        covariance = np.zeros((group_count, group_count, replicate_count))
        covariance[range(group_count), range(group_count)] = variances
        coefficients = np.where(_merge_failure_masks(failed), np.nan, intercepts)
        return GlmFit(coefficients=coefficients, covariance=covariance, centres=centres, failed=failed)
    covariate_ranges, separated = _inspect_covariates(groups, binary)
    failed[NOT_FINITE] = ~np.isfinite(centres).all(axis=(0, 1))
    failed[SINGULAR] = (covariate_ranges == 0).any(axis=0)
    if firth:
        failed[NOT_CONVERGED] = np.zeros(replicate_count, bool)
    else:
        failed[SEPARATED] = separated
    p = group_count + covariate_count
    fit = GlmFit(
        coefficients=np.full((p, replicate_count), np.nan),
        covariance=np.full((p, p, replicate_count), np.nan),
        centres=centres,
        failed=failed,
    )
    state = create_newton_state(np.vstack([intercepts, np.zeros_like(covariate_ranges)]), covariate_ranges)
    _run_newton_iterations(groups, fit, state, binary=binary, firth=firth)
    return fit


def count_events(y: Array) -> tuple[FloatArray, FloatArray]:
    """Return each replicate's number of 1s in (observation, replicate) `y`, and of values that are not 0 or 1."""
    if isinstance(y, BinaryArray):
        return y.event_counts, np.zeros_like(y.event_counts)
    return sum_outcomes(as_readonly_float_array(y), True)


@np.errstate(all="ignore")
def logistic_fit(y: Sequence[Array], x: Sequence[Array] | None = None, firth: bool = False) -> GlmFit:
    """Fit a logistic regression by maximum likelihood. The covariance is inv(X'WX).

    Args:
        y: Each group's 0/1 outcomes, (observation, replicate). For ungrouped data, pass a list of one array.
        x: Each group's covariates, (observation, replicate) or (observation, covariate, replicate).
        firth: Whether to apply Firth's penalty, which keeps the estimates finite under separation.
    """
    groups = _prepare_groups(y, x, None)
    event_counts, invalid_counts = np.array([count_events(group.y) for group in groups]).swapaxes(0, 1)
    n = np.array([[len(group.y)] for group in groups])
    failed = {NOT_BINARY: invalid_counts.any(axis=0)}
    if not firth:
        failed[EMPTY_CELL] = ((event_counts == 0) | (event_counts == n)).any(axis=0)
    pseudocount = 0.5 if firth else 0.0
    odds = (event_counts + pseudocount) / (n - event_counts + pseudocount)
    return _fit_glm(groups, log(odds), (odds + 2 + 1 / odds) / n, failed, binary=True, firth=firth)


@np.errstate(all="ignore")
def poisson_fit(
    y: Sequence[Array], x: Sequence[Array] | None = None, exposure: Sequence[Array] | None = None
) -> GlmFit:
    """Fit a Poisson regression with a log link by maximum likelihood. The covariance is inv(X'WX).

    Args:
        y: Each group's counts, (observation, replicate). For ungrouped data, pass a list of one array.
        x: Each group's covariates, (observation, replicate) or (observation, covariate, replicate).
        exposure: Each group's exposures, which broadcast to the shape of its counts. The default is 1.
    """
    groups = _prepare_groups(y, x, exposure)
    totals, invalid_counts = np.array(
        [sum_outcomes(as_readonly_float_array(group.y), False) for group in groups]
    ).swapaxes(0, 1)
    total_exposures = np.empty_like(totals)
    for index, group in enumerate(groups):
        if group.exposure is None:
            total_exposures[index] = len(group.y)
        else:
            total_exposures[index] = group.exposure.sum(axis=0)
            invalid_counts[index] += ~((group.exposure.min(axis=0) > 0) & np.isfinite(total_exposures[index]))
    failed = {NOT_COUNT: invalid_counts.any(axis=0), ZERO_TOTAL: (totals == 0).any(axis=0)}
    return _fit_glm(groups, log(totals / total_exposures), 1 / totals, failed, binary=False, firth=False)

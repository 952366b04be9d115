"""Proportional-hazards regressions on two groups and an optional covariate: Cox, Weibull and exponential."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mcstudy.kernels.compilation.jit import Array, BoolArray, FloatArray, as_readonly_float_array
from mcstudy.kernels.ranking.sorting import sort_with_tags
from mcstudy.kernels.special.elementary import log
from mcstudy.kernels.statistics.moments import mean_variance
from mcstudy.kernels.survival.adjusted_cox import evaluate_with_covariate
from mcstudy.kernels.survival.cox import HazardRatioFit
from mcstudy.kernels.survival.exposure import compute_exposure_moments
from mcstudy.kernels.survival.risk_sets import build_keys

_MAX_ITERATIONS = 40
_TOLERANCE = 1e-8
_LOG_OF_ZERO = -1e100  # gives a subject with no follow-up a weight of 0

type _Objective = Callable[[FloatArray, BoolArray], FloatArray]


class SurvivalGroup(NamedTuple):
    """One group's arrays, each shaped (subject, replicate)."""

    time: Array
    event: Array
    x: Array | None = None


class _Maximum(NamedTuple):
    coefficients: FloatArray  # (2, replicate); NaN where the iteration did not converge
    covariance: FloatArray  # the three distinct elements, by replicate


def _invert_information(information: FloatArray) -> FloatArray:
    first, cross, second = information
    return np.array([second, -cross, first]) / (first * second - cross * cross)


def _maximize_concave(evaluate: _Objective, start: FloatArray, is_active: BoolArray) -> _Maximum:
    """Maximize a function of two coefficients by Newton's method, halving any step that lowers it.

    `evaluate` returns the function, its two derivatives and the three elements of its information, by replicate.
    """
    coefficients = start.copy()
    steps = np.zeros_like(start)
    best_values = np.full(len(is_active), -np.inf)
    maximum = _Maximum(np.full(start.shape, np.nan), np.full((3, len(is_active)), np.nan))
    for _ in range(_MAX_ITERATIONS):
        proposals = coefficients + steps
        terms = evaluate(proposals, is_active)
        is_accepted = is_active & (terms[0] >= best_values - 1e-10 * np.abs(best_values))
        covariance = _invert_information(terms[3:])
        newton_steps = covariance[:2] * terms[1] + covariance[1:] * terms[2]
        has_converged = is_accepted & (np.abs(newton_steps).max(axis=0) < _TOLERANCE)
        np.copyto(maximum.coefficients, proposals + newton_steps, where=has_converged)
        np.copyto(maximum.covariance, covariance, where=has_converged)
        coefficients = np.where(is_accepted, proposals, coefficients)
        best_values = np.where(is_accepted, terms[0], best_values)
        steps = np.where(is_accepted, newton_steps, steps / 2)
        is_active = is_active & ~has_converged & np.isfinite(steps).all(axis=0)
        if not is_active.any():
            break
    return maximum


def _standardize_covariate(first: SurvivalGroup, second: SurvivalGroup) -> FloatArray:
    """Pool the groups' covariate with mean 0 and SD 1, which leaves the groups' hazard ratio unchanged."""
    if first.x is None or second.x is None:
        return np.zeros((len(first.time) + len(second.time), first.time.shape[1]))
    x = np.concatenate([first.x, second.x])
    mean, variance = mean_variance(x)
    return (x - mean) / np.sqrt(variance)


def fit_adjusted_cox(first: SurvivalGroup, second: SurvivalGroup, is_efron: bool) -> HazardRatioFit:
    """Fit the group and the covariate by partial likelihood."""
    keys = build_keys(first.time, first.event, second.time, second.event)
    keys, order = sort_with_tags([keys], np.arange(len(keys))[:, None])
    x = as_readonly_float_array(np.take_along_axis(_standardize_covariate(first, second), order, axis=0).T)
    keys = as_readonly_float_array(keys.T)

    def evaluate_likelihood(coefficients: FloatArray, is_active: BoolArray) -> FloatArray:
        return evaluate_with_covariate(keys, x, is_efron, coefficients, is_active)

    has_events = first.event.any(axis=0) & second.event.any(axis=0)
    maximum = _maximize_concave(evaluate_likelihood, np.zeros((2, len(keys))), has_events)
    return HazardRatioFit(estimate=maximum.coefficients[0], variance=maximum.covariance[0])


def fit_parametric(first: SurvivalGroup, second: SurvivalGroup, estimates_shape: bool) -> HazardRatioFit:
    """Fit Weibull hazards by maximum likelihood, or exponential ones unless `estimates_shape` is true.

    Each group's rate has a closed form given the shape and the covariate's slope, so only those two are iterated.
    """
    event_counts = np.array([first.event.sum(axis=0), second.event.sum(axis=0)], float)
    has_covariate = first.x is not None
    if not (estimates_shape or has_covariate):
        rates = event_counts / [first.time.sum(axis=0), second.time.sum(axis=0)]
        return HazardRatioFit(estimate=np.log(rates[1] / rates[0]), variance=(1 / event_counts).sum(axis=0))

    times = np.concatenate([first.time, second.time])
    events = np.concatenate([first.event, second.event])
    log_times = np.maximum(log(times / times.max(axis=0)), _LOG_OF_ZERO)
    x = _standardize_covariate(first, second)
    event_sums = np.array([(events * log_times).sum(axis=0) if estimates_shape else 0 * x[0], (events * x).sum(axis=0)])
    total_events = event_counts.sum(axis=0)
    groups = [
        (as_readonly_float_array(log_times[rows].T), as_readonly_float_array(x[rows].T))
        for rows in (slice(len(first.time)), slice(len(first.time), None))
    ]

    def compute_moments(coefficients: FloatArray, is_active: BoolArray) -> FloatArray:
        return np.array([compute_exposure_moments(*group, coefficients, is_active) for group in groups])

    def evaluate_likelihood(coefficients: FloatArray, is_active: BoolArray) -> FloatArray:
        moments = compute_moments(coefficients, is_active)
        moments[:, 0] = np.log(moments[:, 0])
        terms = (event_counts[:, None] * moments).sum(axis=0)
        shape = coefficients[0]
        terms[0] = total_events * np.log(shape) + (coefficients * event_sums).sum(axis=0) - terms[0]
        terms[1:3] = event_sums - terms[1:3]
        terms[1] += total_events / shape
        terms[3] += total_events / shape**2
        # A coefficient that is held fixed has no gradient, and an information of 1 that no other depends on.
        if not estimates_shape:
            terms[1], terms[3], terms[4] = 0.0, 1.0, 0.0
        if not has_covariate:
            terms[5] = 1.0
        return terms

    start = np.array([np.ones_like(total_events), np.zeros_like(total_events)])
    maximum = _maximize_concave(evaluate_likelihood, start, event_counts.all(axis=0))
    moments = compute_moments(maximum.coefficients, np.ones(len(total_events), bool))
    rates = event_counts / moments[:, 0]
    time_difference, x_difference = (moments[1, 1:3] - moments[0, 1:3]) * [[estimates_shape], [has_covariate]]
    products = np.array([time_difference**2, 2 * time_difference * x_difference, x_difference**2])
    variance = (1 / event_counts).sum(axis=0) + (products * maximum.covariance).sum(axis=0)
    return HazardRatioFit(estimate=np.log(rates[1] / rates[0]), variance=variance)

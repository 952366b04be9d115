"""Methods for a controlled trial's variances: individual responses, the part that a moderator explains, and errors."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from mcstudy.catalogue.shared.estimands import TYPICAL_ERROR
from mcstudy.catalogue.trials.arms import Arm, analyse_arms, ensure_test_axis
from mcstudy.catalogue.trials.controlled_trial import (
    EFFECT,
    ERROR_VARIANCE,
    MODERATOR_SLOPE,
    NEGATIVE_RESPONDERS,
    PER_TEST_RESPONSES,
    RESPONSES,
    UNEXPLAINED_VARIANCE,
    compute_signed_sqrt,
    split_other_tests,
)
from mcstudy.estimators.differences import subtract_measurements
from mcstudy.estimators.linear import GroupRegressions, fit_group_regressions
from mcstudy.estimators.means import estimate_sd
from mcstudy.kernels.compilation.jit import FloatArray
from mcstudy.kernels.regression.least_squares import cross_products
from mcstudy.kernels.special.critical_values import chi_square_critical, t_critical
from mcstudy.kernels.special.f_tails import compute_f_p_values
from mcstudy.kernels.statistics.deferred import map_rows
from mcstudy.kernels.statistics.weighted import get_padded_values, mean_variance
from mcstudy.model import tails
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method

_MODERATOR_ESTIMANDS = [EFFECT, MODERATOR_SLOPE, UNEXPLAINED_VARIANCE]


class _SampleVariance(NamedTuple):
    value: FloatArray
    df: Any  # an integer, or after dropout an array

    def compute_squared_margins(self, level: float) -> tuple[FloatArray, FloatArray]:
        """Compute the squared distances to the lower and the upper chi-square confidence limit."""
        lower_quantile, upper_quantile = chi_square_critical(level, self.df)
        return (self.value * (self.df / upper_quantile - 1)) ** 2, (self.value * (self.df / lower_quantile - 1)) ** 2


# Estimates the second (treated) variance minus the first (control). Truncating the result at 0 would bias it.
type _DifferenceEstimator = Callable[[_SampleVariance, _SampleVariance], Estimate]


def _estimate_wald_difference(
    control: _SampleVariance, treated: _SampleVariance, null_value: float, alternative: str
) -> Estimate:
    """Estimate the difference of two independent variances, with a normal interval and test."""
    difference = treated.value - control.value
    se = np.sqrt(2 * treated.value**2 / treated.df + 2 * control.value**2 / control.df)

    def compute_interval(level: float) -> tuple[FloatArray, FloatArray]:
        half_width = t_critical(level) * se
        return difference - half_width, difference + half_width

    z = np.where(difference == null_value, 0.0, (difference - null_value) / se)
    return Estimate(difference, se, limits=compute_interval, p=tails.normal(z, alternative), negative=difference < 0)


def _estimate_mover_difference(control: _SampleVariance, treated: _SampleVariance, alternative: str) -> Estimate:
    """Estimate the difference of two independent variances, with the MOVER interval and the F test of equality."""
    difference = treated.value - control.value

    @functools.cache
    def compute_interval(level: float) -> tuple[FloatArray, FloatArray]:
        treated_below, treated_above = treated.compute_squared_margins(level)
        control_below, control_above = control.compute_squared_margins(level)
        return difference - np.sqrt(treated_below + control_above), difference + np.sqrt(treated_above + control_below)

    ratio = np.where(difference == 0, 1.0, treated.value / control.value)
    if np.ndim(treated.df):
        p = tails.wrap_p_values(compute_f_p_values(ratio, treated.df, control.df, alternative))
    else:
        p = tails.f(ratio, treated.df, control.df, alternative)
    return Estimate(difference, limits=compute_interval, p=p)


def _convert_to_signed_sd(variance: Estimate) -> Estimate:
    def compute_interval(level: float) -> tuple[FloatArray, FloatArray]:
        assert variance.limits
        lower, upper = variance.limits(level)
        return compute_signed_sqrt(lower), compute_signed_sqrt(upper)

    return Estimate(compute_signed_sqrt(variance.estimate), limits=compute_interval, p=variance.p)


def _build_response_estimates(
    arms: tuple[Arm, Arm],
    variance_estimator: _DifferenceEstimator,
    sd_estimator: _DifferenceEstimator,
    post_number: int | None = None,
) -> dict[str, Any]:
    """Build lazy estimates of the individual responses, as a variance and as a signed SD.

    Args:
        arms: The control arm and the treated arm.
        variance_estimator: The estimator for `response_variance`.
        sd_estimator: The estimator whose result is converted to the signed SD `responses`.
        post_number: The post-test, counted from 1, which is then a suffix of both names. None selects the last.
    """
    post_index = -1 if post_number is None else post_number - 1
    suffix = "" if post_number is None else f"_{post_number}"

    def compute_change_variance(arm: Arm) -> _SampleVariance:
        return _SampleVariance(value=mean_variance(arm.compute_changes(post_index))[1], df=arm.size - 1)

    @functools.cache  # both estimands may have the same estimator
    def estimate_variance(estimator: _DifferenceEstimator) -> Estimate:
        return estimator(*map(compute_change_variance, arms))

    def estimate_signed_sd(*_: Arm) -> Estimate:
        return _convert_to_signed_sd(estimate_variance(sd_estimator))

    return {
        f"response_variance{suffix}": lambda: analyse_arms(lambda *_: estimate_variance(variance_estimator), *arms),
        f"responses{suffix}": lambda: analyse_arms(estimate_signed_sd, *arms),
    }


@method(
    batch=True, deferred=True, padded=True, estimands=RESPONSES, designs=["controlled_trial"], order=10, for_data=False
)
def variance_difference(
    pre1: FloatArray, post1: FloatArray, pre2: FloatArray, post2: FloatArray, null_value: float, alternative: str
) -> dict[str, Any]:
    """The treated group's variance of changes minus the control group's, with Hopkins's normal interval.

    Negative estimates are not truncated, and as an SD they keep their sign. The extra `negative` is their rate.
    """
    return _build_response_estimates(
        (Arm(pre1, post1), Arm(pre2, post2)),
        lambda control, treated: _estimate_wald_difference(control, treated, null_value, alternative),
        lambda control, treated: _estimate_wald_difference(control, treated, null_value * abs(null_value), alternative),
    )


@method(batch=True, deferred=True, padded=True, estimands=RESPONSES, designs=["controlled_trial"], order=10)
def mover(pre1: FloatArray, post1: FloatArray, pre2: FloatArray, post2: FloatArray, alternative: str) -> dict[str, Any]:
    """The difference in the variances of changes, with an interval by the method of variance estimates recovery.

    The interval combines each variance's chi-square limits, and holds its coverage in small samples of normal data.
    The p value is from the F test of no individual responses.
    """
    estimator = functools.partial(_estimate_mover_difference, alternative=alternative)
    return _build_response_estimates((Arm(pre1, post1), Arm(pre2, post2)), estimator, estimator)


@method(
    batch=True,
    deferred=True,
    padded=True,
    estimands=PER_TEST_RESPONSES,
    designs=["controlled_trial"],
    order=10,
    usual=False,
)
def each_response(
    pre1: FloatArray, post1: FloatArray, pre2: FloatArray, post2: FloatArray, alternative: str
) -> dict[str, Any]:
    """The method `mover` at each post-test."""
    arms = (Arm(pre1, post1), Arm(pre2, post2))
    estimator = functools.partial(_estimate_mover_difference, alternative=alternative)
    estimates: dict[str, Any] = {}
    for post_number in range(1, ensure_test_axis(post1).shape[1] + 1):
        estimates |= _build_response_estimates(arms, estimator, estimator, post_number)
    return estimates


def _estimate_negative_proportion(control: Arm, treated: Arm) -> Estimate:
    control_mean, control_variance = mean_variance(control.compute_changes())
    treated_mean, treated_variance = mean_variance(treated.compute_changes())
    z = (control_mean - treated_mean) / np.sqrt(np.maximum(treated_variance - control_variance, 0))
    return Estimate(special.ndtr(np.where(control_mean == treated_mean, 0.0, z)))


@method(
    batch=True,
    deferred=True,
    padded=True,
    estimands=[NEGATIVE_RESPONDERS],
    designs=["controlled_trial"],
    order=10,
    usual=False,
)
def normal_responders(pre1: FloatArray, post1: FloatArray, pre2: FloatArray, post2: FloatArray) -> dict[str, Estimate]:
    """The proportion of subjects whose true response is negative, assuming normally distributed responses.

    A negative estimate of the response variance is treated as 0.
    """
    return {"negative_responders": analyse_arms(_estimate_negative_proportion, Arm(pre1, post1), Arm(pre2, post2))}


def _estimate_effect_at_mean_moderator(regressions: GroupRegressions) -> Estimate:
    """Estimate the effect at the mean of x. If the slopes differ, the sampling error of that mean adds to the SE."""
    control_fit, treated_fit = regressions
    n = control_fit.n + treated_fit.n
    x_variance = (1 / control_fit.inverse[0, 0] + 1 / treated_fit.inverse[0, 0]) / (n - 2)
    slope_difference = treated_fit.slopes[0] - control_fit.slopes[0]
    effect = regressions.estimate_difference_at(regressions.x_mean)
    effect.se = np.sqrt(effect.se**2 + slope_difference**2 * x_variance / n)
    return effect


def _estimate_unexplained_variance(regressions: GroupRegressions, alternative: str) -> Estimate:
    control, treated = (_SampleVariance(value=fit.variance, df=fit.df) for fit in regressions)
    estimate = _estimate_mover_difference(control, treated, alternative)
    estimate.failed = regressions.failed
    return estimate


@method(batch=True, deferred=True, estimands=_MODERATOR_ESTIMANDS, designs=["controlled_trial"], order=10, usual=False)
def moderated(
    pre1: FloatArray,
    post1: FloatArray,
    x1: FloatArray,
    pre2: FloatArray,
    post2: FloatArray,
    x2: FloatArray,
    alternative: str,
) -> dict[str, Any]:
    """A separate regression of each group's changes on x.

    It estimates the effect at the mean of x, the difference in slopes per unit of x, and the response variance that x
    leaves unexplained, with the interval of `mover`.
    """
    if min(len(x1), len(x2)) < 3:
        failed = {"fewer than 3 subjects are left in a group": True}
        return {estimand.name: Estimate(failed=failed) for estimand in _MODERATOR_ESTIMANDS}
    regressions = fit_group_regressions(x1, Arm(pre1, post1).compute_changes(), x2, Arm(pre2, post2).compute_changes())
    return {
        "effect": lambda: _estimate_effect_at_mean_moderator(regressions),
        "moderator_slope": regressions.estimate_slope_difference,
        "unexplained_variance": lambda: _estimate_unexplained_variance(regressions, alternative),
    }


@method(batch=True, deferred=True, padded=True, estimands=[TYPICAL_ERROR], designs=["controlled_trial"], order=10)
def control_error(pre1: FloatArray, post1: FloatArray, null_value: float, alternative: str) -> dict[str, Estimate]:
    """The SD of the control group's changes from the last pre-test to the last post-test, divided by √2."""

    def estimate_typical_error(control: Arm) -> Estimate:
        change_variance = mean_variance(subtract_measurements(control.last_post, control.last_pre))[1]
        return estimate_sd(change_variance / 2, control.size - 1, null_value, alternative)

    return {"typical_error": analyse_arms(estimate_typical_error, Arm(pre1, post1))}


def _estimate_error_variance(test_index: int, control: Arm) -> Estimate:
    pre, post = (ensure_test_axis(get_padded_values(values)) for values in control)
    tests = map_rows(lambda *arrays: np.concatenate(arrays, axis=1), pre, post)
    differences = [
        subtract_measurements(tests[:, test_index], tests[:, indices].mean(axis=1))
        for indices in split_other_tests(test_index, tests.shape[1])
    ]
    df = control.size - 1
    covariances = cross_products(*differences)[1] / df
    se = np.sqrt((covariances[0, 0] * covariances[1, 1] + covariances[0, 1] ** 2) / df)
    return Estimate(covariances[0, 1], se, df)


@method(
    batch=True,
    deferred=True,
    padded=True,
    estimands=[ERROR_VARIANCE],
    designs=["controlled_trial"],
    order=10,
    usual=False,
)
def each_error(pre1: FloatArray, post1: FloatArray) -> dict[str, Any]:
    """The error variance of each test in the control group, which requires at least three tests.

    With three, the first is (V12 + V13 - V23) / 2, where each V is a variance of changes. Negative estimates are not
    truncated.
    """
    test_count = ensure_test_axis(pre1).shape[1] + ensure_test_axis(post1).shape[1]
    if test_count < 3:
        return {}

    def estimate_for_test(test_index: int) -> Estimate:
        return analyse_arms(functools.partial(_estimate_error_variance, test_index), Arm(pre1, post1))

    return {f"error_variance_{index + 1}": functools.partial(estimate_for_test, index) for index in range(test_count)}

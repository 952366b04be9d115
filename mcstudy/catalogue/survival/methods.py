"""Methods for two groups' censored times: hazard regressions, log-rank tests and Kaplan-Meier summaries."""

import functools
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np

from mcstudy.catalogue.survival.survival import (
    EQUAL_SURVIVAL,
    LOG_HAZARD_RATIO,
    RMST_DIFFERENCE,
    SURVIVAL_PROBABILITIES,
)
from mcstudy.estimators.hazard_regression import SurvivalGroup, fit_adjusted_cox, fit_parametric
from mcstudy.estimators.maximum_test import compute_maximum_p_value
from mcstudy.kernels.compilation.jit import Array, BoolArray, FloatArray, as_readonly_float_array, kernel
from mcstudy.kernels.special.critical_values import t_critical
from mcstudy.kernels.survival.cox import HazardRatioFit, fit_two_groups
from mcstudy.kernels.survival.logrank import compute_logrank_moments
from mcstudy.kernels.survival.risk_sets import CurveSummary, build_risk_table, summarise_curves
from mcstudy.model import tails
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method
from mcstudy.model.parameters import ParameterSpec

type Exponent = Annotated[float, ParameterSpec(at_least=0)]
type Transform = Literal["plain", "log", "log_log"]

_ENTRIES = ("entry1", "entry2")
_ENTRIES_AND_COVARIATE = (*_ENTRIES, "x1", "x2")
_NO_VARIANCE = "the log-rank statistic has a variance of 0"
# The weights (rho, gamma) = (0, 0), (0, 1), (1, 0) and (1, 1), as coefficients of 1, F and F².
_MAXCOMBO_WEIGHTS = np.array([[1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [1.0, -1.0, 0.0], [0.0, 1.0, -1.0]])
_RIDGE = 1e-10  # keeps the four statistics distinct when there are very few event times


@kernel
def _scan_group(time: FloatArray, event: FloatArray) -> FloatArray:
    """Return each replicate's number of events, shortest time and longest time."""
    results = np.zeros((3, time.shape[1]))
    event_count, shortest, longest = results[0], results[1], results[2]
    last = len(time) - 1
    for i in range(0, len(time), 2):  # two rows at a time halve the traffic to `results`
        times, next_times = time[i], time[min(i + 1, last)]
        events, next_events = event[i], event[min(i + 1, last)]
        next_weight = 1.0 if i < last else 0.0
        for r in range(len(times)):
            event_count[r] += events[r] + next_weight * next_events[r]
        for r in range(len(times)):
            a, b, low, high = times[r], next_times[r], shortest[r], longest[r]
            smaller, larger = a if a < b else b, b if a < b else a
            shortest[r] = smaller if smaller < low else low
            longest[r] = larger if larger > high else high
    return results


class _Trial:
    """The failures and extras that all methods share."""

    def __init__(
        self, times: tuple[Array, Array], events: tuple[Array, Array], entries: tuple[Any, Any], event_target: Any
    ) -> None:
        scans = [_scan_group(*map(as_readonly_float_array, arrays)) for arrays in zip(times, events, strict=True)]
        self.event_counts, shortest_times, self.longest_times = np.stack(scans, axis=1)
        event_count = self.event_counts.sum(axis=0)
        last_dates = self.longest_times
        if entries[0] is not None:
            last_dates = np.array([(entry + time).max(axis=0) for entry, time in zip(entries, times, strict=True)])
        self._extras = {"events": event_count, "duration": last_dates.max(axis=0)}
        self._failures = {"a time is negative": shortest_times.min(axis=0) < 0}
        if event_target is not None:
            self._failures["the target number of events is never reached"] = event_count < event_target

    def build_estimate(self, failures: dict[str, BoolArray], **fields: Any) -> Estimate:
        return Estimate(**fields, failed=self._failures | failures, **self._extras)

    def build_hazard_ratio(self, fit: HazardRatioFit) -> dict[str, Estimate]:
        failures = {
            "a group has no events": ~self.event_counts.all(axis=0),
            "the likelihood has no finite maximum": ~(np.isfinite(fit.estimate) & (fit.variance > 0)),
        }
        return {"log_hazard_ratio": self.build_estimate(failures, estimate=fit.estimate, se=np.sqrt(fit.variance))}

    def find_short_follow_up(self, horizon: Any, curves: dict[int, CurveSummary]) -> dict[str, BoolArray]:
        """Fail a replicate in which one of `curves`, by group index, ends before `horizon` without reaching 0."""
        masks = [
            (self.longest_times[index] < horizon * (1 - 1e-12)) & (curve.survival > 0)
            for index, curve in curves.items()
        ]
        return {"the horizon is past a group's last observation": np.any(masks, axis=0)}


@method(batch=True, estimands=[LOG_HAZARD_RATIO], designs=["survival"], optional=_ENTRIES_AND_COVARIATE)
def cox(
    time1: Array,
    event1: Array,
    time2: Array,
    event2: Array,
    events: int | None,
    entry1: Array | None = None,
    entry2: Array | None = None,
    x1: Array | None = None,
    x2: Array | None = None,
    ties: Literal["efron", "breslow"] = "efron",
    adjust: bool = True,
) -> dict[str, Estimate]:
    """Cox regression with a Wald interval and test, adjusted for any covariate unless `adjust` is false."""
    trial = _Trial((time1, time2), (event1, event2), (entry1, entry2), events)
    if adjust and x1 is not None:
        fit = fit_adjusted_cox(SurvivalGroup(time1, event1, x1), SurvivalGroup(time2, event2, x2), ties == "efron")
    else:
        fit = fit_two_groups((time1, event1, time2, event2), trial.longest_times.max(axis=0), ties == "efron")
    return trial.build_hazard_ratio(fit)


@method(batch=True, estimands=[EQUAL_SURVIVAL], designs=["survival"], optional=_ENTRIES)
def logrank(
    time1: Array,
    event1: Array,
    time2: Array,
    event2: Array,
    events: int | None,
    alternative: str,
    entry1: Array | None = None,
    entry2: Array | None = None,
    rho: Exponent = 0.0,
    gamma: Exponent = 0.0,
) -> dict[str, Estimate]:
    """The log-rank test, weighted by S^rho (1 - S)^gamma, with S the pooled Kaplan-Meier estimate."""
    (score,), (variance,) = compute_logrank_moments(build_risk_table(time1, event1, time2, event2), rho, gamma)
    trial = _Trial((time1, time2), (event1, event2), (entry1, entry2), events)
    p = tails.normal(score / np.sqrt(variance), alternative)
    return {"equal_survival": trial.build_estimate({_NO_VARIANCE: variance <= 0}, p=p)}


@method(batch=True, estimands=[EQUAL_SURVIVAL], designs=["survival"], optional=_ENTRIES, usual=False)
def maxcombo(
    time1: Array,
    event1: Array,
    time2: Array,
    event2: Array,
    events: int | None,
    alternative: str,
    entry1: Array | None = None,
    entry2: Array | None = None,
) -> dict[str, Estimate]:
    """The test of the largest log-rank statistic among (rho, gamma) = (0, 0), (0, 1), (1, 0) and (1, 1)."""
    moments = compute_logrank_moments(build_risk_table(time1, event1, time2, event2), degree=2)
    is_degenerate = ~(moments.variances[4] > 0)
    covariances = moments.variances[np.add.outer(range(3), range(3))].transpose(2, 0, 1) * (1 + _RIDGE * np.eye(3))
    covariances[is_degenerate] = np.eye(3)
    directions = (_MAXCOMBO_WEIGHTS @ np.linalg.cholesky(covariances)).transpose(1, 2, 0)
    sds = np.sqrt((directions * directions).sum(axis=1))
    p = compute_maximum_p_value(_MAXCOMBO_WEIGHTS @ moments.scores / sds, directions / sds[:, None], alternative)
    trial = _Trial((time1, time2), (event1, event2), (entry1, entry2), events)
    return {"equal_survival": trial.build_estimate({_NO_VARIANCE: is_degenerate}, p=p)}


@method(batch=True, estimands=[RMST_DIFFERENCE], designs=["survival"], optional=_ENTRIES)
def rmst(
    time1: Array,
    event1: Array,
    time2: Array,
    event2: Array,
    events: int | None,
    horizon: Any,
    entry1: Array | None = None,
    entry2: Array | None = None,
) -> dict[str, Estimate]:
    """The difference in restricted mean survival time: the areas under the Kaplan-Meier curves up to the horizon."""
    first, second = summarise_curves(build_risk_table(time1, event1, time2, event2), horizon)
    trial = _Trial((time1, time2), (event1, event2), (entry1, entry2), events)
    variance = first.area_variance + second.area_variance
    failures = trial.find_short_follow_up(horizon, {0: first, 1: second})
    failures["no event occurs before the horizon"] = (first.survival == 1) & (second.survival == 1)
    return {"rmst_difference": trial.build_estimate(failures, estimate=second.area - first.area, se=np.sqrt(variance))}


def _transform_probability(probability: Any, transform: Transform) -> Any:
    """Apply the increasing function on whose scale the interval is symmetric."""
    if transform == "plain":
        return probability
    return np.log(probability) if transform == "log" else -np.log(-np.log(probability))


def _estimate_survival(curve: CurveSummary, transform: Transform, null_value: Any, alternative: str) -> dict[str, Any]:
    """Return the fields of the Kaplan-Meier estimate. If it is 0 or 1, its interval is that point."""
    log_se = np.sqrt(curve.greenwood_sum)
    se = curve.survival * log_se
    centre = _transform_probability(curve.survival, transform)
    transformed_se = {"plain": se, "log": log_se, "log_log": log_se / -np.log(curve.survival)}[transform]

    def compute_interval(level: float) -> tuple[FloatArray, FloatArray]:
        limits = centre + t_critical(level) * np.array([-transformed_se, transformed_se])
        if transform != "plain":
            limits = np.exp(limits if transform == "log" else -np.exp(-limits))
        lower, upper = np.where(se > 0, np.clip(limits, 0, 1), curve.survival)
        return lower, upper

    statistic = (centre - _transform_probability(null_value, transform)) / transformed_se
    at_boundary = np.where(curve.survival == null_value, 0.0, np.copysign(np.inf, curve.survival - null_value))
    p = tails.normal(np.where(se > 0, statistic, at_boundary), alternative)
    return {"estimate": curve.survival, "se": se, "limits": compute_interval, "p": p}


@method(
    batch=True, estimands=SURVIVAL_PROBABILITIES, designs=["survival"], optional=_ENTRIES, usual=False, for_data=True
)
def kaplan_meier(
    time1: Array,
    event1: Array,
    time2: Array,
    event2: Array,
    events: int | None,
    horizon: Any,
    null_value: Any,
    alternative: str,
    entry1: Array | None = None,
    entry2: Array | None = None,
    transform: Transform = "log_log",
) -> dict[str, Callable[[], Estimate]]:
    """Each group's Kaplan-Meier estimate at the horizon, with Greenwood's interval on the scale of `transform`."""
    curves = summarise_curves(build_risk_table(time1, event1, time2, event2), horizon)
    trial = _Trial((time1, time2), (event1, event2), (entry1, entry2), events)

    def estimate_group(index: int) -> Estimate:
        failures = trial.find_short_follow_up(horizon, {index: curves[index]})
        return trial.build_estimate(failures, **_estimate_survival(curves[index], transform, null_value, alternative))

    return {f"survival{index + 1}": functools.partial(estimate_group, index) for index in range(2)}


@method(batch=True, estimands=[LOG_HAZARD_RATIO], designs=["survival"], optional=_ENTRIES_AND_COVARIATE, usual=False)
def weibull(
    time1: Array,
    event1: Array,
    time2: Array,
    event2: Array,
    events: int | None,
    entry1: Array | None = None,
    entry2: Array | None = None,
    x1: Array | None = None,
    x2: Array | None = None,
) -> dict[str, Estimate]:
    """Weibull proportional hazards by maximum likelihood, adjusted for any covariate, with a Wald interval and test."""
    fit = fit_parametric(SurvivalGroup(time1, event1, x1), SurvivalGroup(time2, event2, x2), estimates_shape=True)
    return _Trial((time1, time2), (event1, event2), (entry1, entry2), events).build_hazard_ratio(fit)


@method(batch=True, estimands=[LOG_HAZARD_RATIO], designs=["survival"], optional=_ENTRIES_AND_COVARIATE, usual=False)
def exponential(
    time1: Array,
    event1: Array,
    time2: Array,
    event2: Array,
    events: int | None,
    entry1: Array | None = None,
    entry2: Array | None = None,
    x1: Array | None = None,
    x2: Array | None = None,
) -> dict[str, Estimate]:
    """Constant hazards by maximum likelihood, adjusted for any covariate, with a Wald interval and test."""
    fit = fit_parametric(SurvivalGroup(time1, event1, x1), SurvivalGroup(time2, event2, x2), estimates_shape=False)
    return _Trial((time1, time2), (event1, event2), (entry1, entry2), events).build_hazard_ratio(fit)

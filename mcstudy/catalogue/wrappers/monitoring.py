"""Run a method at each look of a sequential trial, and collect its results where the trial stops."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from mcstudy.catalogue.wrappers.looks import EmptyLookError, LookData, LookSchedule
from mcstudy.errors import InputError
from mcstudy.estimators.boundaries import Spending, compute_boundaries
from mcstudy.estimators.stagewise import StoppingRule, compute_stagewise_offsets
from mcstudy.evaluation.batch_estimate import select_replicates
from mcstudy.evaluation.evaluator import EstimandResult
from mcstudy.evaluation.failures import Failure, ForwardedReason, partition_failures
from mcstudy.evaluation.wrapping import WrappedCall
from mcstudy.kernels.compilation.jit import BoolArray, FloatArray, IntArray
from mcstudy.model.estimate import Estimate
from mcstudy.model.tails import Decision

_MAX_LEVEL = 1 - 1e-12  # stands for the level of a look that has no boundary
_MAX_Z = 37.0  # the normal tail probability underflows beyond this


class MonitoringPlan(NamedTuple):
    """The validated options of `sequential`.

    Attributes:
        label: The inner method's label.
        schedule: The looks.
        spending: The spending function.
        futility: The z bound of each look but the last, or empty.
        limits: "naive", "repeated" or "stagewise".
        max_unfiltered_fraction: Stopped replicates are removed from a look unless more than this fraction continue.
    """

    label: str
    schedule: LookSchedule
    spending: Spending
    futility: tuple[float, ...]
    limits: str
    max_unfiltered_fraction: float


class _Boundaries:
    """The boundaries at the actual information `fractions`, for the study's alpha and alternative."""

    def __init__(self, plan: MonitoringPlan, fractions: tuple[float, ...], call: WrappedCall) -> None:
        self._plan = plan
        self._fractions = fractions
        self.sides = 2 if call.alternative == "two-sided" else 1
        self.efficacy = compute_boundaries(plan.spending, fractions, call.alpha, self.sides)
        self.futility = (*(plan.futility or [-math.inf] * (len(fractions) - 1)), -math.inf)
        for number, (futility, efficacy) in enumerate(zip(plan.futility, self.efficacy, strict=False), 1):
            if futility >= efficacy:
                raise InputError(
                    f"futility at look {number} must be below the boundary {efficacy:.3f}, got {futility:g}."
                )
        if self.sides == 2 and plan.futility and (min(plan.futility) < 0 or max(plan.futility) == 0):
            raise InputError(
                "In a two-sided test, futility bounds apply to |z|, so none may be negative and one must be positive. "
                'For bounds on z, set alternative = "greater" or "less".'
            )
        if self.sides == 2 and plan.futility and plan.limits == "stagewise":
            raise InputError('limits = "stagewise" with futility requires alternative = "greater" or "less".')

    def find_crossings(self, result: EstimandResult, boundary: float, replicate_count: int) -> BoolArray:
        """Return where the test's p value is at most that of a z statistic on the `boundary`."""
        assert result.inference.p_value is not None
        nominal_alpha = self.sides * float(special.ndtr(-boundary))
        has_crossed = np.zeros(replicate_count, bool)
        valid = slice(None) if result.valid_mask is None else result.valid_mask
        has_crossed[valid] = nominal_alpha >= 1 or (
            nominal_alpha > 0 and result.inference.p_value.is_significant(nominal_alpha)
        )
        return has_crossed

    def compute_repeated_level(self, level: float, look_index: int) -> float:
        """Compute the nominal level at one look of repeated intervals whose joint coverage is `level`."""
        boundary = compute_boundaries(self._plan.spending, self._fractions, 1 - level, 2)[look_index]
        return min(1 - 2 * float(special.ndtr(-boundary)), _MAX_LEVEL)

    def build_stopping_rule(self) -> StoppingRule:
        lower = tuple(-boundary for boundary in self.efficacy) if self.sides == 2 else self.futility
        return StoppingRule(self._fractions, lower, self.efficacy)


class _StoppedResults:
    """One estimand's results, each from the look at which its replicate stopped.

    Attributes:
        is_running: Whether each replicate has neither stopped nor failed.
        look_indices: The look at which it did.
        fields: The values of `estimate`, `se` and `df`, and of the limits by (level, side).
        has_test: Whether any look gave a p value.
        has_valid_result: Whether any look succeeded in any replicate.
    """

    def __init__(self, replicate_count: int) -> None:
        self.is_running = np.ones(replicate_count, bool)
        self.look_indices = np.zeros(replicate_count, np.int64)
        self.rejected = np.zeros(replicate_count, bool)
        self.fields: dict[Any, FloatArray] = {}
        self.extras: dict[Any, FloatArray] = {}
        self.failures: dict[str, BoolArray] = {}
        self.has_test = False
        self.has_valid_result = False

    def store_values(
        self, target: dict[Any, FloatArray], values: dict[Any, Any], sources: IntArray, indices: IntArray
    ) -> None:
        """Copy elements `sources` of each of `values`, which may be a scalar or None, to `indices` of `target`."""
        for key, array in values.items():
            if array is not None:
                if key not in target:
                    target[key] = np.full(len(self.is_running), np.nan)
                target[key][indices] = select_replicates(array, sources)  # type: ignore[arg-type]

    def store_failures(self, failures: list[Failure], look_index: int, replicates: IntArray) -> None:
        for failure in failures:
            mask = np.zeros(len(self.is_running), bool)
            mask[replicates] = failure.mask
            suffix = f" (look {look_index + 1})"
            reason = ForwardedReason(failure._replace(key=failure.key + suffix, message=failure.message + suffix))
            self.failures[reason] = mask & self.is_running


class _Monitor:
    """The sequential trials of one batch of replicates. Each estimand is monitored by its own test."""

    def __init__(self, plan: MonitoringPlan, call: WrappedCall) -> None:
        self._plan = plan
        self._call = call
        self._looks = plan.schedule.build_looks(call)
        self._look_count = len(self._looks.fractions)
        self._boundaries = _Boundaries(plan, self._looks.fractions, call)
        self._results: dict[str, _StoppedResults] = {}

    def run_looks(self) -> dict[str, Estimate]:
        running = np.arange(self._call.replicate_count)
        for look_index in range(self._look_count):
            is_filtered = len(running) < self._plan.max_unfiltered_fraction * self._call.replicate_count
            self._run_look(look_index, running if is_filtered else None)
            running = np.flatnonzero(np.any([result.is_running for result in self._results.values()], axis=0))
            if not len(running):
                break
        results = self._results.values()
        if any(result.has_valid_result for result in results) and not any(result.has_test for result in results):
            raise InputError(
                f"sequential requires a p value at each look, but {self._plan.label} gives none for "
                f"{', '.join(self._results)}. It must return p, or an se for an estimand that has a null value."
            )
        return {name: self._build_estimate(name, result) for name, result in self._results.items()}

    def _get_nominal_levels(self, look_index: int) -> dict[float, float]:
        """Map each level of the study to the one at which the inner method is evaluated."""
        if self._plan.limits == "repeated":
            return {level: self._boundaries.compute_repeated_level(level, look_index) for level in self._call.levels}
        return {level: level for level in self._call.levels} if self._plan.limits == "naive" else {}

    def _run_look(self, look_index: int, replicates: IntArray | None) -> None:
        call = self._call
        data = self._looks.select_data(look_index, replicates)
        levels = self._get_nominal_levels(look_index)
        results = call.evaluate(
            data.arrays,
            f"look {look_index}",
            replicates=replicates,
            values=data.values,
            uses_test=True,
            levels=tuple(dict.fromkeys(levels.values())),
        )
        indices = np.arange(call.replicate_count) if replicates is None else replicates
        for name, result in results.items():
            if name not in self._results:
                self._results[name] = _StoppedResults(call.replicate_count)
            self._record_look(self._results[name], result, data, look_index, indices, levels)

    def _record_look(
        self,
        stopped: _StoppedResults,
        result: EstimandResult,
        data: LookData,
        look_index: int,
        indices: IntArray,
        levels: dict[float, float],
    ) -> None:
        own_failures = [Failure(reason, reason, mask) for reason, mask in data.failures.items()]
        failures, valid_mask = partition_failures([*own_failures, *result.failures], len(indices))
        stopped.store_failures(failures, look_index, indices)
        stopped.has_valid_result |= valid_mask is None or bool(valid_mask.any())
        stops = np.full(len(indices), look_index == self._look_count - 1)
        if valid_mask is not None:
            stops |= ~valid_mask
        rejected = np.zeros(len(indices), bool)
        if result.inference.p_value is not None and not isinstance(result.inference.p_value, Decision):
            stopped.has_test = True
            rejected = self._boundaries.find_crossings(result, self._boundaries.efficacy[look_index], len(indices))
            stops |= rejected
            if self._boundaries.futility[look_index] > -math.inf:
                stops |= ~self._boundaries.find_crossings(result, self._boundaries.futility[look_index], len(indices))
        sources = np.flatnonzero(stops & stopped.is_running[indices])
        targets = indices[sources]
        stopped.is_running[targets] = False
        stopped.look_indices[targets] = look_index
        stopped.rejected[targets] = rejected[sources]

        returned = result.returned
        fields: dict[Any, Any] = {"estimate": returned.estimate, "se": returned.se}
        fields["df"] = math.inf if returned.df is None else returned.df
        for level, nominal_level in levels.items():
            for side, limits in enumerate(result.inference.intervals.get(nominal_level, ())):
                fields[level, side] = result.expand(limits)
        stopped.store_values(stopped.fields, fields, sources, targets)
        extras = {
            key if key.level else key.name: values
            for key, values in returned.extras.items()
            if key.level is None or levels.get(key.level) == key.level
        }
        stopped.store_values(stopped.extras, extras | data.extras, sources, targets)

    def _build_estimate(self, name: str, stopped: _StoppedResults) -> Estimate:
        fields = stopped.fields
        estimate = Estimate(fields.get("estimate"), rejected=stopped.rejected if stopped.has_test else None)
        estimate.failed = stopped.failures
        stop_extras = {f"stopped_at_{index + 1}": stopped.look_indices == index for index in range(self._look_count)}
        estimate.extras = stopped.extras | stop_extras
        if self._plan.futility:
            estimate.extras["stopped_for_futility"] = ~stopped.rejected & (stopped.look_indices < self._look_count - 1)
        if self._plan.limits == "stagewise":
            self._adjust_for_stopping(name, stopped, estimate)
            return estimate
        if (self._call.levels[0], 0) in fields:
            estimate.limits = lambda level: (fields[level, 0], fields[level, 1])
        if self._plan.limits == "naive":  # otherwise an SE would give magnitude inferences that ignore the looks
            estimate.se = fields.get("se")
            estimate.df = None if estimate.se is None else fields["df"]
        elif estimate.limits is None:
            self._reject_missing_fields("confidence limits")
        return estimate

    def _reject_missing_fields(self, description: str) -> None:
        """Raise `InputError` unless some estimand has the fields that the option `limits` requires."""
        key = "se" if self._plan.limits == "stagewise" else (self._call.levels[0], 0)
        results = self._results.values()
        if all(result.has_valid_result and key not in result.fields for result in results):
            raise InputError(
                f'limits = "{self._plan.limits}" requires {description}, but {self._plan.label} returns none.'
            )

    def _adjust_for_stopping(self, name: str, stopped: _StoppedResults, estimate: Estimate) -> None:
        """Set the median-unbiased estimate and the stagewise limits. Each t is mapped to z by its tail probability."""
        if not stopped.fields.keys() >= {"estimate", "se"}:
            self._reject_missing_fields("an estimate with an se")
            if stopped.has_test:  # the naive estimate would be mistaken for an adjusted one
                estimate.estimate = None
            return
        naive_estimate, se, df = (stopped.fields[key] for key in ("estimate", "se", "df"))
        sign = -1 if self._call.alternative == "less" else 1
        t = np.nan_to_num(sign * (naive_estimate - self._call.get_null_value(name)) / se)
        z = np.clip(np.copysign(special.ndtri(special.stdtr(df, -np.abs(t))), t), -_MAX_Z, _MAX_Z)
        rule = self._boundaries.build_stopping_rule()
        # Without a test the trial cannot stop early, so it is a fixed design.
        look_indices = stopped.look_indices * stopped.has_test

        def compute_limit(probability: float) -> FloatArray:
            offsets = np.empty(len(z))
            for look_index in np.unique(look_indices).tolist():
                mask = look_indices == look_index
                offsets[mask] = compute_stagewise_offsets(rule, look_index, z[mask], 0.5 + sign * (probability - 0.5))
            tail_probabilities = special.ndtr(-np.minimum(np.abs(offsets), _MAX_Z))
            t_offsets = np.copysign(special.stdtrit(df, tail_probabilities), offsets)
            limit: FloatArray = naive_estimate + sign * t_offsets * se
            return limit

        estimate.estimate = compute_limit(0.5)
        estimate.limits = lambda level: (compute_limit((1 - level) / 2), compute_limit((1 + level) / 2))


def monitor_trials(plan: MonitoringPlan, call: WrappedCall) -> dict[str, Estimate]:
    """Run the looks of `plan`, and return each estimand's results at stopping."""
    try:
        monitor = _Monitor(plan, call)
    except EmptyLookError as error:
        return {
            name: Estimate(failed={str(error): True}) for name in call.evaluate(call.arrays, "estimands", levels=())
        }
    return monitor.run_looks()

"""Evaluate a study's methods on one observed sample, for which no true value is known."""

import functools
import math
from collections import UserDict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mcstudy.data.decisions import Decisions
from mcstudy.evaluation.batch_estimate import PerReplicate, select_replicates
from mcstudy.evaluation.evaluator import EstimandResult, EvaluationContext, discover_estimands, evaluate_method
from mcstudy.evaluation.failures import NO_RESULT
from mcstudy.evaluation.intervals import BatchInference
from mcstudy.model.configured_method import ConfiguredMethod
from mcstudy.model.estimand import match_name
from mcstudy.model.precision import validate_value_range, validate_value_resolution
from mcstudy.model.sample import Sample
from mcstudy.model.scales import STATED_KINDS, Scale, convert_log_to_percent
from mcstudy.scoring.optional_measures import build_optional_measures
from mcstudy.simulation.method_context import build_context, find_domain_failures, validate_own_p_value
from mcstudy.simulation.sample_units import build_sample_converter, convert_null_value, get_stated_null_value
from mcstudy.simulation.targets import get_estimand
from mcstudy.simulation.user_inputs import prepare_for_built_in_method
from mcstudy.study.grid import Cell
from mcstudy.study.specification import SimulationSpec

COLUMNS = (
    "method", "scale", "estimand", "against", "units", "level", "estimate", "se", "df", "lower", "upper",
    "null_value", "p_value", "alternative", "alpha", "significant", "failure", "warning",
)  # fmt: skip


def analyse_sample(spec: SimulationSpec, cell: Cell, data: Sample, replicate_index: int) -> Iterator[dict[str, Any]]:
    """Yield a row for each scale, method, estimand and level.

    `data` has one replicate, in raw units. Methods that resample use the random numbers of `replicate_index`.
    """
    _validate_precision(spec, data)
    for scale_name in spec.get_scales(cell):
        analysis = _ScaleAnalysis(spec, cell, data, scale_name, replicate_index)
        for configured_method in spec.configured_methods:
            yield from analysis.iterate_rows(configured_method)


def _validate_precision(spec: SimulationSpec, data: Sample) -> None:
    if not spec.design.built_in and not any(entry.method.built_in for entry in spec.configured_methods):
        return
    for name in data.names:
        values = data.select_observed_values(name)
        validate_value_range(name, values)
        if name in spec.design.outcome:
            validate_value_resolution(name, values)


class _UnknownTruths(UserDict[str, float]):
    """The `truth` argument for real data."""

    def __missing__(self, name: str) -> float:
        return math.nan


class _UnitView(NamedTuple):
    """An estimand's inference and null value in one system of units."""

    against: str
    inference: BatchInference
    null_value: float


class _ScaleAnalysis:
    """The observed sample on one scale."""

    def __init__(self, spec: SimulationSpec, cell: Cell, data: Sample, scale_name: str, replicate_index: int) -> None:
        self._spec = spec
        self._cell = cell
        self._data = data
        self._replicate_index = replicate_index
        self._scale = Scale(scale_name, spec.design.uses_percent_units(cell.values))
        # The data are already in raw units, so the transform is that of a design in raw units.
        self._sample = data.apply_scale(Scale(scale_name), spec.design.outcome, spec.design.pools_ranks)
        self._converter = build_sample_converter(
            spec, self._scale, lambda scale: data.apply_scale(Scale(scale.name), spec.design.outcome)
        )

    def iterate_rows(self, configured_method: ConfiguredMethod) -> Iterator[dict[str, Any]]:
        """Evaluate a method, and yield a row for each estimand, system of units and level."""
        names = self._list_estimands(configured_method)
        null_values = {name: convert_null_value(self._spec, self._converter, name) for name in names}
        context = self._build_context(configured_method, null_values)
        sample = self._prepare_sample(configured_method, self._sample)

        def evaluate_at_levels(name: str, levels: tuple[float, ...]) -> EstimandResult:
            return evaluate_method(configured_method, sample, context._replace(levels=levels))[name]

        for name, result in evaluate_method(configured_method, sample, context).items():
            if result.has_fixed_null:
                validate_own_p_value(self._spec, configured_method, name)
            for measure in build_optional_measures(self._spec):
                measure.validate(name, get_estimand(self._spec, name), self._scale)
            decisions = Decisions(
                self._spec, name, result, self._converter, functools.partial(evaluate_at_levels, name)
            )
            yield from self._iterate_estimand_rows(configured_method, name, result, null_values[name], decisions)

    def _prepare_sample(self, configured_method: ConfiguredMethod, sample: Sample) -> Sample:
        if configured_method.method.built_in and not self._spec.design.built_in:
            return prepare_for_built_in_method(sample, configured_method, self._spec.design.outcome)
        return sample

    def _build_context(
        self, configured_method: ConfiguredMethod, null_values: Mapping[str, PerReplicate]
    ) -> EvaluationContext:
        return build_context(
            self._spec,
            self._cell,
            configured_method,
            self._scale,
            self._sample,
            start=self._replicate_index,
            null_values=null_values,
            true_values=_UnknownTruths(),
            input_failures=find_domain_failures(self._sample, self._scale, self._spec.design.outcome),
        )

    def _list_estimands(self, configured_method: ConfiguredMethod) -> list[str]:
        """Call the method to list its estimands, because the data determine how many slopes or pairs there are."""
        if self._scale.name not in configured_method.method.scales:
            return []
        spec = self._spec
        context = self._build_context(configured_method, {})
        sample = self._prepare_sample(configured_method, self._data)
        returned = discover_estimands(configured_method, sample, context, 0.0, spec.is_requested).estimates
        return [
            name
            for name in returned or configured_method.estimands
            if any(match_name(name, pattern) for pattern in configured_method.estimands)
            and spec.is_requested(name)
            and (self._scale.has_true_values or get_estimand(spec, name).get_natural_null(self._scale) is not None)
        ]

    def _iterate_estimand_rows(
        self,
        configured_method: ConfiguredMethod,
        name: str,
        result: EstimandResult,
        null_value: PerReplicate,
        decisions: Decisions,
    ) -> Iterator[dict[str, Any]]:
        own = result.inference if self._scale.has_true_values else result.inference.drop_estimates()
        warning = next((warning.message for warning in reversed(result.warnings.values())), None)
        takes_null_value = "null_value" in configured_method.method.requested_arguments
        for view in self._iterate_unit_views(name, result, _UnitView("own", own, convert_to_scalar(null_value))):
            failure = result.failures[0].message if result.failures else None
            if failure == NO_RESULT and takes_null_value and math.isnan(view.null_value):
                failure = f"it is only a test, so name the value to test in null_values.{name}"
            inference = view.inference
            p_value = convert_to_scalar(None if inference.p_value is None else np.asarray(inference.p_value))
            for level in self._spec.get_levels(configured_method):
                lower, upper = inference.intervals.get(level, (None, None))
                yield {
                    "method": configured_method.label,
                    "scale": self._scale.name,
                    "estimand": name,
                    "against": view.against,
                    "units": self._describe_units(name, view.against),
                    "level": level,
                    "estimate": convert_to_scalar(inference.estimate),
                    "se": convert_to_scalar(inference.se),
                    "df": math.nan if inference.se is None or result.failures else convert_to_scalar(inference.df),
                    "lower": convert_to_scalar(lower),
                    "upper": convert_to_scalar(upper),
                    "null_value": math.nan if inference.p_value is None or failure else view.null_value,
                    "p_value": p_value,
                    "failure": failure,
                    "warning": warning,
                    **decisions.build_columns(level, view.against, inference),
                }

    def _iterate_unit_views(self, name: str, result: EstimandResult, own: _UnitView) -> Iterator[_UnitView]:
        """Yield `own`, then any view in stated units. Logs are back-transformed even for a study in raw units."""
        yield own
        scale = self._scale
        kind = get_estimand(self._spec, name).kind
        if kind not in STATED_KINDS or not (scale.has_stated_rows or scale.is_logarithmic):
            return

        def get_reference_means() -> Any:
            return select_replicates(self._converter.get_reference_mean(name, scale), result.valid_mask)

        if scale.has_stated_rows:
            null_value = get_stated_null_value(self._spec, scale, name)
        else:
            null_value = convert_log_to_percent(kind, own.null_value)
        yield _UnitView("stated", own.inference.convert_to_stated_units(scale, kind, get_reference_means), null_value)

    def _describe_units(self, name: str, against: str) -> str:
        kind = get_estimand(self._spec, name).kind
        if kind in (None, "unitless") or not self._scale.has_true_values:
            return ""
        if against == "stated":
            return "raw" if kind == "location" else "%"
        return "100 ln" if self._scale.is_logarithmic else self._scale.name


def convert_to_scalar(values: ArrayLike | None) -> float:
    """Return the only element of `values`, or NaN if it is None or empty because the replicate failed."""
    return math.nan if values is None or not np.size(values) else float(np.ravel(values)[0])

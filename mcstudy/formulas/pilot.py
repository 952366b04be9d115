"""Fit a formula to pilot data, whose estimates become the values of the parameters that a study does not set."""

import copy
import itertools
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from mcstudy.errors import InputError
from mcstudy.estimators.regression_models import fit_regression
from mcstudy.formulas.estimates import FitResults
from mcstudy.formulas.fitted_model import FittedModel
from mcstudy.formulas.model import FormulaModel
from mcstudy.formulas.observed import ObservedData, read_observed_data
from mcstudy.formulas.parameters import build_parameters
from mcstudy.formulas.pilot_layout import PilotLayout, infer_layout, infer_variable, round_estimate
from mcstudy.formulas.settings import ModelSettings
from mcstudy.kernels.compilation.jit import Array
from mcstudy.model.binding import StudyStructure
from mcstudy.model.scales import Scale, convert_log_to_percent


class Pilot(NamedTuple):
    """A study's model, completed from pilot data, and its parameter values by units."""

    model: FormulaModel
    presets: dict[str, dict[str, Any]]
    notes: list[str]

    def get_presets(self, units: str = "raw") -> dict[str, Any]:
        """Return the pilot's values of the parameters, in `units`."""
        if units not in self.presets:
            raise InputError(
                f"model.data: in percent units every value of {self.model.formula.outcome} must be above 0."
            )
        return self.presets[units]


def _fit_pilot(model: FormulaModel, arrays: Mapping[str, Array], notes: list[str]) -> dict[str, Any]:
    """Return the estimate of each parameter that has one, and add any caveat to `notes`."""
    columns, data = FittedModel(model, model.formula, model.family).build_data(arrays)
    fit = fit_regression(data, model.family)
    if reasons := [reason for reason, mask in fit.failed.items() if mask.any()]:
        raise InputError(f'model.data: "{model.formula.text:.200}" cannot be fitted to the pilot: {reasons[0]}.')
    with np.errstate(all="ignore"):
        variances = {
            name: compute().estimate for name, compute in FitResults(columns, data, fit).list_variance_results().items()
        }
    results: dict[str, Any] = dict(zip(columns.fixed, fit.coefficients, strict=True)) | variances
    estimates: dict[str, Any] = {name: float(values[0]) for name, values in results.items() if np.isfinite(values[0])}
    if fit.thresholds is not None:
        probabilities = np.diff(special.expit(fit.thresholds[:, 0]), prepend=0, append=1)
        estimates["category_probabilities"] = tuple(map(round_estimate, probabilities))
    if fit.singular[0]:
        notes.append("The pilot's fit is singular: an SD is 0, a correlation is ±1, or theta is infinite.")
    return estimates


def _recode_indices(settings: ModelSettings, data: ObservedData, layout: PilotLayout) -> ObservedData:
    """Return `data` with each index that is a predictor counted from 0, as it is in a simulated sample."""
    arrays = dict(data.arrays)
    for factor in settings.formula.factors:
        for name in layout.codes.keys() & factor.expression.names:
            is_categorical = factor.is_categorical and factor.expression.is_name
            if not is_categorical and (name in data.levels or (arrays[name] != layout.codes[name]).any()):
                raise InputError(
                    f"model.data: the index {name} counts from 0, but the pilot's {name} has other values. "
                    f"Write C({name}) in the formula, or give the index another name."
                )
            arrays[name] = layout.codes[name].astype(np.float64)
    levels = {name: labels for name, labels in data.levels.items() if name not in layout.index}
    return data._replace(arrays=arrays, levels=levels)


def _describe_variable(name: str, table: Mapping[str, Any]) -> str:
    if "sd" in table:
        description = f"normal with mean {table['mean']:g} and SD {table['sd']:g}"
    else:
        allocation = "drawn from" if "probabilities" in table else "allocated in rotation among"
        description = f"{allocation} the pilot's {len(table.get('levels') or table['values'])} values"
    return f"{name} is {description}, for each {':'.join(table.get('per', ['row']))}"


def _validate_levels(declared: FormulaModel, data: ObservedData) -> None:
    for name in declared.formula.predictor_names:
        levels = getattr(declared.variables.get(name), "levels", ())
        if name in declared.settings.variables and name in data.levels and len(levels) != len(data.levels[name]):
            raise InputError(
                f"model.data: the pilot's {name} has the levels {', '.join(data.levels[name])}, "
                f"so model.variables.{name} must have as many."
            )


def read_pilot(settings: ModelSettings, study: StudyStructure) -> Pilot:
    """Read the table `settings.data`, and complete `settings` from it."""
    source = study.base_directory / settings.data if isinstance(settings.data, str | os.PathLike) else settings.data
    declared = FormulaModel(settings)
    data = read_observed_data(declared, source, study.data or {})
    _validate_levels(declared, data)
    layout = infer_layout(settings, data)
    data = _recode_indices(settings, data, layout)
    undeclared = [name for name in settings.formula.predictor_names if name not in (*settings.variables, *layout.index)]
    inferred = {name: infer_variable(name, settings.formula, data, layout) for name in undeclared}
    notes = list(data.notes)
    if inferred:
        descriptions = "; ".join(itertools.starmap(_describe_variable, inferred.items()))
        notes.append(f"Not declared in model.variables, so taken from the pilot: {descriptions}.")

    # The parameters are named after the study's levels, which data.order may have matched to other labels.
    levels = {
        name: list(getattr(declared.variables[name], "levels", ())) or labels for name, labels in data.levels.items()
    }
    observed_model = data._replace(levels=levels).build_model(settings)
    estimates = {"raw": _fit_pilot(observed_model, data.arrays, notes)}
    y = data.arrays[settings.formula.outcome]
    if settings.family == "gaussian" and "units" in map(str.lower, study.parameter_names) and (y > 0).all():
        logs = {settings.formula.outcome: Scale("log").transform(y)}
        estimates["percent"] = _fit_pilot(observed_model, data.arrays | logs, [])

    normal_pairs = itertools.combinations([name for name, table in inferred.items() if "sd" in table], 2)
    names = [*study.parameter_names, *estimates["raw"]]
    names += [f"r_{first}_{second}" for first, second in normal_pairs if f"r_{second}_{first}" not in names]
    model = FormulaModel(copy.replace(settings, index=layout.index, variables=settings.variables | inferred), names)
    shared_presets = layout.sizes | {
        name: round_estimate(np.corrcoef(data.arrays[first], data.arrays[second], rowvar=False)[0, 1])
        for name, (first, second) in model.variable_correlations.items()
        if first in inferred and second in inferred
    }
    presets = {units: shared_presets | _convert_estimates(model, values, units) for units, values in estimates.items()}
    return Pilot(model, presets, notes)


def _convert_estimates(model: FormulaModel, estimates: Mapping[str, Any], units: str) -> dict[str, Any]:
    parameters = build_parameters(model)
    converted = {}
    for name, value in estimates.items():
        if units == "percent" and (kind := parameters[name].spec.kind):
            value = convert_log_to_percent(kind, value)
        converted[name] = value if isinstance(value, tuple) else round_estimate(value)
    return converted

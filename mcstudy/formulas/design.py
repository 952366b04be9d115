"""Build the design of a study from its [model] table."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from mcstudy.errors import InputError
from mcstudy.formulas.array_expressions import ArrayExpression
from mcstudy.formulas.description import describe_cell
from mcstudy.formulas.estimands import list_estimands
from mcstudy.formulas.layout import count_rows, evaluate_on_rows
from mcstudy.formulas.model import FormulaModel, iterate_method_formulas
from mcstudy.formulas.parameters import (
    Parameter,
    build_inert_parameters,
    build_parameters,
    validate_cell,
    validate_contrasts,
)
from mcstudy.formulas.probes import draw_probe, get_layout_key
from mcstudy.formulas.sampling import draw_arrays
from mcstudy.formulas.settings import ModelSettings, parse_settings
from mcstudy.formulas.truths import compute_design_truths
from mcstudy.formulas.variables import DiscreteVariable
from mcstudy.model.binding import KeywordFunction, StudyStructure, declare_argument
from mcstudy.model.design import Binding, Design
from mcstudy.model.schema import Schema, Variable, VariableKind
lazy from mcstudy.formulas.observed import read_observed_data
lazy from mcstudy.formulas.pilot import read_pilot

_OUTCOME_KINDS: dict[str, VariableKind] = {"gaussian": "number", "ordinal": "category"}
_EXAMPLE_MODEL = {
    "formula": "y ~ arm * time + (1 + time | subject)",
    "index": ["subject", "visit"],
    "variables": {"arm": {"levels": ["control", "treated"], "per": "subject"}, "time": "visit"},
}
_EXAMPLE_VALUES = {"n_subject": 30, "n_visit": 10, "b_intercept": 10.0, "sd_subject": 1.0, "sd_subject_time": 0.2}


class FormulaDesign(Design):
    """A design that was built from a formula.

    Attributes:
        model: Its structure, from which methods are built.
    """

    def __init__(
        self, model: FormulaModel, draw: Callable[..., Any], parameters: Mapping[str, Parameter], **settings: Any
    ) -> None:
        self.model = model
        arguments = [declare_argument(name, item.annotation, item.default) for name, item in parameters.items()]
        descriptions = "\n".join(f"{name}: {parameter.description}" for name, parameter in parameters.items())
        super().__init__(
            KeywordFunction(draw, ["rng", *arguments], descriptions),
            batch=True,
            outcome=model.formula.outcome if model.family == "gaussian" else (),
            schema=_build_schema(model),
            estimands=list_estimands(model, model.formula, model.family),
            structure=model.to_table(),
            **settings,
        )


def _build_schema(model: FormulaModel) -> Schema:
    variables = [Variable(name, kind="count", role="cluster") for name in model.index]
    for name, variable in model.variables.items():
        levels = variable.levels if isinstance(variable, DiscreteVariable) else ()
        is_index = isinstance(variable, ArrayExpression) and variable.text in model.index
        variables.append(Variable(name, kind="count" if levels or is_index else "number", labels=levels))
    variables.append(Variable(model.formula.outcome, kind=_OUTCOME_KINDS.get(model.family, "count")))
    return Schema(*variables, size_parameters=model.size_names if len(model.size_names) == 1 else ())


def _validate_trials(model: FormulaModel, values: Mapping[str, Any]) -> None:
    if trials := model.formula.trials:
        probe = draw_probe(model, get_layout_key(model, values))
        counts = evaluate_on_rows(trials, probe.arrays, probe.row_count)
        if not ((counts >= 1) & (counts % 1 == 0)).all():
            raise InputError(f"The number of trials, {trials.text}, must be a positive integer in every row.")


def _check_cell(model: FormulaModel, parameters: Mapping[str, Parameter], values: Mapping[str, Any]) -> None:
    validate_cell(model, parameters, values)
    _validate_trials(model, values)


def _count_values(model: FormulaModel, values: Mapping[str, Any]) -> int:
    return count_rows(model, values) * len(model.array_names)


def _list_null_parameters(model: FormulaModel, parameters: Mapping[str, Parameter]) -> dict[str, list[str]]:
    """Return the parameters that a plan may change to make each estimand's null hypothesis true."""
    null_parameters = {name: [name] for name in parameters if name.startswith("b_")}
    for name, weights in model.contrasts.items():
        null_parameters[name] = [other for other in weights if other in parameters and other != "b_intercept"]
    return null_parameters | {f"marginal_{name}": names for name, names in null_parameters.items()}


def _build_simulating_design(model: FormulaModel, binding: Binding) -> FormulaDesign:
    if model.formula.trials and model.formula.outcome in model.formula.trials.names:
        outcome = model.formula.outcome
        raise InputError(
            f"To draw a binomial count, write it with its trials, as in cbind({outcome}, size - {outcome})."
        )
    model.validate_shared(model.formula)
    model.validate_missing()
    parameters = build_parameters(model)
    names = list(parameters)
    return FormulaDesign(
        model,
        functools.partial(draw_arrays, model),
        parameters,
        truth=KeywordFunction(functools.partial(compute_design_truths, model), [*names, "population"]),
        check=KeywordFunction(functools.partial(_check_cell, model, parameters), names),
        null_parameters=_list_null_parameters(model, parameters),
        binding=binding._replace(
            summary=f"{model.formula.text}, {model.family}",
            describe=KeywordFunction(functools.partial(describe_cell, model, parameters), names),
            count_values=KeywordFunction(functools.partial(_count_values, model), model.size_names),
        ),
    )


def _build_observed_design(settings: ModelSettings, study: StudyStructure) -> FormulaDesign:
    """Build the design whose only sample is the table that `analyse` was given."""
    method_formulas = list(iterate_method_formulas(study.method_options, settings.formula.outcome))
    declared = FormulaModel(settings)
    has_wrapper = any("method" in options for options in study.method_options)  # it may impute any variable
    incomplete_names = declared.array_names if has_wrapper else list(declared.missing)
    data = read_observed_data(declared, study.table, study.data or {}, method_formulas, incomplete_names)
    model = data.build_model(settings)
    validate_contrasts(model, model.expand(model.formula, model.family))
    observed = {name: values[:, 0] for name, values in data.arrays.items()}
    parameters = build_inert_parameters(model, study.parameter_names)
    # The true values are unknown, but their names are those that a user's method may return.
    truth = dict.fromkeys(estimand.name for estimand in list_estimands(model, model.formula, model.family))
    binding = Binding(notes=data.notes, observed=observed)
    return FormulaDesign(model, lambda _: data.arrays, parameters, truth=truth, binding=binding)


def build_design(study: StudyStructure) -> FormulaDesign:
    """Build the design of `study`. Without a [model] table it is a two-arm trial with repeated measurements."""
    settings = parse_settings(_EXAMPLE_MODEL if study.model is None else study.model)
    if study.table is not None:
        return _build_observed_design(settings, study)
    if settings.data is not None:
        pilot = read_pilot(settings, study)
        return _build_simulating_design(pilot.model, Binding(presets=pilot.get_presets, notes=pilot.notes))
    model = FormulaModel(settings, study.parameter_names)
    model.validate_shared(model.formula)
    model.validate_spelling(iterate_method_formulas(study.method_options, settings.formula.outcome))
    return _build_simulating_design(model, Binding(presets=(lambda: _EXAMPLE_VALUES) if study.model is None else None))

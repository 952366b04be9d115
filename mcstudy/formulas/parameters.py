"""The parameters that a formula generates."""

from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any, NamedTuple

from mcstudy.errors import InputError, build_unknown_name_error
from mcstudy.formulas.columns import ANY_LEVEL, ModelColumns
from mcstudy.formulas.correlations import validate_correlations
from mcstudy.formulas.layout import build_shared_arrays
from mcstudy.formulas.model import FormulaModel
from mcstudy.formulas.sampling import get_block_correlations, get_variable_correlations
from mcstudy.formulas.variables import normalize_probabilities
from mcstudy.model.design import REQUIRED
from mcstudy.model.distributions import NORMAL, parse_distribution
from mcstudy.model.estimand import match_name
from mcstudy.model.parameters import MomentParameters, ParameterSpec

MAX_CATEGORIES = 64
_CORRELATION = ParameterSpec(at_least=-1, at_most=1)
_FAMILY_PARAMETERS: dict[str, dict[str, tuple[ParameterSpec, Any, str]]] = {
    "gaussian": {
        "sd": (ParameterSpec("spread", above=0), 1.0, "the residual SD"),
        "distribution": (
            ParameterSpec(parse=parse_distribution, moment_parameters=MomentParameters(sd=("sd",))),
            NORMAL,
            "the distribution of the residuals",
        ),
    },
    "negative_binomial": {
        "theta": (ParameterSpec(at_least=0.01), REQUIRED, "the shape; the variance is mean + mean² / theta"),
    },
    "ordinal": {
        "category_probabilities": (
            ParameterSpec(above=0, below=1, allow_list=True),
            REQUIRED,
            "the probability of each category where the linear predictor is 0",
        ),
    },
}


class Parameter(NamedTuple):
    """A parameter of the design that a formula gives."""

    spec: ParameterSpec
    default: Any
    description: str

    @property
    def annotation(self) -> Any:
        """The annotation that declares `spec`."""
        return Annotated[Any, self.spec]


def get_coefficient_kind(model: FormulaModel, columns: ModelColumns, name: str) -> str | None:
    """Return how the coefficient `name` converts between units, or None if the outcome has none."""
    if model.family != "gaussian":
        return None
    return "location" if name in columns.location_names else "effect"


def _iterate_size_parameters(model: FormulaModel) -> Iterator[tuple[str, Parameter]]:
    for name, index in zip(model.size_names, model.index or ["row"], strict=True):
        allow_list = len(model.index) > 1 and name == model.size_names[-1]
        description = f"the number of values of {index}" if model.index else "the number of rows"
        if allow_list:
            description += f", or a list that is repeated over {model.index[-2]}"
        yield name, Parameter(ParameterSpec(is_integer=True, at_least=1, allow_list=allow_list), REQUIRED, description)


def iterate_column_parameters(model: FormulaModel, columns: ModelColumns) -> Iterator[tuple[str, Parameter]]:
    """Yield the coefficients, SDs and correlations of the generating `columns`."""
    for name, column in columns.fixed.items():
        description = f"the coefficient of {':'.join(part.label for part in column.parts)}"
        spec = ParameterSpec(get_coefficient_kind(model, columns, name))
        yield name, Parameter(spec, 0.0, description if column.parts else "the intercept")
    sd_spec = ParameterSpec("spread" if model.family == "gaussian" else None, at_least=0)
    for block in columns.random_blocks:
        effects = [f"slope of {column.label}" if column.parts else "intercept" for column in block.columns]
        group = ":".join(block.group)
        for name, effect in zip(block.sd_names, effects, strict=True):
            yield name, Parameter(sd_spec, REQUIRED, f"the SD of the {effect}, between levels of {group}")
        for name, _, first, second in block.correlations:
            description = f"the correlation of the {effects[first]} and the {effects[second]}, for {group}"
            yield name, Parameter(_CORRELATION, 0.0, description)


def _iterate_parameters(model: FormulaModel) -> Iterator[tuple[str, Parameter]]:
    yield from _iterate_size_parameters(model)
    column_parameters = dict(iterate_column_parameters(model, model.expand(model.formula, model.family)))
    patterns = sorted((name for name in column_parameters if ANY_LEVEL in name), key=len, reverse=True)
    for pattern, parameter in column_parameters.items():
        if ANY_LEVEL not in pattern:
            yield pattern, parameter
            continue
        # The levels of C(...) depend on the cell, so only those that the study sets are parameters.
        for name in sorted(set(model.parameter_names) - column_parameters.keys()):
            if pattern == next((other for other in patterns if match_name(name, other)), None):
                yield name, parameter._replace(description=f"one level's value of {pattern}")
    for name, (first, second) in model.variable_correlations.items():
        yield name, Parameter(_CORRELATION, 0.0, f"the correlation of {first} and {second}")
    for name, fields in _FAMILY_PARAMETERS.get(model.family, {}).items():
        yield name, Parameter(*fields)


def build_parameters(model: FormulaModel) -> dict[str, Parameter]:
    """Return the design's parameters, and raise `InputError` if a name is used twice or is unknown."""
    parameters: dict[str, Parameter] = {}
    for name, parameter in _iterate_parameters(model):
        if name in parameters:
            raise InputError(f"Two parts of [model] would both have the parameter {name}. Rename a variable.")
        parameters[name] = parameter
    for name in model.expression_parameters:
        if name not in parameters and name not in model.parameter_names:
            is_in_missing = any(name in expression.names for expression in model.missing.values())
            valid_names = [*model.index, *model.variables, *model.parameter_names, *parameters]
            raise build_unknown_name_error(
                "name in model.missing:" if is_in_missing else "name in model.variables:",
                name,
                dict.fromkeys(valid_names),
            )
        parameters.setdefault(name, Parameter(ParameterSpec(), REQUIRED, "a value that an expression in [model] uses"))
    for name in model.array_names:
        if name in (*parameters, "units", "rounding"):
            raise InputError(f"The variable {name} has the name of a parameter. Rename it in [model].")
    return parameters


def build_inert_parameters(model: FormulaModel, names: Collection[str]) -> dict[str, Parameter]:
    """Return parameters that accept the values that a study sets for `names`, which real data have no use for."""
    parameters = {name: Parameter(ParameterSpec(is_untyped=True), None, "") for name in names}
    parameters = {name: item for name, item in parameters.items() if name.lower() not in ("units", "rounding")}
    if model.family == "gaussian":
        parameters |= {name: Parameter(*fields) for name, fields in _FAMILY_PARAMETERS["gaussian"].items()}
    return parameters


def validate_contrasts(model: FormulaModel, columns: ModelColumns) -> None:
    """Raise `InputError` if a contrast of `model` uses a coefficient that `columns` lacks."""
    for contrast, weights in model.contrasts.items():
        for name in weights:
            if name not in columns.fixed:
                raise build_unknown_name_error(f"coefficient in model.contrasts.{contrast}:", name, columns.fixed)


def validate_cell(model: FormulaModel, parameters: Mapping[str, Parameter], values: Mapping[str, Any]) -> None:
    """Raise `InputError` unless `values` has what the generating formula needs in this cell, and nothing else."""
    columns = model.expand(model.formula, model.family, build_shared_arrays(model, values))
    names = [name for name, _ in iterate_column_parameters(model, columns)]
    for name in columns.sd_names:
        if name not in values:
            raise InputError(f"{name} has no default, so it needs a value.")
    patterns = [name for name, _ in iterate_column_parameters(model, model.expand(model.formula, model.family))]
    for name in parameters:
        if name not in names and values[name] and any(match_name(name, pattern) for pattern in patterns):
            raise build_unknown_name_error("parameter for this cell's levels:", name, names)
    validate_contrasts(model, columns)
    for block in columns.random_blocks:
        block_names = [pair.name for pair in block.correlations]
        validate_correlations(len(block.columns), get_block_correlations(block, values), block_names)
    variables, correlations = get_variable_correlations(model, values)
    validate_correlations(len(variables), correlations, [name for name in model.variable_correlations if values[name]])
    if model.family == "ordinal":
        _validate_category_probabilities(values["category_probabilities"])


def _validate_category_probabilities(probabilities: object) -> None:
    if not (isinstance(probabilities, tuple) and 2 <= len(probabilities) <= MAX_CATEGORIES):
        raise InputError(f"category_probabilities must be a list of 2 to {MAX_CATEGORIES} values, got {probabilities}.")
    normalize_probabilities("category_probabilities", probabilities)

"""The structure of a study from a formula: its indices, variables, columns and contrasts."""

import difflib
import functools
import graphlib
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from mcstudy.errors import InputError, build_unknown_name_error
from mcstudy.formulas.array_expressions import ArrayExpression
from mcstudy.formulas.columns import UNKNOWN_CATEGORIES, ModelColumns, expand_formula, find_categories
from mcstudy.formulas.contrasts import parse_contrast
from mcstudy.formulas.settings import ModelSettings
from mcstudy.formulas.syntax import Formula, parse_formula
from mcstudy.formulas.variables import (
    ContinuousVariable,
    DiscreteVariable,
    Variable,
    is_factor,
    parse_number_or_expression,
    parse_variable,
)
from mcstudy.kernels.compilation.jit import Array

# The engine passes its own values for these arguments of a method, and the rest are parameters.
_RESERVED_NAMES = ("level", "alpha", "alternative", "null_value", "rng", "truth", "population", "intercept")
_MAX_VARIABLES_WITH_LISTED_CORRELATIONS = 6  # with more, only the correlations that the study sets are parameters


class FormulaModel:
    """A validated [model] table, in a study that sets the parameters `parameter_names`.

    Attributes:
        variables: Every variable but the outcome and the indices, each after those that it depends on.
        expression_parameters: The parameters that the expressions of `variables` and `missing` use.
        missing: The probability that a value is missing, for each variable that has one.
        size_names: The parameter for the size of each index, or `n`.
        contrasts: The weights of the coefficients in each contrast.
        observed: The arrays, shaped (row, 1), if the model describes real data.
    """

    def __init__(
        self,
        settings: ModelSettings,
        parameter_names: Collection[str] = (),
        observed: Mapping[str, Array] | None = None,
    ) -> None:
        self.observed = observed
        self.settings = settings
        self.formula = settings.formula
        self.family = settings.family
        self.index = settings.index
        self.parameter_names = tuple(parameter_names)
        self.size_names = tuple(f"n_{name}" for name in self.index) or ("n",)
        self.contrasts = {name: parse_contrast(name, text) for name, text in settings.contrasts.items()}
        # The order fixes the random streams, so it must not depend on the order of a table's keys.
        names = dict.fromkeys([*self.formula.predictor_names, *sorted(settings.variables)])
        variables = {
            name: parse_variable(name, settings.variables.get(name, {}), self.index)
            for name in names
            if name not in self.index
        }
        self.variables = _sort_variables(variables)
        self.missing = {
            name: parse_number_or_expression(f"model.missing.{name}", settings.missing[name])
            for name in sorted(settings.missing)
        }
        operands = dict.fromkeys(
            name for item in (*self.variables.values(), *self.missing.values()) for name in item.names
        )
        self.expression_parameters = tuple(name for name in operands if name not in self.array_names)
        self._validate_names()

    @property
    def array_names(self) -> list[str]:
        """The names of a sample's arrays."""
        return [*self.index, *self.variables, self.formula.outcome]

    @functools.cached_property
    def drawn_names(self) -> set[str]:
        """The variables that differ between replicates."""
        names: set[str] = set()
        for name, variable in self.variables.items():
            is_rotated = isinstance(variable, DiscreteVariable) and variable.probabilities is None
            if names.intersection(variable.names) or not (is_rotated or isinstance(variable, ArrayExpression)):
                names.add(name)
        return names

    @property
    def has_drawn_predictors(self) -> bool:
        """Whether a variable of the generating formula differs between replicates."""
        return not self.drawn_names.isdisjoint(self.formula.predictor_names)

    @functools.cached_property
    def correlated_sets(self) -> list[dict[str, ContinuousVariable]]:
        """The continuous variables, grouped by the indices within which they are constant, those of rows last."""
        sets: dict[tuple[str, ...] | None, dict[str, ContinuousVariable]] = {}
        for name, variable in self.variables.items():
            if isinstance(variable, ContinuousVariable):
                sets.setdefault(variable.per, {})[name] = variable
        return [sets[per] for per in sorted(sets, key=lambda per: per is None)]

    @functools.cached_property
    def variable_correlations(self) -> dict[str, tuple[str, str]]:
        """The two continuous variables of each correlation. They have the same `per`, or one varies by row."""
        continuous = {name: item for name, item in self.variables.items() if isinstance(item, ContinuousVariable)}
        set_names = {name.lower() for name in self.parameter_names}
        correlations = {}
        for pair in itertools.combinations(continuous, 2):
            first, second = (continuous[name].per for name in pair)
            if first and second and first != second:
                continue
            names = [f"r_{one}_{other}" for one, other in (pair, pair[::-1])]
            name = next((name for name in names if name.lower() in set_names), None)
            if name or len(continuous) <= _MAX_VARIABLES_WITH_LISTED_CORRELATIONS:
                correlations[name or names[0]] = pair
        return correlations

    def expand(self, formula: Formula, family: str, arrays: Mapping[str, Array] | None = None) -> ModelColumns:
        """Return the columns of `formula` for a sample's `arrays`. Without them, C(...) gives patterns of names."""
        arrays = self.observed if arrays is None else arrays
        categories = {}
        for factor in formula.factors:
            variable = self.variables.get(factor.expression.text)
            if isinstance(variable, DiscreteVariable) and is_factor(variable):
                categories[factor] = variable.categories
            elif factor.is_categorical:
                categories[factor] = UNKNOWN_CATEGORIES if arrays is None else find_categories(factor, arrays)
        return expand_formula(formula, frozendict(categories), has_thresholds=family == "ordinal")

    def to_table(self) -> dict[str, Any]:
        """Return a [model] table that gives this model without pilot data, and that declares every variable."""
        table = vars(self.settings) | {
            "formula": self.formula.text,
            "index": list(self.index),
            "variables": {name: self.settings.variables.get(name, {}) for name in self.variables},
            "data": None,
        }
        return {key: value for key, value in table.items() if value}

    def validate_shared(self, formula: Formula) -> None:
        """Reject groups and levels of `formula` that would differ between replicates."""
        for name in formula.group_names:
            if name in self.drawn_names:
                error = build_unknown_name_error("grouping variable", name, self.index)
                raise InputError(
                    f"{error} A grouping variable must be in model.index, or an expression of the indices."
                    if self.index
                    else f'The grouping variable {name} must be in model.index, as in index = ["{name}", "row"].'
                )
        for factor in formula.factors:
            is_drawn = self.drawn_names.intersection(factor.expression.names)
            if factor.is_categorical and is_drawn and not is_factor(self.variables.get(factor.expression.text)):
                raise InputError(
                    f"C({factor.expression.text}) needs fixed levels, but {min(is_drawn)} is drawn. "
                    "Declare it with `levels` under [model.variables], or list it in model.index."
                )

    def validate_missing(self) -> None:
        """Reject a key of [model.missing] that is not the outcome or a drawn variable."""
        for name in self.missing:
            if name not in self.array_names:
                raise build_unknown_name_error("variable in model.missing:", name, self.array_names[len(self.index) :])
            if name != self.formula.outcome and name not in self.drawn_names:
                raise InputError(
                    f"model.missing.{name}: {name} is fixed by the layout, so it cannot be missing. "
                    f"To lose whole rows, give the probability for {self.formula.outcome}."
                )

    def validate_spelling(self, method_formulas: Iterable[Formula]) -> None:
        """Reject an undeclared variable that is probably misspelt, because a declared one is in no formula."""
        expressions = (*self.variables.values(), *self.missing.values())
        used = {*self.formula.predictor_names, *(name for item in expressions for name in item.names)}
        used_elsewhere = {name for formula in method_formulas for name in formula.predictor_names}
        unused = [name for name in self.settings.variables if name not in used and name not in used_elsewhere]
        unused_indices = [name for name in self.index if name not in used]
        for name in self.variables:
            if name in self.settings.variables:
                continue
            similar_names = [
                other for other in (*self.settings.variables, *self.index) if other.lower() == name.lower()
            ]
            similar_names += difflib.get_close_matches(name, unused_indices, cutoff=0.75)
            similar_names += difflib.get_close_matches(name, unused, cutoff=0)
            if similar_names:
                raise InputError(
                    f"Unknown variable '{name}' in model.formula. Did you mean '{similar_names[0]}'? "
                    f'If {name} is a standard normal variable, declare it: {name} = {{ distribution = "normal" }}.'
                )

    def _validate_names(self) -> None:
        for name in self.settings.variables:
            if name in (*self.index, self.formula.outcome):
                raise InputError(f"model.variables.{name}: {name} is already the outcome or an index.")
        if self.formula.outcome in self.index:
            raise InputError(f"model.index contains the outcome, {self.formula.outcome}.")
        for name in (*self.array_names, *self.expression_parameters):
            if name in _RESERVED_NAMES:
                raise InputError(f"The name '{name}' is reserved. Rename that variable or parameter in [model].")
        for name, variable in self.variables.items():
            if self.formula.outcome in variable.names:
                raise InputError(
                    f"model.variables.{name} uses the outcome {self.formula.outcome}, which is drawn last."
                )


def _sort_variables(variables: Mapping[str, Variable]) -> dict[str, Variable]:
    """Move each variable that depends on others to after them."""
    graph = {name: [other for other in variable.names if other in variables] for name, variable in variables.items()}
    sorter: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter(dict.fromkeys(variables, ()))
    for name, dependencies in graph.items():
        sorter.add(name, *dependencies)
    try:
        return {name: variables[name] for name in sorter.static_order()}
    except graphlib.CycleError as error:
        raise InputError(f"Circular dependency in model.variables: {' -> '.join(reversed(error.args[1]))}.") from None


def iterate_method_formulas(method_options: Iterable[Mapping[str, object]], outcome: str) -> Iterator[Formula]:
    """Yield the `formula` option of each method and of any that it wraps, and each `cluster` as a random intercept."""
    for options in method_options:
        if isinstance(text := options.get("formula"), str):
            yield parse_formula(text)
        if isinstance(cluster := options.get("cluster"), str):
            yield parse_formula(f"{outcome} ~ (1 | {cluster})", "the formula for cluster")
        yield from iterate_method_formulas([value for value in options.values() if isinstance(value, Mapping)], outcome)

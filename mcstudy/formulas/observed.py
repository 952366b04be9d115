"""Read a formula's variables from a long-form table of real data."""

import contextlib
import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mcstudy.errors import InputError
from mcstudy.formulas.array_expressions import ArrayExpression
from mcstudy.formulas.layout import evaluate_on_rows
from mcstudy.formulas.model import FormulaModel
from mcstudy.formulas.settings import ModelSettings
from mcstudy.formulas.syntax import Formula
from mcstudy.formulas.variables import DiscreteVariable
from mcstudy.kernels.compilation.jit import FloatArray
from mcstudy.table_io.columns import normalize_label
from mcstudy.table_io.predictors import is_categorical
from mcstudy.table_io.subject_table import SubjectTable

_OUTCOME_KINDS = {"gaussian": "number", "binomial": "binary"}
_MAX_LISTED_LEVELS = 12


class ObservedData(NamedTuple):
    """The usable rows of a table.

    Attributes:
        arrays: Each variable, shaped (row, 1). A factor or a grouping variable is coded from 0. Any missing
            values are masked.
        levels: The labels of each factor, with the reference first.
        notes: Sentences that tell the user how the table was interpreted.
    """

    arrays: dict[str, FloatArray]
    levels: dict[str, list[str]]
    notes: list[str]

    def build_model(self, settings: ModelSettings) -> FormulaModel:
        """Build the model whose variables are these data, with the formula and the contrasts of `settings`."""
        index = tuple(name for name in settings.index if name in self.arrays and name not in self.levels)
        # A constant stands for a variable that is neither drawn nor a factor.
        variables: dict[str, Any] = dict.fromkeys(self.arrays.keys() - {*index, settings.formula.outcome}, 0)
        for name, levels in self.levels.items():
            declared = settings.variables.get(name)
            coding = declared.get("coding", "treatment") if isinstance(declared, Mapping) else "treatment"
            variables[name] = {"levels": levels, "coding": coding}
        return FormulaModel(
            copy.replace(settings, index=index, variables=variables, missing={}),
            observed={name: np.ma.getdata(values) for name, values in self.arrays.items()},
        )


class _TableReader:
    """Reads the variables of `model` from `subjects`. Each array has a value for every row of the table."""

    def __init__(self, model: FormulaModel, subjects: SubjectTable, label_names: Collection[str]) -> None:
        self.levels: dict[str, list[str]] = {}
        self._model = model
        self._subjects = subjects
        self._label_names = label_names  # variables whose values only identify groups

    def _get_declared_levels(self, name: str) -> tuple[str, ...]:
        variable = self._model.variables.get(name)
        return variable.levels if isinstance(variable, DiscreteVariable) else ()

    def _is_labelled(self, name: str) -> bool:
        if name == self._model.formula.outcome:
            return self._model.family == "ordinal"
        if name in self._label_names or self._get_declared_levels(name):
            return True
        return is_categorical(self._subjects, self._subjects.resolve_column(name))

    def _get_kind(self, name: str) -> str:
        if name != self._model.formula.outcome:
            return "number"
        return "count" if self._model.formula.trials else _OUTCOME_KINDS.get(self._model.family, "count")

    def exclude_missing(self, name: str) -> None:
        """Exclude the rows that have no value of `name`."""
        if self._is_labelled(name):
            self._subjects.exclude_unlabelled_rows(name)
        else:
            self._subjects.read_values(name, self._get_kind(name))

    def read_variable(self, name: str) -> FloatArray:
        """Return the values of `name`. Its categories are those of the rows that are still included."""
        subjects = self._subjects
        column = subjects.resolve_column(name)
        if not self._is_labelled(name):
            return subjects.parse_column(column, self._get_kind(name))
        if name == self._model.formula.outcome:
            categories = subjects.read_categories(name, ignore_case=True)
            if not categories.is_ordered:
                raise InputError(f"An ordinal outcome needs {categories.describe_missing_order()}.")
            return categories.codes[0]
        if name in self._label_names:
            return subjects.code_categories([column]).codes[0] - 1
        return self._read_factor(name, column)

    def _read_factor(self, name: str, column: str) -> FloatArray:
        subjects = self._subjects
        categories = subjects.code_categories([column], ignore_case=True)
        keys = list(map(normalize_label, categories.labels))
        levels = categories.labels
        if (declared := self._get_declared_levels(name)) and not subjects.find_stated_order([column], levels):
            if unknown := [label for label in levels if normalize_label(label) not in map(normalize_label, declared)]:
                raise InputError(
                    f"{subjects.table.source}: {column} has the label '{unknown[0]}', but model.variables.{name} has "
                    f"the levels {', '.join(declared)}. Change those, or list the table's labels in data.order."
                )
            levels = [level for level in declared if normalize_label(level) in keys]
        self.levels[name] = levels
        listed = ", ".join(levels[:_MAX_LISTED_LEVELS]) + ", ..." * (len(levels) > _MAX_LISTED_LEVELS)
        subjects.add_note(f"{column} is a factor with the levels {listed}. The reference is {levels[0]}.")
        codes_by_key = {normalize_label(level): code for code, level in enumerate(levels)}
        codes = np.array([np.nan, *(codes_by_key[key] for key in keys)])
        return codes[np.nan_to_num(categories.codes[0]).astype(np.int64)]


def _list_sources(model: FormulaModel, name: str, subjects: SubjectTable) -> list[str]:
    """Return `name`, or if the table lacks it and it is a function of other variables alone, their sources."""
    variable = model.variables.get(name)
    # An index counts from 0 in the layout, but not necessarily in a table.
    is_derived = isinstance(variable, ArrayExpression) and model.variables.keys() >= set(variable.names) > set()
    if variable is None or not is_derived or subjects.has_role(name):
        return [name]
    return [source for operand in variable.names for source in _list_sources(model, operand, subjects)]


def read_observed_data(
    model: FormulaModel,
    source: Any,
    data_settings: Mapping[str, Any],
    method_formulas: Sequence[Formula] = (),
    incomplete_names: Collection[str] = (),
) -> ObservedData:
    """Read the variables of `model.formula` and of `method_formulas` from the rows of `source` that have them all.

    Any other index or variable of `model` that the table has is included as it is, for methods that take it.
    A variable in `incomplete_names` may have missing values, unless it is a grouping variable or is in C(...).
    """
    formula = model.formula
    extra_names = [name for other in method_formulas for name in other.predictor_names]
    value_names = {name for other in (formula, *method_formulas) for name in other.value_names}
    subjects = SubjectTable(source, data_settings, list(dict.fromkeys([*model.array_names, *extra_names])))
    default_clusters = [] if formula.random_parts else list(filter(subjects.has_role, model.index[:1]))
    required = list(dict.fromkeys([formula.outcome, *formula.predictor_names, *extra_names, *default_clusters]))
    columns = list(dict.fromkeys(column for name in required for column in _list_sources(model, name, subjects)))
    reader = _TableReader(model, subjects, {*required, *model.index} - value_names - {formula.outcome})
    factors = [factor for other in (formula, *method_formulas) for factor in other.factors if factor.is_categorical]
    fixed_names = {*model.index, *(name for other in (formula, *method_formulas) for name in other.group_names)}
    fixed_names.update(name for factor in factors for name in factor.expression.names)
    for name in columns:
        if name not in incomplete_names or name in fixed_names:
            reader.exclude_missing(name)
    if (row_count := int(subjects.included_mask.sum())) < 2:
        raise InputError(f"{subjects.table.source} has too few usable rows. {' '.join(subjects.describe_exclusions())}")
    values = {name: reader.read_variable(name) for name in columns}
    notes = [subjects.describe_usage(), *subjects.describe_exclusions(), *subjects.notes]
    for name in model.array_names:
        if name not in values and subjects.has_role(name):
            with contextlib.suppress(InputError):
                values[name] = reader.read_variable(name)
    subjects.reject_unused_keys()
    arrays = {name: column[subjects.included_mask, None] for name, column in values.items()}
    for name, variable in model.variables.items():
        is_derived = _list_sources(model, name, subjects) != [name]
        if is_derived and isinstance(variable, ArrayExpression) and arrays.keys() >= set(variable.names):
            is_missing = np.any([np.isnan(arrays[operand]) for operand in variable.names], axis=0)
            arrays[name] = np.where(is_missing, np.nan, evaluate_on_rows(variable, arrays, row_count))
    if incomplete_names:
        masks = {name: np.isnan(column) for name, column in arrays.items() if np.isnan(column).any()}
        arrays |= {name: np.ma.MaskedArray(arrays[name], mask) for name, mask in masks.items()}
        notes += [
            f"{name} is missing in {mask.sum():,} rows, which a method omits unless it imputes or takes masked arrays."
            for name, mask in masks.items()
        ]
    return ObservedData(arrays, reader.levels, notes)

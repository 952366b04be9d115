"""A formula that a method fits to the samples of a study, which may differ from the generating one."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from mcstudy.errors import InputError, build_unknown_name_error
from mcstudy.estimators.regression_models import RegressionData, validate_size
from mcstudy.formulas.columns import ModelColumns
from mcstudy.formulas.identification import build_random_terms, validate_identification
from mcstudy.formulas.layout import evaluate_on_rows
from mcstudy.formulas.model import FormulaModel
from mcstudy.formulas.probes import draw_probe, get_layout_key
from mcstudy.formulas.sampling import compute_offset
from mcstudy.formulas.settings import validate_outcome
from mcstudy.formulas.syntax import Formula, Term
from mcstudy.kernels.compilation.jit import Array


def _align_names(formula: Formula, generating: Formula) -> Formula:
    """Order the factors of each product as `generating` does, so that time:arm is scored against arm:time."""
    terms = [*generating.terms, *(term for part in generating.random_parts for term in part.terms)]
    orders = {frozenset(labels): labels for labels in ([factor.label for factor in term] for term in terms)}
    groups = {frozenset(part.group): part.group for part in generating.random_parts}

    def align_term(term: Term) -> Term:
        labels = orders.get(frozenset(factor.label for factor in term))
        return tuple(sorted(term, key=lambda factor: labels.index(factor.label))) if labels else term

    random_parts = [
        part._replace(group=groups.get(frozenset(part.group), part.group), terms=tuple(map(align_term, part.terms)))
        for part in formula.random_parts
    ]
    return formula._replace(terms=tuple(map(align_term, formula.terms)), random_parts=tuple(random_parts))


def select_shared_columns(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Reduce each of `arrays` that is broadcast over the replicates to (row, 1). Such columns are faster to fit."""
    return {name: values if values.strides[-1] else values[:, :1] for name, values in arrays.items()}


class FittedModel:
    """The `formula` and the `family` of a fit to samples of the generating `model`."""

    def __init__(self, model: FormulaModel, formula: Formula, family: str) -> None:
        self.model = model
        self.formula = _align_names(formula, model.formula)
        self.family = family
        if formula.outcome != model.formula.outcome:
            raise build_unknown_name_error("outcome in a fitted formula:", formula.outcome, [model.formula.outcome])
        for name in formula.predictor_names:
            if name not in model.array_names:
                raise build_unknown_name_error(f'variable in "{formula.text:.200}":', name, model.array_names[:-1])
        validate_outcome(formula, family)
        model.validate_shared(formula)

    @property
    def array_names(self) -> list[str]:
        """The arrays that the fit needs, with the outcome first."""
        return [self.formula.outcome, *self.formula.predictor_names]

    def expand(self, arrays: Mapping[str, Array] | None = None) -> ModelColumns:
        """Return the columns for a sample's `arrays`. Without them, C(...) gives patterns of names."""
        return self.model.expand(self.formula, self.family, arrays)

    def build_data(self, arrays: Mapping[str, Array]) -> tuple[ModelColumns, RegressionData]:
        """Return the columns and their values, for `arrays` shaped (row, replicate). Masked rows are omitted."""
        masks = [np.ma.getmaskarray(values) for name, values in arrays.items() if name in self.model.missing]
        arrays = {name: np.ma.getdata(values) for name, values in arrays.items()}
        formula = self.formula
        y = arrays[formula.outcome]
        row_count = len(y)
        shared = select_shared_columns(arrays)
        columns = self.expand(shared)
        return columns, RegressionData(
            y=y - 1 if self.family == self.model.family == "ordinal" else y,
            columns=[column.evaluate(shared, row_count) for column in columns.fixed.values()],
            random_terms=build_random_terms(columns, shared, row_count),
            offset=compute_offset(formula, shared, row_count),
            observed=~functools.reduce(np.logical_or, masks) if masks else None,
            trials=evaluate_on_rows(formula.trials, shared, row_count) if formula.trials else None,
        )

    def validate_cell(self, values: Mapping[str, Any]) -> None:
        """Raise `InputError` if the formula cannot be fitted in a cell with the parameter `values`."""
        _validate_layout(self, get_layout_key(self.model, values))


@functools.lru_cache(maxsize=4096)
def _validate_layout(fitted: FittedModel, layout_key: Mapping[str, Any]) -> None:
    probe = draw_probe(fitted.model, layout_key)
    try:
        columns = fitted.expand(probe.arrays)
        validate_identification(columns, fitted.family, probe)
        # A probe of one replicate has drawn columns of the same shape as shared ones.
        random_names = {
            name
            for block in columns.random_blocks
            for column in block.columns
            for factor in column.term
            for name in factor.expression.names
        }
        is_unshared = bool(random_names & fitted.model.drawn_names)
        terms = build_random_terms(columns, probe.arrays, probe.row_count)
        validate_size(len(columns.fixed), terms, fitted.family, has_mask=is_unshared or bool(fitted.model.missing))
    except InputError as error:
        raise InputError(f'Cannot fit "{fitted.formula.text:.200}": {error}') from None

"""The mean that a coefficient is a percent of, where percent data are analysed on the raw scale."""

import functools
from collections.abc import Collection, Mapping

from mcstudy.estimators.regression_models import RegressionData, fit_regression
from mcstudy.formulas.columns import ModelColumns
from mcstudy.formulas.fitted_model import select_shared_columns
from mcstudy.formulas.model import FormulaModel
from mcstudy.formulas.syntax import Factor, Formula, Term
from mcstudy.formulas.variables import is_factor
from mcstudy.kernels.compilation.jit import Array, FloatArray
from mcstudy.model.binding import KeywordFunction


def _is_continuous(model: FormulaModel, factor: Factor, arrays: Mapping[str, Array]) -> bool:
    if factor.is_categorical or is_factor(model.variables.get(factor.expression.text)):
        return False
    values = factor.expression.evaluate(arrays)
    return bool(((values != 0) & (values != 1)).any())


def list_zeroed_coefficients(
    model: FormulaModel, columns: ModelColumns, terms: Collection[Term], arrays: Mapping[str, Array]
) -> list[str]:
    """Return the coefficients whose columns are 0 at the reference of an effect of `terms`."""
    factors = {factor for term in terms for factor in term}
    interacting = {factor for column in columns.fixed.values() if factors & {*column.term} for factor in column.term}
    zeroed = interacting - {factor for factor in factors if _is_continuous(model, factor, arrays)}
    return [
        name for name, column in columns.fixed.items() if zeroed & {*column.term} and name not in columns.location_names
    ]


def _compute_reference_mean(
    model: FormulaModel, formula: Formula, terms: Collection[Term], arrays: Mapping[str, Array]
) -> FloatArray:
    y = arrays[formula.outcome]
    shared = select_shared_columns(arrays)
    columns = model.expand(formula, model.family, shared)
    zeroed_names = list_zeroed_coefficients(model, columns, terms, shared)
    if not zeroed_names:
        return y.mean(axis=0)
    values = {name: column.evaluate(shared, len(y)) for name, column in columns.fixed.items()}
    fit = fit_regression(RegressionData(y, list(values.values())))
    coefficients = dict(zip(values, fit.coefficients, strict=True))
    return y.mean(axis=0) - sum(coefficients[name] * values[name].mean(axis=0) for name in zeroed_names)


def build_reference(model: FormulaModel, formula: Formula, terms: Collection[Term]) -> KeywordFunction:
    """Return the `reference` of an effect of `terms`, which belong to `formula`.

    It is the least-squares mean at the reference level of their factors, and at 0 of what they interact with.
    """
    fixed_part = formula._replace(random_parts=(), offsets=())
    function = functools.partial(_compute_reference_mean, model, fixed_part, terms)
    return KeywordFunction(function, [formula.outcome, *fixed_part.value_names])

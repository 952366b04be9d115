"""The true values of a formula's estimands, on the link scale and on transformed scales."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mcstudy.formulas.columns import ModelColumns
from mcstudy.formulas.layout import build_shared_arrays
from mcstudy.formulas.model import FormulaModel
from mcstudy.formulas.probes import draw_probe, get_layout_key
from mcstudy.formulas.projections import MeanProjection, declare_references, project_simulated_outcome
from mcstudy.formulas.sampling import Values
from mcstudy.formulas.syntax import Formula

_SPAN_TOLERANCE = 1e-9


def expand_in_cell(model: FormulaModel, formula: Formula, family: str, values: Values) -> ModelColumns:
    """Return the columns of `formula` in a cell with the parameter `values`."""
    has_levels = any(factor.is_categorical for factor in formula.factors)
    return model.expand(formula, family, build_shared_arrays(model, values) if has_levels else None)


def _compute_norm(coefficients: list[Any]) -> Any:
    return np.sqrt(sum(np.square(coefficient) for coefficient in coefficients))


def build_coefficient_truths(
    model: FormulaModel, columns: ModelColumns, get_coefficient: Callable[[str], Any], values: Values | None = None
) -> dict[str, Callable[[], Any]]:
    """Return the lazy true values of the coefficients of `columns`, of the contrasts and of the omnibus tests.

    An omnibus test's is the norm of its coefficients. If these are simulated, pass the cell's `values`: it is then
    their component along the generating coefficients, since the norm of noise would not average to 0.
    """

    def compute_contrast(weights: Mapping[str, float]) -> Any:
        products = [weight * get_coefficient(name) for name, weight in weights.items()]
        total = sum(products)
        # 0.3 - 3 × 0.1 is a true null hypothesis.
        return np.where(np.abs(total) <= 1e-14 * sum(map(np.abs, products)), 0.0, total)[()]

    def compute_joint(names: list[str]) -> Any:
        if values is None:
            return _compute_norm([get_coefficient(name) for name in names])
        direction = np.array([values.get(name, 0.0) for name in names])
        direction = direction if direction.any() else np.sqrt(np.arange(1.0, len(names) + 1))
        return direction @ [get_coefficient(name) for name in names] / np.linalg.norm(direction)

    return {
        **{name: functools.partial(get_coefficient, name) for name in columns.fixed},
        **{name: functools.partial(compute_contrast, weights) for name, weights in model.contrasts.items()},
        **{name: functools.partial(compute_joint, names) for name, names in columns.joint_terms.items()},
    }


def defer_truths(truths: Mapping[str, Callable[[], Any]]) -> dict[str, Callable[[], Any]]:
    """Wrap each of `truths` in a plain function, which is what the engine takes as a lazy value."""

    def defer(compute: Callable[[], Any]) -> Callable[[], Any]:
        return lambda: compute()

    return {name: defer(compute) for name, compute in truths.items()}


def build_scaled_truths(model: FormulaModel, columns: ModelColumns, values: Values) -> dict[str, Callable[[], Any]]:
    """Return the lazy true coefficients, contrasts and omnibus tests on the scale of `values["population"]`."""
    population = values["population"]
    if population.is_linear:
        return build_coefficient_truths(model, columns, lambda name: values.get(name, 0.0))
    if MeanProjection.is_available(values):
        projection = MeanProjection(model, columns, values)
        simulated_values = values if model.has_drawn_predictors else None
        return build_coefficient_truths(model, columns, lambda name: projection.coefficients[name], simulated_values)
    project = functools.cache(lambda: project_simulated_outcome(model, columns, values, population))
    return build_coefficient_truths(model, columns, lambda name: project()[name], values)


def _list_variance_truths(model: FormulaModel, columns: ModelColumns, values: Values) -> dict[str, Any]:
    truths = {name: values[name] for name in columns.sd_names}
    for block in columns.random_blocks:
        for name, _, first, second in block.correlations:
            is_defined = values[block.sd_names[first]] * values[block.sd_names[second]] > 0
            truths[name] = np.where(is_defined, values.get(name, 0.0), math.nan)[()]
    if model.family == "gaussian":
        truths["sd"] = values["sd"] if values["distribution"].moment_limit > 2 else math.nan
    if model.family == "negative_binomial":
        truths["theta"] = values["theta"]
    return truths


def compute_design_truths(model: FormulaModel, values: Values) -> dict[str, Any]:
    """Return the true values of the generating formula. A transformed scale has none for variance parameters."""
    columns = expand_in_cell(model, model.formula, model.family, values)
    declare_references(model, columns, values)
    variances = _list_variance_truths(model, columns, values)
    return {
        **defer_truths(build_scaled_truths(model, columns, values)),
        **(variances if values["population"].is_linear else dict.fromkeys(variances)),
    }


@functools.lru_cache(maxsize=64)
def _express_generating_columns(
    model: FormulaModel, generating: ModelColumns, fitted: ModelColumns, layout_key: Mapping[str, Any]
) -> dict[str, dict[str, float]]:
    """Return, for each generating column that `fitted` lacks but spans, its weight on each column of `fitted`."""
    names = [name for name in generating.fixed if name not in fitted.fixed]
    if not names:
        return {}
    probe = draw_probe(model, layout_key)
    basis = probe.build_matrix(fitted.fixed.values())
    targets = probe.build_matrix(generating.fixed[name] for name in names)
    weights = np.linalg.lstsq(basis, targets)[0]
    norms = np.linalg.norm(targets, axis=0)
    is_spanned = np.linalg.norm(targets - basis @ weights, axis=0) <= _SPAN_TOLERANCE * norms
    weights[np.abs(weights) * np.linalg.norm(basis, axis=0)[:, None] <= _SPAN_TOLERANCE * norms] = 0.0
    return {
        name: dict(zip(fitted.fixed, weights[:, index], strict=True))
        for index, name in enumerate(names)
        if is_spanned[index]
    }


def compute_fitted_truths(model: FormulaModel, fitted: ModelColumns, family: str, values: Values) -> dict[str, Any]:
    """Return a value for each estimand of a fit of `fitted`, which applies where the generating formula has none.

    It is 0, unless the column recodes a generating one, as those of C(time) do for `time`.
    """
    generating = expand_in_cell(model, model.formula, model.family, values)

    def get_coefficient(name: str) -> Any:
        if name in generating.fixed:
            return values.get(name, 0.0)
        weights = _express_generating_columns(model, generating, fitted, get_layout_key(model, values))
        return sum(column_weights[name] * values.get(other, 0.0) for other, column_weights in weights.items())

    truths: dict[str, Any] = defer_truths(build_coefficient_truths(model, fitted, get_coefficient))
    for name in model.contrasts.keys() - list_estimable_contrasts(model, fitted):
        del truths[name]
    truths |= dict.fromkeys(fitted.sd_names, 0.0)
    variances = _list_variance_truths(model, generating, values)
    for block in fitted.random_blocks:
        for name, reversed_name, first, second in block.correlations:
            is_defined = variances.get(block.sd_names[first], 0.0) * variances.get(block.sd_names[second], 0.0) > 0
            truths[name] = np.where(is_defined, variances.get(reversed_name, 0.0), math.nan)[()]
    truths |= dict.fromkeys({"gaussian": ["sd"], "negative_binomial": ["theta"]}.get(family, []))
    return truths if values["population"].is_linear else dict.fromkeys(truths)


def list_estimable_contrasts(model: FormulaModel, fitted: ModelColumns) -> list[str]:
    """Return the contrasts that involve a coefficient of `fitted`. The fit constrains the others to 0."""
    return [
        contrast
        for contrast, weights in model.contrasts.items()
        if any(weight and name in fitted.fixed for name, weight in weights.items())
    ]

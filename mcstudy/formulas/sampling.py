"""Draw the variables and the outcome of a formula. Arrays are shaped (row, replicate), or (row, 1) if shared."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import special

from mcstudy.errors import InputError
from mcstudy.formulas.array_expressions import ArrayExpression
from mcstudy.formulas.columns import ModelColumns, RandomBlock, compute_group_codes
from mcstudy.formulas.correlations import PairValues, factor_correlations
from mcstudy.formulas.layout import Layout, build_shared_arrays, evaluate_on_rows, get_layout
from mcstudy.formulas.model import FormulaModel
from mcstudy.formulas.syntax import Formula
from mcstudy.formulas.variables import ContinuousVariable, DiscreteVariable
from mcstudy.kernels.compilation.jit import Array, FloatArray, IntArray
from mcstudy.kernels.regression.group_effects import add_group_effects
from mcstudy.kernels.sampling.streams import BatchGenerator
from mcstudy.kernels.special.elementary import exp

_MAX_MEAN_COUNT = 1e12

type Values = Mapping[str, Any]  # a cell's parameters in latent units; one that has a prior is shaped (replicate,)


def get_variable_correlations(model: FormulaModel, values: Values) -> tuple[list[str], PairValues]:
    """Return the continuous variables in the order in which they are mixed, and their correlations by position."""
    names = [name for variables in model.correlated_sets for name in variables]
    correlations = {}
    for parameter, pair in model.variable_correlations.items():
        if np.any(values.get(parameter, 0.0)):
            first, second = sorted(map(names.index, pair))
            correlations[first, second] = values[parameter]
    return names, correlations


def get_block_correlations(block: RandomBlock, values: Values) -> PairValues:
    """Return the correlations between the random effects of `block`, by position."""
    return {(pair.first, pair.second): values.get(pair.name, 0.0) for pair in block.correlations}


def _mix_values(weights: list[Any], independent: list[FloatArray]) -> FloatArray:
    products = [weight * values for weight, values in zip(weights, independent, strict=False) if np.any(weight)]
    return sum(products[1:], products[0]) if products else np.zeros_like(independent[0])


def _expand_units(unit_values: Array, per: tuple[str, ...] | None, layout: Layout) -> Array:
    return unit_values if per is None else unit_values[layout.get_unit_codes(per)]


def _count_units(per: tuple[str, ...] | None, layout: Layout) -> int:
    return int(layout.get_unit_codes(per).max()) + 1


def _draw_standardized(model: FormulaModel, values: Values, layout: Layout, rng: BatchGenerator) -> dict[str, Array]:
    """Draw each continuous variable with mean 0, SD 1 and its correlations with the others."""
    draws = {
        name: _expand_units(item.distribution.draw_standardized(rng, _count_units(item.per, layout)), item.per, layout)
        for variables in model.correlated_sets
        for name, item in variables.items()
    }
    names, correlations = get_variable_correlations(model, values)
    if not correlations:
        return draws
    rows = factor_correlations(len(names), correlations)
    return {name: _mix_values(row, list(draws.values())) for name, row in zip(names, rows, strict=True)}


def _scale_variable(name: str, variable: ContinuousVariable, standardized: Array, operands: Values) -> Array:
    mean, sd = (evaluate_on_rows(item, operands, len(standardized)) for item in (variable.mean, variable.sd))
    if variable.sd.names and not (sd >= 0).all():
        raise InputError(f'model.variables.{name}.sd = "{variable.sd.text}" must not be negative, got {sd.min():g}.')
    is_standard = not variable.names and mean[0, 0] == 0 and sd[0, 0] == 1
    return standardized if is_standard else standardized * sd + mean


def draw_predictors(model: FormulaModel, values: Values, rng: BatchGenerator) -> dict[str, Array]:
    """Draw every array of a sample except the outcome."""
    layout = get_layout(model, values)
    arrays = build_shared_arrays(model, values)
    standardized = _draw_standardized(model, values, layout, rng)
    for name, variable in model.variables.items():
        if name in arrays:
            continue
        if isinstance(variable, ArrayExpression):
            arrays[name] = evaluate_on_rows(variable, {**values, **arrays}, layout.row_count)
        elif isinstance(variable, DiscreteVariable):
            unit_values = rng.choice(variable.values, _count_units(variable.per, layout), variable.probabilities)
            arrays[name] = _expand_units(unit_values, variable.per, layout)
        else:
            arrays[name] = _scale_variable(name, variable, standardized[name], {**values, **arrays})
    return {name: arrays[name] for name in (*model.index, *model.variables)}


def compute_offset(formula: Formula, arrays: Mapping[str, Array], row_count: int) -> FloatArray | None:
    """Return the sum of the offsets of `formula`, or None if it has none."""
    offsets = [evaluate_on_rows(offset, arrays, row_count) for offset in formula.offsets]
    return sum(offsets[1:], offsets[0]) if offsets else None


def add_fixed_effects(
    total: FloatArray, formula: Formula, columns: ModelColumns, arrays: Mapping[str, Array], values: Values
) -> None:
    """Add the offset and the fixed part of the linear predictor to `total` (row, replicate), in place."""
    row_count = len(total)
    products = [
        (values[name], column.evaluate(arrays, row_count))
        for name, column in columns.fixed.items()
        if np.any(values.get(name, 0.0))
    ]
    if (offset := compute_offset(formula, arrays, row_count)) is not None:
        products.append((1.0, offset))
    shared_sum = np.zeros((row_count, 1))
    one_group = np.zeros(row_count, np.int64)
    for coefficient, column in products:
        if column.shape[1] == 1 and not np.ndim(coefficient):
            shared_sum += coefficient * column
        else:
            add_group_effects(total, one_group, np.full((1, total.shape[1]), coefficient), column)
    if shared_sum.any():
        add_group_effects(total, one_group, np.ones((1, total.shape[1])), shared_sum)


def _get_group_codes(block: RandomBlock, arrays: Mapping[str, Array], layout: Layout) -> IntArray:
    if layout.arrays.keys() >= set(block.group):
        return layout.get_unit_codes(block.group)
    return compute_group_codes(block.group, arrays, layout.row_count)


def _add_random_effects(
    total: FloatArray,
    block: RandomBlock,
    groups: IntArray,
    arrays: Mapping[str, Array],
    values: Values,
    rng: BatchGenerator,
) -> None:
    independent = [rng.normal(size=int(groups.max()) + 1) for _ in block.columns]
    rows = factor_correlations(len(block.columns), get_block_correlations(block, values))
    for column, sd_name, row in zip(block.columns, block.sd_names, rows, strict=True):
        if np.any(values[sd_name]):
            effects = _mix_values([values[sd_name] * weight for weight in row], independent)
            add_group_effects(total, groups, effects, column.evaluate(arrays, len(total)))


def _draw_counts(linear_predictor: FloatArray, theta: Any, rng: BatchGenerator) -> FloatArray:
    means = exp(linear_predictor)
    if theta is not None:
        means *= rng.gamma(theta, 1 / theta, len(means))
    if not means.max() <= _MAX_MEAN_COUNT:
        raise InputError(
            f"A mean count is {means.max():.3g}; the limit is {_MAX_MEAN_COUNT:g}. "
            "The coefficients, the SDs and any offset are on the log scale."
        )
    return rng.poisson(means)


def _draw_categories(linear_predictor: FloatArray, probabilities: tuple[float, ...], rng: BatchGenerator) -> FloatArray:
    """Draw codes from 1, with logit P(y <= j) = threshold j - `linear_predictor`."""
    thresholds = special.logit(np.cumsum(probabilities[:-1]) / sum(probabilities))
    uniforms = rng.random(len(linear_predictor))
    latent_odds = exp(linear_predictor) * uniforms / (1 - uniforms)
    codes = np.ones(linear_predictor.shape)
    for threshold in thresholds:
        codes += latent_odds > np.exp(threshold)
    return codes


def draw_outcome(model: FormulaModel, values: Values, arrays: Mapping[str, Array], rng: BatchGenerator) -> FloatArray:
    """Draw the outcome, given the other `arrays`."""
    layout = get_layout(model, values)
    columns = model.expand(model.formula, model.family, arrays)
    if model.family == "gaussian":
        total = np.ascontiguousarray(values["distribution"].draw(rng, 0.0, values["sd"], layout.row_count))
    else:
        total = np.zeros((layout.row_count, rng.replicates))
    add_fixed_effects(total, model.formula, columns, arrays, values)
    for block in columns.random_blocks:
        _add_random_effects(total, block, _get_group_codes(block, arrays, layout), arrays, values, rng)
    if model.family == "gaussian":
        return total
    if np.isnan(total.sum()):
        raise InputError(f'A term of "{model.formula.text:.200}" is NaN or infinite in some rows.')
    if model.family == "binomial":
        trials = model.formula.trials
        probabilities = np.reciprocal(exp(total, -1.0, 1.0, 1.0))
        return rng.binomial(evaluate_on_rows(trials, arrays, len(total)) if trials else 1, probabilities)
    if model.family == "ordinal":
        return _draw_categories(total, values["category_probabilities"], rng)
    return _draw_counts(total, values["theta"] if model.family == "negative_binomial" else None, rng)


def _draw_missing_mask(model: FormulaModel, name: str, arguments: Values, arrays: Mapping[str, Array]) -> Array:
    """Draw which values of the variable `name` are missing. The rows of a unit that shares a value share one draw."""
    layout = get_layout(model, arguments)
    expression = model.missing[name]
    probabilities = evaluate_on_rows(expression, {**arguments, **arrays}, layout.row_count)
    if not (is_valid := (probabilities >= 0) & (probabilities <= 1)).all():
        raise InputError(
            f'model.missing.{name} = "{expression.text}" must be a probability from 0 to 1, got '
            f"{probabilities[~is_valid][0]:g}. For log odds, write expit(...)."
        )
    per = getattr(model.variables.get(name), "per", None)
    return _expand_units(arguments["rng"].random(_count_units(per, layout)), per, layout) < probabilities


def draw_arrays(model: FormulaModel, arguments: Values) -> dict[str, Array]:
    """Draw a sample, for the design's `arguments`: `rng` and the parameters."""
    arrays = draw_predictors(model, arguments, arguments["rng"])
    arrays[model.formula.outcome] = draw_outcome(model, arguments, arrays, arguments["rng"])
    masks = {name: _draw_missing_mask(model, name, arguments, arrays) for name in model.missing}
    return arrays | {
        name: np.ma.MaskedArray(np.broadcast_to(arrays[name], mask.shape), mask) for name, mask in masks.items()
    }

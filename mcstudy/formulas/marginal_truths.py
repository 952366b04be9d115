"""The population-averaged coefficients that GEE estimates.

They solve the estimating equations under independence, with the outcome replaced by its mean over the random effects.
If that mean follows the formula exactly, as for a saturated model, they are the same for every working correlation.
"""

import functools
import math
from typing import Any

import numpy as np
from scipy import special

from mcstudy.formulas.columns import ModelColumns
from mcstudy.formulas.model import FormulaModel
from mcstudy.formulas.population_rows import build_population_rows
from mcstudy.formulas.projections import declare_references
from mcstudy.formulas.sampling import Values
from mcstudy.formulas.truths import build_coefficient_truths, build_scaled_truths, defer_truths, expand_in_cell
from mcstudy.kernels.compilation.jit import FloatArray
from mcstudy.kernels.special.elementary import exp

PREFIX = "marginal_"
_MAX_ITERATIONS = 100
_TOLERANCE = 1e-11
_NORMAL_RANGE = 8.0


def _compute_logistic_normal_mean(linear_predictor: FloatArray, sd: FloatArray) -> FloatArray:
    """Compute E expit(`linear_predictor` + `sd` Z) by the trapezoid rule, with an error of about 1e-12."""
    step = min(0.7, 0.7 / max(sd.max(), 1e-300))
    nodes = step * np.arange(-math.ceil(_NORMAL_RANGE / step), math.ceil(_NORMAL_RANGE / step) + 1)
    weights = np.exp(-(nodes**2) / 2)
    odds_against = exp(linear_predictor, -1.0)
    terms = (weight / (1 + odds_against * exp(sd, -node)) for node, weight in zip(nodes, weights, strict=True))
    return sum(terms, np.zeros(1)) / weights.sum()


def _solve_equations(matrix: FloatArray, means: FloatArray, offset: FloatArray, is_logistic: bool) -> FloatArray:
    """Solve by Newton's method. `matrix` is (population, row, coefficient), and the other arrays (population, row)."""
    linear_predictor = special.logit(means) if is_logistic else np.log(means)
    coefficients = np.zeros(matrix.shape[::2])
    for _ in range(_MAX_ITERATIONS):
        fitted = special.expit(linear_predictor) if is_logistic else np.exp(linear_predictor)
        weights = fitted * (1 - fitted) if is_logistic else fitted
        scores = np.vecmat(weights * (linear_predictor - offset) + means - fitted, matrix)
        previous = coefficients
        coefficients = np.linalg.solve((matrix * weights[..., None]).mT @ matrix, scores[..., None])[..., 0]
        linear_predictor = offset + np.matvec(matrix, coefficients)
        if np.abs(np.matvec(matrix, coefficients - previous)).max() < _TOLERANCE:
            return coefficients
    return coefficients * math.nan


def _compute_marginal_coefficients(model: FormulaModel, columns: ModelColumns, values: Values) -> dict[str, Any]:
    rows = build_population_rows(model, columns, values)
    if model.family == "binomial":
        means = _compute_logistic_normal_mean(rows.linear_predictor, np.sqrt(rows.random_variance))
    else:
        means = np.exp(rows.linear_predictor + rows.random_variance / 2)
    solution = _solve_equations(rows.matrix, means, rows.offset, is_logistic=model.family == "binomial")
    return rows.name_coefficients(columns, solution)


def _has_log_intercepts_only(model: FormulaModel, columns: ModelColumns) -> bool:
    has_slopes = any(column.parts for block in columns.random_blocks for column in block.columns)
    return model.family != "binomial" and "b_intercept" in columns.fixed and not has_slopes


def compute_marginal_truths(model: FormulaModel, values: Values) -> dict[str, Any]:
    """Return the lazy true values of the estimands of GEE."""
    columns = expand_in_cell(model, model.formula, model.family, values)
    declare_references(model, columns, values, PREFIX)
    if model.family == "gaussian" or not any(np.any(values[name]) for name in columns.sd_names):
        truths = build_scaled_truths(model, columns, values)
    elif _has_log_intercepts_only(model, columns):
        intercept = values["b_intercept"] + sum(values[name] ** 2 for name in columns.sd_names) / 2
        truths = build_scaled_truths(model, columns, {**values, "b_intercept": intercept})
    else:
        solve = functools.cache(lambda: _compute_marginal_coefficients(model, columns, values))
        truths = build_coefficient_truths(
            model, columns, lambda name: solve()[name], values if model.has_drawn_predictors else None
        )
    return {PREFIX + name: truth for name, truth in defer_truths(truths).items()}

"""Imputation by chained equations (van Buuren 2018, Flexible Imputation of Missing Data, chapters 3 and 4.5).

Each replicate has its own pattern of missing values, so replicates are imputed one at a time. Where the pattern is
monotone, one pass in order of missingness draws from the posterior, and all imputations share its fits.
"""

import math
from typing import NamedTuple

import numpy as np

from mcstudy.kernels.compilation.jit import Array, FloatArray, IntArray, inline, kernel
from mcstudy.kernels.sampling.continuous import (
    WordArray,
    convert_to_normal_pair,
    convert_to_uniform,
    generate_word,
    try_gamma_proposal,
)
from mcstudy.kernels.special.elementary import compute_exp, compute_log_unchecked

NORMAL, PMM, STOCHASTIC, REGRESSION, LOGISTIC = range(5)
TOO_FEW_VALUES, EXACT_FIT, NOT_FINITE = range(1, 4)

_DONOR_COUNT = 5
_COLLINEARITY_TOLERANCE = 1e-10
_PRIOR_PRECISION = 0.04  # of standardized logistic coefficients; it keeps them finite under separation
_MAX_NEWTON_STEPS = 50


class _Model(NamedTuple):
    """The regression of one variable on those at `predictors[:size[0]]`, of which the first is the intercept."""

    predictors: IntArray
    size: IntArray
    factor: FloatArray  # the Cholesky factor of the information, with its diagonal inverted; 0 for a dropped predictor
    coefficients: FloatArray
    residual: FloatArray  # the residual sum of squares and its df
    sorted_fits: FloatArray  # for matching, the observed rows' fitted values in ascending order
    donors: IntArray  # those rows


@inline
def _draw_word(state: WordArray) -> np.uint64:
    """Return the next word of the stream whose `state` is its seed and its position."""
    state[1] += np.uint64(1)
    return generate_word(state[0], state[1])


@inline
def _draw_normal(state: WordArray) -> float:
    bits = _draw_word(state)
    return convert_to_normal_pair(bits, compute_log_unchecked(convert_to_uniform(bits)), 0.0, 1.0)[0]


@kernel(reorder_sums=True)
def _sum_products(first: FloatArray, second: FloatArray, weights: FloatArray) -> float:
    total = 0.0
    for i in range(len(weights)):
        total += first[i] * second[i] * weights[i]
    return total


@kernel
def _substitute_backward(factor: FloatArray, size: int, vector: FloatArray) -> None:
    for j in range(size - 1, -1, -1):
        for k in range(j + 1, size):
            vector[j] -= factor[k, j] * vector[k]
        vector[j] *= factor[j, j]


@kernel
def _solve_normal_equations(
    data: FloatArray, model: _Model, weights: FloatArray, y: FloatArray, ridge: float
) -> tuple[int, float]:
    """Fill `model.factor` and `model.coefficients`, and return the rank and the explained sum of squares."""
    factor, solution, size = model.factor, model.coefficients, model.size[0]
    rank, explained = 0, 0.0
    for j in range(size):
        column = data[model.predictors[j]]
        for k in range(j + 1):
            product = _sum_products(column, data[model.predictors[k]], weights)
            value = product + (ridge if k == j else 0.0)
            for i in range(k):
                value -= factor[j, i] * factor[k, i]
            if k < j:
                factor[j, k] = value * factor[k, k]
            else:
                factor[j, j] = 1 / math.sqrt(value) if value > _COLLINEARITY_TOLERANCE * product else 0.0
        value = _sum_products(column, y, weights)
        for k in range(j):
            value -= factor[j, k] * solution[k]
        solution[j] = value * factor[j, j]
        rank += factor[j, j] > 0
        explained += solution[j] ** 2
    _substitute_backward(factor, size, solution)
    return rank, explained


@inline
def _predict_row(data: FloatArray, model: _Model, coefficients: FloatArray, row: int) -> float:
    total = 0.0
    for j in range(model.size[0]):
        total += coefficients[j] * data[model.predictors[j], row]
    return total


@kernel
def _fit_logistic(data: FloatArray, model: _Model, observed: FloatArray, y: FloatArray, workspace: FloatArray) -> None:
    """Find the posterior mode by iteratively reweighted least squares. `y` is positive for an event."""
    weights, response, previous = workspace[0], workspace[1], workspace[2]
    for i in range(len(y)):
        previous[i] = 0.0
    for j in range(model.size[0]):
        model.coefficients[j] = 0.0
    for step in range(_MAX_NEWTON_STEPS):
        change = 0.0
        for i in range(len(y)):
            response[i] = _predict_row(data, model, model.coefficients, i)
            change = max(change, abs(response[i] - previous[i]))
            previous[i] = response[i]
        if step and change < 1e-4:
            return
        for i in range(len(y)):
            probability = 1 / (1 + compute_exp(-response[i]))
            variance = max(probability * (1 - probability), 1e-10)
            weights[i] = observed[i] * variance
            response[i] += ((1.0 if y[i] > 0 else 0.0) - probability) / variance
        _solve_normal_equations(data, model, weights, response, _PRIOR_PRECISION)


@kernel
def _sort_donors(data: FloatArray, model: _Model, observed: FloatArray) -> None:
    """Sort the observed rows by fitted value with Shell's method, which compiles much faster than `np.argsort`."""
    fits, donors = model.sorted_fits, model.donors
    count = 0
    for i in range(len(observed)):
        if observed[i]:
            fits[count], donors[count] = _predict_row(data, model, model.coefficients, i), i
            count += 1
    gap = count
    while gap > 1:
        gap = max(gap * 5 // 11, 1)
        for i in range(gap, count):
            value, row, k = fits[i], donors[i], i
            while k >= gap and fits[k - gap] > value:
                fits[k], donors[k] = fits[k - gap], donors[k - gap]
                k -= gap
            fits[k], donors[k] = value, row


@inline
def _count_below(sorted_values: FloatArray, count: int, bound: float, includes_bound: bool) -> int:
    low, high = 0, count
    while low < high:
        middle = (low + high) // 2
        if sorted_values[middle] < bound or (includes_bound and sorted_values[middle] == bound):
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def _select_donor(model: _Model, count: int, prediction: float, state: WordArray) -> int:
    """Return the row of one of the donors whose fitted values are nearest to `prediction`, at random."""
    fits = model.sorted_fits
    above = _count_below(fits, count, prediction, False)
    below, position = above - 1, 0
    for _ in range(1 + int(convert_to_uniform(_draw_word(state)) * min(_DONOR_COUNT, count))):
        if above == count or (below >= 0 and prediction - fits[below] < fits[above] - prediction):
            position, below = below, below - 1
        else:
            position, above = above, above + 1
    value = fits[position]
    if (position and fits[position - 1] == value) or (position + 1 < count and fits[position + 1] == value):
        # Discrete predictors give tied fits, all of which must be eligible.
        first = _count_below(fits, count, value, False)
        tie_count = _count_below(fits, count, value, True) - first
        position = first + int(convert_to_uniform(_draw_word(state)) * tie_count)
    return model.donors[position]


@kernel
def _fit_model(
    data: FloatArray, model: _Model, observed: FloatArray, target: int, imputer: int, workspace: FloatArray
) -> int:
    """Fit `model` to the `observed` rows of the variable `target`. Return the reason for a failure, or 0."""
    y = data[target]
    if imputer == LOGISTIC:
        _fit_logistic(data, model, observed, y, workspace)
        return 0
    rank, explained = _solve_normal_equations(data, model, observed, y, 0.0)
    total = _sum_products(y, y, observed)
    model.residual[0] = total - explained
    model.residual[1] = _sum_products(data[0], data[0], observed) - rank
    if model.residual[1] < 1:
        return TOO_FEW_VALUES
    if imputer == PMM:
        _sort_donors(data, model, observed)
    return EXACT_FIT if total > 0 and model.residual[0] <= _COLLINEARITY_TOLERANCE * total else 0


@kernel
def _draw_missing_values(
    data: FloatArray,
    model: _Model,
    missing_rows: IntArray,
    target: int,
    imputer: int,
    state: WordArray,
    drawn: FloatArray,
    donors: IntArray,
) -> None:
    """Draw the parameters of `model` into `drawn`, and then the `missing_rows` of `data[target]` or their `donors`."""
    size = model.size[0]
    is_bayesian = imputer != STOCHASTIC and imputer != REGRESSION
    sd = 1.0
    if imputer != LOGISTIC:
        chi_square = -1.0 if is_bayesian else model.residual[1]
        if is_bayesian and model.residual[1] == 1:  # the rejection sampler needs a shape of at least 1
            chi_square = _draw_normal(state) ** 2
        word, attempt = _draw_word(state), 1
        while chi_square < 0:
            chi_square = 2 * try_gamma_proposal(word, attempt, model.residual[1] / 2)
            attempt += 1
        sd = math.sqrt(model.residual[0] / chi_square)
    for j in range(size):
        drawn[j] = sd * _draw_normal(state) if is_bayesian else 0.0
    _substitute_backward(model.factor, size, drawn)
    for j in range(size):
        drawn[j] += model.coefficients[j]
    for row in missing_rows:
        prediction = _predict_row(data, model, drawn, row)
        if imputer == LOGISTIC:  # the first two donors are a row with 0 and a row with 1
            is_event = convert_to_uniform(_draw_word(state)) * (1 + compute_exp(-prediction)) < 1
            donors[row] = model.donors[1 if is_event else 0]
        elif imputer == PMM:
            donors[row] = _select_donor(model, data.shape[1] - len(missing_rows), prediction, state)
        else:
            data[target, row] = prediction + (0.0 if imputer == REGRESSION else sd * _draw_normal(state))
            continue
        data[target, row] = data[target, donors[row]]


@kernel
def _standardize_variable(
    values: FloatArray, observed: FloatArray, standardized: FloatArray, missing_rows: IntArray, binary_rows: IntArray
) -> tuple[float, float, int, bool]:
    """Fill the last three arrays, and return the mean, the SD, the number missing and whether all are 0 or 1."""
    origin = total = squares = 0.0
    missing_count = 0
    is_binary = True
    for i in range(len(values)):
        if not observed[i]:
            missing_rows[missing_count] = i
            missing_count += 1
            continue
        origin = values[i] if i == missing_count else origin
        total += values[i] - origin
        squares += (values[i] - origin) ** 2
        is_binary &= (values[i] == 0) | (values[i] == 1)
        binary_rows[1 if values[i] else 0] = i
    count = len(values) - missing_count
    mean = origin + total / count
    sd = math.sqrt(abs(squares - total * total / count) / count)
    for i in range(len(values)):
        standardized[i] = (values[i] - mean) / sd if observed[i] and sd > 0 else 0.0
    return mean, sd, missing_count, is_binary and sd > 0


@kernel
def _order_incomplete(observed: FloatArray, missing_counts: IntArray, order: IntArray) -> tuple[int, bool]:
    """Fill `order` with the incomplete variables, the most complete first. Return their number and if they nest."""
    count = 0
    for j in range(len(missing_counts)):
        if missing_counts[j]:
            k = count
            while k and missing_counts[order[k - 1]] > missing_counts[j]:
                order[k] = order[k - 1]
                k -= 1
            order[k] = j
            count += 1
    is_monotone = True
    for k in range(1, count):
        for i in range(observed.shape[1]):
            is_monotone &= observed[order[k], i] <= observed[order[k - 1], i]
    return count, is_monotone


@kernel
def impute_replicates(
    values: FloatArray,
    observed: FloatArray,
    imputers: IntArray,
    iteration_count: int,
    seeds: WordArray,
    output_indices: IntArray,
    out: FloatArray,
) -> Array:
    """Impute the missing entries of `out`, and return for each replicate the reason for a failure, or 0.

    Args:
        values: The data, (replicate, variable, row). Variable 0 is ignored, and stands for the intercept.
        observed: 1 for an observed value and 0 for a missing one, with the same shape.
        imputers: The imputer of each variable, unless all of its values are 0 or 1.
        iteration_count: The passes after the first, if the pattern is not monotone.
        seeds: The random stream of each replicate.
        output_indices: The index in `out` of each incomplete variable.
        out: (incomplete variable, row, replicate, imputation).
    """
    replicate_count, p, n = values.shape
    failures = np.zeros(replicate_count, np.int64)
    data, workspace, drawn, moments = np.empty((p, n)), np.empty((3, n)), np.empty(p), np.empty((p, 2))
    missing_rows, donors = np.empty((p, n), np.int64), np.empty((p, n), np.int64)
    missing_counts, order, selected = np.zeros(p, np.int64), np.empty(p, np.int64), np.empty(p, np.int64)
    is_filled, state = np.empty(p, np.int64), np.empty(2, np.uint64)
    predictors, sizes = np.zeros((len(out), p), np.int64), np.empty((len(out), 1), np.int64)
    factors, coefficients, residuals = np.empty((len(out), p, p)), np.empty((len(out), p)), np.empty((len(out), 2))
    sorted_fits, sorted_donors = np.empty((len(out), n)), np.empty((p, n + 2), np.int64)
    for i in range(n):
        data[0, i] = 1.0
    for r in range(replicate_count):
        state[0], state[1] = seeds[r], 0
        for j in range(1, p):
            moments[j, 0], moments[j, 1], missing_counts[j], is_binary = _standardize_variable(
                values[r, j], observed[r, j], data[j], missing_rows[j], sorted_donors[j]
            )
            selected[j] = LOGISTIC if is_binary else imputers[j]
            if not math.isfinite(moments[j, 1]):
                failures[r] = TOO_FEW_VALUES if missing_counts[j] == n else NOT_FINITE
        incomplete_count, is_monotone = _order_incomplete(observed[r], missing_counts, order)
        for imputation in range(out.shape[3]):
            for j in range(1, p):
                is_filled[j] = missing_counts[j] == 0
            for step in range(incomplete_count * (1 if is_monotone else 1 + iteration_count)):
                k = step % incomplete_count
                target = order[k]
                model = _Model(
                    predictors[k],
                    sizes[k],
                    factors[k],
                    coefficients[k],
                    residuals[k],
                    sorted_fits[k],
                    sorted_donors[target],
                )
                if not failures[r] and (imputation == 0 or not is_monotone):
                    sizes[k, 0] = 1
                    for j in range(1, p):
                        if is_filled[j] and j != target and moments[j, 1] > 0:
                            predictors[k, sizes[k, 0]] = j
                            sizes[k, 0] += 1
                    failures[r] = _fit_model(data, model, observed[r, target], target, selected[target], workspace)
                if failures[r]:
                    break
                rows = missing_rows[target, : missing_counts[target]]
                _draw_missing_values(data, model, rows, target, selected[target], state, drawn, donors[target])
                is_filled[target] = 1
                has_donors = selected[target] == PMM or selected[target] == LOGISTIC
                for row in rows:
                    value = moments[target, 0] + moments[target, 1] * data[target, row]
                    out[output_indices[target], row, r, imputation] = (
                        values[r, target, donors[target, row]] if has_donors else value
                    )
    return failures

"""Laplace's approximation to the deviance of a GLM with any random effects, and its exact gradient.

With b the conditional mode and W the rows' observed weights there, the deviance is -2 log p(y | b) + b' inv(P) b +
log det(I + Z'WZ P). The last term depends on the parameters through b, which one more solve accounts for (Skaug and
Fournier 2006, Computational Statistics and Data Analysis 51, 699-709).
"""

from typing import NamedTuple

import numpy as np

from mcstudy.kernels.compilation.jit import Array, FloatArray, IntArray, inline, kernel
from mcstudy.kernels.mixed_models.arithmetic import compute_dot, compute_exp, compute_log, fill_diagonal, fill_vector
from mcstudy.kernels.mixed_models.columns import get_tile
from mcstudy.kernels.mixed_models.elimination import (
    Workspace,
    allocate_workspace,
    differentiate_nodes,
    eliminate_nodes,
    set_covariances,
    solve_eliminated,
    store_gradient,
    sum_entries,
)
from mcstudy.kernels.mixed_models.families import (
    BASE,
    BINOMIAL,
    NEGATIVE_BINOMIAL,
    OFFSET,
    OUTCOME,
    SUMMED_COUNT,
    clip_predictor,
    compute_dispersion_slopes,
    compute_log_likelihood,
    compute_predictor,
    compute_row_terms,
    count_exceedances,
    sum_count_terms,
)
from mcstudy.kernels.mixed_models.lanes import (
    LaneArray,
    Lanes,
    allocate_matrix,
    allocate_vector,
    broadcast,
    has_any,
    maximum,
    select,
    view_lanes,
)
from mcstudy.kernels.mixed_models.random_intercept import MAX_MODE_ITERATIONS, MODE_TOLERANCE
from mcstudy.kernels.mixed_models.sparsity import (
    FIRST_VARIABLE,
    LEFT_COLUMN,
    POSITION,
    RIGHT_COLUMN,
    ROWS_START,
    ROWS_STOP,
    AssemblyPlan,
    Pattern,
)

U = np.uint64
_FIXED, _RANDOM, _SOLVED, _EXP_ETA, _LEVERAGE, _SCORE = range(6)  # rows of `_Problem.rows`
_SOLUTION, _SCALED_SOLUTION, _SCALED_MODE = range(3)  # rows of `_Problem.effects`


class Layout(NamedTuple):
    """The index tables of a model's random part, with one trailing column."""

    pattern: Pattern
    plan: AssemblyPlan
    locations: Array  # see `elimination.set_covariances`
    row_variables: Array  # (column of Z, row): the variable that each element of Z multiplies


class _Problem(NamedTuple):
    """One tile's data and work space."""

    family: int
    a: Lanes
    response: LaneArray
    random_design: LaneArray  # (column, row)
    weighted: LaneArray  # (column + 1, row): W Z, and the right-hand side's rows
    rows: LaneArray
    effects: LaneArray  # (3, variable)
    parameters: LaneArray


@inline
def _solve_system(problem: _Problem, layout: Layout, work: Workspace, mode_weight: float) -> Lanes:
    """Solve the system of `problem.weighted`, store Z times the solution, and return log det(I + Z'WZ P).

    `mode_weight` times inv(P) b is added to the right-hand side.
    """
    design, rows, effects, row_variables = problem.random_design, problem.rows, problem.effects, layout.row_variables
    set_covariances(problem.parameters, layout.locations, work)
    fill_vector(work.matrix, 0.0)
    sum_entries(layout.plan, 0, len(layout.plan.entries), design, problem.weighted, work.matrix)
    entries = layout.plan.entries
    for entry in range(layout.plan.random_entry_count, len(entries) if mode_weight else 0):
        variable = row_variables[entries[entry, LEFT_COLUMN], layout.plan.rows[entries[entry, ROWS_START]]]
        work.matrix[entries[entry, POSITION]] += mode_weight * effects[_SCALED_MODE, variable]
    log_determinant = eliminate_nodes(layout.pattern, work)
    solve_eliminated(layout.pattern, work, effects[_SOLUTION], effects[_SCALED_SOLUTION])
    for row in range(design.shape[1]):
        total = broadcast(0.0)
        for column in range(len(design)):
            total += design[column, row] * effects[_SOLUTION, row_variables[column, row]]
        rows[_SOLVED, row] = total
    return log_determinant


@inline
def _linearize_rows(problem: _Problem) -> None:
    """Fill `problem.weighted` for the Newton step from the current linear predictor."""
    a, response, design = problem.a, problem.response, problem.random_design
    weighted, rows = problem.weighted, problem.rows
    column_count, row_count = design.shape
    for row in range(row_count):
        rows[_EXP_ETA, row] = compute_exp(clip_predictor(rows[_FIXED, row] + rows[_RANDOM, row]))
    for row in range(row_count):
        terms = compute_row_terms(response[OUTCOME, row], response[BASE, row], a, rows[_EXP_ETA, row])
        for column in range(column_count):
            weighted[column, row] = terms.weight * design[column, row]
        weighted[column_count, row] = terms.residual + terms.weight * rows[_RANDOM, row]


@inline
def _differentiate_determinant(problem: _Problem, plan: AssemblyPlan, inverse: LaneArray) -> None:
    """Store each row's z' inv(inv(P) + Z'WZ) z, and make the direct derivative in eta the right-hand side."""
    a, response, design = problem.a, problem.response, problem.random_design
    weighted, rows = problem.weighted, problem.rows
    entries, entry_rows = plan.entries, plan.rows
    fill_vector(rows[_LEVERAGE], 0.0)
    for entry in range(plan.random_entry_count):
        left, right = entries[entry, LEFT_COLUMN], entries[entry, RIGHT_COLUMN]
        factor = inverse[entries[entry, POSITION]] * (1.0 if left == right else 2.0)
        for index in range(U(entries[entry, ROWS_START]), U(entries[entry, ROWS_STOP])):
            row = entry_rows[index]
            rows[_LEVERAGE, row] += factor * design[left, row] * design[right, row]
    for row in range(design.shape[1]):
        terms = compute_row_terms(response[OUTCOME, row], response[BASE, row], a, rows[_EXP_ETA, row])
        weighted[len(design), row] = rows[_LEVERAGE, row] * terms.weight_slope - 2.0 * terms.residual


@inline
def _add_mode_gradient(pattern: Pattern, scaled_mode: LaneArray, scaled_adjoint: LaneArray, work: Workspace) -> None:
    """Add the derivative in P of the terms that depend on the mode."""
    gradients = work.gradients
    for factor in range(len(pattern.widths)):
        width = np.int64(pattern.widths[factor])
        for node in range(U(pattern.factor_starts[factor]), U(pattern.factor_starts[factor + 1])):
            first = np.int64(pattern.nodes[node, FIRST_VARIABLE])
            for a in range(width):
                difference = scaled_adjoint[first + a] - scaled_mode[first + a]
                for b in range(width):
                    gradients[factor, a * width + b] += difference * scaled_mode[first + b]


@inline
def _sum_row_terms(problem: _Problem) -> tuple[Lanes, Lanes]:
    """Return -2 log p(y | b) and the deviance's derivative in the dispersion, and store its derivatives in eta."""
    family, a, response, design, weighted, rows, _, _ = problem
    deviance = dispersion_slope = broadcast(0.0)
    for row in range(design.shape[1]):
        y, base, e = response[OUTCOME, row], response[BASE, row], rows[_EXP_ETA, row]
        terms = compute_row_terms(y, base, a, e)
        eta = clip_predictor(rows[_FIXED, row] + rows[_RANDOM, row])
        value, slope = compute_log_likelihood(family, y, base, a, eta, e)
        deviance -= 2.0 * value
        rows[_SCORE, row] = weighted[len(design), row] - terms.weight * rows[_SOLVED, row]
        if family == NEGATIVE_BINOMIAL:
            residual_slope, weight_slope = compute_dispersion_slopes(y, a, terms)
            dispersion_slope += rows[_LEVERAGE, row] * weight_slope + rows[_SOLVED, row] * residual_slope - 2.0 * slope
    return deviance, dispersion_slope


@inline
def _find_mode(problem: _Problem, layout: Layout, work: Workspace) -> Lanes:
    """Iterate Z b to the conditional mode, and leave the system solved there.

    Returns:
        b' inv(P) b + log det(I + Z'WZ P), or NaN if the iteration does not converge.
    """
    rows = problem.rows
    is_running = problem.a >= 0.0
    log_determinant = broadcast(0.0)
    for iteration in range(MAX_MODE_ITERATIONS + 1):
        _linearize_rows(problem)
        log_determinant = _solve_system(problem, layout, work, 0.0)
        if iteration == MAX_MODE_ITERATIONS or not has_any(is_running):
            break
        length = broadcast(0.0)
        for row in range(rows.shape[1]):
            length = maximum(abs(rows[_SOLVED, row] - rows[_RANDOM, row]), length)
        # No weight changes faster than exp(eta), so this share of a long step cannot raise the objective.
        share = select(length > 1.0, compute_log(1.0 + length) / length, 1.0)
        for row in range(rows.shape[1]):
            moved = rows[_RANDOM, row] + share * (rows[_SOLVED, row] - rows[_RANDOM, row])
            rows[_RANDOM, row] = select(is_running, moved, rows[_RANDOM, row])
        is_running &= length > MODE_TOLERANCE
    penalty = compute_dot(problem.effects[_SOLUTION], problem.effects[_SCALED_SOLUTION])
    return select(is_running, np.nan, log_determinant + penalty)


@inline
def _differentiate_covariances(problem: _Problem, layout: Layout, work: Workspace, gradient: LaneArray) -> None:
    """Write the derivatives in the covariance parameters after `_find_mode`, and leave the adjoint system solved."""
    effects = problem.effects
    for variable in range(effects.shape[1]):
        effects[_SCALED_MODE, variable] = effects[_SCALED_SOLUTION, variable]
    work.inverse[layout.pattern.trailing_start] = broadcast(0.0)
    differentiate_nodes(layout.pattern, work, True)
    store_gradient(work, layout.locations, gradient)
    _differentiate_determinant(problem, layout.plan, work.inverse)
    # The penalised likelihood's own gradient, 2 inv(P) b - 2 Z'r, is 0 at the exact mode. Including it removes the
    # mode's rounding error, which large counts would magnify.
    _solve_system(problem, layout, work, 2.0)
    fill_diagonal(work.gradients, 0.0)
    _add_mode_gradient(layout.pattern, effects[_SCALED_MODE], effects[_SCALED_SOLUTION], work)
    store_gradient(work, layout.locations, work.products)
    for i in range(len(layout.locations)):
        gradient[i] += work.products[i]


@kernel
def evaluate_deviance(
    family: int,
    design_tiles: FloatArray,
    random_design_tiles: FloatArray,
    response_tiles: FloatArray,
    layout: Layout,
    predictor_tiles: FloatArray,
    tiles: IntArray,
    point_count: int,
    point_tiles: FloatArray,
    result_tiles: FloatArray,
) -> None:
    """Evaluate the gradient and the deviance, laid out as `projected_newton.minimize_deviance` requires.

    A point is the covariance parameters, the dispersion (for the negative binomial) and the coefficients.
    `predictor_tiles` (tile, row, lane) keeps Z b of the first point as the starting value.
    """
    designs, random_designs = view_lanes(design_tiles), view_lanes(random_design_tiles)
    responses, predictors = view_lanes(response_tiles), view_lanes(predictor_tiles)
    points, results = view_lanes(point_tiles), view_lanes(result_tiles)
    _, column_count, row_count = designs.shape
    size = points.shape[2]
    first = size - column_count
    work = allocate_workspace(layout.pattern)
    weighted = allocate_matrix(len(layout.row_variables) + 1, row_count)
    rows = allocate_matrix(6, row_count)
    effects = allocate_matrix(3, np.int64(layout.pattern.variables[layout.pattern.trailing_start]))
    exceedances = allocate_vector(SUMMED_COUNT)
    for tile in tiles:
        design, random_design, response = get_tile(designs, tile), get_tile(random_designs, tile), responses[tile]
        if family == NEGATIVE_BINOMIAL:
            count_exceedances(response[OUTCOME], exceedances)
        for point in range(point_count):
            a = points[tile, point, first - 1] if family == NEGATIVE_BINOMIAL else broadcast(1.0 * (family == BINOMIAL))
            problem = _Problem(family, a, response, random_design, weighted, rows, effects, points[tile, point])
            compute_predictor(design, points[tile, point, first:], response[OFFSET], rows[_FIXED])
            for row in range(row_count):
                rows[_RANDOM, row] = predictors[tile, row]
            deviance = _find_mode(problem, layout, work)
            _differentiate_covariances(problem, layout, work, results[tile, point])
            row_deviance, dispersion_slope = _sum_row_terms(problem)
            deviance += row_deviance
            for row in range(row_count if point == 0 else 0):
                predictors[tile, row] = select(deviance == deviance, rows[_RANDOM, row], 0.0)
            if family == NEGATIVE_BINOMIAL:
                count_value, count_slope = sum_count_terms(response[OUTCOME], exceedances, a)
                deviance -= 2.0 * count_value
                results[tile, point, first - 1] = dispersion_slope - 2.0 * count_slope
            for column in range(column_count):
                results[tile, point, first + column] = compute_dot(design[column], rows[_SCORE])
            results[tile, point, size] = deviance

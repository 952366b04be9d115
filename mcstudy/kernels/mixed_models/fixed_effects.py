"""Passes over the rows for models without random effects. Systems are laid out as in `newton.maximize_likelihood`."""

from mcstudy.kernels.compilation.jit import FloatArray, IntArray, inline, kernel
from mcstudy.kernels.mixed_models.arithmetic import compute_dot, compute_exp, compute_log, fill_diagonal
from mcstudy.kernels.mixed_models.columns import get_tile
from mcstudy.kernels.mixed_models.families import (
    BASE,
    BINOMIAL,
    OFFSET,
    OUTCOME,
    clip_predictor,
    compute_log_likelihood,
    compute_predictor,
    compute_row_terms,
)
from mcstudy.kernels.mixed_models.lanes import (
    LaneArray,
    allocate_matrix,
    allocate_vector,
    broadcast,
    maximum,
    select,
    view_lanes,
)


@inline
def _sum_weighted_products(design: LaneArray, weights: LaneArray, work: LaneArray, output: LaneArray) -> None:
    """Set the leading block of `output` to X'WX, for `design` (column, row)."""
    for a in range(len(design)):
        for row in range(len(weights)):
            work[row] = weights[row] * design[a, row]
        for b in range(a + 1):
            output[a, b] = output[b, a] = compute_dot(work, design[b])


@kernel
def sum_hc3_products(basis_tiles: FloatArray, output_tiles: FloatArray) -> None:
    """Sum x x' (residual / (1 - leverage))² for an orthonormal basis [X, residual].

    `output_tiles` is (tile, column, column, lane). Its last element receives the largest leverage.
    """
    bases, outputs = view_lanes(basis_tiles), view_lanes(output_tiles)
    _, size, row_count = bases.shape
    last = size - 1
    weights, work = allocate_vector(row_count), allocate_vector(row_count)
    for tile in range(len(bases)):
        largest = broadcast(0.0)
        for row in range(row_count):
            leverage = broadcast(0.0)
            for column in range(last):
                leverage += bases[tile, column, row] * bases[tile, column, row]
            largest = maximum(leverage, largest)
            scaled = bases[tile, last, row] / (1.0 - leverage)
            weights[row] = scaled * scaled
        _sum_weighted_products(bases[tile, :last], weights, work, outputs[tile])
        outputs[tile, last, last] = largest


@kernel
def accumulate_glm(
    family: int,
    design_tiles: FloatArray,
    response_tiles: FloatArray,
    dispersion_tiles: FloatArray,
    is_initial: bool,
    tiles: IntArray,
    point_tiles: FloatArray,
    system_tiles: FloatArray,
) -> None:
    """Fill the systems of a GLM whose `a` (see `families`) is `dispersion_tiles` (tile, lane).

    The information is the expected one. If `is_initial`, the points are ignored, each row's mean is taken from its
    outcome, and the system's solution is the first iterate of reweighted least squares.
    """
    designs, responses, dispersions = view_lanes(design_tiles), view_lanes(response_tiles), view_lanes(dispersion_tiles)
    points, systems = view_lanes(point_tiles), view_lanes(system_tiles)
    _, size, row_count = designs.shape
    values, weights = allocate_vector(row_count), allocate_vector(row_count)
    for tile in tiles:
        design, response, a = get_tile(designs, tile), responses[tile], dispersions[tile]
        compute_predictor(design, points[tile], response[OFFSET], values)
        total = broadcast(0.0)
        for row in range(row_count):
            y, base = response[OUTCOME, row], response[BASE, row]
            if is_initial:
                e = (y + 0.5) / (base + 0.5) if family == BINOMIAL else y + 0.5
                eta = compute_log(e)
            else:
                eta = clip_predictor(values[row])
                e = compute_exp(eta)
            terms = compute_row_terms(y, base, a, e)
            total += compute_log_likelihood(family, y, base, a, eta, e)[0]
            weights[row] = terms.weight if family == BINOMIAL else base * terms.ratio
            values[row] = terms.residual
            if is_initial:
                values[row] += weights[row] * (eta - response[OFFSET, row])
        for column in range(size):
            systems[tile, column, size] = compute_dot(design[column], values)
        _sum_weighted_products(design, weights, values, systems[tile])
        systems[tile, size, size] = -2.0 * total


@kernel
def accumulate_ordinal(
    design_tiles: FloatArray,
    response_tiles: FloatArray,
    threshold_count_tiles: FloatArray,
    threshold_unit: float,
    tiles: IntArray,
    point_tiles: FloatArray,
    system_tiles: FloatArray,
) -> None:
    """Fill the systems of the model logit P(y <= j) = c_j - eta, with the observed information.

    A point holds the coefficients, and then the thresholds in units of `threshold_unit`. The outcome is the rank among
    a lane's occupied categories, and the base is 1 in observed rows. Thresholds past a lane's count are held fixed.
    """
    designs, responses = view_lanes(design_tiles), view_lanes(response_tiles)
    points, systems = view_lanes(point_tiles), view_lanes(system_tiles)
    threshold_counts = view_lanes(threshold_count_tiles)
    _, first, row_count = designs.shape
    size = points.shape[1]
    work = allocate_matrix(7, row_count)
    values, weights = work[0], work[1]
    for tile in tiles:
        design, response, system = get_tile(designs, tile), responses[tile], systems[tile]
        compute_predictor(design, points[tile], response[OFFSET], values)
        total = broadcast(0.0)
        for row in range(row_count):
            y, base = response[OUTCOME, row], response[BASE, row]
            upper, lower = broadcast(300.0), broadcast(-300.0)
            for j in range(size - first):
                logit = clip_predictor(points[tile, first + j] * threshold_unit - values[row])
                upper = select((y == j) & (threshold_counts[tile] > j), logit, upper)
                lower = select(y == j + 1, logit, lower)
            upper_odds, lower_odds = compute_exp(upper), compute_exp(lower)
            above_upper, above_lower = 1.0 / (1.0 + upper_odds), 1.0 / (1.0 + lower_odds)
            below_upper, below_lower = upper_odds * above_upper, lower_odds * above_lower
            # The probability is below_upper * above_lower * gap, which has no cancellation in either tail.
            gap = (upper_odds - lower_odds) / upper_odds
            total += select(base > 0.0, compute_log(below_upper * above_lower * gap), 0.0)
            repulsion = select(base > 0.0, lower_odds / (upper_odds - lower_odds), 0.0)
            work[2, row] = base * above_upper + repulsion  # scores of the two thresholds
            work[3, row] = -base * below_lower - repulsion
            work[4, row] = base * above_upper * below_upper  # their logistic densities
            work[5, row] = base * above_lower * below_lower
            work[6, row] = repulsion * (1.0 + repulsion)
            values[row] = base * (below_lower - above_upper)
            weights[row] = work[4, row] + work[5, row]
        fill_diagonal(system, 0.0)
        for column in range(first):
            system[column, size] = compute_dot(design[column], values)
        _sum_weighted_products(design, weights, values, system)
        for j in range(size - first):
            score = diagonal = coupling = broadcast(0.0)
            for row in range(row_count):
                is_upper, is_lower = response[OUTCOME, row] == j, response[OUTCOME, row] == j + 1
                score += select(is_upper, work[2, row], select(is_lower, work[3, row], 0.0))
                weights[row] = select(is_upper, work[4, row], select(is_lower, work[5, row], 0.0))
                diagonal += weights[row] + select(is_upper | is_lower, work[6, row], 0.0)
                coupling += select(is_upper, work[6, row], 0.0)
            is_used = threshold_counts[tile] > j
            unit = select(is_used, threshold_unit, 0.0)
            index = first + j
            system[index, size] = score * unit
            system[index, index] = select(is_used, diagonal * unit * unit, 0.25)
            if j:
                system[index, index - 1] = system[index - 1, index] = -coupling * unit * unit
            for column in range(first):
                system[index, column] = system[column, index] = -unit * compute_dot(design[column], weights)
        system[size, size] = -2.0 * total

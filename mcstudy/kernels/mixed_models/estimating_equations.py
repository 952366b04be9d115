"""Generalised estimating equations with an independent or exchangeable working correlation.

Liang and Zeger (1986), Biometrika 73, 13-22. The moment estimates of the scale and the correlation have no df
correction, as in geepack. The bias-corrected sandwich is that of Mancl and DeRouen (2001), Biometrics 57, 126-134.
"""

import math

import numpy as np

from mcstudy.kernels.compilation.jit import FloatArray, IntArray, inline, kernel
from mcstudy.kernels.mixed_models.arithmetic import compute_exp, fill_diagonal, sweep_pivot
from mcstudy.kernels.mixed_models.columns import get_tile
from mcstudy.kernels.mixed_models.families import (
    BASE,
    BINOMIAL,
    GAUSSIAN,
    OFFSET,
    OUTCOME,
    clip_predictor,
    compute_predictor,
    compute_row_terms,
)
from mcstudy.kernels.mixed_models.lanes import (
    LaneArray,
    Lanes,
    allocate_matrix,
    allocate_vector,
    broadcast,
    has_any,
    maximum,
    minimum,
    select,
    view_lanes,
)

U = np.uint64
CORRELATION, STEP_LENGTH, SMALLEST_EIGENVALUE, SMALLEST_PIVOT, CLUSTER_COUNT = range(5)  # rows of the diagnostics
TOLERANCE = 1e-9  # on the step's length, in root mean squares of the Pearson residual's scale
_MAX_ITERATIONS = 200


@inline
def _standardize_rows(family: int, design: LaneArray, response: LaneArray, point: LaneArray, rows: LaneArray) -> None:
    """Fill `rows` (column + 2, row) with sqrt(W) X, the Pearson residuals and the indicator of an observed row."""
    size, row_count = design.shape
    compute_predictor(design, point, response[OFFSET], rows[size])
    for row in range(row_count):
        y, base = response[OUTCOME, row], response[BASE, row]
        residual, weight = y - rows[size, row], base
        if family != GAUSSIAN:
            e = compute_exp(clip_predictor(rows[size, row]))
            residual, weight, _, _ = compute_row_terms(y, base, broadcast(1.0 * (family == BINOMIAL)), e)
        root = math.sqrt(weight)
        for column in range(size):
            rows[column, row] = root * design[column, row]
        rows[size, row] = select(weight > 0.0, residual / root, 0.0)
        rows[size + 1, row] = select(weight > 0.0, 1.0, 0.0)


@inline
def _estimate_correlation(rows: LaneArray, cluster_starts: IntArray) -> tuple[Lanes, Lanes, Lanes]:
    """Return the exchangeable correlation, the largest cluster's size and the number of occupied clusters."""
    size = len(rows) - 2
    squares = products = row_total = pair_count = largest = occupied = broadcast(0.0)
    for cluster in range(len(cluster_starts) - 1):
        total = count = cluster_squares = broadcast(0.0)
        for row in range(U(cluster_starts[cluster]), U(cluster_starts[cluster + 1])):
            total += rows[size, row]
            cluster_squares += rows[size, row] * rows[size, row]
            count += rows[size + 1, row]
        squares += cluster_squares
        products += total * total - cluster_squares
        row_total += count
        pair_count += count * (count - 1.0)
        largest = maximum(count, largest)
        occupied += minimum(count, 1.0)
    return select(pair_count > 0.0, products * row_total / (pair_count * squares), 0.0), largest, occupied


@inline
def _add_cluster(
    rows: LaneArray, start: int, stop: int, correlation: Lanes, sign: float, sums: LaneArray, system: LaneArray
) -> None:
    """Add `sign` times one cluster's [information, score] to `system`, apart from the factor 1 / (1 - correlation)."""
    size = len(rows) - 2
    for column in range(size + 2):
        total = broadcast(0.0)
        for row in range(U(start), U(stop)):
            total += rows[column, row]
        sums[column] = total
    share = correlation / (1.0 + (sums[size + 1] - 1.0) * correlation)
    for a in range(size):
        for b in range(a, size + 1):
            total = -share * sums[a] * sums[b]
            for row in range(U(start), U(stop)):
                total += rows[a, row] * rows[b, row]
            system[a, b] += sign * total
            if b < size:
                system[b, a] = system[a, b]


@inline
def _sum_influences(
    rows: LaneArray,
    cluster_starts: IntArray,
    correlation: Lanes,
    is_corrected: bool,
    information: LaneArray,
    inverse: LaneArray,
    covariance: LaneArray,
) -> Lanes:
    """Fill in the sandwich `covariance`, and return the smallest relative pivot with one cluster left out.

    A cluster's influence is its score times `inverse` or, if corrected, the inverse of the other clusters' information.
    """
    size = len(covariance)
    reduced, influence = allocate_matrix(size, size + 1), allocate_vector(size + 2)
    smallest_pivot = broadcast(1.0)
    fill_diagonal(covariance, 0.0)
    for cluster in range(len(cluster_starts) - 1):
        for a in range(size):
            for b in range(size + 1):
                reduced[a, b] = information[a, b] if b < size else broadcast(0.0)
        _add_cluster(rows, cluster_starts[cluster], cluster_starts[cluster + 1], correlation, -1.0, influence, reduced)
        for a in range(size if is_corrected else 0):
            smallest_pivot = minimum(smallest_pivot, reduced[a, a] / information[a, a])
            sweep_pivot(reduced, a, reduced[a, a])
        for a in range(size):
            influence[a] = reduced[a, size] if is_corrected else broadcast(0.0)
            for b in range(0 if is_corrected else size):
                influence[a] += inverse[a, b] * reduced[b, size]
        for a in range(size):
            for b in range(size):
                covariance[a, b] += influence[a] * influence[b]
    return smallest_pivot


@kernel
def solve_equations(
    family: int,
    design_tiles: FloatArray,
    response_tiles: FloatArray,
    cluster_starts: IntArray,
    is_exchangeable: bool,
    is_corrected: bool,
    point_tiles: FloatArray,
    covariance_tiles: FloatArray,
    diagnostic_tiles: FloatArray,
) -> None:
    """Iterate `point_tiles` (tile, coefficient, lane) to the solution, and fill in the sandwich covariance.

    Rows are sorted by cluster, with the bounds `cluster_starts`. A Gaussian outcome must have residuals of about unit
    size. `diagnostic_tiles` (tile, 5, lane) receives the working correlation, the last step's length, the smallest
    eigenvalue of a working correlation matrix, the smallest relative pivot with one cluster left out, and the number
    of occupied clusters.
    """
    designs, responses, points = view_lanes(design_tiles), view_lanes(response_tiles), view_lanes(point_tiles)
    covariances, diagnostics = view_lanes(covariance_tiles), view_lanes(diagnostic_tiles)
    _, size, row_count = designs.shape
    rows, sums = allocate_matrix(size + 2, row_count), allocate_vector(size + 2)
    system, inverse = allocate_matrix(size, size + 1), allocate_matrix(size, size + 1)
    for tile in range(len(points)):
        length = broadcast(np.inf)
        correlation = broadcast(0.0)
        for iteration in range(_MAX_ITERATIONS + 1):
            _standardize_rows(family, get_tile(designs, tile), responses[tile], points[tile], rows)
            estimate, largest, diagnostics[tile, CLUSTER_COUNT] = _estimate_correlation(rows, cluster_starts)
            correlation = estimate if is_exchangeable else broadcast(0.0)
            eigenvalue = minimum(1.0 - correlation, 1.0 + (largest - 1.0) * correlation)
            diagnostics[tile, SMALLEST_EIGENVALUE] = eigenvalue
            fill_diagonal(system, 0.0)
            for cluster in range(len(cluster_starts) - 1):
                _add_cluster(rows, cluster_starts[cluster], cluster_starts[cluster + 1], correlation, 1.0, sums, system)
            for a in range(size):
                for b in range(size + 1):
                    inverse[a, b] = system[a, b]
            for a in range(size):
                sweep_pivot(inverse, a, inverse[a, a])
            is_running = length > TOLERANCE
            if iteration == _MAX_ITERATIONS or not has_any(is_running):
                break
            share = 1.0 if iteration < 20 else 0.4  # alternating between coefficients and correlation can oscillate
            squared_length = broadcast(0.0)
            for a in range(size):
                squared_length += inverse[a, size] * inverse[a, size]
                points[tile, a] += select(is_running, inverse[a, size] * share, 0.0)
            length = select(is_running, math.sqrt(squared_length / row_count), length)
        diagnostics[tile, CORRELATION] = correlation
        diagnostics[tile, STEP_LENGTH] = length
        diagnostics[tile, SMALLEST_PIVOT] = _sum_influences(
            rows, cluster_starts, correlation, is_corrected, system, inverse, covariances[tile]
        )

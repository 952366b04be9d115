"""Integrate random effects out of sparse cross-products, one node at a time, and differentiate the result.

Let A be a node's diagonal block, B the rest of its panel and P its factor's covariance matrix. With E = inv(I + A P)
and K = P E, elimination subtracts B'K B from the later rows and adds log det(I + A P) to the log determinant. Nothing
inverts P, so a singular P is an ordinary argument. The reverse pass is the recurrence of Takahashi, Fagan and Chin
(1973) for the entries of the inverse that lie in the pattern. `sparsity` describes the storage.
"""

import math
from typing import NamedTuple

import numpy as np

from mcstudy.kernels.compilation.jit import Array, inline
from mcstudy.kernels.mixed_models.arithmetic import compute_log, fill_vector
from mcstudy.kernels.mixed_models.lanes import LaneArray, Lanes, allocate_matrix, allocate_vector, broadcast, select
from mcstudy.kernels.mixed_models.sparsity import (
    FIRST_VARIABLE,
    IS_NEIGHBOR,
    LEFT_COLUMN,
    NEIGHBOR_COUNT,
    PAIRS_START,
    PANEL_START,
    POSITION,
    RIGHT_COLUMN,
    ROWS_START,
    ROWS_STOP,
    AssemblyPlan,
    Pattern,
)

U = np.uint64  # an unsigned index needs no check for a negative value
_ROOT_HALF = math.sqrt(0.5)

type Matrix2x2 = tuple[Lanes, Lanes, Lanes, Lanes]  # by rows
type Symmetric2x2 = tuple[Lanes, Lanes, Lanes]  # the upper triangle, by rows


class Workspace(NamedTuple):
    """Arrays of lanes for one tile. A block is stored by rows, with its factor's width as the stride."""

    matrix: LaneArray  # (position,)
    inverse: LaneArray  # (position,): the derivative of the objective with respect to `matrix`
    gains: LaneArray  # (variable, max width), flattened: K for each node, from its first variable's row
    shrinkages: LaneArray  # E, stored like `gains`
    covariances: LaneArray  # (factor, block): P
    gradients: LaneArray  # (factor, block): the derivative with respect to P; only its symmetric part counts
    block: LaneArray  # (block,)
    products: LaneArray  # a panel's size
    max_width: int


@inline
def allocate_workspace(pattern: Pattern) -> Workspace:
    """Return uninitialised arrays for `pattern`."""
    max_width = 0
    for width in pattern.widths:
        max_width = max(max_width, int(np.int64(width)))
    variable_count = np.int64(pattern.variables[len(pattern.variables) - 1]) + 1
    return Workspace(
        allocate_vector(len(pattern.variables)),
        allocate_vector(len(pattern.variables)),
        allocate_vector(variable_count * max_width),
        allocate_vector(variable_count * max_width),
        allocate_matrix(len(pattern.widths), max_width * max_width),
        allocate_matrix(len(pattern.widths), max_width * max_width),
        allocate_vector(max_width * max_width),
        allocate_vector(variable_count * max_width),
        max_width,
    )


@inline
def sum_entries(
    plan: AssemblyPlan, start: int, stop: int, left: LaneArray, right: LaneArray, matrix: LaneArray
) -> None:
    """Set the entries `start` to `stop` of `plan` in `matrix`, from products of the (column, row) arrays."""
    entries, rows, weights = plan.entries, plan.rows, plan.weights
    for entry in range(U(start), U(stop)):
        a = entries[entry, LEFT_COLUMN]
        b = entries[entry, RIGHT_COLUMN]
        total = broadcast(0.0)
        for index in range(U(entries[entry, ROWS_START]), U(entries[entry, ROWS_STOP])):
            total += left[a, rows[index]] * right[b, rows[index]]
        matrix[entries[entry, POSITION]] = total * weights[entry]


@inline
def set_covariances(parameters: LaneArray, locations: Array, work: Workspace) -> None:
    """Fill `work.covariances` from `parameters`, and clear `work.gradients`.

    `locations` (parameter, 3) gives each parameter's factor and its two indices in the block. An off-diagonal parameter
    is sqrt(2) times the covariance, which makes the Euclidean norm of the parameters the matrix's Frobenius norm.
    """
    for factor in range(len(work.covariances)):
        fill_vector(work.covariances[factor], 0.0)
        fill_vector(work.gradients[factor], 0.0)
    for i in range(len(locations)):
        factor, upper, lower = locations[i, 0], locations[i, 1], locations[i, 2]
        value = parameters[i] * (1.0 if upper == lower else _ROOT_HALF)
        work.covariances[factor, upper] = work.covariances[factor, lower] = value


@inline
def store_gradient(work: Workspace, locations: Array, gradient: LaneArray) -> None:
    """Convert `work.gradients` to the derivatives with respect to the parameters of `set_covariances`."""
    for i in range(len(locations)):
        factor, upper, lower = locations[i, 0], locations[i, 1], locations[i, 2]
        total = work.gradients[factor, upper] + work.gradients[factor, lower]
        gradient[i] = total * (0.5 if upper == lower else _ROOT_HALF)


@inline
def _invert_block(block: LaneArray, width: int, inverse: LaneArray, start: int) -> Lanes:
    """Write the inverse of the asymmetric `block` to `inverse[start:]`, and return its absolute determinant."""
    if width == 1:
        inverse[U(start)] = 1.0 / block[0]
        return block[0]
    for a in range(width):
        for b in range(width):
            inverse[U(start + a * width + b)] = broadcast(1.0 if a == b else 0.0)
    determinant = broadcast(1.0)
    for pivot in range(width):
        top = pivot * width
        for a in range(pivot + 1, width):  # partial pivoting
            is_larger = abs(block[U(a * width + pivot)]) > abs(block[U(top + pivot)])
            for b in range(width):
                for array, offset in ((block, b), (inverse, start + b)):
                    upper, lower = array[U(offset + top)], array[U(offset + a * width)]
                    array[U(offset + top)] = select(is_larger, lower, upper)
                    array[U(offset + a * width)] = select(is_larger, upper, lower)
        determinant *= block[U(top + pivot)]
        scale = 1.0 / block[U(top + pivot)]
        for b in range(width):
            block[U(top + b)] *= scale
            inverse[U(start + top + b)] *= scale
        for a in range(width):
            multiplier = block[U(a * width + pivot)]
            for b in range(width if a != pivot else 0):
                block[U(a * width + b)] -= multiplier * block[U(top + b)]
                inverse[U(start + a * width + b)] -= multiplier * inverse[U(start + top + b)]
    return abs(determinant)


@inline
def _compute_gain(work: Workspace, factor: int, width: int, panel: int, stride: int, own: int) -> Lanes:
    """Store a node's K and E, add E A to the gradient, and return det(I + A P)."""
    matrix, _, gains, shrinkages, covariances, gradients, block, _, _ = work
    for a in range(width):
        for b in range(a):
            matrix[U(panel + a * stride + b)] = matrix[U(panel + b * stride + a)]
    for a in range(width):
        for b in range(width):
            total = broadcast(1.0 if a == b else 0.0)
            for c in range(width):
                total += matrix[U(panel + a * stride + c)] * covariances[factor, U(c * width + b)]
            block[U(a * width + b)] = total
    determinant = _invert_block(block, width, shrinkages, own)
    for a in range(width):
        for b in range(width):
            gain = broadcast(0.0)
            trace = gradients[factor, U(a * width + b)]
            for c in range(width):
                gain += covariances[factor, U(a * width + c)] * shrinkages[U(own + c * width + b)]
                trace += shrinkages[U(own + a * width + c)] * matrix[U(panel + c * stride + b)]
            gains[U(own + a * width + b)] = gain
            gradients[factor, U(a * width + b)] = trace
    return determinant


@inline
def _eliminate_factor(pattern: Pattern, factor: int, width: int, work: Workspace) -> Lanes:
    nodes, pairs = pattern.nodes, pattern.pairs
    matrix, _, gains, _, _, _, _, products, max_width = work
    log_determinant = broadcast(0.0)
    determinant = broadcast(1.0)
    stop = U(pattern.factor_starts[factor + 1])
    for node in range(U(pattern.factor_starts[factor]), stop):
        panel = np.int64(nodes[node, PANEL_START])
        count = np.int64(nodes[node, NEIGHBOR_COUNT])
        table = np.int64(nodes[node, PAIRS_START])
        own = np.int64(nodes[node, FIRST_VARIABLE]) * max_width
        stride = width + count
        determinant *= _compute_gain(work, factor, width, panel, stride, own)
        if width > 1 or node & U(7) == 0 or node + U(1) == stop:  # one logarithm for several nodes, short of overflow
            log_determinant += compute_log(determinant)
            determinant = broadcast(1.0)
        for i in range(count):
            for a in range(width):
                total = broadcast(0.0)
                for b in range(width):
                    total += gains[U(own + a * width + b)] * matrix[U(panel + b * stride + width + i)]
                products[a] = total
            for j in range(i, count):
                position = pairs[U(table + i * count + j)]
                total = matrix[position]
                for a in range(width):
                    total -= products[a] * matrix[U(panel + a * stride + width + j)]
                matrix[position] = total
    return log_determinant


@inline
def compute_two_column_gain(block: Symmetric2x2, covariance: Symmetric2x2) -> tuple[Lanes, Matrix2x2, Symmetric2x2]:
    """Return det(I + A P), E and K, for a node's diagonal `block` A and its factor's `covariance` P."""
    a00, a01, a11 = block
    p00, p01, p11 = covariance
    n00, n01 = 1.0 + a00 * p00 + a01 * p01, a00 * p01 + a01 * p11
    n10, n11 = a01 * p00 + a11 * p01, 1.0 + a01 * p01 + a11 * p11
    determinant = n00 * n11 - n01 * n10
    scale = 1.0 / determinant
    e00, e01, e10, e11 = n11 * scale, -n01 * scale, -n10 * scale, n00 * scale
    return determinant, (e00, e01, e10, e11), (p00 * e00 + p01 * e10, p00 * e01 + p01 * e11, p01 * e01 + p11 * e11)


@inline
def transform_two_column_block(shrinkage: Matrix2x2, block: Symmetric2x2) -> Symmetric2x2:
    """Return E C E', for the `shrinkage` E and the `block` C."""
    e00, e01, e10, e11 = shrinkage
    c00, c01, c11 = block
    upper, lower = e00 * c00 + e01 * c01, e00 * c01 + e01 * c11
    last = (e10 * c00 + e11 * c01) * e10 + (e10 * c01 + e11 * c11) * e11
    return upper * e00 + lower * e01, upper * e10 + lower * e11, last


@inline
def _eliminate_two_column_factor(pattern: Pattern, factor: int, work: Workspace) -> Lanes:
    """Do as `_eliminate_factor` for an intercept and a slope, with the blocks in registers."""
    nodes, pairs = pattern.nodes, pattern.pairs
    matrix, _, gains, shrinkages, covariances, gradients, _, _, max_width = work
    p00, p01, p11 = covariances[factor, 0], covariances[factor, 1], covariances[factor, 3]
    log_determinant = trace00 = trace01 = trace11 = broadcast(0.0)
    product = broadcast(1.0)
    stop = U(pattern.factor_starts[factor + 1])
    for node in range(U(pattern.factor_starts[factor]), stop):
        count = np.int64(nodes[node, NEIGHBOR_COUNT])
        table = np.int64(nodes[node, PAIRS_START])
        own = np.int64(nodes[node, FIRST_VARIABLE]) * max_width
        first = np.int64(nodes[node, PANEL_START]) + 2
        second = first + count + 2
        a00, a01, a11 = matrix[U(first - 2)], matrix[U(first - 1)], matrix[U(second - 1)]
        determinant, (e00, e01, e10, e11), (k00, k01, k11) = compute_two_column_gain((a00, a01, a11), (p00, p01, p11))
        trace00 += e00 * a00 + e01 * a01
        trace01 += e00 * a01 + e01 * a11
        trace11 += e10 * a01 + e11 * a11
        shrinkages[U(own)], shrinkages[U(own + 1)], shrinkages[U(own + 2)], shrinkages[U(own + 3)] = e00, e01, e10, e11
        gains[U(own)], gains[U(own + 1)], gains[U(own + 2)], gains[U(own + 3)] = k00, k01, k01, k11
        product *= determinant
        if node & U(7) == 0 or node + U(1) == stop:
            log_determinant += compute_log(product)
            product = broadcast(1.0)
        for i in range(count):
            upper = k00 * matrix[U(first + i)] + k01 * matrix[U(second + i)]
            lower = k01 * matrix[U(first + i)] + k11 * matrix[U(second + i)]
            for j in range(i, count):
                position = pairs[U(table + i * count + j)]
                matrix[position] = matrix[position] - upper * matrix[U(first + j)] - lower * matrix[U(second + j)]
    gradients[factor, 0] += trace00
    gradients[factor, 1] += 2.0 * trace01
    gradients[factor, 3] += trace11
    return log_determinant


@inline
def eliminate_nodes(pattern: Pattern, work: Workspace) -> Lanes:
    """Reduce `work.matrix` to its trailing block, and return log det(I + Z'Z P).

    Each node's direct derivative of that determinant is added to `work.gradients`.
    """
    log_determinant = broadcast(0.0)
    for factor in range(len(pattern.widths)):
        width = np.int64(pattern.widths[factor])
        if width == 1:  # a constant width removes the loops over a block
            log_determinant += _eliminate_factor(pattern, factor, np.int64(1), work)
        elif width == 2:
            log_determinant += _eliminate_two_column_factor(pattern, factor, work)
        else:
            log_determinant += _eliminate_factor(pattern, factor, width, work)
    return log_determinant


@inline
def _store_inverse_rows(work: Workspace, width: int, panel: int, count: int, own: int) -> None:
    """Store a node's rows of the inverse, given B G in `work.products` and B G B' in `work.block`."""
    inverse, gains, block, products = work.inverse, work.gains, work.block, work.products
    for a in range(width):
        row = panel + a * (width + count)
        for i in range(count):
            total = broadcast(0.0)
            for b in range(width):
                total -= gains[U(own + a * width + b)] * products[U(b * count + i)]
            inverse[U(row + width + i)] = total
        for b in range(width):
            inverse[U(row + b)] = gains[U(own + a * width + b)]
        for c in range(width):
            total = broadcast(0.0)
            for b in range(width):
                total += gains[U(own + a * width + b)] * block[U(b * width + c)]
            for b in range(width):
                inverse[U(row + b)] += total * gains[U(own + c * width + b)]


@inline
def _differentiate_factor(pattern: Pattern, factor: int, width: int, work: Workspace, needs_all_rows: bool) -> None:
    nodes, pairs = pattern.nodes, pattern.pairs
    matrix, inverse, _, shrinkages, _, gradients, block, products, max_width = work
    stop = np.int64(pattern.factor_starts[factor + 1])
    for step in range(stop - np.int64(pattern.factor_starts[factor])):
        node = U(stop - 1 - step)
        panel = np.int64(nodes[node, PANEL_START])
        count = np.int64(nodes[node, NEIGHBOR_COUNT])
        table = np.int64(nodes[node, PAIRS_START])
        own = np.int64(nodes[node, FIRST_VARIABLE]) * max_width
        stride = width + count
        for a in range(width):
            row = panel + a * stride + width
            for i in range(count):
                total = broadcast(0.0)
                for j in range(count):
                    total += matrix[U(row + j)] * inverse[pairs[U(table + i * count + j)]]
                products[U(a * count + i)] = total
            for b in range(a + 1):
                total = broadcast(0.0)
                for i in range(count):
                    total += products[U(b * count + i)] * matrix[U(row + i)]
                block[U(a * width + b)] = block[U(b * width + a)] = total
        for a in range(width):
            for c in range(width):
                total = broadcast(0.0)
                for b in range(width):
                    total += shrinkages[U(own + a * width + b)] * block[U(b * width + c)]
                for b in range(width):
                    gradients[factor, U(a * width + b)] -= total * shrinkages[U(own + b * width + c)]
        if needs_all_rows or nodes[node, IS_NEIGHBOR]:
            _store_inverse_rows(work, width, panel, count, own)


@inline
def _differentiate_two_column_factor(pattern: Pattern, factor: int, work: Workspace, needs_all_rows: bool) -> None:
    """Do as `_differentiate_factor` for an intercept and a slope, with the blocks in registers."""
    nodes, pairs = pattern.nodes, pattern.pairs
    matrix, inverse, _, shrinkages, _, gradients, block, products, max_width = work
    total00 = total01 = total11 = broadcast(0.0)
    stop = np.int64(pattern.factor_starts[factor + 1])
    for step in range(stop - np.int64(pattern.factor_starts[factor])):
        node = U(stop - 1 - step)
        panel = np.int64(nodes[node, PANEL_START])
        count = np.int64(nodes[node, NEIGHBOR_COUNT])
        table = np.int64(nodes[node, PAIRS_START])
        own = np.int64(nodes[node, FIRST_VARIABLE]) * max_width
        first, second = panel + 2, panel + count + 4
        needs_rows = needs_all_rows or nodes[node, IS_NEIGHBOR] != 0
        c00 = c01 = c11 = broadcast(0.0)
        for i in range(count):
            upper = lower = broadcast(0.0)
            for j in range(count):
                entry = inverse[pairs[U(table + i * count + j)]]
                upper += entry * matrix[U(first + j)]
                lower += entry * matrix[U(second + j)]
            c00 += upper * matrix[U(first + i)]
            c01 += upper * matrix[U(second + i)]
            c11 += lower * matrix[U(second + i)]
            if needs_rows:
                products[U(i)], products[U(count + i)] = upper, lower
        e00, e01, e10, e11 = shrinkages[U(own)], shrinkages[U(own + 1)], shrinkages[U(own + 2)], shrinkages[U(own + 3)]
        term00, term01, term11 = transform_two_column_block((e00, e01, e10, e11), (c00, c01, c11))
        total00, total01, total11 = total00 + term00, total01 + term01, total11 + term11
        if needs_rows:
            block[0], block[1], block[2], block[3] = c00, c01, c01, c11
            _store_inverse_rows(work, np.int64(2), panel, count, own)
    gradients[factor, 0] -= total00
    gradients[factor, 1] -= 2.0 * total01
    gradients[factor, 3] -= total11


@inline
def differentiate_nodes(pattern: Pattern, work: Workspace, needs_all_rows: bool) -> None:
    """Complete `work.gradients`, given the objective's derivative in the trailing block of `work.inverse`.

    If that block is 0 and `needs_all_rows` is set, `work.inverse` receives the entries of inv(inv(P) + Z'Z).
    """
    for step in range(len(pattern.widths)):
        factor = len(pattern.widths) - 1 - step
        width = np.int64(pattern.widths[factor])
        if width == 1:
            _differentiate_factor(pattern, factor, np.int64(1), work, needs_all_rows)
        elif width == 2:
            _differentiate_two_column_factor(pattern, factor, work, needs_all_rows)
        else:
            _differentiate_factor(pattern, factor, width, work, needs_all_rows)


@inline
def solve_eliminated(pattern: Pattern, work: Workspace, solution: LaneArray, scaled_solution: LaneArray) -> None:
    """Solve (inv(P) + Z'Z) b = the single trailing column, after `eliminate_nodes`.

    `solution` (variable,) receives b, and `scaled_solution` receives inv(P) b, which is finite for a singular P.
    """
    nodes, variables = pattern.nodes, pattern.variables
    matrix, _, gains, shrinkages, _, _, _, products, max_width = work
    factor = len(pattern.widths) - 1
    for step in range(len(nodes)):
        node = len(nodes) - 1 - step
        if node < pattern.factor_starts[factor]:
            factor -= 1
        width = np.int64(pattern.widths[factor])
        count = np.int64(nodes[node, NEIGHBOR_COUNT])
        first = np.int64(nodes[node, FIRST_VARIABLE])
        for a in range(width):
            row = np.int64(nodes[node, PANEL_START]) + a * (width + count) + width
            total = matrix[U(row + count - 1)]
            for position in range(U(row), U(row + count - 1)):
                total -= matrix[position] * solution[variables[position]]
            products[a] = total
        for a in range(width):
            total = scaled_total = broadcast(0.0)
            for b in range(width):
                total += gains[U(first * max_width + a * width + b)] * products[b]
                scaled_total += shrinkages[U(first * max_width + a * width + b)] * products[b]
            solution[U(first + a)] = total
            scaled_solution[U(first + a)] = scaled_total

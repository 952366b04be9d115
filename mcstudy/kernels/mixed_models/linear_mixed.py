"""The profiled deviance of a linear mixed model, and its gradient, from sparse cross-products.

The covariance of y is sigma² (I + Z P Z'). The formulas are those of Bates, Mächler, Bolker and Walker (2015), Journal
of Statistical Software 67(1), with P in place of its Cholesky factor.
"""

import math
from typing import NamedTuple

import numpy as np

from mcstudy.kernels.compilation.jit import Array, FloatArray, IntArray, inline, kernel
from mcstudy.kernels.mixed_models.arithmetic import compute_log, sweep_pivot
from mcstudy.kernels.mixed_models.columns import ColumnTable, load_basis
from mcstudy.kernels.mixed_models.elimination import (
    allocate_workspace,
    differentiate_nodes,
    eliminate_nodes,
    set_covariances,
    store_gradient,
    sum_entries,
)
from mcstudy.kernels.mixed_models.lanes import LaneArray, Lanes, allocate_vector, broadcast, view_lanes
from mcstudy.kernels.mixed_models.sparsity import AssemblyPlan, Pattern

U = np.uint64


class AssemblyWorkspace(NamedTuple):
    """The arrays in which `assemble_products` processes one tile."""

    basis: FloatArray  # (column + 1, row, lane)
    factor: FloatArray  # (column, column, lane)
    matrix: FloatArray  # (position, lane)


@inline
def _reflect_classes(plan: AssemblyPlan, matrix: LaneArray) -> None:
    """Apply to each class of exchangeable levels the Householder reflection that puts its scaled mean first."""
    starts, positions = plan.reflection_starts, plan.reflection_positions
    for reflection in range(len(starts) - 1):
        start, stop = U(starts[reflection]), U(starts[reflection + 1])
        root = math.sqrt(stop - start)
        total = broadcast(0.0)
        for index in range(start, stop):
            total += matrix[positions[index]]
        shift = (total / root + matrix[positions[start]]) / (root + 1.0)
        for index in range(start, stop):
            matrix[positions[index]] -= shift
        matrix[positions[start]] = total / root


@kernel
def assemble_products(
    table: ColumnTable,
    first_columns: IntArray,
    work: AssemblyWorkspace,
    keeps_shared: bool,
    plan: AssemblyPlan,
    has_shared_random_products: bool,
    product_tiles: FloatArray,
    factor_tiles: FloatArray,
) -> None:
    """Orthonormalise the columns [Z, X, y] of `table`, and sum their products by level.

    `product_tiles` (tile, position, lane) receives the panels, and `factor_tiles` (tile, column, column, lane) the
    triangular factors of `load_basis`. The trailing block is the identity, and is not stored. If `keeps_shared`,
    `work` holds what an earlier call computed from the same shared columns. Otherwise its factor and matrix must be 0.
    """
    products = view_lanes(product_tiles)
    factors = view_lanes(factor_tiles)
    column_count = len(first_columns)
    basis, factor, matrix = view_lanes(work.basis), view_lanes(work.factor), view_lanes(work.matrix)
    for tile in range(len(products)):
        is_reused = keeps_shared or tile > 0
        load_basis(table, first_columns, tile, is_reused, basis, factor)
        start = plan.random_entry_count if is_reused and has_shared_random_products else 0
        sum_entries(plan, start, len(plan.entries), basis, basis, matrix)
        _reflect_classes(plan, matrix)
        for position in range(len(matrix)):
            products[tile, position] = matrix[position]
        for i in range(column_count):
            for j in range(column_count):
                factors[tile, i, j] = factor[i, j]


@inline
def sweep_trailing(block: LaneArray, df: Lanes, is_restricted: bool, swept: LaneArray) -> Lanes:
    """Sweep the flattened `block` on X into `swept`, and return its terms of the deviance."""
    size = len(swept)
    for i in range(size):
        for j in range(i, size):
            swept[i, j] = swept[j, i] = block[i * size + j]
    value = broadcast(0.0)
    for i in range(size - 1):
        if is_restricted:
            value += compute_log(swept[i, i])
        sweep_pivot(swept, i, swept[i, i])
    return value + df * compute_log(swept[size - 1, size - 1])


@inline
def differentiate_trailing(swept: LaneArray, df: Lanes, is_restricted: bool, block: LaneArray) -> None:
    """Write the derivative of `sweep_trailing` to the upper triangle of the flattened `block`."""
    size = len(swept)
    last = size - 1
    precision = df / swept[last, last]
    for i in range(last):
        for j in range(i, last):
            block[i * size + j] = precision * swept[last, i] * swept[last, j] + swept[i, j] * (1.0 * is_restricted)
        block[i * size + last] = precision * swept[last, i]
    block[last * size + last] = precision


@kernel
def evaluate_deviance(
    pattern: Pattern,
    locations: Array,
    units: FloatArray,
    product_tiles: FloatArray,
    df_tiles: FloatArray,
    is_restricted: bool,
    tiles: IntArray,
    point_count: int,
    point_tiles: FloatArray,
    result_tiles: FloatArray,
    swept_tiles: FloatArray,
) -> None:
    """Evaluate log det(V) + df log(RSS), plus log det(X' inv(V) X) if `is_restricted`, at the first points of `tiles`.

    Args:
        locations: See `set_covariances`.
        units: (parameter,). P is made of a point's parameters times these.
        df_tiles: (tile, lane).
        point_tiles: (tile, point, parameter, lane).
        result_tiles: (tile, point, parameter + 1, lane). Receives the gradient, and then the value.
        swept_tiles: (tile, point, trailing, trailing, lane). Receives [X y]' inv(V) [X y] swept on X.
    """
    products, dfs, points = view_lanes(product_tiles), view_lanes(df_tiles), view_lanes(point_tiles)
    results, swept_matrices = view_lanes(result_tiles), view_lanes(swept_tiles)
    work = allocate_workspace(pattern)
    matrix, inverse = work.matrix, work.inverse
    size = pattern.trailing_count
    start = pattern.trailing_start
    parameters = allocate_vector(len(units))
    for tile in tiles:
        for point in range(point_count):
            for i in range(len(units)):
                parameters[i] = points[tile, point, i] * units[i]
            set_covariances(parameters, locations, work)
            for position in range(start):
                matrix[position] = products[tile, position]
            for i in range(size):
                for j in range(i, size):
                    matrix[start + i * size + j] = broadcast(1.0 if i == j else 0.0)
            value = eliminate_nodes(pattern, work)
            value += sweep_trailing(matrix[start:], dfs[tile], is_restricted, swept_matrices[tile, point])
            differentiate_trailing(swept_matrices[tile, point], dfs[tile], is_restricted, inverse[start:])
            differentiate_nodes(pattern, work, False)
            store_gradient(work, locations, parameters)
            for i in range(len(units)):
                results[tile, point, i] = parameters[i] * units[i]
            results[tile, point, len(units)] = value

"""The profiled deviance of a linear mixed model whose only random term has two columns, such as (1 + x | subject).

No node has a neighbour, so the panels have one size and are only read. The operations are those of `evaluate_deviance`,
in the same order, without its index tables and with the number of trailing columns fixed at compilation.
"""

import math

import numpy as np

from mcstudy.kernels.compilation.jit import FloatArray, IntArray, inline, kernel
from mcstudy.kernels.mixed_models.arithmetic import compute_log
from mcstudy.kernels.mixed_models.elimination import Symmetric2x2, compute_two_column_gain, transform_two_column_block
from mcstudy.kernels.mixed_models.lanes import LaneArray, Lanes, allocate_matrix, allocate_vector, broadcast, view_lanes
from mcstudy.kernels.mixed_models.linear_mixed import differentiate_trailing, sweep_trailing

MAX_TRAILING_COUNT = 8  # each count is compiled separately, with unrolled loops
U = np.uint64
_ROOT_HALF = math.sqrt(0.5)


@inline
def _eliminate_panels(
    panels: LaneArray, size: int, covariance: Symmetric2x2, shrinkages: LaneArray, block: LaneArray
) -> tuple[Lanes, Symmetric2x2]:
    """Reduce the trailing `block`, store each node's E, and return log det(I + Z'Z P) and the sum of E A."""
    for i in range(size):
        for j in range(i, size):
            block[U(i * size + j)] = broadcast(1.0 if i == j else 0.0)
    log_determinant = trace00 = trace01 = trace11 = broadcast(0.0)
    product = broadcast(1.0)
    for node in range(len(shrinkages)):
        first = node * (2 * size + 4) + 2
        second = first + size + 2
        a00, a01, a11 = panels[U(first - 2)], panels[U(first - 1)], panels[U(second - 1)]
        determinant, shrinkage, (k00, k01, k11) = compute_two_column_gain((a00, a01, a11), covariance)
        e00, e01, e10, e11 = shrinkage
        shrinkages[node, 0], shrinkages[node, 1], shrinkages[node, 2], shrinkages[node, 3] = shrinkage
        trace00 += e00 * a00 + e01 * a01
        trace01 += e00 * a01 + e01 * a11
        trace11 += e10 * a01 + e11 * a11
        product *= determinant
        if node & 7 == 0 or node + 1 == len(shrinkages):  # one logarithm for several nodes, short of overflow
            log_determinant += compute_log(product)
            product = broadcast(1.0)
        for i in range(size):
            upper = k00 * panels[U(first + i)] + k01 * panels[U(second + i)]
            lower = k01 * panels[U(first + i)] + k11 * panels[U(second + i)]
            for j in range(size):
                if j >= i:  # constant loop bounds let LLVM unroll
                    position = U(i * size + j)
                    block[position] = block[position] - upper * panels[U(first + j)] - lower * panels[U(second + j)]
    return log_determinant, (trace00, trace01, trace11)


@inline
def _differentiate_panels(panels: LaneArray, size: int, shrinkages: LaneArray, derivative: LaneArray) -> Symmetric2x2:
    """Return the sum over nodes of E B G B' E', where G is the upper triangle of the flattened `derivative`."""
    total00 = total01 = total11 = broadcast(0.0)
    for step in range(len(shrinkages)):
        node = len(shrinkages) - 1 - step
        first = node * (2 * size + 4) + 2
        second = first + size + 2
        c00 = c01 = c11 = broadcast(0.0)
        for i in range(size):
            upper = lower = broadcast(0.0)
            for j in range(size):
                entry = derivative[U(min(i, j) * size + max(i, j))]
                upper += entry * panels[U(first + j)]
                lower += entry * panels[U(second + j)]
            c00 += upper * panels[U(first + i)]
            c01 += upper * panels[U(second + i)]
            c11 += lower * panels[U(second + i)]
        shrinkage = shrinkages[U(node), 0], shrinkages[U(node), 1], shrinkages[U(node), 2], shrinkages[U(node), 3]
        term00, term01, term11 = transform_two_column_block(shrinkage, (c00, c01, c11))
        total00, total01, total11 = total00 + term00, total01 + term01, total11 + term11
    return total00, total01, total11


@kernel
def evaluate_random_slope_deviance(
    trailing_columns: tuple[int, ...],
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
    """Do as `evaluate_deviance`. Only the length of `trailing_columns` is used, which is part of its type."""
    products, dfs, points = view_lanes(product_tiles), view_lanes(df_tiles), view_lanes(point_tiles)
    results, swept_matrices = view_lanes(result_tiles), view_lanes(swept_tiles)
    size = len(trailing_columns)
    shrinkages = allocate_matrix(products.shape[1] // (2 * size + 4), 4)
    block = allocate_vector(size * size)
    for tile in tiles:
        panels = products[tile]
        for point in range(point_count):
            covariance = (
                points[tile, point, 0] * units[0],
                points[tile, point, 1] * units[1] * _ROOT_HALF,
                points[tile, point, 2] * units[2],
            )
            value, traces = _eliminate_panels(panels, size, covariance, shrinkages, block)
            swept = swept_matrices[tile, point]
            results[tile, point, 3] = value + sweep_trailing(block, dfs[tile], is_restricted, swept)
            differentiate_trailing(swept, dfs[tile], is_restricted, block)
            totals = _differentiate_panels(panels, size, shrinkages, block)
            results[tile, point, 0] = (traces[0] - totals[0]) * units[0]
            results[tile, point, 1] = 2.0 * (traces[1] - totals[1]) * _ROOT_HALF * units[1]
            results[tile, point, 2] = (traces[2] - totals[2]) * units[2]

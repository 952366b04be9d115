"""Read columns of data into tiles, and orthonormalise them.

Every model is fitted in an orthonormal basis of its columns. That makes the results independent of the columns' origins
and units, detects rank deficiency, and puts all parameters on one scale for the optimisers.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mcstudy.kernels.compilation.jit import Array, FloatArray, IntArray, as_readonly_float_array, inline, kernel
from mcstudy.kernels.mixed_models.arithmetic import add_multiple, compute_dot, fill_diagonal
from mcstudy.kernels.mixed_models.lanes import (
    LANE_COUNT,
    LaneArray,
    allocate_matrix,
    allocate_tiles,
    broadcast,
    count_tiles,
    load_lanes,
    select,
    view_lanes,
)

_PART_COUNT = 6  # arrays that a kernel receives; a fixed number, so that it compiles once
_EMPTY_PART = as_readonly_float_array(np.empty((0, 0, 0)))


class ColumnTable(NamedTuple):
    """Columns of equal length, as kernels read them."""

    parts: tuple[FloatArray, ...]  # each (column, row, replicate); the first is (column, row, 1), for shared columns
    locations: IntArray  # (column, 2): the part, and the index within it
    has_mask: bool  # if set, the last column is 1 in the observed rows and 0 in the others


def build_column_table(columns: Sequence[FloatArray], observed: Array | None) -> ColumnTable:
    """Collect `columns` and the mask `observed`, each shaped (row, replicate) or (row, 1), with few copies."""
    members: list[list[Array]] = [[] for _ in range(_PART_COUNT)]
    locations = []
    part = 0
    for column in columns if observed is None else [*columns, observed]:
        is_shared = column.shape[1] == 1
        part = part if is_shared else min(part + 1, _PART_COUNT - 1)
        index = 0 if is_shared else part
        locations.append((index, len(members[index])))
        members[index].append(column)
    parts = tuple(
        as_readonly_float_array(arrays[0][None] if len(arrays) == 1 else arrays) if arrays else _EMPTY_PART
        for arrays in members
    )
    return ColumnTable(parts, np.array(locations, np.int64).reshape(-1, 2), observed is not None)


@inline
def _read_column(table: ColumnTable, column: int, tile: int, output: LaneArray) -> None:
    part = table.parts[table.locations[column, 0]]
    index = table.locations[column, 1]
    _, row_count, replicate_count = part.shape
    start = tile * LANE_COUNT
    if replicate_count == 1:
        for row in range(row_count):
            output[row] = broadcast(part[index, row, 0])
    elif start + LANE_COUNT <= replicate_count:
        for row in range(row_count):
            output[row] = load_lanes(part, (index, row, start))
    else:
        padded = np.empty(LANE_COUNT)  # lanes past the end repeat the last replicate
        for row in range(row_count):
            for lane in range(LANE_COUNT):
                padded[lane] = part[index, row, min(start + lane, replicate_count - 1)]
            output[row] = load_lanes(padded, (0,))


@inline
def load_basis(
    table: ColumnTable, first_columns: IntArray, tile: int, keeps_shared: bool, basis: LaneArray, factors: LaneArray
) -> None:
    """Read one tile of `table` into `basis` (column, row), and apply modified Gram-Schmidt.

    Column j is made orthonormal to the columns from `first_columns[j]` to j - 1, or is only read if that is negative.
    `factors` (column, column) receives the upper triangle of R in X = QR. Unobserved rows become 0, and the mask is
    left in the last row of `basis`. If `keeps_shared`, `basis` and `factors` keep the last call's shared columns.
    """
    column_count = len(first_columns)
    row_count = basis.shape[1]
    is_reusable = False
    for step in range(0 if table.has_mask else 1, column_count + 1):
        column = step - 1 if step else column_count
        first = first_columns[column] if step else -1
        is_reusable = (is_reusable or first < 0 or first == column) and table.locations[column, 0] == 0
        if is_reusable and keeps_shared and not table.has_mask:
            continue
        values = basis[column]
        _read_column(table, column, tile, values)
        if table.has_mask:
            for row in range(row_count):
                values[row] = select(basis[column_count, row] > 0.0, values[row], 0.0)
        if first < 0:
            continue
        for other in range(first, column):
            factors[other, column] = compute_dot(basis[other], values)
            add_multiple(values, -factors[other, column], basis[other])
        norm = math.sqrt(compute_dot(values, values))
        factors[column, column] = norm
        scale = select(norm == 0.0, 0.0, 1.0 / norm)
        for row in range(row_count):
            values[row] *= scale


@kernel
def _store_bases(
    table: ColumnTable, first_columns: IntArray, row_count: int, basis_tiles: FloatArray, factor_tiles: FloatArray
) -> None:
    bases = view_lanes(basis_tiles)
    factors = view_lanes(factor_tiles)
    tile_count, column_count, stored_row_count = bases.shape
    basis = allocate_matrix(column_count + 1, row_count)
    factor = allocate_matrix(column_count, column_count)
    fill_diagonal(factor, 0.0)
    for tile in range(tile_count):
        load_basis(table, first_columns, tile, tile > 0, basis, factor)
        for column in range(column_count):
            for row in range(stored_row_count):
                bases[tile, column, row] = basis[column, row]
            for other in range(column_count):
                factors[tile, column, other] = factor[column, other]


class Basis(NamedTuple):
    """The QR decomposition of columns."""

    values: FloatArray  # Q, as (tile, column, row, lane); a single tile if all replicates share it
    factors: FloatArray  # R, as (tile, column, column, lane)


def compute_basis(
    columns: Sequence[FloatArray],
    first_columns: Sequence[int],
    observed: Array | None,
    shape: tuple[int, ...],
    stores_values: bool = True,
) -> Basis:
    """Tile `columns` of a sample shaped `shape` (row, replicate). See `load_basis` for `first_columns`."""
    row_count, replicate_count = shape
    table = build_column_table(columns, observed)
    tile_count = count_tiles(replicate_count)
    stored_count = tile_count if table.locations[:, 0].any() else 1
    values = allocate_tiles(stored_count, len(columns), row_count if stores_values else 0)
    factors = allocate_tiles(stored_count, len(columns), len(columns))
    _store_bases(table, np.array(first_columns, np.int64), row_count, values, factors)
    return Basis(values, np.broadcast_to(factors, (tile_count, *factors.shape[1:])))


@inline
def get_tile(bases: LaneArray, tile: int) -> LaneArray:
    """Return `tile` of `Basis.values`, viewed as lanes."""
    return bases[min(tile, len(bases) - 1)]

"""Compute a linear mixed model's cross-products in a workspace that consecutive blocks reuse.

A block of large samples is a single tile. A new workspace for each would cost a page fault for every 64 values of a
column, and would repeat the orthonormalisation of the shared columns.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mcstudy.estimators.regression_models.random_structure import RandomStructure
from mcstudy.kernels.compilation.jit import FloatArray, IntArray
from mcstudy.kernels.mixed_models.columns import ColumnTable
from mcstudy.kernels.mixed_models.lanes import allocate_tiles
from mcstudy.kernels.mixed_models.linear_mixed import AssemblyWorkspace, assemble_products

_MAX_CACHED_BYTES = 2**28  # the workspace stays allocated after a study


class _CacheEntry(NamedTuple):
    """A workspace, and everything that determines its shared columns and their products."""

    workspace: AssemblyWorkspace
    structure: RandomStructure
    locations: IntArray
    shared_columns: FloatArray

    def matches_table(self, table: ColumnTable, structure: RandomStructure) -> bool:
        return (
            self.structure is structure
            and np.array_equal(self.locations, table.locations)  # which include a mask's
            and np.array_equal(self.shared_columns, table.parts[0])
        )


# The last entry. A caller removes it while it is in use, so that threads never share a workspace.
_cache: dict[str, _CacheEntry] = {}


def compute_cross_products(
    table: ColumnTable,
    first_columns: Sequence[int],
    structure: RandomStructure,
    has_shared_products: bool,
    row_count: int,
    tile_count: int,
) -> tuple[FloatArray, FloatArray]:
    """Return the product tiles and the factor tiles of `assemble_products`, for the columns [Z, X, y] of `table`."""
    column_count = len(first_columns)
    position_count = structure.pattern.trailing_start
    entry = _cache.pop("last", None)
    if entry is not None and not entry.matches_table(table, structure):
        entry = None  # freed before its replacement is allocated
    is_cached = entry is not None
    if entry is None:
        workspace = AssemblyWorkspace(
            basis=allocate_tiles(column_count + 1, row_count),
            factor=allocate_tiles(column_count, column_count, fill=0.0),
            matrix=allocate_tiles(position_count, fill=0.0),
        )
        entry = _CacheEntry(workspace, structure, table.locations, table.parts[0].copy())
    tiles = allocate_tiles(tile_count, position_count), allocate_tiles(tile_count, column_count, column_count)
    assemble_products(
        table, np.array(first_columns), entry.workspace, is_cached, structure.plan, has_shared_products, *tiles
    )
    if tile_count and sum(array.nbytes for array in entry.workspace) <= _MAX_CACHED_BYTES:
        _cache["last"] = entry
    return tiles

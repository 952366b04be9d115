"""Add random intercepts and slopes to a linear predictor."""

import numpy as np

from mcstudy.kernels.compilation.intrinsics import fma
from mcstudy.kernels.compilation.jit import FloatArray, IntArray, as_readonly_float_array, kernel


@kernel
def _add_products(total: FloatArray, groups: IntArray, effects: FloatArray, column: FloatArray) -> None:
    row_count, replicate_count = total.shape
    for i in range(row_count):
        row = total[i]
        effect = effects[groups[i]]
        if column.shape[1] == 1:
            value = column[i, 0]
            for r in range(replicate_count):
                row[r] = fma(effect[r], value, row[r])
        else:
            values = column[i]
            for r in range(replicate_count):
                row[r] = fma(effect[r], values[r], row[r])


def add_group_effects(total: FloatArray, groups: IntArray, effects: FloatArray, column: FloatArray) -> None:
    """Add `effects[groups] × column` to `total` (row, replicate), in place.

    `groups` is shaped (row,), `effects` (group, replicate), and `column` (row, replicate) or (row, 1).
    """
    row_count, replicate_count = total.shape
    has_valid_shapes = column.shape in (total.shape, (row_count, 1)) and effects.shape[1] == replicate_count
    if not (has_valid_shapes and groups.shape == (row_count,) and 0 <= groups.min() <= groups.max() < len(effects)):
        raise ValueError(f"groups, effects {effects.shape} and column {column.shape} do not match total {total.shape}")
    _add_products(total, np.array(groups, np.int64), as_readonly_float_array(effects), as_readonly_float_array(column))

"""Draw a block of replicates from a compiled per-replicate design."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mcstudy.kernels.compilation.jit import Array, IntArray
from mcstudy.model.compiled.block_loop import Rows
from mcstudy.model.compiled.function import CompiledFunction, is_close, select_verified_indices

type Arrays = dict[str, Array]


def draw_compiled_groups(
    function: CompiledFunction,
    arguments: Mapping[str, Any],
    varying: Mapping[str, Array],
    states: Array,
    start: int,
    draw_uncompiled: Callable[[IntArray], list[Arrays]],
) -> list[tuple[IntArray, Arrays]]:
    """Return the indices of each group of replicates with equal shapes, and its arrays shaped (..., replicate).

    Args:
        function: The design.
        arguments: The arguments that all replicates share.
        varying: The arguments that have a prior, each shaped (replicate,).
        states: The generator's state in each replicate, shaped (word, replicate).
        start: The index of the first replicate in its cell.
        draw_uncompiled: Draws the replicates at some indices in the interpreter.
    """
    all_arguments = {**arguments, **{name: Rows(values) for name, values in varying.items()}}
    groups = []
    program, results = function.run_block(start, states.shape[1], all_arguments, states)
    for indices, items, _ in results:
        if not items or None in items or any(item.site is not None for item in items.values()):
            # The interpreter raises the design's error, or reports that it did not return a dict of arrays.
            with program.interpret_kernels():
                replicates = draw_uncompiled(indices)
            for index, arrays in zip(indices, replicates, strict=True):
                groups.append((np.array([index]), {name: values[..., None] for name, values in arrays.items()}))
            continue
        rows = {str(name): item.values for name, item in items.items()}
        for position, index in enumerate(select_verified_indices(start, indices)):
            (expected,) = draw_uncompiled(np.array([index]))
            for name in rows | expected:
                if name not in rows or name not in expected or not is_close(rows[name][position], expected[name]):
                    raise function.build_mismatch_error(start + index, f"its array '{name}' differs")
        groups.append((indices, {name: np.moveaxis(values, 0, -1) for name, values in rows.items()}))
    return groups

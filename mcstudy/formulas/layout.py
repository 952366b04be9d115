"""The rows of a sample: one for each combination of the indices, with the variables that all replicates share."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mcstudy.errors import InputError
from mcstudy.formulas.array_expressions import ArrayExpression
from mcstudy.formulas.columns import compute_group_codes
from mcstudy.formulas.model import FormulaModel
from mcstudy.formulas.variables import DiscreteVariable
from mcstudy.kernels.compilation.jit import Array, IntArray
from mcstudy.kernels.sampling.streams import check_size

type Size = int | tuple[int, ...]


def count_rows(model: FormulaModel, values: Mapping[str, Any]) -> int:
    """Return the number of rows in a cell with the parameter `values`, without building them."""
    *outer_sizes, last_size = (values[name] for name in model.size_names)
    if not isinstance(last_size, tuple):
        return math.prod(outer_sizes) * last_size
    if len(last_size) > outer_sizes[-1]:
        raise InputError(
            f"{model.size_names[-1]} must have at most {model.size_names[-2]} = {outer_sizes[-1]} values, "
            f"got {len(last_size)}."
        )
    cycle_count, remainder = divmod(outer_sizes[-1], len(last_size))
    return math.prod(outer_sizes[:-1]) * (cycle_count * sum(last_size) + sum(last_size[:remainder]))


def rank_within(groups: IntArray) -> IntArray:
    """Return each element's position among the earlier elements of `groups` that equal it, from 0."""
    order = np.argsort(groups, kind="stable")
    ranks = np.empty(len(groups), np.int64)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks


def _build_indices(sizes: Sequence[Size]) -> list[IntArray]:
    """Return each index's values, shaped (row,). The last index varies fastest."""
    *leading_sizes, last_size = sizes
    outer_sizes = [size for size in leading_sizes if isinstance(size, int)]
    outer = np.indices(outer_sizes).reshape(len(outer_sizes), math.prod(outer_sizes))
    counts = np.array(last_size)[outer[-1] % len(last_size)] if isinstance(last_size, tuple) else last_size
    counts = np.broadcast_to(counts, outer.shape[1])
    last = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    return [*np.repeat(outer, counts, axis=1), last]


class Layout:
    """The indices and the variables that are allocated in rotation.

    Attributes:
        arrays: Those variables, each shaped (row, 1).
    """

    def __init__(self, model: FormulaModel, sizes: Sequence[Size]) -> None:
        indices = _build_indices(sizes)
        self.row_count = len(indices[0])
        self.arrays: dict[str, Array] = {
            name: index[:, None] for name, index in zip(model.index, indices, strict=False)
        }
        self._index = model.index
        self._crossed_names = {
            name for name in model.index for part in model.formula.random_parts if {*part.group} == {name}
        }
        self._unit_codes: dict[tuple[str, ...] | None, IntArray] = {None: np.arange(self.row_count)}
        rotated = {
            name: variable
            for name, variable in model.variables.items()
            if isinstance(variable, DiscreteVariable) and variable.probabilities is None
        }
        allocated: dict[str, DiscreteVariable] = {}
        for name in sorted(rotated, key=lambda name: len(rotated[name].per or model.index)):
            self._allocate(name, rotated[name], allocated)
            allocated[name] = rotated[name]

    def get_unit_codes(self, per: tuple[str, ...] | None) -> IntArray:
        """Return each row's unit, from 0: its combination of the indices `per`, or the row itself if `per` is None."""
        if per not in self._unit_codes:
            self._unit_codes[per] = compute_group_codes(per or (), self.arrays, self.row_count)
        return self._unit_codes[per]

    def _allocate(self, name: str, variable: DiscreteVariable, allocated: Mapping[str, DiscreteVariable]) -> None:
        """Rotate the values within each combination of the `allocated` variables, which crosses it with them."""
        per = variable.per or self._index
        coarser = {
            other_name: other for other_name, other in allocated.items() if {*(other.per or self._index)} <= {*per}
        }
        has_inner_strata = any(other.per and per[0] not in other.per for other in coarser.values())
        if len(self._crossed_names.intersection(per)) > 1 or has_inner_strata:
            positions = self._compute_latin_square_positions(variable, coarser)
        else:
            positions, _ = self._rank_units(variable.per, list(coarser))
        self.arrays[name] = np.array(variable.values)[positions % len(variable.values), None]

    def _rank_units(self, per: tuple[str, ...] | None, stratum_names: Sequence[str]) -> tuple[IntArray, IntArray]:
        """Return the rank of each row's unit within its combination of `stratum_names`, and that combination's code."""
        units = self.get_unit_codes(per)
        row_strata = compute_group_codes(stratum_names, self.arrays, self.row_count)
        strata = np.empty(units.max() + 1, np.int64)
        strata[units] = row_strata
        return rank_within(strata)[units], row_strata

    def _compute_latin_square_positions(
        self, variable: DiscreteVariable, coarser: Mapping[str, DiscreteVariable]
    ) -> IntArray:
        """Return each row's position in a rotation that advances along every index of `variable`.

        In row order, a rotation would be constant within an item whenever the number of values divides the number
        of items, and constant within a subject whenever each period is a stratum.
        """
        positions = np.zeros(self.row_count, np.int64)
        for index_name in variable.per or self._index:
            stratum_names = [name for name, other in coarser.items() if other.per == (index_name,)]
            ranks, strata = self._rank_units((index_name,), stratum_names)
            positions += ranks + strata
        return positions // math.prod(len(other.values) for other in coarser.values() if other.per == variable.per)


@functools.lru_cache(maxsize=8)
def _build_layout(model: FormulaModel, sizes: tuple[Size, ...]) -> Layout:
    return Layout(model, sizes)


def get_layout(model: FormulaModel, values: Mapping[str, Any]) -> Layout:
    """Return the cached layout of a cell with the parameter `values`."""
    check_size(count_rows(model, values) * len(model.array_names))
    return _build_layout(model, tuple(values[name] for name in model.size_names))


def evaluate_on_rows(expression: ArrayExpression, operands: Mapping[str, Any], row_count: int) -> Array:
    """Evaluate `expression` as (row, replicate) or (row, 1), even if its `operands` are only parameters."""
    for name in expression.names:
        if not isinstance(operands[name], int | float | np.ndarray):
            raise InputError(f'"{expression.text:.60}" uses {name}, which is {operands[name]!r:.40} and not a number.')
    values = expression.evaluate(operands)
    return values if values.ndim == 2 else np.broadcast_to(values, (row_count, values.size))


def build_shared_arrays(model: FormulaModel, values: Mapping[str, Any]) -> dict[str, Array]:
    """Return the indices and the variables that involve no draw, in a cell with the parameter `values`."""
    layout = get_layout(model, values)
    arrays = dict(layout.arrays)
    for name, variable in model.variables.items():
        if isinstance(variable, ArrayExpression) and name not in model.drawn_names:
            arrays[name] = evaluate_on_rows(variable, {**values, **arrays}, layout.row_count)
    return arrays

"""Infer from pilot data the indices, sizes and variables that a study does not declare."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mcstudy.errors import InputError
from mcstudy.formulas.columns import compute_group_codes, format_level
from mcstudy.formulas.layout import rank_within
from mcstudy.formulas.observed import ObservedData
from mcstudy.formulas.settings import ModelSettings
from mcstudy.formulas.syntax import Formula
from mcstudy.kernels.compilation.jit import Array, IntArray

_MAX_DISCRETE_VALUES = 10  # a covariate with more distinct values is taken to be continuous


@dataclass(frozen=True)
class PilotLayout:
    """The indices of a simulated study that resembles a pilot.

    Attributes:
        codes: Each pilot row's value of each index that the pilot determines, shaped (row, 1).
        sizes: The size parameter of each of those indices.
        position_index: The last index, if it is not a column and so numbers the rows within the others.
    """

    index: tuple[str, ...]
    codes: dict[str, Array]
    sizes: dict[str, int]
    position_index: str | None


def _is_constant_within(values: Array, groups: IntArray) -> bool:
    representatives = np.empty(groups.max() + 1)
    representatives[groups] = values
    return bool((representatives[groups] == values).all())


def _validate_crossed(formula: Formula, codes: Mapping[str, IntArray]) -> None:
    """Reject a grouping variable that the formula crosses with another, although the pilot's labels are nested."""
    for inner, outer in itertools.permutations(codes, 2):
        is_nested = _is_constant_within(codes[outer], codes[inner])
        if is_nested and any(inner in part.group and outer not in part.group for part in formula.random_parts):
            raise InputError(
                f"model.data: each {inner} occurs in only one {outer}, but the simulated layout would cross them. "
                f"Write the nesting in the formula, as in (1 | {outer}/{inner})."
            )


def infer_layout(settings: ModelSettings, data: ObservedData) -> PilotLayout:
    """Return the study's indices or else the pilot's grouping variables, with the pilot's mean sizes."""
    row_count = len(data.arrays[settings.formula.outcome])
    index = settings.index or tuple(name for name in settings.formula.group_names if name not in settings.variables)
    if not index:
        return PilotLayout((), {}, {"n": row_count}, None)
    labels = {name: compute_group_codes([name], data.arrays, row_count) for name in index if name in data.arrays}
    _validate_crossed(settings.formula, labels)
    codes: dict[str, Array] = {}
    sizes = {}
    for name, values in labels.items():
        parents = compute_group_codes(
            [other for other in codes if _is_constant_within(labels[other], values)], data.arrays, row_count
        )
        label_parents = np.empty(values.max() + 1, np.int64)
        label_parents[values] = parents
        codes[name] = rank_within(label_parents)[values, None]
        sizes[f"n_{name}"] = round(len(label_parents) / (parents.max() + 1))
    cells = compute_group_codes(list(labels), data.arrays, row_count)
    if not settings.index and cells.max() + 1 < row_count:
        index = (*index, "row_number" if "row" in data.arrays else "row")
    if index[-1] in labels or len(labels) < len(index) - 1:
        return PilotLayout(index, codes, sizes, None)
    codes[index[-1]] = rank_within(cells)[:, None]
    sizes[f"n_{index[-1]}"] = round(row_count / (cells.max() + 1))
    return PilotLayout(index, codes, sizes, index[-1])


def _find_units(values: Array, layout: PilotLayout) -> tuple[Sequence[str], Array]:
    """Return the fewest indices within which `values` (row,) is constant, and its value in each of their units."""
    for count in range(1, len(layout.index)):
        for per in itertools.combinations(layout.codes, count):
            units = compute_group_codes(per, layout.codes, len(values))
            if units.max() + 1 < len(values) and _is_constant_within(values, units):
                return per, values[np.unique(units, return_index=True)[1]]
    return (), values


def round_estimate(value: float) -> float:
    """Round `value` so that machines whose fits differ in the last digits still simulate the same cell."""
    return float(f"{value:.5g}") + 0.0


def infer_variable(name: str, formula: Formula, data: ObservedData, layout: PilotLayout) -> dict[str, Any]:
    """Return the declaration of a variable that is distributed like the pilot's variable `name`."""
    per, values = _find_units(data.arrays[name][:, 0], layout)
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) < 2:
        return {"values": [float(distinct[0])] * 2}
    table: dict[str, Any] = {"per": list(per)} if per else {}
    factors = [factor for factor in formula.factors if name in factor.expression.names]
    is_balanced = counts.max() - counts.min() <= 1
    probabilities = {} if is_balanced else {"probabilities": (counts / counts.sum()).tolist()}
    if name in data.levels:
        return {"levels": data.levels[name]} | probabilities | table
    if any(factor.is_categorical and factor.expression.is_name for factor in factors):
        return {"levels": list(map(format_level, distinct))} | probabilities | table
    if per == (layout.position_index,):
        return {"values": values.tolist()} | table
    # A transformation, an offset or a number of trials may be undefined outside the pilot's values.
    is_transformed = any(name in expression.names for expression in (*formula.offsets, *filter(None, [formula.trials])))
    is_transformed |= any("(" in factor.expression.text for factor in factors)
    is_repeated = is_balanced and counts.min() > 1
    if len(distinct) > _MAX_DISCRETE_VALUES and not (is_transformed or is_repeated):
        return {"mean": round_estimate(values.mean()), "sd": round_estimate(values.std(ddof=1))} | table
    drawn = {} if is_repeated else {"probabilities": (counts / counts.sum()).tolist()}
    return {"values": distinct.tolist()} | drawn | table

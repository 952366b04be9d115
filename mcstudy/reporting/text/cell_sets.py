"""Describe a subset of a study's cells by its size and by the parameter values that its members share."""

from collections.abc import Hashable
from typing import NamedTuple

import pandas as pd

from mcstudy.formatting import format_key_value, format_list
from mcstudy.reporting.result_frame import ResultFrame, describe_key, describe_row, is_numeric

_MAX_MATCHING_PROPORTION = 0.6  # a condition is informative if it matches at most this proportion, or only the subset
_MAX_CONDITIONS = 3
_MAX_LISTED_VALUES = 3
_MIN_CELLS_FOR_MODE = 20
_MIN_MODE_PROPORTION = 0.85


class _Condition(NamedTuple):
    text: str
    mask: pd.Series  # the rows that satisfy it


def format_cell_location(rows: ResultFrame, row_label: Hashable) -> str:
    """Format the clause " at n = 10" for the row with index `row_label`. It is empty if no parameter varies."""
    return f" at {describe_row(rows.frame.loc[row_label], rows.parameters)}" if rows.parameters else ""


def format_cell_count(count: int, total: int) -> str:
    """Format the clause " in 2 of 6 cells". It is empty if there is only one cell."""
    if count == total:
        return {1: "", 2: " in both cells"}.get(total, f" in all {total:,} cells")
    return f" in {count:,} of {total:,} cells"


def _find_condition(rows: ResultFrame, parameter: str, mask: pd.Series) -> _Condition | None:
    """Return a short condition on `parameter` that every row in `mask` satisfies, or None if there is none."""
    column = rows[parameter]
    values = column[mask].drop_duplicates()
    name = format_key_value(parameter)
    if len(values) == 1:
        return _Condition(text=describe_key(parameter, values.iloc[0]), mask=column.isin(values))
    if not is_numeric(column):
        if len(values) > _MAX_LISTED_VALUES:
            return None
        alternatives = format_list(map(format_key_value, values), conjunction="or")
        return _Condition(text=f"{name} = {alternatives}", mask=column.isin(values))
    low, high = values.min(), values.max()
    if low == column.min():
        text = f"{name} ≤ {high:g}"
    elif high == column.max():
        text = f"{name} ≥ {low:g}"
    else:
        text = f"{name} from {low:g} to {high:g}"
    return _Condition(text=text, mask=column.between(low, high))


def _describe_modal_value(rows: ResultFrame, mask: pd.Series) -> str:
    """Name a value that most rows in `mask` share. A large subset has false positives, so no condition fits it all."""
    if mask.sum() >= _MIN_CELLS_FOR_MODE:
        for parameter in rows.parameters:
            proportions = rows[parameter][mask].value_counts(normalize=True, dropna=False)
            overall_proportion = rows[parameter].isin(proportions.index[:1]).mean()
            if proportions.iloc[0] >= _MIN_MODE_PROPORTION and overall_proportion <= _MAX_MATCHING_PROPORTION:
                return f" (mostly with {describe_key(parameter, proportions.index[0])})"
    return ""


def describe_shared_conditions(rows: ResultFrame, mask: pd.Series) -> str:
    """Format a clause such as " (those with n ≤ 15)" that distinguishes the rows in `mask`, or an empty string.

    The most selective condition comes first. "those with" means that exactly these rows satisfy the conditions, and
    "all with" that others do too.
    """
    conditions = [condition for name in rows.parameters if (condition := _find_condition(rows, name, mask))]
    texts: list[str] = []
    matching = pd.Series(True, index=mask.index)
    for condition in sorted(conditions, key=lambda condition: condition.mask.sum()):
        narrowed = matching & condition.mask
        is_informative = narrowed.sum() <= _MAX_MATCHING_PROPORTION * matching.sum() or narrowed.sum() == mask.sum()
        if narrowed.sum() < matching.sum() and is_informative and len(texts) < _MAX_CONDITIONS:
            texts.append(condition.text)
            matching = narrowed
    if not texts or mask.sum() == 1:
        return _describe_modal_value(rows, mask)
    return f" ({'those' if matching.sum() == mask.sum() else 'all'} with {format_list(texts)})"

"""The columns that identify a cell in the stored tables."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from mcstudy.formatting import format_value
from mcstudy.scoring.histogram_measures import HISTOGRAM_MEASURES
from mcstudy.scoring.measures import VerdictCriteria, compute_summary_measures
from mcstudy.scoring.tallies import LAYOUTS
from mcstudy.study.grid import Cell

_RESERVED_COLUMNS = {
    *("key", "cell", "method", "scale", "estimand", "against", "level", "alpha", "replicates", "failed", "complete"),
    *compute_summary_measures(np.zeros((0, LAYOUTS["summary"].size)), np.zeros(0), VerdictCriteria()),
    *HISTOGRAM_MEASURES,
}


def get_parameter_column(parameter: str) -> str:
    """Return the column name of `parameter`, which has the prefix `param_` if the summary table reserves its name."""
    return f"param_{parameter}" if parameter in _RESERVED_COLUMNS else parameter


def join_columns(key_columns: Mapping[str, Any], value_columns: dict[str, Any]) -> dict[str, Any]:
    """Return `key_columns` followed by `value_columns`, prefixing `param_` to a key column whose name is in both."""
    renamed = {f"param_{name}" if name in value_columns else name: values for name, values in key_columns.items()}
    return renamed | value_columns


def _build_parameter_column(values: list[Any]) -> pa.Array:
    """Convert `values` to the first of boolean, int64, float64 and string that holds them all. None becomes null."""
    types = set(map(type, values)) - {type(None)}
    if types == {bool} or (types == {int} and all(abs(value or 0) < 2**63 for value in values)):
        return pa.array(values)
    if types <= {int, float}:
        return pa.array([None if value is None else float(value) for value in values], pa.float64())
    # Most cells share their value objects, so format each object once.
    values_by_id = {id(value): value for value in values if value is not None}
    texts_by_id = {object_id: format_value(value) for object_id, value in values_by_id.items()}
    return pa.array([texts_by_id.get(id(value)) for value in values], pa.string())


def build_cell_table(parameter_names: Sequence[str], cells: Sequence[Cell], replicate_counts: list[int]) -> pa.Table:
    """Build cells.parquet: for each cell its number from 1, its parameters, its storage key and its replicate count."""
    parameter_columns = {
        get_parameter_column(name): _build_parameter_column([cell.values.get(name) for cell in cells])
        for name in parameter_names
    }
    return pa.table(
        {
            "cell": np.arange(1, len(cells) + 1),
            **parameter_columns,
            "key": pa.array([cell.key for cell in cells], pa.string()),
            "replicates": replicate_counts,
        }
    )

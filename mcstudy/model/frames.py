"""Convert between a pandas DataFrame in users' code and the arrays of one replicate."""

import sys
from collections.abc import Mapping
from typing import Any, TypeIs

import numpy as np
lazy import pandas as pd

from mcstudy.errors import InputError
from mcstudy.kernels.compilation.jit import Array


def is_frame(value: object) -> TypeIs[pd.DataFrame]:
    """Return whether `value` is a DataFrame, without importing pandas."""
    return "pandas" in sys.modules and isinstance(value, pd.DataFrame)


def normalize_frame(frame: pd.DataFrame, description: str) -> pd.DataFrame:
    """Return `frame` with the named levels of its index as columns. `description` begins an error message."""
    if levels := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(levels)
    names = frame.columns.tolist()
    if len(set(names)) < len(names) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{description} must have distinct strings as its column names, got {names!r:.80}.")
    return frame


def convert_frame_to_arrays(frame: pd.DataFrame, design_name: str) -> dict[str, Array]:
    """Return an array for each column of the `frame` that a design returned."""
    columns = normalize_frame(frame, f"The DataFrame of design '{design_name}'")
    return {str(name): _convert_column(column) for name, column in columns.items()}


def _convert_column(column: pd.Series) -> Array:
    values = column.to_numpy()
    if values.dtype != object:
        return values
    kind = pd.api.types.infer_dtype(values, skipna=True)
    if kind == "string":
        return values if pd.isna(values).any() else values.astype(str)
    if kind in ("boolean", "integer", "floating", "mixed-integer-float"):
        return column.to_numpy(float, na_value=np.nan)
    return values


def build_frame(columns: Mapping[str, Any], dtypes: Mapping[str, Any]) -> pd.DataFrame:
    """Build a DataFrame of copies of `columns`, in which shorter columns are padded with missing values.

    A column that is categorical in `dtypes` keeps its categories, whose order sets the reference level in a formula.
    """
    if len(set(map(len, columns.values()))) > 1:
        columns = {name: pd.Series(values) for name, values in columns.items()}
    categoricals = {
        name: _restore_categories(columns[name], dtype)
        for name, dtype in dtypes.items()
        if name in columns and isinstance(dtype, pd.CategoricalDtype)
    }
    # `analyse` reads dates as text.
    dates = {name: pd.to_datetime(columns[name]) for name in columns if getattr(dtypes.get(name), "kind", "") == "M"}
    return pd.DataFrame({**columns, **categoricals, **dates})


def _restore_categories(values: Array, dtype: pd.CategoricalDtype) -> pd.Categorical:
    codes = dtype.categories.get_indexer(values)
    if ((codes < 0) & pd.notna(values)).any():  # the design derives its categories from each sample
        return pd.Categorical(values, ordered=dtype.ordered)
    return pd.Categorical.from_codes(codes, dtype=dtype)

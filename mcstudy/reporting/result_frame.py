"""A result table as a DataFrame, with operations on the key columns that identify its rows."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from mcstudy.errors import InputError, build_unknown_name_error
from mcstudy.formatting import format_key_value, format_level, format_list
from mcstudy.model.parameters import parse_level

ANALYSIS_KEYS = ["scale", "against"]
_FIXED_KEYS = ["estimand", "level", *ANALYSIS_KEYS, "method"]
_KEY_TEMPLATES = {"method": "{}", "estimand": "{}", "scale": "{} scale", "against": "{} truth", "cell": "cell {}"}


class ResultsProtocol(Protocol):
    """The part of `Results` that reporting uses."""

    manifest: dict[str, Any]
    folder: Path | None

    def arrow(self, name: str, filters: Any = None) -> pa.Table:
        """Return the table `name`, which is empty if it does not apply. `filters` are those of `read_table`."""


def describe_key(key: str, value: Any) -> str:
    """Describe one value of a key column: "n = 10", "log scale", "90% limits"."""
    if key == "level":
        return f"{format_level(value)} limits"
    text = f"{value:.6g}" if isinstance(value, float) and not np.isnan(value) else format_key_value(value)
    return _KEY_TEMPLATES[key].format(text) if key in _KEY_TEMPLATES else f"{format_key_value(key)} = {text}"


def describe_row(row: pd.Series | Mapping[str, Any], keys: Iterable[str]) -> str:
    """Describe the values of `keys` in `row`: "welch, n = 10"."""
    return ", ".join(describe_key(key, row[key]) for key in keys)


def is_numeric(column: pd.Series) -> bool:
    """Return whether every value in `column` is a finite number."""
    return column.dtype.kind in "iuf" and bool(np.isfinite(column).all())


def add_missing_mse(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with the MSE, if it is a summary of format 1, which has only the RMSE."""
    if "rmse_mcse" not in frame or "mse_mcse" in frame:
        return frame
    rmse = frame["rmse"].astype(float)
    return frame.assign(mse=rmse**2, mse_mcse=2 * rmse * frame["rmse_mcse"].astype(float))


def _map_parameter_columns(frame: pd.DataFrame, manifest: Mapping[str, Any]) -> dict[str, str]:
    """Return the column name of each parameter that is in `frame`."""
    columns = {name: f"{name} " if f"{name} " in frame else column for name, column in manifest["parameters"].items()}
    return {name: column for name, column in columns.items() if column in frame}


def _parse_level_filter(value: Any) -> float:
    try:
        return parse_level(value)
    except ValueError as error:
        raise InputError(f"level: {error}") from None


@dataclasses.dataclass(frozen=True)
class ResultFrame:
    """An immutable selection of rows from a result table. Column names that start with "@" are temporary."""

    frame: pd.DataFrame
    parameters: list[str]  # the columns that identify a cell
    manifest: Mapping[str, Any]

    @classmethod
    def from_table(cls, table: pa.Table, manifest: Mapping[str, Any]) -> ResultFrame:
        """Convert a stored `table` of the study that `manifest` describes."""
        frame = table.to_pandas(use_threads=False)
        # A parameter stored as `param_NAME` because of a clash is displayed as NAME. A trailing space keeps it unique.
        names = manifest["parameters"]
        frame = frame.rename(columns={f"param_{name}": f"{name} " for name in names if f"param_{name}" not in names})
        frame = add_missing_mse(frame)
        columns = _map_parameter_columns(frame, manifest)
        parameters = [columns[name] for name in manifest["varied"] if name in columns]
        cells = frame.drop_duplicates("cell")
        if len(cells) > 1 and (not parameters or cells.duplicated(parameters).any()):
            parameters.append("cell")  # distinct values can have equal text, such as two functions with one name
        return cls(frame=frame, parameters=parameters, manifest=manifest)

    def __len__(self) -> int:
        return len(self.frame)

    def __getitem__(self, column: str) -> pd.Series:
        return self.frame[column]

    @property
    def study(self) -> Mapping[str, Any]:
        """The study's settings, from the manifest."""
        return self.manifest["study"]

    @property
    def keys(self) -> list[str]:
        """The columns that identify a row."""
        return [key for key in _FIXED_KEYS if key in self.frame] + self.parameters

    @property
    def first_row(self) -> pd.Series:
        """The first row."""
        return self.frame.iloc[0]

    def to_records(self) -> list[dict[str, Any]]:
        """Return the rows as dictionaries, with None for missing values."""
        values = self.frame.to_numpy(object, copy=True)
        values[pd.isna(values)] = None
        columns = self.frame.columns.tolist()
        return [dict(zip(columns, row, strict=True)) for row in values.tolist()]

    def list_distinct_tests(self) -> list[dict[str, Any]]:
        """Return a row for each estimand and null value that is tested, with the columns that describe the test."""
        tests = self.drop_missing("rejection" if "rejection" in self.frame else "null_value").frame
        columns = [column for column in ("estimand", "null_value", "truth", "rejection") if column in tests]
        return self.with_frame(tests[columns].drop_duplicates(columns[:2])).to_records()

    def with_frame(self, frame: pd.DataFrame) -> ResultFrame:
        """Return a copy with the rows of `frame`."""
        return dataclasses.replace(self, frame=frame)

    def with_column(self, column: str, values: pd.Series | NDArray[Any]) -> ResultFrame:
        """Return a copy in which `column` has `values`."""
        return self.with_frame(self.frame.assign(**{column: values}))

    def take_rows(self, row_count: int) -> ResultFrame:
        """Return the first `row_count` rows."""
        return self.with_frame(self.frame[:row_count])

    def filter_rows(self, mask: pd.Series) -> ResultFrame:
        """Return the rows for which `mask` is true."""
        return self.with_frame(self.frame[mask])

    def drop_missing(self, column: str) -> ResultFrame:
        """Return the rows that have a value in `column`. There are none if the column does not exist."""
        return self.filter_rows(self[column].notna()) if column in self.frame else self.take_rows(0)

    def match_flag(self, column: str, value: bool = True) -> pd.Series:
        """Return a mask of the rows in which the nullable Boolean `column` equals `value`."""
        return self[column].isin([value])

    def count_groups(self, keys: Sequence[str]) -> int:
        """Count the distinct combinations of `keys`."""
        return int(self.encode_groups(keys).max(initial=-1)) + 1 if keys else 1

    def find_varying(self, keys: Iterable[str] | None = None) -> list[str]:
        """Return those of `keys` (default: all key columns) that have more than one value."""
        return [key for key in (self.keys if keys is None else keys) if self[key].nunique(dropna=False) > 1]

    def encode_groups(self, keys: Sequence[str]) -> NDArray[np.int64]:
        """Return the index of each row's combination of `keys`. Numbers sort ascending, text by first appearance."""
        group_codes = np.zeros(len(self), np.int64)
        for key in keys:
            codes, values = pd.factorize(self[key], sort=self[key].dtype.kind in "iuf", use_na_sentinel=False)
            group_codes = np.unique(group_codes * len(values) + codes, return_inverse=True)[1]
        return group_codes

    def split_by(self, keys: Sequence[str]) -> Iterator[ResultFrame]:
        """Yield the rows of each combination of `keys`, in the order of `encode_groups`."""
        return (self.with_frame(group) for _, group in self.frame.groupby(self.encode_groups(keys)))

    def sort_by(self, keys: Sequence[str]) -> ResultFrame:
        """Sort the rows stably, in the order of `encode_groups`."""
        return self.with_frame(self.frame.iloc[np.argsort(self.encode_groups(keys), kind="stable")])

    def drop_key(self, key: str) -> ResultFrame:
        """Drop the column `key` and the rows that differ only in it, for a measure that does not depend on it."""
        if key not in self.frame:
            return self
        other_keys = [other for other in self.keys if other != key]
        return self.with_frame(self.frame.drop_duplicates(other_keys).drop(columns=key))

    def select_displayed(self) -> ResultFrame:
        """Drop each `own` row of the log scale, which is in 100·ln units, if it has a matching `stated` row."""
        group_codes = self.encode_groups(["cell", "method", "estimand", "scale"])
        has_stated_row = (self["against"] == "stated").groupby(group_codes).transform("any")
        return self.filter_rows(~((self["scale"] == "log") & (self["against"] == "own") & has_stated_row))

    def select_tests(self) -> ResultFrame:
        """Return one row for each test. Rows that differ only in `level` or `against` have the same p values."""
        tests = self.drop_missing("rejection").drop_key("level")
        other_keys = [key for key in tests.keys if key != "against"]
        has_own_row = (tests["against"] == "own").groupby(tests.encode_groups(other_keys)).transform("any")
        if not has_own_row.all():
            # Some null is true only for the stated truth, so label the log scale's rows with that truth too.
            tests = tests.select_displayed()
        own_first = tests.frame.sort_values("against", kind="stable")
        tests = self.with_frame(own_first.drop_duplicates(other_keys).sort_index())
        return tests if (tests["against"] == "stated").any() else tests.drop_key("against")

    def resolve_column(self, name: object, description: str) -> str:
        """Return the column of the parameter or key `name`. The error for an unknown name includes `description`."""
        parameter_columns = _map_parameter_columns(self.frame, self.manifest)
        columns = parameter_columns | {key: key for key in (*_FIXED_KEYS, "cell") if key in self.frame}
        accepted = {f"param_{parameter}": column for parameter, column in parameter_columns.items()} | columns
        if not isinstance(name, str) or name not in accepted:
            raise build_unknown_name_error(description, name, columns)
        return accepted[name]

    def _resolve_filter_values(self, name: str, column: str, requested: Any) -> list[Any]:
        """Return the values of `column` that match `requested`, which is one value or an iterable of values."""
        available = {format_key_value(value): value for value in self[column].unique().tolist()}
        values = [requested]
        if isinstance(requested, Iterable) and not isinstance(requested, str):
            items = list(requested)
            values = [items] if format_key_value(items) in available else items  # a parameter's value can be a list
        texts = [format_key_value(_parse_level_filter(value) if column == "level" else value) for value in values]
        for text in texts:
            if text not in available:
                if self[column].dtype.kind in "iuf":
                    raise InputError(f"No row has {name} = {text}. The values are {format_list(available)}.")
                raise build_unknown_name_error(name, text, available)
        return [available[text] for text in texts]

    def apply_filters(self, filters: Mapping[str, Any]) -> ResultFrame:
        """Return the rows that match `filters`, which maps parameters and keys to a value or an iterable of values."""
        rows = self
        for name, requested in filters.items():
            column = self.resolve_column(name, "option, parameter or key")
            rows = rows.filter_rows(rows[column].isin(self._resolve_filter_values(name, column, requested)))
        if not len(rows):
            raise InputError(f"No row has {format_list(f'{name} = {value}' for name, value in filters.items())}.")
        return rows


def read_result_frame(results: ResultsProtocol, table_name: str, hint: str = "") -> ResultFrame:
    """Read the table `table_name`. If it is empty, raise an InputError that ends with `hint`."""
    table = results.arrow(table_name)
    if not len(table):
        raise InputError(f"These results have no {table_name} table. {hint}".strip())
    return ResultFrame.from_table(table, results.manifest)

"""Read a table from a file of any supported format, or from a DataFrame."""

import csv
import os
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
lazy import pandas as pd
lazy import pyreadstat

from mcstudy.errors import InputError
from mcstudy.output_guard import record_input
from mcstudy.table_io.columns import Column
from mcstudy.table_io.delimited import read_delimited
from mcstudy.table_io.table import InputTable
from mcstudy.table_io.workbook import WORKBOOK_SUFFIXES, read_workbook

_UNSUPPORTED_SUFFIXES = (".rds", ".rda", ".rdata", ".sas7bdat", ".mat", ".numbers", ".feather", ".zip", ".gz")


def _convert_series(name: object, series: pd.Series) -> Column:
    try:
        return Column.from_arrow(name, pa.array(series, from_pandas=True))
    except pa.ArrowException:  # numbers among text
        return Column.from_values(name, series.astype(object).where(series.notna(), None).tolist())


def _convert_frame(frame: pd.DataFrame) -> InputTable:
    if any(frame.index.names) and not set(frame.index.names) & set(frame.columns):
        frame = frame.reset_index()
    return InputTable("The table", [_convert_series(name, series) for name, series in frame.items()])


def _read_labelled_file(path: Path) -> InputTable:
    """Read a Stata or SPSS file as codes with their value labels. User-defined missing values are missing."""
    read = pyreadstat.read_dta if path.suffix.lower() == ".dta" else pyreadstat.read_sav
    try:
        with path.open("rb") as file:
            frame, metadata = read(file)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        raise ValueError(error) from None
    columns = []
    for name, series in frame.items():
        cells = _convert_series(name, series).cells
        if metadata.readstat_variable_types[name] == "float":  # pyreadstat widens 32-bit floats
            cells = cells.cast(pa.float32(), safe=False) if pa.types.is_floating(cells.type) else cells
        columns.append(Column.from_arrow(name, cells, metadata.variable_value_labels.get(name)))
    return InputTable(str(path), columns)


def _read_file(path: Path, expected_names: Collection[str], sheet: str | None) -> InputTable:
    path.stat()  # raises the same FileNotFoundError for every format
    record_input(path)
    suffix = path.suffix.lower()
    if suffix in WORKBOOK_SUFFIXES:
        return read_workbook(path, expected_names, sheet)
    if suffix in (".parquet", ".pq"):
        table = pq.read_table(path.absolute())  # a relative name with a colon would be taken for a URI
        return InputTable(str(path), list(map(Column.from_arrow, table.column_names, table.columns, strict=True)))
    if suffix in (".dta", ".sav", ".zsav"):
        return _read_labelled_file(path)
    return read_delimited(path, expected_names)


def read_table(source: Any, expected_names: Collection[str] = (), sheet: str | None = None) -> InputTable:
    """Read `source`, a DataFrame or a path whose suffix gives its format.

    `expected_names` help to locate the header, the separator and the worksheet.
    """
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    suffix = path.suffix.lower() if path else ""
    if sheet is not None and suffix not in WORKBOOK_SUFFIXES:
        raise InputError(f"sheet = '{sheet}' applies only to a workbook, and {path or 'the table'} is not one.")
    if path is None:
        try:
            frame = source.to_pandas() if hasattr(source, "to_pandas") else pd.DataFrame(source)
        except TypeError, ValueError:
            raise InputError(f"table must be a file path or a DataFrame, got {type(source).__name__}.") from None
        return _convert_frame(frame)
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise InputError(f"{path}: {suffix} files are not supported. Save it as CSV, xlsx, Parquet, Stata or SPSS.")
    try:
        return _read_file(path, expected_names, sheet)
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"Cannot read {path}: there is no such file.") from None
    except (OSError, ValueError, csv.Error, zipfile.BadZipFile, pa.ArrowException) as error:
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0][:200]
        raise InputError(f"Cannot read {path} as a table: {reason}") from None

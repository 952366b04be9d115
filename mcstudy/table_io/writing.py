"""Write tables for other software. Text is never written as a formula."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

lazy import pandas as pd
lazy from openpyxl import Workbook
lazy from openpyxl.cell import WriteOnlyCell
lazy from openpyxl.utils import get_column_letter

from mcstudy.errors import InputError
from mcstudy.formatting import escape_control_characters
from mcstudy.output_guard import check_not_input, record_opened_files

_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
# A signed number is not a formula, with or without its standard error in parentheses.
_FORMULA = re.compile(r"\s*[=+\-@](?![\d.]+(e-?\d+)?( \([\d.]+(e-?\d+)?\))?†?$)")
_MAX_COLUMN_WIDTH = 60
_MAX_SHEET_ROWS = 1_048_575
_MAX_SHEET_COLUMNS = 16_384


def validate_output_path(path: Path) -> None:
    """Raise InputError if no table can be written to `path`. Call it before any work starts."""
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"{path} should end in {', '.join(_SUFFIXES[:-1])} or {_SUFFIXES[-1]}.")
    if path.is_dir():
        raise InputError(f"{path} is a directory; give the name of a file.")
    record_opened_files()
    check_not_input(path)


def _escape_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would otherwise evaluate."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def format_delimited(frame: pd.DataFrame, separator: str = ",") -> str:
    """Return `frame` as delimited text, with numbers at full precision."""
    text_columns = {name: frame[name].map(_escape_formula) for name in frame.select_dtypes(exclude=["number", "bool"])}
    escaped = frame.assign(**text_columns).rename(columns=_escape_formula)
    return escaped.to_csv(sep=separator, index=False, lineterminator="\n")


def _build_workbook_cell(sheet: Any, value: object) -> object:
    if not (isinstance(value, str) or value in (math.inf, -math.inf)):
        return value
    cell = WriteOnlyCell(sheet, escape_control_characters(str(value), allowed_characters="\n\t"))
    cell.data_type = "s"
    return cell


def validate_sheet_size(path: Path, row_count: int, column_count: int) -> None:
    """Raise InputError if a worksheet of the workbook `path` cannot have this many rows and columns."""
    if row_count > _MAX_SHEET_ROWS or column_count > _MAX_SHEET_COLUMNS:
        raise InputError(f"{path}: the table is too large for a spreadsheet. Write CSV or Parquet.")


def _write_workbook(path: Path, frames: Mapping[str, pd.DataFrame]) -> None:
    for frame in frames.values():
        validate_sheet_size(path, *frame.shape)
    with path.open("wb") as file:
        workbook = Workbook(write_only=True)
        for name, frame in frames.items():
            sheet = workbook.create_sheet(name)
            for index, (header, column) in enumerate(frame.items(), start=1):
                length = max(len(text) for text in (str(header), *column.head(1000)) if isinstance(text, str))
                sheet.column_dimensions[get_column_letter(index)].width = min(max(length + 2, 10), _MAX_COLUMN_WIDTH)
            for row in (frame.columns, *frame.astype(object).where(frame.notna(), None).itertuples(index=False)):
                sheet.append([_build_workbook_cell(sheet, value) for value in row])
        workbook.save(file)


def write_table(path: Path, frame: pd.DataFrame, **extra_frames: pd.DataFrame) -> list[Path]:
    """Write `frame` to `path`, and return the paths written.

    `extra_frames` become more worksheets, or files named after their keyword, such as x.truth.csv.
    """
    validate_output_path(path)
    suffix = path.suffix.lower()
    frames_by_path = {path: frame}
    frames_by_path |= {path.with_suffix(f".{name}{path.suffix}"): extra for name, extra in extra_frames.items()}
    for file in () if suffix == ".xlsx" else frames_by_path:
        check_not_input(file)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if suffix == ".xlsx":
            _write_workbook(path, {"data": frame, **extra_frames})
            return [path]
        for file, table in frames_by_path.items():
            if suffix == ".parquet":
                file.write_bytes(table.to_parquet(index=False))
            else:
                text = format_delimited(table, "\t" if suffix == ".tsv" else ",")
                # Without a byte-order mark, Excel decodes the file in a legacy code page.
                file.write_text(text, "ascii" if text.isascii() else "utf-8-sig", newline="")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from None
    return list(frames_by_path)

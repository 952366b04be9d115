"""Read a worksheet of an Excel or OpenDocument workbook."""

import itertools
import math
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
lazy import openpyxl
lazy from python_calamine import CalamineError, CalamineWorkbook, CellError

from mcstudy.errors import InputError, build_unknown_name_error
from mcstudy.table_io.columns import Column
from mcstudy.table_io.header import (
    MAX_HEADER_SEARCH_ROWS,
    Row,
    count_expected_names,
    find_header_index,
    list_nonempty_cells,
    normalize_name,
    validate_header,
)
from mcstudy.table_io.table import InputTable
from mcstudy.warning_capture import capture_warnings

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_MAX_ABSENT_ROWS = 10_000
_ROW_NUMBER = re.compile(rb' r="[A-Z]*(\d+)"')
_DISTANT_COLUMN = re.compile(rb' r="[A-Z]{3}\d')


class _Sheet(NamedTuple):
    """The nonempty rows of a worksheet."""

    rows: Sequence[Row]
    row_numbers: Sequence[int]


def _is_sparse(path: Path) -> bool:
    """Return whether a worksheet of the xlsx file `path` has a cell far below or to the right of the others."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if not re.fullmatch(r"xl/worksheets/[^/]+\.xml", name):
                continue
            xml = archive.read(name)
            last_row = _ROW_NUMBER.match(xml, max(xml.rfind(b' r="'), 0))
            if (last_row and int(last_row[1]) > xml.count(b"row ") + _MAX_ABSENT_ROWS) or _DISTANT_COLUMN.search(xml):
                return True
    return False


def _select_sheet_names(path: Path, names: list[str], sheet: str | None) -> list[str]:
    selected = [name for name in names if sheet is None or normalize_name(name) == normalize_name(sheet)]
    if not selected:
        raise InputError(f"{path}: {build_unknown_name_error('sheet', sheet, names)}")
    return selected


def _compact_rows(rows: Iterable[Row]) -> _Sheet:
    """Drop the empty rows and columns of `rows`, in which None is an empty cell."""
    cells_by_row = {
        number: cells
        for number, row in enumerate(rows, 1)
        if row and (cells := {index: cell for index, cell in enumerate(row) if cell is not None})
    }
    indices = sorted(set().union(*cells_by_row.values()))
    return _Sheet([[cells.get(index, "") for index in indices] for cells in cells_by_row.values()], list(cells_by_row))


def _stream_sheets(path: Path, sheet: str | None) -> Iterator[tuple[str, _Sheet]]:
    """Read with openpyxl, which is slow for each cell but allocates nothing for absent cells."""
    with path.open("rb") as file, capture_warnings():
        workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
        for name in _select_sheet_names(path, [worksheet.title for worksheet in workbook.worksheets], sheet):
            workbook[name].reset_dimensions()
            yield name, _compact_rows(workbook[name].iter_rows(values_only=True))


def _load_sheets(path: Path, sheet: str | None) -> Iterator[tuple[str, _Sheet]]:
    """Read with calamine, which is fast but allocates the entire rectangle that contains the cells."""
    try:
        with CalamineWorkbook.from_path(path) as workbook:
            for name in _select_sheet_names(path, workbook.sheet_names, sheet):
                worksheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
                rows: Iterable[Row] = worksheet.iter_rows(preserve_errors=True) if worksheet.height else ()
                nonempty = {number: row for number, row in enumerate(rows, 1) if row.count("") < len(row)}
                yield name, _Sheet(list(nonempty.values()), list(nonempty))
    except CalamineError as error:
        raise ValueError(error) from None


def _build_column(heading: object, cells: Sequence[object]) -> Column:
    name = f"{heading:.15g}" if isinstance(heading, float) else heading
    return Column.from_values(name, [math.nan if isinstance(cell, CellError) else cell for cell in cells])


def read_workbook(path: Path, expected_names: Collection[str], sheet: str | None) -> InputTable:
    """Read the worksheet named `sheet`, else the one with the most `expected_names`, else the one with most cells."""
    loaded = _stream_sheets(path, sheet) if _is_sparse(path) else _load_sheets(path, sheet)
    sheets = {name: content for name, content in loaded if content.rows}
    if not sheets:
        raise InputError(f"{path} is empty.")
    top_rows = {name: content.rows[:MAX_HEADER_SEARCH_ROWS] for name, content in sheets.items()}
    header_indices = {name: find_header_index(rows, expected_names) for name, rows in top_rows.items()}
    match_counts = {
        name: count_expected_names(top_rows[name][index], expected_names) for name, index in header_indices.items()
    }
    candidates = [name for name, count in match_counts.items() if count == max(match_counts.values())]
    if len(candidates) > 1 and match_counts[candidates[0]]:
        raise InputError(
            f"{path} has these columns in the sheets {', '.join(candidates)}. Select one with data.sheet for analyse, "
            'with --sheet for summarise, or as "file.xlsx:sheet!column" for pilot data.'
        )
    name = max(candidates, key=lambda name: sum(len(list_nonempty_cells(row)) for row in top_rows[name]))
    header_index = header_indices[name]
    validate_header(str(path), top_rows[name][header_index:], expected_names)
    header, *body = sheets[name].rows[header_index:]
    columns = list(map(_build_column, header, itertools.zip_longest(*body), strict=False))
    return InputTable(str(path), columns, np.array(sheets[name].row_numbers[header_index + 1 :], int))

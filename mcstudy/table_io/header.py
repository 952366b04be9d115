"""Locate the header row of a table that may have a title or notes above it."""

import re
import unicodedata
from collections.abc import Collection, Sequence

from mcstudy.errors import InputError
from mcstudy.table_io.numbers import MISSING_VALUES

MAX_HEADER_SEARCH_ROWS = 100
_COMPARED_ROW_COUNT = 20
_UNITS_SUFFIX = re.compile(r"\s*[(\[].*[)\]]$")
_NUMBER = re.compile(r"[-+−]?[.,]?\d[\d.,]*(e[-+]?\d+)?", re.IGNORECASE)
_YES_NO = frozenset("yn")

type Row = Sequence[object]


def normalize_name(name: object) -> str:
    """Return `name` without differences of letter case, spacing and Unicode form."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", str(name)).strip().casefold())


def strip_units(name: str) -> str:
    """Return the column `name` without units in brackets, as "Pre" for "Pre (cm)"."""
    return _UNITS_SUFFIX.sub("", name)


def is_number(text: str) -> bool:
    """Return whether `text` is a number with either decimal mark."""
    return bool(_NUMBER.fullmatch(text))


def list_nonempty_cells(row: Row) -> list[str]:
    """Return the stripped text of the cells of `row` that are not blank."""
    return [text for cell in row if (text := str(cell).strip())]


def _match_names(row: Row, expected_names: Collection[str]) -> set[str]:
    names = {normalize_name(name) for cell in list_nonempty_cells(row) for name in (cell, strip_units(cell))}
    return names.intersection(map(normalize_name, expected_names))


def count_expected_names(row: Row, expected_names: Collection[str]) -> int:
    """Count the distinct `expected_names` that occur in `row`."""
    return len(_match_names(row, expected_names))


def _measure_width(row: Row) -> int:
    return max((index + 1 for index, cell in enumerate(row) if str(cell).strip()), default=0)


def _find_first_full_row(rows: Sequence[Row]) -> int:
    cell_counts = [len(list_nonempty_cells(row)) for row in rows]
    min_cell_count = max(max(cell_counts) - 1, min(max(cell_counts), 2))
    return next(index for index, count in enumerate(cell_counts) if count >= min_cell_count)


def _has_full_row_above(rows: Sequence[Row], index: int) -> bool:
    cell_count = len(list_nonempty_cells(rows[index]))
    return any(len(list_nonempty_cells(row)) >= max(cell_count - 1, min(cell_count, 2)) for row in rows[:index])


def _is_data_row(rows: Sequence[Row], index: int, expected_names: Collection[str]) -> bool:
    """Return whether the row at `index` has its `expected_names` as values, such as "y" for yes or "pre" for a time."""
    matches = _match_names(rows[index], expected_names)
    neighbours = [*rows[max(index - _COMPARED_ROW_COUNT, 1) : index], *rows[index + 1 :][:_COMPARED_ROW_COUNT]]
    has_number = False
    has_repeated_match = False
    for column, cell in enumerate(rows[index]):
        text = normalize_name(cell)
        if text in MISSING_VALUES:
            continue
        others = [normalize_name(row[column]) for row in neighbours if column < len(row)]
        below = [normalize_name(row[column]) for row in rows[index + 1 :][:_COMPARED_ROW_COUNT] if column < len(row)]
        values = [value for value in below or others if value not in MISSING_VALUES]
        is_numeric_column = 2 * sum(map(is_number, values)) > len(values)
        if is_numeric_column and not is_number(text):
            return False
        has_number |= is_numeric_column and text not in matches
        has_repeated_match |= text in matches and (text in others or text in _YES_NO)
    if _has_full_row_above(rows, index):
        return has_number or has_repeated_match
    return has_number and has_repeated_match


def find_header_index(rows: Sequence[Row], expected_names: Collection[str]) -> int:
    """Return the index of the widest row among those that have the most `expected_names` and are not data.

    If there is none, the header is the first row that lacks at most one cell.
    """
    scores = [
        (count_expected_names(row, expected_names), _measure_width(row), -index) for index, row in enumerate(rows)
    ]
    for match_count, _, negated_index in sorted(scores, reverse=True):
        if match_count and not _is_data_row(rows, -negated_index, expected_names):
            return -negated_index
    first_index = _find_first_full_row(rows)
    # A title can be as wide as a narrow table. Then the first row with an expected name follows a blank row.
    return next(
        (
            index
            for index in range(first_index + 1, len(rows))
            if scores[index][0] and not scores[index - 1][1] and not any(score[0] for score in scores[:index])
            if not any(map(is_number, list_nonempty_cells(rows[index])))
        ),
        first_index,
    )


def validate_header(source: str, rows: Sequence[Row], expected_names: Collection[str]) -> None:
    """Raise InputError if the first of `rows`, the header, is a row of data."""
    if count_expected_names(rows[0], expected_names) and _is_data_row(rows, 0, expected_names):
        cells = ", ".join(list_nonempty_cells(rows[0]))[:60]
        raise InputError(f"{source} has no header: its first row ({cells}) is data. Add a row of column names.")

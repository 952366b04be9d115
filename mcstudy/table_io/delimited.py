"""Read text whose cells are separated by commas, semicolons, tabs or spaces."""

import csv
import io
import itertools
import re
import statistics
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from mcstudy.errors import InputError
from mcstudy.table_io.columns import Column
from mcstudy.table_io.decoding import read_text
from mcstudy.table_io.header import (
    MAX_HEADER_SEARCH_ROWS,
    count_expected_names,
    find_header_index,
    list_nonempty_cells,
    validate_header,
)
from mcstudy.table_io.table import InputTable

_PREFIX_CHARACTERS = 1 << 20


class _DialectScore(NamedTuple):
    """How well a separator fits. Fields are compared in order."""

    expected_name_count: int
    has_several_columns: bool
    regular_row_fraction: float
    column_count: int


class _Dialect(NamedTuple):
    score: _DialectScore
    separator: str
    names: list[str]
    top_rows: list[list[str]]  # the header and the first rows below it
    header_row: int  # from 1, as a spreadsheet counts
    body_offset: int  # the index in the text of the first character after the header


def _align_header(names: list[str], body: list[list[str]], body_text: str, separator: str) -> list[str]:
    """Pad or trim `names` to the most common length of the rows in `body`, where that loses no value."""
    width = statistics.mode(map(len, body))
    if width > len(names) and not any(list_nonempty_cells(row[len(names) :]) for row in body):
        return names + [""] * (width - len(names))
    if width < len(names) and not list_nonempty_cells(names[width:]):
        return names[:width]
    if width == len(names) + 1:
        # R gives its row names no header. Among commas, any other extra cell is more likely a decimal comma.
        has_row_names = re.match(rf'"\d+"{re.escape(separator)}', body_text) or (separator != "," and len(names) > 1)
        if has_row_names and len({row[0] for row in body}) == len(body):
            return ["", *names]
    return names


def _score_dialect(prefix: str, separator: str, expected_names: Collection[str]) -> _Dialect:
    """Parse `prefix`, the start of a file, with `separator`, and score the result."""
    stream = io.StringIO(prefix)
    rows = []
    end_offsets = []
    for row in itertools.islice(csv.reader(stream, delimiter=separator), 2 * MAX_HEADER_SEARCH_ROWS):
        rows.append(row)
        end_offsets.append(stream.tell())
    header_index = find_header_index(rows[:MAX_HEADER_SEARCH_ROWS], expected_names)
    body_offset = end_offsets[header_index]
    body = [row for row in rows[header_index + 1 :] if list_nonempty_cells(row)] or [rows[header_index]]
    names = _align_header(rows[header_index], body, prefix[body_offset:], separator)
    score = _DialectScore(
        expected_name_count=count_expected_names(names, expected_names),
        has_several_columns=len(list_nonempty_cells(names)) > 1,
        regular_row_fraction=sum(len(row) == len(names) for row in body) / len(body),
        column_count=len(names),
    )
    return _Dialect(score, separator, names, rows[header_index:], header_index + 1, body_offset)


def _build_ragged_row_error(path: Path, dialect: _Dialect, row: pyarrow.csv.InvalidRow) -> InputError:
    advice = "Write NA for a missing value." if dialect.separator == " " else "Give a missing value an empty cell."
    if row.actual_columns > row.expected_columns:
        advice = "A decimal comma, or text that contains the separator, needs quotes around it."
    noun = "cell" if row.actual_columns == 1 else "cells"
    return InputError(
        f"{path}, row {dialect.header_row + row.number}: {row.text[:60]!r} has {row.actual_columns} {noun}, "
        f"but the header has {row.expected_columns}. {advice}"
    )


def _parse_body(path: Path, text: str, dialect: _Dialect) -> InputTable:
    blank_row_numbers: list[int] = []
    ragged_rows: list[pyarrow.csv.InvalidRow] = []

    def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.replace(dialect.separator, "").strip(' \t"'):
            ragged_rows.append(row)
            return "error"
        blank_row_numbers.append(row.number)
        return "skip"

    column_keys = [str(index) for index in range(len(dialect.names))]
    try:
        cells = pyarrow.csv.read_csv(
            pa.BufferReader(text[dialect.body_offset :].encode() or b"\n"),
            pyarrow.csv.ReadOptions(column_names=column_keys, use_threads=False, block_size=1 << 24),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=handle_invalid_row,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(column_keys, pa.string())),
        )
    except pa.ArrowInvalid:
        if not ragged_rows:
            raise
        raise _build_ragged_row_error(path, dialect, ragged_rows[0]) from None
    body_row_numbers = np.arange(1, len(cells) + len(blank_row_numbers) + 1)
    row_numbers = np.delete(body_row_numbers, np.array(blank_row_numbers, int) - 1) + dialect.header_row
    prefers_decimal_comma = dialect.separator == ";" and len(column_keys) > 1
    columns = list(map(Column.from_arrow, dialect.names, cells.columns, strict=True))
    return InputTable(str(path), columns, row_numbers, prefers_decimal_comma)


def _collapse_spaces(text: str) -> str:
    """Replace each run of spaces and tabs by one space, and remove those at the ends of lines."""
    return "\n".join(" ".join(line.split()) for line in text.split("\n"))


def _prefers_spaces(spaces: _Dialect, other: _Dialect, expected_names: Collection[str]) -> bool:
    """Return whether spaces separate the cells. They also occur within cells, so they must fit strictly better."""
    score = spaces.score
    if not score.has_several_columns or score.regular_row_fraction <= 0.5 or re.search("[,;|]", "".join(spaces.names)):
        return False
    if score.expected_name_count != other.score.expected_name_count:
        return score.expected_name_count > other.score.expected_name_count
    return bool(expected_names) and not score.expected_name_count and not other.score.has_several_columns


def read_delimited(path: Path, expected_names: Collection[str]) -> InputTable:
    """Read the text file at `path` with the separator that fits it and its `expected_names` best."""
    text = read_text(path)
    if text.startswith("```"):  # a table copied with its Markdown code fence
        text = re.sub(r"(?m)^```.*", "", text)
    if not text.strip():
        raise InputError(f"{path} is empty.")
    prefix = text[:_PREFIX_CHARACTERS]
    if "\0" in prefix[:16].partition("\n")[0]:
        raise InputError(f"{path} is not a text table. Give it the suffix of its format, or save it as CSV UTF-8.")
    dialects = (_score_dialect(prefix, separator, expected_names) for separator in ",;\t|")
    dialect = max(dialects, key=lambda dialect: dialect.score)
    spaces = _score_dialect(_collapse_spaces(prefix), " ", expected_names)
    if _prefers_spaces(spaces, dialect, expected_names):
        dialect = spaces
        text = _collapse_spaces(text)
    validate_header(str(path), dialect.top_rows, expected_names)
    return _parse_body(path, text, dialect)

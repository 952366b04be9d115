"""A user's table, whose columns are parsed as numbers or as categories on request."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsInt

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mcstudy.errors import InputError, build_unknown_name_error
from mcstudy.table_io import numbers
from mcstudy.table_io.columns import Column, Indices, Mask, normalize_label, to_mask
from mcstudy.table_io.header import is_number, list_nonempty_cells, normalize_name

# "None" and "-" may name a group.
_MISSING_LABELS = ("", "NA", "N/A", "n/a", "<NA>", "NaN", "nan", ".", *numbers.SPREADSHEET_ERRORS)
_MAX_LISTED_ROWS = 12


class CategoricalColumn(NamedTuple):
    """A column as categories."""

    names: list[str]  # in order of first appearance
    codes: Indices  # each row's index in `names`; -1 where the cell is empty


def format_row_numbers(row_numbers: Sequence[object] | Indices, noun: str = "row") -> str:
    """Format `row_numbers` for a message, as in "rows 3, 4"."""
    text = f"{noun}{'s' if len(row_numbers) > 1 else ''} {', '.join(map(str, row_numbers[:_MAX_LISTED_ROWS]))}"
    omitted_count = len(row_numbers) - _MAX_LISTED_ROWS
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


class InputTable:
    """Columns of unparsed cells.

    Attributes:
        source: The table's name in messages.
        columns: The columns.
        names: Their names.
        row_numbers: The number of each row in the user's file. If these are given, empty rows are dropped.
        prefers_decimal_comma: Whether the file's format suggests decimal commas.
        used_names: The names of the columns that have been requested.
    """

    def __init__(
        self,
        source: str,
        columns: Sequence[Column],
        row_numbers: Indices | None = None,
        prefers_decimal_comma: bool = False,
    ) -> None:
        self.source = source
        self.columns = list(columns)
        self.names = [column.name for column in columns]
        self.used_names: set[str] = set()
        self.prefers_decimal_comma = prefers_decimal_comma
        self._indices_by_name: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            self._indices_by_name.setdefault(normalize_name(name), []).append(index)
        if row_numbers is None:
            self.row_numbers: Indices = np.arange(1, len(columns[0].cells) + 1 if columns else 0)
        else:
            self.row_numbers = row_numbers
            self.drop_rows(self.count_nonempty_cells() == 0)
        if not len(self):
            raise InputError(f"{source} has no rows of data.")

    def __len__(self) -> int:
        return len(self.row_numbers)

    def __contains__(self, name: str) -> bool:
        return normalize_name(name) in self._indices_by_name

    def count_nonempty_cells(self) -> Indices:
        """Count the nonempty cells of each row."""
        return np.sum([np.zeros(len(self), bool), *(column.nonempty_mask for column in self.columns)], axis=0)

    def drop_rows(self, mask: Mask) -> None:
        """Remove the rows in `mask`."""
        if mask.any():
            self.columns = [column.select_rows(np.flatnonzero(~mask)) for column in self.columns]
            self.row_numbers = self.row_numbers[~mask]

    def get_column(self, name: str) -> Column:
        """Return the column `name`, and record it as used."""
        candidates = self._indices_by_name.get(normalize_name(name), [])
        indices = [index for index in candidates if self.names[index] == name.strip()] or candidates
        if not indices:
            raise InputError(f"{self.source}: {build_unknown_name_error('column', name, filter(None, self.names))}")
        if len(indices) > 1:
            raise InputError(f"{self.source} has {len(indices)} columns called '{name}'. Rename all but one.")
        self.used_names.add(self.names[indices[0]])
        return self.columns[indices[0]]

    def resolve_name(self, name: str) -> str:
        """Return the column `name` as the table's header spells it."""
        return self.get_column(name).name

    def build_cell_error(self, name: str, row_index: SupportsInt, problem: str) -> InputError:
        """Build an error that quotes the cell at `row_index` of column `name`, followed by `problem`."""
        column = self.get_column(name)
        cell = column.cells[int(row_index)].as_py()
        text = "" if cell is None else str(cell)[:60]
        if isinstance(cell, float):
            text = f"{cell:.15g}"
        row_numbers = self.row_numbers if column.row_numbers is None else column.row_numbers
        location = f"{self.source}, row {row_numbers[int(row_index)]}, column {column.source_name}"
        first_cells = list_nonempty_cells([other.cells[0].as_py() or "" for other in self.columns])
        if not int(row_index) and column.row_numbers is None and len(first_cells) < len(self.columns):
            problem += "" if any(map(is_number, first_cells)) else " If the row gives units, delete it."
        return InputError(f"{location}: '{column.value_labels.get(cell, text)}' {problem}")

    @functools.cached_property
    def _decimal_marks(self) -> set[str]:
        """The decimal marks of the unambiguous numbers in the first 1,000 rows."""
        text_columns = (column.cells[:1000] for column in self.columns if column.is_text)
        return {mark for cells in text_columns for mark in numbers.find_decimal_marks(numbers.normalize_cells(cells))}

    def count_cell_types(self, name: str) -> tuple[int, int]:
        """Count the numbers in column `name`, and its other cells that are not missing."""
        column = self.get_column(name)
        if not column.is_text:
            count = int(column.nonempty_mask.sum())
            return (count, 0) if column.is_numeric else (0, count)
        cells = numbers.normalize_cells(column.cells)
        text_count = int((~(numbers.match_numbers(cells, ".") | numbers.match_numbers(cells, ","))).sum())
        return len(cells) - cells.null_count - text_count, text_count

    def parse_numbers(self, name: str, none_is_missing: bool = False) -> NDArray[np.float64]:
        """Return column `name` as floats, with NaN for missing values. Raise InputError for any other text."""
        column = self.get_column(name)
        if not column.is_text:
            if not column.is_numeric:
                raise self.build_cell_error(name, column.nonempty_mask.argmax(), "is not a number.")
            return column.cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        cells = numbers.normalize_cells(column.cells, none_is_missing)
        if "," not in self._decimal_marks:
            with contextlib.suppress(pa.ArrowInvalid):
                return cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
        return numbers.parse_cells(cells, self._detect_decimal_mark(name, cells))

    def _detect_decimal_mark(self, name: str, cells: pa.Array) -> str:
        matches_point = numbers.match_numbers(cells, ".")
        matches_comma = numbers.match_numbers(cells, ",")
        is_valid = matches_point | matches_comma
        if not is_valid.all():
            problem = "is not a number. Correct it, or leave the cell empty."
            if cells[int(is_valid.argmin())].as_py() == "none":
                problem = "may be 0 or a missing value. Write 0, or leave the cell empty."
            raise self.build_cell_error(name, is_valid.argmin(), problem)
        if matches_point.all() != matches_comma.all():
            return "." if matches_point.all() else ","
        if not matches_point.all():
            matches_majority = max(matches_point, matches_comma, key=np.count_nonzero)
            problem = "has another decimal mark than the rest of its column. Use one throughout."
            raise self.build_cell_error(name, matches_majority.argmin(), problem)
        has_point = to_mask(pc.match_substring(cells, "."))
        has_comma = to_mask(pc.match_substring(cells, ","))
        table_marks = self._decimal_marks
        if not has_comma.any() and not (has_point.any() and "," in table_marks):
            return "."
        if not has_point.any() and "." not in table_marks and (self.prefers_decimal_comma or "," in table_marks):
            return ","
        problem = "may have a decimal mark or a thousands separator. Write it with no separator, or one more decimal."
        raise self.build_cell_error(name, np.argmax(has_point | has_comma), problem)

    def parse_categories(self, name: str, ignore_case: bool = False) -> CategoricalColumn:
        """Return column `name` as categories, which are named by the file's value labels where it has them.

        Labels that differ only in case or spacing are one category with `ignore_case`, and otherwise an error.
        """
        column = self.get_column(name)
        encoded = (pc.utf8_normalize(column.cells, "NFC") if column.is_text else column.cells).dictionary_encode()
        value_codes = encoded.indices.fill_null(-1).to_numpy()
        codes_by_key: dict[str, int] = {}
        names: list[str] = []
        category_codes = []
        for value_code, value in enumerate(encoded.dictionary.to_pylist()):
            label = column.get_label(value)
            is_missing = label in _MISSING_LABELS and value not in column.value_labels
            code = -1 if is_missing else codes_by_key.setdefault(normalize_label(label), len(names))
            if code == len(names):
                names.append(label)
            elif code >= 0 and label != names[code] and not ignore_case:
                problem = f"is nearly '{names[code]}'. Use one spelling, or make the two labels clearly different."
                raise self.build_cell_error(name, np.argmax(value_codes == value_code), problem)
            category_codes.append(code)
        return CategoricalColumn(names, np.array([*category_codes, -1])[value_codes])

    def factorize_column(self, name: str, ignore_case: bool = False) -> tuple[list[Any], Indices]:
        """Return the distinct values of column `name` in order of appearance, and each row's index among them.

        The values are numbers if all are and none has a value label, and otherwise labels. None is a missing value.
        """
        column = self.get_column(name)
        number_count, text_count = self.count_cell_types(name)
        if text_count or not number_count or column.value_labels or column.cells.type == pa.bool_():
            names, codes = self.parse_categories(name, ignore_case)
            return ([*names, None], codes % (len(names) + 1)) if codes.min() < 0 else (names, codes)
        # Adding 0 turns -0.0 into 0.0.
        encoded = pa.array(self.parse_numbers(name) + 0.0, from_pandas=True).dictionary_encode(null_encoding="encode")
        values = encoded.dictionary.to_pylist()
        if all(value is None or (value.is_integer() and abs(value) < 2**53) for value in values):
            values = [None if value is None else int(value) for value in values]
        return values, encoded.indices.to_numpy()

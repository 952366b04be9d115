"""One column of a user's table, with the labels and the category order that its file stores."""

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mcstudy.table_io.header import normalize_name

type Indices = NDArray[np.integer[Any]]
type Mask = NDArray[np.bool_]

_NUMERIC_TYPE_TESTS = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)


def to_mask(flags: pa.Array) -> Mask:
    """Convert Arrow booleans to a NumPy mask, with False for null."""
    return flags.fill_null(False).to_numpy(zero_copy_only=False)


def format_label(value: object) -> str:
    """Return the category label for a cell's `value`."""
    text = f"{value:.15g}".replace("nan", "") if isinstance(value, float) else str(value)
    if re.fullmatch(r"-?\d+\.0", text):
        return text.removesuffix(".0")
    # The writer escapes a formula with an apostrophe.
    return text[1:] if text.startswith(("'=", "'+", "'-", "'@")) else text


def normalize_label(label: object) -> str:
    """Return the key under which spellings of one category are equal."""
    return normalize_name(format_label(label)).rstrip(".")


def _normalize_cells(cells: pa.Array) -> pa.Array:
    """Return `cells` with dictionaries decoded, text trimmed and short floats widened."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.cast(cells.type.value_type)
    if pa.types.is_large_string(cells.type) or pa.types.is_string_view(cells.type) or pa.types.is_null(cells.type):
        cells = cells.cast(pa.string())
    if pa.types.is_nested(cells.type):  # lists and records cannot be compared as they are
        cells = pa.array(list(map(_format_cell, cells.to_pylist())), pa.string())
    if pa.types.is_float32(cells.type):
        # The shortest decimal is the value that was typed. A binary conversion would turn 0.1 into 0.1000000015.
        return cells.cast(pa.string()).cast(pa.float64())
    return pc.utf8_trim(cells.fill_null(""), " \t\n\0\xa0\u200b\u3000") if cells.type == pa.string() else cells


def _format_cell(cell: object) -> str:
    if cell is None:
        return ""
    return repr(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def _disambiguate_labels(value_labels: Mapping[Any, str]) -> dict[Any, str]:
    """Append its code to each label that several codes share."""
    counts = Counter(map(normalize_label, value_labels.values()))
    return {
        code: label.strip() if counts[normalize_label(label)] == 1 else f"{label} ({format_label(code)})"
        for code, label in value_labels.items()
        if label.strip()
    }


@dataclasses.dataclass(frozen=True)
class Column:
    """Unparsed cells.

    Attributes:
        name: The column's name.
        cells: Its values. Where a Stata or SPSS file labels them, these are the codes.
        value_labels: The label of each code that has one.
        levels: The categories of an ordered factor, in order.
        source_name: The name of the file's column that the cells come from.
        row_numbers: Each cell's row in the file, where that differs from the table's row numbers.
    """

    name: str
    cells: pa.Array
    value_labels: Mapping[Any, str]
    levels: Sequence[str]
    source_name: str
    row_numbers: Indices | None = None

    @classmethod
    def from_arrow(
        cls, name: object, cells: pa.Array | pa.ChunkedArray, value_labels: Mapping[Any, str] | None = None
    ) -> Column:
        """Build a column from Arrow `cells` of any type."""
        if isinstance(cells, pa.ChunkedArray):
            cells = cells.combine_chunks()
        is_ordered = pa.types.is_dictionary(cells.type) and cells.type.ordered
        levels = list(map(format_label, _normalize_cells(cells.dictionary).to_pylist())) if is_ordered else []
        text = str(name).strip()
        return cls(text, _normalize_cells(cells), _disambiguate_labels(value_labels or {}), levels, text)

    @classmethod
    def from_values(cls, name: object, values: Sequence[Any]) -> Column:
        """Build a column of floats if every nonempty one of `values` is a number, and otherwise of text."""
        if all(isinstance(value, int | float) or value in ("", None) for value in values):
            numbers = [None if value in ("", None) else float(value) for value in values]
            return cls.from_arrow(name, pa.array(numbers, pa.float64()))
        return cls.from_arrow(name, pa.array(list(map(_format_cell, values)), pa.string()))

    @property
    def is_text(self) -> bool:
        """Whether the cells are strings."""
        return self.cells.type == pa.string()

    @property
    def is_numeric(self) -> bool:
        """Whether the cells have a numeric or Boolean type."""
        return any(is_type(self.cells.type) for is_type in _NUMERIC_TYPE_TESTS)

    @property
    def nonempty_mask(self) -> Mask:
        """Which cells have a value."""
        return to_mask(pc.not_equal(self.cells, "") if self.is_text else self.cells.is_valid())

    def get_label(self, value: object) -> str:
        """Return the category label of a cell's `value`."""
        return self.value_labels.get(value) or format_label(value)

    def select_rows(self, indices: Indices) -> Column:
        """Return the cells at `indices`, with an empty cell for each index of -1."""
        cells = self.cells.take(pa.array(indices, mask=indices < 0))
        return dataclasses.replace(self, cells=cells.fill_null("") if self.is_text else cells)

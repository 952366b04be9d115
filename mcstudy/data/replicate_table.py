"""A table of replicates simulated by other software, grouped by cell and method."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mcstudy.errors import InputError
from mcstudy.evaluation.batch_estimate import BatchEstimate, Interval
from mcstudy.evaluation.failures import find_failures
from mcstudy.kernels.compilation.jit import FloatArray, IntArray
from mcstudy.table_io.category_order import BINARY_VALUES
from mcstudy.table_io.columns import normalize_label
from mcstudy.table_io.reading import read_table
from mcstudy.table_io.summary_rows import drop_summary_rows

VALID = -1  # the failure code of a valid replicate
_MAX_REPLICATE_NUMBER = 2**40


class ColumnMapping(NamedTuple):
    """The user's name for each column. The field names are keys of the manifest."""

    parts: dict[str, str]  # keyed by estimate, se, df, p, rejected, lower or upper
    truth: float | str | None  # a number or a column
    method: str | None
    by: Sequence[str]
    replicate: str | None


class ReplicateTable:
    """The replicates in a file or DataFrame. Each array has one element for each row.

    Attributes:
        table: The parsed table.
        summary_row_numbers: The rows of the file that summarise the others, and are not in `table`.
        fields: The numeric columns, keyed like `ColumnMapping.parts`.
        truth: The true values; NaN where unknown.
        cells: The values of the `by` columns in each cell, in order of first appearance.
        cell_indices: Indices into `cells`.
        methods: The method names.
        method_indices: Indices into `methods`.
        replicate_numbers: The number, from 1, that pairs a row with those of other methods.
        failure_reasons: The reasons for which rows failed.
        failure_codes: Indices into `failure_reasons`, or VALID.
    """

    def __init__(self, source: Any, columns: ColumnMapping, level: float, sheet: str | None) -> None:
        """Read `source`. `level` is the level of its `lower` and `upper` columns."""
        names = [*columns.parts.values(), columns.truth, columns.method, *columns.by, columns.replicate]
        self.table = read_table(source, [name for name in names if isinstance(name, str)], sheet)
        self.summary_row_numbers = drop_summary_rows(self.table)
        self._level = level
        self.fields = {field: self._read_field(field, name) for field, name in columns.parts.items()}
        self.truth = self._read_truth(columns.truth)
        self.cells, self.cell_indices = self._read_cells(columns.by)
        self.methods, self.method_indices = self._read_methods(columns.method)
        self._group_indices = self.cell_indices * len(self.methods) + self.method_indices
        self.replicate_numbers = self._read_replicate_numbers(columns.replicate)
        self._row_order = np.lexsort((self.replicate_numbers, self._group_indices))
        if columns.replicate:
            self._reject_duplicate_rows(columns.replicate)

        method_rows = [np.flatnonzero(self.method_indices == index) for index in range(len(self.methods))]
        self._method_fields = [self._find_present_fields(rows) for rows in method_rows]
        self.failure_reasons: list[str] = []
        self.failure_codes = np.full(len(self.table), VALID)
        for method_index, rows in enumerate(method_rows):
            self._record_failures(method_index, rows)

    def build_estimate(self, method_index: int, rows: IntArray) -> BatchEstimate:
        """Return the values in `rows` of the fields that the method has."""
        values = {field: self.fields[field][rows] for field in self._method_fields[method_index]}
        return BatchEstimate(
            estimate=values.get("estimate"),
            se=values.get("se"),
            df=values.get("df"),
            p_value=values.get("p"),
            rejected=values.get("rejected"),
            intervals={self._level: Interval(values["lower"], values["upper"])} if "lower" in values else {},
        )

    def iterate_cells(self) -> Iterator[dict[int, IntArray]]:
        """Yield, for each cell, the rows of each of its methods by method index, in replicate order."""
        groups = np.split(self._row_order, 1 + np.flatnonzero(np.diff(self._group_indices[self._row_order])))
        for _, cell_groups in itertools.groupby(groups, lambda rows: self.cell_indices[rows[0]]):
            yield {int(self.method_indices[rows[0]]): rows for rows in cell_groups}

    def _read_field(self, field: str, column: str) -> FloatArray:
        if field != "rejected":
            return self.table.parse_numbers(column, none_is_missing=True)
        categories = self.table.parse_categories(column, ignore_case=True)
        values = np.array([*(BINARY_VALUES.get(normalize_label(name), -1.0) for name in categories.names), math.nan])
        decisions: FloatArray = values[categories.codes]  # the code of an empty cell is -1
        if (decisions < 0).any():
            raise self.table.build_cell_error(column, (decisions < 0).argmax(), "is not 1, 0, TRUE or FALSE.")
        return decisions

    def _read_truth(self, truth: float | str | None) -> FloatArray:
        if isinstance(truth, str) and truth not in self.table:
            with contextlib.suppress(ValueError):
                truth = float(truth.replace("−", "-"))
        if isinstance(truth, str):
            values = self.table.parse_numbers(truth)
            if np.isinf(values).any():
                raise self.table.build_cell_error(truth, np.isinf(values).argmax(), "cannot be a true value.")
            return values
        if truth is not None and not math.isfinite(truth):
            raise InputError(f"truth must be a finite number or the name of a column, not {truth}.")
        return np.full(len(self.table), math.nan if truth is None else float(truth))

    def _read_cells(self, column_names: Sequence[str]) -> tuple[list[dict[str, Any]], IntArray]:
        columns = {name.strip(): self.table.factorize_column(name) for name in column_names}
        cell_indices = np.zeros(len(self.table), np.int64)
        for values, codes in columns.values():
            cell_indices, _ = pd.factorize(cell_indices * len(values) + codes)
        _, first_rows = np.unique(cell_indices, return_index=True)
        cells = [{name: values[codes[row]] for name, (values, codes) in columns.items()} for row in first_rows]
        return cells, cell_indices

    def _read_methods(self, column: str | None) -> tuple[list[str], IntArray]:
        if not column:
            return ["method"], np.zeros(len(self.table), np.int64)
        methods, method_indices = self.table.parse_categories(column)
        if method_indices.min() < 0:
            raise self.table.build_cell_error(column, method_indices.argmin(), "names no method.")
        return methods, method_indices

    def _read_replicate_numbers(self, column: str | None) -> IntArray:
        """Return the values of `column` if they are positive integers, and otherwise number the rows in order."""
        if column is None:
            order = np.argsort(self._group_indices, kind="stable")
            sorted_groups = self._group_indices[order]
            numbers = np.empty_like(order)
            numbers[order] = np.arange(1, len(order) + 1) - np.searchsorted(sorted_groups, sorted_groups)
            return numbers
        values, codes = self.table.factorize_column(column)
        if None in values:
            raise self.table.build_cell_error(column, np.argmax(codes == values.index(None)), "names no replicate.")
        is_numbered = all(isinstance(value, int) and 0 < value < _MAX_REPLICATE_NUMBER for value in values)
        return np.array(values)[codes] if is_numbered else codes + 1

    def _reject_duplicate_rows(self, column: str) -> None:
        order = self._row_order
        is_duplicate = (np.diff(self._group_indices[order]) == 0) & (np.diff(self.replicate_numbers[order]) == 0)
        if is_duplicate.any():
            position = is_duplicate.argmax()
            problem = (
                f"repeats row {self.table.row_numbers[order[position]]}. "
                "Name the columns that distinguish them in --by or --method."
            )
            raise self.table.build_cell_error(column, order[position + 1], problem)

    def _find_present_fields(self, rows: IntArray) -> set[str]:
        """Return the fields that have a value in some of a method's `rows`. A gap in those fails its replicate."""
        present = {field for field, values in self.fields.items() if not np.isnan(values[rows]).all()}
        return present | {"lower", "upper"} if present & {"lower", "upper"} else present

    def _record_failures(self, method_index: int, rows: IntArray) -> None:
        for failure in find_failures(self.build_estimate(method_index, rows)):
            self.failure_codes[rows[failure.mask & (self.failure_codes[rows] == VALID)]] = len(self.failure_reasons)
            self.failure_reasons.append(failure.message.replace("NaN", "missing"))

"""Each group's n, mean and SD in real data."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from mcstudy.formatting import format_count
from mcstudy.kernels.compilation.jit import Array
from mcstudy.model.table_layout import GROUP, ColumnSpec, TableLayout
from mcstudy.table_io.subject_table import SubjectTable

_MAX_LISTED_ROWS = 24


class Descriptives(NamedTuple):
    """One column in one group, in raw units. The SD has the divisor n - 1."""

    group: str
    column: str
    n: int
    mean: float
    sd: float

    def format_note(self, counts_events: bool = False) -> str:
        """Return the line that `analyse` prints, with the mean and SD to the SD's third significant digit."""
        name = f"{self.column} in {self.group}" if self.group else self.column
        if counts_events:
            event_count = round(self.n * self.mean)
            return f"{name}: n {self.n:,}, {format_count(event_count, 'event')}, {self.n - event_count:,} censored."
        if not 1e-6 < self.sd < 1e12:
            return f"{name}: n {self.n:,}, mean {self.mean:.6g}, SD {self.sd:.3g}."
        decimals = max(0, 2 - math.floor(math.log10(self.sd)))
        return f"{name}: n {self.n:,}, mean {self.mean:z.{decimals}f}, SD {self.sd:.{decimals}f}."


def _describe_columns(group: str, columns: list[str], values: Array) -> Iterator[Descriptives]:
    for column, cells in zip(
        columns, np.ma.filled(values.reshape(len(values), -1).T.astype(float), np.nan), strict=True
    ):
        present = cells[~np.isnan(cells)]
        if len(present):
            sd = (present - present[0]).std(ddof=1) if len(present) > 1 else math.nan
            yield Descriptives(group, column, len(present), float(present.mean()), float(sd))


def _iterate_groups(
    layout: TableLayout, variable: ColumnSpec, arrays: Mapping[str, Array], subjects: SubjectTable
) -> Iterator[tuple[str, Array]]:
    """Yield each group's label and its values of `variable`. Factors are crossed, and clusters are not groups."""
    if len(variable.arrays) > 1:
        yield from zip(subjects.categories[GROUP].labels, (arrays[name] for name in variable.arrays), strict=True)
        return
    factors = [
        factor.column
        for factor in layout.schema.variables
        if factor.column in subjects.categories and factor.column in arrays and factor.role != "cluster"
    ]
    values = arrays[variable.name]
    if not factors:
        yield "", values
        return
    cells, indices = np.unique(np.array([arrays[name] for name in factors], int), axis=1, return_inverse=True)
    groups = np.split(values[np.argsort(indices, kind="stable")], np.cumsum(np.bincount(indices))[:-1])
    for codes, group_values in zip(cells.T, groups, strict=True):
        labels = (subjects.categories[name].labels[code - 1] for name, code in zip(factors, codes, strict=True))
        yield " / ".join(labels), group_values


def compute_descriptives(
    layout: TableLayout, arrays: Mapping[str, Array], subjects: SubjectTable
) -> list[Descriptives]:
    """Describe the responses among the `arrays` that were read from `subjects`."""
    rows: list[Descriptives] = []
    for variable in layout.responses or layout.variables[:1]:
        is_read = all(name in arrays for name in variable.arrays)
        if not is_read or variable.shape is None or len(variable.shape) > 1 or variable.kind in ("text", "category"):
            continue
        if len(variable.arrays) > 1 and GROUP not in subjects.categories:  # each group has its own columns
            for name in variable.arrays:
                rows += _describe_columns("", subjects.resolve_columns(name), arrays[name])
            continue
        for group, values in _iterate_groups(layout, variable, arrays, subjects):
            rows += _describe_columns(group, subjects.resolve_columns(variable.name), values)
    return rows


def format_descriptives(rows: list[Descriptives], counts_events: bool = False) -> list[str]:
    """Return a line for each of the first `rows`. With `counts_events`, they describe an event indicator."""
    lines = [row.format_note(counts_events) for row in rows[:_MAX_LISTED_ROWS]]
    return [*lines, f"... and {len(rows) - len(lines):,} more."] if len(rows) > len(lines) else lines

"""Convert between a row for each subject and the arrays of designs that count subjects."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mcstudy.errors import InputError
from mcstudy.kernels.compilation.jit import Array, FloatArray, IntArray
from mcstudy.kernels.sampling.streams import check_size
from mcstudy.model.design import Crossed, Design
from mcstudy.model.table_layout import GROUP
from mcstudy.table_io.subject_table import SubjectTable

_EVENT = "y"
_FREQUENCY = "count"  # an optional column: the number of subjects that a row represents
_TOTALS = ("events", "n")  # the columns that may replace _EVENT


class ObservedCounts(NamedTuple):
    """A count design's arrays from real data."""

    arrays: dict[str, Array]
    sizes: dict[str, int]  # the values of the design's size parameters


def _find_cross_table(design: Design) -> tuple[str, Crossed] | None:
    return next(((name, spec) for name, spec in design.counts.items() if isinstance(spec, Crossed)), None)


def list_count_roles(design: Design) -> list[str]:
    """Return the names that may be columns of the table, or keys of [data]."""
    if cross_table := _find_cross_table(design):
        _, crossed = cross_table
        return [crossed.first, crossed.second, _FREQUENCY]
    group_roles = [GROUP] if len(design.counts) > 1 else []
    return [_EVENT, *group_roles, _FREQUENCY, *_TOTALS]


def list_count_occasion_roles(design: Design) -> dict[str, bool]:
    """Return the roles that long-form data may give as occasions. Each takes one."""
    _, crossed = _find_cross_table(design) or (None, None)
    return dict.fromkeys((crossed.first, crossed.second), False) if crossed and crossed.paired else {}


def insert_empty_levels(design: Design, arrays: Mapping[str, Array], subjects: SubjectTable) -> dict[str, Array]:
    """Give a cross table the levels that no subject has, so that a category's index is its score."""
    name, crossed = _find_cross_table(design) or ("", None)
    if crossed is None or crossed.yes_no:
        return dict(arrays)
    rows, columns = (np.array(subjects.categories[role].scores) for role in (crossed.first, crossed.second))
    table = np.zeros((rows[-1], columns[-1]))
    table[np.ix_(rows - 1, columns - 1)] = arrays[name]
    return {name: table}


def expand_counts(design: Design, arrays: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, IntArray]:
    """Expand one replicate's `arrays` to columns with a row for each subject. `values` are the cell's parameters."""
    if cross_table := _find_cross_table(design):
        name, crossed = cross_table
        table = arrays[name]
        first_codes = dict.fromkeys((crossed.first, crossed.second), 0 if crossed.yes_no else 1)
    else:
        table = np.array([[values[str(size)] - arrays[name], arrays[name]] for name, size in design.counts.items()])
        first_codes = {GROUP: 1, _EVENT: 0}
    check_size(int(table.sum()))
    indices = np.repeat(np.indices(table.shape).reshape(2, -1), table.ravel().astype(np.int64), axis=1)
    return {
        name: index + first_code
        for (name, first_code), index in zip(first_codes.items(), indices, strict=True)
        if name in list_count_roles(design)
    }


def _read_frequencies(subjects: SubjectTable) -> FloatArray:
    if not subjects.has_role(_FREQUENCY):
        return np.ones(len(subjects.table))
    subjects.notes.append(f"Each row stands for as many subjects as its {subjects.resolve_column(_FREQUENCY)}.")
    return subjects.read_values(_FREQUENCY, "count")


def _read_cross_table(subjects: SubjectTable, crossed: Crossed) -> Array:
    roles = (crossed.first, crossed.second)
    frequencies = _read_frequencies(subjects)
    if crossed.yes_no:
        rows, columns = (subjects.read_values(role, "binary") for role in roles)
        row_count = column_count = 2
    else:
        for role in roles:
            subjects.exclude_unlabelled_rows(role)
        if crossed.paired:
            rows, columns = (codes - 1 for codes in subjects.read_categories(*roles).codes)
        else:
            rows, columns = (subjects.read_categories(role).codes[0] - 1 for role in roles)
        row_count, column_count = (len(subjects.categories[role].labels) for role in roles)
    check_size(row_count * column_count)
    included = subjects.included_mask
    flat_indices = (rows[included] * column_count + columns[included]).astype(np.int64)
    return np.bincount(flat_indices, frequencies[included], row_count * column_count).reshape(row_count, column_count)


def _read_events(subjects: SubjectTable) -> tuple[FloatArray, FloatArray]:
    """Return each row's number of events and number of subjects."""
    if subjects.has_role(_EVENT) or not all(map(subjects.has_role, _TOTALS)):
        sizes = _read_frequencies(subjects)
        return sizes * subjects.read_values(_EVENT, "binary"), sizes
    events, sizes = (subjects.read_values(role, "count") for role in _TOTALS)
    if (is_invalid := events > sizes).any():
        column = subjects.resolve_column("events")
        raise subjects.table.build_cell_error(column, is_invalid.argmax(), "is more than its n.")
    return events, sizes


def count_subjects(design: Design, subjects: SubjectTable) -> ObservedCounts:
    """Count `subjects` into the arrays of `design`."""
    if cross_table := _find_cross_table(design):
        name, crossed = cross_table
        return ObservedCounts(arrays={name: _read_cross_table(subjects, crossed)}, sizes={})
    events, sizes = _read_events(subjects)
    groups = subjects.read_groups(len(design.counts)) if len(design.counts) > 1 else np.ones(len(events))
    counts = ObservedCounts(arrays={}, sizes={})
    descriptions = []
    for group, (name, size_parameter) in enumerate(design.counts.items(), 1):
        mask = subjects.included_mask & (groups == group)
        size = int(sizes[mask].sum())
        counts.arrays[name] = events[mask].sum()
        counts.sizes[str(size_parameter)] = size
        descriptions.append(f"{counts.arrays[name]:,.0f} of {size:,}")
    subjects.notes.append(f"Events: {', '.join(descriptions)}.")
    if not all(counts.sizes.values()):
        raise InputError(f"{subjects.table.source} has no usable rows. {' '.join(subjects.describe_exclusions())}")
    return counts

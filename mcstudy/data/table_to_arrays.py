"""Convert a table of subjects to a design's arrays: the inverse of the table layout."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from mcstudy.errors import InputError
from mcstudy.kernels.compilation.jit import Array, BoolArray
from mcstudy.model.table_layout import GROUP, ColumnSpec, TableLayout
from mcstudy.table_io.header import normalize_name, strip_units
from mcstudy.table_io.predictors import is_categorical, read_indicators
from mcstudy.table_io.subject_table import SubjectTable


class _ParsedVariable(NamedTuple):
    values: dict[str, Array | None]  # by column, for every row of the table; None for a categorical predictor
    missing_masks: dict[str, BoolArray]  # by column


def list_roles(layout: TableLayout) -> list[str]:
    """Return the names that may be columns of the table, or keys of [data]."""
    names = [name for variable in layout.variables for name in (variable.name, *variable.arrays)]
    return list(dict.fromkeys([GROUP, *names] if layout.group_count else names))


def list_occasion_roles(layout: TableLayout) -> dict[str, bool]:
    """Return the variables that long-form data may give as occasions, and whether each takes several."""
    responses = layout.responses or layout.variables[:1]
    roles = {variable.name: bool(variable.shape) for variable in responses if variable.shape is not None}
    return roles if len(roles) > 1 or any(roles.values()) else {}


def _find_grouping_column(subjects: SubjectTable, group_count: int, roles: Collection[str]) -> str | None:
    """Return a column, other than those of `roles`, that has `group_count` values which repeat."""
    for column in subjects.table.columns:
        if normalize_name(strip_units(column.name)).startswith(tuple(map(normalize_name, roles))):
            continue
        cells = column.cells.filter(column.nonempty_mask)
        if len(cells) > group_count + 1 and pc.count_distinct(cells).as_py() == group_count:
            return column.name
    return None


def has_group_columns(layout: TableLayout, subjects: SubjectTable) -> bool:
    """Return whether each group has its own columns, such as y1 and y2, in place of a `group` column.

    Raise InputError if those columns may equally be repeated tests of the same subjects.
    """
    if not layout.group_count or GROUP in subjects.settings.columns:
        return False
    arrays = [name for variable in layout.variables for name in variable.arrays if len(variable.arrays) > 1]
    if any(name in subjects.settings.columns for name in arrays):
        return True
    first, *_ = layout.variables
    if subjects.has_role(GROUP) or not all(map(subjects.has_role, first.arrays)):
        return False
    other_column = _find_grouping_column(subjects, layout.group_count, arrays)
    if other_column or any(variable.column_count_parameter for variable in layout.schema.variables):
        raise InputError(
            f"{subjects.table.source}: {' and '.join(first.arrays)} may be repeated tests of the same subjects, or one "
            f'column for each group. For tests, name the group column: data.group="{other_column or "its heading"}". '
            f"For groups, name the first group's column: data.{first.arrays[0]}={first.arrays[0]}."
        )
    return True


def _resolve_columns(variable: ColumnSpec, subjects: SubjectTable) -> list[str]:
    if not variable.shape:
        return [subjects.resolve_column(variable.name)]
    columns = subjects.resolve_columns(variable.name) if len(variable.shape) == 1 else variable.columns
    if variable.is_outcome and len(columns) == 1 < len(variable.columns):  # one trial has no retest
        raise InputError(
            f"{variable.name} needs two or more columns, and has only {columns[0]}.{subjects.describe_long_form()}"
        )
    return columns


def _parse_variable(variable: ColumnSpec, subjects: SubjectTable, is_predictor: bool = False) -> _ParsedVariable:
    parsed = _ParsedVariable({}, {})
    for column in _resolve_columns(variable, subjects):
        is_text = variable.kind in ("text", "category")
        if is_text or (is_predictor and is_categorical(subjects, column)):
            names, codes = subjects.table.parse_categories(column, ignore_case=True)
            parsed.values[column] = np.array([*names, ""])[codes] if is_text else None
            parsed.missing_masks[column] = codes < 0
        else:
            parsed.values[column] = values = subjects.parse_column(column, variable.kind)
            parsed.missing_masks[column] = np.isnan(values)
    return parsed


def _stack_columns(variable: ColumnSpec, parsed: _ParsedVariable, subjects: SubjectTable) -> Array:
    """Return `variable` as a (row, ...) array. Call it after the exclusions, which may remove a category."""
    columns: dict[str, Array] = {}
    for name, values in parsed.values.items():
        columns |= read_indicators(subjects, name) if values is None else {name: values}
    is_recoded = columns.keys() != parsed.values.keys()
    if len(columns) > len(parsed.values) and len(variable.shape or ()) != 1:
        raise InputError(
            f"{subjects.table.source}: {next(iter(parsed.values))} has {len(columns) + 1} categories, but "
            f"{variable.name} takes numbers or two categories. To score ordered categories 1, 2, ..., list them in "
            "data.order and the column in data.numeric."
        )
    if variable.shape and (is_recoded or variable.name in subjects.settings.columns):
        numbered = ", ".join(f"{number} = {name}" for number, name in enumerate(columns, 1))
        subjects.add_note(f"{variable.name}: {numbered}.")
    elif is_recoded:
        subjects.add_note(f"{variable.name}: {next(iter(columns))}.")
    shape = (-1,) if len(variable.shape or ()) == 1 else variable.shape or ()
    return np.stack(list(columns.values()), axis=1).reshape(len(subjects.table), *shape)


def _convert_values(variable: ColumnSpec, values: Array, subjects: SubjectTable) -> Array:
    """Return `values` with the type and the number of axes that the design gives `variable`."""
    if len(values) < (1 if variable.shape is None else 2):
        reasons = " ".join(subjects.describe_exclusions())
        raise InputError(f"{subjects.table.source} has too few usable rows for {variable.name}. {reasons}".strip())
    is_missing = np.isnan(values) if values.dtype.kind == "f" else np.False_
    if is_missing.any():
        values = np.where(is_missing, 0.0, values)
    if variable.dtype.kind in "biu" and (values.astype(variable.dtype) == values).all():
        values = values.astype(variable.dtype)
    if is_missing.any():
        return np.ma.MaskedArray(values, is_missing)
    if variable.shape is None and (values != values[0]).any():
        raise InputError(f"{subjects.table.source}: {variable.name} must be the same in every row.")
    return values[0] if variable.shape is None else values


def _read_subject_set(
    variables: Sequence[ColumnSpec], subjects: SubjectTable, incomplete_names: Collection[str]
) -> dict[str, Array]:
    """Read `variables` of the same subjects, whose columns may end before the table does."""
    parsed = {variable: _parse_variable(variable, subjects) for variable in variables}
    missing_masks = {column: mask for result in parsed.values() for column, mask in result.missing_masks.items()}
    is_empty = np.all([*missing_masks.values()], axis=0)
    required = [result for variable, result in parsed.items() if variable.name not in incomplete_names]
    is_complete = ~np.any([is_empty, *(mask for result in required for mask in result.missing_masks.values())], axis=0)
    is_trailing = np.logical_and.accumulate(is_empty[::-1])[::-1]
    is_omitted = ~is_complete & ~is_trailing & subjects.included_mask
    if is_omitted.any():
        subjects.add_note(
            f"Left out of {', '.join(missing_masks)}: {subjects.describe_rows(is_omitted)}, with no value."
        )
    arrays = {}
    for variable, result in parsed.items():
        values = _stack_columns(variable, result, subjects)
        if variable.kind == "category":
            values = np.unique(values, return_inverse=True)[1] + 1.0 - ("" in values)
        arrays[variable.name] = _convert_values(variable, values[is_complete & subjects.included_mask], subjects)
    return arrays


def _read_unequal_columns(
    variables: Sequence[ColumnSpec], subjects: SubjectTable, incomplete_names: Collection[str]
) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    for subject_set in dict.fromkeys(variable.subject_set for variable in variables):
        members = [variable for variable in variables if variable.subject_set == subject_set]
        arrays |= _read_subject_set(members, subjects, incomplete_names)
    return arrays


def _exclude_incomplete_rows(
    parsed: Mapping[ColumnSpec, _ParsedVariable], subjects: SubjectTable, incomplete_names: Collection[str]
) -> None:
    optional_masks: list[BoolArray] = []
    for variable, result in parsed.items():
        is_numeric = all(values is not None for values in result.values.values())
        if variable.name in incomplete_names and is_numeric:
            optional_masks += result.missing_masks.values()
            continue
        for column, mask in result.missing_masks.items():
            subjects.exclude_rows(f"no {column}", mask)
    if optional_masks:
        subjects.exclude_rows("no value", np.all(optional_masks, axis=0))


def _read_category_codes(variable: ColumnSpec, subjects: SubjectTable, groups: Array | None) -> Array:
    categories = subjects.read_categories(variable.name)
    (codes,) = categories.codes
    if groups is not None and np.intersect1d(codes[groups == 1], codes[groups == 2]).size:
        subjects.add_note(f"A label of {categories.heading} that is in both groups is taken as two different ones.")
    return codes


def _read_rows(
    layout: TableLayout, variables: Sequence[ColumnSpec], subjects: SubjectTable, incomplete_names: Collection[str]
) -> dict[str, Array]:
    """Read `variables` from the same rows, and split them by group if the layout has groups."""
    responses = layout.responses
    parsed = {}
    for variable in variables:
        is_predictor = bool(responses) and variable not in responses and variable.kind == "number"
        parsed[variable] = _parse_variable(variable, subjects, is_predictor)
        if variable.name not in incomplete_names:  # now, so that later variables need be valid only in the other rows
            _exclude_incomplete_rows({variable: parsed[variable]}, subjects, ())
    _exclude_incomplete_rows(parsed, subjects, incomplete_names)
    groups = subjects.read_groups(layout.group_count) if layout.group_count else None
    # The group is coded first, because data.groups may exclude rows.
    values_by_variable = {
        variable: _read_category_codes(variable, subjects, groups)
        if variable.kind == "category"
        else _stack_columns(variable, parsed[variable], subjects)
        for variable in sorted(variables, key=lambda variable: variable.name != GROUP)
    }
    included = subjects.included_mask
    arrays = {}
    for variable in variables:
        values = values_by_variable[variable]
        if len(variable.arrays) == 1:
            arrays[variable.name] = _convert_values(variable, values[included], subjects)
            continue
        for group, name in enumerate(variable.arrays, 1):
            labelled = variable._replace(
                name=f"{variable.name} in group {subjects.categories[GROUP].labels[group - 1]}"
            )
            arrays[name] = _convert_values(labelled, values[included & (groups == group)], subjects)
    return arrays


def read_arrays(
    layout: TableLayout, variables: Sequence[ColumnSpec], subjects: SubjectTable, incomplete_names: Collection[str] = ()
) -> dict[str, Array]:
    """Return the arrays of `variables`, from the subjects who have them all.

    Of the variables in `incomplete_names` a subject needs only one value, and the missing ones are masked.
    """
    if has_group_columns(layout, subjects):
        by_group = [
            variable._replace(name=name, subject_set=(group,))
            for variable in variables
            for group, name in enumerate(variable.arrays)
        ]
        reference = ", ".join(_resolve_columns(by_group[0], subjects))
        subjects.add_note(f"Each group has its own columns. The reference is {reference}.")
        return _read_unequal_columns(by_group, subjects, incomplete_names)
    if len({variable.subject_set for variable in variables if variable.shape is not None}) > 1:
        return _read_unequal_columns(variables, subjects, incomplete_names)
    return _read_rows(layout, variables, subjects, incomplete_names)

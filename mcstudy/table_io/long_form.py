"""Pivot a table with a row for each measurement to one with a row for each subject."""

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mcstudy.errors import InputError
from mcstudy.table_io.category_order import infer_order, resolve_labels
from mcstudy.table_io.columns import Column, Indices, normalize_label
from mcstudy.table_io.data_settings import DataSettings
from mcstudy.table_io.header import normalize_name, strip_units
from mcstudy.table_io.table import CategoricalColumn, InputTable, format_row_numbers
from mcstudy.table_io.treatment_sequences import build_sequence_column, find_treatment_column

GROUP = "group"
_ROW_INDEX_NAMES = ("", "index", "unnamed:_0")  # as R and pandas write them
_ADVICE = 'List them in order in the study\'s [data] table, as in occasions = ["before", "after"].'


class WideTable(NamedTuple):
    """The result of a pivot."""

    table: InputTable  # a column for each occasion, and those that are constant within subjects
    subject_labels: list[str]
    occasions_by_role: dict[str, list[str]]
    notes: list[str]


def _read_labels(table: InputTable, column: str, values: Column) -> CategoricalColumn:
    labels = table.parse_categories(column, ignore_case=True)
    if (is_unlabelled := (labels.codes < 0) & values.nonempty_mask).any():
        problem = "is missing. In long form, every row with a value needs its subject and its occasion."
        raise table.build_cell_error(column, is_unlabelled.argmax(), problem)
    return labels


def _encode_column(column: Column) -> Indices:
    """Return each cell's category, or -1 if it is missing. The column's name need not be unique in its table."""
    return InputTable("", [column]).parse_categories(column.name, ignore_case=True).codes


def _find_conflict(codes: Indices, subject_codes: Indices) -> int | None:
    """Return the index of a row whose code differs from another of its subject's, or None."""
    rows = np.flatnonzero((codes >= 0) & (subject_codes >= 0))
    first_codes = np.zeros(subject_codes.max() + 1, int)
    first_codes[subject_codes[rows[::-1]]] = codes[rows[::-1]]
    conflicts = rows[codes[rows] != first_codes[subject_codes[rows]]]
    return int(conflicts[0]) if len(conflicts) else None


def _select_value_column(
    table: InputTable, settings: DataSettings, roles: Collection[str], subject: str, reserved_names: Collection[str]
) -> str:
    """Return the column of measurements: as [data] names it, or the only one that varies within subjects."""
    if name := settings.get_value("value"):
        return table.resolve_name(name)
    for role in roles if len(roles) == 1 else ():
        names = settings.columns.get(role, [role])
        if len(names) == 1 and names[0] in table:
            settings.columns.pop(role, None)
            return table.resolve_name(names[0])
    subject_codes = table.parse_categories(subject, ignore_case=True).codes
    reserved = {*map(normalize_name, reserved_names), *_ROW_INDEX_NAMES}
    others = [column for column in table.columns if normalize_name(strip_units(column.name)) not in reserved]
    others = [column for column in others if normalize_name(column.name) not in reserved]
    varying = [column.name for column in others if _find_conflict(_encode_column(column), subject_codes) is not None]
    candidates = varying or [column.name for column in others]
    numeric = [name for name in candidates if np.greater(*table.count_cell_types(name))]
    if len(numeric or candidates) != 1:
        raise InputError(
            f"{table.source}: the measurements may be in any of the columns {', '.join(numeric or candidates)}. "
            "Name one with data.value."
            if candidates
            else f"{table.source} has no column of measurements beside the subject and the occasion."
        )
    return (numeric or candidates)[0]


def _match_occasions(labels: Sequence[str], roles: Collection[str]) -> dict[str, list[str]]:
    """Return the `labels` that are named after each role, as "pre", or "Pre 1" and "Pre 2"."""
    matches = {}
    for role in roles:
        pattern = re.compile(rf"{re.escape(normalize_name(role))}(?:[-_]?test)?[-_]?(\d*)")
        numbers = {
            label: int(match[1] or 0) for label in labels if (match := pattern.fullmatch(normalize_label(label)))
        }
        matches[role] = sorted(numbers, key=numbers.__getitem__)
    return matches


def _assign_by_position(occasions: list[str], roles: Mapping[str, bool]) -> dict[str, list[str]] | None:
    """Give each role one of `occasions`, and the rest to the last role if it has several columns."""
    if len(occasions) < len(roles) or (len(occasions) > len(roles) and not [*roles.values()][-1]):
        return None
    *first_roles, last_role = roles
    assigned = {role: [occasion] for role, occasion in zip(first_roles, occasions, strict=False)}
    return assigned | {last_role: occasions[len(first_roles) :]}


def _assign_occasions(
    table: InputTable, settings: DataSettings, roles: Mapping[str, bool], column: Column, labels: list[str]
) -> dict[str, list[str]]:
    """Return the occasions of each role."""
    location = f"{table.source}: {column.name} has the occasions {', '.join(labels[:12])}"
    if any(role in settings.columns for role in roles):
        if settings.get_list("occasions"):
            raise InputError(f"Set either data.occasions or data.{' and data.'.join(roles)}, not both.")
        return {role: resolve_labels(settings.columns.pop(role, [role]), labels, column, "occasions") for role in roles}
    listed = settings.get_list("occasions") or settings.find_order(["occasion", column.name], labels)
    occasions = resolve_labels(listed, labels, column, "occasions") if listed else labels
    by_name = _match_occasions(occasions, roles)
    is_named = all(by_name.values()) and sum(map(len, by_name.values())) == len(occasions)
    if is_named and not (listed and _assign_by_position(occasions, roles)):
        return by_name
    if not listed:
        order = infer_order(labels, [column])
        if not order.is_known:
            raise InputError(f"{location}, whose order is unknown. {_ADVICE}")
        occasions = [label for label in resolve_labels(order.levels, labels, column) if label in labels]
    if (assigned := _assign_by_position(occasions, roles)) is None:
        raise InputError(
            f"{location}, but the design has {' and '.join(roles)}. Select {len(roles)} with data.occasions, or list "
            f"each one's occasions, as in data.{next(iter(roles))}."
        )
    return assigned


def _identify_subjects(
    table: InputTable, subjects: CategoricalColumn, occasion_codes: Indices, group: str | None
) -> CategoricalColumn:
    """Return the subjects, told apart by `group` if each group numbers its own."""
    is_labelled = (subjects.codes >= 0) & (occasion_codes >= 0)
    keys = (subjects.codes * (occasion_codes.max() + 1) + occasion_codes)[is_labelled]
    if group is None or len(np.unique(keys)) == len(keys):
        return subjects
    group_names, group_codes = table.parse_categories(group, ignore_case=True)
    if (group_codes[is_labelled] < 0).any():
        return subjects
    pairs, codes = np.unique(np.c_[group_codes, subjects.codes][is_labelled], axis=0, return_inverse=True)
    all_codes = np.full(len(table), -1)
    all_codes[is_labelled] = codes
    return CategoricalColumn([f"{subjects.names[code]} ({group_names[index]})" for index, code in pairs], all_codes)


def _index_rows(table: InputTable, subject: str, subjects: CategoricalColumn, rows: Indices) -> Indices:
    """Return each subject's index among `rows`, those of one occasion; -1 if the subject has none."""
    indices = np.full(len(subjects.names), -1)
    indices[subjects.codes[rows[::-1]]] = rows[::-1]
    if len(repeated := rows[indices[subjects.codes[rows]] != rows]):
        first_row_number = table.row_numbers[indices[subjects.codes[repeated[0]]]]
        problem = f"has the same occasion in row {first_row_number}. Keep one row for each subject and occasion."
        raise table.build_cell_error(subject, repeated[0], problem)
    return indices


def _collapse_columns(
    table: InputTable, columns: Sequence[Column], subjects: CategoricalColumn, required_names: Collection[str]
) -> list[Column]:
    """Return each subject's cell in the `columns` that are constant within subjects. `required_names` must be."""
    collapsed = []
    required = {*map(normalize_name, required_names)}
    for column in columns:
        codes = _encode_column(column)
        conflict = _find_conflict(codes, subjects.codes)
        if conflict is not None and required & {normalize_name(column.name), normalize_name(strip_units(column.name))}:
            problem = "differs from another row of the same subject, but the design has one value for each subject."
            raise table.build_cell_error(column.name, conflict, problem)
        if conflict is None:
            rows = np.flatnonzero(subjects.codes >= 0)
            rows = rows[np.argsort(codes[rows] >= 0, kind="stable")]  # a value overwrites a blank
            indices = np.zeros(len(subjects.names), int)
            indices[subjects.codes[rows]] = rows
            collapsed.append(dataclasses.replace(column.select_rows(indices), row_numbers=table.row_numbers[indices]))
    return collapsed


def pivot_table(
    table: InputTable,
    settings: DataSettings,
    roles: Mapping[str, bool],
    other_roles: Collection[str],
    sequence_role: str | None = None,
) -> WideTable:
    """Pivot `table` by data.subject and data.occasion.

    Args:
        table: The long table.
        settings: The [data] table. The entries of `roles` are removed from its `columns`.
        roles: The roles that are measured on occasions, in time order, and whether each takes several.
        other_roles: The roles that have one value for each subject.
        sequence_role: The one of `other_roles` that a column of treatments can determine, in a crossover trial.
    """
    key_columns = {key: settings.get_value(key) or key for key in ("subject", "occasion")}
    for key, name in key_columns.items():
        if name == key and name not in table:
            raise InputError(f"Long-form data need both data.subject and data.occasion, and data.{key} is not set.")
    subject, occasion = map(table.resolve_name, key_columns.values())
    treatment = find_treatment_column(table, settings, sequence_role) if sequence_role else None
    other_names = [name for role in other_roles for name in settings.columns.get(role, [role])]
    other_names += [treatment] if treatment else []
    values = table.get_column(_select_value_column(table, settings, roles, subject, [subject, occasion, *other_names]))
    labels, occasion_codes = _read_labels(table, occasion, values)
    occasions_by_role = _assign_occasions(table, settings, roles, table.get_column(occasion), labels)
    group = settings.columns.get(GROUP, [GROUP])[0]
    has_groups = GROUP in other_roles and group in table
    subjects = _identify_subjects(
        table, _read_labels(table, subject, values), occasion_codes, group if has_groups else None
    )
    columns = []
    occasion_rows = []
    is_used = np.zeros(len(table), bool)
    names_by_label = {label: f"{occasion} {label}" if label.isdecimal() else label for label in labels}
    for label in (label for names in occasions_by_role.values() for label in names):
        is_selected = (occasion_codes == labels.index(label)) & (subjects.codes >= 0)
        indices = _index_rows(table, subject, subjects, np.flatnonzero(is_selected))
        column = values.select_rows(indices)
        columns.append(dataclasses.replace(column, name=names_by_label[label], row_numbers=table.row_numbers[indices]))
        occasion_rows.append(indices)
        is_used |= is_selected
    other_columns = [
        column for column in table.columns if column.name not in (values.name, occasion, subject, treatment)
    ]
    columns += _collapse_columns(table, other_columns, subjects, other_names)
    assignments = "; ".join(f"{role} = {', '.join(names)}" for role, names in occasions_by_role.items())
    notes = [f"Long form, by {subject} and {occasion}: {assignments}."]
    if treatment and sequence_role:
        has_value = _encode_column(values) >= 0
        rows_by_period = [np.where(has_value[rows], rows, -1) for rows in occasion_rows]
        sequences, note = build_sequence_column(table, settings, treatment, sequence_role, rows_by_period)
        columns.append(sequences)
        settings.columns[sequence_role] = [treatment]
        notes.append(note)
    if (is_omitted := ~is_used & values.nonempty_mask).any():
        notes.append(f"Left out {format_row_numbers(table.row_numbers[is_omitted])}: another {occasion}.")
    wide = InputTable(table.source, columns, prefers_decimal_comma=table.prefers_decimal_comma)
    columns_by_role = {role: [names_by_label[label] for label in names] for role, names in occasions_by_role.items()}
    return WideTable(wide, subjects.names, columns_by_role, notes)

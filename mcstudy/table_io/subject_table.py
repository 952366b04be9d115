"""Read a table of real subjects column by column, recording each interpretation and each excluded row."""

import collections
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mcstudy.errors import InputError
from mcstudy.table_io.category_order import BINARY_VALUES, CategoryOrder, infer_order, resolve_labels
from mcstudy.table_io.columns import Column, Mask, normalize_label
from mcstudy.table_io.data_settings import LONG_FORM_KEYS, DataSettings
from mcstudy.table_io.header import normalize_name, strip_units
from mcstudy.table_io.long_form import GROUP, pivot_table
from mcstudy.table_io.reading import read_table
from mcstudy.table_io.summary_rows import drop_summary_rows
from mcstudy.table_io.table import format_row_numbers
from mcstudy.table_io.treatment_sequences import TREATMENT

type Values = NDArray[np.float64]

_MAX_LISTED_CATEGORIES = 12
_SUMMARY_ADVICE = "List the numbers of all summary rows in data.summary_rows, or set it to [] if there is none."
_EXPECTED_VALUES = {
    "binary": 'is not 1 or 0, or yes or no. Give other labels in data.order, as in { %s = ["no event", "event"] }.',
    "count": "is not a count.",
}


class Categories(NamedTuple):
    """Columns that are coded with shared categories.

    Attributes:
        heading: The columns' names.
        labels: The categories that occur in the included rows, in order.
        codes: For each column, each row's position in `labels`, from 1; NaN if it has none.
        scores: Each label's position, from 1, on the entire scale, whose other levels do not occur.
        is_ordered: False if the order of `labels` is only alphabetical.
    """

    heading: str
    labels: list[str]
    codes: list[Values]
    scores: list[int]
    is_ordered: bool

    def describe_missing_order(self) -> str:
        """Return the advice for categories whose order is required but unknown."""
        return (
            f"the order of the categories of {self.heading} ({', '.join(self.labels[:_MAX_LISTED_CATEGORIES])}). "
            f'List them from lowest to highest in [data]: order = {{ "{self.heading.split(" and ")[0]}" = [...] }}'
        )


class SubjectTable:
    """A user's table, addressed by role: a column's name as `sample` writes it.

    Attributes:
        settings: The study's [data] table.
        table: The unparsed table, with a row for each subject.
        notes: Sentences that tell the user how the table was interpreted.
        categories: The categories that have been read, by role.
    """

    def __init__(
        self,
        source: object,
        mapping: Mapping[str, object],
        roles: Collection[str],
        occasion_roles: Mapping[str, bool] | None = None,
        sequence_role: str | None = None,
    ) -> None:
        """Read `source` as the [data] table `mapping` says.

        `occasion_roles` are the `roles` that long-form data may give as occasions, in time order, and whether each
        takes several. `sequence_role` is the role that such data may give as a column of treatments.
        """
        self._allows_long_form = bool(occasion_roles) and {"subject", "occasion"}.isdisjoint(roles)
        long_form_keys = (*LONG_FORM_KEYS, TREATMENT) if sequence_role else LONG_FORM_KEYS
        self.settings = DataSettings(mapping, roles, long_form_keys if self._allows_long_form else ())
        key_columns = [name for key in ("subject", "occasion") for name in self.settings.get_list(key) or ()]
        expected_names = [
            name for role in roles for name in self.settings.columns.get(role, [role, f"{role}_1", f"{role}1"])
        ]
        self.table = read_table(source, key_columns + expected_names, self.settings.get_value("sheet"))
        self.notes: list[str] = []
        self.categories: dict[str, Categories] = {}
        self._row_count = len(self.table)
        self._exclusions: dict[str, Mask] = {}
        self._scored_levels: dict[str, list[str]] = {}
        self._subject_labels: list[str] = []
        self._se_column: str | None = None
        self._mapping = dict(self.settings.columns)
        self._drop_summary_rows()
        if occasion_roles and key_columns:
            self._pivot(occasion_roles, [role for role in roles if role not in occasion_roles], sequence_role)
        self._columns_without_units = collections.defaultdict(list)
        for name in self.table.names:
            self._columns_without_units[normalize_name(strip_units(name))].append(name)
        for role in roles:
            if (column := self._find_column(role)) and role not in self._mapping and role not in self.table:
                self._mapping[role] = [column]

    def _drop_summary_rows(self) -> None:
        listed = self.settings.get_list("summary_rows")
        if listed is None:
            row_numbers = drop_summary_rows(self.table, _SUMMARY_ADVICE)
        else:
            row_numbers = np.array([int(text) if text.isdecimal() else -1 for text in listed], int)
            if not np.isin(row_numbers, self.table.row_numbers).all() or len(row_numbers) >= len(self.table):
                raise InputError(f"data.summary_rows must list the numbers of some rows of data, not {listed}.")
            self.table.drop_rows(np.isin(self.table.row_numbers, row_numbers))
        if len(row_numbers):
            self.notes.append(f"Left out {format_row_numbers(row_numbers)}: a summary, not a subject.")

    def _pivot(
        self, occasion_roles: Mapping[str, bool], other_roles: Collection[str], sequence_role: str | None
    ) -> None:
        wide = pivot_table(self.table, self.settings, occasion_roles, other_roles, sequence_role)
        self.table = wide.table
        self._row_count = len(wide.table)
        self._subject_labels = wide.subject_labels
        self._mapping = self.settings.columns | wide.occasions_by_role
        self.notes += wide.notes

    def _find_column(self, name: str) -> str | None:
        """Return the column called `name`, which may be followed by units, as in "Pre (cm)"."""
        if name in self.table:
            return name
        candidates = self._columns_without_units.get(normalize_name(name), [])
        return candidates[0] if len(candidates) == 1 else None

    def _find_numbered_columns(self, role: str) -> list[str]:
        """Return the columns role_1, role_2 and so on, or role1, role2 and so on."""
        for separator in ("_", ""):
            candidates = (self._find_column(f"{role}{separator}{number}") for number in itertools.count(1))
            if columns := list(itertools.takewhile(bool, candidates)):
                return list(map(str, columns))
        return []

    def has_role(self, role: str) -> bool:
        """Return whether [data] maps `role` or the table has a column for it."""
        return role in self._mapping or role in self.table or bool(self._find_numbered_columns(role))

    def substitute_se(self, variance_role: str, se_role: str) -> None:
        """Read `variance_role` as the square of `se_role`, if [data] maps that or the table has only that column."""
        is_se_mapped = se_role in self.settings.columns
        if is_se_mapped and variance_role in self.settings.columns:
            raise InputError(f"Set either data.{variance_role} or data.{se_role}, not both.")
        if is_se_mapped or (self.has_role(se_role) and not self.has_role(variance_role)):
            self._se_column = self.resolve_column(se_role)
            self._mapping[variance_role] = [self._se_column]
            self.add_note(f"{variance_role} is the square of {self._se_column}.")
        elif not self.has_role(variance_role):
            raise InputError(
                f"{self.table.source} has no column '{variance_role}' or '{se_role}'; it has "
                f"{', '.join(self.table.names[:20])}. Name one with data.{variance_role} or data.{se_role}."
            )

    def count_columns(self, role: str) -> int:
        """Count the columns of `role`."""
        return len(self._mapping.get(role) or ([role] if role in self.table else self._find_numbered_columns(role)))

    def describe_long_form(self) -> str:
        """Return a sentence on the keys for long-form data, after a space, if they apply and are not set."""
        if not self._allows_long_form or self._subject_labels:
            return ""
        return " For long-form data, with a row for each measurement, name the columns data.subject and data.occasion."

    def resolve_column(self, role: str) -> str:
        """Return the name of the only column of `role`."""
        names = self._mapping.get(role, [role])
        if len(names) != 1:
            raise InputError(f"data.{role} takes one column here, not {len(names)}: {', '.join(names)}.")
        if role not in self._mapping and role not in self.table:
            available = ", ".join(filter(None, self.table.names[:20]))
            similar_names = (name for name in self.table.names if normalize_name(name).startswith(role))
            raise InputError(
                f"{self.table.source} has no column '{role}'; it has {available}. Specify the column in the study's "
                f'[data] table, or add data.{role}="{next(similar_names, "its heading")}" to the command.'
                f"{self.describe_long_form()}"
            )
        return self.table.resolve_name(names[0])

    def resolve_columns(self, role: str) -> list[str]:
        """Return the names of the columns of `role`: those that [data] lists, or role_1, role_2 and so on."""
        if role in self._mapping:
            return [self.table.resolve_name(name) for name in self._mapping[role]]
        if not self.has_role(role):
            raise InputError(
                f"{self.table.source} has no columns {role}_1, {role}_2, ... List those to use in the study's [data] "
                f'table, as in {role} = ["first", "second"].{self.describe_long_form()}'
            )
        return [self.table.resolve_name(name) for name in self._find_numbered_columns(role) or [role]]

    def list_aliases(self, column: str) -> list[str]:
        """Return the names by which [data] may refer to `column`: its own, its source's and its role's."""
        roles = [role for role, names in self._mapping.items() if normalize_name(column) in map(normalize_name, names)]
        return [column, strip_units(column), self.table.get_column(column).source_name, *roles]

    def add_note(self, note: str) -> None:
        """Record `note`, unless it has been recorded."""
        if note not in self.notes:
            self.notes.append(note)

    @property
    def included_mask(self) -> Mask:
        """Which rows have not been excluded."""
        return ~np.any([np.zeros(len(self.table), bool), *self._exclusions.values()], axis=0)

    def exclude_rows(self, reason: str, mask: Mask) -> None:
        """Exclude the rows in `mask`, and record `reason` for those that were still included."""
        if (newly_excluded := mask & self.included_mask).any():
            self._exclusions[reason] = self._exclusions.get(reason, False) | newly_excluded

    def describe_rows(self, mask: Mask) -> str:
        """Name the rows in `mask`, or in long-form data their subjects."""
        if self._subject_labels:
            return format_row_numbers(list(itertools.compress(self._subject_labels, mask)), "subject")
        return format_row_numbers(self.table.row_numbers[mask])

    def describe_exclusions(self) -> list[str]:
        """Return one sentence for each reason for which rows were excluded."""
        return [f"Left out {self.describe_rows(mask)}: {reason}." for reason, mask in self._exclusions.items()]

    def describe_usage(self) -> str:
        """Return a sentence that names the columns and counts the rows that were used."""
        table = self.table
        columns = dict.fromkeys(column.source_name for column in table.columns if column.name in table.used_names)
        counts = f"{self.included_mask.sum():,} of {self._row_count:,} {'subjects' if self._subject_labels else 'rows'}"
        return f"{table.source}: used {', '.join(columns)} from {counts}."

    def reject_unused_keys(self) -> None:
        """Raise InputError for a key of [data] that has had no effect. Call it after reading every column."""
        self.settings.reject_unused_keys(self.table.used_names)

    def find_stated_order(self, columns: Sequence[str], labels: Sequence[str]) -> list[str] | None:
        """Return the levels that data.order gives `columns`, or None. They must include all of `labels`."""
        aliases = [alias for column in columns for alias in self.list_aliases(column)]
        if (order := self.settings.find_order(aliases, labels)) is None:
            return None
        levels = resolve_labels(order, labels, self.table.get_column(columns[0]))
        if unlisted := [label for label in labels if label not in levels]:
            raise InputError(
                f"{self.table.source}: data.order lists {', '.join(order)} for {columns[0]}, but not its "
                f"{', '.join(unlisted[:_MAX_LISTED_CATEGORIES])}."
            )
        return levels

    def _score_levels(self, column: str, kind: str) -> Values | None:
        """Return the ordered text categories of `column` as 1, 2, ..., or 0 and 1; None if it has no such order."""
        parsed = self.table.get_column(column)
        number_count, text_count = self.table.count_cell_types(column)
        if kind != "binary" and (number_count or not text_count):
            return None
        labels, codes = self.table.parse_categories(column, ignore_case=True)
        has_stored_order = parsed.is_text and not {*map(normalize_label, labels)} <= BINARY_VALUES.keys()
        levels = self.find_stated_order([column], labels) or (list(parsed.levels) if has_stored_order else [])
        if not levels or kind == "count" or (kind == "binary" and len(levels) != 2):
            return None
        keys = list(map(normalize_label, levels))
        for other, other_keys in self._scored_levels.items():
            if (
                other_keys != keys
                and {*keys} & {*other_keys}
                and ({*keys} <= {*other_keys} or {*keys} >= {*other_keys})
            ):
                raise InputError(f"{other} and {column} order their categories differently. Give both in data.order.")
        self._scored_levels[column] = keys
        first_score = int(kind != "binary")
        scores = ", ".join(f"{level} = {score}" for score, level in enumerate(levels, first_score))
        self.add_note(f"{parsed.source_name} is scored {scores}.")
        return np.array([*(keys.index(normalize_label(label)) + first_score for label in labels), np.nan])[codes]

    def _parse_binary(self, column: Column) -> Values:
        """Return 1 for yes, 0 for no and inf for anything else. Value labels of yes and no override their codes."""
        labels, codes = self.table.factorize_column(column.name, ignore_case=True)
        decoded = [np.nan if text is None else BINARY_VALUES.get(normalize_label(text), np.inf) for text in labels]
        if np.inf not in decoded or not column.value_labels or column.is_text:
            return np.array(decoded)[codes]
        values = self.table.parse_numbers(column.name)
        return np.where((values == 0) | (values == 1) | np.isnan(values), values, np.inf)

    def parse_column(self, column: str, kind: str) -> Values:
        """Return `column` as numbers, with NaN for missing values.

        Raise InputError for a value that is not of the `kind` "number", "count" or "binary".
        """
        values = self._score_levels(column, kind)
        if values is None and kind == "binary":
            values = self._parse_binary(self.table.get_column(column))
        elif values is None:
            values = self._parse_numbers(column)
        is_invalid = np.isinf(values)
        if kind == "count":
            is_invalid |= (values < 0) | (values % 1 > 0)
        is_invalid &= self.included_mask
        if is_invalid.any():
            problem = _EXPECTED_VALUES.get(kind, "is not a finite number.").replace("%s", f'"{column}"')
            raise self.table.build_cell_error(column, is_invalid.argmax(), problem)
        if column != self._se_column:
            return values
        if (is_invalid := (values <= 0) & self.included_mask).any():
            raise self.table.build_cell_error(column, is_invalid.argmax(), "is not an SE, which must be above 0.")
        return np.square(values)

    def _parse_numbers(self, column: str) -> Values:
        try:
            return self.table.parse_numbers(column)
        except InputError as error:
            if self.table.count_cell_types(column)[0]:
                raise
            raise InputError(f"{error} To score ordered categories 1, 2, ..., list them in data.order.") from None

    def read_values(self, role: str, kind: str) -> Values:
        """Parse the column of `role`, and exclude the rows in which it is missing."""
        column = self.resolve_column(role)
        values = self.parse_column(column, kind)
        self.exclude_rows(f"no {column}", np.isnan(values))
        return values

    def exclude_unlabelled_rows(self, role: str) -> None:
        """Exclude the rows that have no label in the column of `role`."""
        column = self.resolve_column(role)
        self.exclude_rows(f"no {column}", self.table.parse_categories(column, ignore_case=True).codes < 0)

    def _order_labels(self, columns: Sequence[str], labels: list[str], is_group: bool) -> CategoryOrder:
        """Order `labels`. For groups, data.groups selects and orders them, and data.reference comes first."""
        parsed = [self.table.get_column(column) for column in columns]
        if is_group and (groups := self.settings.get_list("groups")):
            all_labels = self.table.parse_categories(columns[0], ignore_case=True).names
            order = CategoryOrder(resolve_labels(groups, all_labels, parsed[0], "groups"), True)
        elif levels := self.find_stated_order(columns, labels):
            order = CategoryOrder(levels, True)
        else:
            order = infer_order(labels, parsed)
        levels = resolve_labels(order.levels, labels, parsed[0]) if order.levels else []
        if not is_group or (name := self.settings.get_value("reference")) is None:
            return order._replace(levels=levels)
        observed = [level for level in levels if level in labels]
        (reference,) = resolve_labels([name], observed, parsed[0], "reference")
        is_known = len(observed) == 2 or (order.is_known and observed[0] == reference)
        return CategoryOrder([reference, *(label for label in observed if label != reference)], is_known)

    def code_categories(self, columns: Sequence[str], ignore_case: bool = False, is_group: bool = False) -> Categories:
        """Code `columns` from 1, with shared categories: those that occur in the included rows."""
        parsed = [self.table.parse_categories(column, ignore_case) for column in columns]
        included = self.included_mask
        observed = (names[code] for names, codes in parsed for code in np.unique(codes[included]) if code >= 0)
        distinct = {normalize_label(label): label for label in observed}
        levels, is_ordered = self._order_labels(columns, list(distinct.values()), is_group)
        scores = {level: score for score, level in enumerate(levels, 1) if normalize_label(level) in distinct}
        codes_by_key = {normalize_label(label): code for code, label in enumerate(scores, 1)}
        coded_columns = [
            np.array([*(codes_by_key.get(normalize_label(name), np.nan) for name in names), np.nan])[codes]
            for names, codes in parsed
        ]
        heading = " and ".join(dict.fromkeys(self.table.get_column(column).source_name for column in columns))
        if len(scores) < 2:
            raise InputError(
                f"{self.table.source}: {heading} needs two or more categories, but the usable rows have "
                f"{f'only {next(iter(scores))}' if scores else 'none'}. {' '.join(self.describe_exclusions())}".strip()
            )
        return Categories(heading, list(scores), coded_columns, list(scores.values()), is_ordered)

    def _describe_categories(self, categories: Categories, is_group: bool) -> str:
        labels = categories.labels
        row_counts = np.bincount(categories.codes[0][self.included_mask].astype(int), minlength=len(labels) + 1)
        entries = []
        for code, label in enumerate(labels[:_MAX_LISTED_CATEGORIES], 1):
            name = label if label == str(code) else f"{code} = {label}"
            entries.append(f"{name} ({row_counts[code]:,})")
        if len(labels) > _MAX_LISTED_CATEGORIES:
            entries.append(f"... {len(labels):,} in all")
        note = f"{categories.heading} ({'subjects' if self._subject_labels else 'rows'}): {', '.join(entries)}."
        if not is_group:
            return note
        contrast = f", so a difference is {labels[1]} minus {labels[0]}" if len(labels) == 2 else ""
        return f"{note} The reference is {labels[0]}{contrast}."

    def read_categories(self, *roles: str, ignore_case: bool = False) -> Categories:
        """Code the columns of `roles` with shared categories, and note them. Exclude unlabelled rows first."""
        is_group = roles[0] == GROUP
        categories = self.code_categories([*map(self.resolve_column, roles)], ignore_case or is_group, is_group)
        self.exclude_rows("not in data.groups", np.isnan(categories.codes[0]))
        self.notes.append(self._describe_categories(categories, is_group))
        self.categories |= dict.fromkeys(roles, categories)
        return categories

    def read_groups(self, group_count: int) -> Values:
        """Return each row's group, from 1. Raise InputError unless the table has `group_count` groups."""
        self.exclude_unlabelled_rows(GROUP)
        groups = self.read_categories(GROUP)
        if len(groups.labels) != group_count:
            raise InputError(
                f"{self.table.source}: {groups.heading} has {len(groups.labels)} groups "
                f"({', '.join(groups.labels[:_MAX_LISTED_CATEGORIES])}), but the design has {group_count}. Correct the "
                'labels, or select them in the study\'s [data] table: groups = ["first", "second"].'
            )
        return groups.codes[0]

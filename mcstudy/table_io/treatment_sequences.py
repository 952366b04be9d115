"""Derive each subject's sequence, such as "TRTR", from the treatment column of a long-form crossover trial."""

from collections.abc import Sequence

import numpy as np

from mcstudy.errors import InputError
from mcstudy.table_io.category_order import resolve_labels
from mcstudy.table_io.columns import Column, Indices, normalize_label
from mcstudy.table_io.data_settings import DataSettings
from mcstudy.table_io.table import InputTable

TREATMENT = "treatment"
_REFERENCE_LABELS = ("r", "ref", "reference", "control", "placebo")


def find_treatment_column(table: InputTable, settings: DataSettings, role: str) -> str | None:
    """Return the column of treatments, or None if the sequences are to be read from the column of `role`."""
    if name := settings.get_value(TREATMENT):
        if role in settings.columns:
            raise InputError(f"Set either data.{role} or data.{TREATMENT}, not both.")
        return table.resolve_name(name)
    if role in settings.columns:
        return None
    if TREATMENT in table:
        return table.resolve_name(TREATMENT)
    if role not in table:
        raise InputError(
            f"{table.source} has no column '{TREATMENT}' or '{role}'; it has {', '.join(table.names[:20])}. "
            f"Name one with data.{TREATMENT} or data.{role}."
        )
    return None


def _select_reference(table: InputTable, settings: DataSettings, column: str, labels: list[str]) -> str:
    location = f"{table.source}: {column} has the treatments {', '.join(labels[:12])}"
    if len(labels) != 2:
        raise InputError(f"{location}, but the design has two.")
    if name := settings.get_value("reference"):
        return resolve_labels([name], labels, table.get_column(column), "reference")[0]
    references = [label for label in labels if normalize_label(label) in _REFERENCE_LABELS]
    if len(references) != 1:
        raise InputError(f"{location}. Name the reference treatment with data.reference.")
    return references[0]


def build_sequence_column(
    table: InputTable, settings: DataSettings, column: str, role: str, rows_by_period: Sequence[Indices]
) -> tuple[Column, str]:
    """Return the column `role`, with R, T or "-" for each period, and a note on how `column` was coded.

    `rows_by_period` has each subject's row in each period, or -1 if the subject has no value in it.
    """
    labels, codes = table.parse_categories(column, ignore_case=True)
    rows = np.column_stack(rows_by_period)
    if len(unlabelled_rows := rows[(rows >= 0) & (codes[rows] < 0)]):
        raise table.build_cell_error(column, unlabelled_rows.min(), "is missing, but the row has a measurement.")
    reference = _select_reference(table, settings, column, labels)
    letters = np.where(rows < 0, "-", np.where(codes[rows] == labels.index(reference), "R", "T"))
    sequences = Column.from_values(column, list(map("".join, letters)))
    test = labels[1 - labels.index(reference)]
    return (
        sequences,
        f"Each {role} is from {column}. The reference is {reference}, so an effect is {test} minus {reference}.",
    )

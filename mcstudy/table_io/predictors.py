"""Code a column of categories as a predictor's indicator columns."""

import re

import numpy as np

from mcstudy.errors import InputError
from mcstudy.table_io.subject_table import SubjectTable, Values

_QUANTITY = re.compile(r"\W*\d")  # as in "12 kg", "$5" or "<0.1"


def is_categorical(subjects: SubjectTable, column: str) -> bool:
    """Return whether the predictor `column` is a factor. Raise InputError if it may equally be a number."""
    table = subjects.table
    parsed = table.get_column(column)
    aliases = subjects.list_aliases(column)
    if subjects.settings.is_numeric(aliases):
        return False
    if subjects.settings.find_order(aliases, ()):
        return True
    number_count, text_count = table.count_cell_types(column)
    if not parsed.value_labels and (number_count or not text_count or not parsed.is_text):
        return False
    labels = table.parse_categories(column, ignore_case=True).names
    if subjects.settings.find_order(aliases, labels):
        return True
    as_categories = f'To read it as categories, list them in data.order, as in {{ "{column}" = ["first", "second"] }}.'
    location = f"{table.source}: {column} ({', '.join(labels[:4])}{', ...' if len(labels) > 4 else ''})"
    if not parsed.is_text:
        if len(labels) > 2 and {*labels} <= {*parsed.value_labels.values()}:
            raise InputError(
                f"{location} may be categories or a scale. {as_categories} To read its codes as numbers, list the "
                "column in data.numeric."
            )
        return False
    if not parsed.levels and len(labels) > 2 and (any(map(_QUANTITY.match, labels)) or 2 * len(labels) > text_count):
        raise InputError(f"{location} may be categories or numbers. {as_categories} Otherwise write only the numbers.")
    return True


def read_indicators(subjects: SubjectTable, column: str) -> dict[str, Values]:
    """Return a 0/1 column for each category of the included rows except the first, keyed by its description."""
    categories = subjects.code_categories([column], ignore_case=True)
    reference, *others = categories.labels
    return {
        f"{column} ({label} = 1, {reference} = 0)": (categories.codes[0] == code).astype(np.float64)
        for code, label in enumerate(others, 2)
    }

"""Remove the rows in which a spreadsheet summarises its data."""

import numpy as np

from mcstudy.errors import InputError
from mcstudy.table_io.columns import Indices
from mcstudy.table_io.summary_labels import MAX_FOOTER_ROWS, find_labelled_summaries
from mcstudy.table_io.summary_statistics import find_numeric_summaries
from mcstudy.table_io.table import InputTable, format_row_numbers

_DEFAULT_ADVICE = "Delete each summary row, and move any row of data to the top of the table."


def drop_summary_rows(table: InputTable, advice: str = _DEFAULT_ADVICE) -> Indices:
    """Remove the rows of `table` that summarise the others, and return their numbers.

    A row that may be a summary or data raises InputError, whose message ends with `advice`.
    """
    is_summary, is_ambiguous, statistic = find_numeric_summaries(table.columns, table.row_numbers)
    for index, column in enumerate(column for column in table.columns if column.is_text):
        is_leading_column = index < 2 and column is not table.columns[-1]
        is_summary |= find_labelled_summaries(column.cells, is_leading_column)
    if is_ambiguous.any() and not is_summary[is_ambiguous.argmax()]:
        raise InputError(
            f"{table.source}: {format_row_numbers(table.row_numbers[is_ambiguous])} may be data, or a summary: the "
            f"numbers equal the {statistic} of the rows above. {advice}"
        )
    is_summary |= is_ambiguous
    row_numbers = table.row_numbers[is_summary]
    if not is_summary.any():
        return row_numbers
    last_index = np.flatnonzero(is_summary)[-1]
    is_below = (np.arange(len(table)) > last_index) & (table.count_nonempty_cells() > 1)
    if is_below.any() and is_below.sum() < min(last_index, MAX_FOOTER_ROWS):
        raise InputError(
            f"{table.source}: {format_row_numbers(table.row_numbers[is_below])}, below the summary in row "
            f"{row_numbers[-1]}, may or may not be data. {advice}"
        )
    table.drop_rows(is_summary)
    if not len(table):
        raise InputError(f"{table.source} has only summary rows.")
    return row_numbers

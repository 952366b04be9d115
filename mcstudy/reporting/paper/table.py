"""The content of a paper's table, which does not depend on its file format."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pandas as pd

from mcstudy.formatting import format_key_value
from mcstudy.reporting.result_frame import ANALYSIS_KEYS, ResultFrame, describe_row

SECTION_KEYS = ("estimand", *ANALYSIS_KEYS, "level")
MISSING_TEXT = "–"
_COLUMN_PADDING = 2  # characters


class Section(NamedTuple):
    """One measure for one estimand, analysis and level.

    Attributes:
        measure: The measure's title, with its unit.
        heading: That title with the keys that identify the section.
        keys: The text of each of SECTION_KEYS that applies.
        rows: For each cell, the text of its parameters and then an entry for each method, which may be "".
        numbers: The unrounded numbers, with a row for each entry.
    """

    measure: str
    heading: str
    keys: dict[str, str]
    rows: list[list[str]]
    numbers: pd.DataFrame


@dataclasses.dataclass(frozen=True)
class PaperTable:
    """A table whose `sections` share their columns: the `parameters`, then the `methods`."""

    caption: str
    parameters: list[str]
    methods: list[str]
    sections: list[Section]
    notes: list[str]

    @property
    def headers(self) -> list[str]:
        """The header of each column."""
        return [*self.parameters, *self.methods]

    @property
    def row_count(self) -> int:
        """The number of rows, including the sections' headings."""
        return sum(1 + len(section.rows) for section in self.sections)

    def measure_columns(self, max_header_length: int) -> list[int]:
        """Return each column's width in characters, given that headers wrap at `max_header_length`."""
        headers = [header[:max_header_length] for header in self.headers]
        columns = zip(headers, *(row for section in self.sections for row in section.rows), strict=True)
        return [max(map(len, column)) + _COLUMN_PADDING for column in columns]

    def split_methods(self, max_width: int, max_header_length: int) -> Iterator[PaperTable]:
        """Yield tables of consecutive methods that fit `max_width` characters, each with all the parameters."""
        widths = self.measure_columns(max_header_length)
        parameter_count = len(self.parameters)
        available_width = max_width - sum(widths[:parameter_count])
        max_count = max(1, available_width // max(widths[parameter_count:]))
        table_count = -(-len(self.methods) // max_count)
        count = -(-len(self.methods) // table_count)
        for start in range(0, len(self.methods), count):
            columns = slice(parameter_count + start, parameter_count + start + count)
            sections = []
            for section in self.sections:
                if rows := [row[:parameter_count] + row[columns] for row in section.rows if any(row[columns])]:
                    sections.append(section._replace(rows=rows))
            caption = self.caption if table_count == 1 else f"{self.caption} Part {start // count + 1}."
            yield dataclasses.replace(self, caption=caption, methods=self.headers[columns], sections=sections)

    def to_frame(self) -> pd.DataFrame:
        """Return the text as one frame, with columns for the measure and for each key that differs between sections."""
        keys = [key for key in SECTION_KEYS if len({section.keys.get(key) for section in self.sections} - {None}) > 1]
        headers = ["measure", *keys]
        for header in self.headers:
            while header in headers:  # such as a method labelled "n"
                header += "_"
            headers.append(header)
        rows = [
            [section.measure, *(section.keys.get(key, "") for key in keys), *row]
            for section in self.sections
            for row in section.rows
        ]
        return pd.DataFrame(rows, columns=headers)


def list_method_labels(rows: ResultFrame) -> list[str]:
    """List the labels of the methods in `rows`, in the study's order."""
    present = dict.fromkeys(rows["method"].unique())
    labels = [method["label"] for method in rows.study["methods"]]
    return [label for label in dict.fromkeys([*labels, *present]) if label in present]


def build_section(
    title: str,
    rows: ResultFrame,
    entries: Sequence[str],
    methods: Sequence[str],
    heading_keys: Sequence[str],
    **numbers: pd.Series,
) -> Section:
    """Arrange the `entries` of `rows`, which agree in SECTION_KEYS, by cell and by the labels `methods`."""
    parameter_count = len(rows.parameters)
    column_indices = {label: parameter_count + index for index, label in enumerate(methods)}
    parameter_columns = [rows[name].tolist() for name in rows.parameters]
    rows_by_cell: dict[int, list[str]] = {}
    for cell, method, entry, *values in zip(rows["cell"], rows["method"], entries, *parameter_columns, strict=True):
        if entry:
            if cell not in rows_by_cell:
                rows_by_cell[cell] = [*map(format_key_value, values), *[""] * len(methods)]
            rows_by_cell[cell][column_indices[method]] = entry
    first_row = rows.first_row
    keys = [key for key in SECTION_KEYS if key in rows.frame]
    description = describe_row(first_row, [key for key in keys if key in heading_keys])
    identifiers = rows.frame[list(dict.fromkeys([*keys, "cell", *rows.parameters, "method"]))]
    columns = [pd.DataFrame({"measure": title}, rows.frame.index), identifiers, pd.DataFrame(numbers)]
    frame = pd.concat(columns, axis=1)[[bool(entry) for entry in entries]]
    return Section(
        measure=title,
        heading=f"{title}: {description}" if description else title,
        keys={key: format_key_value(first_row[key]) for key in keys},
        rows=[rows_by_cell[cell] for cell in sorted(rows_by_cell)],
        numbers=frame.loc[:, ~frame.columns.duplicated(keep="last")],
    )


def list_heading_keys(rows: ResultFrame) -> list[str]:
    """List the SECTION_KEYS that headings name: all but a scale or a truth that is always the default."""
    defaults = {"scale": "raw", "against": "own"}
    return [key for key in SECTION_KEYS if key not in defaults or (rows[key] != defaults[key]).any()]

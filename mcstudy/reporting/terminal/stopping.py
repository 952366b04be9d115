"""Render the sample sizes and stopping probabilities of sequential methods for a terminal."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
from rich.console import Group
from rich.text import Text

from mcstudy.formatting import format_display_value
from mcstudy.reporting.stopping import (
    describe_stopping_table,
    list_key_headers,
    list_mean_headers,
    list_rate_headers,
    list_stopping_rows,
)
from mcstudy.reporting.terminal.console import create_table
from mcstudy.reporting.terminal.summary import MAX_ROWS
from mcstudy.reporting.text.verdicts import Row

_MAX_LOOK_COLUMNS = 6


def _format_mean(row: Row, header: str) -> str:
    if header not in row["means"]:
        return ""
    value, mcse = row["means"][header]
    return f"{value:.1f} ± {mcse:.1f}" if header == "mean n" else f"{value:.1f}"


def _format_rate(row: Row, header: str) -> str:
    return f"{100 * row['rates'][header][0]:.1f}" if header in row["rates"] else ""


def build_stopping_view(extras: pa.Table, manifest: Mapping[str, Any]) -> Group:
    """Build the table that follows the summary. It is empty if `extras` has no rows of a sequential method."""
    rows = list_stopping_rows(extras, manifest, MAX_ROWS)
    if not rows:
        return Group()
    keys = list_key_headers(rows, manifest)
    columns = {header: [format_display_value(row[key]) for row in rows] for header, key in keys.items()}
    columns |= {header: [_format_mean(row, header) for row in rows] for header in list_mean_headers(rows)}
    rate_headers = list_rate_headers(rows)
    if len(rate_headers) > _MAX_LOOK_COLUMNS:  # one column, whose text wraps
        looks = [header for header in rate_headers if header != "futility"]
        columns["looks %"] = [" ".join(_format_rate(row, header) for header in looks).strip() for row in rows]
        rate_headers = rate_headers[len(looks) :]
    columns |= {f"{header} %": [_format_rate(row, header) for row in rows] for header in rate_headers}
    table = create_table()
    for header in columns:
        is_text = header in ("estimand", "method", "scale", "looks %")
        table.add_column(Text(header), justify="left" if is_text else "right", overflow="fold")
    for entries in zip(*columns.values(), strict=True):
        table.add_row(*map(Text, entries))
    return Group(Text(""), Text("Stopping", "bold"), table, Text(""), Text(describe_stopping_table(rows, MAX_ROWS)))

"""Render the output of `analyse` for the terminal."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
from rich.console import Group
from rich.table import Table
from rich.text import Text

from mcstudy.formatting import format_display_value, format_level
from mcstudy.reporting.terminal.console import create_table
from mcstudy.reporting.text.decisions import describe_p_values, iterate_decisions
from mcstudy.reporting.text.verdicts import Row


def _select_displayed(rows: list[Row]) -> list[Row]:
    """Drop log-scale `own` rows that have a matching `stated` row, and `stated` rows that repeat an `own` row."""
    stated_keys = {(row["method"], row["scale"], row["estimand"]) for row in rows if row["against"] == "stated"}

    def is_displayed(row: Row) -> bool:
        if row["scale"] == "log":
            return row["against"] == "stated" or (row["method"], "log", row["estimand"]) not in stated_keys
        return row["against"] == "own" or row["units"] == "%"

    return list(filter(is_displayed, rows))


def _exponentiate_row(row: Row) -> Row:
    """Convert the `row` of a log ratio, such as `log_odds_ratio`, to the row of the ratio."""
    with np.errstate(over="ignore"):
        ratios = {column: float(np.exp(row[column])) for column in ("estimate", "lower", "upper", "null_value")}
    return {**row, **ratios, "estimand": row["estimand"].replace("log_", ""), "units": "ratio"}


def _format_estimate(row: Row, column: str) -> str:
    """Format `column` to the third significant digit of the interval's width, so that 1000000.3 ± 0.1 keeps its 0.3."""
    value = row[column]
    if math.isnan(value):
        return ""
    suffix = "%" if row["units"] == "%" else ""
    width = row["upper"] - row["lower"]
    if row["units"] == "ratio":
        width = min(width, 5 * value)  # a lower limit near 0 keeps its significant digits
    if not 1e-6 < width < 1e12:
        return f"{value:.{4 if abs(value) < 100 else 7}g}{suffix}"
    decimals = max(0, 2 - math.floor(math.log10(width)))
    return f"{value:z.{decimals}f}{suffix}"


def _format_p_value(p_value: float, alpha: float) -> str:
    if math.isnan(p_value):
        return ""
    return "<0.0001" if p_value < 1e-4 <= alpha else f"{p_value:#.3g}"


def _format_null_value(row: Row) -> str:
    if math.isnan(row["null_value"]):
        return ""
    return f"{row['null_value']:.6g}{'%' if row['units'] == '%' else ''}"


def _iterate_row_notes(row: Row, show_scale: bool) -> Iterator[str]:
    """Yield the decisions, the failure and the warning of `row`, where it has them."""
    row_name = f"{format_display_value(row['estimand'])} by {format_display_value(row['method'])}"
    if show_scale:
        row_name += f" ({row['scale']})"
    yield from (f"{row_name}: {decision}" for decision in iterate_decisions(row))
    for column, verb in (("failure", "failed"), ("warning", "warned")):
        if isinstance(row[column], str):
            yield f"{row_name} {verb}: {format_display_value(row[column])}"


def _list_notes(rows: list[Row], show_scale: bool) -> list[str]:
    notes = [*describe_p_values(rows), *(note for row in rows for note in _iterate_row_notes(row, show_scale))]
    if any(row["scale"] == "log" and row["units"] == "raw" for row in rows):
        notes.append("A mean from the log scale is the geometric mean.")
    if any(row["units"] == "ratio" for row in rows):
        notes.append("Ratios are estimated as their logs, which is what a saved table holds.")
    if any(row["units"] == "100 ln" for row in rows):
        notes.append("Log-scale values with no % are in units of 100·ln.")
    return list(dict.fromkeys(notes))


def _build_table(rows: list[Row], show_scale: bool) -> Table:
    keys = ["estimand", "method", "scale"] if show_scale else ["estimand", "method"]
    columns = {key: [format_display_value(row[key]) for row in rows] for key in keys}
    numeric_columns = {
        "estimate": [_format_estimate(row, "estimate") for row in rows],
        "level": ["" if math.isnan(row["lower"]) else format_level(row["level"]) for row in rows],
        "lower": [_format_estimate(row, "lower") for row in rows],
        "upper": [_format_estimate(row, "upper") for row in rows],
        "p": [_format_p_value(row["p_value"], row["alpha"]) for row in rows],
        "tested": [_format_null_value(row) for row in rows],
    }
    columns |= {header: entries for header, entries in numeric_columns.items() if any(entries)}
    table = create_table()
    for header in columns:
        table.add_column(header, justify="left" if header in keys else "right", overflow="fold")
    for entries in zip(*columns.values(), strict=True):
        table.add_row(*map(Text, entries))
    return table


def build_analysis_view(frame: pd.DataFrame) -> Group:
    """Build the terminal view of an analysis.

    Args:
        frame: The output of `analyse`. Its `attrs["exponentiated_estimands"]` names the estimands with
            `display="exp"`, which are displayed as ratios.
    """
    exponentiated_estimands = frame.attrs["exponentiated_estimands"]
    estimand_order = frame["estimand"].unique().tolist()
    method_order = frame["method"].unique().tolist()
    rows = _select_displayed(frame.to_dict("records"))
    rows.sort(key=lambda row: (estimand_order.index(row["estimand"]), method_order.index(row["method"])))
    rows = [_exponentiate_row(row) if row["estimand"] in exponentiated_estimands else row for row in rows]
    show_scale = set(frame["scale"]) != {"raw"}
    header_lines = [*map(format_display_value, frame.attrs["notes"]), ""]
    notes = _list_notes(rows, show_scale)
    notes += [f"{format_display_value(label)}: {text}" for label, text in frame.attrs.get("definitions", {}).items()]
    return Group(*map(Text, header_lines), _build_table(rows, show_scale), *map(Text, ["", *notes] if notes else []))

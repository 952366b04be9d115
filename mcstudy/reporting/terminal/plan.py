"""Render a plan for the terminal: each solution, the curve around it, and a sentence for a protocol."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from mcstudy.formatting import format_display_value
from mcstudy.reporting.terminal.console import create_table
from mcstudy.reporting.text.plan_values import (
    DIAGNOSTIC_RATES,
    describe_plan_tests,
    format_diagnostic_rate,
    format_goal_name,
    format_goal_value,
    format_parameter_value,
    format_plan_title,
    format_solution,
)
from mcstudy.reporting.text.verdicts import Row, format_parameter_header, get_varied_columns

_ROW_KEYS = ("cell", "method", "scale", "estimand", "against", "level")
_MAX_ROWS = 100
_MAX_DETAILED_ROWS = 3
_MAX_CURVE_POINTS = 8


def _build_table(headers: Iterable[str], rows: Iterable[Sequence[str]]) -> Table:
    table = create_table()
    for header in headers:
        table.add_column(Text(header.strip()), overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    return table


def _build_curve_table(row: Row, curve_rows: list[Row]) -> Table:
    """Tabulate the points of `curve_rows` that are nearest to the solution in `row`."""
    points = [point for point in curve_rows if all(point[key] == row[key] for key in _ROW_KEYS)]
    points.sort(key=lambda point: point["replicates"] or 0)  # of values equal to 2 digits, keep the most replicated
    distinct = {point["value"] if point["value"].is_integer() else f"{point['value']:.2g}": point for point in points}
    points = sorted(distinct.values(), key=lambda point: point["value"])
    centre = (row["upper"] or row["lower"]) if row["status"] == "undetermined" else row["value"]
    if centre is not None:
        below = [point for point in points if point["value"] < centre]
        at_or_above = [point for point in points if point["value"] >= centre]
        points = below[-3:] + at_or_above[:4]
    points = points[:: math.ceil(len(points) / _MAX_CURVE_POINTS)]
    headers = [format_display_value(row["solve"]), *(format_parameter_value(point["value"]) for point in points)]
    achieved = [
        "failed" if point["failure_rate"] == 1 else format_goal_value(row, point["achieved"], decimals=1)
        for point in points
    ]
    table_rows = [[format_goal_name(row), *achieved]]
    if any(point.get("failed") for point in points):
        table_rows.append(["failed", *(f"{point['failed']:,}/{point['replicates'] or 0:,}" for point in points)])
    return _build_table(headers, table_rows)


def _format_solution_range(row: Row) -> str:
    if row["value"] is None:
        return ""
    return f"{format_parameter_value(row['lower'])} to {format_parameter_value(row['upper'])}"


def _build_solution_table(rows: list[Row], keys: list[str]) -> Table:
    columns = {format_parameter_header(key): [format_display_value(row[key]) for row in rows] for key in keys}
    columns[format_parameter_header(rows[0]["solve"])] = list(map(format_solution, rows))
    columns["99% range"] = list(map(_format_solution_range, rows))
    columns[format_goal_name(rows[0])] = [format_goal_value(row, row["achieved"], row["achieved_mcse"]) for row in rows]
    for name in DIAGNOSTIC_RATES:
        if name not in columns and any(row.get(name) is not None for row in rows):
            columns[name.replace("_", " ")] = [format_diagnostic_rate(row, name) for row in rows]
    return _build_table(columns, zip(*columns.values(), strict=True))


def _iterate_details(rows: list[Row], keys: list[str], curve_rows: list[Row]) -> Iterator[RenderableType]:
    """Yield the note of each row and, if there are `curve_rows`, its curve and sentence."""
    for row in rows:
        row_name = ", ".join(
            format_display_value(row[key]) if key in _ROW_KEYS else f"{key} = {format_display_value(row[key])}"
            for key in keys
        )
        if curve_rows:
            yield Text(f"\n{row_name}", "bold")
            yield _build_curve_table(row, curve_rows)
            yield Text(format_display_value(row["sentence"]))
        if row["note"]:
            yield Text(format_display_value(row["note"] if curve_rows else f"{row_name}: {row['note']}"), "yellow")
    if not curve_rows:
        yield Text("\nplan.parquet has every row and its sentence, and curve.parquet the curves. The first:")
        yield Text(format_display_value(next((row["sentence"] for row in rows if row["sentence"]), "None is reached.")))


def build_plan_view(plan: pa.Table, curve: pa.Table, manifest: Mapping[str, Any]) -> Group:
    """Build the terminal view of the tables `plan` and `curve`."""
    if not len(plan):
        return Group(Text("The plan is not finished."))
    rows = plan.slice(0, _MAX_ROWS).to_pylist()
    parameters = [f"param_{name}" if f"param_{name}" in rows[0] else name for name in get_varied_columns(manifest)]
    varying_keys = [key for key in ("scale", "estimand", "level") if len({row[key] for row in rows}) > 1]
    keys = [*parameters, "method", *varying_keys]
    curve_rows = curve.to_pylist() if len(rows) <= _MAX_DETAILED_ROWS else []
    return Group(
        Text(format_plan_title(rows[0], manifest), "bold"),
        _build_solution_table(rows, keys),
        *map(Text, filter(None, [describe_plan_tests(rows, manifest["study"])])),
        *_iterate_details(rows, keys, curve_rows),
    )

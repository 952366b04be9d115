"""Render the summary table for a terminal of 100 columns."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text
lazy import pandas as pd

from mcstudy.formatting import count_rate_decimals, format_count, format_display_value, format_level, format_rate
from mcstudy.reporting.terminal.console import WIDTH, create_table
from mcstudy.reporting.terminal.extras import build_extra_columns
from mcstudy.reporting.text.hypotheses import (
    ONE_SIDED_LIMITS,
    describe_one_sided_columns,
    describe_tests,
    describe_untested_intervals,
)
from mcstudy.reporting.text.undecided import (
    CONSISTENCY_MARKS,
    VERDICT_COLUMNS,
    find_undecided_cause,
    list_undecided_notes,
)
from mcstudy.reporting.text.verdicts import (
    HEAVY_TAILS_NOTE,
    Row,
    format_alpha,
    format_parameter_header,
    get_varied_columns,
)
lazy from mcstudy.reporting.measure_columns import format_measure_columns, list_study_measures

type Columns = dict[str, Sequence[str | Text]]

MAX_ROWS = 96
_VERDICT_STYLES = {"holds": "green", "liberal": "bold red", "conservative": "cyan", "undecided": "yellow"}
_TEXT_HEADERS = ("cell", "estimand", "method", "scale", "against", "verdict", "verdict ")


def _select_displayed(rows: list[Row]) -> list[Row]:
    """Drop each `own` row of the log scale, which is in 100·ln units, if it has a matching `stated` row."""
    stated_keys = {(row["cell"], row["method"], row["estimand"]) for row in rows if row["against"] == "stated"}
    return [
        row
        for row in rows
        if (row["scale"], row["against"]) != ("log", "own")
        or (row["cell"], row["method"], row["estimand"]) not in stated_keys
    ]


def _format_bias(row: Row) -> str:
    """Format the bias in the estimand's units, to the first significant digit of its MCSE."""
    bias, mcse = row["bias"], row["bias_mcse"]
    if bias is None:
        return ""
    prefix = "~" if row["heavy_tails"] else ""
    if not mcse:
        return "0" if abs(bias) < 1e-12 * (row["empirical_se"] or 0) else f"{prefix}{bias:+.2g}"
    if not 1e-6 < mcse < 1e6:
        return f"{prefix}{bias:+.2g} ± {mcse:.1g}"
    decimals = max(0, -math.floor(math.log10(float(f"{mcse:.1g}"))))
    return f"{prefix}{bias:+z.{decimals}f} ± {mcse:.{decimals}f}"


def _format_coverage(row: Row, decimals: int, is_exact: bool) -> str:
    if row["coverage"] is None:
        return ""
    coverage = f"{100 * row['coverage']:.{decimals}f}"
    return coverage if is_exact else f"{coverage} ± {100 * row['coverage_mcse']:.{decimals}f}"


def _build_limit_coverage_column(rows: list[Row], alternative: str, decimals: int) -> Columns:
    """Return the coverage of the one limit on which the verdict of a one-sided study is based."""
    if alternative not in ONE_SIDED_LIMITS:
        return {}
    limit, column = ONE_SIDED_LIMITS[alternative]
    return {f"{limit} %": ["" if row[column] is None else f"{100 * (1 - row[column]):.{decimals}f}" for row in rows]}


def _format_failure_rate(row: Row) -> str:
    if not row["failed"]:
        return ""
    rate = row["failure_rate"]
    if rate >= 0.995:
        return "all" if rate == 1 else ">99%"
    return "<0.001%" if rate < 1e-5 else f"{100 * rate:.2g}%"


def _format_rejection_rate(row: Row, null_true: bool | None) -> str:
    is_displayed = row["rejection"] is not None and row["null_true"] is null_true
    return format_rate(row["rejection"], row["alpha"]) if is_displayed else ""


def _format_verdict(row: Row, rate_column: str, study: Mapping[str, Any]) -> Text:
    verdict = row[VERDICT_COLUMNS[rate_column]]
    if verdict == "undecided":
        mark = CONSISTENCY_MARKS[find_undecided_cause(row, rate_column, study).is_consistent]
        return Text(f"{verdict} {mark}".strip(), _VERDICT_STYLES[verdict])
    return Text(verdict, _VERDICT_STYLES[verdict]) if verdict else Text("")


def _build_key_columns(rows: list[Row], parameters: list[str]) -> tuple[Columns, list[str]]:
    """Return the key columns to print, and a phrase for the title in place of each constant one."""
    columns: Columns = {
        format_parameter_header(name): [format_display_value(row[name]) for row in rows] for name in parameters
    }
    for key in ("estimand", "method", "scale", "against"):
        columns[key] = [format_display_value(row[key]) for row in rows]
    columns["level"] = [format_level(row["level"]) for row in rows]
    has_intervals = any(row["width"] is not None for row in rows)
    templates = {"scale": "{} scale", "level": "{} limits" if has_intervals else "", "against": "", "estimand": "{}"}
    phrases = []
    for key, template in templates.items():
        if len(set(columns[key])) == 1:
            phrases.append(template.format(columns.pop(key)[0]))
    return columns, list(filter(None, phrases))


def _build_measure_columns(rows: list[Row], study: Mapping[str, Any]) -> Columns:
    """Return the columns of the measures that at least one row has."""
    decimals = 1 if any((row["coverage_mcse"] or 0) > 0.00095 for row in rows) else 2
    decimals = count_rate_decimals(max((row["level"] for row in rows), default=0.9), minimum=decimals)
    columns: Columns = {
        "coverage %": [_format_coverage(row, decimals, study["exact"]) for row in rows],
        **_build_limit_coverage_column(rows, study["alternative"], decimals),
        "verdict": [_format_verdict(row, "coverage", study) for row in rows],
        "bias": [_format_bias(row) for row in rows],
        "size": [_format_rejection_rate(row, null_true=True) for row in rows],
        "verdict ": [_format_verdict(row, "rejection", study) for row in rows],
        "power": [_format_rejection_rate(row, null_true=False) for row in rows],
        "rejects": [_format_rejection_rate(row, null_true=None) for row in rows],
        "failed": [_format_failure_rate(row) for row in rows],
    }
    return {header: entries for header, entries in columns.items() if any(map(len, entries))}


def _build_chosen_columns(rows: list[Row], measures: Sequence[str], study: Mapping[str, Any]) -> Iterator[Columns]:
    """Yield the column of each of `measures`, with the column of its verdict if it has one."""
    columns = format_measure_columns(pd.DataFrame(rows), measures, exact=study["exact"])
    for name, (header, entries) in zip(measures, columns.items(), strict=True):
        verdicts: Columns = {}
        if name == "coverage":
            verdicts = {"verdict": [_format_verdict(row, "coverage", study) for row in rows]}
        elif name in ("size", "rejection"):
            verdicts = {"verdict ": [_format_verdict(row, "rejection", study) for row in rows]}
        yield {header: entries} | {key: texts for key, texts in verdicts.items() if any(map(len, texts))}


def _pack_columns(key_columns: Columns, groups: Sequence[Columns]) -> list[Columns]:
    """Distribute the `groups` of columns over tables that fit the terminal, each of which has the `key_columns`."""
    tables = [key_columns | groups[0]]
    for group in groups[1:]:
        if _compute_table_width(tables[-1] | group) <= WIDTH:
            tables[-1] |= group
        else:
            tables.append(key_columns | group)
    return tables


def _compute_table_width(columns: Columns) -> int:
    return sum(max(len(header.strip()), *map(len, entries)) + 1 for header, entries in columns.items())


def _build_table(columns: Columns, rows: list[Row], cell_headers: list[str]) -> Table:
    """Build the table. The columns in `cell_headers` are printed only on the first row of each cell."""
    can_pad = _compute_table_width(columns) + len(columns) <= WIDTH
    table = create_table(padding=1 if can_pad else 0)
    for header in columns:
        is_numeric = header in cell_headers or header not in _TEXT_HEADERS
        table.add_column(Text(header.strip()), justify="right" if is_numeric else "left", overflow="fold")
    for index, row in enumerate(rows):
        starts_cell = index == 0 or row["cell"] != rows[index - 1]["cell"]
        row_entries = [
            entries[index] if starts_cell or header not in cell_headers else "" for header, entries in columns.items()
        ]
        table.add_row(*(Text(entry) if isinstance(entry, str) else entry for entry in row_entries))
    return table


def _iterate_table_parts(columns: Columns, rows: list[Row], parameters: list[str]) -> Iterator[RenderableType]:
    """Yield the table. If it is too wide, cell numbers replace its parameter columns, and a legend follows."""
    parameter_headers = list(map(format_parameter_header, parameters))
    if _compute_table_width(columns) <= WIDTH or not parameters:
        yield _build_table(columns, rows, parameter_headers)
        return
    numbered_columns: Columns = {"cell": [str(row["cell"]) for row in rows]}
    numbered_columns |= {header: entries for header, entries in columns.items() if header not in parameter_headers}
    yield _build_table(numbered_columns, rows, ["cell"])
    for cell, row in {row["cell"]: row for row in rows}.items():
        yield Text(f"cell {cell}: " + ", ".join(f"{name} = {format_display_value(row[name])}" for name in parameters))


def _iterate_notes(rows: list[Row], failures: pa.Table, study: Mapping[str, Any]) -> Iterator[str]:
    yield from filter(None, [describe_tests(rows, study), *describe_one_sided_columns(rows, study)])
    yield from filter(None, [describe_untested_intervals(rows, study)])
    yield from list_undecided_notes(rows, study)
    if any(row["heavy_tails"] and row["bias"] is not None for row in rows):
        yield HEAVY_TAILS_NOTE
    unscored_rows = (row for row in rows if row["truth"] is None and row["mean_estimate"] is not None)
    if estimands := sorted({format_display_value(row["estimand"]) for row in unscored_rows}):
        yield f"Where {' or '.join(estimands[:4])} has no true value, it has no coverage or bias."
    if any(row["against"] == "stated" for row in rows):
        yield "own: against what that analysis estimates. stated: against the parameter in the study."
        yield "A stated row's bias of an effect or an SD is in percentage points."
    if len(failures):
        groups = failures.group_by(["kind", "method"], use_threads=False).aggregate([("reason", "first")])
        for group in groups.to_pylist()[:4]:
            reason = format_display_value(group["reason_first"])[:160]
            yield f"{group['kind'].title()}s of {format_display_value(group['method'])}: {reason}"


def _format_title(summary: pa.Table, study: Mapping[str, Any], constant_keys: list[str]) -> str:
    counts = summary["replicates"].unique().to_pylist()
    count_range = f"{min(counts):,} to {max(counts):,}" if len(counts) > 1 else f"{counts[0]:,}"
    replicates = "every outcome enumerated" if study["exact"] else f"{count_range} replicates"
    details = [format_count(study["cells"], "cell"), replicates, *constant_keys, format_alpha(study)]
    return f"{format_display_value(study['design'])}: {', '.join(details)}"


def build_summary_view(
    summary: pa.Table,
    failures: pa.Table,
    extras: pa.Table,
    manifest: Mapping[str, Any],
    measures: Sequence[str] | None = None,
) -> Group:
    """Build the terminal view of the first `MAX_ROWS` displayed rows of `summary`, with notes on `failures`.

    The columns are those of `measures`, or else the usual ones, the main `extras` and those that the study lists.
    """
    study = manifest["study"]
    parameters = get_varied_columns(manifest)
    displayed_rows = _select_displayed(summary.slice(0, 2 * MAX_ROWS).to_pylist())
    rows = displayed_rows[:MAX_ROWS]
    key_columns, constant_keys = _build_key_columns(rows, parameters)
    notes = []
    if False in summary["complete"].unique().to_pylist():
        notes.append("Incomplete: some cells have fewer replicates than the study specifies.")
    if len(displayed_rows) > MAX_ROWS or len(summary) > 2 * MAX_ROWS:
        notes.append(f"These are the first {len(rows)} rows; summary.parquet has all {len(summary):,}.")
    notes += _iterate_notes(rows, failures, study)
    groups = [] if measures else [_build_measure_columns(rows, study)]
    if not measures and (extra_columns := build_extra_columns(rows, extras, study)):
        groups.append({**extra_columns})
    if not measures and study.get("measures"):
        measures = list_study_measures(manifest, excluded=("coverage", "bias", "size", "power", "rejection"))
    if measures:
        groups += _build_chosen_columns(rows, measures, study)
        notes += [] if study["exact"] else ["Monte Carlo standard errors are in parentheses."]
    parts = [
        *[Text(""), *_iterate_table_parts(columns, rows, parameters)] for columns in _pack_columns(key_columns, groups)
    ]
    return Group(
        Text(_format_title(summary, study, constant_keys), "bold"),
        *parts[1:],
        *map(Text, ["", *notes] if notes else []),
    )

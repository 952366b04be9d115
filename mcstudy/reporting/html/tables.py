"""Convert result tables to the cells that the HTML templates render."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa

from mcstudy.formatting import count_rate_decimals, format_key_value, format_level
from mcstudy.reporting.measure_columns import format_measure_title, list_study_measures, read_measure_values
from mcstudy.reporting.measure_styles import MEASURES
from mcstudy.reporting.result_frame import ANALYSIS_KEYS, ResultFrame, describe_row
from mcstudy.reporting.stopping import (
    describe_stopping_table,
    list_key_headers,
    list_mean_headers,
    list_rate_headers,
    list_stopping_rows,
)
from mcstudy.reporting.text.error_rates import VERDICTS_BY_SEVERITY
from mcstudy.reporting.text.hypotheses import ONE_SIDED_LIMITS, describe_one_sided_columns, describe_tests
from mcstudy.reporting.text.plan_values import (
    DIAGNOSTIC_RATES,
    describe_plan_tests,
    format_diagnostic_rate,
    format_goal_name,
    format_goal_value,
    format_parameter_value,
    format_solution,
)
from mcstudy.reporting.text.undecided import (
    CONSISTENCY_MARKS,
    VERDICT_COLUMNS,
    find_undecided_cause,
    list_undecided_notes,
)
from mcstudy.reporting.text.verdicts import HEAVY_TAILS_NOTE, Row, format_parameter_header

type NumberFormat = Callable[[float], str]

_MAX_TEXT_LENGTH = 200
_USUAL_MEASURES = ("coverage", "size", "power", "rejection", "truth", "bias", "empirical_se", "rmse", "width")


class HtmlCell(NamedTuple):
    """The content of one `td` element."""

    text: str
    sort_key: float | None = None  # None sorts by the text
    mcse_text: str = ""
    verdict: str = ""  # a CSS class


class HtmlTable(NamedTuple):
    """The cells of each column, keyed by header, and a note to display with them."""

    columns: dict[str, list[HtmlCell]]
    note: str = ""

    @property
    def rows(self) -> list[tuple[HtmlCell, ...]]:
        """The cells of each row."""
        return list(zip(*self.columns.values(), strict=True))

    def is_numeric(self, header: str) -> bool:
        """Return whether every non-empty cell in the column `header` is a number."""
        return all(cell.sort_key is not None and not cell.verdict for cell in self.columns[header] if cell.text)


def _build_table(columns: dict[str, list[HtmlCell]], note: str) -> HtmlTable:
    """Build a table of the columns that are not entirely empty."""
    return HtmlTable({header: cells for header, cells in columns.items() if any(cell.text for cell in cells)}, note)


def _build_text_cell(value: object) -> HtmlCell:
    text = format_key_value(value)
    if len(text) > _MAX_TEXT_LENGTH:
        text = f"{text[:_MAX_TEXT_LENGTH]}…"
    if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < math.inf:
        return HtmlCell(text, sort_key=value)
    return HtmlCell(text)


def _build_text_column(rows: ResultFrame, column: str) -> list[HtmlCell]:
    return list(map(_build_text_cell, rows[column].tolist()))


def _build_key_columns(rows: ResultFrame, all_rows: ResultFrame) -> dict[str, list[HtmlCell]]:
    """Build the columns that identify `rows`. Whether a key varies is decided from `all_rows`."""
    columns = {format_parameter_header(name): _build_text_column(rows, name) for name in all_rows.parameters}
    for key in ("estimand", "method", *all_rows.find_varying([key for key in ANALYSIS_KEYS if key in rows.frame])):
        columns[key] = _build_text_column(rows, key)
    if "level" in rows.frame and all_rows.find_varying(["level"]):
        columns["level"] = [HtmlCell(format_level(level), sort_key=level) for level in rows["level"]]
    return columns


def _build_number_cell(value: float, format_number: NumberFormat, mcse_text: str = "") -> HtmlCell:
    if pd.isna(value):
        return HtmlCell("")
    return HtmlCell(format_number(value).replace("-", "−"), sort_key=value, mcse_text=mcse_text)


def _build_number_column(rows: ResultFrame, column: str, format_number: NumberFormat) -> list[HtmlCell]:
    return [_build_number_cell(value, format_number) for value in rows[column]]


def _build_rate_column(rates: pd.Series, mcses: pd.Series, decimals: int) -> list[HtmlCell]:
    def format_rate(rate: float) -> str:
        return f"{100 * rate:.{decimals}f}"

    return [
        _build_number_cell(rate, format_rate, mcse_text=f"± {format_rate(mcse)}" if mcse > 0 else "")
        for rate, mcse in zip(rates, mcses, strict=True)
    ]


def _build_verdict_column(rows: ResultFrame, column: str) -> list[HtmlCell]:
    return [
        HtmlCell(verdict, sort_key=VERDICTS_BY_SEVERITY.index(verdict), verdict=verdict)
        if verdict in VERDICTS_BY_SEVERITY
        else HtmlCell("")
        for verdict in rows[column]
    ]


def _build_marked_verdict_column(rows: ResultFrame, records: list[Row], rate_column: str) -> list[HtmlCell]:
    """Build the verdicts on `rate_column`, marking each undecided one as consistent with nominal or not."""
    cells = _build_verdict_column(rows, VERDICT_COLUMNS[rate_column])
    for index, (cell, row) in enumerate(zip(cells, records, strict=True)):
        if cell.verdict == "undecided":
            cause = find_undecided_cause(row, rate_column, rows.study)
            cells[index] = cell._replace(mcse_text=CONSISTENCY_MARKS[cause.is_consistent])
    return cells


def _create_number_format(significant_digits: int, trailing_zeros: bool = True) -> NumberFormat:
    """Create a format with `significant_digits` that writes numbers below 1e12 without a positive exponent."""
    format_spec = f"#.{significant_digits}g" if trailing_zeros else f".{significant_digits}g"

    def format_number(value: float) -> str:
        return (
            f"{value:,.0f}" if 10**significant_digits <= abs(value) < 1e12 else format(value, format_spec).rstrip(".")
        )

    return format_number


def _build_estimate_cell(value: float, mcse: float) -> HtmlCell:
    """Round `value` to the second significant digit of `mcse`, because later digits are Monte Carlo error."""
    if 1e-6 < mcse < 1e6:
        decimals = max(0, 1 - math.floor(math.log10(mcse)))
        return _build_number_cell(value, lambda value: f"{value:z,.{decimals}f}", mcse_text=f"± {mcse:,.{decimals}f}")
    mcse_text = f"± {_create_number_format(2)(mcse)}" if mcse > 0 else ""
    return _build_number_cell(value, _create_number_format(4, trailing_zeros=False), mcse_text)


def _build_estimate_column(rows: ResultFrame, column: str) -> list[HtmlCell]:
    return list(map(_build_estimate_cell, rows[column], rows[f"{column}_mcse"], strict=True))


def _build_study_measure_columns(rows: ResultFrame, rate_decimals: int) -> dict[str, list[HtmlCell]]:
    """Build a column for each measure that the study lists, unless the table always has it."""
    columns = {}
    for name in list_study_measures(rows.manifest, excluded=_USUAL_MEASURES):
        measure = MEASURES[name]
        values, mcses = read_measure_values(rows.frame, measure)
        columns[format_measure_title(measure)] = (
            _build_rate_column(values, mcses, rate_decimals)
            if measure.is_proportion
            else list(map(_build_estimate_cell, values, mcses, strict=True))
        )
    return columns


def select_furthest_from_nominal(summary: ResultFrame, max_rows: int) -> ResultFrame:
    """Return the `max_rows` rows whose error rates are furthest from nominal, in their original order."""
    coverage_deviation = (summary["coverage"] - summary["level"]).abs() / (1 - summary["level"])
    size_deviation = (summary["rejection"] / summary["alpha"] - 1).abs().where(summary["size_verdict"].notna())
    deviation = pd.concat([coverage_deviation, size_deviation, summary["failure_rate"]], axis=1).max(axis=1).fillna(0)
    return summary.with_frame(summary.frame.loc[deviation.nlargest(max_rows).index.sort_values()])


def build_summary_table(rows: ResultFrame, all_rows: ResultFrame, note: str, *, compact: bool) -> HtmlTable:
    """Build the table of `rows`, a subset of the summary `all_rows`. `compact` omits empirical SE, RMSE and width."""
    decimals = 1 if (rows.frame[["coverage_mcse", "rejection_mcse"]] > 0.00095).any(axis=None) else 2
    rejection_decimals = count_rate_decimals(rows.study["alpha"], minimum=decimals)
    decimals = count_rate_decimals(rows["level"].max(), minimum=decimals)
    limit_columns = {}
    if rows.study["alternative"] in ONE_SIDED_LIMITS:
        limit, column = ONE_SIDED_LIMITS[rows.study["alternative"]]
        limit_columns[f"{limit} limit %"] = _build_rate_column(1 - rows[column], rows[f"{column}_mcse"], decimals)

    def build_rejection_column(mask: pd.Series) -> list[HtmlCell]:
        return _build_rate_column(rows["rejection"].where(mask), rows["rejection_mcse"], rejection_decimals)

    records: list[Row] = [*rows.to_records()]
    is_bias_unreliable = rows.match_flag("heavy_tails") & rows["bias"].notna()
    columns = _build_key_columns(rows, all_rows) | {
        "coverage %": _build_rate_column(rows["coverage"], rows["coverage_mcse"], decimals),
        **limit_columns,
        "coverage verdict": _build_marked_verdict_column(rows, records, "coverage"),
        "size %": build_rejection_column(rows.match_flag("null_true")),
        "size verdict": _build_marked_verdict_column(rows, records, "rejection"),
        "power %": build_rejection_column(rows.match_flag("null_true", False)),
        "rejects %": build_rejection_column(rows["null_true"].isna()),
        "null value": _build_number_column(
            rows.with_column("@null", rows["null_value"].where(rows["rejection"].notna())),
            "@null",
            _create_number_format(4, trailing_zeros=False),
        ),
        "truth": _build_number_column(rows, "truth", _create_number_format(4, trailing_zeros=False)),
        "bias": [
            cell._replace(text=f"~{cell.text}") if is_unreliable else cell
            for cell, is_unreliable in zip(_build_estimate_column(rows, "bias"), is_bias_unreliable, strict=True)
        ],
    }
    if not compact:
        for header, column in (("empirical SE", "empirical_se"), ("RMSE", "rmse"), ("width", "width")):
            columns[header] = _build_number_column(rows, column, _create_number_format(3))
    columns |= _build_study_measure_columns(rows, decimals)
    if rows["bias"].isna().all():
        columns["mean estimate"] = _build_estimate_column(rows, "mean_estimate")
    columns["failed %"] = _build_number_column(rows, "failure_rate", lambda rate: f"{100 * rate:.3g}" if rate else "")
    notes = [note, describe_tests(all_rows.list_distinct_tests(), rows.study)]
    notes += describe_one_sided_columns(records, rows.study)
    notes += list_undecided_notes(records, rows.study)
    if not rows.study["exact"]:
        notes.append("± is one Monte Carlo standard error.")
        if all_rows.find_varying(["replicates"]):
            columns["replicates"] = _build_number_column(rows, "replicates", "{:,}".format)
    if is_bias_unreliable.any():
        notes.append(HEAVY_TAILS_NOTE)
    return _build_table(columns, " ".join(filter(None, notes)))


def build_failures_table(failures: ResultFrame, max_rows: int) -> HtmlTable:
    """Build a table of the `max_rows` most frequent reasons, each with the cell in which it was most frequent."""
    keys = ["method", "estimand", "scale", "kind", "reason"]
    frame = failures.frame.sort_values("count", ascending=False, kind="stable")
    counts = frame.groupby(keys, sort=False, dropna=False)["count"]
    frame = frame.assign(**{"@total": counts.transform("sum"), "@cell_count": counts.transform("size")})
    reasons = frame.drop_duplicates(keys).sort_values("@total", ascending=False, kind="stable")
    rows = failures.with_frame(reasons[:max_rows])
    columns = {key: _build_text_column(rows, key) for key in keys} | {
        "outcomes" if rows.study["exact"] else "replicates": _build_number_column(rows, "@total", "{:,}".format),
        "cells": _build_number_column(rows, "@cell_count", "{:,}".format),
        "most frequent at": [_build_text_cell(describe_row(row, rows.parameters)) for row in rows.to_records()],
        "first replicate": _build_number_column(rows, "first_replicate", "{:,}".format),
    }
    note = ""
    if len(reasons) > max_rows:
        note = f"These are the {max_rows} most frequent of {len(reasons):,}; failures.parquet has them all."
    return _build_table(columns, note)


def _build_average_cell(average: tuple[float, float] | None, factor: float) -> HtmlCell:
    if average is None:
        return HtmlCell("")
    value, mcse = average
    return _build_number_cell(factor * value, "{:.1f}".format, f"± {factor * mcse:.1f}" if mcse > 0 else "")


def build_stopping_table(extras: pa.Table, manifest: Mapping[str, Any], max_rows: int) -> HtmlTable | None:
    """Build the table of the first `max_rows` sequential tests in `extras`, or return None if there are none."""
    rows = list_stopping_rows(extras, manifest, max_rows)
    if not rows:
        return None
    keys = list_key_headers(rows, manifest)
    columns = {header: [_build_text_cell(row[key]) for row in rows] for header, key in keys.items()}
    for header in list_mean_headers(rows):
        columns[header] = [_build_average_cell(row["means"].get(header), 1) for row in rows]
    for header in list_rate_headers(rows):
        columns[f"{header} %"] = [_build_average_cell(row["rates"].get(header), 100) for row in rows]
    return _build_table(columns, describe_stopping_table(rows, max_rows))


def _build_solution_range_cell(row: Row) -> HtmlCell:
    if row["value"] is None:
        return HtmlCell("")
    distinct_bounds = dict.fromkeys(map(format_parameter_value, (row["lower"], row["upper"])))
    return HtmlCell(" to ".join(distinct_bounds), sort_key=row["lower"])


def build_plan_table(plan: ResultFrame, max_rows: int) -> HtmlTable:
    """Build a table of the first `max_rows` solutions in `plan`."""
    rows = plan.take_rows(max_rows)
    records = rows.to_records()
    columns = _build_key_columns(rows, plan) | {
        format_parameter_header(records[0]["solve"]): [
            HtmlCell(format_solution(row), sort_key=row["value"]) for row in records
        ],
        "99% range": list(map(_build_solution_range_cell, records)),
        format_goal_name(records[0]): [
            HtmlCell(format_goal_value(row, row["achieved"], row["achieved_mcse"]), sort_key=row["achieved"])
            for row in records
        ],
    }
    for name in DIAGNOSTIC_RATES:
        if name in rows.frame:
            cells = [HtmlCell(format_diagnostic_rate(row, name), sort_key=row[name]) for row in records]
            columns.setdefault(name.replace("_", " "), cells)
        if f"{name}_verdict" in rows.frame:
            columns[f"{name} verdict"] = _build_verdict_column(rows, f"{name}_verdict")
    note = f"These are the first {max_rows:,} of {len(plan):,} rows." if len(plan) > max_rows else ""
    return _build_table(columns, f"{note} {describe_plan_tests(records, plan.study)}".strip())

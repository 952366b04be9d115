"""Explain verdicts: which rows do not hold."""

from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from mcstudy.errors import build_unknown_name_error
from mcstudy.formatting import count_rate_decimals, format_display_value, format_level, format_percent
from mcstudy.reporting.text.undecided import VERDICT_COLUMNS, describe_causes, find_undecided_cause
from mcstudy.scoring.measures import select_verdict_misses

type Row = Mapping[str, Any]

VERDICTS = ("holds", "liberal", "conservative", "undecided")
HEAVY_TAILS_NOTE = "~ A few replicates dominate the estimates, so the bias is unreliable."
MAX_DISPLAYED_RELATIVE_BIAS = 10  # beyond this, the true value is too close to 0, so absolute bias is displayed
_MAX_LISTED_ROWS = 25


def get_varied_columns(manifest: Mapping[str, Any]) -> list[str]:
    """Return the columns of the parameters that vary between cells."""
    return [manifest["parameters"][name] for name in manifest["varied"]]


def format_parameter_header(parameter: str) -> str:
    """Format the column header of `parameter`, with a leading space that distinguishes it from a measure's header."""
    return f" {format_display_value(parameter)}"


def format_alpha(study: Mapping[str, Any]) -> str:
    """Format the significance level of `study`, and its alternative if that is one-sided: "alpha 0.05 (less)"."""
    suffix = "" if study["alternative"] == "two-sided" else f" ({study['alternative']})"
    return f"alpha {study['alpha']:g}{suffix}"


def _format_row_name(row: Row, manifest: Mapping[str, Any]) -> str:
    parameters = [f"{column} = {format_display_value(row[column])}" for column in get_varied_columns(manifest)]
    labels = [format_display_value(row["method"]), format_display_value(row["estimand"])]
    return ", ".join([*parameters, *labels, f"{row['scale']} scale", f"{row['against']} truth"])


def _describe_verdict(row: Row, rate_column: str, study: Mapping[str, Any]) -> str:
    """Describe the rate in `rate_column` of `row`, its verdict and, if that is undecided, the cause."""
    if rate_column == "coverage":
        subject = f"{format_level(row['level'])} limits cover"
    else:
        sidedness = "two-sided" if study["alternative"] == "two-sided" else "one-sided"
        subject = f"the {sidedness} test at {row['alpha']:g} rejects"
    rate = "nothing"
    if row[rate_column] is not None:
        decimals = count_rate_decimals(row["level" if rate_column == "coverage" else "alpha"], minimum=2)
        rate = f"{format_percent(row[rate_column], decimals)} ± {100 * row[f'{rate_column}_mcse']:.{decimals}f}"
        if rate_column == "coverage" and study["alternative"] != "two-sided":
            miss_rate, _ = select_verdict_misses(row["miss_low"], row["miss_high"], row["level"], study["alternative"])
            rate += f", and the one limit that the test uses covers {format_percent(1 - miss_rate, decimals)}"
    verdict = row[VERDICT_COLUMNS[rate_column]]
    if verdict != "undecided":
        return f"{subject} {rate}: {verdict}"
    explanation = describe_causes([find_undecided_cause(row, rate_column, study)])
    failures = f"{row['failed']:,} replicates failed; " if row["failed"] else ""
    return f"{subject} {rate}: {verdict} ({failures}{explanation})"


def describe_failed_checks(summary: pa.Table, manifest: Mapping[str, Any], allow: Iterable[str]) -> str | None:
    """List the rows of `summary` that are incomplete or have a verdict other than `holds` and those in `allow`.

    Returns:
        The message, or None if there are no such rows and at least one row has a verdict.
    """
    allowed_verdicts = {"holds", *allow}
    for verdict in allowed_verdicts.difference(VERDICTS):
        raise build_unknown_name_error("verdict", verdict, VERDICTS)
    messages: dict[str, None] = {}  # an ordered set: each level repeats the same test
    has_verdict = False
    for row in (row for batch in summary.to_batches(4096) for row in batch.to_pylist()):
        row_name = _format_row_name(row, manifest)
        if not row["complete"]:
            messages[f"{row_name}: incomplete, at {row['replicates']:,} replicates"] = None
        for rate_column, verdict_column in VERDICT_COLUMNS.items():
            if row[verdict_column] is None:
                continue
            has_verdict = True
            if row[verdict_column] not in allowed_verdicts:
                messages[f"{row_name}: {_describe_verdict(row, rate_column, manifest['study'])}"] = None
    if not messages:
        if has_verdict:
            return None
        return "Nothing was checked: no row has a confidence interval and a true value, or a test of a true null."
    lines = [f"{len(messages):,} of the results do not hold:", *list(messages)[:_MAX_LISTED_ROWS]]
    if len(messages) > _MAX_LISTED_ROWS:
        lines.append(f"... and {len(messages) - _MAX_LISTED_ROWS:,} more")
    return "\n  ".join(lines)

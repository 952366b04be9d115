"""State the null hypotheses behind the rejection rates in a table or a plot."""

from collections.abc import Iterable, Mapping
from typing import Any

from mcstudy.evaluation.intervals import compute_test_level
from mcstudy.formatting import NULL_RELATIONS, format_display_value, format_list
from mcstudy.reporting.text.verdicts import Row

_MAX_LISTED_ESTIMANDS = 6
# By a one-sided alternative: the confidence limit that its test uses, and the column of that limit's misses.
ONE_SIDED_LIMITS = {"greater": ("lower", "miss_high"), "less": ("upper", "miss_low")}


def _describe_null_value(name: str, rows: list[Row], study: Mapping[str, Any]) -> str | None:
    """Return the null value of the estimand `name` in its `rows`, or None if it is unknown."""
    if name in study["null_values"]:
        return f"{study['null_values'][name]:.10g}"
    rows = [row for row in rows if row.get("null_value") is not None]
    if not rows:
        return None
    values = {f"{row['null_value']:.6g}" for row in rows}
    if len(values) == 1:
        return values.pop()
    is_truth = all(row["null_value"] == row.get("truth", row["null_value"]) for row in rows)
    return "its true value" if is_truth else "its natural null value"


def format_null_hypotheses(rows: Iterable[Row], study: Mapping[str, Any]) -> str:
    """List the null hypothesis of each estimand that has a test in `rows`: "difference ≤ -10 and sd_ratio ≤ 1"."""
    rows_by_estimand: dict[str, list[Row]] = {}
    for row in rows:
        if row.get("rejection", row.get("null_value")) is not None:  # a row of a plan has only a null value
            rows_by_estimand.setdefault(row["estimand"], []).append(row)
    relation = NULL_RELATIONS[study["alternative"]]
    hypotheses = []
    for name, estimand_rows in rows_by_estimand.items():
        value = _describe_null_value(name, estimand_rows, study) or "a value that the method chooses"
        hypotheses.append(f"{format_display_value(name)} {relation} {value}")
    return format_list(hypotheses, _MAX_LISTED_ESTIMANDS)


def describe_sidedness(alternative: str) -> str:
    """Return "two-sided", "one-sided (greater)" or "one-sided (less)"."""
    return alternative if alternative == "two-sided" else f"one-sided ({alternative})"


def describe_tests(rows: Iterable[Row], study: Mapping[str, Any]) -> str:
    """Write a sentence with the sidedness and the null hypotheses of the tests in `rows`; "" if there are none."""
    hypotheses = format_null_hypotheses(rows, study)
    return f"Tests are {describe_sidedness(study['alternative'])}, of {hypotheses}." if hypotheses else ""


def describe_untested_intervals(rows: Iterable[Row], study: Mapping[str, Any]) -> str:
    """Say how the methods that return only limits would get a rejection rate; "" if there are none."""
    level = compute_test_level(study["alpha"], study["alternative"])
    methods = dict.fromkeys(
        format_display_value(row["method"])
        for row in rows
        if row["width"] is not None
        and row["rejection"] is None
        and (row["null_true"] is False or row["null_value"] == 0)
    )
    if not methods or level <= 0 or level in study["levels"]:
        return ""
    return f"A test by the limits of {format_list(methods, 4)} needs them at {level:g}: add {level:g} to levels."


def describe_one_sided_columns(rows: Iterable[Row], study: Mapping[str, Any]) -> list[str]:
    """Explain the verdicts of a one-sided study, which differ from what the two-sided columns suggest."""
    if study["alternative"] not in ONE_SIDED_LIMITS:
        return []
    rows = list(rows)
    limit, _ = ONE_SIDED_LIMITS[study["alternative"]]
    notes = []
    if any(row["coverage"] is not None for row in rows):
        notes.append(f"Coverage is two-sided, but its verdict is for the {limit} limit alone, against (1 + level) / 2.")
    if any(row["null_true"] and row["rejection"] is not None and row["size_verdict"] is None for row in rows):
        notes.append("A size with no verdict is the Type I error rate at a true value inside the null hypothesis.")
    return notes

"""Format the values of the `plan` and `curve` tables, for the terminal, HTML and plots."""

from collections.abc import Mapping, Sequence
from typing import Any

from mcstudy.formatting import count_rate_decimals, format_display_value, format_list, format_percent, format_rate
from mcstudy.reporting.text.hypotheses import describe_tests
from mcstudy.reporting.text.verdicts import Row

PROPORTION_GOALS = ("rejection", "coverage", "miss_low", "miss_high", "width_assurance", "equivalence", "clear")
DIAGNOSTIC_RATES = ("clear_but_wrong", "coverage", "size")  # columns of the `plan` table


def format_goal_name(row: Row) -> str:
    """Format the name of the goal in `row`."""
    if row["goal"] != "rejection":
        return format_display_value(row["goal"])
    return "Type I error rate" if row.get("null_true") is True else "power"


def format_goal_value(row: Row, value: float | None, mcse: float | None = None, decimals: int = 2) -> str:
    """Format a `value` of the goal of `row`, with any nonzero `mcse`. Percentages have at least `decimals`."""
    if value is None:
        return ""
    if row["goal"] in PROPORTION_GOALS:
        decimals = count_rate_decimals(row["target"], minimum=decimals)
        return format_percent(value, decimals) + (f" ± {100 * mcse:.{decimals}f}" if mcse else "")
    return f"{value:.4g}" + (f" ± {mcse:.2g}" if mcse else "")


def format_diagnostic_rate(row: Row, name: str) -> str:
    """Format the rate `name`, one of `DIAGNOSTIC_RATES`, in a `row` of the `plan` table."""
    return "" if row[name] is None else format_rate(row[name], row["level" if name == "coverage" else "alpha"])


def describe_plan_tests(rows: Sequence[Row], study: Mapping[str, Any]) -> str:
    """Write a sentence on the tests whose power or size is in `rows` of the `plan` table; "" if there are none."""
    if rows[0]["goal"] == "equivalence":
        if not study.get("equivalence_margins"):
            return "Equivalence is decided by the method's own rule."
        alphas = format_list(dict.fromkeys(f"{(1 - row['level']) / 2:g}" for row in rows))
        tests = f"Equivalence is two one-sided tests at alpha {alphas}, whose size is measured at the nearer margin."
        lacks_size = any(row["value"] is not None and row["size"] is None for row in rows)
        return f"{tests} A method that has its own rule uses that instead." if lacks_size else tests
    tests = describe_tests(rows, study)
    return f"{tests.removesuffix('.')}, at alpha {study['alpha']:g}." if tests else ""


def format_parameter_value(value: float | None) -> str:
    """Format a value of the parameter that was solved for."""
    if value is None:
        return "?"
    return f"{value:,.0f}" if value.is_integer() else f"{value:.4g}"


def format_solution(row: Row) -> str:
    """Format the solution in a `row` of the `plan` table, with its status unless that is `found`."""
    if row["value"] is None:
        return format_display_value(row["status"]).replace("_", " ")
    value = format_parameter_value(row["value"])
    return f"{value} (met at the start)" if row["status"] == "met_at_start" else value


def format_plan_title(row: Row, manifest: Mapping[str, Any]) -> str:
    """Format the title of a plan from any `row` of its table: "two_groups: n for power of at least 80.0%"."""
    study = manifest["study"]
    bound = "at least" if study["plan"]["at_least"] is not None else "at most"
    target = format_goal_value(row, row["target"], decimals=1)
    return format_display_value(f"{study['design']}: {row['solve']} for {format_goal_name(row)} of {bound} {target}")

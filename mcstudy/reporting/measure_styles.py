"""The title, display format and nominal value of each performance measure, and the rows that have it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from mcstudy.errors import InputError, build_unknown_name_error
from mcstudy.formatting import format_display_value
from mcstudy.reporting.result_frame import ResultFrame, ResultsProtocol, read_result_frame


class MeasureStyle(NamedTuple):
    """How a measure is displayed."""

    column: str
    title: str
    is_proportion: bool = False  # displayed as a percentage, and therefore comparable across scales
    depends_on_level: bool = False
    requirement: str = "an estimate and a true value"  # what a row must have; completes "no row has ..."


def _build_interval_rate_style(
    column: str, title: str, requirement: str = "a confidence interval and a true value"
) -> MeasureStyle:
    return MeasureStyle(column, title, is_proportion=True, depends_on_level=True, requirement=requirement)


_OPTIONAL_REQUIREMENT = "it. The study's `measures` must list it, and a method must return what it needs"

MEASURES = {
    "coverage": _build_interval_rate_style("coverage", "Coverage"),
    "bias_eliminated_coverage": _build_interval_rate_style(
        "bias_eliminated_coverage", "Bias-eliminated coverage", requirement=_OPTIONAL_REQUIREMENT
    ),
    "miss_low": _build_interval_rate_style("miss_low", "Intervals below the truth"),
    "miss_high": _build_interval_rate_style("miss_high", "Intervals above the truth"),
    "width": MeasureStyle("width", "Mean width", depends_on_level=True, requirement="a confidence interval"),
    "median_width": MeasureStyle(
        "median_width", "Median width", depends_on_level=True, requirement=_OPTIONAL_REQUIREMENT
    ),
    "rejection": MeasureStyle("rejection", "Rejection rate", is_proportion=True, requirement="a p value"),
    "size": MeasureStyle("rejection", "Type I error rate", is_proportion=True, requirement="a test of a true null"),
    "power": MeasureStyle("rejection", "Power", is_proportion=True, requirement="a test of a false null"),
    "mean_estimate": MeasureStyle("mean_estimate", "Mean estimate", requirement="an estimate"),
    "bias": MeasureStyle("bias", "Bias"),
    "relative_bias": MeasureStyle(
        "relative_bias", "Relative bias", is_proportion=True, requirement="an estimate and a nonzero true value"
    ),
    "median_bias": MeasureStyle("median_bias", "Median bias", requirement=_OPTIONAL_REQUIREMENT),
    "empirical_se": MeasureStyle("empirical_se", "Empirical SE", requirement="an estimate"),
    "mse": MeasureStyle("mse", "MSE"),
    "rmse": MeasureStyle("rmse", "RMSE"),
    "model_se": MeasureStyle("model_se", "Model SE", requirement="an SE"),
    "model_se_error": MeasureStyle("model_se_error", "Error of the model SE", is_proportion=True, requirement="an SE"),
    "failure_rate": MeasureStyle("failure_rate", "Failed replicates", is_proportion=True, requirement="any replicates"),
    "truth": MeasureStyle("truth", "Truth", requirement="a true value"),
}

_GOAL_TITLES = {
    "rejection": "Power",
    "clear": "Probability of a clear outcome",
    "equivalence": "Probability of showing equivalence",
    "width_assurance": "Probability of meeting the target width",
}


class NominalBand(NamedTuple):
    """The nominal value of a measure, and the half-width of the acceptable band around it (0 if there is none)."""

    value: float
    half_width: float


def get_goal_title(goal: str) -> str:
    """Return the title of a plan's `goal`."""
    if goal in _GOAL_TITLES:
        return _GOAL_TITLES[goal]
    return MEASURES[goal].title if goal in MEASURES else format_display_value(goal).replace("_", " ").capitalize()


def get_coverage_measure(study: Mapping[str, Any]) -> str:
    """Return the measure on which coverage verdicts are based: one tail's miss rate if the alternative is one-sided."""
    return {"greater": "miss_high", "less": "miss_low"}.get(study["alternative"], "coverage")


def compute_nominal_band(measure: MeasureStyle, rows: ResultFrame) -> NominalBand | None:
    """Return the nominal value and acceptable band of `measure`, or None if `rows` have no single nominal value."""
    tolerance = rows.study["tolerance"]
    if measure.column in ("bias", "relative_bias", "median_bias", "model_se_error", "failure_rate"):
        return NominalBand(value=0.0, half_width=0.0)
    if measure.column == "rejection":
        alpha = rows.study["alpha"]
        has_band = measure != MEASURES["power"] and rows.match_flag("null_true").any()
        return NominalBand(value=alpha, half_width=tolerance * alpha if has_band else 0.0)
    if measure.is_proportion and measure.depends_on_level and not rows.find_varying(["level"]):
        level = rows.first_row["level"]
        if measure.column.startswith("miss"):
            tail_probability = (1 - level) / 2
            return NominalBand(value=tail_probability, half_width=tolerance * tail_probability)
        return NominalBand(value=level, half_width=tolerance * (1 - level))
    return None


def list_extras(results: ResultsProtocol) -> list[str]:
    """List the names in the `extras` table."""
    extras = results.arrow("extras")
    return extras["extra"].unique().to_pylist() if len(extras) else []


def select_measure_rows(name: str, summary: ResultFrame, *, include_log_units: bool = False) -> ResultFrame:
    """Return the rows of `summary` that have the measure `name`, without duplicates. There may be none.

    `include_log_units` keeps the rows that `ResultFrame.select_displayed` drops.
    """
    measure = MEASURES[name]
    if name == "size":
        return summary.filter_rows(summary.match_flag("null_true")).select_tests()
    if measure.column == "rejection":
        tests = summary.select_tests()
        # Rows with a true null stay on a power curve, provided that some row has a false null.
        return tests.take_rows(0) if name == "power" and not tests.match_flag("null_true", False).any() else tests
    if name == "failure_rate":
        return summary.drop_missing(name).drop_key("level").drop_key("against")
    rows = (summary if include_log_units else summary.select_displayed()).drop_missing(measure.column)
    return rows if measure.depends_on_level else rows.drop_key("level")


def require_measure_rows(name: str, summary: ResultFrame, *, include_log_units: bool = False) -> ResultFrame:
    """Return `select_measure_rows`, or raise InputError if there are none."""
    rows = select_measure_rows(name, summary, include_log_units=include_log_units)
    if not len(rows):
        raise InputError(f"There is no {name} to plot: no row has {MEASURES[name].requirement}.")
    return rows


def read_measure(results: ResultsProtocol, name: str, filters: Mapping[str, Any]) -> tuple[MeasureStyle, ResultFrame]:
    """Return the style of the measure or extra `name`, and the rows that have it and match `filters`."""
    if name in MEASURES:
        summary = read_result_frame(results, "summary").apply_filters(filters)
        return MEASURES[name], require_measure_rows(name, summary, include_log_units="against" in filters)
    if name not in list_extras(results):
        raise build_unknown_name_error("measure", name, [*MEASURES, *list_extras(results)])
    extras = read_result_frame(results, "extras")
    rows = extras.filter_rows(extras["extra"] == name).apply_filters(filters).drop_missing("value")
    measure = MeasureStyle("value", format_display_value(name), depends_on_level=bool(rows["level"].notna().all()))
    return measure, rows if measure.depends_on_level else rows.drop_key("level")

"""Plot a plan's goal against the parameter that was solved for."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from mcstudy.formatting import format_key_value
from mcstudy.reporting.measure_styles import MeasureStyle, get_goal_title
from mcstudy.reporting.plots.canvas import (
    GUIDE_COLOUR,
    REFERENCE_LINE_STYLE,
    configure_numeric_axis,
    create_legend_line,
    set_percent_format,
)
from mcstudy.reporting.plots.elements import compute_error_bars
from mcstudy.reporting.plots.layout import FacetLayout, PlotOptions, Series
from mcstudy.reporting.result_frame import ResultFrame, ResultsProtocol, read_result_frame
from mcstudy.reporting.text.plan_values import PROPORTION_GOALS, describe_plan_tests, format_parameter_value

_ROW_KEYS = ["cell", "method", "scale", "estimand", "against", "level"]
_LABEL_BOX_STYLE = {"facecolor": "white", "linewidth": 0, "alpha": 0.85, "pad": 1}
_MAX_RANGE_FACTOR = 4  # points beyond this multiple of the target or the largest solution would compress the axes


def _read_curve_points(results: ResultsProtocol, options: PlotOptions) -> ResultFrame:
    """Read the `curve` table, with each curve's "@solution", "@lower", "@upper" and "@status" from the `plan` table."""
    rows = read_result_frame(results, "curve", hint="It comes from a finished plan.")
    rows = rows.apply_filters(options.filters).drop_missing("achieved")
    solutions = read_result_frame(results, "plan").frame.set_index(_ROW_KEYS)[["value", "lower", "upper", "status"]]
    frame = rows.frame.join(solutions.rename(columns={"value": "solution"}).add_prefix("@"), on=_ROW_KEYS)
    return rows.with_frame(frame.drop(columns="level") if rows.first_row["goal"] == "rejection" else frame)


def _drop_distant_points(panel: ResultFrame) -> ResultFrame:
    if not (panel["@solution"] > 0).all() or (panel["@status"] != "found").any():
        return panel
    is_far_above_target = (panel["achieved"] > _MAX_RANGE_FACTOR * panel["target"]) & (panel["target"] > 0)
    is_near_solution = panel["value"] <= _MAX_RANGE_FACTOR * panel["@solution"].max()
    near_points = panel.filter_rows(is_near_solution & ~is_far_above_target)
    return near_points if len(near_points) > 2 else panel


def _mark_solution(ax: Axes, series: Series, is_increasing: bool) -> None:
    """Draw the solution of `series` with its range, and label it in the right-hand corner that the curves avoid."""
    row = series.rows.first_row
    colour = series.style["color"]
    label = row["@status"].replace("_", " ")
    if row["@status"] in ("found", "met_at_start"):
        label = f"{row['solve']} = {format_parameter_value(row['@solution'])}"
        ax.axvline(row["@solution"], color=colour, linewidth=0.8, linestyle=":")
        ax.axvspan(row["@lower"], row["@upper"], color=colour, alpha=0.15, linewidth=0)
    y_offset = 4 + 11 * (series.series_count - 1 - series.position) if is_increasing else -11 - 11 * series.position
    ax.annotate(
        format_key_value(label),
        xy=(1, 0) if is_increasing else (1, 1),
        xycoords="axes fraction",
        xytext=(-2, y_offset),
        textcoords="offset points",
        bbox=_LABEL_BOX_STYLE,
        ha="right",
        color=colour,
        fontweight="bold",
    )


def plot_plan_curve(results: ResultsProtocol, options: PlotOptions) -> Figure:
    """Plot the goal's measure at each value that the search evaluated, with the target and the solution."""
    rows = _read_curve_points(results, options)
    goal = rows.first_row["goal"]
    parameter = format_key_value(rows.first_row["solve"])
    is_proportion = goal in (*PROPORTION_GOALS, "relative_bias", "model_se_error")
    plan_rows = read_result_frame(results, "plan").to_records()
    is_size = goal == "rejection" and all(row.get("null_true") for row in plan_rows)
    measure = MeasureStyle(
        "achieved", "Type I error rate" if is_size else get_goal_title(goal), is_proportion=is_proportion
    )
    layout = FacetLayout.from_options(rows, options, measure, default_x=[])
    panels = layout.split_panels()
    canvas = layout.create_canvas(panels)
    for ax, panel in zip(canvas.axes, panels, strict=True):
        points = _drop_distant_points(panel)
        is_increasing = points.frame[["value", "achieved"]].corr("spearman").iloc[0, 1] > 0
        configure_numeric_axis(ax, points["value"], is_grid=False)
        for series in layout.split_series(points.sort_by(["value"]), canvas):
            errors = compute_error_bars(series.rows, "achieved", canvas)
            style = series.style | {"markersize": 3}
            ax.errorbar(series.rows["value"], series.rows["achieved"], errors, elinewidth=0.8, **style)
            _mark_solution(ax, series, is_increasing)
        ax.axhline(rows.first_row["target"], **REFERENCE_LINE_STYLE)
        if measure.is_proportion:
            set_percent_format(ax.yaxis)
    layout.align_axes(canvas, panels, "y")
    canvas.legend["goal"] = create_legend_line(**REFERENCE_LINE_STYLE)
    canvas.legend["solution"] = create_legend_line(color=GUIDE_COLOUR, linewidth=0.8, linestyle=":")
    if (rows["@upper"] > rows["@lower"]).any():
        canvas.legend["its 99% range"] = Patch(color=GUIDE_COLOUR, alpha=0.15, linewidth=0)
    if goal in ("rejection", "equivalence"):
        canvas.notes.append(describe_plan_tests(plan_rows, rows.study))
    canvas.set_axis_labels(parameter, measure.title)
    return layout.finish_figure(canvas, f"{measure.title} against {parameter}")

"""Plot a measure against all parameters at once: lollipops for a few cells, nested loops for more, or an overview."""

import itertools

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mcstudy.errors import InputError
from mcstudy.formatting import format_key_value, format_list
from mcstudy.kernels.compilation.jit import FloatArray
from mcstudy.reporting.measure_styles import MeasureStyle, read_measure
from mcstudy.reporting.plots.canvas import GUIDE_COLOUR, TEXT_COLOUR, Canvas, set_tick_labels, wrap_label
from mcstudy.reporting.plots.elements import (
    ERROR_BAR_Z,
    POSITION,
    compute_error_bars,
    configure_x_axis,
    draw_nominal_band,
)
from mcstudy.reporting.plots.layout import FacetLayout, PlotOptions, Series, resolve_role_columns
from mcstudy.reporting.result_frame import ResultFrame, ResultsProtocol, describe_row

MAX_NESTED_LOOP_PANELS = 8
_MAX_LOLLIPOPS = 80
_MAX_LOLLIPOP_PANELS = 12
_MAX_VECTOR_CELLS = 2000  # a nested loop with more cells is rasterized, and has no Monte Carlo band
_MAX_OVERVIEW_COLUMNS = 4
_MAX_OVERVIEW_PANELS = 8


def _build_factorial_layout(rows: ResultFrame, options: PlotOptions, measure: MeasureStyle) -> FacetLayout:
    """Put every varying parameter on the x axis, starting with `options.x`, unless it is a colour or a facet."""
    x = resolve_role_columns(rows, options.x, "x")
    x += [key for key in rows.find_varying(rows.parameters) if key not in x]
    return FacetLayout.from_options(rows, PlotOptions(colour=options.colour, facet=options.facet), measure, default_x=x)


def build_lollipop_layout(rows: ResultFrame, options: PlotOptions, measure: MeasureStyle) -> FacetLayout:
    """Lay out one category for each cell or, if no parameter is left for the axis, one for each method."""
    layout = _build_factorial_layout(rows, options, measure)
    return layout if layout.x else FacetLayout.from_options(rows, options, measure, default_x=["method"])


def _draw_lollipop_panel(
    ax: Axes, canvas: Canvas, layout: FacetLayout, panel: ResultFrame, measure: MeasureStyle, max_categories: int
) -> None:
    panel = panel.with_column(POSITION, panel.encode_groups(layout.x))
    panel = panel.filter_rows(panel[POSITION] < max_categories).sort_by([POSITION])
    panel_series = list(layout.split_series(panel, canvas))  # before the band, which follows them in the legend
    baseline = draw_nominal_band(ax, canvas, measure, panel, is_vertical=True) or 0.0
    for series in panel_series:
        dodge = 0 if layout.x == layout.colour else series.offset * 0.8 / (series.series_count + 0.5)
        y = series.rows[POSITION] + dodge
        values = series.rows[measure.column]
        ax.hlines(y, baseline, values, color=series.style["color"], linewidth=0.7, alpha=0.6)
        errors = compute_error_bars(series.rows, measure.column, canvas)
        ax.errorbar(values, y, xerr=errors, linestyle="none", capsize=1.8, capthick=0.8, **series.style)
    categories = panel.split_by([POSITION])
    labels = [wrap_label(describe_row(category.first_row, layout.x), 2.5, max_lines=3) for category in categories]
    set_tick_labels(ax.yaxis, range(len(labels)), labels)
    ax.set_ylim(len(labels) - 0.5, -0.5)


def plot_lollipops(results: ResultsProtocol, options: PlotOptions, measure: str) -> Figure:
    """Plot `measure` in each cell as a horizontal line from its nominal value."""
    measure_style, rows = read_measure(results, measure, options.filters)
    layout = build_lollipop_layout(rows, options, measure_style)
    panels = layout.split_panels(_MAX_LOLLIPOP_PANELS)
    dodged_keys = [key for key in layout.colour if key not in layout.x]
    series_per_category = max(panel.count_groups(dodged_keys) for panel in panels)
    max_categories = max(1, _MAX_LOLLIPOPS // series_per_category)
    category_count = max(min(panel.count_groups(layout.x), max_categories) for panel in panels)
    has_common_labels = len({frozenset(panel.frame[layout.x].itertuples(index=False)) for panel in panels}) == 1
    column_count = min(len(panels), 3 if has_common_labels and len(panels) != 4 else 2)
    panel_width = (6.4, 4.0, 3.1)[column_count - 1]
    panel_height = 0.9 + category_count * max(0.125 * series_per_category + 0.1, 0.3)
    canvas = layout.create_canvas(panels, column_count=column_count, panel_size=(panel_width, panel_height))
    column_count = canvas.column_count
    canvas.panel_width -= 1.7 / (column_count if has_common_labels else 1)  # the width of the tick labels
    if (total_count := rows.count_groups(layout.x)) > max_categories:
        canvas.notes.append(
            f'These are the first {max_categories} of {total_count:,} cells; "nested_loop" shows them all.'
        )
    for index, (ax, panel) in enumerate(zip(canvas.axes, panels, strict=True)):
        canvas.set_panel_title(ax, describe_row(panel.first_row, layout.facet))
        _draw_lollipop_panel(ax, canvas, layout, panel, measure_style, max_categories)
        ax.tick_params(axis="y", length=0, labelleft=not has_common_labels or index % column_count == 0)
    layout.align_axes(canvas, panels, "x")
    canvas.set_axis_labels(measure_style.title, "")
    return layout.finish_figure(canvas, measure_style.title)


def _repeat_last(values: FloatArray) -> FloatArray:
    """Append the last of `values` again, which gives the last step of a step plot its width."""
    return np.r_[values, values[-1]]


def _draw_parameter_steps(ax: Axes, cells: ResultFrame, keys: list[str]) -> None:
    """Draw one step line for each of `keys`, which shows the index of its value in each of `cells`."""
    edges = np.arange(len(cells) + 1) + 0.5
    for depth, key in enumerate(keys):
        value_indices = cells.encode_groups([key])
        heights = 0.42 * value_indices / max(int(value_indices.max()), 1) - depth
        ax.plot(edges, _repeat_last(heights), GUIDE_COLOUR, drawstyle="steps-post", linewidth=0.7)
        values = [format_key_value(value) for value in cells.sort_by([key])[key].drop_duplicates().tolist()]
        if len(values) > 8:
            values = [*values[:3], "…", values[-1]]
        label = wrap_label(f"{format_key_value(key)} = {', '.join(values)}", 7.5, max_lines=1)
        ax.text(0.005, 0.55 - depth, label, transform=ax.get_yaxis_transform(), fontsize=8, color=TEXT_COLOUR)
    ax.set(ylim=(0.85 - len(keys), 1), yticks=[], xlabel="Cells, in nested order")
    ax.locator_params(axis="x", integer=True)
    ax.spines["left"].set_visible(False)


def _draw_step_series(ax: Axes, canvas: Canvas, series: Series, values: FloatArray, mcses: FloatArray) -> None:
    """Draw `values`, which has one entry for each cell, as steps with a few markers and a Monte Carlo band."""
    cell_count = len(values)
    edges = np.arange(cell_count + 1) + 0.5
    style = {"color": series.style["color"], "rasterized": cell_count > _MAX_VECTOR_CELLS}
    ax.plot(edges, _repeat_last(values), drawstyle="steps-post", linewidth=1.1 if cell_count < 200 else 0.5, **style)
    marker_step = max(1, cell_count // 12)
    marked = slice(marker_step * series.position // series.series_count, None, marker_step)
    ax.plot(edges[:-1][marked] + 0.5, values[marked], **series.style | {"linestyle": "none", "markersize": 3.5})
    if cell_count <= _MAX_VECTOR_CELLS and np.nansum(mcses):
        lower = _repeat_last(values - ERROR_BAR_Z * mcses)
        upper = _repeat_last(values + ERROR_BAR_Z * mcses)
        ax.fill_between(edges, lower, upper, step="post", alpha=0.2, linewidth=0, **style)
        canvas.notes.append(f"Shading is 95% Monte Carlo limits (±{ERROR_BAR_Z} MCSE).")


def plot_nested_loop(results: ResultsProtocol, options: PlotOptions, measure: str) -> Figure:
    """Draw the nested loop plot of Rücker and Schwarzer (2014). `options.x` lists the loops, outermost first."""
    measure_style, rows = read_measure(results, measure, options.filters)
    layout = _build_factorial_layout(rows, options, measure_style)
    panels = layout.split_panels(MAX_NESTED_LOOP_PANELS)
    rows = rows.with_column(POSITION, rows.encode_groups(layout.x))
    cell_count = rows.count_groups(layout.x)
    panel_height = 2.6 if len(panels) == 1 else 1.9
    heights = [panel_height] * len(panels) + [0.1 + 0.4 * max(len(layout.x), 1)]
    canvas = layout.create_canvas(
        panels,
        column_count=1,
        extra_axes_count=1,
        panel_size=(8.2, sum(heights) / len(heights) + 0.2),
        height_ratios=heights,
    )
    *measure_axes, parameter_ax = canvas.axes
    x_limits = (0.5, cell_count + 0.5)
    for ax, panel in zip(measure_axes, panels, strict=True):
        for series in layout.split_series(panel, canvas):
            positions = rows[POSITION][series.rows.frame.index]
            values, mcses = np.full((2, cell_count), np.nan)
            values[positions] = series.rows[measure_style.column]
            mcses[positions] = series.rows.frame.get(f"{measure_style.column}_mcse", np.nan)
            _draw_step_series(ax, canvas, series, values, mcses)
        ax.set(xlim=x_limits, xticks=[], ylabel=wrap_label(measure_style.title, panel_height, max_lines=2))
    layout.align_axes(canvas, panels, "y")
    for ax, panel in zip(measure_axes, panels, strict=True):
        draw_nominal_band(ax, canvas, measure_style, panel)
    cells = rows.with_frame(rows.frame.drop_duplicates(POSITION).sort_values(POSITION))
    _draw_parameter_steps(parameter_ax, cells, layout.x)
    parameter_ax.set_xlim(x_limits)
    return layout.finish_figure(canvas, measure_style.title)


def _draw_median_and_range(ax: Axes, series: Series, column: str, is_numeric: bool) -> None:
    """Draw the median and range of `column` at each position: as lines on a numeric axis, otherwise as bars."""
    summary = series.rows.frame.groupby(POSITION)[column].agg(["min", "median", "max"])
    colour = series.style["color"]
    if is_numeric:
        ax.fill_between(summary.index, summary["min"], summary["max"], color=colour, alpha=0.1, linewidth=0)
        ax.plot(summary[["min", "max"]], color=colour, linewidth=0.5)
        ax.plot(summary["median"], **series.style, markevery=max(1, len(summary) // 6))
    else:
        x = summary.index + series.offset * 0.6 / series.series_count
        ax.vlines(x, summary["min"], summary["max"], color=colour, alpha=0.3, linewidth=4)
        ax.plot(x, summary["median"], **series.style, linestyle="none")


def plot_overview(results: ResultsProtocol, options: PlotOptions, measure: str) -> Figure:
    """Plot the median and range of `measure` against each parameter, marginally over the other parameters."""
    measure_style, rows = read_measure(results, measure, options.filters)
    layout = _build_factorial_layout(rows, options, measure_style)
    if not layout.x:
        raise InputError("The overview plot requires a parameter that varies.")
    keys = resolve_role_columns(rows, options.x, "x") or layout.x
    panels = layout.split_panels(_MAX_OVERVIEW_PANELS if len(keys) <= _MAX_OVERVIEW_COLUMNS else 3)
    column_count = 3 if len(keys) in (5, 6, 9) else min(len(keys), _MAX_OVERVIEW_COLUMNS)
    canvas = layout.create_canvas(panels, column_count=column_count, extra_axes_count=len(panels) * (len(keys) - 1))
    panel_keys = list(itertools.product(panels, keys))
    for ax, (panel, key) in zip(canvas.axes, panel_keys, strict=True):
        canvas.set_panel_title(ax, describe_row(panel.first_row, layout.facet))
        positioned = configure_x_axis(ax, canvas, panel, [key])
        for series in layout.split_series(positioned.rows, canvas):
            _draw_median_and_range(ax, series, measure_style.column, positioned.is_numeric)
    layout.align_axes(canvas, [panel for panel, _ in panel_keys], "y")
    canvas.set_axis_labels("", measure_style.title)
    for ax, (panel, key) in zip(canvas.axes, panel_keys, strict=True):
        draw_nominal_band(ax, canvas, measure_style, panel)
        ax.set_xlabel(wrap_label(format_key_value(key), canvas.panel_width, max_lines=2))
    canvas.notes.append(
        f"Markers are medians, and shading runs from the lowest to the highest, over the cells with that value; "
        f"the {rows.count_groups(layout.x):,} cells vary {format_list(map(format_key_value, layout.x))}."
    )
    return layout.finish_figure(canvas, measure_style.title)

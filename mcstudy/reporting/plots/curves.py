"""Plot a measure against a parameter, with other keys as colours and panels."""

from matplotlib.figure import Figure

from mcstudy.errors import InputError
from mcstudy.formatting import format_key_value
from mcstudy.reporting.measure_styles import MEASURES, MeasureStyle, read_measure, require_measure_rows
from mcstudy.reporting.plots.elements import MAX_MARKERS, POSITION, configure_x_axis, draw_nominal_band, draw_series
from mcstudy.reporting.plots.layout import MAX_PANELS, FacetLayout, PlotOptions
from mcstudy.reporting.result_frame import ResultFrame, ResultsProtocol, read_result_frame


def _draw_curves(layout: FacetLayout, measure: MeasureStyle, title: str) -> Figure:
    panels = layout.split_panels()
    canvas = layout.create_canvas(panels)
    for ax, panel in zip(canvas.axes, panels, strict=True):
        rows, is_numeric = configure_x_axis(ax, canvas, panel, layout.x)
        for series in layout.split_series(rows, canvas):
            draw_series(ax, canvas, series, series.rows[POSITION].to_numpy(), measure.column, is_connected=is_numeric)
    layout.align_axes(canvas, panels, "y")
    for ax, panel in zip(canvas.axes, panels, strict=True):
        draw_nominal_band(ax, canvas, measure, panel)
    canvas.set_axis_labels(", ".join(map(format_key_value, layout.x)), measure.title)
    return layout.finish_figure(canvas, title)


def plot_measure(results: ResultsProtocol, options: PlotOptions, measure: str) -> Figure:
    """Plot the measure or extra named `measure` against a parameter."""
    measure_style, rows = read_measure(results, measure, options.filters)
    layout = FacetLayout.from_options(rows, options, measure_style)
    # The curves of a discrete design oscillate, so more than two in one panel are illegible.
    has_dense_curves = rows.study["exact"] and rows.count_groups(layout.x) > MAX_MARKERS
    should_separate = has_dense_curves and rows.count_groups(layout.colour) > 2 and not options.colour
    if should_separate and rows.count_groups(layout.colour + layout.facet) <= MAX_PANELS:
        layout.facet = layout.colour + layout.facet
    return _draw_curves(layout, measure_style, measure_style.title)


def build_power_layout(rows: ResultFrame, options: PlotOptions) -> FacetLayout:
    """Lay out power curves. Rows with a true null are kept only on curves that also have a false null."""
    measure = MEASURES["power"]
    is_null_false = rows.match_flag("null_true", False)
    false_null_rows = rows.filter_rows(is_null_false)
    x_source = false_null_rows if false_null_rows.find_varying(rows.parameters) else rows
    x = FacetLayout.from_options(x_source, options, measure).x
    curve_codes = rows.encode_groups([key for key in rows.keys if key not in x])
    curve_has_false_null = is_null_false.groupby(curve_codes).transform("any")
    return FacetLayout.from_options(rows.filter_rows(curve_has_false_null), options, measure, default_x=x)


def plot_power(results: ResultsProtocol, options: PlotOptions) -> Figure:
    """Plot power curves."""
    measure, rows = read_measure(results, "power", options.filters)
    return _draw_curves(build_power_layout(rows, options), measure, f"Power at alpha {rows.study['alpha']:g}")


def build_raw_vs_log_layout(summary: ResultFrame, options: PlotOptions) -> tuple[FacetLayout, MeasureStyle]:
    """Lay out the bias of the raw and log scales. Return the layout, and the measure: bias or relative bias."""
    rows = summary.filter_rows(summary["scale"].isin(["raw", "log"])).drop_missing("bias")
    if rows.count_groups(["scale"]) < 2:
        raise InputError('raw_vs_log requires estimates on both scales: units = "percent", or scales = ["raw", "log"].')
    if (rows["against"] == "stated").any():
        rows = rows.filter_rows(rows["against"] == "stated")
        name = "relative_bias" if (rows["relative_bias"].notna() & (rows["truth"] > 0)).all() else "bias"
        measure = MEASURES[name]
        layout = FacetLayout.from_options(require_measure_rows(name, rows), options, measure, default_colour=["scale"])
        return layout, measure
    # With no stated truth the scales have different units, so they get adjacent panels.
    layout = FacetLayout.from_options(require_measure_rows("bias", rows), options, MEASURES["bias"])
    layout.facet.sort(key=lambda key: key == "scale")
    return layout, MEASURES["bias"]


def plot_raw_vs_log(results: ResultsProtocol, options: PlotOptions) -> Figure:
    """Plot the bias of analyses on the raw scale beside that on the log scale."""
    summary = read_result_frame(results, "summary").apply_filters(options.filters)
    layout, measure = build_raw_vs_log_layout(summary, options)
    return _draw_curves(layout, measure, f"{measure.title} of raw and log analyses")

"""The elements that several plots share: the x axis, series with error bars, and the nominal value with its band."""

from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.transforms import offset_copy

from mcstudy.formatting import format_key_value
from mcstudy.kernels.compilation.jit import Array, FloatArray
from mcstudy.reporting.measure_styles import MeasureStyle, compute_nominal_band
from mcstudy.reporting.plots.canvas import (
    BAND_COLOUR,
    REFERENCE_LINE_STYLE,
    Canvas,
    configure_numeric_axis,
    set_percent_format,
    set_tick_labels,
    wrap_label,
)
from mcstudy.reporting.plots.layout import Series
from mcstudy.reporting.result_frame import ResultFrame, is_numeric

POSITION = "@position"  # a temporary column: each row's coordinate on the axis of the x keys
ERROR_BAR_Z = 1.96
MAX_MARKERS = 25
_MAX_TICK_LABELS = 30


class PositionedRows(NamedTuple):
    """A panel's rows, sorted along the x axis, with the column `POSITION`."""

    rows: ResultFrame
    is_numeric: bool


def configure_x_axis(
    ax: Axes, canvas: Canvas, panel: ResultFrame, keys: list[str], force_categorical: bool = False
) -> PositionedRows:
    """Configure the x axis of `ax` for `keys`: numeric for a single numeric key, otherwise categorical."""
    panel = panel.sort_by(keys)
    if len(keys) == 1 and is_numeric(panel[keys[0]]) and not force_categorical:
        configure_numeric_axis(ax, panel[keys[0]])
        return PositionedRows(panel.with_column(POSITION, panel[keys[0]].astype(float)), is_numeric=True)
    categories = panel.frame.drop_duplicates(keys)[keys].itertuples(index=False)
    labels = [wrap_label(", ".join(map(format_key_value, values)), 2.0, max_lines=2) for values in categories]
    labels_overlap = len(labels) * (max(map(len, labels)) + 1) > 14 * (canvas.panel_width - 0.6)
    label_style = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"} if labels_overlap else {}
    step = 1 + len(labels) // _MAX_TICK_LABELS
    set_tick_labels(ax.xaxis, range(0, len(labels), step), labels[::step], **label_style)
    ax.set_xlim(-0.5, len(labels) - 0.5)
    return PositionedRows(panel.with_column(POSITION, panel.encode_groups(keys)), is_numeric=False)


def compute_error_bars(rows: ResultFrame, column: str, canvas: Canvas) -> FloatArray | None:
    """Return the half-widths of 95% Monte Carlo intervals for `column`, and add a note; None if it has no MCSE."""
    mcses = rows.frame.get(f"{column}_mcse")
    if mcses is None or not (mcses > 0).any():
        return None
    canvas.notes.append(f"Bars are 95% Monte Carlo limits (±{ERROR_BAR_Z} MCSE).")
    return ERROR_BAR_Z * mcses.fillna(0).to_numpy(float)


def draw_series(ax: Axes, canvas: Canvas, series: Series, x: Array, column: str, is_connected: bool = True) -> None:
    """Draw `column` against `x`, as dodged points with error bars or, if there are many, as a line with a band."""
    y = series.rows[column].to_numpy(float)
    errors = compute_error_bars(series.rows, column, canvas)
    if is_connected and len(y) > MAX_MARKERS:
        marker_step = len(y) // 6
        first_marker = marker_step * series.position // series.series_count
        ax.plot(x, y, **series.style | {"linewidth": 0.9, "markersize": 3.5}, markevery=(first_marker, marker_step))
        if errors is not None:
            colour = series.style["color"]
            ax.fill_between(x, y - errors, y + errors, color=colour, alpha=0.2, linewidth=0, rasterized=True)
        return
    dodge_points = min(2.5, 12 / series.series_count) if is_connected else min(6, 26 / series.series_count)
    transform = offset_copy(ax.transData, canvas.figure, x=series.offset * dodge_points, units="points")
    linestyle = "-" if is_connected else "none"
    ax.errorbar(x, y, errors, transform=transform, linestyle=linestyle, elinewidth=0.8, **series.style)
    # Autoscaling ignores artists that have an offset transform.
    half_widths = 0 if errors is None else errors
    ax.update_datalim(np.column_stack([np.r_[x, x], np.r_[y - half_widths, y + half_widths]]))
    ax.margins(x=0.08)
    ax.autoscale_view()


def draw_nominal_band(
    ax: Axes, canvas: Canvas, measure: MeasureStyle, rows: ResultFrame, is_vertical: bool = False
) -> float | None:
    """Format the axis of `measure`, and draw its nominal value and acceptable band. Return that value, or None."""
    if measure.is_proportion:
        set_percent_format(ax.xaxis if is_vertical else ax.yaxis)
    if measure.column in ("bias", "relative_bias", "rmse", "empirical_se") and rows.match_flag("heavy_tails").any():
        canvas.notes.append("In some rows a few replicates dominate the estimates, so the values are unreliable.")
    band = compute_nominal_band(measure, rows)
    if band is None:
        return None
    draw_line = ax.axvline if is_vertical else ax.axhline
    draw_line(band.value, **REFERENCE_LINE_STYLE, zorder=1)
    if band.half_width:
        draw_span = ax.axvspan if is_vertical else ax.axhspan
        draw_span(band.value - band.half_width, band.value + band.half_width, color=BAND_COLOUR, linewidth=0, zorder=0)
        canvas.legend.setdefault("acceptable band", Patch(color=BAND_COLOUR))
    return band.value

"""The zip plot of Morris, White and Crowther (2019): confidence intervals, ranked by distance from the true value."""

import collections

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from mcstudy.formatting import format_rate
from mcstudy.kernels.compilation.jit import BoolArray, FloatArray
from mcstudy.replay import Intervals, list_stream_notes, replay_intervals
from mcstudy.reporting.measure_styles import read_measure
from mcstudy.reporting.plots.canvas import SKY_BLUE, TEXT_COLOUR, VERMILION, create_legend_line, set_percent_format
from mcstudy.reporting.plots.layout import FacetLayout, PlotOptions
from mcstudy.reporting.result_frame import ResultFrame, ResultsProtocol, describe_row

_MAX_PANELS = 12
_ROW_KEYS = ("cell", "method", "scale", "estimand", "against", "level")


def load_intervals(results: ResultsProtocol, row: pd.Series, max_replicates: int) -> Intervals:
    """Return the intervals of the first replicates of a summary `row`, from the `estimates` table or by replay.

    An exact study is always replayed, because the table does not store the probabilities of its outcomes.
    """
    study = results.manifest["study"]
    replicate_count = int(min(max_replicates, row["replicates"]))
    if study["keep"] == "estimates" and not study["exact"]:
        estimates = results.arrow("estimates", [(key, "==", row[key]) for key in _ROW_KEYS])
        if len(estimates):
            frame = estimates.select(["replicate", "estimate", "lower", "upper", "truth"]).to_pandas()
            frame = frame.sort_values("replicate")[:replicate_count].dropna(subset=["lower", "upper", "truth"])
            return Intervals(
                estimate=frame["estimate"].to_numpy(float),
                lower=frame["lower"].to_numpy(float),
                upper=frame["upper"].to_numpy(float),
                truth=frame["truth"].to_numpy(float),
                weight=np.ones(len(frame)),
            )
    return replay_intervals(results, row, replicate_count)


def _find_misses(intervals: Intervals) -> BoolArray:
    tolerance = 1e-15 * np.abs(intervals.truth)  # the same as in the coverage tally
    return (intervals.upper < intervals.truth - tolerance) | (intervals.lower > intervals.truth + tolerance)


def _compute_relative_distances(intervals: Intervals) -> FloatArray:
    """Return the distance from each estimate to the true value, as a multiple of that to its limit on the same side."""
    lower, upper = intervals.lower, intervals.upper
    is_inside = (intervals.estimate >= lower) & (intervals.estimate <= upper)
    centre = np.where(is_inside, intervals.estimate, (lower + upper) / 2)
    half_width = np.where(centre > intervals.truth, centre - lower, upper - centre)
    return np.nan_to_num(np.abs(centre - intervals.truth) / half_width)


def _compute_central_range(
    lower: FloatArray, upper: FloatArray, weights: FloatArray, truth: float
) -> tuple[float, float]:
    """Return the range of `truth` and the central 99% of the limits. Extreme limits would compress the axis."""
    values = np.r_[lower, upper, truth]
    value_weights = np.r_[weights, weights, weights.sum() * 1e-6]
    is_finite = np.isfinite(values)
    low, high = np.quantile(values[is_finite], [0.005, 0.995], weights=value_weights[is_finite], method="inverted_cdf")
    return min(low, truth), max(high, truth)


@np.errstate(all="ignore")
def _draw_intervals(ax: Axes, intervals: Intervals, subtract_truth: bool) -> None:
    """Draw `intervals`, each as thick as its weight, with those that miss the true value at the top."""
    is_miss = _find_misses(intervals)
    order = np.lexsort([_compute_relative_distances(intervals), is_miss])
    origin = intervals.truth[order] if subtract_truth else 0.0
    lower = intervals.lower[order] - origin
    upper = intervals.upper[order] - origin
    weights = intervals.weight[order]
    truth = 0.0 if subtract_truth else intervals.truth[0]
    low, high = _compute_central_range(lower, upper, weights, truth)
    margin = 0.1 * (high - low) or abs(truth) or 1.0
    x_limits = (low - margin, high + margin)
    left = np.clip(lower, *x_limits)
    right = np.maximum(np.clip(upper, *x_limits), left + margin / 8)  # an interval of zero width stays visible
    y_edges = np.r_[0, np.cumsum(weights)] / intervals.weight.sum()
    covering_count = int((~is_miss).sum())
    for start, stop, colour in ((0, covering_count, SKY_BLUE), (covering_count, len(order), VERMILION)):
        ax.fill_betweenx(
            np.repeat(y_edges[start : stop + 1], 2)[1:-1],
            np.repeat(left[start:stop], 2),
            np.repeat(right[start:stop], 2),
            color=colour,
            linewidth=0,
            snap=False,
        )
    ax.axvline(truth, color=TEXT_COLOUR, linewidth=0.8)
    ax.set_xlim(x_limits)


def _align_method_panels(axes: list[Axes], panels: list[ResultFrame], facet: list[str]) -> None:
    """Give the same x limits to panels that differ only in their method, so that their widths are comparable."""
    axes_by_group = collections.defaultdict(list)
    for ax, panel in zip(axes, panels, strict=True):
        if ax.collections:
            axes_by_group[describe_row(panel.first_row, [key for key in facet if key != "method"])].append(ax)
    for group in axes_by_group.values():
        bounds = [bound for ax in group for bound in ax.get_xlim()]
        for ax in group:
            ax.set_xlim(min(bounds), max(bounds))


def _list_notes(rows: ResultFrame, replicate_count: int, has_varying_truth: bool) -> list[str]:
    notes = ["Intervals are ranked by how far they are from the truth, for their width."]
    if rows.study["exact"]:
        notes.append("Every outcome is shown, as thick as its probability.")
    elif replicate_count < rows["replicates"].max():
        notes.append(f"The first {replicate_count:,} replicates are shown; coverage is from all.")
    if rows["failed"].any():
        notes.append("Failed replicates are excluded.")
    if has_varying_truth:
        notes.append("Where the truth differs among replicates, each interval is drawn minus its own truth.")
    return notes


def plot_zip(results: ResultsProtocol, options: PlotOptions, replicates: int = 1000) -> Figure:
    """Plot the confidence intervals of the first `replicates` replicates, with one panel for each summary row."""
    _, rows = read_measure(results, "coverage", options.filters)
    layout = FacetLayout.from_options(rows, options, default_x=[], default_colour=[])
    if options.facet is None:  # the methods of one cell get adjacent panels
        layout.facet.sort(key=lambda key: key == "method")
    panels = layout.split_panels(_MAX_PANELS)
    panel_intervals = [load_intervals(results, panel.first_row, replicates) for panel in panels]
    canvas = layout.create_canvas(panels)
    has_varying_truth = False
    for ax, panel, intervals in zip(canvas.axes, panels, panel_intervals, strict=True):
        row = panel.first_row
        if len(intervals.lower):
            subtract_truth = bool(np.ptp(intervals.truth))
            _draw_intervals(ax, intervals, subtract_truth)
            has_varying_truth |= subtract_truth
        ax.axhline(row["level"], color=TEXT_COLOUR, linewidth=0.8, linestyle="--")
        ax.set_title(f"{ax.get_title('left')}\ncovers {format_rate(row['coverage'], row['level'])}".strip(), loc="left")
        ax.set_ylim(0, 1)
        set_percent_format(ax.yaxis)
    _align_method_panels(canvas.axes, panels, layout.facet)
    canvas.notes += _list_notes(rows, replicates, has_varying_truth)
    if rows.study["keep"] != "estimates":
        canvas.notes += list_stream_notes(results.manifest)
    canvas.legend = {
        "covers": Patch(color=SKY_BLUE),
        "misses": Patch(color=VERMILION),
        "truth": create_legend_line(color=TEXT_COLOUR, linewidth=0.8),
        "nominal level": create_legend_line(color=TEXT_COLOUR, linewidth=0.8, linestyle="--"),
    }
    canvas.set_axis_labels("Interval", "Rank")
    return layout.finish_figure(canvas, "Intervals against the truth")

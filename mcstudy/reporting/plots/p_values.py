"""Plot the cumulative distribution of p values under a true null hypothesis."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from mcstudy.errors import InputError
from mcstudy.reporting.measure_styles import read_measure
from mcstudy.reporting.plots.canvas import BAND_COLOUR, REFERENCE_LINE_STYLE, set_tick_labels
from mcstudy.reporting.plots.elements import draw_series
from mcstudy.reporting.plots.layout import FacetLayout, PlotOptions, Series
from mcstudy.reporting.result_frame import ResultFrame, ResultsProtocol
from mcstudy.scoring.tallies import THRESHOLDS

_TICKS = (0, 0.01, 0.05, 0.2, 0.5, 1)
_TEST_KEYS = ["cell", "method", "scale", "estimand"]
_SQUARE_ROOT_AND_INVERSE = (lambda p: np.sign(p) * np.sqrt(np.abs(p)), lambda root: root * np.abs(root))


def _draw_uniform_reference(ax: Axes, tolerance: float) -> None:
    """Draw the diagonal and its acceptable band, and set the limits and ticks."""
    ax.fill_between([0, 1], [0, 1 - tolerance], [0, 1 + tolerance], color=BAND_COLOUR, linewidth=0, zorder=0)
    ax.plot([0, 1], [0, 1], **REFERENCE_LINE_STYLE, zorder=1)
    ax.set(xlim=(0, 1), ylim=(0, 1.04))
    for axis in (ax.xaxis, ax.yaxis):
        set_tick_labels(axis, _TICKS, [f"{tick:g}".lstrip("0") or "0" for tick in _TICKS])


def select_p_value_rows(results: ResultsProtocol, tests: ResultFrame) -> ResultFrame:
    """Return the rows of `tests` that have p values, and not only decisions."""
    keys = results.arrow("p_values", [("threshold", "=", THRESHOLDS[0])]).select(_TEST_KEYS).to_pandas()
    has_p_values = pd.MultiIndex.from_frame(tests.frame[_TEST_KEYS]).isin(pd.MultiIndex.from_frame(keys))
    return tests.filter_rows(pd.Series(has_p_values, tests.frame.index))


def plot_p_values(results: ResultsProtocol, options: PlotOptions) -> Figure:
    """Plot the rejection rate against the threshold. Square-root axes expand small p values, and still include 0."""
    _, rows = read_measure(results, "size", options.filters)
    if not len(rows := select_p_value_rows(results, rows)):
        raise InputError("There are no p values to plot: the tests of these rows return only decisions.")
    layout = FacetLayout.from_options(rows, options, default_x=[])
    layout.shows_tests = True
    panels = layout.split_panels()
    cells = sorted({cell for panel in panels for cell in panel["cell"].tolist()})
    rates = results.arrow("p_values", [("cell", "in", cells)]).to_pandas()
    # Rows that differ only in `level` or `against` have the same p values.
    rates = rates.drop_duplicates([*_TEST_KEYS, "threshold"]).set_index(_TEST_KEYS).sort_index()
    canvas = layout.create_canvas(panels, panel_size=(4.8, 4.2) if len(panels) == 1 else None)
    for ax, panel in zip(canvas.axes, panels, strict=True):
        ax.set_xscale("function", functions=_SQUARE_ROOT_AND_INVERSE)
        ax.set_yscale("function", functions=_SQUARE_ROOT_AND_INVERSE)
        for series in layout.split_series(panel, canvas):
            test_rates = rates.loc[[tuple(series.rows.first_row[_TEST_KEYS])]].sort_values("threshold")
            style = series.style | {"markersize": 3}
            undodged = Series(rows=panel.with_frame(test_rates), style=style, position=0, series_count=1)
            draw_series(ax, canvas, undodged, test_rates["threshold"].to_numpy(), "rejection")
        _draw_uniform_reference(ax, rows.study["tolerance"])
    canvas.legend["acceptable band"] = Patch(color=BAND_COLOUR)
    canvas.notes.append("A test above the diagonal rejects too often. The axes are square roots.")
    canvas.set_axis_labels("Threshold", "Proportion of p values at or below it")
    return layout.finish_figure(canvas, "P values under the null")

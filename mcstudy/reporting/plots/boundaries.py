"""Plot the boundaries of sequential methods, with the probability of stopping at each look."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from mcstudy.catalogue.wrappers.sequential import resolve_fractions, resolve_futility
from mcstudy.errors import InputError
from mcstudy.estimators.boundaries import compute_boundaries
from mcstudy.kernels.compilation.jit import FloatArray
from mcstudy.model.expressions import Expression
from mcstudy.reporting.measure_styles import list_extras, read_measure
from mcstudy.reporting.plots.canvas import BAND_COLOUR, BLUE, GUIDE_COLOUR, VERMILION, Canvas, create_legend_line
from mcstudy.reporting.plots.layout import FacetLayout, PlotOptions
from mcstudy.reporting.result_frame import ResultFrame, ResultsProtocol, read_result_frame
from mcstudy.reporting.stopping import has_sequential_method

_MAX_PANELS = 12
_MAX_LABELLED_LOOKS = 6
_MAX_DISPLAYED_Z = 6.0
_SPENDING_NAMES = ("obrien_fleming", "pocock", "none")
_TEST_KEYS = ["cell", "method", "scale", "estimand"]
_STYLES: dict[str, dict[str, Any]] = {
    "efficacy": {"color": BLUE, "marker": "o", "markersize": 4},
    "futility": {"color": VERMILION, "marker": "s", "markersize": 4, "linestyle": "--"},
}


def _select_sequential_tests(results: ResultsProtocol, filters: Mapping[str, Any]) -> ResultFrame:
    """Return a row for each cell, sequential method, scale and estimand that matches `filters`."""
    if not (has_sequential_method(results.manifest) and "stopped_at_1" in list_extras(results)):
        raise InputError('The boundaries plot needs results of the method "sequential".')
    _, rows = read_measure(results, "stopped_at_1", filters)
    labels = [method["label"] for method in rows.study["methods"] if method["name"] == "sequential"]
    return rows.filter_rows(rows["method"].isin(labels))


def _resolve_options(test: ResultFrame) -> dict[str, Any]:
    """Return the options of the method in the first row of `test`, with those that vary evaluated in its cell."""
    row = test.first_row
    options = next(method for method in test.study["methods"] if method["label"] == row["method"])
    cell_values = test.study["parameters"] | {
        name: row[test.resolve_column(name, "parameter")] for name in test.study["grid"]
    }
    resolved = {name: options[name] for name in ("looks", "spending", "futility")}
    for name, value in resolved.items():
        if isinstance(value, str) and value not in _SPENDING_NAMES:
            expression = Expression(name, value)
            resolved[name] = expression.evaluate({operand: float(cell_values[operand]) for operand in expression.names})
    return resolved


def _draw_probabilities(ax: Axes, fractions: FloatArray, probabilities: FloatArray) -> None:
    """Draw bars behind the boundaries, on a scale from 0 at the bottom of `ax` to 1 at its top."""
    transform = ax.get_xaxis_transform()
    width = min(0.12, 0.7 * np.diff(fractions, prepend=0).min())
    ax.bar(fractions, probabilities, width, color=BAND_COLOUR, transform=transform, zorder=0)
    labelled = zip(fractions, probabilities, strict=True) if len(fractions) <= _MAX_LABELLED_LOOKS else ()
    for fraction, probability in labelled:
        ax.text(fraction, 0.02, f"{probability:.1%}", transform=transform, ha="center", size=7.5, color=GUIDE_COLOUR)


def _draw_panel(ax: Axes, canvas: Canvas, test: ResultFrame, extras: Mapping[str, float]) -> None:
    options = _resolve_options(test)
    fractions = resolve_fractions(options["looks"])
    alternative = test.study["alternative"]
    signs = {"two-sided": (1, -1), "greater": (1,), "less": (-1,)}[alternative]
    bounds = {
        "efficacy": np.array(compute_boundaries(options["spending"], fractions, test.study["alpha"], len(signs))),
        "futility": np.array(resolve_futility(options["futility"], len(fractions))),
    }
    for name, values in bounds.items():
        for sign in signs if len(values) else ():
            ax.plot(fractions[: len(values)], sign * values, **_STYLES[name])
            canvas.legend[f"{name} boundary"] = create_legend_line(**_STYLES[name])
    probabilities = [extras[f"stopped_at_{number}"] for number in range(1, len(fractions) + 1)]
    _draw_probabilities(ax, np.array(fractions), np.array(probabilities))
    high = min(bounds["efficacy"].max(), _MAX_DISPLAYED_Z) + 0.6
    low = -high - 0.8 if len(signs) == 2 else max(bounds["futility"].min(initial=0), -_MAX_DISPLAYED_Z) - 0.8
    ax.set(xlim=(0, 1.1), ylim=(-high - 0.3, -low) if alternative == "less" else (low, high))


def plot_boundaries(results: ResultsProtocol, options: PlotOptions) -> Figure:
    """Plot a panel for each cell and method. The boundaries are those of the planned information fractions."""
    tests = _select_sequential_tests(results, options.filters)
    layout = FacetLayout.from_options(tests, options, default_x=[], default_colour=[])
    panels = layout.split_panels(_MAX_PANELS)
    extras = read_result_frame(results, "extras").frame.set_index(_TEST_KEYS).sort_index()
    canvas = layout.create_canvas(panels)
    for ax, panel in zip(canvas.axes, panels, strict=True):
        test_extras = extras.loc[[tuple(panel.first_row[_TEST_KEYS])]]
        _draw_panel(ax, canvas, panel, dict(zip(test_extras["extra"], test_extras["value"], strict=True)))
    canvas.legend["probability of stopping"] = Patch(color=BAND_COLOUR)
    canvas.notes.append("A bar as tall as its panel is a probability of 1.")
    canvas.set_axis_labels("Information fraction", "z")
    return layout.finish_figure(canvas, "Boundaries and stopping probabilities")

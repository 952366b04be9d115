"""Recommend plots for a study, the most informative first."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from mcstudy.errors import InputError
from mcstudy.replay import find_built_in_declaration
from mcstudy.reporting.findings import choose_bias_measure, detect_bias
from mcstudy.reporting.measure_styles import MEASURES, get_coverage_measure, list_extras, select_measure_rows
from mcstudy.reporting.plots import choose_default_measure, draw_plot
from mcstudy.reporting.plots.curves import build_power_layout, build_raw_vs_log_layout
from mcstudy.reporting.plots.factorial import MAX_NESTED_LOOP_PANELS, build_lollipop_layout
from mcstudy.reporting.plots.layout import FacetLayout, PlotOptions
from mcstudy.reporting.plots.magnitudes import read_outcome_rates
from mcstudy.reporting.plots.p_values import select_p_value_rows
from mcstudy.reporting.result_frame import ResultFrame, ResultsProtocol, is_numeric, read_result_frame
from mcstudy.reporting.stopping import has_sequential_method
from mcstudy.reporting.text.error_rates import FAILING_VERDICTS

_MAX_PANELS = 12
_MAX_LOLLIPOPS = 40
_MAX_NESTED_LOOP_CELLS = 400
_MAX_PLOTS_PER_MEASURE = 4
_MAX_P_VALUE_ROWS = 16
_MAX_ZIP_ROWS = 6
_ZIP_REPLICATES = 400
_CAPTIONS = {
    "coverage": "How often the limits cover the truth. Below the band a method is liberal; above it, conservative.",
    "miss_low": "How often the upper limit lies below the truth. Above the band a method is liberal.",
    "miss_high": "How often the lower limit lies above the truth. Above the band a method is liberal.",
    "size": "How often a true null is rejected. At the null value, above the band is liberal and below, conservative.",
    "power": "How often a false null is rejected. The power of a liberal test is inflated.",
    "bias": "The mean estimate minus the truth.",
    "relative_bias": "The mean estimate minus the truth, as a proportion of the truth.",
    "failure_rate": "How often a method returned no valid result.",
    "rejection": "How often the null is rejected.",
    "mean_estimate": "The mean estimate.",
    "width": "The mean distance between the limits.",
}


class PlotRecommendation(NamedTuple):
    """The arguments of `results.plot(what, **options)`, and a caption for the figure."""

    what: str
    options: dict[str, Any]
    caption: str

    def draw(self, results: ResultsProtocol) -> Figure:
        """Draw the plot from `results`."""
        return draw_plot(results, self.what, **self.options)

    @property
    def call(self) -> str:
        """The Python expression that draws the plot."""
        arguments = [repr(self.what), *(f"{name}={value!r}" for name, value in self.options.items())]
        return f"results.plot({', '.join(arguments)})"


class _PlotType(NamedTuple):
    name: str
    fits: bool  # whether the number of panels is within the limit


def _choose_plot_type(measure_name: str, rows: ResultFrame) -> _PlotType:
    """Choose the first of curves, lollipops, nested loops and an overview that suits the number of cells in `rows`."""
    measure = MEASURES[measure_name]
    if measure_name == "power":
        curves = build_power_layout(rows, PlotOptions())
    else:
        curves = FacetLayout.from_options(rows, PlotOptions(), measure)
    has_numeric_x = len(curves.x) == 1 and is_numeric(rows[curves.x[0]])
    has_lines = has_numeric_x and rows.count_groups(curves.facet + curves.x) >= 2 * curves.panel_count
    if has_lines and curves.panel_count <= _MAX_PANELS:
        return _PlotType(measure_name, fits=True)
    factorial = build_lollipop_layout(rows, PlotOptions(), measure)
    if max(len(panel) for panel in factorial.split_panels()) <= _MAX_LOLLIPOPS:
        return _PlotType("lollipop", fits=factorial.panel_count <= _MAX_PANELS)
    if rows.count_groups(["cell"]) <= _MAX_NESTED_LOOP_CELLS:
        return _PlotType("nested_loop", fits=factorial.panel_count <= MAX_NESTED_LOOP_PANELS)
    return _PlotType("overview", fits=factorial.panel_count <= (4 if len(factorial.x) <= 4 else 3))


def _recommend_measure_plots(measure_name: str, summary: ResultFrame) -> Iterator[PlotRecommendation]:
    """Yield one plot of the measure, or separate plots of some estimands if one plot would have too many panels."""
    rows = select_measure_rows(measure_name, summary)
    if not len(rows):
        return
    is_split = not _choose_plot_type(measure_name, rows).fits and bool(rows.find_varying(["estimand"]))
    groups = list(rows.split_by(["estimand"])) if is_split else [rows]
    if measure_name == "power":
        groups = [group for group in groups if group.match_flag("null_true", False).any()][:1]
    elif measure_name in ("bias", "relative_bias"):
        groups = [max(groups, key=lambda group: detect_bias(group).mean())]
    for group in groups[:_MAX_PLOTS_PER_MEASURE]:
        plot_name = _choose_plot_type(measure_name, group).name
        options = {} if plot_name == measure_name else {"measure": measure_name}
        if is_split:
            options["estimand"] = group.first_row["estimand"]
        yield PlotRecommendation(plot_name, options, _CAPTIONS[measure_name])


def _build_worst_row_filters(rows: ResultFrame, deviation: pd.Series, max_rows: int) -> dict[str, Any]:
    """Build filters for the cell of the row with the largest `deviation`, then add keys until `max_rows` fit."""
    worst_row = rows.frame.loc[deviation.idxmax()]
    filters = {}
    for key in ("cell", "level", "estimand", "against", "scale"):
        if key in rows.frame and rows.find_varying([key]) and (len(rows) > max_rows or key == "cell"):
            value = worst_row[key]
            filters[key] = value.item() if isinstance(value, np.generic) else value
            rows = rows.filter_rows(rows[key] == value)
    return filters


def _can_replay(results: ResultsProtocol, method_label: str) -> bool:
    """Return whether the design and the method are built in, so that replaying them runs no user code."""
    return all(find_built_in_declaration(results.manifest, label) for label in ("design", method_label))


def _recommend_diagnostic_plots(results: ResultsProtocol, summary: ResultFrame) -> Iterator[PlotRecommendation]:
    """Yield the p value plot and the zip plot of the cell that is furthest from nominal."""
    cell_note = " This is the cell furthest from nominal." if summary.count_groups(["cell"]) > 1 else ""
    tests = select_measure_rows("size", summary)
    if len(tests) and len(tests := select_p_value_rows(results, tests)):
        deviation = (tests["rejection"] - tests.study["alpha"]).abs().where(tests["size_verdict"].notna(), 0.0)
        filters = _build_worst_row_filters(tests, deviation, _MAX_P_VALUE_ROWS)
        caption = f"Where the null is true, a valid test follows the diagonal.{cell_note}"
        yield PlotRecommendation("p_values", filters, caption)
    rows = select_measure_rows("coverage", summary)
    method_filter = {}
    if summary.study["keep"] != "estimates" or summary.study["exact"]:
        replayable = [label for label in rows["method"].unique() if _can_replay(results, label)]
        if len(replayable) < rows.count_groups(["method"]):
            method_filter["method"] = replayable
            rows = rows.filter_rows(rows["method"].isin(replayable))
    if len(rows):
        filters = _build_worst_row_filters(rows, (rows["coverage"] - rows["level"]).abs(), _MAX_ZIP_ROWS)
        caption = (
            f"Each interval is a horizontal line. Misses should begin at the dashed line, on both sides.{cell_note}"
        )
        yield PlotRecommendation("zip", filters | method_filter | {"replicates": _ZIP_REPLICATES}, caption)


def _recommend_bias_plots(summary: ResultFrame) -> Iterator[PlotRecommendation]:
    try:
        layout, _ = build_raw_vs_log_layout(summary, PlotOptions())
        can_compare_scales = layout.panel_count <= _MAX_PANELS
    except InputError:
        can_compare_scales = False
    if can_compare_scales and (summary["against"] == "stated").any():
        caption = "The bias of raw and log analyses, against the parameter that the study states."
        yield PlotRecommendation("raw_vs_log", {}, caption)
    elif len(rows := select_measure_rows("bias", summary)) and detect_bias(rows).any():
        yield from _recommend_measure_plots(choose_bias_measure(rows), summary)


def _recommend_magnitude_plots(results: ResultsProtocol) -> Iterator[PlotRecommendation]:
    if not len(results.arrow("magnitudes")):
        return
    for inference in ("non_clinical", "clinical"):
        layout = FacetLayout.from_options(read_outcome_rates(results, inference), PlotOptions(), default_colour=[])
        if layout.panel_count <= 2 * _MAX_PANELS:
            yield PlotRecommendation("magnitudes", {"inference": inference}, "How often each inference is reached.")


def _rank_rate_measures(summary: ResultFrame) -> list[str]:
    """Order coverage, size and power by relevance: a rate with a failing verdict comes first."""
    is_relevant = {
        get_coverage_measure(summary.study): summary["coverage_verdict"].isin(FAILING_VERDICTS).any(),
        "size": summary["size_verdict"].isin(FAILING_VERDICTS).any(),
    }
    # If no verdict fails and the null is false in most rows, the study is about power.
    power_rows = select_measure_rows("power", summary)
    is_null_mostly_false = len(power_rows) > 0 and power_rows.match_flag("null_true", False).mean() > 0.5
    is_relevant["power"] = is_null_mostly_false and not any(is_relevant.values())
    return sorted(is_relevant, key=lambda measure_name: not is_relevant[measure_name])


def recommend_plots(results: ResultsProtocol) -> list[PlotRecommendation]:
    """List the plots for `results`: optional measures that the study enabled, then rates, bias and diagnostics."""
    if results.manifest.get("kind") == "plan":
        if not len(results.arrow("curve")):
            return []
        return [PlotRecommendation("curve", {}, "The goal's measure at each value tried.")]
    summary = read_result_frame(results, "summary")
    summary = summary.filter_rows(summary["replicates"] > 0)
    if not len(summary):
        return []
    recommendations = list(_recommend_magnitude_plots(results))
    for measure_name in _rank_rate_measures(summary):
        recommendations += _recommend_measure_plots(measure_name, summary)
    recommendations += _recommend_bias_plots(summary)
    if (summary["failure_rate"] > 0.001).any():
        recommendations += _recommend_measure_plots("failure_rate", summary)
    if not recommendations:
        recommendations += _recommend_measure_plots(choose_default_measure(summary), summary)
    if "equivalence" in list_extras(results):
        recommendations.append(PlotRecommendation("equivalence", {}, "How often equivalence is concluded."))
    if has_sequential_method(results.manifest) and "stopped_at_1" in list_extras(results):
        caption = "A trial stops at the first look at which its z statistic crosses a boundary."
        recommendations.append(PlotRecommendation("boundaries", {}, caption))
    return [*recommendations, *_recommend_diagnostic_plots(results, summary)]


def best_plot(results: ResultsProtocol) -> PlotRecommendation:
    """Return the most informative plot for `results`."""
    if not (recommendations := recommend_plots(results)):
        raise InputError("There is nothing to plot yet: no cell has any replicates.")
    return recommendations[0]

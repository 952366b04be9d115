"""The registry of plots, and the validation of the arguments of `Results.plot`."""

import functools
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

import matplotlib as mpl
from matplotlib.figure import Figure

from mcstudy.errors import InputError, build_unknown_name_error
from mcstudy.reporting.measure_styles import MEASURES, get_coverage_measure, list_extras, select_measure_rows
from mcstudy.reporting.plots import (
    boundaries,
    curves,
    factorial,
    kaplan_meier,
    magnitudes,
    p_values,
    planning,
    sample_diagnostics,
    zip_plot,
)
from mcstudy.reporting.plots.canvas import STYLE
from mcstudy.reporting.plots.layout import ROLES, KeyNames, PlotOptions
from mcstudy.reporting.result_frame import ResultFrame, ResultsProtocol, read_result_frame


class _PlotSpec(NamedTuple):
    draw: Callable[..., Figure]  # takes the results, the PlotOptions and `keywords`
    roles: tuple[str, ...] = ROLES  # those of x, colour and facet that it accepts
    keywords: tuple[str, ...] = ()


PLOTS = {
    "power": _PlotSpec(curves.plot_power),
    "raw_vs_log": _PlotSpec(curves.plot_raw_vs_log),
    "lollipop": _PlotSpec(factorial.plot_lollipops, keywords=("measure",)),
    "nested_loop": _PlotSpec(factorial.plot_nested_loop, keywords=("measure",)),
    "overview": _PlotSpec(factorial.plot_overview, keywords=("measure",)),
    "p_values": _PlotSpec(p_values.plot_p_values, roles=("colour", "facet")),
    "magnitudes": _PlotSpec(magnitudes.plot_magnitudes, roles=("x", "facet"), keywords=("inference",)),
    "zip": _PlotSpec(zip_plot.plot_zip, roles=("facet",), keywords=("replicates",)),
    "histogram": _PlotSpec(sample_diagnostics.plot_histogram, roles=(), keywords=("replicate",)),
    "residuals": _PlotSpec(sample_diagnostics.plot_residuals, roles=(), keywords=("replicate",)),
    "kaplan_meier": _PlotSpec(kaplan_meier.plot_kaplan_meier, roles=(), keywords=("replicate",)),
    "boundaries": _PlotSpec(boundaries.plot_boundaries, roles=("facet",)),
    "curve": _PlotSpec(planning.plot_plan_curve, roles=("colour", "facet")),
}


def choose_default_measure(summary: ResultFrame) -> str:
    """Return the first measure, in order of general interest, that some row of `summary` has."""
    candidates = (get_coverage_measure(summary.study), "size", "power", "bias", "rejection", "mean_estimate", "width")
    return next((name for name in candidates if len(select_measure_rows(name, summary))), "failure_rate")


def _resolve_plot_name(results: ResultsProtocol, name: str) -> str:
    """Validate the plot or measure `name`. For a plan, the name of its goal means "curve"."""
    if results.manifest.get("kind") == "plan" and name != "curve":
        goal = results.manifest["study"]["plan"]["goal"]
        if name not in (goal, "power" if goal == "rejection" else goal):
            raise InputError(f"A plan has one plot, of its goal: plan.plot(). For {name}, run the study.")
        return "curve"
    if isinstance(name, str) and (name in PLOTS or name in MEASURES or name in list_extras(results)):
        return name
    raise build_unknown_name_error("plot or measure", name, dict.fromkeys([*MEASURES, *PLOTS, *list_extras(results)]))


def draw_plot(
    results: ResultsProtocol,
    name: str,
    /,
    x: KeyNames = None,
    colour: KeyNames = None,
    facet: KeyNames = None,
    where: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> Figure:
    """Draw the plot or measure `name`. `Results.plot` documents the other arguments."""
    name = _resolve_plot_name(results, name)
    spec = PLOTS.get(name) or _PlotSpec(functools.partial(curves.plot_measure, measure=name))
    plot_keywords = {keyword: keywords.pop(keyword) for keyword in spec.keywords if keyword in keywords}
    if where is not None and not isinstance(where, Mapping):
        raise InputError(f'where must be a dict, such as {{"n": 10}}, not {where!r}.')
    colour = keywords.pop("color", colour)
    options = PlotOptions(x=x, colour=colour, facet=facet, filters={**(where or {}), **keywords})
    for role in ROLES:
        if getattr(options, role) is not None and role not in spec.roles:
            raise InputError(f"The {name} plot takes no {role}.")
    for keyword in plot_keywords.keys() & {"replicate", "replicates"}:
        if not isinstance(plot_keywords[keyword], Integral) or plot_keywords[keyword] < 1:
            raise InputError(f"{keyword} must be a positive integer, not {plot_keywords[keyword]!r}.")
    if "measure" in spec.keywords and "measure" not in plot_keywords:
        summary = read_result_frame(results, "summary").apply_filters(options.filters)
        plot_keywords["measure"] = choose_default_measure(summary)
    with mpl.rc_context(STYLE):
        return spec.draw(results, options, **plot_keywords)

"""Plot the rate of each outcome of magnitude-based inference, as stacked bars."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from mcstudy.errors import build_unknown_name_error
from mcstudy.formatting import format_key_value
from mcstudy.reporting.plots.canvas import BLUE, ORANGE, SKY_BLUE, VERMILION, Style, set_percent_format
from mcstudy.reporting.plots.elements import POSITION, configure_x_axis
from mcstudy.reporting.plots.layout import FacetLayout, PlotOptions
from mcstudy.reporting.result_frame import ResultFrame, ResultsProtocol, read_result_frame

_UNCLEAR_STYLE = {"facecolor": "white", "hatch": "////", "edgecolor": "#999999"}
_DECISION_STYLES = {"use": {"facecolor": BLUE}, "unclear": _UNCLEAR_STYLE, "do_not_use": {"facecolor": ORANGE}}
_OUTCOME_STYLES: dict[str, dict[str, Style]] = {  # for each inference, from the bottom of a bar to its top
    "non_clinical": {
        "beneficial": {"facecolor": BLUE},
        "beneficial_or_trivial": {"facecolor": SKY_BLUE},
        "trivial": {"facecolor": "#BBBBBB"},
        "unclear": _UNCLEAR_STYLE,
        "harmful_or_trivial": {"facecolor": ORANGE},
        "harmful": {"facecolor": VERMILION, "hatch": "..", "edgecolor": "#7A3600"},
    },
    "clinical": _DECISION_STYLES,
    "odds_ratio": _DECISION_STYLES,
}
_INFERENCE_TITLES = {"non_clinical": "Non-clinical", "clinical": "Clinical", "odds_ratio": "Odds-ratio"}


def read_outcome_rates(results: ResultsProtocol, inference: str) -> ResultFrame:
    """Return one row for each cell and analysis, with a column "@OUTCOME" for each outcome's rate, and "@max_mcse"."""
    if inference not in _OUTCOME_STYLES:
        raise build_unknown_name_error("inference", inference, _OUTCOME_STYLES)
    rows = read_result_frame(results, "magnitudes", hint="Set smallest_effect in the study.")
    rows = rows.filter_rows((rows["inference"] == inference) & rows["outcome"].isin(list(_OUTCOME_STYLES[inference])))
    frame = rows.with_column("@group", rows.encode_groups(rows.keys)).frame
    rates = frame.pivot(index="@group", columns="outcome", values="rate").add_prefix("@")
    rates["@max_mcse"] = frame.groupby("@group")["rate_mcse"].max()
    return rows.with_frame(frame.drop_duplicates("@group").join(rates, on="@group")).drop_key("against")


def plot_magnitudes(results: ResultsProtocol, options: PlotOptions, inference: str = "non_clinical") -> Figure:
    """Plot the outcome rates of `inference`: "non_clinical", "clinical" or "odds_ratio"."""
    rows = read_outcome_rates(results, inference).apply_filters(options.filters)
    layout = FacetLayout.from_options(rows, options, default_colour=[])
    panels = layout.split_panels()
    canvas = layout.create_canvas(panels)
    for ax, panel in zip(canvas.axes, panels, strict=True):
        bars = configure_x_axis(ax, canvas, panel, layout.x, force_categorical=True).rows
        bar_width = 0.8 if len(bars) <= 30 else 1.0
        bottom = np.zeros(len(bars))
        for outcome, style in _OUTCOME_STYLES[inference].items():
            rates = bars[f"@{outcome}"].fillna(0).to_numpy()
            ax.bar(bars[POSITION], rates, bar_width, bottom, linewidth=0, **style)
            canvas.legend[outcome.replace("_", " ")] = Patch(linewidth=0, **style)
            bottom = bottom + rates
        ax.set_ylim(0, 1)
        set_percent_format(ax.yaxis)
    if (max_mcse := rows["@max_mcse"].max()) > 0:
        canvas.notes.append(f"The largest MCSE of a proportion is {100 * max_mcse:.2g} percentage points.")
    canvas.set_axis_labels(", ".join(map(format_key_value, layout.x)), "Proportion of samples")
    return layout.finish_figure(canvas, f"{_INFERENCE_TITLES[inference]} magnitude outcomes")

"""Plot the Kaplan-Meier curves of one replicate."""

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from mcstudy.errors import InputError
from mcstudy.reporting.plots.canvas import Canvas, create_legend_line, get_series_style
from mcstudy.reporting.plots.layout import PlotOptions
from mcstudy.reporting.plots.sample_diagnostics import replay_sample
from mcstudy.reporting.result_frame import ResultsProtocol

_MAX_CENSORING_MARKS = 300


def plot_kaplan_meier(results: ResultsProtocol, options: PlotOptions, replicate: int = 1) -> Figure:
    """Plot each group's curve in `replicate`, with a mark at each censored time."""
    sample = replay_sample(results, options, replicate)
    time = sample.schema and sample.schema.find_role("time")
    event = sample.schema and sample.schema.find_role("event")
    if not (time and event):
        raise InputError('The kaplan_meier plot needs a design with times and events, such as "survival".')
    arrays = sample.arrays_by_scale["raw"] or {}
    canvas = Canvas(1, 1, None)
    (ax,) = canvas.axes
    for index, (time_name, event_name) in enumerate(zip(time.arrays, event.arrays, strict=True)):
        times = arrays[time_name]
        is_censored = arrays[event_name] == 0
        curve = stats.ecdf(stats.CensoredData.right_censored(times, is_censored)).sf
        style = get_series_style(index, len(time.arrays)) | {"marker": "none"}
        ax.step([0, *curve.quantiles], [1, *curve.probabilities], where="post", **style)
        censored_times = np.unique(times[is_censored & (times > 0)])
        if len(censored_times) <= _MAX_CENSORING_MARKS:
            ax.plot(censored_times, curve.evaluate(censored_times), "|", color=style["color"])
        label = f"group {index + 1}: {np.count_nonzero(~is_censored):,} events in {np.count_nonzero(times):,}"
        canvas.legend[label] = create_legend_line(**style)
    ax.set(xlim=(0, None), ylim=(0, 1.02))
    canvas.notes += sample.notes
    canvas.set_axis_labels("Time from entry", "Survival probability")
    return canvas.finish_figure(f"Kaplan-Meier curves of one sample: {sample.description}")

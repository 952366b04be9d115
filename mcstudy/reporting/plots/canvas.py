"""The structure and style of every figure: a heading, a legend, a grid of panels and a footnote."""

import contextvars
import io
import math
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

from mcstudy.kernels.compilation.jit import FloatArray

type Style = dict[str, Any]  # keyword arguments of a Matplotlib artist

# The Okabe-Ito palette, which is distinguishable with every common colour vision deficiency. Yellow is darkened.
BLUE = "#0072B2"
VERMILION = "#D55E00"
GREEN = "#009E73"
PURPLE = "#CC79A7"
ORANGE = "#E69F00"
SKY_BLUE = "#56B4E9"
SERIES_COLOURS = (BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY_BLUE, "#222222", "#999933")
TEXT_COLOUR = "#222222"
GUIDE_COLOUR = "#666666"
BAND_COLOUR = "#E4E4E4"
REFERENCE_LINE_STYLE: Style = {"color": GUIDE_COLOUR, "linewidth": 0.7, "linestyle": "--"}
STYLE: Any = {
    "text.parse_math": False,  # labels are users' text
    "text.usetex": False,
    "font.size": 8.5,
    "axes.titlesize": 8.5,
    "axes.titlepad": 4,
    "axes.labelsize": 9,
    "axes.edgecolor": GUIDE_COLOUR,
    "axes.linewidth": 0.7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.limits": (-4, 7),
}
_MARKERS = "os^DvPX<>*h"
_CHARACTERS_PER_INCH = 14.5
_LINE_HEIGHT_INCHES = 0.165
_PANEL_SIZE_BY_COLUMN_COUNT = {1: (5.6, 3.2), 2: (3.6, 2.5), 3: (2.7, 2.2), 4: (2.3, 2.0)}
_COMMA_OUTSIDE_BRACKETS = re.compile(r", (?![^(\[]*[)\]])")
_NARROW_PANEL_SIZE = (3.5, 2.3)

# While this is set, a canvas has one column of panels, as wide as a phone's screen.
narrow_layout = contextvars.ContextVar("narrow_layout", default=False)


class NotebookFigure(Figure):
    """A figure that a notebook displays whether or not pyplot has been imported."""

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=200)
        return buffer.getvalue(), {"width": round(100 * self.get_figwidth())}


def wrap_label(text: str, width_inches: float, max_lines: int = 4) -> str:
    """Wrap `text`, preferably after commas so that `n = 10` stays on one line, and truncate it to `max_lines`."""
    width = max(12, int(width_inches * _CHARACTERS_PER_INCH))
    lines = [""]
    for item in _COMMA_OUTSIDE_BRACKETS.split(text):
        if lines[-1] and len(lines[-1]) + len(item) + 2 > width:
            lines[-1] += ","
            lines.append(item)
        else:
            lines[-1] += f", {item}" if lines[-1] else item
    lines = [wrapped_line for line in lines for wrapped_line in textwrap.wrap(line, width + 1)]
    return "\n".join(lines[:max_lines]) + (" …" if len(lines) > max_lines else "")


def get_series_style(index: int, series_count: int, is_ordinal: bool = False) -> Style:
    """Return the style of series `index`: a sequential colour map for over 3 ordinal series, else the palette."""
    colour = (
        mpl.colormaps["viridis"](0.85 * index / (series_count - 1))
        if is_ordinal and series_count > 3
        else SERIES_COLOURS[index % len(SERIES_COLOURS)]
    )
    return {"color": colour, "marker": _MARKERS[index % len(_MARKERS)], "markersize": 4.2, "linewidth": 1.2}


def create_legend_line(**style: Any) -> Line2D:
    """Create a legend handle with the line `style`."""
    return Line2D([], [], **style)


def set_percent_format(axis: Axis) -> None:
    """Label the proportions on `axis` as percentages."""
    axis.set_major_formatter(lambda value, _: f"{round(100 * value, 9):zg}%".replace("-", "−"))


def set_tick_labels(axis: Axis, positions: Iterable[float], labels: Iterable[str], **style: Any) -> None:
    """Put ticks on `axis` at `positions`, with `labels` that are never parsed as math."""
    axis.set_ticks(list(positions), list(labels), parse_math=False, usetex=False, **style)


def _compute_min_spacing(positions: FloatArray) -> float:
    """Return the smallest difference between the sorted `positions`, as a proportion of their range."""
    return np.diff(positions).min() / np.ptp(positions) if len(positions) > 1 else 1.0


def _set_linear_ticks(ax: Axes, values: FloatArray) -> None:
    ax.xaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10], integer=bool((values % 1 == 0).all())))


def configure_numeric_axis(ax: Axes, x_values: ArrayLike, is_grid: bool = True) -> None:
    """Use a log x axis if that spaces `x_values` more evenly, and put the ticks at the values if their labels fit.

    If `is_grid` is false, the axis is linear with regular ticks: a search's values cluster around its solution.
    """
    values = np.unique(x_values).astype(float)
    if not is_grid:
        _set_linear_ticks(ax, values)
        return
    spacing = _compute_min_spacing(values)
    has_wide_range = values[0] > 0 and values[-1] >= 8 * values[0]
    if has_wide_range and (log_spacing := _compute_min_spacing(np.log(values))) > 1.2 * spacing:
        spacing = log_spacing
        ax.set_xscale("log")
        ax.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if values[-1] < 200 * values[0] else (1,)))
        ax.xaxis.set_minor_locator(ticker.NullLocator())
        ax.xaxis.set_major_formatter(lambda value, _: f"{value:g}")
    else:
        _set_linear_ticks(ax, values)
    labels = [f"{value:g}".replace("-", "−") for value in values]
    spacing_inches = spacing * ax.figure.get_figwidth() / ax.get_gridspec().ncols
    labels_fit = spacing_inches * 0.6 * _CHARACTERS_PER_INCH >= max(map(len, labels))
    if len(set(labels)) == len(values) <= 10 and labels_fit:
        set_tick_labels(ax.xaxis, values, labels)


def _count_legend_columns(labels: Sequence[str], width_inches: float) -> int:
    """Return the number of columns that fits `labels` in the fewest rows, evenly filled."""
    for row_count in range(1, len(labels)):
        column_count = math.ceil(len(labels) / row_count)
        column_lengths = np.array_split([len(label) for label in labels], column_count)
        if sum(lengths.max() / _CHARACTERS_PER_INCH + 0.47 for lengths in column_lengths) <= width_inches:
            return column_count
    return 1


class Canvas:
    """A figure under construction. Draw on `axes`, add to `legend` and `notes`, then call `finish_figure`.

    Args:
        axes_count: The number of panels.
        column_count: The number of panels in a row.
        panel_size: The width and height of one panel, in inches. None chooses them from `column_count`.
        height_ratios: The relative height of each row. None makes them equal.
    """

    def __init__(
        self,
        axes_count: int,
        column_count: int,
        panel_size: tuple[float, float] | None = None,
        height_ratios: Sequence[float] | None = None,
    ) -> None:
        if narrow_layout.get():
            column_count = 1
            panel_size = (_NARROW_PANEL_SIZE[0], (panel_size or _NARROW_PANEL_SIZE)[1])
        row_count = math.ceil(axes_count / column_count)
        self.column_count = column_count
        self.panel_width, self.panel_height = panel_size or _PANEL_SIZE_BY_COLUMN_COUNT[min(column_count, 4)]
        figure_size = (self.panel_width * column_count, self.panel_height * row_count + 0.3)
        self.figure = NotebookFigure(figsize=figure_size, facecolor="white")
        grid = self.figure.add_gridspec(row_count, column_count, height_ratios=height_ratios)
        self.axes = [self.figure.add_subplot(grid[divmod(index, column_count)]) for index in range(axes_count)]
        for ax in self.axes:
            ax.tick_params(labelsize=8, length=3, width=0.7, color=GUIDE_COLOUR)
            ax.locator_params(nbins=6, steps=[1, 2, 5, 10])
        self.legend: dict[str, Artist] = {}
        self.notes: list[str] = []

    def set_panel_title(self, ax: Axes, title: str) -> None:
        """Set the `title` of the panel `ax`, wrapped to its width."""
        ax.set_title(wrap_label(title, self.panel_width - 0.55), loc="left")

    def set_axis_labels(self, x_label: str, y_label: str) -> None:
        """Set `x_label` on the bottom panel of each column, and `y_label` on the left panel of each row."""
        for ax in self.axes[-self.column_count :]:
            ax.set_xlabel(wrap_label(x_label, self.panel_width - 0.5, max_lines=2))
        for ax in self.axes[:: self.column_count]:
            ax.set_ylabel(wrap_label(y_label, self.panel_height - 0.3, max_lines=2))

    def _draw_legend(self, labels: list[str], column_count: int, top_left: tuple[float, float]) -> None:
        # The labels are set afterwards, because some Matplotlib versions drop one that starts with an underscore.
        legend = self.figure.legend(
            list(self.legend.values()),
            ["?"] * len(labels),
            loc="upper left",
            bbox_to_anchor=top_left,
            ncols=column_count,
            frameon=False,
            borderpad=0,
            borderaxespad=0,
            columnspacing=1.4,
            handletextpad=0.5,
        )
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set_text(label)

    def finish_figure(self, heading: str) -> Figure:
        """Enlarge the figure to add `heading` and the legend above the panels, and the distinct notes below them."""
        figure = self.figure
        width, panels_height = figure.get_size_inches()
        heading = wrap_label(heading, 0.82 * width, max_lines=5 if narrow_layout.get() else 3)
        footnote = textwrap.fill(" ".join(dict.fromkeys(self.notes)), int(17 * width))
        labels = [wrap_label(label, width - 1, max_lines=1) for label in self.legend]
        legend_columns = _count_legend_columns(labels, width)
        heading_height = 0.12 + 0.19 * len(heading.splitlines())
        legend_height = 0.1 + 1.08 * _LINE_HEIGHT_INCHES * math.ceil(len(labels) / legend_columns) if labels else 0
        footnote_height = 0.05 + 0.85 * _LINE_HEIGHT_INCHES * len(footnote.splitlines())
        height = panels_height + (heading_height + legend_height) + footnote_height
        left = 0.08 / width
        figure.set_size_inches(width, height)
        panels_box = (0, footnote_height / height, 0.995, panels_height / height)
        figure.set_layout_engine(ConstrainedLayoutEngine(rect=panels_box, h_pad=0.06))
        figure.suptitle(heading, x=left, y=1 - 0.08 / height, ha="left", fontsize=10, weight="bold", color=TEXT_COLOUR)
        figure.text(left, 0.05 / height, footnote, fontsize=7.5, color=GUIDE_COLOUR, va="bottom")
        if labels:
            self._draw_legend(labels, legend_columns, top_left=(left, 1 - heading_height / height))
        return figure

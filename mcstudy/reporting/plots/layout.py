"""Assign key columns to the x axis, colours and panels. Every varying key gets a role, so no two rows overlap."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mcstudy.errors import InputError
from mcstudy.formatting import format_key_value, format_list
from mcstudy.reporting.measure_styles import MeasureStyle
from mcstudy.reporting.plots.canvas import SERIES_COLOURS, Canvas, Style, create_legend_line, get_series_style
from mcstudy.reporting.result_frame import (
    ANALYSIS_KEYS,
    ResultFrame,
    describe_key,
    describe_row,
    is_numeric,
)
from mcstudy.reporting.text.hypotheses import describe_tests

type KeyNames = str | Sequence[str] | None

ROLES = ("x", "colour", "facet")
MAX_PANELS = 24


@dataclass(frozen=True)
class PlotOptions:
    """The caller's key names for each role, where None means automatic, and the row filters."""

    x: KeyNames = None
    colour: KeyNames = None
    facet: KeyNames = None
    filters: dict[str, Any] = field(default_factory=dict)


class Series(NamedTuple):
    """The rows of one colour in one panel."""

    rows: ResultFrame
    style: Style
    position: int  # its index among the series of the panel
    series_count: int

    @property
    def offset(self) -> float:
        """Its position relative to the middle series, by which to dodge it."""
        return self.position - (self.series_count - 1) / 2


def resolve_role_columns(rows: ResultFrame, names: KeyNames, role: str) -> list[str]:
    """Return the columns of the key `names` that the caller passed for `role`."""
    if names is None:
        return []
    name_list = names if isinstance(names, list | tuple) else [names]
    return [rows.resolve_column(name, f"parameter or key for {role}:") for name in name_list]


def _add_covarying_parameters(rows: ResultFrame, keys: list[str], candidates: Sequence[str]) -> list[str]:
    """Return `keys`, followed by the parameters in `candidates` that map one-to-one to them, as in [[cells]]."""
    group_count = rows.count_groups(keys)
    if group_count == 1:
        return keys
    parameters = (key for key in candidates if key in rows.parameters and key not in keys)
    return keys + [
        key for key in parameters if rows.count_groups([key]) == rows.count_groups([*keys, key]) == group_count
    ]


def _choose_x_keys(rows: ResultFrame, reserved_keys: Sequence[str]) -> list[str]:
    """Choose the parameter with the most points per line, preferring numeric ones and breaking ties for integers."""
    candidates = [key for key in rows.find_varying(rows.parameters) if key not in reserved_keys]
    cells = rows.with_frame(rows.frame.drop_duplicates("cell"))

    def score_key(key: str) -> tuple[bool, float, bool]:
        axis_keys = _add_covarying_parameters(cells, [key], candidates)
        line_count = cells.count_groups([other for other in candidates if other not in axis_keys])
        points_per_line = cells.count_groups(candidates) / line_count
        return is_numeric(rows[key]) and points_per_line >= 2, points_per_line, rows[key].dtype.kind == "i"

    return [max(candidates, key=score_key)] if candidates else []


def _find_incomparable_keys(rows: ResultFrame, measure: MeasureStyle | None) -> list[str]:
    """Return the keys across which `measure` changes its units or nominal value, and so cannot share an axis."""
    keys = ["estimand", "level"]
    if measure and not measure.is_proportion:
        keys += ["against", "units"]
        if "against" not in rows.frame or (rows["against"] == "own").any():
            keys.append("scale")
    return [key for key in keys if key in rows.keys]


def _choose_colour_keys(rows: ResultFrame, unassigned_keys: list[str], incomparable_keys: list[str]) -> list[str]:
    """Choose the method, else the analysis, else the key with the most values that the palette can distinguish."""
    candidates = [key for key in unassigned_keys if key not in incomparable_keys]
    has_method = "method" in candidates
    if has_method and rows.count_groups([*incomparable_keys, "method"]) > rows.count_groups(incomparable_keys):
        return ["method"]
    if analysis_keys := [key for key in ANALYSIS_KEYS if key in candidates]:
        return analysis_keys
    if small_keys := [key for key in candidates if key != "method" and rows.count_groups([key]) <= len(SERIES_COLOURS)]:
        return [max(small_keys, key=lambda key: rows.count_groups([key]))]
    return ["method"] if has_method else []


@dataclass
class FacetLayout:
    """The rows of a plot, and the key columns in each role."""

    rows: ResultFrame
    x: list[str]
    colour: list[str]
    facet: list[str]
    incomparable_keys: list[str]  # panels that differ in these do not share axis limits
    shows_tests: bool = False  # whether the plot's values are rejection rates

    @classmethod
    def from_options(
        cls,
        rows: ResultFrame,
        options: PlotOptions,
        measure: MeasureStyle | None = None,
        *,
        default_x: list[str] | None = None,
        default_colour: list[str] | None = None,
    ) -> FacetLayout:
        """Assign a role to every varying key of `rows`.

        The roles in `options` take precedence, then `default_x` and `default_colour`, then an automatic choice.
        The remaining keys are facets.
        """
        requested = {role: resolve_role_columns(rows, getattr(options, role), role) for role in ROLES}
        reserved_keys = [key for keys in requested.values() for key in keys]
        for key in reserved_keys:
            if reserved_keys.count(key) > 1 and key != "method":
                raise InputError(f"{key} is given for more than one of x, colour and facet.")
        varying_keys = rows.find_varying()
        incomparable_keys = _find_incomparable_keys(rows, measure)

        if requested["x"] or default_x is None:
            x = requested["x"] or _choose_x_keys(rows, reserved_keys) or ["method"]
            x = _add_covarying_parameters(rows, x, [key for key in varying_keys if key not in reserved_keys])
        else:
            x = [key for key in default_x if key not in reserved_keys or key == "method"]
        unassigned_keys = [key for key in varying_keys if key not in x + reserved_keys]

        if requested["colour"] or default_colour is None:
            colour = requested["colour"] or _choose_colour_keys(rows, unassigned_keys, incomparable_keys)
        else:
            colour = [key for key in default_colour if key not in reserved_keys]
        colour = _add_covarying_parameters(rows, colour, unassigned_keys)

        if measure and measure.column in ("coverage", "rejection"):  # these rates are comparable across estimands
            incomparable_keys = [key for key in incomparable_keys if key != "estimand"]
        facet = requested["facet"] + [key for key in unassigned_keys if key not in colour]
        shows_tests = measure is not None and measure.column == "rejection"
        return cls(
            rows=rows, x=x, colour=colour, facet=facet, incomparable_keys=incomparable_keys, shows_tests=shows_tests
        )

    @property
    def panel_count(self) -> int:
        """The number of panels, before any limit."""
        return self.rows.count_groups(self.facet)

    def _choose_column_count(self, drawn_count: int) -> int:
        """Choose the panels per row so that, where possible, a row runs through the values of the last facet keys."""
        for start in range(1, len(self.facet)):
            inner_count = self.rows.count_groups(self.facet[start:])
            if 2 <= inner_count <= 4 and inner_count * self.rows.count_groups(self.facet[:start]) == self.panel_count:
                return min(drawn_count, 4 if inner_count == 2 and drawn_count > 8 else inner_count)
        return {4: 2, 5: 3, 6: 3, 9: 3}.get(drawn_count, min(drawn_count, 4))

    def split_panels(self, max_panels: int = MAX_PANELS) -> list[ResultFrame]:
        """Return the rows of each of the first `max_panels` panels."""
        return list(itertools.islice(self.rows.split_by(self.facet), max_panels))

    def create_canvas(
        self,
        panels: list[ResultFrame],
        *,
        column_count: int | None = None,
        extra_axes_count: int = 0,
        panel_size: tuple[float, float] | None = None,
        height_ratios: Sequence[float] | None = None,
    ) -> Canvas:
        """Create a canvas with titled axes for `panels`, followed by `extra_axes_count` untitled ones."""
        column_count = column_count or self._choose_column_count(len(panels))
        canvas = Canvas(len(panels) + extra_axes_count, column_count, panel_size, height_ratios)
        for ax, panel in zip(canvas.axes, panels, strict=False):
            canvas.set_panel_title(ax, describe_row(panel.first_row, self.facet))
        if len(panels) < self.panel_count:
            canvas.notes.append(
                f"These are the first {len(panels)} of {self.panel_count:,} panels: "
                f"choose others by {format_list(map(format_key_value, self.facet), conjunction='or')}."
            )
        if "complete" in self.rows.frame and not self.rows["complete"].all():
            canvas.notes.append("The run is incomplete.")
        return canvas

    @functools.cached_property
    def _series_labels(self) -> list[str]:
        """The legend labels, in the order that assigns their colours."""
        methods = [describe_key("method", method["label"]) for method in self.rows.study["methods"]]
        if self.colour == ["method"] and len(methods) <= len(SERIES_COLOURS):
            return methods  # all of the study's methods, so that each has the same colour in every plot
        return [describe_row(group.first_row, self.colour) for group in self.rows.split_by(self.colour)]

    def split_series(self, panel: ResultFrame, canvas: Canvas) -> Iterator[Series]:
        """Yield the series of `panel`, and add each to the legend of `canvas`."""
        labels = self._series_labels
        is_ordinal = len(self.colour) == 1 and is_numeric(self.rows[self.colour[0]])
        groups = list(panel.split_by(self.colour))
        for position, group in enumerate(groups):
            label = describe_row(group.first_row, self.colour)
            style = get_series_style(labels.index(label), len(labels), is_ordinal)
            if label:
                canvas.legend.setdefault(label, create_legend_line(**style))
            yield Series(rows=group, style=style, position=position, series_count=len(groups))
        canvas.legend = {label: canvas.legend[label] for label in labels if label in canvas.legend} | canvas.legend

    def align_axes(self, canvas: Canvas, panels: list[ResultFrame], axis: Literal["x", "y"]) -> None:
        """Share the limits of `axis` among the `panels` that have the same units and nominal value."""
        keys = [key for key in self.incomparable_keys if key in self.facet]
        first_axes: dict[str, Axes] = {}
        for ax, panel in zip(canvas.axes, panels, strict=False):
            first_ax = first_axes.setdefault(describe_row(panel.first_row, keys), ax)
            if first_ax is not ax:
                share_axis = ax.sharex if axis == "x" else ax.sharey
                share_axis(first_ax)
                ax.autoscale(axis=axis)

    def finish_figure(self, canvas: Canvas, title: str) -> Figure:
        """Finish `canvas` with a heading of `title` and the keys that are constant, omitting a default analysis."""
        rows = self.rows
        scales = rows.study["scales"]
        varying_keys = rows.find_varying()
        constant_keys = [key for key in rows.keys if key not in varying_keys]
        if "scale" in constant_keys and list(scales) == ["raw"]:
            constant_keys.remove("scale")
        if "against" in constant_keys and rows.first_row["against"] == "own" and "log" not in scales:
            constant_keys.remove("against")
        heading = f"{title}: {describe_row(rows.first_row, constant_keys)}" if constant_keys else title
        if self.shows_tests:
            canvas.notes.append(describe_tests(rows.list_distinct_tests(), rows.study))
        return canvas.finish_figure(heading)

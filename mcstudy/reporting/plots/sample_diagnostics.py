"""Plot the histogram and the residuals of one replicate, on the raw and log scales."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mcstudy.errors import InputError
from mcstudy.evaluation.evaluator import suppress_warnings
from mcstudy.formatting import format_key_value, format_list
from mcstudy.kernels.compilation.jit import FloatArray
from mcstudy.model.missing import select_complete_cases
from mcstudy.model.scales import Scale
from mcstudy.model.schema import Schema
from mcstudy.replay import build_simulator, list_stream_notes
from mcstudy.reporting.plots.canvas import (
    GUIDE_COLOUR,
    REFERENCE_LINE_STYLE,
    Canvas,
    create_legend_line,
    get_series_style,
)
from mcstudy.reporting.plots.layout import PlotOptions
from mcstudy.reporting.result_frame import ResultsProtocol, describe_row, read_result_frame

type Arrays = dict[str, FloatArray]

_SCALE_TITLES = {"raw": "raw scale", "log": "log scale (100·ln)"}
_MAX_REPLICATE = 10**12
_MAX_HISTOGRAM_ARRAYS = 6
_MAX_VECTOR_POINTS = 500


class ReplayedSample(NamedTuple):
    """The observable numeric arrays of one replicate."""

    arrays_by_scale: dict[str, Arrays | None]  # None for the log scale if a value is not positive
    outcomes: list[str]  # the arrays to plot
    schema: Schema | None
    description: str
    notes: list[str]


class _ResidualFit(NamedTuple):
    response_name: str
    predicted: FloatArray
    residuals: FloatArray
    predictor_description: str


def _is_latent(schema: Schema | None, array_name: str) -> bool:
    """Return whether real data would lack the array. A design with no schema marks it with the prefix `true_`."""
    variable = schema.find_variable(array_name) if schema else None
    return variable.role == "latent" if variable else array_name.startswith("true_")


def _transform_to_log_scale(arrays: Arrays, outcomes: list[str]) -> Arrays | None:
    if any((arrays[name] <= 0).any() for name in outcomes):
        return None
    return arrays | {
        name: Scale("log").transform(arrays[name].ravel()).reshape(arrays[name].shape) for name in outcomes
    }


def replay_sample(results: ResultsProtocol, options: PlotOptions, replicate: int) -> ReplayedSample:
    """Regenerate `replicate`, counted from 1, of the first cell that matches `options.filters`."""
    rows = read_result_frame(results, "summary").apply_filters(options.filters)
    simulator = build_simulator(results, rows.first_row)
    design = simulator.design
    if replicate > (max_replicate := simulator.outcome_count or _MAX_REPLICATE):
        raise InputError(f"replicate must be at most {max_replicate:,}, not {replicate:,}.")
    with suppress_warnings():
        latent_sample = simulator.draw(replicate - 1, 1)
        raw_sample = latent_sample.apply_scale(simulator.get_scale("raw"), design.outcome)
        sample = select_complete_cases(raw_sample, raw_sample.names).replicates[0]
    observable = {name: np.asarray(values) for name, values in sample.items() if not _is_latent(design.schema, name)}
    arrays = {name: values.astype(float) for name, values in observable.items() if values.dtype.kind in "biuf"}
    outcomes = [name for name in design.outcome or arrays if name in arrays and arrays[name].size > 1]
    if not outcomes:
        raise InputError(f"A sample of {design.name} has no numeric array with more than one value to plot.")
    arrays_by_scale: dict[str, Arrays | None] = {"raw": arrays}
    if design.outcome:
        arrays_by_scale["log"] = _transform_to_log_scale(arrays, outcomes)
    cell_count = rows.count_groups(["cell"])
    notes = [f"This is the first of {cell_count:,} cells."] if cell_count > 1 else []
    if raw_sample.masks:
        notes.append("Only complete cases are shown.")
    return ReplayedSample(
        arrays_by_scale=arrays_by_scale,
        outcomes=outcomes,
        schema=design.schema,
        description=", ".join(
            filter(None, [f"replicate {replicate:,}", describe_row(rows.first_row, rows.parameters)])
        ),
        notes=notes + list_stream_notes(results.manifest),
    )


def _iterate_scale_panels(sample: ReplayedSample, axes: list[Axes], canvas: Canvas) -> Iterator[tuple[Axes, Arrays]]:
    """Yield the panel and the arrays of each scale. The panel of a scale that is undefined gets a message instead."""
    for ax, (scale, arrays) in zip(axes, sample.arrays_by_scale.items(), strict=True):
        if ax in canvas.axes[: canvas.column_count]:
            canvas.set_panel_title(ax, _SCALE_TITLES[scale])
        if arrays is None:
            message = "A value is not positive,\nso it has no log."
            ax.text(0.5, 0.5, message, color=GUIDE_COLOUR, ha="center", va="center", transform=ax.transAxes)
            ax.set(xticks=[], yticks=[])
        else:
            yield ax, arrays


def plot_histogram(results: ResultsProtocol, options: PlotOptions, replicate: int = 1) -> Figure:
    """Plot a histogram of each outcome array of `replicate`, with one column for each scale."""
    sample = replay_sample(results, options, replicate)
    names = sample.outcomes[:_MAX_HISTOGRAM_ARRAYS]
    scale_count = len(sample.arrays_by_scale)
    panel_size = (3.6 if scale_count > 1 else 5.6, 2.6 if len(names) == 1 else 1.8)
    canvas = Canvas(scale_count * len(names), scale_count, panel_size)
    for index, name in enumerate(names):
        row_axes = canvas.axes[index * scale_count : (index + 1) * scale_count]
        colour = get_series_style(index, len(names))["color"]
        # Only declared outcomes have a log scale. They have the same units, and therefore the same bins.
        binned_names = names if scale_count > 1 else [name]
        for ax, arrays in _iterate_scale_panels(sample, row_axes, canvas):
            binned_values = np.concatenate([arrays[binned_name].ravel() for binned_name in binned_names])
            bin_count = int(np.clip(2 * arrays[name].size ** (1 / 3) + 3, 6, 60))
            edges = np.histogram_bin_edges(binned_values[np.isfinite(binned_values)], bin_count)
            ax.hist(arrays[name].ravel(), edges.tolist(), color=colour, edgecolor="white", linewidth=0.5)
            ax.set_xlabel(format_key_value(name))
            ax.locator_params(axis="y", integer=True)
        row_axes[0].set_ylabel("Count")
    canvas.notes += sample.notes
    if len(sample.outcomes) > len(names):
        canvas.notes.append(f"These are the first {len(names)} of {len(sample.outcomes)} arrays.")
    return canvas.finish_figure(f"One sample: {sample.description}")


def _is_factor(values: FloatArray) -> bool:
    """Return whether `values` are consecutive integer codes from 0 or 1, with at least two cases a level on average."""
    levels = np.unique(values)
    return values.ndim == 1 and len(levels) <= len(values) / 2 and levels[0] in (0, 1) and (np.diff(levels) == 1).all()


def _predict_response(y: FloatArray, predictors: Arrays) -> tuple[FloatArray, str]:
    """Return the flattened least-squares predictions of `y`, and a description of the model.

    A vector is regressed on `predictors`, with an intercept for each combination of the factors among them.
    A matrix gets an additive model of its rows and columns.
    """
    if y.ndim > 1:
        y = y.reshape(len(y), -1)
        predicted = np.nanmean(y, axis=1, keepdims=True) + np.nanmean(y, axis=0) - np.nanmean(y)
        return predicted.ravel(), "its row and column means"
    factors = [values for values in predictors.values() if _is_factor(values)]
    covariates = [values.reshape(len(y), -1) for values in predictors.values() if not _is_factor(values)]
    groups = np.unique(np.column_stack([np.zeros(len(y)), *factors]), axis=0, return_inverse=True)[1].ravel()
    columns = np.column_stack([y, *covariates])
    is_complete = np.isfinite(columns).all(axis=1)
    group_sizes = np.bincount(groups, is_complete)
    group_means = [np.bincount(groups, np.where(is_complete, column, 0)) / group_sizes for column in columns.T]
    centred = columns - np.column_stack(group_means)[groups]
    slopes = np.linalg.lstsq(centred[is_complete, 1:], centred[is_complete, 0])[0]
    predicted = group_means[0][groups] + centred[:, 1:] @ slopes
    return predicted, format_list(map(format_key_value, predictors)) or "its mean"


def _split_by_group(sample: ReplayedSample, arrays: Arrays) -> list[Arrays]:
    """Return the arrays of each group. With no schema, there are two groups if the outcome names end in 1 and 2."""
    if schema := sample.schema:
        grouped = [variable.group_arrays for variable in schema.variables if variable.group_arrays]
        names_by_group = list(zip(*grouped, strict=True))
    elif {name[-1] for name in sample.outcomes} == {"1", "2"}:
        names_by_group = [tuple(name for name in arrays if name.endswith(suffix)) for suffix in "12"]
    else:
        names_by_group = []
    if not names_by_group or any(set(names).isdisjoint(sample.outcomes) for names in names_by_group):
        return [arrays]
    return [{name: arrays[name] for name in arrays if name in names} for names in names_by_group]


def _fit_group(arrays: Arrays, outcomes: list[str]) -> _ResidualFit:
    """Regress the outcome `y` or, if there is none, the last of `outcomes` on the other `arrays` of its length."""
    candidates = [name for name in outcomes if name in arrays]
    response_name = "y" if "y" in candidates else candidates[-1]
    y = arrays[response_name]
    predictors = {
        name: values for name, values in arrays.items() if name != response_name and values.shape[:1] == y.shape[:1]
    }
    with suppress_warnings():
        predicted, predictor_description = _predict_response(y, predictors)
    return _ResidualFit(
        response_name=format_key_value(response_name),
        predicted=predicted,
        residuals=y.ravel() - predicted,
        predictor_description=predictor_description,
    )


def _draw_residuals(ax: Axes, canvas: Canvas, fits: list[_ResidualFit]) -> None:
    ax.axhline(0, **REFERENCE_LINE_STYLE)
    for index, fit in enumerate(fits):
        is_dense = len(fit.residuals) > _MAX_VECTOR_POINTS
        style = get_series_style(index, len(fits)) | {"linestyle": "none", "markeredgewidth": 0}
        point_style = style | {"markersize": 2} if is_dense else style
        ax.plot(fit.predicted, fit.residuals, **point_style, alpha=0.7, rasterized=is_dense)
        canvas.notes.append(f"{fit.response_name} is predicted from {fit.predictor_description}.")
        if len(fits) > 1:
            canvas.legend[fit.response_name] = create_legend_line(**style)
    ax.margins(x=0.1)


def plot_residuals(results: ResultsProtocol, options: PlotOptions, replicate: int = 1) -> Figure:
    """Plot the residuals of `replicate` against its predicted values, with one panel for each scale."""
    sample = replay_sample(results, options, replicate)
    scale_count = len(sample.arrays_by_scale)
    canvas = Canvas(scale_count, scale_count, (3.6, 2.9) if scale_count > 1 else None)
    for ax, arrays in _iterate_scale_panels(sample, canvas.axes, canvas):
        _draw_residuals(ax, canvas, [_fit_group(group, sample.outcomes) for group in _split_by_group(sample, arrays)])
    canvas.notes += sample.notes
    if scale_count > 1:
        canvas.notes.append("Prefer the scale with the more homoscedastic residuals.")
    canvas.set_axis_labels("Predicted", "Residual")
    return canvas.finish_figure(f"Residuals of one sample: {sample.description}")

"""The sample statistics that percent effects and standardized effects refer to. Results are shaped (replicate,)."""

import functools
from collections.abc import Callable, Collection, Mapping

import numpy as np

from mcstudy.kernels.compilation.jit import Array, FloatArray
from mcstudy.kernels.statistics.deferred import materialize
from mcstudy.kernels.statistics.moments import mean, mean_variance
from mcstudy.kernels.statistics.weighted import get_padded_values
from mcstudy.model.declaration import call_with_available, get_arguments, get_required_arguments
from mcstudy.model.design import Design
from mcstudy.model.estimand import Estimand
from mcstudy.model.missing import pad_complete_cases, select_complete_cases
from mcstudy.model.sample import Sample


def compute_overall_mean(values: Array) -> FloatArray:
    """Compute the mean of `values` over every axis but the last."""
    if not values.size:
        return np.full(values.shape[-1], np.nan)
    return mean(values.reshape(-1, values.shape[-1]))


def compute_masked_mean(values: Array, mask: Array) -> FloatArray:
    """Compute the mean of `values` where `mask` is true. Both are shaped (observation, replicate)."""
    return np.where(mask, values, 0.0).sum(axis=0) / mask.sum(axis=0)


def compute_group_mean(y: Array, group: Array, group_index: int) -> FloatArray:
    """Compute the mean of `y` in one group. `group_index` counts from 0 in ascending order of the codes in `group`."""
    if not len(y):
        return np.full(y.shape[-1], np.nan)
    return compute_masked_mean(y, group == np.unique(group if group.strides[-1] else group[:, 0])[group_index])


def has_declared_reference(estimand: Estimand, array_names: Collection[str]) -> bool:
    """Return whether `estimand` has a `reference` function whose arrays are all in `array_names`."""
    return bool(estimand.reference and {*get_required_arguments(estimand.reference)} <= {*array_names, "name"})


def compute_reference_means(design: Design, estimand: Estimand, name: str, sample: Sample) -> FloatArray:
    """Compute the means that percents of the estimand `name`, declared by `estimand`, refer to.

    Without a declared reference this is the mean of the design's first outcome array: for an effect, in the first
    group and trial that the array holds. Only complete cases are used.
    """
    if estimand.reference and has_declared_reference(estimand, sample.names):
        reference = estimand.reference
        names = [array for array in get_arguments(reference) if array in sample.names]
        # A built-in reference of one array is a mean of its columns, which padding preserves.
        is_column_mean = bool(sample.masks) and estimand.built_in and len(names) == 1
        sample = (pad_complete_cases if is_column_mean else select_complete_cases)(sample, names)
        return _evaluate_on_groups(sample, lambda arrays: call_with_available(reference, {"name": name, **arrays}))
    if estimand.kind != "effect":
        sample = pad_complete_cases(sample, design.outcome[:1]) if sample.masks else sample
        return _evaluate_on_groups(sample, lambda arrays: compute_overall_mean(arrays[design.outcome[0]]))
    sample = _select_first_trial_cases(design, sample, design.outcome[:1])
    return _evaluate_on_groups(sample, functools.partial(_compute_first_group_mean, design))


def compute_baseline_sds(design: Design, sample: Sample) -> FloatArray:
    """Compute the SD of the first outcome variable in its first trial, pooled within groups."""
    variable = design.schema.find_variable(design.outcome[0]) if design.schema else None
    names = variable.arrays if variable else design.outcome[:1]
    sample = _select_first_trial_cases(design, sample, names)
    return _evaluate_on_groups(sample, functools.partial(_compute_pooled_sd, design, names), is_deferred=True)


def _list_group_names(design: Design) -> list[str]:
    return [item.column for item in design.schema.variables if item.role == "group"] if design.schema else ["group"]


def _select_first_trial_cases(design: Design, sample: Sample, names: tuple[str, ...]) -> Sample:
    present = [name for name in (*names, *_list_group_names(design)) if name in sample.names]
    return select_complete_cases(sample, present, first_trial_only=True)


def _evaluate_on_groups(
    sample: Sample, function: Callable[[Mapping[str, Array]], Array], *, is_deferred: bool = False
) -> FloatArray:
    values = np.empty(sample.replicate_count)
    for indices, arrays in sample.deferred_groups:
        inputs = {
            name: array if is_deferred and get_padded_values(array) is array else materialize(get_padded_values(array))
            for name, array in arrays.items()
        }
        values[slice(None) if indices is None else indices] = function(inputs)
    return values


def _select_first_trial(values: Array) -> Array:
    return values[:, 0] if values.ndim == 3 else values


def _find_group_codes(design: Design, arrays: Mapping[str, Array], values: Array) -> Array | None:
    """Return the array that assigns each of `values` to a group, or None if there is none."""
    names = _list_group_names(design)
    return next((arrays[name] for name in names if name in arrays and arrays[name].shape == values.shape), None)


def _compute_first_group_mean(design: Design, arrays: Mapping[str, Array]) -> FloatArray:
    values = _select_first_trial(arrays[design.outcome[0]])
    group = _find_group_codes(design, arrays, values)
    return compute_overall_mean(values) if group is None else compute_group_mean(values, group, 0)


def _compute_pooled_sd(design: Design, names: tuple[str, ...], arrays: Mapping[str, Array]) -> FloatArray:
    sum_of_squares = df = np.zeros(1)
    for values in (_select_first_trial(arrays[name]) for name in names if name in arrays):
        if "observed" in arrays:  # real data in which missing trials have placeholders
            values = values[_select_first_trial(arrays["observed"])[:, 0]]
        group = _find_group_codes(design, arrays, values)
        if group is None:
            sum_of_squares = sum_of_squares + mean_variance(values)[1] * (len(values) - 1)
            df = df + len(values) - 1
            continue
        observations = materialize(values)
        for mask in (group == code for code in np.unique(group)):
            deviations = np.where(mask, observations - compute_masked_mean(observations, mask), 0.0)
            sum_of_squares = sum_of_squares + np.square(deviations).sum(axis=0)
            df = df + np.maximum(mask.sum(axis=0) - 1, 0)
    return np.sqrt(sum_of_squares / df)

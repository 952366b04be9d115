"""What a method receives from a sample with missing values: complete cases, padded arrays or masked arrays."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mcstudy.kernels.compilation.jit import Array, IntArray
from mcstudy.kernels.statistics.deferred import ReducedArray, materialize
from mcstudy.kernels.statistics.weighted import Mask, PaddedArray, pad_rows
from mcstudy.model.method import Method
from mcstudy.model.sample import Sample, ShapeGroup, as_readonly, hide_missing_values
from mcstudy.model.schema import Schema, find_group_arrays


def partition_by_subjects(shapes: Mapping[str, tuple[int, ...]], schema: Schema | None) -> list[list[str]]:
    """Partition the arrays with these `shapes`, less the replicate axis, into sets whose rows are the same subjects.

    Those are the arrays of one group that have equal lengths. Without a `schema`, the names give the groups.
    """
    by_variable = [item.group_arrays for item in schema.variables] if schema else find_group_arrays(shapes).values()
    groups = {name: group for names in by_variable for group, name in enumerate(names)}
    sets: dict[tuple[int | None, int], list[str]] = {}
    for name, shape in shapes.items():
        if shape:
            sets.setdefault((groups.get(name), shape[0]), []).append(name)
    return list(sets.values())


def _iterate_row_masks(
    sample: Sample, group_index: int, names: Sequence[str], masks: Mapping[str, Mask]
) -> Iterator[tuple[list[str], Mask]]:
    """Yield each incomplete set of `names` that have the same subjects, with the mask of its complete rows."""
    arrays = sample.deferred_groups[group_index].arrays
    for members in partition_by_subjects({name: values.shape[:-1] for name, values in arrays.items()}, sample.schema):
        selected = [name for name in members if name in names]
        distinct = list(dict.fromkeys(masks[name] for name in selected if name in masks))
        if len(distinct) > 1:
            yield selected, Mask(functools.reduce(np.logical_and, (mask.complete_rows for mask in distinct)))
        elif distinct:
            yield selected, distinct[0]


def _split_by_columns(matrix: Array) -> list[IntArray]:
    """Group the indices of the replicates whose columns of `matrix` are equal."""
    order = np.lexsort(matrix)
    return np.split(order, 1 + np.flatnonzero(np.diff(matrix[:, order]).any(axis=0)))


def _reorder_rows(values: Array, order: IntArray) -> Array:
    return np.take_along_axis(values, np.expand_dims(order, tuple(range(1, values.ndim - 1))), axis=0)


def _iterate_complete_groups(
    group: ShapeGroup, names: Sequence[str], row_masks: Sequence[tuple[list[str], Mask]]
) -> Iterator[ShapeGroup]:
    arrays = {name: materialize(group.arrays[name]) for name in names}
    if not row_masks:
        yield ShapeGroup(group.indices, arrays)
        return
    counts: dict[str, Array] = {}
    for members, mask in row_masks:
        order = np.argsort(~mask.complete_rows, axis=0, kind="stable")
        arrays |= {name: _reorder_rows(arrays[name], order) for name in members}
        counts |= dict.fromkeys(members, mask.counts)
    for positions in _split_by_columns(np.array([mask.counts for _, mask in row_masks])):
        truncated = arrays | {name: arrays[name][: int(count[positions[0]])] for name, count in counts.items()}
        selected = {name: as_readonly(values.take(positions, axis=-1)) for name, values in truncated.items()}
        yield ShapeGroup(positions if group.indices is None else group.indices[positions], selected)


def select_complete_cases(sample: Sample, names: Sequence[str], first_trial_only: bool = False) -> Sample:
    """Return the arrays `names`, for the subjects who have all of them, with replicates grouped by shape.

    With `first_trial_only`, a subject needs only the first column of each array, and the other columns are invalid.
    """
    if not any(name in masks for masks in sample.masks for name in names):
        return sample
    groups: list[ShapeGroup] = []
    for index, (group, masks) in enumerate(zip(sample.deferred_groups, sample.masks, strict=True)):
        if first_trial_only:
            masks = masks | {name: Mask(mask.observed[:, 0]) for name, mask in masks.items() if mask.observed.ndim == 3}
        groups += _iterate_complete_groups(group, names, list(_iterate_row_masks(sample, index, names, masks)))
    return Sample(sample.replicate_count, groups=groups)


def sort_by_group(sample: Sample, names: Sequence[str]) -> Sample:
    """Return the complete arrays `names` with subjects in order of `group`, and replicates grouped by its codes.

    A method that needs the same codes in every replicate is then called once for each set of group sizes.
    """
    groups = []
    for indices, arrays in sample.groups:
        codes = arrays["group"]
        is_sortable = codes.ndim == 2 and codes.dtype.kind in "biuf" and codes.size and np.isfinite(codes).all()
        if not is_sortable or (codes == codes[:, :1]).all():
            groups.append(ShapeGroup(indices, {name: arrays[name] for name in names}))
            continue
        order = np.argsort(codes, axis=0, kind="stable")
        selected = {name: arrays[name] for name in names}
        selected |= {
            name: _reorder_rows(values, order)
            for name, values in selected.items()
            if values.ndim > 1 and len(values) == len(codes)
        }
        for positions in _split_by_columns(selected["group"]):
            members = {name: as_readonly(values.take(positions, axis=-1)) for name, values in selected.items()}
            groups.append(ShapeGroup(positions if indices is None else indices[positions], members))
    return Sample(sample.replicate_count, groups=groups)


def _pad_array(values: Any, mask: Mask) -> PaddedArray:
    is_padded = type(values) is ReducedArray and getattr(values.basis, "mask", None) is mask
    return PaddedArray(values if is_padded else pad_rows(materialize(values), mask.complete_rows), mask.counts)


def pad_complete_cases(sample: Sample, names: Sequence[str]) -> Sample:
    """Return the arrays `names`, with each incomplete one as a `PaddedArray` of the subjects who have all of them."""
    groups = []
    for index, (group, masks) in enumerate(zip(sample.deferred_groups, sample.masks, strict=True)):
        arrays: dict[str, Any] = {name: group.arrays[name] for name in names}
        for members, mask in _iterate_row_masks(sample, index, names, masks):
            for name in members:
                if (name, mask) not in sample.padded_arrays:
                    sample.padded_arrays[name, mask] = _pad_array(arrays[name], mask)
                arrays[name] = sample.padded_arrays[name, mask]
        groups.append(ShapeGroup(group.indices, arrays))
    return Sample(sample.replicate_count, groups=groups)


def _select_masked_arrays(sample: Sample, names: Sequence[str]) -> Sample:
    groups = []
    for index, group in enumerate(sample.deferred_groups):
        masks = sample.masks[index] if sample.masks else {}
        arrays = {name: hide_missing_values(materialize(group.arrays[name]), masks.get(name)) for name in names}
        groups.append(ShapeGroup(group.indices, arrays))
    return Sample(sample.replicate_count, groups=groups)


def select_method_inputs(sample: Sample, method: Method) -> Sample:
    """Return the arrays of `sample` that `method` takes, in the form that it declares. No missing value is exposed."""
    if not (sample.masks or method.masked):
        return sample
    names = tuple(method.list_arrays(sample.names))
    select: Callable[[Sample, Sequence[str]], Sample] = select_complete_cases
    if method.masked:
        select = _select_masked_arrays
    elif not any(name in masks for masks in sample.masks for name in names):
        return sample
    elif method.padded:
        select = pad_complete_cases
    if (select, names) not in sample.selections:
        sample.selections[select, names] = select(sample, names)
    return sample.selections[select, names]

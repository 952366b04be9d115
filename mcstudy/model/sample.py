"""The arrays of a block of replicates, in the layouts of batch code and of per-replicate code."""

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mcstudy.errors import InputError
from mcstudy.kernels.compilation.jit import Array, FloatArray, IntArray
from mcstudy.kernels.sampling.streams import BatchGenerator
from mcstudy.kernels.statistics.deferred import DeferredArray, count_stored_values, materialize
from mcstudy.kernels.statistics.moments import mean
from mcstudy.kernels.statistics.sharing import StatisticsCache
from mcstudy.kernels.statistics.weighted import Mask, PaddedArray
from mcstudy.model.design import Design
from mcstudy.model.frames import convert_frame_to_arrays, is_frame
from mcstudy.model.per_replicate import draw_generator_states, iterate_calls, iterate_generators
from mcstudy.model.scales import Scale
from mcstudy.model.schema import Schema
lazy from mcstudy.model.compiled.sampling import draw_compiled_groups

_FLOAT64 = np.dtype(np.float64)


class DeferredMaskedArray(NamedTuple):
    """A `deferred` design's form of a NumPy masked array, in which `values` and `mask` may be computed on demand."""

    values: Any
    mask: Mask


class ShapeGroup(NamedTuple):
    """The replicates of a block whose arrays have equal shapes.

    Attributes:
        indices: Their indices in the block, or None if the group is the entire block.
        arrays: Each array, shaped (..., replicate).
    """

    indices: IntArray | None
    arrays: dict[str, Array]


def as_readonly(values: Any) -> Array:
    """Return a read-only array view of `values`, which keeps their mask or padding."""
    if type(values) is not np.ndarray:
        if isinstance(values, np.ma.MaskedArray):
            return np.ma.MaskedArray(as_readonly(values.data), as_readonly(np.ma.getmaskarray(values)))
        if isinstance(values, PaddedArray):
            return values  # type: ignore[return-value]
    view = np.asarray(values).view()
    view.setflags(write=False)
    return view


def hide_missing_values(values: Array, mask: Mask | None) -> Array:
    """Return `values` as a masked array whose missing values are NaN, or 0 if the type has no NaN.

    Code that ignores the mask then cannot analyse the complete data by mistake. A (replicate,) array is unchanged.
    """
    if values.ndim < 2:
        return values
    if mask is None:
        return np.ma.MaskedArray(values, np.broadcast_to(False, values.shape))
    observed = mask.broadcast_to(values.shape)
    placeholder = np.nan if values.dtype.kind == "f" else np.zeros((), values.dtype)
    return as_readonly(np.ma.MaskedArray(np.where(observed, values, placeholder), ~observed))


def _split_replicates(values: Array, indices: Array | slice = slice(None)) -> Any:
    """Return the read-only array of each replicate of (..., replicate) `values` at `indices`."""
    if isinstance(values, np.ma.MaskedArray):
        parts = (_split_replicates(part, indices) for part in (values.data, np.ma.getmaskarray(values)))
        return list(map(np.ma.MaskedArray, *parts, strict=True))
    return as_readonly(np.ascontiguousarray(np.moveaxis(values, -1, 0)[indices]))


def widen_numbers(array: Any) -> Any:
    """Return `array` as int64 or float64 if it has a smaller or unsigned type, whose arithmetic would overflow."""
    dtype = getattr(array, "dtype", None)
    if not isinstance(dtype, np.dtype) or dtype.kind not in "uif" or (dtype.kind != "u" and dtype.itemsize >= 8):
        return array
    fits_int64 = dtype.kind != "f" and (dtype.itemsize < 8 or not np.any(array > np.iinfo(np.int64).max))
    return array.astype(np.int64 if fits_int64 else np.float64)


def _merge_replicate_axis(values: Array) -> Array:
    """Reshape (observation, ..., replicate) to (replicate × observation, ...)."""
    return values if values.ndim == 1 else np.moveaxis(values, -1, 0).reshape(-1, *values.shape[1:-1])


class Sample:
    """A block of `count` replicates. Pass either `groups` or `replicates`; the other layout is built on demand.

    Attributes:
        names: The names of the arrays.
        values_per_replicate: The number of values in the largest replicate of `groups`, or the first of `replicates`.
        masks: For each of `groups`, the mask of each array that has missing values; empty if no array has. The groups
            hold the complete data, so methods must receive them through `mcstudy.model.missing`.
        schema: The design's schema, which says which arrays have the same subjects.
        selections: The samples that `mcstudy.model.missing` has derived from this one.
        padded_arrays: The arrays that it has padded, by name and mask.
    """

    def __init__(
        self,
        count: int,
        *,
        groups: list[ShapeGroup] | None = None,
        replicates: list[dict[str, Any]] | None = None,
        masks: Sequence[dict[str, Mask]] = (),
        schema: Schema | None = None,
    ) -> None:
        self.replicate_count = count
        self.masks = masks if any(masks) else ()
        self.schema = schema
        self.selections: dict[Hashable, Sample] = {}
        self.padded_arrays: dict[tuple[str, Mask], PaddedArray] = {}
        if groups is not None:
            self.deferred_groups = groups
            self.names = tuple(groups[0].arrays)
            self.values_per_replicate = max(
                sum(math.prod(values.shape[:-1]) for values in group.arrays.values()) for group in groups
            )
        if replicates is not None:
            self.replicates = replicates
            self.names = tuple(replicates[0])
            self.values_per_replicate = sum(map(np.size, replicates[0].values()))

    @functools.cached_property
    def groups(self) -> list[ShapeGroup]:
        """The batch layout: replicates grouped by shape, so that no array is padded."""
        return [
            ShapeGroup(indices, {name: materialize(values) for name, values in arrays.items()})
            for indices, arrays in self.deferred_groups
        ]

    @functools.cached_property
    def statistics_cache(self) -> StatisticsCache:
        """The statistics that `deferred` methods have computed from this sample."""
        return StatisticsCache(values for group in self.deferred_groups for values in group.arrays.values())

    def count_stored_values(self) -> int:
        """Return the values in memory for one replicate, which exclude observations that nothing has read."""
        arrays = self.__dict__["deferred_groups"][0].arrays if "deferred_groups" in self.__dict__ else {}
        # The other arrays of a deferred design are codes that all replicates share.
        counts = [count_stored_values(values) for values in arrays.values() if isinstance(values, DeferredArray)]
        if any(counts):
            return sum(counts)
        # Broadcast predictors and codes still count, because a fit expands them for each replicate.
        return self.values_per_replicate - sum(
            count_stored_values(arrays[variable.column])
            for variable in (self.schema.variables if self.schema else ())
            if variable.role in ("variance", "latent") and 0 in getattr(arrays.get(variable.column), "strides", ())
        )

    @functools.cached_property
    def deferred_groups(self) -> list[ShapeGroup]:
        """`groups`, in which an array may still be a `DeferredArray`."""
        indices_by_shape: dict[tuple[tuple[int, ...], ...], list[int]] = {}
        for index, arrays in enumerate(self.replicates):
            indices_by_shape.setdefault(tuple([arrays[name].shape for name in self.names]), []).append(index)
        groups = []
        for indices in indices_by_shape.values():
            stacked = {name: np.array([self.replicates[index][name] for index in indices]) for name in self.names}
            arrays = {name: as_readonly(np.moveaxis(values, 0, -1).copy()) for name, values in stacked.items()}
            groups.append(ShapeGroup(np.array(indices) if len(indices_by_shape) > 1 else None, arrays))
        return groups

    @functools.cached_property
    def replicates(self) -> list[dict[str, Any]]:
        """The per-replicate layout: for each replicate, its arrays without a replicate axis, masked if incomplete."""
        replicates: list[Any] = [None] * self.replicate_count
        for group_index, (indices, arrays) in enumerate(self.groups):
            masks = self.masks[group_index] if self.masks else {}
            visible = arrays | {name: hide_missing_values(arrays[name], mask) for name, mask in masks.items()}
            stacked = map(_split_replicates, visible.values())
            positions = range(self.replicate_count) if indices is None else indices
            for index, *values in zip(positions, *stacked, strict=True):
                replicates[index] = dict(zip(arrays, values, strict=True))
        return replicates

    def list_values(self, name: str, indices: IntArray | None = None) -> list[Any]:
        """Return the array `name`, without a replicate axis, of each replicate at the sorted `indices` or of all."""
        if "replicates" in vars(self):
            selected = self.replicates if indices is None else [self.replicates[index] for index in indices]
            return [arrays[name] for arrays in selected]
        values: list[Any] = [None] * (self.replicate_count if indices is None else len(indices))
        for group_indices, arrays in self.groups:
            positions = group_indices
            selection: Array | slice = slice(None) if indices is None else indices
            if indices is not None and group_indices is not None:
                selection = np.isin(group_indices, indices)
                positions = np.searchsorted(indices, group_indices[selection])
            rows = _split_replicates(arrays[name], selection)
            if positions is None:
                return list(rows)
            for position, row in zip(positions.tolist(), rows, strict=True):
                values[position] = row
        return values

    def with_groups(self, groups: list[ShapeGroup]) -> Sample:
        """Return the sample that has other values in `groups` of the same replicates, and the same masks."""
        return Sample(self.replicate_count, groups=groups, masks=self.masks, schema=self.schema)

    def fill_missing(self, names: Sequence[str], value: float) -> Sample:
        """Return the sample with `value` under the masks of the arrays `names`."""
        if not self.masks:
            return self
        groups = []
        for (indices, arrays), masks in zip(self.groups, self.masks, strict=True):
            observed = {name: masks[name].broadcast_to(arrays[name].shape) for name in names if name in masks}
            filled = {name: np.where(mask, arrays[name], value) for name, mask in observed.items()}
            groups.append(ShapeGroup(indices, arrays | filled))
        return self.with_groups(groups)

    def apply_scale(self, scale: Scale, outcome: Sequence[str], pool_ranks: bool = True) -> Sample:
        """Return the sample with the arrays named in `outcome` transformed from latent values to `scale`.

        The rank scale ranks those arrays together if `pool_ranks`, and otherwise each one alone.
        """
        if scale.is_linear:
            return self
        if scale.is_pooled and not pool_ranks:
            return functools.reduce(lambda sample, name: sample.apply_scale(scale, [name]), outcome, self)
        groups = []
        # Missing values are ranked last, so that they do not change the ranks of the observed ones.
        for indices, arrays in (self.fill_missing(outcome, np.inf) if scale.is_pooled else self).groups:
            names = [name for name in outcome if name in arrays]
            transformed = map(as_readonly, scale.transform_outcomes([arrays[name] for name in names]))
            groups.append(ShapeGroup(indices, arrays | dict(zip(names, transformed, strict=True))))
        return self.with_groups(groups)

    def with_values(self, values: Mapping[str, Array]) -> Sample:
        """Return the sample with the arrays in `values`, each shaped (replicate,), added unless it has their names."""
        groups = []
        for indices, arrays in self.deferred_groups:
            added = {name: as_readonly(array if indices is None else array[indices]) for name, array in values.items()}
            groups.append(ShapeGroup(indices, added | arrays))
        return self.with_groups(groups)

    def select_observed_values(self, name: str) -> Array:
        """Return the array `name` in one replicate, or if some of its values are missing, the others as a vector."""
        values = self.groups[0].arrays[name]
        if not self.masks or name not in self.masks[0]:
            return values[..., 0]
        return values[..., 0][self.masks[0][name].broadcast_to(values.shape)[..., 0]]

    def compute_means(self, name: str) -> FloatArray:
        """Compute each replicate's mean of the array `name`, shaped (replicate,)."""
        means = np.empty(self.replicate_count)
        for indices, arrays in self.groups:
            values = arrays[name]
            means[slice(None) if indices is None else indices] = mean(values.reshape(-1, values.shape[-1]))
        return means

    def pool_replicates(self) -> dict[str, Array]:
        """Concatenate all replicates into one sample, whose first axis is the observation."""
        return {
            name: np.concatenate([_merge_replicate_axis(group.arrays[name]) for group in self.groups])
            for name in self.names
        }


def _broadcast_replicates(name: str, array: Any, count: int) -> Array:
    """Return the design's `array`, read-only, with a last axis of length `count`."""
    values: Any = array if isinstance(array, DeferredArray) else as_readonly(array)
    if values.shape[-1:] == (count,):
        return values
    if values.shape[-1:] not in ((), (1,)):
        raise InputError(
            f"The design's array '{name}' has the shape {values.shape} in a block of {count} replicates. "
            "In batch code the last axis is the replicate."
        )
    return np.broadcast_to(values, (*values.shape[:-1], count))


def _separate_masks(arrays: Mapping[str, Any], count: int) -> tuple[dict[str, Array], dict[str, Mask]]:
    """Return the complete values of the batch `arrays`, and the masks of those that have one."""
    values, masks = {}, {}
    for name, array in arrays.items():
        if isinstance(array, DeferredMaskedArray):
            values[name], masks[name] = _broadcast_replicates(name, array.values, count), array.mask
        elif isinstance(array, np.ma.MaskedArray):
            values[name] = _broadcast_replicates(name, array.data, count)
            if not (is_missing := np.ma.getmask(array)).any():
                continue
            if array.ndim < 2:
                raise InputError(f"The design's array '{name}' is masked, so it needs an axis of observations.")
            masks[name] = Mask(_broadcast_replicates(name, ~is_missing, count))
        else:
            values[name] = _broadcast_replicates(name, array, count)
    return values, masks


def build_batch_sample(arrays: Mapping[str, Any], count: int, schema: Schema | None = None) -> Sample:
    """Build a sample of `count` replicates from `arrays` shaped (..., replicate), or (..., 1) if they are constant."""
    values, masks = _separate_masks(arrays, count)
    return Sample(count, groups=[ShapeGroup(None, values)], masks=[masks], schema=schema)


def _build_replicate_sample(replicates: list[dict[str, Any]], schema: Schema | None) -> Sample:
    """Build a sample from each replicate's arrays, any of which may be masked."""
    count = len(replicates)
    sample = Sample(count, replicates=replicates, schema=schema)
    masked_names = {name for arrays in replicates for name in arrays if type(arrays[name]) is np.ma.MaskedArray}
    if not masked_names:
        return sample
    groups, masks = [], []
    for indices, arrays in sample.deferred_groups:
        members = replicates if indices is None else [replicates[index] for index in indices]
        masked = {
            name: np.ma.MaskedArray(
                arrays[name], np.stack([np.ma.getmaskarray(member[name]) for member in members], -1)
            )
            for name in masked_names
        }
        values, group_masks = _separate_masks(arrays | masked, len(members))
        groups.append(ShapeGroup(indices, values))
        masks.append(group_masks)
    return Sample(count, groups=groups, masks=masks, schema=schema)


def _validate_arrays(design: Design, returned: object) -> Mapping[str, Any]:
    if is_frame(returned) and not design.batch and len(returned.columns):
        return convert_frame_to_arrays(returned, design.name)
    if not (isinstance(returned, dict | Mapping) and returned):  # `dict` first avoids the slower ABC check
        advice = (
            " A DataFrame holds one replicate, so remove batch=True." if is_frame(returned) and design.batch else ""
        )
        raise InputError(
            f"The design {design.name} must return {{name: array}}, not a {type(returned).__name__}.{advice}"
        )
    return returned


def draw_sample(design: Design, arguments: Mapping[str, Any], rng: BatchGenerator) -> Sample:
    """Draw the latent values of `design` with these latent `arguments`, for the replicates that `rng` covers."""
    if design.batch:
        batch_arrays = _validate_arrays(design, design.function(rng=rng, **arguments))
        if not design.built_in:
            batch_arrays = {name: widen_numbers(array) for name, array in batch_arrays.items()}
        return build_batch_sample(batch_arrays, rng.replicates, design.schema)
    # An array that is not the function's own default holds a prior's draws, one for each replicate.
    varying = {
        name: value
        for name, value in arguments.items()
        if type(value) is np.ndarray and type(design.defaults[name]) is not np.ndarray
    }
    constants = {name: value for name, value in arguments.items() if name not in varying}
    states = draw_generator_states(rng)
    draw_uncompiled = functools.partial(_draw_replicates, design, constants, varying, states)
    if not design.compiled:
        return _build_replicate_sample(draw_uncompiled(np.arange(rng.replicates)), design.schema)
    drawn = draw_compiled_groups(design.compiled, constants, varying, states, rng.first_replicate, draw_uncompiled)
    groups = [
        ShapeGroup(
            indices if len(drawn) > 1 else None, {name: as_readonly(widen_numbers(arrays[name])) for name in arrays}
        )
        for indices, arrays in drawn
    ]
    return Sample(rng.replicates, groups=groups)


def _draw_replicates(
    design: Design, constants: Mapping[str, Any], varying: Mapping[str, Array], states: Array, indices: IntArray
) -> list[dict[str, Any]]:
    """Call the uncompiled per-replicate `design` for the replicates at `indices`."""
    columns = {name: values[indices].tolist() for name, values in varying.items()}
    columns["rng"] = iterate_generators(states[:, indices])
    replicates = []
    for returned in iterate_calls(design.function, len(indices), constants, columns):
        arrays: dict[str, Any] = {}
        for name, array in (
            returned if type(returned) is dict and returned else _validate_arrays(design, returned)
        ).items():
            # A copy, in case the design reuses its buffer.
            values = array.copy() if type(array) is np.ndarray else np.array(array)
            if values.dtype is not _FLOAT64:
                values = widen_numbers(values)
            values.setflags(False)  # type: ignore[call-arg]  # write=False, in half the time
            if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
                arrays[name] = np.ma.MaskedArray(values, np.ma.getmaskarray(array).copy())
            else:
                arrays[name] = values if values.ndim else values[()]
        replicates.append(arrays)
    return replicates

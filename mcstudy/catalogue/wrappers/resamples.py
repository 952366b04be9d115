"""Evaluate a method on bootstrap resamples and jackknife samples of a design's subjects or clusters."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from mcstudy.catalogue.wrappers.sampling_units import EVENT_TARGET, RowSet, SamplingUnits, Stratum
from mcstudy.errors import InputError
from mcstudy.estimators.bootstrap import BootstrapDistribution, compute_studentized_values
from mcstudy.estimators.resampling import compute_acceleration, split_into_chunks
from mcstudy.evaluation.evaluator import EstimandResult
from mcstudy.evaluation.wrapping import WrappedCall, forward_failures
from mcstudy.kernels.compilation.jit import Array, FloatArray, IntArray
from mcstudy.kernels.sampling.resampling import resample
from mcstudy.model.estimate import Estimate

type _UnitSelector = Callable[[slice], list[IntArray]]
"""Returns, for a range of derived samples, each stratum's selected units, shaped (unit, replicate × sample)."""


class BootstrapPlan(NamedTuple):
    """The inner method's `label`, the design's sampling `units`, and the options of `bootstrap`.

    `has_event_target` is true for a built-in design that may end at a number of events.
    """

    label: str
    units: SamplingUnits
    resamples: int
    interval: str
    has_event_target: bool


def _list_rows(stratum: Stratum, units: IntArray) -> IntArray:
    """Return the rows of the (unit, column) `units`, shaped (row, column). Sizes must be equal across columns."""
    if len(stratum.rows) == len(stratum.sizes):
        return stratum.rows[units]
    sizes = stratum.sizes[units[:, 0]]
    offsets = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return stratum.rows[np.repeat(stratum.starts[units], sizes, axis=0) + offsets[:, None]]


def _gather_rows(values: Array, rows: IntArray, owners: IntArray) -> Array:
    """Return the (row, column) `rows` of `values`, each from its column's replicate, shaped (row, ..., column)."""
    gathered = values[rows, ..., owners]
    return gathered if gathered.ndim == 2 else np.moveaxis(gathered, 1, -1).copy()


class _DerivedSamples:
    """Builds samples from selected units of the replicates of a call, and evaluates the inner method on them."""

    def __init__(self, plan: BootstrapPlan, call: WrappedCall) -> None:
        self._call = call
        # A resample has its own number of events, so one with fewer than the trial's target has not failed.
        self._values = {EVENT_TARGET: None} if plan.has_event_target and EVENT_TARGET in call.values else {}
        self._row_sets = plan.units.list_row_sets(call.arrays, infers_groups=False)
        self.strata = [*row_set.strata for row_set in self._row_sets]
        self.values_per_sample = sum(math.prod(values.shape[:-1]) for values in call.arrays.values())

    def _build_row_set(self, row_set: RowSet, units: list[IntArray], owners: IntArray) -> dict[str, Array]:
        pairs = list(zip(row_set.strata, units, strict=True))
        rows = np.concatenate([_list_rows(*pair) for pair in pairs])
        arrays = {name: _gather_rows(self._call.arrays[name], rows, owners) for name in row_set.names}
        if row_set.cluster_name:  # a cluster that is drawn twice becomes two clusters
            labels = self._call.arrays[row_set.cluster_name][:, 0]
            relabelled = [
                np.repeat(labels[stratum.rows[stratum.starts[: len(selected)]]], stratum.sizes[selected[:, 0]])
                for stratum, selected in pairs
            ]
            arrays[row_set.cluster_name] = np.concatenate(relabelled)[:, None]
        return arrays

    def _group_by_layout(self, units: list[IntArray]) -> Iterator[tuple[Any, list[IntArray]]]:
        """Yield the columns that have the same cluster sizes, and their units in order of size."""
        if all(np.ptp(stratum.sizes) == 0 for stratum in self.strata):
            yield slice(None), units
            return
        units = [
            np.take_along_axis(selected, np.argsort(stratum.sizes[selected], axis=0, kind="stable"), axis=0)
            for stratum, selected in zip(self.strata, units, strict=True)
        ]
        sizes = np.concatenate([stratum.sizes[selected] for stratum, selected in zip(self.strata, units, strict=True)])
        layouts = np.unique(sizes, axis=1, return_inverse=True)[1].ravel()
        for columns in np.split(np.argsort(layouts, kind="stable"), np.cumsum(np.bincount(layouts))[:-1]):
            yield columns, [selected[:, columns] for selected in units]

    def _evaluate_samples(
        self, replicates: slice, sample_count: int, select_units: _UnitSelector, stream: str
    ) -> dict[str, FloatArray]:
        """Return each estimand's estimates and SEs, shaped (2, replicate, sample), with NaN where the method fails."""
        replicate_indices = np.arange(replicates.start, replicates.stop)
        fits: dict[str, FloatArray] = {}
        for samples in split_into_chunks(sample_count, self.values_per_sample * len(replicate_indices)):
            all_owners = np.repeat(replicate_indices, samples.stop - samples.start)
            all_sample_indices = np.tile(np.arange(samples.start, samples.stop), len(replicate_indices))
            for columns, units in self._group_by_layout(select_units(samples)):
                owners, sample_indices = all_owners[columns], all_sample_indices[columns]
                stratum_units = iter(units)
                arrays: dict[str, Array] = {}
                for row_set in self._row_sets:
                    arrays |= self._build_row_set(row_set, [next(stratum_units) for _ in row_set.strata], owners)
                results = self._call.evaluate(
                    arrays,
                    stream,
                    replicates=owners,
                    repeats=sample_count,
                    repeat_indices=sample_indices,
                    values=self._values,
                    levels=(),
                )
                for name, result in results.items():
                    if name not in fits:
                        fits[name] = np.full((2, len(replicate_indices), sample_count), np.nan)
                    for index, values in enumerate((result.inference.estimate, result.inference.se)):
                        if values is not None:
                            fits[name][index, owners - replicates.start, sample_indices] = result.expand(values)
        return fits

    def evaluate_resamples(self, replicates: slice, resample_count: int, seeds: list[Array]) -> dict[str, FloatArray]:
        """Evaluate the resamples of `replicates`. `seeds` has those of all replicates for each stratum."""

        def draw_units(samples: slice) -> list[IntArray]:
            units: list[IntArray] = []
            for stratum, stratum_seeds in zip(self.strata, seeds, strict=True):
                unit_count = len(stratum.sizes)
                indices = np.repeat(np.arange(float(unit_count))[:, None], replicates.stop - replicates.start, axis=1)
                drawn = resample(indices, stratum_seeds[replicates], samples.stop - samples.start, samples.start)
                units.append(drawn.reshape(unit_count, -1).astype(np.int64))
            return units

        return self._evaluate_samples(replicates, resample_count, draw_units, "resamples")

    def evaluate_jackknife(self, replicates: slice, stratum_index: int) -> dict[str, FloatArray]:
        """Evaluate the samples of `replicates` that omit each unit of one stratum in turn."""

        def omit_units(samples: slice) -> list[IntArray]:
            omitted = np.tile(np.arange(samples.start, samples.stop), replicates.stop - replicates.start)
            units: list[IntArray] = [
                np.repeat(np.arange(len(stratum.sizes))[:, None], len(omitted), axis=1) for stratum in self.strata
            ]
            retained = units[stratum_index][:-1]
            units[stratum_index] = retained + (retained >= omitted)
            return units

        unit_count = len(self.strata[stratum_index].sizes)
        return self._evaluate_samples(replicates, unit_count, omit_units, f"jackknife {stratum_index}")


class _BootstrapResults:
    """One estimand's bootstrap inference, which is filled in a chunk of replicates at a time."""

    def __init__(self, plan: BootstrapPlan, call: WrappedCall, name: str, original: EstimandResult) -> None:
        self._plan = plan
        self._call = call
        self._estimate = original.expand(np.asarray(original.inference.estimate))
        self._se = None if original.inference.se is None else original.expand(original.inference.se)
        self._null_values = np.broadcast_to(call.get_null_value(name), call.replicate_count)
        self._failures = forward_failures(original)
        self._limits = {level: np.empty((2, call.replicate_count)) for level in call.levels}
        self._p_values = np.empty(call.replicate_count)
        self._valid_counts = np.empty(call.replicate_count)

    def add_chunk(self, chunk: slice, fits: FloatArray, jackknives: list[FloatArray]) -> None:
        """Add the replicates in `chunk`, given the `fits` of their resamples and each stratum's jackknife estimates."""
        estimate = self._estimate[chunk]
        values = fits[0]
        if self._plan.interval == "t":
            assert self._se is not None
            values = compute_studentized_values(estimate[:, None], self._se[chunk, None], *fits)
        acceleration = compute_acceleration(jackknives, len(estimate)) if self._plan.interval == "bca" else None
        distribution = BootstrapDistribution(values, estimate, np.nan_to_num(self._null_values[chunk]), acceleration)
        self._p_values[chunk] = distribution.compute_p_value(self._call.alternative)
        self._valid_counts[chunk] = distribution.valid_count
        for level, limits in self._limits.items():
            limits[:, chunk] = distribution.compute_interval(level)
        for reason, mask in distribution.find_failures().items():
            self._failures.setdefault(reason, np.zeros(self._call.replicate_count, bool))[chunk] = mask

    def build_estimate(self) -> Estimate:
        has_no_null = np.isnan(self._null_values)
        return Estimate(
            self._estimate,
            limits=lambda level: (self._limits[level][0], self._limits[level][1]),
            p=None if has_no_null.all() else np.where(has_no_null, np.nan, self._p_values),
            failed=self._failures,
            undefined_resamples=1 - self._valid_counts / self._plan.resamples,
        )


def bootstrap_inner_method(plan: BootstrapPlan, call: WrappedCall) -> dict[str, Estimate]:
    """Bootstrap every estimate of the inner method, from one set of resamples."""
    samples = _DerivedSamples(plan, call)
    originals = call.evaluate(call.arrays, "original", levels=())
    requirement = "an estimate with an se" if plan.interval == "t" else "an estimate"
    results = {
        name: _BootstrapResults(plan, call, name, original)
        for name, original in originals.items()
        if original.inference.estimate is not None and (plan.interval != "t" or original.inference.se is not None)
    }
    if not results and any(result.valid_mask is None or result.valid_mask.any() for result in originals.values()):
        raise InputError(f'bootstrap with interval = "{plan.interval}" requires {requirement}; {plan.label} has none.')
    seeds = [call.rng.seeds() for _ in samples.strata]
    jackknifed = [index for index, stratum in enumerate(samples.strata) if len(stratum.sizes) > 1]
    for chunk in split_into_chunks(call.replicate_count if results else 0, plan.resamples * samples.values_per_sample):
        fits = samples.evaluate_resamples(chunk, plan.resamples, seeds)
        jackknives = [samples.evaluate_jackknife(chunk, index) for index in jackknifed if plan.interval == "bca"]
        for name, result in results.items():
            result.add_chunk(chunk, fits[name], [jackknife[name][0] for jackknife in jackknives])
    unavailable = {f"the bootstrap requires {requirement}": True}
    failed = {name: Estimate(failed=forward_failures(original) | unavailable) for name, original in originals.items()}
    return failed | {name: result.build_estimate() for name, result in results.items()}

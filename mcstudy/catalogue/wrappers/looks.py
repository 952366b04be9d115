"""The data that are available at each look of a sequential trial."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from mcstudy.catalogue.wrappers.sampling_units import EVENT_TARGET, SamplingUnits
from mcstudy.errors import InputError
from mcstudy.estimators.censoring import FollowUp, cut_at_date, sort_event_dates
from mcstudy.evaluation.wrapping import WrappedCall
from mcstudy.kernels.compilation.jit import Array, BoolArray, IntArray
from mcstudy.model.design import Design

_DEFAULT_SIZE_PARAMETERS = ("n", "n1", "n2")


class EmptyLookError(ValueError):
    """A look adds no data. It fails only the replicates of one cell, so that a plan can search past that cell."""


class LookData(NamedTuple):
    """One look at some replicates.

    Attributes:
        arrays: The inner method's arrays.
        values: The design parameters whose values differ from those of the whole trial.
        extras: The amount of data, as `sample_size` and any `clusters`.
        failures: The replicates that never reach the look, by reason.
    """

    arrays: dict[str, Array]
    values: dict[str, Any]
    extras: dict[str, Any]
    failures: Mapping[str, BoolArray] = frozendict()


class Looks(Protocol):
    """The looks at a batch of replicates.

    Attributes:
        fractions: The information fraction of each look, after rounding to whole subjects or events.
    """

    fractions: tuple[float, ...]

    def select_data(self, look_index: int, replicates: IntArray | None) -> LookData:
        """Return the data of the `replicates`, or of all, at a look."""


def _round_count(fraction: float, count: Any) -> Any:
    return np.floor(fraction * count + 0.5 + 1e-9).astype(np.int64)


def _compute_fractions(counts: list[int], noun: str) -> tuple[float, ...]:
    if any(later <= earlier for earlier, later in itertools.pairwise([0, *counts])):
        raise EmptyLookError(f"there are too few {noun} for {len(counts)} distinct looks")
    return tuple(count / counts[-1] for count in counts)


def _select_replicates(values: Array, replicates: IntArray | None) -> Array:
    if replicates is None:
        return values
    return values[..., : len(replicates)] if values.strides[-1] == 0 else values.take(replicates, axis=-1)


class _SubjectLooks:
    """Looks at the first subjects, or the first clusters, of each group."""

    def __init__(self, schedule: LookSchedule, call: WrappedCall) -> None:
        self._call = call
        self._schedule = schedule
        self._row_sets = schedule.units.list_row_sets(call.arrays, infers_groups=True)
        strata = [*row_set.strata for row_set in self._row_sets]
        self._unit_counts = {len(stratum.sizes) for stratum in strata}
        self._totals = [
            int(sum(_round_count(fraction, len(stratum.sizes)) for stratum in strata))
            for fraction in schedule.fractions
        ]
        self._has_clusters = any(row_set.cluster_name for row_set in self._row_sets)
        noun = "clusters" if self._has_clusters else "subjects"
        self.fractions = _compute_fractions(self._totals, noun)
        if _round_count(schedule.fractions[0], min(self._unit_counts)) == 0:
            raise EmptyLookError(f"a group has no {noun} at the first look")

    def select_data(self, look_index: int, replicates: IntArray | None) -> LookData:
        fraction = self._schedule.fractions[look_index]
        arrays = {}
        row_count = 0
        for row_set in self._row_sets:
            parts = [rows[: sizes[: _round_count(fraction, len(sizes))].sum()] for rows, sizes in row_set.strata]
            rows = np.sort(np.concatenate(parts))
            row_count += len(rows)
            selection = slice(len(rows)) if rows[-1] == len(rows) - 1 else rows  # a slice is not copied
            for name in row_set.names:
                arrays[name] = _select_replicates(self._call.arrays[name][selection], replicates)
        values = {
            name: int(_round_count(fraction, value))
            for name, value in self._call.values.items()
            if name in self._schedule.size_parameters and isinstance(value, int) and value in self._unit_counts
        }
        cluster_extras = {"clusters": self._totals[look_index]} if self._has_clusters else {}
        return LookData(arrays, values, {"sample_size": row_count, **cluster_extras})


class _EventLooks:
    """Looks at the dates of fractions of the target number of events, or without one, of the final number."""

    def __init__(self, schedule: LookSchedule, call: WrappedCall) -> None:
        self._arrays = call.arrays
        self._group_names = schedule.follow_up_names
        self._event_target = call.values.get(EVENT_TARGET)
        event_dates = sort_event_dates([self._get_follow_up(call.arrays, names) for names in self._group_names])
        if self._event_target is None:
            self.fractions = schedule.fractions
            event_count = np.count_nonzero(np.isfinite(event_dates), axis=0)
            counts = np.maximum([_round_count(fraction, event_count) for fraction in self.fractions], 1)
            self._dates = np.take_along_axis(event_dates, counts - 1, axis=0)
        else:
            self._targets = [int(_round_count(fraction, self._event_target)) for fraction in schedule.fractions]
            self.fractions = _compute_fractions(self._targets, "events")
            never = np.full(call.replicate_count, math.inf)
            self._dates = np.array(
                [event_dates[count - 1] if count <= len(event_dates) else never for count in self._targets]
            )

    @staticmethod
    def _get_follow_up(arrays: Mapping[str, Array], names: tuple[str, ...]) -> FollowUp:
        time_name, event_name, entry_name = names
        return FollowUp(arrays[time_name], arrays[event_name], arrays.get(entry_name))

    def select_data(self, look_index: int, replicates: IntArray | None) -> LookData:
        arrays = {name: _select_replicates(values, replicates) for name, values in self._arrays.items()}
        dates = _select_replicates(self._dates[look_index], replicates)
        # The last look has all the data.
        for names in self._group_names if look_index < len(self.fractions) - 1 else ():
            follow_up = cut_at_date(self._get_follow_up(arrays, names), dates)
            arrays |= {name: values for name, values in zip(names, follow_up, strict=True) if values is not None}
        extras = {"sample_size": sum(np.count_nonzero(arrays[names[0]], axis=0) for names in self._group_names)}
        if self._event_target is None:
            return LookData(arrays, {}, extras)
        failures = {"the target number of events is never reached": np.isinf(dates)}
        return LookData(arrays, {EVENT_TARGET: self._targets[look_index]}, extras, failures)


class LookSchedule:
    """The planned information `fractions` of a design's looks.

    Attributes:
        follow_up_names: For each group of a time-to-event design, the names of its time, event and entry arrays.
        size_parameters: The design parameters that may count the subjects of a group.
        required_inputs: The arrays and parameters that the looks need, besides those of the inner method.
        optional_inputs: The arrays that they need if the design has them.
    """

    def __init__(self, design: Design, fractions: tuple[float, ...]) -> None:
        if design.counts:
            raise InputError(
                f"sequential cannot analyse the design {design.name}: its arrays are counts, so its subjects have no "
                "order of arrival. Use a design with a row for each subject, such as binary_outcome."
            )
        self.fractions = fractions
        self.units = SamplingUnits(design)
        schema = design.schema
        self.size_parameters = (*_DEFAULT_SIZE_PARAMETERS, *(schema.size_parameters if schema else ()))
        self.follow_up_names: list[tuple[str, ...]] = []
        self.required_inputs: list[str] = []
        self.optional_inputs = self.units.label_names
        if schema and (time := schema.find_role("time")) and (event := schema.find_role("event")):
            entry = schema.find_role("entry")
            entry_names = entry.arrays if entry else ("",) * len(time.arrays)
            self.follow_up_names = list(zip(time.arrays, event.arrays, entry_names, strict=True))
            self.required_inputs = [*time.arrays, *event.arrays, *({EVENT_TARGET} & design.parameters.keys())]
            self.optional_inputs = list(filter(None, entry_names))

    def build_looks(self, call: WrappedCall) -> Looks:
        """Return the looks at the replicates of `call`."""
        return _EventLooks(self, call) if self.follow_up_names else _SubjectLooks(self, call)

"""The numbers at risk and the numbers of events at each observed time, for two groups."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mcstudy.kernels.compilation.intrinsics import cast_to_bits, cast_to_float
from mcstudy.kernels.compilation.jit import (
    Array,
    FloatArray,
    as_readonly_float_array,
    get_tile_range,
    inline,
    kernel,
)
from mcstudy.kernels.ranking.sorting import sort_in_place

type CountArray = NDArray[np.int32]

U64 = np.uint64
# A sort key is a time whose two lowest bits are replaced, so that a tied event sorts before a censored time.
IS_SECOND_GROUP = U64(1)
IS_CENSORED = U64(2)
_TIME_BITS = ~U64(3)


class RiskTable(NamedTuple):
    """Arrays shaped (row, replicate), in order of time. Rows after every replicate's last event may be omitted.

    The counts of a set of tied times are in its first row. In its other rows, the numbers of events are 0.
    """

    times: FloatArray
    at_risk1: CountArray
    at_risk2: CountArray
    events1: CountArray
    events2: CountArray


@inline
def _encode_key(time: float, event: float, group_bit: U64) -> float:
    return cast_to_float(cast_to_bits(time) & _TIME_BITS | (U64(0) if event else IS_CENSORED) | group_bit)


@inline
def decode_time(key: float) -> U64:
    """Return the bits of `key` that tied times share."""
    return cast_to_bits(key) & _TIME_BITS


@kernel
def _fill_keys(keys: FloatArray, times: FloatArray, events: FloatArray, group: int) -> None:
    for index in range(len(keys)):
        keys[index] = _encode_key(times[index], events[index], U64(group))


def build_keys(time1: Array, event1: Array, time2: Array, event2: Array) -> FloatArray:
    """Pool both groups' (subject, replicate) arrays as unsorted keys."""
    keys = np.empty((len(time1) + len(time2), time1.shape[1]))
    for group, (rows, *arrays) in enumerate([(keys[: len(time1)], time1, event1), (keys[len(time1) :], time2, event2)]):
        _fill_keys(rows.ravel(), *(as_readonly_float_array(values).ravel() for values in arrays), group)
    return keys


@kernel
def _add_to_risk_sets(
    keys: FloatArray, at_risk1: CountArray, at_risk2: CountArray, out1: CountArray, out2: CountArray
) -> bool:
    """Add one row of `keys` to the next row's numbers at risk, and return whether the row has an event."""
    all_bits = IS_CENSORED
    for r in range(len(keys)):
        bits = cast_to_bits(keys[r])
        is_second = np.int32(bits & IS_SECOND_GROUP)
        out1[r] = at_risk1[r] + 1 - is_second
        out2[r] = at_risk2[r] + is_second
        all_bits &= bits
    return not all_bits


@kernel
def _count_tied_events(
    keys: FloatArray, earlier_keys: FloatArray, group: int, tied: CountArray, out: CountArray
) -> None:
    """Add one row's events in `group` to `tied`, and move that count to `out` where the earlier time differs."""
    for r in range(len(keys)):
        total = np.int32(tied[r] + (cast_to_bits(keys[r]) & ~_TIME_BITS == U64(group)))
        is_tied = decode_time(keys[r]) == decode_time(earlier_keys[r])
        out[r] = 0 if is_tied else total
        tied[r] = total if is_tied else 0


@kernel
def _count_risk_sets(keys: FloatArray, counts: CountArray) -> int:
    """Fill `counts` (4, row, replicate) backwards, and return the number of rows up to the last event."""
    row_count, replicate_count = keys.shape
    tied = np.zeros((2, replicate_count), np.int32)
    at_risk1, at_risk2 = tied[0], tied[1]  # zeros, until the first row is added
    before_first = np.full(replicate_count, -np.inf)
    used_row_count = 0
    for i in range(row_count - 1, -1, -1):
        if _add_to_risk_sets(keys[i], at_risk1, at_risk2, counts[0, i], counts[1, i]) and not used_row_count:
            used_row_count = i + 1
        at_risk1, at_risk2 = counts[0, i], counts[1, i]
        for group in range(2 if used_row_count else 0):
            _count_tied_events(keys[i], keys[i - 1] if i else before_first, group, tied[group], counts[2 + group, i])
    return used_row_count


def build_risk_table(time1: Array, event1: Array, time2: Array, event2: Array) -> RiskTable:
    """Build the table from each group's non-negative times and event indicators, shaped (subject, replicate)."""
    keys = build_keys(time1, event1, time2, event2)
    sort_in_place(keys)
    counts = np.empty((4, *keys.shape), np.int32)
    row_count = _count_risk_sets(keys, counts)
    return RiskTable(keys[:row_count], *counts[:, :row_count])


class CurveSummary(NamedTuple):
    """A Kaplan-Meier curve up to a horizon, with one value for each replicate in each field."""

    survival: FloatArray
    greenwood_sum: FloatArray  # Σ d / (n (n - d))
    area: FloatArray
    area_variance: FloatArray


@kernel
def _summarise_curve(times: FloatArray, at_risk: CountArray, events: CountArray, horizon: FloatArray) -> FloatArray:
    replicate_count = times.shape[1]
    results = np.zeros((5, replicate_count))
    survival, greenwood_sum, area, first_moment, second_moment = results
    survival[:] = 1.0
    # `area` is that of the curve if it stayed level from the current row on, so it needs no previous time.
    area[:] = horizon
    for start in range(0, replicate_count, 256):
        for i in range(len(times)):
            for r in get_tile_range(start, replicate_count):
                count = np.float64(events[i, r]) if times[i, r] <= horizon[r] * (1 + 1e-12) else 0.0
                size = max(np.float64(at_risk[i, r]), 1.0)
                remaining_time = horizon[r] - times[i, r]
                area_so_far = area[r] - survival[r] * remaining_time
                term = count / (size * (size - count)) if count < size else 0.0
                drop = survival[r] * (count / size)
                survival[r] -= drop
                area[r] -= drop * remaining_time
                greenwood_sum[r] += term
                first_moment[r] += term * area_so_far
                second_moment[r] += term * area_so_far * area_so_far
    for r in range(replicate_count):
        first_moment[r] = max(area[r] * (area[r] * greenwood_sum[r] - 2.0 * first_moment[r]) + second_moment[r], 0.0)
    return results[:4]


def summarise_curves(table: RiskTable, horizon: float | FloatArray) -> tuple[CurveSummary, CurveSummary]:
    """Return each group's Kaplan-Meier estimate at `horizon`, and the area under its curve, with their variances."""
    horizons = as_readonly_float_array(np.broadcast_to(horizon, table.times.shape[1]))
    first = CurveSummary(*_summarise_curve(table.times, table.at_risk1, table.events1, horizons))
    return first, CurveSummary(*_summarise_curve(table.times, table.at_risk2, table.events2, horizons))

"""Cox's partial likelihood for two groups."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mcstudy.kernels.compilation.jit import (
    Array,
    BoolArray,
    FloatArray,
    allocate_aligned,
    as_readonly_float_array,
    kernel,
)
from mcstudy.kernels.ranking.sorting import Network, allocate_tile, build_network, should_use_network, sort_tile
from mcstudy.kernels.special.elementary import compute_exp, compute_log
from mcstudy.kernels.survival.risk_sets import CountArray, build_risk_table

_LANES = 64  # the width of a tile of 32-bit sort keys
_MAX_ITERATIONS = 60
_LAST_STEP = 1e-5  # after a step this small, the variance's relative error is its square


class HazardRatioFit(NamedTuple):
    """The log hazard ratio of group 2 and its variance, shaped (replicate,); NaN for an infinite estimate."""

    estimate: FloatArray
    variance: FloatArray


@kernel
def _fill_proportions(
    counts: tuple[CountArray, ...],
    start: int,
    lane_count: int,
    is_efron: bool,
    proportions: FloatArray,
    totals: FloatArray,
) -> None:
    """Give each event a row of `proportions`: group 2's proportion of its risk set. The other rows are 0.

    With Efron's rule, the j-th of d tied events has j / d of each tied subject removed from the risk set.
    The rows of `totals` are group 2's events, its expected events, all events, and each group's events that occur
    while the other is at risk.
    """
    state = allocate_aligned(5 * _LANES)
    state[:] = 0.0
    totals[:] = 0.0
    for i in range(len(counts[0])):
        at_risk1, at_risk2 = counts[0][i, start:], counts[1][i, start:]
        events1, events2 = counts[2][i, start:], counts[3][i, start:]
        out = proportions[i * _LANES :]
        for r in range(lane_count):
            first, second = np.float64(events1[r]), np.float64(events2[r])
            new_size2, new_size = np.float64(at_risk2[r]), np.float64(at_risk1[r] + at_risk2[r])
            count = first + second
            # Sizes are multiplied by the number of tied events, so that Efron's decrements need no division.
            old_size2, old_size, old_remaining = state[r], state[_LANES + r], state[2 * _LANES + r]
            old_decrement2, old_decrement = state[3 * _LANES + r], state[4 * _LANES + r]
            size2 = new_size2 * count if count else old_size2 - old_decrement2
            size = new_size * count if count else old_size - old_decrement
            remaining = count if count else old_remaining - 1.0
            state[r], state[_LANES + r], state[2 * _LANES + r] = size2, size, remaining
            state[3 * _LANES + r] = second * is_efron if count else old_decrement2
            state[4 * _LANES + r] = count * is_efron if count else old_decrement
            out[r] = size2 / size if remaining > 0 else 0.0
        for r in range(lane_count):
            totals[r] += events2[r]
            totals[_LANES + r] += out[r]
            totals[2 * _LANES + r] += events1[r] + events2[r]
            totals[3 * _LANES + r] += min(events1[r], at_risk2[r])
            totals[4 * _LANES + r] += min(events2[r], at_risk1[r])


@kernel
def _maximize_lanes(proportions: FloatArray, totals: FloatArray, estimates: FloatArray, variances: FloatArray) -> None:
    """Fill in the `estimates` and `variances` of one tile by Halley's method. With no maximum they are NaN."""
    lane_count = len(estimates)
    sums = allocate_aligned(4 * _LANES)
    current = allocate_aligned(_LANES)
    for r in range(lane_count):  # start from the ratio of observed to expected events
        observed, expected, total = totals[r], totals[_LANES + r], totals[2 * _LANES + r]
        is_finite = (totals[3 * _LANES + r] > 0) & (totals[4 * _LANES + r] > 0)
        ratio = observed * (total - expected) / (expected * (total - observed))
        current[r] = compute_log(ratio) if is_finite else np.nan
    for _ in range(_MAX_ITERATIONS):
        sums[:] = 0.0
        for r in range(lane_count):
            sums[3 * _LANES + r] = compute_exp(current[r])
        for start in range(0, len(proportions), _LANES):
            row = proportions[start:]
            for r in range(lane_count):
                weighted = row[r] * sums[3 * _LANES + r]
                probability = weighted / (1.0 - row[r] + weighted)
                variance = probability * (1.0 - probability)
                sums[r] += probability
                sums[_LANES + r] += variance
                sums[2 * _LANES + r] += variance * probability
        active_count = 0
        for r in range(lane_count):
            information = sums[_LANES + r]
            information_slope = information - 2.0 * sums[2 * _LANES + r]
            step = max(min((totals[r] - sums[r]) / information, 1.0), -1.0)  # at most 1 always raises the likelihood
            step -= 0.5 * step * step * information_slope / information if abs(step) < 0.3 else 0.0
            is_active = (abs(step) >= _LAST_STEP) & (current[r] == current[r])
            estimates[r] = np.nan if is_active else current[r] + step
            variances[r] = 1.0 / (information + step * information_slope)
            current[r] += step if is_active else 0.0
            active_count += is_active
        if not active_count:
            break


@kernel
def _fit_risk_table(counts: tuple[CountArray, ...], is_efron: bool) -> FloatArray:
    row_count, replicate_count = counts[0].shape
    results = np.empty((2, replicate_count))
    proportions = allocate_aligned(row_count * _LANES)
    totals = allocate_aligned(5 * _LANES)
    for start in range(0, replicate_count, _LANES):
        stop = min(start + _LANES, replicate_count)
        _fill_proportions(counts, start, stop - start, is_efron, proportions, totals)
        _maximize_lanes(proportions, totals, results[0, start:stop], results[1, start:stop])
    return results


@kernel
def _fill_short_keys(
    keys: CountArray, time: FloatArray, event: FloatArray, group: int, start: int, scales: FloatArray
) -> None:
    """Fill a tile with 32-bit keys: the time on a grid of 2^30 points, then the two bits of a full key."""
    for i in range(len(time)):
        row, times, events = keys[i], time[i, start:], event[i, start:]
        for r in range(len(scales)):
            point = np.floor(times[r] * scales[r]) if times[r] > 0 else 0.0
            row[r] = np.int32(4.0 * point + (group - 2.0**31 + 2.0) - 2.0 * events[r])


@kernel
def _fill_untied_proportions(
    keys: CountArray, size2: int, lane_count: int, proportions: FloatArray, totals: FloatArray
) -> tuple[int, CountArray]:
    """Fill `proportions` and `totals` as `_fill_proportions` does, from a sorted tile of 32-bit keys.

    Returns:
        The number of rows up to the last event, and for each lane whether an event shares its grid point.
    """
    subject_count = len(keys) - 1
    counts = np.zeros(6 * _LANES, np.int32)
    counts[_LANES : 2 * _LANES] = size2
    totals[:] = 0.0
    used_row_count = 0
    for i in range(subject_count):
        row, next_row = keys[i], keys[i + 1]
        remaining = np.int32(subject_count - i)
        any_event = np.int32(0)
        for r in range(lane_count):
            is_second, is_event = np.int32(row[r] & 1), np.int32(~row[r] >> 1 & 1)
            at_risk2 = counts[_LANES + r]
            counts[r] = at_risk2 if is_event else 0
            counts[_LANES + r] = at_risk2 - is_second
            counts[2 * _LANES + r] += is_event & is_second
            counts[3 * _LANES + r] += is_event
            is_informative = at_risk2 < remaining if is_second else at_risk2 > 0
            counts[4 * _LANES + r] |= np.int32(is_event + (is_event & is_second)) if is_informative else np.int32(0)
            counts[5 * _LANES + r] |= is_event if np.uint32(row[r] ^ next_row[r]) < 4 else np.int32(0)
            any_event |= is_event
        out = proportions[i * _LANES :]
        inverse = 1.0 / remaining
        for r in range(lane_count):
            out[r] = counts[r] * inverse
            totals[_LANES + r] += out[r]
        used_row_count = i + 1 if any_event else used_row_count
    for r in range(lane_count):
        totals[r], totals[2 * _LANES + r] = counts[2 * _LANES + r], counts[3 * _LANES + r]
        totals[3 * _LANES + r], totals[4 * _LANES + r] = counts[4 * _LANES + r] & 1, counts[4 * _LANES + r] & 2
    return used_row_count, counts[5 * _LANES :]


@kernel
def _fit_untied(
    time1: FloatArray, event1: FloatArray, time2: FloatArray, event2: FloatArray, longest: FloatArray, network: Network
) -> tuple[FloatArray, BoolArray]:
    """Fit each tile within the cache, and return a mask of the replicates whose order 32-bit keys do not resolve."""
    subject_count, replicate_count = len(time1) + len(time2), time1.shape[1]
    results = np.empty((2, replicate_count))
    is_unresolved = np.ones(replicate_count, np.bool_)
    keys = allocate_tile(np.empty((subject_count, 1), np.int32), 2.0**31 - 1)
    proportions = allocate_aligned(subject_count * _LANES)
    totals = allocate_aligned(5 * _LANES)
    for start in range(0, replicate_count, _LANES):
        stop = min(start + _LANES, replicate_count)
        scales = (2.0**30 - 2) / np.maximum(longest[start:stop], 1e-290)
        _fill_short_keys(keys, time1, event1, 0, start, scales)
        _fill_short_keys(keys[len(time1) :], time2, event2, 1, start, scales)
        sort_tile((keys,), network, stop - start)
        row_count, has_tie = _fill_untied_proportions(keys, len(time2), stop - start, proportions, totals)
        if has_tie.sum() > _LANES // 2:  # the times are rounded, so the other tiles would be tied too
            break
        for r in range(stop - start):
            is_unresolved[start + r] = has_tie[r]
        _maximize_lanes(proportions[: row_count * _LANES], totals, results[0, start:stop], results[1, start:stop])
    return results, is_unresolved


def fit_two_groups(arrays: Sequence[Array], longest_times: FloatArray, is_efron: bool) -> HazardRatioFit:
    """Fit the group alone, with Efron's or Breslow's rule for tied events.

    `arrays` are time1, event1, time2 and event2, and `longest_times` is each replicate's largest time.
    """
    subject_count = len(arrays[0]) + len(arrays[2])
    if should_use_network(subject_count, len(longest_times)):
        floats = map(as_readonly_float_array, (*arrays, longest_times))
        results, is_unresolved = _fit_untied(*floats, build_network(subject_count))
        if not is_unresolved.all():
            if is_unresolved.any():
                table = build_risk_table(*(values[:, is_unresolved] for values in arrays))
                results[:, is_unresolved] = _fit_risk_table(table[1:], is_efron)
            return HazardRatioFit(*results)
    return HazardRatioFit(*_fit_risk_table(build_risk_table(*arrays)[1:], is_efron))

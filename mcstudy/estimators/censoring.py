"""Cut a trial's follow-up at a date, which may be that of a given event."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mcstudy.kernels.compilation.jit import Array, FloatArray, allocate_aligned, as_readonly_float_array, kernel
from mcstudy.kernels.ranking.sorting import sort_pooled

_DATE_TOLERANCE = 1 + 1e-12  # an event at 3 × 0.1 is not after a cut at 0.3


class FollowUp(NamedTuple):
    """One group's follow-up, in arrays shaped (subject, replicate).

    Attributes:
        time: The time from entry to the event or to censoring. It is 0 for a subject who has not yet entered.
        event: 1 for an event and 0 for censoring; None if every time is an event.
        entry: The date of entry; None if all enter at 0.
    """

    time: FloatArray
    event: Array | None
    entry: FloatArray | None


def sort_event_dates(groups: Sequence[FollowUp]) -> FloatArray:
    """Return each replicate's event dates over all `groups` in ascending order, and inf for each censored subject."""
    dates = []
    for time, event, entry in groups:
        end = time if entry is None else entry + time
        dates.append(end if event is None else np.where(event, end, np.inf))
    return sort_pooled(*dates)


def find_event_date(groups: Sequence[FollowUp], event_count: int) -> FloatArray:
    """Return each replicate's date of event number `event_count` over all `groups`; inf if there are fewer."""
    return sort_event_dates(groups)[event_count - 1]


@kernel
def _censor_times(time: FloatArray, entry: FloatArray, date: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the times cut at `date`, and 1 where a time ended by then. `entry` may have a single row."""
    cut_time = allocate_aligned(time.size).reshape(time.shape)
    has_ended = allocate_aligned(time.size).reshape(time.shape)
    for i in range(len(time)):
        times, entries, time_out, ended_out = time[i], entry[min(i, len(entry) - 1)], cut_time[i], has_ended[i]
        for r in range(len(date)):
            value, available = times[r], date[r] - entries[r]
            is_before = entries[r] + value <= date[r] * _DATE_TOLERANCE
            available = available if available > 0 else 0.0
            time_out[r] = value if is_before else available
            ended_out[r] = 1.0 if is_before else 0.0
    return cut_time, has_ended


def cut_at_date(group: FollowUp, date: float | FloatArray) -> FollowUp:
    """Return what is known of `group` at `date`. A later entrant has a time of 0, no event, and `date` as entry."""
    dates = as_readonly_float_array(np.broadcast_to(date, group.time.shape[1]))
    entry = np.zeros((1, len(dates))) if group.entry is None else group.entry
    time, event = _censor_times(as_readonly_float_array(group.time), as_readonly_float_array(entry), dates)
    if group.event is not None:
        event *= group.event
    return FollowUp(time, event, None if group.entry is None else np.minimum(group.entry, dates))

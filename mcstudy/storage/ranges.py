"""Ranges of stored replicates. Tallies cannot be subtracted, so a table is built from disjoint ranges only.

A sequence of ranges is held as packed bytes, because a results directory can contain millions.
"""

import bisect
import struct
from typing import NamedTuple

import numpy as np

from mcstudy.kernels.compilation.jit import Array

type PackedRanges = bytes | bytearray


class StoredRange(NamedTuple):
    """The replicates from `start` up to but excluding `stop`, and the rows of the part that holds their tallies."""

    start: int
    stop: int
    part_index: int
    first_row: int
    row_count: int

    @property
    def replicate_count(self) -> int:
        """The number of replicates in the range."""
        return self.stop - self.start


RANGE_STRUCT = struct.Struct("=qqiii")
RANGE_DTYPE = np.dtype(list(zip(StoredRange._fields, ("i8", "i8", "i4", "i4", "i4"), strict=True)))


def view_ranges(ranges: PackedRanges) -> Array:
    """View `ranges` as a structured array with the fields of `StoredRange`."""
    return np.frombuffer(ranges, RANGE_DTYPE)


def unpack_ranges(ranges: PackedRanges) -> list[StoredRange]:
    """Convert `ranges` to objects."""
    return list(map(StoredRange._make, RANGE_STRUCT.iter_unpack(ranges)))


def find_best_cover(ranges: PackedRanges, start: int, stop: int) -> bytes:
    """Return, in ascending order, the disjoint `ranges` within [start, stop) that contain the most replicates.

    The one rule handles retries, overlapping shards, a reduced `replicates` setting and two processes that write to
    one directory.
    """
    if len(ranges) <= RANGE_STRUCT.size:  # most cells of a large grid
        is_within = all(first >= start and last <= stop for first, last, *_ in RANGE_STRUCT.iter_unpack(ranges))
        return bytes(ranges) if is_within else b""
    array = view_ranges(ranges)
    indices = np.lexsort((array["start"], array["stop"]))
    indices = indices[((array["start"] >= start) & (array["stop"] <= stop))[indices]]
    # In order of stop, a range overlaps an earlier one only if it overlaps its predecessor.
    if (array["start"][indices[1:]] < array["stop"][indices[:-1]]).any():
        indices = indices[_schedule_intervals(array["start"][indices], array["stop"][indices])]
    return array.take(indices).tobytes()


def _schedule_intervals(starts: Array, stops: Array) -> list[int]:
    """Solve weighted interval scheduling for intervals in ascending order of `stops`, and return the indices."""
    lengths = memoryview(stops - starts)
    predecessor_counts = memoryview(np.searchsorted(stops, starts, side="right"))
    max_covered = memoryview(np.zeros(len(starts) + 1, np.int64))  # [k] is the optimum over the first k intervals
    for index, length in enumerate(lengths):
        max_covered[index + 1] = max(max_covered[index], max_covered[predecessor_counts[index]] + length)

    selected = []
    remaining_count = len(starts)
    while index := bisect.bisect_left(max_covered, max_covered[remaining_count]):
        selected.append(index - 1)
        remaining_count = predecessor_counts[index - 1]
    return selected[::-1]


def find_missing_ranges(cover: PackedRanges, start: int, stop: int) -> list[tuple[int, int]]:
    """Return each (start, stop) range within [start, stop) that the sorted, disjoint `cover` does not contain."""
    if len(cover) <= RANGE_STRUCT.size:
        first, last = RANGE_STRUCT.unpack(cover)[:2] if cover else (stop, stop)
        return [bounds for bounds in ((start, first), (last, stop)) if bounds[0] < bounds[1]]
    array = view_ranges(cover)
    starts = np.concatenate([[start], array["stop"]])
    stops = np.concatenate([array["start"], [stop]])
    is_missing = starts < stops
    return list(zip(starts[is_missing].tolist(), stops[is_missing].tolist(), strict=True))

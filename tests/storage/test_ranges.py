"""The cover of stored ranges agrees with an exhaustive search."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from mcstudy.storage.ranges import RANGE_STRUCT, StoredRange, find_best_cover, find_missing_ranges, unpack_ranges

STOP = 22


def list_replicates(stored_ranges):
    return [*range(stored.start, stored.stop) for stored in stored_ranges]


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 9)), max_size=7))
def test_cover_is_the_largest_set_of_disjoint_ranges(starts_and_lengths):
    ranges = [StoredRange(start, start + length, 0, row, 1) for row, (start, length) in enumerate(starts_and_lengths)]
    cover = find_best_cover(b"".join(itertools.starmap(RANGE_STRUCT.pack, ranges)), 0, STOP)
    covered = list_replicates(unpack_ranges(cover))
    missing = [*range(*bounds) for bounds in find_missing_ranges(cover, 0, STOP)]
    assert sorted(covered + missing) == list(range(STOP))

    subsets = [*itertools.combinations(ranges, size) for size in range(len(ranges) + 1)]
    valid_sizes = [
        len(replicates)
        for replicates in map(list_replicates, subsets)
        if len(set(replicates)) == len(replicates) and max(replicates, default=0) < STOP
    ]
    assert len(covered) == max(valid_sizes)

"""The named fields of tallies, which must keep the positions of stored format 1."""

import numpy as np
import pytest

from mcstudy.scoring.tallies import LAYOUTS, TallyAccumulator, TallyKey, get_first_replicates, view_tallies

FORMAT_1_OFFSETS = {
    "summary": {
        "drawn_count": 0, "failed_count": 1, "valid_weight": 2, "failed_weight": 3, "se_weight": 4, "tested_weight": 5,
        "misses": 6, "rejections": 8, "truth_mcse": 23, "null_distance": 24, "errors": 25, "widths": 38, "truths": 41,
        "null_values": 44,
    },
    "comparisons": {
        "shared_count": 0, "errors": 1, "bias": 14, "squared_error": 17, "coverage": 20, "width": 23, "rejection": 26,
    },
    "extras": {"average": 0},
    "magnitudes": {"average": 0},
    "failures": {"count": 0, "reciprocal_first_replicate": 1},
}  # fmt: skip


@pytest.mark.parametrize("table", LAYOUTS)
def test_fields_have_the_offsets_of_format_1(table):
    tallies = view_tallies(table, np.arange(LAYOUTS[table].size, dtype=float)[None])
    assert tallies.itemsize == 8 * LAYOUTS[table].size
    assert {name: tallies[name].flat[0] for name in tallies.dtype.names} == FORMAT_1_OFFSETS[table]


def test_failure_tally_keeps_the_message_of_the_first_replicate():
    accumulator = TallyAccumulator()
    key = TallyKey("failures", "raw", "mean", group="failure", name="ValueError")
    for first_replicate in (900, 49, 300):
        accumulator.record_failures(key, f"replicate {first_replicate}", 2, first_replicate)
    record = accumulator.to_record("cell", "track", 0, 1000)
    tallies = np.frombuffer(record.values)[None]
    assert record.messages == ["replicate 49"]
    assert view_tallies("failures", tallies)["count"].tolist() == [6]
    assert get_first_replicates(tallies).tolist() == [49]

"""The shards of a study partition its replicates."""

from hypothesis import given
from hypothesis import strategies as st

from mcstudy.execution.shards import Shard


@given(st.sampled_from([1, 3, 300, 701]), st.integers(1, 50), st.integers(1, 9), st.booleans())
def test_shards_cover_every_replicate_once(cell_count, replicate_count, shard_count, split_cells):
    replicate_counts = {f"{index * 7919 % 1000:03}": replicate_count for index in range(cell_count)}
    assignments = [
        Shard(index + 1, shard_count).assign_ranges(replicate_counts, split_cells=split_cells)
        for index in range(shard_count)
    ]
    for key in replicate_counts:
        assert [*range(*ranges[key]) for ranges in assignments] == list(range(replicate_count))
        if not split_cells:
            assert [ranges[key] for ranges in assignments].count((0, replicate_count)) == 1

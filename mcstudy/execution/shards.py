"""Assign replicates to shards. The assignment depends only on the study, never on timing."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from mcstudy.errors import InputError

_MAX_CELLS_TO_SPLIT_EVENLY = 256


class Shard(NamedTuple):
    """Shard `number`, counted from 1, of `shard_count`."""

    number: int
    shard_count: int

    def assign_ranges(self, replicate_counts: Mapping[str, int], *, split_cells: bool) -> dict[str, tuple[int, int]]:
        """Return this shard's (start, stop) range of replicates in each cell, by cell key. A range may be empty.

        In a small grid, every cell is split evenly. In a large grid, the cells are concatenated in key order and that
        sequence is split evenly. In both cases shard 1/2 is the union of shards 1/4 and 2/4, so shards from different
        shard counts can be merged.

        Args:
            replicate_counts: The number of replicates of each cell, by cell key.
            split_cells: Whether the replicates of one cell may be assigned to several shards.
        """
        cell_count = len(replicate_counts)
        if split_cells and cell_count <= _MAX_CELLS_TO_SPLIT_EVENLY:
            return {
                key: ((self.number - 1) * count // self.shard_count, self.number * count // self.shard_count)
                for key, count in replicate_counts.items()
            }

        def locate_boundary(shard_number: int, cell_index: int, replicate_count: int) -> int:
            """Return the replicate of a cell at which shard `shard_number` ends."""
            # The fraction of the cell that precedes the boundary is numerator / shard_count.
            numerator = min(max(shard_number * cell_count - cell_index * self.shard_count, 0), self.shard_count)
            if split_cells:
                return replicate_count * numerator // self.shard_count
            return replicate_count if numerator else 0

        return {
            key: (locate_boundary(self.number - 1, index, count), locate_boundary(self.number, index, count))
            for index, (key, count) in enumerate(sorted(replicate_counts.items()))
        }


def parse_shard(value: str | tuple[int, int]) -> Shard:
    """Parse a `value` such as "2/8" or (2, 8)."""
    text = value if isinstance(value, str) else "/".join(map(str, value))
    match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--shard must be K/M with K from 1 to M, such as 2/8, got '{value}'.")
    return Shard(number=int(match[1]), shard_count=int(match[2]))

"""Measures of stored replicates, for callers that need numbers rather than tables."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mcstudy.kernels.compilation.jit import Array
from mcstudy.scoring.measures import VerdictCriteria, compute_average, compute_summary_measures
from mcstudy.scoring.tallies import TallyKey, view_tallies
from mcstudy.storage.aggregation import MergedTallies, TallyReader
from mcstudy.storage.manifest import TrackEntry
from mcstudy.storage.parts import PartStore


class StoredMeasures(NamedTuple):
    """The measures of one track in one cell.

    Attributes:
        summary: For each row of the summary table, its values by column name, from `replicates` on.
        averages: For each extra and each magnitude outcome, its mean and the mean's MCSE.
    """

    summary: dict[TallyKey, dict[str, Any]]
    averages: dict[TallyKey, tuple[float, float]]


def compute_summary_columns(reader: TallyReader, merged: MergedTallies, criteria: VerdictCriteria) -> dict[str, Array]:
    """Compute the summary table's columns from `replicates` on, for the summary tallies `merged` from `reader`."""
    fields = view_tallies("summary", merged.tallies)
    levels = np.array([key.level for key in reader.tally_keys], float)[merged.key_indices]
    return {
        "replicates": fields["drawn_count"].astype(np.int64),
        "failed": fields["failed_count"].astype(np.int64),
        "complete": reader.complete_mask[merged.cell_indices],
        **compute_summary_measures(merged.tallies, levels, criteria),
    }


def read_measures(
    store: PartStore,
    cell_keys: Sequence[str],
    replicate_targets: Sequence[int],
    track: TrackEntry,
    criteria: VerdictCriteria,
) -> list[StoredMeasures]:
    """Return the measures of `track` in each cell, from replicate 0 up to the cell's entry in `replicate_targets`."""
    reader = TallyReader(store, cell_keys, replicate_targets, [track])
    merged_by_table = reader.read_tallies()
    results = [StoredMeasures(summary={}, averages={}) for _ in cell_keys]

    merged = merged_by_table["summary"]
    columns = compute_summary_columns(reader, merged, criteria)
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    for cell_index, key_index, row in zip(merged.cell_indices, merged.key_indices, rows, strict=True):
        results[cell_index].summary[reader.tally_keys[key_index]] = dict(zip(columns, row, strict=True))

    for merged in (merged_by_table["extras"], merged_by_table["magnitudes"]):
        columns = compute_average("value", merged.tallies, criteria.exact)
        averages = zip(columns["value"].tolist(), columns["value_mcse"].tolist(), strict=True)
        for cell_index, key_index, average in zip(merged.cell_indices, merged.key_indices, averages, strict=True):
            results[cell_index].averages[reader.tally_keys[key_index]] = average
    return results

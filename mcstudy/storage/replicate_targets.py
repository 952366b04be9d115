"""The number of replicates that each cell is to have, which with `target_mcse` depends on the stored tallies."""

import numpy as np

from mcstudy.kernels.compilation.jit import IntArray
from mcstudy.scoring.measures import compute_agresti_coull_mcse
from mcstudy.storage.aggregation import TallyReader
from mcstudy.storage.manifest import Manifest
from mcstudy.storage.measures import compute_summary_columns
from mcstudy.storage.parts import PartStore
from mcstudy.storage.tables import compute_batch_size

_INITIAL_TARGET = 1024


class ReplicateTargets:
    """Each cell's replicate target, advanced in rounds until it is final.

    Without `target_mcse`, a target is the cell's `replicates`. With it, the target is the first of 1024, 2048, ... at
    which every MCSE meets its threshold, up to `replicates`. A cell that lacks replicates stays at its current target.

    Attributes:
        counts: The current target of each cell.
        pending_indices: The cells whose targets are not yet final.
    """

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._max_mcses: dict[str, float] = manifest.study["target_mcse"]
        self._max_counts: IntArray = manifest.cells["replicates"].to_numpy()
        self.counts = np.minimum(self._max_counts, _INITIAL_TARGET) if self._max_mcses else self._max_counts.copy()
        self.pending_indices: IntArray = np.arange(len(self.counts))

    def advance_round(self, store: PartStore) -> None:
        """Double the target of each pending cell whose tallies in `store` are too imprecise; finalize the others."""
        pending = self.pending_indices
        candidates = pending[self.counts[pending] < self._max_counts[pending]]
        batch_size = compute_batch_size(self._manifest)
        batches = [candidates[start : start + batch_size] for start in range(0, len(candidates), batch_size)]
        selections = [self._select_imprecise(store, batch) for batch in batches]
        imprecise = np.concatenate([np.zeros(0, np.int64), *selections])
        self.counts[imprecise] = np.minimum(2 * self.counts[imprecise], self._max_counts[imprecise])
        self.pending_indices = imprecise

    def _select_imprecise(self, store: PartStore, cell_indices: IntArray) -> IntArray:
        """Return the complete cells in `cell_indices` with an MCSE above its threshold or no valid replicate."""
        cell_keys = self._manifest.cells["key"].take(cell_indices).to_pylist()
        reader = TallyReader(store, cell_keys, self.counts[cell_indices].tolist(), self._manifest.tracks)
        merged = reader.read_tallies()["summary"]
        summary = compute_summary_columns(reader, merged, self._manifest.criteria)
        valid_counts = summary["replicates"] - summary["failed"]
        imprecise_mask = valid_counts == 0
        for rate_name, max_mcse in self._max_mcses.items():
            imprecise_mask |= compute_agresti_coull_mcse(summary[rate_name], valid_counts) > max_mcse
        return cell_indices[np.unique(merged.cell_indices[imprecise_mask & summary["complete"]])]


def read_replicate_targets(manifest: Manifest, store: PartStore) -> list[int]:
    """Return each cell's final replicate target, given the tallies in `store`."""
    targets = ReplicateTargets(manifest)
    while len(targets.pending_indices):
        targets.advance_round(store)
    return targets.counts.tolist()

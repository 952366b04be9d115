"""Merge the tallies of stored ranges into one tally for each row of a result table."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mcstudy.kernels.compilation.jit import Array, FloatArray, IntArray
from mcstudy.kernels.tally import merge_tallies
from mcstudy.scoring.tallies import LAYOUTS, TallyKey, decode_tally_key, encode_tally_key, get_first_replicates
from mcstudy.storage.manifest import TrackEntry
from mcstudy.storage.parts import PartStore
from mcstudy.storage.ranges import RANGE_STRUCT, view_ranges

# The fields cell, track and key are indices into a reader's cells, tracks and `tally_keys`. The field rank orders the
# ranges of a cell and track by replicate, and position is the index of a tally among those of its range.
_SELECTION_DTYPE = np.dtype([(name, np.int32) for name in ("cover", "rank", "first_row", "row_count")])
TALLY_ID_DTYPE = np.dtype([(name, np.int64) for name in ("cell", "track", "rank", "position", "key")])
_SELECTION_CHUNK_SIZE = 100_000
_MAX_UNMERGED_ROWS = 20_000


class StoredTallies(NamedTuple):
    """Unmerged tallies from one part.

    Attributes:
        ids: A structured array with the fields cell, track, rank, position and key for each tally.
        rows: The part's columns `message` and `values` for each tally.
    """

    ids: Array
    rows: pa.Table


class MergedTallies(NamedTuple):
    """The rows of one result table.

    Attributes:
        cell_indices: Each row's index into the reader's cells.
        track_indices: Each row's index into the reader's tracks.
        key_indices: Each row's index into the reader's `tally_keys`.
        tallies: The merged tallies, shaped (row, slot).
        messages: For the failures table, the message from each row's earliest range. Otherwise empty.
    """

    cell_indices: IntArray
    track_indices: IntArray
    key_indices: IntArray
    tallies: FloatArray
    messages: list[str | None]


class TallyReader:
    """Reads the stored tallies of some cells, each from replicate 0 up to its entry in `replicate_targets`.

    Attributes:
        tally_keys: The distinct keys read so far. The list grows as parts are read.
        complete_mask: For each cell, whether every track has all its replicates.
    """

    def __init__(
        self,
        store: PartStore,
        cell_keys: Sequence[str],
        replicate_targets: Sequence[int],
        tracks: Sequence[TrackEntry],
    ) -> None:
        self.tally_keys: list[TallyKey] = []
        self._store = store
        self._key_indices: dict[str, int] = {}
        self._tracks = tracks
        self._selections_by_part: defaultdict[int, bytearray] = defaultdict(bytearray)  # of _SELECTION_DTYPE
        self._placeholders: list[tuple[int, ...]] = []  # as in TALLY_ID_DTYPE
        stored_counts = np.zeros(len(cell_keys) * len(tracks), np.int64)  # by cover, which is a cell and a track
        covers: list[bytes] = []
        byte_count = 0
        first_cover = 0
        for cell_key, target in zip(cell_keys, replicate_targets, strict=True):
            for track in tracks:
                covers.append(store.find_packed_cover(cell_key, track["key"], 0, target))
                byte_count += len(covers[-1])
                if byte_count > _SELECTION_CHUNK_SIZE * RANGE_STRUCT.size:
                    self._select_ranges(covers, first_cover, stored_counts)
                    first_cover += len(covers)
                    covers.clear()
                    byte_count = 0
        self._select_ranges(covers, first_cover, stored_counts)
        counts = stored_counts.reshape(len(cell_keys), len(tracks))
        self.complete_mask = (counts >= np.reshape(replicate_targets, (-1, 1))).all(axis=1)
        for cell_index, track_index in np.argwhere(counts == 0).tolist():
            self._add_placeholders(cell_index, track_index, tracks[track_index])

    def _select_ranges(self, covers: list[bytes], first_cover: int, stored_counts: IntArray) -> None:
        """Group the ranges of `covers`, numbered from `first_cover`, by part, and add them to `stored_counts`."""
        all_ranges = view_ranges(b"".join(covers))
        cover_starts = np.cumsum([0, *map(len, covers)]) // RANGE_STRUCT.size
        for offset in range(0, len(all_ranges), _SELECTION_CHUNK_SIZE):
            indices = offset + np.argsort(all_ranges["part_index"][offset : offset + _SELECTION_CHUNK_SIZE])
            ranges = all_ranges.take(indices)
            cover_indices = np.searchsorted(cover_starts, indices, side="right") - 1
            np.add.at(stored_counts, first_cover + cover_indices, ranges["stop"] - ranges["start"])
            selection = np.empty(len(ranges), _SELECTION_DTYPE)
            selection["cover"] = first_cover + cover_indices
            selection["rank"] = indices - cover_starts[cover_indices]
            selection["first_row"] = ranges["first_row"]
            selection["row_count"] = ranges["row_count"]
            part_indices, starts = np.unique(ranges["part_index"], return_index=True)
            for part_index, part_selection in zip(part_indices.tolist(), np.split(selection, starts[1:]), strict=True):
                self._selections_by_part[part_index] += part_selection.tobytes()

    def iterate_parts(self) -> Iterator[StoredTallies]:
        """Yield the tallies of the selected ranges, one part at a time."""
        for part_index, selection in self._selections_by_part.items():
            ranges = np.frombuffer(selection, _SELECTION_DTYPE)
            row_counts = ranges["row_count"]
            ids = np.empty(row_counts.sum(), TALLY_ID_DTYPE)
            ids["cell"], ids["track"] = np.divmod(np.repeat(ranges["cover"], row_counts), len(self._tracks))
            ids["rank"] = np.repeat(ranges["rank"], row_counts)
            ids["position"] = np.arange(len(ids)) - np.repeat(np.cumsum(row_counts) - row_counts, row_counts)

            part_rows = np.repeat(ranges["first_row"], row_counts) + ids["position"]
            rows = self._store.read_part(part_index).select(["label", "message", "values"]).take(part_rows)
            labels = rows["label"].combine_chunks().dictionary_encode()
            key_indices = np.array([self._register_key(label) for label in labels.dictionary.to_pylist()])
            ids["key"] = key_indices[labels.indices.to_numpy()]
            yield StoredTallies(ids, rows)

    def find_table_rows(self, stored: StoredTallies, table_name: str) -> IntArray:
        """Return the indices of the tallies in `stored` that belong to the table `table_name`."""
        key_mask = np.array([key.table == table_name for key in self.tally_keys])
        return np.flatnonzero(key_mask[stored.ids["key"]])

    def read_tallies(self) -> dict[str, MergedTallies]:
        """Return each table's merged tallies, ordered by cell, then by track, then by first appearance.

        Failures are ordered within a track by `rank_keys`, then by their first replicate.
        """
        mergers = {name: _TallyMerger(name) for name in LAYOUTS}
        for stored in self.iterate_parts():
            for name, merger in mergers.items():
                row_indices = self.find_table_rows(stored, name)
                if len(row_indices):
                    values = stored.rows["values"].take(row_indices).combine_chunks().flatten().to_numpy()
                    messages = stored.rows["message"].take(row_indices).to_pylist() if name == "failures" else []
                    merger.add_tallies(stored.ids.take(row_indices), values, messages)
        placeholder_values = np.zeros(len(self._placeholders) * LAYOUTS["summary"].size)
        mergers["summary"].add_tallies(np.array(self._placeholders, TALLY_ID_DTYPE), placeholder_values, [])
        merged = {name: merger.merge_rows() for name, merger in mergers.items()}
        return merged | {"failures": self._sort_failures(merged["failures"])}

    def rank_keys(self) -> IntArray:
        """Return a sort key for each of `tally_keys` that does not depend on the order in which they were read.

        Scales, estimands, truths and levels are in the order of the manifest. Keys that agree in those have one rank.
        """
        listed_rows = [*track["rows"] for track in self._tracks]
        field_ranks = []
        for field in range(TallyKey._fields.index("scale"), TallyKey._fields.index("level") + 1):
            values = [key[field] for key in self.tally_keys]
            ordered = dict.fromkeys([*(row[field] for row in listed_rows), *sorted(values, key=str)])
            ranks = {value: rank for rank, value in enumerate(ordered)}
            field_ranks.append([ranks[value] for value in values])
        return np.unique(field_ranks, axis=1, return_inverse=True)[1]

    def _sort_failures(self, merged: MergedTallies) -> MergedTallies:
        """Sort the rows of `merged`, whose order of first appearance depends on how the replicates were split."""
        if len(merged.tallies) < 2:
            return merged
        names = np.array([f"{key.group} {key.name}" for key in self.tally_keys])[merged.key_indices]
        key_ranks = self.rank_keys()[merged.key_indices]
        first_replicates = get_first_replicates(merged.tallies)
        order = np.lexsort((names, first_replicates, key_ranks, merged.track_indices, merged.cell_indices))
        return MergedTallies(
            cell_indices=merged.cell_indices[order],
            track_indices=merged.track_indices[order],
            key_indices=merged.key_indices[order],
            tallies=merged.tallies[order],
            messages=[merged.messages[row] for row in order],
        )

    def _add_placeholders(self, cell_index: int, track_index: int, track: TrackEntry) -> None:
        """Add empty summary tallies for a track that has no stored replicates, so that the table lists its rows."""
        for position, key_fields in enumerate(track["rows"]):
            key_index = self._register_key(encode_tally_key(TallyKey(*key_fields)))
            self._placeholders.append((cell_index, track_index, 0, position, key_index))

    def _register_key(self, encoded_key: str) -> int:
        """Return the index of `encoded_key` in `tally_keys`, appending the key if it is new."""
        if encoded_key not in self._key_indices:
            self._key_indices[encoded_key] = len(self.tally_keys)
            self.tally_keys.append(decode_tally_key(encoded_key))
        return self._key_indices[encoded_key]


class _TallyMerger:
    """Merges the tallies of the table `table_name` as they are added, so that memory is bounded by its row count."""

    def __init__(self, table_name: str) -> None:
        self._layout = LAYOUTS[table_name]
        self._ids = [np.zeros(0, TALLY_ID_DTYPE)]
        self._tallies = [np.zeros((0, self._layout.size))]
        self._messages: list[str | None] = []
        self._unmerged_count = 0

    def add_tallies(self, ids: Array, values: FloatArray, messages: list[str | None]) -> None:
        """Add the tallies with `ids`, concatenated in `values`. `messages` has an entry for each, or none."""
        if self._unmerged_count > max(_MAX_UNMERGED_ROWS, len(self._ids[0])):
            self.merge_rows()
        self._ids.append(ids)
        self._tallies.append(values.reshape(-1, self._layout.size))
        self._messages += messages
        self._unmerged_count += len(ids)

    def merge_rows(self) -> MergedTallies:
        """Merge the tallies that share a cell, track and key, in replicate order so that sums are reproducible."""
        ids = np.concatenate(self._ids)
        tallies = np.concatenate(self._tallies)
        if len(ids):
            order = np.lexsort((ids["position"], ids["rank"], ids["track"], ids["cell"]))
            ids = ids.take(order)
            row_ids = (ids["cell"] * (ids["track"].max() + 1) + ids["track"]) * (ids["key"].max() + 1) + ids["key"]
            # Dictionary encoding numbers the rows in order of first appearance.
            row_numbers = pa.array(row_ids).dictionary_encode().indices.to_numpy().astype(np.int64)
            _, first_occurrences = np.unique(row_numbers, return_index=True)
            ids = ids.take(first_occurrences)
            tallies = merge_tallies(self._layout, row_numbers, len(ids), tallies[order])
            self._messages = [self._messages[row] for row in order[first_occurrences]] if self._messages else []
        self._ids = [ids]
        self._tallies = [tallies]
        self._unmerged_count = 0
        return MergedTallies(ids["cell"], ids["track"], ids["key"], tallies, self._messages)

"""The stored tallies of a results directory: an index of their ranges, and a writer that keeps the files few.

Records pass from a buffer into the open part, which is in memory until it is large or the store is closed. Until then
each flush writes a checkpoint. No checkpoint is deleted before the file that replaces it is on disk.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mcstudy.errors import StorageError
from mcstudy.scoring.tallies import TallyRecord
from mcstudy.storage import part_files
from mcstudy.storage.atomic import sync_directory
from mcstudy.storage.coalescing import RecordSequence
from mcstudy.storage.ranges import (
    RANGE_DTYPE,
    RANGE_STRUCT,
    StoredRange,
    find_best_cover,
    find_missing_ranges,
    unpack_ranges,
    view_ranges,
)

_MAX_BUFFER_BYTES = 16 << 20
_MAX_OPEN_PART_BYTES = 8 << 20
_MAX_CHECKPOINT_COUNT = 8


class PartStore:
    """The parts of a results directory, with an index of the ranges that they hold.

    Args:
        root_directory: The directory that contains `parts/`. If it is None, parts are held in memory.
        notify: Called with a message for each damaged part.

    Attributes:
        before_flush: Called before any buffered records are written.
    """

    def __init__(self, root_directory: Path | None, notify: Callable[[str], None]) -> None:
        self.before_flush: Callable[[], None] = lambda: None
        self._directory = root_directory and root_directory / part_files.PARTS_DIRECTORY
        self._notify = notify
        self._ranges: defaultdict[tuple[str, str], bytearray] = defaultdict(bytearray)  # by cell and track key
        # By part index: a file, the bytes of one, the tables of a part in memory, or None for a deleted checkpoint.
        self._parts: list[Path | bytes | list[pa.Table] | None] = []
        self._unsealed_indices: set[int] = set()  # of other writers' checkpoints, and of those that they have deleted
        self._buffered_records: list[TallyRecord] = []
        self._buffered_bytes = 0
        self._mergeable_ranges: dict[str, list[tuple[int, int]]] = {}  # by cell key
        self._sequences: dict[tuple[str, str, int], RecordSequence] = {}  # by cell key, track key and start
        self._checkpoint_paths: list[Path] = []
        self._read_file = functools.lru_cache(maxsize=3)(_read_part_file)
        self._start_open_part()

    @property
    def writable_directory(self) -> Path | None:
        """The directory for large temporary files, or None if the store is in memory or read-only."""
        return self._directory if self._directory and self._directory.is_dir() else None

    def load_index(self, track_keys: set[str], *, read_only: bool) -> None:
        """Index the ranges that the intact parts hold for the tracks in `track_keys`.

        Unless `read_only` is set, damaged parts are quarantined, and checkpoints are sealed when they are first used.
        """
        if self._directory is None:
            return
        for path, content in part_files.iterate_intact_parts(
            self._directory, self._notify, quarantine_damaged=not read_only
        ):
            part_index = len(self._parts)
            if not self._index_content(content, part_index, track_keys):
                continue
            is_checkpoint = part_files.is_checkpoint(path)
            self._parts.append(content if is_checkpoint and read_only else path)
            if is_checkpoint and not read_only:
                self._unsealed_indices.add(part_index)
        if read_only:
            self._directory = None

    def has_tracks(self, track_keys: set[str]) -> bool:
        """Return whether any range of one of `track_keys` is indexed."""
        return any(track_key in track_keys for _, track_key in self._ranges)

    def find_packed_cover(self, cell_key: str, track_key: str, start: int, stop: int) -> bytes:
        """Return the disjoint stored ranges of one cell and track that cover the most of [start, stop), packed."""
        ranges = self._ranges.get((cell_key, track_key), b"")
        if self._unsealed_indices and ranges:
            ranges = self._seal_checkpoints(ranges, start, stop)
        return find_best_cover(ranges, start, stop)

    def find_cover(self, cell_key: str, track_key: str, start: int, stop: int) -> list[StoredRange]:
        """Return the cover as objects, to be counted but not read: other shards' checkpoints are left unsealed."""
        return unpack_ranges(find_best_cover(self._ranges.get((cell_key, track_key), b""), start, stop))

    def find_missing_ranges(self, cell_key: str, track_key: str, start: int, stop: int) -> list[tuple[int, int]]:
        """Return the (start, stop) ranges within [start, stop) that `find_packed_cover` leaves uncovered."""
        return find_missing_ranges(self.find_packed_cover(cell_key, track_key, start, stop), start, stop)

    def read_part(self, part_index: int) -> pa.Table:
        """Return the rows of the part that a `StoredRange` refers to by `part_index`."""
        part = self._parts[part_index]
        return pa.concat_tables(part) if isinstance(part, list) else self._read_file(part)

    @contextlib.contextmanager
    def merge_consecutive_records(self, ranges: Iterable[tuple[str, int, int]]) -> Iterator[None]:
        """Merge the records that are added within each (cell key, start, stop) of `ranges`, and flush on exit.

        A record that may still be merged is checkpointed by each flush, but is indexed only on exit.
        """
        for cell_key, start, stop in ranges:
            self._mergeable_ranges.setdefault(cell_key, []).append((start, stop))
        try:
            yield
        finally:
            self._flush(close_sequences=True)

    def add_records(self, records: list[TallyRecord]) -> None:
        """Buffer `records`, and flush the buffer if it is full. Records are indexed only when they are flushed."""
        self._buffered_records += records
        self._buffered_bytes += sum([len(record.values) for record in records])
        if self._buffered_bytes > _MAX_BUFFER_BYTES:
            self.flush_records()

    def flush_records(self) -> None:
        """Make the buffered records durable."""
        self._flush(close_sequences=False)

    def close(self) -> None:
        """Flush, and replace this store's checkpoints by one part. The store can still be read."""
        self._flush(close_sequences=True, seal=True)

    def _index_content(self, content: bytes, part_index: int, track_keys: set[str]) -> bool:
        """Index the ranges of `track_keys` in the part with the bytes `content`, and return whether it has any."""
        file = pq.ParquetFile(pa.BufferReader(content))
        table = file.read(["cell", "track", "start", "stop"], use_threads=False)
        cells, tracks = (table[name].combine_chunks().dictionary_encode() for name in ("cell", "track"))
        cell_keys, part_track_keys = cells.dictionary.to_pylist(), tracks.dictionary.to_pylist()
        if track_keys.isdisjoint(part_track_keys):
            return False
        key_ids = cells.indices.to_numpy().astype(np.int64) * len(part_track_keys) + tracks.indices.to_numpy()
        columns = np.stack([key_ids, table["start"].to_numpy(), table["stop"].to_numpy()])
        first_rows = np.flatnonzero(np.diff(columns, prepend=-1).any(axis=0))
        ranges = np.empty(len(first_rows), RANGE_DTYPE)
        ranges["start"], ranges["stop"] = columns[1:, first_rows]
        ranges["part_index"] = part_index
        ranges["first_row"] = first_rows
        ranges["row_count"] = np.diff(first_rows, append=len(table))

        packed = memoryview(ranges.take(np.argsort(key_ids[first_rows], kind="stable")).tobytes())
        distinct_ids, range_counts = np.unique(key_ids[first_rows], return_counts=True)
        offset = 0
        for key_id, byte_count in zip(distinct_ids.tolist(), (range_counts * RANGE_STRUCT.size).tolist(), strict=True):
            cell_index, track_index = divmod(key_id, len(part_track_keys))
            if part_track_keys[track_index] in track_keys:
                self._ranges[cell_keys[cell_index], part_track_keys[track_index]] += packed[
                    offset : offset + byte_count
                ]
            offset += byte_count
        return True

    def _seal_checkpoints(self, ranges: bytes | bytearray, start: int, stop: int) -> bytes:
        """Seal the checkpoints that have `ranges` in [start, stop), and omit the ranges of any that no longer exist."""
        array = view_ranges(ranges)
        part_indices = array["part_index"][(array["stop"] > start) & (array["start"] < stop)]
        deleted_indices = []
        for part_index in self._unsealed_indices.intersection(part_indices.tolist()):
            if isinstance(path := self._parts[part_index], Path):
                self._parts[part_index] = part_files.seal_checkpoint(path)
            if self._parts[part_index]:
                self._unsealed_indices.remove(part_index)
            else:
                deleted_indices.append(part_index)
        return array[~np.isin(array["part_index"], deleted_indices)].tobytes()

    def _start_open_part(self) -> None:
        self._open_tables: list[pa.Table] = []
        self._open_part_index = len(self._parts)
        self._parts.append(self._open_tables)

    def _find_sequence(self, record: TallyRecord) -> RecordSequence | None:
        """Return the sequence that `record` is a piece of, or None if it has nothing to merge with."""
        for start, stop in self._mergeable_ranges.get(record.cell, ()):
            if start <= record.start and record.stop <= stop and record.stop - record.start < stop - start:
                key = (record.cell, record.track, start)
                if key not in self._sequences:
                    self._sequences[key] = RecordSequence(start, stop)
                return self._sequences[key]
        return None

    def _drain_buffer(self) -> list[TallyRecord]:
        """Move the buffered records into their sequences, and return the records that will not be merged further."""
        closed_records = []
        updated_sequences: dict[RecordSequence, None] = {}  # used as an ordered set
        for record in self._buffered_records:
            if sequence := self._find_sequence(record):
                sequence.add_record(record)
                updated_sequences[sequence] = None
            else:
                closed_records.append(record)
        self._buffered_records = []
        self._buffered_bytes = 0
        return closed_records + [*sequence.pop_closed_records() for sequence in updated_sequences]

    def _append_to_open_part(self, records: list[TallyRecord]) -> pa.Table:
        first_row = sum(map(len, self._open_tables))
        for record in records:
            row_count = len(record.labels)
            packed = RANGE_STRUCT.pack(record.start, record.stop, self._open_part_index, first_row, row_count)
            self._ranges[record.cell, record.track] += packed
            first_row += row_count
        self._open_tables.append(part_files.build_part_table(records))
        return self._open_tables[-1]

    def _flush(self, *, close_sequences: bool, seal: bool = False) -> None:
        has_new_records = bool(self._buffered_records)
        if has_new_records:
            self.before_flush()
        closed_records = self._drain_buffer()
        open_records = [*sequence.list_open_records() for sequence in self._sequences.values()]
        if close_sequences:
            closed_records += open_records
            open_records = []
            self._sequences.clear()
            self._mergeable_ranges.clear()
        new_tables = [self._append_to_open_part(closed_records)] if closed_records else []
        is_full = sum(table.get_total_buffer_size() for table in self._open_tables) > _MAX_OPEN_PART_BYTES
        seal = bool(self._open_tables) and (seal or is_full)
        if self._directory and (has_new_records or seal):
            self._write_files(self._directory, new_tables, open_records, seal=seal)
        if seal:
            self._start_open_part()

    def _write_files(
        self, directory: Path, new_tables: list[pa.Table], open_records: list[TallyRecord], *, seal: bool
    ) -> None:
        """Write `new_tables` and `open_records`, or everything unsealed if that is to replace the checkpoints."""
        superseded_paths = []
        if seal or len(self._checkpoint_paths) >= _MAX_CHECKPOINT_COUNT:
            superseded_paths = self._checkpoint_paths
            new_tables = [] if seal else self._open_tables
        if seal:
            self._parts[self._open_part_index] = part_files.write_part(
                directory, self._open_tables, as_checkpoint=False
            )
        tables = [*new_tables, part_files.build_part_table(open_records)] if open_records else new_tables
        new_paths = [part_files.write_part(directory, tables, as_checkpoint=True)] if tables else []
        self._checkpoint_paths = new_paths if superseded_paths else self._checkpoint_paths + new_paths
        if superseded_paths:
            sync_directory(directory)
        for path in set(superseded_paths) - set(new_paths):
            with contextlib.suppress(OSError):  # another process has sealed it, or on Windows has it open
                path.unlink()


def _read_part_file(part: Path | bytes) -> pa.Table:
    content = part if isinstance(part, bytes) else part_files.read_part_content(part)
    if content is None:
        raise StorageError(f"The part {part!s} was deleted during the run. Run the same command again to resume.")
    return pq.ParquetFile(pa.BufferReader(content)).read(["label", "message", "values"], use_threads=False)

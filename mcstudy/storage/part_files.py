"""The files in `parts/`: Parquet tables of tally records, each named by the hash of its content.

A checkpoint is a part that its writer deletes once another file holds its replicates. Sealing one renames it, after
which it is never deleted.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mcstudy.errors import StorageError
from mcstudy.scoring.tallies import TallyRecord
from mcstudy.storage.atomic import convert_write_errors, write_bytes

PARTS_DIRECTORY = "parts"
DAMAGED_DIRECTORY = "damaged"
PART_NAME = re.compile(r"[0-9a-f]{32}(\.checkpoint)?\.parquet")
_CHECKPOINT_SUFFIX = ".checkpoint.parquet"
_MAX_LISTING_COUNT = 10


def hash_content(content: bytes) -> str:
    """Return the hash that names a file with `content`."""
    return hashlib.sha256(content).hexdigest()[:32]


def is_checkpoint(path: Path) -> bool:
    """Return whether the part at `path` may be deleted by its writer."""
    return path.name.endswith(_CHECKPOINT_SUFFIX)


def get_sealed_path(path: Path) -> Path:
    """Return the path that the part at `path` has once it is sealed."""
    return path.with_name(path.name.replace(_CHECKPOINT_SUFFIX, ".parquet"))


def build_part_table(records: list[TallyRecord]) -> pa.Table:
    """Build a table with one row for each tally in `records`."""
    record_indices = pa.array(np.repeat(np.arange(len(records)), [len(record.labels) for record in records]))
    offsets = np.cumsum([0] + [*record.lengths for record in records]).astype(np.int32)
    values = np.frombuffer(b"".join(record.values for record in records))
    return pa.table(
        {
            "cell": pa.array([record.cell for record in records]).take(record_indices),
            "track": pa.array([record.track for record in records]).take(record_indices),
            "start": pa.array([record.start for record in records]).take(record_indices),
            "stop": pa.array([record.stop for record in records]).take(record_indices),
            "label": pa.array([*record.labels for record in records], pa.string()),
            "message": pa.array([*record.messages for record in records], pa.string()),
            "values": pa.ListArray.from_arrays(offsets, values),
        }
    )


def write_part(directory: Path, tables: list[pa.Table], *, as_checkpoint: bool) -> Path:
    """Write the rows of `tables` as one part in `directory`, and return its path."""
    sink = pa.BufferOutputStream()
    text_columns = ["cell", "track", "label", "message"]
    pq.write_table(pa.concat_tables(tables), sink, use_dictionary=text_columns, write_statistics=False)
    content = sink.getvalue().to_pybytes()
    path = directory / (hash_content(content) + (_CHECKPOINT_SUFFIX if as_checkpoint else ".parquet"))
    write_bytes(path, content)
    return path


def seal_checkpoint(path: Path) -> Path | None:
    """Seal the checkpoint at `path` and return its new path, or return None if its writer has deleted it."""
    sealed_path = get_sealed_path(path)
    with convert_write_errors(sealed_path):
        try:
            return path.replace(sealed_path)
        except FileNotFoundError:
            return sealed_path if sealed_path.exists() else None


def read_part_content(path: Path) -> bytes | None:
    """Return the bytes of the part at `path`, or None if it no longer exists."""
    try:
        return path.read_bytes()
    except OSError as error:
        # NFS reports a file that another host has deleted as a stale handle.
        if isinstance(error, FileNotFoundError) or not path.exists():
            return None
        raise StorageError(
            f"Could not read {path}: {error.strerror}. Restore access to it, or delete it to recompute its replicates."
        ) from error


def _list_parts(directory: Path) -> set[Path]:
    try:
        return {path for path in directory.iterdir() if PART_NAME.fullmatch(path.name)}
    except FileNotFoundError:
        return set()
    except OSError as error:
        raise StorageError(f"Could not read {directory}: {error.strerror}.") from error


def _iterate_contents(directory: Path) -> Iterator[tuple[Path, bytes]]:
    """Yield the path and bytes of each part. A checkpoint that is deleted meanwhile is covered by its replacement."""
    visited_paths: set[Path] = set()
    for listing_index in range(_MAX_LISTING_COUNT):
        # A listing is not atomic, so the first can miss both a checkpoint and its replacement.
        is_listing_complete = listing_index > 0
        new_paths = _list_parts(directory) - visited_paths
        visited_paths |= new_paths
        for path in sorted(new_paths, key=lambda path: (not is_checkpoint(path), path.name)):
            if (content := read_part_content(path)) is None:
                is_listing_complete = False
            else:
                yield path, content
        if is_listing_complete:
            return


def iterate_intact_parts(
    directory: Path, notify: Callable[[str], None], *, quarantine_damaged: bool
) -> Iterator[tuple[Path, bytes]]:
    """Yield the path and bytes of each part in `directory` whose hash matches its name.

    Args:
        directory: A `parts/` directory, which need not exist.
        notify: Called with a message for each damaged part.
        quarantine_damaged: Whether to move the damaged parts to `damaged/`.
    """
    for path, content in _iterate_contents(directory):
        if path.name.startswith(hash_content(content)):
            yield path, content
        elif quarantine_damaged:
            notify(f"The part {path} is damaged, so its replicates are discarded and recomputed.")
            write_bytes(directory.parent / DAMAGED_DIRECTORY / path.name, content)
            with convert_write_errors(path):
                path.unlink(missing_ok=True)
        else:
            notify(f"The part {path} is damaged, so its replicates are ignored.")

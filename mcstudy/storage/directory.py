"""The layout of a results directory.

The latest study's manifest and tables are at the top level, those of previous studies are under `earlier/`, and all
of them share `parts/`.
"""

import contextlib
import io
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from mcstudy.errors import InputError, StorageError
from mcstudy.output_guard import check_not_input
from mcstudy.storage.atomic import open_atomically, remove_abandoned_files, write_bytes
from mcstudy.storage.check_store import CHECKS_DIRECTORY, CheckStore
from mcstudy.storage.manifest import FORMAT_VERSION, Manifest, diff_manifests
from mcstudy.storage.ownership import (
    FINGERPRINT_KEY,
    HASHED_NAME,
    find_foreign_entry,
    is_foreign_report,
    is_foreign_table,
    read_table_metadata,
)
from mcstudy.storage.part_files import DAMAGED_DIRECTORY, PARTS_DIRECTORY
from mcstudy.storage.parts import PartStore
from mcstudy.storage.replicate_targets import read_replicate_targets
from mcstudy.storage.tables import REQUIRED_TABLES, TABLES, build_tables

REPORT_FILE = "report.html"
_MANIFEST_FILE = "manifest.json"
_CELLS_FILE = "cells.parquet"
_ARCHIVE_DIRECTORY = "earlier"
_PLAN_DIRECTORY = "plan"
_HASHED_DIRECTORIES = (PARTS_DIRECTORY, DAMAGED_DIRECTORY, _ARCHIVE_DIRECTORY, CHECKS_DIRECTORY)
_TABLE_PATHS = {name: f"{name}.parquet" for name in (*TABLES, "plan", "curve")}
_TABLE_PATHS["estimates"] = "estimates/estimates.parquet"
_OUTPUT_PATHS = (*_TABLE_PATHS.values(), REPORT_FILE)
_OUTPUT_NAME = re.compile(
    "|".join(re.escape(Path(path).name) for path in (*_OUTPUT_PATHS, _CELLS_FILE, _MANIFEST_FILE))
)


def _find_foreign_path(directory: Path, *, has_manifest: bool) -> Path | None:
    """Return a path that results in `directory` would replace or use, and that another program wrote."""
    for name in (_CELLS_FILE, *_TABLE_PATHS.values()):
        if is_foreign_table(directory / name, has_manifest=has_manifest):
            return directory / name
    if has_manifest:
        return None
    if is_foreign_report(directory / REPORT_FILE):
        return directory / REPORT_FILE
    return next(filter(None, (find_foreign_entry(directory / name) for name in _HASHED_DIRECTORIES)), None)


def check_writable(directory: Path) -> None:
    """Raise InputError if `directory` cannot be created, or if results would overwrite an input or a user's file."""
    existing_ancestor = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if not existing_ancestor.is_dir():
        raise InputError(f"Cannot write results to {directory}, because {existing_ancestor} is a file.")
    if has_manifest := (directory / _MANIFEST_FILE).exists():
        read_metadata(directory)
    for name in (_CELLS_FILE, *_TABLE_PATHS.values()):
        check_not_input(directory / name)
    if path := _find_foreign_path(directory, has_manifest=has_manifest):
        raise InputError(
            f"{directory} contains {path.relative_to(directory)}, which is not from mcstudy. "
            "Choose another output directory."
        )


def get_plan_directory(directory: Path) -> Path:
    """Return where a plan whose output directory is `directory` keeps its tables: apart from those of a run."""
    has_run = (directory / _MANIFEST_FILE).exists() and read_metadata(directory).get("kind") != "plan"
    return directory / _PLAN_DIRECTORY if has_run else directory


def read_metadata(directory: Path) -> dict[str, Any]:
    """Return the contents of manifest.json in `directory`.

    Raises:
        InputError: If the file is missing, unreadable, damaged or in another format version.
    """
    path = directory / _MANIFEST_FILE
    try:
        metadata = json.loads(path.read_bytes())
        format_version = metadata["format_version"] if metadata["fingerprint"] else None
    except FileNotFoundError, NotADirectoryError:
        raise InputError(f"{directory} is not a results directory: it has no {_MANIFEST_FILE}.") from None
    except OSError as error:
        raise InputError(f"Could not read {path}: {error.strerror}.") from None
    except ValueError, KeyError, TypeError:
        if FINGERPRINT_KEY.encode() not in (read_table_metadata(directory / _CELLS_FILE) or {}):
            raise InputError(f"{path} is not from mcstudy. Choose another directory.") from None
        raise InputError(
            f"{path} is damaged. Delete that file and run the study again: its stored replicates are reused."
        ) from None
    if format_version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{directory} is in format {format_version}, from a later version of mcstudy. "
            f"This version reads formats 1 to {FORMAT_VERSION}."
        )
    return metadata


def has_fingerprint(file: bytes | Path, fingerprint: str) -> bool:
    """Return whether `file` is a complete Parquet file that belongs to the study with `fingerprint`."""
    return (read_table_metadata(file) or {}).get(FINGERPRINT_KEY.encode()) == fingerprint.encode()


def read_manifest(directory: Path) -> Manifest:
    """Read manifest.json and cells.parquet from `directory`."""
    metadata = read_metadata(directory)
    cells_path = directory / _CELLS_FILE
    if not has_fingerprint(cells_path, metadata["fingerprint"]):
        raise InputError(f"{cells_path} is missing or damaged. Run the study again: its stored replicates are reused.")
    return Manifest(metadata=metadata, cells=pq.ParquetFile(cells_path.absolute()).read(use_threads=False))


def get_parts_root(directory: Path) -> Path:
    """Return the directory whose `parts/` the study in `directory` uses, which differs for an archived study."""
    resolved = directory.resolve()
    return resolved.parents[1] if resolved.parent.name == _ARCHIVE_DIRECTORY else directory


def open_store(
    directory: Path, manifest: Manifest, notify: Callable[[str], None], *, read_only: bool = True
) -> PartStore:
    """Index the parts in `directory` that belong to the tracks of `manifest`."""
    store = PartStore(get_parts_root(directory), notify)
    check_store = CheckStore(get_parts_root(directory))
    keys = {track["key"] for track in manifest.tracks}
    store.load_index({key for key in keys if not check_store.get_entries("revocation", key)}, read_only=read_only)
    return store


def read_tables(directory: Path, metadata: dict[str, Any], notify: Callable[[str], None]) -> dict[str, bytes | Path]:
    """Return the Parquet file of each table of the study that `metadata` describes, by table name.

    Files are returned as bytes, so that a later run in `directory` cannot change them. The estimates table may not fit
    in memory, and is returned as a path. After a killed run, or before shards are merged, the tables are rebuilt in
    memory from the parts.
    """
    files: dict[str, bytes | Path] = {}
    for name, relative_path in _TABLE_PATHS.items():
        path = directory / relative_path
        if path.is_file():
            file = path if name == "estimates" else path.read_bytes()
            if has_fingerprint(file, metadata["fingerprint"]):
                files[name] = file
    if metadata.get("tracks") and not files.keys() >= set(REQUIRED_TABLES):
        manifest = read_manifest(directory)
        store = open_store(directory, manifest, notify)
        tables = build_tables(manifest, store, read_replicate_targets(manifest, store))
        files |= write_tables(None, manifest.fingerprint, tables)
    return files


def _remove_temporary_files(directory: Path) -> None:
    for parent in {(directory / path).parent for path in _OUTPUT_PATHS}:
        remove_abandoned_files(parent, _OUTPUT_NAME)
    for name in _HASHED_DIRECTORIES:
        remove_abandoned_files(directory / name, HASHED_NAME)


def list_changes(directory: Path, manifest: Manifest) -> list[str]:
    """Return the differences between `manifest` and the latest study in `directory`, if it has one."""
    previous = read_metadata(directory) if (directory / _MANIFEST_FILE).exists() else manifest.metadata
    return [] if previous["fingerprint"] == manifest.fingerprint else diff_manifests(previous, manifest.metadata)


def initialize_directory(directory: Path, manifest: Manifest, notify: Callable[[str], None]) -> None:
    """Make `manifest` the latest study in `directory`, archiving the tables of any other study."""
    _remove_temporary_files(directory)
    previous = read_metadata(directory) if (directory / _MANIFEST_FILE).exists() else None
    if previous == manifest.metadata and has_fingerprint(directory / _CELLS_FILE, manifest.fingerprint):
        return
    if previous and previous["fingerprint"] != manifest.fingerprint:
        archive = directory / _ARCHIVE_DIRECTORY / previous["fingerprint"][:12]
        _write_metadata(archive, previous)
        for path in (*_OUTPUT_PATHS, _CELLS_FILE):
            if path == REPORT_FILE and is_foreign_report(directory / path):
                continue
            if (directory / path).exists() and not has_fingerprint(directory / path, manifest.fingerprint):
                _move_file(directory / path, archive / path)
        notify(
            f"Changed since the last run in {directory}: {', '.join(diff_manifests(previous, manifest.metadata))}. "
            f"Only the affected results are computed; the earlier tables are in {archive}."
        )
    write_tables(directory, manifest.fingerprint, [("cells", manifest.cells)])
    _write_metadata(directory, manifest.metadata)


def write_tables(directory: Path | None, fingerprint: str, chunks: Iterable[tuple[str, pa.Table]]) -> dict[str, bytes]:
    """Write each table from its (table name, chunk) pairs in `chunks`, marking each file with `fingerprint`.

    Returns:
        The content of each file by table name if `directory` is None, otherwise an empty dictionary.
    """
    buffers: dict[str, io.BytesIO] = {}
    writers: dict[str, pq.ParquetWriter] = {}
    with contextlib.ExitStack() as stack:
        for name, chunk in chunks:
            if name not in writers:
                sink: BinaryIO
                if directory is None:
                    sink = buffers[name] = io.BytesIO()
                else:
                    path = directory / (_CELLS_FILE if name == "cells" else _TABLE_PATHS[name])
                    sink = stack.enter_context(open_atomically(path))
                writers[name] = stack.enter_context(_create_writer(sink, chunk.schema, fingerprint))
            writers[name].write_table(chunk)
    return {name: buffer.getvalue() for name, buffer in buffers.items()}


def _create_writer(sink: BinaryIO, schema: pa.Schema, fingerprint: str) -> pq.ParquetWriter:
    names = schema.names
    non_measure_columns = [name for name in names if not name.endswith("_mcse") and f"{name}_mcse" not in names]
    # Without the Arrow schema, dictionary-encoded text is read back as strings rather than as categories.
    writer = pq.ParquetWriter(sink, schema, store_schema=False, use_dictionary=non_measure_columns)
    writer.add_key_value_metadata({FINGERPRINT_KEY: fingerprint})
    return writer


def _write_metadata(directory: Path, metadata: dict[str, Any]) -> None:
    write_bytes(directory / _MANIFEST_FILE, json.dumps(metadata, indent=1).encode())


def _move_file(source: Path, destination: Path) -> None:
    try:
        destination.parent.mkdir(exist_ok=True)
        source.replace(destination)
    except FileNotFoundError:
        pass  # another process has just moved the file
    except OSError as error:
        raise StorageError(f"Could not move {source} to {destination}: {error.strerror}.") from error

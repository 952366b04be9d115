"""The files in `checks/`: the evidence on which stored tallies are reused, and simulated true values."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from mcstudy.storage.atomic import write_bytes
from mcstudy.storage.part_files import hash_content

CHECKS_DIRECTORY = "checks"
_SCHEMA = pa.schema([*((name, pa.string()) for name in ("kind", "key", "name", "text")), ("values", pa.binary())])

type EntryKind = Literal["generation", "check", "file", "version", "revocation", "truth", "preflight"]


class Entry(NamedTuple):
    """One row. docs/format.md gives the meaning of the fields for each `kind`."""

    kind: EntryKind
    key: str
    name: str = ""
    text: str = ""
    values: bytes = b""


class CheckStore:
    """A set of entries, which only grows. Several processes may add to one directory without locks.

    Args:
        root_directory: The directory that contains `checks/`. If it is None, nothing is read or written.
    """

    def __init__(self, root_directory: Path | None) -> None:
        self._directory = root_directory and root_directory / CHECKS_DIRECTORY
        self._entries: defaultdict[tuple[str, str], dict[str, list[Entry]]] = defaultdict(dict)
        self._buffered_entries: list[Entry] = []
        self._read_names: set[str] = set()
        self._own_files: list[tuple[Path, pa.Table]] = []  # in decreasing order of size
        self.load_entries()

    def __iter__(self) -> Iterator[Entry]:
        return (*entries for by_name in self._entries.values() for entries in by_name.values())

    @property
    def is_persistent(self) -> bool:
        """Whether the store has a directory."""
        return self._directory is not None

    def load_entries(self) -> None:
        """Read the intact files that have not been read yet."""
        # A file that another process deletes meanwhile has been merged into one that the next listing shows.
        while paths := [path for path in self._list_files() if path.name not in self._read_names]:
            for path in paths:
                self._read_names.add(path.name)
                with contextlib.suppress(OSError):
                    self._read_file(path)

    def get_entries(self, kind: EntryKind, key: str) -> Mapping[str, list[Entry]]:
        """Return the entries of `kind` and `key`, by name. Processes that disagree leave several under one name."""
        return self._entries.get((kind, key), {})

    def add_entry(self, entry: Entry) -> None:
        """Add `entry`, unless the store has it. It is written by the next `flush_entries`."""
        if self._index_entry(entry):
            self._buffered_entries.append(entry)

    def flush_entries(self) -> None:
        """Write the new entries. Files of this process are merged, so that their number grows logarithmically."""
        if not (self._directory and self._buffered_entries):
            return
        table = pa.table(list(map(list, zip(*self._buffered_entries, strict=True))), schema=_SCHEMA)
        merged_paths = []
        while self._own_files and len(self._own_files[-1][1]) <= 2 * len(table):
            merged_path, merged_table = self._own_files.pop()
            merged_paths.append(merged_path)
            table = pa.concat_tables([merged_table, table])
        sink = pa.BufferOutputStream()
        pq.write_table(table, sink, write_statistics=False)
        content = sink.getvalue().to_pybytes()
        path = self._directory / f"{hash_content(content)}.parquet"
        write_bytes(path, content)
        self._buffered_entries = []
        self._read_names.add(path.name)
        self._own_files.append((path, table))
        for merged_path in merged_paths:
            with contextlib.suppress(OSError):  # a file that remains only repeats entries
                merged_path.unlink()

    def _list_files(self) -> list[Path]:
        return sorted(self._directory.glob("[!.]*.parquet")) if self._directory else []

    def _read_file(self, path: Path) -> None:
        content = path.read_bytes()
        if hash_content(content) == path.stem:
            columns = pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False).to_pydict().values()
            for *texts, values in zip(*columns, strict=True):
                self._index_entry(Entry._make([*map(sys.intern, texts), values]))

    def _index_entry(self, entry: Entry) -> bool:
        """Index `entry`, and return whether it is new."""
        entries = self._entries[entry.kind, entry.key].setdefault(entry.name, [])
        if entry in entries:
            return False
        entries.append(entry)
        return True

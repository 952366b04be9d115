"""The evidence that is stored with each generation of a track, and the choice of a generation from it.

A method's base key covers its source and settings, but not all that its results depend on. Each distinct behaviour
under one base key is a generation with its own track key, so stale tallies are set aside without being moved.
"""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mcstudy.errors import InputError
from mcstudy.hashing import compute_digest
from mcstudy.simulation.check_values import CheckValues, find_differing_fields
from mcstudy.storage.check_store import CheckStore, Entry
from mcstudy.study.user_code.file_tracking import hash_file

UNWATCHED_INPUTS = "a library, an environment variable, another program, or a file that compiled code reads"


class Generation(NamedTuple):
    """The chosen `key`, and the reason that the newest stored generation was rejected if `key` is new."""

    base_key: str
    number: int
    stale_cause: str | None

    @property
    def key(self) -> str:
        """The key of the generation's tallies and evidence."""
        return compute_digest(self.base_key, self.number)


def select_generation(store: CheckStore, base_key: str, find_stale_cause: Callable[[str], str | None]) -> Generation:
    """Return the newest generation of `base_key` whose key has no stale cause, or else a new one."""
    numbers = sorted(map(int, store.get_entries("generation", base_key)), reverse=True)
    first_cause = None
    candidate_numbers = itertools.chain(numbers, itertools.count(max(numbers, default=-1) + 1))
    while True:
        generation = Generation(base_key, next(candidate_numbers), first_cause)
        if not (cause := find_stale_cause(generation.key)):
            return generation._replace(stale_cause=None) if generation.number in numbers else generation
        first_cause = first_cause or cause


def register_generation(store: CheckStore, generation: Generation) -> None:
    """Record that `generation` exists."""
    store.add_entry(Entry("generation", generation.base_key, str(generation.number)))


def encode_check(track_key: str, cell_key: str, check: CheckValues) -> Entry:
    """Return the stored form of `check`."""
    text = json.dumps([check.start, check.field_names])
    return Entry("check", track_key, cell_key, text, check.values.astype("<f8").tobytes())


def _decode_check(entry: Entry) -> CheckValues:
    start, field_names = json.loads(entry.text)
    values = np.frombuffer(entry.values, "<f8")
    return CheckValues(start, tuple(field_names), values.reshape(len(field_names), -1 if field_names else 1))


def read_checks(store: CheckStore, track_key: str, cell_key: str) -> list[CheckValues]:
    """Return the stored check values of one cell and track that have the lowest start, the longest first."""
    checks = [_decode_check(entry) for entry in store.get_entries("check", track_key).get(cell_key, ())]
    lowest_start = min((check.start for check in checks), default=0)
    return sorted((check for check in checks if check.start == lowest_start), key=lambda check: -check.replicate_count)


def has_conflict(checks: list[CheckValues]) -> bool:
    """Return whether `checks`, which different processes stored for the same replicates, disagree."""
    return any(find_differing_fields(checks[0].drop_extras(), check.drop_extras()) for check in checks[1:])


def get_file_name(path: str, base_directory: Path) -> str:
    """Return the stored name of `path`, which is relative if possible so that a project can be moved."""
    base_directory = base_directory.resolve()
    return Path(path).relative_to(base_directory).as_posix() if Path(path).is_relative_to(base_directory) else path


def _join_names(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def describe_changed_files(store: CheckStore, key: str, base_directory: Path) -> str | None:
    """Name the files recorded under `key` whose content is now different, or return None."""
    changed_names = [
        name
        for name, entries in store.get_entries("file", key).items()
        if {entry.text for entry in entries} != {hash_file(base_directory / name)}
    ]
    return f"a data file has changed: {_join_names(sorted(changed_names))}" if changed_names else None


def list_version_changes(store: CheckStore, key: str, versions: Mapping[str, str]) -> list[str]:
    """Describe each library whose version differs from one that is recorded under `key`."""
    return [
        f"{name} from {entry.text} to {versions[name]}"
        for name, entries in store.get_entries("version", key).items()
        for entry in entries
        if versions.get(name, entry.text) != entry.text
    ]


def _find_conflicts(store: CheckStore, track_key: str) -> Iterator[str]:
    for name, entries in store.get_entries("file", track_key).items():
        if len(entries) > 1:
            yield f"read different contents from {name}"
    for cell_key, entries in store.get_entries("check", track_key).items():
        if len(entries) > 1 and has_conflict(read_checks(store, track_key, cell_key)):
            yield f"computed different results for the same replicates, through a difference in {UNWATCHED_INPUTS}"


def merge_evidence(source_roots: Iterable[Path], output_root: Path, labels: Mapping[str, str]) -> CheckStore:
    """Return the store of `output_root`, with the entries of `source_roots` added but not yet written.

    Args:
        source_roots: The directories of the shards.
        output_root: The directory of the merged results.
        labels: The label of each track's method, by track key.

    Raises:
        InputError: If the shards' code behaved differently.
    """
    store = CheckStore(output_root)
    for root in source_roots:
        for entry in CheckStore(root):
            store.add_entry(entry)
    for track_key, label in labels.items():
        if conflict := next(_find_conflicts(store, track_key), None):
            raise InputError(
                f"The shards cannot be merged: for the method {label} they {conflict}. "
                "Run every shard again with the same inputs."
            )
    return store

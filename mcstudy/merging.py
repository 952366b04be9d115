"""Report the progress of a stored study, and merge shards. Neither needs the study file or runs user code."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mcstudy.errors import InputError
from mcstudy.execution.evidence import merge_evidence
from mcstudy.reporting.terminal import console
from mcstudy.reporting.text.verdicts import get_varied_columns
from mcstudy.results import Results, StrPath, load, write_results
from mcstudy.storage.atomic import write_bytes
from mcstudy.storage.directory import check_writable, get_parts_root, initialize_directory, open_store, read_manifest
from mcstudy.storage.manifest import Manifest, diff_manifests
from mcstudy.storage.part_files import PARTS_DIRECTORY, get_sealed_path, iterate_intact_parts, read_part_content
from mcstudy.storage.parts import PartStore
from mcstudy.storage.replicate_targets import read_replicate_targets

_MAX_DISPLAYED_CELLS = 10
_MAX_DISPLAYED_RANGES = 4


@dataclass
class RunStatus:
    """The progress of a stored study.

    Attributes:
        cells: The number of cells.
        complete_cells: The number of cells that have all their replicates.
        replicates: The total number of replicates requested. It is 0 for a plan.
        replicates_done: The number of replicates that every method has completed.
        gaps: For each incomplete cell, a message that lists its missing replicates.
    """

    cells: int
    complete_cells: int
    replicates: int
    replicates_done: int
    gaps: list[str]

    @property
    def complete(self) -> bool:
        """Whether every cell has all its replicates."""
        return self.complete_cells == self.cells

    def __str__(self) -> str:
        heading = f"{'Complete' if self.complete else 'Incomplete'}: {self.complete_cells:,} of {self.cells:,} cells"
        if self.replicates:
            percent_done = 100 * self.replicates_done // self.replicates
            heading += f", {self.replicates_done:,} of {self.replicates:,} replicates ({percent_done}%)"
        lines = [f"{heading}.", *self.gaps[:_MAX_DISPLAYED_CELLS]]
        if len(self.gaps) > _MAX_DISPLAYED_CELLS:
            lines.append(f"... and {len(self.gaps) - _MAX_DISPLAYED_CELLS:,} more cells.")
        return "\n".join(lines)


def _count_replicates(ranges: list[tuple[int, int]]) -> int:
    return sum(stop - start for start, stop in ranges)


def _format_ranges(ranges: list[tuple[int, int]]) -> str:
    """Format half-open `ranges` as inclusive ranges of replicate numbers, which start at 1."""
    text = ", ".join(f"{start + 1:,} to {stop:,}" for start, stop in ranges[:_MAX_DISPLAYED_RANGES])
    return f"{text} ..." if len(ranges) > _MAX_DISPLAYED_RANGES else text


def _compute_status(manifest: Manifest, store: PartStore, replicate_targets: list[int]) -> RunStatus:
    """Compute the status, in which each cell is represented by the track that is missing the most replicates."""
    varied_columns = get_varied_columns(manifest.metadata)
    cell_keys = manifest.cells["key"].to_pylist()
    missing_count = 0
    messages = []
    for cell_index, (cell_key, target) in enumerate(zip(cell_keys, replicate_targets, strict=True)):
        missing_by_track = [store.find_missing_ranges(cell_key, track["key"], 0, target) for track in manifest.tracks]
        if missing_ranges := max(missing_by_track, key=_count_replicates):
            missing_count += _count_replicates(missing_ranges)
            values = "".join(f", {name} = {manifest.cells[name][cell_index]}" for name in varied_columns)
            messages.append(f"Cell {cell_index + 1}{values}: replicates {_format_ranges(missing_ranges)} are missing.")
    return RunStatus(
        cells=len(cell_keys),
        complete_cells=len(cell_keys) - len(messages),
        replicates=sum(replicate_targets),
        replicates_done=sum(replicate_targets) - missing_count,
        gaps=messages,
    )


def _compute_plan_status(directory: Path, manifest: Manifest) -> RunStatus:
    """Compute the status of a plan, whose number of replicates is not known in advance."""
    is_complete = load(directory).complete
    return RunStatus(
        cells=len(manifest.cells),
        complete_cells=len(manifest.cells) if is_complete else 0,
        replicates=0,
        replicates_done=0,
        gaps=[] if is_complete else ["Run the same command again to resume the plan."],
    )


def status(folder: StrPath) -> RunStatus:
    """Return the progress of the latest study in the results directory `folder`, which may still be running."""
    directory = Path(folder)
    manifest = read_manifest(directory)
    if not manifest.tracks:
        return _compute_plan_status(directory, manifest)
    store = open_store(directory, manifest, console.print_notice)
    return _compute_status(manifest, store, read_replicate_targets(manifest, store))


def _select_manifest(source_directories: list[Path]) -> Manifest:
    """Return the manifest with the most replicates. Raise InputError if the studies differ in anything else."""
    manifests = {directory: read_manifest(directory) for directory in source_directories}
    for directory, manifest in manifests.items():
        if not manifest.tracks:
            raise InputError(f"{directory} contains a plan, which has no shards to merge.")
    selected = max(manifests.values(), key=lambda manifest: manifest.study["replicates"])
    for directory, manifest in manifests.items():
        differences = diff_manifests(manifest.metadata, selected.metadata)
        if manifest.fingerprint != selected.fingerprint and differences != ["replicates"]:
            raise InputError(
                f"{directory} contains a different study from the other directories: "
                f"they differ in {', '.join(differences)}."
            )
    return selected


def _copy_parts(source_directories: list[Path], output_directory: Path) -> None:
    """Copy each intact part in `source_directories` that `output_directory` does not have."""
    parts_directory = output_directory / PARTS_DIRECTORY
    for directory in source_directories:
        source = get_parts_root(directory) / PARTS_DIRECTORY
        if source.resolve() == parts_directory.resolve():
            continue
        for path, content in iterate_intact_parts(source, console.print_notice, quarantine_damaged=False):
            destination = get_sealed_path(parts_directory / path.name)
            if read_part_content(destination) != content:
                write_bytes(destination, content)


def merge(*folders: StrPath | Sequence[StrPath], out: StrPath | None = None) -> Results:
    """Write the tables from the shards in one or more directories, and report any missing replicates.

    Args:
        *folders: The results directories that the shards wrote to, or lists of them.
        out: The directory for the merged results. It may be omitted if `folders` names one directory.
    """
    source_directories = [
        Path(path) for entry in folders for path in ([entry] if isinstance(entry, str | os.PathLike) else entry)
    ]
    if not source_directories:
        raise InputError("merge requires at least one results directory.")
    if out is None and len(source_directories) > 1:
        raise InputError(f"Merging {len(source_directories)} directories requires an output directory: --out DIR.")
    output_directory = Path(out or source_directories[0])
    manifest = _select_manifest(source_directories)
    check_writable(output_directory)
    labels = {track["key"]: track["method"] for track in manifest.tracks}
    check_store = merge_evidence(map(get_parts_root, source_directories), output_directory, labels)
    initialize_directory(output_directory, manifest, console.print_notice)
    check_store.flush_entries()
    _copy_parts(source_directories, output_directory)

    store = open_store(output_directory, manifest, console.print_notice, read_only=False)
    replicate_targets = read_replicate_targets(manifest, store)
    run_status = _compute_status(manifest, store, replicate_targets)
    if not run_status.complete:
        console.print_notice(str(run_status))
    return write_results(output_directory, manifest, store, replicate_targets)

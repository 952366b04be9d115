"""Run a study: preflight, simulate the missing replicates, store them and write the tables."""

import functools
import signal
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mcstudy.errors import CancelledError, InputError
from mcstudy.execution.cancellation import CancellationToken, parse_duration
from mcstudy.execution.job_queue import ReplicateRequest
from mcstudy.execution.manifest_builder import build_study_manifest
from mcstudy.execution.options import ExecutionOptions
from mcstudy.execution.resolved_study import ResolvedStudy, build_unresolved_study
from mcstudy.execution.resource_estimate import ResourceEstimate, estimate_resources
from mcstudy.execution.reuse import retry_without_stale_work
from mcstudy.execution.scheduler import ProgressCallback, Scheduler, open_scheduler
from mcstudy.execution.shards import Shard, parse_shard
from mcstudy.output_guard import track_inputs
from mcstudy.reporting.terminal import console
from mcstudy.results import Results, RunContext, StrPath, load, write_results
from mcstudy.storage.directory import check_writable, initialize_directory, list_changes
from mcstudy.storage.manifest import Manifest
from mcstudy.storage.parts import PartStore
from mcstudy.storage.replicate_targets import ReplicateTargets
from mcstudy.study.grid import Cell
from mcstudy.study.settings import StudySource
from mcstudy.study.study import Study

type _RangesByCellKey = Mapping[str, tuple[int, int]]


@dataclass(frozen=True)
class RunOutcome:
    """How a run or a plan ended.

    Attributes:
        results: The tables, or None for a shard.
        cancellation_reason: The cause of the cancellation, if it left work unfinished.
        cell_errors: A message for each cell that could not be completed.
        has_started: Whether the preflight and the verification of stored work were completed.
    """

    results: Results | None
    cancellation_reason: str | None = None
    cell_errors: list[str] = field(default_factory=list)
    has_started: bool = True

    def report_incomplete_work(self, options: ExecutionOptions) -> None:
        """Print what is unfinished, and re-raise any signal that cancelled the run now that its results are stored."""
        console.print_run_outcome(self.cancellation_reason, self.cell_errors)
        if options.cancellation.signal_number:
            signal.raise_signal(options.cancellation.signal_number)


def build_execution_options(
    max_workers: int | None = None,
    dask_address: str | None = None,
    time_limit: str | float | None = None,
    block_timeout: str | float | None = None,
    *,
    recompute: bool = False,
) -> ExecutionOptions:
    """Validate the execution arguments of `run` or `plan`. The `time_limit` is measured from this call."""
    return ExecutionOptions(
        max_workers=max_workers,
        dask_address=dask_address,
        block_timeout_seconds=None if block_timeout is None else parse_duration(block_timeout, "--patience"),
        recompute=recompute,
        cancellation=CancellationToken(time_limit),
        notify=console.print_notice,
    )


def open_study_store(
    resolved_study: ResolvedStudy, directory: Path | None, options: ExecutionOptions, *, read_only: bool = False
) -> PartStore:
    """Index the parts of `resolved_study` in `directory`, and quarantine damaged parts unless `read_only` is set."""
    store = PartStore(directory, options.notify)
    store.load_index({track.key for track in resolved_study.tracks}, read_only=read_only)
    return store


def _validate_shardable(study: Study, output_directory: Path | None, options: ExecutionOptions) -> None:
    if options.recompute:
        raise InputError(
            "--recompute cannot be combined with --shard, because each shard would discard the work of the others. "
            "Give the shards a new --out directory."
        )
    declarations = (study.spec.design, *(configured.method for configured in study.spec.configured_methods))
    if not (output_directory and all(map(study.resolver.is_resumable, declarations))):
        raise InputError(
            'A shard requires an output directory, and code that can be fingerprinted, given as "file.py:function".'
        )


def _assign_ranges(study: Study, manifest: Manifest, shard: Shard | None) -> _RangesByCellKey:
    """Return the (start, stop) range of each cell's replicates that this process is responsible for."""
    cells = manifest.cells
    replicate_counts = dict(zip(cells["key"].to_pylist(), cells["replicates"].to_pylist(), strict=True))
    if shard is None:
        return {key: (0, count) for key, count in replicate_counts.items()}
    # With target_mcse, a cell's next target depends on all of its replicates so far.
    return shard.assign_ranges(replicate_counts, split_cells=not study.settings.target_mcse)


def _build_requests(cells: list[Cell], targets: list[int], ranges: _RangesByCellKey) -> list[ReplicateRequest]:
    """Request the replicates of each cell's range that are below its target, omitting empty requests."""
    requests = []
    for cell, target in zip(cells, targets, strict=True):
        start, stop = ranges[cell.key]
        if start < min(stop, target):
            requests.append(ReplicateRequest(cell, start=start, stop=min(stop, target)))
    return requests


def _build_full_requests(study: Study, manifest: Manifest, shard: Shard | None) -> list[ReplicateRequest]:
    """Request every replicate that this process may be responsible for."""
    ranges = _assign_ranges(study, manifest, shard)
    return _build_requests(study.cells, manifest.cells["replicates"].to_pylist(), ranges)


def _run_to_targets(
    scheduler: Scheduler, store: PartStore, manifest: Manifest, shard: Shard | None
) -> tuple[list[int], list[ReplicateRequest]]:
    """Alternate between simulating and advancing the replicate targets until all targets are final.

    Returns:
        The final target of each cell, and the requests of the last round.
    """
    study = scheduler.resolved_study.study
    ranges = _assign_ranges(study, manifest, shard)
    targets = ReplicateTargets(manifest)
    if shard:  # reading the other shards' cells would seal their checkpoints
        targets.pending_indices = np.flatnonzero([ranges[cell.key][0] < ranges[cell.key][1] for cell in study.cells])
    requests: list[ReplicateRequest] = []
    while len(pending_indices := targets.pending_indices):
        pending_cells = [study.cells[index] for index in pending_indices]
        requests = _build_requests(pending_cells, targets.counts[pending_indices].tolist(), ranges)
        scheduler.run_requests(requests, store)
        targets.advance_round(store)
    return targets.counts.tolist(), requests


def _describe_cell_errors(study: Study, errors_by_cell_key: Mapping[str, str]) -> list[str]:
    failed_cells = {cell.key: cell for cell in study.cells if cell.key in errors_by_cell_key}
    return [
        f"Left incomplete: {study.describe_cell(cell)}. {errors_by_cell_key[key]}" for key, cell in failed_cells.items()
    ]


def execute_study(
    study: Study, output_directory: Path | None, options: ExecutionOptions, shard: Shard | None, progress: bool | None
) -> RunOutcome:
    """Simulate and store the replicates that `output_directory` does not have, then write the tables.

    A `shard` simulates only its own replicates and writes no tables. `progress` is as in `run`.
    """
    if shard:
        _validate_shardable(study, output_directory, options)
    if output_directory:
        check_writable(output_directory)
    try:
        with console.show_progress(progress) as report_progress, options.cancellation.handle_signals():
            simulate = functools.partial(_simulate_study, study, output_directory, shard, report_progress)
            return retry_without_stale_work(simulate, options)
    except CancelledError:
        manifest = build_study_manifest(build_unresolved_study(study, options))
        results = write_results(None, manifest, PartStore(None, options.notify), [1] * len(study.cells))
        return RunOutcome(results, options.cancellation.reason, has_started=False)


def _simulate_study(
    study: Study,
    output_directory: Path | None,
    shard: Shard | None,
    report_progress: ProgressCallback,
    options: ExecutionOptions,
) -> RunOutcome:
    with open_scheduler(study, options, report_progress, output_directory) as scheduler:
        manifest = build_study_manifest(scheduler.resolved_study)
        store = open_study_store(scheduler.resolved_study, output_directory, options)
        scheduler.attach_store(store, _build_full_requests(study, manifest, shard))
        if output_directory:
            initialize_directory(output_directory, manifest, options.notify)
        replicate_targets, last_requests = _run_to_targets(scheduler, store, manifest, shard)
        store.close()
        scheduler.finish_run()
        scheduler.close()  # frees the workers' memory before the tables are built
        if shard:
            results = None
            is_complete = not scheduler.find_missing_jobs(last_requests, store)
        else:
            results = write_results(output_directory, manifest, store, replicate_targets)
            results.origin = RunContext(spec=scheduler.resolved_study.spec, cells=study.cells)
            is_complete = results.complete
    if is_complete:
        return RunOutcome(results)
    return RunOutcome(results, options.cancellation.reason, _describe_cell_errors(study, scheduler.cell_errors))


def estimate_study_resources(
    study: Study, output_directory: Path | None, options: ExecutionOptions, shard: Shard | None
) -> ResourceEstimate:
    """Run the preflight of `study` and estimate the resources of its remaining replicates. Nothing is written."""

    def estimate_remaining_work(options: ExecutionOptions) -> ResourceEstimate:
        with open_scheduler(study, options, output_directory=output_directory) as scheduler:
            manifest = build_study_manifest(scheduler.resolved_study)
            store = open_study_store(scheduler.resolved_study, output_directory, options, read_only=True)
            requests = _build_full_requests(study, manifest, shard)
            scheduler.attach_store(store, requests)
            if output_directory and (changes := list_changes(output_directory, manifest)):
                options.notify(f"Changed since the last run in {output_directory}: {', '.join(changes)}.")
            return estimate_resources(scheduler, requests, store)

    with options.cancellation.handle_signals():
        return retry_without_stale_work(estimate_remaining_work, options)


@track_inputs()
def run(
    study: StudySource,
    out: StrPath | None = None,
    jobs: int | None = None,
    progress: bool | None = None,
    *,
    replicates: int | None = None,
    time_limit: str | float | None = None,
    shard: str | tuple[int, int] | None = None,
    scheduler: str | None = None,
    patience: str | float | None = None,
    recompute: bool = False,
) -> Results:
    """Run a study and return its tables.

    Args:
        study: The path of a TOML file, or a dict with the same keys.
        out: The results directory, whose stored replicates are reused. None stores nothing.
        jobs: The maximum number of worker processes. None uses every available core.
        progress: Whether to show a progress bar. None shows one in a terminal or a notebook.
        replicates: The number of replicates in each cell, overriding the study's.
        time_limit: Seconds, or a duration such as "8h", after which to stop. Unfinished cells have `complete` false.
        shard: The part of the work to do, such as "2/8" for the second of eight. `merge` then writes the tables.
        scheduler: The address of a Dask scheduler.
        patience: The timeout for one block of replicates, in seconds or as a duration.
        recompute: Whether to compute everything again instead of reusing the work in `out`.
    """
    options = build_execution_options(
        max_workers=jobs, dask_address=scheduler, time_limit=time_limit, block_timeout=patience, recompute=recompute
    )
    output_directory = None if out is None else Path(out)
    parsed_shard = None if shard is None else parse_shard(shard)
    outcome = execute_study(Study.read(study, replicates=replicates), output_directory, options, parsed_shard, progress)
    outcome.report_incomplete_work(options)
    return outcome.results or load(str(out))

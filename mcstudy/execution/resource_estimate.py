"""Estimate the time, memory and disk space of a run by timing a few replicates in a few cells."""

from typing import NamedTuple

import numpy as np

from mcstudy.errors import CancelledError
from mcstudy.execution.job_queue import ReplicateRequest, estimate_cost, estimate_replicate_cost, find_missing_jobs
from mcstudy.execution.scheduler import Scheduler
from mcstudy.scoring.histogram_measures import HISTOGRAM_MEASURES
from mcstudy.scoring.histograms import MAX_BINS
from mcstudy.scoring.tallies import THRESHOLDS
from mcstudy.simulation.preflight import select_representative_cells
from mcstudy.simulation.worker import Job
from mcstudy.storage.parts import PartStore

_TIMED_CELL_COUNT = 6
_MIN_TIMING_SECONDS = 0.1
_MIN_PARALLEL_SECONDS = 2.0
_TYPICAL_TASK_SECONDS = 0.3
_PROCESS_BYTES = 230e6  # measured: the libraries of one process
_CELL_BYTES = 3e3  # measured: one cell's objects in the main process
_MIN_BLOCK_VALUES = 2**19
_BYTES_PER_BLOCK_VALUE = 8 * 5  # five float64 copies, for the scales and the methods' working arrays
_SUMMARY_ROW_BYTES = 250
_P_VALUE_ROW_BYTES = 12
_HISTOGRAM_BIN_BYTES = 20  # measured: after compression, for each measure that needs histograms


class ResourceEstimate(NamedTuple):
    """The resources that the rest of a run needs. `seconds` is the wall time on `core_count` cores."""

    remaining_replicates: int
    seconds: float
    core_count: int
    memory_bytes: float
    disk_bytes: float


class _CellTiming(NamedTuple):
    setup_seconds: float
    seconds_per_cost_unit: float
    bytes_per_replicate: float


def _time_cell(scheduler: Scheduler, job: Job) -> _CellTiming:
    """Time at least two runs of increasing length from the start of `job`. The first includes the cell's setup."""
    job_length = job.stop - job.start
    replicate_count = 1
    first_run_seconds = None
    while True:
        results = scheduler.run_job(job._replace(stop=job.start + replicate_count))
        if scheduler.cancellation_reason:
            raise CancelledError
        seconds = sum(result.seconds for result in results)
        if first_run_seconds is None:
            first_run_seconds = seconds
        elif seconds >= _MIN_TIMING_SECONDS or replicate_count == job_length:
            break
        growth_factor = 8 if seconds < _MIN_TIMING_SECONDS / 5 else 2
        replicate_count = min(growth_factor * replicate_count, job_length)
    replicate_seconds = seconds / replicate_count
    stored_bytes = sum(len(record.values) for result in results for record in result.records)
    return _CellTiming(
        setup_seconds=max(first_run_seconds - replicate_seconds, 0.0),
        seconds_per_cost_unit=replicate_seconds / estimate_replicate_cost(job.cell),
        bytes_per_replicate=stored_bytes / replicate_count,
    )


def _measure_jobs(scheduler: Scheduler, jobs: list[Job]) -> tuple[float, float]:
    """Return the total CPU seconds of `jobs` and the stored bytes per replicate, interpolated from a few cells."""
    if not jobs:
        return 0.0, 0.0
    preflight = scheduler.resolved_study.preflight
    if preflight.is_slow:  # the preflight has timed a replicate, and further calls would take long
        costs, seconds = zip(*sorted(preflight.replicate_seconds.items()), strict=True)
        replicate_seconds = np.interp([job.cell.values_per_replicate for job in jobs], costs, seconds)
        record_bytes = sum(len(record.values) for record in preflight.records) / len(preflight.references)
        return float(replicate_seconds @ [float(job.stop - job.start) for job in jobs]), record_bytes
    jobs_by_cell_key = {job.cell.key: job for job in jobs}
    timed_cells = select_representative_cells([job.cell for job in jobs], _TIMED_CELL_COUNT)
    timed_cells = sorted(timed_cells, key=estimate_replicate_cost)
    timings = [_time_cell(scheduler, jobs_by_cell_key[cell.key]) for cell in timed_cells]
    seconds_per_cost_unit = np.interp(
        [estimate_replicate_cost(job.cell) for job in jobs],
        [estimate_replicate_cost(cell) for cell in timed_cells],
        [timing.seconds_per_cost_unit for timing in timings],
    )
    simulation_seconds = seconds_per_cost_unit @ [float(estimate_cost(job)) for job in jobs]
    setup_seconds = len(jobs) * np.median([timing.setup_seconds for timing in timings])
    bytes_per_replicate = np.mean([timing.bytes_per_replicate for timing in timings])
    return float(simulation_seconds + setup_seconds), float(bytes_per_replicate)


def _estimate_memory(cell_count: int, max_sample_size: int, core_count: int) -> float:
    block_bytes = _BYTES_PER_BLOCK_VALUE * max(max_sample_size, _MIN_BLOCK_VALUES)
    worker_bytes = _PROCESS_BYTES / 2 if core_count > 1 else 0.0
    return _PROCESS_BYTES + _CELL_BYTES * cell_count + core_count * (block_bytes + worker_bytes)


def _estimate_disk_space(
    cell_count: int, rows_per_cell: int, task_count: float, histogram_bins: float, estimates_bytes: float
) -> float:
    table_bytes = cell_count * rows_per_cell * (2 * _SUMMARY_ROW_BYTES + len(THRESHOLDS) * _P_VALUE_ROW_BYTES)
    part_bytes = task_count * rows_per_cell * (2 * _SUMMARY_ROW_BYTES + histogram_bins * _HISTOGRAM_BIN_BYTES)
    return table_bytes + part_bytes + 2 * estimates_bytes  # estimates are stored in the parts and in their table


def estimate_resources(scheduler: Scheduler, requests: list[ReplicateRequest], store: PartStore) -> ResourceEstimate:
    """Estimate the resources needed for the replicates in `requests`, one for each cell, that `store` does not have."""
    resolved_study = scheduler.resolved_study
    jobs = [*find_missing_jobs(request, resolved_study.tracks, store) for request in requests]
    replicate_count = sum(job.stop - job.start for job in jobs)
    cpu_seconds, bytes_per_replicate = _measure_jobs(scheduler, jobs)
    core_count = scheduler.count_workers() if cpu_seconds > _MIN_PARALLEL_SECONDS else 1
    histogram_count = len({*resolved_study.spec.measures} & {*HISTOGRAM_MEASURES})
    return ResourceEstimate(
        remaining_replicates=replicate_count,
        seconds=cpu_seconds / core_count,
        core_count=core_count,
        memory_bytes=_estimate_memory(len(requests), resolved_study.preflight.max_sample_size, core_count),
        disk_bytes=_estimate_disk_space(
            cell_count=len(requests),
            rows_per_cell=sum(map(len, resolved_study.preflight.summary_keys.values())),
            task_count=max(len(jobs), cpu_seconds / _TYPICAL_TASK_SECONDS),
            histogram_bins=histogram_count * min(MAX_BINS, replicate_count / max(len(jobs), 1)),
            estimates_bytes=bytes_per_replicate * replicate_count if resolved_study.spec.keep_estimates else 0.0,
        ),
    )

"""Turn requests for replicates into jobs, and group the jobs into tasks as workers become free."""

import collections
import itertools
import math
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from mcstudy.scoring.tallies import Track
from mcstudy.simulation.cell import discount_unread_observations
from mcstudy.simulation.worker import TASK_SECONDS, Job
from mcstudy.storage.parts import PartStore
from mcstudy.study.grid import Cell
from mcstudy.study.specification import SimulationSpec

# One cost unit is one value drawn. Fast studies are split by cost alone, never by timing, so that their sums are
# grouped identically, and agree to the last bit, for any number of slots up to _MIN_SLOTS_FOR_LONG_TASKS.
REPLICATE_OVERHEAD_COST = 16
_JOB_OVERHEAD_COST = 2**18
_MAX_TASK_COST = 2**28
_TARGET_TASK_SECONDS = 1.0
_MIN_REFINED_VALUES = 100
# A task costs the parent and a Dask scheduler about 2 ms each, so tasks are lengthened to keep their rate bounded.
_MIN_SLOTS_FOR_LONG_TASKS = 200
_MAX_LONG_TASK_SECONDS = 10.0


class ReplicateRequest(NamedTuple):
    """A request for the replicates [start, stop) of `cell` in `tracks`, or in every track if that is None."""

    cell: Cell
    stop: int
    start: int = 0
    tracks: tuple[Track, ...] | None = None


class Task(NamedTuple):
    """The jobs that one worker runs in one call, and whether they are being retried after a crash."""

    jobs: list[Job]
    is_retry: bool


def estimate_replicate_cost(cell: Cell) -> int:
    """Return the cost of one replicate of `cell`."""
    return cell.values_per_replicate + REPLICATE_OVERHEAD_COST


def estimate_cost(job: Job) -> int:
    """Return the cost of the replicates of `job`, without the overhead of the job itself."""
    return (job.stop - job.start) * estimate_replicate_cost(job.cell)


def refine_job_cost(spec: SimulationSpec, job: Job) -> Job:
    """Return `job` with the cost of the values that it draws, if the cost of its observations would split it."""
    if job.cell.values_per_replicate < _MIN_REFINED_VALUES or estimate_cost(job) <= _MAX_TASK_COST:
        return job
    return job._replace(cell=discount_unread_observations(spec, job.cell))


def find_missing_jobs(request: ReplicateRequest, study_tracks: Sequence[Track], store: PartStore) -> Iterator[Job]:
    """Yield a job for each range of `request` that `store` does not have, with the tracks that it is missing from."""
    cell = request.cell
    tracks = tuple(request.tracks or study_tracks)
    missing_by_track = [store.find_missing_ranges(cell.key, track.key, request.start, request.stop) for track in tracks]
    if all(ranges == missing_by_track[0] for ranges in missing_by_track):
        for start, stop in missing_by_track[0]:
            yield Job(cell=cell, start=start, stop=stop, tracks=tracks, replicate_seconds=0.0)
        return
    boundaries = sorted({*bounds for ranges in missing_by_track for bounds in ranges})
    for start, stop in itertools.pairwise(boundaries):
        missing_tracks = tuple(
            track
            for track, ranges in zip(tracks, missing_by_track, strict=True)
            if any(range_start <= start < range_stop for range_start, range_stop in ranges)
        )
        if missing_tracks:
            yield Job(cell=cell, start=start, stop=stop, tracks=missing_tracks, replicate_seconds=0.0)


class JobQueue:
    """The jobs that remain to be submitted. It is false when empty.

    Args:
        jobs: The jobs, in the order in which to run them.
        seconds_per_cost_unit: The initial estimate of the speed, or 0 if it is unknown.
        max_task_replicates: The maximum number of replicates in one task.

    Attributes:
        seconds_per_cost_unit: The current estimate of the speed.
        total_cost: The cost of all the jobs.
        remaining_cost: The cost of the jobs that are queued or running.
    """

    def __init__(
        self, jobs: Iterable[Job], seconds_per_cost_unit: float = 0.0, max_task_replicates: float = math.inf
    ) -> None:
        self._jobs = collections.deque(jobs)
        self._retry_jobs: collections.deque[Job] = collections.deque()
        self._max_task_replicates = max_task_replicates
        self.seconds_per_cost_unit = seconds_per_cost_unit
        self.total_cost = sum(map(estimate_cost, self._jobs))
        self.remaining_cost = self.total_cost

    def __bool__(self) -> bool:
        return bool(self._jobs or self._retry_jobs)

    def retry_jobs(self, jobs: list[Job]) -> None:
        """Queue each of `jobs` as a task of its own, ahead of all other jobs."""
        self._retry_jobs.extend(jobs)

    def record_completion(
        self, jobs: list[Job], *, unfinished_jobs: list[Job], seconds: float | None, job_count: int
    ) -> None:
        """Update the remaining cost and the estimate of the speed after a task has ended.

        Args:
            jobs: The jobs of the task.
            unfinished_jobs: The remainder of `jobs`, which returns to the front of the queue.
            seconds: The duration of the task, or None if an error makes it unrepresentative.
            job_count: The number of jobs that produced results.
        """
        self._jobs.extendleft(reversed(unfinished_jobs))
        cost = sum(map(estimate_cost, jobs)) - sum(map(estimate_cost, unfinished_jobs))
        self.remaining_cost -= cost
        if not (cost and seconds):
            return
        measured = seconds / (cost + _JOB_OVERHEAD_COST * max(job_count - 1, 0))
        previous = self.seconds_per_cost_unit
        # Adopt a slowdown immediately and a speedup gradually, because a task that is too long is the costlier error.
        smoothed = (previous + measured) / 2 if previous < 4 * measured else previous / 4
        self.seconds_per_cost_unit = max(measured, smoothed)

    def pop_task(self, failed_cell_keys: Container[str], slot_count: int) -> Task:
        """Remove and return the next task, which has no jobs if none remain.

        Args:
            failed_cell_keys: The cells whose jobs are discarded.
            slot_count: The number of tasks that run concurrently.
        """
        if job := self._pop_job(self._retry_jobs, failed_cell_keys):
            return Task(jobs=[job], is_retry=True)
        max_cost = self._compute_max_cost(slot_count)
        max_seconds = TASK_SECONDS * max(1.0, max_cost * self.seconds_per_cost_unit / _TARGET_TASK_SECONDS)
        task_jobs: list[Job] = []
        task_cost = 0
        task_replicates = 0
        while job := self._pop_job(self._jobs, failed_cell_keys):
            max_replicates = max(1, int(min(max_cost / estimate_replicate_cost(job.cell), self._max_task_replicates)))
            head = job._replace(stop=min(job.stop, job.start + max_replicates), max_task_seconds=max_seconds)
            task_cost += estimate_cost(head) + _JOB_OVERHEAD_COST
            task_replicates += head.stop - head.start
            if task_jobs and (task_cost > max_cost or task_replicates > self._max_task_replicates):
                self._jobs.appendleft(job)
                break
            task_jobs.append(head)
            if head.stop < job.stop:
                # The other workers get other cells first, so that this cell's true values are simulated only once.
                self._jobs.insert(slot_count - 1, job._replace(start=head.stop))
                break
        return Task(jobs=task_jobs, is_retry=False)

    def _compute_max_cost(self, slot_count: int) -> float:
        """Return the maximum cost of the next task, when `slot_count` tasks run concurrently."""
        if not self.seconds_per_cost_unit:
            return _MAX_TASK_COST
        target_cost = _TARGET_TASK_SECONDS / self.seconds_per_cost_unit
        max_cost = min(_MAX_TASK_COST, target_cost)
        if slot_count <= _MIN_SLOTS_FOR_LONG_TASKS:
            return max_cost
        long_cost = target_cost * min(slot_count / _MIN_SLOTS_FOR_LONG_TASKS, _MAX_LONG_TASK_SECONDS)
        # Tasks shorten towards the end, so that the workers finish together.
        queued_cost = self.remaining_cost + _JOB_OVERHEAD_COST * len(self._jobs)
        return max(max_cost, min(long_cost, queued_cost / slot_count))

    def _pop_job(self, jobs: collections.deque[Job], failed_cell_keys: Container[str]) -> Job | None:
        """Remove and return the first of `jobs` whose cell has not failed, discarding those before it."""
        while jobs:
            job = jobs.popleft()
            if job.cell.key not in failed_cell_keys:
                return job
            self.remaining_cost -= estimate_cost(job)
        return None

"""Run the missing replicates of a resolved study on a backend, and store the results as they arrive."""

import contextlib
import math
import pickle
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType

from mcstudy.errors import CancelledError, RunError
from mcstudy.execution.backends import Backend, DaskBackend, InProcessBackend, ProcessBackend
from mcstudy.execution.compile_hint import CompileHint
from mcstudy.execution.job_queue import (
    REPLICATE_OVERHEAD_COST,
    JobQueue,
    ReplicateRequest,
    estimate_replicate_cost,
    find_missing_jobs,
    refine_job_cost,
)
from mcstudy.execution.monitor import RunMonitor
from mcstudy.execution.options import ExecutionOptions
from mcstudy.execution.probe_runner import run_probes
from mcstudy.execution.resolved_study import ResolvedStudy, resolve_study
from mcstudy.execution.reuse import StoredWork
from mcstudy.execution.tasks import RetryableCrash, TaskTracker
from mcstudy.execution.worker_process import Step
from mcstudy.simulation.verification import (
    CheckRequest,
    Mismatch,
    MonitoredJobs,
    MonitoredResult,
    find_mismatches,
    run_monitored_jobs,
)
from mcstudy.simulation.worker import TASK_SECONDS, Job, TaskFailure, TaskResult
from mcstudy.storage.check_store import CheckStore
from mcstudy.storage.parts import PartStore
from mcstudy.study.study import Study

type ProgressCallback = Callable[[int, int], None]  # called with the completed cost and the total cost
type _Tracker = TaskTracker[MonitoredJobs, MonitoredResult]

_FLUSH_INTERVAL_SECONDS = 4.0
_POLL_INTERVAL_SECONDS = 0.25
_CANCELLATION_GRACE_SECONDS = TASK_SECONDS + 1
_MIN_SECONDS_FOR_PROCESSES = 2.0  # of remaining work; starting the processes takes about 1 s
_MAX_TASK_REPLICATES_WITH_ESTIMATES = 2**16
# Built-in studies that are faster than these are split into tasks by cost alone.
_MIN_TIMED_REPLICATE_SECONDS = 1e-4
_MIN_TIMED_SECONDS_PER_COST_UNIT = 1e-8


class Scheduler:
    """Runs replicates of `resolved_study` on `backend`, which it owns. Create one with `open_scheduler`.

    A synchronous backend is replaced by worker processes once the remaining work justifies their start-up time.
    """

    def __init__(
        self,
        resolved_study: ResolvedStudy,
        backend: Backend,
        options: ExecutionOptions,
        report_progress: ProgressCallback,
    ) -> None:
        preflight = resolved_study.preflight
        self._resolved_study = resolved_study
        self._backend = backend
        self._options = options
        self._report_progress = report_progress
        self._cell_errors = dict(preflight.cell_errors)
        self._truth_caches = dict(preflight.truths)
        self._is_picklable = True
        self._monitor = RunMonitor(resolved_study)
        self._compile_hint = CompileHint(resolved_study.spec, options.notify)
        self._stored_work: StoredWork | None = None
        self._max_replicate_seconds = max(preflight.replicate_seconds.values())
        self._seconds_per_cost_unit = 0.0
        # Preflight blocks are too small to time fast code, whose first task can be full-sized in any case.
        if self._max_replicate_seconds > _MIN_TIMED_REPLICATE_SECONDS or not resolved_study.spec.is_pure:
            self._seconds_per_cost_unit = max(
                seconds / (value_count + REPLICATE_OVERHEAD_COST)
                for value_count, seconds in preflight.replicate_seconds.items()
            )
        self._load_study(backend)

    @property
    def resolved_study(self) -> ResolvedStudy:
        """The study that the scheduler runs."""
        return self._resolved_study

    @property
    def cell_errors(self) -> Mapping[str, str]:
        """The error message of each cell that could not be run, by cell key."""
        return MappingProxyType(self._cell_errors)

    @property
    def cancellation_reason(self) -> str | None:
        """The cause of the cancellation, or None if the run may continue."""
        return self._options.cancellation.reason

    def count_workers(self) -> int:
        """Return the number of workers that a long run would use."""
        return self._backend.count_workers() if self._backend.is_asynchronous else self._options.count_local_workers()

    def find_missing_jobs(self, requests: Iterable[ReplicateRequest], store: PartStore) -> list[Job]:
        """Return jobs for the replicates in `requests` that `store` does not have. Duplicate requests count once."""
        distinct = {(request.cell.key, request.start, request.stop, request.tracks): request for request in requests}
        return [*find_missing_jobs(request, self._resolved_study.tracks, store) for request in distinct.values()]

    def attach_store(self, store: PartStore, requests: Iterable[ReplicateRequest] = ()) -> None:
        """From now on, verify the work in `store` before it is reused, starting with that of `requests`.

        Raises:
            StaleWorkError: If the work does not reproduce. `run_requests` may raise this too.
            CancelledError: If the run is cancelled first.
        """
        self._stored_work = StoredWork(self._resolved_study, store, self._run_checks)
        self._stored_work.verify_requests(requests)
        for message in self._resolved_study.describe_stale_work():
            self._options.notify(message)

    def finish_run(self) -> None:
        """Check the latest results if that has not been done, and report how much work was reused."""
        if not self.cancellation_reason and (task := self._monitor.build_final_task()):
            with contextlib.suppress(CancelledError):
                (outcome,) = self._run_probes(run_monitored_jobs, [task])
                if isinstance(outcome, MonitoredResult):
                    self._accept_result(outcome, is_final=True)
        if self._stored_work and (message := self._stored_work.describe_reuse()):
            self._options.notify(message)

    def run_requests(self, requests: Iterable[ReplicateRequest], store: PartStore) -> None:
        """Compute the replicates in `requests` that `store` does not have, and add them to it.

        Cancellation ends the call early. A cell that cannot be run is skipped and recorded in `cell_errors`.
        """
        spec = self._resolved_study.spec
        requests = list(requests)
        if self._stored_work:
            self._stored_work.begin_requests(requests)
        jobs = self.find_missing_jobs(requests, store)
        queue = JobQueue(
            [refine_job_cost(spec, job) for job in jobs],
            self._seconds_per_cost_unit,
            max_task_replicates=_MAX_TASK_REPLICATES_WITH_ESTIMATES if spec.keep_estimates else math.inf,
        )
        last_flush_time = time.monotonic()
        with store.merge_consecutive_records((job.cell.key, job.start, job.stop) for job in jobs):
            for results in self._iterate_results(queue, may_start_processes=True):
                for result in results:
                    store.add_records(result.records)
                self._report_progress(queue.total_cost - queue.remaining_cost, queue.total_cost)
                if time.monotonic() > last_flush_time + _FLUSH_INTERVAL_SECONDS:
                    store.flush_records()
                    last_flush_time = time.monotonic()
        is_timed = queue.seconds_per_cost_unit > _MIN_TIMED_SECONDS_PER_COST_UNIT or not spec.is_pure
        self._seconds_per_cost_unit = queue.seconds_per_cost_unit if is_timed else 0.0

    def run_job(self, job: Job) -> list[TaskResult]:
        """Run `job` on the current backend, and return the results of its tasks without storing them."""
        return [*results for results in self._iterate_results(JobQueue([job]), may_start_processes=False)]

    def close(self) -> None:
        """Release the workers. Calling this again has no effect."""
        self._backend.close()

    def _load_study(self, backend: Backend) -> None:
        backend.load_study(self._resolved_study.spec, self._resolved_study.study.resolver.snapshot)

    def _run_probes[Argument, Result](
        self, step: Step[Argument, Result], arguments: list[Argument]
    ) -> list[Result | TaskFailure]:
        spec = self._resolved_study.spec
        seconds = self._max_replicate_seconds
        return run_probes(self._backend, spec, self._options, step, arguments, max_replicate_seconds=seconds)

    def _run_checks(self, batches: list[list[CheckRequest]]) -> list[list[Mismatch] | TaskFailure]:
        return self._run_probes(find_mismatches, batches)

    def _accept_result(self, outcome: MonitoredResult, *, is_final: bool = False) -> TaskResult | None:
        """Return the result in `outcome`, or None if its worker has been rejected and other workers remain.

        Raises:
            RunError: If the worker does not agree with the preflight, and the run cannot continue without it.
        """
        divergence = self._monitor.inspect_result(outcome, is_final=is_final)
        if divergence is None:
            if self._stored_work and outcome.result:
                self._stored_work.record_files(self._monitor.pop_new_file_hashes())
                self._stored_work.record_result(outcome.result)
            return outcome.result
        if suspect_indices := divergence.suspect_method_indices:
            if self._stored_work:
                self._stored_work.revoke_methods(suspect_indices)
        elif self._backend.reject_worker(outcome.process_name):
            self._options.notify(f"The worker {outcome.process_name} is not used, because {divergence.cause}.")
            return None
        raise RunError(
            f"The run has stopped, because in {outcome.process_name} {divergence.cause}. "
            "No affected work will be reused. Run the same command again when every worker has the same inputs."
        )

    def _iterate_results(self, queue: JobQueue, *, may_start_processes: bool) -> Iterator[list[TaskResult]]:
        """Run the jobs in `queue`, and yield the new results, possibly none, after each poll."""
        tracker = TaskTracker(run_monitored_jobs, self._resolved_study.study.spec, self._options)
        results: list[TaskResult] = []
        deadline = math.inf
        while True:
            if self.cancellation_reason:
                deadline = min(deadline, time.monotonic() + _CANCELLATION_GRACE_SECONDS)
            elif self._backend.is_asynchronous:
                self._submit_tasks(queue, tracker)  # before the yield, so that workers run while results are stored
            yield results
            if not self._backend.is_asynchronous and not self.cancellation_reason:
                if may_start_processes and self._should_start_processes(queue):
                    self._switch_to_processes()
                self._submit_tasks(queue, tracker)
            if not tracker or time.monotonic() > deadline:
                return
            results = self._collect_results(queue, tracker)

    def _submit_tasks(self, queue: JobQueue, tracker: _Tracker) -> None:
        """Submit a task from `queue` for each free slot of the backend."""
        slot_count = self._backend.count_slots() if queue else 0
        for _ in range(slot_count - len(tracker)):
            task = queue.pop_task(self._cell_errors, slot_count)
            if not task.jobs:
                break
            # A retry starts with blocks of one replicate, in case a large block caused the timeout.
            seconds_per_cost_unit = math.inf if task.is_retry else queue.seconds_per_cost_unit
            jobs = [
                job._replace(
                    replicate_seconds=seconds_per_cost_unit * estimate_replicate_cost(job.cell),
                    truths=self._truth_caches.get(job.cell.key),
                    records_checks=bool(self._stored_work and self._stored_work.needs_checks(job)),
                )
                for job in task.jobs
            ]
            seconds_per_worker = queue.remaining_cost * queue.seconds_per_cost_unit / slot_count
            is_remote = self._options.dask_address is not None
            tracker.submit_task(
                self._backend,
                self._monitor.build_task(jobs, is_remote=is_remote, seconds_per_worker=seconds_per_worker),
                is_retry=task.is_retry,
                job_count=len(jobs),
                max_replicate_seconds=self._max_replicate_seconds,
            )

    def _collect_results(self, queue: JobQueue, tracker: _Tracker) -> list[TaskResult]:
        """Poll `tracker`, update `queue` and the cell errors, and return the results of the successful tasks."""
        results = []
        for (jobs, _, _), outcome in tracker.collect_outcomes(_POLL_INTERVAL_SECONDS):
            match outcome:
                case RetryableCrash():
                    queue.retry_jobs(jobs)
                case TaskFailure(message=message):
                    self._cell_errors |= {job.cell.key: message for job in jobs}
                    queue.record_completion(jobs, unfinished_jobs=[], seconds=None, job_count=0)
                case _ if result := self._accept_result(outcome):
                    self._record_result(jobs, result, queue)
                    results.append(result)
                case _:
                    queue.record_completion(jobs, unfinished_jobs=jobs, seconds=None, job_count=0)
        return results

    def _record_result(self, jobs: list[Job], result: TaskResult, queue: JobQueue) -> None:
        self._cell_errors |= result.errors
        self._truth_caches |= result.truths
        queue.record_completion(
            jobs,
            unfinished_jobs=result.unfinished,
            seconds=None if result.errors else result.seconds,
            job_count=len(result.records) // len(jobs[0].tracks),
        )
        self._compile_hint.record_result(jobs, result, queue)
        if result.records:
            replicate_count = sum(record.stop - record.start for record in result.records)
            self._max_replicate_seconds = max(self._max_replicate_seconds, result.seconds / replicate_count)

    def _should_start_processes(self, queue: JobQueue) -> bool:
        return (
            self._is_picklable
            and queue.remaining_cost < queue.total_cost  # the speed has been measured on a real task
            and queue.remaining_cost * queue.seconds_per_cost_unit > _MIN_SECONDS_FOR_PROCESSES
            and self._options.count_local_workers() > 1
        )

    def _switch_to_processes(self) -> None:
        backend = ProcessBackend(self._options.count_local_workers())
        try:
            self._load_study(backend)
        except (pickle.PicklingError, TypeError) as error:
            self._options.notify(f"Running on one core, because the study's functions cannot be pickled: {error}")
            self._is_picklable = False
        else:
            self._backend = backend


def _create_local_backend(study: Study, options: ExecutionOptions) -> Backend:
    if study.resolver.snapshot.files:
        # The user's files run in separate processes, so that a crash or a timeout fails only one cell.
        return ProcessBackend(options.count_local_workers())
    return InProcessBackend()


@contextlib.contextmanager
def open_scheduler(
    study: Study,
    options: ExecutionOptions,
    report_progress: ProgressCallback = lambda completed_cost, total_cost: None,
    output_directory: Path | None = None,
) -> Iterator[Scheduler]:
    """Run the preflight of `study`, and yield a scheduler for `output_directory`. Release the workers on exit.

    Raises:
        CancelledError: If the run is cancelled during the preflight.
    """
    with contextlib.ExitStack() as stack:
        local_backend = stack.enter_context(contextlib.closing(_create_local_backend(study, options)))
        backend = local_backend
        if options.dask_address:
            backend = stack.enter_context(contextlib.closing(DaskBackend(options.dask_address)))
        # The preflight is always local, so that workers are compared with the files and libraries of this machine.
        resolved_study = resolve_study(study, local_backend, options, CheckStore(output_directory))
        if backend is not local_backend:
            local_backend.close()
            if not backend.has_workers():
                options.notify(f"Waiting for a worker to join the Dask scheduler at {options.dask_address}.")
        yield stack.enter_context(contextlib.closing(Scheduler(resolved_study, backend, options, report_progress)))

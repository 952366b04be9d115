"""A worker's side of verification: recompute check values, alone or before and after the jobs of a task."""

import os
import socket
from collections.abc import Mapping
from typing import NamedTuple

from mcstudy.evaluation.evaluator import suppress_warnings
from mcstudy.simulation.check_values import CellChecks, compute_checks, find_differing_fields
from mcstudy.simulation.worker import Job, TaskResult, Worker
from mcstudy.study.grid import Cell

MAX_CHECK_SHARE = 0.03  # of a worker's time


class CheckRequest(NamedTuple):
    """The `expected` check values of `cell`, and the approximate time in which they can be recomputed."""

    cell: Cell
    expected: CellChecks
    seconds: float = 0.0


class Mismatch(NamedTuple):
    """A field of a method's check values that did not reproduce."""

    cell: Cell
    method_index: int
    field_name: str


class MonitoredJobs(NamedTuple):
    """The argument of `run_monitored_jobs`. A worker is compared with `reference`, unless that is None."""

    jobs: list[Job]
    reference: CheckRequest | None = None
    must_check_first: bool = False


class MonitoredResult(NamedTuple):
    """The outcome of `run_monitored_jobs`.

    Attributes:
        result: The result of the jobs, or None if there are `mismatches`.
        mismatches: The differences from the reference.
        has_unverified_results: Whether the worker has returned results since its last successful check.
        opened_files: The state of each data file that the task or the import of user code opened, by path.
        process_name: The worker's host and process ID.
        working_directory: The worker's current directory.
    """

    result: TaskResult | None
    mismatches: list[Mismatch]
    has_unverified_results: bool
    opened_files: Mapping[str, str]
    process_name: str
    working_directory: str


def get_process_name() -> str:
    """Identify this process among those of a cluster."""
    return f"process {os.getpid()} on {socket.gethostname()}"


def _recompute_request(worker: Worker, request: CheckRequest) -> list[Mismatch]:
    simulator = worker.get_simulator(request.cell)
    indices_by_range: dict[tuple[int, int], list[int]] = {}
    for method_index, expected in request.expected.items():
        indices_by_range.setdefault((expected.start, expected.replicate_count), []).append(method_index)
    mismatches = []
    for (start, count), method_indices in indices_by_range.items():
        for method_index, actual in compute_checks(simulator, method_indices, start, count).items():
            expected = request.expected[method_index]
            if names := find_differing_fields(expected.drop_extras(), actual.drop_extras()):
                mismatches.append(Mismatch(request.cell, method_index, names[0]))
            elif names := [name for name in find_differing_fields(expected, actual) if name in expected.field_names]:
                # An extra that also differs between two calls, such as a memory reading, shows nothing.
                repeated = compute_checks(simulator, [method_index], start, count)[method_index]
                volatile_names = find_differing_fields(actual, repeated)
                stable_names = [name for name in names if name not in volatile_names]
                mismatches += [Mismatch(request.cell, method_index, name) for name in stable_names[:1]]
    return mismatches


def find_mismatches(worker: Worker, requests: list[CheckRequest]) -> list[Mismatch]:
    """Recompute the check values of `requests`, and return the first difference of each method in each cell."""
    with suppress_warnings():
        return [*_recompute_request(worker, request) for request in requests]


def run_monitored_jobs(worker: Worker, task: MonitoredJobs) -> MonitoredResult:
    """Run the jobs of `task`, and compare the worker with the reference as often as MAX_CHECK_SHARE allows."""
    reference = task.reference
    result = None
    mismatches = []
    with worker.watch_files() as opened_files:
        if reference and task.must_check_first and reference.cell.key not in worker.verified_cell_keys:
            mismatches = find_mismatches(worker, [reference])
        if not mismatches:
            result = worker.run_jobs(task.jobs)
        if reference and result:
            worker.verified_cell_keys.add(reference.cell.key)
            unverified_seconds = worker.unverified_seconds + result.seconds
            if reference.seconds > MAX_CHECK_SHARE * unverified_seconds:
                worker.unverified_seconds = unverified_seconds
            elif mismatches := find_mismatches(worker, [reference]):
                result = None
            else:
                worker.unverified_seconds = 0.0
    return MonitoredResult(
        result=result,
        mismatches=mismatches,
        has_unverified_results=worker.unverified_seconds > 0,
        opened_files=opened_files,
        process_name=get_process_name(),
        working_directory=os.getcwd(),
    )

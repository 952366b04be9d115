"""Check, while a run proceeds, that each worker reads the same files and computes the same results as the preflight."""

import itertools
from pathlib import Path
from typing import NamedTuple

from mcstudy.execution.evidence import UNWATCHED_INPUTS, get_file_name
from mcstudy.execution.resolved_study import ResolvedStudy
from mcstudy.simulation.slow_probes import SLOW_REPLICATE_SECONDS
from mcstudy.simulation.verification import MAX_CHECK_SHARE, MonitoredJobs, MonitoredResult
from mcstudy.simulation.worker import Job
from mcstudy.study.user_code.file_tracking import MODIFIED, WRITTEN, hash_file


class Divergence(NamedTuple):
    """A worker's `cause` for rejection, and the methods for which its earlier results may be affected."""

    cause: str
    suspect_method_indices: set[int]


class RunMonitor:
    """Compares workers with the preflight of `resolved_study`."""

    def __init__(self, resolved_study: ResolvedStudy) -> None:
        self._new_file_hashes: dict[str, str] = {}
        self._study = resolved_study.study
        self._methods = resolved_study.spec.configured_methods
        self._file_hashes = dict(resolved_study.preflight.file_hashes)
        self._references = {
            key: reference._replace(expected={i: check.drop_extras() for i, check in reference.expected.items()})
            for key, reference in resolved_study.preflight.references.items()
        }
        self._rotation = itertools.cycle(self._references.values())
        self._unverified_processes: set[str] = set()
        self._total_seconds = 0.0

    def build_task(self, jobs: list[Job], *, is_remote: bool, seconds_per_worker: float) -> MonitoredJobs:
        """Attach a reference to `jobs`.

        Args:
            jobs: The jobs of one task.
            is_remote: Whether the worker has an environment of its own, and so is checked first at any cost.
            seconds_per_worker: The estimated duration of the remaining work.
        """
        if not self._references:
            return MonitoredJobs(jobs)
        reference = self._references.get(jobs[-1].cell.key) or next(self._rotation)
        is_affordable = reference.seconds < max(SLOW_REPLICATE_SECONDS, MAX_CHECK_SHARE * seconds_per_worker)
        return MonitoredJobs(jobs, reference, must_check_first=is_remote or is_affordable)

    def build_final_task(self) -> MonitoredJobs | None:
        """Return a task with only a check, if some results were not followed by one and its cost is small."""
        if not self._unverified_processes:
            return None
        reference = min(self._references.values(), key=lambda reference: reference.seconds)
        if reference.seconds > max(SLOW_REPLICATE_SECONDS, MAX_CHECK_SHARE * self._total_seconds):
            return None
        return MonitoredJobs([], reference._replace(seconds=0.0))

    def inspect_result(self, outcome: MonitoredResult, *, is_final: bool = False) -> Divergence | None:
        """Return the reason to discard `outcome`, or None. The final check stands for every worker."""
        if changed_path := self._find_changed_file(outcome):
            # Files are checked after every task, so earlier results are unaffected.
            name = get_file_name(changed_path, self._study.base_directory)
            return Divergence(f"the data file {name} is not as it was when the run began", set())
        if outcome.mismatches:
            cell, method_index, field_name = outcome.mismatches[0]
            is_suspect = is_final or outcome.process_name in self._unverified_processes
            return Divergence(
                f"for the method {self._methods[method_index].label}, the {field_name} in "
                f"{self._study.describe_cell(cell)} is not as it was when the run began. "
                f"The cause may be {UNWATCHED_INPUTS}, or state that the code keeps between calls",
                {mismatch.method_index for mismatch in outcome.mismatches if is_suspect},
            )
        self._total_seconds += outcome.result.seconds if outcome.result else 0.0
        if outcome.has_unverified_results:
            self._unverified_processes.add(outcome.process_name)
        else:
            self._unverified_processes.discard(outcome.process_name)
        return None

    def pop_new_file_hashes(self) -> dict[str, str]:
        """Return the hashes, by path, of the files that have first been read since the last call."""
        hashes, self._new_file_hashes = self._new_file_hashes, {}
        return hashes

    def _find_local_path(self, path: str, worker_directory: str) -> str:
        """Map a worker's copy of a file, opened by a relative name, to the file that the preflight read."""
        if path not in self._file_hashes and Path(path).is_relative_to(worker_directory):
            local_path = str(Path.cwd() / Path(path).relative_to(worker_directory))
            if local_path in self._file_hashes:
                return local_path
        return path

    def _find_changed_file(self, outcome: MonitoredResult) -> str | None:
        for worker_path, state in outcome.opened_files.items():
            path = self._find_local_path(worker_path, outcome.working_directory)
            if path in self._file_hashes:
                if state == WRITTEN:
                    self._file_hashes[path] = WRITTEN
                elif self._file_hashes[path] not in (state, WRITTEN):
                    return path
            elif state not in (WRITTEN, MODIFIED) and (local_hash := hash_file(path)):
                if local_hash != state:
                    return path
                self._file_hashes[path] = self._new_file_hashes[path] = state
        return None

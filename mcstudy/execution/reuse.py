"""Verify stored work before it is reused, and store the evidence with which a later run verifies new work."""

import dataclasses
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence

from mcstudy.execution import evidence
from mcstudy.execution.job_queue import ReplicateRequest
from mcstudy.execution.options import ExecutionOptions
from mcstudy.execution.resolved_study import ResolvedStudy, StaleWorkError
from mcstudy.scoring.tallies import Track
from mcstudy.simulation.check_values import CellChecks, CheckValues, find_differing_fields
from mcstudy.simulation.preflight import select_representative_cells
from mcstudy.simulation.truth_cache import SimulatedTruths, encode_truths
from mcstudy.simulation.verification import MAX_CHECK_SHARE, CheckRequest, Mismatch
from mcstudy.simulation.worker import Job, TaskFailure, TaskResult
from mcstudy.storage.check_store import Entry
from mcstudy.storage.parts import PartStore
from mcstudy.storage.ranges import StoredRange
from mcstudy.study.grid import Cell

type CheckRunner = Callable[[list[list[CheckRequest]]], Sequence[list[Mismatch] | TaskFailure]]

_MAX_BUILT_IN_CHECK_CELLS = 16  # in one run; built-in results change only with a library, and then in most cells
_NEGLIGIBLE_SECONDS = 0.003
_CHECK_TASK_SECONDS = 0.5


def retry_without_stale_work[Result](action: Callable[[ExecutionOptions], Result], options: ExecutionOptions) -> Result:
    """Return `action(options)`, and call it again without each track that it finds to be stale."""
    while True:
        try:
            return action(options)
        except StaleWorkError as error:
            options = dataclasses.replace(options, stale_causes={**options.stale_causes, **error.causes})


def _list_method_indices(tracks: Iterable[Track]) -> list[int]:
    indices = {*(track.method_index, track.reference_index) for track in tracks}
    return sorted(index for index in indices if index is not None)


class StoredWork:
    """The work of `resolved_study` in `store`.

    Args:
        resolved_study: The study, with its check store.
        store: The tallies. Evidence is written before each part, so that no stored tally lacks it.
        run_checks: Runs `find_mismatches` on each list of requests.
    """

    def __init__(self, resolved_study: ResolvedStudy, store: PartStore, run_checks: CheckRunner) -> None:
        self.store = store
        self._resolved_study = resolved_study
        self._checks = resolved_study.check_store
        self._run_checks = run_checks
        self._keys = [generation.key for generation in resolved_study.generations]
        self._verified: set[tuple[str, int]] = set()  # of (cell key, method index)
        self._confirmed_indices: set[int] = set()  # of the methods that have reproduced a stored check
        self._built_in_cell_keys: set[str] = set()
        self._requests: dict[tuple[str, str], tuple[int, int]] = {}  # (start, stop) by cell and track key
        self._computed_count = 0
        self._is_started = False
        # Another process may have stored parts, after their evidence, since the generations were selected.
        self._checks.load_entries()
        self._was_registered = [bool(self._checks.get_entries("version", key)) for key in self._keys]
        has_tallies = store.has_tracks({track.key for track in resolved_study.tracks})
        self._is_empty = not (has_tallies or any(self._was_registered))
        self._has_version_changes = [
            bool(evidence.list_version_changes(self._checks, key, resolved_study.versions)) for key in self._keys
        ]
        store.before_flush = self._checks.flush_entries

    def verify_requests(self, requests: Iterable[ReplicateRequest]) -> None:
        """Recompute the stored check values in the cells of `requests`, unless that has been done.

        Raises:
            StaleWorkError: If they do not reproduce, or if stored tallies have none.
            CancelledError: If the run is cancelled first.
        """
        if self._is_empty:
            return
        check_requests = []
        unconfirmed_indices = set()
        for request in requests:
            expected = {}
            for index in _list_method_indices(request.tracks or self._resolved_study.tracks):
                is_built_in = index not in self._resolved_study.user_method_indices
                if is_built_in and self._was_registered[index] and not self._has_version_changes[index]:
                    continue
                if check := self._find_unverified_check(request.cell, index):
                    expected[index] = check
                elif is_built_in and self._count_stored(request.cell, index):
                    unconfirmed_indices.add(index)
            if expected:
                check_requests.append(self._build_check_request(request.cell, expected))
        self._recompute_checks(check_requests)
        if unconfirmed_indices := unconfirmed_indices - self._confirmed_indices:
            cause = "no check values show that the current libraries reproduce it"
            raise StaleWorkError({self._keys[index]: cause for index in unconfirmed_indices})

    def begin_requests(self, requests: Sequence[ReplicateRequest]) -> None:
        """Verify the work that `requests` would reuse. The first call also stores the results of the preflight."""
        self.verify_requests(requests)
        if not self._is_started:
            self._is_started = True
            self._store_preflight()
        if requests and (count := _MAX_BUILT_IN_CHECK_CELLS - len(self._built_in_cell_keys)) > 0:
            selected_cells = select_representative_cells([request.cell for request in requests], count)
            self._built_in_cell_keys.update(cell.key for cell in selected_cells)
        if self._is_empty:
            return
        for request in requests:
            for track in request.tracks or self._resolved_study.tracks:
                if track.reference_index is None:
                    _, stop = self._requests.get((request.cell.key, track.key), (0, 0))
                    self._requests[request.cell.key, track.key] = request.start, max(stop, request.stop)

    def needs_checks(self, job: Job) -> bool:
        """Return whether the worker should return the check values of `job`."""
        user_indices = self._resolved_study.user_method_indices
        is_selected = job.cell.key in self._built_in_cell_keys
        if not (self._checks.is_persistent and (is_selected or user_indices)):
            return False
        indices = (index for index in _list_method_indices(job.tracks) if is_selected or index in user_indices)
        return any(job.cell.key not in self._checks.get_entries("check", self._keys[index]) for index in indices)

    def record_result(self, result: TaskResult) -> None:
        """Add the evidence and the simulated true values in `result`. Call this before its records are stored."""
        for cell_key, checks in result.checks.items():
            self._add_checks(cell_key, checks)
        for truths in result.truths.values():
            self._add_truths(truths)
        self._computed_count += sum(
            record.stop - record.start for record in result.records if (record.cell, record.track) in self._requests
        )

    def record_files(self, hashes: Mapping[str, str]) -> None:
        """Record that user code read the files in `hashes`, which is keyed by path."""
        resolved_study = self._resolved_study
        keys = [self._keys[index] for index in resolved_study.user_method_indices]
        if not resolved_study.spec.has_pure_truths:
            keys.append(resolved_study.truth_generation.key)
        for path, file_hash in hashes.items():
            name = evidence.get_file_name(path, resolved_study.study.base_directory)
            for key in keys:
                self._checks.add_entry(Entry("file", key, name, file_hash))

    def revoke_methods(self, method_indices: Iterable[int]) -> None:
        """Mark all the tallies that involve `method_indices` as unusable."""
        for index in method_indices:
            for track in self._resolved_study.tracks:
                if index in (track.method_index, track.reference_index):
                    self._checks.add_entry(Entry("revocation", track.key))
        self._checks.flush_entries()

    def describe_reuse(self) -> str | None:
        """Say how many of the requested replicates were stored before this run, or return None if none were."""
        requested_count = sum(stop - start for start, stop in self._requests.values())
        stored_count = sum(
            stored.replicate_count
            for keys, bounds in self._requests.items()
            for stored in self.store.find_cover(*keys, *bounds)
        )
        if (reused_count := stored_count - self._computed_count) <= 0:
            return None
        return (
            f"Reused {100 * reused_count // requested_count}% of the work: "
            f"{reused_count:,} of {requested_count:,} replicates, counted for each method."
        )

    def _list_ranges(self, cell_key: str, track_key: str) -> list[StoredRange]:
        return self.store.find_cover(cell_key, track_key, 0, sys.maxsize)

    def _count_stored(self, cell: Cell, method_index: int) -> int:
        """Return the most replicates of `cell` that are stored in a track that involves the method."""
        return max(
            sum(stored.replicate_count for stored in self._list_ranges(cell.key, track.key))
            for track in self._resolved_study.tracks
            if method_index in (track.method_index, track.reference_index)
        )

    def _find_unverified_check(self, cell: Cell, index: int) -> CheckValues | None:
        """Return the stored check values of a method in `cell` that must be recomputed, and mark them as verified."""
        if (cell.key, index) in self._verified:
            return None
        self._verified.add((cell.key, index))
        key = self._keys[index]
        checks = evidence.read_checks(self._checks, key, cell.key)
        stored_count = self._count_stored(cell, index)
        if not checks:
            if stored_count and index in self._resolved_study.user_method_indices:
                raise StaleWorkError({key: "its check values are missing"})
            return None
        if evidence.has_conflict(checks):
            raise StaleWorkError({key: "the processes that computed it disagreed"})
        stored = checks[0]
        reference = self._resolved_study.preflight.references.get(cell.key)
        is_computed = reference and index in reference.expected and stored.start == 0
        if reference and is_computed and not find_differing_fields(stored, reference.expected[index]):
            return None
        affordable_count = max(MAX_CHECK_SHARE * stored_count, _NEGLIGIBLE_SECONDS / self._replicate_seconds, 1)
        return stored._replace(values=stored.values[:, : int(affordable_count)])

    @property
    def _replicate_seconds(self) -> float:
        return max(1e-6, *self._resolved_study.preflight.replicate_seconds.values())

    def _build_check_request(self, cell: Cell, expected: CellChecks) -> CheckRequest:
        count = max(check.replicate_count for check in expected.values())
        return CheckRequest(cell, expected, seconds=_NEGLIGIBLE_SECONDS + count * self._replicate_seconds)

    def _recompute_checks(self, requests: list[CheckRequest]) -> None:
        if not requests:
            return
        batch_size = math.ceil(_CHECK_TASK_SECONDS / max(request.seconds for request in requests))
        batches = [list(batch) for batch in itertools.batched(requests, batch_size, strict=False)]
        causes: dict[str, str] = {}
        for batch, outcome in zip(batches, self._run_checks(batches), strict=True):
            indices = {*request.expected for request in batch}
            if isinstance(outcome, TaskFailure):
                causes |= {self._keys[index]: "recomputing its check values failed" for index in indices}
                continue
            self._confirmed_indices |= indices
            for cell, index, field_name in outcome:
                cause = self._resolved_study.describe_mismatch(self._keys[index], cell, field_name)
                causes.setdefault(self._keys[index], cause)
        if causes:
            raise StaleWorkError(causes)

    def _add_checks(self, cell_key: str, checks: CellChecks) -> None:
        for index, check in checks.items():
            if cell_key not in self._checks.get_entries("check", self._keys[index]):
                self._checks.add_entry(evidence.encode_check(self._keys[index], cell_key, check))
                self._verified.add((cell_key, index))

    def _add_truths(self, truths: SimulatedTruths) -> None:
        key = self._resolved_study.truth_generation.key
        for name, values in encode_truths(truths).items():
            if name not in self._checks.get_entries("truth", key):
                evidence.register_generation(self._checks, self._resolved_study.truth_generation)
                self._checks.add_entry(Entry("truth", key, name, values=values))

    def _store_preflight(self) -> None:
        resolved_study = self._resolved_study
        preflight = resolved_study.preflight
        self.verify_requests(ReplicateRequest(reference.cell, stop=1) for reference in preflight.references.values())
        for generation in resolved_study.generations:
            evidence.register_generation(self._checks, generation)
            for name, version in resolved_study.versions.items():
                self._checks.add_entry(Entry("version", generation.key, name, version))
        for entry in resolved_study.list_preflight_entries():
            self._checks.add_entry(entry)
        for cell_key, reference in preflight.references.items():
            self._add_checks(cell_key, reference.expected)
        for truths in preflight.truths.values():
            self._add_truths(truths)
        self.record_files(preflight.file_hashes)
        records = [
            record
            for record in resolved_study.list_preflight_records()
            if not any(stored.start <= record.start < stored.stop for stored in self._list_ranges(*record[:2]))
        ]
        self._computed_count += sum(record.track in self._keys for record in records)
        self.store.add_records(records)
        self.store.flush_records()
        self._checks.flush_entries()

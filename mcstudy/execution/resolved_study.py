"""Run a study's preflight on a backend, and select the stored work that agrees with its findings."""

import contextlib
import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass

from mcstudy.errors import InputError, RunError
from mcstudy.execution import evidence
from mcstudy.execution.backends import Backend
from mcstudy.execution.evidence import Generation
from mcstudy.execution.options import ExecutionOptions
from mcstudy.execution.probe_runner import run_probes
from mcstudy.execution.worker_process import Step
from mcstudy.hashing import compute_digest, to_canonical
from mcstudy.scoring.tallies import TallyRecord, Track
from mcstudy.simulation.check_values import find_differing_fields
from mcstudy.simulation.preflight import PreflightHints, PreflightResult, run_preflight
from mcstudy.simulation.track_keys import build_tracks, compute_base_keys
from mcstudy.simulation.worker import TaskFailure
from mcstudy.storage.check_store import CheckStore, Entry
from mcstudy.study.grid import Cell
from mcstudy.study.specification import SimulationSpec
from mcstudy.study.study import Study
from mcstudy.study.user_code.fingerprints import get_versions
from mcstudy.study.user_code.libraries import find_library_versions

_MAX_CONCURRENT_PROBES = 2
_RECOMPUTE_CAUSE = "--recompute"


class StaleWorkError(Exception):
    """Stored work failed verification. `causes` has the reason for each method's track key."""

    def __init__(self, causes: Mapping[str, str]) -> None:
        super().__init__(causes)
        self.causes = causes


@dataclass(frozen=True)
class ResolvedStudy:
    """A study whose methods, estimands and tracks are known.

    Attributes:
        study: The study as it was read.
        preflight: The findings of the preflight.
        options: The options, which may rule out stored work.
        check_store: The evidence in the output directory.
        truth_generation: The generation of the stored true values.
    """

    study: Study
    preflight: PreflightResult
    options: ExecutionOptions
    check_store: CheckStore
    truth_generation: Generation

    @property
    def spec(self) -> SimulationSpec:
        """The specification that the preflight resolved, which supersedes `study.spec`."""
        return self.preflight.spec

    @functools.cached_property
    def method_fingerprints(self) -> dict[str, str]:
        """The fingerprint of each method's code, by label."""
        resolver = self.study.resolver
        return {method.label: resolver.compute_fingerprint(method.method) for method in self.spec.configured_methods}

    @functools.cached_property
    def user_method_indices(self) -> frozenset[int]:
        """The methods whose tallies depend on user code."""
        return frozenset(self.spec.list_user_method_indices())

    @functools.cached_property
    def library_versions(self) -> dict[str, str]:
        """The versions of the libraries that user code imports."""
        return find_library_versions(self.study.resolver.snapshot, self.spec.declarations)

    @functools.cached_property
    def versions(self) -> dict[str, str]:
        """The versions of all the libraries that check values may depend on."""
        return {name: get_versions()[name] for name in ("numpy", "scipy", "numba")} | self.library_versions

    @functools.cached_property
    def generations(self) -> list[Generation]:
        """The generation of each method's track."""
        # Studies of different designs in one directory have separate generations.
        base_keys = [
            compute_digest(key, self.study.grid_fingerprint, self.spec.design.name)
            for key in compute_base_keys(self.study, self.spec, self.method_fingerprints)
        ]
        return [
            evidence.select_generation(self.check_store, key, functools.partial(self._find_stale_cause, index))
            for index, key in enumerate(base_keys)
        ]

    @functools.cached_property
    def tracks(self) -> tuple[Track, ...]:
        """One track for each configured method, in order, followed by the tracks of the comparisons."""
        return build_tracks(self.spec, [generation.key for generation in self.generations], self.study.reference)

    def list_preflight_records(self) -> list[TallyRecord]:
        """Return the tallies that the preflight computed, under the keys of `tracks`."""
        labels = [method.label for method in self.spec.configured_methods]
        provisional_tracks = build_tracks(self.spec, labels, self.study.reference)
        keys = {old.key: new.key for old, new in zip(provisional_tracks, self.tracks, strict=True)}
        return [record._replace(track=keys[record.track]) for record in self.preflight.records]

    def list_preflight_entries(self) -> list[Entry]:
        """Return the entries from which a later run builds its `PreflightHints`."""
        entries = []
        if not self.spec.design.is_pure:
            is_slow = self.spec.max_truth_replicates is not None
            entries.append(Entry("preflight", self.study.grid_fingerprint, "slow design", json.dumps(is_slow)))
        if self.preflight.is_slow:
            text = json.dumps(self.preflight.slow_estimands)
            entries.append(Entry("preflight", _compute_preflight_key(self.study), "estimands", text))
        return entries

    def describe_mismatch(self, track_key: str, cell: Cell, field_name: str) -> str:
        """Describe a check value of `track_key` that did not reproduce, with its cause if that is known."""
        symptom = f"the {field_name} in {self.study.describe_cell(cell)} does not reproduce"
        if changes := evidence.list_version_changes(self.check_store, track_key, self.versions):
            return f"{symptom}, after the version changed of {', '.join(changes)}"
        if self.spec.max_truth_replicates and field_name.startswith("true value"):
            return f"{symptom}. A slow design's true values are simulated again after a large change in `replicates`"
        return f"{symptom}. The cause may be {evidence.UNWATCHED_INPUTS}"

    def describe_stale_work(self) -> list[str]:
        """Return a message for each distinct reason that stored work is not reused."""
        labels_by_cause: dict[str, list[str]] = {}
        for method, generation in zip(self.spec.configured_methods, self.generations, strict=True):
            if generation.stale_cause not in (None, _RECOMPUTE_CAUSE):
                labels_by_cause.setdefault(str(generation.stale_cause), []).append(method.label)
        return [
            f"The stored work of {', '.join(labels)} is set aside and recomputed, because {cause}."
            for cause, labels in labels_by_cause.items()
        ]

    def _find_stale_cause(self, method_index: int, track_key: str) -> str | None:
        """Return a reason against reusing `track_key` that needs no further replicate, or None."""
        store = self.check_store
        if self.options.recompute and store.get_entries("version", track_key):
            return _RECOMPUTE_CAUSE
        if store.get_entries("revocation", track_key):
            return "an input changed while it was being computed"
        if cause := evidence.describe_changed_files(store, track_key, self.study.base_directory):
            return cause
        for cell, expected, _ in self.preflight.references.values():
            for stored in evidence.read_checks(store, track_key, cell.key) if method_index in expected else ():
                current = expected[method_index].drop_extras()
                if stored.start == 0 and (names := find_differing_fields(stored.drop_extras(), current)):
                    return self.describe_mismatch(track_key, cell, names[0])
        return self.options.stale_causes.get(track_key)


def _compute_preflight_key(study: Study) -> str:
    """Hash what determines the estimands that the methods of `study` return."""
    methods = [
        (configured.label, study.resolver.compute_fingerprint(configured.method), to_canonical(configured.options))
        for configured in study.spec.configured_methods
    ]
    return compute_digest(methods, study.spec.requested_estimands, [cell.key for cell in study.cells])


def _select_truth_generation(study: Study, store: CheckStore, options: ExecutionOptions) -> Generation:
    def find_stale_cause(key: str) -> str | None:
        if options.recompute and store.get_entries("truth", key):
            return _RECOMPUTE_CAUSE
        return evidence.describe_changed_files(store, key, study.base_directory)

    user_estimands = [estimand for estimand in study.spec.estimands if not estimand.is_versioned]
    fingerprints = [study.resolver.compute_fingerprint(estimand) for estimand in user_estimands]
    base_key = compute_digest("truths", study.grid_fingerprint, fingerprints, get_versions())
    return evidence.select_generation(store, base_key, find_stale_cause)


def _read_hints(study: Study, store: CheckStore, truth_key: str) -> PreflightHints:
    truths = {name: entries[0].values for name, entries in store.get_entries("truth", truth_key).items()}
    if study.spec.is_pure:
        return PreflightHints(truths)

    def read_value(key: str, name: str) -> str:
        return min((entry.text for entry in store.get_entries("preflight", key).get(name, ())), default="null")

    return PreflightHints(
        truths=truths,
        is_design_slow=json.loads(read_value(study.grid_fingerprint, "slow design")),
        slow_estimands=json.loads(read_value(_compute_preflight_key(study), "estimands")),
    )


def resolve_study(study: Study, backend: Backend, options: ExecutionOptions, store: CheckStore) -> ResolvedStudy:
    """Run the preflight of `study` on `backend`, and select its tracks by the evidence in `store`. Nothing is stored.

    Raises:
        CancelledError: If the run is cancelled first.
    """
    truth_generation = _select_truth_generation(study, store, options)
    hints = _read_hints(study, store, truth_generation.key)

    def run_with_hints(hints: PreflightHints) -> ResolvedStudy:
        preflight = run_preflight(study, functools.partial(_run_cell_probes, study, backend, options), hints)
        return ResolvedStudy(study, preflight, options, store, truth_generation)

    resolved_study = None
    if hints.slow_estimands is not None and not (options.recompute or options.stale_causes):
        with contextlib.suppress(InputError, RunError):
            resolved_study = run_with_hints(hints)
    # The short preflight stands only if the code still behaves as it did when the full one passed.
    if not resolved_study or any(generation.stale_cause for generation in resolved_study.generations):
        resolved_study = run_with_hints(hints._replace(slow_estimands=None))
    if not options.stale_causes:  # otherwise an earlier attempt has given these notices
        notes = [*(pilot.note for pilot in study.grid.pilots.values()), *study.spec.design.binding.notes]
        for notice in filter(None, [*notes, *resolved_study.spec.notices]):
            options.notify(notice)
    return resolved_study


def build_unresolved_study(study: Study, options: ExecutionOptions) -> ResolvedStudy:
    """Describe `study` as far as is possible when its preflight has been cancelled."""
    return ResolvedStudy(study, PreflightResult(spec=study.spec), options, CheckStore(None), Generation("", 0, None))


def _run_cell_probes[Result](
    study: Study,
    backend: Backend,
    options: ExecutionOptions,
    spec: SimulationSpec,
    probe: Step[Cell, Result],
    cells: list[Cell],
    max_replicate_seconds: float,
) -> list[Result | TaskFailure]:
    backend.load_study(spec, study.resolver.snapshot)
    return run_probes(
        backend,
        spec,
        options,
        probe,
        cells,
        max_replicate_seconds=max_replicate_seconds,
        max_concurrency=_MAX_CONCURRENT_PROBES,
    )

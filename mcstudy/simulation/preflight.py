"""The preflight: run a few replicates in a few cells, to resolve a study and to reject one that cannot succeed."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from mcstudy.errors import InputError, RunError
from mcstudy.kernels.sampling.streams import check_size
from mcstudy.scoring.optional_measures import SETTING_REQUIREMENTS
from mcstudy.scoring.tallies import TallyKey, TallyRecord
from mcstudy.simulation.preflight_probes import DiscoveryResult, ValidationResult, discover_cell, validate_cell
from mcstudy.simulation.slow_probes import SLOW_REPLICATE_SECONDS, is_design_slow
from mcstudy.simulation.spec_resolution import MethodAlwaysFailedError, resolve_spec
from mcstudy.simulation.track_keys import build_tracks
from mcstudy.simulation.truth import limit_truth_replicates
from mcstudy.simulation.truth_cache import SimulatedTruths, encode_truths
from mcstudy.simulation.verification import CheckRequest
from mcstudy.simulation.worker import TaskFailure, Worker, run_step
from mcstudy.study.grid import Cell
from mcstudy.study.specification import SimulationSpec
from mcstudy.study.study import Study
from mcstudy.study.user_code.file_tracking import MODIFIED, WRITTEN

__all__ = [
    "MethodAlwaysFailedError",
    "PreflightHints",
    "PreflightResult",
    "ProbeRunner",
    "resolve_spec_in_cell",
    "run_preflight",
    "run_probes_in_process",
    "select_representative_cells",
]

_CELL_COUNT = 6
_BUILT_IN_CELL_COUNT = 2
_GOLDEN_RATIO_FRACTION = 0.6180339887


class ProbeRunner(Protocol):
    """Runs a probe in some cells, possibly in other processes."""

    def __call__[T](
        self,
        spec: SimulationSpec,
        probe: Callable[[Worker, Cell], T],
        cells: list[Cell],
        max_replicate_seconds: float,
        /,
    ) -> Sequence[T | TaskFailure]:
        """Return the result of `probe` in each of `cells`, in order. The last argument scales the timeout."""
        ...


class PreflightHints(NamedTuple):
    """What an earlier run found, and need not be computed again.

    Attributes:
        truths: Simulated true values, as `encode_truths` returns them.
        is_design_slow: Whether the design's true values are simulated from fewer replicates; None if unknown.
        slow_estimands: For code that is slow and reproducible, the estimands that it returned, by method label.
    """

    truths: Mapping[str, bytes] = frozendict()
    is_design_slow: bool | None = None
    slow_estimands: Mapping[str, Sequence[str]] | None = None


@dataclass(frozen=True, kw_only=True)
class PreflightResult:
    """What the preflight determined.

    Attributes:
        spec: The specification, with every method and its estimands resolved.
        summary_keys: By method label, its rows of the summary, for cells that have no replicates yet.
        replicate_seconds: The time for one replicate, by the cell's `values_per_replicate`.
        max_sample_size: The most values that one replicate had.
        file_hashes: The hash of each file that user code read, by path.
        references: By cell key, the check values of user code, with which workers are compared.
        records: The tallies of slow code. Their tracks are those that `build_tracks` derives from the method labels.
        slow_estimands: As in `PreflightHints`.
        truths: The simulated true values, by cell key.
        cell_errors: By cell key, the reason that a cell could not be run.
    """

    spec: SimulationSpec
    summary_keys: Mapping[str, tuple[TallyKey, ...]] = frozendict()
    replicate_seconds: Mapping[int, float] = frozendict()
    max_sample_size: int = 0
    file_hashes: Mapping[str, str] = frozendict()
    references: Mapping[str, CheckRequest] = frozendict()
    records: tuple[TallyRecord, ...] = ()
    slow_estimands: Mapping[str, Sequence[str]] | None = None
    truths: Mapping[str, SimulatedTruths] = frozendict()
    cell_errors: Mapping[str, str] = frozendict()

    @property
    def is_slow(self) -> bool:
        """Whether a replicate of user code is so slow that the preflight ran as few as it could."""
        return self.slow_estimands is not None


def run_probes_in_process[T](
    spec: SimulationSpec, probe: Callable[[Worker, Cell], T], cells: list[Cell], _max_replicate_seconds: float, /
) -> list[T | TaskFailure]:
    """Run `probe` in each of `cells`, in this process and without a timeout."""
    worker = Worker(spec)
    return [run_step(probe, worker, cell) for cell in cells]


class _ProbeSession:
    """Runs probes and records the cells in which they fail, which later probes skip."""

    def __init__(self, study: Study, run_probes: ProbeRunner) -> None:
        self._study = study
        self._run_probes = run_probes
        self._max_replicate_seconds = 0.0
        self.cell_errors: dict[str, str] = {}

    def run_probe[T](self, spec: SimulationSpec, probe: Callable[[Worker, Cell], T], cells: list[Cell]) -> dict[str, T]:
        """Return the successful results by cell key."""
        cells = [cell for cell in cells if cell.key not in self.cell_errors]
        results = {}
        outcomes = self._run_probes(spec, probe, cells, self._max_replicate_seconds) if cells else []
        for cell, result in zip(cells, outcomes, strict=True):
            if isinstance(result, TaskFailure):
                self.cell_errors[cell.key] = result.message
            else:
                results[cell.key] = result
        return results

    def discover_cells(self, spec: SimulationSpec, *, is_slow: bool) -> list[DiscoveryResult]:
        """Run `discover_cell` in the preflight's cells, or in fewer once it proves to be slow."""
        results: dict[str, DiscoveryResult] = {}
        for batch_size in (None,) if spec.is_pure else (1, 1, None):
            cells = self._select_remaining_cells(results, is_slow=is_slow)
            results |= self.run_probe(spec, discover_cell, cells[:batch_size])
            self._max_replicate_seconds = max((result.replicate_seconds for result in results.values()), default=0.0)
            is_slow = is_slow or self._max_replicate_seconds > SLOW_REPLICATE_SECONDS
        return list(self._require_results(results).values())

    def validate_cells(self, spec: SimulationSpec, *, is_slow: bool) -> dict[str, ValidationResult]:
        """Run `validate_cell` likewise, and in further cells if a method has not yet succeeded."""
        labels = [method.label for method in spec.configured_methods]
        validate = functools.partial(validate_cell, tracks=build_tracks(spec, labels, self._study.reference))
        results: dict[str, ValidationResult] = {}
        for batch_size in (None,) if spec.is_pure else (1, None):
            cells = self._select_remaining_cells(results, is_slow=is_slow)
            results |= self.run_probe(spec, functools.partial(validate, is_slow=is_slow), cells[:batch_size])
            is_slow = any(result.records for result in results.values())
            self._max_replicate_seconds = max([self._max_replicate_seconds, *map(_sum_seconds, results.values())])
        self._require_results(results)
        if not all(_has_succeeded(label, list(results.values())) for label in labels):
            cells = [
                cell for cell in select_representative_cells(self._study.cells, _CELL_COUNT) if cell.key not in results
            ]
            results |= self.run_probe(spec, functools.partial(validate, is_slow=is_slow), cells)
        return results

    def _select_remaining_cells(self, results: Mapping[str, object], *, is_slow: bool) -> list[Cell]:
        cells = [cell for cell in self._preflight_cells if cell.key not in self.cell_errors]
        if is_slow:
            first_keys = {_get_structure(cell): cell.key for cell in reversed(cells)}.values()
            cells = [cell for cell in cells if cell.key in first_keys]
        return [cell for cell in cells if cell.key not in results]

    @functools.cached_property
    def _preflight_cells(self) -> list[Cell]:
        return _select_preflight_cells(self._study)

    def _require_results[T](self, results: dict[str, T]) -> dict[str, T]:
        if not results:
            first_error = next(iter(self.cell_errors.values()))
            raise RunError(f"The study could not be run in any cell of its preflight.\n{first_error}")
        return results


def _sum_seconds(result: ValidationResult) -> float:
    return sum(method.replicate_seconds for method in result.methods.values())


def _apply_hints(study: Study, session: _ProbeSession, hints: PreflightHints) -> SimulationSpec:
    """Return the spec of `study` with what `hints` give, and with a limit on the simulation of a slow design."""
    is_slow = hints.is_design_slow
    if is_slow is None and not study.spec.design.is_pure:
        is_slow = any(
            session.run_probe(study.spec, is_design_slow, select_representative_cells(study.cells, 1)).values()
        )
    estimands = hints.slow_estimands or {}
    return dataclasses.replace(
        study.spec,
        configured_methods=tuple(
            dataclasses.replace(method, estimands=tuple(estimands.get(method.label, method.estimands)))
            for method in study.spec.configured_methods
        ),
        stored_truths=hints.truths,
        max_truth_replicates=limit_truth_replicates(study.settings.replicates) if is_slow else None,
    )


def _collect_file_hashes(results: Sequence[DiscoveryResult | ValidationResult]) -> dict[str, str]:
    """Return the hash of each file that was only read. The first hash is kept, so that a later change is noticed."""
    states = [*result.opened_files.items() for result in reversed(results)]
    outputs = {path for path, state in states if state == WRITTEN}
    return {path: state for path, state in states if path not in outputs and state != MODIFIED}


def run_preflight(
    study: Study, run_probes: ProbeRunner = run_probes_in_process, hints: PreflightHints | None = None
) -> PreflightResult:
    """Discover what the methods of `study` return, then score a few replicates of each.

    Raises:
        InputError: If the study's settings do not fit its methods, or its code is not reproducible.
        RunError: If no cell can be run, or a method fails in every replicate.
    """
    hints = hints or PreflightHints()
    is_known_slow = hints.slow_estimands is not None
    session = _ProbeSession(study, run_probes)
    initial_spec = _apply_hints(study, session, hints)
    discoveries = session.discover_cells(initial_spec, is_slow=is_known_slow)
    spec = resolve_spec(initial_spec, discoveries, study.settings.methods is None, study.reference)

    validations = session.validate_cells(spec, is_slow=is_known_slow)
    results = list(validations.values())
    summary_keys = _collect_summary_keys(study, spec, results)
    _validate_scales(spec, results)
    _validate_settings_used(spec, results)
    max_sample_size = max(result.values_per_replicate for result in results)
    check_size(max_sample_size)

    records = tuple([*result.records for result in results])
    discovered = {
        label: list(dict.fromkeys([*discovery.returned[label] for discovery in discoveries]))
        for label in discoveries[0].returned
    }
    truths = {**encode_truths(result.truths) for result in results}
    return PreflightResult(
        spec=dataclasses.replace(spec, stored_truths={**spec.stored_truths, **truths}),
        summary_keys=frozendict(summary_keys),
        replicate_seconds=frozendict(
            {
                cell.values_per_replicate: _sum_seconds(validations[cell.key])
                for cell in study.cells
                if cell.key in validations
            }
        ),
        max_sample_size=max_sample_size,
        file_hashes=frozendict(_collect_file_hashes([*discoveries, *results])),
        references=frozendict({key: result.reference for key, result in validations.items() if result.reference}),
        records=records,
        slow_estimands=(hints.slow_estimands or discovered) if records else None,
        truths=frozendict({key: frozendict(result.truths) for key, result in validations.items()}),
        cell_errors=frozendict(session.cell_errors),
    )


def resolve_spec_in_cell(spec: SimulationSpec, cell: Cell, uses_default_methods: bool) -> SimulationSpec:
    """Resolve `spec` from one cell, in this process and without scoring any replicate."""
    return resolve_spec(spec, [discover_cell(Worker(spec), cell)], uses_default_methods, None)


def select_representative_cells(cells: list[Cell], count: int) -> list[Cell]:
    """Return up to `count` cells: the largest, the first, the last, and others at strides that follow no one axis."""
    strided_indices = [int(k * _GOLDEN_RATIO_FRACTION % 1 * len(cells)) for k in range(1, 4 * count)]
    largest = max(cells, key=lambda cell: cell.values_per_replicate)
    selected = [largest, cells[0], cells[-1], *(cells[index] for index in strided_indices)]
    return list({cell.key: cell for cell in selected}.values())[:count]


def _select_preflight_cells(study: Study) -> list[Cell]:
    cells = select_representative_cells(study.cells, _BUILT_IN_CELL_COUNT if study.spec.built_in else _CELL_COUNT)
    # Also one cell of each structure, because string and list parameters change the scales and the estimands.
    by_structure = {_get_structure(cell): cell for cell in reversed(study.cells)}
    cells += list(by_structure.values())[:_CELL_COUNT]
    return list({cell.key: cell for cell in cells}.values())


def _get_structure(cell: Cell) -> tuple[Any, ...]:
    """Return the cell's string and unset values, and the lengths of its lists."""
    return tuple(
        len(value) if isinstance(value, tuple) else value
        for value in cell.values.values()
        if value is None or isinstance(value, str | tuple)
    )


def _has_succeeded(label: str, results: Sequence[ValidationResult]) -> bool:
    return any(result.methods[label].succeeded for result in results)


def _collect_summary_keys(
    study: Study, spec: SimulationSpec, results: Sequence[ValidationResult]
) -> dict[str, tuple[TallyKey, ...]]:
    """Return each method's summary rows, rejecting a method that always fails or that applies to no cell."""
    summary_keys = {}
    for configured_method in spec.configured_methods:
        label = configured_method.label
        validations = [result.methods[label] for result in results]
        errors = [validation.error for validation in validations if validation.error is not None]
        if errors and not _has_succeeded(label, results):
            raise MethodAlwaysFailedError.from_reason(label, errors[0])
        keys = next((validation.summary_keys for validation in validations if validation.summary_keys), [])
        if not keys and study.settings.methods is not None:
            raise InputError(
                f"Method '{label}' returns {', '.join(configured_method.estimands)}, "
                f"none of which applies to this study's cells and scales of design '{spec.design.name}'."
            )
        summary_keys[label] = tuple(keys)
    return summary_keys


def _validate_settings_used(spec: SimulationSpec, results: Sequence[ValidationResult]) -> None:
    validations = [method.used_settings for result in results for method in result.methods.values()]
    for setting, requirement in SETTING_REQUIREMENTS.items():
        for name in getattr(spec, setting):
            uses = [used_settings[setting, name] for used_settings in validations if (setting, name) in used_settings]
            if uses and not any(uses):
                raise InputError(f"{setting}.{name} cannot be used: no method gives {requirement} for {name}.")


def _validate_scales(spec: SimulationSpec, results: Sequence[ValidationResult]) -> None:
    used = {key.scale for result in results for method in result.methods.values() for key in method.summary_keys}
    for scale in spec.scales or ():
        if scale not in used:
            raise InputError(f"scales: no estimand of this study can be tested on the {scale} scale.")

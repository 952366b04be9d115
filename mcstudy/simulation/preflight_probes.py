"""The preflight's work in one cell: run a few replicates to discover and validate what each method returns."""

import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from mcstudy.errors import InputError
from mcstudy.evaluation.evaluator import discover_estimands, suppress_warnings
from mcstudy.evaluation.method_call import CallOutput
from mcstudy.evaluation.return_values import validate_estimand_names
from mcstudy.kernels.compilation.jit import get_compute_time
from mcstudy.model.configured_method import ConfiguredMethod
from mcstudy.scoring.messages import split_message
from mcstudy.scoring.optional_measures import build_optional_measures
from mcstudy.scoring.tallies import TallyAccumulator, TallyKey, TallyRecord, Track
from mcstudy.simulation.block import ScaledBlock, accumulate_method
from mcstudy.simulation.cell import CellSimulator
from mcstudy.simulation.check_values import compute_checks
from mcstudy.simulation.method_context import build_context
from mcstudy.simulation.reproducibility import check_reproducibility
from mcstudy.simulation.slow_probes import (
    SLOW_REPLICATE_SECONDS,
    ScoredReplicate,
    confirm_slow_replicate,
    score_replicate,
)
from mcstudy.simulation.truth_cache import SimulatedTruths
from mcstudy.simulation.verification import CheckRequest
from mcstudy.simulation.worker import Worker
from mcstudy.study.grid import Cell

_SMALL_BLOCK_SIZE = 7  # odd and small, so that it is seldom the length of another axis
_MAX_REPLICATES = 256
_TIMED_BLOCK_VALUES = 2**19  # Python's overhead is a small part of such a block
_MIN_ATTEMPTS = 27  # a method that fails half the time fails all of these once in 100 million studies
_SEARCH_SECONDS = 0.3
_TIMEOUT_SECONDS = 30.0
_MIN_SLOW_ATTEMPTS = 5
_REFERENCE_SECONDS = 0.003
_MAX_REFERENCE_REPLICATES = 64


@dataclass(kw_only=True)
class DiscoveryResult:
    """What one cell shows of the design, and of the methods that do not declare their estimands.

    Attributes:
        array_names: The design's arrays.
        truth_names: The estimands for which the design gives a true value.
        returned: By method label and estimand, whether the method returned an estimate or an interval for it.
        definable_names: The returned estimands whose definitions can be evaluated on this design.
        inferred_kinds: The kinds of those that declare none, where their definitions determine one.
        errors: By method label, the traceback of its first exception.
        opened_files: The state of each file that user code opened, by path.
        replicate_seconds: The longest time that a method took for one replicate, where that could be measured.
    """

    array_names: tuple[str, ...]
    truth_names: list[str]
    returned: dict[str, dict[str, bool]] = field(default_factory=dict)
    definable_names: set[str] = field(default_factory=set)
    inferred_kinds: dict[str, str] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    opened_files: dict[str, str] = field(default_factory=dict)
    replicate_seconds: float = 0.0


class MethodValidation(NamedTuple):
    """The outcome of scoring a few replicates of one method in one cell."""

    summary_keys: list[TallyKey]  # empty if the method has no estimand in this cell
    succeeded: bool  # whether any replicate was valid
    error: str | None  # the reason, if the method has estimands and no replicate was valid
    replicate_seconds: float
    used_settings: Mapping[tuple[str, str], bool] = frozendict()  # whether each (setting, estimand) has a tally


class ValidationResult(NamedTuple):
    """The outcome of scoring a few replicates of one cell.

    Attributes:
        methods: The outcome of each method, by label.
        values_per_replicate: The number of values in the first replicate.
        truths: The simulated true values.
        opened_files: The state of each file that user code opened, by path.
        reference: The check values of user code, with which workers are compared.
        records: The tallies of slow code, which count toward the study. They are empty for other code.
    """

    methods: dict[str, MethodValidation]
    values_per_replicate: int
    truths: SimulatedTruths
    opened_files: dict[str, str]
    reference: CheckRequest | None
    records: list[TallyRecord]


def _iterate_ranges(worker: Worker, simulator: CellSimulator, sample_size: int) -> Iterator[tuple[int, int]]:
    """Yield (start, count) ranges of increasing size, for at most _MAX_REPLICATES replicates.

    Stop after _SEARCH_SECONDS once _MIN_ATTEMPTS replicates have run, and otherwise after _TIMEOUT_SECONDS.
    """
    stop = min(simulator.outcome_count or _MAX_REPLICATES, _MAX_REPLICATES)
    max_count = max(1, 2**21 // max(sample_size, 1))
    start = 0
    start_time = get_compute_time()
    while start < stop:
        elapsed = get_compute_time() - start_time
        if elapsed > (_SEARCH_SECONDS if start >= _MIN_ATTEMPTS else _TIMEOUT_SECONDS):
            return
        replicates_per_second = int(start / max(elapsed, 1e-6))
        count = max(1, min(2 * start, max_count, stop - start, replicates_per_second))
        worker.heartbeat()
        yield start, count
        if not start:  # the first range also includes any simulation of true values
            start_time = get_compute_time()
        start += count


def discover_cell(worker: Worker, cell: Cell) -> DiscoveryResult:
    """Find the design's arrays and true values in `cell`, and the estimands of methods that declare none."""
    with suppress_warnings(), worker.watch_files() as opened_files:
        worker.heartbeat()
        simulator = worker.get_simulator(cell)
        block = simulator.draw_block(0, 1)
        array_names = block.sample.names
        design = simulator.design
        if design.outcome and design.outcome[0] not in array_names:
            raise InputError(
                f"Design '{design.name}' returns no array for its outcome '{design.outcome[0]}'. "
                f"It returns: {', '.join(array_names)}."
            )
        truths = block.targets.truths
        result = DiscoveryResult(array_names=array_names, truth_names=truths.names, opened_files=opened_files)
        for configured_method in simulator.spec.configured_methods:
            if not configured_method.estimands:
                _discover_method(worker, simulator, configured_method, block.sample.values_per_replicate, result)
        names = {name for returned in result.returned.values() for name in returned}
        result.definable_names = {name for name in names if truths.find_definition(name, array_names)}
        if not all(scale.has_design_units for scale in simulator.get_scales()):
            defined_names = [estimand.name for estimand in worker.spec.estimands if not estimand.is_versioned]
            result.inferred_kinds = {name: kind for name in defined_names if (kind := truths.infer_kind(name))}
    return result


def _discover_method(
    worker: Worker,
    simulator: CellSimulator,
    configured_method: ConfiguredMethod,
    sample_size: int,
    result: DiscoveryResult,
) -> None:
    """Call a method on increasing ranges until it returns something, and add what it returns to `result`."""
    label = configured_method.label
    deadline = get_compute_time() + _SEARCH_SECONDS
    returned = result.returned[label] = {}
    for start, count in _iterate_ranges(worker, simulator, sample_size):
        block = ScaledBlock(simulator.draw_block(start, count), simulator.get_scales()[0])
        module_count = len(sys.modules)
        start_time = get_compute_time() - simulator.truth_seconds
        output = _call_for_discovery(block, configured_method)
        if len(sys.modules) == module_count:  # otherwise the time may be that of an import
            seconds = (get_compute_time() - simulator.truth_seconds - start_time) / count
            result.replicate_seconds = max(result.replicate_seconds, seconds)
        validate_estimand_names(output.estimates, label)
        for name, estimate in output.estimates.items():
            returned[name] = returned.get(name, False) or estimate.estimate is not None or bool(estimate.intervals)
        for exception in output.exceptions.values():
            result.errors.setdefault(label, exception.traceback)
        is_slow = result.replicate_seconds > SLOW_REPLICATE_SECONDS
        if returned and (is_slow or start + count >= _SMALL_BLOCK_SIZE or get_compute_time() > deadline):
            return


def _call_for_discovery(scaled: ScaledBlock, configured_method: ConfiguredMethod) -> CallOutput:
    block = scaled.block
    spec = block.spec
    targets = {}
    if {"null_value", "truth"} & configured_method.method.requested_arguments:
        candidates = filter(spec.is_requested, (*spec.null_values, *block.targets.truths.names))
        # Kinds are not yet inferred, so a null value that needs one is left for the validation to convert.
        convertible = (
            name
            for name in candidates
            if scaled.scale.has_design_units or spec.get_kind(name) or name not in spec.null_values
        )
        targets = {name: block.resolve_target(scaled.scale, name) for name in convertible}
    context = build_context(
        spec,
        block.cell,
        configured_method,
        scaled.scale,
        scaled.sample,
        start=block.start,
        null_values={},
        true_values={name: target.truth.value for name, target in targets.items()},
    )
    # The method's estimand is still unknown, so any plausible null value will do.
    null_value = next((target.null_value for target in targets.values()), 0.0)
    return discover_estimands(configured_method, scaled.sample, context, null_value, lambda name: True)


def validate_cell(worker: Worker, cell: Cell, *, tracks: tuple[Track, ...], is_slow: bool) -> ValidationResult:
    """Score a few replicates of `cell` as the study will. This also compiles the kernels that the study needs.

    Args:
        worker: The worker.
        cell: The cell.
        tracks: The study's tracks, with provisional keys.
        is_slow: Whether the study's code is already known to be slow and reproducible.
    """
    with suppress_warnings(), worker.watch_files() as opened_files:
        simulator = worker.get_simulator(cell)
        first = None if worker.spec.is_pure else score_replicate(simulator, tracks, 0)
        if first and (is_slow or confirm_slow_replicate(simulator, first)):
            result = _validate_slow_cell(simulator, first)
        else:
            result = _validate_fast_cell(worker, simulator)
    return result._replace(truths=simulator.get_simulated_truths(), opened_files=opened_files)


def _validate_fast_cell(worker: Worker, simulator: CellSimulator) -> ValidationResult:
    sample_size = simulator.draw(0, 1).values_per_replicate
    methods = {}
    for configured_method in simulator.spec.configured_methods:
        validation = _validate_method(worker, simulator, configured_method, sample_size)
        methods[configured_method.label] = validation
        if not (configured_method.method.is_pure and simulator.design.is_pure):
            is_cheap = validation.replicate_seconds < 0.1 and sample_size < 2**19
            count = min(_SMALL_BLOCK_SIZE if is_cheap else 2, simulator.outcome_count or _SMALL_BLOCK_SIZE)
            check_reproducibility(simulator, configured_method, count, worker.heartbeat)
    reference = None
    if method_indices := worker.spec.list_user_method_indices():
        affordable_count = int(_REFERENCE_SECONDS / sum(method.replicate_seconds for method in methods.values()))
        count = min(max(affordable_count, 1), _MAX_REFERENCE_REPLICATES, simulator.outcome_count or sys.maxsize)
        start_time = get_compute_time()
        checks = compute_checks(simulator, method_indices, 0, count)
        reference = CheckRequest(simulator.cell, checks, seconds=get_compute_time() - start_time)
    return ValidationResult(methods, sample_size, truths={}, opened_files={}, reference=reference, records=[])


def _validate_slow_cell(simulator: CellSimulator, first: ScoredReplicate) -> ValidationResult:
    """Score single replicates, from `first` on, until every method has had a valid one."""
    configured_methods = simulator.spec.configured_methods
    tracks = tuple(first.accumulators)
    max_count = min(max(int(_TIMEOUT_SECONDS / first.seconds), _MIN_SLOW_ATTEMPTS), _MIN_ATTEMPTS)
    replicates = [first]

    def list_summary_keys(method_index: int) -> list[TallyKey]:
        return [key for key in first.accumulators[tracks[method_index]].tallies if key.table == "summary"]

    def is_failing(method_index: int) -> bool:
        keys = list_summary_keys(method_index)
        accumulators = [replicate.accumulators[tracks[method_index]] for replicate in replicates]
        return bool(keys) and not any(_has_valid_replicate(accumulator) for accumulator in accumulators)

    method_indices = range(len(configured_methods))
    while any(map(is_failing, method_indices)) and len(replicates) < min(
        max_count, simulator.outcome_count or max_count
    ):
        replicates.append(score_replicate(simulator, tracks, len(replicates)))
    methods = {
        configured.label: MethodValidation(
            summary_keys=list_summary_keys(index),
            succeeded=bool(list_summary_keys(index)) and not is_failing(index),
            error=_describe_failure(simulator, configured, first.accumulators[tracks[index]])
            if is_failing(index)
            else None,
            replicate_seconds=first.seconds / len(configured_methods),
        )
        for index, configured in enumerate(configured_methods)
    }
    return ValidationResult(
        methods,
        first.values_per_replicate,
        truths={},
        opened_files={},
        reference=CheckRequest(simulator.cell, first.checks, first.seconds),
        records=[*replicate.build_records(simulator.cell) for replicate in replicates],
    )


def _has_valid_replicate(accumulator: TallyAccumulator) -> bool:
    return any(tally["valid_weight"] for key, tally in accumulator.tallies.items() if key.table == "summary")


def _validate_method(
    worker: Worker, simulator: CellSimulator, configured_method: ConfiguredMethod, sample_size: int
) -> MethodValidation:
    """Score increasing ranges until a replicate is valid and the method has been timed."""
    spec = worker.spec
    min_timing_seconds = 0.25 if spec.built_in else 0.02  # fast code can be timed only on a large block
    optional_measures = build_optional_measures(spec)
    accumulator = TallyAccumulator()
    replicate_seconds = math.inf
    start_time = get_compute_time()
    for start, count in _iterate_ranges(worker, simulator, sample_size):
        block_start_time = get_compute_time()
        block = simulator.draw_block(start, count)
        for scale in simulator.get_scales():
            scores = ScaledBlock(block, scale).score(configured_method)
            accumulate_method(accumulator, scores, optional_measures, spec.alpha)
        end_time = get_compute_time()
        replicate_seconds = min(replicate_seconds, (end_time - block_start_time) / count)
        summary_keys = [key for key in accumulator.tallies if key.table == "summary"]
        succeeded = _has_valid_replicate(accumulator)
        is_large_block = count > 32 or (start > 0 and count * sample_size >= _TIMED_BLOCK_VALUES)
        is_timed = is_large_block or end_time - start_time > min_timing_seconds
        if not summary_keys or (succeeded and is_timed):
            break
    error = _describe_failure(simulator, configured_method, accumulator) if summary_keys and not succeeded else None
    return MethodValidation(
        summary_keys=summary_keys,
        succeeded=succeeded,
        error=error,
        replicate_seconds=replicate_seconds,
        used_settings=_find_used_settings(accumulator),
    )


def _find_used_settings(accumulator: TallyAccumulator) -> dict[tuple[str, str], bool]:
    """Return whether each estimand has the tallies of each setting. Without a valid replicate that is presumed."""
    keys = accumulator.tallies
    failed = {key.estimand for key in keys if key.table == "summary" and not keys[key]["valid_weight"]}
    users = {
        "equivalence_margins": {key.estimand for key in keys if key.name == "equivalence"},
        "smallest_effect": {key.estimand for key in keys if key.table == "magnitudes"},
    }
    names = {key.estimand for key in keys}
    return {(setting, name): name in failed or name in users[setting] for setting in users for name in names}


def _describe_failure(
    simulator: CellSimulator, configured_method: ConfiguredMethod, accumulator: TallyAccumulator
) -> str:
    """Return the traceback of the first replicate if it raised, and otherwise every reason in `accumulator`."""
    results = ScaledBlock(simulator.draw_block(0, 1), simulator.get_scales()[0]).evaluate(configured_method)
    tracebacks = (failure.traceback for result in results.values() for failure in result.failures)
    reasons = dict.fromkeys(split_message(message).reason for message in accumulator.messages.values())
    return next(filter(None, tracebacks), "; ".join(reasons))

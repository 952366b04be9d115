"""Call a batch or per-replicate method on a sample, recording its exceptions and warnings for each replicate."""

import contextvars
import functools
import math
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mcstudy.errors import InputError
from mcstudy.evaluation.batch_estimate import BatchEstimate, PartialEstimate, combine_partial_estimates
from mcstudy.evaluation.call_site import CALL_SITE_ARGUMENT, CallSiteFactory
from mcstudy.evaluation.return_values import build_batch_estimate, extract_estimates, stack_estimates
from mcstudy.kernels.compilation.jit import Array, IntArray
from mcstudy.kernels.sampling.streams import BatchGenerator
from mcstudy.kernels.statistics.deferred import DeferredArray, materialize
from mcstudy.kernels.statistics.sharing import active_cache
from mcstudy.model.configured_method import ConfiguredMethod
from mcstudy.model.estimate import Estimate
from mcstudy.model.per_replicate import draw_generator_states, iterate_calls, iterate_generators
from mcstudy.model.sample import Sample, as_readonly
lazy from mcstudy.evaluation import compiled_call

# These are not properties of the method, so they stop the cell instead of counting as failed replicates.
_FATAL_ERRORS = (MemoryError, OSError, InputError)
# A method that takes `rng` may hold thousands of resamples of each replicate, so it gets few replicates at a time.
_MAX_RANDOMIZED_BATCH_SIZE = 512
_MAX_MESSAGE_LENGTH = 500
_INTERNAL_PACKAGES = (
    "mcstudy.data",
    "mcstudy.model.sample",
    "mcstudy.evaluation",
    "mcstudy.execution",
    "mcstudy.model.per_replicate",
    "mcstudy.simulation",
)

recorded_exceptions: contextvars.ContextVar[dict[str, BaseException] | None] = contextvars.ContextVar(
    "recorded_exceptions", default=None
)
"""If set, it receives the exceptions of failed replicates by formatted traceback, for a debugger."""


def format_user_traceback(error: BaseException) -> str:
    """Format the traceback of `error` without the leading frames that belong to the engine."""
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_globals.get("__name__", "").startswith(_INTERNAL_PACKAGES):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


@dataclass
class CapturedException:
    """An exception or a warning from one source line, and the indices of the replicates that triggered it."""

    message: str
    traceback: str = ""
    indices: list[int] = field(default_factory=list)


@dataclass(slots=True)
class CallOutput:
    """The estimates of a call by estimand, and its exceptions and warnings by type and source line."""

    estimates: dict[str, BatchEstimate] = field(default_factory=dict)
    exceptions: dict[str, CapturedException] = field(default_factory=dict)
    warnings: dict[str, CapturedException] = field(default_factory=dict)
    fixed_null_estimands: set[str] = field(default_factory=set)  # of a wrapper; see `EstimandResult.has_fixed_null`

    def record_exception(self, error: BaseException, index: int) -> None:
        """Record that the replicate at `index` raised `error`. The message of the lowest index is kept."""
        # Messages often contain data values, so exceptions are grouped by source line instead.
        frame, line_number = list(traceback.walk_tb(error.__traceback__))[-1]
        key = f"{type(error).__name__} in {frame.f_code.co_name}, line {line_number}"
        captured = self.exceptions.setdefault(key, CapturedException(""))
        if not captured.indices or index < captured.indices[0]:
            captured.message = f"{type(error).__name__}: {error}"[:_MAX_MESSAGE_LENGTH]
            captured.traceback = format_user_traceback(error)
            captured.indices.insert(0, index)
            if (exceptions := recorded_exceptions.get()) is not None:
                exceptions.setdefault(captured.traceback, error)
        else:
            captured.indices.append(index)

    def merge(self, other: CallOutput) -> None:
        """Add the output of a call at another level. A replicate that raised in either call has failed."""
        for name, estimate in other.estimates.items():
            if name in self.estimates:
                self.estimates[name].fill_missing(estimate)
            else:
                self.estimates[name] = estimate
        for target, source in ((self.exceptions, other.exceptions), (self.warnings, other.warnings)):
            for key, captured in source.items():
                merged = target.setdefault(key, captured)
                merged.indices = sorted({*merged.indices, *captured.indices})


@dataclass(slots=True, kw_only=True)
class MethodCall:
    """One application of a method to every replicate of a sample, with all other arguments bound.

    Attributes:
        configured_method: The method to call.
        sample: Supplies the method's array arguments.
        constants: The options and parameters, which are the same in every replicate.
        arguments: Values such as `level` and `null_value`. An array, also within a dict, has shape (replicate,).
        levels: The levels of the intervals that this call returns.
        is_requested: Selects the estimands to keep.
        create_rng: Returns the `rng` argument for some replicate indices, or None if the method does not take it.
        warning_log: The list of an active `warnings.catch_warnings(record=True)`.
        start: The index of the sample's first replicate in its cell.
        create_call_site: For a method that wraps another, returns its `CallSite`; otherwise None.
    """

    configured_method: ConfiguredMethod
    sample: Sample
    constants: dict[str, Any]
    arguments: dict[str, Any]
    levels: tuple[float, ...]
    is_requested: Callable[[str], bool]
    create_rng: Callable[[IntArray | None], BatchGenerator] | None
    warning_log: list[warnings.WarningMessage]
    start: int
    create_call_site: CallSiteFactory | None = None

    def execute(self) -> CallOutput:
        """Call the method and return its output for the whole sample."""
        method = self.configured_method.method
        array_names = method.list_arrays(self.sample.names)
        output = CallOutput()
        self.warning_log.clear()
        if method.batch:
            with active_cache.set(self.sample.statistics_cache if method.deferred else None):
                self._call_on_shape_groups(array_names, output)
        else:
            self._call_on_each_replicate(array_names, output)
        return output

    def _call_on_shape_groups(self, array_names: list[str], output: CallOutput) -> None:
        parts: dict[str, list[PartialEstimate]] = {}
        is_deferred = self.configured_method.method.deferred
        for indices, arrays in self.sample.deferred_groups:
            inputs = {name: arrays[name] if is_deferred else materialize(arrays[name]) for name in array_names}
            inputs |= self.arguments if indices is None else _take_replicates(self.arguments, indices)
            count = self.sample.replicate_count if indices is None else len(indices)
            if self.create_rng and count > _MAX_RANDOMIZED_BATCH_SIZE:
                self._split_batch(inputs, indices, math.ceil(count / _MAX_RANDOMIZED_BATCH_SIZE), parts, output)
            else:
                self._call_on_batch(inputs, indices, parts, output)
        for name, estimand_parts in parts.items():
            if estimand_parts[0].indices is None:
                output.estimates[name] = estimand_parts[0].estimate
            else:
                output.estimates[name] = combine_partial_estimates(estimand_parts, self.sample.replicate_count)

    def _call_on_batch(
        self,
        inputs: dict[str, Any],
        indices: IntArray | None,
        parts: dict[str, list[PartialEstimate]],
        output: CallOutput,
    ) -> None:
        """Call the method on the replicates at `indices`, and append its estimates to `parts`.

        If it raises, bisect `indices` recursively and record the exception for each replicate that raises alone.
        """
        count = self.sample.replicate_count if indices is None else len(indices)
        first_index = 0 if indices is None else int(indices[0])
        try:
            supplied: dict[str, Any] = {"rng": self.create_rng(indices)} if self.create_rng else {}
            if self.create_call_site:
                supplied[CALL_SITE_ARGUMENT] = self.create_call_site(
                    np.arange(count) if indices is None else indices, output
                )
            returned = self.configured_method.method.function(**self.constants, **inputs, **supplied)
            estimates = {
                name: build_batch_estimate(estimate, self.configured_method, self.levels, count)
                for name, estimate in extract_estimates(returned, self.configured_method, self.is_requested).items()
            }
        except _FATAL_ERRORS:
            raise
        except (Exception, SystemExit) as error:
            self.warning_log.clear()
            if count == 1:
                output.record_exception(error, first_index)
                return
        else:
            for name, batch_estimate in estimates.items():
                parts.setdefault(name, []).append(PartialEstimate(indices, batch_estimate))
            if self.warning_log:
                self._record_warnings(first_index, output)
            return
        # Outside the except clause, so that exceptions in the halves are not chained to this one.
        self._split_batch(inputs, indices, 2, parts, output)

    def _split_batch(
        self,
        inputs: dict[str, Any],
        indices: IntArray | None,
        batch_count: int,
        parts: dict[str, list[PartialEstimate]],
        output: CallOutput,
    ) -> None:
        count = self.sample.replicate_count if indices is None else len(indices)
        for positions in np.array_split(np.arange(count), batch_count):
            batch_indices = positions if indices is None else indices[positions]
            self._call_on_batch(_take_replicates(inputs, positions), batch_indices, parts, output)

    def _call_on_each_replicate(self, array_names: list[str], output: CallOutput) -> None:
        configured_method = self.configured_method
        count = self.sample.replicate_count
        states = draw_generator_states(self.create_rng(None)) if self.create_rng else None
        if compiled := configured_method.method.compiled:
            interpreter = compiled_call.Interpreter(
                run_recorded=functools.partial(self._interpret_replicates, array_names, states, output),
                run_unrecorded=lambda indices: self._interpret_replicates(array_names, states, CallOutput(), indices),
                share_exception=functools.partial(self._share_exception, array_names, states, output),
            )
            stacked = compiled_call.call_compiled(self, compiled, array_names, states, interpreter)
        else:
            by_estimand = self._interpret_replicates(array_names, states, output, None)
            stacked = {
                name: stack_estimates(estimates, configured_method.label) for name, estimates in by_estimand.items()
            }
        for name, estimate in stacked.items():
            output.estimates[name] = build_batch_estimate(estimate, configured_method, self.levels, count)

    def _interpret_replicates(
        self, array_names: list[str], states: Array | None, output: CallOutput, indices: IntArray | None
    ) -> dict[str, list[Estimate | None]]:
        """Call the uncompiled method on the replicates at `indices`, or on all. None marks a missing estimate."""
        configured_method = self.configured_method
        replicate_indices = range(self.sample.replicate_count) if indices is None else indices.tolist()
        count = len(replicate_indices)
        varying: dict[str, Iterable[Any]] = {name: self.sample.list_values(name, indices) for name in array_names}
        for name, value in self.arguments.items():
            if isinstance(value, np.ndarray | dict):
                varying[name] = map(functools.partial(_take_replicates, value), replicate_indices)
        if states is not None:
            varying["rng"] = iterate_generators(states if indices is None else states[:, indices])
        calls = iterate_calls(configured_method.method.function, count, self.constants | self.arguments, varying)
        is_requested = functools.cache(self.is_requested)
        by_estimand: defaultdict[str, list[Estimate | None]] = defaultdict(lambda: [None] * count)
        warning_log = self.warning_log
        with np.errstate(all="warn", under="ignore"):  # NumPy's defaults, under which the method was written
            for position, index in enumerate(replicate_indices):
                try:
                    estimates = next(calls)
                    if not _is_ready_to_store(estimates, by_estimand):
                        estimates = self._evaluate_estimates(estimates, is_requested)
                except _FATAL_ERRORS:
                    raise
                except (Exception, SystemExit) as error:
                    output.record_exception(error, index)
                else:
                    for name in estimates:
                        by_estimand[name][position] = estimates[name]
                if warning_log:
                    self._record_warnings(index, output)
        return by_estimand

    def _evaluate_estimates(self, returned: Any, is_requested: Callable[[str], bool]) -> dict[str, Estimate]:
        """Extract one replicate's estimates. Limits are evaluated now, so that an exception fails only that one."""
        estimates = extract_estimates(returned, self.configured_method, is_requested)
        for estimate in estimates.values():
            if estimate.limits:
                estimate.limits = {level: estimate.limits(level) for level in self.levels}.__getitem__
        return estimates

    def _share_exception(
        self, array_names: list[str], states: Array | None, output: CallOutput, indices: IntArray
    ) -> bool:
        """Record the exception of the first of `indices` for all of them. Return False if it raises none."""
        first = CallOutput()
        self._interpret_replicates(array_names, states, first, indices[:1])
        if first.warnings or not first.exceptions:
            return False
        ((key, exception),) = first.exceptions.items()
        earlier = output.exceptions.get(key, exception)
        shared = min(exception, earlier, key=lambda captured: captured.indices[0])
        shared.indices = np.union1d(earlier.indices, indices).tolist()
        output.exceptions[key] = shared
        return True

    def _record_warnings(self, index: int, output: CallOutput) -> None:
        distinct = {f"{warning.category.__name__}, line {warning.lineno}": warning for warning in self.warning_log}
        for key, warning in distinct.items():
            message = f"{warning.category.__name__}: {warning.message}"[:_MAX_MESSAGE_LENGTH]
            output.warnings.setdefault(key, CapturedException(message)).indices.append(index)
        self.warning_log.clear()


def _is_ready_to_store(returned: Any, known_estimands: Container[str]) -> bool:
    """Return whether `returned` is the usual dict of `Estimate`s, which needs no conversion or validation."""
    if type(returned) is not dict:
        return False
    for name in returned:
        estimate = returned[name]
        if type(estimate) is not Estimate or estimate.limits or name not in known_estimands:
            return False
    return True


def _take_replicates(value: Any, indices: IntArray | int) -> Any:
    """Index the last axis of each array in `value`, which may be a nested dict. Other values are unchanged."""
    if isinstance(value, dict):
        return {name: _take_replicates(item, indices) for name, item in value.items()}
    if not isinstance(value, np.ndarray | DeferredArray):
        return value
    if isinstance(indices, np.ndarray):
        return as_readonly(value.take(indices, axis=-1))
    return value[..., indices][()]

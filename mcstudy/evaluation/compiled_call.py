"""Call a compiled per-replicate method on a sample. The interpreter repeats the replicates that need it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from mcstudy.evaluation.failures import NO_RESULT
from mcstudy.evaluation.return_values import stack_estimates
from mcstudy.kernels.compilation.jit import Array, BoolArray, FloatArray, IntArray
from mcstudy.model.compiled.block_loop import Rows, convert_to_rows
from mcstudy.model.compiled.function import CompiledFunction, ResultGroup, is_close, select_verified_indices
from mcstudy.model.compiled.program import Program
from mcstudy.model.compiled.records import STANDARD_FIELDS, Item
from mcstudy.model.configured_method import ConfiguredMethod
from mcstudy.model.estimate import Estimate
from mcstudy.model.sample import Sample


class Call(Protocol):
    """The attributes of `MethodCall` that this module reads."""

    configured_method: ConfiguredMethod
    sample: Sample
    constants: dict[str, Any]
    arguments: dict[str, Any]
    levels: tuple[float, ...]
    start: int

    def is_requested(self, name: str, /) -> bool:
        """Return whether to keep the estimand `name`."""


class Interpreter(NamedTuple):
    """Runs the uncompiled method on the replicates at some indices, and returns its estimates by estimand.

    Attributes:
        run_recorded: Adds exceptions and warnings to the call's output.
        run_unrecorded: Discards them.
        share_exception: Runs the first index. If it raises, records the exception for all and returns True.
    """

    run_recorded: Callable[[IntArray], dict[str, list[Estimate | None]]]
    run_unrecorded: Callable[[IntArray], dict[str, list[Estimate | None]]]
    share_exception: Callable[[IntArray], bool]


class _Part(NamedTuple):
    """An `Estimate` whose fields are arrays for the replicates at `indices`."""

    indices: IntArray
    estimate: Estimate


def call_compiled(
    call: Call, function: CompiledFunction, array_names: list[str], states: Array | None, interpreter: Interpreter
) -> dict[str, Estimate]:
    """Return each requested estimand's results as one `Estimate` of arrays, as `stack_estimates` does.

    `states` are those of `rng` in each replicate, or None if the method does not take it.
    """
    count = call.sample.replicate_count
    parts: dict[str, list[_Part]] = {}
    deferred: list[IntArray] = []
    for group_indices, arrays in call.sample.groups:
        selection = slice(None) if group_indices is None else group_indices
        arguments = call.constants | {name: _select_rows(value, selection) for name, value in call.arguments.items()}
        arguments |= {name: convert_to_rows(arrays[name]) for name in array_names}
        group_count = count if group_indices is None else len(group_indices)
        group_states = None if states is None else states[:, selection]
        start = call.start if group_indices is None else call.start + int(group_indices[0])
        program, results = function.run_block(start, group_count, arguments, group_states, call.levels)
        for result in results:
            if group_indices is not None:
                result = result._replace(indices=group_indices[result.indices])
            deferred.append(_collect_result(call, function, program, result, interpreter, parts))
    if len(indices := np.sort(np.concatenate(deferred))):
        with program.interpret_kernels():
            by_estimand = interpreter.run_recorded(indices)
        for name, estimates in by_estimand.items():
            parts.setdefault(name, []).append(_Part(indices, stack_estimates(estimates, call.configured_method.label)))
    return {name: _merge_parts(estimand_parts, count) for name, estimand_parts in parts.items()}


def _select_rows(value: Any, selection: IntArray | slice) -> Any:
    if isinstance(value, dict):
        return {name: _select_rows(item, selection) for name, item in value.items()}
    return Rows(np.atleast_1d(value)[selection]) if isinstance(value, np.ndarray) and value.ndim else value


def _collect_result(
    call: Call,
    function: CompiledFunction,
    program: Program,
    result: ResultGroup,
    interpreter: Interpreter,
    parts: dict[str, list[_Part]],
) -> IntArray:
    """Add the estimates in `result` to `parts`, and return the indices that are left to the interpreter."""
    indices = result.indices
    if result.items is None:
        return indices[:0] if result.shares_exception and interpreter.share_exception(indices) else indices
    items = {
        call.configured_method.default_estimand if key is None else key: item
        for key, item in result.items.items()
        if key is None or call.is_requested(key)
    }
    is_bare_number = None in result.items and result.items[None].values.ndim == 1
    if is_bare_number or any(item.site is None and item.values.shape[1:] not in ((), (2,)) for item in items.values()):
        return indices  # the interpreter interprets or rejects the value

    # A NaN usually comes with a warning, which only the interpreter issues.
    has_nan = np.zeros(len(indices), bool)
    estimates = {name: _read_estimate(item, program, has_nan) for name, item in items.items()}
    deferred = indices[has_nan]
    if len(deferred):
        indices = indices[~has_nan]
        estimates = {
            name: _read_estimate(item._replace(values=item.values[~has_nan]), program, has_nan[~has_nan])
            for name, item in items.items()
        }
    for position, index in enumerate(select_verified_indices(call.start, indices)):
        expected = {name: values[0] for name, values in interpreter.run_unrecorded(np.array([index])).items()}
        if difference := _find_difference(estimates, position, expected, call.levels):
            raise function.build_mismatch_error(call.start + index, difference)
    for name, estimate in estimates.items() if len(indices) else ():
        parts.setdefault(name, []).append(_Part(indices, estimate))
    return deferred


def _read_estimate(item: Item, program: Program, has_nan: BoolArray) -> Estimate:
    """Convert `item` to an `Estimate` of arrays, and set `has_nan` where a computed field is NaN."""
    columns = item.values.T

    def read_column(values: Array, is_computed: bool = True) -> FloatArray:
        column = np.array(values, float)
        if is_computed and np.isnan(column.sum()):
            np.logical_or(has_nan, np.isnan(column), out=has_nan)
        return column

    if item.site is None:
        if columns.ndim == 1:
            return Estimate(read_column(columns))
        return Estimate(lower=read_column(columns[0]), upper=read_column(columns[1]))
    site = program.sites[item.site]
    estimate = Estimate()
    for name in site.fields:
        setattr(estimate, name, read_column(columns[STANDARD_FIELDS.index(name)], name not in site.constant_fields))
    others = iter(columns[len(STANDARD_FIELDS) + 1 :])
    estimate.extras = {name: read_column(next(others), is_computed=False) for name in site.extras}
    estimate.failed = {reason: np.abs(next(others)) > 0 for reason in site.failure_reasons}
    if site.has_limits:
        intervals = {level: (read_column(next(others)), read_column(next(others))) for level in program.levels}
        estimate.limits = intervals.__getitem__
    return estimate


def _list_fields(estimate: Estimate, levels: Sequence[float]) -> dict[str, Any]:
    fields = {name: getattr(estimate, name) for name in STANDARD_FIELDS} | estimate.extras | dict(estimate.failed or {})
    for level in levels if estimate.limits else ():
        assert estimate.limits
        fields |= zip((f"lower limit at {level}", f"upper limit at {level}"), estimate.limits(level), strict=True)
    return {name: value for name, value in fields.items() if value is not None}


def _find_difference(
    compiled: Mapping[str, Estimate], position: int, uncompiled: Mapping[str, Estimate | None], levels: Sequence[float]
) -> str | None:
    """Describe the first field in which element `position` of `compiled` differs from `uncompiled`, if any does."""
    if compiled.keys() != uncompiled.keys():
        return "only one of the two forms returns a result" if not uncompiled else "it returns other estimands"
    for name, estimate in compiled.items():
        actual = _list_fields(estimate, levels)
        expected = _list_fields(uncompiled[name] or Estimate(), levels)
        for field in actual | expected:
            actual_value = float(actual[field][position]) if field in actual else np.nan
            expected_value = np.asarray(expected.get(field, np.nan), float).item()
            if actual_value != expected_value and not is_close(actual_value, expected_value):
                return f"its {field} is {actual_value:.10g} instead of {expected_value:.10g}"
    return None


def _merge_parts(parts: Sequence[_Part], count: int) -> Estimate:
    """Combine `parts` into arrays of length `count`. A replicate that is in none of them has no result."""
    if len(parts) == 1 and len(parts[0].indices) == count and np.all(np.diff(parts[0].indices) > 0):
        return parts[0].estimate

    def merge_values(values: Sequence[Any], default: Any = np.nan) -> Any:
        if all(value is None for value in values):
            return None
        merged = np.full(count, default)
        for part, value in zip(parts, values, strict=True):
            if value is not None:
                merged[part.indices] = value
        return merged

    def merge_limits(level: float) -> tuple[Any, Any]:
        pairs = [estimate.limits(level) if estimate.limits else (None, None) for estimate in estimates]
        return merge_values([pair[0] for pair in pairs]), merge_values([pair[1] for pair in pairs])

    estimates = [part.estimate for part in parts]
    merged = Estimate(limits=merge_limits if any(estimate.limits for estimate in estimates) else None)
    for name in STANDARD_FIELDS:
        default = np.inf if name == "df" else np.nan
        setattr(merged, name, merge_values([getattr(estimate, name) for estimate in estimates], default))
    for name in dict.fromkeys([*estimate.extras for estimate in estimates]):
        merged.extras[name] = merge_values([estimate.extras.get(name) for estimate in estimates])
    flags = [{NO_RESULT: False, **(estimate.failed or {})} for estimate in estimates]
    reasons = sorted(dict.fromkeys([*masks for masks in flags]), key=lambda reason: reason == NO_RESULT)
    merged.failed = {
        reason: merge_values([masks.get(reason) for masks in flags], reason == NO_RESULT) for reason in reasons
    }
    return merged

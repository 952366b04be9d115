"""Evaluate one method on one sample: the single path that simulation, analysis and replay use."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mcstudy.errors import InputError, build_unknown_name_error
from mcstudy.evaluation.batch_estimate import BatchEstimate, PerReplicate, select_replicates
from mcstudy.evaluation.call_site import CallSite
from mcstudy.evaluation.failures import Failure, find_failures, partition_failures
from mcstudy.evaluation.intervals import BatchInference, derive_inference
from mcstudy.evaluation.method_call import CallOutput, CapturedException, MethodCall
from mcstudy.kernels.compilation.jit import Array, BoolArray, FloatArray, IntArray
from mcstudy.kernels.sampling.streams import BatchGenerator
from mcstudy.model.configured_method import ConfiguredMethod
from mcstudy.model.missing import select_method_inputs
from mcstudy.model.sample import Sample
from mcstudy.warning_capture import WarningLog, capture_warnings


class EvaluationContext(NamedTuple):
    """The inputs of `evaluate_method` other than the method and its sample.

    Attributes:
        null_values: The estimands to evaluate, each with the value that its test uses; NaN if there is none.
        levels: The confidence levels. A method that declares a fixed level is evaluated at that level instead.
        alpha: The significance level, for a method that takes `alpha`.
        alternative: "two-sided", "less" or "greater". Intervals are always two-sided.
        parameters: Values that a method may take by name where the sample has no such array.
        extra_arguments: Further arguments that a method may request, such as `truth`; passed through unchanged.
        stream_key: The key of the method's random numbers, required if it takes `rng`.
        start: The index of the sample's first replicate in that random stream.
        input_failures: Replicates whose data are invalid. These take precedence over the method's own failures.
        estimand_failures: Replicates in which one estimand cannot be tested, by its name.
        on_unrequested_estimand: Called with each returned estimand that is not in `null_values`. It may raise.
        stream_indices: Each replicate's index in the random stream, if they are not consecutive from `start`.
        rescale: On the rank scale, ranks a sample that a wrapper derives from this one; otherwise None.
    """

    null_values: Mapping[str, PerReplicate]
    levels: tuple[float, ...] = (0.9,)
    alpha: float = 0.05
    alternative: str = "two-sided"
    parameters: Mapping[str, Any] = frozendict()
    extra_arguments: Mapping[str, Any] = frozendict()
    stream_key: Array | None = None
    start: int = 0
    input_failures: Sequence[Failure] = ()
    estimand_failures: Mapping[str, Failure] = frozendict()
    on_unrequested_estimand: Callable[[str], None] | None = None
    stream_indices: IntArray | None = None
    rescale: Callable[[Sample], Sample] | None = None


class EstimandResult(NamedTuple):
    """The result of `evaluate_method` for one estimand.

    Attributes:
        returned: What the method returned, for every replicate.
        inference: Estimates, intervals and p values, for the valid replicates only.
        valid_mask: True for the valid replicates, of shape (replicate,); None if all are valid.
        failures: The other replicates, each under exactly one reason.
        warnings: The warnings that the method issued, by type and source line.
        has_fixed_null: Whether the test is the method's own, and the method does not take `null_value`.
    """

    returned: BatchEstimate
    inference: BatchInference
    valid_mask: BoolArray | None
    failures: list[Failure]
    warnings: dict[str, CapturedException]
    has_fixed_null: bool = False

    def expand(self, valid_values: ArrayLike) -> FloatArray:
        """Return a field of `inference` with a value for every replicate: NaN for those that failed."""
        if self.valid_mask is None:
            return np.asarray(valid_values, float)
        values = np.full(len(self.valid_mask), np.nan)
        values[self.valid_mask] = valid_values
        return values


@contextlib.contextmanager
def suppress_warnings() -> Iterator[None]:
    """Ignore warnings and floating-point errors. `evaluate_method` still records those that a method issues."""
    with capture_warnings(), np.errstate(all="ignore"):
        yield


def evaluate_method(
    configured_method: ConfiguredMethod, sample: Sample, context: EvaluationContext
) -> dict[str, EstimandResult]:
    """Apply a method to every replicate of `sample`, and return a result for each estimand in `context.null_values`.

    An exception or an invalid value fails only the replicates that cause it. A method is called once for each
    level if it takes `level`, and once for each distinct null value if it takes `null_value`.

    Raises:
        InputError: If an argument of the method is unavailable, or its return value cannot be interpreted.
    """
    levels = _select_levels(configured_method, context)
    results = {}
    # Overflow and 0/0 in batch code are reported as failures, not as warnings.
    with capture_warnings() as warning_log, np.errstate(all="ignore"):
        for names in _group_estimands(configured_method, context):
            output = _call_at_each_level(configured_method, sample, context, names, levels, warning_log)
            for name in names:
                results[name] = _build_result(configured_method, sample.replicate_count, context, name, levels, output)
    return results


def discover_estimands(
    configured_method: ConfiguredMethod,
    sample: Sample,
    context: EvaluationContext,
    null_value: PerReplicate,
    is_requested: Callable[[str], bool],
) -> CallOutput:
    """Call a method once, at the first level, to find which of the requested estimands it returns.

    The estimands are not yet known, so the method receives `null_value` and `context.null_values` is not used.
    """
    levels = _select_levels(configured_method, context)
    if "level" in configured_method.method.requested_arguments:
        levels = levels[:1]
    with capture_warnings() as warning_log, np.errstate(all="ignore"):
        return _bind_call(configured_method, sample, context, levels, null_value, is_requested, warning_log).execute()


def _select_levels(configured_method: ConfiguredMethod, context: EvaluationContext) -> tuple[float, ...]:
    fixed_level = configured_method.method.fixed_level
    return (fixed_level,) if fixed_level else context.levels


def _group_estimands(configured_method: ConfiguredMethod, context: EvaluationContext) -> list[list[str]]:
    """Group the estimands that one call can serve: all of them, unless the method takes `null_value`."""
    if "null_value" not in configured_method.method.requested_arguments:
        return [list(context.null_values)] if context.null_values else []
    groups: dict[str, list[str]] = {}
    for name, null_value in context.null_values.items():
        groups.setdefault(f"array of {name}" if np.ndim(null_value) else repr(null_value), []).append(name)
    return list(groups.values())


def _call_at_each_level(
    configured_method: ConfiguredMethod,
    sample: Sample,
    context: EvaluationContext,
    names: Sequence[str],
    levels: tuple[float, ...],
    warning_log: WarningLog,
) -> CallOutput:
    def is_requested(name: str) -> bool:
        if name not in context.null_values and context.on_unrequested_estimand:
            context.on_unrequested_estimand(name)
        return name in names

    method = configured_method.method
    null_value = context.null_values[names[0]]
    # Third-party libraries make their intervals follow `alternative`, so those come from a second, two-sided call.
    may_be_one_sided = context.alternative != "two-sided" and not method.has_two_sided_limits
    outputs = []
    for call_levels in [(level,) for level in levels] if "level" in method.requested_arguments else [levels]:
        call = _bind_call(configured_method, sample, context, call_levels, null_value, is_requested, warning_log)
        output = call.execute()
        if may_be_one_sided and any(estimate.intervals for estimate in output.estimates.values()):
            call.arguments["alternative"] = "two-sided"
            for name, two_sided in call.execute().estimates.items():
                if name in output.estimates:
                    output.estimates[name].intervals |= two_sided.intervals
        outputs.append(output)
    for output in outputs[1:]:
        outputs[0].merge(output)
    return outputs[0]


def _bind_call(
    configured_method: ConfiguredMethod,
    sample: Sample,
    context: EvaluationContext,
    levels: tuple[float, ...],
    null_value: PerReplicate,
    is_requested: Callable[[str], bool],
    warning_log: WarningLog,
) -> MethodCall:
    """Match the method's parameters, by name, to the sample's arrays and the values in `context`."""
    method = configured_method.method
    constants = dict(configured_method.options)
    for name in method.required_inputs:
        if name not in sample.names:
            if name not in context.parameters:
                valid_names = [*sample.names, *context.parameters, "level", "alpha", "alternative", "null_value"]
                raise build_unknown_name_error(f"argument of the method {configured_method.label}:", name, valid_names)
            constants[name] = context.parameters[name]

    available = {
        "level": levels[0] if levels else math.nan,
        "alpha": context.alpha,
        "alternative": context.alternative,
        "null_value": null_value,
        **context.extra_arguments,
    }
    arguments = {}
    create_rng = None
    for name in method.requested_arguments:
        if name in available:
            arguments[name] = available[name]
        elif name == "rng" and context.stream_key is not None:
            create_rng = functools.partial(_create_generator, context, sample.replicate_count)
        else:
            raise InputError(f"Method '{configured_method.label}' takes `{name}`, which its caller does not supply.")
    return MethodCall(
        configured_method=configured_method,
        sample=select_method_inputs(sample, method),
        constants=constants,
        arguments=arguments,
        levels=levels,
        is_requested=is_requested,
        create_rng=create_rng,
        warning_log=warning_log,
        start=context.start,
        create_call_site=(
            functools.partial(CallSite, configured_method, context, levels, null_value, is_requested)
            if method.inner
            else None
        ),
    )


def _create_generator(context: EvaluationContext, replicate_count: int, indices: IntArray | None) -> BatchGenerator:
    """Create the `rng` argument for the replicates at `indices` of the sample, or for all."""
    assert context.stream_key is not None
    if context.stream_indices is None:
        return BatchGenerator(context.stream_key, context.start, replicate_count, indices)
    stream_indices = context.stream_indices if indices is None else context.stream_indices[indices]
    first, last = int(stream_indices.min()), int(stream_indices.max())
    return BatchGenerator(context.stream_key, first, last - first + 1, stream_indices - first)


def _build_result(
    configured_method: ConfiguredMethod,
    replicate_count: int,
    context: EvaluationContext,
    name: str,
    levels: tuple[float, ...],
    output: CallOutput,
) -> EstimandResult:
    returned = output.estimates[name] if name in output.estimates else BatchEstimate()
    null_value = context.null_values[name]
    has_fixed_null = name in output.fixed_null_estimands
    if returned.has_own_test and not configured_method.method.inner:  # a wrapper knows the whole context
        requested_arguments = configured_method.method.requested_arguments
        has_fixed_null = "null_value" not in requested_arguments
        if context.alternative != "two-sided" and "alternative" not in requested_arguments:
            raise InputError(
                f"Method '{configured_method.label}' returns a {'decision' if returned.p_value is None else 'p value'} "
                "but has no `alternative` parameter, "
                f'so it cannot be scored with alternative = "{context.alternative}".'
            )
        if "null_value" in requested_arguments and not isinstance(null_value, np.ndarray) and math.isnan(null_value):
            returned.p_value = returned.rejected = None

    candidates = [*context.input_failures]
    if name in context.estimand_failures:
        candidates.append(context.estimand_failures[name])
    for key, exception in output.exceptions.items():
        mask = np.zeros(replicate_count, bool)
        mask[exception.indices] = True
        candidates.append(Failure(key, exception.message, mask, exception.traceback))
    failures, valid_mask = partition_failures(candidates + find_failures(returned), replicate_count)

    valid = returned
    if valid_mask is not None:
        valid = returned.select_replicates(valid_mask)
        null_value = select_replicates(null_value, valid_mask)
    return EstimandResult(
        returned=returned,
        inference=derive_inference(valid, levels, null_value, context.alternative, context.alpha),
        valid_mask=valid_mask,
        failures=failures,
        warnings=output.warnings,
        has_fixed_null=has_fixed_null,
    )

"""Methods that wrap a method: they evaluate it on parts, resamples or imputations of their sample.

A wrapper is a built-in factory (`bind=True`) with the option `method`, which it receives as a `ConfiguredMethod`.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import numpy as np

from mcstudy.errors import InputError
from mcstudy.evaluation.batch_estimate import PerReplicate
from mcstudy.evaluation.call_site import CALL_SITE_ARGUMENT, CallSite
from mcstudy.evaluation.evaluator import EstimandResult, EvaluationContext, discover_estimands, evaluate_method
from mcstudy.evaluation.failures import ForwardedReason
from mcstudy.evaluation.method_call import CapturedException
from mcstudy.kernels.compilation.jit import Array, BoolArray, IntArray
from mcstudy.kernels.sampling.streams import BatchGenerator, derive_stream_key
from mcstudy.kernels.statistics.deferred import DeferredArray
from mcstudy.model.binding import KeywordFunction
from mcstudy.model.configured_method import ConfiguredMethod
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import Method
from mcstudy.model.parameters import ParameterSpec
from mcstudy.model.sample import Sample, build_batch_sample

InnerMethod = Annotated[Any, ParameterSpec(is_untyped=True)]
"""The annotation of the option `method`. The resolver replaces its value by a `ConfiguredMethod`."""


class InnerMethodError(RuntimeError):
    """The inner method raised an exception for every replicate, so its estimands are unknown."""


def _take_columns(value: Any, indices: IntArray) -> Any:
    """Index `value`, or each value of a dict, if it has one element for each replicate."""
    if isinstance(value, dict):
        return {name: _take_columns(item, indices) for name, item in value.items()}
    return value[indices] if isinstance(value, np.ndarray) and value.ndim else value


class WrappedCall:
    """The inputs of a wrapper for a batch of replicates, and the means to evaluate its inner method.

    Attributes:
        arrays: The requested arrays that the design has, shaped (observation, ..., replicate).
        values: The requested design parameters, and any arrays of shape (replicate,), such as draws from a prior.
        rng: The wrapper's own generator, if it was built with `takes_rng`.
        replicate_count: The number of replicates.
        levels: The confidence levels at which the wrapper is scored.
        alpha: The study's significance level.
        alternative: The study's alternative hypothesis.
    """

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._site: CallSite = arguments[CALL_SITE_ARGUMENT]
        wrapper = self._site.wrapper
        assert wrapper.method.inner
        self._inner = wrapper.method.inner.with_changes(
            estimands=wrapper.estimands, default_estimand=wrapper.default_estimand
        )
        names = [name for name in (*wrapper.method.required_inputs, *wrapper.method.optional) if name in arguments]
        if wrapper.method.takes_all_arrays:
            supplied_names = {CALL_SITE_ARGUMENT, *wrapper.method.requested_arguments}
            names = [name for name in arguments if name not in supplied_names]
        self.arrays: dict[str, Array] = {
            name: arguments[name]
            for name in names
            if isinstance(arguments[name], np.ndarray | DeferredArray) and arguments[name].ndim > 1
        }
        self._incomplete_names: list[str] = []
        if self._inner.method.masked and not wrapper.method.reads_masks:
            # The wrapper only selects and repeats subjects, so NaN can carry the masks through its code.
            self._incomplete_names = [name for name, values in self.arrays.items() if np.ma.is_masked(values)]
            self.arrays = {
                name: np.ma.filled(values.astype(float), np.nan)
                if name in self._incomplete_names
                else np.ma.getdata(values)
                for name, values in self.arrays.items()
            }
        self.values = {name: arguments[name] for name in names if name not in self.arrays}
        self.rng: BatchGenerator = arguments.get("rng")  # type: ignore[assignment]
        self.replicate_count = len(self._site.indices)
        self.levels = self._site.levels
        self.alpha = self._site.context.alpha
        self.alternative = self._site.context.alternative
        self._null_values = dict(self._site.context.null_values)

    def get_null_value(self, name: str) -> PerReplicate:
        """Return the null value of an estimand that `evaluate` has returned; NaN if there is none."""
        null_value: PerReplicate = _take_columns(self._null_values[name], self._site.indices)
        return null_value

    def evaluate(
        self,
        arrays: Mapping[str, Any],
        stream: str,
        *,
        replicates: IntArray | None = None,
        repeats: int = 1,
        repeat_indices: IntArray | None = None,
        values: Mapping[str, Any] = frozendict(),
        uses_test: bool = False,
        **settings: Any,
    ) -> dict[str, EstimandResult]:
        """Evaluate the inner method, and return its result for each estimand that the study requests.

        Args:
            arrays: Replace `self.arrays`. Their last axis has `repeats` consecutive columns for each replicate.
            stream: Names the inner method's random stream, which is independent of the wrapper's and of other names.
            replicates: The indices of the replicates that `arrays` cover; by default all.
            repeats: The number of columns for each replicate, such as imputations.
            repeat_indices: To evaluate only some of those columns, each one's index below `repeats`. `replicates`
                then has an element for each column too.
            values: Replace entries of `self.values`.
            uses_test: Whether the wrapper's result depends on the inner method's test. If not, that is two-sided.
            **settings: Replace the `levels`, `alpha` or `alternative` of the study. `levels=()` requests no interval.
        """
        replicates = np.arange(self.replicate_count) if replicates is None else replicates
        owners = replicates if repeats == 1 or repeat_indices is not None else np.repeat(replicates, repeats)
        inputs = _take_columns(self.values, owners) | dict(values)
        varying = {name: value for name, value in inputs.items() if isinstance(value, np.ndarray)}
        masked = {name: np.ma.MaskedArray(arrays[name], np.isnan(arrays[name])) for name in self._incomplete_names}
        sample = build_batch_sample({**varying, **arrays, **masked}, len(owners))
        if rescale := self._site.context.rescale:
            sample = rescale(sample)
        settings = settings if uses_test else {"alternative": "two-sided"} | settings
        context = self._build_context(stream, owners, repeats, repeat_indices, inputs)._replace(**settings)
        if not context.levels and "level" in self._inner.method.requested_arguments:
            context = context._replace(levels=self.levels[:1])
        indices = self._site.indices[owners]
        if not self._null_values:
            self._discover_estimands(sample, context, indices)
        context = context._replace(null_values=_take_columns(self._null_values, indices))
        results = evaluate_method(self._inner, sample, context)
        for name, result in results.items():
            if uses_test and result.has_fixed_null:
                self._site.output.fixed_null_estimands.add(name)
            self._forward_warnings(result.warnings, indices)
        return results

    def _build_context(
        self, stream: str, owners: IntArray, repeats: int, repeat_indices: IntArray | None, inputs: Mapping[str, Any]
    ) -> EvaluationContext:
        outer = self._site.context
        indices = self._site.indices[owners]
        stream_key = stream_indices = None
        if "rng" in self._inner.method.requested_arguments and outer.stream_key is not None:
            stream_key = derive_stream_key(outer.stream_key.tolist(), self._inner.method.name, stream)
            outer_indices = outer.start + indices if outer.stream_indices is None else outer.stream_indices[indices]
            offsets = np.arange(len(owners)) % repeats if repeat_indices is None else repeat_indices
            stream_indices = outer_indices * repeats + offsets
        return outer._replace(
            null_values={},
            levels=self.levels,
            parameters={**outer.parameters, **inputs},
            extra_arguments=_take_columns(dict(outer.extra_arguments), indices),
            stream_key=stream_key,
            stream_indices=stream_indices,
            input_failures=(),
            estimand_failures={},
        )

    def _discover_estimands(self, sample: Sample, context: EvaluationContext, indices: IntArray) -> None:
        site = self._site
        null_value = _take_columns(site.null_value, indices)
        output = discover_estimands(self._inner, sample, context, null_value, site.is_requested)
        if output.exceptions and not output.estimates:
            raise InnerMethodError(next(iter(output.exceptions.values())).traceback)
        self._null_values = dict.fromkeys(output.estimates, site.null_value)

    def _forward_warnings(self, warnings: Mapping[str, CapturedException], indices: IntArray) -> None:
        for key, warning in warnings.items():
            forwarded = self._site.output.warnings.setdefault(key, CapturedException(warning.message))
            forwarded.indices = np.union1d(forwarded.indices, indices[warning.indices]).astype(int).tolist()


def forward_failures(result: EstimandResult, repeats: int = 1) -> dict[str, BoolArray]:
    """Return the failures of `result` as `Estimate.failed`. A replicate fails if any of its `repeats` columns does."""
    return {ForwardedReason(failure): failure.mask.reshape(-1, repeats).any(axis=1) for failure in result.failures}


def require_inner_method(wrapper_name: str, method: ConfiguredMethod | None) -> ConfiguredMethod:
    """Return the option `method` of a wrapper, or raise `InputError` if the study does not set it."""
    if method is None:
        raise InputError(
            f'{wrapper_name} requires the option method, as in {{ name = "{wrapper_name}", method = "..." }}.'
        )
    return method


def _call_wrapper(function: Callable[[WrappedCall], Mapping[str, Estimate]], arguments: Mapping[str, Any]) -> Any:
    return function(WrappedCall(arguments))


def build_wrapper(
    function: Callable[[WrappedCall], Mapping[str, Estimate]],
    inner: ConfiguredMethod,
    *,
    inputs: Sequence[str] = (),
    optional: Sequence[str] = (),
    takes_rng: bool = False,
    check: Callable[..., None] | None = None,
    doc: str = "",
    **settings: Any,
) -> Method:
    """Build the batch method that calls `function`, with the arrays, estimands, checks and truths of `inner`.

    Args:
        function: Returns {estimand: Estimate}, with the keys that `WrappedCall.evaluate` returns. It must be picklable.
        inner: The option `method`.
        inputs: Arrays and design parameters that the wrapper needs besides those of `inner`.
        optional: Arrays that it receives only if the design has them.
        takes_rng: Whether it uses `WrappedCall.rng`.
        check: Like the `check` of a method. It runs as well as that of `inner`.
        doc: The description of the wrapper.
        **settings: Further arguments of `Method`, which replace those that are copied from `inner`.
    """
    method = inner.method
    required_names = dict.fromkeys([*method.required_inputs, *inputs])
    supplied_names = method.requested_arguments & {"rng", "truth"} | ({"rng"} if takes_rng else set())
    inherited: dict[str, Any] = {
        "estimands": method.estimands,
        "optional": [name for name in dict.fromkeys([*method.optional, *optional]) if name not in required_names],
        "ordinal": method.is_ordinal,
        "scales": method.scales,
        "truth": method.truth,
        "has_true_values": method.has_true_values,
        "iterative": method.is_iterative,
        "masked": method.masked,
        "all_arrays": method.takes_all_arrays,
    }
    keyword_function = KeywordFunction(
        functools.partial(_call_wrapper, function), [*required_names, *sorted(supplied_names)], doc
    )
    wrapper = Method(keyword_function, batch=True, check=check, **(inherited | settings))
    wrapper.inner = inner
    wrapper.reads_masks = bool(settings.get("masked"))
    return wrapper

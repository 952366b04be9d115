"""Validate a method's return value and convert it to `BatchEstimate`s."""

import numbers
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from mcstudy.errors import InputError
from mcstudy.evaluation.batch_estimate import BatchEstimate, ExtraKey, Interval
from mcstudy.evaluation.failures import NO_RESULT
from mcstudy.kernels.compilation.jit import Array, FloatArray, as_readonly_float_array
from mcstudy.model.configured_method import ConfiguredMethod
from mcstudy.model.estimate import NUMERIC_FIELDS, Estimate
from mcstudy.model.tails import PValue

# Accepted as extras or as estimands, these would silently be missing from the summary.
_MISNAMED_FIELDS = {
    "value": "estimate", "est": "estimate", "stderr": "se", "std_err": "se", "SE": "se", "dof": "df",
    "pvalue": "p", "p_value": "p", "pval": "p", "low": "lower", "high": "upper", "ci": "lower and upper",
}  # fmt: skip
_EMPTY_ESTIMATE = Estimate()


def extract_estimates(
    returned: Any, configured_method: ConfiguredMethod, is_requested: Callable[[str], bool]
) -> dict[str, Estimate]:
    """Return the requested estimates in a method's return value, by estimand. A value of None is omitted."""
    if returned is None:
        return {}
    if not isinstance(returned, dict | frozendict):
        return {configured_method.default_estimand: _coerce_estimate(returned, configured_method, allow_number=False)}
    return {
        name: value if type(value) is Estimate else _coerce_estimate(value, configured_method, allow_number=True)
        for name, value in returned.items()
        if value is not None and is_requested(name)
    }


def _coerce_estimate(value: Any, configured_method: ConfiguredMethod, allow_number: bool) -> Estimate:
    if callable(value):  # a lazy estimate, computed only if its estimand is requested
        value = value()
    if isinstance(value, Estimate):
        return value
    is_sequence = isinstance(value, tuple | list) and not hasattr(value, "pvalue")
    is_array = isinstance(value, np.ndarray) and value.ndim == 1 + configured_method.method.batch
    if (is_sequence or is_array) and len(value) == 2:
        return Estimate(lower=value[0], upper=value[1])
    if allow_number and isinstance(value, numbers.Real | np.ndarray):
        return Estimate(value)
    raise InputError(
        f"Method '{configured_method.label}' returned an unsupported value, {value!r:.50}. Expected "
        "mcstudy.Estimate(estimate, se=..., p=...), a (lower, upper) pair, or a dict of these keyed by estimand."
    )


def validate_estimand_names(names: Collection[str], label: str) -> None:
    """Reject a returned dict such as {"estimate": ..., "se": ...}, whose keys `names` are not estimands."""
    if len({*names}.intersection([*NUMERIC_FIELDS, *_MISNAMED_FIELDS])) > 1:
        raise InputError(
            f"Method '{label}' returned a dict with the keys {', '.join(names)}. Its keys must be estimands; "
            "pass these values to mcstudy.Estimate(estimate, se=..., lower=..., upper=..., p=...)."
        )


def stack_estimates(replicate_estimates: Sequence[Estimate | None], label: str) -> Estimate:
    """Stack a per-replicate method's estimates into one `Estimate` of arrays. None marks a failed replicate."""
    estimates = [_EMPTY_ESTIMATE if estimate is None else estimate for estimate in replicate_estimates]
    stacked = Estimate()
    for name in NUMERIC_FIELDS:
        setattr(stacked, name, _stack_numbers([*map(operator.attrgetter(name), estimates)], name, label))
    if stacked.df is not None:  # a replicate with no df uses the normal distribution, whatever the others use
        stacked.df = np.where([estimate.df is None for estimate in estimates], np.inf, stacked.df)
    for name in dict.fromkeys([*estimate.extras for estimate in estimates if estimate.extras]):
        stacked.extras[name] = _stack_numbers([estimate.extras.get(name) for estimate in estimates], name, label)

    reasons = dict.fromkeys([reason for estimate in estimates if estimate.failed for reason in estimate.failed])
    failure_masks = {
        reason: [bool(estimate.failed and estimate.failed.get(reason)) for estimate in estimates] for reason in reasons
    }
    stacked.failed = failure_masks | {NO_RESULT: [estimate is None for estimate in replicate_estimates]}

    def stack_limits(level: float) -> tuple[FloatArray | None, FloatArray | None]:
        pairs = [estimate.limits(level) if estimate.limits else (None, None) for estimate in estimates]
        lower = _stack_numbers([pair[0] for pair in pairs], "limit", label)
        upper = _stack_numbers([pair[1] for pair in pairs], "limit", label)
        return lower, upper

    if any(map(operator.attrgetter("limits"), estimates)):
        stacked.limits = stack_limits
    return stacked


def _stack_numbers(values: list[Any], field_name: str, label: str) -> FloatArray | None:
    if not values or (values[0] is None and len({*map(type, values)}) == 1):
        return None
    try:
        return np.array(values, dtype=float).reshape(len(values))
    except TypeError, ValueError:  # possibly a mixture of numbers and one-element arrays
        pass
    try:
        return np.array([np.asarray(value, dtype=float).item() for value in values])
    except TypeError, ValueError:
        raise InputError(f"Method '{label}' must return one number as its {field_name}.") from None


def _validate_fields(estimate: Estimate, label: str) -> None:
    if estimate.rejected is not None and estimate.p is not None:
        raise InputError(f"Method '{label}' passes both p= and rejected= to Estimate. Pass only one.")
    for name in estimate.extras:
        if name in _MISNAMED_FIELDS:
            raise InputError(f"Method '{label}' passes {name}= to Estimate, which names it {_MISNAMED_FIELDS[name]}.")


def build_batch_estimate(
    estimate: Estimate, configured_method: ConfiguredMethod, levels: tuple[float, ...], replicate_count: int
) -> BatchEstimate:
    """Convert every field of `estimate` to shape (replicate_count,). A scalar `df` stays a scalar."""
    label = configured_method.label
    _validate_fields(estimate, label)
    result = BatchEstimate()
    if estimate.estimate is not None:
        result.estimate = _coerce_array(estimate.estimate, replicate_count, "estimate", label)
    if estimate.se is not None:
        result.se = _coerce_array(estimate.se, replicate_count, "se", label)
    if isinstance(estimate.df, int | float | np.number):
        result.df = float(estimate.df)
    elif estimate.df is not None:
        result.df = _coerce_array(estimate.df, replicate_count, "df", label)
    if isinstance(estimate.p, PValue) and np.shape(estimate.p.tails[0].statistic) == (replicate_count,):
        result.p_value = estimate.p
    elif estimate.p is not None:
        result.p_value = _coerce_array(estimate.p, replicate_count, "p", label)
    if estimate.rejected is not None:
        result.rejected = _coerce_array(estimate.rejected, replicate_count, "rejected", label)

    for level, (lower, upper) in _collect_limits(estimate, configured_method, levels).items():
        result.intervals[level] = Interval(
            lower=_coerce_array(-np.inf if lower is None else lower, replicate_count, "lower limit", label),
            upper=_coerce_array(np.inf if upper is None else upper, replicate_count, "upper limit", label),
        )
    if estimate.failed:
        for reason, mask in estimate.failed.items():
            result.failure_masks[reason] = _coerce_array(mask, replicate_count, "failures", label, bool)
    extra_level = levels[0] if "level" in configured_method.method.requested_arguments else None
    for name, values in estimate.extras.items():
        key = name if isinstance(name, ExtraKey) else ExtraKey(name, extra_level)  # a wrapper forwards its keys
        result.extras[key] = _coerce_array(values, replicate_count, key.name, label)
    return result


def _collect_limits(
    estimate: Estimate, configured_method: ConfiguredMethod, levels: tuple[float, ...]
) -> dict[float, tuple[Any, Any]]:
    if estimate.limits is not None:
        return {level: estimate.limits(level) for level in levels}
    if estimate.lower is None and estimate.upper is None:
        return {}
    method = configured_method.method
    if "level" not in method.requested_arguments and method.level is None:
        raise InputError(
            f"Method '{configured_method.label}' returns lower and upper limits at an unknown level. "
            "Add a parameter named level, or declare the level that it uses: @mcstudy.method(level=0.95)."
        )
    return {levels[0]: (estimate.lower, estimate.upper)}


def _coerce_array(values: Any, replicate_count: int, field_name: str, label: str, dtype: type = float) -> Array:
    try:
        array: Array = np.asarray(values, dtype)
    except TypeError, ValueError:
        raise InputError(f"Method '{label}' must return numbers as its {field_name}.") from None
    if array.shape != (replicate_count,):
        if array.shape not in ((), (1,), (1, replicate_count)):
            raise InputError(
                f"Method '{label}' returned its {field_name} with shape {array.shape}, expected ({replicate_count},). "
                "Batch arrays are (observation, replicate), so reduce them with axis=0."
            )
        array = np.broadcast_to(array.ravel(), replicate_count)
    return as_readonly_float_array(array) if dtype is float else array

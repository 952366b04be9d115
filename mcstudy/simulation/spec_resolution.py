"""Complete a study's specification from the preflight's discoveries, and validate the estimands that it names."""

import dataclasses
import difflib
from collections.abc import Collection, Sequence

from mcstudy.errors import InputError, RunError, build_unknown_name_error
from mcstudy.model.configured_method import ConfiguredMethod
from mcstudy.model.estimand import match_either_name, match_name
from mcstudy.model.scales import Scale
from mcstudy.scoring.optional_measures import build_optional_measures
from mcstudy.simulation.preflight_probes import DiscoveryResult
from mcstudy.study.notices import describe_borrowed_estimands, describe_low_levels
from mcstudy.study.specification import SimulationSpec

_UNNAMED = ""  # the estimand of a return value that is not a dict, until it is resolved


class MethodAlwaysFailedError(RunError):
    """A method had no valid replicate in any cell of the preflight."""

    @classmethod
    def from_reason(cls, label: str, reason: str) -> MethodAlwaysFailedError:
        """Build the error for the method `label`; `reason` is a traceback or a list of failures."""
        return cls(f"Method '{label}' never succeeded in the preflight, so nothing was run.\n{reason}")


def resolve_spec(
    spec: SimulationSpec, discoveries: Sequence[DiscoveryResult], uses_default_methods: bool, reference: str | None
) -> SimulationSpec:
    """Return `spec` with each method and its estimands determined.

    Args:
        spec: The specification as the study file gives it.
        discoveries: The results of `discover_cell` in one or more cells.
        uses_default_methods: Whether to drop, instead of rejecting, a method that returns no requested estimand.
        reference: The label of the reference method, which is never dropped.
    """
    truth_names = list(dict.fromkeys(name for discovery in discoveries for name in discovery.truth_names))
    methods = [_resolve_method(spec, method, discoveries) for method in spec.configured_methods]
    named_estimands = list(dict.fromkeys(name for method in methods for name in method.estimands if name))
    methods = [_resolve_default_estimand(spec, method, truth_names, named_estimands) for method in methods]

    for discovery in discoveries:
        _validate_returned_estimands(spec, discovery, truth_names)
    _validate_named_estimands(spec, methods, truth_names)
    _validate_rank_null_values(spec)
    spec = dataclasses.replace(
        spec,
        configured_methods=_select_methods(spec, methods, uses_default_methods, reference),
        inferred_kinds={name: kind for discovery in discoveries for name, kind in discovery.inferred_kinds.items()},
    )
    notices = (*describe_low_levels(spec.levels), *describe_borrowed_estimands(spec, truth_names))
    return dataclasses.replace(spec, notices=notices)


def _resolve_method(
    spec: SimulationSpec, configured_method: ConfiguredMethod, discoveries: Sequence[DiscoveryResult]
) -> ConfiguredMethod:
    if configured_method.candidate_methods:
        configured_method = _select_candidate(configured_method, {*discoveries[0].array_names, *spec.design.parameters})
    if configured_method.estimands:
        return configured_method
    label = configured_method.label
    names = tuple(dict.fromkeys(name for discovery in discoveries for name in discovery.returned[label]))
    if not names:
        errors = (discovery.errors[label] for discovery in discoveries if label in discovery.errors)
        raise MethodAlwaysFailedError.from_reason(label, next(errors, "It returned nothing."))
    return dataclasses.replace(configured_method, estimands=names)


def _select_candidate(configured_method: ConfiguredMethod, available_inputs: set[str]) -> ConfiguredMethod:
    """Select, among built-in methods of one name, the one that uses the most of `available_inputs`."""
    candidates = configured_method.candidate_methods
    runnable = [method for method in candidates if available_inputs.issuperset(method.required_inputs)]
    runnable = runnable or [configured_method.method]
    max_input_count = max(len(method.required_inputs) for method in runnable)
    best = [method for method in runnable if len(method.required_inputs) == max_input_count]
    if len(best) > 1:
        innermost = [method.list_wrapped_methods()[-1] for method in best]
        names = " or ".join(f'"{method.designs[0]}.{method.name}"' for method in innermost)
        raise InputError(f"The method name '{innermost[0].name}' is ambiguous. Write {names}.")
    return dataclasses.replace(
        configured_method, method=best[0], estimands=best[0].estimand_names, candidate_methods=()
    )


def _resolve_default_estimand(
    spec: SimulationSpec, configured_method: ConfiguredMethod, truth_names: list[str], named_estimands: list[str]
) -> ConfiguredMethod:
    """Determine the estimand of a return value that is an `Estimate` or a (lower, upper) pair instead of a dict."""
    estimands = configured_method.estimands
    if _UNNAMED not in estimands:
        if len(estimands) == 1:
            return dataclasses.replace(configured_method, default_estimand=estimands[0])
        return configured_method
    user_estimands = [estimand.name for estimand in spec.estimands if estimand.is_from_user_file]
    candidates = (
        spec.requested_estimands
        or named_estimands
        or list(dict.fromkeys([*truth_names, *user_estimands]))
        or list(spec.null_values)
        or ["estimate"]
    )
    default = candidates[0]
    if len(candidates) > 1 or "*" in default:
        raise InputError(
            f"Method '{configured_method.label}' does not name its estimand ({', '.join(candidates)}). "
            f'Return {{"{default}": ...}}, or set estimands = ["{default}"] in the study.'
        )
    estimands = tuple(default if name == _UNNAMED else name for name in estimands)
    return dataclasses.replace(configured_method, default_estimand=default, estimands=estimands)


def _validate_returned_estimands(spec: SimulationSpec, discovery: DiscoveryResult, truth_names: list[str]) -> None:
    """Reject an estimand without a true value if it is probably misspelt. A user's design may lack true values."""
    for label, returned in discovery.returned.items():
        for name, needs_truth in returned.items():
            estimand = spec.find_estimand(name)
            if name in truth_names and spec.design.built_in and estimand and estimand.is_from_user_file:
                raise InputError(f"Design '{spec.design.name}' already defines the estimand '{name}'; rename yours.")
            if not name or name in truth_names or name in discovery.definable_names or not spec.is_requested(name):
                continue
            if not isinstance(name, str):
                raise InputError(f"Method '{label}' returned the key {name!r}; an estimand's name must be a string.")
            is_near_match = difflib.get_close_matches(name.lower(), truth_names, n=1, cutoff=0.85)
            if (needs_truth and spec.design.states_all_truths) or is_near_match:
                error = build_unknown_name_error(f"estimand from the method {label}:", name, truth_names)
                raise InputError(f"{error} Define a new one with @mcstudy.estimand.")


def _validate_named_estimands(
    spec: SimulationSpec, methods: Sequence[ConfiguredMethod], truth_names: list[str]
) -> None:
    """Reject a setting that names an estimand which no method returns."""
    patterns = [pattern for method in methods for pattern in method.estimands]
    matched = [name for name in truth_names if any(match_name(name, pattern) for pattern in patterns)]
    returned = list(dict.fromkeys([*matched, *(pattern for pattern in patterns if "*" not in pattern)]))

    requested = spec.requested_estimands or ()
    names_by_setting: dict[str, Collection[str]] = {
        "estimands": [pattern for pattern in requested if not any(match_name(name, pattern) for name in returned)],
        "null_values": spec.null_values,
    }
    for measure in build_optional_measures(spec):
        names_by_setting |= measure.get_named_estimands()
    for setting, names in names_by_setting.items():
        for name in names:
            if name in returned:
                continue
            if name in truth_names:
                raise InputError(f"{setting}: none of this study's methods returns the estimand '{name}'.")
            raise build_unknown_name_error(f"estimand in {setting}:", name, returned)


def _validate_rank_null_values(spec: SimulationSpec) -> None:
    if all(Scale(name).has_true_values for name in spec.scales or ()):
        return
    for name, value in spec.null_values.items():
        estimand = spec.find_estimand(name)
        if value != (estimand.null if estimand else None):
            raise InputError(
                f"null_values.{name} is {value:g}, but on the rank scale only the natural null can be tested."
            )


def _select_methods(
    spec: SimulationSpec, methods: Sequence[ConfiguredMethod], uses_default_methods: bool, reference: str | None
) -> tuple[ConfiguredMethod, ...]:
    """Return the methods that return a requested estimand."""
    requested = spec.requested_estimands
    if requested is None:
        return tuple(methods)
    selected = []
    for method in methods:
        if any(match_either_name(name, pattern) for name in method.estimands for pattern in requested):
            selected.append(method)
        elif not uses_default_methods or method.label == reference:
            raise InputError(
                f"Method '{method.label}' returns {', '.join(method.estimands)}, "
                f"none of which is in estimands ({', '.join(requested)})."
            )
    return tuple(selected)

"""Validation of the constraints that involve several parameters of one cell."""

from collections.abc import Callable, Mapping
from typing import Any

from mcstudy.errors import InputError
from mcstudy.model.declaration import call_with_available
from mcstudy.model.design import Design
from mcstudy.model.parameters import flatten_value
from mcstudy.model.precision import validate_parameter_precision
from mcstudy.model.priors import PriorSpec, compute_prior_quantiles

_PERCENT_LOWER_BOUNDS = {"location": 0, "effect": -100}


def validate_constraints(design: Design, values: Mapping[str, Any]) -> None:
    """Raise `ValueError` if a cell's `values` are invalid in its units, or fail the design's `check`."""
    if design.uses_percent_units(values):
        _validate_percent_values(design, values)
    validate_parameter_precision(design, values)
    if design.check:
        _call_check(design.check, values)


def clear_replaced_parameters(design: Design, assignment: Mapping[str, Any]) -> dict[str, None]:
    """Return None for each parameter that one in `assignment` replaces. Raise `InputError` if both are set."""
    cleared: dict[str, None] = {}
    for name, value in assignment.items():
        if value is not None and name in design.parameters and (replaced := design.parameters[name].replaces):
            if assignment.get(replaced) is not None:
                raise InputError(f"{name} replaces {replaced}, so set only one of them.")
            cleared[replaced] = None
    return cleared


def _validate_percent_values(design: Design, values: Mapping[str, Any]) -> None:
    for name, spec in design.parameters.items():
        bound = _PERCENT_LOWER_BOUNDS.get(spec.kind or "")
        value = values[name]
        if bound is None or value is None:
            continue
        is_too_low = value.prior.low < bound if isinstance(value, PriorSpec) else min(flatten_value(value)) <= bound
        if is_too_low:
            raise InputError(f"In percent units {name} must be above {bound}, not {value}.")


def _call_check(check: Callable[..., None], values: Mapping[str, Any]) -> None:
    """Call `check` on `values`. Each prior is set to both extremes of a large sample, and the others to medians."""
    priors = {name: value for name, value in values.items() if isinstance(value, PriorSpec)}
    if not priors:
        call_with_available(check, values)
        return
    medians = {name: compute_prior_quantiles(prior).median for name, prior in priors.items()}
    for owner in dict.fromkeys(prior.owner for prior in priors.values()):
        quantiles = compute_prior_quantiles(priors[owner])
        for extreme in (quantiles.minimum, quantiles.maximum):
            extremes = {name: extreme for name, prior in priors.items() if prior.owner == owner}
            try:
                call_with_available(check, {**values, **medians, **extremes})
            except ValueError as error:
                raise InputError(f"priors.{owner} can give {extreme:.4g}, and then: {error}") from None

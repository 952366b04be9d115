"""Check the inputs that pass between users' code and other code, and convert those whose meaning is unambiguous."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mcstudy.errors import InputError
from mcstudy.model.configured_method import ConfiguredMethod
from mcstudy.model.missing import select_method_inputs, sort_by_group
from mcstudy.model.precision import validate_value_range, validate_value_resolution
from mcstudy.model.sample import Sample, ShapeGroup, as_readonly
from mcstudy.study.specification import SimulationSpec


def validate_argument_names(
    spec: SimulationSpec, configured_method: ConfiguredMethod, parameters: Mapping[str, Any], sample: Sample
) -> None:
    """Raise `InputError` if an argument of a user's method could mean two things that have different values."""
    method = configured_method.method
    design_name = spec.design.name
    study_values = {"alpha": spec.alpha, "alternative": spec.alternative}
    for name in sorted(method.requested_arguments):
        is_equal = name in study_values and name in parameters and _is_same_value(parameters[name], study_values[name])
        if name in sample.names or (name in parameters and not is_equal):
            raise InputError(
                f"Method '{configured_method.label}' takes `{name}`, which the study supplies, but design "
                f"'{design_name}' has its own `{name}`. Rename it in the design."
            )
    for name, default in method.options.items():
        if name in configured_method.options:
            continue
        if name in sample.names:
            description = f"the array `{name}` of design '{design_name}'"
        elif name in parameters and not _is_same_value(parameters[name], default):
            description = f"the parameter {name} = {parameters[name]!r:.40} of design '{design_name}'"
        else:
            continue
        raise InputError(
            f"Method '{configured_method.label}' has the default {name}={default!r:.40}, which hides {description}. "
            f"Remove the default to receive the design's value, or set {name} as an option of the method."
        )


def _is_same_value(first: object, second: object) -> bool:
    return (
        isinstance(first, int | float | str | None) and isinstance(second, int | float | str | None) and first == second
    )


def prepare_for_built_in_method(
    sample: Sample, configured_method: ConfiguredMethod, outcome: tuple[str, ...]
) -> Sample:
    """Return a user's `sample` with booleans as 0 and 1, after checking the precision of its first replicate."""
    method = configured_method.method
    names = method.list_arrays(sample.names)
    first_arrays = sample.groups[0].arrays
    for name in names:
        values = sample.select_observed_values(name)
        validate_value_range(f"the array {name}", values)
        if name in outcome:
            validate_value_resolution(f"the array {name}", values)
    ignores_order = not (method.inner or method.masked or "rng" in method.requested_arguments or "cluster" in names)
    if "group" in names and ignores_order:
        sample = sort_by_group(select_method_inputs(sample, method), names)
    boolean_names = [name for name in names if first_arrays[name].dtype == bool]
    if not boolean_names:
        return sample
    groups = [
        ShapeGroup(indices, arrays | {name: as_readonly(arrays[name].astype(np.float64)) for name in boolean_names})
        for indices, arrays in sample.groups
    ]
    return sample.with_groups(groups)

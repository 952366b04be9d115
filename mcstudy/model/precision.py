"""Reject magnitudes that double precision cannot represent well enough for a result to be right."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from mcstudy.errors import InputError
from mcstudy.kernels.compilation.jit import Array
from mcstudy.model.design import Design
from mcstudy.model.parameters import flatten_value

# The MCSE of a variance's RMSE needs eighth powers, which overflow above 1e38 and underflow below 1e-38.
MAX_MAGNITUDE = 1e30
MIN_MAGNITUDE = 1e-30
# A standard error must be about a thousand rounding errors of the values, or coverage changes in its third digit.
_MIN_RELATIVE_SE = 2e-13
_MAX_SIZE = 1e7  # a larger sample is refused when it is drawn, with that reason
_MAX_LOG_MAGNITUDE = 100 * math.log(MAX_MAGNITUDE)
_PERCENT_SD_COUNT = 3  # the outcome must be representable this many SDs from its mean
_RANGE_ADVICE = f"outside {MIN_MAGNITUDE:g} to {MAX_MAGNITUDE:g}, so floating point cannot represent its powers"


def _list_magnitudes(value: Any) -> list[float]:
    """Return the absolute values of the numbers in `value`. A prior or a text has none."""
    if not isinstance(value, tuple):  # the usual case, which runs for each parameter of each cell
        return [abs(value)] if isinstance(value, (int, float)) else []
    return [abs(number) for number in flatten_value(value) if isinstance(number, int | float)]


def require_resolvable_sd(sd_name: str, sd: Any, location_name: str, location: Any, size: Any = 1) -> None:
    """Raise `InputError` if the standard error from `size` values with this `sd` is near their rounding error."""
    smallest_sd = min(_list_magnitudes(sd), default=math.inf)
    magnitude = max(_list_magnitudes(location), default=0.0)
    largest_size = min(max(_list_magnitudes(size), default=1), _MAX_SIZE)
    if smallest_sd < _MIN_RELATIVE_SE * math.sqrt(largest_size) * magnitude:
        raise InputError(
            f"{sd_name} is too small relative to {location_name} for floating point to represent the variation "
            f"(their ratio is {smallest_sd / magnitude:.2g}). Subtract a constant from the values."
        )


def validate_parameter_precision(design: Design, values: Mapping[str, Any]) -> None:
    """Raise `InputError` if the parameter `values` of a cell describe a sample that floats cannot represent."""
    specs = design.parameters
    for name in design.function_parameters:
        spec = specs[name]
        if spec.kind or design.built_in:
            is_scale = (spec.kind == "spread" or spec.above == 0) and spec.at_most == spec.below == math.inf
            for magnitude in _list_magnitudes(values[name]):
                if magnitude > MAX_MAGNITUDE or (is_scale and 0 < magnitude < MIN_MAGNITUDE):
                    raise InputError(f"{name} is {magnitude:g} in magnitude, {_RANGE_ADVICE}. Use other units.")
    if design.has_units:
        _validate_outcome_precision(design, values)


def _validate_outcome_precision(design: Design, values: Mapping[str, Any]) -> None:
    specs = design.parameters
    numeric_values = {name: value if _list_magnitudes(value) else None for name, value in values.items()}
    latent = design.get_latent_arguments({**numeric_values, "units": values["units"]})
    magnitudes = {name: max(_list_magnitudes(value), default=0.0) for name, value in latent.items() if specs[name].kind}
    largest_name = max(magnitudes, key=magnitudes.__getitem__)
    magnitude = magnitudes[largest_name]
    if design.uses_percent_units(values):
        extent = sum(
            value * (_PERCENT_SD_COUNT if specs[name].kind == "spread" else 1) for name, value in magnitudes.items()
        )
        if extent > _MAX_LOG_MAGNITUDE:
            raise InputError(f"In percent units {largest_name} puts the outcome {_RANGE_ADVICE}.")
        magnitude = max(magnitude, 100.0)  # the raw outcome's relative rounding error, in units of 100·ln
    sizes = tuple(value for name, value in latent.items() if specs[name].is_integer)
    for name in magnitudes:
        if specs[name].kind == "spread" and specs[name].above == 0:  # a component that may be 0 may be negligible
            require_resolvable_sd(name, latent[name], largest_name, magnitude, sizes)


def validate_value_range(name: str, values: Array) -> None:
    """Raise `InputError` if the largest of the floating-point `values` of the array `name` is too large or small."""
    if values.dtype.kind != "f":
        return
    magnitude = np.abs(values[np.isfinite(values)]).max(initial=0.0)
    if magnitude > MAX_MAGNITUDE or 0 < magnitude < MIN_MAGNITUDE:
        raise InputError(f"The largest magnitude in {name} is {magnitude:.3g}, {_RANGE_ADVICE}. Use other units.")


def validate_value_resolution(name: str, values: Array) -> None:
    """Raise `InputError` if the `values` of the outcome `name` differ, but only by about their rounding error."""
    finite = values[np.isfinite(values)].astype(float)
    if finite.size and 0 < np.ptp(finite) < _MIN_RELATIVE_SE * np.abs(finite).max():
        raise InputError(
            f"The values of {name} span only {np.ptp(finite):.3g} at the magnitude {np.abs(finite).max():.3g}, "
            "which floating point cannot distinguish from rounding error. Round them, or subtract a constant."
        )

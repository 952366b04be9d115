"""Design parameters that take one value for all groups or trials, or a list with a value for each.

A list arrives as a tuple. With priors, a value may be an array shaped (replicate,).
"""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np

from mcstudy.errors import require
from mcstudy.kernels.compilation.jit import Array, FloatArray
from mcstudy.kernels.sampling.streams import BatchGenerator
from mcstudy.model.distributions import Distribution
from mcstudy.model.parameters import ParameterSpec

MAX_TRIALS = 200  # true values need the covariance of every pair of trials

# The tuples of Sizes, Locations and Spreads may be nested, for a table of cells or of outcomes by group.
Sizes = Annotated[int | tuple[Any, ...], ParameterSpec(is_integer=True, at_least=2, allow_list=True)]
Locations = Annotated[float | tuple[Any, ...], ParameterSpec("location", allow_list=True)]
Spreads = Annotated[float | tuple[Any, ...], ParameterSpec("spread", above=0, allow_list=True)]
Effects = Annotated[float | tuple[float, ...], ParameterSpec("effect", allow_list=True)]
Correlations = Annotated[float | tuple[float, ...] | None, ParameterSpec(above=-1, below=1, allow_list=True)]


def broadcast_to_tuple(value: Any, count: int) -> tuple[Any, ...]:
    """Return `value` if it is a tuple, and otherwise a tuple that repeats it `count` times."""
    return value if isinstance(value, tuple) else (value,) * count


def as_tuple(value: Any) -> tuple[Any, ...]:
    """Return the values of an optional list parameter: none for None, and one for a single value."""
    return () if value is None else broadcast_to_tuple(value, 1)


def infer_list_length(declared_length: int | None, *values: Any, default: int = 3) -> int:
    """Return `declared_length`, or else the length of the first tuple in `values`, or else `default`."""
    return declared_length or next((len(value) for value in values if isinstance(value, tuple)), default)


def require_length(name: str, value: Any, count: int, item_name: str) -> None:
    """Raise `InputError` unless the parameter `name` is one number or a flat list with one for each `item_name`."""
    values = broadcast_to_tuple(value, count)
    require(not any(isinstance(item, tuple) for item in values), f"{name} must not contain nested lists.")
    require(
        len(values) == count,
        f"{name} must be one number, or a list of {count} (one for each {item_name}), not {len(values)}.",
    )


def build_group_codes(sizes: Sequence[int]) -> FloatArray:
    """Return the codes 1 to k of consecutive groups with these `sizes`, shaped (observation, 1)."""
    return np.repeat(np.arange(1.0, len(sizes) + 1), sizes)[:, None]


def stack_trial_values(values: Any) -> Any:
    """Stack a tuple of per-trial `values` to broadcast over (subject, trial, replicate). Return one value unchanged."""
    if not isinstance(values, tuple):
        return values
    if np.ndarray in map(type, values):
        values = np.broadcast_arrays(*values)
    return np.array(values).reshape(len(values), -1)


def draw_trials(
    rng: BatchGenerator, distribution: Distribution, true_values: Array, shifts: Any, error_sds: Any, trial_count: int
) -> FloatArray:
    """Draw each trial's shift and error and add them to `true_values`, which is shaped (subject, replicate).

    The result is shaped (subject, trial, replicate).
    """
    size = (len(true_values), trial_count)
    y = distribution.draw(rng, stack_trial_values(shifts), stack_trial_values(error_sds), size)
    y += true_values[:, None]
    return y

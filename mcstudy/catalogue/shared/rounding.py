"""Removal of floating-point error from true values, so that a true null hypothesis is recognised exactly."""

from typing import Any

import numpy as np


def round_negligible_to_zero(value: Any, magnitude: Any, tolerance: float = 1e-10) -> Any:
    """Return `value`, or 0 where it is within `tolerance` times `magnitude` of 0.

    `value` and `magnitude` are numbers, or with priors arrays shaped (replicate,).
    """
    return np.where(np.abs(value) <= tolerance * np.abs(magnitude), 0.0, value)[()]

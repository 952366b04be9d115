"""Differences between measurements, without the rounding error that would pass for variation in equal differences."""

from collections.abc import Callable

import numpy as np

from mcstudy.kernels.compilation.jit import Array, BoolArray, FloatArray
from mcstudy.kernels.statistics.deferred import find_shared_basis
from mcstudy.kernels.statistics.weighted import PaddedArray, get_padded_values

_ROUNDING_ERROR = 16 * np.finfo(float).eps  # relative to the measurements; it allows for a mean or a log of them
_SCREENING_TOLERANCE = 1e-9  # relative; the first two subjects may be much smaller than the others
_MAX_SIGNIFICANT_DIGITS = 10
_EXACT_FIT_TOLERANCE = 1e-12


def subtract_measurements(after: Array, before: Array) -> FloatArray:
    """Compute `after - before`, both shaped (subject, ..., replicate).

    In floating point 10.2 - 10.1 differs from 400.4 - 400.3. Where all the subjects' differences agree to within that
    error they become one rounded value, so that their variance is 0 and another group's equal change is equal.
    """
    if isinstance(after, PaddedArray):
        return after.with_values(subtract_measurements(after.values, get_padded_values(before)))
    if find_shared_basis(after, before):  # continuous draws, whose differences are never equal
        return after - before
    differences = np.subtract(after, before, dtype=float)
    if len(differences) < 2:
        return differences
    is_candidate = _screen_differences(after, before)
    if not is_candidate.any():  # always, for continuous data
        return differences

    candidates = differences[:, is_candidate]
    magnitudes = np.maximum(np.abs(after), np.abs(before))[:, is_candidate].max(axis=0)
    tolerances = _ROUNDING_ERROR * magnitudes
    is_constant = (np.ptp(candidates, axis=0) <= tolerances) & (tolerances > 0) & np.isfinite(tolerances)
    candidates[:, is_constant] = _round_differences(candidates[0, is_constant], tolerances[is_constant])
    differences[:, is_candidate] = candidates
    return differences


def _screen_differences(after: Array, before: Array) -> BoolArray:
    """Return where the first two subjects' differences are nearly equal."""
    first, second = after[0] - before[0], after[1] - before[1]
    return np.abs(second - first) <= _SCREENING_TOLERANCE * np.abs(before[0] + after[1])


def remove_subject_levels(y: Array) -> Array:
    """Return `y` (subject, trial, replicate) for an analysis within subjects, as changes if some may be constant."""
    if not isinstance(y, np.ndarray) or len(y) < 2 or not _screen_differences(y[:2, 1:], y[:2, :1]).any():
        return y
    return subtract_measurements(y, y[:, :1])


def remove_exact_fit_error(estimate: FloatArray, se: FloatArray, magnitude: Callable[[], FloatArray]) -> FloatArray:
    """Return `estimate`, with 0 where `se` is 0 and it is only the rounding error of terms as large as `magnitude()`.

    Otherwise that error would be infinitely significant.
    """
    if se.all():
        return estimate
    return np.where((se == 0) & (np.abs(estimate) <= _EXACT_FIT_TOLERANCE * magnitude()), 0.0, estimate)


def _round_differences(differences: FloatArray, tolerances: FloatArray) -> FloatArray:
    """Round `differences` to a power of 10 above their `tolerances`, keeping at most _MAX_SIGNIFICANT_DIGITS."""
    resolutions = np.maximum(tolerances, np.abs(differences) * 10.0**-_MAX_SIGNIFICANT_DIGITS)
    exponents = np.ceil(np.log10(resolutions))
    # Positive powers of 10 are exact, so the result is the float nearest to a decimal.
    powers = 10.0 ** np.abs(exponents)
    return np.where(exponents < 0, np.rint(differences * powers) / powers, np.rint(differences / powers) * powers)

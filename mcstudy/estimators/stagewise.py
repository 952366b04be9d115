"""Estimates and confidence limits after a group-sequential test, by the stagewise ordering of its outcomes.

An outcome is more extreme than another if it crosses the upper boundary at an earlier look, or has a larger z at the
same look. A limit is the effect under which a more extreme outcome has a given probability; 1/2 gives the
median-unbiased estimate. Each is tabulated once against z, so a replicate costs one interpolation.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from scipy import special

from mcstudy.estimators.boundaries import Continuation, compute_normal_density
from mcstudy.kernels.compilation.jit import FloatArray

_Z_STEP = 0.0125
_Z_GRID = np.arange(-2400, 2401) * _Z_STEP
_TABULATED = slice(1440, 3361, 4)  # z from -12 to 12
_MEAN_GRID = np.linspace(-20, 20, 401)
_EXTRAPOLATION_DISTANCE = 100.0


class StoppingRule(NamedTuple):
    """The information fraction of each look, and the bounds on z between which the trial continues."""

    fractions: tuple[float, ...]
    lower: tuple[float, ...]
    upper: tuple[float, ...]


@functools.lru_cache(maxsize=64)
def _tabulate_probits(rule: StoppingRule, look_index: int) -> FloatArray:
    """Tabulate Φ⁻¹(P(a more extreme outcome)) by the mean of the look's statistic, and by its observed value."""
    continuation = Continuation()
    earlier_probabilities = np.zeros(len(_MEAN_GRID))
    for index in range(look_index):
        means = _MEAN_GRID * math.sqrt(rule.fractions[index] / rule.fractions[look_index])
        earlier_probabilities += continuation.compute_upper_probability(rule.upper[index], means)
        correlation = math.sqrt(rule.fractions[index] / rule.fractions[index + 1])
        continuation = continuation.advance(rule.lower[index], rule.upper[index], correlation)
    midpoints = _Z_GRID + _Z_STEP / 2
    masses = compute_normal_density(midpoints - _MEAN_GRID[:, None]) * continuation.compute_probabilities(midpoints)
    upper_tails = np.cumsum(masses[:, ::-1], axis=1)[:, ::-1][:, _TABULATED] * _Z_STEP
    probabilities = np.clip(earlier_probabilities[:, None] + upper_tails, 1e-300, 1 - 1e-16)
    return np.maximum.accumulate(special.ndtri(probabilities), axis=0)


@functools.lru_cache(maxsize=1024)
def _tabulate_offsets(rule: StoppingRule, look_index: int, probability: float) -> tuple[FloatArray, FloatArray]:
    probit = special.ndtri(probability)
    means = [np.interp(probit, column, _MEAN_GRID) for column in _tabulate_probits(rule, look_index).T]
    z = _Z_GRID[_TABULATED]
    offsets = np.array(means) - z
    first_step, last_step = np.diff(offsets)[[0, -1]] / (z[1] - z[0]) * _EXTRAPOLATION_DISTANCE
    extended_z = np.array([z[0] - _EXTRAPOLATION_DISTANCE, *z, z[-1] + _EXTRAPOLATION_DISTANCE])
    return extended_z, np.array([offsets[0] - first_step, *offsets, offsets[-1] + last_step])


def compute_stagewise_offsets(rule: StoppingRule, look_index: int, z: FloatArray, probability: float) -> FloatArray:
    """Compute how far above the observed `z` its mean must be for a more extreme outcome to have `probability`.

    The trial stopped at `look_index`, from 0. At the first look the offset is Φ⁻¹(`probability`), as in a fixed design.
    """
    if look_index == 0:
        return np.full(len(z), special.ndtri(probability))
    return np.interp(z, *_tabulate_offsets(rule, look_index, probability))

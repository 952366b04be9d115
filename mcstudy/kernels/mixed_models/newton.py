"""Maximise a concave log likelihood by Newton's method with step halving, separately in each lane."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mcstudy.kernels.compilation.jit import BoolArray, FloatArray, IntArray, kernel
from mcstudy.kernels.mixed_models.arithmetic import sweep_pivot
from mcstudy.kernels.mixed_models.lanes import allocate_tiles, broadcast, maximum, select, view_lanes
from mcstudy.kernels.mixed_models.projected_newton import CONVERGED, DIVERGED, RUNNING

_DEVIANCE, _STATUS, _INITIAL_INFORMATION = range(3)  # rows of the scalar state
_MAX_ITERATIONS = 100
# Under separation the information in one direction falls by a factor of e in each step, and the steps do not shrink.
_VANISHING_INFORMATION = 1e-11

type Accumulator = Callable[[IntArray, FloatArray, FloatArray], None]


@kernel
def _advance_tiles(
    tiles: IntArray,
    row_count: int,
    system_tiles: FloatArray,
    trial_tiles: FloatArray,
    point_tiles: FloatArray,
    covariance_tiles: FloatArray,
    scalar_tiles: FloatArray,
) -> None:
    systems, trials, points = view_lanes(system_tiles), view_lanes(trial_tiles), view_lanes(point_tiles)
    covariances, scalars = view_lanes(covariance_tiles), view_lanes(scalar_tiles)
    size = trials.shape[1]
    for tile in tiles:
        system = systems[tile]
        is_running = scalars[tile, _STATUS] == RUNNING
        deviance, previous = system[size, size], scalars[tile, _DEVIANCE]
        is_accepted = is_running & (deviance <= previous + 1e-13 * (abs(previous) + row_count))
        scalars[tile, _DEVIANCE] = select(is_accepted, deviance, previous)
        largest = broadcast(0.0)
        for i in range(size):
            largest = maximum(system[i, i], largest)
        initial = select(previous == np.inf, largest, scalars[tile, _INITIAL_INFORMATION])
        scalars[tile, _INITIAL_INFORMATION] = initial
        is_diverging = is_running & ~is_accepted & (previous == np.inf)
        for i in range(size):
            is_diverging |= is_accepted & ~(system[i, i] > _VANISHING_INFORMATION * initial)
            sweep_pivot(system, i, system[i, i])
        squared_length = broadcast(0.0)
        for i in range(size):
            squared_length += system[i, size] * system[i, size]
            points[tile, i] = select(is_accepted, trials[tile, i], points[tile, i])
            trials[tile, i] = select(
                is_accepted, trials[tile, i] + system[i, size], 0.5 * (trials[tile, i] + points[tile, i])
            )
        # The basis is orthonormal, so this bounds the root mean square change of the linear predictor.
        is_converged = is_accepted & (squared_length < 1e-15 * row_count)
        for i in range(size):
            points[tile, i] = select(is_converged, trials[tile, i], points[tile, i])
            for j in range(size):
                covariances[tile, i, j] = select(is_converged, system[i, j], covariances[tile, i, j])
        status = select(is_converged, CONVERGED, scalars[tile, _STATUS])
        scalars[tile, _STATUS] = select(is_diverging, DIVERGED, status)


class Maximum(NamedTuple):
    """The result of `maximize_likelihood`. Arrays are shaped (tile, ..., lane)."""

    point: FloatArray
    covariance: FloatArray  # the inverse of the information
    deviance: FloatArray
    status: FloatArray  # DIVERGED: the maximum is at infinity. RUNNING: the iteration limit was reached


def maximize_likelihood(accumulate: Accumulator, start: FloatArray, is_excluded: BoolArray, row_count: int) -> Maximum:
    """Iterate from `start` (tile, parameter, lane), except in the lanes `is_excluded` (tile, lane).

    `accumulate` receives tile indices, the points, and an array (tile, parameter + 1, parameter + 1, lane). It fills
    in the information matrix, with the score in the last column and the deviance in the last element.
    """
    tile_count, size, _ = start.shape
    trial = allocate_tiles(tile_count, size)
    trial[:] = start
    point = allocate_tiles(tile_count, size, fill=0.0)
    systems = allocate_tiles(tile_count, size + 1, size + 1, fill=0.0)
    covariance = allocate_tiles(tile_count, size, size, fill=np.nan)
    scalars = allocate_tiles(tile_count, 3, fill=np.inf)
    scalars[:, _STATUS] = np.where(is_excluded, DIVERGED, RUNNING)
    for _ in range(_MAX_ITERATIONS):
        tiles = np.flatnonzero(scalars[:, _STATUS].min(axis=1) == RUNNING)
        if not len(tiles):
            break
        accumulate(tiles, trial, systems)
        _advance_tiles(tiles, row_count, systems, trial, point, covariance, scalars)
    return Maximum(point, covariance, scalars[:, _DEVIANCE], scalars[:, _STATUS])

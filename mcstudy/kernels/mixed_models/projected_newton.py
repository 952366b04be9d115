"""Minimise a deviance over covariance matrices and unconstrained parameters, separately in each lane.

The parameters are blocks, each the upper triangle of a positive semidefinite matrix P by rows (with off-diagonal
elements times sqrt(2)), and then the unconstrained ones. They must be scaled so that the deviance changes on the scale
of I + P. A step minimises a quadratic model over the semidefinite cone by semismooth Newton iterations (Qi and Sun
1993), so a variance reaches 0 exactly and convergence is as fast on the boundary as inside. The Hessian is a forward
difference of the analytic gradient. A step that raises the deviance is repeated with Levenberg-Marquardt damping.

Steps are taken in local coordinates X, in which P changes by sqrt(I + P) X sqrt(I + P). The frame is the matrix of that
map. Which iterations difference the gradient depends on the iteration number alone, so lanes are independent.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mcstudy.kernels.compilation.jit import BoolArray, FloatArray, IntArray, inline, kernel
from mcstudy.kernels.mixed_models.arithmetic import (
    compute_dot,
    diagonalize_symmetric,
    fill_diagonal,
    fill_vector,
    sweep_pivot,
)
from mcstudy.kernels.mixed_models.lanes import (
    LaneArray,
    LaneMask,
    Lanes,
    allocate_matrix,
    allocate_tiles,
    allocate_vector,
    broadcast,
    maximum,
    minimum,
    select,
    view_lanes,
)

RUNNING, CONVERGED, FLAT, DIVERGED = 0.0, 1.0, 2.0, 3.0  # values of `Minimum.status`

_VALUE, _DAMPING, _STATUS, _SMALLEST_EIGENVALUE, _DIFFERENCE_STEP = range(5)  # rows of `_State.scalars`
_POINT, _GRADIENT, _CURVATURE = range(3)  # rows of `_State.vectors`
_HESSIAN, _INVERSE, _FRAME = range(3)  # rows of `_State.matrices`

_SCORING_STEPS = 2  # initial steps with the approximate curvatures as the Hessian
_MAX_ITERATIONS = 200
_MAX_EIGENVALUE = 1e11  # past this, the cross-products have lost the residual variance to rounding
_MAX_DAMPING = 1e9
_MAX_STEP = 10.0  # in local coordinates
_TOLERANCE = 1e-5  # on the step: relative for a variance, and in standard errors otherwise
_ZERO_BLOCK_TOLERANCE = 1e-12
_FLAT_CURVATURE = 2e-5  # as a share of the nominal curvature; ten times the error of the differences
_FREE_STEP_RATIO = 100.0  # the deviance is nearly quadratic in the unconstrained parameters, which allows a long step
_ROOT_HALF = math.sqrt(0.5)

type Objective = Callable[[IntArray, int, FloatArray, FloatArray], None]


class _State(NamedTuple):
    scalars: FloatArray  # (tile, 5, lane)
    vectors: FloatArray  # (tile, 3, parameter, lane)
    matrices: FloatArray  # (tile, 3, parameter, parameter, lane)
    points: FloatArray  # (tile, point, parameter, lane): the trial point, then one displaced along each local axis
    results: FloatArray  # (tile, point, parameter + 1, lane): the gradient, then the value


class _Spectrum(NamedTuple):
    """The eigendecomposition of each block, as a rotation of the parameters."""

    axes: LaneArray  # (axis, parameter): one axis for each pair of a block's eigenvectors
    eigenvalues: LaneArray  # (2, axis): the eigenvalues of that pair
    block: LaneArray
    vectors: LaneArray


@inline
def _decompose_blocks(point: LaneArray, indices: IntArray, spectrum: _Spectrum) -> None:
    """Fill `spectrum` for `point`. `indices` is (constrained parameter, 3): its row, column and block width."""
    axes, eigenvalues, block, vectors = spectrum
    start = 0
    while start < len(indices):
        width = indices[start, 2]
        stop = start + width * (width + 1) // 2
        if width == 1:
            eigenvalues[0, start] = eigenvalues[1, start] = point[start]
        else:
            for i in range(start, stop):
                a, b = indices[i, 0], indices[i, 1]
                block[a, b] = block[b, a] = point[i] * (1.0 if a == b else _ROOT_HALF)
            diagonalize_symmetric(block, vectors, width)
            for i in range(start, stop):
                a, b = indices[i, 0], indices[i, 1]
                eigenvalues[0, i] = block[a, a]
                eigenvalues[1, i] = block[b, b]
                for j in range(start, stop):
                    c, d = indices[j, 0], indices[j, 1]
                    weight = (_ROOT_HALF if a == b else 1.0) * (_ROOT_HALF if c == d else 1.0)
                    axes[i, j] = (vectors[c, a] * vectors[d, b] + vectors[c, b] * vectors[d, a]) * weight
        start = stop


@inline
def _multiply_vector(matrix: LaneArray, vector: LaneArray, output: LaneArray) -> None:
    for i in range(len(output)):
        total = broadcast(0.0)
        for j in range(len(output)):
            total += matrix[i, j] * vector[j]
        output[i] = total


@inline
def _add_spectral(axes: LaneArray, axis: int, count: int, weight: Lanes, matrix: LaneArray) -> None:
    """Add `weight` times the outer product of an axis to the first `count` rows and columns of `matrix`."""
    for i in range(count):
        scaled = weight * axes[axis, i]
        for j in range(count):
            matrix[i, j] += scaled * axes[axis, j]


@inline
def _project_point(
    point: LaneArray, indices: IntArray, spectrum: _Spectrum, frame: LaneArray, local_point: LaneArray
) -> tuple[Lanes, Lanes]:
    """Clip the eigenvalues of `point` at 0, and fill its `frame` and its image `local_point` in local coordinates.

    Returns:
        The smallest and the largest eigenvalue.
    """
    _decompose_blocks(point, indices, spectrum)
    axes, eigenvalues = spectrum.axes, spectrum.eigenvalues
    count = len(indices)
    fill_diagonal(frame, 1.0)
    fill_vector(local_point, 0.0)
    smallest, largest = broadcast(np.inf), broadcast(0.0)
    for axis in range(count):
        first, second = maximum(eigenvalues[0, axis], 0.0), maximum(eigenvalues[1, axis], 0.0)
        _add_spectral(axes, axis, count, math.sqrt((1.0 + first) * (1.0 + second)) - 1.0, frame)
        if indices[axis, 0] == indices[axis, 1]:
            smallest, largest = minimum(first, smallest), maximum(first, largest)
            share = first / (1.0 + first)
            for i in range(count):
                point[i] += (first - eigenvalues[0, axis]) * axes[axis, i]
                local_point[i] += share * axes[axis, i]
    return smallest, largest


@inline
def _solve_model(
    hessian: LaneArray,
    curvatures: LaneArray,
    damping: Lanes,
    indices: IntArray,
    spectrum: _Spectrum,
    vectors: LaneArray,
    system: LaneArray,
    inverse: LaneArray,
) -> LaneMask:
    """Take one semismooth Newton iteration on the quadratic model, and return where the model is not convex.

    `vectors` holds the local point, the local gradient, the step (which is updated) and two rows of work space.
    `inverse` receives the inverse Hessian within the face of the cone that the step reaches.
    """
    local_point, gradient, step, target, residual = vectors[0], vectors[1], vectors[2], vectors[3], vectors[4]
    axes, eigenvalues = spectrum.axes, spectrum.eigenvalues
    size, count = len(step), len(indices)
    for i in range(size):
        for j in range(size):
            inverse[i, j] = hessian[i, j]
        inverse[i, i] += damping * (curvatures[i] if i < count else abs(hessian[i, i]))
    _multiply_vector(inverse, step, target)
    for i in range(count):
        target[i] = local_point[i] + step[i] - (gradient[i] + target[i]) / (curvatures[i] * (1.0 + damping))
    _decompose_blocks(target, indices, spectrum)
    # Rotate the system to the eigenvectors, in which the constraints add only to the diagonal.
    for axis in range(size):
        _multiply_vector(inverse, axes[axis], target)
        _multiply_vector(axes, target, system[axis])
    _multiply_vector(axes, gradient, residual)
    _multiply_vector(axes, local_point, target)
    for axis in range(count):
        first, second = eigenvalues[0, axis] + 1e-9, eigenvalues[1, axis] + 1e-9
        outside = maximum(-first, 0.0) + maximum(-second, 0.0)
        inside = maximum(first, 0.0) + maximum(second, 0.0)
        penalty = curvatures[axis] * (1.0 + damping) * outside / maximum(inside, 1e-14 * outside + 1e-300)
        system[axis, axis] += penalty
        residual[axis] += penalty * target[axis]
    is_flat = damping < 0.0
    for reverse_index in range(size):
        axis = size - 1 - reverse_index  # unconstrained parameters first, so that the variances' pivots are profiled
        pivot = system[axis, axis]
        threshold = curvatures[axis] * (_FLAT_CURVATURE if axis < count else 1e-12)
        is_flat |= ~(pivot > threshold)
        replacement = maximum(abs(pivot), 1e3 * threshold)
        sweep_pivot(system, axis, select(pivot > 0.01 * threshold, pivot, replacement))
    fill_vector(step, 0.0)
    fill_diagonal(inverse, 0.0)
    for axis in range(size):
        length = compute_dot(system[axis], residual)
        for i in range(size):
            step[i] -= length * axes[axis, i]
            total = broadcast(0.0)
            for j in range(size):
                total += system[axis, j] * axes[j, i]
            for j in range(size):
                inverse[i, j] += total * axes[axis, j]
    return is_flat


@inline
def _update_hessian(
    results: LaneArray, frame: LaneArray, difference_step: Lanes, count: int, is_accepted: LaneMask, hessian: LaneArray
) -> None:
    size = len(frame)
    for i in range(size):
        for j in range(i + 1):
            forward = backward = broadcast(0.0)
            for k in range(size):
                forward += frame[j, k] * (results[i + 1, k] - results[0, k])
                backward += frame[i, k] * (results[j + 1, k] - results[0, k])
            forward *= 1.0 if i < count else 1 / _FREE_STEP_RATIO
            backward *= 1.0 if j < count else 1 / _FREE_STEP_RATIO
            entry = select(is_accepted, 0.5 * (forward + backward) / difference_step, hessian[i, j])
            hessian[i, j] = hessian[j, i] = entry


@inline
def _measure_step(step: LaneArray, hessian: LaneArray, count: int) -> tuple[Lanes, Lanes]:
    """Return the largest change in a constrained parameter, and the largest in any, in the units of `_TOLERANCE`."""
    constrained = overall = broadcast(0.0)
    for i in range(len(step)):
        if i < count:
            constrained = maximum(abs(step[i]), constrained)
        overall = maximum(abs(step[i]) * (broadcast(1.0) if i < count else math.sqrt(abs(hessian[i, i]))), overall)
    return constrained, overall


class _Tile(NamedTuple):
    """One tile of `_State`, viewed as lanes."""

    scalars: LaneArray
    vectors: LaneArray
    matrices: LaneArray
    points: LaneArray
    results: LaneArray


class _Workspace(NamedTuple):
    spectrum: _Spectrum
    vectors: LaneArray  # see `_solve_model`
    system: LaneArray
    inverse: LaneArray
    trial: LaneArray


@inline
def _accept_trial(tile: _Tile, count: int, row_count: int) -> LaneMask:
    """Move to the trial point in the lanes where it does not raise the deviance, and adapt the damping."""
    scalars, vectors, _, points, results = tile
    size = points.shape[1]
    magnitude = broadcast(1.0)
    for i in range(count):
        magnitude += abs(vectors[_POINT, i])
    rounding_error = 1e-14 * (abs(scalars[_VALUE]) + row_count * magnitude) + 1e-11
    is_accepted = (scalars[_STATUS] == RUNNING) & (results[0, size] <= scalars[_VALUE] + rounding_error)
    scalars[_VALUE] = select(is_accepted, results[0, size], scalars[_VALUE])
    damping = scalars[_DAMPING]
    relaxed = select(damping > 0.004, damping / 6.0, 0.0)
    scalars[_DAMPING] = select(is_accepted, relaxed, maximum(5.0 * damping, 0.02))
    for i in range(size):
        vectors[_POINT, i] = select(is_accepted, points[0, i], vectors[_POINT, i])
        vectors[_GRADIENT, i] = select(is_accepted, results[0, i], vectors[_GRADIENT, i])
    return is_accepted


@inline
def _propose_step(
    tile: _Tile,
    indices: IntArray,
    is_accepted: LaneMask,
    has_differences: bool,
    model_iterations: int,
    work: _Workspace,
) -> None:
    """Write the next point to `work.trial`, and update the status."""
    scalars, vectors, matrices, _, results = tile
    hessian, frame, step, trial = matrices[_HESSIAN], matrices[_FRAME], work.vectors[2], work.trial
    size, count = len(step), len(indices)
    damping = scalars[_DAMPING]
    for i in range(size):
        trial[i] = vectors[_POINT, i]
    scalars[_SMALLEST_EIGENVALUE], largest = _project_point(trial, indices, work.spectrum, frame, work.vectors[0])
    if has_differences:
        _update_hessian(results, frame, scalars[_DIFFERENCE_STEP], count, is_accepted, hessian)
    _multiply_vector(frame, vectors[_GRADIENT], work.vectors[1])
    fill_vector(step, 0.0)
    is_flat = is_accepted
    for _ in range(model_iterations):
        is_flat = _solve_model(
            hessian, vectors[_CURVATURE], damping, indices, work.spectrum, work.vectors, work.system, work.inverse
        )
    constrained_length, length = _measure_step(step, hessian, count)
    is_finite = (largest < _MAX_EIGENVALUE) & (damping < _MAX_DAMPING) & (scalars[_VALUE] < np.inf) & (length < np.inf)
    status = select(is_finite, RUNNING, DIVERGED)
    if has_differences:
        is_converged = is_accepted & (damping == 0.0) & (length < _TOLERANCE + 1e-14 * largest)
        status = select(is_converged, select(is_flat, FLAT, CONVERGED), status)
        for i in range(size):
            for j in range(size):
                matrices[_INVERSE, i, j] = select(is_converged, work.inverse[i, j], matrices[_INVERSE, i, j])
    scalars[_STATUS] = select(scalars[_STATUS] == RUNNING, status, scalars[_STATUS])
    _multiply_vector(frame, step, trial)
    shortening = minimum(_MAX_STEP / (1e-300 + constrained_length), 1.0)
    for i in range(size):
        trial[i] = vectors[_POINT, i] + shortening * trial[i]


@inline
def _write_points(tile: _Tile, indices: IntArray, work: _Workspace) -> None:
    """Project `work.trial`, and write it and its displaced points in the lanes that are still running."""
    scalars, points, trial, frame = tile.scalars, tile.points, work.trial, work.system
    is_running = scalars[_STATUS] == RUNNING
    _, largest = _project_point(trial, indices, work.spectrum, frame, work.vectors[0])
    # The gradient's rounding error grows with the variance ratio, and the best step with its square root.
    scalars[_DIFFERENCE_STEP] = select(is_running, 3e-8 * math.sqrt(1e3 + largest), scalars[_DIFFERENCE_STEP])
    for i in range(len(trial)):
        length = scalars[_DIFFERENCE_STEP] * (1.0 if i < len(indices) else _FREE_STEP_RATIO)
        points[0, i] = select(is_running, trial[i], points[0, i])
        for j in range(len(trial)):
            points[i + 1, j] = select(is_running, trial[j] + length * frame[i, j], points[i + 1, j])


@kernel
def _advance_tiles(
    state: _State, indices: IntArray, tiles: IntArray, row_count: int, model_iterations: int, has_differences: bool
) -> None:
    """Accept or reject the trial point of each lane of `tiles`, and write the next trial points.

    With `model_iterations` 0 the trial point has not been evaluated, and is only projected.
    """
    scalars, vectors, matrices = view_lanes(state.scalars), view_lanes(state.vectors), view_lanes(state.matrices)
    points, results = view_lanes(state.points), view_lanes(state.results)
    size = points.shape[2]
    max_width = 1
    for i in range(len(indices)):
        max_width = max(max_width, indices[i, 2])
    block, eigenvectors = allocate_matrix(max_width, max_width), allocate_matrix(max_width, max_width)
    spectrum = _Spectrum(allocate_matrix(size, size), allocate_matrix(2, size), block, eigenvectors)
    system, inverse = allocate_matrix(size, size), allocate_matrix(size, size)
    trial = allocate_vector(size)
    work = _Workspace(spectrum, allocate_matrix(5, size), system, inverse, trial)
    fill_diagonal(spectrum.axes, 1.0)
    for index in tiles:
        tile = _Tile(scalars[index], vectors[index], matrices[index], points[index], results[index])
        if model_iterations:
            is_accepted = _accept_trial(tile, len(indices), row_count)
            _propose_step(tile, indices, is_accepted, has_differences, model_iterations, work)
        else:
            for i in range(size):
                trial[i] = points[index, 0, i]
        _write_points(tile, indices, work)


class Minimum(NamedTuple):
    """The result of `minimize_deviance`. Arrays are shaped (tile, ..., lane)."""

    point: FloatArray  # (parameter,)
    value: FloatArray
    status: FloatArray  # FLAT: the deviance does not identify the parameters. RUNNING: the iteration limit was reached
    smallest_eigenvalue: FloatArray  # over all blocks
    inverse_hessian: FloatArray  # (parameter, parameter), in local coordinates, within the face of the cone
    frame: FloatArray  # (parameter, parameter), symmetric
    difference_step: FloatArray  # the objective's last points were displaced by this along each constrained local axis


def list_block_indices(block_widths: Sequence[int]) -> IntArray:
    """Return (parameter, 3): each parameter's row and column in its block, and the block's width."""
    indices = [(a, b, width) for width in block_widths for a in range(width) for b in range(a, width)]
    return np.array(indices, np.int64).reshape(-1, 3)


def _clear_zero_blocks(point: FloatArray, block_widths: Sequence[int]) -> None:
    """Set each block of `point` (tile, parameter, lane) that is 0 but for the projection's rounding error to exactly 0.

    Otherwise that error would define a correlation.
    """
    start = 0
    for width in block_widths:
        block = point[:, start : start + width * (width + 1) // 2]
        start += block.shape[1]
        np.copyto(block, 0.0, where=np.abs(block).max(axis=1, keepdims=True) < _ZERO_BLOCK_TOLERANCE)


def minimize_deviance(
    objective: Objective,
    start: FloatArray,
    curvatures: FloatArray,
    block_widths: Sequence[int],
    is_excluded: BoolArray,
    row_count: int,
) -> Minimum:
    """Minimise `objective` from `start` (tile, parameter, lane), except in the lanes `is_excluded` (tile, lane).

    Args:
        objective: Called with tile indices, a point count, the points (tile, point, parameter, lane) and the array
            (tile, point, parameter + 1, lane) that receives each point's gradient and value.
        curvatures: The approximate diagonal of the Hessian in local coordinates, constant within a block. It
            broadcasts to the shape of `start`.
        row_count: The number of terms in the deviance, which sets its rounding error.
    """
    tile_count, size, _ = start.shape
    state = _State(
        scalars=allocate_tiles(tile_count, 5, fill=0.0),
        vectors=allocate_tiles(tile_count, 3, size, fill=0.0),
        matrices=allocate_tiles(tile_count, 3, size, size, fill=0.0),
        points=allocate_tiles(tile_count, size + 1, size, fill=0.0),
        results=allocate_tiles(tile_count, size + 1, size + 1),
    )
    status = state.scalars[:, _STATUS]
    status[is_excluded] = DIVERGED
    state.scalars[:, _VALUE] = np.inf
    state.vectors[:, _CURVATURE] = curvatures
    state.matrices[:, _HESSIAN, range(size), range(size)] = curvatures
    state.points[:, 0] = start
    indices = list_block_indices(block_widths)
    _advance_tiles(state, indices, np.arange(tile_count), row_count, 0, False)
    for iteration in range(-_SCORING_STEPS, _MAX_ITERATIONS):
        tiles = np.flatnonzero(status.min(axis=1) == RUNNING)
        if not len(tiles):
            break
        # A Hessian serves for several steps, since it costs one evaluation for each parameter.
        has_differences = iteration in (0, 3) or iteration >= 5
        objective(tiles, size + 1 if has_differences else 1, state.points, state.results)
        _advance_tiles(state, indices, tiles, row_count, 1 if iteration < 0 else 2, has_differences)
    _clear_zero_blocks(state.vectors[:, _POINT], block_widths)
    return Minimum(
        point=state.vectors[:, _POINT],
        value=state.scalars[:, _VALUE],
        status=status,
        smallest_eigenvalue=state.scalars[:, _SMALLEST_EIGENVALUE],
        inverse_hessian=state.matrices[:, _INVERSE],
        frame=state.matrices[:, _FRAME],
        difference_step=state.scalars[:, _DIFFERENCE_STEP],
    )

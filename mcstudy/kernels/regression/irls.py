"""The data passes of iteratively reweighted least squares for logistic and Poisson fits. SIMD lanes are replicates.

One formula serves both families. With e = exposure × exp(η) and `binary` 1 or 0, the probability of no event (or 1, for
counts) is q = 1 / (1 + binary × e), the mean is e q, and the weight is e q².
"""

import numpy as np

from mcstudy.kernels.compilation.intrinsics import fma
from mcstudy.kernels.compilation.jit import BoolArray, FloatArray, IntArray, allocate_aligned, inline, kernel
from mcstudy.kernels.special.elementary import compute_exp

U64 = np.uint64
_TILE = 128  # replicates whose sums fit in the L1 cache


@kernel
def sum_outcomes(y: FloatArray, binary: bool) -> tuple[FloatArray, FloatArray]:
    """Return each replicate's total of (observation, replicate) `y`, and its number of invalid values.

    Valid values are 0 and 1 if `binary` is true, and otherwise finite and non-negative.
    """
    n, replicate_count = y.shape
    total = np.zeros(replicate_count)
    invalid_count = np.zeros(replicate_count)
    minimum, maximum = (1.0, 1.0) if binary else (0.0, 1e308)
    for i in range(n):
        row = y[i]
        for r in range(replicate_count):
            value = row[r]
            total[r] += value
            invalid_count[r] += 0.0 if (value == 0.0) | ((value >= minimum) & (value <= maximum)) else 1.0
    return total, invalid_count


@kernel
def find_covariate_ranges(y: FloatArray, x: FloatArray, column: int, max_outcome: float) -> FloatArray:
    """Find the minimum and maximum of `x[:, column]` where y > 0, then where y < `max_outcome`: (4, replicate)."""
    n, replicate_count = y.shape
    out = np.empty((4, replicate_count))
    event_min, event_max, nonevent_min, nonevent_max = out[0], out[1], out[2], out[3]
    for r in range(replicate_count):
        event_min[r] = nonevent_min[r] = np.inf
        event_max[r] = nonevent_max[r] = -np.inf
    for i in range(n):
        outcomes = y[i]
        values = x[i, column]
        for r in range(replicate_count):
            value = values[r]
            is_event, is_nonevent = outcomes[r] > 0.0, outcomes[r] < max_outcome
            event_min[r] = min(event_min[r], value if is_event else np.inf)
            event_max[r] = max(event_max[r], value if is_event else -np.inf)
            nonevent_min[r] = min(nonevent_min[r], value if is_nonevent else np.inf)
            nonevent_max[r] = max(nonevent_max[r], value if is_nonevent else -np.inf)
    return out


@inline
def _flatten_index(row: int, lane: int) -> np.uint64:
    """Return an index into a tile. It is unsigned, because the check for a negative index prevents vectorisation."""
    return U64(row * _TILE + lane)


@inline
def _get_regressor(x: FloatArray, i: int, j: int, replicate: np.uint64, workspace: FloatArray, lane: int) -> float:
    """Return entry (i, j) of the design matrix: 1 for j = 0, and otherwise centred covariate j - 1."""
    return x[i, j - 1, replicate] - workspace[_flatten_index(j, lane)] if j else 1.0


@kernel
def accumulate_group(
    system: FloatArray,
    coefficient_indices: tuple[int, ...],
    y: FloatArray,
    x: FloatArray,
    centres: FloatArray,
    exposure: FloatArray | None,
    beta: FloatArray,
    binary: float,
    firth_inverse: FloatArray | None,
) -> None:
    """Add one group's X'WX to the lower triangle of `system`, and its score to the last row.

    Args:
        system: The accumulator, (coefficient + 1, coefficient + 1, replicate).
        coefficient_indices: The rows of `beta` for the group's intercept and slopes. A tuple's length is known at
            compile time, so the loops over coefficients unroll and replicates fill the SIMD lanes.
        y: The outcomes, (observation, replicate).
        x: The covariates, (observation, covariate, replicate).
        centres: The covariates' means, (covariate, replicate).
        exposure: The exposures, (observation, replicate), or None.
        beta: The current coefficients, (coefficient, replicate).
        binary: 1 for a logistic fit, and 0 for a Poisson fit.
        firth_inverse: inv(X'WX), or None. If given, each observation gains half its leverage of an event and of a
            non-event, which gives Firth's (1993) modified score.
    """
    n, replicate_count = y.shape
    p = len(coefficient_indices)
    # Rows of `workspace`: the centres, the coefficients and `firth_inverse`. Rows of `sums`: the score and X'WX.
    beta_row = p
    inverse_row = 2 * p
    information_row = p
    workspace = allocate_aligned((2 + p) * p * _TILE)
    sums = allocate_aligned((1 + p) * p * _TILE)
    exp_eta = allocate_aligned(_TILE)
    for start in range(0, replicate_count, _TILE):
        lane_count = min(_TILE, replicate_count - start)
        for index in range(len(sums)):
            sums[index] = 0.0
        for j in range(p):
            beta_index = coefficient_indices[j]
            for r in range(lane_count):
                workspace[_flatten_index(j, r)] = centres[max(j - 1, 0), U64(start + r)]
                workspace[_flatten_index(beta_row + j, r)] = beta[beta_index, U64(start + r)]
            if firth_inverse is not None:
                for k in range(p):
                    for r in range(lane_count):
                        inverse_entry = firth_inverse[beta_index, coefficient_indices[k], U64(start + r)]
                        workspace[_flatten_index(inverse_row + j * p + k, r)] = inverse_entry
        for i in range(n):
            for r in range(lane_count):
                replicate = U64(start + r)
                eta = 0.0
                for j in range(p):
                    coefficient = workspace[_flatten_index(beta_row + j, r)]
                    eta = fma(coefficient, _get_regressor(x, i, j, replicate, workspace, r), eta)
                exp_eta[r] = compute_exp(min(eta, 300.0))
            for r in range(lane_count):  # a separate loop: two short dependency chains overlap better than a long one
                replicate = U64(start + r)
                e = exp_eta[r]
                if exposure is not None:
                    e *= exposure[i, replicate]
                q = 1.0 / fma(binary, e, 1.0)
                mean = e * q
                weight = mean * q
                # This is y - mean, without cancellation where the mean is near 1.
                residual = y[i, replicate] * q - (1.0 - binary * y[i, replicate]) * mean
                if firth_inverse is not None:
                    leverage = 0.0
                    for jk in range(p * p):
                        x_j = _get_regressor(x, i, jk // p, replicate, workspace, r)
                        x_k = _get_regressor(x, i, jk % p, replicate, workspace, r)
                        product = x_j * x_k
                        leverage += weight * product * workspace[_flatten_index(inverse_row + jk, r)]
                    residual += leverage * (0.5 - mean)
                    weight *= 1.0 + leverage
                for j in range(p):
                    x_j = _get_regressor(x, i, j, replicate, workspace, r)
                    sums[_flatten_index(j, r)] += residual * x_j
                    for k in range(p):
                        if k <= j:
                            sums[_flatten_index(information_row + j * p + k, r)] += (
                                weight * x_j * _get_regressor(x, i, k, replicate, workspace, r)
                            )
        for j in range(p):
            for k in range(j + 2):  # k = j + 1 is the score
                destination = (
                    system[coefficient_indices[j], coefficient_indices[k]]
                    if k <= j
                    else system[len(beta), coefficient_indices[j]]
                )
                row = information_row + j * p + k if k <= j else j
                for r in range(lane_count):
                    destination[U64(start + r)] += sums[_flatten_index(row, r)]


def create_newton_state(initial_beta: FloatArray, covariate_ranges: FloatArray) -> FloatArray:
    """Create the (3p + 1, replicate) state of `take_newton_step` for the p coefficients `initial_beta`.

    Its rows are the coefficients, the previous step, the largest change in η per unit of each coefficient (1 for an
    intercept, and `covariate_ranges` for the slopes), and the directional derivative at the previous step's start.
    """
    p, replicate_count = initial_beta.shape
    first_slope_row = 3 * p - len(covariate_ranges)
    state = np.zeros((3 * p + 1, replicate_count))
    state[:p] = initial_beta
    state[2 * p : first_slope_row] = 1.0
    state[first_slope_row : 3 * p] = covariate_ranges
    return state


@kernel
def take_newton_step(
    system: FloatArray, swept: FloatArray, state: FloatArray, tolerance: float, active: BoolArray
) -> BoolArray:
    """Take a Newton step in each `active` replicate, or backtrack by half where the previous step overshot.

    `system` is from `accumulate_group`, `swept` is its sweep, and `state` is from `create_newton_state`.

    Returns:
        The mask of replicates whose step changes η by less than `tolerance`. They are cleared in `active`.
    """
    p = len(system) - 1
    beta = state[:p]
    previous_steps = state[p : 2 * p]
    eta_scales = state[2 * p : 3 * p]
    start_derivative = state[3 * p]
    replicate_count = len(active)
    end_derivative = np.zeros(replicate_count)  # of the log likelihood, along the previous step
    eta_change = np.zeros(replicate_count)
    converged = np.empty_like(active)
    accepted = np.empty_like(active)
    for j in range(p):
        score = system[p, j]
        step, previous_step = swept[p, j], previous_steps[j]
        eta_scale = eta_scales[j]
        for r in range(replicate_count):
            end_derivative[r] += score[r] * previous_step[r]
            eta_change[r] += abs(step[r]) * eta_scale[r]
    negated_derivative = swept[p, p]  # -score' inv(X'WX) score
    for r in range(replicate_count):
        converged[r] = active[r] & (eta_change[r] < tolerance)
        accepted[r] = converged[r] | ((end_derivative[r] >= -0.5 * start_derivative[r]) & (eta_change[r] < np.inf))
        start_derivative[r] = -negated_derivative[r] if accepted[r] else 0.5 * start_derivative[r]
    for j in range(p):
        step, previous_step = swept[p, j], previous_steps[j]
        coefficient = beta[j]
        for r in range(replicate_count):
            newton_step, half_step = step[r], 0.5 * previous_step[r]
            previous_step[r] = newton_step if accepted[r] else half_step
            coefficient[r] += (newton_step if accepted[r] else -half_step) if active[r] else 0.0
    for r in range(replicate_count):
        active[r] &= not converged[r]
    return converged


@kernel
def store_converged(
    coefficients: FloatArray,
    covariance: FloatArray,
    block_indices: IntArray,
    converged_indices: IntArray,
    beta: FloatArray,
    inverse: FloatArray,
) -> None:
    """Copy column r of `beta` and `inverse` to column `block_indices[r]` of the fit, for r in `converged_indices`."""
    for j in range(len(coefficients)):
        for r in converged_indices:
            coefficients[j, block_indices[r]] = beta[j, r]
        for k in range(len(coefficients)):
            for r in converged_indices:
                covariance[j, k, block_indices[r]] = inverse[j, k, r]

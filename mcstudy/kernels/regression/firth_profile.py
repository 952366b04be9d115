"""The profile penalised likelihood of one coefficient in Firth's logistic regression (Heinze and Schemper 2002).

Replicates need different numbers of iterations, so each is solved alone, and the SIMD lanes are its observations.
"""

from typing import NamedTuple

import numpy as np

from mcstudy.kernels.compilation.jit import FloatArray, as_readonly_float_array, kernel
from mcstudy.kernels.special.elementary import compute_exp, compute_log_unchecked

_MAX_NUISANCE_ITERATIONS = 2000
_MAX_ROOT_ITERATIONS = 100
_DECREMENT_TOLERANCE = 1e-13
_ROOT_TOLERANCE = 1e-5  # of the signed root; the Newton step that follows squares the error


@kernel
def _sweep_pivots(matrix: FloatArray, pivot_count: int) -> float:
    """Sweep the first `pivot_count` pivots of the symmetric `matrix` in place, and return their log determinant."""
    log_determinant = 0.0
    for k in range(pivot_count):
        pivot = matrix[k, k]
        if not pivot > 0.0:
            return -np.inf
        log_determinant += np.log(pivot)
        for i in range(len(matrix)):
            for j in range(len(matrix)):
                if i != k and j != k:
                    matrix[i, j] -= matrix[i, k] * matrix[k, j] / pivot
        for i in range(len(matrix)):
            matrix[i, k] = matrix[k, i] = matrix[i, k] / pivot
        matrix[k, k] = -1.0 / pivot
    return log_determinant


@kernel(reorder_sums=True)
def _fill_cross_products(matrix: FloatArray, x: FloatArray, weights: FloatArray) -> None:
    for j in range(len(x)):
        for k in range(j + 1):
            total = 0.0
            for i in range(len(weights)):
                total += weights[i] * x[j, i] * x[k, i]
            matrix[j, k] = matrix[k, j] = total


@kernel
def _evaluate_likelihood(
    x: FloatArray, events: FloatArray, trials: FloatArray, beta: FloatArray, system: FloatArray, workspace: FloatArray
) -> float:
    """Return the penalised log likelihood, and fill `system` with [[X'W(1 + h)X, score], [score', 0]]."""
    p, n = x.shape
    eta, risks, weights, leverages, terms = workspace[0], workspace[1], workspace[2], workspace[3], workspace[4]
    for i in range(n):
        eta[i] = leverages[i] = 0.0
    for j in range(p):
        coefficient = beta[j]
        for i in range(n):
            eta[i] += coefficient * x[j, i]
    for i in range(n):
        odds = compute_exp(-abs(eta[i]))
        larger_risk = 1.0 / (1.0 + odds)
        risks[i] = larger_risk if eta[i] > 0.0 else odds * larger_risk
        weights[i] = trials[i] * odds * larger_risk * larger_risk
        terms[i] = events[i] * eta[i] - trials[i] * (max(eta[i], 0.0) - compute_log_unchecked(larger_risk))
    likelihood = _sum_products(terms, x[0])  # the first column is the intercept's
    _fill_cross_products(system, x, weights)
    likelihood += 0.5 * _sweep_pivots(system, p)
    for j in range(p):
        for k in range(j + 1):
            entry = -system[j, k] * (1.0 if j == k else 2.0)
            for i in range(n):
                leverages[i] += entry * weights[i] * x[j, i] * x[k, i]
    for i in range(n):
        terms[i] = events[i] - trials[i] * risks[i] + leverages[i] * (0.5 - risks[i])
        weights[i] += leverages[i] * risks[i] * (1.0 - risks[i])
    _fill_cross_products(system, x, weights)
    for j in range(p):
        system[p, j] = system[j, p] = _sum_products(terms, x[j])
    system[p, p] = 0.0
    return likelihood


@kernel(reorder_sums=True)
def _sum_products(first: FloatArray, second: FloatArray) -> float:
    total = 0.0
    for i in range(len(first)):
        total += first[i] * second[i]
    return total


@kernel
def _maximize_nuisance(
    x: FloatArray,
    events: FloatArray,
    trials: FloatArray,
    beta: FloatArray,
    system: FloatArray,
    workspace: FloatArray,
    target: float,
) -> float:
    """Maximise over all of `beta` but its last element, in place, and return the maximum or NaN.

    It stops early once the maximum is clearly above or below `target`. `system` is left swept on the nuisance pivots.
    """
    p = len(beta)
    step = np.zeros(p)
    previous = -np.inf
    for _ in range(_MAX_NUISANCE_ITERATIONS):
        likelihood = _evaluate_likelihood(x, events, trials, beta, system, workspace)
        if not likelihood >= previous - 1e-12 * abs(previous):
            for j in range(p - 1):
                step[j] *= 0.5
                beta[j] -= step[j]
            continue
        if likelihood == -np.inf:
            return likelihood
        previous = likelihood
        _sweep_pivots(system, p - 1)
        decrement = -system[p, p]
        step_factor = 3.0 / np.sqrt(decrement) if decrement > 9.0 else 1.0
        for j in range(p - 1):
            step[j] = step_factor * system[j, p]
            beta[j] += step[j]
        if decrement < _DECREMENT_TOLERANCE or decrement < min(1e-4 * (likelihood - target) ** 2, 1e-3):
            return likelihood + 0.5 * decrement
    return np.nan


@kernel
def _solve_profile(
    x: FloatArray, events: FloatArray, trials: FloatArray, estimates: FloatArray, goals: FloatArray, is_root: bool
) -> FloatArray:
    """Return the coefficient at which each signed root equals its goal if `is_root`, else the root at each goal."""
    replicate_count, p, n = x.shape
    results = np.full(replicate_count, np.nan)
    beta = np.empty(p)
    system = np.zeros((p + 1, p + 1))
    workspace = np.empty((5, n))
    last = p - 1
    for r in range(replicate_count):
        for j in range(p):
            beta[j] = estimates[r, j]
        maximum = _evaluate_likelihood(x[r], events[r], trials, beta, system, workspace)
        if not (np.isfinite(maximum) and np.isfinite(goals[r])):
            continue
        _sweep_pivots(system, last)
        sign = np.sign(goals[r] if is_root else goals[r] - estimates[r, last])
        goal = abs(goals[r] if is_root else goals[r] - estimates[r, last])
        target = maximum - 0.5 * goal * goal if is_root else np.nan
        # The distance from the estimate starts within 2 SEs, and grows by limited steps so that each fit starts well.
        se = 1.0 / np.sqrt(system[last, last])
        distance = min(goal, 2.0) * se if is_root else min(goal, 2.0 * se)
        lower, upper = 0.0, np.inf
        for _ in range(_MAX_ROOT_ITERATIONS):
            change = estimates[r, last] + sign * distance - beta[last]
            for j in range(last):
                beta[j] -= system[j, last] * change
            beta[last] += change
            stop_value = target if is_root or distance == goal else np.inf
            likelihood = _maximize_nuisance(x[r], events[r], trials, beta, system, workspace, stop_value)
            root = np.sqrt(2.0 * max(maximum - likelihood, 0.0)) if likelihood == likelihood else np.nan
            if not root < 40.0 or (not is_root and distance == goal):
                results[r] = np.nan if is_root else sign * root
                break
            if not is_root:
                distance = min(goal, 2.0 * distance)
                continue
            lower, upper = (distance, upper) if root < goal else (lower, distance)
            proposal = distance + (goal - root) * root / (-sign * system[last, p])
            if abs(goal - root) < _ROOT_TOLERANCE:
                results[r] = estimates[r, last] + sign * proposal
                break
            distance = (
                proposal
                if lower < proposal < min(upper, 2.0 * distance)
                else min(0.5 * (lower + upper), 2.0 * distance)
            )
    return results


class FirthProfile(NamedTuple):
    """Firth fits whose last coefficient is profiled. The replicate is the first axis.

    Attributes:
        x: The design matrices, (replicate, coefficient, observation). The first coefficient is the intercept.
        events: The numbers of events, (replicate, observation).
        trials: The numbers of trials, (observation,).
        estimates: The coefficients that maximise the penalised likelihood, (replicate, coefficient).
    """

    x: FloatArray
    events: FloatArray
    trials: FloatArray
    estimates: FloatArray

    def _solve(self, goals: float | FloatArray, is_root: bool) -> FloatArray:
        return _solve_profile(*map(as_readonly_float_array, (*self, np.broadcast_to(goals, len(self.x)))), is_root)

    def find_limit(self, z: float) -> FloatArray:
        """Return the coefficient at which the signed root of the likelihood-ratio statistic is `z`."""
        return self._solve(z, True)

    def compute_z(self, null_value: float | FloatArray) -> FloatArray:
        """Return the signed root of the likelihood-ratio statistic, positive if the estimate exceeds `null_value`."""
        return -self._solve(null_value, False)

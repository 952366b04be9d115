"""Estimate the between-study variance tau² of a random-effects meta-analysis, for many replicates at once.

With weights w = 1 / (v + tau²), the pooled mean is Σwy / Σw and Q(tau²) = Σw(y - mean)².
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from mcstudy.kernels.compilation.intrinsics import fma
from mcstudy.kernels.compilation.jit import (
    FloatArray,
    IntArray,
    allocate_aligned,
    as_readonly_float_array,
    inline,
    kernel,
)

_LANES = 32  # replicates that iterate together: more would wait longer for the slowest
_MAX_ITERATIONS = 100
_TOLERANCE = 1e-8
_FINAL_STEP = 1e-4  # after a Newton step this small, relative to 1 + tau², the error is near _TOLERANCE
_STUDY_STRIDE = 3  # studies that are summed in registers
# Rows of the sums: Σw, Σw², Σw³, then those weights times y, then times y².
_W1, _W2, _W3, _W1Y, _W2Y, _W3Y, _W1YY, _W2YY, _W3YY = range(9)
# Rows of the iteration's state.
_TAU2, _LOW, _HIGH, _IS_ACTIVE, _CENTRE, _SCALE, _MAY_BE_ZERO, _REMAINDER = range(8)


class Criterion(IntEnum):
    """The rule that determines tau²."""

    FIXED = 0  # the target itself
    DERSIMONIAN_LAIRD = 1
    REML = 2
    Q_EQUALS_TARGET = 3  # Paule-Mandel for a target of k - 1; a Q-profile limit for a chi-square quantile


class RandomEffectsFit(NamedTuple):
    """One value for each replicate in each field. All are NaN if the iteration did not converge."""

    tau2: FloatArray
    mean: FloatArray
    mean_variance: FloatArray  # 1 / Σw
    q: FloatArray  # at tau2


@kernel
def _sum_weights(y: FloatArray, v: FloatArray, state: FloatArray, sums: FloatArray) -> None:
    """Fill `sums` at each lane's tau². The arrays are flat, with _LANES values in each row."""
    sums[:] = 0.0
    for start in range(0, len(y), _STUDY_STRIDE * _LANES):
        y_rows = y[start:]
        v_rows = v[start:]
        for r in range(_LANES):
            w1, w2, w3 = sums[_W1 * _LANES + r], sums[_W2 * _LANES + r], sums[_W3 * _LANES + r]
            w1y, w2y, w3y = sums[_W1Y * _LANES + r], sums[_W2Y * _LANES + r], sums[_W3Y * _LANES + r]
            w1yy, w2yy, w3yy = sums[_W1YY * _LANES + r], sums[_W2YY * _LANES + r], sums[_W3YY * _LANES + r]
            for i in range(_STUDY_STRIDE):
                value = y_rows[i * _LANES + r]
                weight = 1.0 / (v_rows[i * _LANES + r] + state[r])
                square = weight * weight
                weighted = weight * value
                twice_weighted = weight * weighted
                w1, w2, w3 = w1 + weight, w2 + square, fma(square, weight, w3)
                w1y, w2y, w3y = w1y + weighted, w2y + twice_weighted, fma(square, weighted, w3y)
                w1yy = fma(weighted, value, w1yy)
                w2yy = fma(weighted, weighted, w2yy)
                w3yy = fma(twice_weighted, weighted, w3yy)
            sums[_W1 * _LANES + r], sums[_W2 * _LANES + r], sums[_W3 * _LANES + r] = w1, w2, w3
            sums[_W1Y * _LANES + r], sums[_W2Y * _LANES + r], sums[_W3Y * _LANES + r] = w1y, w2y, w3y
            sums[_W1YY * _LANES + r], sums[_W2YY * _LANES + r], sums[_W3YY * _LANES + r] = w1yy, w2yy, w3yy


@inline
def _get_forms(sums: FloatArray, r: int) -> tuple[float, float, float, float, float]:
    """Return y'Py (which is Q), y'PPy, y'PPPy, tr(P) and tr(PP), where P = W - ww' / Σw."""
    w1, w2, w3 = sums[_W1 * _LANES + r], sums[_W2 * _LANES + r], sums[_W3 * _LANES + r]
    w1y, w2y, w3y = sums[_W1Y * _LANES + r], sums[_W2Y * _LANES + r], sums[_W3Y * _LANES + r]
    inverse = 1.0 / w1
    mean = w1y * inverse
    residual_sum = w2y - mean * w2
    linear = max(sums[_W1YY * _LANES + r] - mean * w1y, 0.0)
    quadratic = max(sums[_W2YY * _LANES + r] - mean * (w2y + residual_sum), 0.0)
    cubic = sums[_W3YY * _LANES + r] - mean * (2.0 * w3y - mean * w3) - residual_sum * residual_sum * inverse
    ratio = w2 * inverse
    return linear, quadratic, cubic, w1 - ratio, w2 - 2.0 * w3 * inverse + ratio * ratio


@kernel
def _load_variances(v: FloatArray, start: int, v_tile: FloatArray, state: FloatArray, most_precise: IntArray) -> None:
    """Copy the variances of the replicates from `start`, scaled so that the `most_precise` study has v = 1."""
    scale = state[_SCALE * _LANES :]
    scale[:_LANES] = np.inf
    for i in range(len(v)):
        v_row = v_tile[i * _LANES :]
        source = v[i, start:]
        count = min(_LANES, len(source))
        for r in range(count):
            v_row[r] = source[r]
        v_row[count:_LANES] = source[0]
        for r in range(_LANES):
            previous = most_precise[r]
            most_precise[r] = i if v_row[r] < scale[r] else previous
            scale[r] = min(scale[r], v_row[r])
    for i in range(len(v)):
        v_row = v_tile[i * _LANES :]
        for r in range(_LANES):
            v_row[r] /= scale[r]


@kernel
def _load_estimates(y: FloatArray, start: int, y_tile: FloatArray, state: FloatArray, most_precise: IntArray) -> None:
    """Copy the estimates of the replicates from `start`, scaled, and shifted so that `most_precise` has y = 0."""
    count = min(_LANES, y.shape[1] - start)
    centre = state[_CENTRE * _LANES :]
    factors = state[_LOW * _LANES :]  # free until the iteration starts
    for r in range(count):
        centre[r] = y[most_precise[r], start + r]
    for r in range(_LANES):
        factors[r] = 1.0 / np.sqrt(state[_SCALE * _LANES + r])
    if count < _LANES:
        y_tile[:] = 0.0
    for i in range(len(y)):
        y_row = y_tile[i * _LANES :]
        source = y[i, start:]
        for r in range(count):
            y_row[r] = (source[r] - centre[r]) * factors[r]


@kernel
def _start_from_moments(
    y: FloatArray, v: FloatArray, study_count: int, state: FloatArray, sums: FloatArray, is_reml: bool
) -> None:
    """Set tau² to the DerSimonian-Laird estimate, from the `sums` at 0.

    If the REML likelihood falls from 0 it may still have a higher mode further out, which the imprecise studies
    support. The search then starts from the unweighted moment estimate, where that is larger.
    """
    for r in range(_LANES):
        q, quadratic, _, trace, _ = _get_forms(sums, r)
        state[r] = max((q - (study_count - 1)) / trace, 0.0)
        state[_MAY_BE_ZERO * _LANES + r] = 1.0 if quadratic <= trace else 0.0
    if not (is_reml and state[_MAY_BE_ZERO * _LANES : (_MAY_BE_ZERO + 1) * _LANES].any()):
        return
    sums[: 3 * _LANES] = 0.0
    for i in range(study_count):
        y_row = y[i * _LANES :]
        v_row = v[i * _LANES :]
        for r in range(_LANES):
            sums[r] += y_row[r]
            sums[_LANES + r] += y_row[r] * y_row[r]
            sums[2 * _LANES + r] += v_row[r]
    for r in range(_LANES):
        variance = (sums[_LANES + r] - sums[r] * sums[r] / study_count) / (study_count - 1)
        unweighted = variance - sums[2 * _LANES + r] / study_count
        state[r] = max(state[r], unweighted * state[_MAY_BE_ZERO * _LANES + r])


@kernel
def _update_tau2(state: FloatArray, sums: FloatArray, is_reml: bool, target: float) -> float:
    """Take a Newton step within each active lane's bracket, and return the number of lanes that remain active.

    The equations are tr(P) / y'PPy = 1 and target / Q = 1, which are linear in tau² if the variances are equal.
    """
    active_count = 0
    for r in range(_LANES):
        q, quadratic, cubic, trace, trace_of_square = _get_forms(sums, r)
        tau2 = state[r]
        score = quadratic - trace if is_reml else q - target
        slope = 2.0 * trace * cubic - trace_of_square * quadratic if is_reml else target * quadratic
        step = score * (quadratic if is_reml else q) / slope
        previous_low, previous_high = state[_LOW * _LANES + r], state[_HIGH * _LANES + r]
        low = tau2 if score > 0 else previous_low
        high = previous_high if score > 0 else tau2
        newton = max(tau2 + step, 0.0)
        fallback = 2.0 * tau2 + 1.0 if high == np.inf else 0.5 * (low + high) if low >= 0 else 0.0
        is_inside = ((newton > low) & (newton < high)) | (newton == tau2)
        is_newton = (slope > 0) & is_inside
        proposal = newton if is_newton else fallback
        tolerance = _FINAL_STEP if is_newton else _TOLERANCE
        is_active = (state[_IS_ACTIVE * _LANES + r] > 0) & (abs(proposal - tau2) > tolerance * (1.0 + tau2))
        previous_remainder = state[_REMAINDER * _LANES + r]
        state[_REMAINDER * _LANES + r] = proposal - tau2 if state[_IS_ACTIVE * _LANES + r] > 0 else previous_remainder
        state[r] = proposal if is_active else tau2
        state[_LOW * _LANES + r] = low
        state[_HIGH * _LANES + r] = high
        state[_IS_ACTIVE * _LANES + r] = 1.0 if is_active else 0.0
        active_count += is_active
    return active_count


@kernel
def _compute_reml_criterion(y: FloatArray, v: FloatArray, study_count: int, r: int, tau2: float) -> float:
    """Return Σlog(v + tau²) + log Σw + Q for lane `r`."""
    criterion = weight_sum = linear = square = 0.0
    for index in range(r, study_count * _LANES, _LANES):
        weight = 1.0 / (v[index] + tau2)
        criterion -= np.log(weight)
        weight_sum += weight
        linear += weight * y[index]
        square += weight * y[index] * y[index]
    return criterion + np.log(weight_sum) + square - linear * linear / weight_sum


@kernel
def _select_reml_mode(y: FloatArray, v: FloatArray, study_count: int, state: FloatArray) -> bool:
    """Set tau² to 0 where that is also a mode, and a higher one. Return whether any lane changed."""
    has_changed = False
    for r in range(_LANES):
        if state[_MAY_BE_ZERO * _LANES + r] and state[r] > 0:
            at_zero = _compute_reml_criterion(y, v, study_count, r, 0.0)
            if at_zero <= _compute_reml_criterion(y, v, study_count, r, state[r]):
                state[r] = state[_REMAINDER * _LANES + r] = 0.0
                has_changed = True
    return has_changed


@inline
def _extrapolate_sum(sums: FloatArray, row: int, r: int, step: float) -> float:
    """Return the sum in `row`, whose weights are w, after tau² increases by `step`, from its Taylor series."""
    return sums[row * _LANES + r] - step * (sums[(row + 1) * _LANES + r] - step * sums[(row + 2) * _LANES + r])


@kernel
def _fit_replicates(y: FloatArray, v: FloatArray, criterion: int, targets: FloatArray) -> FloatArray:
    study_count, replicate_count = y.shape
    results = np.empty((4, replicate_count))
    # The studies are padded with ones of weight 0.
    y_tile = allocate_aligned((study_count + -study_count % _STUDY_STRIDE) * _LANES)
    v_tile = allocate_aligned(len(y_tile))
    y_tile[:] = 0.0
    v_tile[:] = np.inf
    state = allocate_aligned(8 * _LANES)
    most_precise = np.zeros(_LANES, np.int64)
    sums = allocate_aligned(9 * _LANES)
    is_reml = criterion == Criterion.REML.value
    is_iterative = is_reml or criterion == Criterion.Q_EQUALS_TARGET.value
    for start in range(0, replicate_count, _LANES):
        count = min(_LANES, replicate_count - start)
        state[: _SCALE * _LANES] = 0.0
        state[(_SCALE + 1) * _LANES :] = 0.0
        if start < v.shape[1]:  # variances that all replicates share are loaded once
            _load_variances(v, start, v_tile, state, most_precise)
        _load_estimates(y, start, y_tile, state, most_precise)
        if criterion == Criterion.FIXED.value:
            for r in range(count):
                state[r] = targets[min(start + r, len(targets) - 1)] / state[_SCALE * _LANES + r]
        _sum_weights(y_tile, v_tile, state, sums)
        if is_reml or criterion == Criterion.DERSIMONIAN_LAIRD.value:
            _start_from_moments(y_tile, v_tile, study_count, state, sums, is_reml)
            _sum_weights(y_tile, v_tile, state, sums)
        if is_iterative:
            state[_LOW * _LANES : (_LOW + 1) * _LANES] = -1.0
            state[_HIGH * _LANES : (_HIGH + 1) * _LANES] = np.inf
            state[_IS_ACTIVE * _LANES : (_IS_ACTIVE + 1) * _LANES] = 1.0
            for _ in range(_MAX_ITERATIONS):
                if not _update_tau2(state, sums, is_reml, targets[0]):
                    break
                _sum_weights(y_tile, v_tile, state, sums)
        if is_reml and _select_reml_mode(y_tile, v_tile, study_count, state):
            _sum_weights(y_tile, v_tile, state, sums)
        for r in range(count):
            scale = np.nan if state[_IS_ACTIVE * _LANES + r] else state[_SCALE * _LANES + r]
            step = state[_REMAINDER * _LANES + r]
            inverse = 1.0 / _extrapolate_sum(sums, _W1, r, step)
            weighted_sum = _extrapolate_sum(sums, _W1Y, r, step)
            mean = weighted_sum * inverse
            q = _extrapolate_sum(sums, _W1YY, r, step) - mean * weighted_sum
            results[0, start + r] = (state[r] + step) * scale
            results[1, start + r] = state[_CENTRE * _LANES + r] + mean * np.sqrt(scale)
            results[2, start + r] = inverse * scale
            results[3, start + r] = max(q, 0.0) + 0.0 * scale
    return results


def fit_random_effects(
    y: FloatArray, variances: FloatArray, criterion: Criterion, target: float | FloatArray = 0.0
) -> RandomEffectsFit:
    """Pool the estimates `y` (study, replicate), whose positive sampling `variances` have the same shape.

    `target` is tau² for `Criterion.FIXED`, where it may have a value for each replicate, and the value of Q for
    `Criterion.Q_EQUALS_TARGET`. Tau² is 0 where its equation has no positive solution.
    """
    if variances.strides[-1] == 0:
        variances = variances[:, :1]
    arrays = map(as_readonly_float_array, (y, variances))
    return RandomEffectsFit(*_fit_replicates(*arrays, int(criterion), as_readonly_float_array(target)))

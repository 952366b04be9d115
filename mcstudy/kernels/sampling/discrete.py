"""Discrete variates from uniform values, by inversion. Stored results depend on the order of the search."""

import math

import numpy as np
from numpy.typing import NDArray

from mcstudy.kernels.compilation.jit import FloatArray, allocate_aligned, inline, kernel
from mcstudy.kernels.special.elementary import compute_exp, compute_log_unchecked, evaluate_polynomial

_TILE = 128
_LARGE_MEAN = 200.0  # from this Poisson mean on, the search starts at the mode and not at 0
_BIN_COUNT = 64
_STIRLING_COEFFICIENTS = (-691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)
_LOG_SQRT_2PI = math.log(2 * math.pi) / 2
# Row offsets in the state of a search over a distribution with P(k + 1) / P(k) = (a - b k) / (k + 1). The rows are the
# uniform value less the probability covered so far, the starting count, a, b, the pmf at the highest and lowest counts
# visited, and the result's offset from the starting count.
_REMAINDER, _START, _A, _B, _UPPER_PMF, _LOWER_PMF, _OFFSET = (row * _TILE for row in range(7))


@kernel
def invert_table(
    uniforms: FloatArray, cdf: FloatArray, guide: NDArray[np.int32], values: FloatArray, shift: float, scale: float
) -> FloatArray:
    """Replace `uniforms`, in place, by `shift` + `scale` × `values`.

    `guide[k]` is the first index at which `cdf` >= k / len(guide).
    """
    guide_size = float(len(guide))
    for i in range(len(uniforms)):
        u = uniforms[i]
        index = np.uint64(guide[np.uint64(np.int64(u * guide_size))])  # unsigned, to skip the check for negatives
        while cdf[index] < u:
            index += np.uint64(1)
        uniforms[i] = values[index] * scale + shift
    return uniforms


@inline
def _compute_log_factorial(k: float) -> float:
    """Compute ln k! from Stirling's series for (k + 8)!, because the C library's lgamma does not vectorise."""
    x = k + 9
    rising_product = (k + 1) * (k + 2) * (k + 3) * (k + 4) * ((k + 5) * (k + 6) * (k + 7) * (k + 8))
    inverse = 1 / x
    series = inverse * evaluate_polynomial(_STIRLING_COEFFICIENTS, inverse * inverse)
    correction = _LOG_SQRT_2PI + series - compute_log_unchecked(rising_product)
    return (x - 0.5) * compute_log_unchecked(x) - x + correction


@inline
def _initialize_search(state: FloatArray, i: int, u: float, start: float, pmf: float, a: float, b: float) -> None:
    """Set lane `i` of `state` to search for the uniform value `u` from the count `start`, of probability `pmf`."""
    state[_REMAINDER + i] = u - pmf
    state[_START + i] = start
    state[_A + i] = a
    state[_B + i] = b
    state[_UPPER_PMF + i] = pmf
    state[_LOWER_PMF + i] = pmf
    state[_OFFSET + i] = 0.0


@kernel
def _search_outward(state: FloatArray, lane_count: int) -> None:
    """Subtract the pmf of counts at growing distances from each lane's start, until no lane has a remainder."""
    step = 0.0
    active_count = 1
    while active_count:
        step += 1.0
        active_count = 0
        for i in range(lane_count):
            remainder = state[_REMAINDER + i]
            start = state[_START + i]
            a, b = state[_A + i], state[_B + i]
            upper_pmf, lower_pmf = state[_UPPER_PMF + i], state[_LOWER_PMF + i]
            offset = state[_OFFSET + i]
            is_active = (remainder > 0.0) & (upper_pmf + lower_pmf > 1e-25)
            high, low = start + step, start - step
            inverse = (1.0 if is_active else 0.0) / (high * (a - b * low) + 1e-300)
            upper_pmf *= max(a - b * (high - 1.0), 0.0) * (a - b * low) * inverse
            lower_pmf *= max(low + 1.0, 0.0) * high * inverse
            is_last_step = is_active & (remainder - upper_pmf - lower_pmf <= 0.0)
            state[_OFFSET + i] = (step if remainder <= upper_pmf else -step) if is_last_step else offset
            state[_REMAINDER + i] = remainder - upper_pmf - lower_pmf
            state[_UPPER_PMF + i], state[_LOWER_PMF + i] = upper_pmf, lower_pmf
            active_count += is_active


@kernel
def invert_poisson(uniforms: FloatArray, means: FloatArray) -> FloatArray:
    """Replace the flat array `uniforms`, in place, by Poisson counts with the corresponding `means`."""
    remainder = allocate_aligned(_TILE)
    pmf = allocate_aligned(_TILE)
    count = allocate_aligned(_TILE)
    state = allocate_aligned(7 * _TILE)
    for tile_start in range(0, len(uniforms), _TILE):
        u = uniforms[tile_start : tile_start + _TILE]
        mean = means[tile_start : tile_start + _TILE]
        large_mean_count = 0
        # For small means, all SIMD lanes search 0, 1, 2 ... in lockstep until the last one has finished.
        for i in range(len(u)):
            pmf[i] = compute_exp(-mean[i]) if mean[i] < _LARGE_MEAN else 0.0
            remainder[i] = u[i] - pmf[i]
            count[i] = 0.0
            large_mean_count += mean[i] >= _LARGE_MEAN
        k = 0
        active_count = 1
        while active_count:
            k += 1
            active_count = 0
            inverse_k = 1.0 / k
            for i in range(len(u)):
                is_active = (remainder[i] > 0.0) & (pmf[i] > (0.0 if k < _LARGE_MEAN else 1e-25))
                pmf[i] = pmf[i] * (mean[i] * inverse_k) if is_active else 0.0
                remainder[i] -= pmf[i]
                count[i] += 1.0 if is_active else 0.0
                active_count += is_active
        if large_mean_count:
            for i in range(len(u)):
                mode = np.floor(mean[i])
                mode_pmf = compute_exp(mode * compute_log_unchecked(mean[i]) - mean[i] - _compute_log_factorial(mode))
                _initialize_search(state, i, u[i], mode, mode_pmf if mean[i] >= _LARGE_MEAN else 1.0, mean[i], 0.0)
            _search_outward(state, len(u))
        for i in range(len(u)):
            u[i] = state[_START + i] + state[_OFFSET + i] if mean[i] >= _LARGE_MEAN else count[i]
    return uniforms


@kernel
def _order_by_bin(uniforms: FloatArray) -> NDArray[np.uint64]:
    """Return the indices of `uniforms` in approximately ascending order, by a counting sort.

    Similar uniform values need similar numbers of search steps, so this order leaves few SIMD lanes idle.
    """
    bin_starts = np.zeros(_BIN_COUNT + 2, np.int64)
    order = np.empty(len(uniforms), np.uint64)
    for u in uniforms:
        bin_starts[int(u * _BIN_COUNT) + 1] += 1
    bin_starts = np.cumsum(bin_starts)
    for i, u in enumerate(uniforms):
        order[bin_starts[int(u * _BIN_COUNT)]] = i
        bin_starts[int(u * _BIN_COUNT)] += 1
    return order


@kernel
def invert_binomial(uniforms: FloatArray, trial_counts: FloatArray, probabilities: FloatArray) -> FloatArray:
    """Replace the flat array `uniforms`, in place, by binomial counts with the corresponding parameters."""
    state = allocate_aligned(7 * _TILE)
    order = _order_by_bin(uniforms)
    for tile_start in range(0, len(order), _TILE):
        indices = order[tile_start : tile_start + _TILE]
        for i, j in enumerate(indices):  # gather first, so that the next loop vectorises
            state[_REMAINDER + i], state[_A + i], state[_B + i] = uniforms[j], trial_counts[j], probabilities[j]
        for i in range(len(indices)):
            n = state[_A + i]
            p = min(state[_B + i], 1.0 - state[_B + i])
            start = np.floor(n * p)
            q = 1.0 - p
            odds = p / q
            log_q = compute_log_unchecked(q) + (1.0 - q - p) / q  # the second term corrects the rounding error of q
            log_choose = (
                _compute_log_factorial(n) - _compute_log_factorial(start) - _compute_log_factorial(n - start)
                if start
                else 0.0
            )
            pmf = compute_exp(log_choose + start * compute_log_unchecked(max(odds, 1e-300)) + n * log_q)
            _initialize_search(state, i, state[_REMAINDER + i], start, pmf, n * odds, odds)
        _search_outward(state, len(indices))
        for i, j in enumerate(indices):
            count = state[_START + i] + state[_OFFSET + i]
            uniforms[j] = trial_counts[j] - count if probabilities[j] > 0.5 else count
    return uniforms

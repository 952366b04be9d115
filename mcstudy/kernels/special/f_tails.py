"""Tail probabilities of F statistics whose two integer df both differ between replicates."""

import functools

import numpy as np
from scipy import special

from mcstudy.kernels.compilation.jit import TILE, FloatArray, allocate_aligned, as_readonly_float_array, kernel
from mcstudy.kernels.special.elementary import compute_exp, compute_log

_TOLERANCE = 1e-12
_MAX_ITERATIONS = 100_000  # convergence takes about √df


@functools.lru_cache(maxsize=4)
def _tabulate_log_gamma(size: int) -> FloatArray:
    return as_readonly_float_array(special.gammaln(np.arange(size) / 2))


@kernel
def _evaluate_tails(statistic: FloatArray, df1: FloatArray, df2: FloatArray, log_gamma: FloatArray) -> FloatArray:
    """Evaluate the incomplete beta function by its continued fraction (DLMF 8.17.22), on the side that converges."""
    tails = np.empty((2, len(statistic)))
    workspace = allocate_aligned(9 * TILE).reshape(9, TILE)
    a, b, x, factor, is_upper = workspace[0], workspace[1], workspace[2], workspace[3], workspace[4]
    numerator, denominator, fraction, log_beta = workspace[5], workspace[6], workspace[7], workspace[8]
    for start in range(0, len(statistic), TILE):
        count = min(TILE, len(statistic) - start)
        values, first, second = statistic[start:], df1[start:], df2[start:]
        for r in range(count):
            i, j = np.uint64(np.int64(first[r])), np.uint64(np.int64(second[r]))
            log_beta[r] = log_gamma[i] + log_gamma[j] - log_gamma[i + j]
        for r in range(count):
            odds = values[r] * first[r] / second[r]
            swaps = odds * (second[r] + 2.0) > first[r] + 2.0
            odds = 1.0 / odds if swaps else odds
            is_upper[r] = 1.0 if swaps else 0.0
            p, q = 0.5 * first[r], 0.5 * second[r]
            a[r], b[r] = q if swaps else p, p if swaps else q
            x[r] = odds / (1.0 + odds)
        for r in range(count):
            factor[r] = compute_exp(a[r] * compute_log(x[r]) + b[r] * compute_log(1.0 - x[r]) - log_beta[r]) / a[r]
        for r in range(count):  # the last two convergents are numerator / denominator and fraction / 1
            fraction[r] = 1.0 / (1.0 - (a[r] + b[r]) * x[r] / (a[r] + 1.0))
            numerator[r] = denominator[r] = fraction[r]
        for m in range(1, _MAX_ITERATIONS):
            unconverged_count = 0
            for r in range(count):
                s = a[r] + 2.0 * m
                scale = x[r] / ((s - 1.0) * s * (s + 1.0))
                even = m * (b[r] - m) * (s + 1.0) * scale
                odd = -(a[r] + m) * (a[r] + b[r] + m) * (s - 1.0) * scale
                previous = fraction[r]
                top, bottom = previous + even * numerator[r], 1.0 + even * denominator[r]
                inverse = 1.0 / (bottom + odd)
                numerator[r], denominator[r] = top * inverse, bottom * inverse
                current = (top + odd * previous) * inverse
                fraction[r] = current
                unconverged_count += abs(current - previous) > _TOLERANCE * abs(current)
            if not unconverged_count:
                break
        lower, upper = tails[0, start:], tails[1, start:]
        for r in range(count):
            tail = factor[r] * fraction[r]
            lower[r] = 1.0 - tail if is_upper[r] else tail
            upper[r] = tail if is_upper[r] else 1.0 - tail
    return tails


def compute_f_p_values(statistic: FloatArray, df1: FloatArray, df2: FloatArray, alternative: str) -> FloatArray:
    """Compute p values for the (replicate,) `statistic`. A two-sided one doubles the smaller tail."""
    statistic, df1, df2 = map(as_readonly_float_array, np.broadcast_arrays(statistic, df1, df2))
    if not min(df1.min(), df2.min()) >= 1:
        raise ValueError(f"df1 and df2 must be integers of at least 1, got minima {df1.min():g} and {df2.min():g}")
    log_gamma = _tabulate_log_gamma(1 << int(df1.max() + df2.max()).bit_length())
    lower, upper = _evaluate_tails(statistic, df1, df2, log_gamma)
    if alternative == "two-sided":
        return 2 * np.minimum(lower, upper)
    return upper if alternative == "greater" else lower

"""Confidence limits for the noncentrality of a t statistic.

With S² = χ²/df, the limit with tail probability p is the p quantile of tS + Z. Standardized, that quantile is a smooth,
bounded function of u = asinh(t / √(2 df)), so it is tabulated once for each df and p, and then interpolated.
"""

import functools
import math

import numpy as np
from scipy import special
lazy from scipy.interpolate import CubicSpline

from mcstudy.kernels.compilation.jit import FloatArray

_MAX_U = 4.0
_NODE_COUNT = 161
_NEWTON_TOLERANCE = 1e-10
_MAX_ITERATIONS = 50


def _standardize_chi(df: float, normal_scores: FloatArray) -> FloatArray:
    """Return the quantiles of √(2 df) (S - 1) at `normal_scores`."""
    tail = special.ndtr(-np.abs(normal_scores))
    half_chi_square = np.where(normal_scores < 0, special.gammaincinv(df / 2, tail), special.gammainccinv(df / 2, tail))
    return 2 * np.sqrt(half_chi_square) - math.sqrt(2 * df)


def _solve_quantiles(df: float, probability: float, u: FloatArray) -> FloatArray:
    """Solve for the `probability` quantile of (t(S - 1) + Z) / cosh(u), by Newton's method on the probit scale."""
    scores = np.linspace(-8.0, 8.0, 641)  # the trapezoid rule resolves the integrand, whose width is 1 / sinh(u)
    weights = np.exp(-(scores**2) / 2)
    weights /= weights.sum()
    shifts = np.sinh(u)[:, None] * _standardize_chi(df, scores)
    target = special.ndtri(probability)
    quantiles = target / np.cosh(u) + np.tanh(u) ** 2 * np.sinh(u) * _standardize_chi(df, np.sign(u) * target)
    for _ in range(_MAX_ITERATIONS):
        z = quantiles[:, None] - shifts
        probits = special.ndtri(special.ndtr(z) @ weights)
        steps = (target - probits) * np.exp(-(probits**2) / 2) / (np.exp(-(z**2) / 2) @ weights)
        quantiles += steps
        if np.abs(steps).max() < _NEWTON_TOLERANCE:
            break
    return quantiles / np.cosh(u)


@functools.lru_cache(maxsize=256)
def _build_spline(df: float, probability: float) -> CubicSpline:
    u = np.linspace(-_MAX_U, _MAX_U, _NODE_COUNT)
    return CubicSpline(u, _solve_quantiles(df, probability, u))


def _compute_lower_limit(t: FloatArray, df: float, probability: float) -> FloatArray:
    ratio = t / math.sqrt(2 * df)
    u = np.arcsinh(ratio)
    quantiles = _build_spline(df, probability)(u.clip(-_MAX_U, _MAX_U))
    if (is_beyond := np.abs(u) > _MAX_U).any():  # the influence of Z decays as 1 / cosh²(u)
        signs = np.sign(u[is_beyond])
        asymptotes = signs * _standardize_chi(df, signs * special.ndtri(probability))
        decay = np.exp(2 * (_MAX_U - np.abs(u[is_beyond])))
        quantiles[is_beyond] = asymptotes + (quantiles[is_beyond] - asymptotes) * decay
    return t + quantiles * np.sqrt(1 + ratio * ratio)


def compute_noncentrality_interval(t: FloatArray, df: float, level: float) -> tuple[FloatArray, FloatArray]:
    """Return the equal-tailed confidence interval for the noncentrality of each statistic in `t`, (replicate,)."""
    probability = (1 - level) / 2
    return _compute_lower_limit(t, df, probability), -_compute_lower_limit(-t, df, probability)


def compute_noncentral_p_value(t: FloatArray, df: float, noncentrality: FloatArray, alternative: str) -> FloatArray:
    """Return the p value of each statistic in `t` under the null hypothesis of this `noncentrality`."""
    # SciPy may return NaN far in a tail, so only the smaller tail is computed, and NaN is taken as 0.
    signs = np.where(t < noncentrality, 1.0, -1.0)
    tail = np.nan_to_num(special.nctdtr(df, signs * noncentrality, signs * t))
    if alternative == "two-sided":
        return 2 * np.minimum(tail, 1 - tail)
    return np.where((signs > 0) == (alternative == "less"), tail, 1 - tail)

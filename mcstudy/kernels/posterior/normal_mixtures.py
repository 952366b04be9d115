"""Summaries of normal mixtures, the form that a posterior takes once its SDs are discretised by quadrature."""

import math

import numpy as np
from scipy import special

from mcstudy.kernels.compilation.intrinsics import cast_to_bits, cast_to_float, fma
from mcstudy.kernels.compilation.jit import FloatArray, IntArray, as_readonly_float_array, inline, kernel
from mcstudy.kernels.posterior.quadrature import LOG_DENSITY_CUTOFF, Segments
from mcstudy.kernels.special.elementary import approximate_exp, compute_exp, compute_log, evaluate_polynomial

_SQRT_2PI = (2 * np.pi) ** 0.5
# A Chebyshev fit in s = 8 / (4 + x) - 1, highest power first, to (4 + x) exp(x² / 2) Φ(-x) for x >= 0.
_TAIL_COEFFICIENTS = (  # accurate to eight digits, which is more than the quadrature
    -2.1979044049658114e-05, -1.7259928313251294e-06, 0.00021777106722235354, 0.0001336404274875728,
    -0.001624247638626268, -0.003479943026800213, 0.0075386887804421345, 0.060396643998492136,
    0.18652198492766509, 0.38713739441907985, 0.6078966402127856, 0.7552851305046344,
)  # fmt: skip
_RELATIVE_TOLERANCE = 1e-7  # of a quantile's tail probability
# The rows of a `components` array. Its first `count` columns are the mixture's components.
_WEIGHT, _MEAN, _SD, _INVERSE_SD, _Z, _DENSITY = range(6)


@inline
def _fill_densities(components: FloatArray, count: int, x: float, direction: float) -> None:
    """Store each component's z score of `x`, times `direction`, and its unnormalised density exp(-z² / 2).

    This is a loop of its own because short dependency chains overlap better than a long one.
    """
    for k in range(count):
        z = direction * (x - components[_MEAN, k]) * components[_INVERSE_SD, k]
        components[_Z, k] = z
        components[_DENSITY, k] = approximate_exp(-0.5 * z * z) if abs(z) < 37.0 else 0.0


@inline
def _compute_tail_area(z: float, density: float) -> float:
    """Compute Φ(-|z|), given the unnormalised `density` at `z`."""
    inverse = 1.0 / (4.0 + abs(z))
    return density * inverse * evaluate_polynomial(_TAIL_COEFFICIENTS, fma(8.0, inverse, -1.0))


@kernel(reorder_sums=True)
def _compute_tail_probabilities(components: FloatArray, count: int, x: float) -> tuple[float, float]:
    """Compute the mixture's probabilities below and above `x`."""
    below = above = 0.0
    _fill_densities(components, count, x, 1.0)
    for k in range(count):
        z = components[_Z, k]
        tail_area = _compute_tail_area(z, components[_DENSITY, k])
        below += components[_WEIGHT, k] * (tail_area if z < 0.0 else 1.0 - tail_area)
        above += components[_WEIGHT, k] * (1.0 - tail_area if z < 0.0 else tail_area)
    return below, above


@kernel(reorder_sums=True)
def _expand_tail_probability(components: FloatArray, count: int, x: float, direction: float) -> tuple[float, ...]:
    """Expand the tail probability at x + direction × step as a Taylor series in step.

    `direction` is 1 for the lower tail and -1 for the upper. Returns the coefficients of orders 0 to 4, and a bound on
    that of order 5.
    """
    probability = first = second = third = fourth = fifth = 0.0
    _fill_densities(components, count, x, direction)
    for k in range(count):
        z = components[_Z, k]
        tail_area = _compute_tail_area(z, components[_DENSITY, k])
        probability += components[_WEIGHT, k] * (tail_area if z < 0.0 else 1.0 - tail_area)
    for k in range(count):
        inverse_sd, z = components[_INVERSE_SD, k], components[_Z, k]
        term = components[_WEIGHT, k] * components[_DENSITY, k] * inverse_sd
        precision = inverse_sd * inverse_sd
        first += term
        second -= term * inverse_sd * z
        third += term * precision * (z * z - 1)
        fourth -= term * precision * (inverse_sd * z) * (z * z - 3)
        fifth += term * precision * precision * (z * z * z * z + 3)
    scale = 1 / _SQRT_2PI
    return (
        probability,
        first * scale,
        second * (scale / 2),
        third * (scale / 6),
        fourth * (scale / 24),
        fifth * (scale / 120),
    )


@kernel(reorder_sums=True)
def _compute_mixture_moments(components: FloatArray, count: int) -> tuple[float, ...]:
    """Compute the mixture's mean, SD, skewness and excess kurtosis."""
    mean = second = third = fourth = 0.0
    for k in range(count):
        mean += components[_WEIGHT, k] * components[_MEAN, k]
    for k in range(count):
        weight = components[_WEIGHT, k]
        d = components[_MEAN, k] - mean
        variance = components[_SD, k] * components[_SD, k]
        second += weight * (d * d + variance)
        third += weight * d * (d * d + 3 * variance)
        fourth += weight * (d * d * (d * d + 6 * variance) + 3 * variance * variance)
    return mean, math.sqrt(second), third / (second * math.sqrt(second)), fourth / (second * second) - 3


@kernel
def _find_quantile(
    components: FloatArray, count: int, min_sd: float, moments: tuple[float, ...], tail_area: float, z: float
) -> float:
    """Find the quantile with `tail_area` beyond it. `z` is the corresponding standard normal quantile.

    The Cornish-Fisher expansion is usually close enough for inverting a Taylor series to meet the tolerance. Until it
    is, Newton's method is applied to the log tail probability, with bisection if a step leaves the bracket.
    """
    mean, sd, skew, kurtosis = moments
    correction = skew * (z * z - 1) / 6 + kurtosis * z * (z * z - 3) / 24 - skew * skew * z * (2 * z * z - 5) / 36
    x = mean + sd * (z + correction if abs(correction) < 0.5 else z)
    direction = 1.0 if z < 0 else -1.0
    low, high = mean - sd / math.sqrt(tail_area), mean + sd / math.sqrt(tail_area)  # by Chebyshev's inequality
    for _ in range(1200):
        probability, a, b, c, d, remainder_bound = _expand_tail_probability(components, count, x, direction)
        step = update = (tail_area - probability) * a / (a * a + b * (tail_area - probability))
        for _ in range(2):
            residual = tail_area - probability - step * (a + step * (b + step * (c + step * d)))
            update = residual / (a + step * (2 * b + step * (3 * c + step * 4 * d)))
            step += update
        error_bound = remainder_bound * abs(step) ** 5 + a * abs(update)
        if error_bound < _RELATIVE_TOLERANCE * tail_area and abs(step) < min_sd:
            return x + direction * step
        low, high = (x, high) if direction * (probability - tail_area) < 0 else (low, x)
        newton_x = x - direction * compute_log(probability / tail_area) * probability / a
        x = newton_x if low < newton_x < high else (low + high) / 2
        if not low < x < high:
            break
    return x


@kernel(reorder_sums=True)
def _normalise_components(components: FloatArray, count: int) -> None:
    """Replace the log weights in `components` by weights that sum to 1, and fill in the inverse SDs."""
    total = 0.0
    for k in range(count):
        components[_WEIGHT, k] = compute_exp(components[_WEIGHT, k])
        total += components[_WEIGHT, k]
    for k in range(count):
        weight = components[_WEIGHT, k] * (1 / total)
        inverse_sd = 1 / components[_SD, k]
        components[_WEIGHT, k] = weight
        components[_INVERSE_SD, k] = inverse_sd


@inline
def _find_positive_minimum(values: FloatArray, count: int) -> float:
    """Find the minimum of the first `count` positive `values`. Comparing bits vectorises; comparing floats does not."""
    min_bits = cast_to_bits(np.inf)
    for k in range(count):
        min_bits = min(min_bits, cast_to_bits(values[k]))
    return cast_to_float(min_bits)


@kernel
def _summarise_replicates(
    component_counts: IntArray,
    log_weights: FloatArray,
    max_log_weights: FloatArray,
    slopes: FloatArray,
    sds: FloatArray,
    factors: FloatArray,
    thresholds: FloatArray,
    tail_area: float,
    z: float,
) -> FloatArray:
    out = np.empty((5, *factors.shape))
    start = np.uint64(0)
    components = np.zeros((6, component_counts.max() + 8))
    retained_slopes = np.zeros(component_counts.max() + 8)
    for r in range(len(component_counts)):
        count = 0
        stop = start + np.uint64(component_counts[r])
        for k in range(start, stop):  # the next component overwrites one with a negligible weight
            j = np.uint64(count)
            log_weight = log_weights[k] - max_log_weights[r]
            components[_WEIGHT, j], retained_slopes[j], components[_SD, j] = log_weight, slopes[k], sds[k]
            count += not log_weight < -LOG_DENSITY_CUTOFF
        min_sd = _find_positive_minimum(components[_SD], count)
        while count % 8:  # pad to full SIMD registers
            components[_WEIGHT, count] = -np.inf
            retained_slopes[count] = 0.0
            components[_SD, count] = min_sd
            count += 1
        _normalise_components(components, count)
        for posterior in range(len(factors)):
            for k in range(count):
                components[_MEAN, k] = retained_slopes[k] * factors[posterior, r]
            moments = _compute_mixture_moments(components, count)
            lower = _find_quantile(components, count, min_sd, moments, tail_area, z)
            upper = _find_quantile(components, count, min_sd, moments, tail_area, -z)
            out[0, posterior, r] = moments[0]
            out[1, posterior, r], out[2, posterior, r] = lower, upper
            out[3, posterior, r], out[4, posterior, r] = _compute_tail_probabilities(components, count, thresholds[r])
        start = stop
    return out


def summarise_mixtures(
    segments: Segments,
    log_weights: FloatArray,
    slopes: FloatArray,
    sds: FloatArray,
    factors: FloatArray,
    thresholds: FloatArray,
    level: float,
) -> FloatArray:
    """Summarise one or more normal-mixture posteriors per replicate, which share their weights and SDs.

    Args:
        segments: The partition of the components by replicate.
        log_weights: The unnormalised log weight of each component.
        slopes: The mean of each component, per unit of `factors`.
        sds: The SD of each component.
        factors: The multiplier of `slopes` in each posterior, (posterior, replicate).
        thresholds: The values at which to compute tail probabilities, (replicate,).
        level: The probability of the equal-tailed credible interval.

    Returns:
        A (5, posterior, replicate) array of the mean, the interval's lower and upper bounds, and the probabilities
        below and above the threshold.
    """
    log_weights = log_weights.ravel()
    maxima = segments.find_maxima(log_weights)
    arrays = map(as_readonly_float_array, (log_weights, maxima, slopes.ravel(), sds.ravel(), factors, thresholds))
    tail_area = (1 - level) / 2
    return _summarise_replicates(segments.counts, *arrays, tail_area, float(special.ndtri(tail_area)))

"""The deviance of a GLM with one random intercept, by adaptive Gauss-Hermite quadrature, and its exact gradient.

Let b be a cluster's conditional mode, P the variance, A the sum of the rows' weights at b, and K = P / (1 + P A). The
log likelihood is Laplace's approximation plus log E exp(D(z)), where z is standard normal and D is the remainder of the
second-order Taylor expansion of the rows' log likelihood, at b + z sqrt(K). Neither part divides by P, so P may be 0.
The nodes are those of Liu and Pierce (1994), Biometrika 81, 624-629, as in lme4.
"""

import math
from typing import NamedTuple

import numpy as np

from mcstudy.kernels.compilation.jit import FloatArray, IntArray, inline, kernel
from mcstudy.kernels.mixed_models.arithmetic import compute_dot, compute_exp, compute_log
from mcstudy.kernels.mixed_models.columns import get_tile
from mcstudy.kernels.mixed_models.families import (
    BASE,
    BINOMIAL,
    NEGATIVE_BINOMIAL,
    OFFSET,
    OUTCOME,
    SUMMED_COUNT,
    clip_predictor,
    compute_dispersion_slopes,
    compute_log_likelihood,
    compute_predictor,
    compute_row_terms,
    count_exceedances,
    sum_count_terms,
)
from mcstudy.kernels.mixed_models.lanes import (
    LaneArray,
    Lanes,
    allocate_matrix,
    allocate_vector,
    broadcast,
    has_any,
    maximum,
    minimum,
    select,
    view_lanes,
)

U = np.uint64
MODE_TOLERANCE = 1e-7  # on the last Newton step of a linear predictor; the error that remains is its square
MAX_MODE_ITERATIONS = 100

_ETA, _EXP_ETA, _SCORE, _WEIGHT, _WEIGHT_SLOPE, _NODE_RESIDUAL, _MEAN_RESIDUAL = range(7)  # rows of the work space


class _Cluster(NamedTuple):
    family: int
    a: Lanes
    response: LaneArray
    work: LaneArray
    start: np.uint64
    stop: np.uint64


@inline
def _find_mode(cluster: _Cluster, variance: Lanes, mode: Lanes) -> Lanes:
    """Return the conditional mode by Newton's method from `mode`, or NaN if it does not converge."""
    _, a, response, work, start, stop = cluster
    is_running = variance >= 0.0
    for _ in range(MAX_MODE_ITERATIONS):
        growth = compute_exp(mode)
        score = information = broadcast(0.0)
        for row in range(start, stop):
            terms = compute_row_terms(response[OUTCOME, row], response[BASE, row], a, work[_EXP_ETA, row] * growth)
            score += terms.residual
            information += terms.weight
        step = (variance * score - mode) / (1.0 + variance * information)
        # A weight changes by a factor of at most e over a step of 1, so such a step cannot overshoot into a cycle.
        mode = select(is_running, mode + minimum(maximum(step, -1.0), 1.0), mode)
        is_running &= abs(step) > MODE_TOLERANCE
        if not has_any(is_running):
            break
    return select(is_running, np.nan, mode)


@inline
def _integrate_remainder(
    cluster: _Cluster, rule: FloatArray, mode: Lanes, scale: Lanes, value: Lanes, score: Lanes, information: Lanes
) -> tuple[Lanes, Lanes, Lanes, Lanes, Lanes]:
    """Apply `rule` (2, node) of nodes and weights, given the log likelihood `value` and its derivatives at `mode`.

    Each row's posterior mean residual is left in the work space.

    Returns:
        log E exp(D), its derivative in K, and the posterior means of z, of z² and of the derivative in the dispersion.
    """
    family, a, response, work, start, stop = cluster
    for row in range(start, stop):
        work[_MEAN_RESIDUAL, row] = broadcast(0.0)
    total = first_moment = second_moment = scale_slope = dispersion_slope = broadcast(0.0)
    for node in range(rule.shape[1]):
        z = rule[0, node]
        shift = scale * z
        growth = compute_exp(mode + shift)
        node_value = node_score = node_slope = broadcast(0.0)
        for row in range(start, stop):
            y, base, e = response[OUTCOME, row], response[BASE, row], work[_EXP_ETA, row] * growth
            row_value, row_slope = compute_log_likelihood(family, y, base, a, work[_ETA, row] + mode + shift, e)
            work[_NODE_RESIDUAL, row] = compute_row_terms(y, base, a, e).residual
            node_value += row_value
            node_score += work[_NODE_RESIDUAL, row]
            node_slope += row_slope
        remainder = node_value - value - shift * (score - 0.5 * information * shift)
        mass = select(remainder < -600.0, 0.0, rule[1, node] * compute_exp(remainder))
        total += mass
        first_moment += mass * z
        second_moment += mass * (z * z)
        scale_slope += mass * z * (node_score - score + information * shift)
        dispersion_slope += mass * node_slope
        for row in range(start, stop):
            work[_MEAN_RESIDUAL, row] += mass * work[_NODE_RESIDUAL, row]
    inverse = 1.0 / total
    for row in range(start, stop):
        work[_MEAN_RESIDUAL, row] *= inverse
    gain_slope = select(scale > 1e-7, 0.5 * scale_slope * inverse / scale, 0.0)  # its limit at K = 0 is 0
    return compute_log(total), gain_slope, first_moment * inverse, second_moment * inverse, dispersion_slope * inverse


@inline
def _evaluate_cluster(cluster: _Cluster, rule: FloatArray, variance: Lanes, mode: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """Return the deviance and its derivatives in the variance and the dispersion, and store those in each row's eta."""
    family, a, response, work, start, stop = cluster
    growth = compute_exp(mode)
    value = score = information = information_slope = broadcast(0.0)
    value_by_a = score_by_a = information_by_a = broadcast(0.0)
    for row in range(start, stop):
        y, base, e = response[OUTCOME, row], response[BASE, row], work[_EXP_ETA, row] * growth
        terms = compute_row_terms(y, base, a, e)
        row_value, row_slope = compute_log_likelihood(family, y, base, a, work[_ETA, row] + mode, e)
        work[_SCORE, row] = terms.residual
        work[_WEIGHT, row] = terms.weight
        work[_WEIGHT_SLOPE, row] = terms.weight_slope
        value += row_value
        score += terms.residual
        information += terms.weight
        information_slope += terms.weight_slope
        if family == NEGATIVE_BINOMIAL:
            residual_slope, weight_slope = compute_dispersion_slopes(y, a, terms)
            value_by_a += row_slope
            score_by_a += residual_slope
            information_by_a += weight_slope
    shrinkage = 1.0 / (1.0 + variance * information)
    gain = variance * shrinkage
    # This equals the score at the mode, and is accurate whether the variance or the information dominates.
    scaled_mode = (score + information * mode) * shrinkage
    deviance = -2.0 * value + mode * scaled_mode + compute_log(1.0 + variance * information)
    variance_slope = information * shrinkage - scaled_mode * scaled_mode
    # The deviance's direct derivatives in the score, in the information and, through all rows, in the mode.
    by_score, by_information, by_mode = broadcast(0.0), gain, broadcast(0.0)
    residual_row = _SCORE
    if rule.shape[1] > 1:
        scale = math.sqrt(gain)
        correction, gain_slope, first_moment, second_moment, value_by_a = _integrate_remainder(
            cluster, rule, mode, scale, value, score, information
        )
        deviance -= 2.0 * correction
        variance_slope -= 2.0 * gain_slope * shrinkage * shrinkage
        by_score = 2.0 * scale * first_moment
        by_information += gain * (2.0 * gain * gain_slope - second_moment)
        residual_row = _MEAN_RESIDUAL
        for row in range(start, stop):
            by_mode -= 2.0 * (work[_MEAN_RESIDUAL, row] - work[_SCORE, row])
    by_mode += by_information * information_slope - by_score * information
    variance_slope += by_mode * scaled_mode * shrinkage
    by_score += by_mode * gain
    for row in range(start, stop):
        direct = by_information * work[_WEIGHT_SLOPE, row] - 2.0 * work[residual_row, row]
        work[_SCORE, row] = direct - by_score * work[_WEIGHT, row]
    return deviance, variance_slope, by_score * score_by_a + by_information * information_by_a - 2.0 * value_by_a


@kernel
def evaluate_deviance(
    family: int,
    design_tiles: FloatArray,
    response_tiles: FloatArray,
    cluster_starts: IntArray,
    rule: FloatArray,
    has_variance: bool,
    mode_tiles: FloatArray,
    tiles: IntArray,
    point_count: int,
    point_tiles: FloatArray,
    result_tiles: FloatArray,
) -> None:
    """Evaluate the gradient and the deviance, laid out as `projected_newton.minimize_deviance` requires.

    A point is the variance (if `has_variance`; otherwise it is 0), the dispersion (for the negative binomial) and the
    coefficients. Rows are sorted by cluster, with the bounds `cluster_starts`. `mode_tiles` (tile, cluster, lane)
    keeps the modes of the first point as starting values.
    """
    designs, responses, modes = view_lanes(design_tiles), view_lanes(response_tiles), view_lanes(mode_tiles)
    points, results = view_lanes(point_tiles), view_lanes(result_tiles)
    _, column_count, row_count = designs.shape
    size = points.shape[2]
    first = size - column_count
    work = allocate_matrix(7, row_count)
    exceedances = allocate_vector(SUMMED_COUNT)
    for tile in tiles:
        design, response = get_tile(designs, tile), responses[tile]
        if family == NEGATIVE_BINOMIAL:
            count_exceedances(response[OUTCOME], exceedances)
        for point in range(point_count):
            variance = points[tile, point, 0] if has_variance else broadcast(0.0)
            a = points[tile, point, first - 1] if family == NEGATIVE_BINOMIAL else broadcast(1.0 * (family == BINOMIAL))
            if point == 0 or point > first:  # the points between differ from the first in no coefficient
                compute_predictor(design, points[tile, point, first:], response[OFFSET], work[_ETA])
                for row in range(row_count):
                    work[_ETA, row] = clip_predictor(work[_ETA, row])
                    work[_EXP_ETA, row] = compute_exp(work[_ETA, row])
            deviance = variance_slope = dispersion_slope = broadcast(0.0)
            for index in range(len(cluster_starts) - 1):
                cluster = _Cluster(family, a, response, work, U(cluster_starts[index]), U(cluster_starts[index + 1]))
                mode = _find_mode(cluster, variance, modes[tile, index]) if has_variance else broadcast(0.0)
                if point == 0:
                    modes[tile, index] = select(mode == mode, mode, 0.0)
                cluster_deviance, by_variance, by_dispersion = _evaluate_cluster(cluster, rule, variance, mode)
                deviance += cluster_deviance
                variance_slope += by_variance
                dispersion_slope += by_dispersion
            if has_variance:
                results[tile, point, 0] = variance_slope
            if family == NEGATIVE_BINOMIAL:
                count_value, count_slope = sum_count_terms(response[OUTCOME], exceedances, a)
                deviance -= 2.0 * count_value
                results[tile, point, first - 1] = dispersion_slope - 2.0 * count_slope
            for column in range(column_count):
                results[tile, point, first + column] = compute_dot(design[column], work[_SCORE])
            results[tile, point, size] = deviance

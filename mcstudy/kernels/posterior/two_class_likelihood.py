"""The likelihood of normal values whose means are each 0 or a common effect, integrated over the responder proportion.

At odds t of responding, a value's likelihood ratio against no response is (1 + t L) / (1 + t), where L is the ratio of
its densities in the two classes.
"""

import functools
import math

import numpy as np

from mcstudy.kernels.compilation.intrinsics import fma
from mcstudy.kernels.compilation.jit import (
    TILE,
    FloatArray,
    IntArray,
    allocate_aligned,
    as_readonly_float_array,
    inline,
    kernel,
)
from mcstudy.kernels.posterior.quadrature import get_legendre_rule
from mcstudy.kernels.special.elementary import approximate_exp, compute_exp, compute_log_unchecked

U64 = np.uint64
_MAX_LOG_RATIO = 26.0  # beyond this the other class is negligible, so the excess is a factor common to all nodes


@functools.lru_cache(maxsize=8)
def _build_proportion_rule(n: int) -> FloatArray:
    """Build a (2, node) rule for `n` subjects: each node's odds, and the log of its weight over (1 + odds)^n."""
    # The likelihood is a polynomial in the proportion, so n / 2 + 1 nodes are exact. For large n far fewer suffice.
    proportions, weights = get_legendre_rule(min(n // 2 + 1, int(2.8 * math.sqrt(n)) + 1))
    return as_readonly_float_array([proportions / (1 - proportions), np.log(weights) + n * np.log1p(-proportions)])


@inline
def _compute_clamped_ratio(log_ratio: float) -> float:
    min_log_ratio = -2 * _MAX_LOG_RATIO
    return approximate_exp(
        _MAX_LOG_RATIO if log_ratio > _MAX_LOG_RATIO else min_log_ratio if log_ratio < min_log_ratio else log_ratio
    )


@inline
def _multiply_factors(
    products: FloatArray,
    log_scale: FloatArray,
    values: FloatArray,
    coefficients: FloatArray,
    odds: FloatArray,
    terms: FloatArray,
    lane_count: int,
) -> None:
    """Multiply (node, lane) `products` by the factors 1 + t L of up to four `values`, at each of the `odds` t.

    `coefficients` holds the slope and intercept of ln L as a function of the value. The factors are first expanded to
    one polynomial in t, in the workspace `terms`, which costs less per node.
    """
    for j in range(4):
        for r in range(lane_count if j < len(values) else 0):
            log_ratio = fma(values[j, r], coefficients[0, r], coefficients[1, r])
            terms[j * TILE + r] = _compute_clamped_ratio(log_ratio)
            log_scale[r] += 0.0 if log_ratio < _MAX_LOG_RATIO else log_ratio - _MAX_LOG_RATIO
        for r in range(0 if j < len(values) else lane_count):
            terms[j * TILE + r] = 0.0
    for r in range(lane_count):
        a, b, c, d = terms[r], terms[TILE + r], terms[2 * TILE + r], terms[3 * TILE + r]
        terms[r] = (a + b) + (c + d)
        terms[TILE + r] = fma(a + b, c + d, a * b + c * d)
        terms[2 * TILE + r] = fma(a + b, c * d, (c + d) * (a * b))
        terms[3 * TILE + r] = (a * b) * (c * d)
    for k in range(len(odds)):
        t = odds[k]
        for r in range(lane_count):
            high_order = fma(t, fma(t, terms[3 * TILE + r], terms[2 * TILE + r]), terms[TILE + r])
            products[k, r] *= fma(t, fma(t, high_order, terms[r]), 1.0)


@kernel
def _compute_node_likelihoods(
    values: FloatArray, coefficients: FloatArray, rule: FloatArray, workspace: FloatArray, log_scale: FloatArray
) -> None:
    """Set `workspace[0, node]` × exp(`log_scale`) to each node's weight times its likelihood ratio for `values`."""
    products, log_products = workspace[0], workspace[1]
    n = len(values)
    lane_count = len(log_scale)
    terms = allocate_aligned(4 * TILE)
    chunk_size = 4 * int(175 / (_MAX_LOG_RATIO + math.log1p(rule[0, -1])))  # so that a product cannot overflow
    is_single_chunk = n <= chunk_size
    for k in range(len(products)):
        products[k, :lane_count].fill(math.exp(rule[1, k]) if is_single_chunk else 1.0)
        log_products[k, : 0 if is_single_chunk else lane_count].fill(rule[1, k])
    log_scale.fill(0.0)
    for start in range(0, n, chunk_size):
        for j in range(start, min(start + chunk_size, n), 4):
            _multiply_factors(products, log_scale, values[j : j + 4], coefficients, rule[0], terms, lane_count)
        if is_single_chunk:
            return
        for k in range(len(products)):
            for r in range(lane_count):
                log_products[k, r] += compute_log_unchecked(products[k, r])
                products[k, r] = 1.0
    terms.fill(-np.inf)  # from here on, the maximum log product in each lane
    for k in range(len(products)):
        for r in range(lane_count):
            terms[r] = max(terms[r], log_products[k, r])
    for k in range(len(products)):
        for r in range(lane_count):
            products[k, r] = compute_exp(log_products[k, r] - terms[r])
    for r in range(lane_count):
        log_scale[r] += terms[r]


@kernel
def _integrate_columns(
    means: FloatArray,
    replicate_indices: IntArray,
    precisions: FloatArray,
    effects: FloatArray,
    subjects: FloatArray,
    rule: FloatArray,
) -> FloatArray:
    n = len(means)
    subject_count = len(subjects)
    odds = rule[0]
    out = np.zeros((1 + subject_count, *effects.shape))
    values = allocate_aligned((n + subject_count) * TILE).reshape(-1, TILE)
    workspace = allocate_aligned(2 * len(odds) * TILE).reshape(2, -1, TILE)
    coefficients = allocate_aligned(2 * TILE).reshape(2, TILE)
    products = workspace[0]
    log_scale = allocate_aligned(TILE)
    ratios = allocate_aligned(TILE)
    for start in range(0, len(replicate_indices), TILE):
        lane_count = min(TILE, len(replicate_indices) - start)
        for j in range(n + subject_count):
            source = means[j] if j < n else subjects[j - n]
            for r in range(lane_count):
                values[j, r] = source[U64(replicate_indices[U64(start + r)])]
        for row in range(len(effects)):
            totals = out[0, row, start:]
            for r in range(lane_count):
                effect = effects[row, U64(start + r)]
                precision = precisions[U64(start + r)]
                coefficients[0, r], coefficients[1, r] = effect * precision, -0.5 * effect * effect * precision
            _compute_node_likelihoods(values[:n], coefficients, rule, workspace, log_scale[:lane_count])
            for k in range(len(odds)):
                for r in range(lane_count):
                    totals[r] += products[k, r]
            for subject in range(subject_count):
                probabilities = out[1 + subject, row, start:]
                for r in range(lane_count):
                    log_ratio = fma(values[n + subject, r], coefficients[0, r], coefficients[1, r])
                    ratios[r] = _compute_clamped_ratio(log_ratio)
                for k in range(len(odds)):
                    t = odds[k]
                    for r in range(lane_count):
                        probabilities[r] += products[k, r] * (t / fma(t, ratios[r], 1.0))
                for r in range(lane_count):
                    probabilities[r] *= ratios[r] / totals[r]
            for r in range(lane_count):
                totals[r] = log_scale[r] + compute_log_unchecked(totals[r])
    return out


def integrate_over_proportion(
    means: FloatArray,
    replicate_indices: IntArray,
    precisions: FloatArray,
    effects: FloatArray,
    subjects: FloatArray | None = None,
) -> FloatArray:
    """Integrate the likelihood over a uniform prior on the responder proportion, at each of `effects`.

    Args:
        means: Every subject's observed mean, (subject, replicate).
        replicate_indices: The replicate that each column of `effects` belongs to, (column,).
        precisions: The inverse variance of an observed mean, (column,).
        effects: The responders' true means at which to evaluate the likelihood, (row, column).
        subjects: The rows of `means` whose probabilities of responding are required, (subject, replicate).

    Returns:
        A (1 + len(subjects), row, column) array: the log likelihood ratio against no responders, then each subject's
        posterior probability of responding.
    """
    return _integrate_columns(
        as_readonly_float_array(means),
        replicate_indices,
        as_readonly_float_array(precisions),
        as_readonly_float_array(effects),
        as_readonly_float_array(means[:0] if subjects is None else subjects),
        _build_proportion_rule(len(means)),
    )

"""The normal hierarchical model of subjects' true responses, which pools them partially.

The SD of the true responses is written as se × sinh(t), where se is the SE of a subject's mean, because the posterior
density of t is smooth. The variance of the subject means is then se² cosh² t; cosh² t is the variance inflation.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from mcstudy.catalogue.bayesian.normal import PriorScale
from mcstudy.catalogue.bayesian.responders import (
    RESPONSE_ESTIMANDS,
    RESPONSE_NAMES,
    compute_subject_means,
    find_misclassified,
    select_target_means,
)
from mcstudy.catalogue.bayesian.responders_error_posterior import (
    ErrorPosterior,
    build_known_error_posterior,
    build_unknown_error_posterior,
)
from mcstudy.kernels.compilation.jit import FloatArray, IntArray, as_readonly_float_array, kernel
from mcstudy.kernels.posterior.normal_mixtures import summarise_mixtures
from mcstudy.kernels.posterior.quadrature import (
    LOG_DENSITY_CUTOFF,
    QuadratureNodes,
    Segments,
    bound_log_variances,
    get_legendre_log_rule,
)
from mcstudy.kernels.special.elementary import approximate_exp, compute_exp, compute_log_unchecked, exp, log
from mcstudy.kernels.statistics.moments import mean, mean_variance
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method

_NODE_COUNT_STEP = 8


@functools.cache
def _get_rule_table(max_node_count: int) -> FloatArray:
    """Return Gauss-Legendre rules of 8, 16, ... nodes, indexed by (node count, point or log weight, node)."""
    rules = np.zeros((max_node_count + 1, 2, max_node_count))
    for count in range(_NODE_COUNT_STEP, max_node_count + 1, _NODE_COUNT_STEP):
        rules[count, :, :count] = get_legendre_log_rule(count)
    return as_readonly_float_array(rules)


@kernel
def _compute_mixture_components(
    node_counts: IntArray,
    min_t: FloatArray,
    max_t: FloatArray,
    se: FloatArray,
    scaled_ss: FloatArray,
    se_log_weights: FloatArray,
    n: int,
    rules: FloatArray,
) -> FloatArray:
    """Expand each node of `se` into `node_counts` nodes over t, each a normal component of the posterior.

    The rows of the result are the log weight, the reliability (the retained fraction of a subject's deviation from
    the grand mean), and the SD of the subject's true response.
    """
    total = node_counts.sum()
    components = np.empty((3, total))
    log_weights, reliabilities, sds = components[0], components[1], components[2]
    half_ss = np.empty(total)
    offset = np.uint64(0)
    for i in range(len(se)):
        start = min_t[i]
        span = max_t[i] - min_t[i]
        node_se = se[i]
        node_half_ss = scaled_ss[i] / 2
        log_weight = se_log_weights[i]
        count = np.uint64(node_counts[i])
        for k in range(count):
            log_weights[offset + k] = log_weight + rules[count, 1, k]
            reliabilities[offset + k] = start + span * rules[count, 0, k]
            sds[offset + k] = node_se
            half_ss[offset + k] = node_half_ss
        offset += count
    # `reliabilities` is a buffer for t, then exp(t), then 1 / cosh(t).
    for k in range(total):
        reliabilities[k] = approximate_exp(reliabilities[k])
    for k in range(total):
        reliabilities[k] = 2 * reliabilities[k] / (1 + reliabilities[k] * reliabilities[k])
    for k in range(total):
        log_weights[k] += (n - 2) * compute_log_unchecked(reliabilities[k])
    for k in range(total):
        shrinkage = reliabilities[k] * reliabilities[k]
        log_weights[k] -= half_ss[k] * shrinkage
        sds[k] = sds[k] * math.sqrt(1 - shrinkage * (1 - 1 / n))
        reliabilities[k] = 1 - shrinkage
    return components


@kernel
def _convert_log_inflation_to_t(log_inflations: FloatArray) -> FloatArray:
    """Solve cosh² t = exp(u) for each u in `log_inflations`. Near 0, a series avoids cancellation."""
    t = np.empty(len(log_inflations))
    for i in range(len(t)):
        u = log_inflations[i]
        closed_form = u / 2 + compute_log_unchecked(1 + math.sqrt(1 - compute_exp(-u)))
        t[i] = closed_form if u > 1e-6 else math.sqrt(u) * (1 + u / 12)
    return t


def _choose_node_counts(segments: Segments, peak_log_densities: FloatArray, max_node_count: int) -> IntArray:
    """Choose the number of nodes over t for each SE node, from the highest log density that it reaches.

    A rule's accurate digits grow in proportion to its nodes, and an improbable SE needs fewer digits.
    """
    log_density_deficits = segments.repeat_values(segments.find_maxima(peak_log_densities)) - peak_log_densities
    fractions = np.fmin(1 - log_density_deficits / LOG_DENSITY_CUTOFF, 1).clip(0)
    return _NODE_COUNT_STEP * np.ceil(fractions * (max_node_count / _NODE_COUNT_STEP)).astype(np.int64)


def _estimate_responses(
    y: FloatArray, errors: ErrorPosterior, level: float, truth: Mapping[str, Any], max_sd: float, threshold: float
) -> dict[str, Estimate]:
    """Summarise the posterior of each target subject's true response, integrating over the SE and over t."""
    n = len(y)
    subject_means = compute_subject_means(y)
    grand_mean, variance = mean_variance(subject_means)
    deviations = select_target_means(subject_means) - grand_mean
    max_node_count = 32 if n >= 8 else 48  # with few subjects the posterior has long tails

    def summarise_chunk(nodes: QuadratureNodes) -> FloatArray:
        replicates, segments, se, log_weights = nodes
        scaled_ss = segments.repeat_values(variance[replicates] * (n - 1)) / se**2
        log_inflation_bounds = bound_log_variances(n - 2, scaled_ss, 0.0, np.log1p((max_sd / se) ** 2))
        min_t, max_t = map(_convert_log_inflation_to_t, log_inflation_bounds)
        log_weights += log(np.maximum(max_t - min_t, 1e-300)) - log(se, n - 2)
        modal_log_inflation = np.clip(log(scaled_ss / max(n - 2, 1e-300)), *log_inflation_bounds)
        min_deviance = (n - 2) * modal_log_inflation + scaled_ss * exp(modal_log_inflation, -1.0)
        node_counts = _choose_node_counts(segments, log_weights - min_deviance / 2, max_node_count)
        rules = _get_rule_table(max_node_count)
        component_log_weights, reliabilities, sds = _compute_mixture_components(
            node_counts, min_t, max_t, as_readonly_float_array(se), scaled_ss, log_weights, n, rules
        )
        return summarise_mixtures(
            Segments(segments.sum_entries(node_counts)),
            component_log_weights,
            reliabilities,
            sds,
            deviations[:, replicates],
            threshold - grand_mean[replicates],
            level,
        )

    chunks = errors.generate_nodes(lambda _: max_node_count)
    means, lowers, uppers, _, probabilities = np.concatenate([summarise_chunk(nodes) for nodes in chunks], axis=-1)
    return {
        name: Estimate(
            grand_mean + means[index],
            lower=grand_mean + lowers[index],
            upper=grand_mean + uppers[index],
            failed=errors.failed,
            chance_responds=probabilities[index],
            misclassified=find_misclassified(probabilities[index] > 0.5, truth, name, threshold),
        )
        for index, name in enumerate(RESPONSE_NAMES)
    }


@method(batch=True, deferred=True, estimands=RESPONSE_ESTIMANDS, designs=["responders"], order=10)
def hierarchical(
    y: FloatArray,
    error: float,
    level: float,
    truth: Mapping[str, Any],
    max_sd: PriorScale = 1000.0,
    threshold: float = 0.0,
) -> dict[str, Estimate]:
    """The posterior under a normal hierarchical model of the true responses, with a known error SD.

    Their mean has a flat prior, and their SD a uniform prior up to max_sd. A responder is a subject whose true
    response is above the threshold.
    """
    return _estimate_responses(y, build_known_error_posterior(y, error), level, truth, max_sd, threshold)


@method(batch=True, deferred=True, estimands=RESPONSE_ESTIMANDS, designs=["responders"], order=10, usual=False)
def hierarchical_unknown_error(
    y: FloatArray,
    level: float,
    truth: Mapping[str, Any],
    max_sd: PriorScale = 1000.0,
    max_error: PriorScale = 1000.0,
    threshold: float = 0.0,
) -> dict[str, Estimate]:
    """As hierarchical, with the error SD estimated from the repeats under a uniform prior up to max_error."""
    subject_means = compute_subject_means(y)
    errors = build_unknown_error_posterior(y, max_error, subject_means - mean(subject_means))
    return _estimate_responses(y, errors, level, truth, max_sd, threshold)

"""The two-class mixture model of subjects: responders share one positive effect, and the others have none.

The effect is integrated out on Gauss-Legendre panels, separately for each quadrature node of the SE.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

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
from mcstudy.kernels.compilation.jit import FloatArray, IntArray, inline, kernel
from mcstudy.kernels.posterior.quadrature import PANEL_NODES, QuadratureNodes, Segments, get_legendre_rule
from mcstudy.kernels.posterior.two_class_likelihood import integrate_over_proportion
from mcstudy.kernels.special.elementary import compute_exp, exp, log
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method

_PANEL_WIDTH_IN_SDS = 4.0  # one panel integrates this width of a normal density to 1e-7
_MAX_PANEL_COUNT = 20_000
_NEGLIGIBLE_LOG_DENSITY = 16.0  # a panel is skipped if both its edges are this far below the highest edge
_MAX_LOG_DENSITY_DROP = 8.0  # the largest decrease in log density that one panel resolves
_TOO_MANY_PANELS = "the error SD is too small beside the responses to integrate"


def _plan_uniform_panels(
    max_mean: FloatArray, se: FloatArray, n: int, max_effect: float
) -> tuple[IntArray, FloatArray]:
    """Return the count and width of equal panels that cover every effect at which a subject could be a responder.

    The effect's posterior is a mixture of normal densities, none narrower than the SE of the grand mean. The width is
    NaN where too many panels would be needed.
    """
    max_mean = np.maximum(max_mean, 0.0)
    upper_bound = np.minimum(max_mean + np.sqrt(max_mean**2 + 60 * se**2), max_effect)
    counts = np.maximum(np.ceil(upper_bound / se * (math.sqrt(n) / _PANEL_WIDTH_IN_SDS)), 2)
    is_feasible = counts <= _MAX_PANEL_COUNT
    return np.where(is_feasible, counts, 2).astype(np.int64), np.where(is_feasible, upper_bound / counts, np.nan)


@inline
def _count_bisections(drop: float) -> int:
    """Count the bisections of an end panel that are needed to resolve a `drop` in log density across it."""
    return int(min(math.log2(drop / _MAX_LOG_DENSITY_DROP), 50.0)) + 1 if drop > _MAX_LOG_DENSITY_DROP else 0


@kernel
def _build_panel_edges(panel_counts: IntArray, widths: FloatArray, drops: FloatArray) -> tuple[IntArray, FloatArray]:
    """Return each SE node's number of panel edges, and all the edges, concatenated.

    `drops`, shaped (2, node), bounds the change in log density across the first and the last panel.
    """
    edge_counts = panel_counts + 1
    for i in range(len(panel_counts)):
        edge_counts[i] += _count_bisections(drops[0, i]) + _count_bisections(drops[1, i])
    edges = np.zeros(edge_counts.sum())
    first = 0
    for i in range(len(panel_counts)):
        lower_bisections = _count_bisections(drops[0, i])
        upper_bisections = _count_bisections(drops[1, i])
        width = widths[i]
        last = first + edge_counts[i] - 1
        for k in range(1, panel_counts[i]):
            edges[first + lower_bisections + k] = k * width
        edges[last] = panel_counts[i] * width
        for k in range(lower_bisections):
            edges[first + lower_bisections - k] = width * 0.5 ** (k + 1)
        for k in range(upper_bisections):
            edges[last - upper_bisections + k] = edges[last] - width * 0.5 ** (k + 1)
        first = last + 1
    return edge_counts, edges


class _Panels(NamedTuple):
    """The panels over the effect that have a non-negligible posterior density."""

    node_indices: IntArray  # the SE node of each panel
    starts: FloatArray
    widths: FloatArray
    max_log_densities: FloatArray  # for each replicate, over all its panel edges


def _select_panels(means: FloatArray, nodes: QuadratureNodes, max_effect: float) -> _Panels:
    """Select panels by the density at their edges. The log weights of `nodes` include the no-responder likelihood."""
    _, segments, se, log_weights = nodes
    replicate_indices = segments.repeat_values(np.arange(means.shape[1]))
    precisions = 1 / se**2
    panel_counts, widths = _plan_uniform_panels(segments.repeat_values(means.max(0)), se, len(means), max_effect)
    # Responses outside the prior's support concentrate the density at its boundaries.
    exceedances = np.array([-means.sum(0), np.maximum(means - max_effect, 0).sum(0)])
    drops = segments.repeat_values(exceedances) * (precisions * widths)
    edge_counts, edges = _build_panel_edges(panel_counts, widths, drops)
    edge_nodes = np.repeat(np.arange(len(se)), edge_counts)
    integrals = integrate_over_proportion(means, replicate_indices[edge_nodes], precisions[edge_nodes], edges[None])
    log_densities = integrals[0, 0] + log_weights[edge_nodes]
    edge_segments = Segments(segments.sum_entries(edge_counts))
    max_log_densities = edge_segments.find_maxima(log_densities)
    is_dense = log_densities > edge_segments.repeat_values(max_log_densities - _NEGLIGIBLE_LOG_DENSITY)
    left_edges = np.flatnonzero((is_dense[:-1] | is_dense[1:]) & (edge_nodes[:-1] == edge_nodes[1:]))
    return _Panels(
        node_indices=edge_nodes[left_edges],
        starts=edges[left_edges],
        widths=edges[left_edges + 1] - edges[left_edges],
        max_log_densities=max_log_densities,
    )


@kernel
def _sum_posterior_masses(
    integrals: FloatArray,
    effects: FloatArray,
    log_weights: FloatArray,
    widths: FloatArray,
    rule_weights: FloatArray,
    replicate_indices: IntArray,
    replicate_count: int,
) -> FloatArray:
    """Sum over the panels of each replicate, given the `integrals` of `integrate_over_proportion` at `effects`.

    Row 0 of the result is the total mass. For target subject e, row 1 + 2e is the mass in which it is a responder,
    and row 2 + 2e is that mass weighted by the effect.
    """
    panel_count = len(replicate_indices)
    panel_sums = np.zeros((5, panel_count))
    sums = np.zeros((5, replicate_count))
    for k in range(len(rule_weights)):
        masses = np.empty(panel_count)
        for p in range(panel_count):
            masses[p] = rule_weights[k] * widths[p] * compute_exp(integrals[0, k, p] + log_weights[p])
            panel_sums[0, p] += masses[p]
        for e in range(2):
            for p in range(panel_count):
                panel_sums[1 + 2 * e, p] += masses[p] * integrals[1 + e, k, p]
                panel_sums[2 + 2 * e, p] += masses[p] * integrals[1 + e, k, p] * effects[k, p]
    for p in range(panel_count):
        for row in range(5):
            sums[row, replicate_indices[p]] += panel_sums[row, p]
    return sums


def _summarise_chunk(subject_means: FloatArray, nodes: QuadratureNodes, max_effect: float) -> FloatArray:
    """Compute the probability of being a responder and the posterior mean, shaped (estimand, 2, replicate)."""
    replicates, segments, se, log_weights = nodes
    means = subject_means[:, replicates]
    n, replicate_count = means.shape
    precisions = 1 / se**2
    log_weights = log_weights - segments.repeat_values((means**2).sum(0)) * precisions / 2 - log(se, n)
    panels = _select_panels(means, nodes._replace(log_weights=log_weights), max_effect)
    log_weights = log_weights - segments.repeat_values(panels.max_log_densities)

    rule_points, rule_weights = get_legendre_rule(PANEL_NODES)
    effects = panels.starts + np.multiply.outer(rule_points, panels.widths)
    replicate_indices = segments.repeat_values(np.arange(replicate_count))[panels.node_indices]
    integrals = integrate_over_proportion(
        means, replicate_indices, precisions[panels.node_indices], effects, select_target_means(means)
    )
    sums = _sum_posterior_masses(
        integrals,
        effects,
        log_weights[panels.node_indices],
        panels.widths,
        rule_weights,
        replicate_indices,
        replicate_count,
    )
    # Outside the panels only the event that no subject is a responder has mass. Its prior probability is 1 / (n + 1).
    uncovered_widths = max_effect - np.bincount(panels.node_indices, panels.widths, len(se))
    total_mass = sums[0] + segments.sum_entries(exp(log_weights) * uncovered_widths) / (n + 1)
    return (sums[1:] / total_mass).reshape(2, 2, -1)


def _estimate_responses(
    y: FloatArray, errors: ErrorPosterior, truth: Mapping[str, Any], max_effect: float
) -> dict[str, Estimate]:
    subject_means = compute_subject_means(y)

    def compute_cost(se: FloatArray) -> IntArray:
        return _plan_uniform_panels(subject_means.max(0), se, len(y), max_effect)[0] + 24

    chunks = errors.generate_nodes(compute_cost)
    summaries = np.concatenate([_summarise_chunk(subject_means, nodes, max_effect) for nodes in chunks], axis=-1)
    failed = errors.failed | {_TOO_MANY_PANELS: np.isnan(summaries[0, 0])}
    return {
        name: Estimate(
            posterior_mean,
            failed=failed,
            chance_responds=probability,
            misclassified=find_misclassified(probability > 0.5, truth, name, 0.0),
        )
        for name, (probability, posterior_mean) in zip(RESPONSE_NAMES, summaries, strict=True)
    }


@method(batch=True, estimands=RESPONSE_ESTIMANDS, designs=["responders"], order=20, usual=False)
def two_classes(
    y: FloatArray, error: float, truth: Mapping[str, Any], max_effect: PriorScale = 10.0
) -> dict[str, Estimate]:
    """The posterior mean when each true response is either 0 or one common effect, with a known error SD.

    The proportion of responders has a uniform prior, and so has the effect, from 0 to max_effect. It gives no interval.
    """
    return _estimate_responses(y, build_known_error_posterior(y, error), truth, max_effect)


@method(batch=True, estimands=RESPONSE_ESTIMANDS, designs=["responders"], order=20, usual=False)
def two_classes_unknown_error(
    y: FloatArray, truth: Mapping[str, Any], max_effect: PriorScale = 10.0, max_error: PriorScale = 1000.0
) -> dict[str, Estimate]:
    """As two_classes, with the error SD estimated from the repeats under a uniform prior up to max_error."""
    errors = build_unknown_error_posterior(y, max_error, compute_subject_means(y))
    return _estimate_responses(y, errors, truth, max_effect)

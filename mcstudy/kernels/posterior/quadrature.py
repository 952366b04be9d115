"""Quadrature rules adapted to each replicate's posterior. The number of nodes varies among replicates."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from mcstudy.kernels.compilation.jit import Array, FloatArray, IntArray, as_readonly_float_array, inline, kernel
from mcstudy.kernels.special.elementary import compute_exp, compute_log

LOG_DENSITY_CUTOFF = 18.0  # a log density this far below its maximum is truncated
PANEL_NODES = 8  # Gauss-Legendre nodes per panel
_UNIFORM_NODES = 4  # equally spaced nodes that are as accurate as one panel of the same width
_CHUNK_COST = 2**17  # nodes that fit in the CPU cache


@functools.lru_cache(maxsize=32)
def get_legendre_rule(node_count: int) -> tuple[FloatArray, FloatArray]:
    """Return the nodes and weights of the `node_count`-point Gauss-Legendre rule on (0, 1)."""
    nodes, weights = special.roots_legendre(node_count)
    return as_readonly_float_array((nodes + 1) / 2), as_readonly_float_array(weights / 2)


@functools.lru_cache(maxsize=32)
def get_legendre_log_rule(node_count: int) -> FloatArray:
    """Return the nodes and log weights of `get_legendre_rule` as one (2, node_count) array."""
    nodes, weights = get_legendre_rule(node_count)
    return as_readonly_float_array([nodes, np.log(weights)])


class Segments:
    """A partition of a flat axis into consecutive, non-empty segments.

    Attributes:
        counts: The number of entries in each segment.
        starts: The index of each segment's first entry.
    """

    def __init__(self, counts: IntArray) -> None:
        self.counts = counts
        self.starts = np.cumsum(counts) - counts

    def repeat_values(self, values: Array) -> Array:
        """Expand (..., segment) `values` to shape (..., entry)."""
        return np.repeat(values, self.counts, axis=-1)

    def sum_entries(self, entries: Array) -> Array:
        """Sum (..., entry) `entries` within each segment, to shape (..., segment)."""
        return np.add.reduceat(entries, self.starts, axis=-1)

    def find_maxima(self, entries: Array) -> Array:
        """Find the maximum of the flat `entries` in each segment."""
        return np.maximum.reduceat(entries, self.starts)


class QuadratureNodes(NamedTuple):
    """The quadrature nodes of a range of replicates.

    Attributes:
        replicates: The range, within the block.
        segments: The partition of the nodes by replicate.
        points: The location of each node.
        log_weights: The log weight of each node.
    """

    replicates: slice
    segments: Segments
    points: FloatArray
    log_weights: FloatArray


@inline
def _bound_cutoff_distances(a: float, c: float) -> tuple[float, float]:
    """Bound the distances below and above x = 0 at which -(a x + c exp(-x)) has decreased by `LOG_DENSITY_CUTOFF`."""
    # At distance x below, the decrease is c (exp(x) - 1) - a x. Two fixed-point steps tighten its quadratic bound.
    slope = max(c - a, 0.0)
    below = 2 * LOG_DENSITY_CUTOFF / (slope + math.sqrt(slope * slope + 2 * c * LOG_DENSITY_CUTOFF))
    below = compute_log(1 + (LOG_DENSITY_CUTOFF + a * below) / c)
    below = compute_log(1 + (LOG_DENSITY_CUTOFF + a * below) / c)
    # At distance x above, the decrease is at least (a - c) x + c x² / (2 + x).
    b = 2 * (a - c) - LOG_DENSITY_CUTOFF
    above = (math.sqrt(b * b + 8 * a * LOG_DENSITY_CUTOFF) - b) / (2 * a)
    return below, above


@kernel
def _compute_truncation_bounds(
    df: float, squares: FloatArray, low: float, high: FloatArray
) -> tuple[FloatArray, FloatArray]:
    lower, upper = np.empty(len(squares)), np.empty(len(squares))
    for r in range(len(squares)):
        mode = compute_log(squares[r] / df)
        mode = low if mode < low else mode if mode < high[r] else high[r]
        below, above = _bound_cutoff_distances(df / 2, squares[r] / 2 * compute_exp(-mode))
        lower[r], upper[r] = (
            mode - below if mode - below > low else low,
            mode + above if mode + above < high[r] else high[r],
        )
    return lower, upper


def bound_log_variances(
    df: float, squares: FloatArray, low: float, high: float | FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the bounds on u, within (`low`, `high`), outside which exp(-(df u + squares exp(-u)) / 2) is negligible.

    `squares` and both bounds have shape (replicate,), and `high` broadcasts to it.
    """
    high = as_readonly_float_array(np.broadcast_to(high, squares.shape))
    return _compute_truncation_bounds(float(df), as_readonly_float_array(squares), low, high)


@kernel
def _compute_nodes(
    counts: IntArray, upper_bounds: FloatArray, panel_width: float, first_widths: FloatArray, rule: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Compute the points and log weights of `counts[r]` nodes per replicate, descending from `upper_bounds[r]`.

    If `first_widths[r]` is 0 the nodes are equally spaced. Otherwise they form panels of the Gauss-Legendre `rule`,
    whose widths grow from that fraction of `panel_width` to all of it.
    """
    node_count = counts.sum()
    points = np.empty(node_count)
    log_weights = np.empty(node_count)
    positions = np.empty(node_count)  # measured in panels
    node_first_widths = np.empty(node_count)
    node = 0
    for r in range(len(counts)):
        is_uniform = first_widths[r] == 0
        for i in range(counts[r]):
            positions[node] = (i + 0.5) / _UNIFORM_NODES if is_uniform else i // PANEL_NODES + rule[0, i % PANEL_NODES]
            log_weights[node] = 0.0 if is_uniform else rule[1, i % PANEL_NODES]
            points[node], node_first_widths[node] = upper_bounds[r], 1.0 if is_uniform else first_widths[r]
            node += 1
    for i in range(node_count):
        log_grading = compute_log(node_first_widths[i] + (1 - node_first_widths[i]) * compute_exp(-positions[i]))
        points[i], log_weights[i] = points[i] - panel_width * (positions[i] + log_grading), log_weights[i] - log_grading
    return points, log_weights


def split_by_cost(costs: Array) -> Iterator[slice]:
    """Split the replicates into consecutive slices whose total `costs`, in nodes, fit in the CPU cache."""
    boundaries = np.flatnonzero(np.diff(np.cumsum(costs) // _CHUNK_COST)) + 1
    return itertools.starmap(slice, itertools.pairwise([0, *boundaries, len(costs)]))


def generate_log_variance_nodes(
    dfs: tuple[float, float],
    squares: tuple[FloatArray, FloatArray],
    max_log_variance: float,
    estimate_cost: Callable[[FloatArray], float | Array],
) -> Iterator[QuadratureNodes]:
    """Yield nodes over the log variance u for a mixture of densities exp(-(df u + Q exp(-u)) / 2), in chunks.

    Args:
        dfs: The df of a density that bounds the mixture's upper tail, and the df of the components.
        squares: The minimum Q of the components, and the Q of the bounding density. Each has shape (replicate,).
        max_log_variance: The upper limit of integration.
        estimate_cost: A function of the (replicate,) lower limits that returns the maximum cost per node.
    """
    tail_df, component_df = dfs
    min_squares, tail_squares = squares
    a = component_df / 2
    low, _ = bound_log_variances(component_df, min_squares, -np.inf, max_log_variance)
    _, high = bound_log_variances(tail_df, tail_squares, -np.inf, max_log_variance)
    # Equally spaced nodes are best where the density decays at both ends. At this spacing the error is under 1e-7 for
    # any df. Where the upper limit truncates the density, graded panels are used.
    panel_width = _UNIFORM_NODES * 2 * np.pi / (4.2 + math.sqrt(32 * a + 45))
    is_truncated = high == max_log_variance
    with np.errstate(all="ignore"):
        max_slope = np.clip(tail_squares / 2 * np.exp(-max_log_variance) - a, 0, 1e12)
        lengths = (high - low) / panel_width
        first_widths = np.where(is_truncated, 1 / (1 + panel_width * max_slope / 2), 0.0)
        panel_counts = np.ceil(lengths + np.log(np.exp(-lengths) - np.expm1(-lengths) / first_widths))
        counts = np.where(is_truncated, PANEL_NODES * panel_counts, np.ceil(_UNIFORM_NODES * lengths))
    counts = np.where(np.isfinite(counts) & (counts > 0), counts, 1).astype(np.int64)
    rule = get_legendre_log_rule(PANEL_NODES)
    for chunk in split_by_cost(counts * estimate_cost(low)):
        points, log_weights = _compute_nodes(counts[chunk], high[chunk], panel_width, first_widths[chunk], rule)
        segments = Segments(counts[chunk])
        yield QuadratureNodes(replicates=chunk, segments=segments, points=points, log_weights=log_weights)

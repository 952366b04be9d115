"""Sufficient statistics by cluster, so that no later step reads the observations."""

import functools
from typing import Any, NamedTuple

import numpy as np

from mcstudy.kernels.compilation.intrinsics import fma
from mcstudy.kernels.compilation.jit import (
    Array,
    FloatArray,
    IntArray,
    allocate_aligned,
    as_readonly_float_array,
    kernel,
)
from mcstudy.kernels.statistics.deferred import ReducedArray, find_shared_basis

_TILE = 128  # replicates whose running sums fit in the L1 cache
# Row offsets in the workspace: the five statistics of `ClusterSums.sums`, then the cluster's first x and y.
_X, _Y, _XX, _XY, _YY, _X_ORIGIN, _Y_ORIGIN = (row * _TILE for row in range(7))


@kernel
def _sum_by_cluster(x: FloatArray, y: FloatArray, order: IntArray, sizes: IntArray, is_reduced: bool) -> FloatArray:
    """Compute `ClusterSums.sums`. `order` lists the rows of the first cluster, then of the second, and so on.

    If `is_reduced`, a cluster's first row is its mean.
    """
    replicate_count = y.shape[1]
    out = allocate_aligned(5 * len(sizes) * replicate_count).reshape(5, len(sizes), replicate_count)
    work = allocate_aligned(7 * _TILE)
    cluster_start = 0
    for j in range(len(sizes)):
        size = sizes[j]
        for start in range(0, replicate_count, _TILE):
            lane_count = min(_TILE, replicate_count - start)
            # One pass about the cluster's first member: accurate for any mean, and exactly 0 for constant data.
            x_row, y_row = x[order[cluster_start], start:], y[order[cluster_start], start:]
            for r in range(lane_count):
                work[_X_ORIGIN + r], work[_Y_ORIGIN + r] = x_row[r], y_row[r]
                for k in range(5):
                    work[k * _TILE + r] = 0.0
            for i in range(cluster_start + 1, cluster_start + size):
                x_row, y_row = x[order[i], start:], y[order[i], start:]
                for r in range(lane_count):
                    a, b = x_row[r] - work[_X_ORIGIN + r], y_row[r] - work[_Y_ORIGIN + r]
                    work[_X + r] += a
                    work[_Y + r] += b
                    work[_XX + r] = fma(a, a, work[_XX + r])
                    work[_XY + r] = fma(a, b, work[_XY + r])
                    work[_YY + r] = fma(b, b, work[_YY + r])
            inverse_size = 0.0 if is_reduced else 1.0 / size
            for r in range(lane_count):
                a, b = work[_X + r] * inverse_size, work[_Y + r] * inverse_size
                work[_XX + r] -= a * work[_X + r]
                work[_XY + r] -= a * work[_Y + r]
                work[_YY + r] -= b * work[_Y + r]
                work[_X + r], work[_Y + r] = work[_X_ORIGIN + r] + a, work[_Y_ORIGIN + r] + b
            for k in range(5):
                destination, source = out[k, j, start:], work[k * _TILE :]
                for r in range(lane_count):
                    destination[r] = source[r]
        cluster_start += size
    return out


class ClusterSums(NamedTuple):
    """The sufficient statistics of two variables, x and y, in each cluster.

    Attributes:
        labels: The cluster labels in ascending order, (cluster,).
        sizes: The number of observations, (cluster,).
        sums: The means of x and y, then the centred cross-products xx, xy and yy, (5, cluster, replicate).
    """

    labels: FloatArray
    sizes: IntArray
    sums: FloatArray


@functools.lru_cache(maxsize=8)  # every block of a cell has the same labels
def _index_clusters(label_bytes: bytes) -> tuple[FloatArray, IntArray, IntArray]:
    """Return the distinct labels, their counts, and the row order that sorts the float labels in `label_bytes`."""
    labels = np.frombuffer(label_bytes)
    distinct_labels, sizes = np.unique(labels, return_counts=True)
    order = np.argsort(labels, kind="stable")
    for array in (distinct_labels, sizes, order):
        array.setflags(write=False)
    return distinct_labels, sizes, order


def compute_cluster_sums(x: Array, y: Array, labels: Array) -> ClusterSums:
    """Summarise (observation, replicate) `x` and `y` by their (observation,) cluster `labels`, in any order."""
    if x.shape != y.shape or y.ndim != 2 or labels.shape != y.shape[:1]:
        raise ValueError(
            "x and y must have shape (observation, replicate) and the cluster labels (observation,), "
            f"got {x.shape}, {y.shape} and {labels.shape}"
        )
    distinct_labels, sizes, order = _index_clusters(as_readonly_float_array(labels).tobytes())
    basis = find_shared_basis(x, y)
    if basis and np.array_equal(basis.sizes, sizes) and (labels[1:] >= labels[:-1]).all():
        x_rows, y_rows = (as_readonly_float_array(values.rows) for values in (x, y))  # type: ignore[attr-defined]
        _, row_counts, order = _index_clusters(np.repeat(distinct_labels, len(y_rows) // len(sizes)).tobytes())
        sums = _sum_by_cluster(x_rows, y_rows, order, row_counts, True)
    else:
        sums = _sum_by_cluster(as_readonly_float_array(x), as_readonly_float_array(y), order, sizes, False)
    return ClusterSums(labels=distinct_labels, sizes=sizes, sums=sums)


@kernel
def _add_cluster_effects(y: FloatArray, effects: FloatArray, sizes: IntArray) -> None:
    cluster_start = 0
    for j in range(len(sizes)):
        effect = effects[j]
        for i in range(cluster_start, cluster_start + sizes[j]):
            row = y[i]
            for r in range(len(row)):
                row[r] += effect[r]
        cluster_start += sizes[j]


def add_cluster_effects(y: FloatArray, effects: Array, sizes: IntArray) -> FloatArray:
    """Add row j of (cluster, replicate) `effects` to the next `sizes[j]` rows of `y`, which may be overwritten."""
    if effects.shape != (len(sizes), y.shape[1]) or sizes.sum() != len(y) or sizes.min() < 0:
        raise ValueError(
            f"for y of shape {y.shape}, effects must have shape {(len(sizes), y.shape[1])} and sizes must be "
            f"non-negative with sum {len(y)}, got effects of shape {effects.shape} and sizes={sizes}"
        )
    if isinstance(y, ReducedArray) and np.array_equal(y.basis.sizes, sizes):
        row_counts = np.full(len(sizes), len(y.rows) // len(sizes))
        reduced: Any = ReducedArray(add_cluster_effects(y.rows.copy(), effects, row_counts), y.basis)
        return reduced
    y = np.require(y, requirements=("C", "W"))
    _add_cluster_effects(y, as_readonly_float_array(effects), sizes)
    return y

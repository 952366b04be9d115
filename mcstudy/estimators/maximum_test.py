"""The null distribution of the largest of several normal statistics that span three dimensions.

Write statistic i as a_i·X, with X standard normal in three dimensions and a_i a unit vector. The directions in which
it is the largest form a cone around a_i. In polar coordinates about a_i, the probability that it also exceeds m is an
integral over the azimuth alone, which is smooth along each face of the cone.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from scipy import special

from mcstudy.kernels.compilation.jit import FloatArray

_NODE_COUNT = 16  # gives about five significant digits


def _project_boundary(axis: FloatArray, other: FloatArray) -> FloatArray:
    """Return the v perpendicular to `axis` such that `axis`·X ≥ `other`·X wherever `axis`·X ≥ v·X."""
    difference = other - axis
    distance = (difference * difference).sum(axis=0) / 2  # 1 - correlation, without cancellation
    return difference / distance + axis


def _integrate_face(
    axis: FloatArray, neighbour: FloatArray, others: Sequence[FloatArray], maximum: FloatArray
) -> FloatArray:
    """Integrate over the azimuths at which `neighbour`, and none of `others`, bounds the cone of `axis`."""
    boundary = _project_boundary(axis, neighbour)
    length = np.sqrt((boundary * boundary).sum(axis=0))
    along = boundary / length
    across = np.cross(axis, along, axis=0)
    sign = np.where(maximum < 0, -1.0, 1.0)  # a negative maximum lies in the opposite half-space
    # Each other face bounds the tangent of the azimuth from one side.
    low = np.full(len(maximum), -np.inf)
    high = np.full(len(maximum), np.inf)
    for other in others:
        other_boundary = _project_boundary(axis, other)
        slope = sign * (other_boundary * across).sum(axis=0)
        bound = sign * (length - (other_boundary * along).sum(axis=0)) / slope
        low = np.where(np.signbit(slope), np.maximum(low, bound), low)
        high = np.where(np.signbit(slope), high, np.minimum(high, bound))
    integrals = np.zeros(len(maximum))
    indices = np.flatnonzero(low < high)
    start = np.arctan(low[indices])
    half_width = (np.arctan(high[indices]) - start) / 2
    nodes, weights = special.roots_legendre(_NODE_COUNT)
    cotangents = length[indices] * np.cos(start + half_width * (nodes[:, None] + 1))
    cosines = cotangents / np.sqrt(1 + cotangents * cotangents)
    integrals[indices] = weights @ (cosines * special.ndtr(-np.abs(maximum[indices]) / cosines)) * half_width
    return integrals / (2 * np.pi)


def compute_maximum_p_value(statistics: FloatArray, directions: FloatArray, alternative: str) -> FloatArray:
    """Return the p value of the most extreme of `statistics`, which is shaped (statistic, replicate).

    `directions` (statistic, 3, replicate) holds distinct unit vectors whose inner products are the correlations.
    """
    is_two_sided = alternative == "two-sided"
    maximum = (np.abs(statistics) if is_two_sided else statistics if alternative == "greater" else -statistics).max(
        axis=0
    )
    signs = (1, -1) if is_two_sided else (1,)
    face_sum = np.zeros(len(maximum))
    for i, j in itertools.combinations(range(len(directions)), 2):
        for sign in signs:
            others = [
                s * directions[k] for k in range(len(directions)) for s in signs if k != i and (k, s) != (j, sign)
            ]
            # Two cones share each face, and in a two-sided test the opposite face is its mirror image.
            face_sum += 2 * len(signs) * _integrate_face(directions[i], sign * directions[j], others, maximum)
    union_bound = len(directions) * len(signs) * special.ndtr(-maximum)
    return np.clip(np.where(maximum < 0, 1.0, union_bound) - face_sum, 0, 1)

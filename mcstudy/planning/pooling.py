"""Locate a smooth curve's crossing by fitting a quadratic to independent evaluations around it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import special

from mcstudy.planning.evaluations import Evaluation, PointRequest, Precision, SearchResult, Steps
from mcstudy.scoring.measures import WILSON_Z

_COEFFICIENT_COUNT = 3
_FLANK_FRACTION = 1 / 16  # of the replicates, at each of the two outer points, which determine the slope
_MIN_GROWTH_FACTOR = 1.25
_MAX_GROWTH_FACTOR = 4.0
_LACK_OF_FIT_ALPHA = 1e-4


class Crossing(NamedTuple):
    """Where a fitted curve crosses 0, and the 99% confidence limits of that position, in fractional grid points."""

    estimate: float
    lower: float
    upper: float


def fit_crossing(evaluations: Mapping[int, Evaluation]) -> Crossing | None:
    """Fit a quadratic to independent `evaluations` by weighted least squares, and invert its confidence band.

    Returns None if the quadratic does not fit, or its band does not rise through 0 between the outermost points.
    """
    points = np.array(sorted(evaluations), float)
    margins, errors = np.array([evaluations[int(point)][:2] for point in points]).T
    if len(points) < _COEFFICIENT_COUNT or not np.isfinite(margins).all():
        return None
    centre, radius = (points[-1] + points[0]) / 2, (points[-1] - points[0]) / 2
    design = np.vander((points - centre) / radius, _COEFFICIENT_COUNT) / errors[:, None]
    covariance = np.linalg.inv(design.T @ design)
    coefficients = covariance @ design.T @ (margins / errors)
    deviance = np.sum((margins / errors - design @ coefficients) ** 2)
    if (
        len(points) > _COEFFICIENT_COUNT
        and special.chdtrc(len(points) - _COEFFICIENT_COUNT, deviance) < _LACK_OF_FIT_ALPHA
    ):
        return None

    positions = np.linspace(-1, 1, 2001)
    powers = np.vander(positions, _COEFFICIENT_COUNT)
    z = powers @ coefficients / np.sqrt(np.sum(powers @ covariance * powers, axis=1))
    if z[0] >= -WILSON_Z or z[-1] <= WILSON_Z:
        return None

    def interpolate_position(index: int, threshold: float) -> float:
        position = np.interp(threshold, z[index : index + 2], positions[index : index + 2])
        return float(centre + radius * position)

    return Crossing(
        estimate=interpolate_position(int(np.argmax(z >= 0)) - 1, 0.0),
        lower=interpolate_position(int(np.argmax(z >= -WILSON_Z)) - 1, -WILSON_Z),
        upper=interpolate_position(int(np.flatnonzero(z < WILSON_Z)[-1]), WILSON_Z),
    )


def refine_crossing(
    pilot: SearchResult, points: range, pilot_replicates: int, precision: Precision
) -> Steps[SearchResult | None]:
    """Narrow the range of `pilot` to `precision`. Return None if the curve is not smooth enough among `points`.

    Each round adds replicates at the current estimate, where they depend least on the shape of the curve.
    """
    assert pilot.value is not None and pilot.lower is not None and pilot.upper is not None
    radius = max(2, round(1.2 * (pilot.upper - pilot.lower)))
    flanks = max(pilot.value - radius, points[0]), min(pilot.value + radius, points[-1])
    if flanks[1] - flanks[0] < 2:
        return None
    counts: dict[int, int] = {}
    evaluations: dict[int, Evaluation] = {}
    result = pilot
    estimate = pilot.value - 0.5
    total = min(2 * pilot_replicates, precision.max_replicates)
    while True:
        requested = dict.fromkeys(flanks, max(pilot_replicates, round(total * _FLANK_FRACTION)))
        centre = min(max(round(estimate), flanks[0] + 1), flanks[1] - 1)
        central_count = sum(count for point, count in counts.items() if point not in flanks)
        requested[centre] = counts.get(centre, 0) + total - central_count
        requested = {point: count for point, count in requested.items() if count > counts.get(point, 0)}
        counts |= requested
        evaluations |= yield PointRequest(requested, is_independent=True, best_result=result)
        if (crossing := fit_crossing(evaluations)) is None:
            return None
        estimate = crossing.estimate
        value, lower, upper = map(math.ceil, crossing)
        result = SearchResult(value, lower, upper, holds_from=value)
        tolerance = precision.get_tolerance(value, total)
        if upper - lower <= tolerance or total >= precision.max_replicates:
            return result
        # The width falls with the square root of the replicates. Rounding to points makes a little more sufficient.
        growth_factor = ((crossing.upper - crossing.lower) / (tolerance + 0.4)) ** 2
        growth_factor = min(max(growth_factor, _MIN_GROWTH_FACTOR), _MAX_GROWTH_FACTOR)
        total = min(round(total * growth_factor), precision.max_replicates)

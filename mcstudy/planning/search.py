"""Find where a noisy curve first meets its target, concentrating replicates near the solution."""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

from mcstudy.planning.evaluations import Evaluation, PointRequest, Precision, SearchResult, Steps
from mcstudy.planning.pooling import refine_crossing
from mcstudy.scoring.measures import WILSON_Z

_CONTINUOUS_STEP_COUNT = 10**8
_COARSE_FRACTIONS = (0, 1 / 64, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)
_DECISION_Z = 4.5  # MCSEs from the target, beyond which a point gets no more replicates
_REPLICATE_GROWTH_FACTOR = 8
_MAX_PEAK_REFINEMENTS = 6
_PASS_GROWTH_FACTOR = 4
_MAX_POOLED_TOLERANCES = 16  # a wider range spans too much of the curve for a quadratic
_MAX_POOLED_STEPS = 3  # or this many steps
_MIN_POOLED_POINT = 10
_MONOTONICITY_REPLICATES = 32_768
MAX_UNIT_RESOLVED_POINT = 150  # beyond this many steps, one step is under 1% of the solution
_LINEARITY_Z = 7.0  # MCSEs between two points, within which the curve is treated as linear


class SearchGrid(NamedTuple):
    """The candidate solutions: point k is start + k × step, for k from 0 to `last_index`."""

    start: float
    step: float
    last_index: int
    is_discrete: bool  # False where the steps approximate a continuous parameter

    @classmethod
    def from_bounds(cls, start: float, end: float, step: float | None) -> SearchGrid:
        """Build the grid from `start` to `end`. With no `step`, the parameter is continuous."""
        step_size = step or 10.0 ** math.floor(math.log10(abs(end - start))) / _CONTINUOUS_STEP_COUNT
        return cls(
            start=start,
            step=math.copysign(step_size, end - start),
            last_index=int(abs(end - start) / step_size + 1e-6),
            is_discrete=step is not None,
        )

    def get_value(self, point: int) -> float:
        """Return the parameter's value at `point`, without rounding error in its last digits."""
        return float(f"{self.start + point * self.step:.12g}")

    def slice_points(self, first: int, last: int) -> SearchGrid:
        """Return the grid of the points from `first` to `last`."""
        return self._replace(start=self.get_value(first), last_index=last - first)

    def reverse_direction(self) -> SearchGrid:
        """Return the same values in the opposite order."""
        return self._replace(start=self.get_value(self.last_index), step=-self.step)

    def build_coarse_grid(self) -> list[int]:
        """Return points that span the grid. Sizes double, so that large samples are drawn only when necessary."""
        if not (self.is_discrete and self.step > 0):
            return sorted({round(self.last_index * fraction) for fraction in _COARSE_FRACTIONS})
        points = [0]
        offset = max(1, round(abs(self.start) / self.step))
        while points[-1] < self.last_index:
            points.append(min(2 * points[-1] + offset, self.last_index))
        return points


class ReplicateBudget(NamedTuple):
    """The numbers of replicates that a search may use at one point."""

    initial: int
    full: int  # for the points next to the solution
    is_exact: bool = False


class _Bracket(NamedTuple):
    """Two evaluated points, one on each side of a threshold."""

    below: int
    above: int
    shortfall: float  # how far the curve is under the threshold at `below`
    excess: float  # how far it is over the threshold at `above`
    mcse: float
    is_precise: bool  # whether both points have the current number of replicates

    @property
    def rise(self) -> float:
        return self.shortfall + self.excess

    @property
    def fraction(self) -> float:
        """Where linear interpolation puts the crossing, from 0 at `below` to 1 at `above`."""
        return min(max(self.shortfall / self.rise, 1e-9), 1) if 0 < self.rise < math.inf else 1.0

    @property
    def crossing(self) -> float:
        return self.below + self.fraction * (self.above - self.below)

    def choose_points(self, bisect: bool) -> set[int]:
        """Return interior points on both sides of the crossing, and with `bisect` the midpoint too."""
        fractions = [self.fraction + side * 2.5 * self.mcse / self.rise for side in (-1, 1)] if self.rise > 0 else []
        if bisect or self.fraction == 1.0:
            fractions.append(0.5)
        points = (round(self.below + fraction * (self.above - self.below)) for fraction in fractions)
        return {min(max(point, self.below + 1), self.above - 1) for point in points}


class StochasticRootSearch:
    """A search for the first point of a grid whose margin is not negative.

    Attributes:
        evaluations: The most precise evaluation at each point, with common random numbers.
    """

    def __init__(
        self,
        coarse_grid: list[int],
        budget: ReplicateBudget,
        is_discrete: bool,
        is_sawtooth: bool,
        precision: Precision | None = None,
    ) -> None:
        self._precision = precision
        self._best_result: SearchResult | None = None
        self._coarse_grid = coarse_grid
        self._last_point = coarse_grid[-1]
        self._budget = budget
        self._is_discrete = is_discrete
        self._is_sawtooth = is_sawtooth
        self.evaluations: dict[int, Evaluation] = {}

    def find_crossing(self, may_be_non_monotonic: bool) -> Steps[SearchResult]:
        """Find the solution. With `may_be_non_monotonic`, also search beyond it for points that miss the target."""
        result = yield from self._search_to_precision(0)
        if may_be_non_monotonic and result.holds_from is not None:
            later_points = [point for point in self._coarse_grid if point > result.holds_from]
            replicates = self._increase_replicates(self._budget.initial)
            if self._precision:
                replicates = min(_MONOTONICITY_REPLICATES, self._precision.max_point_replicates)
            yield from self._evaluate_points(later_points, replicates)
            if failing_points := [point for point in later_points if self.evaluations[point].z < -_DECISION_Z]:
                later_result = yield from self._search_to_precision(failing_points[-1])
                result = result._replace(holds_from=later_result.holds_from)
        return result

    def _search_to_precision(self, start: int) -> Steps[SearchResult]:
        """Repeat the search with more replicates, or pool evaluations, until the range is as narrow as required."""
        precision = self._precision
        while True:
            result = self._best_result = yield from self._search_from(start)
            replicates = self._budget.full
            if precision is None or (result.value is None and result.lower is None):
                return result
            if result.value is not None and result.lower is not None and result.upper is not None:
                width = result.upper - result.lower
                tolerance = precision.get_tolerance(result.value, 2 * replicates)
                # Where a sawtooth last misses the target can be uncertain although its first crossing is not.
                if width <= tolerance and (not self._is_sawtooth or replicates >= _MONOTONICITY_REPLICATES):
                    return result
                max_width = _MAX_POOLED_TOLERANCES * precision.get_tolerance(result.value, precision.max_replicates)
                is_local = width <= min(max_width, max(_MAX_POOLED_STEPS, (result.value - start) // 6))
                is_interior = result.value - start >= _MIN_POOLED_POINT
                if is_local and is_interior and not self._is_sawtooth and precision.is_smooth(result.value):
                    points = range(start, self._last_point + 1)
                    if pooled_result := (yield from refine_crossing(result, points, replicates, precision)):
                        return pooled_result
            if replicates >= precision.max_point_replicates:
                return result
            full = min(_PASS_GROWTH_FACTOR * replicates, precision.max_point_replicates)
            self._budget = self._budget._replace(full=full)

    def _evaluate_points(self, points: Iterable[int], replicates: int) -> Steps[None]:
        clamped = {min(max(point, 0), self._last_point) for point in points}
        requested = [
            point
            for point in sorted(clamped)
            if point not in self.evaluations or self.evaluations[point].replicates < replicates
        ]
        if requested:
            self.evaluations |= yield PointRequest(dict.fromkeys(requested, replicates), best_result=self._best_result)

    def _increase_replicates(self, replicates: int) -> int:
        increased = replicates * _REPLICATE_GROWTH_FACTOR
        return self._budget.full if 2 * increased > self._budget.full else increased

    def _scan_coarse_grid(self, start: int) -> Steps[int]:
        """Evaluate the coarse grid from `start` until the target is clearly met, and return the best first guess."""
        points = [point for point in self._coarse_grid if point >= start]
        stride = 1 if self._budget.is_exact else 3  # the sample space grows quickly, so enumeration must not overshoot
        for index in range(0, len(points), stride):
            yield from self._evaluate_points(points[index : index + stride], self._budget.initial)
            if any(self.evaluations[point].z > _DECISION_Z for point in points[: index + stride]):
                break
        evaluated = (point for point in points if point in self.evaluations)
        return max(evaluated, key=lambda point: min(self.evaluations[point].z, 0))

    def _update_guess(self, start: int, replicates: int, guess: int, radius: int) -> Steps[tuple[float, int]]:
        """Return the crossing, inf if there is none, and the point at it or else the point with the best margin."""
        crossing = yield from self._locate_crossing(0.0, start, replicates, guess, radius)
        if math.isfinite(crossing):
            return crossing, min(max(math.ceil(crossing), start), self._last_point)
        if (yield from self._refine_peak(start, replicates)):
            crossing = yield from self._locate_crossing(0.0, start, replicates, guess, radius)
        if math.isfinite(crossing):
            return crossing, math.ceil(crossing)
        points = self._list_reliable_points(start, replicates)
        return crossing, max(points, key=lambda point: self.evaluations[point].margin)

    def _search_from(self, start: int) -> Steps[SearchResult]:
        budget = self._budget
        guess = yield from self._scan_coarse_grid(start)
        replicates = budget.initial
        radius = 1
        while True:
            crossing, guess = yield from self._update_guess(start, replicates, guess, radius)
            if guess > MAX_UNIT_RESOLVED_POINT and not budget.is_exact:
                self._is_sawtooth = False  # oscillations this fine are not worth sampling point by point
            slope = self._estimate_slope(guess, start)
            nearest = min(self.evaluations, key=lambda point: abs(point - guess))
            full_mcse = self.evaluations[nearest].mcse * math.sqrt(self.evaluations[nearest].replicates / budget.full)
            is_unreachable = crossing == math.inf and self.evaluations[guess].z < -_DECISION_Z
            if is_unreachable and not (self._is_discrete and self._is_sawtooth):
                return SearchResult(None)
            if self._is_discrete and (self._is_sawtooth or slope > 2 * full_mcse):
                return (yield from self._scan_every_point(guess, start, seems_unreachable=crossing == math.inf))
            if replicates == budget.full:
                return (yield from self._find_range(crossing, start, guess, radius))
            replicates = self._increase_replicates(replicates)
            # The next pair of points should just span the range that this many replicates leave uncertain.
            half_width = 3 * full_mcse * math.sqrt(budget.full / replicates)
            radius = max(1, math.ceil(min(half_width / slope, self._last_point / 4)) if slope > 0 else guess // 8)

    def _refine_peak(self, start: int, replicates: int) -> Steps[bool]:
        """Return whether the target is met at a peak between the evaluated points, as when a fixed total is split."""
        for _ in range(_MAX_PEAK_REFINEMENTS):
            points = self._list_reliable_points(start, replicates)
            peak = max((self.evaluations[point] for point in points), key=lambda evaluation: evaluation.margin)
            threshold = peak.margin - _DECISION_Z * peak.mcse
            near_peak = {point for point in points if self.evaluations[point].margin >= threshold}
            if peak.z >= 0 or near_peak & {points[0], points[-1]}:
                return peak.z >= 0
            intervals = sorted((high - low, low) for low, high in itertools.pairwise(points) if near_peak & {low, high})
            yield from self._evaluate_points([low + width // 2 for width, low in intervals[-2:]], replicates)
        return False

    def _list_reliable_points(self, start: int, replicates: int) -> list[int]:
        """Return the points from `start` that have at least `replicates` or are far from the target."""
        return sorted(
            point
            for point, evaluation in self.evaluations.items()
            if point >= start and (evaluation.replicates >= replicates or abs(evaluation.z) > _DECISION_Z)
        )

    def _estimate_slope(self, guess: int, start: int) -> float:
        """Return the rise per step between the points nearest `guess` that are clearly on either side of the target."""
        evaluations = self.evaluations
        points = [point for point in sorted(evaluations) if point >= start and math.isfinite(evaluations[point].margin)]
        below = [point for point in points if point <= guess and evaluations[point].z < -2] or points[:1]
        above = [point for point in points if point >= guess and evaluations[point].z > 2] or points[-1:]
        if not points or above[0] <= below[-1]:
            return math.inf if guess == start and evaluations[start].z > _DECISION_Z else 0.0
        return (evaluations[above[0]].margin - evaluations[below[-1]].margin) / (above[0] - below[-1])

    def _build_bracket(self, below: int, above: int, z: float, replicates: int) -> _Bracket:
        low = self.evaluations[below]
        high = self.evaluations[above]
        mcse = min(end.mcse * math.sqrt(end.replicates / replicates) for end in (low, high))
        is_precise = min(low.replicates, high.replicates) >= replicates
        return _Bracket(
            below=below,
            above=above,
            shortfall=(z - low.z) * low.mcse if is_precise else z * mcse - low.margin,
            excess=(high.z - z) * high.mcse if is_precise else high.margin - z * mcse,
            mcse=mcse,
            is_precise=is_precise,
        )

    def _locate_crossing(self, z: float, start: int, replicates: int, guess: int, radius: int) -> Steps[float]:
        """Return where the margin first reaches `z` MCSEs: `start` if it does there, and inf if it never does."""
        yield from self._evaluate_points([max(guess - radius, start), guess + radius], replicates)
        attempt = -1
        while True:
            attempt += 1
            points = self._list_reliable_points(start, replicates)
            above = self._find_first_point(points, z)
            may_skip_peak = above is None and z > 0 and attempt < _MAX_PEAK_REFINEMENTS
            if may_skip_peak and (midpoint := self._bisect_descent(points)) is not None:
                yield from self._evaluate_points([midpoint], replicates)
                continue
            if above == start or (above is None and points[-1] == self._last_point):
                return math.inf if above is None else float(start)
            if above is None or above == points[0]:
                yield from self._evaluate_points([self._last_point if above is None else start], replicates)
                continue
            bracket = self._build_bracket(points[points.index(above) - 1], above, z, replicates)
            is_linear = bracket.is_precise and bracket.rise <= _LINEARITY_Z * bracket.mcse
            if above - bracket.below == 1 or is_linear:
                return bracket.crossing
            # Bisect on alternate attempts, in case the curve is not linear.
            new_points = bracket.choose_points(bisect=attempt % 2 == 1)
            yield from self._evaluate_points(new_points, replicates)
            if new_points.issubset(points):
                return bracket.crossing

    def _bisect_descent(self, points: list[int]) -> int | None:
        """Return a point in the gap after which all `points` clearly miss the target, or None if there is no such gap.

        The curve may peak there: power rises with `events`, until dropout makes that many events unreachable.
        """
        gaps = [(low, high) for low, high in itertools.pairwise(points) if self.evaluations[low].z >= -_DECISION_Z]
        if not gaps or self.evaluations[points[-1]].z >= -_DECISION_Z:
            return None
        low, high = gaps[-1]
        return (low + high) // 2 if high - low > 1 else None

    def _find_range(self, crossing: float, start: int, guess: int, radius: int) -> Steps[SearchResult]:
        """For a shallow curve, find the first points at which the target is plausibly met, and certainly met."""
        lower_crossing = yield from self._locate_crossing(-WILSON_Z, start, self._budget.full, guess, radius)
        upper_crossing = yield from self._locate_crossing(WILSON_Z, start, self._budget.full, guess, radius)
        value, lower, upper = (
            math.ceil(position) if position < math.inf else None
            for position in (crossing, lower_crossing, upper_crossing)
        )
        if value is None:
            return SearchResult(None, lower)
        return SearchResult(
            value=value,
            lower=min(value, lower or start),
            upper=None if upper is None else max(value, upper),
            holds_from=value,
        )

    def _expand_window(self, centre: int, start: int, seems_unreachable: bool) -> Steps[range]:
        """Evaluate every point around `centre`, widening the window until the signs at its ends are certain."""
        radius = 3
        if self._is_sawtooth and not seems_unreachable:
            radius = min(centre // 4 + 15, 10 * math.isqrt(centre) + 15)
        window = range(max(centre - radius, start), min(centre + radius, self._last_point) + 1)
        while True:
            yield from self._evaluate_points(window, self._budget.initial)
            yield from self._refine_points(window)
            may_pass = [point for point in window if self.evaluations[point].z > -WILSON_Z]
            may_fail = [point for point in window if self.evaluations[point].z < WILSON_Z and not seems_unreachable]
            low = max(min([window[0], *(point - radius for point in may_pass)]), start)
            high = min(max([window[-1], *(point + radius for point in may_fail)]), self._last_point)
            if range(low, high + 1) == window or len(window) - 1 > 40 * radius:
                return window
            window = range(low, high + 1)

    def _scan_every_point(self, centre: int, start: int, seems_unreachable: bool) -> Steps[SearchResult]:
        """Search a steep or sawtooth curve, on which bisection is unsafe."""
        window = yield from self._expand_window(centre, start, seems_unreachable)
        if (first := self._find_first_point(window, 0.0)) is not None:
            deciding_points = [max(first - 1, start), first]
            yield from self._evaluate_points(deciding_points, self._budget.full)
        value = self._find_first_point(window, 0.0)
        lower = self._find_first_point(window, -WILSON_Z)
        if value is None:
            return SearchResult(None, lower)
        failing_points = [point for point in window if self.evaluations[point].z < 0]
        holds_from = None if window[-1] in failing_points else max([value, *(point + 1 for point in failing_points)])
        return SearchResult(value, lower, upper=self._find_first_point(window, WILSON_Z), holds_from=holds_from)

    def _find_first_point(self, points: Iterable[int], z: float) -> int | None:
        return next((point for point in points if self.evaluations[point].z >= z), None)

    def _refine_points(self, points: Iterable[int]) -> Steps[None]:
        """Add replicates, up to the budget, at the `points` whose side of the target is uncertain."""
        while uncertain := [
            point
            for point in points
            if abs(self.evaluations[point].z) < _DECISION_Z and self.evaluations[point].replicates < self._budget.full
        ]:
            current = min(self.evaluations[point].replicates for point in uncertain)
            yield from self._evaluate_points(uncertain, self._increase_replicates(current))

"""Decide how many replicates a plan's search and its confirmation use."""

import functools
import math
from typing import NamedTuple

from mcstudy.model.method import Method
from mcstudy.planning.evaluations import Precision
from mcstudy.planning.problem import PlanningProblem
from mcstudy.planning.search import MAX_UNIT_RESOLVED_POINT, ReplicateBudget, SearchGrid

_RELATIVE_TOLERANCE = 0.01
_MIN_INITIAL_REPLICATES = 256
_MAX_INITIAL_REPLICATES = 4096
_PILOT_REPLICATES = 4096
_MIN_PILOT_EVENTS = 50  # expected at a rate's target, so that the normal approximation holds
_MAX_POOLED_FACTOR = 4  # the pooled replicates, as a multiple of the limit at one point
_CONFIRMATION_REPLICATES = 50_000
_SIZE_REPLICATES = 131_072  # enough for a verdict on the size of the test
# Methods that need only sufficient statistics are cheap enough to decide between two adjacent small sizes.
_TIE_BREAK_REPLICATES = 2_000_000
_MIN_SMOOTH_DERIVED_SIZE = 300  # rounding a computed size then moves the solution by much less than the tolerance


class ReplicatePlan(NamedTuple):
    """The replicates for one row of a plan.

    Attributes:
        budget: Those of the search or, if there is a `precision`, of its first pass.
        precision: The stopping rule, or None if the study sets `replicates` or enumerates.
        confirmation_count: Those that measure the objective at the solution.
        size_count: Those that measure the size of the test.
    """

    budget: ReplicateBudget
    precision: Precision | None
    confirmation_count: int
    size_count: int


def plan_replicates(problem: PlanningProblem, cell_index: int, method: Method, grid: SearchGrid) -> ReplicatePlan:
    """Return the replicates for `method` in the study's cell `cell_index`, when the search is on `grid`."""
    if problem.study.settings.exact:
        return ReplicatePlan(ReplicateBudget(initial=1, full=1, is_exact=True), None, 1, 1)
    limit = problem.study.settings.replicates
    if not problem.has_default_replicates:
        initial = min(limit, max(_MIN_INITIAL_REPLICATES, min(_MAX_INITIAL_REPLICATES, limit // 32)))
        return ReplicatePlan(ReplicateBudget(initial, limit), None, limit, min(limit, _SIZE_REPLICATES))

    settings = problem.plan_settings
    rarer_probability = min(settings.target, 1 - settings.target) if settings.is_rate else 0.5
    pilot_count = min(
        limit, max(min(_PILOT_REPLICATES, limit // 8), math.ceil(_MIN_PILOT_EVENTS / max(rarer_probability, 1e-6)))
    )
    is_cheap = problem.study.spec.design.deferred and method.deferred
    precision = Precision(
        get_tolerance=functools.partial(_compute_tolerance, grid, _TIE_BREAK_REPLICATES if is_cheap else 0),
        is_smooth=functools.partial(_is_smooth, problem, cell_index, grid),
        max_point_replicates=limit,
        max_replicates=_MAX_POOLED_FACTOR * limit,
    )
    budget = ReplicateBudget(max(_MIN_INITIAL_REPLICATES, pilot_count // 8), pilot_count)
    confirmation_count = min(limit, max(_CONFIRMATION_REPLICATES * (4 if is_cheap else 1), 8 * pilot_count))
    return ReplicatePlan(budget, precision, confirmation_count, min(confirmation_count, _SIZE_REPLICATES))


def _compute_tolerance(grid: SearchGrid, tie_break_count: int, point: int, replicate_count: int) -> int:
    """Return one step or 1% of the value at `point`, whichever is more, in steps of `grid`."""
    magnitude = abs(grid.get_value(point) / grid.step)
    if not grid.is_discrete:
        # A value near 0, or far from 0 in a narrow range, says nothing about the precision that matters.
        magnitude = min(max(magnitude, grid.last_index / 100), grid.last_index)
    elif magnitude <= MAX_UNIT_RESOLVED_POINT and replicate_count < tie_break_count:
        return 0
    return max(1, math.floor(_RELATIVE_TOLERANCE * magnitude))


def _is_smooth(problem: PlanningProblem, cell_index: int, grid: SearchGrid, point: int) -> bool:
    """Return whether the objective has no steps around `point` from rounding a size that an expression computes."""
    parameter_grid = problem.study.grid
    name = problem.solved_parameter
    if parameter_grid.get_parameter_spec(name).is_integer or not parameter_grid.is_size_dependency(name):
        return True
    values = problem.build_cell(cell_index, grid.get_value(point)).values
    end_values = [problem.build_cell(cell_index, grid.get_value(end)).values for end in (0, grid.last_index)]
    sizes = [value for key, value in values.items() if type(value) is int and end_values[0][key] != end_values[1][key]]
    return min(sizes, default=0) >= _MIN_SMOOTH_DERIVED_SIZE

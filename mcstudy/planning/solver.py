"""Solve each row of a plan: search for the parameter value, confirm it on independent replicates, measure the size."""

import math
from collections.abc import Callable, Generator

from mcstudy.planning.evaluations import Evaluation, PointRequest, SearchResult, Steps
from mcstudy.planning.measurement import CellMeasurer, EvaluationRequest
from mcstudy.planning.null_cell import find_null_cell
from mcstudy.planning.objective import CellMeasures, ObjectiveValue, build_evaluation, compute_objective
from mcstudy.planning.problem import PlanningProblem
from mcstudy.planning.rows import PlanRow
from mcstudy.planning.search import SearchGrid, StochasticRootSearch
from mcstudy.planning.solution import Solution
from mcstudy.planning.stopping import plan_replicates
from mcstudy.study.grid import Cell
from mcstudy.study.specification import SimulationSpec

type _Coroutine[Result] = Generator[list[EvaluationRequest], list[CellMeasures], Result]

_UNREACHED_REPLICATES = 65_536  # enough to report how far the best value falls short of the target
_DECREASING_Z = 3  # the number of MCSEs by which the last point must miss the target to reverse the search


class _RowSolver:
    """Solves one row, as a coroutine that yields requests and is sent their measures. `status` is for users."""

    def __init__(self, problem: PlanningProblem, spec: SimulationSpec, row: PlanRow) -> None:
        self._problem = problem
        self._settings = problem.plan_settings
        self._spec = spec
        self._row = row
        self.status = f"Searching for {problem.solved_parameter}"
        self._curve: dict[float, tuple[ObjectiveValue, int | None]] = {}

    def solve_row(self) -> _Coroutine[Solution]:
        """Find the solution and confirm it. If the target is not reached, confirm the best point instead."""
        cell_index = self._row.cell_index
        method = self._spec.configured_methods[self._row.method_index].method
        grid = self._problem.find_valid_grid(cell_index)
        budget, precision, *_ = plan_replicates(self._problem, cell_index, method, grid)
        grid = yield from self._choose_grid_direction(grid, budget.full if precision else budget.initial)
        budget, precision, confirmation_count, size_count = plan_replicates(self._problem, cell_index, method, grid)
        is_sawtooth = bool(self._spec.design.outcomes)
        search = StochasticRootSearch(grid.build_coarse_grid(), budget, grid.is_discrete, is_sawtooth, precision)
        steps = search.find_crossing(may_be_non_monotonic=self._settings.goal == "coverage")
        search_result = yield from self._run_search(grid, steps)

        point = search_result.value
        replicates = confirmation_count
        if point is None:
            point, best = max(search.evaluations.items(), key=lambda item: item[1].margin)
            replicates = max(best.replicates, min(replicates, _UNREACHED_REPLICATES))
        self.status = f"Confirming {self._problem.solved_parameter} = {grid.get_value(point):.6g}"
        cell = self._problem.build_confirmation_cell(cell_index, grid.get_value(point))
        confirmation_measures = yield from self._measure_cell(cell, replicates)

        null_cell = None if search_result.value is None else self._find_null_cell(cell, confirmation_measures)
        null_measures = None
        if null_cell:
            if not self._is_null_confirmed(confirmation_measures):
                replicates = min(replicates, size_count)
            null_measures = yield from self._measure_cell(null_cell, replicates)
        return Solution(
            cell_index=self._row.cell_index,
            method_index=self._row.method_index,
            row=self._row.key,
            curve=self._curve,
            search_result=search_result,
            search_grid=grid,
            cell=cell,
            confirmation_measures=confirmation_measures,
            null_cell=null_cell,
            null_measures=null_measures,
        )

    def _measure_cell(self, cell: Cell, replicates: int) -> _Coroutine[CellMeasures]:
        (measures,) = yield [EvaluationRequest(cell, self._row.method_index, replicates)]
        return measures

    def _evaluate_points(self, grid: SearchGrid, request: PointRequest) -> _Coroutine[dict[int, Evaluation]]:
        """Evaluate the points of `grid` in `request`, and add them to the curve."""
        row = self._row
        replicate_counts = request.replicate_counts
        if (best := request.best_result) and best.lower is not None and best.upper is not None:
            lower, upper = sorted(map(grid.get_value, (best.lower, best.upper)))
            self.status = f"Refining {self._problem.solved_parameter}, between {lower:.6g} and {upper:.6g}"
        requests = []
        for point, count in replicate_counts.items():
            cell = self._problem.build_cell(
                row.cell_index, grid.get_value(point), is_independent=request.is_independent
            )
            requests.append(EvaluationRequest(cell, row.method_index, count))
        all_measures = yield requests
        evaluations = {}
        for (point, count), measures in zip(replicate_counts.items(), all_measures, strict=True):
            objective = compute_objective(self._settings, measures, row.key)
            value = grid.get_value(point)
            if value not in self._curve or count >= (self._curve[value][1] or 0) or self._spec.exact:
                self._curve[value] = objective, measures.summary.get(row.key, {}).get("replicates")
            evaluations[point] = build_evaluation(self._settings, objective, count, self._spec.exact)
        return evaluations

    def _choose_grid_direction(self, grid: SearchGrid, replicates: int) -> _Coroutine[SearchGrid]:
        """Reverse `grid` if the goal is met at its start and clearly missed at its end.

        Increasing some parameters, such as an SD, is harmful. The solution is then the largest that meets the goal.
        """
        if self._problem.solves_for_size and grid.is_discrete and grid.step > 0:
            return grid
        endpoints = yield from self._evaluate_points(
            grid, PointRequest(dict.fromkeys((0, grid.last_index), replicates))
        )
        is_decreasing = endpoints[0].z > 0 and endpoints[grid.last_index].z < -_DECREASING_Z
        return grid.reverse_direction() if is_decreasing else grid

    def _run_search(self, grid: SearchGrid, steps: Steps[SearchResult]) -> _Coroutine[SearchResult]:
        """Evaluate the points that `steps` requests until it returns."""
        try:
            request = next(steps)
            while True:
                request = steps.send((yield from self._evaluate_points(grid, request)))
        except StopIteration as stop:
            return stop.value

    def _decides_equivalence(self) -> bool:
        """Return whether the goal is the method's own decision, whose null hypothesis is not known here."""
        method = self._spec.configured_methods[self._row.method_index].method
        return self._settings.goal == "equivalence" and method.decides_equivalence

    def _get_equivalence_margins(self) -> tuple[float, float] | None:
        if self._settings.goal != "equivalence" or self._decides_equivalence():
            return None
        return self._spec.equivalence_margins.get(self._row.key.estimand)

    def _is_null_confirmed(self, measures: CellMeasures) -> bool:
        """Return whether `measures` come from a cell in which the goal's null hypothesis is already true."""
        return measures.summary[self._row.key]["null_true"] == 1 and self._settings.goal != "equivalence"

    def _find_null_cell(self, cell: Cell, measures: CellMeasures) -> Cell | None:
        """Return the cell in which to measure the size of the test, or None if there is no test or no such cell."""
        key = self._row.key
        summary = measures.summary[key]
        parameter_grid = self._problem.study.grid
        if margins := self._get_equivalence_margins():
            nearest_margin = min(margins, key=lambda margin: abs(margin - summary["truth"]))
            return find_null_cell(self._spec, parameter_grid, cell, key, nearest_margin)
        if self._decides_equivalence() or math.isnan(summary["rejection"]):
            return None
        return cell if self._is_null_confirmed(measures) else find_null_cell(self._spec, parameter_grid, cell, key)


def solve_rows(measurer: CellMeasurer, rows: list[PlanRow], report_status: Callable[[str], None]) -> list[Solution]:
    """Solve all `rows`. Every search advances by one step in each round, so that their work is scheduled together."""
    spec = measurer.scheduler.resolved_study.spec
    solvers = {row: _RowSolver(measurer.problem, spec, row) for row in rows}
    coroutines = {row: solver.solve_row() for row, solver in solvers.items()}
    pending_requests = {row: next(coroutine) for row, coroutine in coroutines.items()}
    solutions: dict[PlanRow, Solution] = {}
    while pending_requests:
        status = solvers[next(iter(pending_requests))].status
        report_status(f"{status} ({len(solutions)} of {len(rows)} rows solved)" if len(rows) > 1 else status)
        all_measures = iter(measurer.measure_requests([*requests for requests in pending_requests.values()]))
        for row, requests in list(pending_requests.items()):
            measures = [next(all_measures) for _ in requests]
            try:
                pending_requests[row] = coroutines[row].send(measures)
            except StopIteration as stop:
                solutions[row] = stop.value
                del pending_requests[row]
    return [solutions[row] for row in rows]

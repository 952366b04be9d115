"""Build the `plan` and `curve` tables from a plan's solutions."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from mcstudy.planning.objective import ObjectiveValue, compute_objective
from mcstudy.planning.problem import PlanningProblem
from mcstudy.planning.sentences import MIN_REPORTED_FAILURE_RATE, build_protocol_sentence, get_test_alpha, iterate_notes
from mcstudy.planning.settings import PlanSettings
from mcstudy.planning.solution import Solution
from mcstudy.scoring.measures import WILSON_Z
from mcstudy.storage.columns import build_cell_table, join_columns
from mcstudy.study.grid import Cell
from mcstudy.study.specification import SimulationSpec

_TEXT_COLUMNS = (
    "method", "scale", "estimand", "against", "solve", "goal", "status", "coverage_verdict", "size_verdict",
    "limited_by", "note", "sentence",
)  # fmt: skip
_COLUMN_TYPES = dict.fromkeys(_TEXT_COLUMNS, pa.string()) | {
    "replicates": pa.int64(),
    "failed": pa.int64(),
    "null_true": pa.bool_(),
}


class _Row(NamedTuple):
    cell_index: int
    cell: Cell
    columns: dict[str, Any]


class _TypeIError(NamedTuple):
    """The fields are columns of the plan table."""

    size: float
    size_mcse: float
    size_verdict: str | None


def _is_limited_by_failures(settings: PlanSettings, solution: Solution, objective: ObjectiveValue) -> bool:
    """Return whether the valid replicates already met the target at the last value before the solution."""
    if solution.search_result.value is not None:
        if (previous_value := solution.find_previous_value()) is None:
            return False
        objective, _ = solution.curve[previous_value]
    margin = (objective.among_valid - settings.target) * (1 if settings.at_most is None else -1)
    return objective.failure_rate >= MIN_REPORTED_FAILURE_RATE and not margin < 0


def _get_type_i_error(problem: PlanningProblem, solution: Solution) -> _TypeIError:
    if solution.null_measures is None:
        return _TypeIError(math.nan, math.nan, None)
    if problem.plan_settings.goal == "equivalence":
        rate, mcse = solution.null_measures.get_auxiliary_measure(solution.row, "equivalence")
        max_rate = (1 - (solution.row.level or 0)) / 2 * (1 + problem.study.settings.tolerance)
        return _TypeIError(rate, mcse, "liberal" if rate - WILSON_Z * mcse > max_rate else None)
    summary = solution.null_measures.summary[solution.row]
    return _TypeIError(summary["rejection"], summary["rejection_mcse"], summary["size_verdict"])


def _get_null_value(spec: SimulationSpec, solution: Solution) -> float:
    """Return the value that the row tests, in the design's units if the study states it."""
    summary = solution.confirmation_measures.summary[solution.row]
    return (
        math.nan
        if math.isnan(summary["rejection"])
        else spec.null_values.get(solution.row.estimand, summary["null_value"])
    )


def _build_solution_columns(
    problem: PlanningProblem, spec: SimulationSpec, solution: Solution, solved_names: Sequence[str]
) -> dict[str, Any]:
    settings = problem.plan_settings
    result = solution.search_result
    measures = solution.confirmation_measures
    objective = compute_objective(settings, measures, solution.row)
    is_reached = solution.has_value
    bounds = (result.value, result.value) if spec.exact and is_reached else (result.lower, result.upper)
    if solution.status == "undetermined":
        bounds = (None, result.value)
    lower, upper = bounds if solution.search_grid.step > 0 else bounds[::-1]
    columns: dict[str, Any] = {
        "value": solution.get_value(result.value) if is_reached else None,
        "lower": solution.get_value(lower),
        "upper": solution.get_value(upper),
        "achieved": objective.achieved,
        "achieved_mcse": objective.mcse,
        "holds_from": solution.get_value(result.holds_from) if is_reached else None,
        "status": solution.status,
        "null_value": _get_null_value(spec, solution),
        "null_true": {0: False, 1: True}.get(measures.summary[solution.row]["null_true"]),
        "failure_rate": objective.failure_rate,
        "limited_by": "failures" if _is_limited_by_failures(settings, solution, objective) else None,
    }
    for name in ("coverage", "coverage_mcse", "coverage_verdict"):
        columns[name] = measures.summary[solution.row][name] if is_reached else None
    columns |= _get_type_i_error(problem, solution)._asdict()
    if settings.goal == "clear":
        rate, mcse = measures.get_auxiliary_measure(solution.row, "clear_but_wrong", settings.inference)
        columns |= {"clear_but_wrong": rate, "clear_but_wrong_mcse": mcse}
    note = " ".join(iterate_notes(problem, solution, columns))
    sentence = build_protocol_sentence(problem, spec, solution, objective, solved_names) if is_reached else None
    return columns | {"note": note or None, "sentence": sentence}


def _build_key_columns(problem: PlanningProblem, spec: SimulationSpec, solution: Solution) -> dict[str, Any]:
    return {
        "method": spec.configured_methods[solution.method_index].label,
        "scale": solution.row.scale,
        "estimand": solution.row.estimand,
        "against": solution.row.against,
        "level": solution.row.level,
        "alpha": get_test_alpha(problem.plan_settings, spec.alpha, solution.row),
        "solve": problem.solved_parameter,
        "goal": problem.plan_settings.goal,
        "target": problem.plan_settings.target,
    }


def _find_solved_parameters(problem: PlanningProblem, solution: Solution) -> list[str]:
    """Return the parameter solved for, followed by those that depend on it."""
    grid = solution.search_grid
    first = problem.build_cell(solution.cell_index, grid.get_value(0)).values
    last = problem.build_cell(solution.cell_index, grid.get_value(grid.last_index)).values
    return list(dict.fromkeys([problem.solved_parameter, *(name for name in first if first[name] != last[name])]))


def _build_table(parameter_names: list[str], rows: Sequence[_Row]) -> pa.Table:
    cell_numbers = [row.cell_index + 1 for row in rows]
    cell_table = build_cell_table(parameter_names, [row.cell for row in rows], cell_numbers)
    keys = cell_table.drop_columns(["key", "replicates"]).to_pydict() | {"cell": cell_numbers}
    columns = {
        name: pa.array([row.columns[name] for row in rows], _COLUMN_TYPES.get(name, pa.float64()), from_pandas=True)
        for name in rows[0].columns
    }
    return pa.table(join_columns(keys, columns))


def build_plan_tables(
    problem: PlanningProblem, spec: SimulationSpec, solutions: Sequence[Solution]
) -> list[tuple[str, pa.Table]]:
    """Return the `plan` table, with a row for each solution, and the `curve` table, with one for each evaluation."""
    plan_rows = []
    curve_rows = []
    all_solved_names: set[str] = set()
    for solution in solutions:
        solved_names = _find_solved_parameters(problem, solution)
        all_solved_names.update(solved_names)
        keys = _build_key_columns(problem, spec, solution)
        cell = solution.cell
        if not solution.has_value:
            cell = cell._replace(values=cell.values | dict.fromkeys(solved_names))
        columns = keys | _build_solution_columns(problem, spec, solution, solved_names)
        plan_rows.append(_Row(solution.cell_index, cell, columns))
        for value, (objective, replicates) in sorted(solution.curve.items()):
            columns = keys | {
                "value": value,
                "achieved": objective.achieved,
                "achieved_mcse": objective.mcse,
                "failure_rate": objective.failure_rate,
                "replicates": replicates,
                "failed": objective.failed_count,
            }
            curve_rows.append(_Row(solution.cell_index, solution.cell, columns))
    names = problem.study.grid.names
    fixed_names = [name for name in names if name not in all_solved_names]
    return [("plan", _build_table(names, plan_rows)), ("curve", _build_table(fixed_names, curve_rows))]

"""Select the rows that a plan solves: each combination of cell, method and summary row that has the objective."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mcstudy.errors import InputError, build_unknown_name_error
from mcstudy.planning.measurement import CellMeasurer, EvaluationRequest
from mcstudy.planning.objective import CellMeasures, compute_objective
from mcstudy.planning.settings import MEASURES, RATES, PlanSettings
from mcstudy.scoring.tallies import TallyKey
from mcstudy.simulation.cell import CellSimulator
from mcstudy.study.specification import SimulationSpec
from mcstudy.study.study import Study

_DISCOVERY_REPLICATES = 256
_SLOW_DISCOVERY_REPLICATES = 3
_LEVEL_INDEPENDENT_GOALS = ("rejection", "clear", *(name for name in MEASURES if name != "width"))


class PlanRow(NamedTuple):
    """One row of the plan table: a cell of the study, a method, and the key of one of the method's summary rows."""

    cell_index: int
    method_index: int
    key: TallyKey


def select_rows(measurer: CellMeasurer) -> list[PlanRow]:
    """Run a few replicates of each cell and method, and return the rows for which the goal is defined.

    Raises:
        InputError: If there are no such rows.
    """
    study = measurer.problem.study
    settings = measurer.problem.plan_settings
    spec = measurer.scheduler.resolved_study.spec
    is_slow = measurer.scheduler.resolved_study.preflight.is_slow
    replicates = min(_SLOW_DISCOVERY_REPLICATES if is_slow else _DISCOVERY_REPLICATES, study.settings.replicates)
    requests = {
        (cell_index, method_index): EvaluationRequest(cell, method_index, replicates)
        for cell_index, cell in enumerate(study.cells)
        for method_index in range(len(spec.configured_methods))
    }
    all_measures = measurer.measure_requests(list(requests.values()))
    null_values_by_row: dict[PlanRow, float] = {}
    for (cell_index, method_index), measures in zip(requests, all_measures, strict=True):
        first_level = spec.get_levels(spec.configured_methods[method_index])[0]
        for key in _select_summary_keys(settings, measures, first_level):
            null_values_by_row[PlanRow(cell_index, method_index, key)] = measures.summary[key]["null_value"]
    if not null_values_by_row:
        raise _build_unavailable_goal_error(settings.goal, all_measures)
    if settings.goal == "rejection" and settings.at_least is not None:
        return _select_rows_with_power(study, spec, null_values_by_row)
    return list(null_values_by_row)


def _select_summary_keys(settings: PlanSettings, measures: CellMeasures, first_level: float) -> Iterator[TallyKey]:
    """Yield the keys of the summary rows on which the goal is evaluated.

    By default, rates are evaluated against the truth on the analysis scale ("own"), and other measures against the
    stated truth if the method has a row for it.
    """
    against = settings.against or ("own" if settings.is_rate and settings.goal != "width_assurance" else "stated")
    for key in measures.summary:
        if key.against != against and (against == "own" or key._replace(against="stated") in measures.summary):
            continue
        if settings.goal in _LEVEL_INDEPENDENT_GOALS and key.level != first_level:
            continue
        objective = compute_objective(settings, measures, key)
        if not math.isnan(objective.among_valid) or objective.failure_rate == 1:
            yield key


def _build_unavailable_goal_error(goal: str, all_measures: Iterable[CellMeasures]) -> InputError:
    if goal == "rejection":
        return InputError(
            "plan.goal: none of this study's methods returns the results that 'rejection' requires: a test, or limits "
            "at the level 1 - alpha (1 - 2 alpha if one-sided), which levels must then include."
        )
    if goal in (*RATES, *MEASURES):
        return InputError(f"plan.goal: none of this study's methods returns the results that '{goal}' requires.")
    extras = {key.name or "" for measures in all_measures for key in measures.averages if key.table == "extras"}
    return build_unknown_name_error("plan.goal", goal, ["power", *RATES, *MEASURES, *sorted(extras)])


def _select_rows_with_power(
    study: Study, spec: SimulationSpec, null_values_by_row: dict[PlanRow, float]
) -> list[PlanRow]:
    """Drop the rows whose null value is their true value, because their rejection rate is a size and not a power.

    Raises:
        InputError: If no row remains, or if the study lists the estimand of a dropped row.
    """
    simulator = CellSimulator(spec, study.cells[0])

    def is_tested_against_truth(row: PlanRow) -> bool:
        name = row.key.estimand
        if name in spec.null_values or simulator.get_estimand(name).null is not None:
            return False
        # A user's method that supplies its own p value may test a null value that the study does not know.
        return spec.configured_methods[row.method_index].method.built_in or not math.isnan(null_values_by_row[row])

    dropped_rows = dict.fromkeys(filter(is_tested_against_truth, null_values_by_row))
    retained_rows = [row for row in null_values_by_row if row not in dropped_rows]
    if not retained_rows or (dropped_rows and study.settings.estimands):
        name = next(iter(dropped_rows)).key.estimand
        raise InputError(
            f"A plan for power requires a null value, but {name} has no default null value and is tested against its "
            f"true value. Set one, as in null_values = {{ {name} = ... }}."
        )
    return retained_rows

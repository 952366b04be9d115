"""Describe a plan's solution in a sentence for a protocol, and in notes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mcstudy.catalogue.help import format_toml_value
from mcstudy.formatting import NULL_RELATIONS, format_list, format_percent, format_rate
from mcstudy.planning.goal_units import MEASURES_WITH_UNITS, is_converted
from mcstudy.planning.objective import ObjectiveValue
from mcstudy.planning.problem import PlanningProblem
from mcstudy.planning.settings import PlanSettings
from mcstudy.planning.solution import Solution
from mcstudy.scoring.tallies import TallyKey
from mcstudy.study.specification import SimulationSpec
from mcstudy.version import __version__

MIN_REPORTED_FAILURE_RATE = 0.01
_UNREPORTED_DEFAULTS = {"rounding": 0, "units": "raw"}
_TRIAL_EXTRAS = {"sample_size": "total sample size", "events": "number of events", "duration": "duration"}


def _format_objective(settings: PlanSettings, value: float) -> str:
    return format_rate(value, settings.target) if settings.is_rate else f"{value:.4g}"


def get_test_alpha(settings: PlanSettings, alpha: float, row: TallyKey) -> float:
    """Return the significance level of `row`: the study's `alpha`, or for equivalence that of each one-sided test."""
    return round((1 - (row.level or 0)) / 2, 12) if settings.goal == "equivalence" else alpha


def _get_unit_suffix(spec: SimulationSpec, solution: Solution) -> str:
    """Return "%" if the study states values of the solution's estimand as percents."""
    is_relative = spec.get_kind(solution.row.estimand) in ("effect", "spread")
    return "%" if is_relative and spec.design.uses_percent_units(solution.cell.values) else ""


def _describe_amount_units(settings: PlanSettings, spec: SimulationSpec, solution: Solution) -> str:
    """Return the text that follows the value of a measure, to name its units."""
    row = solution.row
    if settings.goal not in MEASURES_WITH_UNITS or spec.get_kind(row.estimand) == "unitless":
        return ""
    if is_converted(settings, spec, solution.cell, row):
        return f"{_get_unit_suffix(spec, solution)} (converted to the design's units)"
    if row.against == "stated":
        return _get_unit_suffix(spec, solution)
    is_plain = row.scale == "raw" and not spec.design.uses_percent_units(solution.cell.values)
    return "" if is_plain else f" (in {'100·ln' if row.scale == 'log' else row.scale} units)"


def _describe_test(spec: SimulationSpec, solution: Solution, rate: str) -> str:
    name = solution.row.estimand
    summary = solution.confirmation_measures.summary[solution.row]
    null_value = spec.null_values.get(name, summary["null_value"])
    sidedness = "two-sided" if spec.alternative == "two-sided" else "one-sided"
    suffix = _get_unit_suffix(spec, solution) if name in spec.null_values else ""
    hypothesis = name if math.isnan(null_value) else f"{name} {NULL_RELATIONS[spec.alternative]} {null_value:g}{suffix}"
    verb = "has power" if summary["null_true"] == 0 else "rejects"
    return f"{verb} {rate} in a {sidedness} test of {hypothesis} at alpha {spec.alpha:g}"


def _describe_objective(settings: PlanSettings, spec: SimulationSpec, solution: Solution, achieved: float) -> str:
    amount = _format_objective(settings, achieved) + _describe_amount_units(settings, spec, solution)
    suffix = _get_unit_suffix(spec, solution)
    name = solution.row.estimand
    interval = f"{100 * (solution.row.level or 0):g}% confidence interval for {name}"
    match settings.goal:
        case "rejection":
            return _describe_test(spec, solution, amount)
        case "equivalence" if spec.configured_methods[solution.method_index].method.decides_equivalence:
            return f"has probability {amount} of concluding equivalence for {name}"
        case "equivalence":
            low, high = spec.equivalence_margins[name]
            tests = f"two one-sided tests at alpha {get_test_alpha(settings, spec.alpha, solution.row):g}"
            margins = f"{low:g}{suffix} and {high:g}{suffix}"
            return f"has probability {amount} that its {interval} lies between {margins} ({tests})"
        case "width_assurance":
            return f"has probability {amount} that its {interval} is at most {spec.target_width:g}{suffix} wide"
        case "clear":
            outcome = f"a clear {settings.inference.replace('_', '-')} outcome for {name}"
            smallest_effect = spec.smallest_effect[name]
            threshold = f"{smallest_effect}{'' if smallest_effect.in_sds else suffix}"
            return f"has probability {amount} of {outcome}, the smallest important being {threshold}"
        case "coverage":
            return f"gives a {interval} with coverage {amount}"
        case "width":
            return f"gives a {interval} with a mean width of {amount}"
    if settings.goal in _TRIAL_EXTRAS:
        return f"has a mean {_TRIAL_EXTRAS[settings.goal]} of {amount}"
    return f"has {settings.goal} {amount} for {name}"


def _describe_trial_means(goal: str, solution: Solution) -> str:
    """Return a sentence, and a space, on those of `_TRIAL_EXTRAS` that the method has and that are not the `goal`."""
    means = {
        name: solution.confirmation_measures.get_auxiliary_measure(solution.row, name)[0] for name in _TRIAL_EXTRAS
    }
    phrases = [
        f"the {_TRIAL_EXTRAS[name]} is {float(f'{mean:.4g}'):,g}"
        for name, mean in means.items()
        if name != goal and not math.isnan(mean) and mean != solution.cell.values.get(name)
    ]
    return f"On average, {format_list(phrases)}. " if phrases else ""


def _format_parameters(names: Sequence[str], values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} = {format_toml_value(values[name]).replace('"', '')}" for name in names)


def _describe_source(problem: PlanningProblem, spec: SimulationSpec, solution: Solution, mcse: float) -> str:
    if spec.exact:
        return "an enumeration of every outcome"
    replicates = solution.confirmation_measures.summary[solution.row]["replicates"]
    error = f"{100 * mcse:.2g} percentage points" if problem.plan_settings.is_rate else f"{mcse:.2g}"
    return f"{replicates:,} simulated studies (Monte Carlo SE {error}; seed {problem.study.settings.seed})"


def build_protocol_sentence(
    problem: PlanningProblem,
    spec: SimulationSpec,
    solution: Solution,
    objective: ObjectiveValue,
    solved_names: Sequence[str],
) -> str:
    """State the `solution`, its assumptions and its source. `solved_names` are the parameters that the plan set."""
    values = dict(solution.cell.values)
    if not solution.search_grid.is_discrete:
        values |= {name: float(f"{values[name]:.5g}") for name in solved_names if isinstance(values[name], float)}
    assumed_names = [
        name
        for name in spec.design.parameters
        if name not in solved_names and values[name] not in (None, _UNREPORTED_DEFAULTS.get(name))
    ]
    design = f"{spec.design.name} ({summary})" if (summary := spec.design.binding.summary) else spec.design.name
    method = spec.configured_methods[solution.method_index].label
    scale = "" if solution.row.scale == "raw" else f" on the {solution.row.scale} scale"
    assumptions = f", assuming {_format_parameters(assumed_names, values)}" if assumed_names else ""
    return (
        f"With {_format_parameters(solved_names, values)} in the design {design}, the method {method}{scale} "
        f"{_describe_objective(problem.plan_settings, spec, solution, objective.achieved)}{assumptions}. "
        f"{_describe_trial_means(problem.plan_settings.goal, solution)}"
        f"This is from {_describe_source(problem, spec, solution, objective.mcse)} by mcstudy {__version__}."
    )


def _describe_total_failures(parameter: str, solution: Solution) -> Iterator[str]:
    """Yield a sentence on the values at which every replicate failed, unless a solution was found away from them."""
    counts = {
        value: objective.failed_count for value, (objective, _) in solution.curve.items() if objective.failure_rate == 1
    }
    if counts and not solution.has_value:
        values = " to ".join(dict.fromkeys(f"{value:g}" for value in (min(counts), max(counts))))
        yield f"All {sum(counts.values()):,} replicates failed at the values tried with {parameter} = {values}."


def iterate_notes(problem: PlanningProblem, solution: Solution, columns: Mapping[str, Any]) -> Iterator[str]:
    """Yield the caveats of a `solution`, given its `columns` in the plan table."""
    settings = problem.plan_settings
    parameter = problem.solved_parameter
    goal = settings.goal
    if goal == "rejection":
        goal = "Type I error rate" if columns["null_true"] else "power"
    alpha = get_test_alpha(settings, problem.study.spec.alpha, solution.row)
    yield from _describe_total_failures(parameter, solution)
    if columns["status"] == "undetermined":
        value = f"{solution.get_value(solution.search_result.value):g}"
        yield (
            f"The goal is already met at {parameter} = {value}, the first value at which the method succeeds. "
            f"Failures, not {goal}, bound the solution. To accept it, start plan.between at {value}."
        )
        return
    if columns["status"] == "not_reached":
        bounds = f"{solution.get_value(0):g} to {solution.get_value(solution.search_grid.last_index):g}"
        achieved = _format_objective(settings, columns["achieved"])
        best = f"; at the best value that was tried, {goal} is {achieved} on fresh replicates"
        yield f"No {parameter} from {bounds} reaches the goal{'' if math.isnan(columns['achieved']) else best}."
    elif columns["holds_from"] != columns["value"]:
        later = "again later" if columns["holds_from"] is None else f"again, and holds from {columns['holds_from']:g}"
        yield f"The goal is first reached at {parameter} = {columns['value']:g}, but is missed {later}."
    if columns["limited_by"] == "failures":
        yield f"Failures, not {goal}, determine this solution: the method fails too often before this value."
    if columns["failure_rate"] >= MIN_REPORTED_FAILURE_RATE:
        yield f"The method fails in {format_percent(columns['failure_rate'])} of replicates here."
    if columns["size_verdict"] == "liberal":
        yield f"Warning: the test is liberal here, rejecting {format_rate(columns['size'], alpha)} of true nulls."
    if columns["coverage_verdict"] == "liberal" and columns["status"] != "not_reached":
        interval = f"{100 * (solution.row.level or 0):g}% confidence interval"
        coverage = format_rate(columns["coverage"], solution.row.level or 0)
        yield f"Warning: the {interval} is liberal here, covering {coverage}."

"""Build a paper's table from the results of a study or a plan."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from mcstudy.errors import InputError
from mcstudy.formatting import format_key_value, format_list
from mcstudy.reporting.measure_columns import (
    MOMENT_MEASURES,
    MeasureNames,
    format_measure_entries,
    format_measure_title,
    list_study_measures,
    parse_measure_names,
    read_measure_values,
    validate_computed_measures,
)
from mcstudy.reporting.measure_styles import (
    MEASURES,
    MeasureStyle,
    get_goal_title,
    list_extras,
    read_measure,
    select_measure_rows,
)
from mcstudy.reporting.paper.table import (
    SECTION_KEYS,
    PaperTable,
    Section,
    build_section,
    list_heading_keys,
    list_method_labels,
)
from mcstudy.reporting.result_frame import ResultFrame, ResultsProtocol, describe_row, read_result_frame
from mcstudy.reporting.text.hypotheses import ONE_SIDED_LIMITS, describe_tests
from mcstudy.reporting.text.methods import describe_replicate_counts
from mcstudy.reporting.text.plan_values import (
    PROPORTION_GOALS,
    describe_plan_tests,
    format_parameter_value,
    format_plan_title,
    format_solution,
)
from mcstudy.reporting.text.verdicts import Row

SIGNATURE = "Computed by mcstudy"
_MCSE_NOTE = "Monte Carlo standard errors are in parentheses."
_UNRELIABLE_MARK = "†"


def _list_default_measures(summary: ResultFrame) -> list[str]:
    """List the usual measures that some row has, and those that a study lists."""
    has_unknown_null = (summary["rejection"].notna() & summary["null_true"].isna()).any()
    names = ["bias" if summary["bias"].notna().any() else "mean_estimate", "empirical_se", "coverage"]
    names += ["rejection"] if has_unknown_null else ["size", "power"]
    names += list_study_measures(summary.manifest)
    if (summary["failure_rate"] > 0).any():
        names.append("failure_rate")
    return [name for name in dict.fromkeys(names) if len(select_measure_rows(name, summary))] or ["failure_rate"]


def _split_sections(rows: ResultFrame) -> Iterator[ResultFrame]:
    return rows.split_by([key for key in SECTION_KEYS if key in rows.frame])


def _build_measure_sections(
    measure: MeasureStyle, rows: ResultFrame, methods: Sequence[str], heading_keys: Sequence[str]
) -> Iterator[Section]:
    for group in _split_sections(rows):
        entries = format_measure_entries(group.frame, measure, exact=rows.study["exact"])
        if measure.column in MOMENT_MEASURES and "heavy_tails" in group.frame:
            marked = zip(entries, group.match_flag("heavy_tails"), strict=True)
            entries = [entry + _UNRELIABLE_MARK if entry and is_marked else entry for entry, is_marked in marked]
        if any(entries):
            factor = 100 if measure.is_proportion else 1
            values, mcses = read_measure_values(group.frame, measure)
            title = format_measure_title(measure)
            yield build_section(
                title, group, entries, methods, heading_keys, value=factor * values, mcse=factor * mcses
            )


def _iterate_study_notes(summary: ResultFrame, names: Sequence[str], sections: Sequence[Section]) -> Iterator[str]:
    study = summary.study
    if not study["exact"]:
        yield _MCSE_NOTE
    if not summary["complete"].all():
        yield "The run is incomplete: some cells have fewer replicates than the study specifies."
    if {"rejection", "size", "power"} & {*names} and (tests := describe_tests(summary.list_distinct_tests(), study)):
        yield f"{tests.removesuffix('.')}, at alpha {study['alpha']:g}."
    if "coverage" in names and study["alternative"] in ONE_SIDED_LIMITS:
        yield "Coverage is that of the two-sided interval."
    if (summary["failure_rate"] > 0).any():
        yield f"Measures exclude the replicates in which a method failed, at most {summary['failure_rate'].max():.2%}."
    if (summary["against"] == "stated").any():
        yield "The own truth is what an analysis estimates on its scale; the stated truth is the study's parameter."
    if any(entry.endswith(_UNRELIABLE_MARK) for section in sections for row in section.rows for entry in row):
        yield f"{_UNRELIABLE_MARK} A few replicates dominate the estimates, so this measure is unreliable."


def _assemble_table(
    title: str, rows: ResultFrame, methods: Sequence[str], sections: list[Section], notes: list[str]
) -> PaperTable:
    """Assemble `sections`, omitting the columns of those of `methods` that have no entry."""
    count = len(rows.parameters)
    table_rows = [*section.rows for section in sections]
    used_indices = [index for index in range(len(methods)) if any(row[count + index] for row in table_rows)]
    for row in table_rows:
        row[count:] = [row[count + index] for index in used_indices]
    return PaperTable(
        caption=f"{title}.",
        parameters=list(map(format_key_value, rows.parameters)),
        methods=[format_key_value(methods[index]) for index in used_indices],
        sections=sections,
        notes=[*filter(None, notes), f"{SIGNATURE} {format_key_value(rows.manifest['versions']['mcstudy'])}."],
    )


def _remove_constant_parameters(rows: ResultFrame) -> tuple[ResultFrame, str]:
    """Return `rows` with only the parameters that vary in them, and a clause that states the others."""
    varying = rows.find_varying(rows.parameters)
    constants = describe_row(rows.first_row, [name for name in rows.parameters if name not in varying])
    return dataclasses.replace(rows, parameters=varying), f", with {constants}" if constants else ""


def _build_study_table(
    results: ResultsProtocol, measures: MeasureNames | None, filters: Mapping[str, Any]
) -> PaperTable:
    summary, constants = _remove_constant_parameters(read_result_frame(results, "summary").apply_filters(filters))
    if not (summary["replicates"] > 0).any():
        raise InputError("There is nothing to tabulate yet: no cell has any replicates.")
    names = _list_default_measures(summary) if measures is None else parse_measure_names(measures, list_extras(results))
    validate_computed_measures(names, list(summary.frame.columns))
    methods = list_method_labels(summary)
    heading_keys = list_heading_keys(summary)
    sections = []
    for name in names:
        if name in MEASURES:
            measure = MEASURES[name]
            rows = select_measure_rows(name, summary, include_log_units="against" in filters)
        else:
            measure, rows = read_measure(results, name, filters)
            rows = dataclasses.replace(rows, parameters=summary.parameters)
        measure_sections = list(_build_measure_sections(measure, rows, methods, heading_keys))
        if not measure_sections and measures is not None:
            raise InputError(f"There is no {name} to tabulate: no row has {measure.requirement}.")
        sections += measure_sections
    title = f"Simulation results for {format_key_value(summary.study['design'])}{constants}"
    notes = list(_iterate_study_notes(summary, names, sections))
    return _assemble_table(f"{title}: {describe_replicate_counts(summary)}", summary, methods, sections, notes)


def _format_solution_entry(row: Row) -> str:
    solution = format_solution(row)
    if row["status"] != "found" or row["lower"] == row["upper"]:
        return solution
    return f"{solution} [{format_parameter_value(row['lower'])} to {format_parameter_value(row['upper'])}]"


def _list_plan_measures(plan: ResultFrame) -> dict[str, MeasureStyle]:
    """Return the style of the goal and of each diagnostic rate, by the names that select them."""
    goal = plan.first_row["goal"]
    is_size = goal == "rejection" and "null_true" in plan.frame and plan.match_flag("null_true").all()
    title = MEASURES["size"].title if is_size else get_goal_title(goal)
    achieved = MeasureStyle("achieved", title, is_proportion=goal in PROPORTION_GOALS)
    return {
        "coverage": MEASURES["coverage"],
        "size": MEASURES["size"]._replace(column="size"),
        **dict.fromkeys([goal, "size" if is_size else "power"] if goal == "rejection" else [goal], achieved),
    }


def _build_plan_table(
    results: ResultsProtocol, measures: MeasureNames | None, filters: Mapping[str, Any]
) -> PaperTable:
    plan = read_result_frame(results, "plan", "The plan is not finished.").apply_filters(filters)
    plan, constants = _remove_constant_parameters(plan)
    first_row = plan.first_row
    styles = _list_plan_measures(plan)
    names = [first_row["goal"]] if measures is None else parse_measure_names(measures, list(styles))
    if unavailable := [name for name in names if name not in styles]:
        raise InputError(f"A plan has {format_list(styles)}. For {unavailable[0]}, run the study.")
    methods = list_method_labels(plan)
    heading_keys = list_heading_keys(plan)
    if not plan.find_varying(["level"]) and {*names} <= {"rejection", "power", "size"}:
        heading_keys.remove("level")
    sections = []
    for group in _split_sections(plan):
        entries = list(map(_format_solution_entry, group.to_records()))
        numbers: dict[str, pd.Series] = {name: group[name] for name in ("value", "lower", "upper")}
        title = f"Solution for {format_key_value(first_row['solve'])}"
        sections.append(build_section(title, group, entries, methods, heading_keys, **numbers))
    for name in names:
        sections += _build_measure_sections(styles[name], plan.drop_missing(styles[name].column), methods, heading_keys)
    records = plan.to_records()
    notes = ["Brackets give the 99% range of a solution where Monte Carlo error leaves one.", _MCSE_NOTE]
    notes = [*([] if plan.study["exact"] else notes), describe_plan_tests(records, plan.study)]
    if (plan["status"] == "not_reached").any():
        notes.append("Where the goal is not reached, its measure is the best that the search found.")
    if any(row.get(f"{name}_verdict") == "liberal" for row in records for name in ("coverage", "size")):
        notes.append("At some solutions the method is liberal; the notes in plan.parquet say which.")
    return _assemble_table(format_plan_title(first_row, plan.manifest) + constants, plan, methods, sections, notes)


def build_paper_table(
    results: ResultsProtocol, measures: MeasureNames | None, filters: Mapping[str, Any] | None
) -> PaperTable:
    """Build the table of `measures`, or of the usual ones, from the rows of `results` that match `filters`."""
    if filters is not None and not isinstance(filters, Mapping):
        raise InputError(f'where must be a dict, such as {{"n": 10}}, not {filters!r}.')
    build_table = _build_plan_table if results.manifest.get("kind") == "plan" else _build_study_table
    return build_table(results, measures, filters or {})

"""Apply a study's methods to real data."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mcstudy.catalogue import registry
from mcstudy.data.cell_context import CellContext, report_user_errors
from mcstudy.data.decisions import check_settings_used
from mcstudy.data.descriptives import format_descriptives
from mcstudy.data.method_inputs import MethodInputs, read_method_inputs
from mcstudy.data.observed import COLUMNS, analyse_sample
from mcstudy.data.table_to_arrays import has_group_columns, list_occasion_roles, list_roles
from mcstudy.errors import InputError
from mcstudy.model.configured_method import ConfiguredMethod
from mcstudy.model.count_tables import list_count_occasion_roles, list_count_roles
from mcstudy.model.priors import PriorSpec
from mcstudy.model.sample import Sample, build_batch_sample
from mcstudy.model.varying_options import list_operands
from mcstudy.output_guard import track_inputs
from mcstudy.reporting.terminal.console import print_notice
from mcstudy.study.settings import StudySource, read_source
from mcstudy.study.study import Study
from mcstudy.table_io.subject_table import SubjectTable
from mcstudy.table_io.writing import validate_output_path, write_table

_SE = "se"


def _build_study(keys: Mapping[str, Any], base_directory: Path, table: Any) -> Study:
    """Build the study. If it lists no methods, it gets those that are declared `for_data`."""
    keys = {key: value for key, value in keys.items() if key not in ("reference", "keep")}
    study = Study(keys, base_directory, table)
    if study.settings.methods is not None:
        return study
    names = [method.name for method in registry.get_design_methods(study.spec.design) if method.for_data]
    return Study(keys | {"methods": names}, base_directory, table)


def _describe_study_parameters(
    context: CellContext, configured_methods: Sequence[ConfiguredMethod], data_names: set[str]
) -> list[str]:
    """Return a note for each parameter that a method requires and that is not among `data_names`."""
    notes = []
    for name in dict.fromkeys(name for entry in configured_methods for name in entry.method.required_inputs):
        if name not in context.design.parameters or name in data_names:
            continue
        value = context.cell.values[name]
        if isinstance(value, PriorSpec):
            raise InputError(f"A method requires {name}, which has a prior. For real data give it one value.")
        if value is not None:
            notes.append(f"{name} = {value} is taken from the study, not from the data.")
    return notes


def _find_column_counts(context: CellContext, subjects: SubjectTable) -> dict[str, int]:
    """Return the parameters, such as pre_tests, that must change because a variable has several columns."""
    if context.design.counts or has_group_columns(context.data_layout, subjects):
        return {}
    counts = {
        variable.column_count_parameter: subjects.count_columns(variable.column)
        for variable in context.data_layout.schema.variables
        if variable.column_count_parameter
    }
    return {name: count for name, count in counts.items() if count > 1 and context.cell.values[name] == 1}


def _build_notes(context: CellContext, subjects: SubjectTable) -> list[str]:
    notes = [subjects.describe_usage(), *subjects.describe_exclusions(), *subjects.notes]
    if "units" in context.study.grid.varied:
        notes.append(f"Units and scales are those of {context.study.describe_cell(context.cell)}.")
    return notes


def _read_subjects(context: CellContext, table: Any) -> SubjectTable:
    mapping = context.study.settings.data or {}
    if context.design.counts:
        return SubjectTable(table, mapping, list_count_roles(context.design), list_count_occasion_roles(context.design))
    layout = context.data_layout
    sequence = layout.schema.find_role("sequence")
    variance = layout.schema.find_role("variance")
    roles = [*list_roles(layout), _SE] if variance else list_roles(layout)
    subjects = SubjectTable(table, mapping, roles, list_occasion_roles(layout), sequence.column if sequence else None)
    if variance:
        subjects.substitute_se(variance.column, _SE)
    return subjects


def _build_sample(context: CellContext, arrays: Mapping[str, Any]) -> Sample:
    batch_arrays = {name: np.asanyarray(values)[..., None] for name, values in arrays.items()}
    return build_batch_sample(batch_arrays, 1, context.design.schema)


def _evaluate_methods(context: CellContext, subjects: SubjectTable, inputs: MethodInputs) -> list[dict[str, Any]]:
    data_names = {*inputs.arrays, *inputs.sizes, *map(str, context.design.counts.values())}
    for note in _describe_study_parameters(context, inputs.configured_methods, data_names):
        subjects.add_note(note)
    sample = _build_sample(context, inputs.arrays)
    spec = dataclasses.replace(context.spec, configured_methods=inputs.configured_methods)
    observed_cell = context.cell._replace(values={**context.cell.values, **inputs.sizes})
    return list(analyse_sample(spec, observed_cell, sample, context.replicate_index))


def _build_frame(context: CellContext, rows: list[dict[str, Any]]) -> pd.DataFrame:
    """Build the result from `rows`, in the study's order of scales and methods."""
    spec = context.spec
    methods = {entry.label: entry.method for entry in spec.configured_methods}
    scales = list(spec.get_scales(context.cell))
    rows = sorted(rows, key=lambda row: (scales.index(row["scale"]), list(methods).index(row["method"])))
    frame = pd.DataFrame(rows, columns=list(dict.fromkeys([*COLUMNS, *(key for row in rows for key in row)])))
    estimands = {name: spec.find_estimand(name) for name in frame["estimand"].unique()}
    has_common_units = all(method.has_true_values for method in methods.values())
    frame.attrs["exponentiated_estimands"] = [
        name for name, estimand in estimands.items() if estimand and estimand.display == "exp" and has_common_units
    ]
    frame.attrs["definitions"] = {
        label: " ".join((methods[label].__doc__ or "").split())
        for label in frame["method"].unique()
        if methods[label].built_in
    }
    return frame


def _describe_settings(context: CellContext, frame: pd.DataFrame) -> list[str]:
    """Return the notes on how the study's settings were used. Raise `InputError` for one that no method can use."""
    option_notes = [
        f"The options of {entry.label} use {name} = {context.cell.values[name]} from the study, not from the data."
        for entry in context.spec.configured_methods
        for name in list_operands(entry)
    ]
    return [*option_notes, *context.spec.notices, *check_settings_used(context.study.settings, frame)]


def _analyse_bound_data(context: CellContext, observed: Mapping[str, Any]) -> pd.DataFrame:
    """Analyse the `observed` arrays, which the design read from the table when it was built."""
    sample = _build_sample(context, observed)
    frame = _build_frame(context, list(analyse_sample(context.spec, context.cell, sample, context.replicate_index)))
    frame.attrs |= {"descriptives": [], "notes": [*context.design.binding.notes, *_describe_settings(context, frame)]}
    return frame


def analyse_table(keys: Mapping[str, Any], base_directory: Path, table: Any, cell: int, replicate: int) -> pd.DataFrame:
    """Apply the methods of the study with these `keys` to `table`. The result has the `attrs` that `analyse` lists."""
    study = _build_study(keys, base_directory, table)
    uses_default_methods = keys.get("methods") is None
    with report_user_errors():
        context = CellContext(study, cell, replicate, uses_default_methods)
        if (observed := context.design.binding.observed) is not None:
            return _analyse_bound_data(context, observed)
        subjects = _read_subjects(context, table)
        if column_counts := _find_column_counts(context, subjects):
            keys = {**keys, "parameters": study.settings.parameters | column_counts}
            return analyse_table(keys, base_directory, table, cell, replicate)
        method_inputs, descriptives = read_method_inputs(context, subjects, uses_default_methods)
        subjects.reject_unused_keys()
        rows = [row for inputs in method_inputs for row in _evaluate_methods(context, subjects, inputs)]
    frame = _build_frame(context, rows)
    frame.attrs["descriptives"] = [row._asdict() for row in descriptives]
    counts_events = bool(descriptives) and context.data_layout.schema.find_role("event") is not None
    frame.attrs["notes"] = _build_notes(context, subjects) + format_descriptives(descriptives, counts_events)
    frame.attrs["notes"] += _describe_settings(context, frame)
    return frame


@track_inputs()
def analyse(
    study: StudySource, table: Any, out: str | os.PathLike[str] | None = None, *, cell: int = 1, replicate: int = 1
) -> pd.DataFrame:
    """Apply the study's methods, units and levels to real data.

    Notes, such as the reference group and the excluded rows, go to standard error and to `attrs["notes"]`.
    `attrs["descriptives"]` has each group's n, mean and SD, and `attrs["definitions"]` each method's definition.

    Args:
        study: A TOML file or a dict.
        table: A file or DataFrame, laid out as `sample` writes it or as the study's [data] table says.
        out: A CSV, xlsx or Parquet file to write.
        cell: The cell, from 1, whose units and scales apply.
        replicate: The replicate, from 1, whose random numbers the resampling methods use.
    """
    if out is not None:
        validate_output_path(Path(out))
    frame = analyse_table(*read_source(study), table, cell, replicate)
    print_notice("\n".join(frame.attrs["notes"]))
    if out is not None:
        write_table(Path(out), frame)
    return frame

"""Reading of pilot data, and the parameter values that they imply."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mcstudy.errors import InputError
from mcstudy.model.declaration import call_with_available, get_arguments
from mcstudy.model.design import Design
from mcstudy.model.distributions import NoClosedFormError
from mcstudy.model.empirical_distribution import EmpiricalDistribution
from mcstudy.model.parameters import MomentParameters, flatten_value
from mcstudy.model.population import Population, Term
from mcstudy.model.priors import PriorSpec
from mcstudy.model.scales import Scale
lazy from mcstudy.table_io.reading import read_table
lazy from mcstudy.table_io.summary_rows import drop_summary_rows
lazy from mcstudy.table_io.table import format_row_numbers
lazy from mcstudy.table_io.workbook import WORKBOOK_SUFFIXES

PILOT_REFERENCE = re.compile(r"\s*(?P<file>.+?\.[a-z]{2,7})\s*(?::\s*(?P<column>.*?)\s*)?", re.IGNORECASE)
_NUMBER = re.compile(r"[-+.,\de]*\d")


def _select_only_column(file: str, header: list[str]) -> str:
    """Return the name of the one column of `file`, for a reference that names no column."""
    names = [name for name in header if name]
    if len(names) != 1:
        raise InputError(f'specify which column of {file} to resample, as in "{file}:{names[-1]}".')
    if _NUMBER.fullmatch(names[0]):
        raise InputError(f"{file} begins with the number {names[0]}. Add a header row with the column's name.")
    return names[0]


def read_pilot_data(text: str, base_directory: Path) -> EmpiricalDistribution:
    """Read the column that `text` names as "file:column" or "file:sheet!column", or as "file" if it has only one."""
    match = PILOT_REFERENCE.fullmatch(text)
    assert match
    reference = text.strip()
    column = match["column"] or ""
    sheet = None
    if "!" in column and match["file"].lower().endswith(WORKBOOK_SUFFIXES):
        sheet, _, column = column.partition("!")
    table = read_table(base_directory / match["file"], [column] if column else [], sheet)
    column = column or _select_only_column(match["file"], table.names)
    summary_row_numbers = drop_summary_rows(table)
    values = table.parse_numbers(column)
    if np.isinf(values).any():
        raise table.build_cell_error(column, np.isinf(values).argmax(), "is not a finite number.")
    is_missing = np.isnan(values)
    distinct_values, counts = np.unique(values[~is_missing] + 0.0, return_counts=True)  # + 0.0 converts -0.0 to 0.0
    if len(distinct_values) < 2:
        raise InputError(f"{reference} needs at least two different values.")
    note = ""
    if len(omitted := np.union1d(table.row_numbers[is_missing], summary_row_numbers)):
        note = f"{reference}: left out {format_row_numbers(omitted)} (no value, or a summary)."
    return EmpiricalDistribution(reference, distinct_values, counts, note)


def derive_pilot_parameters(design: Design, values: Mapping[str, Any], assignment: Mapping[str, Any]) -> dict[str, Any]:
    """Return each pilot distribution in the cell's units, and its mean and SD for the parameters that they set.

    Args:
        design: The design, whose distribution parameters declare their `moment_parameters`.
        values: The cell's values, including defaults.
        assignment: The values that the study sets. They take precedence over a pilot's mean and SD.
    """
    derived: dict[str, Any] = {}
    for name, value in assignment.items():
        if not any(isinstance(element, EmpiricalDistribution) for element in flatten_value(value)):
            continue
        is_percent = design.uses_percent_units(values)
        distributions = tuple(
            element.in_percent_units if is_percent and isinstance(element, EmpiricalDistribution) else element
            for element in flatten_value(value)
        )
        is_list = isinstance(value, tuple)
        derived[name] = distributions if is_list else distributions[0]
        targets = design.parameters[name].moment_parameters or MomentParameters()
        for key, index in (dict.fromkeys(targets.mean, 0) | dict.fromkeys(targets.sd, 1)).items():
            if key in design.parameters and key not in assignment:
                # In a list, a named distribution keeps the parameter's default.
                moments = tuple(
                    element.mean_and_sd[index] if isinstance(element, EmpiricalDistribution) else values[key]
                    for element in distributions
                )
                derived[key] = moments if is_list else moments[0]
    return derived


def _has_single_term_outcomes(design: Design, values: Mapping[str, Any]) -> bool:
    population = Population(Scale("log", percent=True))
    try:
        call_with_available(design.truth, {**design.get_latent_arguments(values), "population": population})
    except NoClosedFormError:
        return False
    return all([type(component) for component in outcome.weights] == [Term] for outcome in population.outcomes)


def validate_zeros(design: Design, values: Mapping[str, Any]) -> None:
    """Reject pilot zeros in percent units if an outcome is a product of several terms, since any 0 would make it 0."""
    elements = flatten_value(tuple(values.values()))
    with_zeros = [value for value in elements if isinstance(value, EmpiricalDistribution) and value.may_be_zero]
    has_priors = any(isinstance(value, PriorSpec) for value in values.values())
    if not with_zeros or has_priors or "population" not in get_arguments(design.truth):
        return
    if not _has_single_term_outcomes(design, values):
        raise InputError(
            f"{with_zeros[0]} has zeros, which {design.name} cannot take in percent units, "
            "because it builds each value from several random terms. Use raw units."
        )

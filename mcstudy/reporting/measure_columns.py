"""Format the measures that the user names, for a terminal, a report or a paper."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mcstudy.errors import InputError, build_unknown_name_error
from mcstudy.reporting.measure_styles import MEASURES, MeasureStyle
from mcstudy.reporting.result_frame import add_missing_mse
from mcstudy.reporting.text.estimates import format_estimates
from mcstudy.scoring.histogram_measures import HISTOGRAM_MEASURES

type MeasureNames = str | Iterable[str]  # a string may have several, separated by commas

# The measures that a few extreme estimates make unreliable.
MOMENT_MEASURES = ("mean_estimate", "bias", "relative_bias", "empirical_se", "mse", "rmse", "model_se_error")
_ROUNDING_ERROR = 1e-12  # relative to the empirical SE


def parse_measure_names(names: MeasureNames, extras: Sequence[str] = ()) -> list[str]:
    """Return the distinct `names`, each of which is a measure, in any letter case, or one of `extras`."""
    texts = [names] if isinstance(names, str) or not isinstance(names, Iterable) else names
    parsed = []
    for name in filter(None, (part.strip() for text in texts for part in str(text).split(","))):
        normalized = name if name in extras else name.lower().replace("-", "_")
        if normalized not in (*MEASURES, *extras):
            raise build_unknown_name_error("measure", name, [*MEASURES, *extras])
        parsed.append(normalized)
    if not parsed:
        raise InputError("measures is empty. Name at least one, as in bias,coverage.")
    return list(dict.fromkeys(parsed))


def validate_computed_measures(names: Iterable[str], columns: Sequence[str]) -> None:
    """Raise InputError if one of the measures `names` is optional, and not among the summary's `columns`."""
    for name in names:
        if name in HISTOGRAM_MEASURES and name not in columns:
            raise InputError(f'These results have no {name}. Add measures = ["{name}"] to the study, and run it again.')


def list_study_measures(manifest: Mapping[str, Any], excluded: Sequence[str] = ()) -> list[str]:
    """List the `measures` that the user gave in the study, except those in `excluded`."""
    names = () if "summarised" in manifest else manifest["study"].get("measures", ())
    return [name for name in names if name not in excluded]


def format_measure_title(measure: MeasureStyle) -> str:
    """Return the title of `measure`, with the unit of a percentage."""
    return f"{measure.title} (%)" if measure.is_proportion else measure.title


def read_measure_values(rows: pd.DataFrame, measure: MeasureStyle) -> tuple[pd.Series, pd.Series]:
    """Return the values and the MCSEs of `measure` in `rows`, with NaN where it does not apply."""
    values = rows[measure.column].astype(float)
    mcses = rows.get(f"{measure.column}_mcse", pd.Series(math.nan, rows.index)).astype(float)
    if measure.column == "failure_rate":
        mcses = np.sqrt(values * (1 - values) / rows["replicates"])
    elif measure.column == "truth":
        mcses = mcses.where(mcses > 0)
    elif measure.column in ("bias", "median_bias"):
        values = values.mask(values.abs() < _ROUNDING_ERROR * rows["empirical_se"].astype(float), 0.0)
    elif measure in (MEASURES["size"], MEASURES["power"]):
        values = values.where(rows["null_true"].isin([measure == MEASURES["size"]]))
    return values, mcses.where(values.notna())


def format_measure_entries(rows: pd.DataFrame, measure: MeasureStyle, *, exact: bool) -> list[str]:
    """Return "estimate (MCSE)" for `measure` in each of `rows`, or "" where it does not apply."""
    values, mcses = read_measure_values(rows, measure)
    return format_estimates(values.tolist(), mcses.tolist(), is_proportion=measure.is_proportion, exact=exact)


def format_measure_columns(rows: pd.DataFrame, names: Sequence[str], *, exact: bool) -> dict[str, list[str]]:
    """Return the entries of each of the measures `names` in the summary `rows`, by header."""
    validate_computed_measures(names, list(rows.columns))
    rows = add_missing_mse(rows)
    columns = {}
    for name in names:
        entries = format_measure_entries(rows, MEASURES[name], exact=exact)
        if name in MOMENT_MEASURES:
            marked = zip(entries, rows["heavy_tails"].isin([True]), strict=True)
            entries = [f"~{entry}" if entry and is_unreliable else entry for entry, is_unreliable in marked]
        columns[name.replace("_", " ") + (" %" if MEASURES[name].is_proportion else "")] = entries
    return columns

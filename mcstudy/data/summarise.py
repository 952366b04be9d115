"""Compute every measure and verdict from replicates that other software simulated."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mcstudy.data.replicate_scoring import ReplicateScorer
from mcstudy.data.replicate_table import ColumnMapping, ReplicateTable
from mcstudy.errors import InputError, build_unknown_name_error
from mcstudy.evaluation.evaluator import suppress_warnings
from mcstudy.hashing import compute_digest
from mcstudy.output_guard import record_input, track_inputs
from mcstudy.reporting.terminal import console
from mcstudy.results import Results, load
from mcstudy.scoring.histogram_measures import HISTOGRAM_MEASURES
from mcstudy.scoring.tallies import TallyAccumulator, TallyRecord
from mcstudy.storage.directory import check_writable, initialize_directory, write_tables
from mcstudy.storage.manifest import Manifest, TrackEntry, build_manifest
from mcstudy.storage.parts import PartStore
from mcstudy.storage.tables import build_tables
from mcstudy.study.grid import MAX_CELLS, Cell
from mcstudy.study.notices import describe_low_levels
from mcstudy.study.settings import StudySettings, validate_table
from mcstudy.study.user_code.fingerprints import get_versions
from mcstudy.table_io.header import normalize_name
from mcstudy.table_io.table import format_row_numbers


def _validate_columns(fields: dict[str, str], level: Any) -> None:
    if not fields.keys() & {"estimate", "lower", "upper", "p", "rejected"}:
        raise InputError("Name the column of estimates (--estimate), of limits (--lower, --upper) or of p (--p).")
    if fields.keys() >= {"p", "rejected"}:
        raise InputError("--rejected is for tests that have no p value, and cannot be combined with --p.")
    for field, required in (("lower", "upper"), ("upper", "lower"), ("se", "estimate"), ("df", "se")):
        if field in fields and required not in fields and not (field == "df" and "lower" in fields):
            raise InputError(f"--{field} needs --{required} too.")
    if "lower" in fields and (level is None or np.size(level) != 1):
        raise InputError("--lower and --upper need the one confidence level of those limits, as in --level 0.95.")


def _select_reference(replicates: ReplicateTable, reference: str | None, has_replicate_column: bool) -> str | None:
    """Return the method that the others are compared with. Rows pair by order only if `reference` is given."""
    if reference is None:
        return replicates.methods[0] if has_replicate_column else None
    names = [normalize_name(name) for name in replicates.methods]
    if normalize_name(reference) not in names:
        raise build_unknown_name_error("reference method", reference, replicates.methods)
    if not has_replicate_column and any(len({*map(len, cell.values())}) > 1 for cell in replicates.iterate_cells()):
        raise InputError("The methods have different numbers of rows, so pairing them needs --replicate COLUMN.")
    return replicates.methods[names.index(normalize_name(reference))]


def _hash_replicates(replicates: ReplicateTable) -> str:
    keys = (replicates.cell_indices, replicates.method_indices, replicates.replicate_numbers)
    arrays = (*replicates.fields.values(), replicates.truth, *keys)
    return compute_digest([hashlib.sha256(array.tobytes()).hexdigest() for array in arrays], replicates.cells)


def _build_manifest(
    replicates: ReplicateTable, settings: StudySettings, columns: ColumnMapping, reference: str | None
) -> Manifest:
    data_hash = _hash_replicates(replicates)
    axes = {name: list(dict.fromkeys(cell[name] for cell in replicates.cells)) for name in replicates.cells[0]}
    replicate_counts = [max(map(len, cell.values())) for cell in replicates.iterate_cells()]
    methods = replicates.methods
    study: dict[str, Any] = dict(settings) | {
        "methods": [{"name": name, "label": name} for name in methods],
        "replicates": max(replicate_counts),
        "seed": None,
        "reference": reference,
        "parameters": {name: values[0] for name, values in axes.items() if len(values) == 1},
        "grid": {name: values for name, values in axes.items() if len(values) > 1},
        "cells": len(replicate_counts),
    }
    fingerprint = compute_digest(json.dumps([study, columns], default=str), data_hash, get_versions())
    pairs: list[tuple[str, str | None]] = [(name, None) for name in methods]
    pairs += [(name, reference) for name in methods if reference not in (None, name)]
    return build_manifest(
        study=study,
        code_fingerprints={"data files": data_hash},
        parameter_names=list(axes),
        varied_names=list(study["grid"]),
        cells=[Cell(values, str(index), "", 1) for index, values in enumerate(replicates.cells)],
        replicate_counts=replicate_counts,
        tracks=[
            TrackEntry(key=compute_digest(fingerprint, method, other), method=method, reference=other, rows=[])
            for method, other in pairs
        ],
        fingerprint=fingerprint,
        extra_metadata={"summarised": columns._asdict(), "notices": list(describe_low_levels(settings.levels))},
    )


def _tally_replicates(
    replicates: ReplicateTable, settings: StudySettings, manifest: Manifest, estimand: str
) -> list[TallyRecord]:
    scorer = ReplicateScorer(replicates, settings, estimand)
    method_indices = {name: index for index, name in enumerate(replicates.methods)}
    records = []
    for cell_index, rows in enumerate(replicates.iterate_cells()):
        for track in manifest.tracks:
            accumulator = TallyAccumulator()
            method = method_indices[track["method"]]
            reference = None if track["reference"] is None else method_indices[track["reference"]]
            if method in rows and reference is None:
                accumulator = scorer.accumulate_summary(method, rows[method])
            elif method in rows and reference is not None and reference in rows:
                accumulator = scorer.accumulate_comparison(method, rows[method], reference, rows[reference])
            records.append(accumulator.to_record(str(cell_index), track["key"], 0, max(map(len, rows.values()))))
    return records


@track_inputs()
def summarise(
    table: Any,
    estimate: str | None = None,
    se: str | None = None,
    truth: float | str | None = None,
    *,
    df: str | None = None,
    lower: str | None = None,
    upper: str | None = None,
    p: str | None = None,
    rejected: str | None = None,
    method: str | None = None,
    by: str | Sequence[str] = (),
    replicate: str | None = None,
    reference: str | None = None,
    level: float | str | Sequence[float | str] | None = None,
    alpha: float = 0.05,
    alternative: str = "two-sided",
    null_value: float | None = None,
    tolerance: float = 0.1,
    sheet: str | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Results:
    """Compute measures and verdicts from a table with a row for each replicate and method.

    Args:
        table: A file or DataFrame.
        estimate: The column of estimates.
        se: The column of standard errors, from which confidence intervals and p values follow.
        truth: The true value, or its column.
        df: The column of degrees of freedom; without it, intervals and tests use the normal distribution.
        lower: The column of a method's own lower confidence limits, at `level`.
        upper: The column of its upper confidence limits.
        p: The column of a method's own p values.
        rejected: Instead of `p`, the column of its decisions: 1 or TRUE if it rejects the null hypothesis.
        method: The column that names the method.
        by: The columns that identify a cell.
        replicate: The column that pairs the methods' rows, for comparisons.
        reference: The method that the others are compared with.
        level: One or more confidence levels; 0.90 by default.
        alpha: The significance level.
        alternative: "two-sided", "less" or "greater".
        null_value: The null value of the tests. The default is 0, except that the null value of a column `p` is
            unknown if no true value is 0, since the estimates may then be ratios.
        tolerance: The acceptable band, as a fraction of the nominal error rate.
        sheet: The worksheet to read.
        out: A results directory to write.
    """
    output_directory = None if out is None else Path(out)
    optional_fields = {"estimate": estimate, "se": se, "df": df, "p": p, "lower": lower, "upper": upper}
    optional_fields["rejected"] = rejected
    columns = ColumnMapping(
        parts={field: name for field, name in optional_fields.items() if name is not None},
        truth=truth,
        method=method,
        by=[name for name in by.split(",") if name.strip()] if isinstance(by, str) else list(by or ()),
        replicate=replicate,
    )
    _validate_columns(columns.parts, level)
    estimand = (estimate or "estimate").strip()
    keys = {
        "design": Path(table).name if isinstance(table, str | os.PathLike) else "table",
        "levels": 0.9 if level is None else level,
        "alpha": alpha,
        "alternative": alternative,
        "null_values": {estimand: 0.0 if null_value is None else null_value},
        "tolerance": tolerance,
        "scales": "raw",
        "keep": "estimates",
        "measures": HISTOGRAM_MEASURES,
    }
    settings = validate_table(StudySettings, keys)
    if isinstance(table, str | os.PathLike):
        record_input(table)
    for notice in describe_low_levels(settings.levels):
        console.print_notice(notice)
    if output_directory:
        check_writable(output_directory)
    with suppress_warnings():
        replicates = ReplicateTable(table, columns, settings.levels[0], sheet)
        if len(row_numbers := replicates.summary_row_numbers):
            console.print_notice(f"Left out {format_row_numbers(row_numbers)}: a summary, not a replicate.")
        if len(replicates.cells) > MAX_CELLS:
            raise InputError(f"--by makes {len(replicates.cells):,} cells; the limit is {MAX_CELLS:,}.")
        if null_value is None and (test_column := p or rejected) and not (replicates.truth == 0).any():
            settings = settings.model_copy(update={"null_values": {}})
            console.print_notice(
                f"The null value that {test_column} tests is unknown. For its size or power, give --null-value."
            )
        reference = _select_reference(replicates, reference, has_replicate_column=replicate is not None)
        manifest = _build_manifest(replicates, settings, columns, reference)
        records = _tally_replicates(replicates, settings, manifest, estimand)
    if output_directory:
        initialize_directory(output_directory, manifest, console.print_notice)
    store = PartStore(output_directory, console.print_notice)
    store.add_records(records)
    store.close()
    tables = build_tables(manifest, store, manifest.cells["replicates"].to_pylist())
    files = write_tables(output_directory, manifest.fingerprint, tables)
    return load(output_directory) if output_directory else Results(manifest.metadata, files)

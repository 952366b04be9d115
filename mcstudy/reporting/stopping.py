"""The sample sizes and stopping probabilities of sequential methods, from the `extras` table."""

import re
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from mcstudy.reporting.text.verdicts import Row, format_parameter_header, get_varied_columns

_NOTE = "Mean n counts all groups. Each look has the percentage of valid replicates that stop there."
_LOOK_EXTRA = re.compile(r"stopped_at_(\d+)")
_MEAN_HEADERS = {"sample_size": "mean n", "clusters": "clusters", "events": "events", "duration": "duration"}
_KEYS = ("cell", "method", "scale", "estimand")


def has_sequential_method(manifest: Mapping[str, Any]) -> bool:
    """Return whether the study of `manifest` has a method with interim looks."""
    return any(method["name"] == "sequential" for method in manifest["study"]["methods"])


def list_stopping_rows(extras: pa.Table, manifest: Mapping[str, Any], max_rows: int) -> list[Row]:
    """Return the first `max_rows` sequential tests, each with `means` and `rates`: (value, MCSE) by column header."""
    labels = {method["label"] for method in manifest["study"]["methods"] if method["name"] == "sequential"}
    if not labels:
        return []
    rows: dict[tuple[Any, ...], Row] = {}
    for extra in (record for batch in extras.to_batches(4096) for record in batch.to_pylist()):
        if extra["method"] not in labels:
            continue
        key = tuple(extra[name] for name in _KEYS)
        if key not in rows and len(rows) == max_rows:
            break
        row = rows.setdefault(key, extra | {"means": {}, "rates": {}})
        value = extra["value"], extra["value_mcse"] or 0.0
        if match := _LOOK_EXTRA.fullmatch(extra["extra"]):
            row["rates"][f"look {match[1]}"] = value
        elif extra["extra"] == "stopped_for_futility":
            row["rates"]["futility"] = value
        elif extra["extra"] in _MEAN_HEADERS:
            row["means"][_MEAN_HEADERS[extra["extra"]]] = value
    return list(rows.values())


def describe_stopping_table(rows: list[Row], max_rows: int) -> str:
    """Return the note of a table of `rows`, which may have been truncated to `max_rows`."""
    return f"{_NOTE} At most {max_rows:,} rows are shown; extras.parquet has all." if len(rows) == max_rows else _NOTE


def list_key_headers(rows: list[Row], manifest: Mapping[str, Any]) -> dict[str, str]:
    """Map each header to the column that identifies `rows`: the varied parameters, the method, and keys that vary."""
    headers = {format_parameter_header(name): name for name in get_varied_columns(manifest)}
    varying_keys = {key for key in ("estimand", "scale") if len({row[key] for row in rows}) > 1}
    return headers | {key: key for key in ("estimand", "method", "scale") if key in {"method", *varying_keys}}


def list_mean_headers(rows: list[Row]) -> list[str]:
    """List the headers of the means that any of `rows` has."""
    return [header for header in _MEAN_HEADERS.values() if any(header in row["means"] for row in rows)]


def list_rate_headers(rows: list[Row]) -> list[str]:
    """List the headers of the stopping probabilities that any of `rows` has: the looks in order, then futility."""
    headers = {*row["rates"] for row in rows}
    return sorted(headers, key=lambda header: (header == "futility", len(header), header))

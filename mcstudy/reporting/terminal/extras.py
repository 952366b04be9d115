"""Format the extras that the summary table prints: decision rates, and a trial's events and duration."""

import itertools
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from mcstudy.reporting.text.verdicts import Row

_RATE_HEADERS = {"equivalence": "equivalence %", "width_assurance": "width assurance %"}
_MEAN_HEADERS = {"events": "mean events", "duration": "mean duration"}
_KEYS = ("cell", "method", "scale", "estimand")


def _format_extra(extra: Row | None, is_exact: bool) -> str:
    if extra is None or extra["value"] is None:
        return ""
    if extra["extra"] in _MEAN_HEADERS:
        return f"{extra['value']:.1f}" if abs(extra["value"]) >= 10 else f"{extra['value']:.3g}"
    mcse = extra["value_mcse"] or 0.0
    decimals = 1 if mcse > 0.00095 else 2
    rate = f"{100 * extra['value']:.{decimals}f}"
    return rate if is_exact else f"{rate} ± {100 * mcse:.{decimals}f}"


def build_extra_columns(rows: list[Row], extras: pa.Table, study: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return the entries of the summary `rows` for each printed extra that has any, by header.

    `extras` is in order of cell. The means of a sequential method are omitted, because its stopping table has them.
    """
    sequential_labels = {method["label"] for method in study["methods"] if method["name"] == "sequential"}
    last_cell = max((row["cell"] for row in rows), default=0)
    records = (record for batch in extras.to_batches(4096) for record in batch.to_pylist())
    extras_by_key = {
        (extra["extra"], extra["against"], extra["level"], *(extra[key] for key in _KEYS)): extra
        for extra in itertools.takewhile(lambda extra: extra["cell"] <= last_cell, records)
        if extra["extra"] in _RATE_HEADERS or extra["method"] not in sequential_labels
    }

    def find_extra(name: str, row: Row) -> Row | None:
        candidates = (
            (name, against, level, *(row[key] for key in _KEYS))
            for against in (row["against"], "own")
            for level in (row["level"], None)
        )
        return next(filter(None, map(extras_by_key.get, candidates)), None)

    columns = {
        header: [_format_extra(find_extra(name, row), study["exact"]) for row in rows]
        for name, header in (_RATE_HEADERS | _MEAN_HEADERS).items()
    }
    return {header: entries for header, entries in columns.items() if any(entries)}

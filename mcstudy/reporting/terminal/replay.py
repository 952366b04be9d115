"""Render a replayed replicate, and the commands that replay a study's failures."""

import math
import os
import shlex
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
from rich.console import Group
from rich.text import Text
lazy import pandas as pd

from mcstudy.formatting import escape_control_characters, format_display_value, format_level
from mcstudy.reporting.terminal.console import create_table

_MAX_COMMAND_COUNT = 4
_KEY_COLUMNS = ("method", "scale", "estimand", "against")
_NUMERIC_COLUMNS = ("truth", "estimate", "se", "lower", "upper", "p_value")


def _list_first_failures(failures: pa.Table, manifest: Mapping[str, Any]) -> list[tuple[int, int, str]]:
    """Return (cell, replicate, method) for the first failure and the first warning of each of the first methods."""
    if not len(failures) or "summarised" in manifest:
        return []
    aggregations = [("cell", "first"), ("first_replicate", "first")]
    groups = failures.group_by(["kind", "method"], use_threads=False).aggregate(aggregations)
    rows = groups.slice(0, _MAX_COMMAND_COUNT).to_pylist()
    return list(dict.fromkeys((row["cell_first"], row["first_replicate_first"], row["method"]) for row in rows))


def list_replay_commands(failures: pa.Table, manifest: Mapping[str, Any], study_arguments: Sequence[str]) -> list[str]:
    """Return lines with the shell commands that replay `failures`, for the study that `study_arguments` specify."""
    join_arguments = subprocess.list2cmdline if os.name == "nt" else shlex.join
    lines = []
    for cell, replicate, method in _list_first_failures(failures, manifest):
        options = ["--cell", str(cell), "--replicate", str(replicate), "--method", method]
        lines.append(
            escape_control_characters(f"To replay: mcstudy replay {join_arguments([*study_arguments, *options])}")
        )
    return lines


def list_replay_calls(failures: pa.Table, manifest: Mapping[str, Any]) -> list[str]:
    """Return lines with the Python calls that replay `failures`."""
    return [
        f"To replay: mcstudy.replay_replicate(study, cell={cell}, replicate={replicate}, method={method!r})"
        for cell, replicate, method in _list_first_failures(failures, manifest)
    ]


def _format_number(value: float) -> str:
    return "" if math.isnan(value) else f"{value:.6g}"


def _iterate_row_notes(row: Mapping[Any, Any]) -> Iterator[str]:
    subject = f"{row['estimand']} by {row['method']} ({row['scale']})"
    for column, verb in (("failure", "failed"), ("warning", "warned")):
        if isinstance(row[column], str):
            yield f"{subject} {verb}: {row[column]}"
    if isinstance(row["rejected"], bool) and math.isnan(row["p_value"]):
        yield f"{subject} {'rejects' if row['rejected'] else 'does not reject'} the null hypothesis."
    extras = [
        f"{name.removeprefix('extra_')} = {text}"
        for name, value in row.items()
        if name.startswith("extra_") and (text := _format_number(value))
    ]
    if extras:
        yield f"{subject}: {', '.join(extras)}"


def build_replay_view(frame: pd.DataFrame) -> Group:
    """Build the terminal view of the `frame` that `replay_replicate` returns, without its tracebacks."""
    rows = frame.to_dict("records")
    key_columns = {name: [format_display_value(row[name]) for row in rows] for name in _KEY_COLUMNS}
    columns = {
        name: entries
        for name, entries in key_columns.items()
        if not {*entries} <= {"raw", "own"} or name in ("method", "estimand")
    }
    columns["level"] = ["" if math.isnan(row["lower"]) else format_level(row["level"]) for row in rows]
    columns |= {name: [_format_number(row[name]) for row in rows] for name in _NUMERIC_COLUMNS}
    columns = {name: entries for name, entries in columns.items() if any(entries)}
    table = create_table(padding=0 if "against" in columns else 1)
    for name in columns:
        table.add_column(name, justify="left" if name in _KEY_COLUMNS else "right", overflow="fold")
    for entries in zip(*columns.values(), strict=True):
        table.add_row(*map(Text, entries))
    notes = dict.fromkeys([*_iterate_row_notes(row) for row in rows])
    header = [Text(format_display_value(note)) for note in frame.attrs["notes"]]
    return Group(*header, table, *(Text(format_display_value(note)) for note in (["", *notes] if notes else [])))

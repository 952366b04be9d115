"""The manifest of a results directory: enough to rebuild every table from the parts without running user code."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import pyarrow as pa

from mcstudy.kernels.sampling.streams import STREAM_VERSION
from mcstudy.scoring.measures import VerdictCriteria
from mcstudy.storage.columns import build_cell_table, get_parameter_column
from mcstudy.study.grid import Cell
from mcstudy.study.user_code.fingerprints import get_versions

FORMAT_VERSION = 2
_CODE_DESCRIPTIONS = {"design": "the design's code"}


class TrackEntry(TypedDict):
    """A track as manifest.json stores it.

    Attributes:
        key: The key of its tallies in the parts.
        method: The label of its method.
        reference: The label of the reference method if the track is a comparison, otherwise None.
        rows: The fields of each `TallyKey` that a cell without stored replicates has in the summary table.
    """

    key: str
    method: str
    reference: str | None
    rows: Sequence[Sequence[Any]]


@dataclass(frozen=True)
class Manifest:
    """The contents of manifest.json (`metadata`) and of cells.parquet (`cells`)."""

    metadata: dict[str, Any]
    cells: pa.Table

    @property
    def study(self) -> dict[str, Any]:
        """The study's settings, with defaults filled in."""
        return self.metadata["study"]

    @property
    def fingerprint(self) -> str:
        """The hash that identifies the study and is written into each of its tables."""
        return self.metadata["fingerprint"]

    @property
    def tracks(self) -> list[TrackEntry]:
        """The tracks of the methods, then those of the comparisons. A plan has none."""
        return self.metadata["tracks"]

    @property
    def criteria(self) -> VerdictCriteria:
        """The settings that verdicts depend on."""
        return VerdictCriteria(**{name: self.study[name] for name in VerdictCriteria._fields})


def build_manifest(
    *,
    study: Mapping[str, Any],
    code_fingerprints: Mapping[str, str],
    parameter_names: Sequence[str],
    varied_names: Sequence[str],
    cells: Sequence[Cell],
    replicate_counts: list[int],
    tracks: Sequence[TrackEntry],
    fingerprint: str,
    extra_metadata: Mapping[str, Any] | None = None,
) -> Manifest:
    """Build a manifest in the current format.

    Args:
        study: The study's settings, with defaults filled in.
        code_fingerprints: The fingerprints of the design, methods and estimands, by name.
        parameter_names: The parameters that have a column in the tables.
        varied_names: Those of `parameter_names` that the study varies explicitly.
        cells: The study's cells.
        replicate_counts: The maximum number of replicates of each cell.
        tracks: The study's tracks.
        fingerprint: The hash that identifies the study.
        extra_metadata: Further top-level keys of manifest.json, such as `summarised`.
    """
    metadata = {
        "format_version": FORMAT_VERSION,
        "study": study,
        "versions": get_versions(),
        "stream_version": STREAM_VERSION,
        "code": code_fingerprints,
        "parameters": {name: get_parameter_column(name) for name in parameter_names},
        "varied": varied_names,
        "tracks": tracks,
        **(extra_metadata or {}),
        "fingerprint": fingerprint,
    }
    # JSON has no infinity, so one becomes text.
    # After a JSON round trip, the metadata compare equal to those that are read back from the directory.
    return Manifest(
        metadata=json.loads(json.dumps(metadata, default=float), parse_constant=lambda name: str(float(name))),
        cells=build_cell_table(parameter_names, cells, replicate_counts),
    )


def _find_differing_keys(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    return [key for key in first | second if first.get(key) != second.get(key)]


def _get_parameter_axes(study: dict[str, Any]) -> dict[str, list[Any]]:
    return {name: [value] for name, value in study["parameters"].items()} | study["grid"]


def _diff_cells(old_study: dict[str, Any], new_study: dict[str, Any]) -> list[str]:
    if parameters := _find_differing_keys(_get_parameter_axes(old_study), _get_parameter_axes(new_study)):
        return parameters
    return ["cells"] if old_study["cells"] != new_study["cells"] else []


def _diff_code(old_code: dict[str, str], new_code: dict[str, str]) -> list[str]:
    changed_names = [name for name in old_code if name in new_code and old_code[name] != new_code[name]]
    return [_CODE_DESCRIPTIONS.get(name, f"the code of {name}") for name in changed_names]


def _diff_tracks(old_tracks: list[TrackEntry], new_tracks: list[TrackEntry]) -> list[str]:
    old_keys = {track["key"] for track in old_tracks}
    changed = (track for track in new_tracks if track["reference"] is None and track["key"] not in old_keys)
    return [f"the stored work of {track['method']}" for track in changed]


def diff_manifests(old_metadata: dict[str, Any], new_metadata: dict[str, Any]) -> list[str]:
    """Return the name of each setting, parameter, function or version that differs between two manifests."""
    old_study = old_metadata["study"]
    new_study = new_metadata["study"]
    differences = [
        key for key in _find_differing_keys(old_study, new_study) if key not in ("parameters", "grid", "cells")
    ]
    if old_study["design"] == new_study["design"]:
        differences += _diff_cells(old_study, new_study)
        differences += _diff_code(old_metadata["code"], new_metadata["code"])
    if {"mcstudy", "source"} & {*_find_differing_keys(old_metadata["versions"], new_metadata["versions"])}:
        differences.append("the version of mcstudy")
    return differences or _diff_tracks(old_metadata["tracks"], new_metadata["tracks"]) or ["the cells or their results"]

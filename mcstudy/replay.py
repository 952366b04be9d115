"""Regenerate the replicates of a stored study, for the plots that show them individually."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd

from mcstudy.catalogue import registry
from mcstudy.errors import InputError, RunError
from mcstudy.evaluation.evaluator import suppress_warnings
from mcstudy.formatting import format_value
from mcstudy.kernels.compilation.jit import FloatArray
from mcstudy.kernels.sampling.streams import STREAM_VERSION
from mcstudy.model.binding import StudyStructure, bind_design
from mcstudy.model.declaration import Declaration
from mcstudy.model.method import Method
from mcstudy.scoring.tallies import TallyKey
from mcstudy.simulation.block import ScaledBlock
from mcstudy.simulation.cell import CellSimulator
from mcstudy.simulation.preflight import run_preflight
from mcstudy.storage.directory import read_manifest
from mcstudy.study.study import Study
from mcstudy.study.user_code.fingerprints import get_versions

_COPIED_SETTINGS = ("seed", "levels", "alpha", "alternative", "priors", "exact", "common_random_numbers")
_BLOCK_VALUES = 500_000
_DATA_FILE_REFERENCE = re.compile(r"\.\w+\s*:")  # as in "pilot.csv:column"
_PLOT_RETURNED_RESULTS = "Plot the results that mcstudy.run(study, out=...) returns"


class ReplayUnavailableError(InputError):
    """The replicates of these results cannot be regenerated."""


class StoredResults(Protocol):
    """The attributes of `Results` that identify its study."""

    @property
    def manifest(self) -> Mapping[str, Any]:
        """The contents of manifest.json."""

    @property
    def folder(self) -> Path | None:
        """The results directory, or None for results in memory."""


class Intervals(NamedTuple):
    """The valid replicates that have an interval. Each field has shape (replicate,) and names a stored column."""

    estimate: FloatArray  # NaN if the method returns none
    lower: FloatArray
    upper: FloatArray
    truth: FloatArray
    weight: FloatArray


def find_built_in_declaration(manifest: Mapping[str, Any], label: str) -> Declaration | None:
    """Return the catalogue's method `label`, or its design if `label` is "design"; None for the user's code."""
    identifier = manifest.get("code", {}).get(label, "")
    return registry.find_by_identifier(identifier, manifest["study"].get("design", ""))


def list_stream_notes(manifest: Mapping[str, Any]) -> list[str]:
    """Return the note that a plot of regenerated replicates needs if the stored ones came from other random streams."""
    if manifest.get("stream_version", 1) == STREAM_VERSION or manifest["study"]["exact"]:
        return []
    return [
        f"Redrawn with this version's random streams: these are not the samples that mcstudy "
        f"{manifest['versions']['mcstudy']} scored."
    ]


def build_simulator(results: StoredResults, row: pd.Series, method: str | None = None) -> CellSimulator:
    """Return a simulator for the cell of the summary `row` that can evaluate the method labelled `method`.

    The user's code is available only if this process ran the study.

    Raises:
        ReplayUnavailableError: If the replicates need code or data that are not available.
    """
    if run_context := getattr(results, "origin", None):
        return CellSimulator(run_context.spec, run_context.cells[int(row["cell"]) - 1])
    settings = _rebuild_settings(results.manifest, row, method)
    try:
        study = Study.read(settings)
        _check_same_cell(results, study, row)
        return CellSimulator(run_preflight(study).spec if method else study.spec, study.cells[0])
    except (InputError, RunError) as error:
        raise ReplayUnavailableError(
            f"The replicates cannot be regenerated from the manifest. {error} {_PLOT_RETURNED_RESULTS}."
        ) from None


def replay_intervals(results: StoredResults, row: pd.Series, count: int) -> Intervals:
    """Return the intervals of the first `count` replicates of the summary `row`; in an exact study, of all outcomes."""
    simulator = build_simulator(results, row, row["method"])
    configured_method = next(method for method in simulator.spec.configured_methods if method.label == row["method"])
    scale = simulator.get_scale(row["scale"])
    key = TallyKey("summary", row["scale"], row["estimand"], row["against"])
    count = simulator.outcome_count or count
    blocks = [np.zeros((len(Intervals._fields), 0))]
    with suppress_warnings():
        block_size = max(1, _BLOCK_VALUES // simulator.draw(0, 1).values_per_replicate)
        for start in range(0, count, block_size):
            block = ScaledBlock(simulator.draw_block(start, min(block_size, count - start)), scale)
            scored = next((scored.rows[key] for scored in block.score(configured_method) if key in scored.rows), None)
            if scored and row["level"] in scored.inference.intervals:
                estimate = np.nan if scored.inference.estimate is None else scored.inference.estimate
                lower, upper = scored.inference.intervals[row["level"]]
                columns = np.broadcast_arrays(estimate, lower, upper, scored.valid_truth, scored.replicates.weights)
                blocks.append(np.array(columns))
    return Intervals(*np.concatenate(blocks, axis=1))


def _rebuild_settings(manifest: Mapping[str, Any], row: pd.Series, label: str | None) -> dict[str, Any]:
    """Return the settings of a study that has only the cell of `row`, and the method `label` on the row's scale."""
    study = manifest["study"]
    if "summarised" in manifest:
        raise ReplayUnavailableError("These replicates were made elsewhere, so they cannot be regenerated.")
    design = find_built_in_declaration(manifest, "design")
    method = find_built_in_declaration(manifest, label) if label else None
    if design is None or (label and method is None):
        subject = f"The method {label}" if design else f"The design {study['design']}"
        alternative = ', or run the study with keep = "estimates"' if label and not study["exact"] else ""
        raise ReplayUnavailableError(
            f"{subject} is your own code, which opening results never runs. {_PLOT_RETURNED_RESULTS}{alternative}."
        )
    settings = {key: study[key] for key in _COPIED_SETTINGS}
    settings["design"] = design.name
    settings["model"] = study.get("model")
    structure = StudyStructure(settings["model"], parameter_names=[*study["parameters"], *study["grid"]])
    parameters = bind_design(registry.get_design(design.name), structure).parameters
    option_names = manifest.get("option_operands", {}).get(label, ())
    settings["parameters"] = _rebuild_parameters(manifest, row, [*parameters, *option_names])
    if isinstance(method, Method):
        entry = next(entry for entry in study["methods"] if entry["label"] == label)
        settings["methods"] = [entry | {"name": registry.format_method_reference(method, manifest["code"][label])}]
        settings["scales"] = [row["scale"]]
        # The look at which a sequential trial stops, and so its interval, depends on the null value.
        settings["null_values"] = {
            name: value for name, value in study["null_values"].items() if name == row["estimand"]
        }
    return settings


def _rebuild_parameters(manifest: Mapping[str, Any], row: pd.Series, names: Collection[str]) -> dict[str, Any]:
    """Return the values in `row` of the parameters `names`, except those that have priors."""
    study = manifest["study"]
    values = dict(study["parameters"])
    for name, axis in study["grid"].items():
        values[name] = _find_axis_value(axis, row[manifest["parameters"][name]])
    return {
        name: value.item() if isinstance(value, np.generic) else value
        for name, value in values.items()
        if name in names and name not in study["priors"]
    }


def _find_axis_value(axis: list[Any], table_value: Any) -> Any:
    """Return the element of `axis` that a table stores as `table_value`, which is text for lists and mixed types."""
    if table_value in axis:
        return table_value
    if pd.isna(table_value):
        return None
    return next((value for value in axis if format_value(value) == table_value), table_value)


def _check_same_cell(results: StoredResults, rebuilt: Study, row: pd.Series) -> None:
    """Raise `InputError` if a data file on which the cell depends has changed, or if that cannot be ruled out."""
    if results.folder and results.manifest["versions"] == get_versions():
        manifest = read_manifest(results.folder)
        if manifest.fingerprint == results.manifest["fingerprint"]:
            cell_number = int(row["cell"])
            option_names = set().union(*results.manifest.get("option_operands", {}).values())
            values = rebuilt.cells[0].values | _rebuild_parameters(results.manifest, row, option_names)
            if manifest.cells["key"][cell_number - 1].as_py() != rebuilt.grid.compute_cell_key(values, option_names):
                raise InputError(f"Cell {cell_number} differs from the stored cell; has a data file changed?")
            return
    for name, value in rebuilt.settings.parameters.items():
        if isinstance(value, str) and _DATA_FILE_REFERENCE.search(value):
            raise InputError(f"The data file of {name} = {value!r} may have changed.")

"""The result tables of a study, as pandas DataFrames."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
lazy import pandas as pd
lazy from matplotlib.figure import Figure
lazy from rich.console import RenderableType

from mcstudy.errors import InputError
from mcstudy.output_guard import track_inputs
from mcstudy.reporting.stopping import has_sequential_method
from mcstudy.reporting.terminal import console
from mcstudy.reporting.terminal.plan import build_plan_view
from mcstudy.reporting.terminal.replay import list_replay_calls
from mcstudy.reporting.terminal.stopping import build_stopping_view
from mcstudy.reporting.terminal.summary import build_summary_view
from mcstudy.reporting.text import verdicts
from mcstudy.storage.atomic import write_bytes
from mcstudy.storage.directory import (
    REPORT_FILE,
    has_fingerprint,
    initialize_directory,
    read_metadata,
    read_tables,
    write_tables,
)
from mcstudy.storage.manifest import Manifest
from mcstudy.storage.ownership import is_foreign_report
from mcstudy.storage.parts import PartStore
from mcstudy.storage.tables import build_tables
from mcstudy.study.grid import Cell
from mcstudy.study.specification import SimulationSpec
lazy from mcstudy.reporting import gallery, plots
lazy from mcstudy.reporting.html.page import render_notebook_view, render_report_page
lazy from mcstudy.reporting.paper.content import build_paper_table
lazy from mcstudy.reporting.paper.writing import validate_table_path, write_paper_table
lazy from mcstudy.reporting.result_frame import read_result_frame

type StrPath = str | os.PathLike[str]

_NO_RESULTS = "No results: the run was stopped during its preflight."


def _define_table(name: str, docstring: str) -> functools.cached_property[pd.DataFrame]:
    """Return a cached property of `Results` that reads the table `name`."""

    def read_table(self: Results) -> pd.DataFrame:
        return self.arrow(name).to_pandas()

    read_table.__doc__ = docstring
    return functools.cached_property(read_table)


class RunContext(NamedTuple):
    """The specification and cells that this process ran, from which any replicate can be regenerated."""

    spec: SimulationSpec
    cells: list[Cell]


class Results:
    """The tables of a study or plan, each a DataFrame. A table that does not apply is empty.

    Attributes:
        manifest: The contents of manifest.json: the study's settings, fingerprints and library versions.
        folder: The results directory, or None if the results are only in memory.
        origin: The study's code and cells, if this process ran it.
    """

    summary = _define_table("summary", "Every measure, for each cell, method, scale, estimand, truth and level.")
    p_values = _define_table("p_values", "The rejection rate at each of a grid of significance thresholds.")
    comparisons = _define_table("comparisons", "The paired differences between each method and its reference.")
    failures = _define_table("failures", "The reasons for failed replicates, with tracebacks, and methods' warnings.")
    extras = _define_table("extras", "The means of the additional values that methods returned.")
    magnitudes = _define_table("magnitudes", "The rates of each magnitude-based inference, and of its errors.")
    estimates = _define_table("estimates", 'The results of each replicate, if the study has keep = "estimates".')
    plan = _define_table("plan", "The solutions of a plan.")
    curve = _define_table("curve", "The objective at each parameter value that a plan evaluated.")

    origin: RunContext | None = None

    def __init__(self, manifest: dict[str, Any], files: Mapping[str, bytes | Path], folder: Path | None = None) -> None:
        self.manifest = manifest
        self.folder = folder
        self._files = files

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"origin": None}  # the user's functions may not be picklable

    def arrow(self, name: str, filters: Any = None) -> pa.Table:
        """Return the table `name` as an Arrow table. `filters` is passed to `pyarrow.parquet.read_table`."""
        file = self._files.get(name)
        if file is None:
            return pa.table({})
        if isinstance(file, Path) and not has_fingerprint(file, self.manifest["fingerprint"]):
            raise InputError(
                f"{file} has been replaced by a later run. This study's table is under earlier/ in that directory."
            )
        source = file.absolute() if isinstance(file, Path) else pa.BufferReader(file)
        if filters:
            return pq.read_table(source, filters=filters, partitioning=None, use_threads=False)
        return pq.ParquetFile(source).read(use_threads=False)

    @property
    def is_plan(self) -> bool:
        """Whether these are the results of a plan, which has only the tables `plan` and `curve`."""
        return self.manifest.get("kind") == "plan"

    @functools.cached_property
    def complete(self) -> bool:
        """Whether every cell has all its replicates or, for a plan, whether the search has finished."""
        if self.is_plan:
            return "plan" in self._files
        summary = pq.ParquetFile(pa.BufferReader(self._files["summary"])).read(["complete"], use_threads=False)
        return len(summary) > 0 and all(summary["complete"].unique().to_pylist())

    def check(self, allow: Iterable[str] | str = ()) -> None:
        """Raise AssertionError, listing the rows, unless every verdict is `holds` or is in `allow`."""
        __tracebackhide__ = True
        allowed_verdicts = [allow] if isinstance(allow, str) else allow
        if message := verdicts.describe_failed_checks(self.arrow("summary"), self.manifest, allowed_verdicts):
            raise AssertionError(message)

    def plot(
        self,
        what: str | None = None,
        x: str | list[str] | None = None,
        colour: str | list[str] | None = None,
        facet: str | list[str] | None = None,
        where: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Figure:
        """Draw a Matplotlib figure. Each variable that is not assigned to `x` or `colour` gets separate panels.

        Args:
            what: A measure ("coverage", "size", "bias", ...) or an extra, to plot against a parameter; or "power",
                "raw_vs_log", "lollipop", "nested_loop", "overview", "p_values", "magnitudes", "zip", "histogram",
                "residuals", "kaplan_meier" or "boundaries". None selects the recommended plot for the study, which
                for a plan is its curve.
            x: The variables on the horizontal axis: parameters, or method, estimand, scale, against or level.
            colour: The variables that are distinguished by colour.
            facet: The variables that are distinguished by panel.
            where: The rows to plot, as a dict such as {"n": 10, "method": ["welch", "student"]}.
            **options: The entries of `where` as keyword arguments, and the options of particular plots: measure
                (lollipop, nested_loop, overview), inference (magnitudes), replicates (zip) and replicate (histogram,
                residuals).
        """
        if what is None and (x or colour or facet or where or options) and not self.is_plan:
            what = plots.choose_default_measure(read_result_frame(self, "summary"))
        elif what is None:
            what, recommended_options, _ = gallery.best_plot(self)
            options |= recommended_options
        return plots.draw_plot(self, what, x, colour, facet, where, **options)

    def make_table(
        self, measures: str | Iterable[str] | None = None, where: Mapping[str, Any] | None = None
    ) -> pd.DataFrame:
        """Return a table for a paper: a row for each measure and cell, and "estimate (MCSE)" under each method.

        Args:
            measures: Measures or extras, such as ["bias", "coverage"]. None selects the usual ones that apply.
            where: The rows to include, as a dict such as {"n": 10, "method": ["welch", "student"]}.
        """
        return build_paper_table(self, measures, where).to_frame()

    @track_inputs()
    def write_table(
        self, path: StrPath, measures: str | Iterable[str] | None = None, where: Mapping[str, Any] | None = None
    ) -> Path:
        """Write the table of `make_table` to `path`, a .tex, .md, .docx, .xlsx or .csv file, and return the path."""
        output_path = Path(path)
        validate_table_path(output_path)
        write_paper_table(output_path, build_paper_table(self, measures, where))
        return output_path

    def _repr_html_(self) -> str:
        return render_notebook_view(self)

    def __rich__(self) -> RenderableType:
        return build_view(self)

    def __repr__(self) -> str:
        return "\n".join([console.render_text(self), *list_replay_calls(self.arrow("failures"), self.manifest)])


def build_view(results: Results, measures: Sequence[str] | None = None) -> RenderableType:
    """Build the terminal view of `results`, with the columns of `measures` in place of the usual ones."""
    if results.is_plan:
        return build_plan_view(results.arrow("plan"), results.arrow("curve"), results.manifest)
    if not len(summary := results.arrow("summary")):
        return _NO_RESULTS
    extras = results.arrow("extras")
    view = build_summary_view(summary, results.arrow("failures"), extras, results.manifest, measures)
    if has_sequential_method(results.manifest):
        view.renderables.append(build_stopping_view(extras, results.manifest))
    return view


def load(folder: StrPath) -> Results:
    """Open the results directory `folder`. This runs no code from it and writes nothing."""
    directory = Path(folder)
    metadata = read_metadata(directory)
    return Results(metadata, read_tables(directory, metadata, console.print_notice), directory)


def _resolve_report_path(results: Results, output_path: StrPath | None) -> Path:
    if output_path is not None:
        path = Path(output_path)
    elif results.folder is None:
        raise InputError('These results have no directory, so out is required: report(results, "report.html").')
    elif read_metadata(results.folder)["fingerprint"] != results.manifest["fingerprint"]:
        raise InputError(f'{results.folder} now contains a later run, so out is required: report(results, "a.html").')
    else:
        path = results.folder
    if path.is_dir() or not path.suffix:
        path /= REPORT_FILE
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report is an HTML page, so out must end in .html, got {path}.")
    if is_foreign_report(path):
        raise InputError(f"{path} exists and is not an mcstudy report. Choose another --out.")
    return path


def report(results: Results | StrPath, out: StrPath | None = None, *, details: bool = False) -> Path:
    """Write a self-contained HTML report, and return its path.

    Args:
        results: The results, or their directory.
        out: The file to write, or a directory for report.html. None means the results directory.
        details: Whether to include the messages of exceptions and warnings, tracebacks, and the user's defaults.
    """
    if not isinstance(results, Results | str | os.PathLike):
        raise InputError(f"results must be a Results object or a results directory, got {type(results).__name__}.")
    if not isinstance(results, Results):
        results = load(results)
    path = _resolve_report_path(results, out)
    write_bytes(path, render_report_page(results, include_details=details).encode(errors="replace"))
    return path


def write_results(
    output_directory: Path | None, manifest: Manifest, store: PartStore, replicate_targets: list[int]
) -> Results:
    """Build the tables from `store`, write them to `output_directory` unless it is None, and return them."""
    if output_directory:
        # Another study may have started in the directory since this one did, or may do so before `load` returns.
        initialize_directory(output_directory, manifest, console.print_notice)
        write_tables(output_directory, manifest.fingerprint, build_tables(manifest, store, replicate_targets))
        results = load(output_directory)
        if results.manifest["fingerprint"] == manifest.fingerprint:
            return results
    files = write_tables(None, manifest.fingerprint, build_tables(manifest, store, replicate_targets))
    return Results(manifest.metadata, files)

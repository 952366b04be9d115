"""Render results as a self-contained HTML page, or as an HTML fragment for a notebook."""

import base64
import dataclasses
import functools
import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import jinja2
import matplotlib as mpl
import pyarrow as pa
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure

from mcstudy.formatting import format_count, format_key_value
from mcstudy.replay import ReplayUnavailableError
from mcstudy.reporting.findings import Finding, findings, headlines
from mcstudy.reporting.gallery import recommend_plots
from mcstudy.reporting.html.tables import (
    HtmlTable,
    build_failures_table,
    build_plan_table,
    build_stopping_table,
    build_summary_table,
    select_furthest_from_nominal,
)
from mcstudy.reporting.plots.canvas import narrow_layout
from mcstudy.reporting.redaction import redact_failures, redact_manifest
from mcstudy.reporting.result_frame import (
    ResultFrame,
    ResultsProtocol,
    describe_row,
    read_result_frame,
)
from mcstudy.reporting.text.hypotheses import describe_tests
from mcstudy.reporting.text.methods import describe_replicate_counts, format_coverage_levels, write_methods_paragraph
from mcstudy.reporting.text.plan_values import format_plan_title
from mcstudy.reporting.text.verdicts import format_alpha
from mcstudy.warning_capture import capture_warnings

_MAX_PAGE_ROWS = 2000
_MAX_NOTEBOOK_ROWS = 60
_MAX_FAILURE_REASONS = 100
_MAX_FINDINGS = 300
_MAX_PLAN_SENTENCES = 12
_SVG_DPI = 72
_MAX_SVG_BYTES = 400_000
_MAX_TOTAL_IMAGE_BYTES = 3_500_000
_MAX_TOTAL_NARROW_BYTES = 1_000_000
_MAX_NARROW_PANELS = 12
_MIN_CELLS_FOR_MULTIPLICITY_NOTE = 200


class _Source(NamedTuple):
    data_url: str
    width: int  # in pixels
    height: int


class _Image(NamedTuple):
    wide: _Source
    narrow: _Source | None  # for a phone
    title: str
    caption: str
    call: str  # the Python expression that draws it


@dataclasses.dataclass(frozen=True)
class _Content:
    """The template variables that the page and the notebook fragment share."""

    title: str
    subtitle: str = ""
    alert: str = ""
    headlines: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    findings: list[Finding] = dataclasses.field(default_factory=list)
    omitted_finding_count: int = 0
    has_multiplicity_note: bool = False
    table: HtmlTable | None = None
    rows: ResultFrame | None = None  # the whole `summary` or `plan` table; None for an unfinished plan


@functools.cache
def _load_template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mcstudy.reporting.html"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(name)


def _freeze_layout(figure: Figure) -> None:
    """Lay out `figure` with SVG's text metrics and remove its layout engine, with which `savefig` would draw twice."""
    if engine := figure.get_layout_engine():
        FigureCanvasSVG(figure)
        figure.set_dpi(_SVG_DPI)
        engine.execute(figure)
    with mpl.rc_context({"figure.autolayout": False, "figure.constrained_layout.use": False}):
        figure.set_layout_engine(None)


def _encode_data_url(figure: Figure) -> str:
    """Encode `figure` as SVG, whose text the browser renders in any script, or as PNG if the SVG is too large."""
    buffer = io.BytesIO()
    media_type = "image/svg+xml"
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "mcstudy"}), capture_warnings():  # of missing glyphs
        _freeze_layout(figure)
        figure.savefig(buffer, format="svg", dpi=150, metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
        if buffer.tell() > _MAX_SVG_BYTES:
            buffer = io.BytesIO()
            media_type = "image/png"
            figure.savefig(buffer, format="png", dpi=150)
    return f"data:{media_type};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _encode_source(figure: Figure) -> _Source:
    width, height = (round(105 * inches) for inches in figure.get_size_inches())
    return _Source(_encode_data_url(figure), width, height)


def _render_images(results: ResultsProtocol) -> Iterator[_Image]:
    """Yield the recommended plots that can be drawn, until their total size exceeds the limit."""
    remaining_bytes = _MAX_TOTAL_IMAGE_BYTES
    remaining_narrow_bytes = _MAX_TOTAL_NARROW_BYTES
    for recommendation in recommend_plots(results):
        try:
            figure = recommendation.draw(results)
        except ReplayUnavailableError:
            continue
        wide = _encode_source(figure)
        remaining_bytes -= len(wide.data_url)
        if remaining_bytes < 0:
            return
        narrow = None
        has_room = len(wide.data_url) < remaining_narrow_bytes and len(figure.axes) <= _MAX_NARROW_PANELS
        if has_room and recommendation.what != "nested_loop":  # which needs its width, so it scrolls
            with narrow_layout.set(True):
                narrow = _encode_source(recommendation.draw(results))
            remaining_narrow_bytes -= len(narrow.data_url)
        yield _Image(
            wide=wide,
            narrow=narrow,
            title=figure.get_suptitle().replace("\n", " "),
            caption=recommendation.caption,
            call=recommendation.call,
        )


def _build_plan_content(results: ResultsProtocol, max_rows: int) -> _Content:
    if not len(results.arrow("plan")):
        return _Content(title=format_key_value(results.manifest["study"]["design"]), alert="The plan is not finished.")
    plan = read_result_frame(results, "plan")
    varying_keys = plan.find_varying()
    sentences = []
    for row in plan.take_rows(_MAX_PLAN_SENTENCES).to_records():
        prefix = f"{describe_row(row, varying_keys)}: " if varying_keys and not row["sentence"] else ""
        sentences.append(prefix + " ".join(filter(None, [row["sentence"], row["note"]])))
    if len(plan) > _MAX_PLAN_SENTENCES:
        sentences.append(f"plan.parquet has the sentences and warnings of all {len(plan):,} solutions.")
    return _Content(
        title=format_plan_title(plan.first_row, results.manifest),
        subtitle=format_count(len(plan), "solution"),
        alert=" ".join(results.manifest.get("notices", ())),
        headlines={"": sentences},
        table=build_plan_table(plan, max_rows),
        rows=plan,
    )


def _describe_incomplete_cells(summary: ResultFrame) -> str:
    cells = summary.frame.drop_duplicates("cell")
    if cells["complete"].all():
        return ""
    return (
        f"The run is incomplete: {(~cells['complete']).sum():,} of {len(cells):,} cells have fewer replicates than "
        f"the study specifies, and {(cells['replicates'] == 0).sum():,} have none. These are partial results."
    )


def _format_study_subtitle(summary: ResultFrame, displayed_rows: ResultFrame) -> str:
    details = [format_count(summary.count_groups(["cell"]), "cell"), describe_replicate_counts(summary)]
    if levels := format_coverage_levels(displayed_rows):
        details.append(f"{levels} limits")
    if displayed_rows["rejection"].notna().any():
        details.append(format_alpha(summary.study))
    if not displayed_rows.find_varying(["scale"]) and displayed_rows.first_row["scale"] != "raw":
        details.append(describe_row(displayed_rows.first_row, ["scale"]))
    tests = describe_tests(displayed_rows.list_distinct_tests(), summary.study)
    return ", ".join(details) + (f". {tests}" if tests else "")


def _build_study_content(results: ResultsProtocol, max_rows: int, *, compact: bool) -> _Content:
    summary = read_result_frame(results, "summary")
    displayed_rows = summary.select_displayed()
    if compact:
        table_rows = displayed_rows.take_rows(max_rows)
        selection = f"first {max_rows} rows"
    else:
        table_rows = select_furthest_from_nominal(displayed_rows, max_rows)
        selection = f"{max_rows:,} rows furthest from nominal"
    note = f"These are the {selection}; the summary has all {len(summary):,}." if len(displayed_rows) > max_rows else ""
    study_findings = findings(results)
    has_many_cells = summary.count_groups(["cell"]) >= _MIN_CELLS_FOR_MULTIPLICITY_NOTE
    return _Content(
        title=format_key_value(summary.study["design"]),
        subtitle=_format_study_subtitle(summary, displayed_rows),
        alert=" ".join(filter(None, [_describe_incomplete_cells(summary), *results.manifest.get("notices", ())])),
        headlines=headlines(study_findings[:_MAX_FINDINGS]),
        findings=study_findings[:_MAX_FINDINGS],
        omitted_finding_count=max(0, len(study_findings) - _MAX_FINDINGS),
        has_multiplicity_note=has_many_cells and not summary.study["exact"],
        table=build_summary_table(table_rows, displayed_rows, note, compact=compact),
        rows=summary,
    )


def _build_content(results: ResultsProtocol, max_rows: int, *, compact: bool) -> _Content:
    if results.manifest.get("kind") == "plan":
        return _build_plan_content(results, max_rows)
    return _build_study_content(results, max_rows, compact=compact)


def _list_searched_parameters(results: ResultsProtocol) -> list[str]:
    """List the parameter that a plan solved for, and those that depend on it. The `curve` table has all the others."""
    curve_columns = results.arrow("curve").column_names
    if not curve_columns:
        return []
    parameters = results.manifest["parameters"]
    return [name for name in parameters if name not in curve_columns and f"param_{name}" not in curve_columns]


def _list_tracebacks(failures: pa.Table) -> list[dict[str, Any]]:
    """Return the first row of `failures` for each method and stack, ignoring the last line, which may quote data."""
    if "traceback" not in failures.column_names:  # redacted, or written by a version that stored none
        return []
    rows = failures.select(["cell", "method", "first_replicate", "traceback"]).drop_null().to_pylist()
    first_rows: dict[tuple[str, str], dict[str, Any]] = {}
    for row in rows:
        first_rows.setdefault((row["method"], row["traceback"].rpartition("\n")[0]), row)
    return list(first_rows.values())[:_MAX_FAILURE_REASONS]


def render_notebook_view(results: ResultsProtocol) -> str:
    """Render the headlines and first rows of `results` as an HTML fragment."""
    return _load_template("notebook.html").render(vars(_build_content(results, _MAX_NOTEBOOK_ROWS, compact=True)))


def render_report_page(results: ResultsProtocol, *, include_details: bool = False) -> str:
    """Render `results` as an HTML page that loads no other resource. `include_details` turns redaction off."""
    content = _build_content(results, _MAX_PAGE_ROWS, compact=False)
    manifest = results.manifest
    rows = content.rows
    failures_table = None
    if rows is not None and not include_details:
        rows = dataclasses.replace(rows, manifest=redact_manifest(manifest))
    if len(failures := results.arrow("failures")):
        failures = failures if include_details else redact_failures(failures)
        failures_table = build_failures_table(ResultFrame.from_table(failures, manifest), _MAX_FAILURE_REASONS)
    return _load_template("report.html").render(
        vars(content),
        is_plan=manifest.get("kind") == "plan",
        study=manifest["study"],
        has_stated_rows=rows is not None and (rows["against"] == "stated").any(),
        images=list(_render_images(results)),
        failures=failures_table,
        stopping=build_stopping_table(results.arrow("extras"), manifest, _MAX_PAGE_ROWS),
        tracebacks=_list_tracebacks(failures),
        include_details=include_details,
        methods=None if rows is None else write_methods_paragraph(rows, _list_searched_parameters(results)),
    )

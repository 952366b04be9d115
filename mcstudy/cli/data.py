"""Commands for the user's own data."""

from pathlib import Path
from typing import Annotated, Any

import typer

import mcstudy
from mcstudy.cli.arguments import AssignmentsArgument, MeasuresOption, QuietOption, StudyArgument, parse_study_arguments
from mcstudy.output_guard import record_input
lazy from mcstudy.data.analyse import analyse_table
lazy from mcstudy.data.export_sample import SampleExporter, write_samples
lazy from mcstudy.reporting.measure_columns import parse_measure_names
lazy from mcstudy.reporting.terminal import console as terminal
lazy from mcstudy.reporting.terminal.analysis import build_analysis_view
lazy from mcstudy.results import build_view
lazy from mcstudy.study.study import Study
lazy from mcstudy.table_io.chunked_writing import format_delimited_rows
lazy from mcstudy.table_io.writing import validate_output_path, write_table

TableArgument = Annotated[Path, typer.Argument(metavar="FILE", help="CSV or other text, xlsx, Parquet, Stata or SPSS.")]
CellOption = Annotated[int, typer.Option(metavar="C", help="Which cell, from 1, as the summary numbers them.")]
SheetOption = Annotated[str | None, typer.Option(help="The workbook's sheet, where several have the columns.")]


def _create_column_option(description: str) -> Any:
    return typer.Option(metavar="COL", help=description)


def summarise_replicates(
    file: TableArgument,
    estimate: Annotated[str | None, _create_column_option("The estimates.")] = None,
    se: Annotated[str | None, _create_column_option("Their standard errors.")] = None,
    df: Annotated[
        str | None, _create_column_option("Degrees of freedom, for t intervals in place of normal ones.")
    ] = None,
    lower: Annotated[str | None, _create_column_option("A method's own lower limits, made at --level.")] = None,
    upper: Annotated[str | None, _create_column_option("Its upper limits.")] = None,
    p: Annotated[str | None, typer.Option("--p", metavar="COL", help="A method's own p values.")] = None,
    rejected: Annotated[str | None, _create_column_option("Its decisions, 1 or 0, if it has no p values.")] = None,
    truth: Annotated[str | None, typer.Option(metavar="X", help="The true value: a number, or a column.")] = None,
    method: Annotated[str | None, _create_column_option("Names the method.")] = None,
    by: Annotated[list[str] | None, typer.Option(metavar="COL,COL", help="The columns that identify a cell.")] = None,
    replicate: Annotated[str | None, _create_column_option("Pairs the methods' rows, for comparisons.")] = None,
    reference: Annotated[str | None, typer.Option(help="The method to compare with.  [default: the first]")] = None,
    level: Annotated[str | None, typer.Option(help="Confidence levels.  [default: 0.90]")] = None,
    alpha: Annotated[float, typer.Option(help="The significance level.")] = 0.05,
    alternative: Annotated[str, typer.Option(help="two-sided, less or greater.")] = "two-sided",
    null_value: Annotated[float | None, typer.Option(help="The null value of the tests.  [default: 0]")] = None,
    tolerance: Annotated[float, typer.Option(help="The acceptable band, as a fraction of the error rate.")] = 0.1,
    sheet: SheetOption = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="A results directory to write.")] = None,
    quiet: QuietOption = False,
    measures: MeasuresOption = None,
) -> None:
    """Compute every measure and verdict for replicates from other software: a row for each replicate and method."""
    measures = measures and parse_measure_names(measures)
    results = mcstudy.summarise(
        file,
        estimate,
        se,
        truth,
        df=df,
        lower=lower,
        upper=upper,
        p=p,
        rejected=rejected,
        method=method,
        by=",".join(by or ()),
        replicate=replicate,
        reference=reference,
        level=level and level.split(","),
        alpha=alpha,
        alternative=alternative,
        null_value=null_value,
        tolerance=tolerance,
        sheet=sheet,
        out=out,
    )
    if not quiet:
        terminal.print_view(build_view(results, measures))
        if out:
            terminal.print_notice(f"Stored in {out}")


def export_sample(
    study: StudyArgument,
    assignments: AssignmentsArgument = None,
    replicate: Annotated[
        str, typer.Option(metavar="K", help="Which replicate, from 1, or a range such as 1..1000.")
    ] = "1",
    cell: CellOption = 1,
    output_path: Annotated[
        Path | None, typer.Option("--out", metavar="FILE", help="CSV, xlsx or Parquet.  [default: print CSV]")
    ] = None,
) -> None:
    """Write one replicate or many, with a row for each subject, and the true values beside them."""
    if output_path:
        validate_output_path(output_path)
    arguments = parse_study_arguments(study, assignments)
    exporter = SampleExporter(Study(arguments.keys, arguments.base_directory), replicate, cell)
    if output_path:
        paths = write_samples(output_path, exporter.iterate_chunks())
        truth_location = paths[1] if len(paths) > 1 else "its second sheet"
        terminal.print_notice(
            f"{exporter.description} {'are' if exporter.is_range else 'is'} in {output_path}, "
            f"and the true values are in {truth_location}."
        )
        return
    truth_text = "The true values differ between replicates; use --out to write them."
    for index, (subjects, truths) in enumerate(exporter.iterate_chunks()):
        print(format_delimited_rows(subjects, has_header=index == 0), end="")
        if truths is not None and "replicate" not in truths:
            truth_text = f"The true values:\n{truths.to_string(index=False, na_rep='')}"
    terminal.print_notice(f"{exporter.description}. {truth_text}")


def analyse_data(
    study: StudyArgument,
    file: TableArgument,
    assignments: AssignmentsArgument = None,
    cell: CellOption = 1,
    replicate: Annotated[int, typer.Option(metavar="K", help="Resample with this replicate's random numbers.")] = 1,
    output_path: Annotated[
        Path | None, typer.Option("--out", metavar="FILE", help="Also write CSV, xlsx or Parquet.")
    ] = None,
) -> None:
    """Run a study's methods on real data, laid out as `sample` writes it or mapped by a [data] table."""
    if output_path:
        record_input(file)
        validate_output_path(output_path)
    arguments = parse_study_arguments(study, assignments)
    frame = analyse_table(arguments.keys, arguments.base_directory, file, cell, replicate)
    terminal.print_view(build_analysis_view(frame))
    if output_path:
        write_table(output_path, frame)
    if frame["failure"].notna().all():
        raise typer.Exit(1)

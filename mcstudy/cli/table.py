"""The command that writes a table for a paper."""

from pathlib import Path
from typing import Annotated

import typer

import mcstudy
from mcstudy.cli.arguments import DirectoryArgument, MeasuresOption, parse_filters
from mcstudy.formatting import escape_control_characters
lazy from mcstudy.reporting.paper.content import build_paper_table
lazy from mcstudy.reporting.paper.markdown import render_markdown


def write_table(
    directory: DirectoryArgument,
    filters: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME=VALUE]...", help="The rows to include, as in n=10,20 or estimand=mean."),
    ] = None,
    output_path: Annotated[
        Path | None,
        typer.Option("--out", metavar="FILE", help=".tex, .md, .docx, .xlsx or .csv.  [default: print Markdown]"),
    ] = None,
    measures: MeasuresOption = None,
) -> None:
    """Write a table for a paper: cells as rows, methods as columns, and each estimate with its MCSE."""
    results = mcstudy.load(directory)
    if output_path:
        path = results.write_table(output_path, measures, parse_filters(filters))
        print(escape_control_characters(str(path)))
    else:
        print(render_markdown(build_paper_table(results, measures, parse_filters(filters))), end="")

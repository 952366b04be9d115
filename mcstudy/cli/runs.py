"""Commands that run studies and manage their results directories."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
lazy from rich import filesize

import mcstudy
from mcstudy.cli.arguments import (
    AssignmentsArgument,
    DirectoryArgument,
    JobsOption,
    MeasuresOption,
    OutputDirectoryOption,
    QuietOption,
    StudyArgument,
    parse_study_arguments,
)
from mcstudy.cli.startup import import_engine
from mcstudy.errors import RunError
from mcstudy.formatting import escape_control_characters, format_count, format_duration
lazy from mcstudy import running
lazy from mcstudy.execution.resource_estimate import ResourceEstimate
lazy from mcstudy.execution.shards import parse_shard
lazy from mcstudy.model.declaration import call_with_available
lazy from mcstudy.planning import planner
lazy from mcstudy.reporting.measure_columns import parse_measure_names
lazy from mcstudy.reporting.terminal import console as terminal
lazy from mcstudy.reporting.terminal.replay import list_replay_commands
lazy from mcstudy.results import Results, build_view
lazy from mcstudy.scoring.histogram_measures import HISTOGRAM_MEASURES
lazy from mcstudy.study.settings import StudySettings, validate_table
lazy from mcstudy.study.study import Study

TimeLimitOption = Annotated[str | None, typer.Option(help="Stop, resumably, after this long: 90s, 20m, 8h.")]
SchedulerOption = Annotated[str | None, typer.Option(help="The address of a Dask scheduler.")]
ReplicatesOption = Annotated[str | None, typer.Option(help="Replicates in each cell; overrides the study's.")]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Validate the study, and estimate its cost.")]
TimeoutOption = Annotated[
    str | None, typer.Option("--patience", help="The timeout for one replicate of your own code.")
]
RecomputeOption = Annotated[bool, typer.Option("--recompute", help="Reuse no stored work.")]


def _print_results(results: Results, measures: list[str] | None, study_arguments: Sequence[str]) -> None:
    terminal.print_view(build_view(results, measures))
    for line in list_replay_commands(results.arrow("failures"), results.manifest, study_arguments):
        print(line)  # outside the view, which would wrap a long command


def _print_outcome(
    outcome: running.RunOutcome,
    storage_notice: str,
    quiet: bool,
    measures: list[str] | None = None,
    study_arguments: Sequence[str] = (),
) -> None:
    """Print the results, and exit with status 3 after a cancellation or 1 after a failed cell."""
    if outcome.has_started and not quiet:
        if outcome.results:
            _print_results(outcome.results, measures, study_arguments)
        terminal.print_notice(storage_notice)
    terminal.print_run_outcome(outcome.cancellation_reason, outcome.cell_errors)
    if outcome.cancellation_reason or outcome.cell_errors:
        raise typer.Exit(3 if outcome.cancellation_reason else 1)


def _print_resource_estimate(study: Study, estimate: ResourceEstimate, output_directory: Path) -> None:
    qualifier = "at most " if study.settings.target_mcse else ""
    cell_count = format_count(len(study.cells), "cell")
    print(f"{cell_count}, with {qualifier}{estimate.remaining_replicates:,} replicates still to draw.")
    print(f"Time: about {format_duration(estimate.seconds)} on {format_count(estimate.core_count, 'core')}.")
    print(f"Memory: about {filesize.decimal(int(estimate.memory_bytes))}.")
    print(f"Disk: about {filesize.decimal(int(estimate.disk_bytes))} in {output_directory}.")


def _print_structure(study: Study) -> None:
    if describe := study.spec.design.binding.describe:
        description = call_with_available(describe, study.cells[0].values)
        print(
            escape_control_characters(
                f"In {study.describe_cell(study.cells[0])}:\n{description}\n", allowed_characters="\n"
            )
        )


def run_study(
    study: StudyArgument,
    assignments: AssignmentsArgument = None,
    output_directory: OutputDirectoryOption = None,
    jobs: JobsOption = None,
    replicates: ReplicatesOption = None,
    quiet: QuietOption = False,
    dry_run: DryRunOption = False,
    time_limit: TimeLimitOption = None,
    shard: Annotated[str | None, typer.Option(help="Run one shard of the work, as in 2/8; then use merge.")] = None,
    scheduler: SchedulerOption = None,
    timeout: TimeoutOption = None,
    recompute: RecomputeOption = False,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 unless every verdict is `holds`.")] = False,
    measures: MeasuresOption = None,
) -> None:
    """Run a study, store it and print its table. Stored work is reused."""
    import_engine()
    options = running.build_execution_options(jobs, scheduler, time_limit, timeout, recompute=recompute)
    parsed_shard = parse_shard(shard) if shard else None
    arguments = parse_study_arguments(study, assignments)
    overrides: dict[str, object] = {"replicates": replicates} if replicates else {}
    measures = measures and parse_measure_names(measures)
    if optional_measures := [name for name in measures or () if name in HISTOGRAM_MEASURES]:
        overrides["measures"] = [*validate_table(StudySettings, arguments.keys).measures, *optional_measures]
    parsed_study = Study(arguments.keys | overrides, arguments.base_directory)
    output_directory = output_directory or arguments.default_output_directory
    if dry_run:
        estimate = running.estimate_study_resources(parsed_study, output_directory, options, parsed_shard)
        _print_structure(parsed_study)
        _print_resource_estimate(parsed_study, estimate, output_directory)
        return
    progress = False if quiet else None
    outcome = running.execute_study(parsed_study, output_directory, options, parsed_shard, progress=progress)
    storage_notice = f"Stored in {output_directory}"
    if parsed_shard:
        storage_notice += f". When all shards are done: mcstudy merge {output_directory}"
    _print_outcome(outcome, storage_notice, quiet, measures, [study, *(assignments or ())])
    if strict and outcome.results:
        try:
            outcome.results.check()
        except AssertionError as error:
            raise RunError(str(error)) from None


def solve_plan(
    study: StudyArgument,
    assignments: AssignmentsArgument = None,
    output_directory: OutputDirectoryOption = None,
    jobs: JobsOption = None,
    replicates: ReplicatesOption = None,
    quiet: QuietOption = False,
    dry_run: DryRunOption = False,
    time_limit: TimeLimitOption = None,
    scheduler: SchedulerOption = None,
    timeout: TimeoutOption = None,
    recompute: RecomputeOption = False,
) -> None:
    """Solve for a sample size or another parameter, as the study's [plan] table specifies."""
    import_engine()
    arguments = parse_study_arguments(study, assignments)
    options = running.build_execution_options(jobs, scheduler, time_limit, timeout, recompute=recompute)
    study_keys = arguments.keys | ({"replicates": replicates} if replicates else {})
    output_directory = output_directory or arguments.default_output_directory
    progress = False if quiet else None
    outcome = planner.execute_plan(
        study_keys, arguments.base_directory, output_directory, options, progress=progress, dry_run=dry_run
    )
    table_directory = outcome.results.folder if outcome.results else None
    _print_outcome(outcome, f"Stored in {table_directory or output_directory}", quiet)


def print_status(directory: DirectoryArgument) -> None:
    """Print the progress of a run."""
    print(escape_control_characters(str(mcstudy.status(directory)), allowed_characters="\n"))


def merge_shards(
    directories: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Directories that shards wrote to.")],
    output_directory: Annotated[
        Path | None, typer.Option("--out", help="The directory for the tables.  [default: the only DIR]")
    ] = None,
    quiet: QuietOption = False,
    measures: MeasuresOption = None,
) -> None:
    """Write the tables from shards, and list any missing replicates."""
    measures = measures and parse_measure_names(measures)
    results = mcstudy.merge(*directories, out=output_directory)
    if not quiet:
        _print_results(results, measures, ["STUDY"])
    if not results.complete:
        raise typer.Exit(3)


def write_report(
    directory: DirectoryArgument,
    output_path: Annotated[
        Path | None, typer.Option("--out", help="The HTML file.  [default: DIR/report.html]")
    ] = None,
    details: Annotated[
        bool,
        typer.Option(
            "--details", help="Include exception messages, tracebacks and your code's defaults, which may be private."
        ),
    ] = False,
) -> None:
    """Write the findings, plots, table and methods as one page."""
    print(escape_control_characters(str(mcstudy.report(directory, output_path, details=details))))

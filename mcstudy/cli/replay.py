"""The command that runs one replicate in this process."""

from typing import Annotated

import typer

from mcstudy.cli.arguments import AssignmentsArgument, StudyArgument, parse_study_arguments
from mcstudy.cli.data import CellOption
from mcstudy.errors import InputError, RunError
lazy from mcstudy.data.replay_replicate import run_replay
lazy from mcstudy.evaluation.method_call import format_user_traceback
lazy from mcstudy.reporting.terminal import console as terminal
lazy from mcstudy.reporting.terminal.replay import build_replay_view
lazy from mcstudy.study.study import Study


def replay_replicate(
    study: StudyArgument,
    assignments: AssignmentsArgument = None,
    cell: CellOption = 1,
    replicate: Annotated[int, typer.Option(metavar="K", help="Which replicate, from 1.")] = 1,
    method: Annotated[str | None, typer.Option(metavar="M", help="A method's label.  [default: all]")] = None,
    scale: Annotated[str | None, typer.Option(help="One of the study's scales.  [default: all]")] = None,
    debug: Annotated[
        bool, typer.Option("--debug", help="Open pdb at the exception, or else at the start of the method.")
    ] = False,
) -> None:
    """Run one replicate in this process, and print its results or its traceback. Exit 1 if it fails."""
    arguments = parse_study_arguments(study, assignments)
    parsed_study = Study(arguments.keys, arguments.base_directory)
    try:
        replay = run_replay(parsed_study, cell, replicate, method, scale, debug=debug)
    except InputError:
        raise
    except (Exception, KeyboardInterrupt) as error:
        details = "" if debug else f"\n{format_user_traceback(error)}"
        raise RunError(f"The replicate could not be completed.{details}") from error
    terminal.print_view(build_replay_view(replay.frame))
    for text in () if debug else replay.frame["traceback"].dropna().unique():
        terminal.print_notice(f"\n{text}")
    if replay.frame["failure"].notna().any():
        raise typer.Exit(1)

"""The `mcstudy` command."""

import sys
from collections.abc import Callable
from typing import Annotated

import typer

from mcstudy.cli import catalogue, data, from_p, replay, runs, table
from mcstudy.errors import CancelledError, ConnectionLostError, InputError, RunError, StorageError
from mcstudy.formatting import escape_control_characters
from mcstudy.output_guard import track_inputs
from mcstudy.version import __version__

EXIT_STATUSES = {ConnectionLostError: 3, RunError: 1, InputError: 2, StorageError: 3, CancelledError: 3}
COMMANDS: dict[str, Callable[..., None]] = {
    "run": runs.run_study,
    "plan": runs.solve_plan,
    "designs": catalogue.print_designs,
    "new": catalogue.print_new_study,
    "status": runs.print_status,
    "merge": runs.merge_shards,
    "report": runs.write_report,
    "table": table.write_table,
    "replay": replay.replay_replicate,
    "sample": data.export_sample,
    "analyse": data.analyse_data,
    "summarise": data.summarise_replicates,
    "from-p": from_p.print_interval_from_p,
}

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for name, command in COMMANDS.items():
    app.command(name)(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"mcstudy {__version__}")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Monte Carlo studies of coverage, bias, size and power.

    Exit status: 0 done, 1 failed, 2 bad input, 3 stopped early and resumable.
    """


@track_inputs()
def main() -> None:
    """Run the command in `sys.argv`, and convert the package's errors to messages and exit statuses."""
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]  # a console that has no ± still gets its table
    try:
        app(prog_name="mcstudy")
    except (RunError, InputError, StorageError, CancelledError) as error:
        print(escape_control_characters(str(error), allowed_characters="\n"), file=sys.stderr)
        sys.exit(next(status for error_type, status in EXIT_STATUSES.items() if isinstance(error, error_type)))

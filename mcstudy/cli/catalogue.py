"""Commands about the built-in designs."""

from typing import Annotated

import typer

import mcstudy


def print_designs(name: Annotated[str | None, typer.Argument(help="A design to explain.")] = None) -> None:
    """List the built-in designs, or explain one."""
    print(mcstudy.designs(name))


def print_new_study(name: Annotated[str, typer.Argument(help="A built-in design.")]) -> None:
    """Print a commented study file for a design."""
    print(mcstudy.new(name))

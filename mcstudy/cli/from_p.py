"""The command for a published estimate."""

from typing import Annotated

import typer

import mcstudy
lazy from mcstudy.reporting.terminal.console import print_notice
lazy from mcstudy.study.notices import describe_low_levels


def print_interval_from_p(
    estimate: Annotated[float, typer.Option(help="The published estimate.")],
    p: Annotated[str, typer.Option("--p", help="Its two-sided p value, or a bound such as '<0.05'.")],
    df: Annotated[float | None, typer.Option(help="The test's degrees of freedom.  [default: a z test]")] = None,
    kind: Annotated[str, typer.Option(help="difference, standardized, percent, ratio or r.")] = "difference",
    level: Annotated[str, typer.Option(help="The confidence level.")] = "0.9",
    smallest_effect: Annotated[
        float | None, typer.Option(help="Adds an inference. Negative (for a ratio, below 1) where less is better.")
    ] = None,
) -> None:
    """Print a confidence interval and a magnitude-based inference from a p value."""
    interval = mcstudy.from_p(estimate, p, df, kind=kind, level=level, smallest_effect=smallest_effect)
    for notice in describe_low_levels([interval.level]):
        print_notice(notice)
    print(interval)

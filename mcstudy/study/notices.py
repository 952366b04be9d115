"""Notices about settings that are valid but easily misread."""

from collections.abc import Collection, Iterable, Iterator

from mcstudy.formatting import format_level
from mcstudy.model.estimand import Estimand
from mcstudy.study.specification import SimulationSpec


def describe_low_levels(levels: Iterable[float]) -> Iterator[str]:
    """Yield a warning for each of `levels` below 0.5, which is probably a significance level."""
    for level in levels:
        if level < 0.5:
            yield (
                f"Warning: the confidence level {level:g} gives {format_level(level)} intervals. "
                f"For {format_level(1 - level)} intervals, write {1 - level:g}."
            )


def describe_borrowed_estimands(spec: SimulationSpec, stated_truths: Collection[str]) -> Iterator[str]:
    """Yield what each estimand of a user's method takes from the catalogue estimand that has the same name.

    `stated_truths` names the estimands whose true value the design gives.
    """
    names = dict.fromkeys(name for method in spec.configured_methods for name in method.estimands)
    for name in filter(spec.is_requested, names):
        estimand = spec.find_estimand(name)
        if estimand is None or estimand not in spec.borrowed_estimands:
            continue
        uses_definition = name not in stated_truths and estimand.has_definition
        if properties := list(_iterate_borrowed_properties(spec, estimand, name, uses_definition)):
            yield (
                f"Estimand '{name}' has a catalogue estimand's name, and takes from it {', '.join(properties)}. "
                "Rename it if that is not intended."
            )


def _iterate_borrowed_properties(
    spec: SimulationSpec, estimand: Estimand, name: str, uses_definition: bool
) -> Iterator[str]:
    if estimand.null is not None and name not in spec.null_values:
        yield f"the null value {estimand.null:g}"
    if uses_definition:
        yield f"the definition of its true value ({estimand.description})"
    if estimand.kind and (spec.design.has_units or set(spec.scales or ()) - {"raw"}):
        yield f"the kind {estimand.kind}"

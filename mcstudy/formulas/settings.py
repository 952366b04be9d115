"""The keys of the [model] table."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mcstudy.errors import InputError, build_unknown_name_error
from mcstudy.formulas.syntax import Formula, parse_formula
from mcstudy.formulas.variables import parse_names
from mcstudy.model.parameters import OneOf, ParameterSpec

LINKS = {
    "gaussian": "identity",
    "binomial": "logit",
    "poisson": "log",
    "negative_binomial": "log",
    "ordinal": "cumulative logit",
}
_FAMILY = ParameterSpec(parse=OneOf(*LINKS))


@dataclass(frozen=True)
class ModelSettings:
    """The [model] table, with its formula parsed. The fields are its keys."""

    formula: Formula
    family: str
    index: tuple[str, ...]
    variables: dict[str, Any]
    contrasts: dict[str, Any]
    missing: dict[str, Any]
    data: Any


def _parse_section(table: Mapping[str, Any], key: str) -> dict[str, Any]:
    section = table.get(key, {})
    if not isinstance(section, Mapping):
        raise InputError(f"model.{key} must be a table of name = value, got {section!r:.60}.")
    parse_names(f"The keys of model.{key}", list(section))
    return dict(section)


def validate_outcome(formula: Formula, family: str) -> None:
    """Raise `InputError` if the left side of `formula` does not suit `family`."""
    if formula.trials and family != "binomial":
        raise InputError(f'cbind(...) in "{formula.text:.200}" requires family = "binomial", got "{family}".')


def parse_settings(table: Mapping[str, Any]) -> ModelSettings:
    """Validate the keys of the [model] `table`."""
    valid_keys = ModelSettings.__match_args__
    for key in table:
        if key not in valid_keys:
            raise build_unknown_name_error("key in [model]", key, valid_keys)
    if not isinstance(table.get("formula"), str):
        raise InputError('[model] needs a formula, as in formula = "y ~ x + (1 | subject)".')
    formula = parse_formula(table["formula"], "model.formula")
    family = _FAMILY.validate_value("model.family", table.get("family", "gaussian"))
    validate_outcome(formula, family)
    if family == "ordinal" and formula.random_parts:
        raise InputError('model.family = "ordinal" supports fixed effects only, but model.formula has a random term.')
    return ModelSettings(
        formula=formula,
        family=family,
        index=parse_names("model.index", table.get("index", [])),
        variables=_parse_section(table, "variables"),
        contrasts=_parse_section(table, "contrasts"),
        missing=_parse_section(table, "missing"),
        data=table.get("data"),
    )
